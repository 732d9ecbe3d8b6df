//! Work functions: a name and a callable for each, and whether it may open OpenMP regions.

use std::collections::HashMap;
use std::ffi::{CStr, c_char, c_void};
use std::sync::Mutex;
use std::{mem, ptr};

use rustc_hash::FxHashMap;
use sys::limits::MAX_NAME_BYTES;

use crate::loader::{count_unloads, locate};
use crate::loans;
use crate::lock;
use crate::openmp::OpenMp;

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
    /// The loader's count of unloaded libraries. The two maps by address are valid only while it is
    /// unchanged.
    unloads: u64,
    functions: FxHashMap<usize, Function>,
    modules: FxHashMap<usize, Option<&'static OpenMp>>,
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

impl Functions {
    /// Forgets all addresses if a library has been unloaded. Hosts close circuits without telling
    /// us, and the next one may be loaded at the same address.
    pub(crate) fn forget_unloaded(&self) {
        let unloads = count_unloads();
        let mut known = lock(&self.0);
        if mem::replace(&mut known.unloads, unloads) != unloads {
            known.functions.clear();
            known.modules.clear();
        }
    }

    /// `register` makes the callable for a name that has none yet.
    pub(crate) fn get(&self, work: *const c_void, register: impl FnOnce(&str) -> i32) -> Function {
        let known = lock(&self.0).functions.get(&work.addr()).copied();
        known.unwrap_or_else(|| self.add(work, register))
    }

    /// The loader is never called under the lock: a library's constructor may be running a circuit.
    #[cold]
    fn add(&self, work: *const c_void, register: impl FnOnce(&str) -> i32) -> Function {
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
        let callable = *known.callables.entry(name).or_insert_with_key(|name| register(name));
        let function = Function { address: work.addr(), callable, openmp, lends };
        known.functions.insert(function.address, function);
        function
    }
}
