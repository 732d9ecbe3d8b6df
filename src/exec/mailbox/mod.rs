//! The ring through which the parent hands tasks to one child.
//!
//! A task is a *cell*. Its first word says what the cell holds, and the answer comes back in that
//! same word, so a round trip moves one cache line there and back.
//!
//! ```text
//!            post            claim              finish
//!   (any) --------> Posted --------> Running ----------> Done or Failed
//!          parent     |      child      |       child
//!                     | take back       | kill
//!                     v  parent         v  parent
//!                   Empty             Killed
//! ```
//!
//! 1. Every step out of `Posted` and `Running` is a compare-and-swap, so a task is started or
//!    taken back, and finished or killed, never both. It runs at most once.
//! 2. The child takes cells in order, and the parent takes them back from the end. What is left
//!    is always a prefix, so a task may be posted behind its unfinished predecessors.
//! 3. The word also holds the cell's position and the number of failures before it. After a
//!    failure the child therefore sees no posted cell until the parent has taken back the rest.
//! 4. Each side keeps its positions in its own memory. The parent reads no address, index or
//!    length here that it does not clamp, and a word it does not expect means a broken ring.
//!    The child verifies a checksum of each task, and exits rather than run a damaged one.
//!
//! A posted task may also wait for tasks in other rings. `progress.rs` has that protocol.
//!
//! # Tasks that finish later
//!
//! A task whose function has left a token goes from `Running` to `Launched`, and from there to its
//! answer, or to `Killed`, when the token completes. The cells that are `Launched` are always the
//! oldest. Behind them the child starts only a task that was posted as `Streamed`, which is `Posted`
//! in every other respect, and that task is then `Launched` too. Answers stay in order. After a
//! failure the child answers those that it has started and starts no other, and the failures of
//! such a stretch count as one in rule 3. So the parent posts nothing until it has those answers.
//!
//! # Sleeping
//!
//! Both directions use one pattern. The sleeper writes a flag, fences, and looks at the cell; the
//! waker writes the cell, fences, and looks at the flag. One fence comes first, so either the
//! sleeper sees the cell or the waker sees the flag. The waker changes the futex word before it
//! wakes, so a sleeper that is between its look and its sleep does not sleep. The child's flag is
//! `asleep`; the parent's is `wake_at`, and its futex is the [`Doorbell`]. A spare wake-up is
//! harmless.

mod codec;
mod consumer;
#[cfg(any(fuzzing, all(test, not(loom))))]
pub(crate) mod fuzz;
mod in_flight;
#[cfg(all(test, loom))]
mod model;
mod producer;
mod progress;
mod single_slot;
mod task_length;
#[cfg(all(test, not(loom)))]
mod tests;

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use crossbeam_utils::CachePadded;

pub(crate) use consumer::Consumer;
pub(crate) use producer::{Answer, Overlap, Producer, Readiness, Request};
pub(crate) use progress::{MOST_MARKS, Mark, Peers, Progress};
pub use single_slot::SingleSlot;
pub(crate) use single_slot::SlotReply;
pub(crate) use task_length::TaskLength;

use crate::chip::Activity;
use crate::limits::MAX_MESSAGE_BYTES;
use crate::sync::{AtomicU32, AtomicU64, Futex};

/// The most tasks in one ring.
pub(crate) const CELLS: usize = if cfg!(loom) { 2 } else { 1024 };
/// The words of a task that fit in its cell, which they fill to 256 bytes. Longer tasks go to the
/// spill area.
const INLINE_WORDS: usize = if cfg!(loom) { 2 } else { 25 };
/// The size of the spill area, which holds the largest task, or two of the largest without boxes.
const SPILL_WORDS: usize = if cfg!(loom) { 4 } else { 32768 };
const MESSAGE_WORDS: usize = if cfg!(loom) { 1 } else { MAX_MESSAGE_BYTES / 8 + 32 };

#[derive(Clone, Copy)]
enum CellState {
    Streamed,
    Empty,
    Posted,
    Running,
    Done,
    Failed,
    Killed,
    Launched,
}

/// The first word of the cell at `position`. The odd factor spreads the valid words apart, so
/// that stray writes do not turn one into another.
#[inline]
fn word(position: u64, failures: u64, phase: CellState) -> u64 {
    // No valid word is zero.
    let serial = position.wrapping_add(1).wrapping_add(failures << 40);
    (serial << 3 | phase as u64).wrapping_mul(0x9E37_79B9_7F4A_7C15)
}

#[repr(C, align(256))]
#[derive(Default)]
struct Cell {
    state: AtomicU64,
    /// The callable, and the checksum.
    callable: AtomicU64,
    /// A packed `codec::Shape`.
    shape: AtomicU64,
    /// The arguments and parameters or, if they do not fit, their offset in the spill area. After a
    /// failure that follows another, the length and the text of its cause.
    body: [AtomicU64; INLINE_WORDS],
    /// Not zero once the parent wants the task to stop.
    stop: std::sync::atomic::AtomicU32,
    /// `clock::now` at the start of a timed task; `clock::ticks` around a traced one.
    started: AtomicU64,
    ticks: [AtomicU64; 2],
}

/// One child's shared memory. All zeros is a new mailbox.
#[repr(C, align(65536))]
#[cfg(not(loom))]
pub(crate) struct Mailbox(Fields);
/// The same without the alignment, whose purpose is to let a child protect the other children's
/// mailboxes page by page.
#[cfg(loom)]
pub(crate) struct Mailbox(Fields);

#[repr(C)]
struct Fields {
    /// 1 while the child sleeps or is about to.
    asleep: CachePadded<Futex>,
    /// The child rings the doorbell once it has finished this many tasks; 0 means never.
    wake_at: CachePadded<AtomicU64>,
    /// Not zero while the parent posts in quick succession.
    streaming: CachePadded<AtomicU32>,
    /// The child's latest `TaskLength`.
    task_length: CachePadded<std::sync::atomic::AtomicU32>,
    /// Rises when the parent has raised a stop flag.
    stops: std::sync::atomic::AtomicU32,
    /// `QUIT` once the child should exit.
    quit: AtomicU64,
    /// 0, `READY` or `BROKEN`.
    readiness: AtomicU64,
    /// The number of tasks that were posted to the children that this one replaces.
    earlier_tasks: AtomicU64,
    message_len: AtomicU64,
    message: [AtomicU64; MESSAGE_WORDS],
    cells: [Cell; CELLS],
    /// For each cell: what its task waits for in other rings, up to the first zero.
    marks: [[AtomicU64; MOST_MARKS]; CELLS],
    spill: [AtomicU64; SPILL_WORDS],
    activity: Activity,
}

const QUIT: u64 = u64::from_le_bytes(*b"quit now");
const READY: u64 = u64::from_le_bytes(*b"is ready");
const BROKEN: u64 = u64::from_le_bytes(*b"a failed");

impl Mailbox {
    #[inline]
    fn cell(&self, position: u64) -> &Cell {
        &self.0.cells[position as usize % CELLS]
    }

    #[inline]
    fn marks(&self, position: u64) -> &[AtomicU64; MOST_MARKS] {
        &self.0.marks[position as usize % CELLS]
    }

    /// Wakes the child, if it sleeps on an empty ring.
    #[cold]
    pub(crate) fn wake_child(&self) {
        self.0.asleep.word.store(0, Relaxed);
        self.0.asleep.wake_all();
    }

    fn set_message(&self, text: &str) {
        store_text(&self.0.message_len, &self.0.message, text);
    }

    fn message(&self) -> String {
        load_text(&self.0.message_len, &self.0.message)
    }
}

fn store_text(len: &AtomicU64, words: &[AtomicU64], text: &str) {
    let text = &text.as_bytes()[..text.len().min(words.len() * 8)];
    words.iter().zip(codec::words(text)).for_each(|(word, value)| word.store(value, Relaxed));
    len.store(text.len() as u64, Relaxed);
}

fn load_text(len: &AtomicU64, words: &[AtomicU64]) -> String {
    let bytes = words.iter().flat_map(|word| word.load(Relaxed).to_ne_bytes());
    String::from_utf8_lossy(&bytes.take(len.load(Relaxed) as usize).collect::<Vec<_>>())
        .into_owned()
}

/// The futex that the supervisor sleeps on. Children and the host's threads ring it to wake the
/// supervisor. All zeros is a new doorbell.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Doorbell(Futex);

impl Doorbell {
    /// Read before looking for work, and passed to [`Doorbell::wait`] if there is none.
    pub(crate) fn count(&self) -> u32 {
        self.0.word.load(Acquire)
    }

    /// Sleeps unless the doorbell has rung since `count` was read.
    pub(crate) fn wait(&self, count: u32, limit: Option<Duration>) {
        self.0.wait(count, limit);
    }

    pub(crate) fn ring(&self) {
        self.0.word.fetch_add(1, Release);
        self.0.wake_all();
    }
}
