//! Plug-ins: functions that were registered by library and symbol after the children had started.
//!
//! The host appends each one to a table in the control region, before it posts a task that calls it.
//! A child looks there when it meets an id that it does not know, and loads the library then. So a
//! child that replaces another needs no catching up.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::{ptr, slice};

use rustc_hash::FxHashMap;

use super::Symbol;
use crate::call::Function;
use crate::error::{Error, Result, ensure};
use crate::limits::MAX_PLUGIN_BYTES;

/// The number of bytes in use, and then the records: each is an id and a [`Symbol`].
pub(super) struct PluginTable {
    start: usize,
}

impl PluginTable {
    pub(super) const BYTES: usize = size_of::<AtomicUsize>() + MAX_PLUGIN_BYTES;

    /// # Safety
    /// [`PluginTable::BYTES`] of shared memory, zero at first, lie at the page `start` while this is used.
    pub(super) unsafe fn at(start: usize) -> Self {
        Self { start }
    }

    fn len(&self) -> &AtomicUsize {
        // SAFETY: the contract of `at`.
        unsafe { &*ptr::with_exposed_provenance(self.start) }
    }

    fn record_at(&self, offset: usize) -> *mut u8 {
        ptr::with_exposed_provenance_mut(self.start + size_of::<AtomicUsize>() + offset)
    }

    /// Only the host may call this.
    pub(super) fn push(&mut self, id: u32, symbol: &Symbol) -> Result<()> {
        let record = postcard::to_allocvec(&(id, symbol)).expect("it is plain data");
        let len = self.len().load(Relaxed);
        let end = len + record.len();
        ensure!(
            end <= MAX_PLUGIN_BYTES,
            "the paths and symbols registered after init are too long; the limit is {MAX_PLUGIN_BYTES} bytes in all"
        );
        // SAFETY: the bytes are in the table, and no child reads them until `len` is raised.
        unsafe { self.record_at(len).copy_from_nonoverlapping(record.as_ptr(), record.len()) };
        self.len().store(end, Release);
        Ok(())
    }
}

/// The plug-ins as one child knows them.
pub(super) struct Plugins {
    table: PluginTable,
    /// The bytes of the table that `known` covers.
    read: usize,
    known: FxHashMap<u32, (Symbol, Option<Function>)>,
}

impl Plugins {
    /// Makes `table` read-only in this process, so that no task can change what other children load.
    pub(super) fn new(table: PluginTable) -> Result<Self> {
        let start = ptr::with_exposed_provenance_mut(table.start);
        // SAFETY: a child never writes the table.
        if unsafe { libc::mprotect(start, PluginTable::BYTES, libc::PROT_READ) } != 0 {
            return Err(Error::system("protect the plug-ins", std::io::Error::last_os_error()));
        }
        Ok(Self { table, read: 0, known: FxHashMap::default() })
    }

    /// The function of callable `id`, if that is a plug-in.
    pub(super) fn load(&mut self, id: u32) -> Result<Option<Function>> {
        let new = self.read..self.table.len().load(Acquire);
        self.read = new.end;
        // SAFETY: the host has written these bytes, and never changes them.
        let mut rest = unsafe { slice::from_raw_parts(self.table.record_at(new.start), new.len()) };
        while let Ok(((id, symbol), after)) = postcard::take_from_bytes(rest) {
            self.known.insert(id, (symbol, None));
            rest = after;
        }
        let Some((symbol, function)) = self.known.get_mut(&id) else { return Ok(None) };
        if function.is_none() {
            *function = Some(symbol.load()?);
        }
        Ok(*function)
    }
}
