//! The owner of a `DistDevice`. Any thread may close it while others are in calls on it: each call
//! holds a reference, and whoever gives up the last one destroys the device.

use std::sync::Arc;
use std::{mem, ptr};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use sys::{DistDeviceConfig, DistStatus, Handle};

use super::faults::{Listener, check, tell_listener};
use crate::interpreter::{GilCell, fork_generation, without_gil};
use crate::memory::pointer;

struct Open {
    device: usize,
    /// The library has its address.
    listener: Box<Listener>,
}

impl Open {
    fn raw(&self) -> Handle {
        pointer(self.device).cast()
    }
}

/// Dropping it does not close the device. `Device` has a finalizer for that, which also runs at exit.
pub struct Owner {
    open: GilCell<Option<Arc<Open>>>,
    generation: u32,
}

impl Owner {
    /// # Safety
    /// The texts of `config` are null or live.
    pub unsafe fn open(py: Python<'_>, config: &DistDeviceConfig) -> PyResult<Self> {
        let mut device = ptr::null_mut();
        // SAFETY: by the contract.
        check(py, without_gil(py, || unsafe { sys::dist_device_create(config, &mut device) }))?;
        let owner = Self { open: GilCell::default(), generation: fork_generation() };
        let open = Open { device: device.expose_provenance(), listener: Box::default() };
        *owner.open.get(py) = Some(Arc::new(open));
        Ok(owner)
    }

    fn with<T>(&self, py: Python<'_>, work: impl FnOnce(&Open) -> PyResult<T>) -> PyResult<T> {
        let open = self.open.get(py).clone();
        let open = open.ok_or_else(|| PyRuntimeError::new_err("the device is closed"))?;
        let outcome = work(&open);
        let released = release(py, open);
        outcome.and_then(|value| released.map(|()| value))
    }

    /// Runs `call` on the live device, and raises its failure. It runs without the GIL, which a failure
    /// callback may need meanwhile, and so it must touch no Python object.
    pub fn call(&self, py: Python<'_>, call: impl FnOnce(Handle) -> DistStatus) -> PyResult<()> {
        self.with(py, |open| check(py, without_gil(py, || call(open.raw()))))
    }

    /// The same for a call that has an output.
    pub fn make<T: Default>(
        &self,
        py: Python<'_>,
        call: impl FnOnce(Handle, &mut T) -> DistStatus,
    ) -> PyResult<T> {
        let mut out = T::default();
        self.call(py, |device| call(device, &mut out)).map(|()| out)
    }

    pub fn set_listener(&self, py: Python<'_>, callback: Option<Py<PyAny>>) -> PyResult<()> {
        self.with(py, |open| {
            let hook: sys::DistDeviceFailureFn = callback.is_some().then_some(tell_listener);
            let user = ptr::from_ref(&*open.listener).cast();
            // SAFETY: the device is live, and the listener outlives it.
            let set = || unsafe { sys::dist_device_set_failure_hook(open.raw(), hook, user) };
            check(py, without_gil(py, set))?;
            // The former callback is dropped once the cell is free again, since that can run Python.
            let _former = mem::replace(&mut *open.listener.get(py), callback);
            Ok(())
        })
    }

    pub fn close(&self, py: Python<'_>) -> PyResult<()> {
        if self.generation != fork_generation() {
            return Ok(());
        }
        let open = self.open.get(py).take();
        open.map_or(Ok(()), |open| release(py, open))
    }
}

fn release(py: Python<'_>, open: Arc<Open>) -> PyResult<()> {
    let Some(open) = Arc::into_inner(open) else { return Ok(()) };
    // SAFETY: nothing else refers to the device.
    let status = without_gil(py, || unsafe { sys::dist_device_destroy(open.raw()) });
    if status == DistStatus::DIST_INVALID_ARGUMENT {
        // It is refused inside a failure callback, and then the library still has the listener.
        mem::forget(open.listener);
    }
    check(py, status)
}

impl Drop for Owner {
    fn drop(&mut self) {
        // A device that was never closed may still tell its listener.
        mem::forget(mem::take(&mut self.open));
    }
}
