//! Device memory: the live allocations, which every use is checked against.

mod buffer;
pub mod ipc;
pub mod mapping_table;
pub mod physical;
mod reservation;

use std::collections::BTreeMap;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};

use support::fork::PerProcess;

pub use self::buffer::ArenaBuffer;
use self::mapping_table::MappingTable;
use self::physical::{Physical, Pool};
use self::reservation::Reservation;
use crate::engine::engine;
use crate::error::{Result, ensure, error};
use crate::lock;

/// Physical memory comes in multiples of this.
pub const GRANULARITY: usize = 2 << 20;
/// Where reservations go. A chip process has to find the same addresses free, and Linux puts nothing
/// here unasked.
const RESERVABLE: std::ops::Range<usize> = 17 << 40..40 << 40;

/// Which call made an allocation, and so which must free it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Device,
    Managed,
    Host,
    /// The runtime's own, such as a context's overflow flags.
    Runtime,
    LabelList,
    /// Addresses for physical memory.
    Reserved,
    /// Another process's allocation.
    Imported,
}

enum Backing {
    Arena(#[expect(dead_code, reason = "it is only held")] ArenaBuffer),
    Mapped(Reservation),
}

/// Tasks hold the allocations that they name, so a free never pulls memory from under a copy.
struct Allocation {
    address: usize,
    bytes: usize,
    backing: Backing,
    source: Source,
    device: u32,
    is_freed: AtomicBool,
}

/// The smallest range that covers some addresses. Its start is inverted, so that both words begin at 0.
#[derive(Default)]
struct Bounds([AtomicUsize; 2]);

impl Bounds {
    fn include(&self, start: usize, end: usize) {
        self.0[0].fetch_max(!start, Relaxed);
        self.0[1].fetch_max(end, Relaxed);
    }

    #[inline]
    fn contains(&self, address: usize) -> bool {
        (!self.0[0].load(Relaxed)..self.0[1].load(Relaxed)).contains(&address)
    }
}

#[derive(Default)]
struct State {
    live: Mutex<BTreeMap<usize, Arc<Allocation>>>,
    /// Around all that was ever allocated in the arena, and all that was ever reserved.
    arena: Bounds,
    reserved: Bounds,
    /// The bytes of `RESERVABLE` that have been handed out.
    reserved_bytes: AtomicUsize,
    /// The length of each range of host memory that has been registered, by its start.
    registered: Mutex<BTreeMap<usize, usize>>,
    pool: Pool,
    table: OnceLock<MappingTable>,
}

#[inline]
fn state() -> &'static State {
    static STATE: PerProcess<State> = PerProcess::new();
    &STATE
}

pub fn mapping_table() -> Result<&'static MappingTable> {
    match state().table.get() {
        Some(table) => Ok(table),
        None => MappingTable::new().map(|table| state().table.get_or_init(|| table)),
    }
}

fn add(address: usize, bytes: usize, backing: Backing, source: Source, device: u32) -> usize {
    let allocation = Allocation { address, bytes, backing, source, device, is_freed: false.into() };
    lock(&state().live).insert(address, Arc::new(allocation));
    address
}

pub fn allocate(bytes: usize, source: Source, device: u32) -> Result<usize> {
    ensure!(bytes != 0, PARAM_INVALID, "the size is 0");
    let buffer = ArenaBuffer::new(bytes)?;
    // An address just past the newest allocation is device memory too, and so is refused.
    state().arena.include(buffer.address, (buffer.address + bytes).next_multiple_of(4096));
    Ok(add(buffer.address, bytes, Backing::Arena(buffer), source, device))
}

/// The bytes that are free, and all of them. Physical memory counts against the arena's size.
pub fn usage() -> Result<(u64, u64)> {
    let (free, total) = engine().memory()?;
    Ok((free.saturating_sub(state().pool.in_use.load(Relaxed)), total))
}

pub fn allocate_physical(bytes: usize, device: u32, is_host: bool) -> Result<Physical> {
    ensure!(bytes != 0, PARAM_INVALID, "the size is 0");
    let (free, _) = usage()?;
    let rounded = bytes.checked_next_multiple_of(GRANULARITY).filter(|&it| it as u64 <= free);
    let no_room = || error!(MEMORY_ALLOCATION, "no room for {bytes} bytes: {free} are free");
    state().pool.allocate(rounded.ok_or_else(no_room)?, device, is_host)
}

fn new_reservation(wanted: Option<usize>, bytes: usize) -> Result<Reservation> {
    let most = RESERVABLE.len() / 2;
    ensure!(bytes != 0, PARAM_INVALID, "the size is 0");
    ensure!(bytes <= most, MEMORY_ALLOCATION, "a reservation has at most {most} bytes");
    let next = || state().reserved_bytes.fetch_add(bytes.next_multiple_of(GRANULARITY), Relaxed);
    let hint = wanted.unwrap_or_else(|| RESERVABLE.start + next() % most);
    let reservation = Reservation::new(hint, bytes, mapping_table()?)?;
    let is_granted = wanted.is_none() || reservation.address == hint;
    ensure!(is_granted, MEMORY_ALLOCATION, "{bytes} bytes at {hint:#x} are not free");
    Ok(reservation)
}

fn add_reserved(
    it: Reservation,
    skipped: usize,
    bytes: usize,
    source: Source,
    device: u32,
) -> usize {
    let address = it.address + skipped;
    state().reserved.include(address, address + bytes);
    add(address, bytes, Backing::Mapped(it), source, device)
}

/// Reserves addresses, at `wanted` if that is given.
pub fn reserve(wanted: Option<usize>, bytes: usize) -> Result<usize> {
    let bytes = bytes.checked_next_multiple_of(GRANULARITY).unwrap_or(usize::MAX);
    Ok(add_reserved(new_reservation(wanted, bytes)?, 0, bytes, Source::Reserved, 0))
}

/// Visits the reservation that `address` lies in.
pub fn with_reservation<R>(
    address: usize,
    visit: impl FnOnce(&Reservation) -> Result<R>,
) -> Result<R> {
    match allocation_at(address).as_deref() {
        Some(Allocation { source: Source::Reserved, backing: Backing::Mapped(it), .. }) => {
            visit(it)
        }
        _ => Err(error!(PARAM_INVALID, "{address:#x} is not in a range that has been reserved")),
    }
}

/// Makes host memory count as pinned, so that copies with it are asynchronous.
pub fn register(address: usize, bytes: usize) -> Result<()> {
    ensure!(bytes != 0, PARAM_INVALID, "the size is 0");
    let span = Span::anywhere(address, bytes, "the memory")?;
    ensure!(!span.is_on_device(), PARAM_INVALID, "{address:#x} is device memory");
    let mut registered = lock(&state().registered);
    let last = registered.range(..address + bytes).next_back();
    let is_new = last.is_none_or(|(start, length)| start + length <= address);
    ensure!(is_new, HOST_MEMORY_ALREADY_REGISTERED, "the range has been registered already");
    registered.insert(address, bytes);
    Ok(())
}

pub fn unregister(address: usize) -> Result<()> {
    let was_known = lock(&state().registered).remove(&address).is_some();
    ensure!(was_known, HOST_MEMORY_NOT_REGISTERED, "no registered range starts at {address:#x}");
    Ok(())
}

pub fn is_registered(address: usize, bytes: usize) -> bool {
    let registered = lock(&state().registered);
    let last = registered.range(..=address).next_back();
    last.is_some_and(|(start, length)| address + bytes <= start + length)
}

fn allocation_at(address: usize) -> Option<Arc<Allocation>> {
    let live = lock(&state().live);
    let (_, before) = live.range(..=address).next_back()?;
    (address - before.address < before.bytes).then(|| before.clone())
}

pub fn free(address: usize, source: Source) -> Result<()> {
    ensure!(address != 0, PARAM_INVALID, "the pointer is null");
    let mut live = lock(&state().live);
    let made_as = live.get(&address).map(|allocation| allocation.source).ok_or_else(|| {
        error!(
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

/// Frees all that is on `device`. Host memory and reservations belong to no device.
pub fn release(device: u32) {
    let is_there = |it: &Allocation| {
        it.device == device && !matches!(it.source, Source::Host | Source::Reserved)
    };
    let freed: Vec<_> = lock(&state().live).extract_if(.., |_, it| is_there(it)).collect();
    freed.iter().for_each(|(_, allocation)| allocation.is_freed.store(true, Relaxed));
}

/// Whether `address` is device memory, or once was.
#[inline]
pub fn is_device(address: usize) -> bool {
    let state = state();
    state.arena.contains(address)
        || (state.reserved.contains(address) && allocation_at(address).is_some())
}

/// Bytes that have been checked, with the allocation that they lie in unless they are the host's.
#[derive(Clone)]
pub struct Span {
    pub address: usize,
    pub bytes: usize,
    within: Option<Arc<Allocation>>,
}

impl Span {
    pub fn source(&self) -> Option<Source> {
        self.within.as_ref().map(|it| it.source)
    }

    /// The device that it is on. Host memory, pinned or not, is on none.
    pub fn device(&self) -> Option<u32> {
        let allocation = self.within.as_ref().filter(|it| it.source != Source::Host)?;
        match &allocation.backing {
            Backing::Arena(_) => Some(allocation.device),
            Backing::Mapped(reservation) => {
                let (_, physical) = reservation.mapping_at(self.address)?;
                (!physical.is_host).then_some(physical.device)
            }
        }
    }

    pub fn is_on_device(&self) -> bool {
        self.device().is_some()
    }

    /// Whether it is host memory that is not pinned.
    pub fn is_pageable(&self) -> bool {
        self.within.is_none() && !is_registered(self.address, self.bytes)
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
            Ok(Self { address, bytes, within: None })
        }
    }

    fn look_up(address: usize, bytes: usize, what: &str) -> Result<Self> {
        let allocation = allocation_at(address).ok_or_else(|| {
            error!(PARAM_INVALID, "{what}, {address:#x}, is in no live allocation: was it freed?")
        })?;
        let Allocation { address: start, bytes: size, .. } = *allocation;
        let excess = (address + bytes).saturating_sub(start + size);
        ensure!(
            excess == 0,
            PARAM_INVALID,
            "{what}, {bytes} bytes at {address:#x}, runs {excess} bytes past the end of its \
             allocation, {size} bytes at {start:#x}"
        );
        let span = Self { address, bytes, within: Some(allocation) };
        span.check_mapped(what).map(|()| span)
    }

    fn check_mapped(&self, what: &str) -> Result<()> {
        match self.within.as_ref().map(|it| &it.backing) {
            Some(Backing::Mapped(it)) => it.check_mapped(self.address, self.bytes, what),
            _ => Ok(()),
        }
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
        self.check_mapped("its memory")
    }

    /// The `N` bytes at `offset`, which must lie in the allocation.
    pub fn read<const N: usize>(&self, offset: usize) -> Result<[u8; N]> {
        self.check_live()?;
        let end = self.within.as_ref().map_or(0, |it| it.address + it.bytes);
        let at = self.address + offset;
        ensure!(at + N <= end, PARAM_INVALID, "it reads {at:#x}, past the end of its allocation");
        Self { address: at, bytes: N, ..self.clone() }.check_mapped("what it reads")?;
        // SAFETY: the bytes are in an allocation that is held. Other processes may write them.
        Ok(unsafe { ptr::read_volatile(at as *const [u8; N]) })
    }
}
