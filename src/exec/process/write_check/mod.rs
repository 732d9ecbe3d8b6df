//! The debug mode that catches a task writing to shared memory that it did not declare.
//!
//! While a task runs, the arena and the staging pool are read-only in its process, except that:
//!
//! - a page that holds both writable and other bytes is a private copy. Afterwards the other bytes
//!   are compared with a snapshot, and only the writable ones go to the shared memory, where other
//!   tasks may have been writing their neighbours;
//! - a page stays shared and writable if all of it was declared, or if others may have to see it
//!   change: those of a group's arguments and of `NO_COPY` ones, which are checked by the page.
//!
//! A write anywhere else is noted by [`trap`], and lands on a private copy too.

mod blame;
mod ranges;
mod trap;

use std::io;
use std::ops::Range;
use std::ptr::{self, with_exposed_provenance_mut as pointer};
use std::slice;

use libc::{MAP_FAILED, MREMAP_FIXED, MREMAP_MAYMOVE, PROT_READ, PROT_WRITE};

use super::isolation;
use crate::call::{Access, Arg, Work};
use crate::error::{Error, Result};
use crate::graph::tile::Tile;
use crate::os::page_bytes;
use crate::result_cell::Output;
use ranges::Ranges;

/// Each run of pages costs up to two of the 65,530 mappings that a process may have.
const MAX_RUNS: usize = 4096;
/// A shorter run of wholly declared pages is copied like the rest, since it is not worth mappings
/// of its own.
const FEWEST_SHARED_PAGES: usize = 16;

/// A region, and a second mapping of it that is always shared and writable.
#[derive(Clone)]
struct Aliased {
    addresses: Range<usize>,
    alias: usize,
}

impl Aliased {
    fn new(addresses: Range<usize>) -> io::Result<Self> {
        // SAFETY: with an old length of 0 the call maps shared memory again, at a free address.
        match unsafe { libc::mremap(pointer(addresses.start), 0, addresses.len(), MREMAP_MAYMOVE) }
        {
            MAP_FAILED => Err(io::Error::last_os_error()),
            alias => Ok(Self { addresses, alias: alias.expose_provenance() }),
        }
    }

    fn alias_of(&self, address: usize) -> *mut u8 {
        pointer(self.alias + (address - self.addresses.start))
    }

    /// Replaces `pages`, which lie in the region, by a private copy. Safe in a signal handler.
    fn make_private(&self, pages: &Range<usize>) -> io::Result<()> {
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
        // SAFETY: the pages keep their contents, and only the task has references to them.
        unsafe {
            let start = pointer(pages.start);
            if libc::mmap(start, pages.len(), PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED {
                return Err(io::Error::last_os_error());
            }
            ptr::copy_nonoverlapping(self.alias_of(pages.start), start.cast(), pages.len());
        }
        Ok(())
    }

    /// Makes the whole region shared and writable again.
    fn restore(&self) -> bool {
        let start = pointer::<libc::c_void>(self.addresses.start);
        let (len, flags) = (self.addresses.len(), MREMAP_MAYMOVE | MREMAP_FIXED);
        // SAFETY: the region is replaced by what it was at first.
        unsafe { libc::mremap(pointer(self.alias), 0, len, flags, start) != MAP_FAILED }
    }
}

fn protect(pages: &Range<usize>, access: i32) -> io::Result<()> {
    // SAFETY: the pages lie in a region, which only tasks use.
    match unsafe { libc::mprotect(pointer(pages.start), pages.len(), access) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The checker of one child process.
pub(super) struct WriteCheck {
    /// The arena and the staging pool.
    regions: [Aliased; 2],
}

impl WriteCheck {
    pub(super) fn new([arena, staging]: [Range<usize>; 2]) -> Result<Self> {
        let alias = |addresses| {
            Aliased::new(addresses)
                .map_err(|cause| Error::system("map shared memory twice to check writes", cause))
        };
        let regions = [alias(arena)?, alias(staging)?];
        trap::guard(&regions);
        Ok(Self { regions })
    }

    /// Runs `task`, and fails it if it writes where `work` does not say that it will.
    pub(super) fn around(
        &self,
        work: Work<'_>,
        task: impl FnOnce() -> Result<(), String>,
    ) -> Result<(), String> {
        // SAFETY: the task is unfinished until this returns.
        let (_, output) = unsafe { Output::split(work.args, work.rank) };
        // Where its result will lie is not known yet.
        let store = output.store().map(|store| store.addresses());
        let store = store.map(|it| Arg::new(pointer(it.start), it.len(), Access::Out).no_copy());
        let args: Vec<_> = work.args.iter().copied().chain(store).collect();
        let outcome = self.watch(Work { args: &args, ..work }, task);
        if !self.regions.iter().all(Aliased::restore) {
            // Later tasks would write to private pages, and be lost.
            isolation::exit_unflushed(isolation::BROKEN);
        }
        outcome
    }

    fn watch(
        &self,
        work: Work<'_>,
        task: impl FnOnce() -> Result<(), String>,
    ) -> Result<(), String> {
        let protections = self.regions.iter().map(|region| Protection::apply(region, work));
        let protections = (protections.collect::<io::Result<Vec<_>>>())
            .map_err(|cause| Error::system("check the task's writes", cause).to_string())?;
        let (outcome, trapped) = trap::catching(task);
        protections.iter().for_each(Protection::publish);
        let stray = protections.iter().find_map(Protection::first_stray);
        let Some(stray) = stray.or(trapped.map(|address| address..address + 1)) else {
            return outcome;
        };
        let in_arena = self.regions[0].addresses.contains(&stray.start);
        let cause = blame::describe(&stray, work.args, if in_arena { "arena" } else { "staging" });
        Err(outcome
            .map_or_else(|own| format!("{cause}; then it failed: {own}"), |()| cause.clone()))
    }
}

/// The page protections of one region for one task.
struct Protection<'a> {
    region: &'a Aliased,
    /// The bytes of private pages that the task may write, and those that it may not.
    declared: Ranges,
    forbidden: Ranges,
    /// The contents of the forbidden bytes before the task, concatenated.
    snapshot: Vec<u8>,
}

impl<'a> Protection<'a> {
    fn apply(region: &'a Aliased, work: Work<'_>) -> io::Result<Self> {
        let page = page_bytes();
        let bytes_of = |wanted: fn(&Arg) -> bool| {
            let args = work.args.iter().filter(|arg| wanted(arg));
            Ranges::new(args.flat_map(|arg| runs_within(arg, &region.addresses)))
        };
        let writable = bytes_of(Arg::writes);
        let touched = writable.widened(page).coarsened(MAX_RUNS);
        let private = match work.group_size {
            0 | 1 => {
                let whole = writable.narrowed(page, FEWEST_SHARED_PAGES * page, MAX_RUNS);
                let no_copy = bytes_of(|arg| !arg.is_data()).widened(page).coarsened(MAX_RUNS);
                touched.without(&whole).without(&no_copy)
            }
            _ => Ranges::default(),
        };
        protect(&region.addresses, PROT_READ)?;
        touched.without(&private).iter().try_for_each(|it| protect(it, PROT_READ | PROT_WRITE))?;
        private.iter().try_for_each(|pages| region.make_private(pages))?;
        let forbidden = private.without(&writable);
        let mut snapshot = Vec::new();
        snapshot.try_reserve_exact(forbidden.iter().map(Range::len).sum())?;
        // SAFETY: the bytes are private, and the task has not begun.
        forbidden.iter().for_each(|range| snapshot.extend_from_slice(unsafe { bytes_at(range) }));
        Ok(Self { region, declared: private.without(&forbidden), forbidden, snapshot })
    }

    /// Copies what the task was allowed to write to the shared memory.
    fn publish(&self) {
        for range in self.declared.iter() {
            let to = self.region.alias_of(range.start);
            // SAFETY: both are mapped, and the bytes are this task's alone until it is answered.
            unsafe { ptr::copy_nonoverlapping(pointer(range.start), to, range.len()) };
        }
    }

    /// The first run of forbidden bytes that have changed.
    fn first_stray(&self) -> Option<Range<usize>> {
        let mut snapshot = &self.snapshot[..];
        self.forbidden.iter().find_map(|range| {
            // SAFETY: the bytes are private, and the task has ended.
            let (now, before) = (unsafe { bytes_at(range) }, snapshot.split_off(..range.len())?);
            if now == before {
                return None;
            }
            let mut changes = now.iter().zip(before).map(|(now, before)| now != before);
            let start = range.start + changes.position(|changed| changed)?;
            Some(start..start + 1 + changes.take_while(|&changed| changed).count())
        })
    }
}

/// # Safety
/// The bytes must be mapped, and must not change while the slice is in use.
unsafe fn bytes_at<'a>(range: &Range<usize>) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(pointer(range.start), range.len()) }
}

/// The parts of the runs of `arg` that lie in `bounds`.
fn runs_within(arg: &Arg, bounds: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let tile = Tile::of(arg).filter(|tile| tile.end() > bounds.start);
    let runs =
        tile.into_iter().flat_map(|tile| tile.runs()).take_while(|run| run.start < bounds.end);
    runs.map(|run| run.start.max(bounds.start)..run.end.min(bounds.end))
}
