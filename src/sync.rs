//! The primitives under the task slots, the queues, the ring and the parking protocol. With
//! `--cfg loom` they are loom's, so the models run the shipped code.

use std::sync::{PoisonError, TryLockError};
use std::time::Duration;

#[cfg(loom)]
use loom::sync as base;
#[cfg(not(loom))]
use std::sync as base;

pub(crate) use base::MutexGuard;
pub(crate) use base::atomic::{AtomicI64, AtomicPtr, AtomicU16, AtomicU32, AtomicU64, fence};

/// Gives a function to call between tries, which waits a little longer each time.
pub(crate) fn backoff() -> impl Fn() {
    cfg_select! {
        loom => { loom::thread::yield_now }
        _ => {
            let backoff = crossbeam_utils::Backoff::new();
            move || backoff.snooze()
        }
    }
}

/// A number that no other living thread has. It is never 0. A signal handler may ask for it, since it
/// needs no thread-local storage, which may allocate.
#[inline]
pub(crate) fn this_thread() -> usize {
    // SAFETY: the call has no preconditions.
    unsafe { libc::pthread_self() as usize }
}

/// A mutex without poisoning: after a panic, an error is more use to the host than a second panic.
pub(crate) struct Mutex<T>(base::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(base::Mutex::new(value))
    }

    #[inline(always)]
    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// `None` if it is locked.
    #[inline(always)]
    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::Poisoned(poisoned)) => Some(poisoned.into_inner()),
            Err(TryLockError::WouldBlock) => None,
        }
    }
}

impl<T: Default> Default for Mutex<T> {
    fn default() -> Self {
        Self::new(T::default())
    }
}

/// A word to sleep on. It may lie in memory that is shared between processes; zero bytes are a
/// valid value.
#[repr(C)]
#[derive(Default)]
pub(crate) struct Futex {
    pub(crate) word: AtomicU32,
    #[cfg(loom)]
    queue: (base::Mutex<()>, base::Condvar),
}

#[cfg(not(loom))]
impl Futex {
    /// Sleeps if the word is still `expected`. May return early for no reason.
    pub(crate) fn wait(&self, expected: u32, limit: Option<Duration>) {
        let limit = limit.map(|limit| libc::timespec {
            tv_sec: limit.as_secs().min(i32::MAX as u64) as _,
            tv_nsec: limit.subsec_nanos().into(),
        });
        let limit = limit.as_ref().map_or(std::ptr::null(), std::ptr::from_ref);
        // SAFETY: the word and the limit are live for the call, and the kernel only reads them.
        unsafe { libc::syscall(libc::SYS_futex, &self.word, libc::FUTEX_WAIT, expected, limit) };
    }

    pub(crate) fn wake_all(&self) {
        // SAFETY: the kernel uses the address only as a key.
        unsafe { libc::syscall(libc::SYS_futex, &self.word, libc::FUTEX_WAKE, i32::MAX) };
    }
}

/// The model never times out, so a lost wake-up shows as a deadlock.
#[cfg(loom)]
impl Futex {
    pub(crate) fn wait(&self, expected: u32, _limit: Option<Duration>) {
        let guard = self.queue.0.lock().unwrap();
        if self.word.load(std::sync::atomic::Ordering::Relaxed) == expected {
            drop(self.queue.1.wait(guard));
        }
    }

    pub(crate) fn wake_all(&self) {
        drop(self.queue.0.lock());
        self.queue.1.notify_all();
    }
}

/// Asks for the cache line at `address`, to write to it. Any address will do.
#[inline(always)]
pub(crate) fn prefetch<T>(address: *const T) {
    // SAFETY: a prefetch is a hint: it cannot fault and changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
}

/// Like [`prefetch`], but other cores keep their copies.
#[inline(always)]
pub(crate) fn prefetch_to_read<T>(address: *const T) {
    // SAFETY: as in `prefetch`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht0 [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags));
    }
}
