//! Arrays on the chips' devices, and tasks that finish later.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_void};
use std::time::Duration;
use std::{ptr, thread};

use pyo3::exceptions::{PyRuntimeError, PyTypeError};
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{PyTraverseError, PyVisit, intern};
use sys::DistTokenState::{DIST_TOKEN_DONE, DIST_TOKEN_FAILED, DIST_TOKEN_PENDING};
use sys::{Arg, Call, DistDeviceMemory, DistTaskFn, DistToken};

use crate::arguments::Arguments;
use crate::config::to_text;
use crate::interpreter::{call_task, with_gil, without_gil};
use crate::marks::unmark;
use crate::message::Item;
use crate::options::to_count;
use crate::package::{check, package};
use crate::run::summarize;
use crate::running;
use crate::updates::Use;
use crate::worker::Core;

/// An array, marked or not, that a chip task uses in the memory of its device.
///
/// It may be a `Commute`, a `Reduce` or a `Sliced` too. The function is given a `DeviceArray`. It has
/// to write all of one that is `Out`.
#[pyclass(frozen, module = "distworker")]
pub struct OnDevice {
    #[pyo3(get)]
    pub target: Py<PyAny>,
}

#[pymethods]
impl OnDevice {
    #[new]
    #[pyo3(signature = (target, /))]
    fn new(target: Py<PyAny>) -> Self {
        Self { target }
    }

    fn __repr__(&self, py: Python<'_>) -> PyResult<String> {
        Ok(format!("OnDevice({})", self.target.bind(py).repr()?))
    }

    fn __reduce__(&self) -> PyResult<()> {
        Err(PyTypeError::new_err("OnDevice is only for a direct argument of a task with on='chip'"))
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        visit.call(&self.target)
    }
}

/// Where an array is on the device, until the task has ended. Its layout is that of the original.
#[pyclass(frozen, module = "distworker")]
pub struct DeviceArray {
    address: usize,
    #[pyo3(get)]
    shape: Py<PyAny>,
    #[pyo3(get)]
    strides: Py<PyAny>,
    #[pyo3(get)]
    dtype: Py<PyAny>,
    /// On its way to the task, `address` is an offset in this argument.
    argument: Option<usize>,
    /// On that way too: an axis, and how much longer each index of a chunk makes it.
    slices: Option<(usize, usize)>,
}

#[pymethods]
impl DeviceArray {
    #[new]
    #[pyo3(signature = (address, shape, strides, dtype, argument = None, slices = None, /))]
    fn new(
        address: usize,
        shape: Py<PyAny>,
        strides: Py<PyAny>,
        dtype: Py<PyAny>,
        argument: Option<usize>,
        slices: Option<(usize, usize)>,
    ) -> Self {
        Self { address, shape, strides, dtype, argument, slices }
    }

    /// That of element 0.
    #[getter]
    fn address(&self) -> PyResult<usize> {
        let address = self.argument.is_none().then_some(self.address);
        address.ok_or_else(|| PyRuntimeError::new_err("the array has no address outside its task"))
    }

    fn __reduce__<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, PyTuple>> {
        let Self { address, shape, strides, dtype, argument, slices } = this.get();
        let fields = (address, shape, strides, dtype, argument, slices);
        (this.get_type(), fields).into_pyobject(this.py())
    }

    fn __repr__(&self) -> String {
        format!("DeviceArray({:#x}, shape={}, dtype={})", self.address, self.shape, self.dtype)
    }
}

impl Arguments<'_> {
    /// If `value` is an `OnDevice`, this adds it, and gives what stands for it until the task runs.
    pub fn add_on_device<'py>(
        &mut self,
        value: &Bound<'py, PyAny>,
    ) -> PyResult<Option<Bound<'py, PyAny>>> {
        let Ok(marked) = value.cast_exact::<OnDevice>() else { return Ok(None) };
        let (py, marked) = (value.py(), marked.get().target.bind(value.py()));
        let special = marked.cast::<Use>().ok();
        let array = special.map_or_else(|| unmark(marked).0, |it| it.get().target.bind(py));
        let found = match special {
            _ if !array.is_instance(package().ndarray.bind(py))? => None,
            Some(special) => self.add_use(special)?,
            None => Some(self.add_found(marked)?),
        };
        let Some(Item::Array(found)) = found else {
            return Err(PyTypeError::new_err(format!(
                "OnDevice takes an ndarray, not {}",
                array.get_type().name()?
            )));
        };
        let argument = found.argument as usize;
        self.list[argument].flags |= Arg::DEVICE;
        let get = |name| array.getattr(name).map(Bound::unbind);
        let shape = PyTuple::new(py, found.axes.iter().map(|axis| axis.0))?.into_any().unbind();
        let strides = get(intern!(py, "strides"))?;
        let placeholder = DeviceArray::new(
            found.offset,
            shape,
            strides,
            get(intern!(py, "dtype"))?,
            Some(argument),
            found.slices.map(|it| (it.axis, it.count)),
        );
        Ok(Some(Bound::new(py, placeholder)?.into_any()))
    }
}

/// A function's arguments and keywords.
type Values<'py> = (Bound<'py, PyTuple>, Option<Bound<'py, PyDict>>);

/// `args` and `keywords`, with what `replace` gives in the place of each.
pub fn replaced<'py>(
    py: Python<'py>,
    args: impl IntoIterator<Item = Bound<'py, PyAny>>,
    keywords: Option<&Bound<'py, PyDict>>,
    mut replace: impl FnMut(&Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>>,
) -> PyResult<Values<'py>> {
    let args = args.into_iter().map(|value| Ok(replace(&value)?.unwrap_or(value)));
    let args = PyTuple::new(py, args.collect::<PyResult<Vec<_>>>()?)?;
    let named = keywords.map(|_| PyDict::new(py));
    for (name, value) in keywords.into_iter().flatten() {
        let value = replace(&value)?.unwrap_or(value);
        named.iter().try_for_each(|named| named.set_item(&name, &value))?;
    }
    Ok((args, named))
}

/// The values of a running task, with the addresses that its `DeviceArray`s have now.
#[inline]
pub fn with_addresses<'py>(call: &Call, (args, keywords): Values<'py>) -> PyResult<Values<'py>> {
    if call.worker_type != sys::DistWorkerType::DIST_WORKER_CHIP as i32 || call.args().is_empty() {
        return Ok((args, keywords));
    }
    replaced(args.py(), args, keywords.as_ref(), |value| locate(call, value))
}

fn locate<'py>(call: &Call, value: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let Ok(array) = value.cast_exact::<DeviceArray>().map(Bound::get) else { return Ok(None) };
    let Some(arg) = array.argument.and_then(|index| call.args().get(index)) else {
        return Ok(None);
    };
    let (py, address) =
        (value.py(), if arg.is_on_device() { arg.ptr.addr() + array.address } else { 0 });
    let [mut shape, strides, dtype] =
        [&array.shape, &array.strides, &array.dtype].map(|it| it.clone_ref(py));
    if let Some((axis, count)) = array.slices {
        let mut lengths: Vec<usize> = shape.extract(py)?;
        let more = (call.end - call.begin) as usize * count;
        lengths.get_mut(axis).into_iter().for_each(|length| *length += more);
        shape = PyTuple::new(py, lengths)?.into_any().unbind();
    }
    let located = DeviceArray::new(address, shape, strides, dtype, None, None);
    Ok(Some(Bound::new(py, located)?.into_any()))
}

/// The same for a call whose `values` Python puts together while the task runs.
#[pyfunction]
#[pyo3(signature = (values, /))]
pub fn with_device_addresses(values: Vec<Bound<'_, PyAny>>) -> PyResult<Vec<Bound<'_, PyAny>>> {
    // SAFETY: the call is live while its frame is the current one.
    let Some(call) = (unsafe { running::frame().call.as_ref() }) else { return Ok(values) };
    values.into_iter().map(|value| Ok(locate(call, &value)?.unwrap_or(value))).collect()
}

/// `open` is the address of a `DistTaskFn`, or 0.
#[pyfunction]
#[pyo3(signature = (core, open, runtime, max_bytes, /))]
pub fn set_device_memory(
    core: &Bound<'_, Core>,
    open: usize,
    runtime: Option<&Bound<'_, PyAny>>,
    max_bytes: &Bound<'_, PyAny>,
) -> PyResult<()> {
    let (worker, runtime) = (core.get().open()?, runtime.map(to_text).transpose()?);
    let memory = DistDeviceMemory {
        // SAFETY: it is null, or the caller vouches for the function.
        open: unsafe {
            std::mem::transmute::<*const (), DistTaskFn>(ptr::with_exposed_provenance(open))
        },
        runtime: runtime.as_ref().map_or(ptr::null(), |it| it.as_ptr()),
        max_bytes: to_count(max_bytes, "device_bytes", usize::MAX)?,
        ..Default::default()
    };
    // SAFETY: the worker is live, and `memory` points to this function's variables.
    check(core.py(), unsafe { sys::dist_worker_set_device_memory(worker, &memory) })?;
    // PTO callables then keep their tensors on the devices, with no argument that says so.
    if runtime.is_some_and(|it| it.as_bytes() == b"cpu") {
        core.get().use_devices(core.py());
    }
    Ok(())
}

/// What `finish_later` was given.
struct Later {
    is_done: Py<PyAny>,
    stop: Option<Py<PyAny>>,
}

thread_local! {
    /// Of the functions that are running on this thread, each with its call.
    static PENDING: RefCell<Vec<(*const Call, Later)>> = const { RefCell::new(Vec::new()) };
    /// The cause that was given last, which has to outlive its token.
    static CAUSE: RefCell<CString> = RefCell::default();
}

/// Lets the calling task go on after its function has returned, until `is_done()` is true.
///
/// If `is_done` raises, the task fails. `stop` is called if the task is cancelled or times out, and
/// the task keeps its arrays until `is_done` says that the work has ended. Both must be quick.
#[pyfunction]
#[pyo3(signature = (is_done, stop = None))]
pub fn finish_later(is_done: Bound<'_, PyAny>, stop: Option<Bound<'_, PyAny>>) -> PyResult<()> {
    let call = running::frame().call;
    if !is_done.is_callable() || stop.as_ref().is_some_and(|it| !it.is_callable()) {
        return Err(PyTypeError::new_err("`is_done` and `stop` must be callable"));
    }
    if !running::frame().may_finish_later {
        return Err(PyRuntimeError::new_err(
            "only a task's function can finish later, and only once",
        ));
    }
    running::set_may_finish_later(false);
    let later = Later { is_done: is_done.unbind(), stop: stop.map(Bound::unbind) };
    PENDING.with_borrow_mut(|pending| pending.push((call, later)));
    Ok(())
}

/// Runs the `function` of a task, and gives the engine the token that it leaves, if any. If the task
/// `must_end_here`, this waits for the work instead.
#[inline]
pub fn call_to_finish_later<T>(
    py: Python<'_>,
    call: &Call,
    function: impl FnOnce() -> PyResult<T>,
    must_end_here: impl FnOnce() -> bool,
) -> PyResult<T> {
    running::set_may_finish_later(true);
    let returned = function();
    if running::frame().may_finish_later {
        running::set_may_finish_later(false);
        return returned;
    }
    let later = PENDING.with_borrow_mut(|pending| pending.pop_if(|it| ptr::eq(it.0, call)));
    let handed = later.map_or(Ok(()), |(_, later)| match must_end_here() {
        true => later.wait(py, call),
        false => later.hand_over(py, call),
    });
    returned.and_then(|value| handed.map(|()| value))
}

impl Later {
    fn is_done(&self, py: Python<'_>) -> PyResult<bool> {
        call_task(self.is_done.bind(py), &PyTuple::empty(py), None)?.is_truthy()
    }

    fn stop(&mut self, py: Python<'_>) {
        if let Some(stop) = self.stop.take()
            && let Err(error) = call_task(stop.bind(py), &PyTuple::empty(py), None)
        {
            error.write_unraisable(py, Some(stop.bind(py)));
        }
    }

    fn wait(mut self, py: Python<'_>, call: &Call) -> PyResult<()> {
        const POLL_INTERVAL: Duration = Duration::from_micros(200);
        let mut was_stopped = false;
        while !self.is_done(py)? {
            // SAFETY: the call is running.
            if unsafe { sys::dist_call_should_stop(call) } {
                was_stopped = true;
                self.stop(py);
            }
            without_gil(py, || thread::sleep(POLL_INTERVAL));
        }
        if was_stopped {
            Err(PyRuntimeError::new_err("its work was asked to stop"))
        } else {
            Ok(())
        }
    }

    fn hand_over(self, py: Python<'_>, call: &Call) -> PyResult<()> {
        let user = Box::into_raw(Box::new(self));
        let token = DistToken {
            poll: Some(poll),
            stop: Some(stop),
            user: user.cast(),
            ..Default::default()
        };
        // SAFETY: the call is running, and the token owns the box.
        match unsafe { sys::dist_call_finish_later(call, &token) } {
            sys::DistStatus::DIST_OK => Ok(()),
            // SAFETY: the engine has not taken it.
            _ => unsafe { Box::from_raw(user) }.wait(py, call),
        }
    }
}

unsafe extern "C" fn poll(user: *mut c_void, message: *mut *const c_char) -> i32 {
    let polled = with_gil(|py| {
        // SAFETY: the token owns the box, and is not used again once it has completed.
        unsafe {
            let outcome =
                (*user.cast::<Later>()).is_done(py).map_err(|error| summarize(py, &error));
            if outcome != Ok(false) {
                drop(Box::from_raw(user.cast::<Later>()));
            }
            outcome
        }
    });
    match polled.unwrap_or_else(|| Err("the interpreter has ended".into())) {
        Ok(false) => DIST_TOKEN_PENDING as i32,
        Ok(true) => DIST_TOKEN_DONE as i32,
        Err(cause) => {
            CAUSE.set(CString::new(cause).unwrap_or_default());
            // SAFETY: the engine passes room for the text, and copies that at once.
            unsafe { message.write(CAUSE.with_borrow(|cause| cause.as_ptr())) };
            DIST_TOKEN_FAILED as i32
        }
    }
}

unsafe extern "C" fn stop(user: *mut c_void) {
    // SAFETY: as in `poll`.
    with_gil(|py| unsafe { (*user.cast::<Later>()).stop(py) });
}
