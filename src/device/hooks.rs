//! The hooks of `DistDeviceHooks` for any runtime. Every allocation is guarded, so that a kernel task
//! can check the buffers that it has written.

use std::cell::RefCell;
use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::os::unix::ffi::OsStrExt;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, Mutex, Weak};
use std::{ptr, slice};

use abi::DistDeviceHooks;

use super::runtime::is_path;
use super::{AllocOptions, Device, DeviceConfig, lock};
use crate::error::{error, panic_text};
use crate::{Call, Error, Result};

/// What the parameters of `dist_kernel_task_run` begin with when it is to open the device. A
/// [`runtime_key`] follows.
pub(crate) const OPEN: &[u8; 8] = b"memory/1";

/// A runtime key, and a device of that runtime.
type Opened = (Box<[u8]>, Weak<Device>);

/// The devices that hold copies in this process.
static OPENED: Mutex<Vec<Opened>> = Mutex::new(Vec::new());

thread_local! {
    /// The cause that a hook has returned last on this thread.
    static CAUSE: RefCell<CString> = RefCell::default();
}

/// The names of a runtime and of its chip, each with a NUL. A path is made absolute, as a chip may
/// be in another directory.
pub(crate) fn runtime_key(runtime: &CStr, soc: &CStr) -> Result<Vec<u8>> {
    let runtime = OsStr::from_bytes(runtime.to_bytes());
    let runtime = match is_path(runtime) {
        true => std::path::absolute(runtime)
            .map_err(|cause| Error::system("find the working directory", cause))?,
        false => runtime.into(),
    };
    Ok([runtime.as_os_str().as_bytes(), &[0], soc.to_bytes_with_nul()].concat())
}

pub(super) fn open_device(key: &[u8], id: i32) -> Result<Box<Device>> {
    let mut names = key.split_inclusive(|&byte| byte == 0).flat_map(CStr::from_bytes_with_nul);
    let garbled = || error!(InvalidArgument, "its parameters name no runtime");
    let (runtime, soc) = names.next().zip(names.next()).ok_or_else(garbled)?;
    let soc = Some(soc).filter(|soc| !soc.is_empty());
    Device::open(DeviceConfig { runtime, soc, id, ..DeviceConfig::default() })
}

/// The device in which the copies of chip `id` lie, if these hooks have opened it.
pub(super) fn opened(key: &[u8], id: i32) -> Option<Arc<Device>> {
    let opened = lock(&OPENED);
    let mut devices =
        opened.iter().filter(|(known, _)| **known == *key).flat_map(|it| it.1.upgrade());
    devices.find(|device| device.id == id && device.check_usable().is_ok())
}

/// `DistDeviceMemory.open`, for the runtime with `key`.
pub(super) fn open(call: &Call, key: &[u8]) -> Result<()> {
    let hooks = call.args().first().filter(|arg| arg.bytes >= size_of::<DistDeviceHooks>());
    let hooks = hooks.ok_or_else(|| error!(InvalidArgument, "it was given no room for hooks"))?;
    let device = match opened(key, call.device_id) {
        Some(device) => device,
        None => {
            let device = Arc::from(open_device(key, call.device_id)?);
            let mut opened = lock(&OPENED);
            opened.retain(|(_, device)| device.strong_count() != 0);
            opened.push((key.into(), Arc::downgrade(&device)));
            device
        }
    };
    // Kernels need room for workspaces, and the CPU device's memory is the whole machine's.
    let quarters = if device.runtime.is_cpu() { 1 } else { 3 };
    let filled = DistDeviceHooks {
        capacity: device.free_bytes().unwrap_or(0) / 4 * quarters,
        user: Arc::into_raw(device).cast_mut().cast(),
        alloc: Some(alloc),
        free: Some(free),
        copy_in: Some(copy_in),
        copy_out: Some(copy_out),
        copy_within: Some(copy_within),
        close: Some(close),
        clear: Some(clear),
        ..DistDeviceHooks::default()
    };
    // SAFETY: the argument has room for them.
    unsafe { hooks.ptr.cast::<DistDeviceHooks>().write_unaligned(filled) };
    Ok(())
}

/// Runs the `body` of a hook, and gives what the hook returns.
///
/// # Safety
/// `user` is that of hooks which have not been closed.
unsafe fn hook(user: *mut c_void, body: impl FnOnce(&Device) -> Result<()>) -> *const c_char {
    // SAFETY: by the contract.
    let device = unsafe { &*user.cast::<Device>() };
    let cause = match panic::catch_unwind(AssertUnwindSafe(|| body(device))) {
        Ok(Ok(())) => return ptr::null(),
        Ok(Err(error)) => error.to_string(),
        Err(panic) => format!("internal error: {}", panic_text(&*panic)),
    };
    CAUSE.set(CString::new(cause).unwrap_or_default());
    CAUSE.with_borrow(|cause| cause.as_ptr())
}

unsafe extern "C" fn alloc(
    user: *mut c_void,
    bytes: usize,
    out: *mut *mut c_void,
) -> *const c_char {
    let options = AllocOptions { is_guarded: true, ..AllocOptions::default() };
    // SAFETY: the engine passes `user`, and room for the address.
    unsafe {
        hook(user, |device| {
            device.alloc(bytes, options).map(|it| out.write(ptr::with_exposed_provenance_mut(it)))
        })
    }
}

unsafe extern "C" fn free(user: *mut c_void, address: *mut c_void) {
    // SAFETY: the engine passes `user`.
    unsafe { hook(user, |device| device.free(address.addr())) };
}

unsafe extern "C" fn copy_in(
    user: *mut c_void,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
) -> *const c_char {
    // SAFETY: the engine passes `user`, and bytes of the host that nobody writes.
    unsafe {
        hook(user, |device| device.write(to.addr(), slice::from_raw_parts(from.cast(), bytes)))
    }
}

unsafe extern "C" fn copy_out(
    user: *mut c_void,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
) -> *const c_char {
    // SAFETY: the engine passes `user`, and bytes of the host that nobody uses.
    unsafe {
        hook(user, |device| device.read(from.addr(), slice::from_raw_parts_mut(to.cast(), bytes)))
    }
}

unsafe extern "C" fn copy_within(
    user: *mut c_void,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
) -> *const c_char {
    // SAFETY: the engine passes `user`.
    unsafe { hook(user, |device| device.copy(to.addr(), from.addr(), bytes)) }
}

unsafe extern "C" fn clear(user: *mut c_void, address: *mut c_void, bytes: usize) -> *const c_char {
    // SAFETY: the engine passes `user`.
    unsafe { hook(user, |device| device.zero(address.addr(), bytes)) }
}

unsafe extern "C" fn close(user: *mut c_void) {
    // SAFETY: `open` has made it from an `Arc`, and no hook follows.
    crate::error::contain_panic(|| drop(unsafe { Arc::from_raw(user.cast::<Device>()) }));
}
