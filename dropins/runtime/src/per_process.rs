//! State that a forked process starts anew. The parent's devices are served by threads that the
//! child lacks, and their locks may be held, so the child leaves them alone and gets its own.

use std::ops::Deref;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};

static FORKS: AtomicU32 = AtomicU32::new(0);

/// The number of forks between the first process and this one.
#[inline]
pub fn generation() -> u32 {
    FORKS.load(Relaxed)
}

/// Like [`generation`], and makes sure that later forks are counted.
pub fn watch_forks() -> u32 {
    extern "C" fn after_fork() {
        FORKS.fetch_add(1, Relaxed);
    }
    static IS_WATCHING: AtomicBool = AtomicBool::new(false);
    if !IS_WATCHING.swap(true, Relaxed) {
        // SAFETY: the handler only writes a word, and the library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(after_fork)) };
    }
    generation()
}

/// A `T::default()` for each process. None is ever dropped.
pub struct PerProcess<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Sync> PerProcess<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    #[cold]
    fn replace(&self, old: *mut (u32, T)) -> &T {
        let new = Box::into_raw(Box::new((watch_forks(), T::default())));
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
