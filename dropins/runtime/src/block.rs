//! What a kernel is given. The comments become `distworker/cpu_kernel.h`.

use std::ffi::c_void;

/// One block of a launch. It is valid until the kernel returns. Later versions may add fields at
/// the end.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct DistBlock {
    /// The size of this struct in the library.
    pub size: usize,
    /// The arguments, as the launch laid them out: usually 8-byte device addresses. All blocks
    /// share them.
    pub args: *const c_void,
    /// The length of `args`.
    pub args_bytes: usize,
    /// Which block this is: from the launch's `blockDimOffset`, which is usually 0.
    pub index: u32,
    /// The number of blocks of the launch.
    pub count: u32,
    /// The device that runs it.
    pub device_id: i32,
    /// What `rtSetDeviceSatMode` had set at the launch: 0 saturate, 1 inf and NaN.
    pub saturation_mode: u32,
    /// What `rtDeviceSetLimit` had set for the warp stack, or 0.
    pub warp_stack_bytes: u32,
    /// The same for the divergence stack.
    pub divergence_stack_bytes: u32,
    /// The 512 bytes that `rtCtxGetOverflowAddr` gives the host.
    pub overflow: *mut c_void,
}

/// A kernel. It is called once for each block, and returns 0; anything else is a trap.
#[expect(dead_code, reason = "it is here for the header")]
pub type DistKernelFn = Option<unsafe extern "C" fn(block: *const DistBlock) -> i32>;
