//! Every fixed limit. `docs/limits.md` explains them.

/// The most arguments of one task.
pub const MAX_ARGS: usize = 1024;
/// The most parameter bytes of one task.
pub const MAX_PARAMS_BYTES: usize = 65536;
/// The most task ids in one task's `after`.
pub const MAX_AFTER: usize = 1048576;
/// The most rows of one argument.
pub const MAX_ROWS: usize = 4294967295;
/// The most dimensions of a box.
pub const MAX_DIMS: usize = 8;
/// The most arguments of one loop.
pub const MAX_LOOP_ARGS: usize = 512;
/// The most reductions that one process registers.
pub const MAX_REDUCTIONS: usize = 65536;
/// The largest element of a registered reduction.
pub const MAX_REDUCTION_ELEMENT_BYTES: usize = 1048576;
/// The most retries of one task.
pub const MAX_RETRIES: u32 = 1000;
/// The largest window.
pub const MAX_WINDOW: u32 = 4194304;
/// The most unfinished tasks of one worker, nested and captured ones included.
pub const MAX_LIVE_TASKS: usize = 16777216;
/// The most results of one worker that have not been freed, if `result_bytes` is 32 GiB or more.
pub const MAX_LIVE_RESULTS: usize = 16777216;
/// The longest result that takes none of `result_bytes`, and so always has room.
pub const MAX_INLINE_RESULT_BYTES: usize = 96;
/// The most open scopes of one thread.
pub const MAX_SCOPE_DEPTH: usize = 1024;
/// The most tasks that enclose a nested task.
pub const MAX_NESTING_DEPTH: u32 = 1024;
/// The most threads, the most sub workers and the most chips of one worker.
pub const MAX_WORKERS: u32 = 1024;
/// The most hosts of a worker of level 4 or above. It has at most `DIST_MAX_WORKERS` children.
pub const MAX_HOSTS: u32 = 65535;
/// The most thread tasks that are blocked in a wait at once.
pub const MAX_BLOCKED_TASKS: usize = 4096;
/// The most callables of one worker.
pub const MAX_CALLABLES: usize = 1048576;
/// The most bytes in the paths and symbols of all the functions that are registered after init.
pub const MAX_PLUGIN_BYTES: usize = 4194304;
/// The longest name of a callable or a job, in bytes.
pub const MAX_NAME_BYTES: usize = 1024;
/// The most bytes kept of a task's failure text.
pub const MAX_MESSAGE_BYTES: usize = 2048;
/// The most failed and cancelled tasks that may wait to be reported: in each job, and outside jobs.
pub const MAX_UNREPORTED_FAILURES: usize = 262144;
/// The most later failures that may be reported before the outcome of a task expires.
pub const MAX_OUTCOME_AGE: usize = 32768;
/// The most completions that may await being read.
pub const MAX_UNREAD_COMPLETIONS: usize = 1048576;
/// The largest arena, and the largest staging pool: 16 TiB.
pub const MAX_ARENA_BYTES: usize = 17592186044416;
/// The most events that a trace can keep.
pub const MAX_TRACE_EVENTS: usize = 67108864;
/// The most bytes from the first of an argument to its last: 64 PiB, less one.
pub const MAX_ARG_BYTES: usize = 72057594037927935;
/// The most tasks in one captured graph.
pub const MAX_CAPTURED_TASKS: usize = 4194304;
/// The most bytes of one graph's arguments and temporaries together, before any is reused: 256 TiB.
pub const MAX_GRAPH_BYTES: usize = 281474976710656;
/// The most branches, loops and captured launches around a captured task.
pub const MAX_SUBGRAPH_DEPTH: usize = 64;
/// The most ranks of a communicator.
pub const MAX_RANKS: u32 = 1024;
/// The most ranks of a collective that is a node of the graph.
pub const MAX_NODE_RANKS: usize = 512;
/// The longest name at which ranks meet, in bytes.
pub const MAX_COMM_NAME_BYTES: usize = 80;
/// The most secondary streams of an HCCL task.
pub const MAX_SECONDARY_STREAMS: usize = 1024;
/// The most transfers of one exchange.
pub const MAX_TRANSFERS: usize = 65536;
/// The most tensors of a PTO callable, and the most entries of a signature.
pub const MAX_CHIP_TENSORS: usize = 16;
/// The most scalars of a PTO callable.
pub const MAX_CHIP_SCALARS: usize = 128;
/// The most dimensions of a PTO tensor.
pub const MAX_TENSOR_DIMS: usize = 5;
/// The most kernels of a PTO callable. Each `func_id` is below this.
pub const MAX_CHIP_KERNELS: usize = 32;
/// The largest PTO callable, kernels included: 1 GiB.
pub const MAX_CHIP_CALLABLE_BYTES: usize = 1073741824;
/// The most PTO callables that a chip keeps loaded. One that was dropped is loaded again.
pub const MAX_LOADED_CALLABLES: usize = 64;
/// The most words that an orchestration gives one kernel.
pub const MAX_ORCHESTRATION_ARGS: usize = 16;
/// The most tasks that an orchestration adds on platform `cpu`.
pub const MAX_ORCHESTRATION_TASKS: usize = 1048576;
/// The most edges that an orchestration adds on platform `cpu`.
pub const MAX_ORCHESTRATION_EDGES: usize = 16777216;
/// The size of a chip's single-slot mailbox.
pub const CHIP_MAILBOX_BYTES: usize = 4096;
/// The size of a sub worker's single-slot mailbox.
pub const SUB_MAILBOX_BYTES: usize = 256;
/// The largest argument block of a launch on a device, with its tiling data and tensor lists.
pub const MAX_LAUNCH_BYTES: usize = 16777216;
/// The largest binary of a kernel for a device.
pub const MAX_KERNEL_BYTES: usize = 1073741824;
/// The largest description of such a kernel.
pub const MAX_KERNEL_JSON_BYTES: usize = 67108864;
