//! The part of `distworker.h` that this library uses. A struct may end early: its `size` says so.

use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr;

use crate::report::fatal;

/// `DIST_MAX_AFTER`
pub(crate) const MAX_AFTER: usize = 1 << 20;
/// `DIST_MAX_PARAMS_BYTES`
pub(crate) const MAX_PARAMS_BYTES: usize = 65536;
/// `DIST_MAX_NAME_BYTES`
pub(crate) const MAX_NAME_BYTES: usize = 1024;
/// `DIST_MAX_WORKERS`
pub(crate) const MAX_THREADS: u32 = 1024;
const MAX_WINDOW: u32 = 1 << 22;
const NO_HELPING: u32 = 1;
const THREAD: i32 = 3;

/// `DistTaskId`
pub(crate) type TaskId = u64;
/// `DistTaskFn`
pub(crate) type TaskFn = unsafe extern "C" fn(*const Call) -> i32;

/// `DistWorkerConfig`
#[derive(Default)]
#[repr(C)]
struct Config {
    size: usize,
    level: i32,
    num_threads: u32,
    num_sub_workers: u32,
    device_ids: *const i32,
    num_devices: usize,
    platform: *const c_char,
    arena_bytes: usize,
    staging_bytes: usize,
    flags: u32,
    window: u32,
    init_timeout_ms: u64,
    grace_ms: u64,
    stall_ms: u64,
    max_tasks_per_child: u64,
    thread_stack_bytes: usize,
}

/// `DistTask`
#[derive(Default)]
#[repr(C)]
struct Task {
    size: usize,
    worker_type: i32,
    callable_id: i32,
    args: *mut c_void,
    num_args: usize,
    params: *const c_void,
    params_bytes: usize,
    group_size: u32,
    flags: u32,
    timeout_ms: u64,
    after: *const TaskId,
    num_after: usize,
    worker_index: u32,
    priority: i32,
    max_retries: u64,
    on_complete: *const c_void,
    on_complete_user: *mut c_void,
}

/// `DistCall`
#[repr(C)]
pub(crate) struct Call {
    size: usize,
    args: *const c_void,
    num_args: usize,
    pub(crate) params: *const c_void,
    params_bytes: usize,
    pub(crate) user: *mut c_void,
    rank: u32,
    group_size: u32,
    device_id: i32,
    worker_type: i32,
    pub(crate) worker_index: u32,
}

type Handle = *mut c_void;

unsafe extern "C" {
    fn dist_worker_create(config: &Config, out: &mut Handle) -> i32;
    fn dist_worker_init(worker: Handle) -> i32;
    fn dist_worker_destroy(worker: Handle);
    fn dist_worker_register(
        worker: Handle,
        name: *const c_char,
        function: TaskFn,
        user: *const c_void,
        out: &mut i32,
    ) -> i32;
    fn dist_worker_submit(worker: Handle, task: &Task, out: &mut TaskId) -> i32;
    fn dist_worker_submit_event(worker: Handle, event: &Task, out: &mut TaskId) -> i32;
    fn dist_worker_complete_event(worker: Handle, event: TaskId, failure: *const c_char) -> i32;
    fn dist_worker_wait(worker: Handle, task: TaskId, timeout_ms: u64) -> i32;
    fn dist_worker_drain_for(worker: Handle, timeout_ms: u64) -> i32;
    safe fn dist_last_error() -> *const c_char;
}

#[inline]
fn check(status: i32, doing: &str) {
    if status != 0 {
        // SAFETY: the text is valid until this thread's next call.
        let cause = unsafe { CStr::from_ptr(dist_last_error()) };
        fatal!("cannot {doing}: {}", cause.to_string_lossy());
    }
}

/// A started worker with threads only. Every failure is fatal.
pub(crate) struct Worker(Handle);

// SAFETY: every call of the C API is safe from any thread.
unsafe impl Send for Worker {}
// SAFETY: as above.
unsafe impl Sync for Worker {}

impl Worker {
    pub(crate) fn start(num_threads: u32, thread_stack_bytes: usize) -> Self {
        let config = Config {
            size: size_of::<Config>(),
            num_threads,
            thread_stack_bytes,
            // Values come from `malloc`.
            arena_bytes: 1,
            // A caller's stack may be small, and its OpenMP settings are its own.
            flags: NO_HELPING,
            // A circuit does not expect the creation of a task to wait for another.
            window: MAX_WINDOW,
            ..Config::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the configuration points to nothing, and `handle` is set before it is used.
        unsafe {
            check(dist_worker_create(&config, &mut handle), "start");
            check(dist_worker_init(handle), "start");
        }
        Self(handle)
    }

    /// # Safety
    /// Any thread may call `function`, with `user`, while the worker lives.
    pub(crate) unsafe fn register(&self, name: &str, function: TaskFn, user: *const c_void) -> i32 {
        let (name, mut id) = (CString::new(name).unwrap_or_default(), 0);
        // SAFETY: the handle is live, and the caller vouches for the rest.
        let status =
            unsafe { dist_worker_register(self.0, name.as_ptr(), function, user, &mut id) };
        check(status, "register a work function");
        id
    }

    /// # Safety
    /// `params` are what the callable expects.
    #[inline]
    pub(crate) unsafe fn submit<T>(&self, callable: i32, params: &[T], after: &[TaskId]) -> TaskId {
        let task = Task {
            size: size_of::<Task>(),
            worker_type: THREAD,
            callable_id: callable,
            params: params.as_ptr().cast(),
            params_bytes: size_of_val(params),
            after: after.as_ptr(),
            num_after: after.len(),
            ..Task::default()
        };
        let mut id = 0;
        // SAFETY: the handle and the slices are live.
        check(unsafe { dist_worker_submit(self.0, &task, &mut id) }, "create a task");
        id
    }

    pub(crate) fn open_event(&self) -> TaskId {
        let (event, mut id) = (Task { size: size_of::<Task>(), ..Task::default() }, 0);
        // SAFETY: the handle is live, and the event points to nothing.
        check(unsafe { dist_worker_submit_event(self.0, &event, &mut id) }, "end a circuit call");
        id
    }

    pub(crate) fn complete_event(&self, event: TaskId) {
        // SAFETY: the handle is live.
        let status = unsafe { dist_worker_complete_event(self.0, event, ptr::null()) };
        check(status, "end a circuit call");
    }

    pub(crate) fn wait(&self, task: TaskId) {
        // SAFETY: the handle is live.
        check(unsafe { dist_worker_wait(self.0, task, 0) }, "await a future");
    }

    /// Whether all tasks have ended within the time; 0 is no limit.
    pub(crate) fn drain(&self, timeout_ms: u64) -> bool {
        // SAFETY: the handle is live.
        unsafe { dist_worker_drain_for(self.0, timeout_ms) == 0 }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        unsafe { dist_worker_destroy(self.0) }
    }
}
