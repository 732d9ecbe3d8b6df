//! The calls of `distworker.h` that this library is built on, behind a safe type.

use std::ffi::{CString, c_void};
use std::ptr;

use sys::DistStatus::DIST_OK;
use sys::*;

use crate::report::require;

#[inline]
pub(crate) fn check(status: DistStatus, doing: &str) {
    require!(status == DIST_OK, "cannot {doing}: {}", last_error());
}

/// A started worker with threads only. Every failure is fatal.
pub(crate) struct Worker(Handle);

// SAFETY: every call of the C API is safe from any thread.
unsafe impl Send for Worker {}
// SAFETY: as above.
unsafe impl Sync for Worker {}

impl Worker {
    pub(crate) fn start(num_threads: u32, thread_stack_bytes: usize) -> Self {
        let config = DistWorkerConfig {
            num_threads,
            thread_stack_bytes,
            // Values come from `malloc`.
            arena_bytes: 1,
            // A caller's stack may be small, and its OpenMP settings are its own.
            flags: DistConfigFlags::DIST_CONFIG_NO_HELPING as u32,
            // A circuit does not expect the creation of a task to wait for another.
            window: limits::MAX_WINDOW,
            ..Default::default()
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
    pub(crate) unsafe fn submit<T>(
        &self,
        callable: i32,
        params: &[T],
        after: &[DistTaskId],
    ) -> DistTaskId {
        let task = DistTask {
            worker_type: DistWorkerType::DIST_WORKER_THREAD as i32,
            callable_id: callable,
            params: params.as_ptr().cast(),
            params_bytes: size_of_val(params),
            after: after.as_ptr(),
            num_after: after.len(),
            ..Default::default()
        };
        let mut id = 0;
        // SAFETY: the handle and the slices are live.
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
