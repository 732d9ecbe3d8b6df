//! The fork handler of the drop-in libraries and the Python module. Each is a shared library with
//! its own copy of this, which it registers when it is loaded.
//!
//! A forked child has none of its parent's threads, and the locks that they held stay locked. So it
//! leaves the state that it inherits alone, and starts anew.

use std::ops::Deref;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicPtr, AtomicU32};

static GENERATION: AtomicU32 = AtomicU32::new(0);
/// Held across each fork.
static mut FORKING: libc::pthread_mutex_t = libc::PTHREAD_MUTEX_INITIALIZER;

#[used]
#[unsafe(link_section = ".init_array")]
static AT_LOAD: extern "C" fn() = {
    extern "C" fn in_child() {
        unlock();
        GENERATION.fetch_add(1, Relaxed);
    }
    extern "C" fn register() {
        // SAFETY: the handlers stay mapped, since each library is linked with `nodelete`.
        unsafe { libc::pthread_atfork(Some(lock), Some(unlock), Some(in_child)) };
    }
    register
};

extern "C" fn lock() {
    // SAFETY: the mutex is initialised and never moves.
    unsafe { libc::pthread_mutex_lock(&raw mut FORKING) };
}

extern "C" fn unlock() {
    // SAFETY: this thread has called `lock`.
    unsafe { libc::pthread_mutex_unlock(&raw mut FORKING) };
}

/// The number of forks between the process that loaded this library and this one.
#[inline]
pub fn generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Runs `body`, which must be brief, while no thread forks.
pub fn excluded<T>(body: impl FnOnce() -> T) -> T {
    lock();
    let result = body();
    unlock();
    result
}

/// A `T::default()` for each process: a child gets its own, and never touches or drops its parent's.
pub struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Sync> PerProcess<T> {
    #[expect(clippy::new_without_default, reason = "it is for statics")]
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    #[cold]
    fn replace(&self, old: *mut (u32, T)) -> &T {
        let new = Box::into_raw(Box::new((generation(), T::default())));
        if self.0.compare_exchange(old, new, AcqRel, Acquire).is_err() {
            // SAFETY: another thread was first, so nobody has seen this box.
            drop(unsafe { Box::from_raw(new) });
        }
        self
    }
}

impl<T: Default + Sync> Deref for PerProcess<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        let current = self.0.load(Acquire);
        // SAFETY: it is null, or a box that is never freed.
        match unsafe { current.as_ref() } {
            Some((forks, value)) if *forks == generation() => value,
            _ => self.replace(current),
        }
    }
}
