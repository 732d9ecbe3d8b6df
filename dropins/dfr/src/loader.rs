//! What the dynamic loader knows of the libraries in this process.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::{mem, ptr, slice};

use libc::{RTLD_DEFAULT, RTLD_LAZY, RTLD_NOLOAD, dlclose, dlopen, dlsym};

use crate::fork;

/// The start of `struct link_map`: a loaded library or program.
#[repr(C)]
pub(crate) struct Module {
    base: usize,
    name: *const c_char,
    /// Tags and their values, up to tag 0.
    dynamic: *const [usize; 2],
}

impl Module {
    /// The names of the symbols that it imports and exports.
    fn symbol_names(&self) -> Option<&[u8]> {
        const STRTAB: usize = 5;
        const STRSZ: usize = 10;
        // SAFETY: the loader has mapped the section, and the table that it names, with the module.
        unsafe {
            let entries = (0..).map(|index| self.dynamic.add(index).read());
            let entries = entries.take_while(|&[tag, _]| tag != 0);
            let value = |wanted| Some(entries.clone().find(|&[tag, _]| tag == wanted)?[1]);
            // Some loaders relocate the entry, and some do not.
            let start = value(STRTAB).map(|at| if at < self.base { at + self.base } else { at })?;
            Some(slice::from_raw_parts(ptr::with_exposed_provenance(start), value(STRSZ)?))
        }
    }

    pub(crate) fn mentions(&self, name: &CStr) -> bool {
        let name = name.to_bytes();
        self.symbol_names().is_some_and(|all| all.windows(name.len()).any(|part| part == name))
    }

    pub(crate) fn open(&self) -> *mut c_void {
        // SAFETY: the name is the loader's own, and nothing new is loaded.
        unsafe { dlopen(self.name, RTLD_LAZY | RTLD_NOLOAD) }
    }

    /// The address that an import of `name` gets, or null.
    pub(crate) fn resolve(&self, name: &CStr) -> *mut c_void {
        let handle = self.open();
        // SAFETY: `handle` is ours, or null, which stands for the default scope.
        unsafe {
            let global = dlsym(RTLD_DEFAULT, name.as_ptr());
            let address = if global.is_null() { dlsym(handle, name.as_ptr()) } else { global };
            if !handle.is_null() {
                dlclose(handle);
            }
            address
        }
    }
}

/// What the loader knows of an address.
///
/// # Safety
/// The code stays loaded while the result is used.
pub(crate) unsafe fn locate<'a>(address: *const c_void) -> (libc::Dl_info, Option<&'a Module>) {
    const LINKMAP: c_int = 2;
    // SAFETY: zeros are a valid `Dl_info`, and the call writes only its two results.
    unsafe {
        let (mut info, mut module) = (mem::zeroed(), ptr::null_mut());
        let is_found = libc::dladdr1(address, &mut info, &mut module, LINKMAP) != 0;
        (info, module.cast::<Module>().as_ref().filter(|_| is_found))
    }
}

/// How many libraries have been unloaded so far.
pub(crate) fn count_unloads() -> u64 {
    unsafe extern "C" fn read(info: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
        // SAFETY: the loader gives a live `info`, and `to` is the `u64` below.
        unsafe { to.cast::<u64>().write((*info).dlpi_subs) };
        1
    }
    let mut unloads = 0_u64;
    // A child that is forked during this call would find the loader's lock taken for good.
    // SAFETY: the callback is given what it expects.
    fork::excluded(|| unsafe { libc::dl_iterate_phdr(Some(read), (&raw mut unloads).cast()) });
    unloads
}
