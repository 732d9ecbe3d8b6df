//! Work that a task has started and that outlives its function, such as a kernel on a stream.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_void};
use std::ptr;
use std::task::Poll;

use abi::DistToken;
use abi::DistTokenState::{
    DIST_TOKEN_DONE, DIST_TOKEN_FAILED, DIST_TOKEN_PENDING, DIST_TOKEN_STREAM_FAILED,
};

use crate::Result;
use crate::error::{ensure, error};
use crate::limits::MAX_MESSAGE_BYTES;
use crate::spin::Backoff;

/// Where the function of a child's task leaves its token. It is plain data in C layout, because in
/// a spawned child the task writes it through another copy of this library.
#[repr(C)]
#[derive(Default)]
pub(crate) struct TokenSlot {
    token: Cell<DistToken>,
    is_streamed: Cell<bool>,
}

impl TokenSlot {
    /// Whether the running task has `DIST_TASK_STREAMED`.
    pub(crate) fn is_streamed(&self) -> bool {
        self.is_streamed.get()
    }

    #[inline]
    pub(crate) fn set_streamed(&self, is_streamed: bool) {
        self.is_streamed.set(is_streamed);
    }

    /// # Safety
    /// As for [`Token::new`].
    pub(crate) unsafe fn put(&self, token: DistToken) -> Result<()> {
        ensure!(token.poll.is_some(), "`poll` is NULL");
        ensure!(self.token.get().poll.is_none(), "the task has a token already");
        self.token.set(token);
        Ok(())
    }

    #[inline]
    pub(crate) fn take(&self) -> Option<Token> {
        self.token.get().poll?;
        // SAFETY: by the contract of `put`.
        unsafe { Token::new(&self.token.take()) }.ok()
    }
}

/// Why the work behind a token has not succeeded.
pub(crate) struct TokenFailure {
    pub(crate) cause: String,
    /// Whether the device cannot tell whose work it was.
    pub(crate) is_of_stream: bool,
}

/// A [`DistToken`] that has yet to complete.
pub(crate) struct Token {
    poll: unsafe extern "C" fn(*mut c_void, *mut *const c_char) -> i32,
    stop: Option<unsafe extern "C" fn(*mut c_void)>,
    user: *mut c_void,
    was_stopped: bool,
}

// SAFETY: whoever hands over a token promises that any one thread may call its functions.
unsafe impl Send for Token {}

/// The text that a hook or a token has given.
///
/// # Safety
/// `text` is null or a C string.
pub(crate) unsafe fn foreign_text(text: *const c_char) -> Option<String> {
    // SAFETY: by the contract.
    let bytes = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) })?.to_bytes();
    Some(String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_MESSAGE_BYTES)]).into_owned())
}

impl Token {
    /// # Safety
    /// The functions may be called with `user`, as [`DistToken`] describes.
    pub(crate) unsafe fn new(token: &DistToken) -> Result<Self> {
        let poll = token.poll.ok_or_else(|| error!(InvalidArgument, "`poll` is NULL"))?;
        Ok(Self { poll, stop: token.stop, user: token.user, was_stopped: false })
    }

    /// Waits until it is ready. An error is the cause of its failure.
    pub(crate) fn wait(mut self) -> std::result::Result<(), String> {
        let mut backoff = Backoff::default();
        loop {
            match self.poll() {
                Poll::Ready(outcome) => return outcome.map_err(|failure| failure.cause),
                Poll::Pending => backoff.pause(),
            }
        }
    }

    /// Asks the work to stop, unless that has been done.
    pub(crate) fn stop(&mut self) {
        if let Some(stop) = self.stop.filter(|_| !self.was_stopped) {
            // SAFETY: by the contract of `new`.
            unsafe { stop(self.user) };
        }
        self.was_stopped = true;
    }

    /// Once it is ready, the token must not be used again. Work that was asked to stop may have
    /// been cut short, so it never succeeds.
    pub(crate) fn poll(&mut self) -> Poll<std::result::Result<(), TokenFailure>> {
        let mut message = ptr::null();
        // SAFETY: by the contract of `new`.
        let state = unsafe { (self.poll)(self.user, &mut message) };
        let is_of_stream = state == DIST_TOKEN_STREAM_FAILED as i32;
        let cause = if state == DIST_TOKEN_PENDING as i32 {
            return Poll::Pending;
        } else if state == DIST_TOKEN_DONE as i32 && !self.was_stopped {
            return Poll::Ready(Ok(()));
        } else if state == DIST_TOKEN_DONE as i32 {
            "its work was asked to stop".into()
        } else if state == DIST_TOKEN_FAILED as i32 || is_of_stream {
            // SAFETY: by the contract of `new`.
            unsafe { foreign_text(message) }.unwrap_or_else(|| "its token has failed".into())
        } else {
            format!("its token gave {state}, which is no DistTokenState")
        };
        Poll::Ready(Err(TokenFailure { cause, is_of_stream }))
    }
}
