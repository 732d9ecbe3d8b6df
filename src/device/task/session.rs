//! The device that a chip's kernel tasks run on.

use std::cell::{OnceCell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::SystemTime;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::KernelParams;
use super::streamed::Batch;
use super::waited::Spare;
use crate::device::kernel::files_of;
use crate::device::runtime::Handle;
use crate::device::{AllocOptions, Device, Launch, Overrun, Slot, hooks};
use crate::error::error;
use crate::graph::tile::Tile;
use crate::{Arg, Result};

/// The addresses that a kernel is given.
pub(super) type Slots = SmallVec<[Slot<'static>; 8]>;

/// A kernel, and the times of its files.
type LoadedKernel = (u64, [Option<SystemTime>; 2]);

/// A kernel, a tiling key, and the index of an argument that is only to be read.
pub(super) type Input = (u64, u64, usize);

/// An open device, with its own context and stream.
pub(super) struct Session {
    runtime_key: Box<[u8]>,
    pub(super) device: Box<Device>,
    /// The same device as the hooks have opened it. It outlasts the session, and has the copies.
    copies: OnceCell<Arc<Device>>,
    /// By their paths.
    kernels: RefCell<FxHashMap<Box<[u8]>, LoadedKernel>>,
    /// By [`Input`], whether the launch that was checked has left it as it was.
    pub(super) is_left_alone: RefCell<FxHashMap<Input, bool>>,
    /// Private buffers that are not in use, oldest first.
    pub(super) spares: RefCell<Vec<Spare>>,
    /// The launches that are in flight.
    pub(super) batch: RefCell<Weak<Batch>>,
}

thread_local! {
    /// One thread runs all tasks of a chip.
    static SESSIONS: RefCell<Vec<Rc<Session>>> = const { RefCell::new(Vec::new()) };
}

/// The runs of `arg`, each as its offset in a dense copy, its address and its length.
pub(super) fn runs(arg: &Arg) -> impl Iterator<Item = (usize, usize, usize)> {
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
        let (copies, kernels, is_left_alone, spares, batch) = Default::default();
        let runtime_key = runtime_key.into();
        let session =
            Rc::new(Self { runtime_key, device, copies, kernels, is_left_alone, spares, batch });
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

    /// Whether `arg` is a copy that the kernel might spoil, though it should only read it.
    pub(super) fn is_at_risk(&self, arg: &Arg, input: Input) -> bool {
        arg.is_on_device()
            && !arg.writes()
            && self.is_left_alone.borrow().get(&input) != Some(&true)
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
                self.is_left_alone.borrow_mut().retain(|input, _| input.0 != stale);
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
}
