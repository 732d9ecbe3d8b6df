//! Lets a forked process open OpenMP regions after the host has.
//!
//! GCC's runtime, libgomp, keeps a pool of threads for each thread that has opened a region. A fork
//! copies the record of that pool but not its threads, so the next region would wait for them for
//! ever. The record is in the library's thread-local storage. The new process therefore resets that
//! storage to what a new thread starts with, and libgomp makes a new pool when it needs one.
//!
//! Calling `omp_pause_resource_all` before the fork would end the host's threads, and the copies of
//! libgomp that many Python wheels carry are too old to have it. The runtimes of LLVM and Intel
//! need nothing, as they have fork handlers.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::os::unix::ffi::OsStrExt;
use std::{ptr, slice};

use libloading::os::unix::{Library, RTLD_LAZY};

use crate::os::library;

/// The functions that get and set each `int` setting that libgomp keeps for a thread. Setting
/// `nested` changes the levels, so it comes before them.
const SETTINGS: [[&CStr; 2]; 4] = [
    [c"omp_get_max_threads", c"omp_set_num_threads"],
    [c"omp_get_dynamic", c"omp_set_dynamic"],
    [c"omp_get_nested", c"omp_set_nested"],
    [c"omp_get_max_active_levels", c"omp_set_max_active_levels"],
];

type Getter = unsafe extern "C" fn() -> c_int;
type Setter = unsafe extern "C" fn(c_int);
type ScheduleGetter = unsafe extern "C" fn(*mut c_int, *mut c_int);
type ScheduleSetter = unsafe extern "C" fn(c_int, c_int);

/// The thread-local storage of a shared library.
struct Storage {
    library: CString,
    /// The loader's number for it.
    module: usize,
    /// The bytes that it starts with in a new thread. The rest of its `bytes` starts as zeros.
    image: *const [u8],
    bytes: usize,
}

/// One copy of libgomp, which stays loaded while this lives.
pub(super) struct Runtime {
    _library: Library,
    storage: Storage,
    /// The calling thread's copy of the storage.
    memory: *mut u8,
    settings: Vec<(Setter, c_int)>,
    schedule: Option<(ScheduleSetter, c_int, c_int)>,
}

/// The copies of libgomp in this process, under whatever name, as the calling thread has them.
pub(super) fn runtimes() -> Vec<Runtime> {
    unsafe extern "C" fn note(info: *mut libc::dl_phdr_info, _: usize, all: *mut c_void) -> c_int {
        // SAFETY: the loader describes a loaded library, and `all` is the list below.
        unsafe {
            let info = &*info;
            let segments = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            if let Some(segment) = segments.iter().find(|it| it.p_type == libc::PT_TLS) {
                let image = ptr::with_exposed_provenance((info.dlpi_addr + segment.p_vaddr) as _);
                (*all.cast::<Vec<Storage>>()).push(Storage {
                    library: CStr::from_ptr(info.dlpi_name).into(),
                    module: info.dlpi_tls_modid,
                    image: ptr::slice_from_raw_parts(image, segment.p_filesz as usize),
                    bytes: segment.p_memsz as usize,
                });
            }
        }
        0
    }
    let mut all = Vec::<Storage>::new();
    // SAFETY: the callback is given the list that it expects.
    crate::os::without_forks(|| unsafe {
        libc::dl_iterate_phdr(Some(note), (&raw mut all).cast())
    });
    // The main program has no name.
    all.into_iter().filter(|it| !it.library.is_empty()).filter_map(Runtime::open).collect()
}

impl Storage {
    /// The function `name`, if its `library` defines it and not merely one that it depends on.
    ///
    /// # Safety
    /// The function is an `F`.
    unsafe fn find<F: Copy>(&self, library: &Library, name: &CStr) -> Option<F> {
        // SAFETY: by the contract. The loader's strings live as long as their library.
        unsafe {
            let symbol = library.get::<F>(name).ok()?;
            let function = *symbol;
            let owner = CStr::from_ptr(library::look_up(symbol.as_raw_ptr())?.dli_fname);
            (owner == &*self.library).then_some(function)
        }
    }
}

impl Runtime {
    /// `None` if the library of `storage` is not libgomp.
    fn open(storage: Storage) -> Option<Self> {
        unsafe extern "C" {
            /// The ELF ABI's way to a module's storage. It takes the module and an offset.
            fn __tls_get_addr(index: *const [usize; 2]) -> *mut u8;
        }
        let name = OsStr::from_bytes(storage.library.to_bytes());
        // SAFETY: nothing is loaded. The functions have the types that OpenMP gives them.
        unsafe {
            let library = Library::open(Some(name), RTLD_LAZY | libc::RTLD_NOLOAD).ok()?;
            let defines = |function| storage.find::<*const c_void>(&library, function).is_some();
            if !defines(c"GOMP_parallel_start") || defines(c"__kmpc_end") {
                return None;
            }
            let memory = __tls_get_addr(&[storage.module, 0]);
            let setting = |[get, set]: [&CStr; 2]| {
                Some((storage.find(&library, set)?, storage.find::<Getter>(&library, get)?()))
            };
            let settings = SETTINGS.into_iter().filter_map(setting).collect();
            let get = storage.find::<ScheduleGetter>(&library, c"omp_get_schedule");
            let schedule =
                get.zip(storage.find(&library, c"omp_set_schedule")).map(|(get, set)| {
                    let (mut kind, mut chunk) = (0, 0);
                    get(&mut kind, &mut chunk);
                    (set, kind, chunk)
                });
            Some(Self { _library: library, storage, memory, settings, schedule })
        }
    }

    /// Makes the runtime forget the threads that were left behind in a fork. Its settings stay.
    ///
    /// # Safety
    /// This is the thread that found the runtime, in a fork, and it never returns to an OpenMP
    /// region that it was in.
    pub(super) unsafe fn forget_threads(&self) {
        let Storage { image, bytes, .. } = self.storage;
        // SAFETY: the storage is this thread's and has `bytes`, of which the image is a part. The
        // settings are values that the runtime itself has given.
        unsafe {
            self.memory.write_bytes(0, bytes);
            self.memory.copy_from_nonoverlapping(image.cast(), image.len());
            self.settings.iter().for_each(|&(set, value)| set(value));
            self.schedule.inspect(|&(set, kind, chunk)| set(kind, chunk));
        }
    }
}
