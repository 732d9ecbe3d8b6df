//! The end of a node that has more to it than releasing its successors: a fault, a retry, staged
//! arguments, nested tasks, a timeout or a callback.

use std::sync::atomic::Ordering::Relaxed;

use super::CompletionBatch;
use super::devices::is_answer_final;
use crate::engine::context::recycle;
use crate::engine::hosts::Note;
use crate::graph::tile::Tile;
use crate::graph::{Failure, Fault, Flag, Guard, Hold, Kind, Node, OnComplete, Spec, TaskId};
use crate::result_cell::Output;
use crate::sync::prefetch;
use crate::trace::Mark;
use crate::{ErrorKind, log};

/// Prefetches the result cell that a child has written and the end of `node` is about to read.
#[inline]
pub(super) fn prefetch_cell(node: &Node) {
    let spec = node.spec();
    if spec.has(Spec::CALLS_BACK) && spec.kind.pool().is_some() && Output::is_among(node.args()) {
        node.args().last().into_iter().for_each(|output| prefetch(output.ptr));
    }
}

impl CompletionBatch<'_> {
    /// Decides a node's outcome, and does all that has to be done before anyone sees it end.
    #[inline(never)]
    pub(super) fn conclude(&mut self, hold: Hold) {
        let Some(mut hold) = self.completion.launches.repeat(hold, self) else { return };
        if hold.options().is_in_set {
            // The next member has to find its bytes.
            if hold.is_device_task() {
                self.leave_device(&hold);
            }
            let Some(left) = self.leave_sets(hold) else { return };
            hold = left;
        }
        let (completion, spec, id) = (self.completion, hold.spec(), hold.id());
        completion.graph.table.prefetch_all_after(&hold);
        prefetch_cell(&hold);
        if completion.devices.is_active() {
            let Some(left) = self.leave_gate(hold) else { return };
            hold = left;
        }
        let mut locked = hold.lock();
        if locked.state().has(Flag::Calling) {
            drop(locked);
            return self.ended.extend(hold.put_off_if_calling());
        }
        if completion.executors.must_write_back(&locked) {
            locked.set(Flag::WrittenBack, true);
            drop(locked);
            return completion.executors.tell_hosts(Note::Conclude(hold));
        }
        let was_reported = locked.state().has(Flag::Known);
        let fault = self.take_final_fault(&mut locked);
        locked.nested_sets = None;
        let (upstream, on_stop) = (std::mem::take(&mut locked.upstream), locked.on_stop.take());
        let is_retried = locked.retries < hold.options().max_retries
            && !locked.state().has(Flag::Cancelled)
            && fault.as_ref().is_some_and(|fault| fault.kind() != ErrorKind::Cancelled);
        locked.retries = if is_retried { locked.retries + 1 } else { 0 };
        locked.set(Flag::Sealed, !is_retried);
        let (deadline, domains) =
            (std::mem::take(&mut locked.deadline), std::mem::take(&mut locked.domains));
        let (callback, attachment) = match is_retried {
            true => {
                locked.set(Flag::Resting, false);
                locked.set(Flag::WrittenBack, false);
                hold.stop_flag().store(0, Relaxed);
                (None, None)
            }
            false => (locked.callback.take(), locked.attachment.take()),
        };
        drop(locked);
        drop(on_stop);

        if deadline != 0 {
            completion.timers.remove(deadline, id);
        }
        domains
            .into_iter()
            .for_each(|domain| recycle(domain, &completion.graph.table, self.thread_cx));
        if spec.has(Spec::STAGED) {
            completion
                .executors
                .staging
                .leave(&mut hold, fault.is_none(), |staged| self.send(staged));
        }
        if is_retried {
            completion.retried.fetch_add(1, Relaxed);
            return self.ready(hold);
        }
        if spec.kind == Kind::Free {
            completion.release_buffer(Tile::of(&hold.args()[0]).expect("a buffer has bytes"));
        }
        attachment.into_iter().for_each(|it| completion.launches.end(it, fault.as_ref(), self));
        if spec.has(Spec::TRACED) {
            self.mark(&hold, fault.as_ref());
        }
        let failure = fault.map(|fault| completion.record_failure(&hold, fault, upstream));
        if let Some(failure) = &failure {
            if hold.parent().is_none() {
                completion.graph.link_all();
            }
            self.announce(&hold, failure);
        }
        if let Some((failure, parent)) = failure.as_ref().zip(hold.parent()) {
            parent
                .lock()
                .fail(Fault::Nested { seq: failure.order.seq, cause: failure.origin.clone() });
        }
        let notify = hold.options().notify && !was_reported;
        if callback.is_some() || notify {
            hold.lock().set(Flag::Known, true);
            self.report(id, failure.as_ref(), callback, notify);
        }
        let closed = hold.close();
        failure.as_ref().inspect(|_| completion.graph.failures.note_end(id));
        self.pass_on(closed, failure.as_ref().map(|it| (std::slice::from_ref(&id), &it.origin)));
    }

    /// The fault that a node ends with, once it and all that is nested in it have run.
    #[inline]
    pub(super) fn take_final_fault(&self, locked: &mut Guard<'_>) -> Option<Fault> {
        let (fault, node) = (locked.take_fault()?, locked.node());
        if is_answer_final(locked) {
            return None;
        }
        // The failures of nested tasks count only if this task has not been told of them.
        let nests = locked.state().has(Flag::Nests);
        let unhandled = nests.then(|| self.completion.graph.failures.end_parent(node.id()));
        match (fault, unhandled) {
            (Fault::Nested { .. }, Some(unhandled)) => unhandled,
            (fault, _) => Some(fault),
        }
    }

    /// Tells the log and the failure hook of a node that has failed.
    #[cold]
    fn announce(&mut self, node: &Node, failure: &Failure) {
        let completion = self.completion;
        if failure.fault.kind() == ErrorKind::Cancelled {
            return;
        }
        // No lock is held, since the log's sink is user code too.
        let error = completion.registry.describe(failure.label, &failure.fault);
        log::debug!("{error}");
        let hook = completion.failure_hook.lock().clone();
        if let Some(hook) = hook {
            self.call_back(|| hook(TaskId(node.id()), &error, node.params()));
        }
    }

    /// Gives the outcome of `id` to those who asked for it.
    pub(crate) fn report(
        &mut self,
        id: u64,
        failure: Option<&Failure>,
        callback: Option<OnComplete>,
        notify: bool,
    ) {
        let error =
            failure.map(|failure| self.completion.registry.describe(failure.label, &failure.fault));
        if let Some(callback) = callback {
            self.call_back(|| callback.call(TaskId(id), error.as_ref().map_or(Ok(()), Err)));
        }
        if notify {
            self.completion.queue.push(TaskId(id), error);
        }
    }

    /// Records a trace mark for a node that has no traced run: it was cancelled or lost, or is an
    /// event or a launch.
    fn mark(&self, node: &Node, fault: Option<&Fault>) {
        let mark = match (node.kind(), fault.map(Fault::kind)) {
            (_, Some(ErrorKind::Cancelled)) => Mark::Cancelled,
            (Kind::Event, _) => Mark::Event,
            (Kind::Launch, _) => Mark::Launch,
            // Its chunks have the runs.
            _ if node.options().is_loop && node.whereabouts().is_none() => Mark::Launch,
            (
                Kind::Chip | Kind::Sub | Kind::Hosted,
                Some(ErrorKind::WorkerDied | ErrorKind::Timeout),
            ) => Mark::Lost,
            _ => return,
        };
        let callable =
            if node.spec().is_subgraph() { Spec::NO_CALLABLE } else { node.spec().callable };
        self.with_trace_writer(|trace_writer| {
            trace_writer.mark(&self.completion.graph.tracer, node.id(), mark, callable)
        });
    }
}
