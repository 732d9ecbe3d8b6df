//! Running thread tasks: the loop of a pool thread, which a helping caller shares.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::JoinHandle;

use super::buffers::Buffers;
use super::completion::{Completion, CompletionBatch};
use super::context::{Context, Parker, Running, ThreadContext, recycle};
use super::executors::{Executors, FIRST_THREAD};
use super::lifecycle::Lifecycle;
use super::registry::Registry;
use super::task_graph::TaskGraph;
use crate::call::{Call, Place, Work};
use crate::collective::ThreadGroups;
use crate::error::error;
use crate::exception::{Exceptions, Thrown};
use crate::exec::threads::{Grant, Member};
use crate::graph::{Fault, Flag, Hold, Kind, Node, Options, Phase, Spec, Start};
use crate::spin::Spin;
use crate::sync::Mutex;
use crate::{Error, ErrorKind, clock, os};

/// After this many tasks in a row whose predecessors were unfinished, `find` returns, so that the
/// thread can see whether its permit is wanted.
const MOST_EARLY: usize = 256;

/// A thread that has run this many tasks of a stream in a row is likely to run the next ones too.
const ALONE: u64 = 48;

/// Decides which tasks a thread runs, and for how long.
pub(crate) trait Policy {
    /// Whether it stops after the task that it has just run.
    fn is_done(&mut self) -> bool;
    fn wants(&mut self, task: &Node) -> bool;
}

/// The policy of a pool thread, which runs any task and never stops by itself.
struct Anything;

impl Policy for Anything {
    #[inline(always)]
    fn is_done(&mut self) -> bool {
        false
    }

    #[inline(always)]
    fn wants(&mut self, _: &Node) -> bool {
        true
    }
}

pub(crate) struct Runner {
    pub(super) life: Arc<Lifecycle>,
    pub(super) registry: Arc<Registry>,
    pub(super) graph: Arc<TaskGraph>,
    pub(super) executors: Arc<Executors>,
    pub(super) completion: Arc<Completion>,
    pub(super) buffers: Arc<Buffers>,
    /// The pool threads. There are more of them than permits once tasks have blocked.
    pub(super) handles: Mutex<Vec<JoinHandle<()>>>,
    pub(super) stack_bytes: usize,
    /// Where the members of a running group meet for their collectives.
    pub(super) thread_groups: ThreadGroups,
    pub(super) exceptions: Exceptions,
}

impl Runner {
    /// Adds a pool thread to `handles`, confined to `cpus` if there are any.
    pub(super) fn spawn_thread(
        self: &Arc<Self>,
        handles: &mut Vec<JoinHandle<()>>,
        cpus: Vec<u32>,
    ) -> crate::Result<()> {
        let index = handles.len();
        let (runner, engine, parker) = (self.clone(), self.life.keep_alive(), Parker::new(index));
        let (report, pinned) = (!cpus.is_empty()).then(mpsc::channel).unzip();
        let own = parker.clone();
        handles.push(os::spawn_thread(
            &format!("dw-thread-{index}"),
            self.stack_bytes,
            move || {
                report.map(|report| report.send(os::pin_to_cpus(&cpus)));
                runner.serve(&own);
                drop((runner, engine));
            },
        )?);
        self.executors.threads.park(&parker, None);
        let pinned = pinned.and_then(|pinned| pinned.recv().ok()).unwrap_or(Ok(()));
        pinned.map_err(|error| error.within(format_args!("thread {index}")))
    }

    /// The main loop of a pool thread. The thread has already been registered as parked.
    fn serve(&self, parker: &Arc<Parker>) {
        let (thread_cx, threads) =
            (ThreadContext::new(Some(parker.index)), &self.executors.threads);
        loop {
            let (permit, mut is_counted, member) = match parker.sleep() {
                Grant::Quit => return,
                Grant::Search(permit) => (permit, true, None),
                Grant::Permit(permit) => (permit, false, None),
                Grant::Member(permit, member) => (permit, false, Some(member)),
            };
            thread_cx.permit.replace(Some(permit));
            let mut expects_gang = false;
            if let Some(member) = member {
                self.run_member(&thread_cx, member);
                // Another group is likely to follow, and can start at once on threads that are parked.
                expects_gang = !threads.has_work();
            }
            // A thread that has claimed a permit runs one task before it offers the permit again.
            let mut may_stay = !expects_gang && !threads.permits.is_wanted()
                || is_counted
                || threads.has_pinned_work(thread_cx.thread);
            while may_stay {
                let is_counted = std::mem::take(&mut is_counted);
                let Some(hold) = threads.search(is_counted, || self.find(&thread_cx)) else {
                    break;
                };
                self.work(&thread_cx, hold, &mut Anything);
                may_stay = !threads.permits.is_wanted();
            }
            threads.park(parker, thread_cx.permit.take());
            // That group, or one that waits for its other threads, should need no system call.
            let mut spin = Spin::new(threads.spin_budget);
            while (expects_gang || threads.permits.awaits_gang())
                && !parker.has_grant()
                && spin.again()
            {}
        }
    }

    /// The next task in the queues for `thread_cx`, started. There may be one even after `None`.
    #[inline(always)]
    pub(super) fn find(&self, thread_cx: &ThreadContext) -> Option<Hold> {
        let (mut permit, mut early) = (thread_cx.permit(), 0);
        while early < MOST_EARLY {
            // A thread that runs a stream alone prefetches in `execute` instead, a few tasks ahead.
            let is_alone = permit.local.ended_range.len() >= ALONE;
            let prefetch = move |id| {
                if !is_alone {
                    self.graph.table.prefetch_queued(id);
                }
            };
            let id = self.executors.threads.find(&mut permit, thread_cx.thread, prefetch)?;
            match self.graph.table.start(id, &permit.local.ended_range) {
                Start::Started(hold) => return Some(hold),
                Start::Early => (early, permit.is_ahead) = (early + 1, true),
                Start::Stale => {}
            }
        }
        None
    }

    /// Runs `first`, and then further tasks until there are none, the permit is wanted or `policy`
    /// says so.
    #[inline]
    pub(super) fn work(&self, thread_cx: &ThreadContext, first: Hold, policy: &mut impl Policy) {
        let mut batch = CompletionBatch::for_run_loop(&self.completion, thread_cx);
        let mut hold = first;
        loop {
            let ended = self.execute(&mut batch, thread_cx, hold, 0);
            let may_go_on = {
                let mut permit = thread_cx.permit();
                permit.local.ended_range.extend(ended);
                self.executors.threads.count_run(&mut permit, thread_cx.thread)
            };
            if policy.is_done() || !may_go_on && self.executors.threads.permits.is_wanted() {
                break;
            }
            let Some(next) = self.choose(&mut batch, thread_cx, may_go_on) else { break };
            if !policy.wants(&next) {
                self.put_back(thread_cx, next);
                break;
            }
            batch.release_parent_unless_of(Some(&next));
            if let Some(other) = batch.next.take() {
                batch.queue(other);
                batch.flush();
            }
            hold = next;
        }
        loop {
            batch.release_parent_unless_of(None);
            let Some(left) = batch.next.take() else { return };
            batch.queue(left);
            batch.flush();
        }
    }

    /// Leaves a task that `thread_cx` has started, but not run, to another thread.
    #[cold]
    pub(super) fn put_back(&self, thread_cx: &ThreadContext, hold: Hold) {
        let priority = hold.options().priority;
        match hold.enqueue() {
            Ok(id) => self.executors.threads.put_back(&thread_cx.permit(), priority, id),
            // It has a fault, so its function is not called.
            Err(faulted) => self.run_one(thread_cx, faulted, 0),
        }
        self.executors.threads.permits.notify();
    }

    #[inline(always)]
    fn choose(
        &self,
        batch: &mut CompletionBatch<'_>,
        thread_cx: &ThreadContext,
        may_go_on: bool,
    ) -> Option<Hold> {
        loop {
            if let Some(next) = batch.next.take() {
                if may_go_on {
                    next.mark_started();
                    return Some(next);
                }
                batch.queue(next);
                batch.flush();
            } else if let Some(found) = self.find(thread_cx) {
                return Some(found);
            } else {
                batch.release_parent_unless_of(None);
                batch.next.as_ref()?;
            }
        }
    }

    pub(super) fn run_member(&self, thread_cx: &ThreadContext, Member { hold, rank }: Member) {
        hold.mark_started();
        self.run_one(thread_cx, hold, rank);
    }

    /// Runs one started task, or member, and queues what that makes ready.
    pub(super) fn run_one(&self, thread_cx: &ThreadContext, hold: Hold, rank: u32) {
        let mut batch = CompletionBatch::new(&self.completion, Some(thread_cx));
        self.execute(&mut batch, thread_cx, hold, rank);
    }

    /// Gives the task's `Node::serial` if it has certainly ended, or else 0.
    #[inline(always)]
    fn execute(
        &self,
        batch: &mut CompletionBatch<'_>,
        thread_cx: &ThreadContext,
        hold: Hold,
        rank: u32,
    ) -> u64 {
        debug_assert_eq!(hold.state().phase(), Phase::Running);
        let is_ranked = || hold.kind() == Kind::Thread && hold.options().is_priority_only();
        if hold.spec().has(Spec::CALLS_BACK | Spec::INLINE_REPLAY)
            || hold.spec().has(Spec::OPTIONS) && !is_ranked()
            || hold.kind() == Kind::Launch
            || hold.state().has(Flag::Faulted)
        {
            self.execute_unusual(batch, thread_cx, hold, rank);
            return 0;
        }
        let (serial, mut permit) = (hold.serial(), thread_cx.permit());
        let priority = if hold.spec().has(Spec::OPTIONS) { hold.options().priority } else { 0 };
        if priority != 0 {
            self.graph.table.prefetch_all_after(&hold);
        } else if serial == 0 || permit.local.ended_range.len() >= ALONE {
            // When several threads share a stream, another thread may run the later task, so
            // prefetching it would be wasted.
            self.graph.table.prefetch_after(&hold);
        }
        self.executors.threads.keep_distance(&mut permit, thread_cx.thread, serial, priority);
        drop(permit);
        if hold.spec().has(Spec::TIMED) {
            return if self.execute_timed(batch, thread_cx, hold) { serial } else { 0 };
        }
        self.call_plain(thread_cx, &hold, clock::coarse_ms());
        if batch.end_plain(hold) { serial } else { 0 }
    }

    /// True if the task has certainly ended.
    #[inline(never)]
    fn execute_timed(
        &self,
        batch: &mut CompletionBatch<'_>,
        thread_cx: &ThreadContext,
        hold: Hold,
    ) -> bool {
        let (id, permit) = (hold.id(), thread_cx.permit());
        self.completion.start_permit_timer(permit.index, permit.local.last_timed, &hold);
        drop(permit);
        self.call_plain(thread_cx, &hold, clock::coarse_ms());
        let has_ended = batch.end_plain(hold);
        thread_cx.permit().local.last_timed = if has_ended { id } else { 0 };
        has_ended
    }

    /// Calls the function of a thread task that has no option but a priority, at the millisecond `now`.
    #[inline(always)]
    pub(super) fn call_plain(&self, thread_cx: &ThreadContext, hold: &Hold, now: u32) {
        let spec = Spec { kind: Kind::Thread, ..hold.spec() };
        self.call(thread_cx, hold, spec, &Options::NONE, hold.plain_work(hold.args()), now);
    }

    #[inline(never)]
    fn execute_unusual(
        &self,
        batch: &mut CompletionBatch<'_>,
        thread_cx: &ThreadContext,
        hold: Hold,
        rank: u32,
    ) {
        if hold.spec().has(Spec::INLINE_REPLAY) {
            return super::replay::replay_inline(self, batch, thread_cx, hold);
        }
        if hold.kind() == Kind::Launch && !hold.state().has(Flag::Faulted) {
            batch.in_submit_order(|batch| self.completion.launches.start(hold, batch));
            return batch.flush();
        }
        if hold.options().is_loop {
            return self.share_loop(batch, thread_cx, hold);
        }
        self.graph.table.prefetch_all_after(&hold);
        let options @ &Options { priority, .. } = hold.options();
        if priority != 0 && options.is_timing_only() {
            let (threads, serial) = (&self.executors.threads, hold.serial());
            threads.keep_distance(&mut thread_cx.permit(), thread_cx.thread, serial, priority);
        }
        // The members of a group all start, since they may wait for each other.
        if !hold.state().has(Flag::Faulted) || hold.options().group_size > 1 {
            let call = |work: Work<'_>| {
                self.call(thread_cx, &hold, hold.spec(), hold.options(), work, clock::coarse_ms());
                Ok(())
            };
            let called = match hold
                .is_device_task()
                .then(|| self.completion.devices.local_memory())
                .flatten()
            {
                Some(memory) => memory.with_addresses(hold.work(rank), call),
                None => call(hold.work(rank)),
            };
            called.unwrap_or_else(|why| {
                hold.lock().fail(Fault::own(error!(TaskFailed, "cannot run: {why}")))
            });
        }
        batch.end(hold);
        batch.flush();
    }

    #[inline(always)]
    pub(super) fn call(
        &self,
        thread_cx: &ThreadContext,
        hold: &Hold,
        spec: Spec,
        options: &Options,
        work: Work<'_>,
        now: u32,
    ) {
        let rank = work.rank;
        let index = options.pin.map_or_else(|| thread_cx.permit().index, |first| first + rank);
        let place = self.executors.place(spec.kind, index);
        hold.set_whereabouts(Some((FIRST_THREAD + index, now)));
        if options.timeout != 0 && rank == 0 {
            self.completion.start_timer(hold);
        }
        let function =
            &self.registry.callable_of_node(spec.callable).expect("it was registered").function;
        // It owns memory only if `wind_up` is called, which takes that.
        let mut running = ManuallyDrop::new(Running {
            hold,
            thread_cx,
            domain: RefCell::default(),
            scopes: RefCell::default(),
        });
        let began = spec.has(Spec::TRACED).then(clock::ticks);
        let outcome = thread_cx.frames.enter(
            &self.life,
            Context::Task(&running),
            #[inline(always)]
            || match work.group_size {
                1 => function.call(work, place, hold.stop_flag()),
                _ => self.thread_groups.call(function, work, place, hold.stop_flag()),
            },
        );
        if let Some(began) = began {
            let ticks = [began, clock::ticks()];
            thread_cx.permit().local.trace_writer.run(
                &self.graph.tracer,
                hold.id(),
                spec.callable,
                place,
                ticks,
                outcome.is_ok(),
            );
        }
        if outcome.is_err()
            || running.domain.get_mut().is_some()
            || running.scopes.get_mut().capacity() != 0
        {
            self.wind_up(&running, place, outcome);
        }
    }

    /// Keeps what the task of `call` has thrown for its failure, if that is the one on this thread.
    pub(crate) fn keep_exception(&self, call: &Call, thrown: Thrown) {
        let is_caller = |it: &&Running| std::ptr::eq(it.hold.stop_flag(), call.stop_flag());
        if let Some(running) = self.life.context().task().filter(is_caller) {
            running.thread_cx.exception.set(Some((running.hold.id(), self.exceptions.add(thrown))));
        }
    }

    /// If all that is nested in `running` has ended, and nothing has failed, lets the task end as if it
    /// had nested nothing. That is the usual case in a recursive program.
    #[inline(always)]
    fn forget_nested(&self, running: &Running<'_>) -> bool {
        let hold = running.hold;
        // The end of a parent brings home what its nested tasks have left on devices.
        if hold.spec().has(Spec::OPTIONS | Spec::INLINE_REPLAY)
            || !hold.is_last()
            || self.completion.devices.is_active()
        {
            return false;
        }
        let mut locked = hold.lock();
        if locked.state().has(Flag::Faulted) || locked.nested_sets.is_some() {
            return false;
        }
        locked.set(Flag::Nests, false);
        drop(locked);
        if let Some(domain) = running.domain.take() {
            recycle(domain, &self.graph.table, Some(running.thread_cx));
        }
        true
    }

    /// Cleans up after a function that has failed, submitted nested tasks or left a scope open.
    #[inline(never)]
    fn wind_up(&self, running: &Running<'_>, place: Place, outcome: Result<(), String>) {
        for scope in running.scopes.take() {
            self.buffers.free_scope(Some(running), scope);
        }
        if outcome.is_ok() && self.forget_nested(running) {
            return;
        }
        let fault = outcome.err().map(|cause| {
            let thrown = running.thread_cx.exception.take().filter(|it| it.0 == running.hold.id());
            let message = format!("failed on {place}: {cause}");
            Fault::own(Error::thrown(ErrorKind::TaskFailed, message, thrown.map(|it| it.1)))
        });
        let mut locked = running.hold.lock();
        locked.domains.extend(running.domain.take());
        locked.set(Flag::Resting, running.hold.options().group_size == 1);
        if let Some(fault) = fault {
            locked.fail(fault);
            running.hold.stop_flag().store(1, Relaxed);
            let has_nested = locked.state().has(Flag::Nests);
            drop(locked);
            // The other members or chunks may be blocked in a wait, where they cannot see the flag.
            let options = running.hold.options();
            if has_nested && (options.group_size > 1 || options.is_loop) {
                self.completion.cancel_nested(running.hold.id());
            }
        }
    }
}
