//! What happens when a hold is released: nodes become ready and go to their executors, or they end
//! and release their successors. Whichever thread released the hold does this work. It collects the
//! nodes in a [`CompletionBatch`] and loops over them, so that a long chain does not grow the
//! stack.

use std::cell::RefCell;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use smallvec::SmallVec;

use super::events::Reach;
use super::frame::{Context, Frames};
use super::results::prefetch_cell;
use super::run::ThreadContext;
use super::{Engine, Note};
use crate::error::contain_panic;
use crate::exec::pool::{COLLECT_BATCH, Collector, Ended};
use crate::exec::threads::{Member, Topic};
use crate::graph::tile::Tile;
use crate::graph::{
    Closed, Failure, Fault, Flag, Hold, Kind, Node, OnComplete, Phase, Spec, TaskId, prefetch_edges,
};
use crate::trace::{Mark, TraceWriter};
use crate::{Arg, Error, ErrorKind, log};

/// How many nodes that are about to end have their edges prefetched together.
const ABREAST: usize = 16;

pub(super) struct CompletionBatch<'a> {
    engine: &'a Engine,
    thread_cx: Option<&'a ThreadContext>,
    /// Whether the batch belongs to a thread's run loop. Only that loop runs `next` and releases
    /// `parent_holds`, so other batches leave both empty.
    is_running: bool,
    /// Whether its tasks come straight from a caller.
    pub(super) submitted: bool,
    /// The task that this thread runs next, without a queue in between.
    pub(super) next: Option<Hold>,
    /// A hold on the parent of the tasks that have just ended here, and the number of further holds
    /// merged into it. They are released together, so that siblings do not contend for the parent's
    /// counter.
    parent_holds: Option<(Hold, u32)>,
    /// Holds on nodes that will not run again.
    pub(super) ended: Ended,
    for_pools: [SmallVec<[Hold; COLLECT_BATCH]>; 2],
    /// Tasks for the shared queue. They became ready while this thread had no permit, and so no
    /// deque.
    for_threads: SmallVec<[u64; 32]>,
    must_notify: bool,
}

/// How deep `node` is nested in tasks. A launch has no function that could block, so the tasks of a
/// launch have depth 0, like those from outside.
pub(super) fn task_depth(node: &Node) -> u32 {
    let is_captured = node.parent().is_some_and(|parent| parent.kind() == Kind::Launch);
    if is_captured { 0 } else { node.order().depth }
}

impl<'a> CompletionBatch<'a> {
    #[inline]
    pub(super) fn new(engine: &'a Engine, thread_cx: Option<&'a ThreadContext>) -> Self {
        Self {
            engine,
            thread_cx,
            is_running: false,
            submitted: false,
            next: None,
            parent_holds: None,
            ended: SmallVec::new(),
            for_pools: [SmallVec::new(), SmallVec::new()],
            for_threads: SmallVec::new(),
            must_notify: false,
        }
    }

    /// A batch for an API call, which may come from inside a task or from outside.
    pub(super) fn here(engine: &'a Engine) -> Self {
        Self::new(engine, engine.context().task().map(|running| running.thread_cx))
    }

    #[inline]
    pub(super) fn for_run_loop(engine: &'a Engine, thread_cx: &'a ThreadContext) -> Self {
        let mut batch = Self::new(engine, Some(thread_cx));
        batch.is_running = true;
        batch
    }

    pub(super) fn with_trace_writer(&self, write: impl FnOnce(&mut TraceWriter)) {
        match self.thread_cx.and_then(ThreadContext::try_permit) {
            Some(mut permit) => write(&mut permit.local.trace_writer),
            None => write(&mut self.engine.trace_writer.lock()),
        }
    }

    /// Lets go of `hold`, and moves the node on if that was the last.
    #[inline]
    pub(super) fn advance(&mut self, hold: Hold) {
        if let Some(last) = hold.release() {
            match last.state().phase() {
                Phase::Running => self.ended.push(last),
                _ => self.ready(last),
            }
        }
    }

    /// Sends a node that waits for nothing to whatever runs it.
    #[inline]
    pub(super) fn ready(&mut self, hold: Hold) {
        let spec = hold.spec();
        match spec.kind {
            _ if spec.is_plain_thread() => self.ready_plain(hold),
            Kind::Chip | Kind::Sub if !hold.enter(Phase::Ready) => self.ended.push(hold),
            Kind::Chip | Kind::Sub if !spec.has(Spec::STAGED) => {
                self.for_pools[spec.kind as usize].push(hold)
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
        let (engine, options) = (self.engine, *hold.options());
        let threads = &engine.threads;
        match hold.kind() {
            Kind::Chip | Kind::Sub => engine.staging.enter(hold, |staged| self.send_staged(staged)),
            Kind::Hosted if hold.enter(Phase::Ready) && hold.spec().has(Spec::STAGED) => {
                engine.staging.enter(hold, |staged| self.send_staged(staged))
            }
            Kind::Hosted => engine.tell_hosts(Note::Ready(hold)),
            Kind::Event | Kind::Free
                if engine.has_copies() && hold.args().iter().any(Arg::is_data) =>
            {
                engine.tell_hosts(Note::Ready(hold))
            }
            Kind::Event | Kind::Free | Kind::Join => self.ended.push(hold),
            Kind::Launch if hold.enter(Phase::Running) => {
                self.in_submit_order(|batch| engine.start_launch(hold, batch))
            }
            Kind::Launch => self.ended.push(hold),
            _ if options.group_size > 1 && hold.enter(Phase::Ready) => {
                let mut members: Vec<_> = (0..options.group_size - 1)
                    .map(|rank| Member { hold: hold.share(), rank })
                    .collect();
                members.push(Member { hold, rank: options.group_size - 1 });
                let first = options.pin.map(|pin| pin as usize);
                threads.permits.add_gang(members, first, options.priority, || threads.has_work());
            }
            _ if options.pin.is_none() && options.priority == 0 => self.queue(hold),
            _ => match (task_depth(&hold), hold.enqueue(), options.pin) {
                (_, Err(faulted), _) => self.ended.push(faulted),
                (_, Ok(id), None) => {
                    threads.push_shared(options.priority, [id]);
                    self.must_notify = true;
                }
                (depth, Ok(id), Some(thread)) => {
                    threads.push_pinned(thread as usize, options.priority, depth, id);
                    // The thread may be asleep inside a task, among the waiters.
                    fence(SeqCst);
                    if engine.blocked.load(Relaxed) != 0 {
                        engine.waiters.wake(Topic::Pinned(thread as usize));
                    }
                }
            },
        }
    }

    pub(super) fn send_staged(&mut self, hold: Hold) {
        match hold.kind().pool() {
            Some(pool) => self.for_pools[pool].push(hold),
            None => self.engine.tell_hosts(Note::Ready(hold)),
        }
    }

    /// Puts a task that any thread may run in a queue.
    #[inline]
    pub(super) fn queue(&mut self, hold: Hold) {
        match hold.enqueue() {
            Err(faulted) => self.ended.push(faulted),
            Ok(id) => {
                match self.thread_cx.and_then(ThreadContext::try_permit) {
                    Some(permit) => permit.push(id),
                    None => self.for_threads.push(id),
                }
                self.must_notify = true;
            }
        }
    }

    /// Runs `release`, which makes nodes ready newest first, and reverses what it added to the
    /// outgoing lists, so that the nodes are sent in submit order.
    #[inline]
    fn in_submit_order(&mut self, release: impl FnOnce(&mut Self)) {
        let before = [self.for_pools[0].len(), self.for_pools[1].len(), self.for_threads.len()];
        release(self);
        if self.has_outgoing() {
            self.for_pools[0][before[0]..].reverse();
            self.for_pools[1][before[1]..].reverse();
            self.for_threads[before[2]..].reverse();
        }
    }

    #[inline(always)]
    fn has_outgoing(&self) -> bool {
        self.for_pools[0].len() | self.for_pools[1].len() | self.for_threads.len() != 0
    }

    /// Ends a node, or one member of it, that has run or never will.
    #[inline]
    pub(super) fn end(&mut self, hold: Hold) {
        if !hold.is_last() {
            hold.mark_started();
        }
        let Some(mut hold) = hold.release() else { return };
        let spec = hold.spec();
        let is_plain = matches!(spec.kind, Kind::Thread | Kind::Sub | Kind::Chip);
        // The pool handles the pin and the timeout of a child's task, so those options leave
        // nothing to clean up here.
        let is_placed_only = || spec.kind.pool().is_some() && hold.options().is_placement_only();
        if is_plain
            && !spec.has(Spec::STAGED | Spec::CALLS_BACK)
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

    /// [`CompletionBatch::end`] and [`CompletionBatch::flush`] for a thread task with no option or
    /// callback. True if it has certainly ended.
    #[inline(always)]
    pub(super) fn end_plain(&mut self, hold: Hold) -> bool {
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

    /// Decides a node's outcome, and does all that has to be done before anyone sees it end.
    #[inline(never)]
    fn conclude(&mut self, mut hold: Hold) {
        let (engine, spec, id) = (self.engine, hold.spec(), hold.id());
        engine.table.prefetch_all_after(&hold);
        prefetch_cell(&hold);
        let mut locked = hold.lock();
        if locked.state().has(Flag::Calling) {
            drop(locked);
            return self.ended.extend(hold.put_off_if_calling());
        }
        if engine.must_write_back(&locked) {
            locked.set(Flag::WrittenBack, true);
            drop(locked);
            return engine.tell_hosts(Note::Conclude(hold));
        }
        let was_reported = locked.state().has(Flag::Known);
        // A cancel that came after the child's answer is too late: successors may have run behind it.
        let was_answered = spec.kind.pool().is_some() && hold.whereabouts().is_some();
        let mut fault = locked.take_fault().filter(|_| !was_answered);
        if fault.is_some() && locked.state().has(Flag::Nests) {
            // The failures of nested tasks count only if this task has not been told of them.
            let unhandled = engine.failures.end_parent(id);
            fault = fault.filter(|fault| !matches!(fault, Fault::Nested { .. })).or(unhandled);
        }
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
            engine.timers.remove(deadline, id);
        }
        domains.into_iter().for_each(|domain| engine.recycle(domain, self.thread_cx));
        if spec.has(Spec::STAGED) {
            engine.staging.leave(&mut hold, fault.is_none(), |staged| self.send_staged(staged));
        }
        if is_retried {
            engine.retried.fetch_add(1, Relaxed);
            return self.ready(hold);
        }
        if spec.kind == Kind::Free {
            engine.release_buffer(Tile::of(&hold.args()[0]).expect("a buffer has bytes"));
        }
        attachment.into_iter().for_each(|launch| engine.end_launch(launch));
        if spec.has(Spec::TRACED) {
            self.mark(&hold, fault.as_ref());
        }
        let failure = fault.map(|fault| engine.record_failure(&hold, fault, upstream));
        if let Some(failure) = &failure {
            if hold.parent().is_none() {
                engine.link_all();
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
        failure.as_ref().inspect(|_| engine.failures.note_end(id));
        self.pass_on(closed, failure.as_ref().map(|it| (std::slice::from_ref(&id), &it.origin)));
    }

    /// Tells the log and the failure hook of a node that has failed.
    #[cold]
    fn announce(&mut self, node: &Node, failure: &Failure) {
        let engine = self.engine;
        engine.log_failure(failure);
        let hook = engine.failure_hook.lock().clone();
        if let Some(hook) = hook.filter(|_| failure.fault.kind() != ErrorKind::Cancelled) {
            let error = engine.describe(failure.label, &failure.fault);
            self.call_back(|| hook(TaskId(node.id()), &error, node.params()));
        }
    }

    /// Gives the outcome of `id` to those who asked for it.
    pub(super) fn report(
        &mut self,
        id: u64,
        failure: Option<&Failure>,
        callback: Option<OnComplete>,
        notify: bool,
    ) {
        let error = failure.map(|failure| self.engine.describe(failure.label, &failure.fault));
        if let Some(callback) = callback {
            self.call_back(|| callback.call(TaskId(id), error.as_ref().map_or(Ok(()), Err)));
        }
        if notify {
            self.engine.completion_queue.push(TaskId(id), error);
        }
    }

    /// Records a trace mark for a node that has no traced run: it was cancelled or lost, or is an
    /// event or a launch.
    fn mark(&self, node: &Node, fault: Option<&Fault>) {
        let mark = match (node.kind(), fault.map(Fault::kind)) {
            (_, Some(ErrorKind::Cancelled)) => Mark::Cancelled,
            (Kind::Event, _) => Mark::Event,
            (Kind::Launch, _) => Mark::Launch,
            (
                Kind::Chip | Kind::Sub | Kind::Hosted,
                Some(ErrorKind::WorkerDied | ErrorKind::Timeout),
            ) => Mark::Lost,
            _ => return,
        };
        self.with_trace_writer(|trace_writer| {
            trace_writer.mark(&self.engine.tracer, node.id(), mark, node.spec().callable)
        });
    }

    pub(super) fn call_back(&mut self, callback: impl FnOnce()) {
        // What is ready must not wait for user code.
        self.send_outgoing();
        let deferred = RefCell::default();
        let call = || Frames::here().enter(self.engine, Context::Callback(&deferred), callback);
        if !contain_panic(call) {
            log::error!("a completion callback panicked");
        }
        self.ended.extend(deferred.into_inner());
    }

    /// Releases the successors and the parent of a node that has ended, and wakes its waiters. With
    /// a `failure` (the failed tasks and the first cause), it cancels the successors that need the
    /// node's output.
    #[inline]
    fn pass_on(&mut self, mut closed: Closed, failure: Option<(&[u64], &Error)>) {
        if let Some(failure) = failure {
            self.pass_on_failure(&mut closed, failure);
        } else if closed.next_is(|_| true) {
            self.in_submit_order(|batch| (&mut closed).for_each(|(next, _)| batch.advance(next)));
        }
        if let Some(parent) = closed.parent {
            self.release_parent(parent);
        }
        closed.waited.inspect(|&id| self.engine.waiters.wake_for_task(id));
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
        stops.into_iter().for_each(|stop| stop.carry_out(self.engine, self));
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
    pub(super) fn release_parent_unless_of(&mut self, next: Option<&Node>) {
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
        if self.has_outgoing() {
            self.send_outgoing_now();
        }
        if std::mem::take(&mut self.must_notify) {
            self.engine.threads.permits.notify();
        }
    }

    fn send_outgoing_now(&mut self) {
        for (pool, ready) in self.engine.pools.iter().zip(&mut self.for_pools) {
            if !ready.is_empty() {
                pool.enqueue(ready.drain(..), self.submitted, &mut self.ended);
            }
        }
        if !self.for_threads.is_empty() {
            self.engine.threads.push_shared(0, self.for_threads.drain(..));
        }
    }

    /// Ends the nodes in `ended` and sends the ready ones to their executors, until none is left.
    /// It leaves `next` and `parent_holds` to the run loop.
    #[inline(always)]
    pub(super) fn flush(&mut self) {
        if !self.ended.is_empty() || self.has_outgoing() {
            self.flush_now();
        } else if std::mem::take(&mut self.must_notify) {
            self.engine.threads.permits.notify();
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
    pub(super) fn finish(&mut self) {
        self.send_outgoing();
        if !self.ended.is_empty() {
            match self.engine.context() {
                Context::Callback(deferred) => deferred.borrow_mut().extend(self.ended.drain(..)),
                _ => self.flush(),
            }
        }
    }
}

/// How many tasks a collection ended, and how many are still in rings.
#[derive(Default)]
pub(super) struct Collected {
    pub(super) ended: usize,
    pub(super) in_rings: usize,
}

impl Engine {
    /// Collects the children's answers.
    #[inline]
    pub(super) fn collect(
        &self,
        thread_cx: Option<&ThreadContext>,
        collector: Collector,
    ) -> Collected {
        let mut collected = Collected::default();
        for pool in self.pools.iter().filter(|pool| pool.busy() != 0) {
            let mut batch = CompletionBatch::new(self, thread_cx);
            // Bounded, so that children which keep answering cannot keep the collector here.
            for _ in 0..64 {
                let in_rings = pool.collect(collector, &mut batch.ended);
                let count = batch.ended.len();
                collected.ended += count;
                batch.finish();
                if count < COLLECT_BATCH {
                    collected.in_rings += in_rings;
                    break;
                }
            }
        }
        collected
    }
}
