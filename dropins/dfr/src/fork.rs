//! Forks. A child has none of the threads and cannot trust a lock, so it abandons the runtime that
//! it inherits, and starts another at its first task. `runtime` installs the handlers.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

static GENERATION: AtomicU32 = AtomicU32::new(0);
static mut FORKING: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;

/// The handler that runs before a fork.
pub(crate) extern "C" fn lock() {
    // SAFETY: the mutex is initialised and never moves.
    unsafe { libc::pthread_mutex_lock(&raw mut FORKING) };
}

/// The handler that runs in the parent after a fork.
pub(crate) extern "C" fn unlock() {
    // SAFETY: this thread has called `lock`.
    unsafe { libc::pthread_mutex_unlock(&raw mut FORKING) };
}

/// Called in the child after a fork.
pub(crate) fn in_child() {
    unlock();
    GENERATION.fetch_add(1, Relaxed);
}

/// Differs between a process and its forked children.
#[inline]
pub(crate) fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Runs `body`, which must be brief, while no thread forks.
pub(crate) fn excluded<T>(body: impl FnOnce() -> T) -> T {
    lock();
    let result = body();
    unlock();
    result
}
