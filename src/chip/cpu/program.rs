//! A callable's shared objects, loaded from memory.

use std::ffi::{c_int, c_void};
use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};
use nix::sys::memfd::{MFdFlags, memfd_create};

use crate::chip::activity::Doing;
use crate::chip::{ActivityWriter, ChipArgs, ChipCallable};
use crate::error::{ensure, error, loader_text};
use crate::limits::MAX_CHIP_KERNELS;
use crate::{Error, Result};

pub(super) type KernelFn = unsafe extern "C-unwind" fn(args: *mut i64);
type OrchestrationFn = unsafe extern "C-unwind" fn(*mut c_void, *const ChipArgs) -> c_int;

pub(in crate::chip) struct Program {
    /// Of the orchestration's function.
    pub(super) name: String,
    pub(super) orchestration: OrchestrationFn,
    /// By `func_id`.
    pub(super) kernels: [Option<KernelFn>; MAX_CHIP_KERNELS],
    _libraries: Vec<Library>,
}

/// A path to `file` by which no library is loaded. The loader knows a library by its path, and
/// descriptors are reused, so a serial number is spelt out in steps that lead nowhere.
fn unused_path(file: &File) -> String {
    static SERIAL: AtomicU64 = AtomicU64::new(1);
    loop {
        let serial = SERIAL.fetch_add(1, Relaxed);
        let steps = (0..=serial.ilog2()).map(|bit| if serial >> bit & 1 == 0 { "/" } else { "/." });
        let path = format!("/proc/self/fd{}/{}", steps.collect::<String>(), file.as_raw_fd());
        // Another copy of this code counts on its own.
        // SAFETY: with this flag nothing is loaded.
        if unsafe { Library::open(Some(&path), RTLD_NOW | libc::RTLD_NOLOAD) }.is_err() {
            return path;
        }
    }
}

/// Loads `binary`, keeps it in `libraries`, and gives its function `name`.
///
/// # Safety
/// The code may be run, and the function is an `F`.
unsafe fn load<F: Copy>(binary: &[u8], name: &[u8], libraries: &mut Vec<Library>) -> Result<F> {
    ensure!(binary.starts_with(b"\x7fELF"), "it is not a shared object; compile it for the CPU");
    let store = || -> std::io::Result<File> {
        let mut file = File::from(memfd_create(c"distworker callable", MFdFlags::MFD_CLOEXEC)?);
        file.write_all(binary)?;
        Ok(file)
    };
    let file = store().map_err(|cause| Error::system("put it in a file", cause))?;
    let path = unused_path(&file);
    // SAFETY: by the contract.
    unsafe {
        let library = Library::open(Some(&path), RTLD_NOW | RTLD_LOCAL).map_err(|cause| {
            let text = loader_text(&cause).replace(&format!("{path}: "), "");
            error!(InvalidArgument, "it cannot be loaded: {text}")
        })?;
        let function = libraries.push_mut(library).get::<F>(name).map_err(|_| {
            let name = String::from_utf8_lossy(name);
            error!(InvalidArgument, "it does not export {name:?}; is that declared extern \"C\"?")
        })?;
        Ok(*function)
    }
}

impl Program {
    pub(in crate::chip) fn load(
        callable: &ChipCallable<'_>,
        activity: ActivityWriter,
    ) -> Result<Self> {
        callable.check_runnable()?;
        let (mut libraries, mut kernels) = (Vec::new(), [None; MAX_CHIP_KERNELS]);
        // SAFETY: whoever submitted the callable vouched for its code and its functions' types.
        let orchestration = activity.during(0, Doing::Loading, || unsafe {
            for (func_id, kernel) in callable.kernels() {
                let entry = load(kernel.binary(), b"kernel_entry", &mut libraries);
                let entry =
                    entry.map_err(|why| why.within(format_args!("kernel func_id {func_id}")));
                kernels[*func_id as usize] = Some(entry?);
            }
            load(callable.binary(), callable.func_name(), &mut libraries)
                .map_err(|why| why.within("the orchestration"))
        })?;
        let name = String::from_utf8_lossy(callable.func_name()).into_owned();
        Ok(Self { name, orchestration, kernels, _libraries: libraries })
    }
}
