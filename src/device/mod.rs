//! A device behind any `libruntime.so`: Ascend's of any generation, its simulator, or the CPU device.
//!
//! [`Resources`] lists every context, stream, buffer and kernel that has been made, so that a stale
//! handle never reaches the runtime and a reset can release them all. No runtime call is made under
//! its lock.

mod description;
mod failures;
mod fault;
mod hccl;
pub(crate) mod hooks;
mod kernel;
mod launch;
mod memory;
mod profiler;
mod runtime;
mod soc;
mod stream;
pub(crate) mod task;
mod utility;

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

pub(crate) use self::failures::Listener;
pub(crate) use self::fault::Fault;
pub(crate) use self::hccl::{HcclLoad, HcclPlan, HcclTask};
pub(crate) use self::launch::{Launch, Slot, Tensor};
pub(crate) use self::memory::{AllocOptions, Overrun};
use self::runtime::{Handle, Runtime};
use self::soc::{Generation, Soc};
pub(crate) use self::utility::CoreBuffer;
use crate::error::{ensure, error};
use crate::{Error, Result, log, os};

/// Which device to open, and how.
#[derive(Clone, Copy, Default)]
pub(crate) struct DeviceConfig<'a> {
    pub(crate) runtime: &'a CStr,
    pub(crate) soc: Option<&'a CStr>,
    pub(crate) id: i32,
    /// Someone else selects and resets it.
    pub(crate) is_attached: bool,
    pub(crate) skips_teardown: bool,
}

#[derive(Default)]
struct Resources {
    /// Whether this `Device` is counted in its `open_count`.
    is_selected: bool,
    /// Each with its default stream, if that has been made. The first is 0 when attached.
    contexts: Vec<(Handle, Handle)>,
    current: Handle,
    streams: BTreeMap<Handle, stream::Stream>,
    buffers: BTreeMap<Handle, memory::Buffer>,
    kernels: BTreeMap<u64, Arc<kernel::Kernel>>,
}

/// How many `Device`s of this process have one device open. The last to go resets it.
type OpenCount = Arc<Mutex<usize>>;

pub(crate) struct Device {
    pub(crate) runtime: Runtime,
    pub(crate) path: CString,
    pub(crate) id: i32,
    pub(crate) soc: Soc,
    pub(crate) generation: Generation,
    is_attached: bool,
    skips_teardown: bool,
    fork_generation: u32,
    open_count: OpenCount,
    resources: Mutex<Resources>,
    profiler: Mutex<profiler::Profiler>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Only a regular file is accepted, since opening a pipe would block.
fn regular_file_bytes(path: &Path) -> Result<usize> {
    let facts = path.metadata().map_err(|cause| Error::unread(path, cause))?;
    ensure!(facts.is_file(), "{} is no regular file", path.display());
    Ok(facts.len() as usize)
}

fn open_count_of(runtime: &Runtime, id: i32) -> OpenCount {
    static COUNTS: Mutex<BTreeMap<(u32, PathBuf, i32), OpenCount>> = Mutex::new(BTreeMap::new());
    lock(&COUNTS).entry((os::fork_generation(), runtime.path.clone(), id)).or_default().clone()
}

impl Device {
    pub(crate) fn open(config: DeviceConfig<'_>) -> Result<Box<Self>> {
        let DeviceConfig { id, is_attached, skips_teardown, .. } = config;
        ensure!(id >= 0, "`device_id` is {id}; a device id is not negative");
        failures::check_outside()?;
        os::watch_forks()?;
        let runtime = Runtime::open(OsStr::from_bytes(config.runtime.to_bytes()))?;
        let mut device = Box::new(Self {
            path: CString::new(runtime.path.as_os_str().as_bytes()).unwrap_or_default(),
            id,
            soc: Soc::default(),
            generation: Generation::Old,
            is_attached,
            skips_teardown,
            fork_generation: os::fork_generation(),
            open_count: open_count_of(&runtime, id),
            resources: Mutex::default(),
            profiler: Mutex::default(),
            runtime,
        });
        device.select()?;
        device.generation = Generation::probe(&device.runtime)?;
        device.soc = Soc::of(&device.runtime, config.soc);
        device.make_first_context()?;
        Ok(device)
    }

    fn resources(&self) -> MutexGuard<'_, Resources> {
        lock(&self.resources)
    }

    fn select(&self) -> Result<()> {
        if !self.is_attached {
            let mut users = lock(&self.open_count);
            if *users == 0 {
                self.runtime.rtSetDevice(self.id)?;
            }
            *users += 1;
            self.resources().is_selected = true;
        }
        Ok(())
    }

    fn make_first_context(&self) -> Result<()> {
        if self.is_attached {
            self.resources().contexts.push((0, 0));
            return Ok(());
        }
        self.create_context(0).map(drop)
    }

    pub(crate) fn check_usable(&self) -> Result<()> {
        let is_ours = self.fork_generation == os::fork_generation();
        ensure!(is_ours, "the device belongs to another process; a forked one must open its own");
        failures::check_outside()
    }

    /// Makes `context` this thread's.
    fn enter_context(&self, context: Handle) -> Result<()> {
        if context == 0 { Ok(()) } else { self.runtime.rtCtxSetCurrent(context) }
    }

    /// Begins a call that takes no stream: makes the current context this thread's.
    fn enter(&self) -> Result<()> {
        self.check_usable()?;
        let current = self.resources().current;
        self.enter_context(current)
    }

    /// `mode` is an `rtCtxMode_t`. The context becomes the current one.
    pub(crate) fn create_context(&self, mode: u32) -> Result<Handle> {
        self.check_usable()?;
        ensure!(mode <= 1, "`mode` is {mode}; it must be 0 or 1");
        let mut context = 0;
        self.runtime.rtCtxCreate(&mut context, mode, self.id)?;
        let mut resources = self.resources();
        resources.contexts.push((context, 0));
        resources.current = context;
        Ok(context)
    }

    /// 0 names the first.
    pub(crate) fn set_context(&self, context: Handle) -> Result<()> {
        self.check_usable()?;
        let mut resources = self.resources();
        resources.current = resources.contexts[resources.index_of(context)?].0;
        drop(resources);
        self.enter()
    }

    pub(crate) fn destroy_context(&self, context: Handle) -> Result<()> {
        self.check_usable()?;
        let mut resources = self.resources();
        let place = resources.index_of(context)?;
        ensure!(place != 0, "the device's first context ends only with the device");
        resources.contexts.remove(place);
        if resources.current == context {
            resources.current = resources.contexts[0].0;
        }
        drop(resources);
        let streams = self.drop_streams(|stream| stream.context == context);
        streams.and(self.runtime.rtCtxDestroy(context)).and(self.enter())
    }

    /// The current context's 512 bytes of overflow flags.
    pub(crate) fn overflow_address(&self) -> Result<Handle> {
        let mut address = 0;
        self.enter().and_then(|()| self.runtime.rtCtxGetOverflowAddr(&mut address))?;
        Ok(address)
    }

    /// `mode` is an `rtFloatOverflowMode_t`.
    pub(crate) fn set_saturation(&self, mode: u32) -> Result<()> {
        ensure!(mode <= 1, "`mode` is {mode}, which is no DistSaturation");
        self.enter().and_then(|()| self.runtime.rtSetDeviceSatMode(mode))
    }

    /// `stack` is an `rtLimitType_t`.
    pub(crate) fn set_stack_limit(&self, stack: u32, bytes: u32) -> Result<()> {
        ensure!(matches!(stack, 1 | 2), "`stack` is {stack}, which is no DistStack");
        if !self.soc.has_stacks {
            return Err(error!(
                Unsupported,
                "{:?} has no SIMT stacks; an Ascend950 has", self.soc.name
            ));
        }
        self.enter().and_then(|()| self.runtime.rtDeviceSetLimit(self.id, stack, bytes))
    }

    /// Releases all that has been made, and gives the first failure. It tries every step.
    fn release(&self) -> Result<()> {
        let skips_calls = self.skips_teardown || self.runtime.is_lost();
        let mut outcomes = Vec::new();
        if !skips_calls {
            outcomes = vec![self.drop_streams(|_| true), self.enter(), self.end_profile()];
        }
        let Resources { is_selected, contexts, buffers, kernels, .. } =
            std::mem::take(&mut *self.resources());
        if skips_calls {
            // The runtime may still read their names and images.
            std::mem::forget(kernels);
        } else {
            outcomes
                .extend(kernels.values().map(|it| self.runtime.rtDevBinaryUnRegister(it.handle)));
            outcomes.extend(buffers.values().map(|buffer| self.runtime.rtFree(buffer.allocation)));
            let own = contexts.iter().rev().filter(|(context, _)| *context != 0);
            outcomes.extend(own.map(|&(context, _)| self.runtime.rtCtxDestroy(context)));
        }
        let mut users = lock(&self.open_count);
        *users -= usize::from(is_selected);
        if is_selected && *users == 0 && !skips_calls {
            outcomes.push(self.runtime.rtDeviceReset(self.id));
        }
        outcomes.into_iter().collect()
    }

    /// Leaves the device as it was after `open`, but for its failure callback.
    pub(crate) fn reset(&self) -> Result<()> {
        self.check_usable()?;
        let released = self.release();
        released.and(self.select().and_then(|()| self.make_first_context()))
    }

    /// Leaves nothing for `drop` to do, and tells how that went.
    pub(crate) fn close(&self) -> Result<()> {
        self.check_usable()?;
        let released = self.release();
        self.set_listener(None).and(released)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if self.check_usable().is_ok() {
            self.close().unwrap_or_else(|error| log::warn!("closing device {}: {error}", self.id));
        }
    }
}

impl Resources {
    fn index_of(&self, context: Handle) -> Result<usize> {
        let found = self.contexts.iter().position(|&(known, _)| context == 0 || known == context);
        found.ok_or_else(|| {
            error!(InvalidArgument, "{context:#x} is no live context of this device")
        })
    }
}
