//! A device's faults, as exceptions and as calls of the failure callback.

use std::ffi::c_void;

use pyo3::prelude::*;
use sys::DistFaultClass::*;
use sys::{DistDeviceFault, DistStatus};

use crate::interpreter::{GilCell, text_of};
use crate::package::{self, package};

/// The `user` of `tell_listener`.
pub type Listener = GilCell<Option<Py<PyAny>>>;

/// The code, the name and the class, as Python has them.
fn describe(fault: &DistDeviceFault) -> (u32, String, &'static str) {
    let classes = [
        (DIST_FAULT_NONE as u32, ""),
        (DIST_FAULT_TRAP as u32, "TRAP"),
        (DIST_FAULT_AIC_ERROR as u32, "AIC_ERROR"),
        (DIST_FAULT_VEC_ERROR as u32, "VEC_ERROR"),
        (DIST_FAULT_TIMEOUT as u32, "TIMEOUT"),
        (DIST_FAULT_LOST_HEARTBEAT as u32, "LOST_HEARTBEAT"),
        (DIST_FAULT_OVERRUN as u32, "OVERRUN"),
    ];
    let class = classes.iter().find(|it| it.0 == fault.fault_class).map_or("OTHER", |it| it.1);
    // SAFETY: the texts of a fault are static.
    (fault.code, unsafe { text_of(fault.name) }, class)
}

/// The fault behind the `DIST_DEVICE_ERROR` that a call has just given on this thread.
pub fn last_fault() -> DistDeviceFault {
    let mut fault = DistDeviceFault::default();
    // SAFETY: its size is set, and so the call cannot fail.
    unsafe { sys::dist_device_last_fault(&mut fault) };
    fault
}

/// Like `package::check`, and a fault becomes a `DeviceError`.
pub fn check(py: Python<'_>, status: DistStatus) -> PyResult<()> {
    if status != DistStatus::DIST_DEVICE_ERROR {
        return package::check(py, status);
    }
    let (message, fault) = (sys::last_error(), last_fault());
    // SAFETY: the texts of a fault are static.
    let ((code, name, class), call) = (describe(&fault), unsafe { text_of(fault.call) });
    Err(PyErr::from_value(package().from_fault.bind(py).call1((message, code, name, class, call))?))
}

/// A `DistDeviceFailureFn`. What the callback raises goes to `sys.unraisablehook`.
///
/// # Safety
/// `listener` is a live `Listener`, and `fault` is live.
pub unsafe extern "C" fn tell_listener(
    listener: *mut c_void,
    fault: *const DistDeviceFault,
    task: u32,
    stream: u32,
) {
    // SAFETY: by the contract.
    let (listener, (code, name, class)) =
        unsafe { (&*listener.cast::<Listener>(), describe(&*fault)) };
    Python::try_attach(|py| {
        let callback = listener.get(py).as_ref().map(|it| it.bind(py).clone());
        if let Some(callback) = callback
            && let Err(error) = callback.call1((code, name, class, task, stream))
        {
            error.write_unraisable(py, Some(&callback));
        }
    });
}
