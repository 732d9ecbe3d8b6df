//! Finds the OpenMP runtime that a work function may use. This library links to none.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr, slice};

use libc::{RTLD_DEFAULT, RTLD_LAZY, RTLD_NOLOAD, dlclose, dlopen, dlsym};

use crate::functions::locate;

/// Whether the host has said that circuits contain OpenMP loops.
pub(crate) static IS_DECLARED: AtomicBool = AtomicBool::new(false);

/// What code from LLVM and from GCC calls to open a region, or how the name of that begins.
const ENTRIES: [&CStr; 2] = [c"__kmpc_fork_call", c"GOMP_parallel"];
/// How long a team that has been left spins, where LLVM's default is 200 ms.
const SPIN_MS: c_int = 1;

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

    fn mentions(&self, name: &CStr) -> bool {
        let name = name.to_bytes();
        self.symbol_names().is_some_and(|all| all.windows(name.len()).any(|part| part == name))
    }

    fn open(&self) -> *mut c_void {
        // SAFETY: the name is the loader's own, and nothing new is loaded.
        unsafe { dlopen(self.name, RTLD_LAZY | RTLD_NOLOAD) }
    }

    /// The address that an import of `name` gets, or null.
    fn resolve(&self, name: &CStr) -> *mut c_void {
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

type Setter = unsafe extern "C" fn(c_int);

/// An OpenMP runtime. Its settings are per thread.
pub(crate) struct OpenMp {
    set_num_threads: Setter,
    set_blocktime: Option<Setter>,
}

impl OpenMp {
    /// The runtime with which the code of `module` opens regions, if it opens any. Code that a JIT
    /// has made has no module, so there the host's word counts.
    pub(crate) fn used_by(module: Option<&Module>) -> Option<&'static Self> {
        let entry = ENTRIES.into_iter().find_map(|name| {
            let address = match module {
                Some(module) => module.mentions(name).then(|| module.resolve(name))?,
                // SAFETY: it only looks a name up.
                None => unsafe { dlsym(RTLD_DEFAULT, name.as_ptr()) },
            };
            (!address.is_null() && (module.is_some() || IS_DECLARED.load(Relaxed)))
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
        crate::fork::excluded(|| {
            let mut known = crate::runtime::lock(&KNOWN);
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
