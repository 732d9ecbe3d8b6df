//! The task that this thread is running.

use std::cell::Cell;
use std::ptr;

use pyo3::prelude::*;
use sys::Call;
use sys::DistWorkerType::{DIST_WORKER_DIST, DIST_WORKER_THREAD};

#[derive(Clone, Copy)]
pub struct Frame {
    /// Null outside a task.
    pub call: *const Call,
    /// The topmost worker, which every Python callable is registered with as its `user`. It is 0 in
    /// a spawned child.
    pub worker: usize,
    /// The level of the worker that a Python function on a thread submits nested tasks to.
    pub level: Option<i32>,
    pub has_nested_tasks: bool,
    /// Whether the task's function is running, and has not called `finish_later`.
    pub may_finish_later: bool,
}

const OUTSIDE: Frame = Frame {
    call: ptr::null(),
    worker: 0,
    level: None,
    has_nested_tasks: false,
    may_finish_later: false,
};

thread_local! {
    static FRAME: Cell<Frame> = const { Cell::new(OUTSIDE) };
}

#[inline]
pub fn frame() -> Frame {
    FRAME.get()
}

pub fn is_in_task() -> bool {
    !frame().call.is_null()
}

pub fn note_nested_task() {
    FRAME.set(Frame { has_nested_tasks: true, ..frame() });
}

#[inline]
pub fn set_may_finish_later(may_finish_later: bool) {
    FRAME.set(Frame { may_finish_later, ..frame() });
}

pub fn is_on_thread(call: &Call) -> bool {
    [DIST_WORKER_THREAD as i32, DIST_WORKER_DIST as i32].contains(&call.worker_type)
}

/// Runs `work` as the task of `call`. Tasks nest on a thread that waits.
pub fn enter<T>(call: &Call, level: Option<i32>, work: impl FnOnce() -> T) -> T {
    struct Leave(Frame);
    impl Drop for Leave {
        fn drop(&mut self) {
            FRAME.set(self.0);
        }
    }
    let _leave = Leave(FRAME.replace(Frame { call, worker: call.user.addr(), level, ..OUTSIDE }));
    work()
}

/// The fields of `TaskContext`, and whether the task should stop. None outside a task.
#[pyfunction]
pub fn describe_call() -> Option<(i32, u32, i32, u32, u32, u32, bool)> {
    // SAFETY: the call is live while its frame is the current one.
    let (call, should_stop) =
        unsafe { (frame().call.as_ref()?, sys::dist_call_should_stop(frame().call)) };
    let Call { worker_type, worker_index, device_id, rank, group_size, host, .. } = *call;
    Some((worker_type, worker_index, device_id, rank, group_size, host, should_stop))
}

/// The handle of the topmost worker, and the level of the one that runs this thread's task. None in
/// a child, and outside a task.
#[pyfunction]
pub fn running_worker() -> Option<(usize, i32)> {
    Some((frame().worker, frame().level?))
}
