//! Data that follows tasks onto devices, and tasks that finish later.

use std::ptr;

use abi::{DistDeviceMemory, DistStatus, DistTaskFn, DistToken};

use super::boundary::{array, borrow, guard, optional_text, with_sized};
use super::device::kernels::dist_kernel_task_run;
use crate::call::Function;
use crate::device::hooks::{OPEN, runtime_key};
use crate::engine::Worker;
use crate::error::{ensure, error};
use crate::limits::MAX_PARAMS_BYTES;
use crate::token::Token;
use crate::{Call, TaskFn};

/// Says how the chips reach the memory of their devices, for arguments with `DIST_ARG_DEVICE`. It
/// comes before init, and at most once. Kernel tasks need it only to set `max_bytes`.
///
/// Only the bytes that a device lacks are copied there, while its chip runs other tasks. Results stay
/// there until a task on the host needs them, or a wait, a poll, a drain or a completion brings them
/// home as their residence says. If a chip dies with the only copy of some bytes, a task that reads
/// them and the next wait of their writer's thread or job give `DIST_WORKER_DIED`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_worker_set_device_memory(
    worker: *mut Worker,
    memory: *const DistDeviceMemory,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and vouches for `open`.
    guard(|| unsafe {
        let worker = borrow(worker, "worker")?;
        with_sized(memory, "memory", |memory| {
            let params =
                array(memory.params.cast(), memory.params_bytes, MAX_PARAMS_BYTES, "params")?;
            let (open, params) = match (memory.open, optional_text(memory.runtime)) {
                (Some(_), None) => {
                    (std::mem::transmute::<DistTaskFn, TaskFn>(memory.open), params.to_vec())
                }
                (None, runtime) => {
                    ensure!(params.is_empty(), "there are `params`, but `open` is NULL");
                    let key = runtime.map(|runtime| runtime_key(runtime, c"")).transpose()?;
                    let params = [&OPEN[..], key.as_deref().unwrap_or_default()].concat();
                    (key.map(|_| dist_kernel_task_run as _), params)
                }
                _ => return Err(error!(InvalidArgument, "both `open` and `runtime` are given")),
            };
            let user = if memory.open.is_some() { memory.user } else { ptr::null_mut() };
            worker.set_device_memory(
                open.map(|entry| Function { entry, user }),
                &params,
                memory.max_bytes,
            )
        })
    })
}

/// Lets the task go on after its function has returned: it ends when `token` has completed. Until
/// then its arguments stay valid, though `call` does not, and no successor runs but one that has
/// `DIST_TASK_STREAMED`. The task fails if its function does, or its token. Call it on the task's own
/// thread, and in a child process at most once. After an error, the token is never used.
///
/// A thread task's token is polled by a thread of the library, and a child's by the thread that runs
/// its tasks, oldest first. A cancel or a timeout calls `stop`. A child whose token has not completed
/// `grace_ms` after that is killed.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_call_finish_later(
    call: *const Call,
    token: *const DistToken,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and vouches for the token.
    guard(|| unsafe {
        let call = borrow(call, "call")?;
        let token = with_sized(token, "token", |token| Ok(*token))?;
        match (call.token_slot(), Worker::current()) {
            (Err(_), Some(worker)) => worker.tokens.add(call, Token::new(&token)?),
            (slot, _) => slot?.put(token),
        }
    })
}
