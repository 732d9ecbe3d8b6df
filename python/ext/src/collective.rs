//! The communicator of the task that this thread is running. `_collective.py` checks the arrays.

use std::ffi::CString;
use std::ptr;

use pyo3::prelude::*;
use sys::DistCommFailure::{DIST_FAIL_COLLECTIVE, DIST_FAIL_EXCHANGE};
use sys::DistTransferFlags::DIST_TRANSFER_SEND;
use sys::{DistCollective, DistCommWait, DistStatus, DistTransfer};

use crate::interpreter::without_gil;
use crate::memory::pointer;
use crate::package::check;
use crate::running;

fn communicate(
    py: Python<'_>,
    timeout_ms: u64,
    run: impl FnOnce(sys::Handle, &DistCommWait) -> DistStatus,
) -> PyResult<()> {
    let mut comm = ptr::null_mut();
    // SAFETY: the call is null, or live while its frame is the current one.
    check(py, unsafe { sys::dist_call_comm(running::frame().call, &mut comm) })?;
    check(
        py,
        without_gil(py, || run(comm, &DistCommWait { timeout_ms, ..DistCommWait::default() })),
    )
}

/// `shape` is the pattern, the dtype, the operation, the root and the count.
#[pyfunction]
#[pyo3(signature = (shape, send, recv, timeout_ms, /))]
pub fn run_collective(
    py: Python<'_>,
    shape: (i32, i32, i32, u32, u64),
    send: usize,
    recv: usize,
    timeout_ms: u64,
) -> PyResult<()> {
    let (pattern, dtype, op, root, count) = shape;
    let (send, recv) = (pointer(send).cast_const().cast(), pointer(recv).cast());
    let call =
        DistCollective { pattern, dtype, op, root, count, send, recv, ..DistCollective::default() };
    // SAFETY: the caller holds the arrays, and has checked their sizes.
    communicate(py, timeout_ms, |comm, wait| unsafe { sys::dist_comm_run(comm, &call, wait) })
}

/// Tells the other ranks that this one has refused its own arguments, so that they do not wait.
#[pyfunction]
#[pyo3(signature = (is_transfer, reason, timeout_ms, /))]
pub fn fail_collective(
    py: Python<'_>,
    is_transfer: bool,
    reason: CString,
    timeout_ms: u64,
) -> PyResult<()> {
    let what = if is_transfer { DIST_FAIL_EXCHANGE } else { DIST_FAIL_COLLECTIVE };
    // SAFETY: the communicator is live, and the text is copied.
    communicate(py, timeout_ms, |comm, wait| unsafe {
        sys::dist_comm_fail(comm, what as i32, reason.as_ptr(), wait)
    })
}

/// `buffer` is the dtype, the count and the address.
#[pyfunction]
#[pyo3(signature = (is_send, peer, buffer, timeout_ms, /))]
pub fn run_transfer(
    py: Python<'_>,
    is_send: bool,
    peer: u32,
    buffer: (i32, u64, usize),
    timeout_ms: u64,
) -> PyResult<()> {
    let ((dtype, count, address), flags) =
        (buffer, if is_send { DIST_TRANSFER_SEND as u32 } else { 0 });
    let message =
        DistTransfer { buffer: pointer(address).cast(), count, dtype, peer, flags, reserved: 0 };
    // SAFETY: the caller holds the array, and has checked its size.
    communicate(py, timeout_ms, |comm, wait| unsafe {
        sys::dist_comm_exchange(comm, &message, 1, wait)
    })
}
