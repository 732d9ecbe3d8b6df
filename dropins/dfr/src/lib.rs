//! Concrete's dataflow runtime, `_dfr_*`, on the engine in `libdistworker.so`.
//!
//! Each `_dfr_create_async_task` is one thread task that follows the producers of its inputs. This
//! crate adds what the engine does not know: who owns a value ([`future`]), which circuit call it
//! belongs to ([`circuit`]), and how many cores its OpenMP loops may take ([`cores`]). Under an
//! MPI launcher, [`ranks`] passes tasks on to a worker of level 4.
//!
//! A process has a [`runtime::Runtime`] while its threads run, and a [`host::Host`] with what the host
//! program has declared. The root rank and the other ranks each have one more struct in [`ranks`].
//!
//! Each module imports only from those after it in this table.
//!
//! | layer | modules |
//! |---|---|
//! | entry points | `exports` |
//! | calls and tasks | `create`, `circuit`, `ranks`, `task`, `call_state` |
//! | the process's state | `runtime` |
//! | objects | `future`, `functions`, `cores`, `loans` |
//! | the engine's client | `engine` |
//! | utilities | `settings`, `openmp`, `loader`, `machine`, `host`, `report` |

mod call_state;
mod circuit;
mod cores;
mod create;
mod engine;
mod exports;
mod functions;
mod future;
mod host;
mod loader;
mod loans;
mod machine;
mod openmp;
mod ranks;
mod report;
mod runtime;
mod settings;
mod task;

use support::{fork, lock};
