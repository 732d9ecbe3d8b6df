//! Captures, and the owner of a `DistGraph`.

use std::sync::Arc;
use std::thread::{self, ThreadId};
use std::{mem, ptr};

use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::{PyTraverseError, PyVisit};
use rustc_hash::FxHashMap;
use sys::{Arg, DistParamUpdate, DistTaskId};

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
}

/// The open captures of a worker, by their threads.
#[derive(Default)]
pub struct Captures(GilCell<FxHashMap<ThreadId, Capture>>);

impl Captures {
    pub fn is_open(&self, py: Python<'_>) -> bool {
        let open = self.0.get(py);
        !open.is_empty() && open.contains_key(&thread::current().id())
    }

    pub fn begin(&self, py: Python<'_>, worker: &Handle) -> PyResult<()> {
        worker.check_open()?;
        // SAFETY: the worker is live.
        check(py, unsafe { sys::dist_worker_capture_begin(worker.raw()) })?;
        self.0.get(py).insert(thread::current().id(), Capture::default());
        Ok(())
    }

    pub fn add(&self, task: &Bound<'_, Task>, args: &[Arg]) {
        if let Some(capture) = self.0.get(task.py()).get_mut(&thread::current().id()) {
            capture.tasks.push(task.clone().unbind());
            capture.addresses.extend(args.iter().map(|arg| arg.ptr.addr()));
        }
    }

    pub fn end(&self, py: Python<'_>, worker: &Arc<Handle>) -> PyResult<CapturedGraph> {
        let capture = self.0.get(py).remove(&thread::current().id()).unwrap_or_default();
        let mut graph = ptr::null_mut();
        // SAFETY: the worker is live.
        check(py, unsafe { sys::dist_worker_capture_end(worker.raw(), &mut graph) })?;
        let is_local = |task: &&Py<Task>| task.get().state.get(py).call.is_some();
        Ok(CapturedGraph {
            graph: graph.expose_provenance(),
            worker: worker.clone(),
            local_tasks: capture
                .tasks
                .iter()
                .filter(is_local)
                .map(|task| task.get().id())
                .collect(),
            buffers: capture.addresses.iter().filter_map(|&it| worker.allocation_at(it)).collect(),
            tasks: capture.tasks,
        })
    }
}

#[pyclass(frozen, module = "distworker._native")]
pub struct CapturedGraph {
    graph: usize,
    worker: Arc<Handle>,
    tasks: Vec<Py<Task>>,
    /// Those that run in this process, and so report to the future of a launch itself.
    local_tasks: Vec<DistTaskId>,
    /// The arena does not take back a buffer that a graph uses, so these go after the graph.
    pub buffers: Vec<Arc<Allocation>>,
}

impl CapturedGraph {
    pub fn launch<'py>(
        this: &Bound<'py, Self>,
        core: &Bound<'py, Core>,
        mut submission: Submission<'_, 'py>,
    ) -> PyResult<Bound<'py, Task>> {
        let (graph, future) = (this.get(), submission.future.get());
        if !Arc::ptr_eq(&graph.worker, &core.get().handle) {
            return Err(PyValueError::new_err("the graph belongs to another worker"));
        }
        future.state.get(this.py()).is_launch = true;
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
        submission.finish(1, false, |options, id| unsafe {
            sys::dist_graph_launch(
                pointer(graph.graph).cast(),
                options,
                updates.as_ptr(),
                updates.len(),
                id,
            )
        })
    }
}

#[pymethods]
impl CapturedGraph {
    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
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
