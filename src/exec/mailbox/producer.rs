//! The parent's end of a ring.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use super::codec::{self, Shape};
use super::{
    BROKEN, CELLS, CellState, INLINE_WORDS, Mailbox, QUIT, READY, SPILL_WORDS, TaskLength,
    load_text, word,
};
use crate::call::Work;
use crate::sync::{fence, prefetch};

/// A task for a child.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub(crate) callable: u32,
    pub(crate) work: Work<'a>,
    /// The child notes when it starts: see [`Producer::started`].
    pub(crate) timed: bool,
    /// The child notes when it starts and ends: see [`Producer::last_ticks`].
    pub(crate) traced: bool,
    pub(crate) overlap: Overlap,
}

/// How a task may overlap with others that finish later.
#[derive(Clone, Copy, Default)]
pub(crate) struct Overlap {
    /// It may start while earlier ones are `Launched`.
    pub(crate) is_streamed: bool,
    /// No other may start while it is.
    pub(crate) is_barrier: bool,
}

/// The state of the oldest task in a ring.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    /// The ring is empty.
    None,
    Waiting,
    Running,
    /// It succeeded, and has left the ring.
    Done,
    /// It failed, and has left the ring. The others must be taken back, or if they have started be
    /// answered, before the next `post`.
    Failed(String),
    /// The ring holds something that neither side would write.
    Broken,
}

/// What a child has reported about its start or its stop.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Readiness {
    Starting,
    Ready,
    /// A hook failed, or the child could not set itself up.
    Failed(String),
}

/// The parent's end of a ring. There is one for each mailbox.
pub(crate) struct Producer<M> {
    mailbox: M,
    /// The positions of the oldest task and of the next.
    head: u64,
    tail: u64,
    /// The number of failures when the cells now in the ring were posted. It is part of their state
    /// words.
    posted_after: u64,
    /// The number of failures so far, which goes into the state words of the next cells.
    failures: u64,
    /// Position, first word and end of each task in the spill area, oldest first.
    spilled: VecDeque<(u64, usize, usize)>,
    /// No task from this position on has its stop flag up.
    stopping_until: u64,
    streaming: bool,
    armed: bool,
}

impl<M: Deref<Target = Mailbox>> Producer<M> {
    /// What a chip is doing, as text to append to an error message. Usually empty.
    pub(crate) fn activity(&self) -> String {
        self.mailbox.0.activity.describe()
    }

    /// The parent's end of `mailbox`, which must be all zeros.
    pub(crate) fn new(mailbox: M) -> Self {
        Self {
            mailbox,
            head: 0,
            tail: 0,
            posted_after: 0,
            failures: 0,
            spilled: VecDeque::new(),
            stopping_until: 0,
            streaming: false,
            armed: false,
        }
    }

    /// The number of tasks in the ring.
    #[inline]
    pub(crate) fn len(&self) -> usize {
        (self.tail - self.head) as usize
    }

    /// The number of tasks that have been answered.
    pub(crate) fn answered(&self) -> u64 {
        self.head
    }

    /// How long the child says that its latest tasks took.
    pub(crate) fn task_length(&self) -> TaskLength {
        TaskLength::from_word(self.mailbox.0.task_length.load(Relaxed))
    }

    /// Adds a task, or returns false if there is no room. A sleeping child does not see it until
    /// [`Producer::wake`].
    #[inline(always)]
    pub(crate) fn post(&mut self, request: Request<'_>) -> bool {
        let Work { args, params, rank, group_size, .. } = request.work;
        debug_assert!(self.len() == 0 || self.posted_after == self.failures);
        if self.len() == CELLS {
            return false;
        }
        let length = codec::length(args, params);
        let spill = if length > INLINE_WORDS {
            let Some(offset) = self.reserve_spill(length) else { return false };
            Some(offset)
        } else {
            None
        };
        let cell = self.mailbox.cell(self.tail);
        let body = spill.map_or(&cell.body[..], |offset| {
            cell.body[0].store(offset as u64, Relaxed);
            &self.mailbox.0.spill[offset..]
        });
        let shape = Shape(0)
            .with(Shape::WORDS, length)
            .with(Shape::PARAMS_BYTES, params.len())
            .with(Shape::RANK, rank as usize)
            .with(Shape::GROUP_SIZE, group_size as usize)
            .with(Shape::TIMED, request.timed.into())
            .with(Shape::TRACED, request.traced.into())
            .with(Shape::BARRIER, request.overlap.is_barrier.into());
        let (mut sum, mut at) = (shape.0, 0);
        codec::encode(args, params, |value| {
            body[at].store(value, Relaxed);
            sum = codec::mix(sum, value);
            at += 1;
        });
        if request.timed {
            cell.started.store(0, Relaxed);
        }
        cell.shape.store(shape.0, Relaxed);
        cell.callable.store(codec::seal(request.callable, sum), Relaxed);
        self.posted_after = self.failures;
        let phase =
            if request.overlap.is_streamed { CellState::Streamed } else { CellState::Posted };
        // Release "task": the body, and all that the task's predecessors wrote.
        cell.state.store(word(self.tail, self.failures, phase), Release);
        self.tail += 1;
        let ahead = self.mailbox.cell(self.tail + 3);
        prefetch(ahead);
        if length > 5 {
            prefetch(ahead.body.as_ptr().wrapping_add(5));
        }
        true
    }

    #[cold]
    fn reserve_spill(&mut self, length: usize) -> Option<usize> {
        let offset = match (self.spilled.front(), self.spilled.back()) {
            (Some(&(_, first, _)), Some(&(_, _, end))) if end <= first => {
                (end + length <= first).then_some(end)?
            }
            (Some(_), Some(&(_, _, end))) if end + length <= SPILL_WORDS => end,
            (Some(&(_, first, _)), _) => (length <= first).then_some(0)?,
            _ => 0,
        };
        self.spilled.push_back((self.tail, offset, offset + length));
        Some(offset)
    }

    /// Wakes the child if it sleeps. Call it after a series of posts.
    #[inline]
    pub(crate) fn wake(&self) {
        fence(SeqCst);
        if self.is_asleep() {
            self.force_wake();
        }
    }

    /// Wakes the child whatever its flag says, since a stray write may have cleared that.
    #[cold]
    pub(crate) fn force_wake(&self) {
        self.mailbox.0.asleep.word.store(0, Relaxed);
        self.mailbox.0.asleep.wake_all();
    }

    /// Whether a task would have to wake the child.
    #[inline]
    pub(crate) fn is_asleep(&self) -> bool {
        self.mailbox.0.asleep.word.load(Relaxed) != 0
    }

    /// Looks at the oldest task, and removes it if it has ended.
    #[inline(always)]
    pub(crate) fn poll(&mut self) -> Answer {
        if self.len() == 0 {
            return Answer::None;
        }
        // Acquire "answer".
        let state = self.mailbox.cell(self.head).state.load(Acquire);
        let is = |phase| state == word(self.head, self.posted_after, phase);
        if is(CellState::Done) {
            self.advance();
            Answer::Done
        } else if is(CellState::Posted) || is(CellState::Streamed) {
            Answer::Waiting
        } else if is(CellState::Running) || is(CellState::Launched) || is(CellState::Killed) {
            Answer::Running
        } else if is(CellState::Failed) {
            let body = &self.mailbox.cell(self.head).body;
            let cause = match self.is_halted() {
                true => load_text(&body[0], &body[1..]),
                false => self.mailbox.message(),
            };
            self.advance();
            self.failures = self.posted_after + 1;
            Answer::Failed(cause)
        } else {
            Answer::Broken
        }
    }

    #[inline]
    fn advance(&mut self) {
        if self.head < self.stopping_until {
            self.mailbox.cell(self.head).stop.store(0, Relaxed);
        }
        if self.spilled.front().is_some_and(|&(position, ..)| position == self.head) {
            self.spilled.pop_front();
        }
        self.head += 1;
    }

    /// Whether the oldest `count` tasks have all ended, so that `poll` has an answer to return.
    pub(crate) fn have_ended(&self, count: usize) -> bool {
        let position = self.head + count as u64 - 1;
        use CellState::{Killed, Launched, Posted, Running, Streamed};
        ![Posted, Streamed, Running, Launched, Killed]
            .into_iter()
            .any(|phase| self.is(position, phase))
    }

    /// Whether the child is running the oldest task.
    pub(crate) fn is_running(&self) -> bool {
        self.len() != 0 && self.is(self.head, CellState::Running) || self.is_launched(0)
    }

    /// Whether the function of the task at `at`, counted from the oldest, has returned without an
    /// answer so far.
    pub(crate) fn is_launched(&self, at: usize) -> bool {
        at < self.len() && self.is(self.head + at as u64, CellState::Launched)
    }

    /// Whether the function of the oldest task has returned, so that later ones may have started.
    pub(crate) fn has_oldest_returned(&self) -> bool {
        // In the order in which a cell passes through them.
        let returned = [CellState::Launched, CellState::Done, CellState::Failed];
        self.len() != 0 && returned.into_iter().any(|phase| self.is(self.head, phase))
    }

    /// The place of the task whose function is running behind those that are launched, if any.
    pub(crate) fn running_behind(&self) -> Option<usize> {
        let at = (0..self.len()).find(|&at| !self.is_launched(at)).filter(|&at| at != 0)?;
        self.is(self.head + at as u64, CellState::Running).then_some(at)
    }

    /// Whether the ring still has tasks that were started before a failure was known.
    #[inline]
    pub(crate) fn is_halted(&self) -> bool {
        self.posted_after != self.failures && self.len() != 0
    }

    fn is(&self, position: u64, phase: CellState) -> bool {
        self.mailbox.cell(position).state.load(Acquire) == word(position, self.posted_after, phase)
    }

    /// Removes the newest task, unless the child has started it or its cell is damaged.
    pub(crate) fn take_back(&mut self) -> bool {
        let take = |phase| self.swap(self.tail - 1, phase, CellState::Empty);
        if self.len() == 0 || !take(CellState::Posted) && !take(CellState::Streamed) {
            return false;
        }
        self.tail -= 1;
        if self.spilled.back().is_some_and(|&(position, ..)| position == self.tail) {
            self.spilled.pop_back();
        }
        true
    }

    /// Claims the task at `at` for killing, if its function is running. The child then starts no other.
    pub(crate) fn claim_running(&mut self, at: usize) -> bool {
        at < self.len() && self.swap(self.head + at as u64, CellState::Running, CellState::Killed)
    }

    /// Claims the oldest task for killing, if it is launched. The child then answers no other.
    pub(crate) fn claim_launched(&mut self) -> bool {
        self.len() != 0 && self.swap(self.head, CellState::Launched, CellState::Killed)
    }

    fn swap(&self, position: u64, from: CellState, to: CellState) -> bool {
        let [from, to] = [from, to].map(|phase| word(position, self.posted_after, phase));
        self.mailbox.cell(position).state.compare_exchange(from, to, AcqRel, Acquire).is_ok()
    }

    /// Raises the stop flag of the task at `at`, which must have started.
    pub(crate) fn ask_to_stop(&mut self, at: usize) {
        let position = self.head + at as u64;
        self.stopping_until = self.stopping_until.max(position + 1);
        if self.mailbox.cell(position).stop.swap(1, Relaxed) == 0 {
            // Release "stop".
            self.mailbox.0.stops.fetch_add(1, Release);
        }
    }

    /// The start time that the child has stored for the task at `at`, which must be `timed`. 0 if
    /// it has stored none. For a task that was launched behind others, it is when they had all ended.
    pub(crate) fn started(&self, at: usize) -> u64 {
        self.mailbox.cell(self.head + at as u64).started.load(Relaxed)
    }

    /// The start and end that the child has stored for the traced task that `poll` just removed.
    pub(crate) fn last_ticks(&self) -> [u64; 2] {
        self.mailbox.cell(self.head - 1).ticks.each_ref().map(|tick| tick.load(Relaxed))
    }

    /// Asks the child to ring the doorbell once `count` more tasks have ended, or one has failed.
    /// The caller must `poll` again before it sleeps.
    pub(crate) fn arm(&mut self, count: usize) {
        self.mailbox.0.wake_at.store(self.head + count.max(1) as u64, Relaxed);
        self.armed = true;
        fence(SeqCst);
    }

    /// Withdraws the request of [`Producer::arm`], so that the child makes no system call when it
    /// answers.
    #[inline]
    pub(crate) fn disarm(&mut self) {
        if std::mem::take(&mut self.armed) {
            self.mailbox.0.wake_at.store(0, Relaxed);
        }
    }

    /// Tells the child whether more tasks are about to follow.
    #[inline]
    pub(crate) fn set_streaming(&mut self, streaming: bool) {
        if self.streaming != streaming {
            self.streaming = streaming;
            self.mailbox.0.streaming.store(streaming.into(), Relaxed);
        }
    }

    /// Tells the child to run its stop hook and exit, once the ring is empty.
    pub(crate) fn quit(&self) {
        self.mailbox.0.quit.store(QUIT, Relaxed);
        fence(SeqCst);
        self.force_wake();
    }

    pub(crate) fn readiness(&self) -> Readiness {
        // Acquire "readiness".
        match self.mailbox.0.readiness.load(Acquire) {
            READY => Readiness::Ready,
            BROKEN => Readiness::Failed(self.mailbox.message()),
            _ => Readiness::Starting,
        }
    }
}
