//! The short way for the commonest launch: a few arguments in host memory, on a plain stream, with
//! nobody watching. It takes no lock but the lane's, and refuses nothing: any other launch goes the
//! long way, which names the cause.

use std::cell::RefCell;
use std::mem::MaybeUninit;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::{ptr, slice};

use rustc_hash::FxHashMap;

use crate::fault::Result;
use crate::launch::{self, Blocks};
use crate::order::{Order, Trail};
use crate::settings::MAX_BLOCKS;
use crate::stream::{self, Stream};
use crate::{binary, context, job, memory, profiler};

const MOST_BYTES: usize = 512;

/// Rises when a stream or a kernel goes. Never 0.
static EPOCH: AtomicU64 = AtomicU64::new(1);

/// Makes every thread look its stream and its kernels up again.
pub fn forget_all() {
    EPOCH.fetch_add(1, Release);
}

/// What this thread has looked up.
#[derive(Default)]
struct Memory {
    /// The epoch, the thread's context and the handle under which `stream` was found.
    key: (u64, usize, usize),
    stream: Option<Arc<Stream>>,
    /// The serial and the recipe of each stub that has been launched on the stream's device.
    kernels: FxHashMap<usize, (u32, usize)>,
}

thread_local! {
    static MEMORY: RefCell<Memory> = RefCell::default();
}

#[repr(C)]
struct Params {
    order: Order,
    /// The arguments begin inside the order, where it is cut off.
    room: MaybeUninit<[u8; MOST_BYTES]>,
}

impl Memory {
    #[cold]
    fn find_stream(&mut self, key: (u64, usize, usize)) -> Option<()> {
        let found = stream::get_own(key.2).ok()?;
        let old = self.stream.replace(found.clone());
        if key.0 != self.key.0 || old.is_some_and(|old| old.lane.device != found.lane.device) {
            self.kernels.clear();
        }
        self.key = key;
        Some(())
    }

    #[cold]
    fn find_kernel(&mut self, stub: usize) -> Option<(u32, usize)> {
        let kernel = binary::kernel_of(stub).ok()?;
        kernel.image.note_use(self.stream.as_ref()?.lane.device);
        Some(*self.kernels.entry(stub).or_insert((kernel.serial, kernel.recipe.address)))
    }

    #[inline]
    fn launch(
        &mut self,
        stub: usize,
        count: u32,
        source: &[u8],
        stream: usize,
    ) -> Option<Result<()>> {
        let key = (EPOCH.load(Acquire), context::chosen(), stream);
        if key != self.key {
            self.find_stream(key)?;
        }
        let kernel = self.kernels.get(&stub).copied().or_else(|| self.find_kernel(stub))?;
        let stream = self.stream.as_deref().filter(|stream| stream.takes_tasks())?;
        let lane = &stream.lane;
        let thread = job::plain_thread().filter(|_| !profiler::is_on(lane.device))?;
        let order =
            launch::order(kernel, Blocks { count, ..Blocks::default() }, source.len(), stream);
        let order = Some(Order { is_short: 1, ..order }).filter(|order| order.stacks == [0; 2])?;
        let mut params = Params { order, room: MaybeUninit::uninit() };
        Some(lane.submit(|number| {
            params.order.trail = Trail { lane: lane.id, number, thread };
            let start = (&raw mut params).cast::<u8>();
            // SAFETY: the caller has checked that the arguments fit, and an order has no padding.
            let bytes = unsafe {
                ptr::copy_nonoverlapping(
                    source.as_ptr(),
                    start.add(Order::SHORT_BYTES),
                    source.len(),
                );
                slice::from_raw_parts(start, Order::SHORT_BYTES + source.len())
            };
            launch::node(lane.device, bytes)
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
        && stream::check_outside_callback().is_ok();
    let source = match bytes {
        _ if !is_usual => return None,
        0 => &[][..],
        _ if address as isize <= 0 || memory::is_device(address) => return None,
        // SAFETY: by the contract.
        _ => unsafe { slice::from_raw_parts(address as *const u8, bytes) },
    };
    // An exit hook may come after the thread's memory has gone.
    MEMORY
        .try_with(|memory| memory.try_borrow_mut().ok()?.launch(stub, blocks, source, stream))
        .ok()?
}
