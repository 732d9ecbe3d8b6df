//! Functions by library and name, which is how a spawned child finds them.

use std::ffi::{CStr, CString, OsString, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::ptr;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LOCAL, RTLD_NOW};
use serde::{Deserialize, Serialize};

use crate::call::{Function, TaskFn};
use crate::error::{Result, error};
use crate::os::library::{file_at, is_in_program, look_up};

/// A function that a shared library exports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Symbol {
    /// No `PathBuf`, since serde refuses one that is not UTF-8.
    library: OsString,
    name: CString,
}

impl Symbol {
    /// The name of `function`, if a shared library exports it. Another process cannot load the
    /// main program's functions.
    pub(crate) fn of(function: &Function) -> Option<Self> {
        let address = function.entry as *const c_void;
        let found = look_up(address)?;
        let is_exported = !found.dli_sname.is_null() && found.dli_saddr.cast_const() == address;
        if !is_exported || is_in_program(address) {
            return None;
        }
        let library = file_at(address)?.into();
        // SAFETY: the loader's strings live as long as the library.
        Some(Self { library, name: unsafe { CStr::from_ptr(found.dli_sname) }.to_owned() })
    }

    /// A symbol that means the same after a `chdir`. A bare file name stays as it is, for the
    /// loader's search path.
    pub(crate) fn absolute(library: &Path, name: &CStr) -> Self {
        let is_path = library.as_os_str().as_bytes().contains(&b'/');
        let absolute = is_path.then(|| std::path::absolute(library).ok()).flatten();
        Self { library: absolute.as_deref().unwrap_or(library).into(), name: name.to_owned() }
    }

    pub(crate) fn name(&self) -> std::borrow::Cow<'_, str> {
        self.name.to_string_lossy()
    }

    /// Loads the library, for good, and finds the function. Its `user` is null.
    pub(crate) fn load(&self) -> Result<Function> {
        let refused = |cause: &dyn std::fmt::Display| {
            let (name, library) = (self.name(), self.library.display());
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
    // SAFETY: it is this library, whose constructor only sets up its own state.
    std::mem::forget(unsafe { Library::open(Some(library), RTLD_NOW | RTLD_GLOBAL) });
}
