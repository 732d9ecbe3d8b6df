//! The CPU device: Ascend's `libruntime.so`, made of one distworker with a chip per device.
//!
//! Device memory is the worker's arena. A stream is a [`lane`]: a chain of nodes in the worker's
//! graph. Kernels are chip tasks, copies are thread tasks, and all else is graph events with
//! completion callbacks.
//!
//! Those callbacks run inside whichever engine call ends a node, `submit` included. Hence the rules
//! for locks:
//! 1. No engine call is made under a lock, but for a lane's order and a model run's state.
//! 2. Callbacks never take the order of a plain stream's lane.
//! 3. A run's state, and the order of its lanes, are held across an engine call only in callbacks,
//!    where the engine defers further callbacks. It does not defer those of a cancellation, so
//!    nothing is cancelled under a lock.

mod binary;
mod block;
mod chip;
mod context;
mod engine;
mod event;
mod express;
mod fault;
mod ffi;
mod flag;
mod foreign;
mod fresh;
mod handles;
mod job;
mod lane;
mod launch;
mod memory;
mod model;
mod order;
mod profiler;
mod settings;
mod stream;
mod transfer;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// After a panic, an error is more use to the host than a second panic.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
