//! The chip process's side: loads kernels and runs their blocks.

use std::cell::RefCell;
use std::collections::hash_map::Entry as Slot;
use std::ffi::{CStr, CString, c_void};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr, slice};

use rustc_hash::FxHashMap;
use sys::Call;

use crate::block::DistBlock;
use crate::engine::{Kind, Node, Worker};
use crate::memory::mapping_table::Mirror;
use crate::memory::physical::memory_file;
use crate::profiler;
use crate::protocol::{KernelLocation, LaunchHeader, patch};
use crate::settings::settings;

/// Begins the text of a failure that counts as a trap.
pub const TRAP: &str = "the kernel trapped";

type Outcome<T> = Result<T, String>;
type Entry = unsafe extern "C" fn(*const c_void) -> i32;

#[derive(Clone, Copy)]
struct Kernel {
    entry: Entry,
    binary: usize,
    /// An AI CPU kernel is given its arguments, and not a block.
    takes_block: bool,
}

#[derive(Default)]
struct Loaded {
    kernels: FxHashMap<u32, Kernel>,
    /// With the file, which stays open so that no other library gets its name.
    binaries: FxHashMap<usize, (*mut c_void, Option<File>)>,
    /// The address of the host's table of mappings, and what has been mapped from it.
    mappings: (usize, Mirror),
}

thread_local! {
    static LOADED: RefCell<Loaded> = RefCell::default();
    /// The threads that help this one, and their number.
    static CORES: RefCell<Option<(Worker, u32)>> = const { RefCell::new(None) };
}

fn loader_error() -> String {
    // SAFETY: the text is null or valid until this thread's next call of the loader.
    let text = unsafe { libc::dlerror().as_ref().map(|text| CStr::from_ptr(text)) };
    format!("cannot load the kernel: {}", text.unwrap_or_default().to_string_lossy())
}

fn file_of(image: &[u8]) -> io::Result<File> {
    let mut file = memory_file(c"kernel")?;
    file.write_all(image).map(|()| file)
}

impl Loaded {
    /// # Safety
    /// `header` names a live location.
    #[cold]
    unsafe fn load(&mut self, header: &LaunchHeader) -> Outcome<Kernel> {
        // SAFETY: by the contract; the user vouched for the library and the symbol's type.
        unsafe {
            let location = *(header.location as *const KernelLocation);
            let symbol =
                CStr::from_ptr((header.location + size_of::<KernelLocation>()) as *const _);
            self.mappings.0 = location.mappings;
            let takes_block = location.image != 0;
            if let Slot::Vacant(slot) = self.binaries.entry(location.binary) {
                let image =
                    || slice::from_raw_parts(location.image as *const u8, location.image_bytes);
                let file = takes_block.then(|| file_of(image())).transpose();
                let file = file.map_err(|cause| format!("cannot load the kernel: {cause}"))?;
                let path = match &file {
                    Some(file) => CString::new(format!("/proc/self/fd/{}", file.as_raw_fd())).ok(),
                    None => {
                        Some(CStr::from_ptr(symbol.as_ptr().add(symbol.count_bytes() + 1)).into())
                    }
                };
                let library = libc::dlopen(path.unwrap_or_default().as_ptr(), libc::RTLD_NOW);
                if library.is_null() {
                    return Err(loader_error());
                }
                slot.insert((library, file));
            }
            let entry = libc::dlsym(self.binaries[&location.binary].0, symbol.as_ptr());
            let entry = mem::transmute::<*mut c_void, Option<Entry>>(entry);
            let kernel = Kernel {
                entry: entry.ok_or_else(loader_error)?,
                binary: location.binary,
                takes_block,
            };
            self.kernels.insert(header.serial, kernel);
            Ok(kernel)
        }
    }

    fn unload(&mut self, binary: usize) {
        self.kernels.retain(|_, kernel| kernel.binary != binary);
        let Some((library, Some(file))) = self.binaries.remove(&binary) else { return };
        let path = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap_or_default();
        // SAFETY: no kernel of the library is running or will be run. The second call loads nothing.
        let stays = unsafe {
            libc::dlclose(library);
            !libc::dlopen(path.as_ptr(), libc::RTLD_NOW | libc::RTLD_NOLOAD).is_null()
        };
        // Many C++ libraries cannot be unloaded. Their descriptor stays open, since another library
        // that got the same `/proc/self/fd` path would be taken for them.
        if stays {
            mem::forget(file);
        }
    }
}

/// The blocks of one launch, which threads take one by one.
struct Grid {
    kernel: Kernel,
    first: DistBlock,
    next: AtomicU32,
    trap: OnceLock<(u32, i32)>,
}

impl Grid {
    #[inline]
    fn run_block(&self, number: u32) {
        let block = DistBlock { index: self.first.index.wrapping_add(number), ..self.first };
        let given = if self.kernel.takes_block { ptr::from_ref(&block).cast() } else { block.args };
        // SAFETY: the user vouched for the kernel. If it crashes, only this process dies.
        match unsafe { (self.kernel.entry)(given) } {
            0 => {}
            code => drop(self.trap.set((block.index, code))),
        }
    }

    fn work(&self) {
        let numbers = std::iter::repeat_with(|| self.next.fetch_add(1, Relaxed));
        let left = numbers.take_while(|&it| it < self.first.count && self.trap.get().is_none());
        left.for_each(|number| self.run_block(number));
    }

    fn run_in_parallel(&self, together: bool) -> crate::error::Result<()> {
        unsafe extern "C" fn help(call: *const Call) -> i32 {
            // SAFETY: the parameters are the address of a grid, which outlives the drain below.
            unsafe { (**(*call).params().as_ptr().cast::<*const Grid>()).work() };
            0
        }
        let helpers = self.first.count.min(if together { u32::MAX } else { settings()?.cores }) - 1;
        CORES.with_borrow_mut(|cores| {
            if cores.as_ref().map_or(0, |(_, count)| *count) < helpers {
                *cores = Some((Worker::of_threads(helpers, c"blocks", help)?, helpers));
            }
            let address = ptr::from_ref(self).expose_provenance().to_ne_bytes();
            let help = |(cores, _): &(Worker, _)| cores.submit(Node::new(Kind::Thread, &address));
            let submitted =
                (0..helpers).try_for_each(|_| cores.iter().try_for_each(|it| help(it).map(drop)));
            self.work();
            cores.as_ref().map(|(cores, _)| cores.drain(0));
            submitted
        })
    }
}

/// # Safety
/// `params` are from the host.
#[inline]
unsafe fn run(params: &[u8], device_id: i32) -> Outcome<()> {
    let (ref header, mut copied) = LaunchHeader::read(params).ok_or("the task is no launch")?;
    if header.location == 0 {
        LOADED.with_borrow_mut(|loaded| loaded.unload(header.serial as usize));
        return Ok(());
    }
    let kernel = LOADED.with_borrow_mut(|loaded| {
        let kernel = match loaded.kernels.get(&header.serial) {
            Some(kernel) => *kernel,
            // SAFETY: the host keeps the location until its streams have passed its launches.
            None => unsafe { loaded.load(header) }?,
        };
        let (table, mirror) = &mut loaded.mappings;
        // SAFETY: loading a kernel has set the address, and the host never frees the table.
        let followed = unsafe { mirror.follow(*table) };
        followed.map(|()| kernel).map_err(|cause| format!("cannot map virtual memory: {cause}"))
    })?;
    let mut room;
    if header.patches != 0 {
        let patches;
        (patches, copied) = header.split(copied);
        room = vec![0; copied.len() + 63];
        let skipped = room.as_ptr().align_offset(64);
        let aligned = &mut room[skipped..][..copied.len()];
        aligned.copy_from_slice(copied);
        patch(aligned, &patches);
        copied = aligned;
    }
    let first = DistBlock {
        size: size_of::<DistBlock>(),
        args: if header.args == 0 { copied.as_ptr().cast() } else { header.args as *const _ },
        args_bytes: header.args_bytes as usize,
        index: header.first_block,
        count: header.blocks.into(),
        device_id,
        saturation_mode: header.saturation_mode.into(),
        warp_stack_bytes: header.stacks[0],
        divergence_stack_bytes: header.stacks[1],
        overflow: header.overflow as *mut _,
    };
    let grid = Grid { kernel, first, next: AtomicU32::new(0), trap: OnceLock::new() };
    let run = || match header.blocks {
        1 => {
            grid.run_block(0);
            Ok(())
        }
        _ => grid.run_in_parallel(header.together != 0),
    };
    // SAFETY: the host holds the times until the task has ended.
    unsafe { profiler::timed(header.times, run) }.map_err(|error| error.reason.to_string())?;
    grid.trap
        .get()
        .map_or(Ok(()), |(block, code)| Err(format!("{TRAP}: block {block} gave {code}")))
}

/// The function of the chip tasks. It is exported so that the chip processes can find it.
///
/// # Safety
/// Only the engine calls it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn dist_cpu_run_kernel(call: *const Call) -> i32 {
    // SAFETY: the engine passes a live call, with the parameters that the host gave it.
    unsafe { (*call).finish(run((*call).params(), (*call).device_id)) }
}
