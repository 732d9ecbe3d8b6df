//! Work functions: a name and a callable for each, and whether it may open OpenMP regions.

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::sync::Mutex;
use std::{mem, ptr};

use rustc_hash::FxHashMap;
use sys::limits::MAX_NAME_BYTES;

use crate::openmp::{Module, OpenMp};
use crate::runtime::{Runtime, lock};
use crate::{fork, loans, task};

/// Further work functions share one name, so that a host never runs out of callables.
const MOST_NAMES: usize = 1 << 19;

#[derive(Clone, Copy)]
pub(crate) struct Function {
    pub(crate) address: usize,
    pub(crate) callable: i32,
    pub(crate) openmp: Option<&'static OpenMp>,
    /// See [`loans`].
    pub(crate) lends: bool,
}

#[derive(Default)]
pub(crate) struct Functions(Mutex<Known>);

#[derive(Default)]
struct Known {
    callables: HashMap<String, i32>,
    /// The loader's count of unloads. The two maps of addresses are good only while it stands.
    unloads: u64,
    functions: FxHashMap<usize, Function>,
    modules: FxHashMap<usize, Option<&'static OpenMp>>,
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

/// The symbol, or else the file and the offset, which `addr2line` takes.
fn name(address: usize, info: &libc::Dl_info) -> String {
    let text = |at: *const c_char| {
        // SAFETY: the loader gives null or a string.
        (!at.is_null()).then(|| unsafe { CStr::from_ptr(at) }.to_string_lossy())
    };
    let mut name = match (text(info.dli_sname), text(info.dli_fname)) {
        (Some(symbol), _) if info.dli_saddr.addr() == address => symbol.into_owned(),
        (_, Some(path)) => {
            let file = path.rsplit('/').next().unwrap_or_default();
            format!("{file}+{:#x}", address - info.dli_fbase.addr())
        }
        _ => format!("{address:#x}"),
    };
    name.truncate(name.floor_char_boundary(MAX_NAME_BYTES));
    name
}

fn count_unloads() -> u64 {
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

impl Functions {
    /// Hosts close circuits unannounced, and the next may come to lie at the same address.
    pub(crate) fn forget_unloaded(&self) {
        let unloads = count_unloads();
        let mut known = lock(&self.0);
        if mem::replace(&mut known.unloads, unloads) != unloads {
            known.functions.clear();
            known.modules.clear();
        }
    }

    pub(crate) fn get(&self, runtime: &Runtime, work: *const c_void) -> Function {
        let known = lock(&self.0).functions.get(&work.addr()).copied();
        known.unwrap_or_else(|| self.add(runtime, work))
    }

    /// The loader is never called under the lock: a library's constructor may be running a circuit.
    #[cold]
    fn add(&self, runtime: &Runtime, work: *const c_void) -> Function {
        // SAFETY: the function is about to be run, so it is loaded.
        let (info, module) = unsafe { locate(work) };
        let key = module.map(|module| ptr::from_ref(module).addr());
        let seen = key.and_then(|key| lock(&self.0).modules.get(&key).copied());
        let openmp = seen.unwrap_or_else(|| OpenMp::used_by(module));
        let mut name = name(work.addr(), &info);
        let lends = loans::apply_to(&name, module.is_none());

        let mut known = lock(&self.0);
        known.modules.extend(key.map(|key| (key, openmp)));
        if known.callables.len() >= MOST_NAMES && !known.callables.contains_key(&name) {
            name = "work function".into();
        }
        let callable = *known.callables.entry(name).or_insert_with_key(|name| {
            // SAFETY: `run` takes the runtime as its `user`, and that outlives its worker.
            unsafe { runtime.worker.register(name, task::run, ptr::from_ref(runtime).cast()) }
        });
        let function = Function { address: work.addr(), callable, openmp, lends };
        known.functions.insert(function.address, function);
        function
    }
}
