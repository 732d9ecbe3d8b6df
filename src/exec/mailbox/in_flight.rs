//! The tasks of a ring whose functions have returned, and that the child has yet to answer: those
//! with a pending token, and those that were run behind one. They are answered in order.

use std::collections::VecDeque;
use std::task::Poll;

use crate::token::Token;

pub(super) type Outcome = Result<(), String>;

struct Entry {
    token: Option<Token>,
    /// What is known so far. The first failure stands.
    outcome: Outcome,
}

#[derive(Default)]
pub(super) struct InFlight {
    /// Oldest first.
    entries: VecDeque<Entry>,
    /// Whether no further task may start until these have been answered.
    is_closed: bool,
    /// Whether one has been answered with a failure since the list was last empty.
    has_failed: bool,
}

/// The end of the oldest task.
pub(super) struct Ended {
    pub(super) outcome: Outcome,
    /// Whether an earlier one has failed while this one was in flight.
    pub(super) follows_failure: bool,
    /// Whether it was the last in flight, and it or an earlier one has failed.
    pub(super) ends_failures: bool,
}

impl InFlight {
    #[inline]
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether a streamed task may start behind these.
    pub(super) fn is_open(&self) -> bool {
        !self.is_closed
    }

    /// Adds the task whose function has just returned. None may start behind one that `is_barrier`.
    pub(super) fn push(&mut self, token: Option<Token>, outcome: Outcome, is_barrier: bool) {
        self.is_closed |= is_barrier || outcome.is_err();
        self.entries.push_back(Entry { token, outcome });
    }

    /// Tells the tokens of the tasks that `should_stop`, by their places in the list.
    pub(super) fn stop(&mut self, should_stop: impl Fn(usize) -> bool) {
        for (_, entry) in self.entries.iter_mut().enumerate().filter(|(at, _)| should_stop(*at)) {
            // Whatever is queued next might be stopped with it.
            self.is_closed = true;
            entry.token.iter_mut().for_each(Token::stop);
        }
    }

    /// Removes the oldest task if its work has ended.
    pub(super) fn poll(&mut self) -> Option<Ended> {
        let oldest = self.entries.front_mut()?;
        if let Some(token) = &mut oldest.token {
            let Poll::Ready(outcome) = token.poll() else { return None };
            if let Err(failure) = outcome {
                let count = if failure.is_of_stream { self.entries.len() } else { 1 };
                let cause = match count {
                    1 => failure.cause,
                    _ => format!("one of the {count} tasks in flight: {}", failure.cause),
                };
                let failed = self.entries.iter_mut().take(count).filter(|it| it.outcome.is_ok());
                failed.for_each(|entry| entry.outcome = Err(cause.clone()));
            }
        }
        let Entry { outcome, .. } = self.entries.pop_front()?;
        let (follows_failure, is_last) = (self.has_failed, self.entries.is_empty());
        let has_failed = follows_failure || outcome.is_err();
        self.has_failed = has_failed && !is_last;
        self.is_closed = (self.is_closed || has_failed) && !is_last;
        Some(Ended { outcome, follows_failure, ends_failures: has_failed && is_last })
    }
}
