//! Another library's function as a task of a stream: the seam by which `libhccl.so` queues its
//! collectives. The comments on the public items become `distworker/cpu_stream.h`.

use std::ffi::{CStr, c_char, c_void};
use std::mem::offset_of;
use std::sync::Mutex;

use super::args::In;
use super::{guard, guard_named, last_error};
use crate::error::{Error, Result, ensure, error};
use crate::host_task::{Body, HostTask, Run};
use crate::memory::Span;
use crate::runtime::runtime;
use crate::{lock, thread};

/// One run of a task. It is valid until the task's function returns.
pub struct DistCpuRun {
    run: Run,
    reason: Mutex<Option<String>>,
}

/// A host function to run as a task of a stream. One from a newer header works if its new fields are
/// zero.
#[repr(C)]
pub struct DistCpuTask {
    /// `sizeof(DistCpuTask)`.
    pub size: usize,
    /// For errors and profiles. It is copied.
    pub name: In<c_char>,
    /// Does the work, and returns 0 or the code that synchronising the stream is to give. It runs
    /// in this process, on a thread that serves only this stream, so it may block; but it must
    /// return soon after `dist_cpu_run_should_stop`, and must not use streams. In a model it runs
    /// each time that it is reached.
    pub run: Option<unsafe extern "C" fn(user: *mut c_void, run: *const DistCpuRun) -> i32>,
    /// Called once, on any thread, when `run` will not be called again. It must not wait or use
    /// streams. May be NULL.
    pub release: Option<unsafe extern "C" fn(user: *mut c_void)>,
    /// Passed to each of its functions.
    pub user: *mut c_void,
    /// Called, on any thread, in the place of a run that a stream has dropped because it had failed or
    /// was stopped. It must not wait or use streams. May be NULL.
    pub dropped: Option<unsafe extern "C" fn(user: *mut c_void)>,
}

/// A task that has been queued, and has yet to be released.
struct Queued(DistCpuTask);

// SAFETY: whoever queues a task lets any thread call its functions.
unsafe impl Send for Queued {}
// SAFETY: as above.
unsafe impl Sync for Queued {}

impl Body for Queued {
    fn run(&self, run: Run) -> Result<()> {
        let run = DistCpuRun { run, reason: Mutex::default() };
        // SAFETY: the task's owner vouched for it.
        let code = self.0.run.map_or(0, |function| unsafe { function(self.0.user, &run) });
        let reason = || lock(&run.reason).take().unwrap_or_else(|| format!("it returned {code}"));
        if code == 0 { Ok(()) } else { Err(Error { code, reason: reason().into() }) }
    }

    fn dropped(&self) {
        // SAFETY: the task's owner vouched for it.
        self.0.dropped.inspect(|function| unsafe { function(self.0.user) });
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        if let Some(release) = self.0.release {
            // SAFETY: its owner vouched for it, and nothing can run the task any more.
            thread::in_callback(|| unsafe { release(self.0.user) });
        }
    }
}

/// Adds `task` to `stream`, or records it if the stream is bound to a model. NULL is the default
/// stream of this thread's context. Returns 0 or an `ACL_ERROR_RT_` code. Unless `task` itself is
/// refused, with `ACL_ERROR_RT_PARAM_INVALID`, its `release` is called whatever the result.
#[unsafe(no_mangle)]
pub extern "C" fn dist_cpu_stream_enqueue(stream: *mut c_void, task: In<DistCpuTask>) -> i32 {
    guard(|| {
        let size: usize = task.cast().read("the task")?;
        let (oldest, known) = (offset_of!(DistCpuTask, dropped), size_of::<DistCpuTask>());
        let is_known = size == oldest || (known..=4096).contains(&size);
        ensure!(is_known, PARAM_INVALID, "the task's size is {size}");
        let mut bytes: Vec<u8> = task.cast().read_all(size, "the task")?;
        let is_unused = bytes.iter().skip(known).all(|&byte| byte == 0);
        ensure!(is_unused, PARAM_INVALID, "the task sets a field from a newer header");
        bytes.resize(known, 0);
        // SAFETY: these are the caller's fields, and zero is a value of every other.
        let task = unsafe { bytes.as_ptr().cast::<DistCpuTask>().read_unaligned() };
        task.run.ok_or_else(|| error!(PARAM_INVALID, "the task's function is null"))?;
        let name = task.name.text("the task's name")?.to_string_lossy().into_owned();
        let task = HostTask::with_body(name, Vec::new(), Queued(task));
        runtime().stream(stream)?.run_on_host(task)
    }) as i32
}

/// Returns 0 if `bytes` at `address` lie in one live allocation of the device, or if they are host
/// memory and `may_be_host`; otherwise `ACL_ERROR_RT_PARAM_INVALID`.
#[unsafe(no_mangle)]
pub extern "C" fn dist_cpu_check_memory(
    address: *const c_void,
    bytes: usize,
    may_be_host: bool,
) -> i32 {
    let check = if may_be_host { Span::anywhere } else { Span::on_device };
    guard(|| check(address.addr(), bytes, "the buffer").map(drop)) as i32
}

/// Whether the task should return, because its stream is being destroyed or its model has failed.
/// Cheap enough for an inner loop.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_cpu_run_should_stop(run: *const DistCpuRun) -> bool {
    // SAFETY: the caller passes null or a live run.
    unsafe { run.as_ref().is_some_and(|run| run.run.should_stop()) }
}

/// Gives the reason for the code that the task is about to return. It is copied.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_cpu_run_explain(run: *const DistCpuRun, reason: *const c_char) {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        if let Some(run) = run.as_ref().filter(|_| !reason.is_null()) {
            *lock(&run.reason) = Some(CStr::from_ptr(reason).to_string_lossy().into_owned());
        }
    }
}

/// The reason for the last error that a call of the CPU device gave on this thread; empty if there
/// was none. Never NULL, and valid until the next.
#[unsafe(no_mangle)]
pub extern "C" fn dist_cpu_last_error() -> *const c_char {
    last_error()
}

/// Makes `reason` this thread's last error, and logs it with the name `call` and `code`, as the
/// device does for its own calls. Returns `code`.
#[unsafe(no_mangle)]
pub extern "C" fn dist_cpu_report(call: In<c_char>, code: i32, reason: In<c_char>) -> i32 {
    let [call, reason] = [&call, &reason].map(|it| it.text("a text").unwrap_or(c"?"));
    let error = Error { code, reason: reason.to_string_lossy().into() };
    let call = call.to_string_lossy();
    guard_named(|| &call, || Err(error)) as i32
}
