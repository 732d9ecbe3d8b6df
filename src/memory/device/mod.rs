//! The memory of a chip's device, in the process that owns the device.
//!
//! It is a set of *segments*. Each is one allocation that stands for a range of the caller's
//! addresses, with their distances kept, so an argument has the same strides on the device as at
//! home. Segments never overlap. This side only obeys: `exec/devices` decides which segments exist
//! and which of their bytes are current, and reaches another process through a [`Link`].

mod link;

use std::collections::BTreeMap;
use std::ffi::{c_char, c_void};
use std::ops::Range;
use std::ptr;

use abi::DistDeviceHooks;

pub(crate) use self::link::{BOUNCE_BYTES, Lane, Link, MAX_RUNS, Server};
use crate::call::{Access, Arg, Work};
use crate::graph::tile::Tile;
use crate::sync::Mutex;
use crate::token::foreign_text;

/// A byte keeps its address modulo this, so that an element which is aligned at home is aligned on
/// the device too.
const ALIGNMENT: usize = 16;

/// An error is the cause in words.
pub(crate) type Outcome<T = ()> = Result<T, String>;

type CopyFn = unsafe extern "C" fn(*mut c_void, *mut c_void, *const c_void, usize) -> *const c_char;

/// Which way bytes are copied. Each has a thread and a [`Lane`] of its own, so both are copied at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    /// To the device. This lane also allocates and frees.
    In,
    Out,
}

impl Direction {
    pub(crate) const ALL: [Self; 2] = [Self::In, Self::Out];
}

/// What the device does with each range of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Command {
    /// Makes it a segment. Those that lie within it move into the new one.
    Allocate,
    /// Frees the segment.
    Free,
    /// Copies it from or to its own addresses.
    Copy(Direction),
    /// Copies it from or to a buffer, in which the ranges follow each other.
    Bounce(Direction),
    /// Makes it zero.
    Clear,
}

/// What a device that has been opened can do.
#[derive(Clone, Copy, Default)]
pub(crate) struct Abilities {
    /// 0 if it is not known.
    pub(crate) capacity: usize,
    pub(crate) copies_within: bool,
    pub(crate) clears: bool,
}

#[derive(Clone, Copy)]
struct Segment {
    start: usize,
    end: usize,
    /// What the `alloc` hook gave.
    allocation: usize,
}

impl Segment {
    /// The device's address for the caller's `address`.
    fn locate(&self, address: usize) -> *mut c_void {
        let offset = self.start % ALIGNMENT + (address - self.start);
        ptr::with_exposed_provenance_mut(self.allocation + offset)
    }
}

pub(crate) struct DeviceMemory {
    hooks: DistDeviceHooks,
    /// By start. It is never locked while a hook runs.
    segments: Mutex<BTreeMap<usize, Segment>>,
    /// Held while bytes are copied out, and while segments move, which would free their source.
    source: Mutex<()>,
}

// SAFETY: whoever fills in the hooks promises that the library's threads may call them.
unsafe impl Send for DeviceMemory {}
// SAFETY: as above.
unsafe impl Sync for DeviceMemory {}

impl DeviceMemory {
    /// `call` calls `DistDeviceMemory.open` with the work that it is given.
    pub(crate) fn open(params: &[u8], call: impl FnOnce(Work<'_>) -> Outcome) -> Outcome<Self> {
        let mut hooks = DistDeviceHooks::default();
        let args = [Arg::new((&raw mut hooks).cast(), size_of::<DistDeviceHooks>(), Access::Out)];
        let mut aligned = vec![0_u128; params.len().div_ceil(16)];
        let copy = &mut bytemuck::cast_slice_mut(&mut aligned)[..params.len()];
        copy.copy_from_slice(params);
        call(Work { args: &args, params: copy, ..Work::NONE })?;
        let required = [
            ("alloc", hooks.alloc.is_some()),
            ("free", hooks.free.is_some()),
            ("copy_in", hooks.copy_in.is_some()),
            ("copy_out", hooks.copy_out.is_some()),
        ];
        match required.iter().find(|(_, is_there)| !is_there) {
            Some((name, _)) => Err(format!("it has left the hook `{name}` NULL")),
            None => Ok(Self { hooks, segments: Mutex::default(), source: Mutex::default() }),
        }
    }

    pub(crate) fn abilities(&self) -> Abilities {
        let DistDeviceHooks { capacity, copy_within, clear, .. } = self.hooks;
        Abilities { capacity, copies_within: copy_within.is_some(), clears: clear.is_some() }
    }

    /// Runs `task` with device addresses in place of those of its device arguments.
    pub(crate) fn with_addresses(
        &self,
        work: Work<'_>,
        task: impl FnOnce(Work<'_>) -> Outcome,
    ) -> Outcome {
        let mut args = smallvec::SmallVec::<[Arg; 8]>::from_slice(work.args);
        for arg in args.iter_mut().filter(|arg| arg.is_on_device()) {
            let tile = Tile::of(arg).expect("it has bytes");
            let segment = self.find(tile.start).filter(|segment| tile.end() <= segment.end);
            arg.ptr = segment.ok_or_else(|| no_segment(tile.start))?.locate(tile.start);
        }
        task(Work { args: &args, ..work })
    }

    fn find(&self, address: usize) -> Option<Segment> {
        let segments = self.segments.lock();
        segments.range(..=address).next_back().map(|(_, &it)| it).filter(|it| address < it.end)
    }

    /// Carries out one request.
    ///
    /// # Safety
    /// The bytes of the host that a copy names are valid, and nobody else writes them or uses those
    /// that it writes. For [`Command::Bounce`] they are at `buffer`.
    pub(crate) unsafe fn execute(
        &self,
        command: Command,
        mut ranges: impl Iterator<Item = Range<usize>>,
        mut buffer: usize,
    ) -> Outcome {
        ranges.try_for_each(|range| match command {
            Command::Allocate => self.allocate(range),
            Command::Clear => self.clear(range),
            Command::Free => {
                let segment = self.segments.lock().remove(&range.start);
                segment.map(|it| self.free(it)).ok_or_else(|| no_segment(range.start))
            }
            // SAFETY: by the contract.
            Command::Copy(direction) => unsafe { self.copy(direction, range.start, range) },
            Command::Bounce(direction) => {
                buffer += range.len();
                // SAFETY: by the contract.
                unsafe { self.copy(direction, buffer - range.len(), range) }
            }
        })
    }

    fn allocate(&self, Range { start, end }: Range<usize>) -> Outcome {
        let (alloc, mut allocation) = (self.hooks.alloc.expect("it was checked"), ptr::null_mut());
        let bytes = start % ALIGNMENT + (end - start);
        // SAFETY: whoever filled in the hook has vouched for it.
        unsafe { check(alloc(self.hooks.user, bytes, &mut allocation)) }?;
        let new = Segment { start, end, allocation: allocation.expose_provenance() };
        let inside: Vec<_> = self.segments.lock().range(start..end).map(|(_, &it)| it).collect();
        let _source = (!inside.is_empty()).then(|| self.source.lock());
        let moved = inside.iter().try_for_each(|old| {
            let (to, from) = (new.locate(old.start), old.locate(old.start));
            // SAFETY: both allocations have these bytes, and no task uses the old one.
            unsafe { self.call_copy(self.hooks.copy_within, to, from, old.end - old.start) }
        });
        moved.inspect_err(|_| self.free(new))?;
        let mut segments = self.segments.lock();
        inside.iter().for_each(|old| _ = segments.remove(&old.start));
        segments.insert(start, new);
        drop(segments);
        inside.into_iter().for_each(|old| self.free(old));
        Ok(())
    }

    /// `range` is part of one argument, and so of one segment.
    fn clear(&self, range: Range<usize>) -> Outcome {
        let segment = self.find(range.start).filter(|segment| range.end <= segment.end);
        let address = segment.ok_or_else(|| no_segment(range.start))?.locate(range.start);
        let clear = self.hooks.clear.ok_or("the device has no hook for that")?;
        // SAFETY: the segment has these bytes, and whoever filled in the hook has vouched for it.
        unsafe { check(clear(self.hooks.user, address, range.len())) }
    }

    fn free(&self, segment: Segment) {
        let free = self.hooks.free.expect("it was checked");
        // SAFETY: `alloc` gave it, and it has left the map or was never there.
        unsafe { free(self.hooks.user, ptr::with_exposed_provenance_mut(segment.allocation)) };
    }

    /// Copies `range`, which may span neighbouring segments, from or to the bytes at `host`.
    ///
    /// # Safety
    /// As for [`DeviceMemory::execute`].
    unsafe fn copy(&self, direction: Direction, host: usize, range: Range<usize>) -> Outcome {
        let _source = (direction == Direction::Out).then(|| self.source.lock());
        let mut next = range.start;
        while next < range.end {
            let segment = self.find(next).ok_or_else(|| no_segment(next))?;
            let (device, bytes) = (segment.locate(next), segment.end.min(range.end) - next);
            let host = ptr::with_exposed_provenance_mut(host + (next - range.start));
            // SAFETY: by the contract, and the segment has these bytes.
            unsafe {
                match direction {
                    Direction::In => self.call_copy(self.hooks.copy_in, device, host, bytes),
                    Direction::Out => self.call_copy(self.hooks.copy_out, host, device, bytes),
                }
            }?;
            next += bytes;
        }
        Ok(())
    }

    /// # Safety
    /// Both sides have `bytes`, in the memory in which `hook` expects them.
    unsafe fn call_copy(
        &self,
        hook: Option<CopyFn>,
        to: *mut c_void,
        from: *const c_void,
        bytes: usize,
    ) -> Outcome {
        let hook = hook.ok_or("the device has no hook for this copy")?;
        // SAFETY: by the contract, and whoever filled in the hook has vouched for it.
        unsafe { check(hook(self.hooks.user, to, from, bytes)) }
    }

    /// Frees every segment, and closes the device. No other call may be under way or follow.
    pub(crate) fn close(&self) {
        let segments = std::mem::take(&mut *self.segments.lock());
        segments.into_values().for_each(|segment| self.free(segment));
        if let Some(close) = self.hooks.close {
            // SAFETY: whoever filled in the hook has vouched for it.
            unsafe { close(self.hooks.user) };
        }
    }
}

fn no_segment(address: usize) -> String {
    format!("the device has no memory for the bytes at {address:#x}")
}

/// # Safety
/// `cause` is what a hook has returned.
unsafe fn check(cause: *const c_char) -> Outcome {
    // SAFETY: it is null or a C string.
    unsafe { foreign_text(cause) }.map_or(Ok(()), Err)
}
