//! How this code came into the process.

use std::ffi::c_void;
use std::mem::MaybeUninit;

fn object_at(address: *const c_void) -> Option<*mut c_void> {
    let mut info = MaybeUninit::<libc::Dl_info>::zeroed();
    // SAFETY: `dladdr` takes any address and only writes `info`, for which zeros are valid.
    unsafe { (libc::dladdr(address, info.as_mut_ptr()) != 0).then(|| info.assume_init().dli_fbase) }
}

/// Whether this code lies in a shared library, and so has a Rust runtime to itself.
pub(crate) fn is_shared_library() -> bool {
    // SAFETY: it only reads the auxiliary vector.
    let program = unsafe { libc::getauxval(libc::AT_PHDR) };
    object_at(is_shared_library as *const c_void) != object_at(program as *const c_void)
}
