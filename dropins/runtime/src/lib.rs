//! The CPU device: Ascend's `libruntime.so`, made of one distworker with a chip per device.
//!
//! Device memory is the worker's arena. A stream runs its tasks on a [`queue`]: a chain of nodes in
//! the worker's graph. Kernels are chip tasks, copies are thread tasks, and all else is graph events
//! with completion callbacks.
//!
//! Each module imports only from those after it in this table.
//!
//! | layer | modules |
//! |---|---|
//! | entry points | `api` |
//! | the process's state: all handles, and what spans several kinds of them | `runtime` |
//! | objects | `stream`, `model`, `event`, `context`, `report`, `channel`, `task`, `builtin`, `host_task`, `launch`, `binary`, `chip`, `transfer`, `profiler`, `queue`, `batch`, `flag`, `memory` |
//! | the engine's client | `engine` |
//! | utilities | `protocol`, `block`, `handles`, `thread`, `settings`, `clock`, `error` |
//!
//! The state of a process is `runtime::Runtime`. The modules below it cannot import that, so the few
//! that have state (`task`, `binary`, `profiler`, `memory` and `engine`) keep it in one `PerProcess`
//! static each. A forked child starts with all of them empty.
//!
//! Completion callbacks run inside whichever engine call ends a node, `submit` included. Hence the
//! rules for locks:
//! 1. No engine call is made under a lock, but for a queue's submissions and a model run's state.
//! 2. Callbacks never lock the submissions of a plain stream's queue.
//! 3. A run's state, and the submissions of its queues, are held across an engine call only in
//!    callbacks, where the engine defers further callbacks. It does not defer those of a
//!    cancellation, so nothing is cancelled under a lock.

mod api;
mod batch;
mod binary;
mod block;
mod builtin;
mod channel;
mod chip;
mod clock;
mod context;
mod engine;
mod error;
mod event;
mod flag;
mod handles;
mod host_task;
mod launch;
mod memory;
mod model;
mod profiler;
mod protocol;
mod queue;
mod report;
mod runtime;
mod settings;
mod stream;
mod task;
mod thread;
mod transfer;

use support::{lock, wait_until};
