//! The staging pool: copies, for children, of arguments that are not in the arena.
//!
//! A task is copied in when it is ready and [`Gates`] gives it a block. Outputs are copied in too,
//! so that the bytes which the task does not write keep their values, as they do on a thread.
//!
//! The rest of a block, which is padding and the gaps in tiles and boxes, is zero, so that
//! no task sees what another has left. Gaps may be far larger than the rows, so they are not
//! cleared on the way in. Instead a task's bytes are cleared on the way out, and free memory is
//! zero. Only a large block without gaps is left as it is, and noted as *stale*: its next user is
//! likely to overwrite all of it anyway.

use std::collections::BTreeMap;
use std::ops::Range;
use std::ptr;

use smallvec::SmallVec;

use super::extents::GRAIN;
use super::gates::Gates;
use crate::Result;
use crate::call::Arg;
use crate::error::error;
use crate::graph::Hold;
use crate::graph::tile::{Hull, Tile};
use crate::os::Region;
use crate::sync::Mutex;

/// Pages past this offset go back to the system after use. Those before it stay mapped, so that
/// most copies cause no page fault.
const RESIDENT_BYTES: usize = 256 << 20;
/// A block up to this size is always cleared whole after use.
const SMALL_BLOCK: usize = 16 << 10;

/// Where each staged argument goes. Arguments whose hulls (from the first byte to the last) overlap
/// share one copy, so they still alias. Strides, and addresses modulo `GRAIN`, are kept.
struct Layout {
    /// The argument's index, and its hull as offsets in the block. Sorted by the first byte.
    places: SmallVec<[(usize, Range<usize>); 8]>,
    bytes: usize,
    has_gaps: bool,
}

impl Layout {
    fn of(args: &[Arg], needs_copy: impl Fn(&Arg) -> bool) -> Self {
        let staged = args.iter().enumerate().filter(|(_, arg)| arg.is_data() && needs_copy(arg));
        let mut has_gaps = false;
        let place = |(index, arg)| {
            let tile = Tile::of(arg)?;
            has_gaps |= !tile.is_contiguous();
            Some((index, tile.hull()))
        };
        let mut places: SmallVec<[_; 8]> = staged.filter_map(place).collect();
        places.sort_unstable_by_key(|(_, hull)| hull.start);
        // The run of overlapping hulls: its first address, its offset, and its end.
        let (mut start, mut offset, mut end, mut bytes) = (0, 0, 0, 0_usize);
        for (_, hull) in &mut places {
            if hull.start >= end {
                (start, offset) = (hull.start, bytes.saturating_add(hull.start % GRAIN));
            }
            end = end.max(hull.end);
            *hull =
                offset.saturating_add(hull.start - start)..offset.saturating_add(hull.end - start);
            bytes = offset.saturating_add(end - start).saturating_add(GRAIN - 1) / GRAIN * GRAIN;
        }
        Self { places, bytes, has_gaps }
    }
}

/// The free ranges that may hold bytes other than zero, as a map from start offset to end offset.
#[derive(Default)]
struct Stale(BTreeMap<usize, usize>);

type Ranges = SmallVec<[Range<usize>; 2]>;

impl Stale {
    /// Removes the parts that lie within `block`, and gives them.
    fn take(&mut self, block: Range<usize>) -> Ranges {
        let mut parts = Ranges::new();
        while let Some((&start, &end)) = self.0.range(..block.end).next_back()
            && end > block.start
        {
            if start < block.start {
                self.0.insert(start, block.start);
            } else {
                self.0.remove(&start);
            }
            if end > block.end {
                self.0.insert(block.end, end);
            }
            parts.push(start.max(block.start)..end.min(block.end));
        }
        parts
    }
}

struct StagingState {
    gates: Gates,
    stale: Stale,
}

pub(crate) struct Staging {
    region: Region,
    arena: Range<usize>,
    /// Whether the copies are for hosts. A chip needs none of an argument on its device.
    is_for_hosts: bool,
    state: Mutex<StagingState>,
}

/// # Safety
/// Both are the same shape, valid, and not in use by a task.
unsafe fn copy(from: &Arg, to: &Arg) {
    let Some(tile) = Tile::of(from) else { return };
    // SAFETY: by the contract; one of the two is in the pool and the other is not.
    let copy_run = |offset| unsafe {
        let (from, to) = (from.ptr.byte_add(offset), to.ptr.byte_add(offset));
        ptr::copy_nonoverlapping(from.cast::<u8>(), to.cast(), tile.bytes);
    };
    match tile.is_contiguous() {
        true => copy_run(0),
        false => tile.runs().for_each(|run| copy_run(run.start - tile.start)),
    }
}

impl Staging {
    /// `workers` has the number of children in each pool, and of workers on all hosts. `alarm` asks
    /// for a call of [`Staging::supervise`].
    pub(crate) fn new(
        region: Region,
        arena: &Region,
        workers: [usize; 3],
        alarm: Box<dyn Fn() + Send + Sync>,
    ) -> Self {
        let state = StagingState {
            gates: Gates::new(region.len(), workers, alarm),
            stale: Stale::default(),
        };
        Self {
            region,
            arena: arena.mapping_addresses(),
            is_for_hosts: workers[2] != 0,
            state: Mutex::new(state),
        }
    }

    pub(crate) fn region(&self) -> &Region {
        &self.region
    }

    pub(crate) fn in_use(&self) -> usize {
        self.state.lock().gates.in_use
    }

    fn layout(&self, args: &[Arg]) -> Layout {
        let is_visible = |address| self.arena.contains(&address) || super::is_placeholder(address);
        Layout::of(args, |arg| {
            !is_visible(arg.ptr.addr()) && (self.is_for_hosts || !arg.is_on_device())
        })
    }

    /// Refuses arguments whose copy could never fit.
    pub(crate) fn check(&self, args: &[Arg]) -> Result<()> {
        let (bytes, size) = (self.layout(args).bytes, self.region.len());
        if bytes > size {
            return Err(error!(
                OutOfMemory,
                "the arguments outside the arena span {bytes} bytes, but the staging pool has {size}; \
                 use arena memory or raise `staging_bytes`"
            ));
        }
        Ok(())
    }

    /// Queues a ready task for staging, given the last reference to it. `admitted` is called with
    /// each task whose copy has been made.
    pub(crate) fn enter(&self, hold: Hold, admitted: impl FnMut(Hold)) {
        let bytes = self.layout(hold.args()).bytes;
        self.change(admitted, |state| state.gates.enter(hold, bytes));
    }

    /// Frees a task's staged copy, if it has one, given the last reference to the task. If it
    /// `succeeded`, its outputs are copied back first. The freed room may admit other tasks.
    pub(crate) fn leave(&self, hold: &mut Hold, succeeded: bool, admitted: impl FnMut(Hold)) {
        let (node, staged) = hold.staged_mut();
        let (offset, bytes) = std::mem::take(&mut staged.block);
        if bytes == 0 {
            return;
        }
        for (original, staged) in node.args().iter().zip(&staged.args) {
            if succeeded && original.writes() && original.ptr != staged.ptr {
                // SAFETY: the submitter keeps its memory valid, and the task has not ended yet.
                unsafe { copy(staged, original) };
            }
        }
        // SAFETY: the block is this task's, and the task is over.
        let stale = unsafe { self.scrub(offset..offset + bytes, node.args(), succeeded) };
        self.change(admitted, |state| {
            state.stale.0.extend(stale.map(|stale| (stale.start, stale.end)));
            state.gates.leave(node, offset, bytes);
        });
    }

    /// Takes out the waiting tasks that have a fault.
    pub(crate) fn purge(&self, admitted: impl FnMut(Hold)) -> Vec<Hold> {
        self.change(admitted, |state| state.gates.purge())
    }

    pub(crate) fn has_waiting(&self) -> bool {
        self.state.lock().gates.has_waiting()
    }

    /// See [`Gates::widen`].
    pub(crate) fn widen(
        &self,
        target: u8,
        host: Option<u16>,
        idle: u32,
        admitted: impl FnMut(Hold),
    ) {
        self.change(admitted, |state| state.gates.widen(target, host, idle));
    }

    /// Admits the tasks whose turn has come at `now`. Gives the time of the next call.
    pub(crate) fn supervise(&self, now: u64, admitted: impl FnMut(Hold)) -> u64 {
        self.change(admitted, |state| state.gates.advance_reservation(now))
    }

    /// Runs `change` under the lock. Then, outside the lock, copies in the tasks that can now be
    /// admitted.
    fn change<R>(
        &self,
        mut admitted: impl FnMut(Hold),
        change: impl FnOnce(&mut StagingState) -> R,
    ) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        let blocks: SmallVec<[_; 4]> = (state.gates.admit().into_iter())
            .map(|(hold, block)| (hold, block.start, state.stale.take(block)))
            .collect();
        drop(state);
        for (mut hold, offset, stale) in blocks {
            self.copy_in(&mut hold, offset, stale);
            admitted(hold);
        }
        result
    }

    /// Fills the block at `offset`, of which the parts `stale` may not be zero.
    fn copy_in(&self, hold: &mut Hold, offset: usize, stale: Ranges) {
        let (node, staged) = hold.staged_mut();
        let layout = self.layout(node.args());
        // SAFETY: every range lies in the block, which no task uses yet.
        let clear = |range| unsafe { self.clear(range) };
        if layout.has_gaps {
            stale.into_iter().for_each(clear);
        } else if !stale.is_empty() {
            let mut filled = offset;
            for (_, hull) in &layout.places {
                clear(filled..offset + hull.start);
                filled = filled.max(offset + hull.end);
            }
            clear(filled..offset + layout.bytes);
        }
        staged.block = (offset, layout.bytes);
        staged.args.clear();
        staged.args.extend_from_slice(node.args());
        for (index, hull) in layout.places {
            let (original, staged) = (&node.args()[index], &mut staged.args[index]);
            staged.ptr = self.region.start().wrapping_add(offset + hull.start).cast();
            // SAFETY: the submitter keeps its memory valid, its writers have ended, and the block
            // has room for the layout.
            unsafe { copy(original, staged) };
        }
    }

    /// Clears the `block` of a task with `args`. Returns the part that is left stale instead, if
    /// any.
    ///
    /// # Safety
    /// Nothing uses the block.
    unsafe fn scrub(
        &self,
        block: Range<usize>,
        args: &[Arg],
        succeeded: bool,
    ) -> Option<Range<usize>> {
        let kept = block.start..block.end.min(RESIDENT_BYTES).max(block.start);
        // SAFETY: every range lies in the block.
        unsafe {
            if kept.end < block.end {
                self.region.discard(kept.end..block.end);
            }
            if kept.len() <= SMALL_BLOCK {
                self.clear(kept);
                return None;
            }
            let layout = self.layout(args);
            // A task that has failed may have written between its rows.
            if !layout.has_gaps || !succeeded {
                return Some(kept);
            }
            for (index, hull) in layout.places {
                let tile = Tile::of(&args[index]).expect("it has a place");
                for run in (Tile { start: block.start + hull.start, ..tile }).runs() {
                    self.clear(run.start..kept.end.min(run.end));
                }
            }
        }
        None
    }

    /// # Safety
    /// Unless `offsets` is empty, it lies in the pool, and nothing uses its bytes.
    unsafe fn clear(&self, offsets: Range<usize>) {
        // SAFETY: by the contract.
        unsafe { self.region.start().wrapping_add(offsets.start).write_bytes(0, offsets.len()) };
    }
}
