//! What happens when a hold is released: nodes become ready and go to their executors, or they end
//! and release their successors. Whichever thread released the hold does this work. It collects the
//! nodes in a [`CompletionBatch`] and loops over them, so that a long chain does not grow the
//! stack.

use std::cell::RefCell;
use std::mem;

use smallvec::SmallVec;

use super::Completion;
use super::conclude::prefetch_cell;
use super::events::Reach;
use crate::engine::context::{Context, Frames, ThreadContext};
use crate::engine::executors::{ExecutorId, on_executor};
use crate::error::contain_panic;
use crate::exec::pool::{COLLECT_BATCH, Ended};
use crate::graph::{Closed, Gate, Hold, Kind, Node, Phase, Spec, prefetch_edges};
use crate::trace::TraceWriter;
use crate::{Arg, Error, log};

/// How many nodes that are about to end have their edges prefetched together.
const ABREAST: usize = 16;

pub(crate) struct CompletionBatch<'a> {
    pub(crate) completion: &'a Completion,
    pub(crate) thread_cx: Option<&'a ThreadContext>,
    /// Whether the batch belongs to a thread's run loop. Only that loop runs `next` and releases
    /// `parent_holds`, so other batches leave both empty.
    is_running: bool,
    /// Whether its tasks come straight from a caller.
    pub(crate) submitted: bool,
    /// The task that this thread runs next, without a queue in between.
    pub(crate) next: Option<Hold>,
    /// A hold on the parent of the tasks that have just ended here, and the number of further holds
    /// merged into it. They are released together, so that siblings do not contend for the parent's
    /// counter.
    parent_holds: Option<(Hold, u32)>,
    /// Holds on nodes that will not run again.
    pub(crate) ended: Ended,
    /// Ready tasks for the executors.
    pub(super) outgoing: SmallVec<[Hold; COLLECT_BATCH]>,
    /// Whether a task has been pushed to this thread's deque, and no other thread has been told.
    must_notify: bool,
    /// Whether a call of [`CompletionBatch::in_submit_order`] is in progress.
    will_reverse: bool,
}

impl<'a> CompletionBatch<'a> {
    #[inline]
    pub(crate) fn new(completion: &'a Completion, thread_cx: Option<&'a ThreadContext>) -> Self {
        Self {
            completion,
            thread_cx,
            is_running: false,
            submitted: false,
            next: None,
            parent_holds: None,
            ended: SmallVec::new(),
            outgoing: SmallVec::new(),
            must_notify: false,
            will_reverse: false,
        }
    }

    /// A batch for an API call, which may come from inside a task or from outside.
    pub(crate) fn here(completion: &'a Completion) -> Self {
        Self::new(completion, completion.life.context().task().map(|running| running.thread_cx))
    }

    #[inline]
    pub(crate) fn for_run_loop(completion: &'a Completion, thread_cx: &'a ThreadContext) -> Self {
        let mut batch = Self::new(completion, Some(thread_cx));
        batch.is_running = true;
        batch
    }

    pub(crate) fn with_trace_writer(&self, write: impl FnOnce(&mut TraceWriter)) {
        match self.thread_cx.and_then(ThreadContext::try_permit) {
            Some(mut permit) => write(&mut permit.local.trace_writer),
            None => write(&mut self.completion.trace_writer.lock()),
        }
    }

    /// Lets go of `hold`, and moves the node on if that was the last.
    #[inline]
    pub(crate) fn advance(&mut self, hold: Hold) {
        if let Some(last) = hold.release() {
            match last.state().phase() {
                Phase::Running => self.ended.push(last),
                _ => self.ready(last),
            }
        }
    }

    /// Sends a node that waits for nothing to whatever runs it.
    #[inline]
    pub(crate) fn ready(&mut self, hold: Hold) {
        match hold.spec() {
            spec if spec.is_plain_thread() => self.ready_plain(hold),
            spec if spec.has(Spec::OPTIONS) => self.ready_with_options(hold),
            _ => self.ready_by_kind(hold),
        }
    }

    #[inline(never)]
    fn ready_with_options(&mut self, hold: Hold) {
        if hold.options().is_in_set { self.take_turns(hold) } else { self.ready_with_turns(hold) }
    }

    /// The same for a node that has its turn in each of its update sets.
    pub(super) fn ready_with_turns(&mut self, hold: Hold) {
        let hold = if hold.options().is_loop { self.start_loop(hold) } else { Some(hold) };
        match hold {
            // A device task that was submitted later may have had its turn first.
            Some(hold) if hold.options().is_in_set && self.completion.devices.is_active() => {
                self.pass_gate(hold)
            }
            hold => hold.into_iter().for_each(|hold| self.ready_by_kind(hold)),
        }
    }

    #[inline]
    fn ready_by_kind(&mut self, hold: Hold) {
        let spec = hold.spec();
        match spec.kind {
            Kind::Chip | Kind::Sub if !hold.enter(Phase::Ready) => self.ended.push(hold),
            Kind::Chip | Kind::Sub
                if !spec.has(Spec::STAGED) && hold.options().gate == Gate::None =>
            {
                self.send(hold)
            }
            _ => self.ready_special(hold),
        }
    }

    #[inline(always)]
    fn ready_plain(&mut self, hold: Hold) {
        let other = if self.is_running { self.next.replace(hold) } else { Some(hold) };
        if let Some(other) = other {
            self.queue(other);
        }
    }

    #[inline(never)]
    fn ready_special(&mut self, hold: Hold) {
        let may_have_copies = hold.kind() == Kind::Free && self.completion.devices.has_records();
        match hold.options().gate {
            Gate::None if !may_have_copies => self.route(hold),
            _ => self.pass_gate(hold),
        }
    }

    /// Sends on a ready node whose arguments on the host are current.
    pub(super) fn route(&mut self, hold: Hold) {
        let (executors, options) = (&self.completion.executors, hold.options());
        match hold.kind() {
            Kind::Chip | Kind::Sub if !hold.spec().has(Spec::STAGED) => self.send(hold),
            Kind::Chip | Kind::Sub => executors.staging.enter(hold, |staged| self.send(staged)),
            Kind::Hosted if hold.enter(Phase::Ready) && hold.spec().has(Spec::STAGED) => {
                executors.staging.enter(hold, |staged| self.send(staged))
            }
            Kind::Hosted => self.send(hold),
            // The hosts may have the only current copy of its bytes.
            Kind::Event | Kind::Free
                if executors.has_copies() && hold.args().iter().any(Arg::is_data) =>
            {
                self.send(hold)
            }
            Kind::Event | Kind::Free | Kind::Join => self.ended.push(hold),
            Kind::Launch if hold.enter(Phase::Running) => {
                self.in_submit_order(|batch| batch.completion.launches.start(hold, batch))
            }
            Kind::Launch => self.ended.push(hold),
            Kind::Thread | Kind::LocalChip | Kind::Orchestration => {
                let is_for_any_thread =
                    options.group_size == 1 && options.pin.is_none() && options.priority == 0;
                if is_for_any_thread { self.queue(hold) } else { self.send(hold) }
            }
        }
    }

    /// Adds a ready task, whose arguments have been staged if they need it, to those for the executors.
    #[inline]
    pub(crate) fn send(&mut self, hold: Hold) {
        self.outgoing.push(hold);
    }

    /// Queues a task that any thread may run: in this thread's deque, if it has one.
    #[inline]
    pub(crate) fn queue(&mut self, hold: Hold) {
        let Some(permit) = self.thread_cx.and_then(ThreadContext::try_permit) else {
            return self.send(hold);
        };
        match hold.enqueue() {
            Err(faulted) => self.ended.push(faulted),
            Ok(id) => {
                permit.push(id);
                self.must_notify = true;
            }
        }
    }

    /// Runs `release`, which makes nodes ready newest first, and reverses what it added to
    /// `outgoing`, so that the nodes are sent in submit order.
    #[inline]
    pub(crate) fn in_submit_order(&mut self, release: impl FnOnce(&mut Self)) {
        // A launch among the nodes releases its own tasks. Only the outermost call reverses.
        let (before, is_nested) = (self.outgoing.len(), mem::replace(&mut self.will_reverse, true));
        release(self);
        self.will_reverse = is_nested;
        if !is_nested {
            // A callback that ran meanwhile has sent them all.
            self.outgoing.get_mut(before..).into_iter().for_each(<[_]>::reverse);
        }
    }

    /// Ends a node, or one member of it, that has run or never will.
    #[inline]
    pub(crate) fn end(&mut self, hold: Hold) {
        if !hold.is_last() {
            hold.mark_started();
        }
        let Some(mut hold) = hold.release() else { return };
        let spec = hold.spec();
        let is_plain = matches!(spec.kind, Kind::Thread | Kind::Sub | Kind::Chip);
        // The pool handles the pin and the timeout of a child's task, so those options leave
        // nothing to clean up here. A thread task's timeout does.
        let is_placed_only = || match spec.kind {
            Kind::Thread => hold.options().is_queueing_only(),
            _ => hold.options().is_placement_only(),
        };
        if is_plain
            && !spec.has(Spec::STAGED | Spec::CALLS_BACK | Spec::TIMED)
            && (!spec.has(Spec::OPTIONS) || is_placed_only())
        {
            match hold.try_close() {
                Ok(closed) => return self.pass_on(closed, None),
                Err(unusual) => hold = unusual,
            }
        }
        if spec.kind == Kind::Join { self.end_join(hold) } else { self.conclude(hold) }
    }

    /// A join has no outcome of its own: its successors are cancelled in the name of its failed members.
    #[inline(never)]
    fn end_join(&mut self, hold: Hold) {
        let mut locked = hold.lock();
        let failure =
            locked.upstream_failure().map(|(failed, cause)| (failed.to_vec(), cause.clone()));
        // A domain clears the slots of its own joins: see `graph/joins.rs`.
        if hold.parent().is_some_and(|parent| parent.kind() == Kind::Launch) {
            locked.clear_failure();
        }
        drop(locked);
        self.pass_on(hold.close(), failure.as_ref().map(|(failed, cause)| (&failed[..], cause)));
    }

    /// [`CompletionBatch::end`] and [`CompletionBatch::flush`] for a thread task with no callback, and
    /// no option but a priority. True if it has certainly ended.
    #[inline(always)]
    pub(crate) fn end_plain(&mut self, hold: Hold) -> bool {
        let closed = if hold.is_last() { hold.try_close() } else { Err(hold) };
        let mut closed = match closed {
            Ok(closed) => closed,
            Err(unusual) => {
                self.ended.push(unusual);
                self.flush_now();
                return false;
            }
        };
        while closed.next_is(Spec::is_plain_thread) {
            let (successor, _) = closed.next().expect("it was looked at");
            if let Some(last) = successor.release() {
                self.ready_plain(last);
            }
        }
        if closed.waited.is_some() || closed.next_is(|_| true) {
            self.pass_on(closed, None);
        } else if let Some(parent) = closed.parent {
            self.release_parent(parent);
        }
        self.flush();
        true
    }

    pub(super) fn call_back(&mut self, callback: impl FnOnce()) {
        // What is ready must not wait for user code.
        self.send_outgoing();
        let deferred = RefCell::default();
        let call =
            || Frames::here().enter(&self.completion.life, Context::Callback(&deferred), callback);
        if !contain_panic(call) {
            log::error!("a completion callback panicked");
        }
        self.ended.extend(deferred.into_inner());
    }

    /// Releases the successors and the parent of a node that has ended, and wakes its waiters. With
    /// a `failure` (the failed tasks and the first cause), it cancels the successors that need the
    /// node's output.
    #[inline]
    pub(super) fn pass_on(&mut self, mut closed: Closed, failure: Option<(&[u64], &Error)>) {
        if let Some(failure) = failure {
            self.pass_on_failure(&mut closed, failure);
        } else if closed.next_is(|_| true) {
            self.in_submit_order(|batch| (&mut closed).for_each(|(next, _)| batch.advance(next)));
        }
        if let Some(parent) = closed.parent {
            self.release_parent(parent);
        }
        closed.waited.inspect(|&id| self.completion.graph.waiters.wake_for_task(id));
    }

    #[cold]
    fn pass_on_failure(&mut self, closed: &mut Closed, (failed, cause): (&[u64], &Error)) {
        let mut stops = Vec::new();
        self.in_submit_order(|batch| {
            for (successor, needs) in closed {
                if needs {
                    let mut locked = successor.lock();
                    locked.cancel_for_all(failed, cause);
                    stops.extend(super::events::stop(&mut locked, Reach::Indirect));
                }
                batch.advance(successor);
            }
        });
        stops.into_iter().for_each(|stop| stop.carry_out(self.completion, self));
    }

    #[inline(always)]
    fn release_parent(&mut self, mut parent: Hold) {
        if !self.is_running {
            return self.advance(parent);
        }
        if let Some((parent_holds, count)) = &mut self.parent_holds {
            match parent_holds.absorb(parent) {
                Ok(()) => return *count += 1,
                Err(other) => parent = other,
            }
        }
        self.release_parent_holds();
        self.parent_holds = Some((parent, 0));
    }

    fn release_parent_holds(&mut self) {
        if let Some((parent, count)) = self.parent_holds.take() {
            parent.shed(count);
            self.advance(parent);
        }
    }

    /// Releases `parent_holds`, unless `next`, which this thread is about to run, has the same
    /// parent and so keeps it from ending anyway.
    #[inline(always)]
    pub(crate) fn release_parent_unless_of(&mut self, next: Option<&Node>) {
        while let Some((parent_holds, _)) = &self.parent_holds
            && next
                .and_then(Node::parent)
                .is_none_or(|parent| !std::ptr::eq(parent, &**parent_holds))
        {
            self.release_parent_holds();
            self.flush();
        }
    }

    #[inline]
    fn send_outgoing(&mut self) {
        if !self.outgoing.is_empty() {
            self.send_outgoing_now();
        }
        if mem::take(&mut self.must_notify) {
            self.completion.executors.threads.permits.notify();
        }
    }

    /// Gives each executor all its tasks in one call.
    fn send_outgoing_now(&mut self) {
        if self.completion.devices.is_active() {
            self.admit_device_tasks();
        }
        // Events and releases are sent only to the hosts.
        let executor_of = |hold: &Hold| ExecutorId::of(hold.kind()).unwrap_or(ExecutorId::Hosts);
        self.outgoing.sort_by_key(executor_of);
        let mut all = self.outgoing.drain(..).peekable();
        while let Some(first) = all.next() {
            let id = executor_of(&first);
            let more = std::iter::from_fn(|| all.next_if(|hold| executor_of(hold) == id));
            let ready = std::iter::once(first).chain(more);
            on_executor!(self.completion.executors, id, |executor| {
                executor.dispatch(ready, self.submitted, &mut self.ended)
            });
        }
    }

    /// Ends the nodes in `ended` and sends the ready ones to their executors, until none is left.
    /// It leaves `next` and `parent_holds` to the run loop.
    #[inline(always)]
    pub(crate) fn flush(&mut self) {
        if !self.ended.is_empty() || !self.outgoing.is_empty() {
            self.flush_now();
        } else if mem::take(&mut self.must_notify) {
            self.completion.executors.threads.permits.notify();
        }
    }

    #[inline(never)]
    fn flush_now(&mut self) {
        loop {
            if !self.ended.is_empty() {
                self.end_all();
            }
            self.send_outgoing();
            if self.ended.is_empty() {
                return;
            }
        }
    }

    fn end_all(&mut self) {
        // A ring's answers arrive in submit order, and ending them in that order is cheaper. The
        // loop pops from the back, so the list is reversed first.
        self.ended.reverse();
        let mut cold = self.ended.len();
        while let Some(last) = self.ended.len().checked_sub(1) {
            if last < cold && last >= ABREAST - 1 {
                cold = last + 1 - ABREAST;
                prefetch_edges(&self.ended[cold..]);
                self.ended[cold..].iter().for_each(|hold| prefetch_cell(hold));
            }
            let hold = self.ended.pop().expect("it has a last");
            self.end(hold);
        }
    }

    /// Like [`CompletionBatch::flush`], but inside a completion callback it leaves the nodes in
    /// `ended` to the batch that called the callback.
    #[inline]
    pub(crate) fn finish(&mut self) {
        self.send_outgoing();
        if !self.ended.is_empty() {
            match self.completion.life.context() {
                Context::Callback(deferred) => deferred.borrow_mut().extend(self.ended.drain(..)),
                _ => self.flush(),
            }
        }
    }
}
