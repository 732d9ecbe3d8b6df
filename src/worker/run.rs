//! Running thread tasks: the loop of a pool thread, which a helping caller shares.

use std::cell::{RefCell, RefMut};
use std::mem::{ManuallyDrop, MaybeUninit};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Engine;
use super::flow::Flow;
use super::frame::{Context, Frames, Running};
use crate::call::{Place, Work};
use crate::clock;
use crate::error::error;
use crate::graph::{Domain, Fault, Flag, Hold, Kind, Node, Options, Phase, Spec, Start, Streak};
use crate::limits::MAX_WORKERS;
use crate::sched::{self, Grant, Member};
use crate::trace::TraceWriter;

/// In a node's whereabouts, threads are numbered from here on, after the children.
pub(super) const FIRST_THREAD: u32 = 2 * MAX_WORKERS;
/// The most domains that a seat keeps for the next tasks that nest.
const SPARE_DOMAINS: usize = 64;

/// A thread that has linked this many tasks in a row looks up, in case it is needed elsewhere.
const MOST_EARLY: usize = 256;

/// A thread that has run this many tasks of a stream in a row is likely to run the next ones too.
const ALONE: u64 = 48;

/// What is kept with a seat.
#[derive(Default)]
pub(super) struct Local {
    pub(super) trace_writer: TraceWriter,
    streak: Streak,
    #[expect(clippy::vec_box, reason = "they move in and out of task slots")]
    pub(super) domains: Vec<Box<Domain>>,
}

pub(super) type Seat = sched::Seat<Local>;
pub(super) type Parker = sched::Parker<Box<Seat>, Member>;

/// A thread that runs tasks, and the seat that it has at the moment. The seat is never borrowed
/// while user code runs.
pub(super) struct Hand {
    pub(super) seat: RefCell<Option<Box<Seat>>>,
    /// Its index, if it is a pool thread.
    pub(super) thread: Option<usize>,
    pub(super) frames: Frames,
}

impl Hand {
    pub(super) fn new(thread: Option<usize>) -> Self {
        Self { seat: RefCell::new(None), thread, frames: Frames::here() }
    }

    #[inline]
    pub(super) fn try_seat(&self) -> Option<RefMut<'_, Seat>> {
        RefMut::filter_map(self.seat.borrow_mut(), |seat| seat.as_deref_mut()).ok()
    }

    #[inline]
    pub(super) fn seat(&self) -> RefMut<'_, Seat> {
        RefMut::map(self.seat.borrow_mut(), |seat| {
            seat.as_deref_mut().expect("a thread that runs a task has a seat")
        })
    }
}

/// Decides which tasks a thread runs, and for how long.
pub(super) trait Policy {
    /// Whether it stops after the task that it has just run.
    fn is_done(&mut self) -> bool;
    fn wants(&mut self, task: &Node) -> bool;
}

/// That of a pool thread.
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

impl Engine {
    /// The life of a pool thread, which has been entered as parked.
    pub(super) fn serve(&self, parker: &Arc<Parker>) {
        let (hand, threads) = (Hand::new(Some(parker.index)), &self.threads);
        loop {
            let (seat, mut is_counted, member) = match parker.sleep() {
                Grant::Quit => return,
                Grant::Search(seat) => (seat, true, None),
                Grant::Seat(seat) => (seat, false, None),
                Grant::Member(seat, member) => (seat, false, Some(member)),
            };
            hand.seat.replace(Some(seat));
            if let Some(Member { hold, rank }) = member {
                hold.mark_started();
                self.run_one(&hand, hold, rank);
            }
            // A thread that has claimed a seat runs one task before it offers the seat again.
            let mut may_stay =
                !threads.seating.is_wanted() || is_counted || threads.has_pinned_work(hand.thread);
            while may_stay {
                let is_counted = std::mem::take(&mut is_counted);
                let Some(hold) = threads.search(is_counted, || self.find(&hand)) else { break };
                self.work(&hand, hold, &mut Anything);
                may_stay = !threads.seating.is_wanted();
            }
            threads.park(parker, hand.seat.take());
        }
    }

    /// The next task in the queues for `hand`, started. There may be one even after `None`.
    #[inline(always)]
    pub(super) fn find(&self, hand: &Hand) -> Option<Hold> {
        let (mut seat, mut early) = (hand.seat(), 0);
        while early < MOST_EARLY {
            // A thread that is alone prefetches as it goes.
            let is_alone = seat.local.streak.len() >= ALONE;
            let prefetch = move |id| {
                if !is_alone {
                    self.table.prefetch_queued(id);
                }
            };
            let id = self.threads.find(&mut seat, hand.thread, prefetch)?;
            match self.table.start(id, &seat.local.streak) {
                Start::Started(hold) => return Some(hold),
                Start::Early => (early, seat.is_ahead) = (early + 1, true),
                Start::Stale => {}
            }
        }
        None
    }

    /// Runs `first`, and then further tasks until there are none, the seat is wanted or `policy`
    /// says so.
    #[inline]
    pub(super) fn work(&self, hand: &Hand, first: Hold, policy: &mut impl Policy) {
        let mut flow = Flow::for_run_loop(self, hand);
        let mut hold = first;
        loop {
            let ended = self.execute(&mut flow, hand, hold, 0);
            let may_go_on = {
                let mut seat = hand.seat();
                seat.local.streak.extend(ended);
                self.threads.count_run(&mut seat, hand.thread)
            };
            if policy.is_done() || !may_go_on && self.threads.seating.is_wanted() {
                break;
            }
            let Some(next) = self.choose(&mut flow, hand, may_go_on) else { break };
            if !policy.wants(&next) {
                self.put_back(hand, next);
                break;
            }
            flow.pay_unless_parent_of(Some(&next));
            if let Some(other) = flow.next.take() {
                flow.queue(other);
                flow.settle();
            }
            hold = next;
        }
        loop {
            flow.pay_unless_parent_of(None);
            let Some(left) = flow.next.take() else { return };
            flow.queue(left);
            flow.settle();
        }
    }

    /// Leaves a task that `hand` has started, but not run, to another thread.
    #[cold]
    pub(super) fn put_back(&self, hand: &Hand, hold: Hold) {
        let priority = hold.options().priority;
        match hold.enqueue() {
            Ok(id) => self.threads.put_back(&hand.seat(), priority, id),
            // It has a fault, so its function is not called.
            Err(faulted) => self.run_one(hand, faulted, 0),
        }
        self.threads.seating.notify();
    }

    #[inline(always)]
    fn choose(&self, flow: &mut Flow<'_>, hand: &Hand, may_go_on: bool) -> Option<Hold> {
        loop {
            if let Some(next) = flow.next.take() {
                if may_go_on {
                    next.mark_started();
                    return Some(next);
                }
                flow.queue(next);
                flow.settle();
            } else if let Some(found) = self.find(hand) {
                return Some(found);
            } else {
                flow.pay_unless_parent_of(None);
                flow.next.as_ref()?;
            }
        }
    }

    /// Runs one started task, or member, and queues what that makes ready.
    pub(super) fn run_one(&self, hand: &Hand, hold: Hold, rank: u32) {
        let mut flow = Flow::new(self, Some(hand));
        self.execute(&mut flow, hand, hold, rank);
    }

    /// Gives the task's `Node::serial` if it has certainly ended, or else 0.
    #[inline(always)]
    fn execute(&self, flow: &mut Flow<'_>, hand: &Hand, hold: Hold, rank: u32) -> u64 {
        debug_assert_eq!(hold.state().phase(), Phase::Running);
        if hold.spec().has(Spec::OPTIONS | Spec::CALLS_BACK | Spec::SPRINTS)
            || hold.state().has(Flag::Faulted)
        {
            self.execute_unusual(flow, hand, hold, rank);
            return 0;
        }
        let (serial, mut seat) = (hold.serial(), hand.seat());
        // Among threads that share a stream, a later task is as likely to be another's.
        if serial == 0 || seat.local.streak.len() >= ALONE {
            self.table.prefetch_after(&hold);
        }
        // Close behind the submitter, the successors' slots may still be in its hands.
        if !self.threads.keep_distance(&mut seat, hand.thread, serial as u32) {
            hold.prefetch_successors();
        }
        drop(seat);
        self.call_plain(hand, &hold, clock::coarse_ms());
        if flow.end_plain(hold) { serial } else { 0 }
    }

    /// Calls the function of a thread task that has no option, at the millisecond `now`.
    #[inline(always)]
    pub(super) fn call_plain(&self, hand: &Hand, hold: &Hold, now: u32) {
        let spec = Spec { kind: Kind::Thread, ..hold.spec() };
        let room = &mut [MaybeUninit::uninit(); _];
        self.call(hand, hold, spec, &Options::NONE, hold.plain_work(hold.args_in(room)), now);
    }

    #[inline(never)]
    fn execute_unusual(&self, flow: &mut Flow<'_>, hand: &Hand, hold: Hold, rank: u32) {
        if hold.spec().has(Spec::SPRINTS) {
            return self.sprint(flow, hand, hold);
        }
        self.table.prefetch_all_after(&hold);
        // The members of a group all start, since they may wait for each other.
        if !hold.state().has(Flag::Faulted) || hold.options().group_size > 1 {
            self.call(
                hand,
                &hold,
                hold.spec(),
                hold.options(),
                hold.work(rank),
                clock::coarse_ms(),
            );
        }
        flow.end(hold);
        flow.settle();
    }

    #[inline(always)]
    fn call(
        &self,
        hand: &Hand,
        hold: &Hold,
        spec: Spec,
        options: &Options,
        work: Work<'_>,
        now: u32,
    ) {
        let rank = work.rank;
        let index = options.pin.map_or_else(|| hand.seat().index, |first| first + rank);
        let place = self.place(spec.kind, index);
        hold.set_whereabouts(Some((FIRST_THREAD + index, now)));
        if options.timeout != 0 && rank == 0 {
            self.start_timer(hold);
        }
        let function = &self.callable_of_node(spec.callable).expect("it was registered").function;
        // It owns memory only if `wind_up` is called, which takes that.
        let mut running = ManuallyDrop::new(Running {
            hold,
            hand,
            domain: RefCell::default(),
            scopes: RefCell::default(),
        });
        let began = spec.has(Spec::TRACED).then(clock::ticks);
        let outcome = hand.frames.enter(
            self,
            Context::Task(&running),
            #[inline(always)]
            || match work.group_size {
                1 => function.call(work, place, hold.stop_flag()),
                _ => self.thread_groups.call(function, work, place, hold.stop_flag()),
            },
        );
        if let Some(began) = began {
            let ticks = [began, clock::ticks()];
            hand.seat().local.trace_writer.run(
                &self.tracer,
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

    /// Who a task of `kind` is run by, on thread `index`.
    #[inline(always)]
    pub(super) fn place(&self, kind: Kind, index: u32) -> Place {
        let device_id = match kind {
            Kind::LocalChip => self.config.device_ids.first().copied().unwrap_or(0),
            _ => -1,
        };
        Place { worker_type: kind.worker_type(), index, device_id, host: self.first_host }
    }

    /// Follows a function that has failed, nested tasks or left a scope open.
    #[inline(never)]
    fn wind_up(&self, running: &Running<'_>, place: Place, outcome: Result<(), String>) {
        for scope in running.scopes.take() {
            self.free_scope(Some(running), scope);
        }
        let fault =
            outcome.err().map(|cause| Fault::own(error!(TaskFailed, "failed on {place}: {cause}")));
        let mut locked = running.hold.lock();
        locked.domains.extend(running.domain.take());
        locked.set(Flag::Resting, running.hold.options().group_size == 1);
        if let Some(fault) = fault {
            locked.fail(fault);
            running.hold.stop_flag().store(1, Relaxed);
            let has_nested = locked.state().has(Flag::Nests);
            drop(locked);
            // The other members may be blocked in a wait, where they cannot see the flag.
            if has_nested && running.hold.options().group_size > 1 {
                self.cancel_nested(running.hold.id());
            }
        }
    }

    /// Keeps the domain of a task that has ended for another, or dissolves it.
    pub(super) fn recycle(&self, mut domain: Box<Domain>, hand: Option<&Hand>) {
        match hand.and_then(Hand::try_seat).filter(|seat| seat.local.domains.len() < SPARE_DOMAINS)
        {
            Some(mut seat) => {
                domain.reset(&self.table);
                seat.local.domains.push(domain);
            }
            None => domain.dissolve(&self.table),
        }
    }
}
