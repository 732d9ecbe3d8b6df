//! Captures, and the owner of a `DistGraph`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::{mem, ptr};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use rustc_hash::FxHashMap;
use sys::{Arg, DistParamUpdate, DistTaskId};

use crate::arguments::Arguments;
use crate::future::Task;
use crate::handle::{Allocation, Handle};
use crate::interpreter::GilCell;
use crate::memory::pointer;
use crate::message::Header;
use crate::package::check;
use crate::submit::Submission;
use crate::worker::Core;

#[derive(Default)]
struct Capture {
    /// They hold the calls and the arguments.
    tasks: Vec<Py<Task>>,
    /// Those of the arguments.
    addresses: Vec<usize>,
    /// The tasks of its captured launches that run in this process.
    local_tasks: Vec<DistTaskId>,
    /// See [`CapturedGraph::held_addresses`].
    held_addresses: Vec<usize>,
    conditions: Vec<Py<PyAny>>,
    rebound: Rebound,
}

/// The bytes that stand for a graph's arguments and temporaries: the end of each, by its start.
#[derive(Clone, Default)]
pub struct Rebound(Option<Arc<BTreeMap<usize, usize>>>);

impl Rebound {
    /// Whether each launch has other memory in the place of the byte at `address`.
    pub fn contains(&self, address: usize) -> bool {
        let before = self.0.as_ref().and_then(|ranges| ranges.range(..=address).next_back());
        before.is_some_and(|(_, &end)| address < end)
    }

    fn add(&mut self, buffer: &Arg) {
        if buffer.bytes != 0 {
            let start = buffer.ptr.addr();
            Arc::make_mut(self.0.get_or_insert_default()).insert(start, start + buffer.bytes);
        }
    }
}

const NOT_AN_ARRAY: &str = "the arguments, temporaries and conditions of a graph are arrays";

/// The caller keeps `array` for as long as the capture or the graph uses it.
fn describe(worker: &Handle, array: &Bound<'_, PyAny>) -> PyResult<Arg> {
    let mut arguments = Arguments::new(worker);
    arguments.add_bare(array, NOT_AN_ARRAY)?;
    Ok(arguments.list[0])
}

/// The open captures of a worker, by their threads.
#[derive(Default)]
pub struct Captures(GilCell<FxHashMap<ThreadId, Capture>>);

impl Captures {
    pub fn is_open(&self, py: Python<'_>) -> bool {
        let open = self.0.get(py);
        !open.is_empty() && open.contains_key(&thread::current().id())
    }

    /// Gives what `change` makes of this thread's capture, if it has one.
    fn with<R>(&self, py: Python<'_>, change: impl FnOnce(&mut Capture) -> R) -> Option<R> {
        self.0.get(py).get_mut(&thread::current().id()).map(change)
    }

    pub fn rebound(&self, py: Python<'_>) -> Rebound {
        self.with(py, |capture| capture.rebound.clone()).unwrap_or_default()
    }

    /// The graph is re-entrant if it has `arrays`, which are its arguments.
    pub fn begin(
        &self,
        py: Python<'_>,
        worker: &Handle,
        arrays: Option<Vec<Bound<'_, PyAny>>>,
    ) -> PyResult<()> {
        worker.check_open()?;
        let args = arrays.iter().flatten().map(|array| describe(worker, array));
        let (args, mut capture) = (args.collect::<PyResult<Vec<_>>>()?, Capture::default());
        // SAFETY: the worker is live, and so are the arguments.
        check(py, unsafe {
            match arrays {
                Some(_) => {
                    sys::dist_worker_capture_begin_with(worker.raw(), args.as_ptr(), args.len())
                }
                None => sys::dist_worker_capture_begin(worker.raw()),
            }
        })?;
        args.iter().for_each(|arg| capture.rebound.add(arg));
        self.0.get(py).insert(thread::current().id(), capture);
        Ok(())
    }

    /// Makes `array` stand for a new temporary.
    pub fn add_temporary(&self, worker: &Handle, array: &Bound<'_, PyAny>) -> PyResult<()> {
        worker.check_open()?;
        let mut buffer = describe(worker, array)?;
        // SAFETY: the worker is live.
        check(array.py(), unsafe {
            sys::dist_worker_capture_temporary(worker.raw(), &mut buffer)
        })?;
        self.with(array.py(), |capture| capture.rebound.add(&buffer));
        Ok(())
    }

    /// `kind` is a `DistConditionalType`, and `condition` is an array of one `int32`.
    pub fn begin_conditional(
        &self,
        worker: &Handle,
        kind: u32,
        condition: &Bound<'_, PyAny>,
    ) -> PyResult<()> {
        worker.check_open()?;
        let (py, start) = (condition.py(), describe(worker, condition)?.ptr);
        // SAFETY: the worker is live.
        check(py, unsafe { sys::dist_worker_conditional_begin(worker.raw(), kind, start.cast()) })?;
        self.with(py, |capture| {
            capture.addresses.push(start.addr());
            capture.conditions.push(condition.clone().unbind());
        });
        Ok(())
    }

    /// Ends a body, and with it the branch or the loop if it `is_last`.
    pub fn end_body(&self, py: Python<'_>, worker: &Handle, is_last: bool) -> PyResult<()> {
        worker.check_open()?;
        // SAFETY: the worker is live.
        check(py, unsafe {
            match is_last {
                true => sys::dist_worker_conditional_end(worker.raw(), &mut 0),
                false => sys::dist_worker_conditional_next(worker.raw()),
            }
        })
    }

    pub fn add(&self, task: &Bound<'_, Task>, args: &[Arg]) {
        self.with(task.py(), |capture| {
            capture.tasks.push(task.clone().unbind());
            let addresses = args.iter().map(|arg| arg.ptr.addr());
            capture.addresses.extend(addresses.clone());
            if task.get().state.get(task.py()).call.is_some() {
                capture.held_addresses.extend(addresses);
            }
        });
    }

    pub fn end(&self, py: Python<'_>, worker: &Arc<Handle>) -> PyResult<CapturedGraph> {
        let capture = self.0.get(py).remove(&thread::current().id()).unwrap_or_default();
        let mut graph = ptr::null_mut();
        // SAFETY: the worker is live.
        check(py, unsafe { sys::dist_worker_capture_end(worker.raw(), &mut graph) })?;
        let fixed = capture.addresses.iter().filter(|&&it| !capture.rebound.contains(it));
        let is_local = |task: &&Py<Task>| task.get().state.get(py).call.is_some();
        Ok(CapturedGraph {
            graph: graph.expose_provenance(),
            worker: worker.clone(),
            local_tasks: capture
                .tasks
                .iter()
                .filter(is_local)
                .map(|task| task.get().id())
                .chain(capture.local_tasks)
                .collect(),
            buffers: fixed.filter_map(|&it| worker.allocation_at(it)).collect(),
            held_addresses: capture.held_addresses,
            conditions: capture.conditions,
            tasks: capture.tasks,
        })
    }
}

#[pyclass(frozen, module = "distworker._native")]
pub struct CapturedGraph {
    graph: usize,
    worker: Arc<Handle>,
    tasks: Vec<Py<Task>>,
    conditions: Vec<Py<PyAny>>,
    /// Those that run in this process, and so report to the future of a launch itself.
    local_tasks: Vec<DistTaskId>,
    /// Those of the arrays that such tasks hold as objects, which no launch can replace.
    held_addresses: Vec<usize>,
    /// The arena does not take back a buffer that a graph uses, so these go after the graph.
    pub buffers: Vec<Arc<Allocation>>,
}

impl CapturedGraph {
    pub fn launch<'py>(
        this: &Bound<'py, Self>,
        core: &Bound<'py, Core>,
        arrays: &[Bound<'py, PyAny>],
        mut submission: Submission<'_, 'py>,
    ) -> PyResult<Bound<'py, Task>> {
        let (graph, future) = (this.get(), submission.future.get());
        if !Arc::ptr_eq(&graph.worker, &core.get().handle) {
            return Err(PyValueError::new_err("the graph belongs to another worker"));
        }
        if submission.is_captured {
            let rebound = core.get().captures.rebound(this.py());
            if graph.held_addresses.iter().any(|&address| rebound.contains(address)) {
                return Err(PyValueError::new_err(
                    "a thread task of the graph uses an argument or a temporary of this capture as \
                     fixed memory: make that array an argument of the inner capture too",
                ));
            }
        }
        future.state.get(this.py()).is_launch = true;
        arrays.iter().try_for_each(|array| submission.arguments.add_bare(array, NOT_AN_ARRAY))?;
        submission.arguments.held.written.push(this.clone().into_any().unbind());
        let reporter = ptr::from_ref(future).expose_provenance();
        let update = |&task| DistParamUpdate {
            task,
            offset: mem::offset_of!(Header, reporter),
            data: ptr::from_ref(&reporter).cast(),
            bytes: size_of_val(&reporter),
        };
        let updates: Vec<_> = graph.local_tasks.iter().map(update).collect();
        // SAFETY: the graph is live, and the future holds it, with its memory, until the end.
        let launch = submission.finish(1, false, |options, id| unsafe {
            sys::dist_graph_launch(
                pointer(graph.graph).cast(),
                options,
                updates.as_ptr(),
                updates.len(),
                id,
            )
        })?;
        if submission.is_captured {
            core.get().captures.with(this.py(), |outer| {
                outer.local_tasks.extend(graph.local_tasks.iter().map(|id| id + launch.get().id()));
                outer.held_addresses.extend(&graph.held_addresses);
                outer.addresses.extend(graph.buffers.iter().map(|buffer| buffer.range.start));
            });
        }
        Ok(launch)
    }
}

#[pymethods]
impl CapturedGraph {
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        self.conditions.iter().try_for_each(|array| visit.call(array))?;
        self.tasks.iter().try_for_each(|task| visit.call(task))
    }
}

impl Drop for CapturedGraph {
    fn drop(&mut self) {
        if self.worker.is_ours() {
            // SAFETY: the graph is this object's, and each launch has held the object until its end.
            unsafe { sys::dist_graph_destroy(pointer(self.graph).cast()) };
        }
        // The caller may still have the futures of its tasks.
        Python::try_attach(|py| {
            for task in self.tasks.iter().map(Py::get) {
                let call = task.state.get(py).call.take();
                drop(call);
                task.release_arguments(py);
            }
        });
    }
}
