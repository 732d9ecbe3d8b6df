//! What the drop-in libraries and the Python module need besides the C API.

pub mod fork;

use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// Ignores poisoning: after a panic, an error is more use to the host than a second panic.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits until `is_ready` holds, or for `timeout_ms`. `None` is no limit.
pub fn wait_until<'a, T>(
    changed: &Condvar,
    guard: MutexGuard<'a, T>,
    timeout_ms: Option<u64>,
    is_ready: impl Fn(&T) -> bool,
) -> MutexGuard<'a, T> {
    let timeout = timeout_ms.map_or(Duration::MAX, Duration::from_millis);
    let woken = changed.wait_timeout_while(guard, timeout, |state| !is_ready(state));
    woken.unwrap_or_else(PoisonError::into_inner).0
}
