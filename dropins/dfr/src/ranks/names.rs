//! How a work function is found on another rank: by its symbol, or else by the order of its
//! registration. The root uses a name only if that leads back to the function on the root itself.

use std::ffi::{CStr, CString, c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;

use libc::{RTLD_LAZY, RTLD_NOLOAD, dlclose, dlopen, dlsym};

use crate::fork;
use crate::host::HOST;
use crate::loader::locate;
use crate::lock;

pub(crate) fn register(work: *const c_void) {
    let mut all = lock(&HOST.work_functions);
    if !all.contains(&work.addr()) {
        all.push(work.expose_provenance());
    }
}

pub(super) fn forget_registered() {
    lock(&HOST.work_functions).clear();
}

/// The name of a function that has no symbol. It includes the count, so that a rank which has
/// registered a different number of functions finds none.
fn numbered(index: usize, count: usize) -> String {
    format!("work function {} of {count}", index + 1)
}

/// A handle of each module that is loaded. It keeps them loaded, so it lives for one call.
pub(super) struct Modules(Vec<usize>);

impl Modules {
    pub(super) fn open() -> Self {
        unsafe extern "C" fn add(
            info: *mut libc::dl_phdr_info,
            _: usize,
            to: *mut c_void,
        ) -> c_int {
            // SAFETY: the loader gives a live `info` with a name, and `to` is the list below.
            unsafe { (*to.cast::<Vec<CString>>()).push(CStr::from_ptr((*info).dlpi_name).into()) };
            0
        }
        let mut paths = Vec::<CString>::new();
        // SAFETY: the callback is given what it expects.
        fork::excluded(|| unsafe { libc::dl_iterate_phdr(Some(add), (&raw mut paths).cast()) });
        // SAFETY: nothing new is loaded. The program's own path is empty, which names it.
        let open = |path: &CString| unsafe { dlopen(path.as_ptr(), RTLD_LAZY | RTLD_NOLOAD) };
        Self(
            paths.iter().map(|path| open(path).expose_provenance()).filter(|&it| it != 0).collect(),
        )
    }

    /// The address of `name` in the registered circuit, or else in the only module that has it.
    fn symbol(&self, name: &CStr) -> Option<usize> {
        let look = |&handle: &usize| {
            // SAFETY: the handle is open.
            Some(unsafe { dlsym(handle as _, name.as_ptr()) }.expose_provenance())
                .filter(|&it| it != 0)
        };
        self.0.iter().find(|&&it| it == HOST.circuit.load(Relaxed)).and_then(look).or_else(|| {
            let mut found = self.0.iter().filter_map(look);
            found.next().filter(|&first| found.all(|other| other == first))
        })
    }

    pub(super) fn name_of(&self, work: *const c_void) -> Option<String> {
        // SAFETY: the function is about to be run, so it is loaded, and so is its name.
        let symbol = unsafe { locate(work).0.dli_sname.as_ref().map(|it| CStr::from_ptr(it)) };
        let symbol = symbol.filter(|name| self.symbol(name) == Some(work.addr()));
        symbol.and_then(|name| name.to_str().ok()).map(String::from).or_else(|| {
            let all = lock(&HOST.work_functions);
            Some(numbered(all.iter().position(|&it| it == work.addr())?, all.len()))
        })
    }

    pub(super) fn find(&self, name: &str) -> Option<usize> {
        self.symbol(&CString::new(name).ok()?).or_else(|| {
            let all = lock(&HOST.work_functions);
            (0..all.len()).find(|&index| numbered(index, all.len()) == name).map(|index| all[index])
        })
    }
}

impl Drop for Modules {
    fn drop(&mut self) {
        // SAFETY: each was opened once, by `open`.
        self.0.iter().for_each(|&handle| _ = unsafe { dlclose(handle as _) });
    }
}
