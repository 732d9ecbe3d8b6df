//! `Core`: the native half of a `Worker`. Unsettled tasks hold this and not the `Worker`, so that one
//! can be dropped while its tasks run.

use std::ffi::{CString, c_char, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{mem, ptr};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use sys::DistStatus::{self, *};
use sys::{DistCounters, DistHostInfo, TaskFn};

use crate::completion::{Inbox, Tasks};
use crate::config::{Config, to_text};
use crate::environment::Environment;
use crate::failures::{Covered, Failures};
use crate::freed::Freed;
use crate::future::{Deadline, Task};
use crate::graph::{CapturedGraph, Captures};
use crate::handle::{Allocation, Handle};
use crate::interpreter::{self, GilCell, check_signals, text_of, without_gil};
use crate::memory::{Memory, pointer};
use crate::options::to_count;
use crate::package::{check, error_of};
use crate::routes::Routes;
use crate::{run, running};

#[pyclass(frozen, weakref, module = "distworker._native")]
pub struct Core {
    pub handle: Arc<Handle>,
    pub default_type: i32,
    is_started: AtomicBool,
    pub inbox: &'static Inbox,
    pub tasks: GilCell<Tasks>,
    pub failures: Arc<Failures>,
    pub freed: Freed,
    pub routes: Routes,
    pub environment: Environment,
    pub captures: Captures,
}

impl Core {
    fn around(handle: Handle, default_type: i32) -> Self {
        Self {
            is_started: AtomicBool::new(handle.outer.is_some()),
            handle: Arc::new(handle),
            default_type,
            inbox: Inbox::take(),
            tasks: GilCell::default(),
            failures: Arc::default(),
            freed: Freed::default(),
            routes: Routes::default(),
            environment: Environment::default(),
            captures: Captures::default(),
        }
    }

    /// The `DistWorker *`, if it may be used here and now.
    pub fn open(&self) -> PyResult<sys::Handle> {
        self.handle.check_open().map(|()| self.handle.raw())
    }

    pub fn next_serial(&self, py: Python<'_>) -> u64 {
        let mut tasks = self.tasks.get(py);
        tasks.submitted += 1;
        tasks.submitted
    }

    fn register(&self, py: Python<'_>, name: &std::ffi::CStr, function: TaskFn) -> PyResult<i32> {
        let (worker, mut id) = (self.open()?, 0);
        // SAFETY: the worker is live, and `user` is only compared.
        check(py, unsafe {
            sys::dist_worker_register(worker, name.as_ptr(), function, worker, &mut id)
        })?;
        Ok(id)
    }

    /// Runs a drain or a job's wait, and takes from `failures` what it has covered. None if the time
    /// has run out.
    pub fn wait_for_all(
        &self,
        py: Python<'_>,
        failures: &Failures,
        timeout: Option<f64>,
        wait: impl FnOnce(u64) -> DistStatus,
    ) -> PyResult<Option<(i32, String, Covered)>> {
        self.open()?;
        let (last, timeout_ms) =
            (self.tasks.get(py).submitted, Deadline::after(timeout).timeout_ms());
        self.tasks.get(py).mark_unwanted(py);
        match without_gil(py, || wait(timeout_ms.unwrap_or(1))) {
            DIST_NOT_READY => Ok(None),
            // These are the call's own. Any other status is that of a task.
            status @ (DIST_INTERRUPTED | DIST_INVALID_ARGUMENT) => Err(error_of(py, status)),
            status => {
                let message = if status == DIST_OK { String::new() } else { sys::last_error() };
                self.bring_home(py)?;
                Ok(Some((status as i32, message, failures.take(py, last))))
            }
        }
    }

    /// Waits a little for the oldest task, since its end may drop arrays. False if there is none, or
    /// it may be waiting for the caller.
    pub fn await_progress(&self, py: Python<'_>) -> PyResult<bool> {
        const PATIENCE_MS: u64 = 10;
        let oldest = self.tasks.get(py).oldest().map(Task::id);
        let Some(id) = oldest.filter(|_| !self.handle.is_inside()) else { return Ok(false) };
        let worker = self.open()?;
        // SAFETY: the worker is live.
        let status = without_gil(py, || unsafe {
            sys::dist_worker_has_ended(worker, id, PATIENCE_MS, &mut false)
        });
        if status == DIST_INTERRUPTED {
            return Err(error_of(py, status));
        }
        self.bring_home(py)?;
        check_signals(py).map(|()| true)
    }

    /// In a full arena it waits for the tasks that hold arrays, and asks `make_room` to drop others.
    pub fn allocate(
        &self,
        py: Python<'_>,
        bytes: usize,
        mut make_room: impl FnMut() -> bool,
    ) -> PyResult<Arc<Allocation>> {
        loop {
            self.open()?;
            self.settle(py);
            self.tasks.get(py).unpin(false);
            let (status, error) = match self.handle.allocate(py, bytes) {
                Ok(allocation) => return Ok(allocation),
                Err(status) => (status, error_of(py, status)),
            };
            let could_fit =
                status == DIST_OUT_OF_MEMORY && bytes as u64 <= self.read_counters(py)?.arena_bytes;
            if !(could_fit && (make_room() || self.await_progress(py)?)) {
                return Err(error);
            }
        }
    }

    fn read_counters(&self, py: Python<'_>) -> PyResult<DistCounters> {
        let mut counters = DistCounters::default();
        // SAFETY: the worker is live.
        check(py, unsafe { sys::dist_worker_counters(self.open()?, &mut counters) })?;
        Ok(counters)
    }
}

impl Drop for Core {
    fn drop(&mut self) {
        // In a forked copy its lock may be held for good.
        if self.handle.is_ours() {
            self.inbox.give_back();
        }
    }
}

#[pymethods]
impl Core {
    #[new]
    #[pyo3(signature = (settings, default_type, /))]
    fn new(settings: &Bound<'_, PyDict>, default_type: i32) -> PyResult<Self> {
        let (py, config) = (settings.py(), Config::read(settings)?);
        let (mut worker, mut has_ranks) = (ptr::null_mut(), false);
        // SAFETY: `config` holds what it points to.
        check(py, unsafe { sys::dist_worker_create(&config.fields, &mut worker) })?;
        // SAFETY: the worker is live, and the hook needs no `user`.
        let status = unsafe {
            sys::dist_worker_has_ranks(worker, &mut has_ranks);
            sys::dist_worker_set_interrupt_hook(
                worker,
                Some(interpreter::is_interrupted),
                ptr::null_mut(),
            )
        };
        let level = if config.fields.level == 0 { 3 } else { config.fields.level };
        let core = Self::around(Handle::new(worker, level, has_ranks, None), default_type);
        check(py, status).map(|()| core)
    }

    /// A new core for the worker that runs this thread's task, from level 4 on.
    fn inner(&self) -> PyResult<Self> {
        let outer = &self.handle;
        let level = running::frame().level.filter(|_| outer.level > 3 && outer.is_inside());
        let level = level
            .ok_or_else(|| PyRuntimeError::new_err("this thread is running no task of a host"))?;
        let handle =
            Handle::new(outer.raw(), level, outer.has_ranks && level > 3, Some(outer.clone()));
        Ok(Self::around(handle, self.default_type))
    }

    #[getter]
    pub fn is_started(&self) -> bool {
        self.is_started.load(Relaxed)
    }

    #[getter]
    fn is_closed(&self) -> bool {
        self.handle.is_closed()
    }

    #[getter]
    fn is_inner(&self) -> bool {
        self.handle.outer.is_some()
    }

    #[getter]
    fn has_ranks(&self) -> bool {
        self.handle.has_ranks
    }

    #[getter]
    fn level(&self) -> i32 {
        self.handle.level
    }

    /// The `DistWorker *`.
    fn handle(&self) -> usize {
        self.handle.raw().addr()
    }

    fn check_open(&self) -> PyResult<()> {
        self.handle.check_open()
    }

    fn is_ours(&self) -> bool {
        self.handle.is_ours()
    }

    fn is_inside(&self) -> bool {
        self.handle.is_inside()
    }

    fn is_capturing(&self, py: Python<'_>) -> bool {
        self.captures.is_open(py)
    }

    /// Whether the byte at `address` is in an array of its arena.
    #[pyo3(signature = (address, /))]
    fn owns(&self, address: usize) -> bool {
        self.handle.allocation_at(address).is_some()
    }

    /// Gives Python's tasks one more name, and gives its callable id.
    #[pyo3(signature = (name, /))]
    fn name(&self, name: &Bound<'_, PyAny>) -> PyResult<i32> {
        self.register(name.py(), &to_text(name)?, run::distworker_python_task)
    }

    #[pyo3(signature = (library, symbol, /))]
    fn load(&self, library: &Bound<'_, PyAny>, symbol: CString) -> PyResult<i32> {
        let (path, mut id) = (to_text(library)?, 0);
        // SAFETY: the worker is live, and the texts are copied.
        let status = unsafe {
            sys::dist_worker_register_symbol(self.open()?, path.as_ptr(), symbol.as_ptr(), &mut id)
        };
        check(library.py(), status).map(|()| id)
    }

    fn forget_routes(&self, py: Python<'_>) {
        self.routes.clear(py);
    }

    fn forget_environment(&self, py: Python<'_>) {
        self.environment.forget(py);
    }

    #[pyo3(name = "settle")]
    fn settle_from_python(&self, py: Python<'_>) {
        self.settle_fully(py);
    }

    fn init(&self, py: Python<'_>) -> PyResult<()> {
        let start = self.register(py, c"initializer", run::distworker_python_start)?;
        let stop = self.register(py, c"finalizer", run::distworker_python_stop)?;
        let worker = self.open()?;
        // SAFETY: the worker is live.
        check(py, unsafe { sys::dist_worker_set_child_hooks(worker, start, stop) })?;
        // SAFETY: as above.
        check(py, without_gil(py, || unsafe { sys::dist_worker_init(worker) }))?;
        self.is_started.store(true, Relaxed);
        Ok(())
    }

    /// Waits for all tasks, or until nothing that is left can end. It reports no failure.
    fn finish(&self, py: Python<'_>) -> PyResult<bool> {
        let worker = self.open()?;
        self.tasks.get(py).mark_unwanted(py);
        // SAFETY: the worker is live.
        match without_gil(py, || unsafe { sys::dist_worker_finish(worker, 0) }) {
            DIST_OK => self.bring_home(py).map(|()| true),
            status @ (DIST_INTERRUPTED | DIST_INVALID_ARGUMENT) => Err(error_of(py, status)),
            _ => Ok(false),
        }
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        let worker = &self.handle;
        if !worker.is_ours() || worker.is_closed() {
            return Ok(());
        }
        // After Ctrl-C it goes on closing.
        let interruption = self.bring_home(py);
        if worker.outer.is_none() {
            // SAFETY: the worker is live.
            check(py, without_gil(py, || unsafe { sys::dist_worker_close(worker.raw()) }))?;
        }
        self.settle_fully(py);
        if worker.leaves_data() {
            self.mark_home(
                py,
                u64::MAX,
                DIST_CANCELLED,
                "the worker was closed before the task's data had come home",
            );
        }
        worker.is_closed.store(true, Relaxed);
        self.inbox.announce();
        self.tasks.get(py).unpin(true);
        self.routes.clear(py);
        interruption
    }

    #[pyo3(signature = (nbytes, /))]
    fn alloc(&self, nbytes: &Bound<'_, PyAny>) -> PyResult<Memory> {
        let bytes = to_count(nbytes, "the size in bytes", usize::MAX)?;
        let allocation = self.allocate(nbytes.py(), bytes, || false)?;
        Ok(Memory::new(allocation.range.clone(), false, Some(allocation)))
    }

    /// The engine's status and message, and the futures that have failed. None after `timeout`.
    #[pyo3(signature = (timeout, /))]
    fn drain(
        &self,
        py: Python<'_>,
        timeout: Option<f64>,
    ) -> PyResult<Option<(i32, String, Covered)>> {
        // SAFETY: the worker is live.
        let drain =
            |timeout_ms| unsafe { sys::dist_worker_drain_for(self.handle.raw(), timeout_ms) };
        self.wait_for_all(py, &self.failures, timeout, drain)
    }

    /// Forgets every failure that has been settled, and gives the futures of the first.
    fn take_failures(&self, py: Python<'_>) -> Covered {
        self.failures.take(py, u64::MAX)
    }

    /// Cancels one task, or with None all.
    #[pyo3(signature = (future, /))]
    fn cancel(&self, py: Python<'_>, future: Option<&Bound<'_, PyAny>>) -> PyResult<()> {
        let task = future.map(|future| Task::of(&self.handle, future)).transpose()?;
        if self.handle.is_ours() && (self.handle.is_closed() || !self.is_started()) {
            return Ok(());
        }
        let worker = self.open()?;
        let note = |task: &Task| task.state.get(py).is_cancelled_by_caller = true;
        task.map_or_else(
            || self.tasks.get(py).unsettled.values().map(Py::get).for_each(note),
            note,
        );
        // SAFETY: the worker is live.
        let cancel = || unsafe {
            task.map_or_else(
                || sys::dist_worker_cancel_all(worker),
                |it| sys::dist_worker_cancel(worker, it.id()),
            )
        };
        match without_gil(py, cancel) {
            // Another thread has just closed the worker.
            DIST_CANCELLED => Ok(()),
            status => check(py, status),
        }
    }

    /// The futures that are not settled, in submit order.
    fn unsettled(&self, py: Python<'_>) -> Vec<Py<Task>> {
        self.settle_fully(py);
        let mut tasks: Vec<_> =
            self.tasks.get(py).unsettled.values().map(|task| task.clone_ref(py)).collect();
        tasks.sort_unstable_by_key(|task| task.get().serial());
        tasks
    }

    /// Waits for watched futures to be settled, and gives them. Gives none once the worker is closed.
    fn next_due(&self, py: Python<'_>) -> PyResult<Vec<Py<Task>>> {
        self.await_due(py)
    }

    /// Says that the callbacks of those futures have run.
    fn note_announced(&self, py: Python<'_>) {
        self.tasks.get(py).is_announcing = false;
    }

    /// Whether the callbacks of some settled future have not run.
    fn has_due(&self, py: Python<'_>) -> bool {
        self.tasks.get(py).has_due()
    }

    /// The fields of `Counters`.
    fn counters(&self, py: Python<'_>) -> PyResult<[u64; 15]> {
        self.settle(py);
        self.tasks.get(py).unpin(false);
        let DistCounters {
            submitted,
            running,
            succeeded,
            failed,
            cancelled,
            retried,
            respawned,
            arena_in_use,
            arena_bytes,
            staging_in_use,
            bytes_to_devices,
            bytes_from_devices,
            device_transfers,
            device_evictions,
            device_bytes_in_use,
            ..
        } = self.read_counters(py)?;
        Ok([
            submitted,
            running,
            succeeded,
            failed,
            cancelled,
            retried,
            respawned,
            arena_in_use,
            arena_bytes,
            staging_in_use,
            bytes_to_devices,
            bytes_from_devices,
            device_transfers,
            device_evictions,
            device_bytes_in_use,
        ])
    }

    #[pyo3(signature = (worker_type, index, /))]
    fn child_pid(&self, worker_type: i32, index: &Bound<'_, PyAny>) -> PyResult<Option<i32>> {
        let (py, index, mut pid) = (index.py(), to_count(index, "worker_index", u32::MAX)?, 0);
        // SAFETY: the worker is live.
        match unsafe { sys::dist_worker_child_pid(self.open()?, worker_type, index, &mut pid) } {
            DIST_NOT_READY => Ok(None),
            status => check(py, status).map(|()| Some(pid)),
        }
    }

    fn dump(&self, py: Python<'_>) -> PyResult<String> {
        unsafe extern "C" fn take(out: *mut c_void, text: *const c_char, _: usize) {
            // SAFETY: `out` is the string below, and the engine lends a text.
            unsafe { *out.cast::<String>() = text_of(text) };
        }
        let mut text = String::new();
        // SAFETY: the worker is live, and the sink is called before this returns.
        check(py, unsafe {
            sys::dist_worker_dump(self.open()?, Some(take), (&raw mut text).cast())
        })?;
        Ok(text)
    }

    #[pyo3(signature = (arrays, /))]
    fn capture_begin(&self, py: Python<'_>, arrays: Option<Vec<Bound<'_, PyAny>>>) -> PyResult<()> {
        self.captures.begin(py, &self.handle, arrays)
    }

    #[pyo3(signature = (array, /))]
    fn capture_temporary(&self, array: &Bound<'_, PyAny>) -> PyResult<()> {
        self.captures.add_temporary(&self.handle, array)
    }

    #[pyo3(signature = (kind, condition, /))]
    fn conditional_begin(&self, kind: u32, condition: &Bound<'_, PyAny>) -> PyResult<()> {
        self.captures.begin_conditional(&self.handle, kind, condition)
    }

    #[pyo3(signature = (is_last, /))]
    fn end_body(&self, py: Python<'_>, is_last: bool) -> PyResult<()> {
        self.captures.end_body(py, &self.handle, is_last)
    }

    fn capture_end(&self, py: Python<'_>) -> PyResult<CapturedGraph> {
        self.captures.end(py, &self.handle)
    }

    #[pyo3(signature = (max_events, /))]
    fn trace_start(&self, max_events: &Bound<'_, PyAny>) -> PyResult<()> {
        let events = to_count(max_events, "max_events", usize::MAX)?;
        // SAFETY: the worker is live.
        check(max_events.py(), unsafe { sys::dist_worker_trace_start(self.open()?, events) })
    }

    fn trace_stop(&self, py: Python<'_>) -> PyResult<()> {
        // SAFETY: the worker is live.
        check(py, unsafe { sys::dist_worker_trace_stop(self.open()?) })
    }

    #[pyo3(signature = (format, path, /))]
    fn trace_write(&self, format: i32, path: &Bound<'_, PyAny>) -> PyResult<()> {
        let (py, worker, path) = (path.py(), self.open()?, to_text(path)?);
        // SAFETY: the worker is live.
        check(
            py,
            without_gil(py, || unsafe {
                sys::dist_worker_trace_write(worker, format, path.as_ptr())
            }),
        )
    }

    fn num_hosts(&self, py: Python<'_>) -> PyResult<u32> {
        let mut count = 0;
        // SAFETY: the worker is live.
        check(py, unsafe { sys::dist_worker_num_hosts(self.open()?, &mut count) }).map(|()| count)
    }

    /// The name and the pid of a host, and the other fields of `HostInfo`.
    #[pyo3(signature = (host, /))]
    fn host_info(&self, host: &Bound<'_, PyAny>) -> PyResult<(String, i32, [u64; 6])> {
        let (py, worker) = (host.py(), self.open()?);
        let host = to_count(host, "host", sys::limits::MAX_HOSTS)?;
        // SAFETY: zero is a value of every field.
        let zeros: DistHostInfo = unsafe { mem::zeroed() };
        let mut info = DistHostInfo { size: size_of::<DistHostInfo>(), ..zeros };
        // SAFETY: the worker is live.
        let ask = || unsafe { sys::dist_worker_host_info(worker, host, &mut info) };
        check(py, without_gil(py, ask))?;
        let DistHostInfo {
            name,
            pid,
            tasks,
            running,
            respawned,
            bytes_sent,
            bytes_received,
            copy_bytes,
            ..
        } = info;
        // SAFETY: the name ends with a NUL.
        let name = unsafe { text_of(name.as_ptr()) };
        Ok((name, pid, [tasks, running, respawned, bytes_sent, bytes_received, copy_bytes]))
    }

    #[pyo3(signature = (address, nbytes, residence, /))]
    fn set_residence(
        &self,
        py: Python<'_>,
        address: usize,
        nbytes: usize,
        residence: i32,
    ) -> PyResult<()> {
        let worker = self.open()?;
        // SAFETY: the worker is live, and the caller has checked that the bytes are in its arena.
        let set = || unsafe {
            sys::dist_worker_set_residence(worker, pointer(address).cast(), nbytes, residence)
        };
        check(py, without_gil(py, set))
    }
}
