//! Virtual memory: a range of addresses, into which physical memory is mapped piece by piece.

use std::collections::BTreeMap;
use std::os::fd::AsRawFd;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex};

use super::mapping_table::{self, Entry, MappingTable, READ_WRITE};
use super::physical::{ALIGNMENT, Physical, system_error};
use crate::error::{Result, ensure, error};
use crate::lock;

struct Mapping {
    physical: Arc<Physical>,
    table: &'static MappingTable,
    slot: usize,
}

impl Drop for Mapping {
    fn drop(&mut self) {
        self.table.remove(self.slot);
    }
}

pub struct Reservation {
    pub address: usize,
    bytes: usize,
    table: &'static MappingTable,
    mappings: Mutex<BTreeMap<usize, Mapping>>,
    /// Held by whoever changes the mappings, so that those who only look need not wait as long.
    changing: Mutex<()>,
}

impl Reservation {
    /// Reserves `bytes` at `hint`, or wherever there is room.
    pub fn new(hint: usize, bytes: usize, table: &'static MappingTable) -> Result<Self> {
        // SAFETY: it replaces nothing.
        let address = unsafe { mapping_table::map(hint, bytes, libc::PROT_NONE, 0, None) };
        let address = address.map_err(system_error("reserve the addresses"))?;
        Ok(Self { address, bytes, table, mappings: Mutex::default(), changing: Mutex::default() })
    }

    pub fn map(&self, address: usize, physical: Arc<Physical>) -> Result<()> {
        let (bytes, end) = (physical.bytes, address + physical.bytes);
        let is_aligned = (address - self.address).is_multiple_of(ALIGNMENT as usize);
        ensure!(is_aligned, ADDR_UNALIGNED, "{address:#x} is not aligned to the granularity");
        let fits = end <= self.address + self.bytes;
        ensure!(fits, PARAM_INVALID, "{bytes} bytes at {address:#x} run past their reservation");
        let _changing = lock(&self.changing);
        let last =
            lock(&self.mappings).range(..end).next_back().map(|(at, it)| at + it.physical.bytes);
        ensure!(last.is_none_or(|it| it <= address), PARAM_INVALID, "the range is mapped already");
        let failed = system_error("map the memory");
        let (descriptor, offset) = (physical.file.as_raw_fd(), physical.offset);
        let inode = physical.file.metadata().map_err(&failed)?.ino();
        let entry = Entry { address, bytes, descriptor: descriptor as usize, offset, inode };
        let mapping = Mapping { physical, table: self.table, slot: self.table.add(entry)? };
        let source = Some((descriptor, offset));
        // SAFETY: the addresses lie in this reservation, and are not mapped.
        unsafe { mapping_table::map(address, bytes, READ_WRITE, libc::MAP_FIXED, source) }
            .map_err(failed)?;
        lock(&self.mappings).insert(address, mapping);
        Ok(())
    }

    pub fn unmap(&self, address: usize) -> Result<()> {
        let _changing = lock(&self.changing);
        let mapping = lock(&self.mappings).remove(&address);
        let mapping = mapping.ok_or_else(|| error!(PARAM_INVALID, "no mapping starts there"))?;
        let bytes = mapping.physical.bytes;
        // SAFETY: the addresses lie in this reservation. They stay writable, so that a copy which
        // was queued too late does not crash the host.
        unsafe { mapping_table::map(address, bytes, READ_WRITE, libc::MAP_FIXED, None) }
            .map(drop)
            .map_err(system_error("unmap the memory"))
    }

    /// The physical memory of the mapping that `address` lies in, and where that starts.
    pub fn mapping_at(&self, address: usize) -> Option<(usize, Arc<Physical>)> {
        let mappings = lock(&self.mappings);
        let (&start, Mapping { physical, .. }) = mappings.range(..=address).next_back()?;
        (address - start < physical.bytes).then(|| (start, physical.clone()))
    }

    pub fn check_mapped(&self, address: usize, bytes: usize, what: &str) -> Result<()> {
        let mut at = address;
        while at < address + bytes {
            let (start, physical) = self.mapping_at(at).ok_or_else(|| {
                error!(PARAM_INVALID, "{what} includes {at:#x}, which is reserved and not mapped")
            })?;
            at = start + physical.bytes;
        }
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.mappings).is_empty()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        // SAFETY: they are its own, and each task that uses them holds it.
        unsafe { mapping_table::unmap(self.address, self.bytes) };
    }
}
