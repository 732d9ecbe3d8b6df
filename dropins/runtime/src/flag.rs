//! The one thing that streams wait for: a flag. Events and notifies are made of it.

use std::collections::VecDeque;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex};

use sys::DistStatus::DIST_TIMEOUT;

use crate::clock::now;
use crate::engine::{Failure, Kind, Node, engine};
use crate::error::{Result, error};
use crate::lock;
use crate::settings::settings;

type Done = Box<dyn FnOnce(Result<()>) + Send>;

/// One wait for a flag, which ends once.
pub struct Waiting {
    done: Mutex<Option<Done>>,
    /// Whether it clears the flag that ends it.
    consumes: bool,
    timer: AtomicU64,
}

impl Waiting {
    pub fn is_pending(&self) -> bool {
        lock(&self.done).is_some()
    }

    /// Ends the wait, unless it has ended.
    pub fn end(&self, outcome: Result<()>) {
        let done = lock(&self.done).take();
        self.tell(done, outcome);
    }

    fn tell(&self, done: Option<Done>, outcome: Result<()>) {
        let Some(done) = done else { return };
        self.stop_timer();
        done(outcome);
    }

    fn stop_timer(&self) {
        match self.timer.load(Acquire) {
            0 => {}
            timer => engine().complete(timer, true),
        }
    }

    /// Fails the wait after `timeout_ms`, or else after the time that is set for those that may
    /// never end. 0 is no limit.
    pub fn limit(self: &Arc<Self>, what: &'static str, timeout_ms: Option<u64>) {
        let hint = if timeout_ms.is_none() { " (DISTWORKER_CPU_WAIT_TIMEOUT_MS)" } else { "" };
        let timeout_ms =
            timeout_ms.unwrap_or_else(|| settings().map_or(0, |it| it.wait_timeout_ms));
        if timeout_ms == 0 || !self.is_pending() || self.timer.load(Acquire) != 0 {
            return;
        }
        let waiting = self.clone();
        let on_end = move |failure: Failure<'_>| {
            if let Some((DIST_TIMEOUT, _)) = failure {
                waiting.end(Err(error!(
                    WAIT_TIMEOUT,
                    "nothing recorded the {what} within {timeout_ms} ms{hint}"
                )));
            }
        };
        let timer = Node { timeout_ms, ..Node::new(Kind::Event, &[]) };
        match engine().submit_then(timer, on_end) {
            Ok(timer) => self.timer.store(timer, Release),
            Err(error) => self.end(Err(error)),
        }
        if !self.is_pending() {
            self.stop_timer();
        }
    }
}

#[derive(Default)]
struct State {
    /// When it was set, by [`now`], or why it never will be.
    value: Option<Result<u64>>,
    waiters: VecDeque<Arc<Waiting>>,
}

#[derive(Default)]
pub struct Flag(Mutex<State>);

impl Flag {
    pub fn value(&self) -> Option<Result<u64>> {
        lock(&self.0).value.clone()
    }

    pub fn clear(&self) {
        lock(&self.0).value = None;
    }

    /// Sets the flag, or with an error breaks it, which fails those who wait for it.
    pub fn set(&self, outcome: Result<()>) {
        let mut state = lock(&self.0);
        state.value = Some(outcome.clone().map(|()| now()));
        let mut ended = Vec::new();
        while state.value.is_some()
            && let Some(waiting) = state.waiters.pop_front()
        {
            let done = lock(&waiting.done).take();
            if done.is_some() && waiting.consumes && outcome.is_ok() {
                state.value = None;
            }
            ended.push((waiting, done));
        }
        drop(state);
        ended.into_iter().for_each(|(waiting, done)| waiting.tell(done, outcome.clone()));
    }

    /// Breaks the flag unless it is set.
    pub fn abandon(&self, why: crate::error::Error) {
        if self.value().is_none() {
            self.set(Err(why));
        }
    }

    /// Whether the flag is set, which if the wait `consumes` it is then no more.
    pub fn try_wait(&self, consumes: bool) -> bool {
        let value = &mut lock(&self.0).value;
        let is_set = matches!(value, Some(Ok(_)));
        value.take_if(|_| is_set && consumes);
        is_set
    }

    /// Calls `done` once the flag is set, perhaps before this returns.
    pub fn wait(
        &self,
        consumes: bool,
        done: impl FnOnce(Result<()>) + Send + 'static,
    ) -> Arc<Waiting> {
        let done = Mutex::new(Some(Box::new(done) as Done));
        let waiting = Arc::new(Waiting { done, consumes, timer: AtomicU64::new(0) });
        let mut state = lock(&self.0);
        let value = if consumes { state.value.take() } else { state.value.clone() };
        if value.is_none() {
            state.waiters.retain(|earlier| earlier.is_pending());
            state.waiters.push_back(waiting.clone());
        }
        drop(state);
        value.into_iter().for_each(|value| waiting.end(value.map(drop)));
        waiting
    }
}
