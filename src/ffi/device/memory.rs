//! Device memory.

use std::ffi::{c_char, c_void};
use std::ptr;

use abi::DistDeviceBufferFlags::DIST_DEVICE_BUFFER_GUARDED;
use abi::{DistDeviceBufferConfig, DistOverrun, DistStatus};

use super::{make, on};
use crate::Result;
use crate::device::{AllocOptions, Device, Overrun};
use crate::ffi::boundary::{
    array, check_flags, checked_array, optional_text, output, path, text, with_optional,
};
use crate::limits::MAX_ARG_BYTES;

/// # Safety
/// `config` and its name are null or live.
unsafe fn with_alloc_options<R>(
    config: *const DistDeviceBufferConfig,
    body: impl FnOnce(AllocOptions<'_>) -> Result<R>,
) -> Result<R> {
    // SAFETY: by the contract.
    unsafe {
        with_optional(config, "config", |from| {
            check_flags(from.flags, DIST_DEVICE_BUFFER_GUARDED as u32)?;
            let name = &optional_text(from.name).unwrap_or_default().to_string_lossy();
            body(AllocOptions { name, is_guarded: from.flags != 0, memory_type: from.memory_type })
        })
    }
}

/// Allocates device memory, aligned to 512, and fills the padding behind it, which reaches 32 bytes
/// past the next multiple of 32. `config` may be NULL. `*out` is NULL after a failure.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_alloc(
    device: *mut Device,
    bytes: usize,
    config: *const DistDeviceBufferConfig,
    out: *mut *mut c_void,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        make(device, out, |device| with_alloc_options(config, |how| device.alloc(bytes, how)))
    }
}

/// The same, with a copy of `data`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_upload(
    device: *mut Device,
    data: *const c_void,
    bytes: usize,
    config: *const DistDeviceBufferConfig,
    out: *mut *mut c_void,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        make(device, out, |device| {
            let data = array(data.cast(), bytes, MAX_ARG_BYTES, "data")?;
            with_alloc_options(config, |how| device.upload(data, how))
        })
    }
}

/// The same, with the content of a file, whose size goes to `*bytes`.
///
/// Errors: `DIST_SYSTEM_ERROR` if it cannot be read.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_upload_file(
    device: *mut Device,
    file: *const c_char,
    config: *const DistDeviceBufferConfig,
    out: *mut *mut c_void,
    bytes: *mut usize,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        make(device, out, |device| {
            let (bytes, file) = (output(bytes, "bytes", 0)?, path(text(file, "file")?));
            let address;
            (address, *bytes) = with_alloc_options(config, |how| device.upload_file(file, how))?;
            Ok(address)
        })
    }
}

/// Copies host memory to the device now, without waiting for any stream.
///
/// Errors: `DIST_INVALID_ARGUMENT` if it would run past the end of a buffer of `device`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_write(
    device: *mut Device,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        on(device, |device| {
            device.write(to.addr(), array(from.cast(), bytes, MAX_ARG_BYTES, "from")?)
        })
    }
}

/// The same from the device to the host. A buffer's padding and guard may be read too.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_read(
    device: *mut Device,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        on(device, |device| {
            device.read(from.addr(), &mut *checked_array(to.cast(), bytes, MAX_ARG_BYTES, "to")?)
        })
    }
}

/// The same within the device.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_copy(
    device: *mut Device,
    to: *mut c_void,
    from: *const c_void,
    bytes: usize,
) -> DistStatus {
    // SAFETY: the caller passes null or a live device.
    unsafe { on(device, |device| device.copy(to.addr(), from.addr(), bytes)) }
}

/// The same from the device to a file, which is replaced.
///
/// Errors: `DIST_SYSTEM_ERROR` if it cannot be written.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_download_file(
    device: *mut Device,
    file: *const c_char,
    from: *const c_void,
    bytes: usize,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers.
    unsafe {
        on(device, |device| device.download_file(from.addr(), bytes, path(text(file, "file")?)))
    }
}

/// Frees a buffer at once: synchronise the streams that use it first. NULL is ignored.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_free(device: *mut Device, address: *mut c_void) -> DistStatus {
    // SAFETY: the caller passes null or a live device.
    unsafe {
        on(device, |device| if address.is_null() { Ok(()) } else { device.free(address.addr()) })
    }
}

/// Looks at the guards of all guarded buffers. It puts up to `capacity` overruns in the caller's
/// array `out`, and their whole number in `*count` unless that is NULL. Writes within a buffer's last
/// block of 32 bytes are not seen, since kernels move whole blocks.
///
/// Errors: `DIST_DEVICE_ERROR`, with the class `DIST_FAULT_OVERRUN`, if there are any.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_device_check_guards(
    device: *mut Device,
    out: *mut DistOverrun,
    capacity: usize,
    count: *mut usize,
) -> DistStatus {
    // SAFETY: the caller passes null or live pointers, and at most `capacity` entries are written.
    unsafe {
        let count = output(count, "count", 0).ok();
        on(device, |device| {
            checked_array(out, capacity, usize::MAX, "out")?;
            let found = device.overruns()?;
            count.into_iter().for_each(|count| *count = found.len());
            for (index, &Overrun { address, bytes, excess, .. }) in
                found.iter().take(capacity).enumerate()
            {
                let address = ptr::with_exposed_provenance_mut(address);
                out.add(index).write(DistOverrun { address, bytes, excess });
            }
            Overrun::report(&found)
        })
    }
}
