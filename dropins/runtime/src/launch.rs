//! A kernel with its arguments, ready to be a chip task any number of times.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cann::{code, rtHostInputInfo_t};
use smallvec::SmallVec;
use sys::DistStatus::{self, DIST_TASK_FAILED, DIST_TIMEOUT, DIST_WORKER_DIED};

use crate::binary::{self, Core, Kernel};
use crate::chip::TRAP;
use crate::engine::{Kind, Node};
use crate::error::{Error, Result, ensure};
use crate::memory::{ArenaBuffer, Span};
use crate::protocol::{LaunchHeader, TaskTag, bytes_of, patch};
use crate::settings::{MAX_ARGS_BYTES, MAX_BLOCKS, MAX_CORES, settings};

/// Larger arguments do not travel with the task, but lie in a buffer.
const MOST_INLINE: usize = 2048;

/// What a stream tells its kernels.
#[derive(Clone, Copy)]
pub struct Target {
    pub device: u32,
    pub overflow: usize,
    pub saturation: u32,
    pub stacks: [u32; 2],
    /// Whether a kernel reads device-resident arguments when it runs, and not a copy.
    pub reads_in_place: bool,
}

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

/// Where a launch's arguments lie.
#[derive(Clone)]
enum ArgsStorage {
    /// They follow the header, or the launch was rebuilt from its parameters and holds nothing.
    Inline,
    Copy(#[expect(dead_code, reason = "the header has its address")] Arc<ArenaBuffer>),
    InPlace(Span),
}

#[derive(Clone)]
pub struct Launch {
    pub kernel: Arc<Kernel>,
    /// A [`LaunchHeader`], and perhaps the patches and the arguments.
    params: SmallVec<[u8; 128]>,
    storage: ArgsStorage,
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
    fn check(&self) -> Result<Option<Span>> {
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
        (bytes != 0).then(|| Span::anywhere(address, bytes, "the argument block")).transpose()
    }
}

/// The header for the kernel with that serial and location, whose arguments follow it unpatched.
#[inline]
pub fn header(
    (serial, location): (u32, usize),
    blocks: Blocks,
    bytes: usize,
    target: Target,
) -> LaunchHeader {
    LaunchHeader {
        serial,
        args_bytes: bytes as u32,
        first_block: blocks.first,
        blocks: blocks.count as u16,
        together: blocks.together.into(),
        saturation_mode: target.saturation as u8,
        stacks: target.stacks,
        location,
        overflow: target.overflow,
        ..LaunchHeader::default()
    }
}

#[inline]
pub fn node(device: u32, params: &[u8]) -> Node {
    let timeout_ms = settings().map_or(0, |settings| settings.kernel_timeout_ms.load(Relaxed));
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
        target: Target,
    ) -> Result<Self> {
        blocks.check()?;
        let place = arguments.check()?;
        let Arguments { address, bytes, patches, may_stay } = arguments;
        // SAFETY: device memory has been checked and is held; the rest is by the contract.
        let source = place
            .as_ref()
            .map_or(&[][..], |_| unsafe { slice::from_raw_parts(address as *const u8, bytes) });
        let stays = may_stay && patches.is_empty() && target.reads_in_place;
        let (storage, args) = match &place {
            Some(place) if stays && place.is_on_device() => {
                (ArgsStorage::InPlace(place.clone()), address)
            }
            _ if bytes + size_of_val(patches) <= MOST_INLINE => (ArgsStorage::Inline, 0),
            _ => {
                let mut copy = ArenaBuffer::copy_of(&[source])?;
                patch(copy.as_mut(), patches);
                let address = copy.address;
                (ArgsStorage::Copy(Arc::new(copy)), address)
            }
        };
        let (source, patches) = if args == 0 { (source, patches) } else { (&[][..], &[][..]) };
        kernel.image.note_use(target.device);
        let header = header((kernel.serial, kernel.location.address), blocks, bytes, target);
        let header = LaunchHeader { patches: patches.len() as u16, args, ..header };
        // SAFETY: neither has padding.
        let mut params = SmallVec::from_slice(unsafe { bytes_of(&header) });
        if !source.is_empty() {
            // SAFETY: as above.
            params.extend_from_slice(unsafe { bytes_of(patches) });
            params.extend_from_slice(source);
        }
        Ok(Self { kernel, params, storage })
    }

    /// The launch that a task with these parameters was made from, if it has a tag.
    pub fn from_params(params: &[u8]) -> Option<(Self, TaskTag)> {
        let (header, _) =
            LaunchHeader::read(params).filter(|(header, _)| header.tag.thread != 0)?;
        let kernel = binary::kernel_numbered(header.serial)?;
        Some((Self { kernel, params: params.into(), storage: ArgsStorage::Inline }, header.tag))
    }

    /// Whether its arguments lie in a buffer of its own.
    #[inline]
    pub fn has_buffer(&self) -> bool {
        matches!(self.storage, ArgsStorage::Copy(_))
    }

    #[inline]
    pub fn node(&mut self, device: u32, tag: Option<TaskTag>, times: usize) -> Node {
        let header = self.params.as_mut_ptr().cast::<LaunchHeader>();
        // SAFETY: they begin with a whole header: only a launch that is rebuilt for an error has a short one.
        unsafe {
            (&raw mut (*header).tag).write_unaligned(tag.unwrap_or_default());
            (&raw mut (*header).times).write_unaligned(times);
        }
        node(device, &self.params)
    }

    /// A copy of the arguments.
    pub fn arguments(&self) -> Vec<u8> {
        let (header, rest) = LaunchHeader::read(&self.params).unwrap_or_default();
        if header.args != 0 {
            // SAFETY: they lie in the arena, which stays mapped whatever has been freed.
            return unsafe {
                slice::from_raw_parts(header.args as *const u8, header.args_bytes as _)
            }
            .to_vec();
        }
        let (patches, source) = header.split(rest);
        let mut copy = source.to_vec();
        patch(&mut copy, &patches);
        copy
    }

    pub fn check_live(&self) -> Result<()> {
        let (name, is_gone) = (&self.kernel.name, self.kernel.image.is_unregistered.load(Relaxed));
        ensure!(!is_gone, KERNEL_LOOKUP, "the binary of {name} has been unregistered");
        if let ArgsStorage::InPlace(place) = &self.storage { place.check_live() } else { Ok(()) }
    }

    /// Translates the engine's status and cause of a failure into the device's error.
    pub fn explain(&self, status: DistStatus, cause: &str) -> Error {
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
        Error { code, reason: format!("it {cause}{hint}").into() }
    }
}
