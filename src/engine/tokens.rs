//! Thread tasks that finish later. Each token keeps a hold on its task, and one thread polls them
//! all. Those of a child's tasks are polled by that child: see `exec/mailbox`.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::Duration;

use super::completion::{Completion, CompletionBatch};
use crate::error::error;
use crate::graph::{Fault, Hold};
use crate::spin::Backoff;
use crate::sync::Mutex;
use crate::token::Token;
use crate::{Call, Result, os};

/// The thread runs the tokens' functions and completion callbacks, which are user code.
const STACK_BYTES: usize = 2 << 20;

#[derive(Default)]
pub(crate) struct State {
    /// Those that the thread has yet to take.
    new: Vec<(Hold, Token)>,
    /// It is started for the first token.
    thread: Option<JoinHandle<()>>,
}

pub(crate) struct Tokens {
    pub(super) completion: Arc<Completion>,
    pub(super) state: Mutex<State>,
}

impl Tokens {
    /// Keeps the task of `call`, which this thread runs, from ending until `token` has completed.
    pub(crate) fn add(self: &Arc<Self>, call: &Call, token: Token) -> Result<()> {
        let running = self.completion.life.context().task();
        let running = running.filter(|it| std::ptr::eq(it.hold.stop_flag(), call.stop_flag()));
        let running = running
            .ok_or_else(|| error!(InvalidArgument, "this thread runs another task, or none"))?;
        let mut state = self.state.lock();
        if state.thread.is_none() {
            let (tokens, engine) = (self.clone(), self.completion.life.keep_alive());
            state.thread = Some(os::spawn_thread("tokens", STACK_BYTES, move || {
                tokens.poll();
                drop((tokens, engine));
            })?);
        }
        state.new.push((running.hold.share(), token));
        state.thread.iter().for_each(|thread| thread.thread().unpark());
        Ok(())
    }

    /// Lets the thread end when it has no token left, and waits for that if the worker `is_quiet`.
    pub(super) fn stop(&self, is_quiet: bool) {
        let Some(thread) = self.state.lock().thread.take() else { return };
        thread.thread().unpark();
        is_quiet.then(|| thread.join());
    }

    fn poll(&self) {
        let (mut pending, mut backoff) = (Vec::new(), Backoff::default());
        loop {
            let mut state = self.state.lock();
            let (is_stopping, has_new) = (state.thread.is_none(), !state.new.is_empty());
            pending.append(&mut state.new);
            drop(state);
            let mut batch = CompletionBatch::new(&self.completion, None);
            let completed = pending.extract_if(.., |(hold, token)| self.has_completed(hold, token));
            batch.ended.extend(completed.map(|(hold, _)| hold));
            if has_new || !batch.ended.is_empty() {
                backoff = Backoff::default();
            }
            batch.flush();
            match (pending.is_empty(), is_stopping) {
                (true, true) => return,
                (true, false) => std::thread::park(),
                (false, _) => {
                    _ = backoff.next().map(Duration::from_nanos).map(std::thread::park_timeout)
                }
            }
        }
    }

    fn has_completed(&self, task: &Hold, token: &mut Token) -> bool {
        if task.stop_flag().load(Relaxed) != 0 {
            token.stop();
        }
        let Poll::Ready(outcome) = token.poll() else { return false };
        if let Err(failure) = outcome {
            let error =
                error!(TaskFailed, "failed after its function had returned: {}", failure.cause);
            task.lock().fail(Fault::own(error));
            task.stop_flag().store(1, Relaxed);
        }
        true
    }
}
