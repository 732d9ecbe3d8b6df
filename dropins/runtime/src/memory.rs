//! Device memory: buffers of the arena, and the books that every use is checked against.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::{ptr, slice};

use crate::engine::engine;
use crate::fault::{Result, ensure, fault};
use crate::fresh::Fresh;
use crate::lock;

/// Zeroed memory at the same address in every chip process.
pub struct Shared {
    pub address: usize,
    pub bytes: usize,
}

impl Shared {
    pub fn new(bytes: usize) -> Result<Self> {
        Ok(Self { address: engine().alloc(bytes)?, bytes })
    }

    pub fn copy_of(parts: &[&[u8]]) -> Result<Self> {
        let mut shared = Self::new(parts.iter().map(|part| part.len()).sum())?;
        parts.iter().fold(shared.as_mut(), |room, part| {
            let (filled, rest) = room.split_at_mut(part.len());
            filled.copy_from_slice(part);
            rest
        });
        Ok(shared)
    }

    pub fn as_mut(&mut self) -> &mut [u8] {
        // SAFETY: the buffer is ours, and no task is given it while it is borrowed.
        unsafe { slice::from_raw_parts_mut(self.address as *mut u8, self.bytes) }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        engine().free(self.address);
    }
}

/// Which call made an allocation, and so which must free it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Device,
    Managed,
    Host,
    /// The runtime's own, such as a context's overflow flags.
    Runtime,
}

/// Tasks hold the allocations that they name, so a free never pulls memory from under a copy.
pub struct Allocation {
    pub memory: Shared,
    source: Source,
    device: u32,
    is_freed: AtomicBool,
}

static LIVE: Fresh<Mutex<BTreeMap<usize, Arc<Allocation>>>> = Fresh::new();
/// All that was ever allocated lies between these. The first is inverted, so that both start at 0.
static BOUNDS: Fresh<[AtomicUsize; 2]> = Fresh::new();

pub fn allocate(bytes: usize, source: Source, device: u32) -> Result<usize> {
    ensure!(bytes != 0, PARAM_INVALID, "the size is 0");
    let memory = Shared::new(bytes)?;
    let address = memory.address;
    BOUNDS[0].fetch_max(!address, Relaxed);
    // An address just past the newest allocation is device memory too, and so is refused.
    BOUNDS[1].fetch_max((address + bytes).next_multiple_of(4096), Relaxed);
    let allocation = Allocation { memory, source, device, is_freed: AtomicBool::new(false) };
    lock(&LIVE).insert(address, Arc::new(allocation));
    Ok(address)
}

pub fn free(address: usize, source: Source) -> Result<()> {
    ensure!(address != 0, PARAM_INVALID, "the pointer is null");
    let mut live = lock(&LIVE);
    let made_as = live.get(&address).map(|allocation| allocation.source).ok_or_else(|| {
        fault!(
            PARAM_INVALID,
            "{address:#x} is not the start of a live allocation: it was freed already, or its \
             device was reset, or it never was one"
        )
    })?;
    ensure!(
        made_as == source,
        PARAM_INVALID,
        "{address:#x} was allocated as {made_as:?} memory, and this call frees {source:?} memory"
    );
    let freed = live.remove(&address);
    drop(live);
    freed.inspect(|allocation| allocation.is_freed.store(true, Relaxed));
    Ok(())
}

/// Frees all that is on `device`. Host memory is not.
pub fn release(device: u32) {
    let is_there = |it: &Allocation| it.device == device && it.source != Source::Host;
    let freed: Vec<_> = lock(&LIVE).extract_if(.., |_, it| is_there(it)).collect();
    freed.iter().for_each(|(_, allocation)| allocation.is_freed.store(true, Relaxed));
}

/// Whether `address` is device memory, or once was.
#[inline]
pub fn is_device(address: usize) -> bool {
    let [lowest, highest] = BOUNDS.each_ref().map(|bound| bound.load(Relaxed));
    (!lowest..highest).contains(&address)
}

/// Bytes that have been checked, with the allocation that they lie in unless they are the host's.
#[derive(Clone)]
pub struct Place {
    pub address: usize,
    within: Option<Arc<Allocation>>,
}

impl Place {
    /// Whether it lies in an allocation of the device's, and not in pinned host memory.
    pub fn is_on_device(&self) -> bool {
        self.within.as_ref().is_some_and(|it| it.source != Source::Host)
    }

    /// `bytes` at `address`, anywhere. `what` names them in errors.
    #[inline]
    pub fn anywhere(address: usize, bytes: usize, what: &str) -> Result<Self> {
        ensure!(address != 0, PARAM_INVALID, "{what} is null");
        ensure!(
            address.checked_add(bytes).is_some_and(|end| end <= isize::MAX as usize),
            PARAM_INVALID,
            "{what}, {bytes} bytes at {address:#x}, runs past the end of all memory"
        );
        if is_device(address) {
            Self::look_up(address, bytes, what)
        } else {
            Ok(Self { address, within: None })
        }
    }

    fn look_up(address: usize, bytes: usize, what: &str) -> Result<Self> {
        let before = lock(&LIVE).range(..=address).next_back().map(|(_, it)| it.clone());
        let allocation = before.filter(|it| address - it.memory.address < it.memory.bytes);
        let allocation = allocation.ok_or_else(|| {
            fault!(PARAM_INVALID, "{what}, {address:#x}, is in no live allocation: was it freed?")
        })?;
        let Shared { address: start, bytes: size } = allocation.memory;
        let excess = (address + bytes).saturating_sub(start + size);
        ensure!(
            excess == 0,
            PARAM_INVALID,
            "{what}, {bytes} bytes at {address:#x}, runs {excess} bytes past the end of its \
             allocation, {size} bytes at {start:#x}"
        );
        Ok(Self { address, within: Some(allocation) })
    }

    pub fn on_device(address: usize, bytes: usize, what: &str) -> Result<Self> {
        let place = Self::anywhere(address, bytes, what)?;
        let is_there = place.within.is_some();
        ensure!(is_there, PARAM_INVALID, "{what}, {address:#x}, is not device memory");
        Ok(place)
    }

    /// For a model, which may outlive the memory that it was recorded with.
    pub fn check_live(&self) -> Result<()> {
        let is_freed = self.within.as_ref().is_some_and(|it| it.is_freed.load(Relaxed));
        ensure!(!is_freed, PARAM_INVALID, "it uses {:#x}, which has been freed", self.address);
        Ok(())
    }

    /// The `N` bytes at `offset`, which must lie in the allocation.
    pub fn read<const N: usize>(&self, offset: usize) -> Result<[u8; N]> {
        self.check_live()?;
        let end = self.within.as_ref().map_or(0, |it| it.memory.address + it.memory.bytes);
        let at = self.address + offset;
        ensure!(at + N <= end, PARAM_INVALID, "it reads {at:#x}, past the end of its allocation");
        // SAFETY: the bytes are in an allocation that is held. Other processes may write them.
        Ok(unsafe { ptr::read_volatile(at as *const [u8; N]) })
    }
}
