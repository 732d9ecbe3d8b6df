//! The module `distworker._native`.
//!
//! It is a client of the C API, so Python shares one engine with everything else in the process. It
//! keeps to Python's stable ABI, and holds only what runs once per task. The rest is in Python.
//!
//! | step | files |
//! |---|---|
//! | a call becomes a task | `submit`, `options`, `routes`, `arguments`, `environment`, `message` |
//! | the task runs, in a child or on a thread | `run`, `loans`, `updates`, `reply` |
//! | its end reaches the future | `completion`, `future`, `failures`, `freed` |

mod arguments;
mod collective;
mod completion;
mod config;
mod device;
mod environment;
mod failures;
mod freed;
mod future;
mod graph;
mod handle;
mod interpreter;
mod job;
mod loans;
mod marks;
mod memory;
mod message;
mod offload;
mod options;
mod package;
mod pto;
mod reply;
mod routes;
mod run;
mod running;
mod snapshot;
mod submit;
mod updates;
mod worker;

use pyo3::prelude::*;

// The GIL is what guards the state of workers and futures: see `GilCell`.
#[pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;
    use sys::DistConfigFlags::*;

    #[pymodule_export]
    use crate::{
        collective::{fail_collective, run_collective, run_transfer},
        device::DeviceHandle,
        device::task::{name_kernel_task, pack_kernel_task},
        future::Task,
        graph::CapturedGraph,
        interpreter::set_log_level,
        job::JobHandle,
        marks::{In, InOut, Mark, Out, PerRank, Token},
        memory::{Memory, address_of, borrow_memory, keep_freed_memory},
        offload::{DeviceArray, OnDevice, finish_later, set_device_memory, with_device_addresses},
        package::bind,
        pto::ledger::{Ledger, Output, Submitted},
        pto::{
            add_executor, build_chip_callable, build_core_callable, probe_platform, submit_to_chip,
            use_mailbox,
        },
        reply::StoredResult,
        routes::Guards,
        run::become_template,
        running::{describe_call, running_worker},
        snapshot::{Snapshot, SnapshotView},
        submit::Submitter,
        updates::{Use, register_reduction},
        worker::Core,
    };

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        module.add("VERSION", sys::dist_version())?;
        module.add("OPTIONS", crate::options::NAMES)?;
        module.add("MAX_ARGS", sys::limits::MAX_ARGS)?;
        module.add("MAX_WINDOW", sys::limits::MAX_WINDOW)?;
        module.add("MAX_WORKERS", sys::limits::MAX_WORKERS)?;
        module.add("CONFIG_NO_HELPING", DIST_CONFIG_NO_HELPING as u32)?;
        module.add("CONFIG_SPAWN", DIST_CONFIG_SPAWN as u32)?;
        module.add("CONFIG_CHECK_WRITES", DIST_CONFIG_CHECK_WRITES as u32)?;
        module.add("CONFIG_MPI", DIST_CONFIG_MPI as u32)
    }
}
