//! The memory that a running task is lent, and how it stays valid if the task keeps an array.
//!
//! The engine uses a task's staged copies again once the task has ended, but Python code may have
//! stored an array anywhere, and an array's address cannot be changed. So the task never sees the
//! staging pool itself:
//!
//! - Small arguments are copied to the heap, and the written ones back.
//! - Large ones are seen through a second mapping of the same pages. If the task keeps one, private
//!   pages with the same contents take their place.
//! - An array of the arena is the same memory in every process. If the task keeps one, its reply
//!   asks the submitter to *pin* the buffer, and a later reply says when the last view has gone.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, OnceLock};
use std::{io, mem, process, ptr};

use pyo3::exceptions::PyRuntimeError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use sys::{Arg, Call, DistAccess};

use crate::handle::lock;
use crate::memory::{Memory, Owner, page_bytes, pointer};
use crate::message::{Array, Element, Item, overwritten};
use crate::package::package;
use crate::running;

/// Up to here a copy is quicker than a mapping, and wastes less if it is kept.
const MAX_COPY: usize = 64 << 10;
/// Copies keep their addresses modulo this.
const ALIGNMENT: usize = 64;
/// The second mappings that a child keeps for later tasks, which spares those their page faults.
const MAX_IDLE_ALIASES: usize = 32;

// These are locked only under the GIL, and so never during a fork.
static IDLE_ALIASES: Mutex<Vec<Alias>> = Mutex::new(Vec::new());
static UNPINNED: Mutex<Vec<Pin>> = Mutex::new(Vec::new());
static HAS_UNPINNED: AtomicBool = AtomicBool::new(false);

/// Drops what a fork has inherited from a child of another worker.
pub fn forget_parent() {
    lock(&IDLE_ALIASES).clear();
    lock(&UNPINNED).clear();
}

/// What a reply says of the arena buffers that its process holds.
#[derive(Serialize, Deserialize, Default)]
pub struct Pins {
    pub pid: u32,
    /// The number of each new pin, and an address in its buffer.
    pub added: Vec<(u64, usize)>,
    pub removed: Vec<u64>,
}

#[derive(Clone, Copy)]
struct Pin {
    submitter: u64,
    number: u64,
}

/// Pages of this process's own, which it unmaps.
struct Mapping(Range<usize>);

impl Mapping {
    fn checked(start: *mut libc::c_void, bytes: usize) -> io::Result<Self> {
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        Ok(Self(start.expose_provenance()..start.addr() + bytes))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing refers to the pages any more. An empty range is refused, harmlessly.
        unsafe { libc::munmap(pointer(self.0.start).cast(), self.0.len()) };
    }
}

/// A second mapping of the shared pages at `source`.
struct Alias {
    source: usize,
    mapping: Mapping,
}

fn pages_of(bytes: &Range<usize>) -> Range<usize> {
    let page = page_bytes();
    bytes.start / page * page..bytes.end.next_multiple_of(page)
}

impl Alias {
    fn of(bytes: &Range<usize>) -> io::Result<Self> {
        let mut idle = lock(&IDLE_ALIASES);
        let covers =
            |it: &Self| it.source <= bytes.start && bytes.end <= it.source + it.mapping.0.len();
        if let Some(index) = idle.iter().rposition(covers) {
            return Ok(idle.remove(index));
        }
        let pages = pages_of(bytes);
        // SAFETY: with an old size of 0 this maps shared pages once more, and changes no mapping.
        let start = unsafe {
            libc::mremap(pointer(pages.start).cast(), 0, pages.len(), libc::MREMAP_MAYMOVE)
        };
        let mapping = Mapping::checked(start, pages.len())?;
        // It has the protection of its first page, which `check_writes` changes for each task.
        // SAFETY: the mapping is new, and nothing refers to it.
        unsafe { libc::mprotect(start, pages.len(), libc::PROT_READ | libc::PROT_WRITE) };
        Ok(Self { source: pages.start, mapping })
    }

    fn give_back(self) {
        let mut idle = lock(&IDLE_ALIASES);
        if idle.len() == MAX_IDLE_ALIASES {
            idle.remove(0);
        }
        idle.push(self);
    }

    /// Gives `bytes`, a part of this mapping, private pages with the same contents.
    fn make_private(self, bytes: &Range<usize>) -> io::Result<Mapping> {
        let (pages, whole) = (pages_of(bytes), self.mapping.0.clone());
        let (length, access) = (pages.len(), libc::PROT_READ | libc::PROT_WRITE);
        // From here on the task's arrays own the addresses, even if a step fails.
        mem::forget(self);
        // SAFETY: the copy is new memory of that length, and it replaces only pages of the alias.
        unsafe {
            let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_POPULATE;
            let copy = Mapping::checked(
                libc::mmap(ptr::null_mut(), length, access, flags, -1, 0),
                length,
            )?;
            let start = pointer(copy.0.start);
            ptr::copy_nonoverlapping(
                pointer(bytes.start),
                start.add(bytes.start - pages.start),
                bytes.len(),
            );
            let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
            let moved = libc::mremap(start.cast(), length, length, flags, pointer(pages.start));
            let private = Mapping::checked(moved, length)?;
            mem::forget(copy);
            drop((Mapping(whole.start..pages.start), Mapping(pages.end..whole.end)));
            Ok(private)
        }
    }
}

/// What the arrays over one loan hold. While they do, the task has kept them.
#[derive(Default)]
struct Lease {
    copy: Vec<u8>,
    private: OnceLock<Mapping>,
    pin: OnceLock<Pin>,
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(pin) = self.pin.get() {
            lock(&UNPINNED).push(*pin);
            HAS_UNPINNED.store(true, Relaxed);
        }
    }
}

enum Kind {
    Shared,
    Copied,
    Aliased(Alias),
    /// The engine's address, on the thread of a host. Nested tasks need the very bytes of their
    /// parent, so nothing can stand in for them.
    Direct,
}

/// Arguments that overlap share a loan, so that they still do.
struct Loan {
    source: Range<usize>,
    /// Where the task sees them.
    start: usize,
    kind: Kind,
    lease: Arc<Lease>,
}

impl Loan {
    fn new(loans: &Loans<'_>, source: Range<usize>, is_shared: bool) -> io::Result<Self> {
        let (call, mut lease) = (loans.call, Lease::default());
        // The members of a group see each other's writes.
        let is_small = source.len() <= MAX_COPY && call.group_size == 1;
        let (start, kind) = if is_shared {
            (source.start, Kind::Shared)
        } else if running::is_on_thread(call) && !loans.are_private_copies {
            (source.start, Kind::Direct)
        } else if is_small {
            lease.copy.reserve_exact(source.len() + ALIGNMENT);
            let room = lease.copy.as_mut_ptr().expose_provenance();
            let start = room + source.start.wrapping_sub(room) % ALIGNMENT;
            // SAFETY: the engine lends the source, and the vector has room after any shift.
            unsafe {
                ptr::copy_nonoverlapping(pointer(source.start), pointer(start), source.len())
            };
            (start, Kind::Copied)
        } else {
            let alias = Alias::of(&source)?;
            (alias.mapping.0.start + source.start - alias.source, Kind::Aliased(alias))
        };
        Ok(Self { source, start, kind, lease: Arc::new(lease) })
    }

    fn is_kept(&self) -> bool {
        Arc::strong_count(&self.lease) > 1
    }
}

fn hull_of(arg: &Arg) -> Range<usize> {
    let start = arg.ptr.expose_provenance();
    // SAFETY: the engine lends a task the shapes of its arguments.
    start..start + unsafe { arg.span() }.unwrap_or(0)
}

pub struct Loans<'a> {
    call: &'a Call,
    submitter: u64,
    /// In the order of their addresses.
    loans: SmallVec<[Loan; 2]>,
    /// The pins that have ended since the last reply to this submitter.
    unpinned: Vec<u64>,
    are_private_copies: bool,
}

impl<'a> Loans<'a> {
    pub fn new(call: &'a Call, submitter: u64) -> Self {
        let (loans, unpinned) = Default::default();
        Self { call, submitter, loans, unpinned, are_private_copies: false }
    }

    /// For a reducing task on a thread of the submitter, which borrows only its private copies.
    pub fn of_private_copies(call: &'a Call) -> Self {
        Self { are_private_copies: true, ..Self::new(call, 0) }
    }

    fn hull(&self, argument: u32) -> PyResult<Range<usize>> {
        self.call.args().get(argument as usize).map(hull_of).ok_or_else(overwritten)
    }

    /// Borrows the memory of all the task's items.
    pub fn borrow<'i>(&mut self, items: impl Iterator<Item = &'i Item>) -> PyResult<()> {
        let mut hulls = SmallVec::<[_; 4]>::new();
        for item in items {
            match *item {
                Item::Array(ref array) => hulls.push((self.hull(array.argument)?, array.is_shared)),
                Item::Result { first, group_size } => {
                    for argument in first..first + group_size.unwrap_or(1) {
                        hulls.push((self.hull(argument)?, false));
                    }
                }
                Item::Token { .. } => {}
            }
        }
        hulls.sort_unstable_by_key(|(hull, _)| hull.start);
        let mut hulls = hulls.into_iter().filter(|(hull, _)| !hull.is_empty()).peekable();
        while let Some((mut source, is_shared)) = hulls.next() {
            while let Some((next, _)) = hulls.next_if(|(next, _)| next.start < source.end) {
                source.end = source.end.max(next.end);
            }
            self.loans.push(Loan::new(self, source, is_shared)?);
        }
        Ok(())
    }

    pub fn is_any_kept(&self) -> bool {
        self.loans.iter().any(Loan::is_kept)
    }

    fn loan_of(&self, hull: &Range<usize>) -> Option<&Loan> {
        let index = self.loans.partition_point(|loan| loan.source.end <= hull.start);
        self.loans.get(index).filter(|loan| !hull.is_empty() && loan.source.start <= hull.start)
    }

    /// Where the task sees an argument, and what holds it.
    pub fn bytes_of(&self, argument: u32) -> PyResult<(Range<usize>, Option<Owner>)> {
        let hull = self.hull(argument)?;
        Ok(self.loan_of(&hull).map_or((ALIGNMENT..ALIGNMENT, None), |loan| {
            let start = loan.start + hull.start - loan.source.start;
            (start..start + hull.len(), Some(loan.lease.clone() as Owner))
        }))
    }

    pub fn array<'py>(&self, py: Python<'py>, array: &Array) -> PyResult<Bound<'py, PyAny>> {
        let (bytes, owner) = self.bytes_of(array.argument)?;
        let dtype = match array.element {
            Element::Builtin(index) => package().builtin_dtypes.bind(py).get_item(index.into())?,
            Element::Opaque(bytes) => format!("V{bytes}").into_pyobject(py)?.into_any(),
        };
        let shape = PyTuple::new(py, array.lengths(self.call))?;
        let strides =
            (!bytes.is_empty()).then(|| PyTuple::new(py, array.axes.iter().map(|axis| axis.1)));
        let memory = Memory::new(bytes, array.is_readonly, owner);
        package().ndarray.bind(py).call1((shape, dtype, memory, array.offset, strides.transpose()?))
    }

    /// Whether the task writes to memory that it is lent only while its function runs.
    pub fn has_written_copies(&self) -> bool {
        let written = self
            .call
            .args()
            .iter()
            .filter(|arg| arg.writes() && arg.is_data() && !arg.is_on_device());
        let mut loans = written.filter_map(|arg| self.loan_of(&hull_of(arg)));
        loans.any(|loan| matches!(loan.kind, Kind::Copied | Kind::Aliased(_)))
    }

    /// Copies back what a task that has succeeded wrote to its small arguments.
    pub fn write_back(&self) {
        let is_written = |arg: &&Arg| {
            arg.access != DistAccess::DIST_IN as u32 && arg.is_data() && !arg.is_on_device()
        };
        for arg in self.call.args().iter().filter(is_written) {
            let hull = hull_of(arg);
            if let Some(loan @ Loan { kind: Kind::Copied, .. }) = self.loan_of(&hull) {
                let copy = loan.start + hull.start - loan.source.start;
                // SAFETY: the engine lends the shape, each run lies in the loan, and the task may
                // write it.
                unsafe {
                    for (offset, bytes) in arg.runs() {
                        let (from, to) = (pointer(copy + offset), pointer(hull.start + offset));
                        ptr::copy_nonoverlapping(from, to, bytes);
                    }
                }
            }
        }
    }

    /// The most bytes that `finish` may have to say. From here on, it says no more.
    pub fn reserve_pins(&mut self) -> usize {
        if HAS_UNPINNED.load(Relaxed) {
            let mut all = lock(&UNPINNED);
            self.unpinned.extend(
                all.extract_if(.., |pin| pin.submitter == self.submitter).map(|pin| pin.number),
            );
            HAS_UNPINNED.store(!all.is_empty(), Relaxed);
        }
        let shared = self.loans.iter().filter(|loan| matches!(loan.kind, Kind::Shared)).count();
        match shared + self.unpinned.len() {
            0 => 0,
            // An integer takes at most 10 bytes.
            entries => 30 + 20 * entries,
        }
    }

    /// Ends the loans, once nothing of the extension's refers to the task's values.
    pub fn finish(&mut self, py: Python<'_>) -> PyResult<Option<Pins>> {
        static PINS: AtomicU64 = AtomicU64::new(0);
        let has_nested_tasks = running::frame().has_nested_tasks;
        let is_costly = |loan: &Loan| match loan.kind {
            Kind::Aliased(_) => loan.is_kept() && loan.source.len() > MAX_COPY,
            Kind::Direct => loan.is_kept() && !has_nested_tasks,
            _ => false,
        };
        // What holds an array may be garbage with a cycle, most likely young.
        for generation in 0..3 {
            if self.loans.iter().any(is_costly) {
                py.import("gc")?.call_method1("collect", (generation,))?;
            }
        }
        let (mut added, mut outcome) = (Vec::new(), Ok(()));
        for loan in mem::take(&mut self.loans) {
            match (loan.is_kept(), loan.kind) {
                (false, Kind::Aliased(alias)) => alias.give_back(),
                (true, Kind::Aliased(alias)) => {
                    match alias.make_private(&(loan.start..loan.start + loan.source.len())) {
                        Ok(private) => drop(loan.lease.private.set(private)),
                        Err(error) => outcome = Err(error.into()),
                    }
                }
                (true, Kind::Shared) => {
                    let pin = Pin { submitter: self.submitter, number: PINS.fetch_add(1, Relaxed) };
                    added.push((loan.lease.pin.get_or_init(|| pin).number, loan.start));
                }
                (true, Kind::Direct) if !has_nested_tasks => {
                    outcome = Err(PyRuntimeError::new_err(
                        "the task has kept an array that a host's thread only borrows; keep a copy",
                    ));
                }
                _ => {}
            }
        }
        outcome?;
        let removed = mem::take(&mut self.unpinned);
        Ok((added.len() + removed.len() > 0).then(|| Pins { pid: process::id(), added, removed }))
    }
}
