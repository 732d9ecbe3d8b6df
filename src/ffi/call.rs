//! What a running task may ask of its `DistCall`.

use std::ffi::c_char;

use super::boundary::optional_text;
use crate::engine::Worker;
use crate::{Call, WorkerType};

/// Gives the text of the failure that the task is about to report, and returns 1, so that a task
/// can end with `return dist_call_fail(call, "why");`. The first text stands, and it is dropped
/// if the task returns 0. `message` is copied, up to `DIST_MAX_MESSAGE_BYTES`. Any thread may call
/// this while the task runs. NULL for either argument gives no text.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_call_fail(call: *const Call, message: *const c_char) -> i32 {
    // SAFETY: the caller passes null or live pointers.
    if let (Some(call), Some(message)) = unsafe { (call.as_ref(), optional_text(message)) } {
        call.set_failure(message.to_bytes());
    }
    1
}

/// Whether the task has been cancelled, has timed out or has lost a member of its group, and
/// should return. What it then returns does not matter. Cheap enough for an inner loop. Any thread
/// may call this while the task runs. False for NULL.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_call_should_stop(call: *const Call) -> bool {
    // SAFETY: the caller passes null or a live pointer.
    unsafe { call.as_ref() }.is_some_and(Call::should_stop)
}

/// The worker that runs a thread task or a `DIST_WORKER_DIST` task, to submit nested tasks to. It
/// is borrowed, for this thread and until the function returns. NULL for NULL, for a chip or sub
/// task, and on another thread.
///
/// Inside such a task, the handle of any worker above stands for this one too.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_call_worker(call: *const Call) -> *mut Worker {
    let nests = |call: &&Call| call.worker_type >= WorkerType::Dist as i32;
    // SAFETY: the caller passes null or a live pointer.
    let worker = unsafe { call.as_ref() }.filter(nests).and_then(|_| Worker::current());
    worker.map_or(std::ptr::null_mut(), |worker| std::ptr::from_ref(worker).cast_mut())
}
