//! A kernel launch as a chip task.

use std::ptr;

use pyo3::prelude::*;
use sys::DistKernelTask;

use super::arguments::{Text, to_u32, to_u64};
use crate::package::check;
use crate::worker::Core;

/// Gives `dist_kernel_task_run` one more name, and gives its callable id.
#[pyfunction]
#[pyo3(signature = (core, name, /))]
pub fn name_kernel_task(core: &Bound<'_, Core>, name: Text) -> PyResult<i32> {
    let (worker, run, mut id) = (core.get().open()?, sys::dist_kernel_task_run, 0);
    // SAFETY: the worker is live, the name is copied, and the function takes no `user`.
    let status =
        unsafe { sys::dist_worker_register(worker, name.as_ptr(), run, ptr::null(), &mut id) };
    check(core.py(), status)?;
    core.get().use_devices(core.py());
    Ok(id)
}

/// The `params` of such a task.
#[pyfunction]
pub fn pack_kernel_task(
    path: Text,
    runtime: Text,
    soc: Text,
    tiling: &[u8],
    tiling_key: &Bound<'_, PyAny>,
    block_dim: &Bound<'_, PyAny>,
) -> PyResult<Vec<u8>> {
    let task = DistKernelTask {
        path: path.as_ptr(),
        runtime: runtime.as_ptr(),
        soc: soc.as_ptr(),
        tiling: tiling.as_ptr().cast(),
        tiling_bytes: tiling.len(),
        tiling_key: to_u64(tiling_key, "tiling_key")?,
        block_dim: to_u32(block_dim, "block_dim")?,
        ..Default::default()
    };
    let (mut params, mut bytes) = (vec![0; sys::limits::MAX_PARAMS_BYTES], 0);
    // SAFETY: the task points to this function's arguments, and `params` has the capacity.
    let status =
        unsafe { sys::dist_kernel_task_pack(&task, params.as_mut_ptr(), params.len(), &mut bytes) };
    params.truncate(bytes);
    check(block_dim.py(), status).map(|()| params)
}
