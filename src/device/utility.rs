//! The utility kernels that prepare a chip for a test.

use std::path::Path;

use super::{AllocOptions, Device, Launch, Slot};
use crate::Result;
use crate::error::{ensure, error};

/// A buffer inside a core that a utility kernel can fill.
#[derive(Clone, Copy)]
pub(crate) enum CoreBuffer {
    L1,
    Unified,
}

impl Device {
    /// Runs the kernel `name` on a stream of its own, with `data` or else 0 as its argument, and
    /// reads `data` back.
    fn run_utility(&self, directory: &Path, name: &str, data: Option<&mut [u8]>) -> Result<()> {
        if data.is_some() && self.runtime.is_simulator() {
            return Err(error!(Unsupported, "a simulator cannot run {name}"));
        }
        let (mut kernel, mut buffer) = (None, None);
        let stream = self.create_stream(0)?;
        let run = || {
            let id = *kernel.insert(self.load_kernel(&directory.join(name))?);
            buffer = data
                .as_deref()
                .map(|data| self.upload(data, AllocOptions::default()))
                .transpose()?;
            let slots = &[Slot::Value(buffer.unwrap_or(0) as u64)];
            self.launch(&Launch { kernel: id, stream, slots, ..Launch::default() })?;
            self.synchronize(stream, None)?;
            buffer.zip(data).map_or(Ok(()), |(buffer, data)| self.read(buffer, data))
        };
        let outcome = run().and(kernel.map_or(Ok(()), |id| self.unload_kernel(id)));
        let outcome = outcome.and(self.destroy_stream(stream, false));
        outcome.and(buffer.map_or(Ok(()), |buffer| self.free(buffer)))
    }

    pub(crate) fn warm_up(&self, directory: &Path) -> Result<()> {
        self.run_utility(directory, "warmup", None)
    }

    /// Fills `cache` with copies of `value`.
    pub(crate) fn clear(&self, directory: &Path, cache: CoreBuffer, value: &[u8]) -> Result<()> {
        let size = value.len();
        ensure!(
            size.is_power_of_two() && size <= 32,
            "the value has {size} bytes; it must have 1, 2, 4, 8, 16 or 32"
        );
        let (name, bytes) = match cache {
            CoreBuffer::L1 => ("clear_l1", 128 << 10),
            CoreBuffer::Unified => ("clear_ub", 32),
        };
        self.run_utility(directory, name, Some(&mut value.repeat(bytes / size)))
    }

    /// What a kernel finds at the start of the unified buffer.
    pub(crate) fn peek_unified(&self, directory: &Path) -> Result<[u8; 64]> {
        // Not zeros, so that a kernel which writes nothing is not taken for a cleared buffer.
        let mut found = [3; 64];
        self.run_utility(directory, "test_clear_ub", Some(&mut found)).map(|()| found)
    }
}
