//! The fast path for the commonest launch: a few arguments in host memory, on a plain stream, with
//! the profiler off. It takes no lock but the queue's, and refuses nothing: any other launch takes
//! the general path, which names the cause. That takes the caller about 60% longer.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::Ordering::Acquire;
use std::{ptr, slice};

use rustc_hash::FxHashMap;

use super::runtime;
use crate::error::Result;
use crate::launch::{self, Blocks};
use crate::protocol::{LaunchHeader, TaskTag};
use crate::settings::MAX_BLOCKS;
use crate::stream::Stream;
use crate::{memory, profiler, thread};

const MOST_BYTES: usize = 512;

/// What this thread has looked up.
#[derive(Default)]
struct Cache {
    /// The epoch, the thread's context and the handle under which `stream` was found.
    key: (u64, usize, usize),
    stream: Option<Arc<Stream>>,
    /// The serial and the location of each stub that has been launched on the stream's device.
    kernels: FxHashMap<usize, (u32, usize)>,
}

thread_local! {
    static CACHE: RefCell<Cache> = RefCell::default();
}

#[repr(C)]
struct Params {
    header: LaunchHeader,
    /// The arguments begin inside the header, where it is cut off.
    room: MaybeUninit<[u8; MOST_BYTES]>,
}

impl Cache {
    #[cold]
    fn find_stream(&mut self, key: (u64, usize, usize)) -> Option<()> {
        let found = runtime().own_stream(key.2).ok()?;
        let old = self.stream.replace(found.clone());
        if key.0 != self.key.0 || old.is_some_and(|old| old.queue.device != found.queue.device) {
            self.kernels.clear();
        }
        self.key = key;
        Some(())
    }

    #[cold]
    fn find_kernel(&mut self, stub: usize) -> Option<(u32, usize)> {
        let kernel = runtime().functions.kernel_of(stub).ok()?;
        kernel.image.note_use(self.stream.as_ref()?.queue.device);
        Some(*self.kernels.entry(stub).or_insert((kernel.serial, kernel.location.address)))
    }

    #[inline]
    fn launch(
        &mut self,
        stub: usize,
        count: u32,
        source: &[u8],
        stream: usize,
    ) -> Option<Result<()>> {
        let (context, thread, size_info) =
            thread::with(|it| (it.context.get(), it.id.get(), it.size_info.get()));
        let key = (runtime().epoch.load(Acquire), context, stream);
        if key != self.key {
            self.find_stream(key)?;
        }
        let kernel = self.kernels.get(&stub).copied().or_else(|| self.find_kernel(stub))?;
        let stream = self.stream.as_deref().filter(|stream| stream.takes_tasks())?;
        let queue = &stream.queue;
        if size_info != (0, 0) || profiler::is_on(queue.device) {
            return None;
        }
        let header = launch::header(
            kernel,
            Blocks { count, ..Blocks::default() },
            source.len(),
            stream.target(),
        );
        let header = Some(LaunchHeader { is_short: 1, ..header })
            .filter(|header| header.stacks == [0; 2])?;
        let mut params = Params { header, room: MaybeUninit::uninit() };
        Some(queue.submit(|number| {
            params.header.tag = TaskTag { queue: queue.id, number, thread };
            let start = (&raw mut params).cast::<u8>();
            // SAFETY: the caller has checked that the arguments fit, and a header has no padding.
            let bytes = unsafe {
                ptr::copy_nonoverlapping(
                    source.as_ptr(),
                    start.add(LaunchHeader::SHORT_BYTES),
                    source.len(),
                );
                slice::from_raw_parts(start, LaunchHeader::SHORT_BYTES + source.len())
            };
            launch::node(queue.device, bytes)
        }))
    }
}

/// Launches, or gives `None` and changes nothing.
///
/// # Safety
/// `address` is null, device memory or readable.
#[inline]
pub unsafe fn launch(
    stub: usize,
    blocks: u32,
    address: usize,
    bytes: usize,
    stream: usize,
) -> Option<Result<()>> {
    let is_usual = (1..=MAX_BLOCKS).contains(&blocks)
        && bytes <= MOST_BYTES
        && thread::check_outside_callback().is_ok();
    let source = match bytes {
        _ if !is_usual => return None,
        0 => &[][..],
        _ if address as isize <= 0 || memory::is_device(address) => return None,
        // SAFETY: by the contract.
        _ => unsafe { slice::from_raw_parts(address as *const u8, bytes) },
    };
    // An exit hook may come after the thread's cache has gone.
    CACHE
        .try_with(|cache| cache.try_borrow_mut().ok()?.launch(stub, blocks, source, stream))
        .ok()?
}
