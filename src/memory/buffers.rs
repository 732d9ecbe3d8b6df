//! The arena: the buffers that users allocate. Free memory is always zero, so allocating touches
//! nothing.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use super::extents::{Extents, GRAIN};
use super::placeholder::is_placeholder;
use crate::error::{ensure, error};
use crate::graph::tile::{Hull, Tile};
use crate::os::Region;
use crate::sync::Mutex;
use crate::{Error, Result};

/// A freed buffer of at least this size gives its pages back to the system. A smaller one is
/// overwritten with zeros instead, which costs less than faulting the pages in again.
const DISCARD_FROM: usize = 4 << 20;
/// After this many bytes of small buffers have been freed, the large free ranges give their pages
/// back too. Otherwise the pages of small buffers would never be returned.
const TRIM_EVERY: usize = 256 << 20;

/// A buffer, told apart from later ones at the same address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Buffer {
    pub(crate) address: usize,
    /// Unique among all buffers that the arena has ever had.
    pub(crate) serial: u64,
}

/// The owner that is giving up a buffer.
#[derive(Clone, Copy)]
pub(crate) enum Owner {
    /// A call of `free`, with what it was given.
    User(usize),
    /// A call of `release`, which may leave the buffer to the graphs that use it.
    UserBeforeGraphs(usize),
    /// A scope, or a submit that failed. The user may have freed it already.
    Scope(Buffer),
    /// One of the graphs that use it.
    Graph(Buffer),
}

struct Entry {
    /// The size that was requested, before rounding.
    bytes: usize,
    serial: u64,
    owned: bool,
    graphs: u32,
}

fn rounded(bytes: usize) -> Option<usize> {
    bytes.max(1).checked_next_multiple_of(GRAIN)
}

struct ArenaState {
    free: Extents,
    /// By address.
    buffers: BTreeMap<usize, Entry>,
    /// Freed buffers that tasks may still use: their size and the node that will release them, or
    /// 0 if that is not known yet.
    pending_release: BTreeMap<usize, (usize, u64)>,
    serial: u64,
    in_use: usize,
    wiped: usize,
}

pub(crate) struct Arena {
    region: Region,
    state: CachePadded<Mutex<ArenaState>>,
    guarded: bool,
    /// Rises when a buffer is freed. Never 0.
    epoch: AtomicU64,
    releases: AtomicU64,
}

impl Arena {
    /// With room for `bytes` of `region`. If it is `guarded`, tasks may use only live buffers.
    pub(crate) fn new(region: Region, bytes: usize, guarded: bool) -> Self {
        let (buffers, pending_release) = Default::default();
        let free = Extents::new(bytes.next_multiple_of(GRAIN).min(region.len()));
        let state = CachePadded::new(Mutex::new(ArenaState {
            free,
            buffers,
            pending_release,
            serial: 0,
            in_use: 0,
            wiped: 0,
        }));
        Self { region, state, guarded, epoch: AtomicU64::new(1), releases: AtomicU64::new(0) }
    }

    pub(crate) fn region(&self) -> &Region {
        &self.region
    }

    pub(crate) fn in_use(&self) -> usize {
        self.state.lock().in_use
    }

    /// Rises whenever memory is released.
    pub(crate) fn releases(&self) -> u64 {
        self.releases.load(Relaxed)
    }

    #[inline]
    fn base(&self) -> usize {
        self.region.start().expose_provenance()
    }

    #[inline]
    pub(crate) fn contains(&self, address: usize) -> bool {
        address.wrapping_sub(self.base()) < self.region.len()
    }

    /// Whether children see `address`: it is in the arena, or in that of a related worker.
    #[inline]
    pub(crate) fn is_shared(&self, address: usize) -> bool {
        self.region.mapping_addresses().contains(&address)
    }

    /// `None` if there is no room now.
    pub(crate) fn try_alloc(&self, bytes: usize) -> Option<Buffer> {
        let size = rounded(bytes)?;
        let mut state = self.state.lock();
        let address = self.base() + state.free.take(size)?;
        state.serial += 1;
        state.in_use += size;
        let serial = state.serial;
        state.buffers.insert(address, Entry { bytes, serial, owned: true, graphs: 0 });
        Some(Buffer { address, serial })
    }

    /// Whether `bytes` would fit after the release of every freed buffer for whose releasing node
    /// `will_end` returns true.
    pub(crate) fn will_fit(&self, bytes: usize, will_end: impl Fn(u64) -> bool) -> bool {
        let state = self.state.lock();
        let mut free = state.free.clone();
        for (address, &(size, _)) in
            state.pending_release.iter().filter(|(_, (_, node))| will_end(*node))
        {
            free.give(address - self.base()..address - self.base() + size);
        }
        rounded(bytes).is_some_and(|size| size <= free.largest())
    }

    pub(crate) fn out_of_memory(&self, bytes: usize) -> Error {
        let state = self.state.lock();
        let (size, used, largest) = (self.region.len(), state.in_use, state.free.largest());
        error!(
            OutOfMemory,
            "the arena has no room for {bytes} bytes: {used} of its {size} are in use and its \
             largest gap is {largest}; free buffers, end scopes or raise `arena_bytes`"
        )
    }

    /// Refuses a tile that starts in the arena but is not inside one live buffer. The caller keeps
    /// `stamp` with the tile. It records the `epoch` of the last check, so that the search is
    /// skipped until a buffer is next freed.
    #[inline(always)]
    pub(crate) fn check(&self, tile: &impl Hull, stamp: &mut u64) -> Result<()> {
        if *stamp == self.epoch.load(Relaxed) {
            Ok(())
        } else {
            self.check_anew(tile.hull(), stamp)
        }
    }

    #[cold]
    fn check_anew(&self, hull: Range<usize>, stamp: &mut u64) -> Result<()> {
        let (epoch, start) = (self.epoch.load(Relaxed), hull.start);
        ensure!(!is_placeholder(start), "the argument at {start:#x} is a temporary of a capture");
        if self.guarded && self.contains(hull.start) {
            self.state.lock().find(hull)?;
        }
        *stamp = epoch;
        Ok(())
    }

    /// Makes a graph an owner of the buffer that holds `tile`, unless `known` says that it already
    /// is one.
    pub(crate) fn keep_for_graph(
        &self,
        tile: Tile,
        known: impl Fn(Buffer) -> bool,
    ) -> Result<Buffer> {
        let mut state = self.state.lock();
        let (buffer, entry) = state.find(tile.hull())?;
        entry.graphs += u32::from(!known(buffer));
        Ok(buffer)
    }

    /// Removes one owner of a buffer. If that was the last, returns its bytes, to be passed to
    /// [`Arena::release`] once no task uses them.
    pub(crate) fn drop_owner(&self, owner: Owner) -> Result<Option<Tile>> {
        let mut state = self.state.lock();
        let address = match owner {
            Owner::User(address) | Owner::UserBeforeGraphs(address) => {
                let is_strict = matches!(owner, Owner::User(_));
                let entry =
                    state.buffers.get_mut(&address).filter(|entry| is_strict || entry.owned);
                let Some(entry) = entry else {
                    return Err(error!(
                        InvalidArgument,
                        "{address:#x} is not the start of a live buffer of this arena; was it freed already?"
                    ));
                };
                ensure!(
                    entry.graphs == 0 || !is_strict,
                    "the buffer at {address:#x} is used by a graph; destroy that first"
                );
                entry.owned = false;
                if entry.graphs != 0 {
                    return Ok(None);
                }
                address
            }
            Owner::Scope(buffer) | Owner::Graph(buffer) => {
                let entry = state.buffers.get_mut(&buffer.address);
                let Some(entry) = entry.filter(|entry| entry.serial == buffer.serial) else {
                    return Ok(None);
                };
                match owner {
                    Owner::Graph(_) => entry.graphs -= 1,
                    _ => entry.owned = false,
                }
                if entry.owned || entry.graphs != 0 {
                    return Ok(None);
                }
                buffer.address
            }
        };
        let size = state
            .buffers
            .remove(&address)
            .and_then(|entry| rounded(entry.bytes))
            .expect("it was allocated");
        state.pending_release.insert(address, (size, 0));
        self.epoch.fetch_add(1, Relaxed);
        Ok(Some(Tile::span(address, size)))
    }

    /// Notes that `node` will release the buffer at `address`.
    pub(crate) fn release_later(&self, address: usize, node: u64) {
        self.state
            .lock()
            .pending_release
            .entry(address)
            .and_modify(|pending_release| pending_release.1 = node);
    }

    /// Zeroes and frees the bytes that `drop_owner` returned. No task may use them any more.
    pub(crate) fn release(&self, buffer: Tile) {
        let offset = buffer.start - self.base();
        let range = offset..offset + buffer.bytes;
        self.wipe(range.clone());
        let mut state = self.state.lock();
        state.pending_release.remove(&buffer.start);
        state.in_use -= buffer.bytes;
        state.free.give(range);
        state.wiped += if buffer.bytes < DISCARD_FROM { buffer.bytes } else { 0 };
        if state.wiped >= TRIM_EVERY {
            state.wiped = 0;
            state.free.at_least(DISCARD_FROM).for_each(|range| self.wipe(range));
        }
        self.releases.fetch_add(1, Relaxed);
    }

    fn wipe(&self, range: Range<usize>) {
        // SAFETY: the range is in the region, and is no live buffer's.
        unsafe {
            match range.len() {
                DISCARD_FROM.. => self.region.discard(range),
                bytes => self.region.start().add(range.start).write_bytes(0, bytes),
            }
        }
    }
}

impl ArenaState {
    fn find(&mut self, Range { start, end }: Range<usize>) -> Result<(Buffer, &mut Entry)> {
        let before = self.buffers.range_mut(..=start).next_back();
        let Some((&address, entry)) =
            before.filter(|(address, entry)| start - **address < entry.bytes)
        else {
            return Err(error!(
                InvalidArgument,
                "the argument at {start:#x} is in the arena but in no live buffer; was it freed?"
            ));
        };
        let bytes = entry.bytes;
        ensure!(
            end <= address + bytes,
            "the argument at {start:#x} reaches {} bytes past the end of its buffer of {bytes} bytes",
            end - address - bytes
        );
        Ok((Buffer { address, serial: entry.serial }, entry))
    }
}
