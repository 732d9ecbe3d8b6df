//! Where nodes pass the gate of `exec/devices`: when they are ready, and when they end.

use std::sync::Arc;

use super::CompletionBatch;
use crate::engine::config::Config;
use crate::engine::executors::{Executor, Executors};
use crate::engine::registry::Registry;
use crate::engine::task_graph::TaskGraph;
use crate::exec::devices::{Asker, Awaited, Devices, Needs, Port, Released, Surroundings, Then};
use crate::exec::pipeline;
use crate::exec::pool::Pool;
use crate::graph::{Fault, Flag, Gate, Guard, Hold, Kind, Label, Phase, Table};
use crate::memory::Arena;
use crate::trace::Tracer;
use crate::{Error, WorkerType, clock};

struct Parts {
    registry: Arc<Registry>,
    graph: Arc<TaskGraph>,
    executors: Arc<Executors>,
}

impl Surroundings for Parts {
    fn table(&self) -> &Table {
        &self.graph.table
    }

    fn pool(&self) -> Option<&Pool> {
        let chips = Kind::Chip as usize;
        (self.executors.children[chips] != 0).then(|| &*self.executors.pools[chips])
    }

    fn tracer(&self) -> &Tracer {
        &self.graph.tracer
    }

    fn name(&self, label: Label) -> String {
        self.registry.name(label)
    }
}

/// The gate for a worker's chips.
pub(crate) fn new_devices(
    config: &Config,
    (registry, graph, executors): (&Arc<Registry>, &Arc<TaskGraph>, &Arc<Executors>),
    arena: &Arena,
) -> Arc<Devices> {
    // The check would blame the running task for what a copy writes to the arena.
    let visible = if config.checks_writes() { 0..0 } else { arena.region().mapping_addresses() };
    let (control, patience) = (&executors.control, clock::nanos(config.init_timeout));
    let chips = executors.child_places().filter(|place| place.worker_type == WorkerType::Chip);
    let ports = match config.level {
        2 => [Port::local(executors.place(Kind::LocalChip, 0))].into(),
        _ => chips
            .map(|it| Port::to_process(it, control.clone(), visible.clone(), patience))
            .collect(),
    };
    let parts =
        Parts { registry: registry.clone(), graph: graph.clone(), executors: executors.clone() };
    Devices::new(Box::new(parts), control.clone(), ports, clock::nanos(config.grace))
}

/// Whether a child's answer stands against the fault of `node`. A cancel that came after it is too
/// late, since successors may have run behind it. But a streamed task may have been answered before
/// the failure of its predecessor showed.
pub(super) fn is_answer_final(node: &Guard<'_>) -> bool {
    node.node().kind().pool().is_some()
        && node.node().whereabouts().is_some()
        && node.upstream.is_empty()
}

fn has_succeeded(hold: &Hold) -> bool {
    let locked = hold.lock();
    // The task may have handled the failure of a nested one.
    is_answer_final(&locked) || locked.fault().is_none_or(|it| matches!(it, Fault::Nested { .. }))
}

fn fail(hold: &Hold, error: Error) {
    hold.set_whereabouts(None);
    hold.lock().fail(Fault::own(error));
}

impl CompletionBatch<'_> {
    /// Sends on a ready node once its arguments on the host are current.
    #[inline(never)]
    pub(super) fn pass_gate(&mut self, hold: Hold) {
        let write_back = (hold.options().gate == Gate::HostAfter).then_some(Awaited::All);
        let needs = Needs::of(&hold, hold.args()).with_write_back(write_back);
        // In that phase, its outcome is not given before its end.
        let is_intact = hold.enter(Phase::Ready);
        let is_of_interest = !needs.is_empty() || hold.options().follows_by_id;
        if !is_of_interest || !is_intact && hold.kind() != Kind::Event {
            return self.route(hold);
        }
        let now = self.completion.devices.bring_home(needs, Then::Start(hold));
        self.resume(now);
    }

    fn resume(&mut self, then: Option<Then>) {
        match then {
            Some(Then::Start(hold)) => self.route_unless_lost(hold),
            Some(Then::End(hold)) => self.ended.push(hold),
            _ => {}
        }
    }

    fn route_unless_lost(&mut self, hold: Hold) {
        let follows_by_id = hold.options().gate == Gate::HostAfter;
        match follows_by_id.then(|| self.completion.devices.loss_before(&hold)).flatten() {
            Some(loss) => pipeline::fail(hold, loss, &mut self.ended),
            None => self.route(hold),
        }
    }

    /// Gives the gate the device tasks among those for the executors.
    #[inline(never)]
    pub(super) fn admit_device_tasks(&mut self) {
        while self.outgoing.iter().any(|hold| hold.is_device_task()) {
            for hold in std::mem::take(&mut self.outgoing) {
                match hold.is_device_task() {
                    true => self.take_released(self.completion.devices.admit(hold)),
                    false => self.send(hold),
                }
            }
        }
    }

    pub(crate) fn take_released(&mut self, Released { at_home, local, ended }: Released) {
        self.ended.extend(ended);
        if !local.is_empty() {
            self.completion.executors.threads.dispatch(local.into_iter(), false, &mut self.ended);
        }
        at_home.into_iter().for_each(|hold| self.route_unless_lost(hold));
    }

    /// Tells the gate how a device task has ended, unless that has been done.
    #[inline(never)]
    pub(super) fn leave_device(&mut self, hold: &Hold) {
        let left = self.completion.devices.leave(hold, has_succeeded(hold));
        left.unwrap_or_else(|error| fail(hold, error));
    }

    /// Does what the gate needs before a node ends, given the last hold. It gives that back unless
    /// the node has to wait for its bytes, and will be ended again.
    #[inline(never)]
    pub(super) fn leave_gate(&mut self, hold: Hold) -> Option<Hold> {
        let (devices, options) = (&self.completion.devices, hold.options());
        // Its start has not passed the gate, or not with the bytes and the edges that it has now.
        let is_unseen = hold.state().has(Flag::Faulted)
            || hold.state().has(Flag::Nests)
            || hold.kind() == Kind::Launch
            || options.is_compound();
        if hold.is_device_task() {
            self.leave_device(&hold);
        } else if is_unseen && hold.kind() != Kind::Free {
            devices.note_end(&hold);
        }
        let mut locked = hold.lock();
        let state = locked.state();
        let calls_back = (locked.callback.is_some() || options.notify) && !options.leaves_data;
        // Its successors may not pass the gate either, and have to find its nested tasks' bytes.
        let is_unknown =
            options.gate == Gate::None && state.has(Flag::Nests) && hold.kind() != Kind::Launch;
        if !state.has(Flag::WrittenBack) && (is_unknown || calls_back && !devices.is_settled()) {
            locked.set(Flag::WrittenBack, true);
            drop(locked);
            let needs = Needs::of(&hold, if is_unknown { hold.args() } else { &[] });
            let awaited = Some(Awaited::Task(hold.id()));
            return match devices.bring_home(needs.with_write_back(awaited), Then::End(hold))? {
                Then::End(hold) => self.leave_gate(hold),
                _ => None,
            };
        }
        drop(locked);
        if calls_back
            && !devices.is_settled()
            && has_succeeded(&hold)
            && let Some(loss) = devices.report_losses(Asker::callback_of(&hold))
        {
            fail(&hold, Error::new(loss.kind(), format!("has run, but {loss}")));
            // Another attempt would bring nothing back.
            hold.lock().set(Flag::Cancelled, true);
        }
        Some(hold)
    }
}
