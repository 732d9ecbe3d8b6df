//! What a running task may ask of its `DistCall`.

use std::ffi::c_char;

use super::boundary::optional_text;
use crate::Call;

/// Gives the text of the failure that the task is about to report, and returns 1, so that a task
/// can end with `return dist_call_fail(call, "why");`. The first text stands, and it is dropped
/// if the task returns 0. `message` is copied, up to `DIST_MAX_MESSAGE_BYTES`. Any thread may call
/// this while the task runs. NULL for either argument gives no text.
#[unsafe(no_mangle)]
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
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_call_should_stop(call: *const Call) -> bool {
    // SAFETY: the caller passes null or a live pointer.
    unsafe { call.as_ref() }.is_some_and(Call::should_stop)
}
