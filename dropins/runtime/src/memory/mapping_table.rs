//! What the host has mapped outside the arena, so that chip processes can map the same.
//!
//! The table lies in the arena. Before each kernel a chip compares its version with the one that it
//! has followed. The version is odd during a change, and a chip reads again if it has moved.

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::{io, mem};

use super::buffer::ArenaBuffer;
use super::physical;
use crate::error::Result;
use crate::lock;

/// `bytes` of the host's file `descriptor` from `offset`, at `address`. Without bytes, a free slot.
#[repr(C)]
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Entry {
    pub address: usize,
    pub bytes: usize,
    pub descriptor: usize,
    pub offset: u64,
    /// Tells the file from an earlier one with the same descriptor.
    pub inode: u64,
}

#[repr(C)]
struct Root {
    version: AtomicUsize,
    host: AtomicUsize,
    /// The address and the number of the slots.
    entries: AtomicUsize,
    count: AtomicUsize,
}

#[derive(Default)]
struct Slots {
    buffer: Option<ArenaBuffer>,
    free: Vec<usize>,
}

/// The host's side.
pub struct MappingTable {
    root: ArenaBuffer,
    slots: Mutex<Slots>,
}

/// Maps `bytes` at `address`: from a descriptor and an offset, or else private zeros. With
/// `MAP_FIXED` in `flags` it replaces what is there; otherwise the address is a hint.
///
/// # Safety
/// With `MAP_FIXED`, the addresses are the caller's own.
pub unsafe fn map(
    address: usize,
    bytes: usize,
    protection: i32,
    flags: i32,
    source: Option<(RawFd, u64)>,
) -> io::Result<usize> {
    let private = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    let flags = flags | source.map_or(private, |_| libc::MAP_SHARED);
    let (file, offset) = source.unwrap_or((-1, 0));
    // SAFETY: by the contract.
    match unsafe { libc::mmap(address as _, bytes, protection, flags, file, offset as i64) } {
        libc::MAP_FAILED => Err(io::Error::last_os_error()),
        mapped => Ok(mapped.expose_provenance()),
    }
}

/// # Safety
/// The addresses are the caller's own, and nothing uses them any more.
pub unsafe fn unmap(address: usize, bytes: usize) {
    // SAFETY: by the contract.
    unsafe { libc::munmap(address as _, bytes) };
}

pub const READ_WRITE: i32 = libc::PROT_READ | libc::PROT_WRITE;

impl MappingTable {
    pub fn new() -> Result<Self> {
        let table = Self { root: ArenaBuffer::new(size_of::<Root>())?, slots: Mutex::default() };
        table.root().host.store(std::process::id() as usize, SeqCst);
        Ok(table)
    }

    /// What a chip needs to find the table.
    pub fn address(&self) -> usize {
        self.root.address
    }

    fn root(&self) -> &Root {
        // SAFETY: the buffer is aligned and large enough, and any bytes are a root.
        unsafe { &*(self.root.address as *const Root) }
    }

    /// The caller holds the lock of the slots.
    fn change(&self, edit: impl FnOnce(&Root)) {
        self.root().version.fetch_add(1, SeqCst);
        edit(self.root());
        self.root().version.fetch_add(1, SeqCst);
    }

    fn write(&self, slot: usize, entry: Entry) {
        // SAFETY: the slot is one of the table's.
        self.change(|root| unsafe {
            (root.entries.load(SeqCst) as *mut Entry).add(slot).write_volatile(entry);
        });
    }

    /// Gives the slot, for [`Self::remove`].
    pub fn add(&self, entry: Entry) -> Result<usize> {
        loop {
            let mut slots = lock(&self.slots);
            if let Some(slot) = slots.free.pop() {
                self.write(slot, entry);
                return Ok(slot);
            }
            let count = self.root().count.load(SeqCst);
            drop(slots);
            let larger = (2 * count).max(64);
            let mut new = ArenaBuffer::new(larger * size_of::<Entry>())?;
            let mut slots = lock(&self.slots);
            if self.root().count.load(SeqCst) == count {
                if let Some(old) = &mut slots.buffer {
                    new.as_mut()[..old.bytes].copy_from_slice(old.as_mut());
                }
                self.change(|root| {
                    root.entries.store(new.address, SeqCst);
                    root.count.store(larger, SeqCst);
                });
                slots.free.extend((count..larger).rev());
                let _old = slots.buffer.replace(new);
                drop(slots);
            }
        }
    }

    pub fn remove(&self, slot: usize) {
        let mut slots = lock(&self.slots);
        self.write(slot, Entry::default());
        slots.free.push(slot);
    }
}

/// A chip's side.
#[derive(Default)]
pub struct Mirror {
    version: usize,
    mapped: BTreeSet<Entry>,
}

impl Mirror {
    /// Makes this process's mappings those of the table at `address`.
    ///
    /// # Safety
    /// `address` is that of the host's table.
    #[inline]
    pub unsafe fn follow(&mut self, address: usize) -> io::Result<()> {
        // SAFETY: by the contract.
        let root = unsafe { &*(address as *const Root) };
        while root.version.load(SeqCst) != self.version {
            self.try_to_follow(root)?;
        }
        Ok(())
    }

    #[cold]
    fn try_to_follow(&mut self, root: &Root) -> io::Result<()> {
        let version = root.version.load(SeqCst);
        let is_steady = || version.is_multiple_of(2) && root.version.load(SeqCst) == version;
        let (entries, count) = (root.entries.load(SeqCst) as *const Entry, root.count.load(SeqCst));
        if !is_steady() {
            std::thread::yield_now();
            return Ok(());
        }
        // SAFETY: the slots lie in the arena, which stays mapped even if they have been replaced.
        let slots = (0..count).map(|slot| unsafe { entries.add(slot).read_volatile() });
        let wanted: BTreeSet<_> = slots.filter(|entry| entry.bytes != 0).collect();
        if !is_steady() {
            return Ok(());
        }
        let (kept, stale) =
            mem::take(&mut self.mapped).into_iter().partition(|it| wanted.contains(it));
        self.mapped = kept;
        // SAFETY: this mapped them, and no kernel is running.
        stale.iter().for_each(|entry: &Entry| unsafe { unmap(entry.address, entry.bytes) });
        for entry in wanted {
            if !self.mapped.contains(&entry) {
                match map_like_host(root.host.load(SeqCst), &entry) {
                    Ok(()) => drop(self.mapped.insert(entry)),
                    // The host may have closed the file since.
                    Err(cause) => return if is_steady() { Err(cause) } else { Ok(()) },
                }
            }
        }
        self.version = version;
        Ok(())
    }
}

fn map_like_host(host: usize, entry: &Entry) -> io::Result<()> {
    let Entry { address, bytes, descriptor, offset, .. } = *entry;
    let file = physical::open(format!("/proc/{host}/fd/{descriptor}"))?;
    // SAFETY: it replaces nothing, and a mapping in the wrong place is still unused.
    unsafe {
        let placed = map(address, bytes, READ_WRITE, 0, Some((file.as_raw_fd(), offset)))?;
        if placed != address {
            unmap(placed, bytes);
            return Err(io::Error::other(format!("{address:#x} is taken in the device's process")));
        }
    }
    Ok(())
}
