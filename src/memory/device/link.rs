//! The shared memory through which the host has a chip's process allocate and copy, beside the
//! tasks in its ring.
//!
//! Each [`Lane`] carries one request at a time, between one thread on either side. Its `state` says
//! whose turn it is, and that side alone touches the rest. The chip's threads do not exist until the
//! host asks for the device to be opened, which the chip's main thread does between two tasks. The
//! host trusts nothing that it reads here.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicUsize};
use std::thread::JoinHandle;
use std::time::Duration;

use super::{Abilities, Command, DeviceMemory, Direction, Outcome};
use crate::call::Work;
use crate::limits::{MAX_MESSAGE_BYTES, MAX_PARAMS_BYTES};
use crate::os;
use crate::spin::{Spin, SpinBudget};
use crate::sync::Futex;

/// The most ranges in one request.
pub(crate) const MAX_RUNS: usize = 2048;
/// The size of the buffer for bytes that the chip's process cannot see.
pub(crate) const BOUNCE_BYTES: usize = 1 << 20;
/// The hooks call a vendor's driver.
const STACK_BYTES: usize = 8 << 20;
/// A copy keeps a core busy or waits for a device, so neither side spins for long.
const SPIN: SpinBudget = SpinBudget(10_000);

const _: () = assert!(MAX_PARAMS_BYTES <= BOUNCE_BYTES);

/// The values of `Lane::state`. Zero is a lane that has had no request.
const OPEN: u32 = u32::from_le_bytes(*b"open");
const REQUEST: u32 = u32::from_le_bytes(*b"work");
const DONE: u32 = u32::from_le_bytes(*b"done");
const FAILED: u32 = u32::from_le_bytes(*b"fail");
const QUIT: u32 = u32::from_le_bytes(*b"quit");

/// By their numbers in `Lane::command`.
const COMMANDS: [Command; 7] = [
    Command::Allocate,
    Command::Free,
    Command::Copy(Direction::In),
    Command::Copy(Direction::Out),
    Command::Bounce(Direction::In),
    Command::Bounce(Direction::Out),
    Command::Clear,
];

/// All zeros is a new one.
#[repr(C, align(4096))]
pub(crate) struct Lane {
    bounce: UnsafeCell<[u8; BOUNCE_BYTES]>,
    state: Futex,
    /// With `OPEN`, the callable.
    command: AtomicU32,
    /// The number of `ranges`; with `OPEN`, of the parameter bytes in `bounce`.
    count: AtomicUsize,
    /// The answer to `OPEN`.
    capacity: AtomicUsize,
    copies_within: AtomicU8,
    clears: AtomicU8,
    message_len: AtomicUsize,
    message: [AtomicU8; MAX_MESSAGE_BYTES],
    ranges: [[AtomicUsize; 2]; MAX_RUNS],
}

// SAFETY: `bounce` is reached only through raw pointers, by the side whose turn it is.
unsafe impl Sync for Lane {}

/// One chip's lanes, by [`Direction`].
pub(crate) type Link = [Lane; 2];

impl Lane {
    pub(crate) fn bounce(&self) -> *mut u8 {
        self.bounce.get().cast()
    }

    /// Release "turn": the other fields, and the bytes that were copied.
    fn pass_turn(&self, state: u32) {
        self.state.word.store(state, Release);
        self.state.wake_all();
    }

    /// Waits up to `limit` for a state that `is_wanted`.
    fn await_turn(&self, is_wanted: impl Fn(u32) -> bool, limit: Option<Duration>) -> Option<u32> {
        let mut spin = Spin::new(SPIN);
        // Acquire "turn".
        let look = || self.state.word.load(Acquire);
        while !is_wanted(look()) && spin.again() {}
        let state = look();
        if !is_wanted(state) {
            self.state.wait(state, limit);
        }
        Some(look()).filter(|&state| is_wanted(state))
    }

    /// Asks the chip's main thread to run `callable` as `DistDeviceMemory.open`. It has to be woken.
    pub(crate) fn request_open(&self, callable: u32, params: &[u8]) {
        assert!(params.len() <= BOUNCE_BYTES);
        // SAFETY: there is room, and it is the host's turn.
        unsafe { self.bounce().copy_from(params.as_ptr(), params.len()) };
        self.command.store(callable, Relaxed);
        self.count.store(params.len(), Relaxed);
        self.pass_turn(OPEN);
    }

    pub(crate) fn request(&self, command: Command, ranges: &[Range<usize>]) {
        for ([start, end], range) in self.ranges[..ranges.len()].iter().zip(ranges) {
            start.store(range.start, Relaxed);
            end.store(range.end, Relaxed);
        }
        let number = COMMANDS.iter().position(|&it| it == command).expect("it has them all");
        self.command.store(number as u32, Relaxed);
        self.count.store(ranges.len(), Relaxed);
        self.pass_turn(REQUEST);
    }

    /// Waits up to `limit` for the answer to the last request. It may return early without one.
    pub(crate) fn answer(&self, limit: Duration) -> Option<Outcome> {
        if self.await_turn(|state| state == DONE || state == FAILED, Some(limit))? == DONE {
            return Some(Ok(()));
        }
        let bytes = self.message.iter().take(self.message_len.load(Relaxed));
        let bytes: Vec<_> = bytes.map(|byte| byte.load(Relaxed)).collect();
        Some(Err(String::from_utf8_lossy(&bytes).into_owned()))
    }

    /// What the answer to [`Lane::request_open`] has said.
    pub(crate) fn abilities(&self) -> Abilities {
        let [copies_within, clears] =
            [&self.copies_within, &self.clears].map(|it| it.load(Relaxed) != 0);
        Abilities { capacity: self.capacity.load(Relaxed), copies_within, clears }
    }

    /// Makes [`Lane::answer`] return.
    pub(crate) fn interrupt(&self) {
        self.state.wake_all();
    }

    /// Withdraws the request to a process that has died.
    pub(crate) fn reset(&self) {
        self.state.word.store(0, Relaxed);
    }

    fn reply(&self, outcome: Outcome) {
        let cause = outcome.as_ref().err().map_or(&[][..], String::as_bytes);
        self.message.iter().zip(cause).for_each(|(to, &byte)| to.store(byte, Relaxed));
        self.message_len.store(cause.len(), Relaxed);
        self.pass_turn(if outcome.is_ok() { DONE } else { FAILED });
    }

    /// The loop of one of the chip's threads.
    fn serve(&self, memory: &DeviceMemory, is_closing: &AtomicBool) {
        while !is_closing.load(SeqCst) {
            if self.await_turn(|state| state == REQUEST || state == QUIT, None) != Some(REQUEST) {
                continue;
            }
            let ranges = self.ranges.iter().take(self.count.load(Relaxed));
            let ranges = ranges.map(|[start, end]| start.load(Relaxed)..end.load(Relaxed));
            let command = COMMANDS.get(self.command.load(Relaxed) as usize);
            self.reply(command.ok_or("the request is garbled".into()).and_then(|&command| {
                // SAFETY: the host asks only for bytes that are valid and that no task is using.
                unsafe { memory.execute(command, ranges, self.bounce().expose_provenance()) }
            }));
        }
    }
}

/// The chip's end of a link, once its device is open.
pub(crate) struct Server {
    link: &'static Link,
    pub(crate) memory: Arc<DeviceMemory>,
    is_closing: Arc<AtomicBool>,
    threads: Vec<JoinHandle<()>>,
}

impl Server {
    /// Whether the host waits for [`Server::start`].
    #[inline]
    pub(crate) fn is_wanted(link: &Link) -> bool {
        // Acquire "turn".
        link[Direction::In as usize].state.word.load(Acquire) == OPEN
    }

    /// Opens the device with `call`, which runs a callable, starts the threads, and answers the host.
    #[cold]
    pub(crate) fn start(
        link: &'static Link,
        call: impl FnOnce(u32, Work<'_>) -> Outcome,
    ) -> Option<Self> {
        let lane = &link[Direction::In as usize];
        let (callable, bytes) = (lane.command.load(Relaxed), lane.count.load(Relaxed));
        // SAFETY: the buffer is that large, and it is the chip's turn.
        let params = unsafe { std::slice::from_raw_parts(lane.bounce(), bytes.min(BOUNCE_BYTES)) };
        let started = DeviceMemory::open(params, |work| call(callable, work)).and_then(|memory| {
            let (memory, is_closing) = (Arc::new(memory), Arc::default());
            let mut server = Self { link, memory, is_closing, threads: Vec::new() };
            for (lane, name) in link.iter().zip(["copy-in", "copy-out"]) {
                let (memory, is_closing) = (server.memory.clone(), server.is_closing.clone());
                let thread =
                    os::spawn_thread(name, STACK_BYTES, move || lane.serve(&memory, &is_closing));
                server.threads.push(thread.map_err(|why| why.to_string())?);
            }
            Ok(server)
        });
        if let Ok(server) = &started {
            let abilities = server.memory.abilities();
            lane.capacity.store(abilities.capacity, Relaxed);
            lane.copies_within.store(abilities.copies_within.into(), Relaxed);
            lane.clears.store(abilities.clears.into(), Relaxed);
        }
        lane.reply(started.as_ref().map(drop).map_err(String::clone));
        started.ok()
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.is_closing.store(true, SeqCst);
        self.link.iter().for_each(|lane| lane.pass_turn(QUIT));
        self.threads.drain(..).for_each(|thread| drop(thread.join()));
        self.memory.close();
    }
}
