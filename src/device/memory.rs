//! Device memory that is aligned, padded and, on request, guarded.
//!
//! ```text
//!   | data | to a multiple of 32 | 32 bytes | 256 bytes, if guarded |
//!            random                random, or the start of the guard
//! ```
//!
//! Kernels move whole blocks of 32 bytes, so only what lies past the last one counts as an overrun.
//! Random padding shows up a kernel whose result depends on it.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{Read, Write};
use std::ops::Range;
use std::path::Path;

use cann::rtMemcpyKind_t::{
    self, RT_MEMCPY_DEVICE_TO_DEVICE, RT_MEMCPY_DEVICE_TO_HOST, RT_MEMCPY_HOST_TO_DEVICE,
};
use cann::{RT_MEMORY_HBM, RT_MEMORY_POLICY_HUGE_PAGE_ONLY};

use super::fault::{Fault, GUARD_CHECK};
use super::runtime::Handle;
use super::{Device, regular_file_bytes};
use crate::error::{ensure, error};
use crate::limits::{MAX_ARG_BYTES, MAX_NAME_BYTES};
use crate::{Error, Result};

const ALIGNMENT: usize = 512;
const BLOCK: usize = 32;
const GUARD_BYTES: usize = 256;
const SENTINEL: u8 = 2;
const MOST_IN_SMALL_PAGES: usize = 2048;
/// The module id under which the runtime accounts for the memory: the kernel compiler's tools.
const MODULE: u16 = 58;
/// Files pass through a buffer of this size.
const PIECE: usize = 8 << 20;

/// How to allocate.
#[derive(Clone, Copy, Default)]
pub(crate) struct AllocOptions<'a> {
    /// For errors.
    pub(crate) name: &'a str,
    pub(crate) is_guarded: bool,
    /// An `rtMemType_t` with its policy, or 0.
    pub(crate) memory_type: u32,
}

#[derive(Clone)]
pub(super) struct Buffer {
    /// What the runtime gave.
    pub(super) allocation: Handle,
    bytes: usize,
    padded: usize,
    /// From the buffer's start. Empty unless it is guarded.
    guard: Range<usize>,
    name: String,
}

pub(crate) struct Overrun {
    pub(crate) address: Handle,
    pub(crate) bytes: usize,
    /// From the buffer's end to the last byte that was written.
    pub(crate) excess: usize,
    text: String,
}

impl Overrun {
    /// The error that names them, if there are any.
    pub(crate) fn report(all: &[Self]) -> Result<()> {
        const NAMED: usize = 8;
        let mut texts: Vec<_> = all.iter().take(NAMED).map(|it| it.text.clone()).collect();
        texts.extend((all.len() > NAMED).then(|| format!("and {} more", all.len() - NAMED)));
        let fault = Fault { code: 0, call: GUARD_CHECK };
        if all.is_empty() { Ok(()) } else { Err(Error::of_device(fault, texts.join("; "))) }
    }
}

impl Buffer {
    fn describe(&self, address: Handle) -> String {
        let Self { name, bytes, .. } = self;
        let name = if name.is_empty() { String::new() } else { format!(" {name:?}") };
        format!("the buffer{name} of {bytes} bytes at {address:#x}")
    }
}

impl Device {
    pub(crate) fn alloc(&self, bytes: usize, options: AllocOptions<'_>) -> Result<Handle> {
        let AllocOptions { name, is_guarded, memory_type } = options;
        ensure!(bytes <= MAX_ARG_BYTES, "`bytes` is {bytes}; the limit is {MAX_ARG_BYTES}");
        ensure!(
            name.len() <= MAX_NAME_BYTES,
            "`name` is too long; the limit is {MAX_NAME_BYTES} bytes"
        );
        self.enter()?;
        let blocks = bytes.next_multiple_of(BLOCK);
        let padded = blocks + BLOCK + if is_guarded { GUARD_BYTES } else { 0 };
        let guard = match (is_guarded, self.soc.adds_by_block) {
            (false, _) => padded..padded,
            (true, true) => blocks + BLOCK..padded,
            (true, false) => blocks..padded,
        };
        let policy = if padded > MOST_IN_SMALL_PAGES { RT_MEMORY_POLICY_HUGE_PAGE_ONLY } else { 0 };
        let kind = if memory_type == 0 { RT_MEMORY_HBM | policy } else { memory_type };
        let mut allocation = 0;
        self.runtime.rtMalloc(&mut allocation, (padded + ALIGNMENT) as u64, kind, MODULE)?;
        let address = allocation.next_multiple_of(ALIGNMENT);
        let noise = RandomState::new();
        let padding = (bytes..padded).map(|at| match at {
            _ if guard.contains(&at) => SENTINEL,
            _ if self.soc.adds_by_block => 0,
            _ => noise.hash_one(at) as u8,
        });
        let padding: Vec<u8> = padding.collect();
        let buffer = Buffer { allocation, bytes, padded, guard, name: name.into() };
        self.resources().buffers.insert(address, buffer);
        let from = padding.as_ptr().expose_provenance();
        // SAFETY: the source is live, and the allocation has room.
        let filled = unsafe {
            self.transfer(address + bytes, from, padding.len(), RT_MEMCPY_HOST_TO_DEVICE)
        };
        self.keep_if(address, filled)
    }

    /// Frees a new buffer unless it was `filled`.
    fn keep_if(&self, address: Handle, filled: Result<()>) -> Result<Handle> {
        filled.map(|()| address).inspect_err(|_| drop(self.free(address)))
    }

    pub(crate) fn upload(&self, data: &[u8], options: AllocOptions<'_>) -> Result<Handle> {
        let address = self.alloc(data.len(), options)?;
        self.keep_if(address, self.write(address, data))
    }

    /// Gives the size too.
    pub(crate) fn upload_file(
        &self,
        path: &Path,
        options: AllocOptions<'_>,
    ) -> Result<(Handle, usize)> {
        let (bytes, unread) = (regular_file_bytes(path)?, |cause| Error::unread(path, cause));
        let mut file = File::open(path).map_err(unread)?;
        let (address, mut room) = (self.alloc(bytes, options)?, vec![0; bytes.min(PIECE)]);
        let filled = (0..bytes).step_by(PIECE).try_for_each(|at| {
            let piece = &mut room[..PIECE.min(bytes - at)];
            file.read_exact(piece).map_err(unread).and_then(|()| self.write(address + at, piece))
        });
        self.keep_if(address, filled).map(|address| (address, bytes))
    }

    pub(crate) fn download_file(&self, from: Handle, bytes: usize, path: &Path) -> Result<()> {
        let unwritten = |cause| Error::system(format_args!("write {}", path.display()), cause);
        let (mut file, mut room) = (None, vec![0; bytes.min(PIECE)]);
        self.enter().and_then(|()| self.check_range(from, bytes, true))?;
        (0..bytes.max(1)).step_by(PIECE).try_for_each(|at| {
            let piece = &mut room[..PIECE.min(bytes - at)];
            self.read(from + at, piece)?;
            // The file is replaced only after the first read, so that a bad address leaves it intact.
            if file.is_none() {
                file = Some(File::create(path).map_err(unwritten)?);
            }
            file.iter_mut().try_for_each(|file| file.write_all(piece)).map_err(unwritten)
        })
    }

    /// Refuses bytes that begin in a buffer and leave it. Other addresses are the runtime's to judge.
    fn check_range(&self, address: Handle, bytes: usize, may_be_padding: bool) -> Result<()> {
        ensure!(address != 0 || bytes == 0, "the device address is NULL");
        let resources = self.resources();
        let before = resources.buffers.range(..=address).next_back();
        let Some((&start, buffer)) = before.filter(|(start, it)| address - **start < it.padded)
        else {
            return Ok(());
        };
        let room = if may_be_padding { buffer.padded } else { buffer.bytes };
        let (offset, end) = (address - start, (address - start).saturating_add(bytes));
        ensure!(
            end <= room || bytes == 0,
            "{bytes} bytes at offset {offset} run {} past the end of {}",
            end - buffer.bytes,
            buffer.describe(start)
        );
        Ok(())
    }

    /// # Safety
    /// The side that `kind` calls the host's is valid.
    unsafe fn transfer(
        &self,
        to: usize,
        from: usize,
        bytes: usize,
        kind: rtMemcpyKind_t,
    ) -> Result<()> {
        match bytes as u64 {
            0 => Ok(()),
            // SAFETY: by the contract.
            bytes => unsafe { self.runtime.rtMemcpy(to, bytes, from, bytes, kind as u32) },
        }
    }

    pub(crate) fn write(&self, to: Handle, data: &[u8]) -> Result<()> {
        self.enter().and_then(|()| self.check_range(to, data.len(), false))?;
        // SAFETY: the source is live.
        unsafe {
            self.transfer(
                to,
                data.as_ptr().expose_provenance(),
                data.len(),
                RT_MEMCPY_HOST_TO_DEVICE,
            )
        }
    }

    /// The padding and the guard may be read too.
    pub(crate) fn read(&self, from: Handle, room: &mut [u8]) -> Result<()> {
        self.enter().and_then(|()| self.check_range(from, room.len(), true))?;
        let to = room.as_mut_ptr().expose_provenance();
        // SAFETY: the destination is live.
        unsafe { self.transfer(to, from, room.len(), RT_MEMCPY_DEVICE_TO_HOST) }
    }

    pub(crate) fn copy(&self, to: Handle, from: Handle, bytes: usize) -> Result<()> {
        self.enter()?;
        self.check_range(to, bytes, false).and(self.check_range(from, bytes, true))?;
        // SAFETY: neither side is the host's.
        unsafe { self.transfer(to, from, bytes, RT_MEMCPY_DEVICE_TO_DEVICE) }
    }

    pub(super) fn zero(&self, to: Handle, bytes: usize) -> Result<()> {
        self.enter().and_then(|()| self.check_range(to, bytes, false))?;
        if bytes != 0 && self.runtime.can_fill() {
            // SAFETY: the address is the device's.
            return unsafe { self.runtime.rtMemset(to, bytes as u64, 0, bytes as u64) };
        }
        let zeros = vec![0; bytes.min(PIECE)];
        let write = |at| self.write(to + at, &zeros[..PIECE.min(bytes - at)]);
        (0..bytes).step_by(PIECE).try_for_each(write)
    }

    /// Whether the `bytes` at two addresses are the same.
    pub(super) fn are_equal(&self, one: Handle, other: Handle, bytes: usize) -> Result<bool> {
        const STEP: usize = 256 << 10;
        let (mut ones, mut others) = (vec![0; bytes.min(STEP)], vec![0; bytes.min(STEP)]);
        for at in (0..bytes).step_by(STEP) {
            let count = STEP.min(bytes - at);
            self.read(one + at, &mut ones[..count])?;
            self.read(other + at, &mut others[..count])?;
            if ones != others {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub(crate) fn free(&self, address: Handle) -> Result<()> {
        self.enter()?;
        let buffer = self.resources().buffers.remove(&address).ok_or_else(|| {
            error!(InvalidArgument, "{address:#x} is not the start of a live buffer of this device; was it freed already?")
        })?;
        self.runtime.rtFree(buffer.allocation)
    }

    /// The guarded buffers that something has written past.
    pub(crate) fn overruns(&self) -> Result<Vec<Overrun>> {
        self.enter()?;
        let resources = self.resources();
        let guarded = resources.buffers.iter().filter(|(_, buffer)| !buffer.guard.is_empty());
        let guarded: Vec<_> = guarded.map(|(&address, buffer)| (address, buffer.clone())).collect();
        drop(resources);
        guarded
            .iter()
            .filter_map(|(address, buffer)| self.overrun(*address, buffer).transpose())
            .collect()
    }

    fn overrun(&self, address: Handle, buffer: &Buffer) -> Result<Option<Overrun>> {
        let mut guard = vec![0; buffer.guard.len()];
        let read = self.read(address + buffer.guard.start, &mut guard);
        // Another thread may have freed it meanwhile.
        if !self.resources().buffers.contains_key(&address) {
            return Ok(None);
        }
        Ok(read.map(|()| guard.iter().rposition(|&byte| byte != SENTINEL))?.map(|last| {
            let excess = buffer.guard.start + last + 1 - buffer.bytes;
            let bound = if last + 1 == guard.len() { " or more" } else { "" };
            let text = format!("{} was overrun by {excess} bytes{bound}", buffer.describe(address));
            Overrun { address, bytes: buffer.bytes, excess, text }
        }))
    }

    /// Checks the guard of the buffer at `address`, which an overrun calls `name`, and restores it.
    pub(super) fn take_overrun(&self, address: Handle, name: &str) -> Result<Option<Overrun>> {
        let Some(buffer) = self.resources().buffers.get(&address).cloned() else { return Ok(None) };
        let (start, guard) = (address + buffer.guard.start, [SENTINEL; GUARD_BYTES + BLOCK]);
        let bytes = buffer.guard.len();
        let Some(overrun) = self.overrun(address, &Buffer { name: name.into(), ..buffer })? else {
            return Ok(None);
        };
        // SAFETY: the source is live, and no guard is longer.
        unsafe {
            self.transfer(
                start,
                guard.as_ptr().expose_provenance(),
                bytes,
                RT_MEMCPY_HOST_TO_DEVICE,
            )
        }?;
        Ok(Some(overrun))
    }

    /// Whether a live buffer has exactly these bytes.
    pub(super) fn is_whole_buffer(&self, address: Handle, bytes: usize) -> bool {
        self.resources().buffers.get(&address).is_some_and(|buffer| buffer.bytes == bytes)
    }

    /// How much the runtime could still allocate, if it says.
    pub(super) fn free_bytes(&self) -> Option<usize> {
        let mut free = 0;
        self.enter().and_then(|()| self.runtime.rtMemGetInfo(&mut free, &mut 0)).ok().map(|()| free)
    }
}
