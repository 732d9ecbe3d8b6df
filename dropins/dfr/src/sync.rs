//! Locking.

use std::sync::{Mutex, MutexGuard, PoisonError};

/// No lock of this crate is ever poisoned, as a panic ends the process.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
