//! The queues of ready thread tasks.
//!
//! Each permit has a deque for the tasks that its holder makes ready, and other threads steal from
//! it. A submitter pushes to its shard's *injector*, from which threads take batches in submit order.
//! Tasks with a priority, and those made ready by a thread without a permit, share one
//! queue (`shared.rs`). Pinned tasks wait in their thread's inbox.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crossbeam_utils::CachePadded;

use super::backoff::Backoff;
use super::deques::{Deque, Deques};
use super::idle::Numbered;
use super::inbox::EMPTY;
use super::injector::{Injector, InjectorWriter};
use super::permits::Permits;
use super::shared::SharedQueue;
use super::{Inbox, Parker, Ranked};
use crate::clock::{MS, NEVER, US};
use crate::graph::{Hold, shard_of};
use crate::spin::{Spin, SpinBudget, StreamDetector};
use crate::sync::Mutex;

/// The most tasks taken from another queue at once. A deque that passes 64 grows, and later shrinks.
const BATCH: usize = 32;
/// A batch from the injector grows by one task in this many takes. Growth is slow because a batch
/// that is too long has tasks whose predecessors are unfinished, and those need edges.
const SLOW_GROWTH: usize = 4;
/// A thread looks at the other queues first once in this many tasks, so that its own work cannot
/// starve them. The number is a guess.
const FAIRNESS: u64 = 256;
/// The first and the longest time for which a wake-up is deferred.
const DEFERRAL: (u64, u64) = (100 * US, MS);
/// A wake-up stays deferred only while a task is run at least this often.
const BRISK: u64 = 25 * US;

/// The right to run tasks. `L` is what its holder keeps with it.
#[repr(align(128))]
pub(crate) struct Permit<L> {
    pub(crate) index: u32,
    pub(crate) local: L,
    /// Whether, since its last batch from the injector, it has taken a task whose predecessors were
    /// unfinished. The next batch is then halved.
    pub(crate) is_ahead: bool,
    deque: Deque,
    runs: u64,
    /// `SLOW_GROWTH` times the tasks that it takes from the injector at once.
    scaled_batch_size: usize,
    /// Whether it has taken a batch from the injector since the last
    /// [`Threads::poll_other_queues`].
    took_injected: bool,
    /// The deque and the injector that it looks at first.
    victim: usize,
    inlet: usize,
    /// The length of its deque at which [`Permit::prune`] next does anything.
    prune_at: usize,
    backoff: Backoff,
    /// The priority of the last task that had one, and `runs` just after it.
    last_ranked: (i32, u64),
}

/// One thread's share of a group task.
pub(crate) struct Member {
    pub(crate) hold: Hold,
    pub(crate) rank: u32,
}

/// What the submitters of one shard share with the threads.
struct Inlet {
    injector: Injector,
    /// The `seq` of the latest task.
    head: CachePadded<AtomicU64>,
    stream: StreamDetector,
}

/// What the supervisor saw at its last tick.
#[derive(Default)]
struct Deferral {
    began: u64,
    span: u64,
    head: u64,
    runs: u64,
}

type ThreadPermits<L> = Permits<Box<Permit<L>>, Member>;

pub(crate) struct Threads<L> {
    pub(crate) permits: ThreadPermits<L>,
    inlets: Box<[Inlet]>,
    /// How many of them, from the first, may have been used.
    used_inlets: AtomicUsize,
    pub(crate) deques: Arc<Deques>,
    shared: SharedQueue,
    inboxes: Box<[CachePadded<Inbox>]>,
    runs: Box<[CachePadded<AtomicU64>]>,
    deferral: Mutex<Deferral>,
    pub(crate) spin_budget: SpinBudget,
}

impl<L: Default> Threads<L> {
    /// `alarm` asks for a call of [`Threads::supervise`].
    pub(crate) fn new(
        count: usize,
        cpus: usize,
        shards: usize,
        alarm: Box<dyn Fn() + Send + Sync>,
    ) -> (Self, Vec<InjectorWriter>) {
        let (deques, owned) = Deques::new(count);
        let permit = |(index, deque)| {
            Box::new(Permit {
                index: index as u32,
                local: L::default(),
                is_ahead: false,
                deque,
                runs: 0,
                scaled_batch_size: SLOW_GROWTH,
                took_injected: false,
                victim: index,
                inlet: 0,
                prune_at: BATCH,
                backoff: Backoff::default(),
                last_ranked: (0, 0),
            })
        };
        let all_permits = owned.into_iter().enumerate().map(permit).collect();
        let inlet = |(injector, writer)| {
            let (head, stream) = Default::default();
            (Inlet { injector, head, stream }, writer)
        };
        let (inlets, writers): (Vec<_>, _) = (0..shards).map(|_| inlet(Injector::new())).unzip();
        let threads = Self {
            permits: Permits::new(all_permits, cpus, alarm),
            inlets: inlets.into(),
            used_inlets: AtomicUsize::new(1),
            deques,
            shared: SharedQueue::new(shards),
            inboxes: (0..count).map(|_| CachePadded::default()).collect(),
            runs: (0..count).map(|_| CachePadded::default()).collect(),
            deferral: Mutex::default(),
            spin_budget: SpinBudget::for_load(count, cpus),
        };
        (threads, writers)
    }
}

impl<L> Numbered for Box<Permit<L>> {
    fn number(&self) -> usize {
        self.index as usize
    }
}

impl<L> Permit<L> {
    /// `Permits::notify` must follow.
    #[inline]
    pub(crate) fn push(&self, id: u64) {
        self.deque.push(id);
    }

    /// The task that was pushed last.
    #[inline]
    pub(crate) fn pop(&self) -> Option<u64> {
        self.deque.pop()
    }

    /// Drops the ids that are no longer `queued`, once the deque has grown to `prune_at`. Such ids
    /// pile up because a task that waits for a nested task starts it directly, without popping its
    /// id. If this returns true, `Permits::notify` must follow.
    #[inline]
    pub(crate) fn prune(&mut self, queued: impl Fn(u64) -> bool) -> bool {
        self.deque.len() >= self.prune_at && {
            std::hint::cold_path();
            let kept: smallvec::SmallVec<[u64; BATCH]> =
                std::iter::from_fn(|| self.pop()).filter(|&id| queued(id)).collect();
            kept.iter().rev().for_each(|&id| self.push(id));
            self.prune_at = 2 * kept.len() + BATCH;
            true
        }
    }
}

impl<L> Threads<L> {
    pub(crate) fn len(&self) -> usize {
        self.deques.len()
    }

    /// `Permits::notify` must follow.
    pub(crate) fn push_shared(&self, priority: i32, ids: impl IntoIterator<Item = u64>) {
        self.shared.push(priority, ids);
    }

    /// Returns a task that `permit` has just taken to the front of its queue. `Permits::notify`
    /// must follow.
    pub(crate) fn put_back(&self, permit: &Permit<L>, priority: i32, id: u64) {
        match priority {
            0 => permit.push(id),
            _ => self.shared.push_front(priority, id),
        }
    }

    /// That of the shard which has the task with this `seq`.
    #[inline(always)]
    fn inlet(&self, seq: u64) -> &Inlet {
        &self.inlets[shard_of(seq)]
    }

    #[inline]
    fn used_inlets(&self) -> &[Inlet] {
        &self.inlets[..self.used_inlets.load(Relaxed)]
    }

    /// Queues task `id` from outside, which has this `seq`. `Permits::notify` must follow.
    #[inline(always)]
    pub(crate) fn push_new(&self, writer: &mut InjectorWriter, seq: u64, priority: i32, id: u64) {
        if shard_of(seq) >= self.used_inlets.load(Relaxed) {
            self.used_inlets.fetch_max(shard_of(seq) + 1, Relaxed);
        }
        if priority != 0 {
            return self.shared.push_new(shard_of(seq), priority, id);
        }
        let injector = &self.inlet(seq).injector;
        while !injector.push(writer, id) {
            self.spill(injector);
        }
    }

    /// Moves the oldest tasks of a full injector to the shared queue, which is served first.
    #[cold]
    fn spill(&self, injector: &Injector) {
        self.push_shared(0, injector.take(&mut [0; 8 * BATCH]).iter().copied());
    }

    /// Whether a task that any thread may run waits with a higher priority than this.
    pub(crate) fn has_priority_above(&self, priority: i32) -> bool {
        self.shared.top() > priority.into() || priority < 0 && self.has_work()
    }

    /// Queues a task that is nested `depth` deep for one thread.
    pub(crate) fn push_pinned(&self, thread: usize, priority: i32, depth: u32, id: u64) {
        self.inboxes[thread].push(priority, depth as usize, id);
        self.permits.summon(thread, || self.has_work());
    }

    /// Whether a task waits that any thread could run.
    pub(crate) fn has_work(&self) -> bool {
        self.shared.top() != EMPTY
            || self.used_inlets().iter().any(|inlet| !inlet.injector.is_empty())
            || self.deques.has_work()
    }

    #[inline]
    pub(crate) fn inbox(&self, thread: Option<usize>) -> Option<&Inbox> {
        self.inboxes.get(thread?).map(|inbox| &**inbox)
    }

    #[inline]
    pub(crate) fn has_pinned_work(&self, thread: Option<usize>) -> bool {
        self.inbox(thread).is_some_and(|inbox| !inbox.is_empty())
    }

    /// Counts a task that `permit` has run. True if it may go on to one that this made ready, with
    /// nothing more urgent waiting.
    #[inline]
    pub(crate) fn count_run(&self, permit: &mut Permit<L>, thread: Option<usize>) -> bool {
        self.count_runs(permit, 1);
        !permit.runs.is_multiple_of(FAIRNESS)
            && !self.has_urgent_work(thread, 0)
            && !self.permits.is_wanted()
    }

    #[inline]
    pub(crate) fn count_runs(&self, permit: &mut Permit<L>, count: u64) {
        permit.runs += count;
        self.runs[permit.index as usize].store(permit.runs, Relaxed);
    }

    /// Whether a task waits that `thread` should run before one of this `priority`.
    #[inline]
    pub(crate) fn has_urgent_work(&self, thread: Option<usize>, priority: i32) -> bool {
        self.shared.top() > priority.into() || self.has_pinned_work(thread)
    }

    /// Applies the consumer back-off before `thread` runs the task with this `serial`. One with a
    /// `priority` waits only in a stream of its like.
    #[inline(always)]
    pub(crate) fn keep_distance(
        &self,
        permit: &mut Permit<L>,
        thread: Option<usize>,
        serial: u64,
        priority: i32,
    ) {
        let is_like_last = priority == 0
            || std::mem::replace(&mut permit.last_ranked, (priority, permit.runs + 1))
                == (priority, permit.runs);
        let inlet = || self.inlet(serial);
        let streaming = || inlet().stream.is_streaming();
        if is_like_last && thread.is_some() && !permit.backoff.is_clear(serial) && streaming() {
            let wanted = || {
                streaming() && !self.has_urgent_work(thread, priority) && !self.permits.is_wanted()
            };
            permit.backoff.look(serial, permit.runs, || inlet().head.load(Relaxed) as u32, wanted);
        }
    }

    /// The next task for `permit`, which the pool thread `thread` or a caller holds. `prefetch` is
    /// given each of a batch from the injector.
    #[inline]
    pub(crate) fn find(
        &self,
        permit: &mut Permit<L>,
        thread: Option<usize>,
        prefetch: impl Fn(u64),
    ) -> Option<u64> {
        if let Some(inbox) = self.inbox(thread)
            && inbox.top() >= self.shared.top().max(0)
            && let Some(id) = inbox.pop(0)
        {
            return Some(id);
        }
        if let Some(id) = self.shared.take(1, Ranked::pop) {
            return Some(id);
        }
        if permit.runs.is_multiple_of(FAIRNESS)
            && let Some(id) = self.poll_other_queues(permit)
        {
            return Some(id);
        }
        permit
            .pop()
            .or_else(|| self.find_elsewhere(permit, prefetch))
            .or_else(|| self.find_last(thread))
    }

    /// Takes one task from the shared queue, the injector or another deque, so that the deque of
    /// `permit` cannot starve them.
    #[inline(never)]
    fn poll_other_queues(&self, permit: &mut Permit<L>) -> Option<u64> {
        permit.runs += 1;
        let took_injected = std::mem::take(&mut permit.took_injected);
        permit.inlet = (permit.inlet + 1) % self.used_inlets().len();
        (self.take_shared(permit, 1))
            .or_else(|| {
                (!took_injected).then(|| self.take_new(permit, &mut [0]).first().copied())?
            })
            .or_else(|| self.steal_from_others(permit, 1))
    }

    /// A task of negative priority.
    fn find_last(&self, thread: Option<usize>) -> Option<u64> {
        let inbox = self.inbox(thread).filter(|inbox| inbox.top() >= self.shared.top());
        inbox
            .and_then(|inbox| inbox.pop(i32::MIN))
            .or_else(|| self.shared.take(i32::MIN, Ranked::pop))
    }

    #[inline(never)]
    fn find_elsewhere(&self, permit: &mut Permit<L>, prefetch: impl Fn(u64)) -> Option<u64> {
        let id = self.take_shared(permit, BATCH).or_else(|| match permit.is_ahead {
            // The other deques have the older tasks, which those in the injector are waiting for.
            true => self
                .steal_from_others(permit, BATCH)
                .or_else(|| self.take_injected(permit, prefetch)),
            false => self
                .take_injected(permit, prefetch)
                .or_else(|| self.steal_from_others(permit, BATCH)),
        })?;
        // While the batch was being moved it was in no queue, so another thread may have seen no
        // work and parked.
        if !permit.deque.is_empty() {
            self.permits.notify();
        }
        Some(id)
    }

    fn take_shared(&self, permit: &Permit<L>, most: usize) -> Option<u64> {
        self.shared.take(0, |queue| {
            let first = queue.pop()?;
            queue.drain_plain(most - 1).rev().for_each(|id| permit.push(id));
            Some(first)
        })
    }

    /// Takes from the injector that `permit` has last used, or else from the next one that has tasks.
    #[inline]
    fn take_new<'a>(&self, permit: &mut Permit<L>, batch: &'a mut [u64]) -> &'a [u64] {
        let inlets = self.used_inlets();
        for index in (permit.inlet..inlets.len()).chain(0..permit.inlet) {
            if let count @ 1.. = inlets[index].injector.take(batch).len() {
                permit.inlet = index;
                return &batch[..count];
            }
        }
        &[]
    }

    /// Takes from an injector. The batch grows for as long as its tasks turn out to be ready.
    fn take_injected(&self, permit: &mut Permit<L>, prefetch: impl Fn(u64)) -> Option<u64> {
        let scaled_batch_size = if permit.is_ahead {
            permit.scaled_batch_size / 2
        } else {
            permit.scaled_batch_size + 1
        };
        let scaled_batch_size = scaled_batch_size.clamp(SLOW_GROWTH, BATCH * SLOW_GROWTH);
        let buffer = &mut [0; BATCH];
        let ids = self.take_new(permit, &mut buffer[..scaled_batch_size.div_ceil(SLOW_GROWTH)]);
        let (&id, rest) = ids.split_first()?;
        ids.iter().copied().for_each(prefetch);
        rest.iter().rev().for_each(|&id| permit.push(id));
        (permit.scaled_batch_size, permit.is_ahead, permit.took_injected) =
            (scaled_batch_size, false, true);
        Some(id)
    }

    fn steal_from_others(&self, permit: &mut Permit<L>, most: usize) -> Option<u64> {
        // The first victim rotates, so that no deque is always robbed first.
        let (victim, id) = self.deques.steal(permit.victim + 1, &permit.deque, most)?;
        permit.victim = victim;
        Some(id)
    }

    /// Tries `find` for a while. `counted` if the thread was woken to do so. After `None` it must
    /// park.
    pub(crate) fn search<T>(&self, counted: bool, find: impl Fn() -> Option<T>) -> Option<T> {
        let others = if counted { 0 } else { self.permits.begin_search() as usize };
        // Searchers beyond half the permits would only take the CPU of a caller.
        let needed = 2 * others < self.len() || !self.permits.caller_is_present();
        let mut spin = Spin::new(self.spin_budget);
        loop {
            if let Some(found) = find() {
                self.permits.end_search(|| self.has_work());
                return Some(found);
            }
            if !needed || self.permits.is_wanted() || !spin.again() {
                self.permits.abandon_search();
                return None;
            }
        }
    }

    pub(crate) fn park(
        &self,
        parker: &Arc<Parker<Box<Permit<L>>, Member>>,
        permit: Option<Box<Permit<L>>>,
    ) {
        permit.iter().for_each(|permit| permit.deque.rest());
        self.permits.park(
            parker,
            permit,
            || self.has_pinned_work(Some(parker.index)),
            || self.has_work(),
        );
    }

    pub(crate) fn give_back(&self, permit: Box<Permit<L>>) {
        permit.deque.rest();
        self.permits.give_back(permit, || self.has_work());
    }

    /// Waits for a permit for a task that resumes.
    pub(crate) fn claim(&self) -> Box<Permit<L>> {
        self.permits.claim(|| self.has_work())
    }

    /// Notes the submit of task `seq`, from outside.
    #[inline]
    pub(crate) fn caller_submits(&self, seq: u64) {
        let inlet = self.inlet(seq);
        inlet.head.store(seq, Relaxed);
        inlet.stream.count_submit();
        self.permits.caller_arrives();
    }

    /// Whether callers are submitting a stream of tasks to the shard of `seq`, and no parked thread could
    /// start one more at once.
    #[inline]
    pub(crate) fn is_saturated(&self, seq: u64) -> bool {
        self.inlet(seq).stream.is_streaming() && !self.permits.has_spare()
    }

    /// Notes that a caller who submits to `shard` wants results now, so that nobody should wait for a batch.
    #[inline]
    pub(crate) fn end_stream(&self, shard: usize) {
        self.inlets[shard].stream.end();
    }

    pub(crate) fn caller_leaves(&self) {
        self.permits.caller_leaves(|| self.has_work());
    }

    /// Does what is due at `now`, and gives the time of the next call.
    pub(crate) fn supervise(&self, now: u64) -> u64 {
        self.end_deferral(now).min(self.permits.advance_reservation(now, || self.has_work()))
    }

    /// A wake-up stays deferred only while a caller is at work and the tasks are so short that one
    /// more thread would gain nothing.
    fn end_deferral(&self, now: u64) -> u64 {
        let mut last = self.deferral.lock();
        if last.span != 0 && now < last.began + last.span {
            return last.began + last.span;
        }
        let heads = self.used_inlets().iter().map(|inlet| inlet.head.load(Relaxed));
        let head = heads.fold(0, u64::wrapping_add);
        let runs = self.runs.iter().map(|runs| runs.load(Relaxed)).sum();
        let mut span = DEFERRAL.0;
        if last.span != 0 {
            let at_work = head != last.head || self.permits.has_helper();
            if at_work && runs - last.runs >= (now - last.began) / BRISK {
                span = (2 * last.span).min(DEFERRAL.1);
            } else {
                (0..self.used_inlets().len()).for_each(|shard| self.end_stream(shard));
                self.caller_leaves();
            }
            self.permits.tick(|| self.has_work());
        }
        let span = if self.permits.is_ticking() { span } else { 0 };
        *last = Deferral { began: now, span, head, runs };
        if span == 0 { NEVER } else { now + span }
    }
}
