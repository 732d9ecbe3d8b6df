//! A worker's configuration, hooks and counters.

use std::ffi::{c_char, c_void};

use crate::{DistPtoFiles, DistStatus, DistTaskId};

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

/// Says whether a blocked call should give up. No lock is held, so it may use the worker.
pub type DistInterruptFn = Option<unsafe extern "C" fn(user: *mut c_void) -> bool>;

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
    /// The bytes of arguments that have been copied to the chips' devices.
    pub bytes_to_devices: u64,
    /// Those that have been copied from them.
    pub bytes_from_devices: u64,
    /// The number of those copies, in either direction.
    pub device_transfers: u64,
    /// How often device memory that held copies was freed to make room.
    pub device_evictions: u64,
    /// The memory that copies take on the devices now.
    pub device_bytes_in_use: u64,
}
