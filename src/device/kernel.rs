//! Kernels from their files.

use std::ffi::{CStr, CString};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use cann::{RT_DEV_BINARY_MAGIC_ELF_AICUBE, RT_DEV_BINARY_MAGIC_ELF_AICUBE_OLD, rtDevBinary_t};

use super::description::Description;
use super::runtime::Handle;
use super::soc::Generation;
use super::{Device, regular_file_bytes};
use crate::error::{ensure, error};
use crate::limits::{MAX_KERNEL_BYTES, MAX_KERNEL_JSON_BYTES};
use crate::{Error, Result};

pub(crate) struct Kernel {
    pub(crate) description: Description,
    pub(super) handle: Handle,
    /// The functions that have been registered, each with its tiling key. A stub is the address of
    /// its name, which is unique in the process. With none, the runtime knows the keys.
    pub(super) stubs: Vec<(u64, CString)>,
    /// The runtime may read it for as long as it is registered.
    _image: Vec<u8>,
}

/// The binary and the description for `name`, `name.o` or `name.json`.
pub(super) fn files_of(path: &Path) -> [PathBuf; 2] {
    let has_suffix = path.extension().is_some_and(|suffix| suffix == "o" || suffix == "json");
    let stem = if has_suffix { path.with_extension("") } else { path.into() };
    ["o", "json"].map(|suffix| stem.with_added_extension(suffix))
}

fn read(path: &Path, most: usize) -> Result<Vec<u8>> {
    let bytes = regular_file_bytes(path)?;
    ensure!(bytes <= most, "{} has {bytes} bytes; the limit is {most}", path.display());
    fs::read(path).map_err(|cause| Error::unread(path, cause))
}

/// The tiling key at the end of `name_KEY`.
fn key_of(name: &CStr) -> Result<u64> {
    let key = name.to_string_lossy().rsplit_once('_').and_then(|(_, key)| key.parse().ok());
    key.ok_or_else(|| error!(Unsupported, "this runtime needs a tiling key at the end of {name:?}"))
}

impl Device {
    pub(crate) fn load_kernel(&self, path: &Path) -> Result<u64> {
        let [binary, json] = files_of(path);
        let description = Description::parse(&read(&json, MAX_KERNEL_JSON_BYTES)?);
        let description = description.map_err(|error| error.within(json.display()))?;
        let image = read(&binary, MAX_KERNEL_BYTES)?;
        self.register(image, description).map_err(|error| error.within(binary.display()))
    }

    pub(crate) fn register_kernel(&self, image: &[u8], json: &[u8]) -> Result<u64> {
        let most = MAX_KERNEL_JSON_BYTES;
        ensure!(json.len() <= most, "`json` has {} bytes; the limit is {most}", json.len());
        self.register(
            image.into(),
            Description::parse(json).map_err(|error| error.within("`json`"))?,
        )
    }

    fn register(&self, image: Vec<u8>, description: Description) -> Result<u64> {
        static NEXT: AtomicU64 = AtomicU64::new(1);
        ensure!(!image.is_empty(), "the binary is empty");
        self.enter()?;
        let id = NEXT.fetch_add(1, Relaxed);
        let is_old = self.generation == Generation::Old;
        let knows_keys = !is_old && self.runtime.has(c"rtKernelLaunchWithHandleV2");
        let functions = match &description.variants[..] {
            [] => vec![(0, &description.name)],
            _ if knows_keys => Vec::new(),
            variants => {
                variants.iter().map(|name| Ok((key_of(name)?, name))).collect::<Result<_>>()?
            }
        };
        let magic = match description.magic {
            RT_DEV_BINARY_MAGIC_ELF_AICUBE if is_old => RT_DEV_BINARY_MAGIC_ELF_AICUBE_OLD,
            magic => magic,
        };
        let binary = rtDevBinary_t {
            magic,
            version: 0,
            data: image.as_ptr().cast(),
            length: image.len() as u64,
        };
        let mut handle = 0;
        // SAFETY: the image is kept until it has been unregistered.
        unsafe {
            match functions[..] {
                [] => self.runtime.rtRegisterAllKernel(&binary, &mut handle),
                _ => self.runtime.rtDevBinaryRegister(&binary, &mut handle),
            }
        }?;
        let mut stubs = Vec::new();
        for (key, symbol) in functions {
            let name =
                CString::new(format!("{}.{id}", symbol.to_string_lossy())).unwrap_or_default();
            let stub = name.as_ptr();
            stubs.push((key, name));
            // SAFETY: these are C strings, which are kept as long as the image.
            let registered =
                unsafe { self.runtime.rtFunctionRegister(handle, stub, stub, symbol.as_ptr(), 0) };
            registered.inspect_err(|_| drop(self.runtime.rtDevBinaryUnRegister(handle)))?;
        }
        self.resources()
            .kernels
            .insert(id, Arc::new(Kernel { description, handle, stubs, _image: image }));
        Ok(id)
    }

    pub(crate) fn kernel(&self, id: u64) -> Result<Arc<Kernel>> {
        self.check_usable()?;
        self.resources().kernels.get(&id).cloned().ok_or_else(|| {
            error!(
                InvalidArgument,
                "{id} is no live kernel of this device: was it unloaded, or the device reset?"
            )
        })
    }

    pub(crate) fn unload_kernel(&self, id: u64) -> Result<()> {
        let kernel = self.kernel(id)?;
        self.enter()?;
        let was_there = self.resources().kernels.remove(&id).is_some();
        ensure!(was_there, "kernel {id} has just been unloaded");
        self.runtime.rtDevBinaryUnRegister(kernel.handle)
    }
}
