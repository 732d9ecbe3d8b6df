//! A task runtime: submit tasks with the buffers they read and write, and the engine finds the
//! dependencies and runs the tasks on threads and in crash-isolated processes.
//!
//! `docs/architecture.md` follows a task from [`Engine::submit`] to its completion.

mod arena;
mod call;
mod chip;
mod clock;
mod collective;
#[cfg(feature = "capi")]
mod device;
mod error;
#[cfg(feature = "capi")]
mod ffi;
mod graph;
pub mod limits;
mod mailbox;
mod os;
mod pool;
mod process;
mod sched;
mod spin;
mod sync;
mod trace;
mod worker;

pub use call::{Access, Arg, Call, TaskFn, WorkerType};
pub use chip::{
    ChipArgs, ChipCallable, ChipProcess, ContinuousTensor, CoreCallable, DataType, Direction,
    Payload, PtoFiles,
};
pub use collective::{
    Buffers, Collective, Comm, Element, Op, Part, Pattern, Shape, Terms, Transfer,
};
pub use error::{Error, ErrorKind, Result};
pub use graph::{OnComplete, TaskId};
pub use mailbox::SingleSlot;
pub use process::ForkHooks;
#[doc(hidden)]
pub use process::child_main;
pub use trace::TraceFormat;
pub use worker::{Args, CallableId, Config, Counters, Engine, Graph, ParamUpdate, Task, Worker};
