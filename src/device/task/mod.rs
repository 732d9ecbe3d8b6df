//! A kernel launch as a chip task. Its parameters name the kernel and the runtime, so that forked,
//! spawned and replaced chips need nothing from the host. The chip opens its device at the first.

mod session;
mod streamed;
mod waited;

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use self::session::Session;
use super::hooks;
use crate::error::{ensure, error};
use crate::limits::MAX_PARAMS_BYTES;
use crate::{Call, Error, Result, WorkerType};

const MAGIC: &[u8; 8] = b"kernel/2";

/// The parameters of the task, which follow `MAGIC`.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct KernelParams<'a> {
    #[serde(with = "serde_bytes")]
    pub(crate) path: &'a [u8],
    /// What [`hooks::runtime_key`] gives.
    #[serde(with = "serde_bytes")]
    pub(crate) runtime_key: &'a [u8],
    #[serde(with = "serde_bytes")]
    pub(crate) tiling: &'a [u8],
    #[serde(with = "postcard::fixint::le")]
    pub(crate) tiling_key: u64,
    pub(crate) block_dim: u32,
}

impl<'a> KernelParams<'a> {
    fn file(&self) -> &'a Path {
        OsStr::from_bytes(self.path).as_ref()
    }

    /// Its path is made absolute, as a chip may be in another directory.
    pub(crate) fn pack(self) -> Result<Vec<u8>> {
        ensure!(!self.path.is_empty(), "`path` is empty");
        let path = std::path::absolute(self.file())
            .map_err(|cause| Error::system("find the working directory", cause))?;
        let params = KernelParams { path: path.as_os_str().as_bytes(), ..self };
        let bytes = postcard::to_extend(&params, MAGIC.to_vec()).expect("a vector has room");
        let size = bytes.len();
        ensure!(
            size <= MAX_PARAMS_BYTES,
            "the paths and the tiling data take {size} bytes; the limit is {MAX_PARAMS_BYTES}"
        );
        Ok(bytes)
    }

    pub(crate) fn unpack(bytes: &'a [u8]) -> Option<Self> {
        postcard::from_bytes(bytes.strip_prefix(MAGIC)?).ok()
    }
}

/// The body of the task.
pub(crate) fn run(call: &Call) -> Result<()> {
    ensure!(call.worker_type == WorkerType::Chip as i32, "a kernel must be a chip task");
    if let Some(key) = call.params().strip_prefix(hooks::OPEN) {
        return hooks::open(call, key);
    }
    let params = KernelParams::unpack(call.params()).ok_or_else(|| {
        error!(InvalidArgument, "its parameters are not from `dist_kernel_task_pack`")
    })?;
    let session = Session::get(params.runtime_key, call.device_id)?;
    if call.token_slot().is_ok_and(|slot| slot.is_streamed())
        && streamed::try_launch(&session, &params, call)?
    {
        return Ok(());
    }
    streamed::finish(&session);
    // That may have ended the session.
    let session = Session::get(params.runtime_key, call.device_id)?;
    waited::run(&session, &params, call).inspect_err(|_| session.end())
}
