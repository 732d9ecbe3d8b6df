//! The arena: the buffers that users allocate. Free memory is always zero, so allocating touches
//! nothing. Freed temporaries are not free memory until they leave their cache: see `temporaries.rs`.

use std::collections::BTreeMap;
use std::collections::btree_map::{self, OccupiedEntry};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use super::extents::{Extents, GRAIN};
use super::placeholder::is_placeholder;
use super::temporaries::{Freed, Temporaries};
use crate::error::{ensure, error};
use crate::graph::tile::{Hull, Tile};
use crate::graph::{Table, Users};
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

/// What has become of a buffer that an owner has given up.
pub(crate) enum Retired {
    StillOwned,
    /// `is_first` if the cache of temporaries was empty.
    Cached {
        is_first: bool,
    },
    /// Its bytes are to be passed to [`Arena::release`] once these tasks have ended.
    ToRelease(Tile, Users),
}

/// Keeps freed temporaries out of the cache for as long as it lives.
pub(crate) struct Suspension<'a>(&'a Arena);

impl Drop for Suspension<'_> {
    fn drop(&mut self) {
        self.0.state.lock().temporaries.suspensions -= 1;
    }
}

struct Entry {
    /// The size that was requested, before rounding.
    bytes: usize,
    /// For a temporary, the users that its memory had left when it was allocated. They end before its
    /// first task does, and so matter only if that task is refused.
    earlier_users: Option<Users>,
    serial: u64,
    owned: bool,
    graphs: u32,
}

fn rounded(bytes: usize) -> Option<usize> {
    bytes.max(1).checked_next_multiple_of(GRAIN)
}

struct ArenaState {
    free: Extents,
    /// By address: first the temporaries, then the others. The former come and go with each task, which
    /// costs less in a small map.
    buffers: [BTreeMap<usize, Entry>; 2],
    /// Freed buffers that tasks may still use: their size and the node that will release them, or
    /// 0 if that is not known yet.
    pending_release: BTreeMap<usize, (usize, u64)>,
    temporaries: Temporaries,
    serial: u64,
    /// Without the cached temporaries.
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
        let temporaries = Temporaries::new(free.largest());
        let state = CachePadded::new(Mutex::new(ArenaState {
            free,
            buffers,
            pending_release,
            temporaries,
            serial: 0,
            in_use: 0,
            wiped: 0,
        }));
        Self { region, state, guarded, epoch: AtomicU64::new(1), releases: AtomicU64::new(0) }
    }

    pub(crate) fn region(&self) -> &Region {
        &self.region
    }

    /// It counts the cached temporaries that were busy when they were last looked at.
    pub(crate) fn in_use(&self) -> usize {
        self.state.lock().in_use()
    }

    /// Looks at all the cached temporaries that were busy.
    pub(crate) fn sweep_temporaries(&self, table: &Table) {
        self.state.lock().temporaries.sweep(table);
    }

    pub(crate) fn has_cached_temporaries(&self) -> bool {
        !self.state.lock().temporaries.is_empty()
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

    /// Zeroed memory. `None` if there is no room now.
    pub(crate) fn try_alloc(&self, bytes: usize) -> Option<Buffer> {
        self.take_free(bytes, None)
    }

    /// The same for a temporary, which may be cached when it is freed.
    pub(crate) fn try_alloc_temporary(&self, bytes: usize) -> Option<Buffer> {
        self.take_free(bytes, Some(Users::default()))
    }

    fn take_free(&self, bytes: usize, earlier_users: Option<Users>) -> Option<Buffer> {
        let size = rounded(bytes)?;
        let mut state = self.state.lock();
        let address = self.base() + state.free.take(size)?;
        Some(state.add(address, size, bytes, earlier_users))
    }

    /// A temporary from the cache, for a task that follows `predecessors`. It is not zeroed. The
    /// flag says whether those may still use it.
    pub(crate) fn reuse_temporary(
        &self,
        bytes: usize,
        table: &Table,
        predecessors: &[u64],
    ) -> Option<(Buffer, bool)> {
        let size = rounded(bytes)?;
        let mut state = self.state.lock();
        let Freed { address, users } = state.temporaries.take(size, table, predecessors)?;
        let is_busy = !users.is_empty();
        Some((state.add(address, size, bytes, Some(users)), is_busy))
    }

    /// See [`Temporaries::task_to_wait_for`].
    pub(crate) fn task_to_wait_for(&self, bytes: usize, least: usize) -> Option<u64> {
        self.state.lock().temporaries.task_to_wait_for(rounded(bytes)?, least)
    }

    /// Suspends the cache, and takes the busy temporaries out. Each is then as one that is `ToRelease`.
    pub(crate) fn suspend_cache(&self, table: &Table) -> (Suspension<'_>, Vec<(Tile, Users)>) {
        let mut state = self.state.lock();
        state.temporaries.suspensions += 1;
        let busy = state.temporaries.take_all_busy(table).into_iter();
        let busy =
            busy.map(|(size, it)| (state.await_release(it.address, size), it.users)).collect();
        (Suspension(self), busy)
    }

    /// Frees the cached temporaries that have been idle since the last call, or `all` idle ones, and
    /// gives their pages back to the system. False if there were none.
    pub(crate) fn discard_idle(&self, all: bool, table: &Table) -> bool {
        let mut state = self.state.lock();
        let ranges = state.temporaries.expire(all, table);
        // An allocation that finds no room meanwhile can count on them.
        state.pending_release.extend(ranges.iter().map(|range| (range.start, (range.len(), 0))));
        drop(state);
        for range in &ranges {
            let offsets = range.start - self.base()..range.end - self.base();
            // SAFETY: the range is in the region, and is no live buffer's.
            unsafe { self.region.discard(offsets.clone()) };
            let mut state = self.state.lock();
            state.pending_release.remove(&range.start);
            state.free.give(offsets);
            self.releases.fetch_add(1, Relaxed);
        }
        !ranges.is_empty()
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
        let (size, used, largest) = (self.region.len(), state.in_use(), state.free.largest());
        error!(
            OutOfMemory,
            "the arena has no room for {bytes} bytes: {used} of its {size} are in use and its \
             largest gap is {largest}; free buffers, end scopes or raise `arena_bytes`"
        )
    }

    /// The bytes that [`Arena::retire`] would free, if `owner` names a live buffer.
    pub(crate) fn bytes_of(&self, owner: Owner) -> Option<Tile> {
        let (Owner::User(address)
        | Owner::UserBeforeGraphs(address)
        | Owner::Scope(Buffer { address, .. })
        | Owner::Graph(Buffer { address, .. })) = owner;
        Some(Tile::span(address, rounded(self.state.lock().entry(address)?.get().bytes)?))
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

    /// Removes one owner of a buffer whose users no domain knows. If that was the last, returns its
    /// bytes, to be passed to [`Arena::release`] once no task uses them.
    pub(crate) fn drop_owner(&self, owner: Owner) -> Result<Option<Tile>> {
        Ok(match self.retire(owner, false, |_| Users::default())? {
            Retired::ToRelease(buffer, _) => Some(buffer),
            Retired::StillOwned | Retired::Cached { .. } => None,
        })
    }

    /// Removes one owner of a buffer. If that was the last, `users_of` gives the unfinished tasks that
    /// use its bytes.
    pub(crate) fn retire(
        &self,
        owner: Owner,
        may_cache: bool,
        users_of: impl FnOnce(Range<usize>) -> Users,
    ) -> Result<Retired> {
        let mut state = self.state.lock();
        let (address, entry) = match owner {
            Owner::User(address) | Owner::UserBeforeGraphs(address) => {
                let is_strict = matches!(owner, Owner::User(_));
                let Some(mut entry) = state.entry(address).filter(|it| is_strict || it.get().owned)
                else {
                    return Err(error!(
                        InvalidArgument,
                        "{address:#x} is not the start of a live buffer of this arena; was it freed already?"
                    ));
                };
                ensure!(
                    entry.get().graphs == 0 || !is_strict,
                    "the buffer at {address:#x} is used by a graph; destroy that first"
                );
                entry.get_mut().owned = false;
                (address, entry)
            }
            Owner::Scope(Buffer { address, serial }) | Owner::Graph(Buffer { address, serial }) => {
                let Some(mut entry) = state.entry(address).filter(|it| it.get().serial == serial)
                else {
                    return Ok(Retired::StillOwned);
                };
                match owner {
                    Owner::Graph(_) => entry.get_mut().graphs -= 1,
                    _ => entry.get_mut().owned = false,
                }
                (address, entry)
            }
        };
        if entry.get().owned || entry.get().graphs != 0 {
            return Ok(Retired::StillOwned);
        }
        let entry = entry.remove();
        let size = rounded(entry.bytes).expect("it was allocated");
        state.in_use -= size;
        self.epoch.fetch_add(1, Relaxed);
        let may_cache = may_cache && entry.earlier_users.is_some();
        let mut users = users_of(address..address + size);
        if users.is_empty() {
            users = entry.earlier_users.unwrap_or_default();
        }
        if may_cache && state.temporaries.has_room_for(size) {
            let is_first = state.temporaries.is_empty();
            state.temporaries.add(size, Freed { address, users });
            return Ok(Retired::Cached { is_first });
        }
        Ok(Retired::ToRelease(state.await_release(address, size), users))
    }

    /// Notes that `node` will release the buffer at `address`.
    pub(crate) fn release_later(&self, address: usize, node: u64) {
        self.state
            .lock()
            .pending_release
            .entry(address)
            .and_modify(|pending_release| pending_release.1 = node);
    }

    /// Zeroes and frees the bytes of a buffer that was given up. No task may use them any more.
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
    fn in_use(&self) -> usize {
        self.in_use + self.temporaries.busy_bytes()
    }

    fn add(
        &mut self,
        address: usize,
        size: usize,
        bytes: usize,
        earlier_users: Option<Users>,
    ) -> Buffer {
        self.serial += 1;
        self.in_use += size;
        let serial = self.serial;
        let buffers = &mut self.buffers[usize::from(earlier_users.is_none())];
        buffers.insert(address, Entry { bytes, earlier_users, serial, owned: true, graphs: 0 });
        Buffer { address, serial }
    }

    /// Counts a freed buffer as in use until it is released.
    fn await_release(&mut self, address: usize, size: usize) -> Tile {
        self.in_use += size;
        self.pending_release.insert(address, (size, 0));
        Tile::span(address, size)
    }

    fn entry(&mut self, address: usize) -> Option<OccupiedEntry<'_, usize, Entry>> {
        self.buffers.iter_mut().find_map(|buffers| match buffers.entry(address) {
            btree_map::Entry::Occupied(entry) => Some(entry),
            btree_map::Entry::Vacant(_) => None,
        })
    }

    fn find(&mut self, Range { start, end }: Range<usize>) -> Result<(Buffer, &mut Entry)> {
        let found = self.buffers.iter_mut().find_map(|buffers| {
            let before = buffers.range_mut(..=start).next_back();
            before.filter(|(address, entry)| start - **address < entry.bytes)
        });
        let Some((&address, entry)) = found else {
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
