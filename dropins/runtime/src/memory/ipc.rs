//! Allocations of the arena, and events, that other processes of the machine use too.

use std::fs;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use super::mapping_table::{self, READ_WRITE};
use super::physical::{ALIGNMENT, Physical, system_error};
use super::{Source, Span, state};
use crate::error::{Result, ensure, error};

/// An exported allocation. What other processes import is a small record of where it lies.
pub struct Export {
    pub record: Physical,
    _memory: Span,
}

/// The inode of the file that is mapped at `address`, and the offset there.
fn place_in_file(address: usize) -> Option<(u64, u64)> {
    fs::read_to_string("/proc/self/maps").ok()?.lines().find_map(|line| {
        let [range, _, offset, _, inode] =
            *line.split_whitespace().collect::<Vec<_>>().first_chunk()?;
        let hex = |text| u64::from_str_radix(text, 16).ok();
        let (start, end) = range.split_once('-').and_then(|(a, b)| hex(a).zip(hex(b)))?;
        let skipped = (start..end).contains(&(address as u64)).then(|| address as u64 - start)?;
        Some((inode.parse().ok().filter(|&inode| inode != 0)?, hex(offset)? + skipped))
    })
}

/// Gives the export, and the handle by which it is imported.
pub fn export(address: usize, bytes: usize, is_open_to_all: bool) -> Result<(Export, u64)> {
    let memory = Span::on_device(address, bytes, "the memory")?;
    let is_plain = bytes != 0 && memory.source() == Some(Source::Device);
    ensure!(is_plain, PARAM_INVALID, "only bytes from aclrtMalloc can be exported by key");
    let (inode, offset) =
        place_in_file(address).ok_or_else(|| error!(IPC_ERROR, "device memory has no file"))?;
    let record = state().pool.allocate(24, 0, true)?;
    record.write_words(record.offset, &[inode, offset, bytes as u64])?;
    let handle = record.export(is_open_to_all)?;
    Ok((Export { record, _memory: memory }, handle))
}

/// Gives the address of the memory, an allocation of [`Source::Imported`].
pub fn import(handle: u64, device: u32) -> Result<usize> {
    let record = Physical::import(handle, device)?;
    let word = |index: u64| record.read_word(record.offset + 8 * index);
    let (inode, offset, bytes) = (word(0)?, word(1)?, word(2)? as usize);
    let skipped = (offset % ALIGNMENT) as usize;
    let pages =
        Physical::of_arena(handle, inode, offset - skipped as u64, skipped + bytes, device)?;
    let reservation = super::new_reservation(None, pages.bytes)?;
    reservation.map(reservation.address, Arc::new(pages))?;
    Ok(super::add_reserved(reservation, skipped, bytes, Source::Imported, device))
}

/// The records of an event that processes share. Each record takes the next number, and when it is
/// reached leaves that in the slot for its number.
pub struct SharedRecords {
    physical: Physical,
    address: usize,
}

impl SharedRecords {
    const WORDS: usize = 8192;

    fn of(physical: Physical) -> Result<Self> {
        ensure!(physical.bytes == 8 * Self::WORDS, PARAM_INVALID, "the handle is no event's");
        let source = Some((physical.file.as_raw_fd(), physical.offset));
        // SAFETY: it replaces nothing.
        let address = unsafe { mapping_table::map(0, physical.bytes, READ_WRITE, 0, source) };
        Ok(Self { address: address.map_err(system_error("map the event"))?, physical })
    }

    pub fn new() -> Result<Self> {
        Self::of(state().pool.allocate(8 * Self::WORDS, 0, true)?)
    }

    pub fn import(handle: u64) -> Result<Self> {
        Self::of(Physical::import(handle, 0)?)
    }

    pub fn export(&self) -> Result<u64> {
        self.physical.export(true)
    }

    fn words(&self) -> &[AtomicU64; Self::WORDS] {
        // SAFETY: that many are mapped for as long as this exists, and all use them atomically.
        unsafe { &*(self.address as *const _) }
    }

    fn slot(&self, number: u64) -> &AtomicU64 {
        &self.words()[1 + number as usize % (Self::WORDS - 1)]
    }

    /// The number of the latest record. Number 0 stands for none, and has been reached.
    pub fn latest(&self) -> u64 {
        self.words()[0].load(SeqCst)
    }

    pub fn begin(&self) -> u64 {
        self.words()[0].fetch_add(1, SeqCst) + 1
    }

    pub fn reach(&self, number: u64) {
        self.slot(number).fetch_max(number, SeqCst);
    }

    pub fn is_reached(&self, number: u64) -> bool {
        self.slot(number).load(SeqCst) >= number
    }
}

impl Drop for SharedRecords {
    fn drop(&mut self) {
        // SAFETY: the mapping is its own, and nothing borrows it.
        unsafe { mapping_table::unmap(self.address, self.physical.bytes) };
    }
}
