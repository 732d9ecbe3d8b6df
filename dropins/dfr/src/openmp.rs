//! Finds the OpenMP runtime that a work function may use. This library links to none.

use std::ffi::{CStr, c_int, c_void};
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr};

use libc::{RTLD_DEFAULT, dlsym};

use crate::fork;
use crate::host::HOST;
use crate::loader::{Module, locate};
use crate::lock;

/// What code from LLVM and from GCC calls to open a region, or how the name of that begins.
const ENTRIES: [&CStr; 2] = [c"__kmpc_fork_call", c"GOMP_parallel"];
/// How long an idle team spins. LLVM's default is 200 ms.
const SPIN_MS: c_int = 1;

type Setter = unsafe extern "C" fn(c_int);

/// An OpenMP runtime. Its settings are per thread.
pub(crate) struct OpenMp {
    set_num_threads: Setter,
    set_blocktime: Option<Setter>,
}

impl OpenMp {
    /// The runtime with which the code of `module` opens regions, if it opens any. Code that a JIT
    /// has made has no module, so for such code the host's `uses_openmp` decides.
    pub(crate) fn used_by(module: Option<&Module>) -> Option<&'static Self> {
        let entry = ENTRIES.into_iter().find_map(|name| {
            let address = match module {
                Some(module) => module.mentions(name).then(|| module.resolve(name))?,
                // SAFETY: it only looks a name up.
                None => unsafe { dlsym(RTLD_DEFAULT, name.as_ptr()) },
            };
            (!address.is_null() && (module.is_some() || HOST.uses_openmp.load(Relaxed)))
                .then_some(address)
        })?;
        // SAFETY: `entry` is in a loaded library, which is then never closed, so that the
        // functions stay. Both take an `int`.
        unsafe {
            let library = locate(entry).1?.open();
            let setter = |name: &CStr| {
                mem::transmute::<*mut c_void, Option<Setter>>(dlsym(library, name.as_ptr()))
            };
            let set_num_threads = setter(c"omp_set_num_threads")?;
            Some(Self { set_num_threads, set_blocktime: setter(c"kmp_set_blocktime") }.intern())
        }
    }

    /// The one copy of this, however many modules come and go.
    fn intern(self) -> &'static Self {
        static KNOWN: std::sync::Mutex<Vec<&OpenMp>> = std::sync::Mutex::new(Vec::new());
        fork::excluded(|| {
            let mut known = lock(&KNOWN);
            let is_same = |it: &&Self| ptr::fn_addr_eq(it.set_num_threads, self.set_num_threads);
            known.iter().copied().find(is_same).unwrap_or_else(|| {
                known.push(Box::leak(Box::new(self)));
                known[known.len() - 1]
            })
        })
    }

    pub(crate) fn set_team_size(&self, threads: u32) {
        // SAFETY: any thread may call it, with a positive number.
        unsafe { (self.set_num_threads)(threads as c_int) }
    }

    /// Keeps this thread's team from spinning on cores that other tasks have been given.
    pub(crate) fn shorten_spinning(&self) {
        // SAFETY: as above.
        self.set_blocktime.inspect(|set| unsafe { set(SPIN_MS) });
    }
}
