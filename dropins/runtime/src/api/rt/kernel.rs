//! Binaries, launches and the failure callback.

use std::ffi::{c_char, c_void};
use std::slice;
use std::sync::Arc;

use cann::*;

use super::Out;
use crate::api::args::In;
use crate::api::guard;
use crate::binary::{self, Kernel};
use crate::error::{Result, ensure};
use crate::launch::{Arguments, Blocks, Launch};
use crate::runtime::{fast_path, runtime};
use crate::settings::{MAX_ARGS_BYTES, MAX_BINARY_BYTES};
use crate::stream::Stream;
use crate::task::{ON_FAILURE, Work};
use crate::{lock, memory, thread};

fn register(binary: &In<rtDevBinary_t>, by_key: bool) -> Result<usize> {
    let rtDevBinary_t { magic, data, length, .. } = binary.read("the binary")?;
    ensure!(!data.is_null() && length != 0, PARAM_INVALID, "the binary has no data");
    let fits = length <= MAX_BINARY_BYTES;
    ensure!(fits, PARAM_INVALID, "the binary has {length} bytes; the limit is {MAX_BINARY_BYTES}");
    // SAFETY: the caller vouched for the data of its binary.
    let bytes = unsafe { slice::from_raw_parts(data.cast(), length as usize) };
    runtime().binaries.add(|_| binary::load(magic, bytes, runtime().current()?.device, by_key))
}

fn launch(kernel: Arc<Kernel>, blocks: Blocks, args: Arguments<'_>, stream: &Stream) -> Result<()> {
    // SAFETY: the caller vouched that arguments which are not device memory are readable.
    stream.run(Work::Kernel(unsafe { Launch::new(kernel, blocks, args, stream.target()) }?))
}

fn launch_plain(
    kernel: Arc<Kernel>,
    count: u32,
    args: &Out<c_void>,
    bytes: u32,
    stream: &Stream,
) -> Result<()> {
    let (address, bytes) = (args.address(), bytes as usize);
    let arguments = Arguments { address, bytes, patches: &[], may_stay: true };
    launch(kernel, Blocks { count, ..Blocks::default() }, arguments, stream)
}

#[inline]
fn launch_ex(
    kernel: Arc<Kernel>,
    count: u32,
    args: In<rtArgsEx_t>,
    stream: &Stream,
    config: Option<In<rtTaskCfgInfo_t>>,
) -> Result<()> {
    // Only what every generation's config has is read.
    let config =
        config.filter(|it| !it.is_null()).map(|it| it.cast::<[u8; 8]>().read("the config"));
    let [_, _, mode, _, offset @ ..] = config.transpose()?.unwrap_or_default();
    ensure!(mode <= 2, PARAM_INVALID, "the schedule mode is {mode}; it must be 0, 1 or 2");
    let args = args.read("the rtArgsEx_t")?;
    let may_stay = args.isNoNeedH2DCopy != 0;
    let num_inputs = if may_stay { 0 } else { args.hostInputInfoNum.into() };
    // SAFETY: the caller vouched for the pointers in `args`.
    let inputs = unsafe { In::new(args.hostInputInfoPtr) };
    let mut patches = inputs.read_all(num_inputs, "the list of host inputs")?;
    patches.extend((args.hasTiling != 0 && !may_stay).then_some(rtHostInputInfo_t {
        addrOffset: args.tilingAddrOffset,
        dataOffset: args.tilingDataOffset,
    }));
    let (address, bytes) = (args.args.expose_provenance(), args.argsSize as usize);
    let blocks = Blocks { first: u32::from_ne_bytes(offset), count, together: mode != 0 };
    launch(kernel, blocks, Arguments { address, bytes, patches: &patches, may_stay }, stream)
}

/// Launches with `args, bytes, sm, stream` as the oldest generation passes them, or with
/// `rtArgsEx_t *, sm, stream` in the first three.
#[inline]
fn launch_either(
    kernel: impl FnOnce() -> Result<Arc<Kernel>>,
    blocks: u32,
    args: &Out<c_void>,
    bytes: u32,
    sm: *mut c_void,
    stream: rtStream_t,
) -> Result<()> {
    let is_old =
        args.is_null() || memory::is_device(args.address()) || (1..=65535).contains(&bytes);
    let stream = runtime().own_stream(if is_old { stream } else { sm })?;
    match is_old {
        true => launch_plain(kernel()?, blocks, args, bytes, &stream),
        false => launch_ex(kernel()?, blocks, args.input().cast(), &stream, None),
    }
}

/// Registers a shared object of the host: see `distworker/cpu_kernel.h`. Its bytes are copied. An
/// Ascend binary gives `ACL_ERROR_RT_FEATURE_NOT_SUPPORT`.
#[unsafe(no_mangle)]
pub extern "C" fn rtDevBinaryRegister(
    binary: In<rtDevBinary_t>,
    handle: Out<*mut c_void>,
) -> rtError_t {
    guard(|| handle.set_handle(|| register(&binary, false)))
}

/// The same, and each function `NAME_KEY` can be launched by its decimal tiling key.
#[unsafe(no_mangle)]
pub extern "C" fn rtRegisterAllKernel(
    binary: In<rtDevBinary_t>,
    handle: Out<*mut c_void>,
) -> rtError_t {
    guard(|| handle.set_handle(|| register(&binary, true)))
}

/// Drops the binary's stubs and their names. Launches that are queued still run.
#[unsafe(no_mangle)]
pub extern "C" fn rtDevBinaryUnRegister(handle: *mut c_void) -> rtError_t {
    guard(|| {
        thread::check_outside_callback()?;
        runtime().binaries.remove(handle).map(|binary| runtime().unregister(&binary))
    })
}

/// Lets `symbol` be launched by `stub`, which is never read, and found by `name`.
#[unsafe(no_mangle)]
pub extern "C" fn rtFunctionRegister(
    handle: *mut c_void,
    stub: *const c_void,
    name: In<c_char>,
    symbol: In<c_void>,
    _mode: u32,
) -> rtError_t {
    guard(|| {
        let symbol = symbol.cast();
        let (name, symbol) = (name.text("the name")?, symbol.text("the symbol")?);
        let binary = runtime().binaries.get(handle)?;
        runtime().functions.register(&binary, stub.addr(), name, symbol)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rtGetFunctionByName(name: In<c_char>, stub: Out<*mut c_void>) -> rtError_t {
    guard(|| stub.set_handle(|| runtime().functions.stub_named(name.text("the name")?)))
}

/// Adds a kernel to the stream. Arguments in host memory are copied now. Those in device memory are
/// read when it runs, unless the stream has `RT_STREAM_FORCE_COPY`.
#[unsafe(no_mangle)]
pub extern "C" fn rtKernelLaunch(
    stub: *const c_void,
    blocks: u32,
    args: Out<c_void>,
    bytes: u32,
    _sm: *mut c_void,
    stream: rtStream_t,
) -> rtError_t {
    guard(|| {
        let (stub, stream) = (stub.addr(), stream.addr());
        // SAFETY: the caller vouched that `args` is null, device memory or readable.
        let fast =
            unsafe { fast_path::launch(stub, blocks, args.address(), bytes as usize, stream) };
        fast.unwrap_or_else(|| {
            let kernel = runtime().functions.kernel_of(stub)?;
            launch_plain(kernel, blocks, &args, bytes, &*runtime().own_stream(stream)?)
        })
    })
}

/// The same. It also takes the later form, in which one `rtArgsEx_t *` replaces `args` and `bytes`.
/// The flags have no effect.
#[unsafe(no_mangle)]
pub extern "C" fn rtKernelLaunchWithFlag(
    stub: *const c_void,
    blocks: u32,
    args: Out<c_void>,
    bytes: u32,
    sm: *mut c_void,
    stream: rtStream_t,
    _flags: u32,
) -> rtError_t {
    guard(|| {
        let kernel = || runtime().functions.kernel_of(stub.addr());
        launch_either(kernel, blocks, &args, bytes, sm, stream)
    })
}

/// Runs `uint32_t symbol(void *args)` of `library`, which is found as by `dlopen`. It takes both
/// forms of `rtKernelLaunchWithFlag`.
#[unsafe(no_mangle)]
pub extern "C" fn rtCpuKernelLaunchWithFlag(
    library: In<c_void>,
    symbol: In<c_void>,
    blocks: u32,
    args: Out<c_void>,
    bytes: u32,
    sm: *mut c_void,
    stream: rtStream_t,
    _flags: u32,
) -> rtError_t {
    guard(|| {
        let (library, symbol) = (library.cast(), symbol.cast());
        let (library, symbol) = (library.text("the library")?, symbol.text("the symbol")?);
        let kernel = || runtime().functions.cpu_kernel(library, symbol);
        launch_either(kernel, blocks, &args, bytes, sm, stream)
    })
}

/// Adds a kernel with a copy of `args`, in which the slots of the tiling data and of each host
/// input point to their data. `config` may be NULL. With a schedule mode other than 0 all blocks run
/// at once, and so can wait for each other.
#[unsafe(no_mangle)]
pub extern "C" fn rtKernelLaunchWithFlagV2(
    stub: *const c_void,
    blocks: u32,
    args: Out<rtArgsEx_t>,
    _sm: *mut c_void,
    stream: rtStream_t,
    _flags: u32,
    config: In<rtTaskCfgInfo_t>,
) -> rtError_t {
    guard(|| {
        let kernel = runtime().functions.kernel_of(stub.addr())?;
        launch_ex(kernel, blocks, args.input(), &*runtime().own_stream(stream)?, Some(config))
    })
}

/// The same, by tiling key.
#[unsafe(no_mangle)]
pub extern "C" fn rtKernelLaunchWithHandleV2(
    handle: *mut c_void,
    tiling_key: u64,
    blocks: u32,
    args: Out<rtArgsEx_t>,
    _sm: *mut c_void,
    stream: rtStream_t,
    config: In<rtTaskCfgInfo_t>,
) -> rtError_t {
    guard(|| {
        let kernel = runtime().binaries.get(handle)?.kernel(tiling_key)?;
        launch_ex(kernel, blocks, args.input(), &*runtime().own_stream(stream)?, Some(config))
    })
}

/// Makes an `rtArgsEx_t` for the `bytes + host_bytes` at `data`, with `isNoNeedH2DCopy` set.
/// Callers read it to learn the layout.
#[unsafe(no_mangle)]
pub extern "C" fn rtCreateLaunchArgs(
    bytes: usize,
    host_bytes: usize,
    _host_inputs: usize,
    data: *mut c_void,
    handle: Out<*mut c_void>,
) -> rtError_t {
    guard(|| {
        let total = bytes.saturating_add(host_bytes);
        let fits = (1..=MAX_ARGS_BYTES).contains(&total);
        ensure!(fits, PARAM_INVALID, "arguments have 1 to {MAX_ARGS_BYTES} bytes, not {total}");
        // SAFETY: it is integers and raw pointers.
        let zeros = unsafe { std::mem::zeroed() };
        let args = rtArgsEx_t { args: data, argsSize: total as u32, isNoNeedH2DCopy: 1, ..zeros };
        handle.set_handle(|| Ok(runtime().launch_args.add(args)))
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
pub extern "C" fn rtSetExceptionExtInfo(info: In<rtArgsSizeInfo_t>) -> rtError_t {
    guard(|| {
        let info = info.read("the info")?;
        thread::with(|it| it.size_info.set((info.infoAddr.expose_provenance(), info.atomicIndex)));
        Ok(())
    })
}
