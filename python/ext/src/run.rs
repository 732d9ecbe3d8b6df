//! The `DistTaskFn`s that run Python. They are exported, so that spawned children find them.

use std::ffi::CString;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::{mem, ptr, slice};

use pyo3::exceptions::PyRuntimeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict, PyIterator, PyList, PyTuple};
use sys::Call;
use sys::DistWorkerType::DIST_WORKER_DIST;

use crate::future::{LocalCall, Task};
use crate::interpreter::{call_task, flush_streams, fork_generation, with_gil, without_gil};
use crate::loans::{self, Loans};
use crate::marks::Token;
use crate::memory::{Memory, pointer};
use crate::message::{self, Header, Item, Pickle, Plain, Value, decode, overwritten};
use crate::offload::{call_to_finish_later, with_addresses};
use crate::package::package;
use crate::reply::{self, Reply};
use crate::{config, environment, running, updates};

/// Runs `work` with the GIL as the task of `call`, and gives what a `DistTaskFn` returns.
pub fn serve(
    call: &Call,
    level: Option<i32>,
    work: impl FnOnce(Python<'_>) -> Result<(), String>,
) -> i32 {
    let served = panic::catch_unwind(AssertUnwindSafe(|| {
        with_gil(|py| running::enter(call, level, || work(py)))
    }));
    call.finish(match served {
        Ok(Some(outcome)) => outcome,
        Ok(None) => Err("the interpreter has ended".into()),
        Err(_) => Err("a defect in the extension module".into()),
    })
}

/// A line about `error`, for the engine's own messages.
pub fn summarize(py: Python<'_>, error: &PyErr) -> String {
    let line = package().summarize.call1(py, (error.value(py),));
    line.and_then(|line| line.extract(py)).unwrap_or_default()
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn distworker_python_task(call: *const Call) -> i32 {
    // SAFETY: the engine lends the call until this returns.
    let call = unsafe { &*call };
    let (header, message) = Header::split(call.params());
    let level = if call.worker_type == DIST_WORKER_DIST as i32 { header.level - 1 } else { 3 };
    if header.holder != 0 {
        return serve(call, Some(level), |py| run_local(py, call, &header));
    }
    serve(call, running::is_on_thread(call).then_some(level), |py| {
        run_message(py, call, &header, message)
    })
}

/// A task in the submitter's process, which is given the caller's own objects.
fn run_local(py: Python<'_>, call: &Call, header: &Header) -> Result<(), String> {
    // SAFETY: the worker holds a task until it has ended, and a launch holds the captured ones.
    let [holder, reporter] =
        [header.holder, header.reporter].map(|it| unsafe { &*pointer(it).cast::<Task>() });
    // Tells apart the members and tasks that report to one future.
    let author = (header.holder, call.rank);
    // The chunks of a loop have one author, and a later one is no retry.
    if call.begin == call.end {
        reporter.withdraw_error(py, author);
    }
    let outcome = holder.local_call(py).and_then(|local| {
        let check = || local.environment.as_ref().map_or(Ok(()), |it| it.check(py));
        check()?;
        let value = local.call(py, call)?;
        check()?;
        if local.exports {
            reply::send_value(call, value, None, &mut Loans::new(call, header.submitter))?;
        } else if header.is_captured == 0 {
            let is_own = call.args().is_empty() || Plain::of(&value).is_some();
            let value = if is_own {
                value
            } else {
                package().own_result.bind(py).call1((value, holder.held(py)))?
            };
            reporter.set_value(py, call.rank, value);
        }
        Ok(())
    });
    outcome.map_err(|error| {
        let line = summarize(py, &error);
        // What it raises after it was asked to stop is not the cause.
        // SAFETY: the call is running.
        if !unsafe { sys::dist_call_should_stop(call) } {
            reporter.set_error(py, author, error.into_value(py).into_any());
        }
        line
    })
}

impl LocalCall {
    fn call<'py>(&self, py: Python<'py>, call: &Call) -> PyResult<Bound<'py, PyAny>> {
        let values =
            (self.args.bind(py).clone(), self.keywords.as_ref().map(|it| it.bind(py).clone()));
        let (args, keywords) = with_addresses(call, values)?;
        let function = || call_task(self.function.bind(py), &args, keywords.as_ref());
        call_to_finish_later(py, call, function, || false)
    }
}

/// A task in a child, or on a thread of a worker that has hosts.
fn run_message(py: Python<'_>, call: &Call, header: &Header, message: &[u8]) -> Result<(), String> {
    let generation = fork_generation();
    let mut loans = Loans::new(call, header.submitter);
    let mut is_closed = false;
    let returned = start_host(py, call).and_then(|()| {
        let message = read_message(call, message)?;
        is_closed = message.environment.is_none();
        call_from(py, call, &message, &mut loans)
    });
    if generation != fork_generation() {
        // The function has forked and returned twice. The engine ends the copy.
        mem::forget(loans);
        return returned.map(drop).map_err(|_| String::new());
    }
    let sent = returned.and_then(|(mut value, changes)| {
        loans.write_back();
        let is_chunk = call.begin != call.end;
        if is_chunk && changes.is_some() {
            return Err(PyRuntimeError::new_err(
                "a chunk of a loop has changed an object; it may write only to arrays",
            ));
        }
        if header.is_captured == 0 && !is_chunk {
            let changes = changes.as_ref().map(|it| it.as_bytes());
            return reply::send_value(call, value, changes, &mut loans);
        }
        // A launch or a loop drops these values, and has one result for them all, which may be taken.
        value = py.None().into_bound(py);
        reply::send_value(call, value, None, &mut loans).or_else(|error| {
            if error.is_instance_of::<pyo3::exceptions::PyValueError>(py) {
                Ok(())
            } else {
                Err(error)
            }
        })
    });
    if !is_closed {
        flush_streams(py);
    }
    sent.map_err(|error| {
        let line = summarize(py, &error);
        // If the exception cannot be sent, the future has that line.
        reply::send_error(call, error.into_value(py).into_bound(py).into_any(), &mut loans).ok();
        line
    })
}

/// Prepares a host's process, before the first task on one of its threads.
fn start_host(py: Python<'_>, call: &Call) -> PyResult<()> {
    static STARTED_IN: AtomicU32 = AtomicU32::new(u32::MAX);
    if running::is_on_thread(call)
        && STARTED_IN.swap(fork_generation(), Relaxed) != fork_generation()
    {
        package().start_host.call1(py, (call.user.addr(), call.host))?;
    }
    Ok(())
}

/// The bytes of an argument that holds a message or a pickle.
fn bytes_of(argument: Option<&sys::Arg>) -> PyResult<&[u8]> {
    // SAFETY: such an argument is one row, which nobody writes.
    let bytes = argument.map(|it| unsafe { slice::from_raw_parts(it.ptr.cast::<u8>(), it.bytes) });
    bytes.ok_or_else(overwritten)
}

/// One that is too large for the parameters is the task's last argument.
fn read_message<'a>(call: &'a Call, message: &'a [u8]) -> PyResult<message::Call<'a>> {
    Ok(decode(if message.is_empty() { bytes_of(call.args().last())? } else { message })?.0)
}

/// Makes the call that `submit` has written. Gives its value, and what it has changed in its objects.
fn call_from<'py>(
    py: Python<'py>,
    call: &Call,
    message: &message::Call<'_>,
    loans: &mut Loans<'_>,
) -> PyResult<(Bound<'py, PyAny>, Option<Bound<'py, PyBytes>>)> {
    let message::Call { function, args, keywords, pickle, environment } = message;
    if let Some(changes) = environment {
        environment::apply(py, changes)?;
    }
    if !call.args().is_empty() {
        let direct = args.iter().chain(keywords.iter().map(|pair| &pair.1)).filter_map(item_of);
        loans.borrow(direct.chain(pickle.iter().flat_map(|pickle| &pickle.1)))?;
    }
    let mut reader = Reader { py, call, loans, pickled: None };
    let mut guard = None;
    if let Some((pickle, items)) = pickle {
        let bytes = match *pickle {
            Pickle::Inline(bytes) => bytes,
            Pickle::Argument(index) => bytes_of(call.args().get(index as usize))?,
        };
        let start = bytes.as_ptr().expose_provenance();
        let items = items.iter().map(|item| reader.item(item)).collect::<PyResult<Vec<_>>>()?;
        let loaded = package()
            .load_call
            .bind(py)
            .call1((Memory::new(start..start + bytes.len(), true, None), items))?;
        let (values, around): (Bound<'_, PyAny>, Option<Bound<'_, PyAny>>) = loaded.extract()?;
        (reader.pickled, guard) = (Some(values.try_iter()?), around);
    }
    let function = reader.value(function)?;
    let mut values = smallvec::SmallVec::<[_; 8]>::new();
    for value in args {
        values.push(reader.value(value)?);
    }
    let args = PyTuple::new(py, values)?;
    let named = (!keywords.is_empty()).then(|| PyDict::new(py));
    for (name, value) in keywords {
        named
            .as_ref()
            .map_or(Ok(()), |named| named.set_item(reader.value(name)?, reader.value(value)?))?;
    }
    let (args, named) = with_addresses(call, (args, named))?;
    let function = || match guard {
        None => Ok((call_task(&function, &args, named.as_ref())?, None)),
        Some(guard) => {
            call_task(&guard, &(function, args, named).into_pyobject(py)?, None)?.extract()
        }
    };
    call_to_finish_later(py, call, function, || loans.has_written_copies())
}

fn item_of<'a>(value: &'a Value<'_>) -> Option<&'a Item> {
    match value {
        Value::Item(item) => Some(item),
        Value::PerRank(items) => item_of(items),
        _ => None,
    }
}

struct Reader<'a, 'py> {
    py: Python<'py>,
    call: &'a Call,
    loans: &'a Loans<'a>,
    pickled: Option<Bound<'py, PyIterator>>,
}

impl<'py> Reader<'_, 'py> {
    fn value(&mut self, value: &Value<'_>) -> PyResult<Bound<'py, PyAny>> {
        let py = self.py;
        match value {
            Value::Plain(plain) => plain.to_python(py),
            Value::Item(item) => self.item(item),
            Value::Pickled => {
                self.pickled.as_mut().and_then(Iterator::next).ok_or_else(overwritten)?
            }
            Value::Chunk => updates::chunk_of(py, self.call),
            Value::PerRank(items) => self.value(items)?.get_item(self.call.rank),
            Value::Known(bytes) => {
                let (key, pickle) = bytes.split_first_chunk().ok_or_else(overwritten)?;
                let key = i64::from_le_bytes(*key);
                let known = package().known_functions.bind(py).get_item(key)?;
                known.map_or_else(
                    || package().load_function.bind(py).call1((key, PyBytes::new(py, pickle))),
                    Ok,
                )
            }
        }
    }

    fn item(&self, item: &Item) -> PyResult<Bound<'py, PyAny>> {
        let py = self.py;
        match *item {
            Item::Array(ref array) => self.loans.array(py, array),
            Item::Token { address, nbytes } => {
                Bound::new(py, Token { address, nbytes }).map(Bound::into_any)
            }
            Item::Result { first, group_size: None } => self.result(first),
            Item::Result { first, group_size: Some(size) } => {
                let members = (first..first + size).map(|argument| self.result(argument));
                PyList::new(py, members.collect::<PyResult<Vec<_>>>()?).map(Bound::into_any)
            }
        }
    }

    fn result(&self, argument: u32) -> PyResult<Bound<'py, PyAny>> {
        let (bytes, owner) = self.loans.bytes_of(argument)?;
        // SAFETY: the loan has these bytes, and `owner` holds it.
        let reply =
            Reply::parse(unsafe { slice::from_raw_parts(pointer(bytes.start), bytes.len()) })?;
        reply.value(self.py, owner, false)
    }
}

/// Runs a child's start or stop hook.
fn run_hook(call: &Call, hook: &Py<PyAny>) -> i32 {
    serve(call, None, |py| {
        let outcome = hook.call1(py, (call.user.addr(),));
        flush_streams(py);
        outcome.map(drop).map_err(|error| summarize(py, &error))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn distworker_python_start(call: *const Call) -> i32 {
    // SAFETY: the engine lends the call until this returns.
    let call = unsafe { &*call };
    if call.user.is_null() {
        // SAFETY: a spawned template has no fork hooks. It is left as just before a fork, with the
        // GIL, and never runs Python.
        unsafe { (ffi::PyOS_AfterFork_Child(), ffi::PyEval_SaveThread()) };
    }
    with_gil(|py| (loans::forget_parent(), environment::forget_parent(py)));
    run_hook(call, &package().start_child)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn distworker_python_stop(call: *const Call) -> i32 {
    // SAFETY: the engine lends the call until this returns.
    run_hook(unsafe { &*call }, &package().stop_child)
}

/// Makes this interpreter the process that a worker's children are forked from. It never returns.
#[pyfunction]
#[pyo3(signature = (words, /))]
pub fn become_template(py: Python<'_>, words: Vec<Bound<'_, PyAny>>) -> PyResult<()> {
    let words = words.iter().map(config::to_text).collect::<PyResult<Vec<CString>>>()?;
    let argv: Vec<_> = words.iter().map(|word| word.as_ptr()).chain([ptr::null()]).collect();
    without_gil(py, || {
        crate::interpreter::before_fork(ptr::null_mut());
        // SAFETY: `argv` is texts and then null.
        unsafe { sys::dist_child_main(argv.as_ptr()) };
    });
    Err(PyRuntimeError::new_err("the template has returned"))
}
