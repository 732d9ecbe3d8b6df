//! Forks. A child has none of the threads and cannot trust a lock, so it abandons the runtime that
//! it inherits, and starts another at its first task.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

static GENERATION: AtomicU32 = AtomicU32::new(0);
static mut FORKING: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;

#[used]
#[unsafe(link_section = ".init_array")]
static WATCH: extern "C" fn() = {
    extern "C" fn watch() {
        // SAFETY: the handlers stay mapped, since the library is linked with `nodelete`.
        unsafe { libc::pthread_atfork(Some(hold), Some(let_go), Some(in_child)) };
    }
    watch
};

extern "C" fn hold() {
    // SAFETY: the mutex is initialised and never moves.
    unsafe { libc::pthread_mutex_lock(&raw mut FORKING) };
}

extern "C" fn let_go() {
    // SAFETY: this thread has called `hold`.
    unsafe { libc::pthread_mutex_unlock(&raw mut FORKING) };
}

extern "C" fn in_child() {
    let_go();
    GENERATION.fetch_add(1, Relaxed);
    // SAFETY: a new child has one thread, and no code that has the runtime locked ever forks.
    unsafe { crate::runtime::abandon() };
}

/// Differs between a process and its forked children.
#[inline]
pub(crate) fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Runs `body`, which must be brief, while no thread forks.
pub(crate) fn excluded<T>(body: impl FnOnce() -> T) -> T {
    hold();
    let result = body();
    let_go();
    result
}
