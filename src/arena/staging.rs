//! The staging pool: copies, for children, of arguments that are not in the arena.
//!
//! A task is copied in when it is ready. So that a thousand ready tasks do not all hold a copy,
//! each passes a *gate*, which admits enough to keep its workers busy. There is a gate for each
//! pool, and for each child that has pinned tasks, so a slow child holds up nobody else's.

use std::collections::BTreeMap;
use std::ptr;

use smallvec::SmallVec;

use super::blocks::Blocks;
use super::extents::GRAIN;
use crate::Result;
use crate::call::Arg;
use crate::error::error;
use crate::graph::tile::Tile;
use crate::graph::{Flag, Hold, Node};
use crate::os::Region;
use crate::sched::Ranked;
use crate::sync::Mutex;

/// The bytes that a gate admits beyond two tasks for each of its workers.
const BUDGET: usize = 8 << 20;
/// Pages past this offset go back to the system after use.
const RESIDENT: usize = 256 << 20;
/// The gates of the tasks that are sent to hosts come after those of the pools.
const HOSTS: usize = 2;

/// Where each staged argument goes. Arguments whose hulls overlap share one copy, so they still
/// alias. Strides, and addresses modulo `GRAIN`, are kept.
struct Layout {
    /// The argument's index, and its offset in the block.
    places: SmallVec<[(usize, usize); 8]>,
    bytes: usize,
}

impl Layout {
    fn of(args: &[Arg], in_arena: impl Fn(usize) -> bool) -> Self {
        let staged =
            args.iter().enumerate().filter(|(_, arg)| arg.is_data() && !in_arena(arg.ptr.addr()));
        let mut tiles: SmallVec<[_; 8]> =
            staged.filter_map(|(index, arg)| Some((Tile::of(arg)?, index))).collect();
        tiles.sort_unstable_by_key(|(tile, _)| tile.start);
        let mut layout = Self { places: SmallVec::new(), bytes: 0 };
        // The run of overlapping hulls: its first address, its offset, and its end.
        let (mut start, mut offset, mut end) = (0, 0, 0);
        for (tile, index) in tiles {
            if tile.start >= end {
                (start, offset) = (tile.start, layout.bytes.saturating_add(tile.start % GRAIN));
            }
            end = end.max(tile.end());
            layout.places.push((index, offset.saturating_add(tile.start - start)));
            layout.bytes =
                offset.saturating_add(end - start).saturating_add(GRAIN - 1) / GRAIN * GRAIN;
        }
        layout
    }
}

#[derive(Default)]
struct Gate {
    waiting: Ranked<(Hold, usize)>,
    tasks: usize,
    bytes: usize,
}

/// The pool of children, and the child if the task is pinned; or `HOSTS`, and the host.
type GateKey = (usize, Option<u32>);

struct Books {
    free: Blocks,
    gates: BTreeMap<GateKey, Gate>,
    in_use: usize,
}

pub(crate) struct Staging {
    region: Region,
    arena: std::ops::Range<usize>,
    /// The number of children in each pool, and of workers on all hosts.
    children: [usize; 3],
    books: Mutex<Books>,
}

fn gate_of(node: &Node) -> GateKey {
    let options = node.options();
    node.kind().pool().map_or((HOSTS, options.host.map(u32::from)), |pool| (pool, options.pin))
}

/// # Safety
/// Both are the same shape, valid, and not in use by a task.
unsafe fn copy(from: &Arg, to: &Arg) {
    let Some(tile) = Tile::of(from) else { return };
    for offset in tile.runs().map(|run| run.start - tile.start) {
        // SAFETY: by the contract; one of the two is in the pool and the other is not.
        unsafe {
            ptr::copy_nonoverlapping(
                from.ptr.byte_add(offset).cast::<u8>(),
                to.ptr.byte_add(offset).cast(),
                tile.bytes,
            )
        };
    }
}

impl Staging {
    pub(crate) fn new(region: Region, arena: &Region, children: [usize; 3]) -> Self {
        let books = Mutex::new(Books {
            free: Blocks::new(region.len()),
            gates: BTreeMap::new(),
            in_use: 0,
        });
        Self { region, arena: arena.surroundings(), children, books }
    }

    pub(crate) fn region(&self) -> &Region {
        &self.region
    }

    pub(crate) fn in_use(&self) -> usize {
        self.books.lock().in_use
    }

    fn layout(&self, args: &[Arg]) -> Layout {
        Layout::of(args, |address| self.arena.contains(&address))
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

    /// Takes the last hold on a ready task. `admitted` gets the tasks whose copies have been made.
    pub(crate) fn enter(&self, hold: Hold, admitted: impl FnMut(Hold)) {
        let (bytes, priority) = (self.layout(hold.args()).bytes, hold.options().priority);
        self.change(admitted, |books| {
            books.gates.entry(gate_of(&hold)).or_default().waiting.push(priority, (hold, bytes))
        });
    }

    /// Drops the copy of the task that `hold` is the last hold on, if it has one, after copying
    /// what it wrote back if it `succeeded`. That may admit others.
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
        if offset + bytes > RESIDENT {
            // SAFETY: the block is this task's, and the task is over.
            unsafe { self.region.discard(offset.max(RESIDENT)..offset + bytes) };
        }
        self.change(admitted, |books| {
            books.free.give(offset, bytes);
            books.in_use -= bytes;
            let gate = books.gates.entry(gate_of(node)).or_default();
            (gate.tasks, gate.bytes) = (gate.tasks - 1, gate.bytes - bytes);
        });
    }

    /// Takes out the waiting tasks that have a fault.
    pub(crate) fn purge(&self, admitted: impl FnMut(Hold)) -> Vec<Hold> {
        let mut gone = Vec::new();
        self.change(admitted, |books| {
            for gate in books.gates.values_mut() {
                gate.waiting.extract(|(hold, _)| hold.state().has(Flag::Faulted), &mut gone);
            }
        });
        gone.into_iter().map(|(hold, _)| hold).collect()
    }

    /// Makes a change, and then the copies of the tasks that it lets in, outside the lock.
    fn change(&self, mut admitted: impl FnMut(Hold), change: impl FnOnce(&mut Books)) {
        let mut blocks = SmallVec::<[_; 4]>::new();
        let mut guard = self.books.lock();
        let books = &mut *guard;
        change(books);
        for (&(pool, pin), gate) in &mut books.gates {
            let workers = if pin.is_some() && pool != HOSTS { 1 } else { self.children[pool] };
            while let Some((_, &(_, bytes))) = gate.waiting.peek()
                && (gate.tasks < 2 * workers || gate.bytes + bytes <= BUDGET)
                && let Some(offset) = books.free.take(bytes)
            {
                (gate.tasks, gate.bytes) = (gate.tasks + 1, gate.bytes + bytes);
                books.in_use += bytes;
                blocks.extend(gate.waiting.pop().map(|(hold, _)| (hold, offset)));
            }
        }
        drop(guard);
        for (mut hold, offset) in blocks {
            self.copy_in(&mut hold, offset);
            admitted(hold);
        }
    }

    fn copy_in(&self, hold: &mut Hold, offset: usize) {
        let (node, staged) = hold.staged_mut();
        let layout = self.layout(node.args());
        staged.block = (offset, layout.bytes);
        staged.args.clear();
        staged.args.extend_from_slice(node.args());
        for (index, place) in layout.places {
            let (original, staged) = (&node.args()[index], &mut staged.args[index]);
            staged.ptr = self.region.start().wrapping_add(offset + place).cast();
            if original.reads() {
                // SAFETY: the submitter keeps its memory valid, its writers have ended, and the
                // block has room for the layout.
                unsafe { copy(original, staged) };
            }
        }
    }
}
