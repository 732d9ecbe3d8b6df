//! `Task`: the native half of a future.

use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyTuple, PyType};
use pyo3::{IntoPyObjectExt, PyTraverseError, PyVisit, ffi, intern};
use smallvec::SmallVec;
use sys::DistStatus::{self, *};
use sys::{DistResult, DistTaskId};

use crate::completion::{Inbox, on_stop};
use crate::environment::AtSubmit;
use crate::failures::Failures;
use crate::handle::Handle;
use crate::interpreter::{GilCell, check_signals, without_gil};
use crate::package::{check, error_of, package};
use crate::reply::{Reply, ResultRef, StoredResult, bytes_of};
use crate::worker::Core;

/// The objects that keep a task's arguments valid.
#[derive(Default)]
pub struct Held {
    /// The arrays outside the arena that it writes. A failure poisons their addresses until it has
    /// been reported, so `freed.rs` has to know when they go.
    pub written: Vec<Py<PyAny>>,
    pub others: Vec<Py<PyAny>>,
    /// The `Claim` of `_claims.py`, if the call has mutable objects.
    pub claim: Option<Py<PyAny>>,
}

/// What a task in the submitter's process calls.
pub struct LocalCall {
    pub function: Py<PyAny>,
    pub args: Py<PyTuple>,
    pub keywords: Option<Py<PyDict>>,
    /// Whether its value goes to shared memory, for children.
    pub exports: bool,
    /// None if the task cannot depend on it.
    pub environment: Option<AtSubmit>,
}

impl LocalCall {
    pub fn new(function: Py<PyAny>, args: Py<PyTuple>, keywords: Option<Py<PyDict>>) -> Self {
        Self { function, args, keywords, exports: false, environment: None }
    }
}

#[derive(Default)]
pub enum Outcome {
    /// It has not ended, or was only captured.
    #[default]
    None,
    Value(Py<PyAny>),
    /// Its value is still in its results.
    Stored,
    Error(Py<PyAny>),
    /// What `dump_error` has made of its exception.
    PickledError(Py<PyBytes>),
    Status(DistStatus, String),
}

/// Who reports a task's failure, besides its future.
#[derive(Default)]
pub enum Listing {
    /// A drain does. It becomes `In` when the task fails.
    #[default]
    Worker,
    /// The wait that has this list does.
    In(Weak<Failures>),
    /// It is nested, and its parent fails with it.
    Parent,
    /// Nobody does, as on an `Executor`, so the engine need not remember it.
    None,
}

impl Listing {
    pub fn failures(&self) -> Option<Arc<Failures>> {
        if let Self::In(failures) = self { failures.upgrade() } else { None }
    }
}

/// The task, of a launch's many, and the member that an exception comes from.
pub type Author = (usize, u32);

#[derive(Default)]
pub struct State {
    /// From its submission until it is settled.
    pub core: Option<Py<Core>>,
    pub call: Option<LocalCall>,
    pub held: Held,
    /// What a local call has returned, or an event was given. A group has a list.
    pub value: Option<Py<PyAny>>,
    pub error: Option<(Author, Py<PyAny>)>,
    pub outcome: Outcome,
    pub listing: Listing,
    /// After a failure, until the caller has been told of it.
    pub to_report: Option<Weak<Handle>>,
    pub is_group: bool,
    pub is_launch: bool,
    pub is_nested: bool,
    /// It is an event, and nobody has completed it.
    pub is_open: bool,
    /// The engine has asked the holder of the event to stop.
    pub is_stopped: bool,
    /// The engine has ended it, though its data may still be on other ranks.
    pub has_ended: bool,
    /// A callback, or `concurrent.futures.wait`, needs to hear of its end.
    pub is_watched: bool,
    /// `result` has given its value to the caller.
    pub was_asked: bool,
    /// Another task takes its value, so Python decides what `result` gives.
    pub is_lent: bool,
    /// It was cancelled before it started, which the engine may report a little later.
    pub is_withdrawn: bool,
    /// The caller has cancelled it, so no other task is the cause.
    pub is_cancelled_by_caller: bool,
}

/// What is fixed at submission, and read without the GIL.
pub struct Identity {
    /// The `Handle::id` of its worker.
    pub origin: u64,
    /// Its place in submit order, from 1; 0 if it was captured.
    pub serial: u64,
    pub inbox: &'static Inbox,
    /// The engine writes these. Each is null again once it has been released.
    pub results: SmallVec<[AtomicPtr<DistResult>; 1]>,
}

#[pyclass(frozen, subclass, module = "distworker._native")]
#[derive(Default)]
pub struct Task {
    pub id: AtomicU64,
    /// Nobody has its future any more, so its value is needed only by the tasks that take it.
    pub is_unwanted: AtomicBool,
    pub identity: OnceLock<Identity>,
    pub state: GilCell<State>,
}

/// When a wait gives up, if ever.
#[derive(Clone, Copy)]
pub struct Deadline(Option<Instant>);

impl Deadline {
    pub fn after(seconds: Option<f64>) -> Self {
        let time = seconds.and_then(|it| Duration::try_from_secs_f64(it.max(0.0)).ok());
        Self(time.and_then(|time| Instant::now().checked_add(time)))
    }

    /// What is left, as the `timeout_ms` of the C API. None once it has passed.
    pub fn timeout_ms(self) -> Option<u64> {
        let Some(deadline) = self.0 else { return Some(0) };
        let left = deadline.checked_duration_since(Instant::now()).filter(|it| !it.is_zero())?;
        Some(left.as_micros().div_ceil(1000).max(1).try_into().unwrap_or(u64::MAX))
    }
}

/// One step of the wait for another thread to finish closing a worker.
pub fn await_close(py: Python<'_>) -> PyResult<()> {
    without_gil(py, || thread::sleep(Duration::from_millis(2)));
    check_signals(py)
}

impl Task {
    /// A blank instance of `distworker.Future` or a subclass. The standard library's `__init__` is not
    /// run.
    pub fn create<'py>(class: &Bound<'py, PyType>) -> PyResult<Bound<'py, Self>> {
        assert!(class.is(&package().future) || class.is_subclass_of::<Self>()?);
        let (py, class) = (class.py(), class.as_type_ptr());
        // SAFETY: the class derives from `Task`, so it has this slot, which gives an instance.
        unsafe {
            let new: ffi::newfunc = mem::transmute(ffi::PyType_GetSlot(class, ffi::Py_tp_new));
            let made = new(class, PyTuple::empty(py).as_ptr(), ptr::null_mut());
            Ok(Bound::from_owned_ptr_or_err(py, made)?.cast_into_unchecked())
        }
    }

    /// `future`, which has to be one of `worker`'s.
    pub fn of<'a>(worker: &Handle, future: &'a Bound<'_, PyAny>) -> PyResult<&'a Self> {
        let task = future.cast::<Self>().ok().map(Bound::get).filter(|task| task.belongs(worker));
        task.ok_or_else(|| {
            PyTypeError::new_err(format!("{future:?} is not a future of this worker"))
        })
    }

    fn belongs(&self, worker: &Handle) -> bool {
        self.identity.get().is_some_and(|it| it.origin == worker.id)
    }

    pub fn id(&self) -> DistTaskId {
        self.id.load(Relaxed)
    }

    pub fn serial(&self) -> u64 {
        self.identity.get().map_or(0, |it| it.serial)
    }

    fn slots(&self) -> &[AtomicPtr<DistResult>] {
        self.identity.get().map_or(&[], |it| &it.results)
    }

    /// New references to its results, unless it has released them.
    pub fn results(&self, _: Python<'_>) -> impl Iterator<Item = ResultRef> {
        // SAFETY: a slot is null or owns a reference, which is released only under the GIL.
        self.slots().iter().filter_map(|slot| unsafe { ResultRef::retain(slot.load(Relaxed)) })
    }

    /// What each member has replied.
    ///
    /// # Safety
    /// Its results are not released while the bytes are in use.
    pub unsafe fn reply_bytes(&self) -> impl Iterator<Item = &[u8]> {
        let results = self.slots().iter().map(|slot| slot.load(Relaxed)).filter(|it| !it.is_null());
        // SAFETY: a slot that is not null owns a reference, which by the contract stays.
        results.map(|result| unsafe { bytes_of(result) })
    }

    /// The caller has the GIL, or no other thread can reach the results.
    pub fn release_results(&self) {
        for slot in self.slots() {
            let result = slot.load(Relaxed);
            slot.store(ptr::null_mut(), Relaxed);
            // SAFETY: the slot was null or owned a reference, and no other thread uses it.
            drop(unsafe { ResultRef::adopt(result) });
        }
    }

    pub fn local_call(&self, py: Python<'_>) -> PyResult<LocalCall> {
        let state = self.state.get(py);
        let call = state
            .call
            .as_ref()
            .ok_or_else(|| PyValueError::new_err("its graph has been dropped"))?;
        Ok(LocalCall {
            function: call.function.clone_ref(py),
            args: call.args.clone_ref(py),
            keywords: call.keywords.as_ref().map(|it| it.clone_ref(py)),
            exports: call.exports,
            environment: call.environment.as_ref().map(|it| it.clone_ref(py)),
        })
    }

    pub fn held(&self, py: Python<'_>) -> Vec<Py<PyAny>> {
        let held = &self.state.get(py).held;
        held.written.iter().chain(&held.others).map(|it| it.clone_ref(py)).collect()
    }

    pub fn set_value(&self, py: Python<'_>, rank: u32, value: Bound<'_, PyAny>) {
        let mut state = self.state.get(py);
        if let (true, Some(list)) = (state.is_group, &state.value) {
            let list = list.clone_ref(py);
            drop(state);
            list.bind(py).set_item(rank, value).ok();
        } else {
            let former = state.value.replace(value.unbind());
            drop((state, former));
        }
    }

    pub fn set_error(&self, py: Python<'_>, author: Author, error: Py<PyAny>) {
        let former = self.state.get(py).error.replace((author, error));
        drop(former);
    }

    /// A retry takes back the exception of its own earlier attempt, and no other.
    pub fn withdraw_error(&self, py: Python<'_>, author: Author) {
        let former = self.state.get(py).error.take_if(|error| error.0 == author);
        drop(former);
    }

    /// Its worker, unless it is settled or withdrawn.
    fn pending_in(&self, py: Python<'_>) -> Option<Py<Core>> {
        let state = self.state.get(py);
        state.core.as_ref().filter(|_| !state.is_withdrawn).map(|core| core.clone_ref(py))
    }

    /// Whether it has an outcome by the end of `timeout`.
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        let Some(core) = self.pending_in(py) else { return Ok(true) };
        let (core, deadline) = (core.get(), Deadline::after(timeout));
        let worker = &core.handle;
        loop {
            core.settle_fully(py);
            if self.pending_in(py).is_none() {
                return Ok(true);
            }
            if self.state.get(py).has_ended && worker.leaves_data() {
                worker.check_open()?;
                core.bring_home(py)?;
                continue;
            }
            let timeout_ms = deadline.timeout_ms();
            if timeout_ms.is_none() && worker.is_ours() {
                return Ok(false);
            }
            // Only a thread task that would not stop outlives its worker.
            worker.check_open()?;
            core.tasks.get(py).mark_unwanted(py);
            // SAFETY: the worker is live.
            let wait = || unsafe {
                sys::dist_worker_wait(worker.raw(), self.id(), timeout_ms.unwrap_or(1))
            };
            match without_gil(py, wait) {
                DIST_INTERRUPTED => return Err(error_of(py, DIST_INTERRUPTED)),
                // Unless it is the task's own status, the task cannot end before the calling one.
                DIST_INVALID_ARGUMENT => {
                    let error = error_of(py, DIST_INVALID_ARGUMENT);
                    core.settle(py);
                    if !self.state.get(py).has_ended {
                        return Err(error);
                    }
                }
                DIST_CANCELLED => {
                    core.settle(py);
                    if !self.state.get(py).has_ended {
                        await_close(py)?;
                    }
                }
                _ => {}
            }
        }
    }

    /// The first of its results, while it is unfinished.
    fn unfinished(&self, py: Python<'_>) -> Option<(Py<Core>, ResultRef)> {
        let core = self.pending_in(py).filter(|core| core.get().handle.is_ours())?;
        core.get().settle(py);
        let state = self.state.get(py);
        (!state.has_ended && !state.is_launch).then(|| Some((core, self.results(py).next()?)))?
    }

    /// Tells the engine that the caller knows of its failure, and lets go of what that has poisoned.
    pub fn acknowledge(&self, py: Python<'_>) {
        let worker = self.state.get(py).to_report.take().and_then(|worker| worker.upgrade());
        if let Some(worker) = worker.filter(|it| !it.is_closed() && it.is_reachable()) {
            // SAFETY: the worker is live.
            without_gil(py, || unsafe { sys::dist_worker_poll(worker.raw(), self.id()) });
        }
        self.release_arguments(py);
    }

    pub fn release_arguments(&self, py: Python<'_>) {
        let held = mem::take(&mut self.state.get(py).held);
        drop(held);
    }

    /// Unpickles its value, and lets go of the shared memory.
    fn load(&self, py: Python<'_>) -> PyResult<()> {
        let results: Vec<_> = self.results(py).map(Arc::new).collect();
        let members =
            results.iter().map(|it| Reply::parse(it.bytes())?.value(py, Some(it.clone()), true));
        let is_group = self.state.get(py).is_group;
        let outcome = match members.collect::<PyResult<Vec<_>>>() {
            Ok(members) if is_group => Outcome::Value(members.into_py_any(py)?),
            Ok(mut members) => Outcome::Value(members.pop().into_py_any(py)?),
            // Unpickling runs any code, and its error is the task's. Ctrl-C is not.
            Err(error) if error.is_instance_of::<pyo3::exceptions::PyException>(py) => {
                Outcome::Error(error.into_value(py).into_any())
            }
            Err(error) => return Err(error),
        };
        // Threads may race to here, and the first one's copy stands.
        if matches!(self.state.get(py).outcome, Outcome::Stored) {
            self.state.get(py).outcome = outcome;
            self.release_results();
        }
        Ok(())
    }
}

#[pymethods]
impl Task {
    #[new]
    fn new() -> Self {
        Self::default()
    }

    /// The task's id in traces and dumps.
    #[getter]
    fn task_id(&self) -> DistTaskId {
        self.id()
    }

    /// Waits for the task, and gives what it has returned or raises what it has raised.
    #[pyo3(signature = (timeout = None))]
    fn result<'py>(this: &Bound<'py, Self>, timeout: Option<f64>) -> PyResult<Bound<'py, PyAny>> {
        let py = this.py();
        let is_done = this.get().wait(py, timeout)?;
        let mut state = this.get().state.get(py);
        state.was_asked |= is_done;
        if let State { outcome: Outcome::Value(value), is_watched: false, is_lent: false, .. } =
            &*state
        {
            return Ok(value.bind(py).clone());
        }
        drop(state);
        this.call_method1(intern!(py, "_value_or_raise"), (is_done,))
    }

    /// Whether it has ended by then. With a `timeout` of 0 this reports nothing to the engine.
    #[pyo3(signature = (timeout, /))]
    fn _wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<bool> {
        self.wait(py, timeout)
    }

    /// The kind of its outcome, and the object that goes with that, once it has ended.
    fn _outcome<'py>(&self, py: Python<'py>) -> PyResult<(&'static str, Bound<'py, PyAny>)> {
        if matches!(self.state.get(py).outcome, Outcome::Stored) {
            self.load(py)?;
        }
        let state = self.state.get(py);
        let status = match &state.outcome {
            _ if state.is_withdrawn => (DIST_CANCELLED as i32, "the task was cancelled".into()),
            Outcome::Status(status, message) => (*status as i32, message.clone()),
            Outcome::Value(value) => return Ok(("value", value.bind(py).clone())),
            Outcome::Error(error) => return Ok(("error", error.bind(py).clone())),
            Outcome::PickledError(report) => {
                return Ok(("report", report.bind(py).clone().into_any()));
            }
            Outcome::None | Outcome::Stored => return Ok(("none", py.None().into_bound(py))),
        };
        drop(state);
        Ok(("status", status.into_bound_py_any(py)?))
    }

    fn _is_cancelled(&self, py: Python<'_>) -> bool {
        let state = self.state.get(py);
        state.is_withdrawn || matches!(state.outcome, Outcome::Status(DIST_CANCELLED, _))
    }

    fn _has_failed(&self, py: Python<'_>) -> bool {
        let state = self.state.get(py);
        state.is_withdrawn || !matches!(state.outcome, Outcome::Value(_) | Outcome::Stored)
    }

    /// Whether `_outcome` has its value at hand.
    fn _has_value(&self, py: Python<'_>) -> bool {
        matches!(self.state.get(py).outcome, Outcome::Value(_))
    }

    fn _was_asked(&self, py: Python<'_>) -> bool {
        self.state.get(py).was_asked
    }

    fn _note_lent(&self, py: Python<'_>) {
        self.state.get(py).is_lent = true;
    }

    #[pyo3(signature = (core, /))]
    fn _belongs_to(&self, core: &Core) -> bool {
        self.belongs(&core.handle)
    }

    /// Its result, if that is or will be in shared memory.
    pub fn _stored(&self, py: Python<'_>) -> Option<StoredResult> {
        let state = self.state.get(py);
        let members: Vec<_> = self.results(py).collect();
        let is_local = state.call.as_ref().is_some_and(|call| !call.exports);
        if let (Some(core), None) = (&state.core, &state.call) {
            core.get().tasks.get(py).note_taken(py, self.serial());
        }
        (!is_local && !members.is_empty())
            .then_some(StoredResult { members, is_group: state.is_group })
    }

    /// Notes that the caller has been given its exception.
    fn _report(&self, py: Python<'_>) {
        if self.state.get(py).to_report.is_some() {
            self.acknowledge(py);
            let failures = self.state.get(py).listing.failures();
            failures.inspect(|failures| failures.mark_reported(py, self.serial()));
        }
    }

    fn _has_started(&self, py: Python<'_>) -> bool {
        // SAFETY: the result is live.
        self.unfinished(py)
            .is_some_and(|(_, result)| unsafe { sys::dist_result_has_started(result.as_ptr()) })
    }

    /// Cancels it unless it has started, and says whether this or an earlier call has.
    fn _withdraw(&self, py: Python<'_>) -> PyResult<bool> {
        let unfinished =
            self.unfinished(py).filter(|(core, _)| core.get().handle.check_open().is_ok());
        if let Some((core, result)) = unfinished {
            let mut is_cancelled = false;
            // SAFETY: the worker and the result are live.
            check(py, unsafe {
                sys::dist_worker_try_cancel(
                    core.get().handle.raw(),
                    result.as_ptr(),
                    &mut is_cancelled,
                )
            })?;
            let mut state = self.state.get(py);
            state.is_withdrawn |= is_cancelled;
            state.is_cancelled_by_caller |= is_cancelled;
        }
        Ok(self.state.get(py).is_withdrawn)
    }

    /// Has `Core.next_due` give it once it is settled. Gives that core, unless it is settled already.
    fn _watch(&self, py: Python<'_>) -> Option<Py<Core>> {
        let was_watched = mem::replace(&mut self.state.get(py).is_watched, true);
        let core = self.state.get(py).core.as_ref().map(|core| core.clone_ref(py));
        let core = core.filter(|core| !was_watched && core.get().handle.is_ours())?;
        core.get().inbox.watch();
        core.get().settle(py);
        Some(core)
    }

    /// Ends an event with a value or, if `failure` has its text, with an exception. False if it is no
    /// event, or has been completed.
    #[pyo3(signature = (value, failure, /))]
    fn _complete(
        &self,
        py: Python<'_>,
        value: Bound<'_, PyAny>,
        failure: Option<std::ffi::CString>,
    ) -> PyResult<bool> {
        let core = self.pending_in(py);
        core.as_ref().map(|core| core.get().open()).transpose()?;
        let was_open = mem::take(&mut self.state.get(py).is_open);
        let Some(core) = core.filter(|_| was_open) else { return Ok(was_open) };
        match failure {
            Some(_) => self.set_error(py, Author::default(), value.unbind()),
            None => self.set_value(py, 0, value),
        }
        let text = failure.as_ref().map_or(ptr::null(), |text| text.as_ptr());
        // SAFETY: the worker is live, and the text is copied.
        let complete =
            || unsafe { sys::dist_worker_complete_event(core.get().handle.raw(), self.id(), text) };
        // It is refused only if the event has been cancelled, or has timed out.
        without_gil(py, complete);
        Ok(true)
    }

    fn _should_stop(&self, py: Python<'_>) -> PyResult<bool> {
        let Some(core) = self.pending_in(py) else { return Ok(true) };
        // SAFETY: the worker is live.
        Ok(unsafe { sys::dist_worker_should_stop(core.get().open()?, self.id()) })
    }

    /// Has `Core.next_due` give the event when it should stop.
    fn _listen_for_stop(&self, py: Python<'_>) -> PyResult<()> {
        let user = ptr::from_ref(self).cast_mut().cast();
        let status = match self.pending_in(py) {
            // SAFETY: the worker is live, and holds the event until after that callback.
            Some(core) => unsafe {
                sys::dist_worker_on_stop(core.get().open()?, self.id(), Some(on_stop), user)
            },
            None => DIST_INVALID_ARGUMENT,
        };
        // It has ended already.
        let mut state = self.state.get(py);
        state.is_stopped |= status != DIST_OK && state.is_open;
        Ok(())
    }

    fn _is_stopped(&self, py: Python<'_>) -> bool {
        self.state.get(py).is_stopped
    }

    fn __traverse__(&self, visit: PyVisit<'_>) -> Result<(), PyTraverseError> {
        let Some(state) = self.state.during_traversal(&visit) else { return Ok(()) };
        if let Some(call) = &state.call {
            visit.call(&call.function)?;
            visit.call(&call.args)?;
            visit.call(&call.keywords)?;
        }
        if let Outcome::Value(object) | Outcome::Error(object) = &state.outcome {
            visit.call(object)?;
        }
        state.held.written.iter().chain(&state.held.others).try_for_each(|it| visit.call(it))
    }

    fn __clear__(&self, py: Python<'_>) {
        let outcome = mem::take(&mut self.state.get(py).outcome);
        drop(outcome);
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.release_results();
    }
}

/// A list with None for each member of a group.
pub fn blank_members(py: Python<'_>, count: u32) -> PyResult<Py<PyAny>> {
    PyList::new(py, (0..count).map(|_| py.None()))?.into_py_any(py)
}
