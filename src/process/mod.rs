//! Starts, watches and stops child processes. When to do so is the caller's business.
//!
//! ```text
//!   host ---- socket ---- template ---- fork ----> child, child, ...
//!     '------------------ lifeline, one each ---------'
//! ```
//!
//! The host starts only the *template*, by `fork` or as the program `distworker-child`. The
//! template has one thread and runs no task, so it can fork a clean child at any time.
//!
//! | who dies | who notices | what follows |
//! |---|---|---|
//! | a child | the template, by `SIGCHLD` | it kills the child's process group, reaps and reports |
//! | a child, with the template dead or stopped | the host, by the lifeline | it reports once the process is a zombie or gone |
//! | the template | the host, by the socket | children go on, and are not replaced |
//! | the host | the kernel, by the lifeline; the template | every child's process group is killed |
//!
//! A child hands its lifeline to the host before it touches its mailbox or runs a hook, and leaves
//! if it cannot. So once the socket is shut and read to its end, the host knows every child that
//! can still write.

mod child;
mod child_table;
mod control;
mod fork_server;
mod isolation;
mod launch;
mod lifeline;
mod manifest;
mod openmp;
mod plan;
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
#[cfg(feature = "capi")]
pub(crate) use spawn::embedded_main;
pub(crate) use symbol::Symbol;
pub(crate) use tree::ProcessTree;
