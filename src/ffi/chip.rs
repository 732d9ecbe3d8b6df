//! PyPTO's payloads: on a worker's chips, on a chip alone, and through single-slot mailboxes.

use std::ffi::c_void;

use abi::{DistMailbox, DistPtoFiles, DistStatus, DistTask, DistTaskId, DistWorkerConfig};

use super::boundary::{
    array, borrow, create, destroy, guard, guard_id, nonzero, optional_text, path, required, text,
    with_sized, worker_type,
};
use super::tasks::with_task;
use super::worker::{make_worker, with_config};
use crate::engine::Worker;
use crate::limits::MAX_WORKERS;
use crate::{ChipProcess, Payload, PtoFiles, Result, SingleSlot, TaskFn};

/// # Safety
/// `files` and the pointers in it are null or valid.
pub(super) unsafe fn convert_files(files: *const DistPtoFiles) -> Result<Option<PtoFiles>> {
    // SAFETY: by the contract.
    let convert = || unsafe {
        with_sized(files, "pto_files", |files| {
            Ok(PtoFiles {
                host: path(text(files.host, "pto_files->host")?).into(),
                aicpu: path(text(files.aicpu, "pto_files->aicpu")?).into(),
                aicore: path(text(files.aicore, "pto_files->aicore")?).into(),
                sim_context: optional_text(files.sim_context).map(|name| path(name).into()),
            })
        })
    };
    (!files.is_null()).then(convert).transpose()
}

/// # Safety
/// `mailbox` is null or valid, and its memory stays mapped.
unsafe fn convert_mailbox(mailbox: *const DistMailbox) -> Result<SingleSlot> {
    // SAFETY: by the contract.
    unsafe {
        with_sized(mailbox, "mailbox", |from| {
            let (args_bytes, peer) = (nonzero(from.args_bytes), nonzero(from.peer_pid));
            SingleSlot::new(from.memory, worker_type(from.worker_type)?, args_bytes, peer)
        })
    }
}

/// Tells whether chips with the `platform`, `runtime`, `pto_root` and `pto_files` of `config` could
/// start. It loads the PTO host runtime into this process, but binds no device.
///
/// Errors: `DIST_UNSUPPORTED`, saying what was looked for and where; `DIST_SYSTEM_ERROR` if a file
/// cannot be read; `DIST_INVALID_ARGUMENT`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_platform_probe(config: *const DistWorkerConfig) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe { with_config(config, |config, _| config.chip_platform().probe()) })
}

/// Like `dist_worker_submit`, for PyPTO's payloads: one, or one for each member of a group.
/// `task->worker_type` says where they run, and `task->callable_id` is ignored.
///
/// On a chip, each runs its PTO callable. The callable and its `DistChipArgs` are copied now, and
/// may have been made at any time. Each tensor becomes an argument of the task, besides those in
/// `task->args`, by its direction in the callable's signature; without one it is read and written.
/// On a sub worker or a thread, the registered `callable_id` runs. An executor is given the payload
/// as it is, so what that points to must stay valid until the executor is done with it.
///
/// Errors: as for `dist_worker_submit`; `DIST_INVALID_ARGUMENT` for a damaged callable or tensor, or
/// a `block_dim` that the platform cannot run.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_submit_payloads(
    worker: *mut Worker,
    task: *const DistTask,
    payloads: *const Payload,
    num_payloads: usize,
    out: *mut DistTaskId,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and vouches for its callables.
    unsafe {
        guard_id(out, || {
            let payloads = array(payloads, num_payloads, MAX_WORKERS as usize, "payloads")?;
            with_task(task, |task| {
                borrow(worker, "worker")?.payloads.submit_payloads(payloads, task)
            })
        })
    }
}

/// Adds an *executor*: a chip, sub worker or child worker that someone else provides. It runs the
/// payloads of `worker_type`, one at a time, as calls of `function` on a thread of this process with
/// the `DistWorkerPayload` as `params`. Executors are numbered from 0 within their type. A task's
/// `timeout_ms` includes its wait for an executor. One that has begun cannot be stopped: a cancel or a
/// timeout ends the task at once, while the executor goes on using the payload's memory.
///
/// Errors: `DIST_INVALID_ARGUMENT` after `dist_worker_init`, or if the worker has workers of its own
/// of that type.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_add_executor(
    worker: *mut Worker,
    worker_type: i32,
    function: TaskFn,
    user: *mut c_void,
) -> DistStatus {
    // SAFETY: the caller passes null or a live worker, and vouches for its function.
    guard(|| unsafe {
        let function = required(function, "function")?;
        borrow(worker, "worker")?.payloads.add_executor(
            self::worker_type(worker_type)?,
            function,
            user,
        )
    })
}

/// Adds the child behind `mailbox` as an executor; see `dist_worker_add_executor`. Nothing is staged:
/// the child must have the callables and the tensors at the same addresses. The caller shuts the
/// mailbox down. When a member of a group fails, the other children have 100 ms to answer; then the
/// task ends without them, and each gets its next payload once it has answered.
///
/// Errors: as for `dist_worker_add_executor`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_add_mailbox(
    worker: *mut Worker,
    mailbox: *const DistMailbox,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe { borrow(worker, "worker")?.payloads.add_mailbox(convert_mailbox(mailbox)?) })
}

/// Plays the child of `mailbox`, on this thread, until its parent shuts it down. A sub worker's
/// mailbox calls the worker's registered functions, with no arguments. A chip's runs on the worker's
/// chip, so use level 2; the worker is started if it has not been, and the parent is told if that
/// fails. Why a task failed goes to the log.
///
/// Errors: those of `dist_worker_init`; `DIST_WORKER_DIED` if `peer_pid` ends.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_serve_mailbox(
    worker: *mut Worker,
    mailbox: *const DistMailbox,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and vouches for the parent's payloads.
    guard(|| unsafe { borrow(worker, "worker")?.serve_mailbox(&convert_mailbox(mailbox)?) })
}

/// As the parent, tells the child of `mailbox` to leave. It does not wait.
///
/// Errors: `DIST_INVALID_ARGUMENT`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_mailbox_shutdown(mailbox: *const DistMailbox) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe { convert_mailbox(mailbox) }.map(|mailbox| mailbox.shut_down()))
}

/// Starts one chip: in a process of its own, which is replaced if it crashes, or with `level` 2 in
/// this one. Its device is the one in `device_ids`, or 0. `config` may be NULL, and is not kept. The
/// caller owns `*out`, which is NULL after a failure, and ends it with `dist_chip_process_destroy`.
///
/// Errors: those of `dist_worker_create` and `dist_worker_init`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_chip_process_create(
    config: *const DistWorkerConfig,
    out: *mut *mut ChipProcess,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and vouches for its hooks.
    unsafe {
        create(out, || {
            let make = |config, hooks| make_worker(ChipProcess::config(config)?, hooks);
            ChipProcess::start(with_config(config, make)?)
        })
    }
}

/// Like `dist_chip_process_create`, for a child that the caller has started, behind a chip's
/// `mailbox`. What `dist_worker_add_mailbox` says of addresses and the shutdown holds here too.
///
/// Errors: `DIST_INVALID_ARGUMENT`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_chip_process_attach(
    mailbox: *const DistMailbox,
    out: *mut *mut ChipProcess,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe { create(out, || ChipProcess::attach(convert_mailbox(mailbox)?)) }
}

/// Runs one PTO callable and waits for it. Calls from several threads take turns.
///
/// Errors: `DIST_TASK_FAILED`; `DIST_WORKER_DIED`, with the kernel that crashed if that is known;
/// those of `dist_worker_submit_payloads`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_chip_process_run(
    chip: *mut ChipProcess,
    payload: *const Payload,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and vouches for its callable.
    guard(|| unsafe { borrow(chip, "chip")?.run(borrow(payload, "payload")?) })
}

/// Releases the device and ends the chip's process. No other call on it may run beside this one.
/// NULL is ignored.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_chip_process_destroy(chip: *mut ChipProcess) {
    // SAFETY: the caller passes null or a live chip, which it gives up.
    unsafe { destroy(chip) }
}
