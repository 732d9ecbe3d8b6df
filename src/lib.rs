//! A task runtime: submit tasks with the buffers they read and write, and the engine finds the
//! dependencies and runs the tasks on threads and in crash-isolated processes.
//!
//! `docs/architecture.md` follows a task from [`Worker::submit`] to its completion.

mod arena;
mod call;
mod clock;
mod error;
mod graph;
pub mod limits;
mod mailbox;
mod os;
mod process;
mod spin;
mod sync;
mod trace;

pub use call::{Access, Arg, Call, TaskFn, WorkerType};
pub use error::{Error, ErrorKind, Result};
#[doc(hidden)]
pub use process::child_main;
pub use process::ForkHooks;
