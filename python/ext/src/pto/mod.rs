//! The native half of `distworker.pypto`: builders, mailboxes, executors and payloads.

pub mod ledger;

use std::ffi::{CString, c_void};
use std::sync::OnceLock;
use std::{ptr, slice};

use pyo3::exceptions::{PyAttributeError, PyTypeError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyByteArray, PyDict, PyString};
use sys::DistWorkerType::DIST_WORKER_CHIP;
use sys::{Call, DistChipKernel, DistMailbox, DistStatus, Payload};

use crate::config::Config;
use crate::future::Task;
use crate::interpreter::{call_task, without_gil};
use crate::memory::{Bytes, pointer};
use crate::options::{Options, to_count, to_i32};
use crate::package::check;
use crate::run::{serve, summarize};
use crate::submit::Submission;
use crate::worker::Core;

/// Calls a builder of the C API twice: first for the size.
fn build(
    py: Python<'_>,
    builder: impl Fn(*mut c_void, usize, &mut usize) -> DistStatus,
) -> PyResult<Bound<'_, PyByteArray>> {
    let mut bytes = 0;
    check(py, builder(ptr::null_mut(), 0, &mut bytes))?;
    PyByteArray::new_with(py, bytes, |out| {
        check(py, builder(out.as_mut_ptr().cast(), out.len(), &mut bytes))
    })
}

#[pyfunction]
#[pyo3(signature = (signature, binary, /))]
pub fn build_core_callable<'py>(
    signature: Vec<i32>,
    binary: &Bound<'py, PyAny>,
) -> PyResult<Bound<'py, PyByteArray>> {
    let code = Bytes::of(binary)?;
    // SAFETY: each pointer comes with its length.
    build(binary.py(), |out, capacity, bytes| unsafe {
        sys::dist_core_callable_build(
            signature.as_ptr(),
            signature.len(),
            code.as_ptr().cast(),
            code.len(),
            out,
            capacity,
            bytes,
        )
    })
}

/// Each of `children` is a `func_id` and a core callable.
#[pyfunction]
#[pyo3(signature = (signature, name, binary, children, /))]
pub fn build_chip_callable<'py>(
    signature: Vec<i32>,
    name: CString,
    binary: &Bound<'py, PyAny>,
    children: Vec<(i32, Bound<'py, PyAny>)>,
) -> PyResult<Bound<'py, PyByteArray>> {
    let code = Bytes::of(binary)?;
    let blobs = children.iter().map(|child| Bytes::of(&child.1)).collect::<PyResult<Vec<_>>>()?;
    let kernels: Vec<_> = (children.iter().zip(&blobs))
        .map(|(child, blob)| DistChipKernel {
            func_id: child.0,
            reserved: 0,
            callable: blob.as_ptr().cast(),
            bytes: blob.len(),
        })
        .collect();
    // SAFETY: each pointer comes with its length, or is a text.
    build(binary.py(), |out, capacity, bytes| unsafe {
        sys::dist_chip_callable_build(
            signature.as_ptr(),
            signature.len(),
            name.as_ptr(),
            code.as_ptr().cast(),
            code.len(),
            kernels.as_ptr(),
            kernels.len(),
            out,
            capacity,
            bytes,
        )
    })
}

fn to_address(value: &Bound<'_, PyAny>, name: &str) -> PyResult<*mut c_void> {
    Ok(pointer(to_count(value, name, usize::MAX)?).cast())
}

/// Gives `core` the child behind `(address, type, pid, args_bytes)`. None shuts that child down.
#[pyfunction]
#[pyo3(signature = (core, mailbox, /))]
pub fn use_mailbox(
    core: Option<&Core>,
    mailbox: (Bound<'_, PyAny>, i32, i32, usize),
) -> PyResult<()> {
    let (address, worker_type, peer_pid, args_bytes) = mailbox;
    let memory = to_address(&address, "mailbox_ptr")?;
    let mailbox =
        DistMailbox { size: size_of::<DistMailbox>(), memory, worker_type, peer_pid, args_bytes };
    // SAFETY: the worker is live. PyPTO's interface leaves the mailbox's memory to the caller.
    check(address.py(), unsafe {
        match core {
            Some(core) => sys::dist_worker_add_mailbox(core.open()?, &mailbox),
            None => sys::dist_mailbox_shutdown(&mailbox),
        }
    })
}

/// Every executor calls this with its key, so that the engine holds no Python object.
static DISPATCH: OnceLock<Py<PyAny>> = OnceLock::new();

unsafe extern "C" fn execute(call: *const Call) -> i32 {
    // SAFETY: the engine lends the call, whose parameters are a payload.
    let (call, payload) = unsafe { (&*call, &*(*call).params().as_ptr().cast::<Payload>()) };
    let Payload {
        callable, args, block_dim, aicpu_thread_num, enable_profiling, callable_id, ..
    } = *payload;
    let fields = (
        call.user.addr(),
        callable.addr(),
        args.addr(),
        block_dim,
        aicpu_thread_num,
        enable_profiling,
        callable_id,
    );
    serve(call, None, |py| {
        let dispatch = DISPATCH.get().expect("`add_executor` has set it").bind(py);
        let outcome =
            fields.into_pyobject(py).and_then(|fields| call_task(dispatch, &fields, None));
        outcome.map(drop).map_err(|error| summarize(py, &error))
    })
}

/// Adds a chip that runs each payload as `dispatch(key, *its fields)`.
#[pyfunction]
#[pyo3(signature = (core, dispatch, key, /))]
pub fn add_executor(py: Python<'_>, core: &Core, dispatch: Py<PyAny>, key: usize) -> PyResult<()> {
    DISPATCH.get_or_init(|| dispatch);
    // SAFETY: the worker is live, and `user` is only a number.
    check(py, unsafe {
        sys::dist_worker_add_executor(
            core.open()?,
            DIST_WORKER_CHIP as i32,
            execute,
            pointer(key).cast(),
        )
    })
}

/// The settings are those of a `Core`.
#[pyfunction]
#[pyo3(signature = (settings, /))]
pub fn probe_platform(settings: &Bound<'_, PyDict>) -> PyResult<()> {
    let (py, config) = (settings.py(), Config::read(settings)?);
    // SAFETY: `config` holds what it points to.
    check(py, without_gil(py, || unsafe { sys::dist_platform_probe(&config.fields) }))
}

fn field<'py>(
    payload: &Bound<'py, PyAny>,
    name: &Bound<'py, PyString>,
) -> PyResult<Bound<'py, PyAny>> {
    payload.getattr(name).map_err(|error| {
        match error.is_instance_of::<PyAttributeError>(payload.py()) {
            true => PyTypeError::new_err(format!("{payload:?} is not a WorkerPayload")),
            false => error,
        }
    })
}

fn read_callable_id(payload: &Bound<'_, PyAny>) -> PyResult<i32> {
    to_i32(&field(payload, intern!(payload.py(), "callable_id"))?, "callable_id")
}

fn read_payload(payload: &Bound<'_, PyAny>, worker_type: i32) -> PyResult<Payload> {
    macro_rules! read {
        ($convert:ident, $name:literal) => {
            $convert(&field(payload, intern!(payload.py(), $name))?, $name)?
        };
    }
    Ok(Payload {
        task_slot: -1,
        worker_type,
        enable_profiling: field(payload, intern!(payload.py(), "enable_profiling"))?.is_truthy()?,
        callable: read!(to_address, "callable"),
        args: read!(to_address, "args"),
        block_dim: read!(to_i32, "block_dim"),
        aicpu_thread_num: read!(to_i32, "aicpu_thread_num"),
        callable_id: read_callable_id(payload)?,
    })
}

fn submit_payloads<'py>(
    core: &Core,
    mut submission: Submission<'_, 'py>,
    payloads: &[Payload],
) -> PyResult<Bound<'py, Task>> {
    let worker = core.handle.raw();
    // SAFETY: the worker is live. PyPTO's interface leaves what a payload points to to the caller.
    submission.finish(0, true, |task, id| unsafe {
        sys::dist_worker_submit_payloads(worker, task, payloads.as_ptr(), payloads.len(), id)
    })
}

/// `owners` hold the memory of the payload's tensors.
#[pyfunction]
#[pyo3(signature = (core, payload, owners, options, /))]
pub fn submit_to_chip<'py>(
    core: &Bound<'py, Core>,
    payload: &Bound<'py, PyAny>,
    owners: Vec<Py<PyAny>>,
    options: &Bound<'py, PyDict>,
) -> PyResult<Bound<'py, Task>> {
    let payload = read_payload(payload, DIST_WORKER_CHIP as i32)?;
    let mut task = Options::on(payload.worker_type);
    task.take(&core.get().handle, Some(options))?;
    let mut submission = Submission::new(core, None, task)?;
    submission.arguments.held.written = owners;
    submission.leave_data();
    submit_payloads(core.get(), submission, slice::from_ref(&payload))
}
