#![doc = include_str!("../docs/rust.md")]

mod api;
mod bits;
mod builtin;
mod call;
mod chip;
mod clock;
mod cluster;
mod collective;
mod device;
mod engine;
mod error;
mod exception;
mod exec;
#[cfg_attr(not(feature = "capi"), allow(dead_code, reason = "its functions are not exported"))]
mod ffi;
#[cfg(any(fuzzing, all(test, not(loom))))]
pub mod fuzz;
mod graph;
mod log;
mod memory;
mod mpi;
mod os;
mod replay;
mod result_cell;
mod result_heap;
mod spin;
mod stream_mutex;
mod sync;
mod token;
mod trace;

pub use api::{
    Arguments, Buffer, Builder, Canceller, Data, In, InOut, Job, Out, Outcome, PlainArguments,
    Scope, Sub, Worker,
};
pub use error::{Error, ErrorKind, Result};

// Short names, for the crate alone.
use abi::limits;
use call::{Access, Arg, Call, TaskFn, WorkerType};
use chip::{ChipArgs, ChipCallable, CoreCallable, DataType, Direction, Payload, PtoFiles};
use collective::{
    Buffers, Collective, Comm, Element, Op, Part, Pattern, Shape, Transfer, WaitLimits,
};
use engine::{CallableId, ChipProcess, Config, Engine, Graph, Task};
use exec::mailbox::SingleSlot;
use exec::process::ForkHooks;
use graph::{OnComplete, TaskId};
use memory::directory::Residence;
use trace::TraceFormat;

/// The whole of the program `distworker-child`. Not a part of the API: it may change at any time.
#[doc(hidden)]
pub fn child_main() -> ! {
    exec::process::child_main(engine::start_kernel_engine)
}
