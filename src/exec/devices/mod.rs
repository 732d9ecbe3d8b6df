//! Data follows tasks onto the chips' devices.
//!
//! This is a gate between the graph and the executors, as staging is, and no scheduler: it lets a
//! task pass when its bytes are where it will look for them. A *device task* has arguments with
//! `DIST_ARG_DEVICE`. Until a worker has seen one, the gate is *inactive* and no node passes it.
//!
//! ```text
//!   ready node -> bring its host arguments home -> staging -> executor
//!                                                     |
//!        a device task:  Queued ----> Reserved ----> Posted ----> leave
//!                        for room     for uploads    in the pool
//! ```
//!
//! | part | owns |
//! |---|---|
//! | [`Copies`] | the directory, and the transfers that are under way |
//! | [`Segments`] | one chip's allocations, and which to evict |
//! | [`Admission`] | the device tasks, from `Queued` to their end |
//! | [`HomeRequests`] | the nodes and waits that need bytes at home |
//! | [`Coverage`](coverage::Coverage) | which bytes a wait for one task or one job has to settle |
//! | [`Losses`] | the bytes whose only copy has gone, and who has been told |
//! | [`Port`] | the way to one chip's device |
//!
//! # Invariants
//!
//! 1. The directory says what is so, never what is planned. A place becomes a holder when a transfer
//!    has arrived or a task has succeeded. So a failure, a cancel or a death has nothing to undo.
//!    Whoever lacks something starts the transfers, waits for one, and then looks again.
//! 2. Bytes are at home, or else on exactly one chip. They go from chip to chip through home.
//! 3. A piece has one transfer at a time. Meanwhile no task starts to write it, its segment is not
//!    freed, and a wait that would hand its memory back to the caller does not return.
//! 4. A piece that a `Posted` task writes is copied only to save its only copy: from another chip, or
//!    from one that is about to be killed. A task may use it all the same if it is *pipelined*:
//!    admitted while its unfinished predecessors are all `Posted` on the same chip.
//! 5. A task pins all its segments at once, and then needs nothing but transfers and tasks that were
//!    `Posted` before it. Transfers need nothing. So whoever waits for room will get it.
//! 6. A task leaves before anyone can see it end, and marks its pieces dirty. A write-back for all
//!    tasks settles the dirty pieces, after all earlier ones. Any other leaves them dirty.
//! 7. Tasks go to the pool under this lock, which is taken before the pool's. So after a death or a
//!    recall, no task that has yet to start counts on what a chip held before.

mod admission;
mod copies;
mod coverage;
mod home;
mod losses;
mod placement;
mod port;
mod segments;
mod task;
mod transfers;

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, OnceLock};
use std::thread::JoinHandle;

use self::admission::Admission;
use self::copies::Copies;
pub(crate) use self::coverage::Awaited;
use self::home::HomeRequests;
pub(crate) use self::home::{Needs, Then};
pub(crate) use self::losses::Asker;
use self::losses::Losses;
pub(crate) use self::port::{Opener, Port};
use self::segments::Segments;
pub(crate) use self::task::epoch_of;
use self::transfers::Waiter;
use crate::call::Place;
use crate::clock::NEVER;
use crate::exec::pool::{Ended, Pool};
use crate::exec::process::ControlRegion;
use crate::graph::tile::Tile;
use crate::graph::{Hold, Kind, Label, Node, Table};
use crate::memory::device::DeviceMemory;
use crate::memory::directory::Residence;
use crate::sync::Mutex;
use crate::trace::Tracer;
use crate::{Error, Result};

/// What the gate needs of the worker around it.
pub(crate) trait Surroundings: Send + Sync {
    fn table(&self) -> &Table;
    /// That of the chips; `None` if this process is the chip.
    fn pool(&self) -> Option<&Pool>;
    fn tracer(&self) -> &Tracer;
    fn name(&self, label: Label) -> String;
}

/// What has been moved, over all chips.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[non_exhaustive]
pub struct DeviceCounters {
    /// The bytes that have been copied to devices.
    pub bytes_in: u64,
    /// Those that have been copied from them.
    pub bytes_out: u64,
    /// The copies, in either direction.
    pub transfers: u64,
    /// The allocations that were freed to make room.
    pub evictions: u64,
    /// The device memory that copies take now.
    pub in_use: u64,
}

impl std::ops::AddAssign for DeviceCounters {
    fn add_assign(&mut self, other: Self) {
        self.bytes_in += other.bytes_in;
        self.bytes_out += other.bytes_out;
        self.transfers += other.transfers;
        self.evictions += other.evictions;
        self.in_use += other.in_use;
    }
}

/// Nodes that the gate has let go, for the supervisor to move on.
#[derive(Default)]
pub(crate) struct Released {
    /// Their host arguments are at home now.
    pub(crate) at_home: Vec<Hold>,
    /// Device tasks of a level 2 worker, which may run now.
    pub(crate) local: Vec<Hold>,
    pub(crate) ended: Ended,
}

/// What never changes, and the parts use without the lock.
struct Shared {
    surroundings: Box<dyn Surroundings>,
    control: Arc<ControlRegion>,
    ports: Box<[Port]>,
    /// Set before the gate becomes active.
    opener: OnceLock<Opener>,
    /// `DistDeviceMemory.max_bytes`.
    max_bytes: AtomicUsize,
    grace: u64,
}

/// Everything that the lock protects.
struct State {
    copies: Copies,
    chips: Box<[Segments]>,
    admission: Admission,
    home: HomeRequests,
    losses: Losses,
    released: Released,
}

pub(crate) struct Devices {
    is_active: AtomicBool,
    /// Whether it is active, or has been told of a residence.
    has_records: AtomicBool,
    /// Whether a write-back has nothing to do, and nothing to report.
    is_settled: AtomicBool,
    /// A copy of `Losses::epoch`.
    epoch: AtomicU32,
    shared: Shared,
    state: Mutex<State>,
    threads: Mutex<Vec<JoinHandle<()>>>,
}

impl Devices {
    /// For the chips behind `ports`. It has no threads until it is active.
    pub(crate) fn new(
        surroundings: Box<dyn Surroundings>,
        control: Arc<ControlRegion>,
        ports: Box<[Port]>,
        grace: u64,
    ) -> Arc<Self> {
        let count = ports.len();
        let state = State {
            copies: Copies::new(count),
            chips: (0..count).map(|_| Segments::default()).collect(),
            admission: Admission::new(count),
            home: HomeRequests::default(),
            losses: Losses::default(),
            released: Released::default(),
        };
        Arc::new(Self {
            is_active: AtomicBool::new(false),
            has_records: AtomicBool::new(false),
            is_settled: AtomicBool::new(true),
            epoch: AtomicU32::new(0),
            shared: Shared {
                surroundings,
                control,
                ports,
                opener: OnceLock::new(),
                max_bytes: 0.into(),
                grace,
            },
            state: Mutex::new(state),
            threads: Mutex::default(),
        })
    }

    #[inline]
    pub(crate) fn is_active(&self) -> bool {
        self.is_active.load(Acquire)
    }

    /// Whether the directory may know of a buffer that is released.
    #[inline]
    pub(crate) fn has_records(&self) -> bool {
        self.has_records.load(Acquire)
    }

    /// How the devices are opened, once that is known.
    pub(crate) fn opener(&self) -> &OnceLock<Opener> {
        &self.shared.opener
    }

    pub(crate) fn set_max_bytes(&self, bytes: usize) {
        self.shared.max_bytes.store(bytes, Relaxed);
    }

    /// Comes before the first device task is added to the graph. There must be an opener.
    pub(crate) fn activate(self: &Arc<Self>) -> Result<()> {
        if !self.is_active() {
            self.start_threads()?;
            self.has_records.store(true, Release);
            self.is_active.store(true, Release);
        }
        Ok(())
    }

    /// What a node that is submitted now notes, to be spared the losses that have been reported.
    pub(crate) fn epoch(&self) -> u32 {
        self.epoch.load(Relaxed)
    }

    /// Runs `change` under the lock, and then whatever that has made possible.
    fn with<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let state = &mut *self.state.lock();
        let result = change(state);
        state.advance(&self.shared);
        state.copies.transfers.wake_lanes(&self.shared.ports);
        let is_settled = state.copies.is_clean() && state.home.is_idle() && state.losses.is_empty();
        self.is_settled.store(is_settled, Release);
        self.epoch.store(state.losses.epoch, Relaxed);
        let Released { at_home, local, ended } = &state.released;
        if at_home.len() + local.len() + ended.len() != 0 {
            self.shared.control.doorbell().ring();
        }
        result
    }

    /// Meets `needs`. If that is done at once, it gives back the node that `then` has.
    pub(crate) fn bring_home(&self, needs: Needs, then: Then) -> Option<Then> {
        self.with(|state| {
            if let Then::Start(node) = &then {
                state.losses.note_client(node);
                if !node.is_device_task() && node.kind() != Kind::Free {
                    state.home.coverage.note(node);
                }
            }
            state.home.add(&mut state.copies, needs, then)
        })
    }

    /// Whether the caller's buffers are current, as far as tasks have ended.
    #[inline]
    pub(crate) fn is_settled(&self) -> bool {
        self.is_settled.load(Acquire)
    }

    /// The losses that `asker` is to be told of, after its write-back.
    pub(crate) fn report_losses(&self, asker: Asker) -> Option<Error> {
        (!self.is_settled())
            .then(|| self.with(|state| state.losses.report(&mut state.copies, asker)))?
    }

    /// A loss that `node`, which has had its write-back, could read without having declared the bytes.
    pub(crate) fn loss_before(&self, node: &Node) -> Option<Error> {
        (!self.is_settled())
            .then(|| self.with(|state| state.losses.before(&mut state.copies, node)))?
    }

    /// Takes a ready device task whose host arguments are in place, given the last hold.
    pub(crate) fn admit(&self, hold: Hold) -> Released {
        self.with(|state| {
            state.admit(&self.shared, hold);
            state.advance(&self.shared);
            std::mem::take(&mut state.released)
        })
    }

    /// Notes that the new device task `id` waits for `predecessors`, and pipelines it if it can.
    pub(crate) fn expect(&self, id: u64, predecessors: &[u64]) {
        self.with(|state| state.admission.expect(id, predecessors));
    }

    /// Ends one attempt at a device task. An error says that it has succeeded in vain.
    pub(crate) fn leave(&self, node: &Node, has_succeeded: bool) -> Result<()> {
        self.with(|state| state.leave(node, has_succeeded))
    }

    /// Notes the end of a node that is no device task, and that may have followed more tasks than
    /// `bring_home` has seen.
    pub(crate) fn note_end(&self, node: &Node) {
        self.state.lock().home.coverage.note(node);
    }

    /// What the ready task `id` waits for, if it waits here. No node may be locked.
    pub(crate) fn activity(&self, id: u64) -> Option<String> {
        self.is_active().then(|| self.state.lock().activity(&self.shared, id))?
    }

    /// Ends the device tasks that have a fault and wait here.
    pub(crate) fn purge(&self, ids: &[u64]) {
        if self.is_active() {
            self.with(|state| ids.iter().for_each(|&id| state.purge(id)));
        }
    }

    pub(crate) fn set_residence(&self, tile: Tile, residence: Residence) {
        if !self.shared.ports.is_empty() {
            self.has_records.store(true, Release);
            self.with(|state| state.copies.set_residence(tile, residence));
        }
    }

    /// Notes that `buffer` has been freed. Unless it `has_users` in the graph, no wait brings it home
    /// any more. True if its release has to pass the gate.
    pub(crate) fn retire(&self, buffer: Tile, has_users: bool) -> bool {
        self.has_records() && self.with(|state| state.copies.retire(buffer, has_users))
    }

    /// Must come before the pool hears of the death of child `index`, and replaces it.
    pub(crate) fn on_child_exit(&self, index: usize, how: &str) {
        if self.is_active() && self.shared.pool().is_some() && index < self.shared.ports.len() {
            self.with(|state| state.lose_chip(&self.shared, index, how));
        }
    }

    /// Does what is due at `now`. Gives the nodes that may move on, and the time of the next call.
    pub(crate) fn supervise(&self, now: u64) -> (Released, u64) {
        if !self.is_active() {
            return (Released::default(), NEVER);
        }
        self.with(|state| {
            let next = state.evacuate(&self.shared, now).min(state.rebalance(&self.shared, now));
            (std::mem::take(&mut state.released), next)
        })
    }

    /// The device of a level 2 worker, if it is open.
    pub(crate) fn local_memory(&self) -> Option<&DeviceMemory> {
        self.shared.ports.first()?.local_memory()
    }

    pub(crate) fn counters(&self) -> DeviceCounters {
        let state = self.state.lock();
        let in_use = state.chips.iter().map(|chip| chip.bytes() as u64).sum();
        DeviceCounters { in_use, ..state.copies.counters }
    }
}

impl Shared {
    fn pool(&self) -> Option<&Pool> {
        self.surroundings.pool()
    }

    fn place(&self, chip: usize) -> Place {
        self.ports[chip].place
    }
}

impl State {
    /// Lets everything that can go on do so.
    fn advance(&mut self, shared: &Shared) {
        loop {
            if let Some(waiter) = self.copies.transfers.woken.pop_front() {
                match waiter {
                    Waiter::Task(id) => self.fetch(shared, id),
                    Waiter::Home(key) => self.home.retry(&mut self.copies, key, &mut self.released),
                }
            } else if let Some(id) = self.admission.candidates.pop_front() {
                self.pipeline(shared, id);
            } else if !self.reserve_next(shared) {
                return self.free_unused();
            }
        }
    }

    /// Lets the chips free the segments that have lost their last copies.
    fn free_unused(&mut self) {
        if self.copies.vacated.is_empty() {
            return;
        }
        let vacated = std::mem::take(&mut self.copies.vacated);
        for (chip, segments) in self.chips.iter_mut().enumerate() {
            // The first task of a queue may be about to use a segment that is still empty.
            if !self.admission.has_queued(chip) {
                segments.free_empty(&mut self.copies, chip, &vacated);
            }
        }
    }
}

/// The addresses from the first byte of `tile` to its last.
fn hull(tile: &Tile) -> Range<usize> {
    tile.start..tile.end()
}

fn span(range: &Range<usize>) -> Tile {
    Tile::span(range.start, range.len())
}
