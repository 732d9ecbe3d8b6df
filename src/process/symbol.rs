//! Functions by library and name, which is how a spawned child finds them.

use std::ffi::{CStr, CString, OsStr, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, ptr};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LOCAL, RTLD_NOW};

use crate::call::{Function, TaskFn};
use crate::error::{Result, error};

/// A function that a shared library exports.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Symbol {
    pub(crate) library: PathBuf,
    pub(crate) name: CString,
}

impl Symbol {
    /// The name of `function`, if a shared library exports it. Another process cannot load the
    /// main program's functions.
    pub(crate) fn of(function: &Function) -> Option<Self> {
        let address = function.entry as *const c_void;
        let found = look_up(address)?;
        if found.dli_sname.is_null() || found.dli_saddr.cast_const() != address {
            return None;
        }
        // SAFETY: the call only reads. The value is the address of the main program's headers.
        let program = ptr::without_provenance(unsafe { libc::getauxval(libc::AT_PHDR) } as usize);
        if look_up(program).is_some_and(|program| program.dli_fbase == found.dli_fbase) {
            return None;
        }
        let library = loaded_as(address).or_else(|| mapped_file(address))?;
        // SAFETY: the loader's strings live as long as the library.
        Some(Self { library, name: unsafe { CStr::from_ptr(found.dli_sname) }.to_owned() })
    }

    /// A symbol that means the same after a `chdir`. A bare file name stays as it is, for the
    /// loader's search path.
    pub(crate) fn absolute(library: &Path, name: &CStr) -> Self {
        let is_path = library.as_os_str().as_bytes().contains(&b'/');
        let absolute = is_path.then(|| std::path::absolute(library).ok()).flatten();
        Self { library: absolute.unwrap_or_else(|| library.to_owned()), name: name.to_owned() }
    }

    /// Loads the library, for good, and finds the function. Its `user` is null.
    pub(crate) fn load(&self) -> Result<Function> {
        let refused = |cause: &dyn std::fmt::Display| {
            let (name, library) = (self.name.to_string_lossy(), self.library.display());
            error!(InvalidArgument, "cannot load {name} from {library}: {cause}")
        };
        let explain = |cause: libloading::Error| refused(&crate::error::loader_text(&cause));
        // SAFETY: whoever names a library vouches for its constructors and the function's type.
        let entry = unsafe {
            let library =
                Library::open(Some(&self.library), RTLD_NOW | RTLD_LOCAL).map_err(explain)?;
            let entry = *library.get::<TaskFn>(self.name.as_bytes_with_nul()).map_err(explain)?;
            library.into_raw();
            entry
        };
        Ok(Function { entry: entry.ok_or_else(|| refused(&"it is null"))?, user: ptr::null_mut() })
    }
}

/// Loads `libdistworker.so` for good, so that the libraries of callables find it as they did in the
/// host, whatever their search path. If it fails, theirs is the error to report.
pub(super) fn preload(library: &Path) {
    // SAFETY: it is the library that started this process, and has no constructors of its own.
    std::mem::forget(unsafe { Library::open(Some(library), RTLD_NOW | RTLD_GLOBAL) });
}

fn look_up(address: *const c_void) -> Option<libc::Dl_info> {
    // SAFETY: all zeros is a valid result, and the call accepts any address.
    unsafe {
        let mut found = std::mem::zeroed();
        (libc::dladdr(address, &mut found) != 0).then_some(found)
    }
}

/// The file whose code is at `address`, by a path that does not depend on the working directory.
#[cfg(feature = "capi")]
pub(crate) fn file_at(address: *const c_void) -> Option<PathBuf> {
    loaded_as(address).or_else(|| mapped_file(address))
}

/// The paths of this library. They differ if it was loaded through a link.
pub(crate) fn own_files() -> impl Iterator<Item = PathBuf> {
    let here = look_up as *const c_void;
    [loaded_as(here), mapped_file(here)].into_iter().flatten()
}

/// The path by which the code at `address` was loaded, unless that depends on what the working
/// directory was.
pub(super) fn loaded_as(address: *const c_void) -> Option<PathBuf> {
    let name = look_up(address).map(|found| found.dli_fname).filter(|name| !name.is_null())?;
    // SAFETY: the loader's strings live as long as the library.
    let path = Path::new(OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()));
    path.is_absolute().then(|| path.to_owned())
}

/// The real path of the file that is mapped at `address`.
pub(super) fn mapped_file(address: *const c_void) -> Option<PathBuf> {
    let maps = fs::read("/proc/self/maps").ok()?;
    maps.split(|&byte| byte == b'\n').find_map(|line| {
        let range = line.split(|&byte| byte == b' ').next()?;
        let (start, end) = str::from_utf8(range).ok()?.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
        let path = &line[line.iter().position(|&byte| byte == b'/')?..];
        (start?..end?).contains(&address.addr()).then(|| OsStr::from_bytes(path).into())
    })
}
