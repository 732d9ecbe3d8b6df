//! Binaries, launches and the failure callback.

use std::ffi::{c_char, c_void};
use std::slice;
use std::sync::Arc;

use cann::*;

use super::Out;
use crate::api::{guard, read, read_all, text};
use crate::binary::{self, Kernel};
use crate::error::{Result, ensure};
use crate::launch::{Arguments, Blocks, Launch};
use crate::runtime::{fast_path, runtime};
use crate::settings::{MAX_ARGS_BYTES, MAX_BINARY_BYTES};
use crate::stream::Stream;
use crate::task::{ON_FAILURE, Work};
use crate::{lock, memory, thread};

/// # Safety
/// `binary` and its data are null or readable.
unsafe fn register(binary: *const rtDevBinary_t, by_key: bool) -> Result<usize> {
    // SAFETY: by the contract.
    let rtDevBinary_t { magic, data, length, .. } = unsafe { read(binary, "the binary") }?;
    ensure!(!data.is_null() && length != 0, PARAM_INVALID, "the binary has no data");
    let fits = length <= MAX_BINARY_BYTES;
    ensure!(fits, PARAM_INVALID, "the binary has {length} bytes; the limit is {MAX_BINARY_BYTES}");
    // SAFETY: by the contract.
    let bytes = unsafe { slice::from_raw_parts(data.cast(), length as usize) };
    runtime().binaries.add(|_| binary::load(magic, bytes, runtime().current()?.device, by_key))
}

/// # Safety
/// `args` is null, device memory or readable.
unsafe fn launch_plain(
    kernel: Arc<Kernel>,
    blocks: u32,
    args: *mut c_void,
    bytes: u32,
    stream: &Stream,
) -> Result<()> {
    let (address, bytes) = (args.expose_provenance(), bytes as usize);
    let arguments = Arguments { address, bytes, patches: &[], may_stay: true };
    let blocks = Blocks { count: blocks, ..Blocks::default() };
    // SAFETY: by the contract.
    let launch = unsafe { Launch::new(kernel, blocks, arguments, stream.target()) }?;
    stream.run(Work::Kernel(launch))
}

/// # Safety
/// The pointers, and those in `args`, are null or readable.
#[inline]
unsafe fn launch_ex(
    kernel: Arc<Kernel>,
    blocks: u32,
    args: *const rtArgsEx_t,
    stream: &Stream,
    config: *const rtTaskCfgInfo_t,
) -> Result<()> {
    // SAFETY: by the contract. Only what every generation's config has is read.
    let launch = unsafe {
        let [_, _, mode, _, offset @ ..] = match config.is_null() {
            true => [0; 8],
            false => read(config.cast::<[u8; 8]>(), "the config")?,
        };
        ensure!(mode <= 2, PARAM_INVALID, "the schedule mode is {mode}; it must be 0, 1 or 2");
        let args = read(args, "the rtArgsEx_t")?;
        let may_stay = args.isNoNeedH2DCopy != 0;
        let inputs = if may_stay { 0 } else { args.hostInputInfoNum.into() };
        let mut patches = read_all(args.hostInputInfoPtr, inputs, "the list of host inputs")?;
        patches.extend((args.hasTiling != 0 && !may_stay).then_some(rtHostInputInfo_t {
            addrOffset: args.tilingAddrOffset,
            dataOffset: args.tilingDataOffset,
        }));
        let (address, bytes) = (args.args.expose_provenance(), args.argsSize as usize);
        let arguments = Arguments { address, bytes, patches: &patches, may_stay };
        let blocks =
            Blocks { first: u32::from_ne_bytes(offset), count: blocks, together: mode != 0 };
        Launch::new(kernel, blocks, arguments, stream.target())?
    };
    stream.run(Work::Kernel(launch))
}

/// Launches a registered function with plain arguments.
///
/// # Safety
/// As for [`launch_plain`].
#[inline]
unsafe fn launch_stub(
    stub: *const c_void,
    blocks: u32,
    args: *mut c_void,
    bytes: u32,
    stream: rtStream_t,
) -> Result<()> {
    let (stub, stream) = (stub.addr(), stream.addr());
    // SAFETY: by the contract.
    unsafe {
        fast_path::launch(stub, blocks, args.expose_provenance(), bytes as usize, stream)
            .unwrap_or_else(|| {
                let kernel = runtime().functions.kernel_of(stub)?;
                launch_plain(kernel, blocks, args, bytes, &*runtime().own_stream(stream)?)
            })
    }
}

/// Launches with `args, bytes, sm, stream` as the oldest generation passes them, or with
/// `rtArgsEx_t *, sm, stream` in the first three.
///
/// # Safety
/// As for the two forms.
#[inline]
unsafe fn launch_either(
    kernel: impl FnOnce() -> Result<Arc<Kernel>>,
    blocks: u32,
    args: *mut c_void,
    bytes: u32,
    sm: *mut c_void,
    stream: rtStream_t,
) -> Result<()> {
    let is_old = args.is_null() || memory::is_device(args.addr()) || (1..=65535).contains(&bytes);
    let stream = runtime().own_stream(if is_old { stream } else { sm }.addr())?;
    // SAFETY: by the contract.
    unsafe {
        match is_old {
            true => launch_plain(kernel()?, blocks, args, bytes, &stream),
            false => launch_ex(kernel()?, blocks, args.cast(), &stream, std::ptr::null()),
        }
    }
}

/// Registers a shared object of the host: see `distworker/cpu_kernel.h`. Its bytes are copied. An
/// Ascend binary gives `ACL_ERROR_RT_FEATURE_NOT_SUPPORT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtDevBinaryRegister(
    binary: *const rtDevBinary_t,
    handle: Out<*mut c_void>,
) -> rtError_t {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe { handle.set_handle(|| register(binary, false)) })
}

/// The same, and each function `NAME_KEY` can be launched by its decimal tiling key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtRegisterAllKernel(
    binary: *const rtDevBinary_t,
    handle: Out<*mut c_void>,
) -> rtError_t {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe { handle.set_handle(|| register(binary, true)) })
}

/// Drops the binary's stubs and their names. Launches that are queued still run.
#[unsafe(no_mangle)]
pub extern "C" fn rtDevBinaryUnRegister(handle: *mut c_void) -> rtError_t {
    guard(|| {
        thread::check_outside_callback()?;
        runtime().binaries.remove(handle.addr()).map(|binary| runtime().unregister(&binary))
    })
}

/// Lets `symbol` be launched by `stub`, which is never read, and found by `name`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtFunctionRegister(
    handle: *mut c_void,
    stub: *const c_void,
    name: *const c_char,
    symbol: *const c_void,
    _mode: u32,
) -> rtError_t {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let (name, symbol) = (text(name, "the name")?, text(symbol.cast(), "the symbol")?);
        let binary = runtime().binaries.get(handle.addr())?;
        runtime().functions.register(&binary, stub.addr(), name, symbol)
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtGetFunctionByName(
    name: *const c_char,
    stub: Out<*mut c_void>,
) -> rtError_t {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe { stub.set_handle(|| runtime().functions.stub_named(text(name, "the name")?)) })
}

/// Adds a kernel to the stream. Arguments in host memory are copied now. Those in device memory are
/// read when it runs, unless the stream has `RT_STREAM_FORCE_COPY`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtKernelLaunch(
    stub: *const c_void,
    blocks: u32,
    args: *mut c_void,
    bytes: u32,
    _sm: *mut c_void,
    stream: rtStream_t,
) -> rtError_t {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe { launch_stub(stub, blocks, args, bytes, stream) })
}

/// The same. It also takes the later form, in which one `rtArgsEx_t *` replaces `args` and `bytes`.
/// The flags have no effect.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtKernelLaunchWithFlag(
    stub: *const c_void,
    blocks: u32,
    args: *mut c_void,
    bytes: u32,
    sm: *mut c_void,
    stream: rtStream_t,
    _flags: u32,
) -> rtError_t {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let kernel = || runtime().functions.kernel_of(stub.addr());
        launch_either(kernel, blocks, args, bytes, sm, stream)
    })
}

/// Runs `uint32_t symbol(void *args)` of `library`, which is found as by `dlopen`. It takes both
/// forms of `rtKernelLaunchWithFlag`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtCpuKernelLaunchWithFlag(
    library: *const c_void,
    symbol: *const c_void,
    blocks: u32,
    args: *mut c_void,
    bytes: u32,
    sm: *mut c_void,
    stream: rtStream_t,
    _flags: u32,
) -> rtError_t {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let (library, symbol) =
            (text(library.cast(), "the library")?, text(symbol.cast(), "the symbol")?);
        let kernel = || runtime().functions.cpu_kernel(library, symbol);
        launch_either(kernel, blocks, args, bytes, sm, stream)
    })
}

/// Adds a kernel with a copy of `args`, in which the slots of the tiling data and of each host
/// input point to their data. `config` may be NULL. With a schedule mode other than 0 all blocks run
/// at once, and so can wait for each other.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtKernelLaunchWithFlagV2(
    stub: *const c_void,
    blocks: u32,
    args: *mut rtArgsEx_t,
    _sm: *mut c_void,
    stream: rtStream_t,
    _flags: u32,
    config: *const rtTaskCfgInfo_t,
) -> rtError_t {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let kernel = runtime().functions.kernel_of(stub.addr())?;
        launch_ex(kernel, blocks, args, &*runtime().own_stream(stream.addr())?, config)
    })
}

/// The same, by tiling key.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtKernelLaunchWithHandleV2(
    handle: *mut c_void,
    tiling_key: u64,
    blocks: u32,
    args: *mut rtArgsEx_t,
    _sm: *mut c_void,
    stream: rtStream_t,
    config: *const rtTaskCfgInfo_t,
) -> rtError_t {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let kernel = runtime().binaries.get(handle.addr())?.kernel(tiling_key)?;
        launch_ex(kernel, blocks, args, &*runtime().own_stream(stream.addr())?, config)
    })
}

/// Makes an `rtArgsEx_t` for the `bytes + host_bytes` at `data`, with `isNoNeedH2DCopy` set.
/// Callers read it to learn the layout.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtCreateLaunchArgs(
    bytes: usize,
    host_bytes: usize,
    _host_inputs: usize,
    data: *mut c_void,
    handle: Out<*mut c_void>,
) -> rtError_t {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let total = bytes.saturating_add(host_bytes);
        let fits = (1..=MAX_ARGS_BYTES).contains(&total);
        ensure!(fits, PARAM_INVALID, "arguments have 1 to {MAX_ARGS_BYTES} bytes, not {total}");
        let args = rtArgsEx_t { args: data, argsSize: total as u32, ..std::mem::zeroed() };
        handle
            .set_handle(|| Ok(runtime().launch_args.add(rtArgsEx_t { isNoNeedH2DCopy: 1, ..args })))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtDestroyLaunchArgs(handle: *mut c_void) -> rtError_t {
    // SAFETY: these are the only structs that are added.
    guard(|| unsafe { runtime().launch_args.remove(handle.cast::<rtArgsEx_t>(), "launch args") })
}

/// Sets who is told of each failed task, on any thread, before a synchronise reports it. The
/// callback may copy memory, but not use streams. NULL removes it.
#[unsafe(no_mangle)]
pub extern "C" fn rtSetTaskFailCallback(callback: rtTaskFailCallback) -> rtError_t {
    guard(|| {
        *lock(&ON_FAILURE) = callback;
        Ok(())
    })
}

/// Sets the `sizeInfo` with which the failures of this thread's later tasks are reported.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn rtSetExceptionExtInfo(info: *const rtArgsSizeInfo_t) -> rtError_t {
    // SAFETY: the caller passes null or live pointers.
    guard(|| unsafe {
        let info = read(info, "the info")?;
        thread::with(|it| it.size_info.set((info.infoAddr.expose_provenance(), info.atomicIndex)));
        Ok(())
    })
}
