//! Starts, watches and stops child processes. The caller decides when.
//!
//! ```text
//!   host ---- socket ---- fork server ---- fork ----> child, child, ...
//!     '------------------- lifeline, one each -----------'
//! ```
//!
//! The host starts only the *fork server*, by `fork` or as the program `distworker-child`. That has
//! one thread and runs no task, so it can fork a clean child at any time. Users know it as the
//! "template process": its name is `dw-template`, and messages call it so. A *lifeline* is a pipe
//! whose closing tells the child or the host that the other has died.
//!
//! | who dies | who notices | what follows |
//! |---|---|---|
//! | a child | the fork server, by `SIGCHLD` | it kills the child's process group, reaps and reports |
//! | a child, with the fork server dead or stopped | the host, by the lifeline | it reports once the process is a zombie or gone |
//! | the fork server | the host, by the socket | children go on, and are not replaced |
//! | the host | the kernel, by the lifeline; the fork server | every child's process group is killed |
//!
//! A child hands its lifeline to the host before it touches its mailbox or runs a hook, and exits
//! if it cannot. So once the socket is shut down and read to its end, the host knows every child
//! that can still write to shared memory.

mod child;
mod child_table;
mod control;
mod fork_server;
mod isolation;
mod launch;
mod lifeline;
mod openmp;
mod plan;
mod plugins;
mod spawn;
mod stdio;
mod symbol;
#[cfg(all(test, not(loom)))]
mod tests;
mod tree;
mod wire;
mod write_check;

pub(crate) use child_table::Event;
pub(crate) use control::{ControlRegion, MailboxRef};
pub use plan::ForkHooks;
pub(crate) use plan::{CallableEntry, ChildSpec, Plan, Start};
pub(crate) use spawn::child_main;
pub(crate) use spawn::embedded_main;
pub(crate) use symbol::Symbol;
pub(crate) use tree::ProcessTree;
