//! The HCCL task of a model.

use std::ptr;

use abi::{DistHcclLoad, DistHcclTaskConfig, DistStatus};

use super::guard_fault;
use crate::device::{Device, HcclLoad, HcclPlan, HcclTask};
use crate::error::ensure;
use crate::ffi::boundary::{array, borrow, required, with_sized};

/// A collective of a model, with the secondary streams and the workspace that it holds.
pub struct DistHcclTask(HcclTask<'static>);

/// Chooses the task's stream, gets its secondary streams and its workspace, and calls `load` once.
/// `*task` must be NULL, so that no task is distributed twice, and stays so after a failure, which
/// leaves nothing behind. The caller ends it with `dist_hccl_task_destroy` before it destroys or
/// resets `device`, which is usually attached.
///
/// Errors: `DIST_INVALID_ARGUMENT`; `DIST_DEVICE_ERROR`; `DIST_TASK_FAILED` if `load` fails.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_hccl_task_distribute(
    device: *mut Device,
    config: *const DistHcclTaskConfig,
    task: *mut *mut DistHcclTask,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, keeps the device, and vouches for `load`.
    guard_fault(|| unsafe {
        ensure!(borrow(task, "task")?.is_null(), "`*task` is not NULL: is it distributed already?");
        with_sized(config, "config", |from| {
            let load = required(from.load, "load")?;
            let plan = HcclPlan {
                model: from.model.expose_provenance(),
                streams: array(
                    from.streams.cast(),
                    from.num_streams,
                    u32::MAX as usize,
                    "streams",
                )?,
                stream_id: from.stream_id,
                priority: from.priority,
                secondary_streams: from.num_secondary_streams,
                workspace_bytes: from.workspace_bytes,
                workspace: from.workspace.expose_provenance(),
            };
            let made =
                HcclTask::distribute(borrow(device, "device")?, &plan, |it: HcclLoad<'_>| {
                    let given = DistHcclLoad {
                        size: size_of::<DistHcclLoad>(),
                        stream: ptr::with_exposed_provenance_mut(it.stream),
                        secondary_streams: it.secondary_streams.as_ptr().cast(),
                        num_secondary_streams: it.secondary_streams.len(),
                        workspace: ptr::with_exposed_provenance_mut(it.workspace),
                        workspace_bytes: it.workspace_bytes,
                    };
                    load(from.store, &given)
                })?;
            task.write(Box::into_raw(Box::new(DistHcclTask(made))));
            Ok(())
        })
    })
}

/// Frees the workspace, and then unbinds and destroys the secondary streams that no other task holds.
/// The model must still exist, and not be running. Every step is tried, the first failure is given,
/// and the task is gone either way. NULL does nothing.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_hccl_task_destroy(task: *mut DistHcclTask) -> DistStatus {
    // SAFETY: the caller gives up null or a live task.
    guard_fault(|| if task.is_null() { Ok(()) } else { unsafe { Box::from_raw(task) }.0.release() })
}
