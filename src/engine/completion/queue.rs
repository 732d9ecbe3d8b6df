//! The outcomes of tasks that asked to notify, queued for a program with an event loop.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{FromRawFd, OwnedFd, RawFd};

use super::Completion;
use crate::error::ensure;
use crate::graph::TaskId;
use crate::limits::MAX_UNREAD_COMPLETIONS;
use crate::os::Descriptor;
use crate::sync::Mutex;
use crate::{Error, Result};

#[derive(Default)]
struct State {
    unread: VecDeque<(TaskId, Option<Error>)>,
    /// An eventfd that is readable exactly while something is unread. Made when first asked for.
    signal: Option<Descriptor>,
}

impl State {
    fn set_readable(&self, readable: bool) {
        let Some(fd) = self.signal.as_ref().and_then(Descriptor::get) else { return };
        // It does not block, and can fail only if it is already as wanted.
        let _ = if readable {
            nix::unistd::write(fd, &1_u64.to_ne_bytes())
        } else {
            nix::unistd::read(fd, &mut [0; 8])
        };
    }
}

#[derive(Default)]
pub(crate) struct CompletionQueue(Mutex<State>);

impl CompletionQueue {
    pub(crate) fn check_capacity(&self) -> Result<()> {
        let unread = self.0.lock().unread.len();
        ensure!(
            unread < MAX_UNREAD_COMPLETIONS,
            "too many completions are unread; the limit is {MAX_UNREAD_COMPLETIONS}"
        );
        Ok(())
    }

    pub(crate) fn push(&self, task: TaskId, error: Option<Error>) {
        let mut state = self.0.lock();
        state.unread.push_back((task, error));
        if state.unread.len() == 1 {
            state.set_readable(true);
        }
    }
}

impl Completion {
    /// A descriptor, owned by the worker, that is readable while `Completion::completions` has
    /// something to report.
    pub fn completion_fd(&self) -> Result<RawFd> {
        self.life.check_usable()?;
        let mut state = self.queue.0.lock();
        if let Some(signal) = state.signal.as_ref().filter(|signal| signal.is_intact()) {
            return Ok(signal.raw());
        }
        let count = u32::from(!state.unread.is_empty());
        // SAFETY: `eventfd` gives a new descriptor or an error.
        let signal = Descriptor::open("create an eventfd", || unsafe {
            match libc::eventfd(count, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) {
                -1 => Err(io::Error::last_os_error()),
                fd => Ok(OwnedFd::from_raw_fd(fd)),
            }
        })?;
        Ok(state.signal.insert(signal).raw())
    }

    /// Gives `each` the ends of up to `most` tasks that asked to notify, oldest first.
    pub fn completions(
        &self,
        most: usize,
        mut each: impl FnMut(TaskId, std::result::Result<(), &Error>),
    ) -> Result<()> {
        self.life.check_usable()?;
        let mut state = self.queue.0.lock();
        let count = most.min(state.unread.len());
        let taken: smallvec::SmallVec<[_; 32]> = state.unread.drain(..count).collect();
        if count != 0 && state.unread.is_empty() {
            state.set_readable(false);
        }
        drop(state);
        taken.iter().for_each(|(task, error)| each(*task, error.as_ref().map_or(Ok(()), Err)));
        Ok(())
    }
}
