//! Keeps events while tasks run.
//!
//! A trace is one [`Log`]: a lazily committed array of slots. Whatever records events has a
//! [`TraceWriter`], which claims a chunk of slots with one atomic addition and fills it with plain
//! stores. A slot is written once, its first word last, so a reader needs nothing from the writers:
//! a slot whose first word is not zero is whole.
//!
//! A new trace is a new log. A writer owns a reference to the log that its chunk is in, so an event
//! that races with the change lands harmlessly in the old one.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::{ptr, slice};

use crossbeam_utils::CachePadded;
use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};
use serde::{Deserialize, Serialize};

use super::event::{Event, Mark};
use crate::call::Place;
use crate::clock;
use crate::error::{Error, Result, ensure, error};
use crate::limits::MAX_TRACE_EVENTS;
use crate::sync::{Mutex, prefetch};

/// At 32 bytes an event, a full trace of this size takes 128 MiB.
const DEFAULT_EVENTS: usize = 4194304;
/// The most slots that a writer claims at once.
const MAX_CHUNK: usize = 1024;
/// A writer's next chunk has one slot for this many that it has filled so far, which bounds the
/// slots that idle writers waste.
const FILLED_PER_CLAIMED: usize = 16;
/// Writers count dropped events in separate counters, so that tasks do not contend for one cache
/// line once the log is full.
const DROP_COUNTERS: usize = 64;
/// When an event is written, the slot this many events ahead is prefetched.
const PREFETCH_DISTANCE: usize = 8;

type Slot = [AtomicU64; 4];

/// One instant on both clocks.
#[derive(Clone, Copy)]
struct Reading {
    ticks: u64,
    nanos: u64,
}

impl Reading {
    /// Reads both clocks three times and keeps the quickest try, since the thread may be preempted
    /// between the two.
    fn now() -> Self {
        let attempt = || {
            let (before, nanos, after) = (clock::ticks(), clock::now(), clock::ticks());
            (after.wrapping_sub(before), Self { ticks: before.midpoint(after), nanos })
        };
        let tries = [attempt(), attempt(), attempt()];
        tries.into_iter().reduce(|a, b| if b.0 < a.0 { b } else { a }).expect("three tries").1
    }
}

struct Log {
    /// Unique in the process, and not zero.
    id: u64,
    memory: MmapRaw,
    began: Reading,
    /// The slots handed to writers. It may pass the capacity.
    claimed: CachePadded<AtomicUsize>,
    writers: AtomicUsize,
    dropped: [CachePadded<AtomicU64>; DROP_COUNTERS],
}

impl Log {
    fn new(capacity: usize) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let memory =
            MmapOptions::new().len(capacity * size_of::<Slot>()).no_reserve_swap().map_anon();
        let memory = MmapRaw::from(memory.map_err(|cause| {
            Error::system(format_args!("map memory for a trace of {capacity} events"), cause)
        })?);
        // Faults on small pages would cost more than the recording. A refusal only costs time.
        let _ = memory.advise(Advice::HugePage);
        // The first fault would otherwise show in a short trace, as a gap after its first task.
        let _ = memory.advise_range(Advice::PopulateWrite, 0, size_of::<Slot>());
        Ok(Self {
            id: NEXT_ID.fetch_add(1, Relaxed),
            memory,
            began: Reading::now(),
            claimed: CachePadded::default(),
            writers: AtomicUsize::new(0),
            dropped: std::array::from_fn(|_| CachePadded::default()),
        })
    }

    fn slots(&self) -> &[Slot] {
        let len = self.memory.len() / size_of::<Slot>();
        // SAFETY: the mapping is ours, page aligned, and only ever used as atomics.
        unsafe { slice::from_raw_parts(self.memory.as_mut_ptr().cast(), len) }
    }

    /// Gives the pages back now: an idle writer may keep the log itself for any length of time.
    fn retire(&self) {
        let _ = self.memory.advise(Advice::NoHugePage);
        // SAFETY: the slots are atomics, for which turning to zero is one more store.
        let _ = unsafe { self.memory.unchecked_advise(UncheckedAdvice::DontNeed) };
    }

    fn read(&self) -> Recording {
        let slots = self.slots();
        let slots = &slots[..self.claimed.load(Relaxed).min(slots.len())];
        let mut events = Vec::with_capacity(slots.len());
        events.extend(slots.iter().filter_map(|[head, a, b, c]| {
            // Acquire "slot": the other three words.
            Event::decode([head.load(Acquire), a.load(Relaxed), b.load(Relaxed), c.load(Relaxed)])
        }));
        // Read after the events, so that every true time lies before it.
        let scale = Scale::new(self.began, Reading::now());
        let mut clamped = 0;
        for event in &mut events {
            match event {
                Event::Run { times, .. } | Event::Transfer { times, .. } => {
                    clamped += u64::from(!scale.is_possible(*times));
                    *times = scale.interval(*times);
                }
                Event::Mark { time, .. } => *time = scale.nanos(*time),
                Event::Edge { .. } | Event::Join { .. } | Event::Nest { .. } => {}
            }
        }
        let dropped = self.dropped.iter().map(|count| count.load(Relaxed)).sum();
        Recording { events, dropped, clamped, began: self.began.nanos, hosts: Vec::new() }
    }
}

/// Turns ticks into nanoseconds since the trace began.
struct Scale {
    first: u64,
    last: u64,
    nanos_per_tick: f64,
}

impl Scale {
    fn new(began: Reading, now: Reading) -> Self {
        let last = now.ticks.max(began.ticks);
        let nanos_per_tick = (now.nanos - began.nanos) as f64 / (last - began.ticks).max(1) as f64;
        Self { first: began.ticks, last, nanos_per_tick }
    }

    fn nanos(&self, ticks: u64) -> u64 {
        ((ticks.clamp(self.first, self.last) - self.first) as f64 * self.nanos_per_tick) as u64
    }

    fn is_possible(&self, [start, end]: [u64; 2]) -> bool {
        self.first <= start && start <= end && end <= self.last
    }

    /// A child can write anything in place of its times. An impossible run shrinks to an instant,
    /// at whichever of its ends lies within the trace, so that it cannot swamp the true ones.
    fn interval(&self, ticks: [u64; 2]) -> [u64; 2] {
        if self.is_possible(ticks) {
            return ticks.map(|ticks| self.nanos(ticks));
        }
        let start_is_possible = (self.first..=self.last).contains(&ticks[0]);
        [self.nanos(if start_is_possible { ticks[0] } else { ticks[1] }); 2]
    }
}

/// A copy of a log, with times in nanoseconds since the trace began.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Recording {
    pub(super) events: Vec<Event>,
    /// Events that found the log full.
    pub(super) dropped: u64,
    /// Runs whose times were impossible.
    pub(super) clamped: u64,
    /// By [`clock::now`].
    pub(super) began: u64,
    /// If several hosts have recorded: where the events of each begin, and its number.
    pub(super) hosts: Vec<(usize, u32)>,
}

/// One worker's trace. It allocates nothing until it is started.
#[derive(Default)]
// Each submit reads it, so it must not share a cache line with a neighbour on the heap.
#[repr(align(128))]
pub(crate) struct Tracer {
    on: AtomicBool,
    /// The id of `log`, or zero. Changes only while `log` is locked.
    log_id: AtomicU64,
    /// Held only for a moment: each writer takes it once in a trace.
    log: Mutex<Option<Arc<Log>>>,
    /// Keeps a log from being retired while it is read. Taken before `log`.
    reading: Mutex<()>,
}

impl Tracer {
    /// Whether tasks submitted now are to be traced.
    #[inline]
    pub(crate) fn is_on(&self) -> bool {
        self.on.load(Relaxed)
    }

    /// The events that a trace keeps if it is asked for `max_events`.
    pub(crate) fn capacity(max_events: Option<usize>) -> Result<usize> {
        let capacity = max_events.filter(|&count| count != 0).unwrap_or(DEFAULT_EVENTS);
        ensure!(
            capacity <= MAX_TRACE_EVENTS,
            "a trace can keep at most {MAX_TRACE_EVENTS} events, not {capacity}"
        );
        Ok(capacity)
    }

    /// Drops the earlier trace, if any, and begins one. After an error nothing has changed.
    pub(crate) fn start(&self, max_events: Option<usize>) -> Result<()> {
        let log = Arc::new(Log::new(Self::capacity(max_events)?)?);
        let _reading = self.reading.lock();
        let earlier = {
            let mut current = self.log.lock();
            self.log_id.store(log.id, Relaxed);
            current.replace(log)
        };
        self.on.store(true, Release);
        if let Some(earlier) = earlier {
            earlier.retire();
        }
        Ok(())
    }

    /// Turns [`Tracer::is_on`] off. Writers still record, for the tasks that are under way.
    pub(crate) fn stop(&self) {
        self.on.store(false, Relaxed);
    }

    /// Turns it on again, if there is a trace.
    pub(crate) fn resume(&self) {
        self.on.store(self.log_id.load(Relaxed) != 0, Release);
    }

    /// What has been recorded so far.
    pub(super) fn recording(&self) -> Result<Recording> {
        let _reading = self.reading.lock();
        let log = self.log.lock().clone();
        Ok(log.ok_or_else(|| error!(InvalidArgument, "no trace has been started"))?.read())
    }
}

/// One writer's place in a trace. Task ids are not zero, and are unique within the trace.
pub(crate) struct TraceWriter {
    /// The unwritten part of the chunk: empty, or slots of `log` that no other writer has.
    next: *const Slot,
    end: *const Slot,
    log_id: u64,
    log: Option<Arc<Log>>,
    claimed: usize,
    drop_counter: usize,
}

// SAFETY: the pointers lead to atomics in the log that the writer keeps alive.
unsafe impl Send for TraceWriter {}

impl Default for TraceWriter {
    fn default() -> Self {
        let (next, end) = (ptr::null(), ptr::null());
        Self { next, end, log_id: 0, log: None, claimed: 0, drop_counter: 0 }
    }
}

impl TraceWriter {
    /// `to` depends on `from`. Duplicates, and ends that are not traced, do no harm.
    #[inline]
    pub(crate) fn edge(&mut self, tracer: &Tracer, from: u64, to: u64) {
        self.record(tracer, Event::Edge { from, to });
    }

    /// Whatever depends on the join node `join` depends on `member`.
    pub(crate) fn join(&mut self, tracer: &Tracer, member: u64, join: u64) {
        self.record(tracer, Event::Join { member, join });
    }

    /// `child` is nested in the task, or belongs to the launch, `parent`.
    #[inline]
    pub(crate) fn nest(&mut self, tracer: &Tracer, parent: u64, child: u64) {
        self.record(tracer, Event::Nest { parent, child });
    }

    /// One member's run of one attempt, from one [`clock::ticks`] to another.
    #[inline]
    pub(crate) fn run(
        &mut self,
        tracer: &Tracer,
        task: u64,
        callable: u32,
        place: Place,
        ticks: [u64; 2],
        ok: bool,
    ) {
        let worker = (place.worker_type, place.index as u16);
        self.record(tracer, Event::Run { task, callable, worker, times: ticks, ok });
    }

    /// A copy of `bytes` to the device of `chip` if it `is_in`, and otherwise from it.
    pub(crate) fn transfer(
        &mut self,
        tracer: &Tracer,
        chip: u16,
        is_in: bool,
        bytes: u64,
        ticks: [u64; 2],
    ) {
        self.record(tracer, Event::Transfer { chip, is_in, bytes, times: ticks });
    }

    /// A node that ended now without a run. Events and launches have no `callable`.
    pub(crate) fn mark(&mut self, tracer: &Tracer, task: u64, what: Mark, callable: u32) {
        self.record(tracer, Event::Mark { task, callable, what, time: clock::ticks() });
    }

    #[inline(always)]
    fn record(&mut self, tracer: &Tracer, event: Event) {
        let has_room = self.next != self.end && self.log_id == tracer.log_id.load(Relaxed);
        if !has_room && !self.claim(tracer) {
            return;
        }
        // SAFETY: the chunk is not empty, so `next` is a slot of the log that `self.log` holds.
        let slot = unsafe { &*self.next };
        self.next = self.next.wrapping_add(1);
        // The next slots are not in the cache, and the next locked instruction would wait for the
        // miss.
        prefetch(self.next.wrapping_add(PREFETCH_DISTANCE));
        let [head, a, b, c] = event.encode();
        slot[1].store(a, Relaxed);
        slot[2].store(b, Relaxed);
        slot[3].store(c, Relaxed);
        // Release "slot": the other three words.
        slot[0].store(head, Release);
    }

    /// Takes a new chunk of the current log, or counts one event as dropped.
    #[cold]
    fn claim(&mut self, tracer: &Tracer) -> bool {
        if self.log_id != tracer.log_id.load(Relaxed) {
            *self = Self::default();
            self.log = tracer.log.lock().clone();
            if let Some(log) = &self.log {
                self.log_id = log.id;
                self.drop_counter = log.writers.fetch_add(1, Relaxed) % DROP_COUNTERS;
            }
        }
        let Some(log) = &self.log else { return false };
        let slots = log.slots();
        if log.claimed.load(Relaxed) < slots.len() {
            let wanted = (self.claimed / FILLED_PER_CLAIMED).clamp(1, MAX_CHUNK);
            let first = log.claimed.fetch_add(wanted, Relaxed);
            if first < slots.len() {
                let chunk = slots[first..slots.len().min(first + wanted)].as_ptr_range();
                (self.next, self.end) = (chunk.start, chunk.end);
                self.claimed += wanted;
                return true;
            }
        }
        log.dropped[self.drop_counter].fetch_add(1, Relaxed);
        false
    }
}
