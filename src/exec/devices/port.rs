//! The way to one chip's device: a link to its process, or at level 2 the hooks themselves.

use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::thread::Thread;
use std::time::Duration;
use std::{ptr, slice};

use super::Shared;
use super::transfers::Operation;
use crate::Result;
use crate::call::{Function, Place};
use crate::clock::{self, MS};
use crate::error::error;
use crate::exec::process::ControlRegion;
use crate::graph::tile::Tile;
use crate::memory::device::{
    Abilities, BOUNCE_BYTES, Command, DeviceMemory, Direction, Lane, MAX_RUNS, Outcome,
};
use crate::sync::Mutex;

/// The most bytes of one request. It bounds the time that a hook needs.
const REQUEST_BYTES: usize = 256 << 20;
/// How often a thread that waits for a chip looks whether it still should.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// The value of `Port::incarnation` once the worker stops.
const STOPPED: u32 = u32::MAX;

/// The call that opens a device: `DistDeviceMemory.open`.
#[derive(Clone)]
pub(crate) struct Opener {
    /// The id under which the chips know `function`.
    pub(crate) callable: u32,
    pub(crate) function: Function,
    pub(crate) params: Arc<[u8]>,
    /// Whether the user has set it. Otherwise the first kernel task has.
    pub(crate) is_explicit: bool,
}

enum Peer {
    Local(OnceLock<DeviceMemory>),
    Process {
        control: Arc<ControlRegion>,
        /// The addresses that the process may copy from and to.
        shared_memory: Range<usize>,
        /// How long it may take over one request.
        patience: u64,
    },
}

pub(crate) struct Port {
    pub(super) place: Place,
    peer: Peer,
    /// The number of the chip's processes that have died.
    incarnation: AtomicU32,
    /// By direction. Each is held by its thread while that uses the lane or the caller's memory.
    in_use: [Mutex<()>; 2],
    threads: [OnceLock<Thread>; 2],
}

/// The runs of `tile`, in batches of at most `most` bytes.
fn batches(tile: &Tile, most: usize) -> impl Iterator<Item = Vec<Range<usize>>> {
    let (mut runs, mut rest) = (tile.runs(), 0..0);
    std::iter::from_fn(move || {
        let (mut batch, mut room) = (Vec::new(), most);
        while room != 0 && batch.len() < MAX_RUNS {
            let Some(run) = Some(rest.clone()).filter(|it| !it.is_empty()).or_else(|| runs.next())
            else {
                break;
            };
            let end = run.start + run.len().min(room);
            (room, rest) = (room - (end - run.start), end..run.end);
            batch.push(run.start..end);
        }
        Some(batch).filter(|batch| !batch.is_empty())
    })
}

/// Copies `runs` to the bounce buffer of `lane`, or from it.
///
/// # Safety
/// They are valid and fit there, no task uses them, and it is the host's turn.
unsafe fn bounce(lane: &Lane, direction: Direction, runs: &[Range<usize>]) {
    let mut packed = lane.bounce();
    for run in runs {
        let home = ptr::with_exposed_provenance_mut::<u8>(run.start);
        let (to, from) = if direction == Direction::In { (packed, home) } else { (home, packed) };
        // SAFETY: by the contract.
        unsafe { to.copy_from_nonoverlapping(from, run.len()) };
        packed = packed.wrapping_add(run.len());
    }
}

impl Port {
    fn new(place: Place, peer: Peer) -> Self {
        let (incarnation, in_use, threads) = Default::default();
        Self { place, peer, incarnation, in_use, threads }
    }

    /// To the device of a level 2 worker.
    pub(crate) fn local(place: Place) -> Self {
        Self::new(place, Peer::Local(OnceLock::new()))
    }

    /// To a chip's process, which sees `shared_memory` and may take `patience` over a request.
    pub(crate) fn to_process(
        place: Place,
        control: Arc<ControlRegion>,
        shared_memory: Range<usize>,
        patience: u64,
    ) -> Self {
        Self::new(place, Peer::Process { control, shared_memory, patience })
    }

    pub(super) fn local_memory(&self) -> Option<&DeviceMemory> {
        if let Peer::Local(memory) = &self.peer { memory.get() } else { None }
    }

    fn lanes(&self) -> &[Lane] {
        match &self.peer {
            Peer::Local(_) => &[],
            Peer::Process { control, .. } => control.link(self.place.index as usize),
        }
    }

    pub(super) fn adopt(&self, direction: Direction, thread: Thread) {
        let _ = self.threads[direction as usize].set(thread);
    }

    pub(super) fn wake(&self, direction: Direction) {
        self.threads[direction as usize].get().inspect(|thread| thread.unpark());
    }

    pub(super) fn incarnation(&self) -> u32 {
        self.incarnation.load(SeqCst)
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.incarnation() == STOPPED
    }

    pub(super) fn stop(&self) {
        self.incarnation.store(STOPPED, SeqCst);
        self.lanes().iter().for_each(Lane::interrupt);
        Direction::ALL.into_iter().for_each(|direction| self.wake(direction));
    }

    /// Breaks off what the threads are doing for a process that has died, and returns when they
    /// have let go of the lanes and of the caller's memory.
    pub(super) fn reset(&self) {
        self.incarnation.update(SeqCst, SeqCst, |count| count.saturating_add(1));
        for (lane, in_use) in self.lanes().iter().zip(&self.in_use) {
            lane.interrupt();
            let _in_use = in_use.lock();
            lane.reset();
        }
    }

    /// Carries out `operation` on the thread of `direction`, unless the process of `incarnation`
    /// has died. The result means something only for `Operation::Open`.
    pub(super) fn carry_out(
        &self,
        shared: &Shared,
        (direction, incarnation): (Direction, u32),
        operation: &Operation,
    ) -> Result<Abilities> {
        let _in_use = self.in_use[direction as usize].lock();
        let session = Session { port: self, shared, direction, incarnation };
        let outcome = session.check().and_then(|()| match operation {
            Operation::Open => Ok(()),
            Operation::Allocate { range, .. } => {
                session.run(Command::Allocate, slice::from_ref(range))
            }
            Operation::Free(range) => session.run(Command::Free, slice::from_ref(range)),
            Operation::Copy(_, tile) => session.copy(tile),
            Operation::Clear(tile) => {
                batches(tile, REQUEST_BYTES).try_for_each(|runs| session.run(Command::Clear, &runs))
            }
        });
        outcome.map_err(|cause| error!(TaskFailed, "{cause}"))?;
        if let Operation::Open = operation { session.open() } else { Ok(Abilities::default()) }
    }
}

/// One operation of one thread.
struct Session<'a> {
    port: &'a Port,
    shared: &'a Shared,
    direction: Direction,
    incarnation: u32,
}

impl Session<'_> {
    fn check(&self) -> Outcome {
        let is_alive = self.port.incarnation() == self.incarnation && self.incarnation != STOPPED;
        if is_alive { Ok(()) } else { Err("its process has gone".into()) }
    }

    fn lane(&self) -> &Lane {
        &self.port.lanes()[self.direction as usize]
    }

    fn open(&self) -> Result<Abilities> {
        let (opener, place) =
            (self.shared.opener.get().expect("the gate is active"), self.port.place);
        let opened = match (&self.port.peer, self.shared.pool()) {
            (Peer::Local(memory), _) => {
                let call =
                    |work: crate::call::Work<'_>| opener.function.call(work, place, &0.into());
                let opened = DeviceMemory::open(&opener.params, call);
                opened.map(|opened| memory.get_or_init(|| opened).abilities())
            }
            (Peer::Process { .. }, pool) => {
                self.lane().request_open(opener.callable, &opener.params);
                // The chip may have a long task to finish first, so there is no time limit here.
                loop {
                    pool.iter().try_for_each(|pool| pool.wake_child(place.index as usize))?;
                    let answer = self.lane().answer(CHECK_INTERVAL);
                    if let Some(answer) = self.check().map_or_else(|it| Some(Err(it)), |()| answer)
                    {
                        break answer.map(|()| self.lane().abilities());
                    }
                }
            }
        };
        opened
            .map_err(|why| error!(TaskFailed, "failed on {place}: the device did not open: {why}"))
    }

    fn run(&self, command: Command, ranges: &[Range<usize>]) -> Outcome {
        let patience = match &self.port.peer {
            Peer::Local(memory) => {
                let memory = memory.get().expect("it was opened first");
                // SAFETY: invariant 3, and the submitter keeps its memory valid.
                return unsafe { memory.execute(command, ranges.iter().cloned(), 0) };
            }
            Peer::Process { patience, .. } => *patience,
        };
        self.lane().request(command, ranges);
        // It is counted in checks, so that it does not grow while this process is stopped too.
        let mut waited = 0;
        loop {
            let began = clock::now();
            if let Some(answer) = self.lane().answer(CHECK_INTERVAL) {
                return answer;
            }
            self.check()?;
            waited += (clock::now() - began).min(clock::nanos(CHECK_INTERVAL));
            if let Some(pool) = self.shared.pool().filter(|_| waited > patience) {
                let why =
                    format!("was killed when a hook of its device had taken {} ms", patience / MS);
                pool.kill(self.port.place.index as usize, why);
                waited = 0;
            }
        }
    }

    fn copy(&self, tile: &Tile) -> Outcome {
        let direction = self.direction;
        let is_visible = match &self.port.peer {
            Peer::Local(_) => true,
            Peer::Process { shared_memory, .. } => {
                shared_memory.start <= tile.start && tile.end() <= shared_memory.end
            }
        };
        if is_visible {
            let copy = |runs: Vec<_>| self.run(Command::Copy(direction), &runs);
            return batches(tile, REQUEST_BYTES).try_for_each(copy);
        }
        batches(tile, BOUNCE_BYTES).try_for_each(|runs| {
            let bounce_if = |wanted| {
                // SAFETY: invariant 3, the submitter keeps its memory valid, and a batch fits.
                (direction == wanted).then(|| unsafe { bounce(self.lane(), direction, &runs) })
            };
            bounce_if(Direction::In);
            self.run(Command::Bounce(direction), &runs)?;
            bounce_if(Direction::Out);
            Ok(())
        })
    }
}
