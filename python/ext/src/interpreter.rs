//! The engine's threads, forks, waits and log, as the interpreter needs them to behave.

use std::cell::{Cell, OnceCell, RefCell, RefMut};
use std::ffi::{CStr, c_char, c_int, c_void};
use std::{mem, ptr, thread};

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyDict, PyTuple};
use pyo3::{ffi, intern};
pub use support::fork::generation as fork_generation;

use crate::package::{check, package};
use crate::running;

/// State that the GIL guards. No Python code may run while it is borrowed, since that lets other
/// threads in: take Python objects out first, and drop them afterwards.
#[derive(Default)]
pub struct GilCell<T>(RefCell<T>);

// SAFETY: only a thread that has the GIL reaches the contents, and the module requires the GIL.
unsafe impl<T: Send> Sync for GilCell<T> {}

impl<T> GilCell<T> {
    pub const fn new(value: T) -> Self {
        Self(RefCell::new(value))
    }

    pub fn get(&self, _: Python<'_>) -> RefMut<'_, T> {
        self.0.borrow_mut()
    }

    /// For the garbage collector, which has the GIL but no token. None if it is borrowed.
    pub fn during_traversal(&self, _: &pyo3::PyVisit<'_>) -> Option<RefMut<'_, T>> {
        self.0.try_borrow_mut().ok()
    }
}

/// Makes a call of the C API, whose arguments may be raw pointers, with the GIL released.
/// `call` must touch no Python object.
pub fn without_gil<T: Send>(py: Python<'_>, call: impl FnOnce() -> T) -> T {
    struct SameThread<F>(F);
    // SAFETY: `detach` runs the closure on this thread. It asks for `Send` only to keep Python
    // objects out, which the callers here do themselves.
    unsafe impl<F> Send for SameThread<F> {}
    let call = SameThread(call);
    py.detach(move || ({ call }.0)())
}

/// Flushes `sys.stdout` and `sys.stderr`, and ignores their errors.
pub fn flush_streams(py: Python<'_>) {
    // `PySys_GetObject` would make and hash each name anew, which costs more than the flush.
    static SYS: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let Ok(sys) = SYS.get_or_try_init(py, || py.import("sys").map(|sys| sys.dict().unbind()))
    else {
        return;
    };
    for name in [intern!(py, "stdout"), intern!(py, "stderr")] {
        let stream = sys.bind(py).get_item(name).ok().flatten();
        stream.and_then(|stream| stream.call_method0(intern!(py, "flush")).ok());
    }
}

thread_local! {
    static BEFORE_FORK: Cell<Option<ffi::PyGILState_STATE>> = const { Cell::new(None) };
    static INTERRUPTION: Cell<Option<PyErr>> = const { Cell::new(None) };
    static THREAD_STATE: OnceCell<ThreadState> = const { OnceCell::new() };
}

/// Every fork of the engine goes through Python's own hooks, under the GIL.
pub extern "C" fn before_fork(_: *mut c_void) {
    // SAFETY: only a thread of Python's forks, while the interpreter runs.
    BEFORE_FORK.set(Some(unsafe { ffi::PyGILState_Ensure() }));
    Python::attach(flush_streams);
    // SAFETY: this thread has the GIL.
    unsafe { ffi::PyOS_BeforeFork() };
}

fn after_fork(hook: unsafe extern "C" fn()) {
    if let Some(state) = BEFORE_FORK.take() {
        // SAFETY: `before_fork` has taken the GIL on this thread, which gave `state`.
        unsafe { (hook(), ffi::PyGILState_Release(state)) };
    }
}

pub extern "C" fn after_fork_parent(_: *mut c_void) {
    after_fork(ffi::PyOS_AfterFork_Parent);
}

pub extern "C" fn after_fork_child(_: *mut c_void) {
    after_fork(ffi::PyOS_AfterFork_Child);
}

/// Runs signal handlers, and passes the log on.
pub fn check_signals(py: Python<'_>) -> PyResult<()> {
    // SAFETY: this thread has the GIL.
    if unsafe { ffi::Py_MakePendingCalls() } < 0 {
        return Err(PyErr::fetch(py));
    }
    py.check_signals()
}

/// Has the main thread raise `error` soon, for a caller that cannot.
#[cold]
pub fn raise_later(error: PyErr) {
    extern "C" fn raise(error: *mut c_void) -> c_int {
        // SAFETY: it is the box below, which is passed here once.
        let error = unsafe { Box::from_raw(error.cast::<PyErr>()) };
        Python::try_attach(|py| error.restore(py)).map_or(0, |()| -1)
    }
    let error = Box::into_raw(Box::new(error));
    // SAFETY: Python takes the box, or it is freed here.
    unsafe {
        if ffi::Py_AddPendingCall(Some(raise), error.cast()) < 0 {
            drop(Box::from_raw(error));
        }
    }
}

/// The engine's interrupt hook: a wait ends if a signal handler raises.
pub extern "C" fn is_interrupted(_: *mut c_void) -> bool {
    // Handlers run on the main thread alone, so the others need not queue for the GIL.
    // SAFETY: it takes no arguments.
    if unsafe { libc::syscall(libc::SYS_gettid) } != libc::c_long::from(std::process::id()) {
        return false;
    }
    let raised =
        Python::try_attach(|py| check_signals(py).map_err(|it| INTERRUPTION.set(Some(it))));
    raised.is_some_and(|outcome| outcome.is_err())
}

/// What a signal handler has raised during the call that gave `DIST_INTERRUPTED`.
pub fn take_interruption() -> Option<PyErr> {
    INTERRUPTION.take()
}

/// Lets an engine thread keep its Python state from task to task: making one costs more than a task
/// does, and it holds the values of `threading.local`.
struct ThreadState(*mut ffi::PyThreadState);

impl Drop for ThreadState {
    fn drop(&mut self) {
        // SAFETY: the state is this thread's and is detached, unless a task has called `exit`.
        unsafe {
            if !running::is_in_task() && ffi::Py_IsInitialized() != 0 {
                ffi::PyEval_RestoreThread(self.0);
                ffi::PyGILState_Release(ffi::PyGILState_STATE::PyGILState_UNLOCKED);
            }
        }
    }
}

/// Runs `work` with the GIL, on any thread of the engine's. None if the interpreter has ended.
pub fn with_gil<T>(work: impl FnOnce(Python<'_>) -> T) -> Option<T> {
    // SAFETY: these need no GIL. The state that `Ensure` makes is kept until the thread ends.
    unsafe {
        if ffi::Py_IsInitialized() != 0 && ffi::PyGILState_GetThisThreadState().is_null() {
            ffi::PyGILState_Ensure();
            let state = ThreadState(ffi::PyEval_SaveThread());
            THREAD_STATE.with(|kept| kept.set(state)).ok();
        }
    }
    Python::try_attach(work)
}

/// Calls a task's function, which may still be running when the interpreter exits.
///
/// Before Python 3.14, an exiting interpreter ends any thread that asks for the GIL with
/// `pthread_exit`. That would unwind through the engine and abort, so the thread sleeps instead.
#[inline(never)]
pub fn call_task<'py>(
    function: &Bound<'py, PyAny>,
    args: &Bound<'py, PyTuple>,
    keywords: Option<&Bound<'py, PyDict>>,
) -> PyResult<Bound<'py, PyAny>> {
    type Object = *mut ffi::PyObject;
    struct SleepForever;
    impl Drop for SleepForever {
        fn drop(&mut self) {
            loop {
                thread::park();
            }
        }
    }
    let keywords = keywords.map_or(ptr::null_mut(), Bound::as_ptr);
    let guard = SleepForever;
    // SAFETY: the two ABIs differ only in that the second may unwind, which this function can do.
    // The objects have the types that it takes, and it gives a new reference or an exception.
    unsafe {
        let call = mem::transmute::<
            unsafe extern "C" fn(Object, Object, Object) -> Object,
            unsafe extern "C-unwind" fn(Object, Object, Object) -> Object,
        >(std::hint::black_box(ffi::PyObject_Call));
        let result = call(function.as_ptr(), args.as_ptr(), keywords);
        mem::forget(guard);
        Bound::from_owned_ptr_or_err(function.py(), result)
    }
}

/// The engine logs under its locks, so the sink must not wait for the GIL. It leaves each line to
/// the main thread.
unsafe extern "C" fn log_sink(_: *mut c_void, level: i32, message: *const c_char) {
    extern "C" fn pass_on(line: *mut c_void) -> c_int {
        // SAFETY: it is the box below, which is passed here once.
        let line = unsafe { Box::from_raw(line.cast::<(i32, String)>()) };
        let logged = Python::try_attach(|py| {
            package().log.call1(py, *line).map(drop).map_err(|error| error.restore(py))
        });
        -c_int::from(logged == Some(Err(())))
    }
    // SAFETY: the engine lends a text. Python takes the box, or it is freed here.
    unsafe {
        let line = Box::into_raw(Box::new((level, text_of(message))));
        if ffi::Py_AddPendingCall(Some(pass_on), line.cast()) < 0 {
            drop(Box::from_raw(line));
        }
    }
}

/// Passes the engine's log on up to a `DistLogLevel`, or with 0 not at all.
#[pyfunction]
#[pyo3(signature = (level, /))]
pub fn set_log_level(py: Python<'_>, level: i32) -> PyResult<()> {
    let sink: sys::DistLogFn = (level != 0).then_some(log_sink);
    // SAFETY: the sink needs no `user`.
    check(py, unsafe { sys::dist_set_log_sink(sink, ptr::null_mut(), level) })
}

/// # Safety
/// `text` is null, which gives an empty string, or ends with a NUL.
pub unsafe fn text_of(text: *const c_char) -> String {
    if text.is_null() {
        return String::new();
    }
    // SAFETY: by the contract.
    unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned()
}
