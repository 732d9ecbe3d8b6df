//! The engine as what runs the kernels of a chip of platform `cpu`.

use super::{Config, Worker};
use crate::chip::KernelEngine;
use crate::{Result, log};

impl AsRef<dyn KernelEngine> for Worker {
    fn as_ref(&self) -> &(dyn KernelEngine + 'static) {
        &self.payloads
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
