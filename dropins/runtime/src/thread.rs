//! What the device knows of the calling thread.

use std::cell::Cell;

use support::fork;

use crate::error::{Result, ensure};

/// It has no destructor, so exit hooks can still use it.
#[derive(Default)]
pub struct ThreadState {
    /// The process that filled it in: see [`fork::generation`].
    generation: Cell<Option<u32>>,
    /// The kernel's id for the thread.
    pub id: Cell<u32>,
    /// The handle of the context that it has chosen, or 0.
    pub context: Cell<usize>,
    /// The words of the `rtArgsSizeInfo_t` with which its tasks' failures are reported.
    pub size_info: Cell<(usize, u32)>,
    /// The handle of the stream whose core limits it uses, or 0.
    pub limiting_stream: Cell<usize>,
    /// Its `aclmdlRICaptureMode`.
    pub capture_mode: Cell<u32>,
    is_in_callback: Cell<bool>,
}

thread_local! {
    static STATE: ThreadState = ThreadState::default();
}

impl ThreadState {
    #[cold]
    fn start(&self) {
        self.generation.set(Some(fork::generation()));
        // SAFETY: the call has no preconditions. glibc has a wrapper for it only from 2.30 on.
        self.id.set(unsafe { libc::syscall(libc::SYS_gettid) } as u32);
        self.context.take();
        self.size_info.take();
        self.limiting_stream.take();
    }
}

#[inline]
pub fn with<R>(visit: impl FnOnce(&ThreadState) -> R) -> R {
    STATE.with(|state| {
        if state.generation.get() != Some(fork::generation()) {
            state.start();
        }
        visit(state)
    })
}

#[inline]
pub fn id() -> u32 {
    with(|thread| thread.id.get())
}

/// The handle of the context that this thread has chosen, or 0.
#[inline]
pub fn context() -> usize {
    with(|thread| thread.context.get())
}

pub fn set_context(handle: usize) {
    with(|thread| thread.context.set(handle));
}

/// Runs a callback of the user's, which may be inside a call on any stream.
pub fn in_callback<R>(callback: impl FnOnce() -> R) -> R {
    let outer = with(|thread| thread.is_in_callback.replace(true));
    let result = callback();
    with(|thread| thread.is_in_callback.set(outer));
    result
}

#[inline]
pub fn check_outside_callback() -> Result<()> {
    ensure!(
        !with(|thread| thread.is_in_callback.get()),
        FEATURE_NOT_SUPPORT,
        "a callback cannot use streams or change devices: it could wait for itself"
    );
    Ok(())
}
