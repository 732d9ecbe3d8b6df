//! State that a forked process starts anew. The parent's devices are served by threads that the
//! child lacks, and their locks may be held, so the child leaves them alone and gets its own.

use std::ops::Deref;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU32};

static FORKS: AtomicU32 = AtomicU32::new(0);

extern "C" fn after_fork() {
    FORKS.fetch_add(1, Relaxed);
    crate::context::forget_choice();
    crate::express::forget_all();
    crate::job::forget_thread();
}

/// A `T::default()` for each process. None is ever dropped.
pub struct Fresh<T>(AtomicPtr<(u32, T)>);

impl<T: Default + Sync> Fresh<T> {
    pub const fn new() -> Self {
        Self(AtomicPtr::new(ptr::null_mut()))
    }

    #[cold]
    fn replace(&self, old: *mut (u32, T)) -> &T {
        static IS_WATCHING: AtomicBool = AtomicBool::new(false);
        if !IS_WATCHING.swap(true, Relaxed) {
            // SAFETY: the handler only writes plain words, and the library is never unloaded.
            unsafe { libc::pthread_atfork(None, None, Some(after_fork)) };
        }
        let new = Box::into_raw(Box::new((FORKS.load(Relaxed), T::default())));
        if self.0.compare_exchange(old, new, AcqRel, Acquire).is_err() {
            // SAFETY: another thread was first, so nobody has seen this box.
            drop(unsafe { Box::from_raw(new) });
        }
        self
    }
}

impl<T: Default + Sync> Deref for Fresh<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        let current = self.0.load(Acquire);
        // SAFETY: it is null, or a box that is never freed.
        match unsafe { current.as_ref() } {
            Some((forks, value)) if *forks == FORKS.load(Relaxed) => value,
            _ => self.replace(current),
        }
    }
}
