//! Selecting and resetting devices, and making and destroying contexts.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::Runtime;
use crate::context::Context;
use crate::error::{Result, ensure, error};
use crate::{lock, memory, thread};

impl Runtime {
    fn add_context(&'static self, device: u32, is_default: bool) -> Result<usize> {
        super::start()?;
        let state = &self.devices[device as usize];
        self.contexts.add(|handle| Context::new(handle, device, state, is_default))
    }

    pub fn find_default_context(&self, device: u32) -> Option<Arc<Context>> {
        self.contexts.find(|it| it.is_default && it.device == device).pop()
    }

    /// The handle of the device's default context, with `selections` more holding it.
    fn default_context(&'static self, device: u32, selections: u64) -> Result<usize> {
        thread::check_outside_callback()?;
        let mut count = lock(&self.devices[device as usize].selections);
        let handle = match self.find_default_context(device) {
            Some(context) => context.handle,
            None => self.add_context(device, true)?,
        };
        *count += selections;
        Ok(handle)
    }

    pub fn select_device(&'static self, device: u32) -> Result<()> {
        self.default_context(device, 1).map(thread::set_context)
    }

    pub fn create_context(&'static self, device: u32) -> Result<usize> {
        thread::check_outside_callback()?;
        self.add_context(device, false).inspect(|&handle| thread::set_context(handle))
    }

    /// This thread's context. One that has never chosen is on the default device, or on device 0.
    pub fn current(&'static self) -> Result<Arc<Context>> {
        let handle = match thread::context() {
            0 => self.default_context(self.default_device.load(Relaxed).saturating_sub(1), 0)?,
            chosen => chosen,
        };
        self.contexts.get(handle).map_err(|_| {
            error!(CONTEXT_NULL, "this thread's context has been destroyed, or its device reset")
        })
    }

    /// The same, but only if this thread, or the configuration, has chosen.
    pub fn chosen(&'static self) -> Result<Arc<Context>> {
        let has_chosen = thread::context() != 0 || self.default_device.load(Relaxed) != 0;
        ensure!(has_chosen, CONTEXT_NULL, "this thread has no context");
        self.current()
    }

    pub fn destroy_context(&self, handle: usize) -> Result<()> {
        thread::check_outside_callback()?;
        ensure!(
            !self.contexts.get(handle)?.is_default,
            PARAM_INVALID,
            "a default context is released by resetting its device"
        );
        self.release(&*self.contexts.remove(handle)?);
        Ok(())
    }

    /// Stops and destroys what belongs to `context`.
    fn release(&self, context: &Context) {
        context.is_destroyed.store(true, Relaxed);
        drop(lock(&context.default_stream));
        self.drop_captures_of(context);
        self.close_streams(|stream| stream.context.handle == context.handle);
        self.models
            .remove_if(|it| it.context == context.handle)
            .iter()
            .for_each(|it| self.close_model(it));
        self.labels.remove_if(|label| label.context == context.handle);
        context.free_memory();
    }

    /// Undoes one selection of `device`, or if it `is_forced` all. With the last, it waits for the
    /// device's tasks and releases all that is on it.
    pub fn reset_device(&self, device: u32, is_forced: bool) -> Result<()> {
        thread::check_outside_callback()?;
        let state = &self.devices[device as usize];
        let mut selections = lock(&state.selections);
        ensure!(
            !self.contexts.find(|context| context.device == device).is_empty(),
            CONTEXT_RELEASE_ERROR,
            "device {device} has not been set, or has been reset already"
        );
        *selections = if is_forced { 0 } else { selections.saturating_sub(1) };
        if *selections != 0 {
            return Ok(());
        }
        for stream in self.streams.find(|it| it.context.device == device && !it.is_bound()) {
            stream.queue.wait(None)?;
        }
        self.contexts.remove_if(|it| it.device == device).iter().for_each(|it| self.release(it));
        self.binaries.remove_if(|it| it.device == device).iter().for_each(|it| self.unregister(it));
        for table in [&self.events, &self.notifies] {
            table.remove_if(|event| event.device == device).iter().for_each(|it| it.destroy());
        }
        self.acl.physical.remove_if(|memory| !memory.is_host && memory.device == device);
        memory::release(device);
        state.restore_defaults();
        Ok(())
    }
}
