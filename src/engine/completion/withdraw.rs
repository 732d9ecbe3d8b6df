//! Giving tasks back to the worker above, which has a better place for them or wants them no more.

use super::{Completion, CompletionBatch, Reach, WaitSites, cancelled};
use crate::engine::executors::{ExecutorId, on_executor};
use crate::error::error;
use crate::graph::{Fault, Flag, Guard, Kind, Phase, Spec, TaskId};

/// The fault of a task that goes back to the worker above.
pub(crate) fn taken_back() -> Fault {
    Fault::Upstream(error!(Cancelled, "it was taken back"))
}

impl Completion {
    /// Whether ready tasks are waiting to be staged.
    pub(crate) fn has_unstaged_tasks(&self) -> bool {
        self.executors.staging.has_waiting()
    }

    /// Stages further tasks for `idle` workers of type `target`, which are on `host` if that is
    /// known. False if none was waiting.
    pub(crate) fn stage_more(&self, target: u8, host: Option<u16>, idle: u32) -> bool {
        let (mut batch, mut is_any) = (CompletionBatch::new(self, None), false);
        self.executors.staging.widen(target, host, idle, |staged| {
            is_any = true;
            batch.send(staged);
        });
        batch.flush();
        is_any
    }

    /// Ends those of `tasks` that have not started with [`Fault::Upstream`]. They come newest first,
    /// and with each one come all that follow it, so that none runs without its predecessor.
    /// None of them is with a host.
    pub(crate) fn withdraw(&self, tasks: impl Iterator<Item = TaskId>) {
        let (mut batch, mut sites) = (CompletionBatch::new(self, None), WaitSites::default());
        self.graph.link_all();
        let fault = taken_back();
        for TaskId(id) in tasks {
            let Some(spec) = self.graph.table.lock(id).map(|task| task.node().spec()) else {
                continue;
            };
            let condemn = |is_taken_out| {
                let task = self.graph.table.lock(id).filter(|task| is_taken_out || is_idle(task));
                task.into_iter().for_each(|mut task| task.fail(fault.clone()));
            };
            match ExecutorId::of(spec.kind) {
                Some(its) => {
                    on_executor!(self.executors, its, |it| it.withdraw(
                        id,
                        &mut batch.ended,
                        condemn
                    ))
                }
                None => condemn(false),
            }
            let is_condemned =
                self.graph.table.state(id).is_some_and(|state| state.has(Flag::Faulted));
            // A pool may have taken back the tasks behind it, even if it could not stop this one.
            if is_condemned || spec.kind.pool().is_some() {
                sites.add(spec.kind, id);
            }
            if is_condemned {
                sites.staging |= spec.has(Spec::STAGED);
                batch.ended.extend(self.graph.table.claim(id));
            }
        }
        self.end_interrupted(sites, batch);
    }

    /// Cancels a task, and leaves its callback to its end. True if it will touch nothing.
    pub(crate) fn revoke(&self, TaskId(id): TaskId) -> bool {
        self.interrupt([id], &cancelled(), Reach::Named);
        self.graph.table.lock(id).is_some_and(|task| {
            task.state().phase() == Phase::Waiting
                && !task.state().has(Flag::Prefetched)
                && is_idle(&task)
        })
    }
}

/// Whether a task that is in no ring is sure not to have started, nor to start if it has a fault.
fn is_idle(task: &Guard<'_>) -> bool {
    let node = task.node();
    node.whereabouts().is_none()
        && match task.state().phase() {
            Phase::Waiting | Phase::Queued => true,
            // A pool marks a group as running when it posts it, and a staged task at its answer.
            Phase::Ready => {
                node.kind() == Kind::Hosted
                    || node.kind().pool().is_some()
                    || node.options().group_size == 1
            }
            Phase::Running | Phase::Done | Phase::Unlinked => false,
        }
}
