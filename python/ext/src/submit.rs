//! `Submitter`: the base of `Worker` and `Job`. It has `submit`, so that no Python frame surrounds it.

mod updates;

use std::sync::atomic::{AtomicPtr, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::{mem, ptr};

use pyo3::exceptions::{PyRuntimeError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyList, PyTuple, PyType};
use pyo3::{IntoPyObjectExt, ffi, intern};
use sys::DistStatus::{self, DIST_NOT_READY, DIST_OK};
use sys::DistTaskFlags::{DIST_TASK_LAUNCH_RESULT, DIST_TASK_LEAVE_DATA, DIST_TASK_NO_WAIT};
use sys::DistWorkerType::{DIST_WORKER_CHIP, DIST_WORKER_SUB, DIST_WORKER_THREAD};
use sys::limits::MAX_PARAMS_BYTES;
use sys::{DistLoop, DistTask, DistTaskId};

use crate::arguments::Arguments;
use crate::future::{Identity, Listing, LocalCall, Task, blank_members};
use crate::graph::CapturedGraph;
use crate::interpreter::without_gil;
use crate::job::JobHandle;
use crate::marks::{Mark, per_rank, unmark};
use crate::message::{Call, Encoded, Header, Item, Pickle, Plain, Value};
use crate::offload::{self, OnDevice};
use crate::options::{Indices, Options};
use crate::package::{error_of, package};
use crate::reply::StoredResult;
use crate::routes::{Place, Route, Way, packer};
use crate::running;
use crate::worker::Core;

/// A call as the caller made it, without the options.
pub struct Request<'a, 'py> {
    pub function: &'a Bound<'py, PyAny>,
    pub args: &'a [Bound<'py, PyAny>],
    pub keywords: Option<&'a Bound<'py, PyDict>>,
    /// Whether arrays are pickled like any other value.
    pub is_by_value: bool,
}

impl<'py> Request<'_, 'py> {
    /// The arguments, and then the values of the keywords.
    fn values(&self) -> Vec<Bound<'py, PyAny>> {
        let named = self.keywords.into_iter().flatten().map(|it| it.1);
        self.args.iter().cloned().chain(named).collect()
    }

    #[inline]
    fn has_device_arrays(&self) -> bool {
        let is_one = |value: &Bound<'_, PyAny>| value.is_exact_instance_of::<OnDevice>();
        self.args.iter().any(is_one)
            || self.keywords.is_some_and(|named| named.iter().any(|it| is_one(&it.1)))
    }
}

type Values<'py> = smallvec::SmallVec<[Bound<'py, PyAny>; 4]>;

/// A loop takes half the instructions of `collect`.
fn items_of<'py>(tuple: &Bound<'py, PyTuple>) -> Values<'py> {
    let mut items = Values::new();
    tuple.iter().for_each(|item| items.push(item));
    items
}

/// A task, an event or a launch on its way to the engine.
pub struct Submission<'a, 'py> {
    core: &'a Bound<'py, Core>,
    job: Option<&'a JobHandle>,
    pub future: Bound<'py, Task>,
    pub options: Options,
    pub arguments: Arguments<'a>,
    pub is_captured: bool,
    /// Only its future reports its failure.
    is_unlisted: bool,
}

impl<'a, 'py> Submission<'a, 'py> {
    pub fn new(
        core: &'a Bound<'py, Core>,
        job: Option<&'a JobHandle>,
        options: Options,
    ) -> PyResult<Self> {
        let (py, worker) = (core.py(), &core.get().handle);
        worker.check_open()?;
        core.get().settle(py);
        if worker.leaves_data() {
            core.get().bring_home_if_due(py)?;
        }
        let (future, is_captured) =
            (Task::create(package().future.bind(py))?, core.get().captures.is_open(py));
        if !is_captured {
            core.get().freed.end_poison(py, worker)?;
        }
        let mut arguments = Arguments::new(worker);
        if is_captured {
            arguments.rebound = core.get().captures.rebound(py);
        }
        Ok(Self { core, job, future, options, arguments, is_captured, is_unlisted: false })
    }

    /// Makes the call of the C API, with room for `num_results`. If it `may_wait` for the window, or
    /// has much to copy, the GIL is released meanwhile.
    pub fn finish(
        &mut self,
        num_results: u32,
        may_wait: bool,
        call: impl Fn(&DistTask, &mut DistTaskId) -> DistStatus,
    ) -> PyResult<Bound<'py, Task>> {
        let (py, core, future) = (self.core.py(), self.core.get(), self.future.get());
        let (worker, task) = (&core.handle, &mut self.options.task);
        worker.check_open()?;
        future.state.get(py).held = mem::take(&mut self.arguments.held);
        (task.args, task.num_args) = (self.arguments.list.as_mut_ptr(), self.arguments.list.len());
        (task.after, task.num_after) = (self.options.after.as_ptr(), self.options.after.len());
        let (serial, num_results) =
            if self.is_captured { (0, 0) } else { (core.next_serial(py), num_results) };
        let identity = future.identity.get_or_init(|| Identity {
            origin: worker.id,
            serial,
            inbox: core.inbox,
            results: match num_results {
                1 => [AtomicPtr::default()].into(),
                count => (0..count).map(|_| AtomicPtr::default()).collect(),
            },
        });
        if num_results != 0 {
            task.results = identity.results.as_ptr().cast_mut().cast();
        }
        task.job = self.job.map_or(ptr::null_mut(), JobHandle::raw);
        let is_nested = worker.is_inside();
        if is_nested {
            running::note_nested_task();
        }
        let mut state = future.state.get(py);
        state.is_nested = is_nested;
        state.listing = match self.job {
            _ if self.is_unlisted => Listing::None,
            Some(job) => Listing::In(Arc::downgrade(&job.failures)),
            None if is_nested => Listing::Parent,
            None => Listing::Worker,
        };
        drop(state);
        if !self.is_captured {
            Core::enlist(self.core, &self.future, task);
        }

        let (mut status, mut id) = (DIST_NOT_READY, 0);
        if !may_wait && !self.arguments.has_large {
            task.flags |= DIST_TASK_NO_WAIT as u32;
            status = call(task, &mut id);
            task.flags &= !(DIST_TASK_NO_WAIT as u32);
        }
        if status == DIST_NOT_READY {
            status = without_gil(py, || call(task, &mut id));
        }
        if status != DIST_OK {
            core.discharge(&self.future);
            return Err(error_of(py, status));
        }
        future.id.store(id, Relaxed);
        if self.is_captured {
            core.captures.add(&self.future, &self.arguments.list);
        }
        Ok(self.future.clone())
    }

    /// Lets the task end while its data is elsewhere, if the worker's futures bring that home.
    pub fn leave_data(&mut self) {
        if !self.is_captured && self.core.get().handle.leaves_data() {
            self.options.task.flags |= DIST_TASK_LEAVE_DATA as u32;
        }
    }

    /// Submits the task, with these parameters.
    fn send(&mut self, callable_id: i32, params: &[u8]) -> PyResult<Bound<'py, Task>> {
        if self.options.task.worker_type == DIST_WORKER_CHIP as i32
            && self.arguments.list.iter().any(sys::Arg::is_on_device)
        {
            self.core.get().use_devices(self.core.py());
        }
        self.leave_data();
        let (worker, task) = (&self.core.get().handle, &mut self.options.task);
        (task.callable_id, task.params, task.params_bytes) =
            (callable_id, params.as_ptr().cast(), params.len());
        let members = task.group_size.max(1);
        if let Some(Indices { begin, end, grain }) = self.options.indices {
            let mut steps = mem::take(&mut self.arguments.steps);
            steps.resize(self.arguments.list.len(), 0);
            let (size, steps) = (size_of::<DistLoop>(), steps.as_ptr());
            // SAFETY: as below, and there is a step for each argument.
            return self.finish(members, false, |task, id| unsafe {
                let range = DistLoop { size, begin, end, grain, steps };
                sys::dist_worker_submit_loop(worker.raw(), task, &range, id)
            });
        }
        // SAFETY: the worker is live, and the future holds the memory of the arguments until the end.
        self.finish(members, false, |task, id| unsafe {
            sys::dist_worker_submit(worker.raw(), task, id)
        })
    }

    fn header(&self) -> Header {
        let worker = &self.core.get().handle;
        Header {
            submitter: worker.id,
            level: worker.level,
            is_captured: self.is_captured.into(),
            ..Header::default()
        }
    }

    /// A native function is given the arrays as they come, and one `bytes` as its parameters.
    fn send_native(
        &mut self,
        callable_id: i32,
        request: &Request<'_, 'py>,
    ) -> PyResult<Bound<'py, Task>> {
        const REFUSAL: &str =
            "a native function takes arrays and tokens, and then at most one bytes";
        if request.keywords.is_some() {
            return Err(PyTypeError::new_err(REFUSAL));
        }
        let params = request.args.last().and_then(|last| last.cast::<PyBytes>().ok());
        for value in request.args.iter().take(request.args.len() - usize::from(params.is_some())) {
            self.arguments.add_bare(value, REFUSAL)?;
        }
        self.send(callable_id, params.map_or(&[], |bytes| bytes.as_bytes()))
    }

    fn send_local(&mut self, callable_id: i32, call: LocalCall) -> PyResult<Bound<'py, Task>> {
        let (py, future, group_size) =
            (self.core.py(), self.future.get(), self.options.task.group_size);
        let members = (group_size != 0 && !self.is_captured)
            .then(|| blank_members(py, group_size))
            .transpose()?;
        let mut state = future.state.get(py);
        (state.call, state.value, state.is_group) = (Some(call), members, group_size != 0);
        drop(state);
        let holder = ptr::from_ref(future).expose_provenance();
        let header = Header { reporter: holder, holder, ..self.header() };
        self.arguments.has_large = false;
        self.send(callable_id, header.as_bytes())
    }

    /// What a thread is given for `value`, if that takes no Python to find out.
    fn simple_local(&mut self, value: Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
        if Plain::of(&value).is_some() {
            return Ok(Some(value));
        }
        let (target, access) = unmark(&value);
        Ok(match self.arguments.add_simple(&value)? {
            Some(Item::Array(array)) if array.is_readonly && access.is_some() => {
                Some(package().read_only.bind(value.py()).call1((target,))?)
            }
            found => found.map(|_| target.clone()),
        })
    }

    /// The same for a whole call.
    fn simple_local_call(
        &mut self,
        function: &Py<PyAny>,
        request: &Request<'_, 'py>,
    ) -> PyResult<Option<LocalCall>> {
        let (py, mut args) = (self.core.py(), Values::new());
        for value in request.args {
            let Some(value) = self.simple_local(value.clone())? else { return Ok(None) };
            args.push(value);
        }
        let mut keywords = None;
        for (name, value) in request.keywords.into_iter().flatten() {
            let Some(value) = self.simple_local(value)? else { return Ok(None) };
            keywords.get_or_insert_with(|| PyDict::new(py)).set_item(name, value)?;
        }
        let (args, keywords) = (PyTuple::new(py, args)?.unbind(), keywords.map(Bound::unbind));
        Ok(Some(LocalCall::new(function.clone_ref(py), args, keywords)))
    }

    fn local_call(
        &mut self,
        submitter: &Bound<'py, PyAny>,
        stand_in: Option<&Py<PyAny>>,
        request: &Request<'_, 'py>,
    ) -> PyResult<LocalCall> {
        let (py, before) = (submitter.py(), self.arguments.list.len());
        if let Some(function) = stand_in
            && let Some(call) = self.simple_local_call(function, request)?
        {
            return Ok(call);
        }
        self.arguments.list.truncate(before);
        if let Some(call) = self.late_call(submitter, stand_in, request)? {
            return Ok(call);
        }
        let (args, has_priority) =
            (PyTuple::new(py, request.args)?, self.options.task.priority != 0);
        let call = (request.function, args, request.keywords, self.is_captured, has_priority);
        let prepared = packer(submitter)?.call_method1(intern!(py, "prepare_local"), call)?;
        let (function, args, keywords, found, claim): (_, _, _, Bound<'_, PyList>, _) =
            prepared.extract()?;
        self.arguments.held.claim = claim;
        for item in found {
            if item.is_instance_of::<Task>() {
                self.options.follow(&self.core.get().handle, &item)?;
            } else {
                self.arguments.add_found(&item)?;
            }
        }
        Ok(LocalCall::new(function, args, keywords))
    }

    fn message_value<'v>(
        &mut self,
        value: &'v Bound<'py, PyAny>,
        is_by_value: bool,
        pickled: &mut Vec<&'v Bound<'py, PyAny>>,
    ) -> PyResult<Value<'v>> {
        if let Some(plain) = Plain::of(value) {
            return Ok(Value::Plain(plain));
        }
        if !is_by_value {
            if let Some(items) = per_rank(value) {
                return Ok(Value::PerRank(Box::new(self.message_value(items, false, pickled)?)));
            }
            if let Some(item) = self.arguments.add_simple(value)? {
                return Ok(Value::Item(item));
            }
            if let Ok(value) = value.cast() {
                return Ok(self.arguments.add_use(value)?.map_or(Value::Chunk, Value::Item));
            }
        }
        pickled.push(value);
        Ok(Value::Pickled)
    }

    fn send_message(
        &mut self,
        submitter: &Bound<'py, PyAny>,
        route: &Route,
        request: &Request<'_, 'py>,
    ) -> PyResult<Bound<'py, Task>> {
        let py = submitter.py();
        let mut pickled = Vec::new();
        let function = if let Way::Known(known) = &route.way {
            Value::Known(known.as_bytes(py))
        } else {
            pickled.push(request.function);
            Value::Pickled
        };
        let named: Vec<_> = request.keywords.map_or_else(Vec::new, |named| named.iter().collect());
        let mut convert = |value| self.message_value(value, request.is_by_value, &mut pickled);
        let (mut args, mut keywords) = (Vec::with_capacity(request.args.len()), Vec::new());
        for value in request.args {
            args.push(convert(value)?);
        }
        for (name, value) in &named {
            keywords.push((convert(name)?, convert(value)?));
        }

        let packed: Option<(Bound<'_, PyBytes>, Bound<'_, PyList>)> = if pickled.is_empty() {
            None
        } else {
            let room = sys::limits::MAX_ARGS.saturating_sub(
                self.arguments.list.len() + self.options.task.group_size as usize + 3,
            );
            let is_pinned = self.options.child() == Place::ChosenChild;
            let what = (submitter, pickled, request.values(), room, self.is_captured, is_pinned);
            let (bytes, found, claim) =
                packer(submitter)?.call_method1(intern!(py, "pack"), what)?.extract()?;
            self.arguments.held.claim = claim;
            Some((bytes, found))
        };
        let mut pickle = None;
        if let Some((bytes, found)) = &packed {
            let items = found
                .iter()
                .map(|item| self.arguments.add_found(&item))
                .collect::<PyResult<_>>()?;
            let is_small = bytes.as_bytes().len() <= MAX_PARAMS_BYTES / 2;
            let place = if is_small {
                Pickle::Inline(bytes.as_bytes())
            } else {
                Pickle::Argument(self.arguments.add_bytes(bytes))
            };
            pickle = Some((place, items));
        }
        let environment = if request.is_by_value {
            Some(PyBytes::new(py, &[]))
        } else if route.is_closed && pickle.is_none() {
            None
        } else {
            Some(self.core.get().environment.changes(submitter)?)
        };
        let environment = environment.as_ref().map(|it| it.as_bytes());
        let mut params = Encoded::starting_with(&self.header());
        params.append(&Call { function, args, keywords, pickle, environment });
        if params.0.len() > MAX_PARAMS_BYTES {
            self.arguments.add_bytes(&PyBytes::new(py, &params.0[size_of::<Header>()..]));
            params.0.truncate(size_of::<Header>());
        }
        if self.is_captured {
            self.options.task.flags |= DIST_TASK_LAUNCH_RESULT as u32;
        }
        self.future.get().state.get(py).is_group = self.options.task.group_size != 0;
        self.send(route.callable_id, &params.0)
    }
}

/// A `PerRank` needs an item for each member.
fn check_per_rank(items: &Bound<'_, PyAny>, group_size: u32) -> PyResult<()> {
    let items = items.cast::<Mark>().map_or(items, |_| unmark(items).0);
    // SAFETY: it only looks at the object's type.
    if unsafe { ffi::PySequence_Check(items.as_ptr()) } == 0 {
        let kind = items.get_type().name()?;
        return Err(PyTypeError::new_err(format!(
            "PerRank takes a sequence or an array, not {kind}"
        )));
    }
    match (items.len()?, group_size.max(1) as usize) {
        (count, members) if count == members => Ok(()),
        (count, members) => Err(PyValueError::new_err(format!(
            "PerRank has {count} items, but `group_size` is {members}"
        ))),
    }
}

#[pyclass(frozen, subclass, module = "distworker._native")]
#[derive(Default)]
pub struct Submitter(OnceLock<(Py<Core>, Option<Py<JobHandle>>)>);

impl Submitter {
    pub fn core<'a, 'py>(this: &'a Bound<'py, Self>) -> PyResult<&'a Bound<'py, Core>> {
        let (core, _) = this
            .get()
            .0
            .get()
            .ok_or_else(|| PyRuntimeError::new_err("Worker.__init__ has not run"))?;
        Ok(core.bind(this.py()))
    }

    /// Starts the worker unless it runs, and begins a submission.
    fn begin<'a, 'py>(
        this: &'a Bound<'py, Self>,
        options: Options,
    ) -> PyResult<Submission<'a, 'py>> {
        let core = Self::core(this)?;
        if !core.get().is_started() {
            this.call_method0(intern!(this.py(), "start"))?;
        }
        Submission::new(core, this.get().0.get().and_then(|it| it.1.as_ref()).map(Py::get), options)
    }

    /// `ordering` has arguments that the function is not given.
    pub fn submit_request<'py>(
        this: &Bound<'py, Self>,
        request: &Request<'_, 'py>,
        options: Options,
        ordering: impl IntoIterator<Item = sys::Arg>,
    ) -> PyResult<Bound<'py, Task>> {
        let mut submission = Self::begin(this, options)?;
        ordering.into_iter().for_each(|arg| submission.arguments.list.push(arg));
        submission.arguments.num_indices =
            submission.options.indices.map(|it| it.end.abs_diff(it.begin) as usize);
        submission.is_unlisted = request.is_by_value;
        let (core, place) = (submission.core.get(), submission.options.task.worker_type);
        let is_local = (place == DIST_WORKER_THREAD as i32 && core.handle.level < 4)
            || (place == DIST_WORKER_CHIP as i32 && core.handle.level == 2);
        let child = submission.options.child();
        let place = if is_local { Place::ThisProcess } else { child };
        let route = core.routes.find(this, request.function, place)?;
        route.check_options(this, &submission.options, request.args.len())?;
        if let Way::Native = route.way {
            return submission.send_native(route.callable_id, request);
        }
        let (args, keywords, with_placeholders);
        let request = if !request.has_device_arrays() {
            request
        } else {
            let add = |value: &Bound<'py, PyAny>| submission.arguments.add_on_device(value);
            let values =
                offload::replaced(this.py(), request.args.iter().cloned(), request.keywords, add)?;
            (args, keywords) = (items_of(&values.0), values.1);
            with_placeholders = Request { args: &args, keywords: keywords.as_ref(), ..*request };
            &with_placeholders
        };
        if is_local {
            let before = submission.arguments.list.len();
            let stand_in =
                if let Way::Local(function) = &route.way { Some(function) } else { None };
            let mut call = submission.local_call(this, stand_in, request)?;
            if submission.is_captured && submission.arguments.has_rebound() {
                // Its arrays have to be made anew in each launch, as they are for a child.
                submission.arguments.list.truncate(before);
                submission.arguments.steps.truncate(before);
                let route = core.routes.find(this, request.function, child)?;
                return submission.send_message(this, &route, request);
            }
            let is_closed = route.is_closed && stand_in.is_some_and(|it| it.is(&call.function));
            if !is_closed && !submission.is_captured {
                let given = (request.function, request.values()).into_py_any(this.py())?;
                call.environment = Some(core.environment.at_submit(this, given)?);
            }
            submission.send_local(route.callable_id, call)
        } else {
            submission.send_message(this, &route, request)
        }
    }

    fn options(this: &Bound<'_, Self>, keywords: &Bound<'_, PyDict>) -> PyResult<Options> {
        let mut options = Options::default();
        options.take(&Self::core(this)?.get().handle, Some(keywords))?;
        Ok(options)
    }
}

#[pymethods]
impl Submitter {
    #[new]
    #[pyo3(signature = (*_args, **_keywords))]
    fn new(_args: &Bound<'_, PyTuple>, _keywords: Option<&Bound<'_, PyDict>>) -> Self {
        Self::default()
    }

    /// Says where its tasks go.
    #[pyo3(signature = (core, job = None, /))]
    fn _connect(&self, core: Py<Core>, job: Option<Py<JobHandle>>) -> PyResult<()> {
        self.0
            .set((core, job))
            .map_err(|_| PyRuntimeError::new_err("Worker.__init__ has run already"))
    }

    #[getter]
    fn _core<'py>(this: &Bound<'py, Self>) -> PyResult<Bound<'py, Core>> {
        Self::core(this).cloned()
    }

    /// Runs `fn(*args, **kwargs)` after the earlier tasks that use the same bytes, and gives its
    /// future.
    ///
    /// Arrays are marked `In`, `Out` or `InOut`; one without a mark is read, and written unless it
    /// is read-only. A future stands for its result. `on` is 'sub', 'chip', 'thread' or 'dist'.
    /// `options` may be `{'streamed': True}`, and no later version takes any other keyword from `fn`.
    /// It waits only while `window` tasks are unfinished.
    #[pyo3(
        signature = (*values, **keywords),
        text_signature = "($self, fn, /, *args, on=None, worker_index=None, group_size=None, after=None, \
            priority=None, timeout_ms=None, max_retries=None, host_index=None, options=None, **kwargs)"
    )]
    // With this signature PyO3 passes on Python's own tuple and dict, and makes no copies.
    fn submit<'py>(
        this: &Bound<'py, Self>,
        values: &Bound<'py, PyTuple>,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Bound<'py, Task>> {
        let (core, values) = (Self::core(this)?.get(), items_of(values));
        let (function, args) = values
            .split_first()
            .ok_or_else(|| PyTypeError::new_err("submit needs a function as its first argument"))?;
        let mut options = Options::on(core.default_type);
        let keywords = keywords.map_or(Ok(None), |it| options.take(&core.handle, Some(it)))?;
        let check = |value: &Bound<'_, PyAny>| {
            per_rank(value).map_or(Ok(()), |items| check_per_rank(items, options.task.group_size))
        };
        args.iter().try_for_each(check)?;
        if let Some(keywords) = &keywords {
            keywords.iter().try_for_each(|(_, value)| check(&value))?;
        }
        let request = Request { function, args, keywords: keywords.as_ref(), is_by_value: false };
        Self::submit_request(this, &request, options, [])
    }

    /// For `Executor`: no keyword is an option, no argument orders the task, and only its future
    /// reports its failure.
    #[pyo3(signature = (keywords, function, /, *args))]
    fn _submit_by_value<'py>(
        this: &Bound<'py, Self>,
        keywords: &Bound<'py, PyDict>,
        function: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, Task>> {
        let args = items_of(args);
        let request =
            Request { function, args: &args, keywords: Some(keywords), is_by_value: true };
        Self::submit_request(this, &request, Options::on(DIST_WORKER_SUB as i32), [])
    }

    #[pyo3(signature = (indices, keywords, function, /, *args))]
    fn _submit_loop<'py>(
        this: &Bound<'py, Self>,
        indices: Indices,
        keywords: &Bound<'py, PyDict>,
        function: &Bound<'py, PyAny>,
        args: &Bound<'py, PyTuple>,
    ) -> PyResult<Bound<'py, Task>> {
        let (core, args) = (Self::core(this)?.get(), items_of(args));
        let mut options = Options { indices: Some(indices), ..Options::on(core.default_type) };
        let keywords = options.take(&core.handle, Some(keywords))?;
        let request =
            Request { function, args: &args, keywords: keywords.as_ref(), is_by_value: false };
        Self::submit_request(this, &request, options, [])
    }

    /// Has a thread put what `function` returns in shared memory, once `future` has succeeded.
    #[pyo3(signature = (function, future, /))]
    fn _export<'py>(
        this: &Bound<'py, Self>,
        function: Bound<'py, PyAny>,
        future: &Bound<'py, PyAny>,
    ) -> PyResult<Option<StoredResult>> {
        let (py, core) = (this.py(), Self::core(this)?.get());
        let mut submission = Self::begin(this, Options::on(DIST_WORKER_THREAD as i32))?;
        submission.options.follow(&core.handle, future)?;
        let callable_id = core.routes.find(this, &function, Place::ThisProcess)?.callable_id;
        let call = LocalCall::new(function.unbind(), PyTuple::empty(py).unbind(), None);
        let call = LocalCall { exports: true, ..call };
        Ok(submission.send_local(callable_id, call)?.get()._stored(py))
    }

    #[pyo3(signature = (class, arrays, options, /))]
    fn _submit_event<'py>(
        this: &Bound<'py, Self>,
        class: &Bound<'py, PyType>,
        arrays: &Bound<'py, PyTuple>,
        options: &Bound<'py, PyDict>,
    ) -> PyResult<Bound<'py, Task>> {
        let mut submission = Self::begin(this, Self::options(this, options)?)?;
        arrays.iter().try_for_each(|it| {
            submission.arguments.add_bare(&it, "an event takes arrays and tokens")
        })?;
        submission.future = Task::create(class)?;
        submission.future.get().state.get(this.py()).is_open = true;
        let worker = &submission.core.get().handle;
        // SAFETY: the worker is live, and the future holds the memory of the arguments until the end.
        submission.finish(0, true, |event, id| unsafe {
            sys::dist_worker_submit_event(worker.raw(), event, id)
        })
    }

    #[pyo3(signature = (graph, arrays, options, /))]
    fn _launch<'py>(
        this: &Bound<'py, Self>,
        graph: &Bound<'py, CapturedGraph>,
        arrays: Vec<Bound<'py, PyAny>>,
        options: &Bound<'py, PyDict>,
    ) -> PyResult<Bound<'py, Task>> {
        CapturedGraph::launch(
            graph,
            Self::core(this)?,
            &arrays,
            Self::begin(this, Self::options(this, options)?)?,
        )
    }
}
