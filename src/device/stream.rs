//! Streams. The null one is a stream of the current context that is made at its first use: unlike
//! the runtime's default stream, it can be stopped before the memory of its kernels is freed.

use std::time::Duration;

use cann::code::STREAM_SYNC_TIMEOUT;

use super::Device;
use super::runtime::Handle;
use crate::Result;
use crate::error::ensure;

pub(super) struct Stream {
    pub(super) context: Handle,
    /// Argument blocks in device memory, which its launches need until they have ended.
    pub(super) blocks: Vec<Handle>,
}

impl Device {
    pub(crate) fn create_stream(&self, priority: i32) -> Result<Handle> {
        self.check_usable()?;
        let (context, mut stream) = (self.resources().current, 0);
        self.enter_context(context)?;
        self.runtime.rtStreamCreate(&mut stream, priority)?;
        self.resources().streams.insert(stream, Stream { context, blocks: Vec::new() });
        Ok(stream)
    }

    /// Begins a call on `stream`: makes its context this thread's, and gives the runtime's handle.
    pub(super) fn enter_stream(&self, stream: Handle) -> Result<Handle> {
        self.check_usable()?;
        let stream = if stream == 0 { self.default_stream()? } else { stream };
        let context = self.resources().streams.get(&stream).map(|stream| stream.context);
        ensure!(
            context.is_some() || self.is_attached,
            "{stream:#x} is no live stream of this device: was it destroyed, or the device reset?"
        );
        self.enter_context(context.unwrap_or(0)).map(|()| stream)
    }

    fn default_stream(&self) -> Result<Handle> {
        let resources = self.resources();
        let (context, stream) = resources.contexts[resources.index_of(resources.current)?];
        drop(resources);
        if stream != 0 || context == 0 {
            return Ok(stream);
        }
        let made = self.create_stream(0)?;
        let mut resources = self.resources();
        let place =
            resources.index_of(resources.streams.get(&made).map_or(context, |it| it.context))?;
        // If another thread was first, this one's stream is idle until the reset.
        let stream = &mut resources.contexts[place].1;
        *stream = if *stream == 0 { made } else { *stream };
        Ok(*stream)
    }

    /// Waits for the stream's tasks, and gives the failure of any.
    pub(crate) fn synchronize(&self, stream: Handle, timeout: Option<Duration>) -> Result<()> {
        let stream = self.enter_stream(stream)?;
        let blocks = self.resources().streams.get(&stream).map(|it| it.blocks.clone());
        match timeout.map(|timeout| timeout.as_millis().clamp(1, i32::MAX as u128)) {
            Some(ms) => self.runtime.rtStreamSynchronizeWithTimeout(stream, ms as i32),
            None => self.runtime.rtStreamSynchronize(stream),
        }?;
        let mut ended = Vec::new();
        if let Some((known, blocks)) = self.resources().streams.get_mut(&stream).zip(blocks) {
            ended.extend(known.blocks.extract_if(.., |block| blocks.contains(block)));
        }
        ended.into_iter().try_for_each(|block| self.free(block))
    }

    /// The same for up to `slice`; false if the tasks have not ended by then. Only the CPU device is
    /// known to let a wait that has timed out be taken up again, so any other waits without a limit.
    pub(super) fn synchronize_for(&self, stream: Handle, slice: Duration) -> Result<bool> {
        let slice = self.runtime.is_cpu().then_some(slice);
        let outcome = self.synchronize(stream, slice);
        let fault = outcome.as_ref().err().and_then(|error| error.device_fault());
        match slice.and(fault).is_some_and(|fault| fault.code == STREAM_SYNC_TIMEOUT as u32) {
            true => Ok(false),
            false => outcome.map(|()| true),
        }
    }

    /// The same without a limit, unless `should_stop`.
    pub(super) fn synchronize_until(
        &self,
        stream: Handle,
        should_stop: impl Fn() -> bool,
    ) -> Result<()> {
        while !self.synchronize_for(stream, Duration::from_millis(50))? {
            ensure!(!should_stop(), "it was asked to stop");
        }
        Ok(())
    }

    /// Unless it `is_forced`, it waits for the stream's tasks.
    pub(crate) fn destroy_stream(&self, stream: Handle, is_forced: bool) -> Result<()> {
        self.check_usable()?;
        let is_own = self.resources().streams.contains_key(&stream);
        ensure!(is_own, "{stream:#x} is no live stream of this device: was it destroyed already?");
        self.enter_stream(stream)?;
        match is_forced {
            true => self.runtime.rtStreamDestroyForce(stream),
            false => self.runtime.rtStreamDestroy(stream),
        }?;
        let gone = self.resources().streams.remove(&stream);
        gone.iter().flat_map(|gone| &gone.blocks).try_for_each(|&block| self.free(block))
    }

    /// Destroys a stream by force, where the runtime can.
    pub(super) fn drop_stream(&self, stream: Handle) -> Result<()> {
        self.destroy_stream(stream, self.runtime.has(c"rtStreamDestroyForce"))
    }

    pub(super) fn drop_streams(&self, is_chosen: impl Fn(&Stream) -> bool) -> Result<()> {
        let chosen: Vec<_> = self
            .resources()
            .streams
            .iter()
            .filter(|(_, it)| is_chosen(it))
            .map(|(&it, _)| it)
            .collect();
        chosen.into_iter().map(|stream| self.drop_stream(stream)).fold(Ok(()), Result::and)
    }
}
