//! Seeing which pages a kernel touches and which bytes it changes. All of this runs in a fork.
//!
//! A watched page is *closed* by its protection until the fault handler *opens* it.

use std::ffi::{c_int, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{ptr, slice};

use libc::{PROT_NONE, PROT_READ, PROT_WRITE};
use memmap2::{MmapMut, MmapOptions};
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use crate::os::page_bytes;
use crate::{Error, Result};

/// Each run of pages with a protection of its own costs two of the 65530 mappings that Linux
/// allows. There are at most so many watched runs, and twice as many open ones.
const MOST_RUNS: usize = 10_000;

/// Pages are counted from the start of the slab.
pub(super) struct Watch {
    base: usize,
    page_bytes: usize,
    /// The watched pages, sorted. The others can only be read.
    runs: Vec<Range<usize>>,
    is_open: Vec<AtomicBool>,
    /// The first `count` are the open pages.
    opened: Vec<AtomicUsize>,
    count: AtomicUsize,
    /// Held while a page is opened, as a kernel may have threads.
    is_locked: AtomicBool,
}

static WATCH: OnceLock<Watch> = OnceLock::new();

/// What is noticed.
#[derive(Clone, Copy)]
pub(super) enum Notice {
    Writes,
    ReadsAndWrites,
}

impl Watch {
    /// Watches `pages`, which are sorted, or else all of `slab`. A process does so only once.
    pub(super) fn start(slab: Range<usize>, pages: Option<&[usize]>) -> Result<&'static Self> {
        let total = slab.len() / page_bytes();
        let watch = WATCH.get_or_init(|| Self {
            base: slab.start,
            page_bytes: page_bytes(),
            runs: pages.map_or_else(|| std::iter::once(0..total).collect(), few_runs),
            is_open: (0..total).map(|_| AtomicBool::new(false)).collect(),
            opened: (0..total).map(|_| AtomicUsize::new(0)).collect(),
            count: AtomicUsize::new(0),
            is_locked: AtomicBool::new(false),
        });
        let action =
            SigAction::new(SigHandler::SigAction(on_fault), SaFlags::empty(), SigSet::all());
        // SAFETY: the handler uses only atomics and calls that are safe in a handler.
        unsafe { sigaction(Signal::SIGSEGV, &action) }
            .map_err(|cause| Error::system("handle faults", cause))?;
        watch.protect(0..total, PROT_READ);
        Ok(watch)
    }

    fn protect(&self, pages: Range<usize>, protection: c_int) {
        let start = ptr::with_exposed_provenance_mut(self.base + pages.start * self.page_bytes);
        // SAFETY: the pages are in this fork's copy of the slab. If that fails, what was seen
        // cannot be trusted, and the parent takes the fork's death for an incomplete check.
        unsafe {
            if libc::mprotect(start, pages.len() * self.page_bytes, protection) != 0 {
                libc::abort();
            }
        }
    }

    /// Opens those of `pages` that are closed. They are within one watched run, or it gives false.
    fn open(&self, mut pages: Range<usize>) -> bool {
        let run = self.runs.get(self.runs.partition_point(|run| run.end <= pages.start));
        let Some(run) = run.filter(|run| run.start <= pages.start && pages.end <= run.end) else {
            return false;
        };
        while self.is_locked.swap(true, Acquire) {
            std::thread::yield_now();
        }
        let is_closed = |page: &usize| !self.is_open[*page].load(Relaxed);
        if pages.clone().any(|page| is_closed(&page)) {
            if self.count.load(Relaxed) > MOST_RUNS {
                // Joins the open pages below, to make no new run. More pages then seem touched,
                // which costs time and hides nothing.
                pages.start -= (run.start..pages.start).rev().take_while(is_closed).count();
            }
            self.protect(pages.clone(), PROT_READ | PROT_WRITE);
            for page in pages.filter(is_closed) {
                self.is_open[page].store(true, Relaxed);
                self.opened[self.count.fetch_add(1, Relaxed)].store(page, Relaxed);
            }
        }
        self.is_locked.store(false, Release);
        true
    }

    /// The open pages, sorted.
    pub(super) fn open_pages(&self) -> Vec<usize> {
        let open = &self.opened[..self.count.load(Relaxed)];
        let mut pages: Vec<_> = open.iter().map(|page| page.load(Relaxed)).collect();
        pages.sort_unstable();
        pages
    }

    /// Opens every watched page.
    pub(super) fn open_all(&self) {
        self.runs.iter().for_each(|run| _ = self.open(run.clone()));
    }

    /// Closes the open pages.
    pub(super) fn close(&self, notice: Notice) {
        let protection = match notice {
            Notice::Writes => PROT_READ,
            Notice::ReadsAndWrites => PROT_NONE,
        };
        let pages = self.open_pages();
        runs_of(&pages).for_each(|run| self.protect(run, protection));
        pages.iter().for_each(|&page| self.is_open[page].store(false, Relaxed));
        self.count.store(0, Relaxed);
    }
}

extern "C" fn on_fault(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    /// `SEGV_ACCERR`: the page exists, but not for this kind of access.
    const ACCESS_REFUSED: c_int = 2;
    // SAFETY: the kernel passes a valid record.
    let (code, address) = unsafe { ((*info).si_code, (*info).si_addr().addr()) };
    let is_handled = WATCH.get().filter(|_| code == ACCESS_REFUSED).is_some_and(|watch| {
        let page = address.wrapping_sub(watch.base) / watch.page_bytes;
        watch.open(page..page + 1)
    });
    if !is_handled {
        // SAFETY: it ends this fork, which is all that the signal would do.
        unsafe { libc::_exit(128 + signal) }
    }
}

fn runs_of(pages: &[usize]) -> impl Iterator<Item = Range<usize>> {
    pages.chunk_by(|a, b| a + 1 == *b).map(|run| run[0]..run[0] + run.len())
}

/// At most [`MOST_RUNS`] runs that cover `pages`. The smallest gaps are the ones filled.
fn few_runs(pages: &[usize]) -> Vec<Range<usize>> {
    let runs: Vec<_> = runs_of(pages).collect();
    let mut gaps: Vec<_> = runs.windows(2).map(|pair| pair[1].start - pair[0].end).collect();
    gaps.sort_unstable_by(|a, b| b.cmp(a));
    let filled = gaps.get(MOST_RUNS - 1).copied().unwrap_or(0);
    let joined = runs.chunk_by(|a, b| b.start - a.end <= filled);
    joined.map(|all| all[0].start..all[all.len() - 1].end).collect()
}

/// Bytes within one page, each the exclusive or of two values. Applying it twice undoes it.
#[derive(Clone, PartialEq, Hash)]
pub(super) struct Patch {
    /// From the start of the slab.
    pub(super) offset: usize,
    pub(super) bits: Vec<u8>,
}

impl Patch {
    pub(super) fn page(&self) -> usize {
        self.offset / page_bytes()
    }
}

/// A change of memory: patches of different pages, sorted.
#[derive(Clone, Default, PartialEq, Hash)]
pub(super) struct Change(pub(super) Vec<Patch>);

impl Change {
    pub(super) fn bytes(&self) -> usize {
        self.0.iter().map(|patch| patch.bits.len()).sum()
    }

    pub(super) fn digest(&self) -> u64 {
        let mut hasher = DefaultHasher::new();
        self.hash(&mut hasher);
        hasher.finish()
    }

    /// Whether the byte at `offset` changes.
    pub(super) fn covers(&self, offset: usize) -> bool {
        let bits = |patch: &Patch| patch.bits.get(offset.checked_sub(patch.offset)?).copied();
        self.0.iter().filter_map(bits).any(|bits| bits != 0)
    }

    /// The offsets of the bytes that change.
    pub(super) fn offsets(&self) -> impl Iterator<Item = usize> {
        let all = self.0.iter().flat_map(|patch| (patch.offset..).zip(&patch.bits));
        all.filter(|(_, bits)| **bits != 0).map(|(offset, _)| offset)
    }

    /// The part of it that lies before `end`.
    pub(super) fn before(&self, end: usize) -> Self {
        let cut = |Patch { offset, bits }: &Patch| Patch {
            offset: *offset,
            bits: bits[..bits.len().min(end - offset)].to_vec(),
        };
        Self(self.0.iter().take_while(|patch| patch.offset < end).map(cut).collect())
    }
}

/// The watched pages and a copy of them, so that what a kernel does can be measured and undone.
pub(super) struct Tracker {
    pub(super) watch: &'static Watch,
    /// At the same offsets as the slab. Between calls it equals the watched pages.
    copy: MmapMut,
}

impl Tracker {
    /// Leaves the pages open.
    pub(super) fn new(watch: &'static Watch) -> Result<Self> {
        let bytes = watch.is_open.len() * watch.page_bytes;
        let copy = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
        let copy = copy.map_err(|cause| Error::system("copy the device's memory", cause))?;
        let mut tracker = Self { watch, copy };
        watch.open_all();
        for page in watch.open_pages() {
            let (live, copy) = tracker.page(page);
            // Guards are zero, and take no memory unless they are written.
            if live != copy {
                copy.copy_from_slice(live);
            }
        }
        Ok(tracker)
    }

    /// An open page and its copy.
    fn page(&mut self, page: usize) -> (&mut [u8], &mut [u8]) {
        let (offset, bytes) = (page * self.watch.page_bytes, self.watch.page_bytes);
        let live = ptr::with_exposed_provenance_mut(self.watch.base + offset);
        // SAFETY: the page is in the slab and open, and no kernel is running.
        (unsafe { slice::from_raw_parts_mut(live, bytes) }, &mut self.copy[offset..][..bytes])
    }

    /// Sets the watched pages to what this tracker last saw, and leaves them open.
    pub(super) fn restore(&mut self) {
        self.watch.open_all();
        for page in self.watch.open_pages() {
            let (live, copy) = self.page(page);
            live.copy_from_slice(copy);
        }
    }

    /// Runs `kernel`, undoes what it has changed, and gives that.
    pub(super) fn measure(&mut self, kernel: impl FnOnce()) -> Change {
        kernel();
        let page_bytes = self.watch.page_bytes;
        let patches = self.watch.open_pages().into_iter().filter_map(|page| {
            let (live, copy) = self.page(page);
            let words = || live.as_chunks::<8>().0.iter().zip(copy.as_chunks::<8>().0);
            if live == copy {
                return None;
            }
            let span =
                words().position(|(a, b)| a != b)? * 8..words().rposition(|(a, b)| a != b)? * 8 + 8;
            let (live, copy) = (&mut live[span.clone()], &copy[span.clone()]);
            let bits = live.iter().zip(copy).map(|(a, b)| a ^ b).collect();
            live.copy_from_slice(copy);
            Some(Patch { offset: page * page_bytes + span.start, bits })
        });
        Change(patches.collect())
    }

    /// Applies `change`, which is of watched pages, or undoes it.
    pub(super) fn toggle(&mut self, change: &Change) {
        let pages: Vec<_> = change.0.iter().map(Patch::page).collect();
        runs_of(&pages).for_each(|run| _ = self.watch.open(run));
        for (Patch { offset, bits }, page) in change.0.iter().zip(pages) {
            let start = offset % self.watch.page_bytes;
            let (live, copy) = self.page(page);
            let (live, copy) = (&mut live[start..][..bits.len()], &mut copy[start..][..bits.len()]);
            live.iter_mut().zip(bits).for_each(|(byte, bits)| *byte ^= bits);
            copy.copy_from_slice(live);
        }
    }
}
