//! PyPTO's `submit`. An output is an arena buffer that the task writes, and an input is a token that
//! it reads.
//!
//! Programs keep only an output's address, and PyPTO frees the buffer 128 tasks later. So the ledger
//! holds each output for that long, and until its task has ended. An input that names a freed one
//! needs no order, and is dropped.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::PyList;
use sys::Arg;
use sys::DistAccess::DIST_OUT;
use sys::DistArgFlags::DIST_ARG_NO_COPY;
use sys::DistWorkerType::{DIST_WORKER_CHIP, DIST_WORKER_DIST};
use sys::limits::MAX_WORKERS;

use super::{read_callable_id, read_payload, submit_payloads, to_address};
use crate::future::Task;
use crate::handle::Allocation;
use crate::interpreter::GilCell;
use crate::memory::pointer;
use crate::options::{Options, to_count};
use crate::submit::{Request, Submission, Submitter};
use crate::worker::Core;

const KEPT_TASKS: u64 = 128;
const MAX_SCOPES: u32 = 64;

/// A buffer that a task writes. It is valid for as long as this object lives.
#[pyclass(frozen, name = "DistSubmitOutput", module = "distworker._native")]
pub struct Output(Option<Arc<Allocation>>);

#[pymethods]
impl Output {
    /// The address; 0 if the size is.
    #[getter]
    fn ptr(&self) -> usize {
        self.0.as_ref().map_or(0, |buffer| buffer.range.start)
    }

    /// The size in bytes.
    #[getter]
    fn size(&self) -> usize {
        self.0.as_ref().map_or(0, |buffer| buffer.range.len())
    }

    fn __repr__(&self) -> String {
        format!("DistSubmitOutput(ptr={}, size={})", self.ptr(), self.size())
    }
}

/// What `submit` gives.
#[pyclass(frozen, get_all, name = "DistSubmitResult", module = "distworker._native")]
pub struct Submitted {
    /// The number of the task, from 0.
    task_slot: u64,
    /// A `DistSubmitOutput` for each size.
    outputs: Py<PyList>,
}

#[pymethods]
impl Submitted {
    fn __repr__(&self) -> String {
        format!("DistSubmitResult(task_slot={}, outputs={})", self.task_slot, self.outputs)
    }
}

#[derive(Default)]
struct Outputs {
    /// Each with its task's place in submit order.
    held: VecDeque<(u64, Arc<Allocation>)>,
    /// The bounds of all that there ever were.
    hull: Option<Range<usize>>,
    scopes: u32,
}

/// A registered function as a sub worker calls it, and as a worker of the level below does.
type Calls = (Py<PyAny>, Py<PyAny>);

#[pyclass(frozen, module = "distworker._native")]
pub struct Ledger {
    worker: Py<Submitter>,
    /// By id. None if executors run the payloads.
    functions: Option<Vec<Calls>>,
    outputs: GilCell<Outputs>,
}

fn items<'py>(values: Option<&Bound<'py, PyAny>>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    values.map_or(Ok(Vec::new()), |values| values.try_iter()?.collect())
}

impl Ledger {
    /// Drops the oldest output, unless it belongs to one of the last `kept_tasks`. A failed task's
    /// output stays until that has been reported, so that what needs it is cancelled.
    fn drop_oldest(&self, py: Python<'_>, core: &Core, kept_tasks: u64) -> bool {
        let (mut outputs, mut tasks) = (self.outputs.get(py), core.tasks.get(py));
        let oldest_task = tasks.oldest().map_or(u64::MAX, |task| task.serial());
        let is_old = |output: &mut (u64, _)| {
            output.0 + kept_tasks <= tasks.submitted && output.0 < oldest_task
        };
        outputs.scopes == 0
            && core.failures.is_empty(py)
            && outputs.held.pop_front_if(is_old).is_some()
    }

    /// In a full arena it waits for tasks, and then gives up the outputs of the latest ones too.
    fn allocate(&self, core: &Core, size: &Bound<'_, PyAny>) -> PyResult<Output> {
        let (py, bytes) = (size.py(), to_count(size, "outputs", usize::MAX)?);
        if bytes == 0 {
            return Ok(Output(None));
        }
        let buffer = core.allocate(py, bytes, || {
            let is_idle = core.tasks.get(py).unsettled.is_empty();
            self.drop_oldest(py, core, if is_idle { 0 } else { KEPT_TASKS })
        })?;
        let mut outputs = self.outputs.get(py);
        let hull = outputs.hull.get_or_insert(buffer.range.clone());
        *hull = hull.start.min(buffer.range.start)..hull.end.max(buffer.range.end);
        Ok(Output(Some(buffer)))
    }

    fn orders(&self, py: Python<'_>, core: &Core, address: usize) -> bool {
        let was_output =
            self.outputs.get(py).hull.as_ref().is_some_and(|hull| hull.contains(&address));
        address != 0 && (!was_output || core.handle.allocation_at(address).is_some())
    }

    fn submit_function<'py>(
        &self,
        functions: &[Calls],
        payload: &Bound<'py, PyAny>,
        options: Options,
        args: Vec<Arg>,
    ) -> PyResult<Bound<'py, Task>> {
        let (py, id) = (payload.py(), read_callable_id(payload)?);
        let (on_sub, on_lower) =
            usize::try_from(id).ok().and_then(|id| functions.get(id)).ok_or_else(|| {
                PyValueError::new_err(format!(
                    "`callable_id` is {id}, but {} functions are registered",
                    functions.len()
                ))
            })?;
        let (function, values) = match options.task.worker_type == DIST_WORKER_DIST as i32 {
            true => (on_lower, Some(payload.getattr(intern!(py, "args"))?)),
            false => (on_sub, None),
        };
        let request = Request {
            function: function.bind(py),
            args: values.as_slice(),
            keywords: None,
            is_by_value: false,
        };
        Submitter::submit_request(self.worker.bind(py), &request, options, args)
    }
}

#[pymethods]
impl Ledger {
    /// The worker has been started.
    #[new]
    #[pyo3(signature = (worker, functions, /))]
    fn new(worker: Py<Submitter>, functions: Option<Vec<Calls>>) -> Self {
        Self { worker, functions, outputs: GilCell::default() }
    }

    #[pyo3(signature = (worker_type, payload, inputs, outputs, args_list, /))]
    fn submit<'py>(
        &self,
        worker_type: &Bound<'py, PyAny>,
        payload: &Bound<'py, PyAny>,
        inputs: Option<&Bound<'py, PyAny>>,
        outputs: Option<&Bound<'py, PyAny>>,
        args_list: Option<&Bound<'py, PyAny>>,
    ) -> PyResult<Submitted> {
        let py = payload.py();
        let mut worker_type = to_count(worker_type, "worker_type", DIST_WORKER_DIST as i32)?;
        let (bound, members) = (Submitter::core(self.worker.bind(py))?, items(args_list)?);
        let core = bound.get();
        core.open()?;
        if members.len() > MAX_WORKERS as usize {
            let count = members.len();
            return Err(PyValueError::new_err(format!(
                "`args_list` has {count} entries; the limit is {MAX_WORKERS}"
            )));
        }
        while self.drop_oldest(py, core, KEPT_TASKS) {}
        // Before the inputs are looked up, since making room may free one of those.
        let outputs = items(outputs)?
            .iter()
            .map(|size| self.allocate(core, size))
            .collect::<PyResult<Vec<_>>>()?;
        let buffers = outputs.iter().filter_map(|output| output.0.as_ref());
        let written = |range: &Range<usize>| Arg {
            ptr: pointer(range.start).cast(),
            bytes: range.len(),
            access: DIST_OUT as u32,
            ..Arg::default()
        };
        let mut args: Vec<_> = buffers.clone().map(|buffer| written(&buffer.range)).collect();
        for input in items(inputs)? {
            let ptr = to_address(&input, "inputs")?;
            if self.orders(py, core, ptr.addr()) {
                args.push(Arg { ptr, bytes: 1, flags: DIST_ARG_NO_COPY as u32, ..Arg::default() });
            }
        }

        // With no hosts, PyPTO has one pool for chips and for workers of a lower level.
        if worker_type == DIST_WORKER_DIST as i32 && core.handle.level < 4 {
            worker_type = DIST_WORKER_CHIP as i32;
        }
        let mut options = Options::on(worker_type);
        options.task.group_size = members.len() as u32;
        let task = match &self.functions {
            Some(functions) if worker_type != DIST_WORKER_CHIP as i32 => {
                self.submit_function(functions, payload, options, args)?
            }
            _ => {
                // With no members, the payload has its own `args`.
                let mut payloads = vec![read_payload(payload, worker_type)?; members.len().max(1)];
                for (payload, member) in payloads.iter_mut().zip(&members) {
                    payload.args = to_address(member, "args_list")?;
                }
                let mut submission = Submission::new(bound, None, options)?;
                submission.arguments.list.extend(args);
                submit_payloads(core, submission, &payloads)?
            }
        };
        let serial = task.get().serial();
        self.outputs.get(py).held.extend(buffers.map(|buffer| (serial, buffer.clone())));
        Ok(Submitted {
            task_slot: serial.saturating_sub(1),
            outputs: PyList::new(py, outputs)?.unbind(),
        })
    }

    fn scope_begin(&self, py: Python<'_>) -> PyResult<()> {
        let mut outputs = self.outputs.get(py);
        if outputs.scopes == MAX_SCOPES {
            return Err(PyRuntimeError::new_err(format!(
                "scopes are nested too deep; the limit is {MAX_SCOPES}"
            )));
        }
        outputs.scopes += 1;
        Ok(())
    }

    fn scope_end(&self, py: Python<'_>) -> PyResult<()> {
        let mut outputs = self.outputs.get(py);
        outputs.scopes = outputs
            .scopes
            .checked_sub(1)
            .ok_or_else(|| PyRuntimeError::new_err("there is no open scope"))?;
        Ok(())
    }
}
