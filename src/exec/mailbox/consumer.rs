//! The child's end of a ring.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::time::Duration;

use super::codec::{self, DecodedArgs, Shape};
use super::in_flight::{InFlight, Outcome};
use super::progress::{CHECKSUM_BITS, Mark, Marks, Peers, checksum};
use super::task_length::Stopwatch;
use super::{
    BROKEN, Cell, CellState, Doorbell, INLINE_WORDS, Mailbox, QUIT, READY, store_text, word,
};
use crate::call::{Arg, Work};
use crate::clock::{self, MS};
use crate::os;
use crate::spin::{Backoff, BatchDelay, Spin, SpinBudget};
use crate::sync::{fence, prefetch, prefetch_to_read};
use crate::token::{Token, TokenSlot};

/// While streamed tasks keep coming, the tokens are polled this often, and the clock is read once in
/// this many tasks.
const POLL_INTERVAL: u64 = MS;
const LAUNCHES_PER_CLOCK: usize = 4;
/// How long the next task of a stream is waited for, before the tokens are polled.
const NEXT_POST: SpinBudget = SpinBudget(5_000);
/// How long a blocked child spins, however many children there are: few are in use while they wait for
/// each other. It is about the cost of a sleep and a wake-up.
const BLOCKED: SpinBudget = SpinBudget(60_000);
/// The least time between two moves to another CPU. A move costs tens of microseconds, and is
/// in vain if no CPU is free.
const MOVE_INTERVAL: u64 = MS;

/// The ring holds something that the parent did not write, or the parent has claimed the running
/// task for killing. Either way the child must run nothing more.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Damaged;

/// The child's end of a ring.
pub(crate) struct Consumer<'a> {
    mailbox: &'a Mailbox,
    doorbell: &'a Doorbell,
    peers: Peers<'a>,
    /// The earliest time of the next move to another CPU.
    next_move: u64,
    /// A copy of `Fields::earlier_tasks`.
    earlier_tasks: u64,
    spin_budget: SpinBudget,
    batch_delay: BatchDelay,
    stopwatch: Stopwatch,
    /// That of the oldest task that has not been answered.
    position: u64,
    failures: u64,
    token: TokenSlot,
    in_flight: InFlight,
    polled_at: u64,
    /// `Fields::stops` when the stop flags were last read.
    stops: Option<u32>,
    /// Private copies of the current task.
    words: Vec<u64>,
    args: DecodedArgs,
    group_size: u32,
}

impl<'a> Consumer<'a> {
    pub(crate) fn new(
        mailbox: &'a Mailbox,
        doorbell: &'a Doorbell,
        peers: Peers<'a>,
        spin_budget: SpinBudget,
    ) -> Self {
        let (words, args) = Default::default();
        Self {
            mailbox,
            doorbell,
            peers,
            next_move: 0,
            earlier_tasks: mailbox.0.earlier_tasks.load(Relaxed),
            spin_budget,
            batch_delay: BatchDelay::default(),
            stopwatch: Stopwatch::new(),
            position: 0,
            failures: 0,
            token: TokenSlot::default(),
            in_flight: InFlight::default(),
            polled_at: 0,
            stops: None,
            words,
            args,
            group_size: 1,
        }
    }

    /// Where a chip notes what it is doing.
    pub(crate) fn activity(&self) -> &'a crate::chip::Activity {
        &self.mailbox.0.activity
    }

    /// Reports to the parent that the child is ready, or why its start or its stop failed.
    pub(crate) fn announce(&self, outcome: Result<(), &str>) {
        if let Err(cause) = outcome {
            self.mailbox.set_message(cause);
        }
        // Release "readiness": the message.
        self.mailbox.0.readiness.store(if outcome.is_ok() { READY } else { BROKEN }, Release);
        self.doorbell.ring();
    }

    /// Runs tasks until the parent says to quit. `run` takes a callable's id, the work and the
    /// task's stop flag, and gives the cause of a failure. `before_sleep` runs when the ring has
    /// been empty for a while.
    pub(crate) fn serve(
        &mut self,
        mut run: impl FnMut(u32, Work<'_>, &AtomicU32) -> Result<(), String>,
        mut before_sleep: impl FnMut(),
    ) -> Result<(), Damaged> {
        loop {
            if self.in_flight.len() != 0 {
                self.await_turn(&mut before_sleep)?;
            }
            let next = self.next_position();
            let cell = self.mailbox.cell(next);
            let state = cell.state.load(Acquire);
            if !self.may_start(state) && !self.await_marks(cell, state, &mut before_sleep) {
                if self.in_flight.len() == 0 && !self.wait(cell, &mut before_sleep) {
                    return Ok(());
                }
                continue;
            }
            let running = word(next, self.failures, CellState::Running);
            // Acquire "task".
            if cell.state.compare_exchange(state, running, Acquire, Relaxed).is_ok() {
                self.token.set_streamed(state == word(next, self.failures, CellState::Streamed));
                let outcome = self.run_cell(cell, &mut run)?;
                match self.token.take() {
                    None if self.in_flight.len() == 0 => {
                        let has_failed = self.answer(cell, CellState::Running, outcome, false)?;
                        self.failures += u64::from(has_failed);
                    }
                    token => self.launch(cell, token, outcome)?,
                }
            }
        }
    }

    /// The state word of the oldest task that has not been answered.
    #[inline]
    fn word(&self, phase: CellState) -> u64 {
        word(self.position, self.failures, phase)
    }

    /// The position of the next task to start.
    #[inline]
    fn next_position(&self) -> u64 {
        self.position + self.in_flight.len() as u64
    }

    /// Whether the next task may start, if its cell has `state`.
    #[inline]
    fn may_start(&self, state: u64) -> bool {
        let is = |phase| state == word(self.next_position(), self.failures, phase);
        is(CellState::Posted) && self.in_flight.len() == 0
            || is(CellState::Streamed) && self.in_flight.is_open()
    }

    /// The marks of the next task, if `state` says that it was posted with some, and no task is in
    /// flight. The state must have been acquired.
    #[inline]
    fn marks(&self, state: u64) -> Option<Marks> {
        let sum = state ^ self.word(CellState::Posted);
        if sum == 0 || sum >> CHECKSUM_BITS != 0 || self.in_flight.len() != 0 {
            return None;
        }
        let words = self.mailbox.marks(self.position).iter().map(|word| word.load(Relaxed));
        let marks: Marks = words.take_while(|&word| word != 0).map(Mark).collect();
        let are_known = marks.iter().all(|mark| mark.child() < self.peers.all.len());
        (are_known && checksum(marks.iter().copied()) == sum).then_some(marks)
    }

    /// Returns true once the other children have reached the marks of the task in `cell`, which has
    /// `state`. False if there is no such task, or no longer.
    #[inline]
    fn await_marks(&mut self, cell: &Cell, state: u64, before_sleep: &mut impl FnMut()) -> bool {
        let Some(marks) = self.marks(state) else { return false };
        let mailbox = self.mailbox;
        let is_needless =
            || cell.state.load(Relaxed) != state || mailbox.0.quit.load(Relaxed) == QUIT;
        // The parent wrote them on another CPU.
        (1..=2).for_each(|ahead| prefetch_to_read(mailbox.marks(self.position + ahead)));
        let mut spin = Spin::new(BLOCKED);
        for &mark in &marks {
            let progress = &self.peers.all[mark.child()];
            if progress.has_reached(mark) {
                continue;
            }
            while !progress.has_reached(mark) {
                if is_needless() {
                    return false;
                }
                if !spin.again() {
                    before_sleep();
                    progress.sleep(mark, is_needless);
                }
            }
            if !cfg!(loom) && progress.cpu() == self.peers.own_progress().note_cpu() {
                self.leave_shared_cpu();
            }
        }
        true
    }

    /// Moves off the CPU on which the awaited child has just run too. Linux leaves two processes that
    /// take turns on one CPU for many milliseconds, even beside an idle one. During a stream, though,
    /// the other CPU may be the submitter's.
    #[cold]
    fn leave_shared_cpu(&mut self) {
        let now = clock::now();
        if now >= self.next_move && self.mailbox.0.streaming.load(Relaxed) == 0 {
            self.next_move = now + MOVE_INTERVAL;
            let own = self.peers.own_progress();
            // A child that waits for this one must not think that it has to move too.
            own.forget_cpu();
            os::leave_cpu(os::current_cpu());
            own.note_cpu();
        }
    }

    /// Puts off the answer to the task whose function has just returned.
    #[inline(never)]
    fn launch(
        &mut self,
        cell: &Cell,
        token: Option<Token>,
        outcome: Outcome,
    ) -> Result<(), Damaged> {
        let [running, launched] = [CellState::Running, CellState::Launched]
            .map(|phase| word(self.next_position(), self.failures, phase));
        cell.state.compare_exchange(running, launched, Relaxed, Relaxed).map_err(|_| Damaged)?;
        if self.in_flight.len() == 0 {
            self.polled_at = clock::now();
        }
        self.in_flight.push(
            token,
            outcome,
            Shape(cell.shape.load(Relaxed)).get(Shape::BARRIER) != 0,
        );
        // The flag may have gone up while the function ran.
        if cell.stop.load(Relaxed) != 0 {
            self.stops = None;
        }
        Ok(())
    }

    /// Answers the tasks in flight as their tokens complete, until none is left or the next may start.
    #[inline(never)]
    fn await_turn(&mut self, before_sleep: &mut impl FnMut()) -> Result<(), Damaged> {
        let (shared, cell) = (&self.mailbox.0, self.mailbox.cell(self.next_position()));
        let is_poll_due = self.in_flight.len().is_multiple_of(LAUNCHES_PER_CLOCK)
            && clock::now() - self.polled_at > POLL_INTERVAL;
        if !is_poll_due && self.may_start(cell.state.load(Relaxed)) {
            return Ok(());
        }
        // A poll may wait, so give a parent that posts in quick succession the time for its next task.
        let mut spin = Spin::new(NEXT_POST);
        while !is_poll_due && shared.streaming.load(Relaxed) != 0 && spin.again() {
            if self.may_start(cell.state.load(Relaxed)) {
                return Ok(());
            }
        }
        let mut backoff = Backoff::default();
        loop {
            if self.answer_completed()? {
                backoff = Backoff::default();
            }
            if self.in_flight.len() == 0 || self.may_start(cell.state.load(Relaxed)) {
                self.polled_at = clock::now();
                return Ok(());
            }
            let Some(nanos) = backoff.next() else { continue };
            before_sleep();
            shared.asleep.word.store(1, Relaxed);
            fence(SeqCst);
            if !self.may_start(cell.state.load(Relaxed)) {
                shared.asleep.wait(1, Some(Duration::from_nanos(nanos)));
            }
            shared.asleep.word.store(0, Relaxed);
        }
    }

    /// Passes on the requests to stop, and answers the oldest tasks whose work has ended. True if
    /// there were any.
    fn answer_completed(&mut self) -> Result<bool, Damaged> {
        let (mailbox, first) = (self.mailbox, self.position);
        // Acquire "stop".
        let stops = Some(mailbox.0.stops.load(Acquire));
        if std::mem::replace(&mut self.stops, stops) != stops {
            self.in_flight.stop(|at| mailbox.cell(first + at as u64).stop.load(Relaxed) != 0);
        }
        while let Some(ended) = self.in_flight.poll() {
            let (cell, next) = (mailbox.cell(self.position), mailbox.cell(self.position + 1));
            let has = |cell: &Cell, field| Shape(cell.shape.load(Relaxed)).get(field) != 0;
            if has(cell, Shape::TRACED) {
                cell.ticks[1].store(clock::ticks(), Relaxed);
            }
            // On the device, the next task has not begun before now.
            if self.in_flight.len() != 0 && has(next, Shape::TIMED) {
                next.started.store(clock::now(), Relaxed);
            }
            if self.in_flight.len() != 0 && has(next, Shape::TRACED) {
                next.ticks[0].store(clock::ticks(), Relaxed);
            }
            self.answer(cell, CellState::Launched, ended.outcome, ended.follows_failure)?;
            self.failures += u64::from(ended.ends_failures);
        }
        Ok(self.position != first)
    }

    /// Whether the parent has claimed a task for killing, and so is about to kill this process.
    pub(crate) fn is_claimed(&self) -> bool {
        (self.position..=self.next_position()).any(|position| {
            let state = self.mailbox.cell(position).state.load(Relaxed);
            state == word(position, self.failures, CellState::Killed)
        })
    }

    /// Returns true once `cell` has been posted, or false to quit.
    fn wait(&mut self, cell: &Cell, before_sleep: &mut impl FnMut()) -> bool {
        let shared = &self.mailbox.0;
        let posted = [CellState::Posted, CellState::Streamed].map(|phase| self.word(phase));
        let has_quit = || shared.quit.load(Relaxed) == QUIT;
        let is_posted = |this: &Self| {
            let state = cell.state.load(Acquire);
            posted.contains(&state) || this.marks(state).is_some() && !has_quit()
        };
        let mut spin = Spin::new(self.spin_budget);
        let streaming = || !cfg!(loom) && shared.streaming.load(Relaxed) != 0;
        let span = self.batch_delay.pause(self.position, streaming());
        // After its part of a group or a loop, the caller that waits for the whole may need this CPU.
        if self.group_size > 1 || self.args.last().iter().any(|arg| arg.flags & Arg::LOOP != 0) {
            std::thread::yield_now();
        }
        loop {
            spin.let_batch_gather(span, streaming);
            if is_posted(self) {
                self.peers.own_progress().note_cpu();
                self.batch_delay.resume(self.position, streaming());
                return true;
            }
            if has_quit() {
                return false;
            }
            if spin.again() {
                continue;
            }
            before_sleep();
            shared.asleep.word.store(1, Relaxed);
            fence(SeqCst);
            if !is_posted(self) && !has_quit() {
                shared.asleep.wait(1, None);
            }
            shared.asleep.word.store(0, Relaxed);
        }
    }

    #[inline(always)]
    fn run_cell(
        &mut self,
        cell: &Cell,
        run: &mut impl FnMut(u32, Work<'_>, &AtomicU32) -> Result<(), String>,
    ) -> Result<Result<(), String>, Damaged> {
        let shape = Shape(cell.shape.load(Relaxed));
        let length = shape.get(Shape::WORDS);
        let ahead = self.mailbox.cell(self.next_position() + 4);
        prefetch(ahead);
        if length > 5 {
            prefetch(ahead.body.as_ptr().wrapping_add(5));
        }
        let body = match length {
            ..=INLINE_WORDS => Some(&cell.body[..]),
            _ => self.mailbox.0.spill.get(cell.body[0].load(Relaxed) as usize..),
        };
        let body = body.and_then(|body| body.get(..length)).ok_or(Damaged)?;

        // A word of padding, where needed, puts the parameters on a 16-byte boundary.
        self.words.clear();
        self.words.reserve(length + 1);
        let padding = self.words.as_ptr().addr() / 8 % 2;
        self.words.resize(padding, 0);
        self.words.extend(body.iter().map(|word| word.load(Relaxed)));
        let words = &self.words[padding..];
        let sealed = cell.callable.load(Relaxed);
        let callable = sealed as u32;
        if sealed != codec::seal(callable, words.iter().copied().fold(shape.0, codec::mix)) {
            return Err(Damaged);
        }
        let params_bytes = shape.get(Shape::PARAMS_BYTES);
        let (params, args) = words.split_at_checked(params_bytes.div_ceil(8)).ok_or(Damaged)?;
        let args = self.args.decode(args).ok_or(Damaged)?;
        self.group_size = shape.get(Shape::GROUP_SIZE) as u32;
        let work = Work {
            args,
            // SAFETY: `params` is a slice of plain words that covers `params_bytes`.
            params: unsafe { std::slice::from_raw_parts(params.as_ptr().cast(), params_bytes) },
            rank: shape.get(Shape::RANK) as u32,
            group_size: self.group_size,
            token: Some(&self.token),
        };

        if shape.get(Shape::TIMED) != 0 {
            cell.started.store(clock::now(), Relaxed);
        }
        let began = (shape.get(Shape::TRACED) != 0).then(clock::ticks);
        let sampled = self.stopwatch.start();
        let outcome = run(callable, work, &cell.stop);
        if let Some(length) = sampled.map(|began| self.stopwatch.stop(began) as u32)
            && self.mailbox.0.task_length.load(Relaxed) != length
        {
            self.mailbox.0.task_length.store(length, Relaxed);
        }
        if let Some(began) = began {
            cell.ticks[0].store(began, Relaxed);
            cell.ticks[1].store(clock::ticks(), Relaxed);
        }
        Ok(outcome)
    }

    /// Answers the oldest task, which is in `phase`. True if it has failed.
    #[inline(always)]
    fn answer(
        &mut self,
        cell: &Cell,
        phase: CellState,
        outcome: Outcome,
        follows_failure: bool,
    ) -> Result<bool, Damaged> {
        match &outcome {
            Ok(()) => {}
            // The parent may not have read the earlier cause yet.
            Err(cause) if follows_failure => store_text(&cell.body[0], &cell.body[1..], cause),
            Err(cause) => self.mailbox.set_message(cause),
        }
        let answer = self.word(if outcome.is_ok() { CellState::Done } else { CellState::Failed });
        // Release "answer": the message, and all that the task wrote.
        cell.state
            .compare_exchange(self.word(phase), answer, AcqRel, Relaxed)
            .map_err(|_| Damaged)?;
        self.position += 1;
        let progress = self.peers.own_progress();
        let mark = Mark::new(self.peers.own, self.earlier_tasks.wrapping_add(self.position));
        if outcome.is_ok() && !follows_failure {
            progress.publish(mark);
        }
        fence(SeqCst);
        progress.wake_if_awaited(mark);
        let wake_at = &self.mailbox.0.wake_at;
        let target = wake_at.load(Relaxed);
        if target != 0 && (self.position >= target || outcome.is_err()) {
            // Clear only the value that was read: the parent may already have stored its next one.
            let _ = wake_at.compare_exchange(target, 0, Relaxed, Relaxed);
            self.doorbell.ring();
        }
        Ok(outcome.is_err())
    }
}
