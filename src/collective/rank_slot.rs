//! A rank's slot: the shared memory in which it publishes its state and data to the other ranks.
//! Any bytes are a valid slot, and no length is taken from one.
//!
//! When a rank slot passes to another communicator, only its counters are reset. Each word of its
//! step buffers and cells carries the [`Tag`] of the communicator that wrote it.

use std::cell::UnsafeCell;
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64, AtomicUsize};

use crossbeam_utils::CachePadded;

use crate::limits::MAX_RANKS;
use crate::sync::Futex;

pub(super) const STEP_BUFFER_BYTES: usize = 128 << 10;
pub(super) const OUTBOX_BYTES: usize = 192 << 10;
/// Data of up to this many bytes shares the cache line of its stamp.
const INLINE_BYTES: usize = 40;
/// The room for the reason of a failure.
pub(super) const TEXT_BYTES: usize = 512;

/// Tells one communicator from the others that have had its slots, in the upper half of a word.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Tag(u32);

impl Tag {
    pub(super) const FIRST: Self = Self(1);

    /// The tag of communicator `number`. It is never 0, so zeroed memory belongs to no
    /// communicator.
    pub(super) fn numbered(number: u64) -> Self {
        Self((number % u64::from(u32::MAX)) as u32 + 1)
    }

    #[inline(always)]
    pub(super) fn with(self, value: u32) -> u64 {
        u64::from(self.0) << 32 | u64::from(value)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Present,
    Left,
    /// It has given up a wait, and has left its reason in `failure_text`.
    Broken,
}

/// Plain bytes, which the protocol gives to one writer or to many readers at a time.
#[repr(transparent)]
pub(super) struct Bytes<const N: usize>(UnsafeCell<[u8; N]>);

impl<const N: usize> Bytes<N> {
    #[inline(always)]
    pub(super) fn at(&self, offset: usize) -> *mut u8 {
        self.0.get().cast::<u8>().wrapping_add(offset)
    }
}

/// A reason that one rank leaves for the others, cut to fit.
#[repr(transparent)]
pub(super) struct Text([AtomicU8; TEXT_BYTES]);

impl Text {
    pub(super) fn set(&self, text: &str) {
        let bytes = text.bytes().take(TEXT_BYTES - 1).chain([0]);
        self.0.iter().zip(bytes).for_each(|(to, byte)| to.store(byte, Relaxed));
    }

    pub(super) fn get(&self) -> String {
        let bytes = self.0.iter().map(|byte| byte.load(Relaxed)).take_while(|&byte| byte != 0);
        String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into()
    }
}

#[repr(C, align(128))]
pub(super) struct StepBuffer {
    /// The tag and the step. Release "stamp": the rest of the step buffer.
    pub(super) stamp: AtomicU64,
    pub(super) shape: [AtomicU64; 2],
    data: Bytes<{ INLINE_BYTES + STEP_BUFFER_BYTES }>,
}

impl StepBuffer {
    /// Where a step of `bytes` in all has its data.
    #[inline(always)]
    pub(super) fn data(&self, bytes: usize) -> *mut u8 {
        self.data.at(if bytes <= INLINE_BYTES { 0 } else { INLINE_BYTES })
    }
}

#[repr(C)]
pub(super) struct RankSlot {
    /// The tag, the rank and the [`State`].
    membership: AtomicU64,
    /// The rank's process, and the namespace in which it has that number.
    pid: AtomicU32,
    pid_space: AtomicU64,
    /// How many of its threads are asleep on `doorbell`, or about to be.
    pub(super) sleepers: AtomicU32,
    pub(super) doorbell: Futex,
    /// The last step that it has skipped for a bad call. Release: `refusal`.
    pub(super) skipped: AtomicU64,
    /// Not zero once it has closed its exchanges. Release: `close_reason`.
    pub(super) is_closed: AtomicU32,
    /// A random number that all rank slots of a joined communicator have.
    pub(super) nonce: AtomicU64,
    /// The last step whose step buffers it has finished reading.
    pub(super) read: CachePadded<AtomicU64>,
    /// How many of its threads are in a call, and so may read the others' slots.
    pub(super) calls: CachePadded<AtomicU32>,
    /// Not zero while it touches the buffers or step buffers of other ranks.
    pub(super) busy: CachePadded<AtomicU32>,
    /// Its send and receive buffers, for a direct collective.
    pub(super) buffers: CachePadded<[AtomicUsize; 2]>,
    /// The reasons why it has given up, skipped a collective, and closed its exchanges.
    pub(super) failure_text: Text,
    pub(super) refusal: Text,
    pub(super) close_reason: Text,
    /// By receiver, the states of two cells of the outbox.
    pub(super) cells: [[AtomicU64; 2]; MAX_RANKS as usize],
    pub(super) step_buffers: [StepBuffer; 2],
    pub(super) outbox: Bytes<OUTBOX_BYTES>,
}

/// The identity of this process's PID namespace; 0 if it cannot be read.
pub(super) fn pid_space() -> u64 {
    std::fs::metadata("/proc/self/ns/pid").map_or(0, |space| space.ino())
}

impl RankSlot {
    /// Gives the rank slot to `rank` of a new communicator.
    pub(super) fn assign(&self, tag: Tag, rank: usize) {
        self.pid.store(0, Relaxed);
        self.sleepers.store(0, Relaxed);
        self.skipped.store(0, Relaxed);
        self.is_closed.store(0, Relaxed);
        self.read.store(0, Relaxed);
        self.calls.store(0, Relaxed);
        self.busy.store(0, Relaxed);
        self.membership.store(tag.with((rank as u32) << 8 | State::Present as u32), SeqCst);
    }

    pub(super) fn holder(&self) -> (Tag, usize) {
        let membership = self.membership.load(Acquire);
        (Tag((membership >> 32) as u32), (membership as u32 >> 8) as usize)
    }

    #[inline]
    pub(super) fn state(&self, tag: Tag) -> State {
        match self.membership.load(SeqCst) & !0xFFFF_FF00 {
            membership if membership == tag.with(State::Present as u32) => State::Present,
            membership if membership == tag.with(State::Broken as u32) => State::Broken,
            _ => State::Left,
        }
    }

    /// Ends the state `Present`.
    pub(super) fn leave(&self, tag: Tag, state: State) {
        let present = tag.with((self.holder().1 as u32) << 8 | State::Present as u32);
        let _ = self.membership.compare_exchange(present, present | state as u64, SeqCst, Relaxed);
    }

    /// Notes that the rank is in this process.
    pub(super) fn record_pid(&self) {
        self.pid.store(std::process::id(), Release);
    }

    pub(super) fn is_in_this_process(&self) -> bool {
        self.pid.load(Relaxed) == std::process::id()
    }

    /// Names a process that the engine does not watch, so that the other ranks do.
    pub(super) fn set_process(&self, pid: u32, space: u64) {
        self.pid.store(pid, Relaxed);
        self.pid_space.store(space, Relaxed);
    }

    /// The rank's process, if that is known, and its namespace, if the ranks are to watch it.
    pub(super) fn process(&self) -> (u32, u64) {
        (self.pid.load(Acquire), self.pid_space.load(Relaxed))
    }
}

/// An array of rank slots.
#[derive(Clone, Copy)]
pub(crate) struct RankSlots {
    start: usize,
    count: usize,
}

impl RankSlots {
    /// The room that `count` of them take.
    pub(crate) const fn bytes(count: usize) -> usize {
        count * size_of::<RankSlot>()
    }

    /// # Safety
    /// `addresses` are aligned to 128, were zero at first, and outlive every use of the result.
    pub(crate) unsafe fn at(addresses: Range<usize>) -> Self {
        Self { start: addresses.start, count: addresses.len() / size_of::<RankSlot>() }
    }

    pub(super) fn get(&self, index: usize) -> &RankSlot {
        assert!(index < self.count);
        // SAFETY: by the contract of `at`.
        unsafe { &*std::ptr::with_exposed_provenance::<RankSlot>(self.start).add(index) }
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &RankSlot> {
        (0..self.count).map(|index| self.get(index))
    }

    pub(super) fn first(&self, count: usize) -> Box<[*const RankSlot]> {
        self.iter().take(count).map(std::ptr::from_ref).collect()
    }

    /// Makes the rank slots at `places` the ranks of communicator `number`. Their owners are idle.
    pub(crate) fn assign(&self, number: u64, places: impl Iterator<Item = usize>) {
        let tag = Tag::numbered(number);
        places.enumerate().for_each(|(rank, place)| self.get(place).assign(tag, rank));
    }
}
