//! The parent's end of a ring.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use super::codec::{self, Shape};
use super::progress::{Mark, Progress, checksum};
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
    /// What it waits for in other rings: at most `MOST_MARKS`, and none if it is streamed.
    pub(crate) marks: &'a [Mark],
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
    /// The marks of the tasks in the ring, each with its task's position, oldest first.
    marks: VecDeque<(u64, Mark)>,
    /// As in the mailbox.
    earlier_tasks: u64,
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
            marks: VecDeque::new(),
            earlier_tasks: 0,
            stopping_until: 0,
            streaming: false,
            armed: false,
        }
    }

    /// Makes the marks of this new ring come after those of `old`. Its child must not have started.
    pub(crate) fn succeed(&mut self, old: &Self) {
        self.earlier_tasks = old.earlier_tasks + old.tail;
        self.mailbox.0.earlier_tasks.store(self.earlier_tasks, Relaxed);
    }

    /// The mark that `child`, whose ring this is, reaches with the success of its first `tasks` tasks.
    #[inline]
    pub(crate) fn mark(&self, child: usize, tasks: u64) -> Mark {
        Mark::new(child, self.earlier_tasks + tasks)
    }

    /// Whether any task in the ring has marks.
    #[inline]
    pub(crate) fn has_marks(&self) -> bool {
        !self.marks.is_empty()
    }

    /// The marks of the task at `at`, counted from the oldest.
    #[inline]
    pub(crate) fn marks_of(&self, at: usize) -> impl Iterator<Item = Mark> {
        let position = self.head + at as u64;
        let first = self.marks.partition_point(|&(its, _)| its < position);
        self.marks.range(first..).take_while(move |&&(its, _)| its == position).map(|it| it.1)
    }

    /// The place of the oldest task that waits for a later mark than `mark`.
    pub(crate) fn first_waiting_after(&self, mark: Mark) -> Option<usize> {
        let &(position, _) = self.marks.iter().find(|(_, its)| its.is_after(mark))?;
        Some((position - self.head) as usize)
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

    /// Adds a task, or returns false if there is no room. A sleeping child does not see it until it is
    /// woken: see [`Producer::needs_wake`].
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
        let mut state = word(self.tail, self.failures, phase);
        if !request.marks.is_empty() {
            debug_assert!(!request.overlap.is_streamed);
            let words = request.marks.iter().map(|mark| mark.0).chain([0]);
            let places = self.mailbox.marks(self.tail);
            places.iter().zip(words).for_each(|(place, word)| place.store(word, Relaxed));
            self.marks.extend(request.marks.iter().map(|&mark| (self.tail, mark)));
            state ^= checksum(request.marks.iter().copied());
        }
        // Release "task": the body, the marks, and all that the task's ended predecessors wrote.
        cell.state.store(state, Release);
        self.tail += 1;
        let ahead = self.mailbox.cell(self.tail + 3);
        prefetch(ahead);
        let (body, words) = match spill {
            // The first line of a cell has five words of the body.
            None => (ahead.body.as_ptr(), 5..length),
            Some(_) => (body.as_ptr().wrapping_add(3 * length), 0..length.min(8 * INLINE_WORDS)),
        };
        words.step_by(8).for_each(|at| prefetch(body.wrapping_add(at)));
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

    /// Whether the child has to be woken. Call it after a series of posts.
    #[inline]
    pub(crate) fn needs_wake(&self) -> bool {
        fence(SeqCst);
        self.mailbox.0.asleep.word.load(Relaxed) != 0
    }

    /// Wakes the child if it [needs that](Producer::needs_wake).
    #[cfg(test)]
    pub(crate) fn wake(&self) {
        if self.needs_wake() {
            self.force_wake();
        }
    }

    /// Wakes the child whatever its flag says, since a stray write may have cleared that.
    pub(crate) fn force_wake(&self) {
        self.mailbox.wake_child();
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
        } else if self.is_unstarted(0, state) {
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

    /// Removes the oldest task, whatever its cell holds, if the `progress` of `child`, whose ring this
    /// is, shows that it has succeeded.
    pub(crate) fn pop_published(&mut self, child: usize, progress: &Progress) -> bool {
        let is_published = self.len() != 0 && progress.has_reached(self.mark(child, self.head + 1));
        if is_published {
            self.advance();
        }
        is_published
    }

    #[inline]
    fn advance(&mut self) {
        if self.head < self.stopping_until {
            self.mailbox.cell(self.head).stop.store(0, Relaxed);
        }
        if self.spilled.front().is_some_and(|&(position, ..)| position == self.head) {
            self.spilled.pop_front();
        }
        while self.marks.pop_front_if(|(position, _)| *position == self.head).is_some() {}
        self.head += 1;
    }

    /// Whether the oldest `count` tasks have all ended, so that `poll` has an answer to return.
    pub(crate) fn have_ended(&self, count: usize) -> bool {
        let position = self.head + count as u64 - 1;
        let state = self.mailbox.cell(position).state.load(Acquire);
        let is = |phase| state == word(position, self.posted_after, phase);
        let is_busy = [CellState::Running, CellState::Launched, CellState::Killed].map(is);
        !self.is_unstarted(count - 1, state) && !is_busy.contains(&true)
    }

    /// Whether `state` is the word with which the task at `at` was posted.
    #[inline]
    fn is_unstarted(&self, at: usize, state: u64) -> bool {
        let word = |phase| word(self.head + at as u64, self.posted_after, phase);
        let marks = if self.has_marks() { checksum(self.marks_of(at)) } else { 0 };
        state == word(CellState::Posted) ^ marks || state == word(CellState::Streamed)
    }

    /// Whether the child has started the task at `at`. False if the cell is damaged.
    pub(crate) fn has_started(&self, at: usize) -> bool {
        use CellState::{Done, Failed, Killed, Launched, Running};
        let position = self.head + at as u64;
        // In the order in which a cell passes through them.
        [Running, Launched, Killed, Done, Failed].into_iter().any(|phase| self.is(position, phase))
    }

    /// Whether the oldest task has marks, and has not started.
    pub(crate) fn is_blocked(&self) -> bool {
        self.marks_of(0).next().is_some() && !self.has_started(0)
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

    /// Removes the newest task, unless the child has started it or its cell is damaged. The child may
    /// be asleep on one of the task's marks, and is then woken through the `progress` of all children.
    pub(crate) fn take_back(&mut self, progress: &[Progress]) -> bool {
        let Some(at) = self.len().checked_sub(1) else { return false };
        let (cell, empty) = (
            self.mailbox.cell(self.tail - 1),
            word(self.tail - 1, self.posted_after, CellState::Empty),
        );
        let take = |state| self.is_unstarted(at, state).then_some(empty);
        if cell.state.fetch_update(AcqRel, Acquire, take).is_err() {
            return false;
        }
        self.tail -= 1;
        while let Some((_, mark)) = self.marks.pop_back_if(|(position, _)| *position == self.tail) {
            fence(SeqCst);
            progress[mark.child()].wake_if_awaited(mark);
        }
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
