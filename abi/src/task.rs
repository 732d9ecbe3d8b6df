//! Tasks, events and jobs.

use std::ffi::{c_char, c_void};

use crate::{Arg, DistStatus};

/// Where a task runs.
#[repr(C)]
pub enum DistWorkerType {
    /// In the process that owns a device. At level 2 that is this process, on thread 0.
    DIST_WORKER_CHIP = 0,
    /// In a sub-worker process.
    DIST_WORKER_SUB = 1,
    /// On a thread of a worker of the level below, at levels 4 to 6. The function submits to that
    /// worker, which `dist_call_worker` gives, and the task ends when those tasks have.
    DIST_WORKER_DIST = 2,
    /// On a thread of this process.
    DIST_WORKER_THREAD = 3,
    /// No kind of worker: it lets the type hold the values of later versions.
    DIST_WORKER_MAX_ENUM = 0x7fffffff,
}

/// Bits of `DistTask.flags`.
#[repr(C)]
pub enum DistTaskFlags {
    /// The task runs on worker `worker_index` of its type; a group, on that one and the next ones.
    DIST_TASK_PINNED = 1,
    /// `args` is cut into `group_size` equal parts, and each member is given its own.
    DIST_TASK_SPLIT_ARGS = 2,
    /// When the task has ended, it is reported to `dist_worker_completions`.
    DIST_TASK_NOTIFY = 4,
    /// The task runs on host `host`; a `DIST_WORKER_DIST` task, in the child worker that has it.
    DIST_TASK_ON_HOST = 8,
    /// `on_complete` and `DIST_TASK_NOTIFY` do not wait for data to come home from other ranks or from
    /// devices. The task's buffers then stay in use until a wait, a poll or a drain has seen its end.
    DIST_TASK_LEAVE_DATA = 16,
    /// Where the call would wait for room in the window, it gives `DIST_NOT_READY` and changes
    /// nothing. That may also happen while one old task holds back the count of ended ones.
    DIST_TASK_NO_WAIT = 32,
    /// For a task that is being captured, and so cannot have `results`: in each launch, the first
    /// such task to ask for a result's memory gives the launch its result.
    DIST_TASK_LAUNCH_RESULT = 64,
    /// The function only queues work, behind that of the earlier tasks of its child. So it may be
    /// called while their tokens are pending, even if it needs their outputs: see
    /// `dist_call_finish_later`. If one of those fails, the task is cancelled, though it has run.
    DIST_TASK_STREAMED = 128,
}

/// Names a task or an event of one worker. Never 0, and in no particular order.
pub type DistTaskId = u64;

/// Runs once when a task has ended, however it ended, before any wait for it returns. `message` is
/// NULL on success and valid during the call. It runs on whichever thread ends the task, so it
/// must be quick. It may submit, poll, cancel, free and complete events; calls that would wait
/// for a task are refused.
pub type DistCompletionFn = Option<
    unsafe extern "C" fn(
        user: *mut c_void,
        task: DistTaskId,
        status: DistStatus,
        message: *const c_char,
    ),
>;

/// Tells the holder of an event to stop the work that it stands for. The rules are those of a
/// `DistCompletionFn`. It may complete the event.
pub type DistStopFn = Option<unsafe extern "C" fn(user: *mut c_void, event: DistTaskId)>;

/// cbindgen:ignore
#[repr(C)]
pub struct DistJob {
    opaque: [u8; 0],
}

/// cbindgen:ignore
#[repr(C)]
pub struct DistResult {
    opaque: [u8; 0],
}

/// A task to submit. Zero in a field means its default. Nothing here is kept after the call.
#[repr(C)]
pub struct DistTask {
    /// `sizeof(DistTask)`.
    pub size: usize,
    /// A `DistWorkerType`.
    pub worker_type: i32,
    /// What `dist_worker_register` gave.
    pub callable_id: i32,
    /// The bytes that the task uses. Written to only where a new buffer is asked for.
    pub args: *mut Arg,
    /// The length of `args`.
    pub num_args: usize,
    /// Plain values for the function. They are copied.
    pub params: *const c_void,
    /// The length of `params`.
    pub params_bytes: usize,
    /// The task runs on this many workers at once, and is one node of the graph. If a member fails,
    /// the others are asked to stop, and those in children are killed 100 ms later.
    pub group_size: u32,
    /// `DistTaskFlags`, or-ed together.
    pub flags: u32,
    /// The task fails with `DIST_TIMEOUT` if it runs longer than this. A child is then killed and
    /// replaced; a thread is asked to stop.
    pub timeout_ms: u64,
    /// Tasks and events to follow, besides those that the arguments imply. If one of them fails,
    /// or has failed however long ago, this task is cancelled.
    pub after: *const DistTaskId,
    /// The length of `after`.
    pub num_after: usize,
    /// With `DIST_TASK_PINNED`, the worker to run on: a sub worker, a thread, or a place in
    /// `device_ids`.
    pub worker_index: u32,
    /// Among ready tasks, higher goes first. It may be negative.
    pub priority: i32,
    /// How often to run the task again after a failure, a death or a timeout. Only for tasks that
    /// read no byte that they write.
    pub max_retries: u32,
    /// With `DIST_TASK_ON_HOST`, the host to run on, counted from the worker's first. A task that
    /// is only `DIST_TASK_PINNED` runs on the first.
    pub host: u32,
    /// Runs when the task has ended.
    pub on_complete: DistCompletionFn,
    /// Passed to `on_complete`.
    pub on_complete_user: *mut c_void,
    /// NULL, or room for one handle for each member. Before the task can start, each gets a new
    /// result, which the caller owns and the member fills with `dist_call_result_alloc`. They are
    /// NULL after a failure. Each takes one of the task's `DIST_MAX_ARGS`.
    pub results: *mut *mut DistResult,
    /// The job that it joins, or NULL. A nested task belongs to its parent's job anyway.
    pub job: *mut DistJob,
}

/// The end of a task that had `DIST_TASK_NOTIFY`.
#[repr(C)]
pub struct DistCompletion {
    /// The task.
    pub task: DistTaskId,
    /// How it ended. Until the next drain, `dist_worker_poll` gives the cause in words.
    pub status: DistStatus,
    /// Zero.
    pub reserved: u32,
}

/// How to make a job. Zero in a field means its default.
#[repr(C)]
pub struct DistJobConfig {
    /// `sizeof(DistJobConfig)`.
    pub size: usize,
    /// What errors call the job, in at most `DIST_MAX_NAME_BYTES`. It is copied. Default: none.
    pub name: *const c_char,
}
