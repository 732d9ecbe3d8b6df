//! The engine as what runs the kernels of a chip of platform `cpu`.

use super::{Config, Engine, Task, Worker};
use crate::builtin::Builtin;
use crate::chip::KernelEngine;
use crate::{Result, TaskId, log};

impl KernelEngine for Engine {
    unsafe fn submit_kernel(&self, params: &[u8], after: &[TaskId]) -> Result<TaskId> {
        // SAFETY: it has no arguments, and the caller vouches for the parameters.
        unsafe { self.submit_builtin(Builtin::Kernel, Task { params, after, ..Task::default() }) }
    }

    fn wait_for(&self, kernel: TaskId) -> Result<()> {
        self.wait(kernel, None)
    }

    fn has_ended(&self, TaskId(id): TaskId) -> bool {
        self.table.has_ended(id)
    }
}

impl AsRef<dyn KernelEngine> for Worker {
    fn as_ref(&self) -> &(dyn KernelEngine + 'static) {
        &**self
    }
}

/// The [`StartEngine`](crate::chip::StartEngine) of every chip.
pub(crate) fn start_kernel_engine(threads: u32) -> Result<Box<dyn AsRef<dyn KernelEngine>>> {
    // A child never logs: the sink is the host's.
    log::set_max_level(log::LevelFilter::Off);
    let worker = Worker::new(Config::internal(threads))?;
    worker.init()?;
    Ok(Box::new(worker))
}
