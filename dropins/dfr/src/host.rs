//! What the host program has declared. It outlasts the threads, and a forked child inherits it.

use std::ffi::c_void;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use sys::DistBytesFn;

pub(crate) struct Host {
    /// From `_dfr_set_jit`.
    pub(crate) is_jit: AtomicBool,
    /// Whether `_dfr_register_lib` or `_dfr_set_required` has been called, as only Concrete does.
    pub(crate) is_concrete: AtomicBool,
    /// Whether it has said that circuits contain OpenMP loops.
    pub(crate) uses_openmp: AtomicBool,
    /// The handle from `_dfr_register_lib`. It may have been closed since, so it is only compared.
    pub(crate) circuit: AtomicUsize,
    /// The addresses from `_dfr_register_work_function`, since the last call has stopped.
    pub(crate) work_functions: Mutex<Vec<usize>>,
    pub(crate) context_hooks: Mutex<Option<Hooks>>,
}

pub(crate) static HOST: Host = Host {
    is_jit: AtomicBool::new(false),
    is_concrete: AtomicBool::new(false),
    uses_openmp: AtomicBool::new(false),
    circuit: AtomicUsize::new(0),
    work_functions: Mutex::new(Vec::new()),
    context_hooks: Mutex::new(None),
};

pub(crate) type Serialize =
    unsafe extern "C" fn(*mut c_void, *mut c_void, DistBytesFn, *mut c_void);
pub(crate) type Rebuild = unsafe extern "C" fn(*mut c_void, *const c_void, usize) -> *mut c_void;
pub(crate) type Destroy = unsafe extern "C" fn(*mut c_void, *mut c_void);

/// A `DistDfrContextHooks` that has been checked.
#[derive(Clone, Copy)]
pub(crate) struct Hooks {
    pub(crate) serialize: Serialize,
    pub(crate) rebuild: Rebuild,
    pub(crate) destroy: Option<Destroy>,
    pub(crate) user: usize,
}
