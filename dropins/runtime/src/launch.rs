//! A kernel with its arguments, ready to be a chip task any number of times.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cann::{code, rtHostInputInfo_t};
use smallvec::SmallVec;
use sys::DistStatus::{self, DIST_TASK_FAILED, DIST_TIMEOUT, DIST_WORKER_DIED};

use crate::binary::{self, Core, Kernel};
use crate::chip::TRAP;
use crate::context::modes;
use crate::engine::{Kind, Node};
use crate::fault::{Fault, Result, ensure};
use crate::memory::{Place, Shared};
use crate::order::{Order, Trail, bytes_of, patch};
use crate::settings::{MAX_ARGS_BYTES, MAX_BLOCKS, MAX_CORES, settings};
use crate::stream::Stream;

/// Larger arguments do not travel with the task, but lie in a buffer.
const MOST_INLINE: usize = 2048;

/// The arguments of a launch call.
pub struct Arguments<'a> {
    pub address: usize,
    pub bytes: usize,
    /// The slots to point into the copy.
    pub patches: &'a [rtHostInputInfo_t],
    /// Whether the kernel may read them where they are, if that is device memory.
    pub may_stay: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Blocks {
    pub first: u32,
    pub count: u32,
    /// Whether they all run at once, so that they can wait for each other.
    pub together: bool,
}

#[derive(Clone)]
enum Home {
    /// Behind the order, or not held.
    Unheld,
    Copy(#[expect(dead_code, reason = "the order has its address")] Arc<Shared>),
    InPlace(Place),
}

#[derive(Clone)]
pub struct Launch {
    pub kernel: Arc<Kernel>,
    /// An [`Order`], and perhaps the patches and the arguments.
    params: SmallVec<[u8; 128]>,
    home: Home,
}

impl Blocks {
    #[inline]
    fn check(self) -> Result<()> {
        let Self { count, together, .. } = self;
        let (most, mode) =
            if together { (MAX_CORES, " in this schedule mode") } else { (MAX_BLOCKS, "") };
        ensure!(
            (1..=most).contains(&count),
            PARAM_INVALID,
            "the block count is {count}; it must be from 1 to {most}{mode}"
        );
        Ok(())
    }
}

impl Arguments<'_> {
    #[inline]
    fn check(&self) -> Result<Option<Place>> {
        let Self { address, bytes, patches, .. } = *self;
        ensure!(
            bytes <= MAX_ARGS_BYTES,
            PARAM_INVALID,
            "the arguments have {bytes} bytes; the limit is {MAX_ARGS_BYTES}"
        );
        for &rtHostInputInfo_t { addrOffset: slot, dataOffset: data } in patches {
            ensure!(
                slot as usize + 8 <= bytes && data as usize <= bytes,
                PARAM_INVALID,
                "the slot at {slot} or its data at {data} is outside the {bytes} bytes of arguments"
            );
        }
        (bytes != 0).then(|| Place::anywhere(address, bytes, "the argument block")).transpose()
    }
}

/// The order for the kernel with that serial and recipe, whose arguments follow it unpatched.
#[inline]
pub fn order(
    (serial, recipe): (u32, usize),
    blocks: Blocks,
    bytes: usize,
    stream: &Stream,
) -> Order {
    let [saturation, warp, divergence] =
        modes(stream.lane.device).each_ref().map(|it| it.load(Relaxed));
    Order {
        serial,
        args_bytes: bytes as u32,
        first_block: blocks.first,
        blocks: blocks.count as u16,
        together: blocks.together.into(),
        saturation_mode: saturation as u8,
        stacks: [warp, divergence],
        recipe,
        overflow: stream.context.overflow,
        ..Order::default()
    }
}

#[inline]
pub fn node(device: u32, params: &[u8]) -> Node {
    let timeout_ms = settings().map_or(0, |settings| settings.kernel_timeout_ms);
    Node { timeout_ms, ..Node::new(Kind::Chip(device), params) }
}

impl Launch {
    /// # Safety
    /// Arguments that are not device memory are readable.
    #[inline]
    pub unsafe fn new(
        kernel: Arc<Kernel>,
        blocks: Blocks,
        arguments: Arguments<'_>,
        stream: &Stream,
    ) -> Result<Self> {
        blocks.check()?;
        let place = arguments.check()?;
        let Arguments { address, bytes, patches, may_stay } = arguments;
        // SAFETY: device memory has been checked and is held; the rest is by the contract.
        let source = place
            .as_ref()
            .map_or(&[][..], |_| unsafe { slice::from_raw_parts(address as *const u8, bytes) });
        let stays = may_stay && patches.is_empty() && stream.reads_in_place();
        let (home, args) = match &place {
            Some(place) if stays && place.is_on_device() => (Home::InPlace(place.clone()), address),
            _ if bytes + size_of_val(patches) <= MOST_INLINE => (Home::Unheld, 0),
            _ => {
                let mut copy = Shared::copy_of(&[source])?;
                patch(copy.as_mut(), patches);
                let address = copy.address;
                (Home::Copy(Arc::new(copy)), address)
            }
        };
        let (source, patches) = if args == 0 { (source, patches) } else { (&[][..], &[][..]) };
        kernel.image.note_use(stream.lane.device);
        let order = order((kernel.serial, kernel.recipe.address), blocks, bytes, stream);
        let order = Order { patches: patches.len() as u16, args, ..order };
        // SAFETY: neither has padding.
        let mut params = SmallVec::from_slice(unsafe { bytes_of(&order) });
        if !source.is_empty() {
            // SAFETY: as above.
            params.extend_from_slice(unsafe { bytes_of(patches) });
            params.extend_from_slice(source);
        }
        Ok(Self { kernel, params, home })
    }

    /// The launch that a task with these parameters was made from, if it has a trail.
    pub fn recall(params: &[u8]) -> Option<(Self, Trail)> {
        let (order, _) = Order::read(params).filter(|(order, _)| order.trail.thread != 0)?;
        let kernel = binary::kernel_numbered(order.serial)?;
        Some((Self { kernel, params: params.into(), home: Home::Unheld }, order.trail))
    }

    /// Whether its arguments lie in a buffer of its own.
    #[inline]
    pub fn has_buffer(&self) -> bool {
        matches!(self.home, Home::Copy(_))
    }

    #[inline]
    pub fn node(&mut self, device: u32, trail: Option<Trail>, times: usize) -> Node {
        let order = self.params.as_mut_ptr().cast::<Order>();
        // SAFETY: they begin with a whole order: only a recalled launch has a short one.
        unsafe {
            (&raw mut (*order).trail).write_unaligned(trail.unwrap_or_default());
            (&raw mut (*order).times).write_unaligned(times);
        }
        node(device, &self.params)
    }

    /// A copy of the arguments.
    pub fn arguments(&self) -> Vec<u8> {
        let (order, rest) = Order::read(&self.params).unwrap_or_default();
        if order.args != 0 {
            // SAFETY: they lie in the arena, which stays mapped whatever has been freed.
            return unsafe {
                slice::from_raw_parts(order.args as *const u8, order.args_bytes as _)
            }
            .to_vec();
        }
        let (patches, source) = order.split(rest);
        let mut copy = source.to_vec();
        patch(&mut copy, &patches);
        copy
    }

    pub fn check_live(&self) -> Result<()> {
        let (name, is_gone) = (&self.kernel.name, self.kernel.image.is_unregistered.load(Relaxed));
        ensure!(!is_gone, KERNEL_LOOKUP, "the binary of {name} has been unregistered");
        if let Home::InPlace(place) = &self.home { place.check_live() } else { Ok(()) }
    }

    /// The device's word for how the engine says that the task ended.
    pub fn explain(&self, status: DistStatus, cause: &str) -> Fault {
        use code::*;
        let (exception, trap, timeout) = match self.kernel.image.core {
            Core::Cube => (AICORE_EXCEPTION, AICORE_TRAP_EXCEPTION, AICORE_TIMEOUT),
            Core::Vector => {
                (VECTOR_CORE_EXCEPTION, VECTOR_CORE_TRAP_EXCEPTION, VECTOR_CORE_TIMEOUT)
            }
            Core::Cpu => (AICPU_EXCEPTION, AICPU_EXCEPTION, AICPU_TIMEOUT),
        };
        let is_trap_signal =
            || ["SIGILL", "SIGTRAP", "SIGABRT"].iter().any(|it| cause.contains(it));
        let (code, hint) = match status {
            DIST_TIMEOUT => (timeout, " (DISTWORKER_CPU_KERNEL_TIMEOUT_MS)"),
            DIST_TASK_FAILED if cause.contains(TRAP) => (trap, ""),
            DIST_WORKER_DIED if is_trap_signal() => (trap, ""),
            _ => (exception, ""),
        };
        // The engine's own name for the task means nothing to the user.
        let cause = cause.split_once("' ").map_or(cause, |(_, rest)| rest);
        Fault { code, reason: format!("it {cause}{hint}").into() }
    }
}
