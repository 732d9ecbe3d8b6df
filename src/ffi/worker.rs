//! A worker's life: create, register, init, destroy.

use std::ffi::{OsString, c_char, c_void};

use abi::{DistConfigFlags, DistFailureFn, DistStatus, DistWorkerConfig};

use super::boundary::{
    array, borrow, c_string, check_flags, create, guard, millis, nonzero, optional_text, output,
    path, required, status_of, text, with_optional, worker_type,
};
use super::chip::convert_files;
use super::library::log_panics;
use crate::engine::Worker;
use crate::error::ensure;
use crate::limits::MAX_WORKERS;
use crate::{CallableId, Config, ForkHooks, Result, TaskFn};

/// # Safety
/// `list` is null, or points to strings and then a null.
pub(super) unsafe fn words(list: *const *const c_char) -> Vec<OsString> {
    // SAFETY: by the contract; no entry after the null is read.
    let word = |index| unsafe { optional_text(*list.add(index)) }.map(|word| path(word).into());
    if list.is_null() { Vec::new() } else { (0..).map_while(word).collect() }
}

/// # Safety
/// The pointers in `from` are null or valid.
unsafe fn convert(from: &DistWorkerConfig) -> Result<Config> {
    let has = |flag: DistConfigFlags| from.flags & flag as u32 != 0;
    check_flags(from.flags, DistConfigFlags::DIST_CONFIG_EXIT_WHEN_SERVED as u32)?;
    let has_mpi = has(DistConfigFlags::DIST_CONFIG_MPI);
    ensure!(has_mpi || from.mpi_comm == 0, "`mpi_comm` is set without DIST_CONFIG_MPI");
    let chips = from.num_devices;
    ensure!(chips <= MAX_WORKERS as usize, "`num_devices` is {chips}; the limit is {MAX_WORKERS}");
    let default = Config::default();
    // SAFETY: by the contract.
    let (platform, program) =
        unsafe { (optional_text(from.platform), optional_text(from.child_program)) };
    // SAFETY: by the contract.
    let (runtime, root, files) = unsafe {
        (optional_text(from.runtime), optional_text(from.pto_root), convert_files(from.pto_files)?)
    };
    Ok(Config {
        level: nonzero(from.level).unwrap_or(default.level),
        num_threads: nonzero(from.num_threads),
        num_sub_workers: from.num_sub_workers,
        device_ids: match from.device_ids.is_null() {
            true => (0..chips as i32).collect(),
            // SAFETY: by the contract.
            false => unsafe { array(from.device_ids, chips, chips, "device_ids") }?.to_vec(),
        },
        platform: platform.map_or(default.platform, |name| name.to_string_lossy().into_owned()),
        arena_bytes: nonzero(from.arena_bytes),
        staging_bytes: nonzero(from.staging_bytes),
        helping: !has(DistConfigFlags::DIST_CONFIG_NO_HELPING),
        spawn: has(DistConfigFlags::DIST_CONFIG_SPAWN),
        check_writes: has(DistConfigFlags::DIST_CONFIG_CHECK_WRITES),
        window: nonzero(from.window).unwrap_or(default.window),
        init_timeout: millis(from.init_timeout_ms).unwrap_or(default.init_timeout),
        grace: millis(from.grace_ms).unwrap_or(default.grace),
        stall: millis(from.stall_ms),
        max_tasks_per_child: nonzero(from.max_tasks_per_child),
        thread_stack_bytes: nonzero(from.thread_stack_bytes).unwrap_or(default.thread_stack_bytes),
        child_program: program.map(|program| path(program).into()),
        // SAFETY: by the contract.
        child_arguments: unsafe { words(from.child_arguments) },
        runtime: runtime.map(|name| name.to_string_lossy().into_owned()),
        pto_root: root.map(|root| path(root).into()),
        pto_files: files,
        num_hosts: nonzero(from.num_hosts),
        pod_size: nonzero(from.pod_size),
        supernode_size: nonzero(from.supernode_size),
        mpi_comm: has_mpi.then_some(from.mpi_comm),
        host_timeout: millis(from.host_timeout_ms).unwrap_or(default.host_timeout),
        result_bytes: nonzero(from.result_bytes),
        copy_bytes: nonzero(from.copy_bytes),
        exit_when_served: has(DistConfigFlags::DIST_CONFIG_EXIT_WHEN_SERVED),
        ..default
    })
}

/// Gives `body` the settings of `config`, or the defaults if it is null.
///
/// # Safety
/// `config` and the pointers in it are null or valid.
pub(super) unsafe fn with_config<R>(
    config: *const DistWorkerConfig,
    body: impl FnOnce(Config, ForkHooks) -> Result<R>,
) -> Result<R> {
    log_panics();
    // SAFETY: by the contract.
    unsafe {
        with_optional(config, "config", |config| {
            let hooks = ForkHooks {
                before: config.before_fork,
                parent: config.after_fork_parent,
                child: config.after_fork_child,
                user: config.fork_user,
            };
            body(convert(config)?, hooks)
        })
    }
}

/// # Safety
/// As for `Engine::set_fork_hooks`.
pub(super) unsafe fn make_worker(config: Config, hooks: ForkHooks) -> Result<Worker> {
    let worker = Worker::new(config)?;
    // SAFETY: by the contract.
    unsafe { worker.set_fork_hooks(hooks) }?;
    Ok(worker)
}

/// Makes a worker and reserves its arena. It starts no thread and no process. `config` may be NULL
/// for the defaults, and is not kept. The caller owns `*out`, which is NULL after a failure, and
/// ends it with `dist_worker_destroy`.
///
/// Errors: `DIST_INVALID_ARGUMENT`; `DIST_UNSUPPORTED` for a `runtime` that platform `cpu` lacks,
/// and for `DIST_CONFIG_SPAWN` with several hosts on this machine; `DIST_OUT_OF_MEMORY` or
/// `DIST_SYSTEM_ERROR` if the arena cannot be reserved.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_create(
    config: *const DistWorkerConfig,
    out: *mut *mut Worker,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and vouches for its hooks.
    unsafe { create(out, || with_config(config, |config, hooks| make_worker(config, hooks))) }
}

/// Makes `function` callable by tasks, and gives its id; ids count from 0. `name`, which is copied,
/// appears in errors and traces. `user` stays the caller's, and must be valid until the worker
/// is destroyed.
///
/// Forked children see the function and `user` as they were at `dist_worker_init`, so one
/// registered later serves thread tasks only, unless it is a new name for a function and `user`
/// that they have. Spawned children can run it if a shared library exports it.
///
/// Errors: `DIST_INVALID_ARGUMENT`; `DIST_OUT_OF_MEMORY`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_register(
    worker: *mut Worker,
    name: *const c_char,
    function: TaskFn,
    user: *mut c_void,
    callable_id: *mut i32,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and vouches for its function.
    guard(|| unsafe {
        let out = output(callable_id, "callable_id", -1)?;
        let function = required(function, "function")?;
        let name = text(name, "name")?.to_string_lossy();
        *out = borrow(worker, "worker")?.registry.register_raw(&name, function, user)?.0;
        Ok(())
    })
}

/// Like `dist_worker_register`, for the `DistTaskFn` that `library` exports as `symbol`, which is
/// also its name. The library is opened as by `dlopen`, and stays loaded. The function's `user` is
/// NULL. The strings are copied.
///
/// It may be called at any time. Children and hosts that do not have the library open it themselves,
/// so the file has to stay in place; where that fails, the task fails with the loader's words. After
/// `dist_worker_init`, a worker of level 4 or above gives ids from 2^30 on.
///
/// Errors: `DIST_INVALID_ARGUMENT`, with the loader's words if either is not found, or past
/// `DIST_MAX_PLUGIN_BYTES`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_register_symbol(
    worker: *mut Worker,
    library: *const c_char,
    symbol: *const c_char,
    callable_id: *mut i32,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and vouches for its library.
    guard(|| unsafe {
        let out = output(callable_id, "callable_id", -1)?;
        let (library, symbol) = (path(text(library, "library")?), text(symbol, "symbol")?);
        *out = borrow(worker, "worker")?.registry.register_symbol(library, symbol)?.0;
        Ok(())
    })
}

/// Gives a name of the form `file:line` to the function and `user` of `callable_id`, as
/// `dist_worker_register` would, and sets `*named` to the new id. It is for wrappers whose tasks share
/// one callable, and is quick enough for every submit: a line is registered only once. `file` is a
/// constant such as `__FILE__`, which is recognised by its address. Its directories are left out.
///
/// Errors: as for `dist_worker_register`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_callable_at(
    worker: *mut Worker,
    callable_id: i32,
    file: *const c_char,
    line: u32,
    named: *mut i32,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let (named, callable) = (output(named, "named", -1)?, CallableId(callable_id));
        let registry = &borrow(worker, "worker")?.registry;
        *named = match registry.cached_callable_at(callable, file, line) {
            Some(cached) => cached.0,
            None => registry.callable_at(callable, text(file, "file")?, line)?.0,
        };
        Ok(())
    })
}

/// Says whether forked children have the code at `function`, which they do if its program or library
/// was loaded before `dist_worker_init`. It is for wrappers that pass a function's address in a task's
/// parameters. It takes the loader's lock.
///
/// Errors: `DIST_INVALID_ARGUMENT` if they do not.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_check_code(
    worker: *mut Worker,
    function: *const c_void,
) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker")?.registry.check_inherited_code(function.addr()) })
}

/// Names the callables that each child, replacements included, runs before its first task and
/// after its last; -1 for none. This is where a framework binds its device. They are given no
/// arguments; `worker_type`, `worker_index` and `device_id` say which child it is. A killed child
/// runs no stop hook. At level 2 they run on the thread that runs the chip tasks.
///
/// Errors: `DIST_INVALID_ARGUMENT` for an unknown id, or after `dist_worker_init`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_set_child_hooks(
    worker: *mut Worker,
    start_id: i32,
    stop_id: i32,
) -> DistStatus {
    let hook = |id| (id != -1).then_some(CallableId(id));
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.set_child_hooks(hook(start_id), hook(stop_id)))
}

/// Has `hook` called with `user` for each failure but a cancellation: after the last retry, and
/// before the task's `on_complete`, its dependants and any wait for it. Unlike `on_complete`, it
/// costs a task that succeeds nothing.
///
/// Errors: `DIST_INVALID_ARGUMENT` after `dist_worker_init`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_set_failure_hook(
    worker: *mut Worker,
    hook: DistFailureFn,
    user: *mut c_void,
) -> DistStatus {
    // SAFETY: the caller passes null or a live worker, and vouches for the hook.
    guard(|| unsafe {
        let hook = required(hook, "hook")?;
        let user = user.expose_provenance();
        borrow(worker, "worker")?.set_failure_hook(move |task, error, params| {
            let (status, message) = (status_of(error), c_string(error.message()));
            let (start, bytes) = (params.as_ptr().cast(), params.len());
            hook(user as *mut _, task.0, status, message.as_ptr(), start, bytes);
        })
    })
}

/// Confines one chip, sub worker or thread, and its replacements, to the `num_cpus` CPUs in `cpus`,
/// which are copied. If the system refuses them, `dist_worker_init` fails.
///
/// Errors: `DIST_INVALID_ARGUMENT` for no such worker, or after `dist_worker_init`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_set_affinity(
    worker: *mut Worker,
    worker_type: i32,
    worker_index: u32,
    cpus: *const u32,
    num_cpus: usize,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let cpus = array(cpus, num_cpus, libc::CPU_SETSIZE as usize, "cpus")?;
        borrow(worker, "worker")?.set_affinity(self::worker_type(worker_type)?, worker_index, cpus)
    })
}

/// Starts the children and the threads, and returns when all are ready. After a failure none of
/// them is left, and the call may be made again.
///
/// If the hosts are MPI ranks, every rank calls it, with the same callables. On rank 0 it returns as
/// usual. On the others it serves until rank 0 destroys its worker, and then gives `DIST_SERVED`.
///
/// Errors: `DIST_WORKER_DIED` if a child dies or its start hook fails; `DIST_TIMEOUT` after
/// `init_timeout_ms`; `DIST_SYSTEM_ERROR` or `DIST_OUT_OF_MEMORY`, naming the limit;
/// `DIST_UNSUPPORTED` if the platform has no PTO install, saying where it was looked for;
/// `DIST_INVALID_ARGUMENT` if the worker has been started, or the ranks differ; `DIST_UNSUPPORTED`
/// if they need MPI and its plug-in is missing.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_init(worker: *mut Worker) -> DistStatus {
    // SAFETY: the caller passes null or a live worker.
    guard(|| unsafe { borrow(worker, "worker") }?.init())
}

/// Ends the tasks, the children and the threads as `dist_worker_destroy` does, but keeps the handle
/// and the arena's contents until that call. It is for wrappers whose objects may outlive their
/// worker. Other threads may be in any call but `init` and `close`; calls on a closed worker give
/// `DIST_CANCELLED`. A second close does nothing.
///
/// Errors: `DIST_INVALID_ARGUMENT` inside one of the worker's own tasks or callbacks.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_close(worker: *mut Worker) -> DistStatus {
    guard(|| {
        // SAFETY: the caller passes null or a live worker.
        let worker = unsafe { borrow(worker, "worker") }?;
        ensure!(worker.may_close(), "a worker cannot be closed by its own tasks, or by a fork");
        worker.close();
        Ok(())
    })
}

/// Ends the worker and frees its arena. Submitted tasks get `grace_ms` to finish, or less if all
/// that are left wait for events. The rest are then cancelled, and busy children killed. A thread
/// task that ignores `dist_call_should_stop` for another `grace_ms` is logged and left running,
/// with the arena still mapped. Drain first to learn of failures.
///
/// Other threads may be blocked in a wait or a drain, which then returns; they must make no other
/// call. It does nothing for NULL or in a forked copy of the process, and is logged and ignored
/// inside one of the worker's own tasks or callbacks.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_destroy(worker: *mut Worker) {
    // SAFETY: the caller passes null or a live worker, which it gives up.
    guard(|| unsafe {
        if worker.as_ref().is_some_and(|worker| worker.may_close()) {
            // Tasks may still call through the handle while they finish.
            (*worker).close();
            if (&*worker).graph.is_quiet() {
                drop(Box::from_raw(worker));
            }
        }
        Ok(())
    });
}
