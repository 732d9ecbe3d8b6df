//! Where tasks run: on threads, and in child processes.

pub(crate) mod devices;
pub(crate) mod mailbox;
pub(crate) mod pipeline;
pub(crate) mod pool;
pub(crate) mod process;
pub(crate) mod threads;
