//! The device that a chip's kernel tasks run on, and a launch that ends before its task returns.

use std::cell::{OnceCell, RefCell};
use std::path::{Path, PathBuf};
use std::ptr;
use std::rc::{Rc, Weak};
use std::slice;
use std::sync::Arc;
use std::time::SystemTime;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::KernelParams;
use super::streamed::Batch;
use crate::device::kernel::files_of;
use crate::device::runtime::Handle;
use crate::device::{AllocOptions, Device, Launch, Overrun, Slot, hooks};
use crate::error::error;
use crate::graph::tile::Tile;
use crate::{Arg, Call, Result};

/// The addresses that a kernel is given.
pub(super) type Slots = SmallVec<[Slot<'static>; 8]>;

/// A kernel, and the times of its files.
type LoadedKernel = (u64, [Option<SystemTime>; 2]);

/// An open device, with its own context and stream.
pub(super) struct Session {
    runtime_key: Box<[u8]>,
    pub(super) device: Box<Device>,
    /// The same device as the hooks have opened it. It outlasts the session, and has the copies.
    copies: OnceCell<Arc<Device>>,
    /// By their paths.
    kernels: RefCell<FxHashMap<Box<[u8]>, LoadedKernel>>,
    /// The launches that are in flight.
    pub(super) batch: RefCell<Weak<Batch>>,
}

thread_local! {
    /// One thread runs all tasks of a chip.
    static SESSIONS: RefCell<Vec<Rc<Session>>> = const { RefCell::new(Vec::new()) };
}

/// The runs of `arg`, each as its offset in a dense copy, its address and its length.
fn runs(arg: &Arg) -> impl Iterator<Item = (usize, usize, usize)> {
    // SAFETY: the engine lends a task the shapes of its arguments.
    let runs = unsafe { arg.runs() }.enumerate();
    runs.map(|(index, (offset, bytes))| {
        (index * bytes, arg.ptr.expose_provenance() + offset, bytes)
    })
}

impl Session {
    pub(super) fn get(runtime_key: &[u8], id: i32) -> Result<Rc<Self>> {
        let is_it = |it: &&Rc<Self>| {
            *it.runtime_key == *runtime_key
                && it.device.id == id
                && it.device.check_usable().is_ok()
        };
        if let Some(known) = SESSIONS.with_borrow(|all| all.iter().find(is_it).cloned()) {
            return Ok(known);
        }
        let device = hooks::open_device(runtime_key, id)?;
        let (copies, kernels, batch) = Default::default();
        let session =
            Rc::new(Self { runtime_key: runtime_key.into(), device, copies, kernels, batch });
        SESSIONS.with_borrow_mut(|all| all.push(session.clone()));
        Ok(session)
    }

    /// After a failure a kernel may still be running, or the context be unusable: closing the device
    /// sees to both. One that has lost its heartbeat is kept, to refuse the next task.
    pub(super) fn end(self: &Rc<Self>) {
        if !self.device.runtime.is_lost() {
            SESSIONS.with_borrow_mut(|all| all.retain(|it| !Rc::ptr_eq(it, self)));
            // The failure that has led here is the one to report.
            let _ = self.device.close();
        }
    }

    /// The device that has the copy of an argument with `DIST_ARG_DEVICE`.
    pub(super) fn copies(&self) -> Result<&Device> {
        if let Some(copies) = self.copies.get() {
            return Ok(copies);
        }
        let opened = hooks::opened(&self.runtime_key, self.device.id).ok_or_else(|| {
            error!(
                InvalidArgument,
                "its arguments are in the memory of other hooks than its runtime's"
            )
        })?;
        Ok(self.copies.get_or_init(|| opened))
    }

    /// Whether the kernel can be given argument `index` as it is. For that a copy has to be a whole
    /// buffer, with its padding and its guard, and no other argument may alias what is written.
    pub(super) fn is_in_place(&self, args: &[Arg], index: usize) -> Result<bool> {
        let arg = &args[index];
        let Some(tile) = Tile::of(arg).filter(|_| arg.is_on_device()) else {
            return Ok(arg.flags & Arg::NO_COPY != 0);
        };
        let aliases = |(other_index, other): (usize, &Arg)| {
            other_index != index
                && other.is_on_device()
                && (arg.writes() || other.writes())
                && Tile::of(other).is_some_and(|other| other.overlaps(&tile))
        };
        Ok(tile.is_contiguous()
            && runs(arg).all(|(offset, start, _)| start == tile.start + offset)
            && self.copies()?.is_whole_buffer(tile.start, tile.area())
            && !args.iter().enumerate().any(aliases))
    }

    /// The kernel of `params`. Unless the files `are_trusted`, it is loaded again if they have changed.
    pub(super) fn kernel(&self, params: &KernelParams<'_>, are_trusted: bool) -> Result<u64> {
        let (mut kernels, name) = (self.kernels.borrow_mut(), params.path);
        let time = |file: PathBuf| Path::metadata(&file).and_then(|it| it.modified()).ok();
        let times = std::cell::LazyCell::new(|| files_of(params.file()).map(time));
        match kernels.get(name) {
            Some(&(id, known)) if are_trusted || known == *times => return Ok(id),
            Some(&(stale, _)) => {
                kernels.remove(name);
                self.device.unload_kernel(stale)?;
            }
            None => {}
        }
        let (times, id) = (*times, self.device.load_kernel(params.file())?);
        kernels.insert(name.into(), (id, times));
        Ok(id)
    }

    /// Queues `kernel` with `slots` and its workspaces, which it adds to `buffers`.
    pub(super) fn launch(
        &self,
        (kernel, params): (u64, &KernelParams<'_>),
        mut slots: Slots,
        buffers: &mut Vec<Handle>,
    ) -> Result<()> {
        for (index, &bytes) in self.device.kernel(kernel)?.description.workspaces.iter().enumerate()
        {
            // The tiling decides the size of such a one, so the caller passes it as an argument.
            if bytes >= 0 {
                let name = &format!("workspace {index}");
                let options = AllocOptions { name, is_guarded: true, memory_type: 0 };
                let address = *buffers.push_mut(self.device.alloc(bytes as usize, options)?);
                slots.push(Slot::Value(address as u64));
            }
        }
        let KernelParams { tiling, tiling_key, block_dim, .. } = *params;
        let slots = &slots;
        self.device.launch(&Launch {
            kernel,
            slots,
            tiling,
            tiling_key,
            block_dim,
            ..Launch::default()
        })
    }

    /// Reports the overruns of the session's own buffers, and of the copies that were `written`, each
    /// given with the index of its argument.
    pub(super) fn check_guards(
        &self,
        written: impl Iterator<Item = (Handle, usize)>,
    ) -> Result<()> {
        let mut overruns = self.device.overruns()?;
        for (address, index) in written {
            overruns.extend(self.copies()?.take_overrun(address, &format!("argument {index}"))?);
        }
        Overrun::report(&overruns)
    }

    /// Runs a kernel and waits for it. An argument that is not in place gets a dense buffer meanwhile.
    pub(super) fn run(&self, params: &KernelParams<'_>, call: &Call) -> Result<()> {
        let (device, kernel, args) = (&*self.device, self.kernel(params, false)?, call.args());
        let (mut slots, mut buffers, mut written, mut dense) =
            <(Slots, Vec<_>, Vec<_>, Vec<_>)>::default();
        for (index, arg) in args.iter().enumerate() {
            if self.is_in_place(args, index)? {
                written
                    .extend((arg.is_on_device() && arg.writes()).then(|| (arg.ptr.addr(), index)));
                slots.push(Slot::Value(arg.ptr.expose_provenance() as u64));
                continue;
            }
            // SAFETY: the engine lends a task the shapes of its arguments.
            let bytes = unsafe { arg.dims() }.fold(arg.bytes, |all, dim| all.saturating_mul(dim.0));
            let name = &format!("argument {index}");
            let options = AllocOptions { name, is_guarded: arg.writes(), memory_type: 0 };
            let buffer = *buffers.push_mut(device.alloc(bytes, options)?);
            for (offset, start, bytes) in runs(arg).filter(|_| arg.reads()) {
                let home = ptr::with_exposed_provenance(start);
                match arg.is_on_device() {
                    true => device.copy(buffer + offset, start, bytes),
                    false => {
                        // SAFETY: the engine lends a task the bytes of its arguments.
                        device.write(buffer + offset, unsafe { slice::from_raw_parts(home, bytes) })
                    }
                }?;
            }
            dense.extend(arg.writes().then_some((arg, buffer)));
            slots.push(Slot::Value(buffer as u64));
        }
        self.launch((kernel, params), slots, &mut buffers)?;
        let ran = device.synchronize_until(0, || call.should_stop());
        // A kernel that has failed may have spoilt a guard, which must not count against the next.
        ran.and(self.check_guards(written.into_iter()))?;
        for (arg, buffer) in dense {
            for (offset, start, bytes) in runs(arg) {
                let home = ptr::with_exposed_provenance_mut(start);
                match arg.is_on_device() {
                    true => device.copy(start, buffer + offset, bytes),
                    // SAFETY: as above, and this task may write them.
                    false => device
                        .read(buffer + offset, unsafe { slice::from_raw_parts_mut(home, bytes) }),
                }?;
            }
        }
        buffers.into_iter().try_for_each(|buffer| device.free(buffer))
    }
}
