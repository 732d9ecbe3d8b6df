//! A PTO host runtime, loaded into this process.

use std::ffi::{OsStr, c_int, c_void};
use std::path::Path;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LOCAL, RTLD_NOW};
use memmap2::MmapMut;

use super::job::Invocation;
use super::{ChipArgs, PtoFiles};
use crate::error::{error, loader_text};
use crate::{Error, Result};

type RunRuntime = unsafe extern "C" fn(
    state: *mut c_void,
    callable: *const c_void,
    args: *const ChipArgs,
    block_dim: c_int,
    aicpu_thread_num: c_int,
    device_id: c_int,
    aicpu: *const u8,
    aicpu_bytes: usize,
    aicore: *const u8,
    aicore_bytes: usize,
    profiling: c_int,
) -> c_int;

pub(super) struct HostRuntime {
    set_device: unsafe extern "C" fn(c_int) -> c_int,
    run_runtime: RunRuntime,
    finalize_device: unsafe extern "C" fn() -> c_int,
    /// The runtime's own, from run to run.
    state: MmapMut,
    aicpu: Vec<u8>,
    aicore: Vec<u8>,
    device_id: Option<i32>,
    _library: Library,
}

pub(super) fn too_new(place: &Path, evidence: &str) -> Error {
    error!(
        Unsupported,
        "{} is from a newer PTO than this library supports: {evidence}; use a revision of simpler \
         that exports run_runtime, such as 184f0a074",
        place.display()
    )
}

fn open(path: &OsStr, flags: c_int) -> Result<Library> {
    // SAFETY: whoever names an install vouches for its libraries.
    unsafe { Library::open(Some(path), RTLD_NOW | flags) }.map_err(|cause| {
        error!(Unsupported, "dlopen of {} failed: {}", path.display(), loader_text(&cause))
    })
}

impl HostRuntime {
    pub(super) fn load(files: &PtoFiles) -> Result<Self> {
        if let Some(path) = &files.sim_context {
            // Kernels find it by name, for as long as the process lives.
            open(path, RTLD_GLOBAL)?.into_raw();
        }
        let library = open(&files.host, RTLD_LOCAL)?;
        macro_rules! function {
            ($name:literal) => {
                // SAFETY: a PTO host runtime gives each of these names the type that it gets here.
                unsafe { library.get($name) }.map(|symbol| *symbol).map_err(|_| {
                    let path = files.host.display();
                    error!(Unsupported, "{path} is no PTO host runtime: it lacks {}", $name)
                })
            };
        }
        let newer: Result<*const c_void> = function!("simpler_init");
        let run_runtime = function!("run_runtime").map_err(|lacking| match newer {
            Ok(_) => too_new(files.host.as_ref(), "it exports simpler_init"),
            Err(_) => lacking,
        })?;
        let get_runtime_size: unsafe extern "C" fn() -> usize = function!("get_runtime_size")?;
        let read = |path: &Path| std::fs::read(path).map_err(|cause| Error::unread(path, cause));
        // SAFETY: it takes nothing, and may be called at any time.
        let bytes = unsafe { get_runtime_size() };
        Ok(Self {
            set_device: function!("set_device")?,
            run_runtime,
            finalize_device: function!("finalize_device")?,
            state: MmapMut::map_anon(bytes.max(1))
                .map_err(|why| Error::system(format_args!("map {bytes} bytes for PTO"), why))?,
            aicpu: read(files.aicpu.as_ref())?,
            aicore: read(files.aicore.as_ref())?,
            device_id: None,
            _library: library,
        })
    }

    pub(super) fn set_device(&mut self, device_id: i32) -> Result<()> {
        // SAFETY: the library is loaded.
        match unsafe { (self.set_device)(device_id) } {
            0 => self.device_id = Some(device_id),
            code => return Err(error!(WorkerDied, "set_device({device_id}) returned {code}")),
        }
        Ok(())
    }

    /// `callable` is a checked copy of the job's.
    pub(super) fn run(&mut self, callable: &mut [u128], job: &Invocation<'_>) -> Result<()> {
        let device_id = self.device_id.expect("an open chip has its device");
        // SAFETY: the device is set, and every pointer is to what the runtime expects there.
        let code = unsafe {
            (self.run_runtime)(
                self.state.as_mut_ptr().cast(),
                callable.as_mut_ptr().cast(),
                &job.args,
                job.block_dim,
                job.aicpu_thread_num,
                device_id,
                self.aicpu.as_ptr(),
                self.aicpu.len(),
                self.aicore.as_ptr(),
                self.aicore.len(),
                job.profiling.into(),
            )
        };
        match code {
            0 => Ok(()),
            _ => Err(error!(TaskFailed, "run_runtime returned {code}; PTO's log says why")),
        }
    }
}

impl Drop for HostRuntime {
    fn drop(&mut self) {
        if self.device_id.is_some() {
            // SAFETY: the device is set, and the library is closed only after this.
            unsafe { (self.finalize_device)() };
        }
    }
}
