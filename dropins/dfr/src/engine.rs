//! The calls of `distworker.h` that this library is built on, behind a safe type.

use std::ffi::{CString, c_void};
use std::ptr;

use sys::DistStatus::{DIST_OK, DIST_SERVED, DIST_TASK_FAILED};
use sys::*;

use crate::report::require;

const STACK_BYTES: usize = 128 << 20;

#[inline]
fn check(status: DistStatus, doing: &str) {
    require!(status == DIST_OK, "cannot {doing}: {}", last_error());
}

/// Every failure is fatal, unless a method says otherwise.
pub(crate) struct Worker(Handle);

// SAFETY: every call of the C API is safe from any thread.
unsafe impl Send for Worker {}
// SAFETY: as above.
unsafe impl Sync for Worker {}

impl Worker {
    /// A worker of threads only, on this host or, `on_ranks`, on each rank of MPI.
    pub(crate) fn new(num_threads: u32, on_ranks: bool) -> Self {
        let (level, mpi) =
            if on_ranks { (4, DistConfigFlags::DIST_CONFIG_MPI as u32) } else { (3, 0) };
        let config = DistWorkerConfig {
            level,
            num_threads,
            thread_stack_bytes: STACK_BYTES,
            // Values come from `malloc`.
            arena_bytes: 1,
            // A caller's stack may be small, and its OpenMP settings are its own.
            flags: DistConfigFlags::DIST_CONFIG_NO_HELPING as u32 | mpi,
            // A circuit does not expect the creation of a task to wait for another.
            window: limits::MAX_WINDOW,
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: the configuration points to nothing.
        check(unsafe { dist_worker_create(&config, &mut handle) }, "start");
        Self(handle)
    }

    /// Starts it. On any rank but the root, it serves until the root leaves, and then gives `None`.
    pub(crate) fn start(self, doing: &str) -> Option<Self> {
        // SAFETY: the handle is live.
        let status = unsafe { dist_worker_init(self.0) };
        (status != DIST_SERVED).then(|| check(status, doing)).map(|()| self)
    }

    /// # Safety
    /// The hooks are made for the tasks of the courier's callable.
    pub(crate) unsafe fn set_courier(&self, courier: &DistCourier) {
        // SAFETY: the handle is live, and the caller vouches for the rest.
        check(unsafe { dist_worker_set_courier(self.0, courier) }, "join the other ranks");
    }

    pub(crate) fn num_hosts(&self) -> u32 {
        let mut hosts = 0;
        // SAFETY: the handle is live.
        check(unsafe { dist_worker_num_hosts(self.0, &mut hosts) }, "reach the other ranks");
        hosts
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

    /// Submits `task` as a thread task, with these parameters.
    ///
    /// # Safety
    /// They are what its callable expects, and its arguments stay valid until it ends.
    #[inline]
    pub(crate) unsafe fn submit<T>(&self, params: &[T], task: DistTask) -> DistTaskId {
        let (worker_type, mut id) = (DistWorkerType::DIST_WORKER_THREAD as i32, 0);
        let (params, params_bytes) = (params.as_ptr().cast(), size_of_val(params));
        let task = DistTask { worker_type, params, params_bytes, ..task };
        // SAFETY: the handle is live, and the caller vouches for the rest.
        check(unsafe { dist_worker_submit(self.0, &task, &mut id) }, "create a task");
        id
    }

    pub(crate) fn open_event(&self) -> DistTaskId {
        let (event, mut id) = (DistTask::default(), 0);
        // SAFETY: the handle is live, and the event points to nothing.
        check(unsafe { dist_worker_submit_event(self.0, &event, &mut id) }, "end a circuit call");
        id
    }

    /// Has `on_complete` called once these tasks have ended.
    ///
    /// # Safety
    /// Any thread may call it once, with `on_complete_user`.
    pub(crate) unsafe fn call_after(
        &self,
        after: &[DistTaskId],
        on_complete: DistCompletionFn,
        on_complete_user: *mut c_void,
    ) {
        let (after, num_after, mut id) = (after.as_ptr(), after.len(), 0);
        let event =
            DistTask { after, num_after, on_complete, on_complete_user, ..Default::default() };
        // SAFETY: the handle and the slice are live, and the caller vouches for the rest.
        check(unsafe { dist_worker_submit_event(self.0, &event, &mut id) }, "create a task");
        self.complete_event(id);
    }

    pub(crate) fn complete_event(&self, event: DistTaskId) {
        // SAFETY: the handle is live.
        let status = unsafe { dist_worker_complete_event(self.0, event, ptr::null()) };
        check(status, "end a circuit call");
    }

    pub(crate) fn wait(&self, task: DistTaskId) {
        // SAFETY: the handle is live.
        check(unsafe { dist_worker_wait(self.0, task, 0) }, "await a future");
    }

    /// Waits for all tasks, and gives the cause if one has failed.
    pub(crate) fn drain_ranks(&self) -> Result<(), String> {
        // SAFETY: the handle is live.
        match unsafe { dist_worker_drain_for(self.0, 0) } {
            DIST_TASK_FAILED => return Err(last_error()),
            status => check(status, "reach the other ranks"),
        }
        Ok(())
    }

    /// Whether all tasks have ended within the time; 0 is no limit.
    pub(crate) fn drain(&self, timeout_ms: u64) -> bool {
        // SAFETY: the handle is live.
        unsafe { dist_worker_drain_for(self.0, timeout_ms) == DIST_OK }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: this is the handle's last use.
        unsafe { dist_worker_destroy(self.0) }
    }
}
