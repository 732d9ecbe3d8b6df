//! The structs and constants of the C API. Enums arrive from C as integers and are checked.
//! `dropins/sys` compiles this file too, so it names nothing else of this crate than `Arg`.

#![allow(non_camel_case_types, dead_code, reason = "C names, some used only from C")]

use std::ffi::{c_char, c_void};

use crate::Arg;

/// The result of a call, or of a task. Later versions may add values.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DistStatus {
    /// Success.
    DIST_OK = 0,
    /// A bad value, a call in the wrong order or place, or a limit passed. Nothing has changed.
    DIST_INVALID_ARGUMENT = 1,
    /// The arena, the staging pool or the address space has no room.
    DIST_OUT_OF_MEMORY = 2,
    /// A task's function returned non-zero, or an event was completed with a failure.
    DIST_TASK_FAILED = 3,
    /// A child process died, or could not start.
    DIST_WORKER_DIED = 4,
    /// The task, or the start of a child, ran too long.
    DIST_TIMEOUT = 5,
    /// The task was cancelled, or needed the output of one that failed.
    DIST_CANCELLED = 6,
    /// A wait ran out. The task goes on.
    DIST_NOT_READY = 7,
    /// The operating system refused something.
    DIST_SYSTEM_ERROR = 8,
    /// The request is valid, but this build cannot serve it.
    DIST_UNSUPPORTED = 9,
    /// A defect in the library.
    DIST_INTERNAL_ERROR = 10,
    /// A device has refused a call or reported a failure. `dist_device_last_fault` decodes it.
    DIST_DEVICE_ERROR = 11,
    /// No failure: `dist_worker_init` has served rank 0 until that was done. Destroy the worker.
    DIST_SERVED = 12,
    /// The task may have failed, but so long ago that its outcome is no longer known: more than
    /// `DIST_MAX_OUTCOME_AGE` later failures have been reported.
    DIST_EXPIRED = 13,
    /// The interrupt hook has ended a call that was blocked. Nothing has changed.
    DIST_INTERRUPTED = 14,
    /// No status: it lets the type hold the values of later versions.
    DIST_STATUS_MAX_ENUM = 0x7fffffff,
}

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

/// How a task uses an argument.
#[repr(C)]
pub enum DistAccess {
    /// It reads the bytes.
    DIST_IN = 0,
    /// It writes them, and reads none first. Those that it leaves unwritten keep their values, but
    /// between MPI ranks they may have an earlier value of the same buffer, or zero.
    DIST_OUT = 1,
    /// It reads and writes them.
    DIST_INOUT = 2,
}

/// Bits of `DistArg.flags`.
#[repr(C)]
pub enum DistArgFlags {
    /// The argument orders tasks but is never read or staged: a device pointer, a token, or the
    /// caller's own shared memory.
    DIST_ARG_NO_COPY = 1,
    /// `ptr` is a `DistResult`, and all other fields are zero. The task follows the one that returns
    /// it, and is cancelled unless that succeeds, or has succeeded. Its function is given the
    /// result's bytes as an ordinary `DIST_IN` argument. The caller may release the result at once.
    DIST_ARG_RESULT = 2,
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
    /// `on_complete` and `DIST_TASK_NOTIFY` do not wait for data to come home from other ranks. The
    /// task's buffers then stay in use until a wait, a poll or a drain has seen its end.
    DIST_TASK_LEAVE_DATA = 16,
    /// Where the call would wait for room in the window, it gives `DIST_NOT_READY` and changes
    /// nothing. That may also happen while one old task holds back the count of ended ones.
    DIST_TASK_NO_WAIT = 32,
    /// For a task that is being captured, and so cannot have `results`: in each launch, the first
    /// such task to ask for a result's memory gives the launch its result.
    DIST_TASK_LAUNCH_RESULT = 64,
}

/// Bits of `DistWorkerConfig.flags`.
#[repr(C)]
pub enum DistConfigFlags {
    /// A caller never runs a task, not even in an untimed wait or at a full window.
    DIST_CONFIG_NO_HELPING = 1,
    /// Children come from a fresh program, not from a fork of this one. For hosts that have
    /// threads. Their callables must be exported by a shared library.
    DIST_CONFIG_SPAWN = 2,
    /// A task in a child fails if it writes arena or staged bytes that it did not declare as
    /// written. Slow: for debugging. `DISTWORKER_CHECK_WRITES=1` in the environment does the same.
    DIST_CONFIG_CHECK_WRITES = 4,
    /// The hosts are the ranks of `mpi_comm`, however this process was started.
    DIST_CONFIG_MPI = 8,
    /// In place of returning `DIST_SERVED`, `dist_worker_init` calls `exit(0)`.
    DIST_CONFIG_EXIT_WHEN_SERVED = 16,
}

/// What the caller does with a buffer between tasks.
#[repr(C)]
pub enum DistResidence {
    /// It may read and write it. A wait brings it home, and drops the copies on other hosts.
    DIST_RESIDENCE_HOME = 0,
    /// It only reads it. A wait brings it home, and the copies stay.
    DIST_RESIDENCE_CONSTANT = 1,
    /// It leaves it to the tasks. A wait moves nothing.
    DIST_RESIDENCE_RESIDENT = 2,
}

/// How much a log sink is told.
#[repr(C)]
pub enum DistLogLevel {
    /// Something was lost.
    DIST_LOG_ERROR = 1,
    /// Also what may be a mistake: a child's death, a stall, a fork beside threads.
    DIST_LOG_WARN = 2,
    /// Also the starts and stops of workers.
    DIST_LOG_INFO = 3,
    /// Also each failed task.
    DIST_LOG_DEBUG = 4,
    /// No level: it lets the type hold the values of later versions.
    DIST_LOG_MAX_ENUM = 0x7fffffff,
}

/// The forms in which a trace is written.
#[repr(C)]
pub enum DistTraceFormat {
    /// Chrome trace JSON, for Perfetto: a lane per worker, and an arrow per dependency.
    DIST_TRACE_CHROME = 0,
    /// The task graph, for Graphviz.
    DIST_TRACE_DOT = 1,
    /// A page of text: the critical path, time by callable, and each worker's idle share.
    DIST_TRACE_SUMMARY = 2,
}

/// Names a task or an event of one worker. Never 0, and in no particular order.
pub type DistTaskId = u64;

/// Runs around a fork, with the `fork_user` of the configuration.
pub type DistForkFn = Option<unsafe extern "C" fn(user: *mut c_void)>;

/// Is told of a task or an event that has failed, died or timed out, with the parameters that it
/// was submitted with. The rules are those of a `DistCompletionFn`.
pub type DistFailureFn = Option<
    unsafe extern "C" fn(
        user: *mut c_void,
        task: DistTaskId,
        status: DistStatus,
        message: *const c_char,
        params: *const c_void,
        params_bytes: usize,
    ),
>;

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

/// Takes one line of the log, valid during the call. Any thread may call it, several at once. It
/// must not call this library.
pub type DistLogFn =
    Option<unsafe extern "C" fn(user: *mut c_void, level: i32, message: *const c_char)>;

/// Takes a whole text, of `bytes` bytes and then a NUL, valid during the call.
pub type DistTextFn =
    Option<unsafe extern "C" fn(user: *mut c_void, text: *const c_char, bytes: usize)>;

/// Takes `bytes` bytes of any alignment, valid during the call.
pub type DistBytesFn =
    Option<unsafe extern "C" fn(user: *mut c_void, data: *const c_void, bytes: usize)>;

/// Calls `put(sink, data, bytes)` for each parcel of the task that has these parameters.
pub type DistPackFn = Option<
    unsafe extern "C" fn(
        user: *mut c_void,
        params: *const c_void,
        params_bytes: usize,
        put: DistBytesFn,
        sink: *mut c_void,
    ),
>;

/// Brings back from other ranks what tasks leave outside their arguments.
#[repr(C)]
pub struct DistCourier {
    /// `sizeof(DistCourier)`.
    pub size: usize,
    /// It serves the tasks of this callable, and of later names for the same function and `user`.
    pub callable_id: i32,
    /// Zero.
    pub reserved: u32,
    /// Is called on the rank where such a task has ended.
    pub pack: DistPackFn,
    /// Is given each parcel, on the submitter's rank.
    pub unpack: DistBytesFn,
    /// Passed to both.
    pub user: *mut c_void,
}

/// A PTO host runtime, file by file.
#[repr(C)]
pub struct DistPtoFiles {
    /// `sizeof(DistPtoFiles)`.
    pub size: usize,
    /// `libhost_runtime.so`.
    pub host: *const c_char,
    /// `libaicpu_kernel.so`.
    pub aicpu: *const c_char,
    /// `libaicore_kernel.so`, or on hardware `aicore_kernel.o`.
    pub aicore: *const c_char,
    /// `libcpu_sim_context.so`; NULL on hardware.
    pub sim_context: *const c_char,
}

/// How to make a worker. Zero in a field means its default.
#[repr(C)]
pub struct DistWorkerConfig {
    /// `sizeof(DistWorkerConfig)`.
    pub size: usize,
    /// 2: this process is one chip. 3, the default: one host, with a process per chip. 4 to 6: many
    /// hosts, to each of which the settings of level 3 apply.
    pub level: i32,
    /// The most thread tasks that run at once, a helping caller's included. Default: the CPUs
    /// that this process may use.
    pub num_threads: u32,
    /// The number of sub-worker processes.
    pub num_sub_workers: u32,
    /// One distinct device per chip. NULL means 0 to `num_devices` - 1.
    pub device_ids: *const i32,
    /// The number of chips; at most 1 at level 2.
    pub num_devices: usize,
    /// What runs a chip's PTO callables: `"cpu"`, the default, which needs no install; or the host
    /// runtime of `"a2a3"`, `"a2a3sim"`, `"a5"` or `"a5sim"`, which `dist_worker_init` looks for.
    pub platform: *const c_char,
    /// The size of the arena. Its pages are committed on use. Default: the machine's memory, or
    /// what limits allow.
    pub arena_bytes: usize,
    /// The size of the pool for copies of other memory. The default is found in the same way.
    pub staging_bytes: usize,
    /// `DistConfigFlags`, or-ed together.
    pub flags: u32,
    /// The most unfinished tasks before `dist_worker_submit` helps or waits. Default: 16384.
    pub window: u32,
    /// How long a child may take to start. Default: 60000.
    pub init_timeout_ms: u64,
    /// How long `dist_worker_destroy` lets work go on, and how long a child may stay stopped by a
    /// signal before it is replaced. Default: 2000.
    pub grace_ms: u64,
    /// If tasks are unfinished and none ends for this long, a dump is logged. Default: never.
    pub stall_ms: u64,
    /// A child is replaced after this many tasks. Default: never.
    pub max_tasks_per_child: u64,
    /// The stack of each thread that runs tasks. Default: 8 MiB.
    pub thread_stack_bytes: usize,
    /// The `distworker-child` program, for `DIST_CONFIG_SPAWN`. Default: `DISTWORKER_CHILD` in the
    /// environment, or the one installed with this library.
    pub child_program: *const c_char,
    /// Runs before each fork, in the process that forks: this one, or the template of the children.
    pub before_fork: DistForkFn,
    /// Runs after each fork, in the process that forked.
    pub after_fork_parent: DistForkFn,
    /// Runs after each fork, in the new process.
    pub after_fork_child: DistForkFn,
    /// Passed to those three.
    pub fork_user: *mut c_void,
    /// The first arguments of `child_program`, and then NULL. See `dist_child_main`.
    pub child_arguments: *const *const c_char,
    /// The PTO runtime of the chips. Default: `"host_build_graph"`, the only one of platform `cpu`.
    pub runtime: *const c_char,
    /// For a PTO platform, the root of a built simpler, which has `build/lib`. Default:
    /// `DISTWORKER_PTO_ROOT` in the environment.
    pub pto_root: *const c_char,
    /// A PTO host runtime to use in place of the platform's.
    pub pto_files: *const DistPtoFiles,
    /// From level 4 on, this many hosts are processes on this machine. Default: the hosts are the
    /// ranks of MPI if `mpirun` or `srun` has started this process, and otherwise there is one.
    pub num_hosts: u32,
    /// At levels 5 and 6, the hosts of each level 4 worker. Default: a balanced tree.
    pub pod_size: u32,
    /// At level 6, the pods of each level 5 worker. Default: a balanced tree.
    pub supernode_size: u32,
    /// With `DIST_CONFIG_MPI`, what `MPI_Comm_c2f` gives for an intracommunicator; 0 is the world.
    /// `dist_worker_init` duplicates it.
    pub mpi_comm: i32,
    /// How long a rank may be silent before the job is given up. Default: 30000.
    pub host_timeout_ms: u64,
    /// The most memory that a rank gives to copies of the caller's buffers, in blocks of 64 KiB.
    /// Default: half of its machine's.
    pub copy_bytes: usize,
    /// The shared memory for the results of tasks. Its pages are committed on use. Default: the
    /// machine's memory, or less where address space or the size of a file is limited.
    pub result_bytes: usize,
}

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

/// New parameter bytes for one launch of a graph.
#[repr(C)]
pub struct DistParamUpdate {
    /// The id that the task was given when it was captured; 0 for every task whose parameters
    /// reach to `offset + bytes`.
    pub task: DistTaskId,
    /// Where in the task's parameters the new bytes go.
    pub offset: usize,
    /// The new bytes. They are copied.
    pub data: *const c_void,
    /// The length of `data`.
    pub bytes: usize,
}

/// What a worker has done. While tasks run, the fields are not all from the same instant.
#[repr(C)]
pub struct DistCounters {
    /// `sizeof(DistCounters)`, set by the caller.
    pub size: usize,
    /// Tasks, events and launches submitted, nested and replayed tasks included.
    pub submitted: u64,
    /// Workers that are running a task now.
    pub running: u64,
    /// Those submitted that have succeeded.
    pub succeeded: u64,
    /// Those that have failed, died or timed out.
    pub failed: u64,
    /// Those that were cancelled.
    pub cancelled: u64,
    /// Further attempts made under `max_retries`.
    pub retried: u64,
    /// Children started in the place of others.
    pub respawned: u64,
    /// The bytes of the arena that are allocated, each buffer rounded up to 64.
    pub arena_in_use: u64,
    /// The size of the arena.
    pub arena_bytes: u64,
    /// The bytes of the staging pool that hold copies now.
    pub staging_in_use: u64,
    /// The results that have not been freed.
    pub results: u64,
    /// How much of `result_bytes` those of them take whose tasks have ended.
    pub result_bytes_in_use: u64,
}

/// What one host has done.
#[repr(C)]
pub struct DistHostInfo {
    /// `sizeof(DistHostInfo)`, set by the caller.
    pub size: usize,
    /// The name of its machine. Empty while the host is being replaced.
    pub name: [c_char; 68],
    /// Its process there.
    pub pid: i32,
    /// The tasks that have run on it, but for those nested in a task that ran there.
    pub tasks: u64,
    /// Its workers that are running a task now.
    pub running: u64,
    /// Processes started in the place of others.
    pub respawned: u64,
    /// The bytes of buffers that it has sent to other hosts.
    pub bytes_sent: u64,
    /// Those that it has received.
    pub bytes_received: u64,
    /// The memory that it gives to copies now.
    pub copy_bytes: u64,
}
