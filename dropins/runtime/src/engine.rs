//! The calls of `distworker.h` that the device is built on, behind safe types.

use std::ffi::{CStr, c_char, c_void};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::{mem, ptr, slice};

use crate::fault::{Result, fault};
use crate::fresh::Fresh;
use crate::settings::{STREAM_DEPTH, settings};
use crate::{chip, job, lock, transfer};

const INVALID_ARGUMENT: i32 = 1;
const OUT_OF_MEMORY: i32 = 2;
pub const TASK_FAILED: i32 = 3;
pub const WORKER_DIED: i32 = 4;
pub const TIMEOUT: i32 = 5;
pub const CANCELLED: i32 = 6;
const NOT_READY: i32 = 7;

/// `DistWorkerConfig`, as far as it is used.
#[repr(C)]
#[derive(Default)]
struct Config {
    size: usize,
    level: i32,
    num_threads: u32,
    num_sub_workers: u32,
    device_ids: usize,
    num_devices: usize,
    platform: usize,
    arena_bytes: usize,
    staging_bytes: usize,
    flags: u32,
    window: u32,
}

/// `DistArg`.
#[repr(C)]
#[derive(Default)]
struct Arg {
    ptr: usize,
    bytes: usize,
    access: u32,
    rows: usize,
    stride: usize,
    flags: u32,
    reserved: [u32; 3],
}

/// `DistTask`.
#[repr(C)]
#[derive(Default)]
struct Task {
    size: usize,
    worker_type: i32,
    callable_id: i32,
    args: *const Arg,
    num_args: usize,
    params: *const u8,
    params_bytes: usize,
    group_size: u32,
    flags: u32,
    timeout_ms: u64,
    after: usize,
    num_after: usize,
    worker_index: u32,
    priority: i32,
    max_retries: u64,
    on_complete: Option<unsafe extern "C" fn(*mut c_void, u64, i32, *const c_char)>,
    on_complete_user: *mut c_void,
}

/// The start of `DistCall`.
#[repr(C)]
pub struct Call {
    size: usize,
    args: *const Arg,
    num_args: usize,
    params: *const u8,
    params_bytes: usize,
    user: *mut c_void,
    rank: u32,
    group_size: u32,
    pub device_id: i32,
}

pub type TaskFn = unsafe extern "C" fn(*const Call) -> i32;
type Handle = *mut c_void;

unsafe extern "C" {
    fn dist_worker_create(config: &Config, out: &mut Handle) -> i32;
    fn dist_worker_register(
        worker: Handle,
        name: *const c_char,
        function: TaskFn,
        user: *mut c_void,
        id: &mut i32,
    ) -> i32;
    fn dist_worker_set_failure_hook(
        worker: Handle,
        hook: unsafe extern "C" fn(*mut c_void, u64, i32, *const c_char, *const u8, usize),
        user: *mut c_void,
    ) -> i32;
    fn dist_worker_init(worker: Handle) -> i32;
    fn dist_worker_destroy(worker: Handle);
    fn dist_worker_alloc(worker: Handle, bytes: usize, out: &mut usize) -> i32;
    fn dist_worker_free(worker: Handle, address: usize) -> i32;
    fn dist_worker_submit(worker: Handle, task: &Task, out: &mut u64) -> i32;
    fn dist_worker_submit_event(worker: Handle, task: &Task, out: &mut u64) -> i32;
    fn dist_worker_complete_event(worker: Handle, id: u64, failure: *const c_char) -> i32;
    fn dist_worker_wait(worker: Handle, id: u64, timeout_ms: u64) -> i32;
    fn dist_worker_poll(worker: Handle, id: u64) -> i32;
    fn dist_worker_drain_for(worker: Handle, timeout_ms: u64) -> i32;
    fn dist_worker_cancel(worker: Handle, id: u64) -> i32;
    fn dist_worker_counters(worker: Handle, counters: &mut [u64; 10]) -> i32;
    fn dist_call_fail(call: *const Call, message: *const c_char) -> i32;
    pub fn dist_call_should_stop(call: *const Call) -> bool;
    safe fn dist_last_error() -> *const c_char;
}

impl Call {
    pub fn params(&self) -> &[u8] {
        // SAFETY: the engine lends a call with its parameters, and every task here has some.
        unsafe { slice::from_raw_parts(self.params, self.params_bytes) }
    }

    /// What a task's function returns for `outcome`.
    pub fn finish(&self, outcome: std::result::Result<(), String>) -> i32 {
        let Err(cause) = outcome else { return 0 };
        let cause = std::ffi::CString::new(cause).unwrap_or_default();
        // SAFETY: the call is live, and the text is copied.
        unsafe { dist_call_fail(self, cause.as_ptr()) }
    }
}

fn check(status: i32) -> Result<()> {
    if status == 0 {
        return Ok(());
    }
    // SAFETY: the engine's text is never null, and stays until this thread's next failure.
    let cause = unsafe { CStr::from_ptr(dist_last_error()) }.to_string_lossy();
    Err(match status {
        OUT_OF_MEMORY => fault!(MEMORY_ALLOCATION, "{cause}"),
        _ => fault!(INTERNAL_ERROR, "{cause}"),
    })
}

/// What a node is.
#[derive(Clone, Copy)]
pub enum Kind {
    /// Runs `chip::dist_cpu_run_kernel` in the process of this device.
    Chip(u32),
    /// Runs the worker's last callable on one of its threads.
    Thread,
    /// Ends once it has been completed.
    Event,
}

/// The byte by which the nodes of one chain are ordered. It is never touched.
#[derive(Clone, Copy)]
pub struct Token {
    pub address: usize,
    /// Whether the node is cancelled if the one before it has failed.
    pub needs_success: bool,
}

pub struct Node {
    pub kind: Kind,
    pub token: Option<Token>,
    /// Copied by `submit`.
    pub params: *const [u8],
    pub timeout_ms: u64,
}

impl Node {
    pub fn new(kind: Kind, params: &[u8]) -> Self {
        Self { kind, token: None, params, timeout_ms: 0 }
    }
}

/// How a node ended, if not well: its `DistStatus` and the cause.
pub type Failure<'a> = Option<(i32, &'a str)>;

/// The failed and cancelled nodes that the engine remembers, or more.
static FAILURES: AtomicUsize = AtomicUsize::new(0);

pub fn count_failures(count: usize) {
    FAILURES.fetch_add(count, Relaxed);
}

/// # Safety
/// `text` is a C string unless `status` is 0.
unsafe fn tell(status: i32, text: *const c_char, listener: impl FnOnce(Failure<'_>)) {
    // SAFETY: by the contract.
    let text = (status != 0).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy());
    let failure = text.as_deref().map(|text| (status, text));
    // The panic hook has logged it.
    let _ = panic::catch_unwind(AssertUnwindSafe(|| listener(failure)));
}

unsafe extern "C" fn on_end<F: FnOnce(Failure<'_>)>(
    user: *mut c_void,
    _: u64,
    status: i32,
    text: *const c_char,
) {
    // SAFETY: `submit_then` gave up this box, and the engine calls back once.
    unsafe { tell(status, text, Box::from_raw(user.cast::<F>())) }
}

unsafe extern "C" fn on_failure(
    _: *mut c_void,
    _: u64,
    status: i32,
    text: *const c_char,
    params: *const u8,
    bytes: usize,
) {
    if bytes != 0 {
        // SAFETY: the engine lends the text and the parameters.
        unsafe {
            tell(status, text, |it| job::on_failure(slice::from_raw_parts(params, bytes), it))
        }
    }
}

pub struct Worker {
    handle: Handle,
    thread_callable: i32,
}

// SAFETY: every call on a `DistWorker` is safe from any thread.
unsafe impl Send for Worker {}
// SAFETY: as above.
unsafe impl Sync for Worker {}

static DEVICES: Fresh<OnceLock<Worker>> = Fresh::new();

/// Starts the worker that all devices share, unless that has been done.
pub fn start() -> Result<&'static Worker> {
    static STARTING: Fresh<Mutex<()>> = Fresh::new();
    let _alone = DEVICES.get().is_none().then(|| lock(&STARTING));
    if let Some(worker) = DEVICES.get() {
        return Ok(worker);
    }
    const SPAWN: u32 = 2;
    let config = Config {
        num_devices: settings()?.devices,
        arena_bytes: settings()?.memory_bytes,
        staging_bytes: 1,
        flags: SPAWN,
        // Each stream has a depth of its own, so that a blocked one holds up no other.
        window: 1 << 22,
        ..Config::default()
    };
    let callables =
        [(c"kernel", chip::dist_cpu_run_kernel as TaskFn), (c"copy", transfer::run_task)];
    let worker = Worker::new(config, &callables)
        .map_err(|cause| fault!(DEV_SETUP_ERROR, "the device cannot start: {}", cause.reason))?;
    Ok(DEVICES.get_or_init(|| worker))
}

/// That worker, for whoever has a context or anything made in one.
pub fn engine() -> &'static Worker {
    DEVICES.get().expect("a context is made only after the start")
}

impl Worker {
    fn new(config: Config, callables: &[(&CStr, TaskFn)]) -> Result<Self> {
        let config = Config { size: size_of::<Config>(), ..config };
        let mut worker = Self { handle: ptr::null_mut(), thread_callable: 0 };
        // SAFETY: the arguments are live, and the functions take no `user`.
        unsafe {
            check(dist_worker_create(&config, &mut worker.handle))?;
            for (name, function) in callables {
                let (name, id) = (name.as_ptr(), &mut worker.thread_callable);
                check(dist_worker_register(worker.handle, name, *function, ptr::null_mut(), id))?;
            }
            if config.num_devices != 0 {
                check(dist_worker_set_failure_hook(worker.handle, on_failure, ptr::null_mut()))?;
            }
            check(dist_worker_init(worker.handle))?;
        }
        Ok(worker)
    }

    /// A worker with nothing but `count` threads, whose tasks run `function`.
    pub fn of_threads(count: u32, name: &CStr, function: TaskFn) -> Result<Self> {
        let config = Config { num_threads: count, arena_bytes: 1, ..Config::default() };
        Self::new(config, &[(name, function)])
    }

    pub fn alloc(&self, bytes: usize) -> Result<usize> {
        let mut address = 0;
        // SAFETY: the worker is live.
        check(unsafe { dist_worker_alloc(self.handle, bytes, &mut address) }).map(|()| address)
    }

    pub fn free(&self, address: usize) {
        // SAFETY: the worker is live, and checks the address.
        unsafe { dist_worker_free(self.handle, address) };
    }

    /// The bytes of the arena that are free, and all of them.
    pub fn memory(&self) -> Result<(u64, u64)> {
        let mut counters = [0; 10];
        counters[0] = size_of_val(&counters) as u64;
        // SAFETY: the array has the layout of the start of `DistCounters`, and says its size.
        check(unsafe { dist_worker_counters(self.handle, &mut counters) })?;
        Ok((counters[9] - counters[8], counters[9]))
    }

    #[inline(always)]
    fn add(&self, node: Node, callback: Task) -> Result<u64> {
        const NO_COPY: u32 = 1;
        const PINNED: u32 = 1;
        let arg = node.token.map_or_else(Arg::default, |token| {
            let access = if token.needs_success { 2 } else { 1 };
            Arg { ptr: token.address, bytes: 1, access, flags: NO_COPY, ..Arg::default() }
        });
        let (worker_type, callable_id, flags, worker_index) = match node.kind {
            Kind::Chip(device) => (0, 0, PINNED, device),
            Kind::Thread | Kind::Event => (3, self.thread_callable, 0, 0),
        };
        let task = Task {
            size: size_of::<Task>(),
            worker_type,
            callable_id,
            args: &arg,
            num_args: node.token.is_some().into(),
            params: node.params.cast(),
            params_bytes: node.params.len(),
            flags,
            timeout_ms: node.timeout_ms,
            worker_index,
            ..callback
        };
        let mut id = 0;
        // SAFETY: the task names no memory but its parameters, which are live and are copied.
        check(unsafe {
            match node.kind {
                Kind::Event => dist_worker_submit_event(self.handle, &task, &mut id),
                _ => dist_worker_submit(self.handle, &task, &mut id),
            }
        })?;
        Ok(id)
    }

    #[inline]
    pub fn submit(&self, node: Node) -> Result<u64> {
        self.add(node, Task::default())
    }

    /// Submits `node`, and tells `listener` of its end on whichever thread ends it.
    pub fn submit_then<F: FnOnce(Failure<'_>) + Send + 'static>(
        &self,
        node: Node,
        listener: F,
    ) -> Result<u64> {
        let user = Box::into_raw(Box::new(listener));
        let callback = Task {
            on_complete: Some(on_end::<F>),
            on_complete_user: user.cast(),
            ..Task::default()
        };
        // SAFETY: a node that was refused has no callback, so the box is still ours.
        self.add(node, callback).inspect_err(|_| drop(unsafe { Box::from_raw(user) }))
    }

    /// Runs `action` in a callback, but never inside the callback that this is called from.
    pub fn soon(&self, action: impl FnOnce() + Send + 'static) {
        match self.submit_then(Node::new(Kind::Event, &[]), |_| action()) {
            Ok(id) => self.complete(id, true),
            Err(fault) => fault.log("a step of the device is lost"),
        }
    }

    /// Does nothing for an event that has ended.
    pub fn complete(&self, event: u64, is_success: bool) {
        let failure = if is_success { ptr::null() } else { c"its work failed".as_ptr() };

        // SAFETY: the worker is live, and the text is copied.
        unsafe { dist_worker_complete_event(self.handle, event, failure) };
    }

    pub fn cancel(&self, id: u64) {
        // SAFETY: the worker is live.
        unsafe { dist_worker_cancel(self.handle, id) };
    }

    /// Whether node `id` has ended, in whatever way, within `timeout_ms`; `None` is no limit.
    pub fn wait(&self, id: u64, timeout_ms: Option<u64>) -> Result<bool> {
        // SAFETY: the worker is live.
        let status = unsafe {
            match timeout_ms {
                Some(0) => dist_worker_poll(self.handle, id),
                _ => dist_worker_wait(self.handle, id, timeout_ms.unwrap_or(0)),
            }
        };
        check(if status == INVALID_ARGUMENT { status } else { 0 }).map(|()| status != NOT_READY)
    }

    /// Waits for all nodes. False if `timeout_ms`, unless it is 0, ran out.
    pub fn drain(&self, timeout_ms: u64) -> bool {
        // SAFETY: the worker is live.
        unsafe { dist_worker_drain_for(self.handle, timeout_ms) != NOT_READY }
    }

    /// Lets the engine forget failures, of which it keeps only so many. Lanes have their own record.
    pub fn forget_failures(&self) {
        if FAILURES.load(Relaxed) >= STREAM_DEPTH {
            // While another stream is busy, it is tried again only after further failures.
            FAILURES.store(if self.drain(1) { 0 } else { STREAM_DEPTH - 16 }, Relaxed);
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: the handle is null or live, and nothing else has it.
        unsafe { dist_worker_destroy(mem::take(&mut self.handle)) }
    }
}
