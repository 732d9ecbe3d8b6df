//! A kernel launch as a chip task. Its parameters name the kernel and the runtime, so that forked,
//! spawned and replaced chips need nothing from the host. The chip opens its device at the first.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::kernel::files_of;
use super::runtime::{Handle, is_path};
use super::{AllocOptions, Device, DeviceConfig, Launch, Overrun, Slot};
use crate::error::{ensure, error};
use crate::limits::MAX_PARAMS_BYTES;
use crate::{Arg, Call, Error, Result, WorkerType};

const MAGIC: &[u8; 8] = b"kernel/2";

/// The parameters of the task, which follow `MAGIC`.
#[derive(Serialize, Deserialize)]
pub(crate) struct KernelParams<'a> {
    pub(crate) path: CString,
    pub(crate) runtime: CString,
    /// If it is empty, the runtime is asked.
    pub(crate) soc: CString,
    #[serde(with = "serde_bytes")]
    pub(crate) tiling: &'a [u8],
    #[serde(with = "postcard::fixint::le")]
    pub(crate) tiling_key: u64,
    pub(crate) block_dim: u32,
}

fn os_str(text: &CStr) -> &OsStr {
    OsStr::from_bytes(text.to_bytes())
}

fn absolute(path: &CStr) -> Result<CString> {
    let found = std::path::absolute(os_str(path));
    let found = found.map_err(|cause| Error::system("find the working directory", cause))?;
    Ok(CString::new(found.as_os_str().as_bytes()).unwrap_or_default())
}

impl KernelParams<'_> {
    /// Its paths are made absolute, as a chip may be in another directory.
    pub(crate) fn pack(mut self) -> Result<Vec<u8>> {
        ensure!(!self.path.is_empty(), "`path` is empty");
        self.path = absolute(&self.path)?;
        if is_path(os_str(&self.runtime)) {
            self.runtime = absolute(&self.runtime)?;
        }
        let bytes = postcard::to_extend(&self, MAGIC.to_vec()).expect("a vector has room");
        let size = bytes.len();
        ensure!(
            size <= MAX_PARAMS_BYTES,
            "the paths and the tiling data take {size} bytes; the limit is {MAX_PARAMS_BYTES}"
        );
        Ok(bytes)
    }
}

/// An open device, and the kernels that it has loaded with the times of their files.
struct Session {
    device: Box<Device>,
    kernels: BTreeMap<PathBuf, (u64, [Option<SystemTime>; 2])>,
}

thread_local! {
    /// By runtime, chip name and device. One thread runs all tasks of a chip.
    static SESSIONS: RefCell<BTreeMap<(CString, CString, i32), Session>> = const { RefCell::new(BTreeMap::new()) };
}

/// The runs of an argument of the running task, each with its offset in a dense copy.
fn runs(arg: &Arg) -> impl Iterator<Item = (usize, *mut [u8])> {
    // SAFETY: the engine lends a task the shapes of its arguments.
    unsafe { arg.runs() }.enumerate().map(|(index, (offset, bytes))| {
        let start = arg.ptr.cast::<u8>().wrapping_add(offset);
        (index * bytes, std::ptr::slice_from_raw_parts_mut(start, bytes))
    })
}

impl Session {
    fn kernel(&mut self, path: &Path) -> Result<u64> {
        let times = files_of(path).map(|file| file.metadata().and_then(|it| it.modified()).ok());
        match self.kernels.remove(path) {
            Some(known) if known.1 == times => {
                return Ok(self.kernels.entry(path.into()).or_insert(known).0);
            }
            Some((stale, _)) => self.device.unload_kernel(stale)?,
            None => {}
        }
        let id = self.device.load_kernel(path)?;
        self.kernels.insert(path.into(), (id, times));
        Ok(id)
    }

    /// Lists what it allocates in `buffers`.
    fn run(
        &mut self,
        params: &KernelParams<'_>,
        call: &Call,
        buffers: &mut Vec<Handle>,
    ) -> Result<()> {
        let kernel = self.kernel(os_str(&params.path).as_ref())?;
        let device = &*self.device;
        let mut alloc = |name: String, bytes, is_guarded| {
            device
                .alloc(bytes, AllocOptions { name: &name, is_guarded, memory_type: 0 })
                .inspect(|&it| buffers.push(it))
        };
        let mut addresses = Vec::new();
        for (index, arg) in call.args().iter().enumerate() {
            if arg.flags & Arg::NO_COPY != 0 {
                addresses.push(arg.ptr.expose_provenance());
                continue;
            }
            // SAFETY: the engine lends a task the shapes of its arguments.
            let bytes = unsafe { arg.dims() }.fold(arg.bytes, |all, dim| all.saturating_mul(dim.0));
            let address = alloc(format!("argument {index}"), bytes, arg.writes())?;
            for (offset, run) in runs(arg).filter(|_| arg.is_data() && arg.reads()) {
                // SAFETY: the engine lends a task the bytes of its arguments.
                device.write(address + offset, unsafe { &*run })?;
            }
            addresses.push(address);
        }
        for (index, &bytes) in device.kernel(kernel)?.description.workspaces.iter().enumerate() {
            // A negative size depends on the tiling. The caller passes that workspace as an argument.
            if bytes >= 0 {
                addresses.push(alloc(format!("workspace {index}"), bytes as usize, true)?);
            }
        }
        let slots =
            &addresses.iter().map(|&address| Slot::Value(address as u64)).collect::<Vec<_>>();
        let KernelParams { tiling, tiling_key, block_dim, .. } = *params;
        device.launch(&Launch {
            kernel,
            slots,
            tiling,
            tiling_key,
            block_dim,
            ..Launch::default()
        })?;
        device.synchronize_until(0, || call.should_stop())?;
        Overrun::report(&device.overruns()?)?;
        for (arg, address) in
            call.args().iter().zip(addresses).filter(|(arg, _)| arg.is_data() && arg.writes())
        {
            for (offset, run) in runs(arg) {
                // SAFETY: as above, and this task may write them.
                device.read(address + offset, unsafe { &mut *run })?;
            }
        }
        Ok(())
    }
}

/// The body of the task.
pub(crate) fn run(call: &Call) -> Result<()> {
    ensure!(call.worker_type == WorkerType::Chip as i32, "a kernel must be a chip task");
    let params = call.params().strip_prefix(MAGIC).and_then(|it| postcard::from_bytes(it).ok());
    let params: KernelParams<'_> = params.ok_or_else(|| {
        error!(InvalidArgument, "its parameters are not from `dist_kernel_task_pack`")
    })?;
    let key = (params.runtime.clone(), params.soc.clone(), call.device_id);
    let known = SESSIONS.with_borrow_mut(|sessions| sessions.remove(&key));
    let mut session = match known.filter(|session| session.device.check_usable().is_ok()) {
        Some(session) => session,
        None => {
            let soc = Some(&*params.soc).filter(|soc| !soc.is_empty());
            let choice = DeviceConfig {
                runtime: &params.runtime,
                soc,
                id: call.device_id,
                ..DeviceConfig::default()
            };
            Session { device: Device::open(choice)?, kernels: BTreeMap::new() }
        }
    };
    let mut buffers = Vec::new();
    // After a failure the kernel may still be running, or the device need a reset: dropping the
    // session sees to both. One that has lost its heartbeat is kept, to refuse the next task.
    let ran = session.run(&params, call, &mut buffers);
    let outcome = ran.and_then(|()| buffers.into_iter().try_for_each(|it| session.device.free(it)));
    if outcome.is_ok() || session.device.runtime.is_lost() {
        SESSIONS.with_borrow_mut(|sessions| sessions.insert(key, session));
    }
    outcome
}
