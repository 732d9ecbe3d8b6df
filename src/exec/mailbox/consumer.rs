//! The child's end of a ring.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};

use super::codec::{self, Shape};
use super::task_length::Stopwatch;
use super::{BROKEN, Cell, CellState, Doorbell, INLINE_WORDS, Mailbox, QUIT, READY, word};
use crate::call::{Arg, Work};
use crate::clock;
use crate::spin::{BatchDelay, Spin, SpinBudget};
use crate::sync::{fence, prefetch};

/// The ring holds something that the parent did not write, or the parent has claimed the running
/// task for killing. Either way the child must run nothing more.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Damaged;

/// The child's end of a ring.
pub(crate) struct Consumer<'a> {
    mailbox: &'a Mailbox,
    doorbell: &'a Doorbell,
    spin_budget: SpinBudget,
    batch_delay: BatchDelay,
    stopwatch: Stopwatch,
    position: u64,
    failures: u64,
    /// Private copies of the current task.
    words: Vec<u64>,
    args: Vec<Arg>,
}

impl<'a> Consumer<'a> {
    pub(crate) fn new(
        mailbox: &'a Mailbox,
        doorbell: &'a Doorbell,
        spin_budget: SpinBudget,
    ) -> Self {
        let (words, args) = (Vec::new(), Vec::new());
        Self {
            mailbox,
            doorbell,
            spin_budget,
            batch_delay: BatchDelay::default(),
            stopwatch: Stopwatch::new(),
            position: 0,
            failures: 0,
            words,
            args,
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
            let cell = self.mailbox.cell(self.position);
            let [posted, running] =
                [CellState::Posted, CellState::Running].map(|phase| self.word(phase));
            if cell.state.load(Relaxed) != posted && !self.wait(cell, &mut before_sleep) {
                return Ok(());
            }
            // Acquire "task".
            if cell.state.compare_exchange(posted, running, Acquire, Relaxed).is_ok() {
                let outcome = self.run_cell(cell, &mut run)?;
                self.answer(cell, outcome)?;
            }
        }
    }

    #[inline]
    fn word(&self, phase: CellState) -> u64 {
        word(self.position, self.failures, phase)
    }

    /// Returns true once `cell` has been posted, or false to quit.
    fn wait(&mut self, cell: &Cell, before_sleep: &mut impl FnMut()) -> bool {
        let shared = &self.mailbox.0;
        let posted = self.word(CellState::Posted);
        let mut spin = Spin::new(self.spin_budget);
        let streaming = || !cfg!(loom) && shared.streaming.load(Relaxed) != 0;
        let span = self.batch_delay.pause(self.position, streaming());
        loop {
            spin.let_batch_gather(span, streaming);
            if cell.state.load(Relaxed) == posted {
                self.batch_delay.resume(self.position, streaming());
                return true;
            }
            if shared.quit.load(Relaxed) == QUIT {
                return false;
            }
            if spin.again() {
                continue;
            }
            before_sleep();
            shared.asleep.word.store(1, Relaxed);
            fence(SeqCst);
            if cell.state.load(Relaxed) != posted && shared.quit.load(Relaxed) != QUIT {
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
        let ahead = self.mailbox.cell(self.position + 4);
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
        self.args.clear();
        codec::decode_args(args, &mut self.args).ok_or(Damaged)?;
        let work = Work {
            args: &self.args,
            // SAFETY: `params` is a slice of plain words that covers `params_bytes`.
            params: unsafe { std::slice::from_raw_parts(params.as_ptr().cast(), params_bytes) },
            rank: shape.get(Shape::RANK) as u32,
            group_size: shape.get(Shape::GROUP_SIZE) as u32,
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

    #[inline(always)]
    fn answer(&mut self, cell: &Cell, outcome: Result<(), String>) -> Result<(), Damaged> {
        let phase = outcome.as_ref().map_or_else(
            |cause| {
                self.mailbox.set_message(cause);
                CellState::Failed
            },
            |()| CellState::Done,
        );
        // Release "answer": the message, and all that the task wrote.
        (cell.state.compare_exchange(
            self.word(CellState::Running),
            self.word(phase),
            AcqRel,
            Relaxed,
        ))
        .map_err(|_| Damaged)?;
        self.position += 1;
        self.failures += u64::from(outcome.is_err());
        fence(SeqCst);
        let wake_at = &self.mailbox.0.wake_at;
        let target = wake_at.load(Relaxed);
        if target != 0 && (self.position >= target || outcome.is_err()) {
            // Clear only the value that was read: the parent may already have stored its next one.
            let _ = wake_at.compare_exchange(target, 0, Relaxed, Relaxed);
            self.doorbell.ring();
        }
        Ok(())
    }
}
