//! Shared memory with no name, at an address that every child can use too.

use std::hash::BuildHasher;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use libc::{MAP_ANONYMOUS, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, MAP_SHARED};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::Resource;
use rustc_hash::FxBuildHasher;

use super::machine::limit;
use super::{Descriptor, page_bytes};
use crate::error::{Error, Result, error};

/// The inaccessible bytes on each side, so that a small overrun faults.
const GUARD: usize = Region::ALIGNMENT;

/// Zeroed memory that is shared with forked children and committed as it is used. It is a whole
/// mapping or a part of one, which stays until its last region is dropped.
#[derive(Clone)]
pub(crate) struct Region {
    start: *mut u8,
    len: usize,
    mapping: Arc<Mapping>,
}

struct Mapping {
    addresses: Range<usize>,
    /// The file behind the memory, or why there is none.
    file: Result<Descriptor>,
    _reservation: Reservation,
}

// SAFETY: a `Region` only hands out its address. Whoever dereferences that is responsible for
// synchronising.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Region {
    /// The alignment of a region's start and of its length. No supported system has larger pages.
    pub(crate) const ALIGNMENT: usize = 65536;

    /// At least `bytes` of memory. `name` shows in errors and in `/proc/PID/maps`.
    pub(crate) fn new(name: &str, bytes: usize) -> Result<Self> {
        let fail = |cause| Error::system(format_args!("map {bytes} bytes for the {name}"), cause);
        if bytes > isize::MAX as usize / 2 {
            return Err(fail(io::Error::from_raw_os_error(libc::ENOMEM)));
        }
        let len = bytes.max(1).next_multiple_of(Self::ALIGNMENT);
        super::headroom::check(len).map_err(fail)?;
        let reservation = Reservation::far_away(len + 2 * GUARD + Self::ALIGNMENT).map_err(fail)?;
        let start = (reservation.0.start + GUARD).next_multiple_of(Self::ALIGNMENT);
        let file = create_file(name, len);
        // SAFETY: the range lies in our reservation.
        let start = unsafe { map(start, len, file.as_ref().ok().map(Descriptor::raw)) };
        let start = start.map_err(fail)?;
        let addresses = start.expose_provenance()..start.addr() + len;
        let mapping = Arc::new(Mapping { addresses, file, _reservation: reservation });
        Ok(Self { start, len, mapping })
    }

    /// Whether the address space has room for `bytes` now.
    pub(crate) fn would_fit(bytes: usize) -> bool {
        Reservation::near(0, bytes).is_ok()
    }

    /// Splits off the first `bytes`, rounded up to [`Region::ALIGNMENT`].
    pub(crate) fn take(&mut self, bytes: usize) -> Self {
        let len = bytes.next_multiple_of(Self::ALIGNMENT);
        let first = Self { len, ..self.clone() };
        self.len = self.len.checked_sub(len).expect("the region was made with room for its parts");
        self.start = self.start.wrapping_add(len);
        first
    }

    /// The mapping that this is a part of.
    pub(crate) fn whole(&self) -> Self {
        let Range { start, end } = self.mapping.addresses;
        Self { start: self.start.with_addr(start), len: end - start, mapping: self.mapping.clone() }
    }

    /// The addresses of [`Region::whole`].
    #[inline]
    pub(crate) fn mapping_addresses(&self) -> Range<usize> {
        self.mapping.addresses.clone()
    }

    /// Maps another process's region, for good, at the `addresses` that it has there.
    pub(crate) fn attach(file: BorrowedFd<'_>, addresses: Range<usize>) -> Result<()> {
        let fail = |cause| Error::system(format_args!("map memory at {addresses:#x?}"), cause);
        let wanted = addresses.start - GUARD..addresses.end + GUARD;
        let reservation = Reservation::near(wanted.start, wanted.len()).map_err(fail)?;
        if reservation.0 != wanted {
            return Err(fail(io::Error::from_raw_os_error(libc::EADDRINUSE)));
        }
        // SAFETY: the range lies in our reservation.
        unsafe { map(addresses.start, addresses.len(), Some(file.as_raw_fd())) }.map_err(fail)?;
        std::mem::forget(reservation);
        Ok(())
    }

    /// The first byte.
    #[inline]
    pub(crate) fn start(&self) -> *mut u8 {
        self.start
    }

    /// The length: what was asked for, rounded up to [`Region::ALIGNMENT`].
    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    /// From the first byte to the last.
    pub(crate) fn addresses(&self) -> Range<usize> {
        self.start.addr()..self.start.addr() + self.len
    }

    /// The file behind the whole mapping. The error says why there is none.
    pub(crate) fn file(&self) -> Result<BorrowedFd<'_>> {
        let file = self.mapping.file.as_ref().map_err(Error::clone)?;
        file.get().ok_or_else(|| error!(System, "the host closed the descriptor of shared memory"))
    }

    /// Makes exactly these bytes zero. Whole pages go back to the system.
    ///
    /// # Safety
    /// Nothing may be using the bytes, in any process.
    pub(crate) unsafe fn discard(&self, offsets: Range<usize>) {
        assert!(offsets.start <= offsets.end && offsets.end <= self.len);
        let page = page_bytes();
        let pages = offsets.start.next_multiple_of(page)..offsets.end / page * page;
        // SAFETY: every range here lies within `offsets`, which the caller has given up.
        unsafe {
            let zero =
                |range: Range<usize>| self.start.add(range.start).write_bytes(0, range.len());
            if !pages.is_empty() && self.remove(pages.clone()) {
                zero(offsets.start..pages.start);
                zero(pages.end..offsets.end);
            } else {
                zero(offsets);
            }
        }
    }

    /// Gives whole pages back to the system. False if they may still hold something.
    ///
    /// # Safety
    /// There is at least one, they lie in the region, and nothing uses them.
    unsafe fn remove(&self, pages: Range<usize>) -> bool {
        // Under QEMU's user mode `MADV_REMOVE` reports success and does nothing. So first write a
        // byte, and check that the advice clears it.
        static ADVICE_WORKS: AtomicBool = AtomicBool::new(false);
        // SAFETY: the caller's promise. The file's range is that of the same pages.
        unsafe {
            let first = self.start.add(pages.start);
            let advise = || libc::madvise(first.cast(), pages.len(), libc::MADV_REMOVE) == 0;
            if !ADVICE_WORKS.load(Relaxed) {
                first.write_volatile(1);
                ADVICE_WORKS.fetch_or(advise() && first.read_volatile() == 0, Relaxed);
            }
            ADVICE_WORKS.load(Relaxed) && advise()
                || self.file().is_ok_and(|file| {
                    let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
                    let offset = first.addr() - self.mapping.addresses.start;
                    libc::fallocate(file.as_raw_fd(), mode, offset as _, pages.len() as _) == 0
                })
        }
    }
}

/// Whether this process has all these bytes. It does not tell whether they may be read.
pub(crate) fn is_mapped(start: usize, bytes: usize) -> bool {
    let skipped = start % page_bytes();
    let first = ptr::without_provenance_mut(start - skipped);
    // SAFETY: with this flag the call only looks the range up.
    let code = unsafe { libc::msync(first, bytes.saturating_add(skipped), libc::MS_ASYNC) };
    code == 0 || io::Error::last_os_error().raw_os_error() != Some(libc::ENOMEM)
}

/// Asks for huge pages behind private memory. A refusal only costs time.
pub(crate) fn prefer_huge_pages(start: *mut u8, bytes: usize) {
    // SAFETY: the advice changes no byte.
    unsafe { libc::madvise(start.cast(), bytes, libc::MADV_HUGEPAGE) };
}

fn create_file(name: &str, len: usize) -> Result<Descriptor> {
    let sizing = |cause| Error::system(format_args!("give the {name} {len} bytes"), cause);
    // Past the limit the kernel would send SIGXFSZ as well as refuse.
    if len as u64 > limit(Resource::RLIMIT_FSIZE) {
        return Err(sizing(io::Error::from_raw_os_error(libc::EFBIG)));
    }
    let open = || Ok(memfd_create(&*format!("distworker {name}"), MFdFlags::MFD_CLOEXEC)?);
    let file = Descriptor::open(&format!("create the {name} with memfd_create"), open)?;
    // SAFETY: the file is ours, and not mapped yet.
    match unsafe { libc::ftruncate(file.raw(), len as libc::off_t) } {
        0 => Ok(file),
        _ => Err(sizing(io::Error::last_os_error())),
    }
}

/// Maps `file`, or anonymous shared memory, at `start`.
///
/// # Safety
/// Whatever is mapped there is replaced.
unsafe fn map(start: usize, len: usize, file: Option<i32>) -> io::Result<*mut u8> {
    let flags = MAP_SHARED | MAP_NORESERVE | MAP_FIXED | file.map_or(MAP_ANONYMOUS, |_| 0);
    let access = libc::PROT_READ | libc::PROT_WRITE;
    // SAFETY: the caller's promise.
    unsafe {
        let start = ptr::without_provenance_mut(start);
        let start = libc::mmap(start, len, access, flags, file.unwrap_or(-1), 0);
        if start == libc::MAP_FAILED {
            return Err(io::Error::last_os_error());
        }
        // A core dump would otherwise commit, and write, every page.
        libc::madvise(start, len, libc::MADV_DONTDUMP);
        Ok(start.cast())
    }
}

/// Inaccessible address space.
struct Reservation(Range<usize>);

impl Reservation {
    fn near(hint: usize, len: usize) -> io::Result<Self> {
        let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
        let hint = ptr::without_provenance_mut(hint);
        // SAFETY: without `MAP_FIXED` the kernel replaces nothing.
        match unsafe { libc::mmap(hint, len, libc::PROT_NONE, flags, -1, 0) } {
            libc::MAP_FAILED => Err(io::Error::last_os_error()),
            start => Ok(Self(start.addr()..start.addr() + len)),
        }
    }

    /// Reserves a range that a spawned process will find free too. A new process has its program at
    /// two thirds of the address space or at the bottom, and its libraries and stack at the top, so
    /// this picks a random place in the quarter around the middle.
    fn far_away(len: usize) -> io::Result<Self> {
        // SAFETY: the call only reads. The value is an address on the first thread's stack.
        let stack = unsafe { libc::getauxval(libc::AT_RANDOM) } as usize;
        let eighth = stack.next_power_of_two() / 8;
        let room = (2 * eighth).saturating_sub(len);
        for attempt in (0..8).take_while(|_| room != 0) {
            // Not std's random numbers: without `getrandom` they keep `/dev/urandom` open for good.
            let offset =
                FxBuildHasher.hash_one((stack, crate::clock::now(), attempt)) as usize % room;
            let hint = 3 * eighth + offset / Region::ALIGNMENT * Region::ALIGNMENT;
            if let Some(placed) = Self::near(hint, len).ok().filter(|at| at.0.start == hint) {
                return Ok(placed);
            }
        }
        Self::near(0, len)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: the range is ours, and its owner is going.
        unsafe { libc::munmap(ptr::without_provenance_mut(self.0.start), self.0.len()) };
    }
}
