//! The device layer.

use std::ffi::{c_char, c_void};

/// Bits of `DistDeviceConfig.flags`.
#[repr(C)]
pub enum DistDeviceFlags {
    /// Someone else has selected the device and will reset it. Calls use the context that their
    /// thread has, and take streams that were made elsewhere.
    DIST_DEVICE_ATTACH = 1,
    /// `dist_device_destroy` makes no call of the runtime. For simulators that hang in theirs.
    DIST_DEVICE_NO_TEARDOWN = 2,
}

/// Which device to open. Zero in a field means its default.
#[repr(C)]
pub struct DistDeviceConfig {
    /// `sizeof(DistDeviceConfig)`.
    pub size: usize,
    /// `"ascend"` or `"simulator"`: the `libruntime.so` or `libruntime_camodel.so` that the loader
    /// finds. `"cpu"`: the CPU device. Or a path with a slash, to such a file or its directory.
    /// Default: `"ascend"` if the loader finds one, and otherwise `"cpu"`.
    pub runtime: *const c_char,
    /// The device's number.
    pub device_id: i32,
    /// `DistDeviceFlags`, or-ed together.
    pub flags: u32,
    /// The kind of chip, such as `"Ascend910B"`, which decides the padding and the arguments of mix
    /// kernels. Default: what the runtime says.
    pub soc: *const c_char,
}

/// What a device has turned out to be. Its texts are valid until it is destroyed.
#[repr(C)]
pub struct DistDeviceInfo {
    /// `sizeof(DistDeviceInfo)`, set by the caller.
    pub size: usize,
    /// The file of the runtime.
    pub path: *const c_char,
    /// The kind of chip; empty if it is not known.
    pub soc: *const c_char,
    /// How the runtime takes a launch: 1, as bytes; 2 and 3, with 16-bit and with 32-bit offsets.
    pub generation: u32,
    /// Whether it is the CPU device.
    pub is_cpu: bool,
    /// Whether it is a simulator.
    pub is_simulator: bool,
}

/// What a kernel test makes of a fault. Later versions may add values.
#[repr(C)]
pub enum DistFaultClass {
    /// There was none.
    DIST_FAULT_NONE = 0,
    /// Any other code.
    DIST_FAULT_OTHER = 1,
    /// An AI core has trapped.
    DIST_FAULT_TRAP = 2,
    /// An exception on an AI core.
    DIST_FAULT_AIC_ERROR = 3,
    /// An exception on a vector core.
    DIST_FAULT_VEC_ERROR = 4,
    /// An AI core, or the wait for a stream, has run out of time.
    DIST_FAULT_TIMEOUT = 5,
    /// The device no longer answers. All later calls on it fail at once, but `dist_device_destroy`.
    DIST_FAULT_LOST_HEARTBEAT = 6,
    /// Something was written past a guarded buffer.
    DIST_FAULT_OVERRUN = 7,
    /// No class: it lets the type hold the values of later versions.
    DIST_FAULT_MAX_ENUM = 0x7fffffff,
}

/// A failure of a device. Its texts are never NULL, and never to be freed.
#[repr(C)]
pub struct DistDeviceFault {
    /// `sizeof(DistDeviceFault)`, set by whoever provides the struct.
    pub size: usize,
    /// The runtime's code; 0 for an overrun.
    pub code: u32,
    /// A `DistFaultClass`.
    pub fault_class: u32,
    /// Such as `"ACL_ERROR_RT_AICORE_EXCEPTION"`. An internal code that has no class gives the part
    /// of the runtime, such as `"RT_ERROR_STREAM"`.
    pub name: *const c_char,
    /// The runtime's function that gave the code.
    pub call: *const c_char,
}

/// Is told of a task that has failed on a device, with the runtime's ids for it and its stream. Any
/// thread may call it, and it must not use a device.
pub type DistDeviceFailureFn = Option<
    unsafe extern "C" fn(user: *mut c_void, fault: *const DistDeviceFault, task: u32, stream: u32),
>;

/// What a floating-point overflow gives.
#[repr(C)]
pub enum DistSaturation {
    /// The largest finite value.
    DIST_SATURATION_CLAMP = 0,
    /// Infinity or NaN.
    DIST_SATURATION_INF_NAN = 1,
}

/// The stacks of an Ascend950's SIMT unit.
#[repr(C)]
pub enum DistStack {
    /// That of a warp.
    DIST_STACK_WARP = 1,
    /// That for divergent branches.
    DIST_STACK_DIVERGENCE = 2,
}

/// A buffer inside a core.
#[repr(C)]
pub enum DistCoreBuffer {
    /// L1, filled by the kernel `clear_l1`.
    DIST_CORE_L1 = 0,
    /// The unified buffer, filled by the kernel `clear_ub`.
    DIST_CORE_UB = 1,
}

/// Bits of `DistDeviceBufferConfig.flags`.
#[repr(C)]
pub enum DistDeviceBufferFlags {
    /// A guard follows the buffer, for `dist_device_check_guards`.
    DIST_DEVICE_BUFFER_GUARDED = 1,
}

/// How to allocate device memory. Zero in a field means its default.
#[repr(C)]
pub struct DistDeviceBufferConfig {
    /// `sizeof(DistDeviceBufferConfig)`.
    pub size: usize,
    /// What errors call the buffer. It is copied.
    pub name: *const c_char,
    /// `DistDeviceBufferFlags`, or-ed together.
    pub flags: u32,
    /// The runtime's `rtMemType_t` and policy. Default: HBM, in huge pages above 2048 bytes.
    pub memory_type: u32,
}

/// A guarded buffer that something has written past.
#[repr(C)]
pub struct DistOverrun {
    /// The buffer.
    pub address: *mut c_void,
    /// Its size.
    pub bytes: usize,
    /// From its end to the last byte of the guard that has changed, that one included.
    pub excess: usize,
}

/// Names a loaded kernel. Never 0, and never used twice.
pub type DistKernelId = u64;

/// What a kernel's description says. Its pointers are valid until the kernel is unloaded.
#[repr(C)]
pub struct DistKernelInfo {
    /// `sizeof(DistKernelInfo)`, set by the caller.
    pub size: usize,
    /// `kernelName`.
    pub name: *const c_char,
    /// The whole description, for the keys that are not here.
    pub json: *const c_char,
    /// `workspace.size`; negative where the tiling decides.
    pub workspaces: *const i64,
    /// The length of `workspaces`.
    pub num_workspaces: usize,
    /// `blockDim`; 0 if each launch must give it.
    pub block_dim: u32,
    /// Whether it runs on both kinds of core.
    pub is_mix: bool,
    /// Whether it has a `kernelList`, and so is launched by tiling key.
    pub has_tiling_keys: bool,
}

/// A member of a tensor list.
#[repr(C)]
pub struct DistDeviceTensor {
    /// In device memory.
    pub address: *mut c_void,
    /// Its dimensions.
    pub shape: *const i64,
    /// The length of `shape`.
    pub ndims: usize,
}

/// One 8-byte argument of a kernel.
#[repr(C)]
pub struct DistLaunchArg {
    /// A device address, or any other value.
    pub value: u64,
    /// Unless it is NULL, the argument is the address of a list of these, and `value` is ignored.
    pub tensors: *const DistDeviceTensor,
    /// The length of `tensors`.
    pub num_tensors: usize,
}

/// A launch. Zero in a field means its default. Nothing here is kept after the call.
#[repr(C)]
pub struct DistLaunch {
    /// `sizeof(DistLaunch)`.
    pub size: usize,
    /// What to run.
    pub kernel: DistKernelId,
    /// Where to run it.
    pub stream: *mut c_void,
    /// Inputs, outputs and workspaces. A mix kernel gets the C2C address before them, if the chip
    /// has one.
    pub args: *const DistLaunchArg,
    /// The length of `args`.
    pub num_args: usize,
    /// Unless it is empty, the kernel's next argument is the address of a copy of this.
    pub tiling: *const c_void,
    /// The length of `tiling`.
    pub tiling_bytes: usize,
    /// The arguments after that: buffers for debug output, or the overflow address.
    pub debug_args: *const DistLaunchArg,
    /// The length of `debug_args`.
    pub num_debug_args: usize,
    /// Which member of the `kernelList` to run.
    pub tiling_key: u64,
    /// The number of blocks. Default: the description's, as for the next two.
    pub block_dim: u32,
    /// 1: batch; 2: synchronous.
    pub schedule_mode: u32,
    /// The shared memory of a SIMT kernel.
    pub local_memory_bytes: u32,
    /// Zero.
    pub reserved: u32,
}

/// A launch as a chip task. Zero in a field means its default.
#[repr(C)]
pub struct DistKernelTask {
    /// `sizeof(DistKernelTask)`.
    pub size: usize,
    /// As for `dist_device_kernel_load`.
    pub path: *const c_char,
    /// As in `DistDeviceConfig`.
    pub runtime: *const c_char,
    /// As in `DistDeviceConfig`.
    pub soc: *const c_char,
    /// Unless it is empty, the kernel gets the address of a copy of this, after the task's arguments
    /// and the workspaces.
    pub tiling: *const c_void,
    /// The length of `tiling`.
    pub tiling_bytes: usize,
    /// Which member of the `kernelList` to run.
    pub tiling_key: u64,
    /// The number of blocks. Default: the description's.
    pub block_dim: u32,
    /// Zero.
    pub reserved: u32,
}

/// What a store records a collective on. It is valid during the call; the streams and the workspace
/// are until the task is destroyed.
#[repr(C)]
pub struct DistHcclLoad {
    /// The size of this struct in the library.
    pub size: usize,
    /// The task's own stream.
    pub stream: *mut c_void,
    /// Streams of the model that wait until they are activated.
    pub secondary_streams: *const *mut c_void,
    /// The length of `secondary_streams`: all that were asked for.
    pub num_secondary_streams: usize,
    /// Device memory, or NULL.
    pub workspace: *mut c_void,
    /// Its length.
    pub workspace_bytes: u64,
}

/// An HCCL task. The handles are the runtime's.
#[repr(C)]
pub struct DistHcclTaskConfig {
    /// `sizeof(DistHcclTaskConfig)`.
    pub size: usize,
    /// The model that is being recorded.
    pub model: *mut c_void,
    /// Its streams.
    pub streams: *const *mut c_void,
    /// The length of `streams`.
    pub num_streams: usize,
    /// Which of them the task is on, if there are several.
    pub stream_id: u32,
    /// Of the secondary streams.
    pub priority: i32,
    /// How many it needs. Tasks with the same `model` and `stream_id` share them.
    pub num_secondary_streams: i64,
    /// The size of its workspace. It has none unless this is positive.
    pub workspace_bytes: i64,
    /// A workspace that stays the caller's. Default: one is allocated.
    pub workspace: *mut c_void,
    /// Records the collective, and returns 0 for success. It must not throw.
    pub load: Option<unsafe extern "C" fn(store: *mut c_void, load: *const DistHcclLoad) -> u32>,
    /// Passed to `load`.
    pub store: *mut c_void,
}
