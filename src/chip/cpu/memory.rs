//! The device memory of one run, laid out to expose a kernel's mistakes.
//!
//! ```text
//!   | unused | the buffer, 0xFF at first | canary, under 64 bytes | read-only guard |
//! ```
//!
//! The guard can be read because tiled kernels load past the end of what they use.

use std::collections::BTreeMap;
use std::ops::Range;

use memmap2::{MmapMut, MmapOptions};
use rustc_hash::FxHashMap;

use crate::error::{ensure, error};
use crate::{Error, Result, os};

const ALIGNMENT: usize = 64;
const GUARD: usize = 65536;
pub(super) const UNWRITTEN: u8 = 0xFF;
const CANARY: u8 = 0xA5;
/// A guard costs two of the 65530 mappings that Linux allows. Later buffers have a canary only.
const MOST_GUARDED: usize = 8192;
/// The most bytes that are kept from run to run.
const MOST_SPARE: usize = 256 << 20;

/// Guarded mappings that are not in use, by the size of their writable part.
#[derive(Default)]
pub(super) struct Spares {
    by_size: FxHashMap<usize, Vec<MmapMut>>,
    bytes: usize,
}

impl Spares {
    fn take(&mut self, size: usize) -> Option<MmapMut> {
        if let Some(spare) = self.by_size.get_mut(&size).and_then(Vec::pop) {
            self.bytes -= spare.len();
            return Some(spare);
        }
        let mut map = MmapMut::map_anon(size + GUARD).ok()?;
        // SAFETY: the pages are the last of a mapping that nothing uses yet.
        let code =
            unsafe { libc::mprotect(map.as_mut_ptr().add(size).cast(), GUARD, libc::PROT_READ) };
        (code == 0).then_some(map)
    }

    fn give(&mut self, backing: Backing) {
        let Backing::Guarded(map) = backing else { return };
        if map.len() > MOST_SPARE {
            return;
        }
        // Otherwise the sizes of an earlier callable would hold the room for good.
        if self.bytes + map.len() > MOST_SPARE {
            *self = Self::default();
        }
        self.bytes += map.len();
        self.by_size.entry(map.len() - GUARD).or_default().push(map);
    }
}

/// One mapping that holds all the memory of a run, so that the graph check can watch it as a whole.
/// Nothing in it is reused, and its guards can be written.
pub(super) struct Slab {
    map: MmapMut,
    used: usize,
}

impl Slab {
    /// Reserves addresses for as many bytes as the machine has, and for the guards.
    pub(super) fn reserve() -> Result<Self> {
        // SAFETY: the call has no preconditions.
        let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) } as usize;
        let bytes = pages * os::page_bytes() + MOST_GUARDED * GUARD;
        let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
        Ok(Self { map: map.map_err(|cause| Error::system("reserve memory", cause))?, used: 0 })
    }

    /// The next `bytes`, on pages of their own and with a guard after them.
    pub(super) fn take_guarded(&mut self, bytes: usize) -> Option<*mut u8> {
        self.take(bytes.next_multiple_of(os::page_bytes()) + GUARD, os::page_bytes())
    }

    fn take(&mut self, bytes: usize, alignment: usize) -> Option<*mut u8> {
        let start = self.used.next_multiple_of(alignment);
        self.used = start.checked_add(bytes).filter(|&end| end <= self.map.len())?;
        Some(self.map.as_mut_ptr().wrapping_add(start))
    }

    /// The addresses of the pages that are in use.
    pub(super) fn addresses(&self) -> Range<usize> {
        let start = self.map.as_ptr().expose_provenance();
        start..start + self.used.next_multiple_of(os::page_bytes())
    }
}

enum Backing {
    Guarded(MmapMut),
    Plain { _bytes: Vec<u8> },
    Slab,
}

pub(super) struct Buffer {
    pub(super) start: *mut u8,
    pub(super) bytes: usize,
    canary: usize,
    /// How many were allocated before it.
    pub(super) number: usize,
    backing: Backing,
}

pub(super) struct Memory {
    /// By address.
    live: BTreeMap<usize, Buffer>,
    allocated: usize,
    spares: Spares,
    /// If there is one, every buffer is in it.
    pub(super) slab: Option<Slab>,
}

impl Memory {
    pub(super) fn new(spares: Spares) -> Self {
        Self { live: BTreeMap::new(), allocated: 0, spares, slab: None }
    }

    pub(super) fn in_slab(slab: Slab) -> Self {
        Self { slab: Some(slab), ..Self::new(Spares::default()) }
    }

    pub(super) fn alloc(&mut self, bytes: usize) -> Option<*mut u8> {
        let padded =
            (bytes <= isize::MAX as usize / 2).then(|| bytes.max(1).next_multiple_of(ALIGNMENT))?;
        let size = padded.next_multiple_of(os::page_bytes());
        let (start, canary, backing) = if let Some(slab) = &mut self.slab {
            let start = match self.allocated < MOST_GUARDED {
                true => slab.take_guarded(size)?.wrapping_add(size - padded),
                false => slab.take(padded + ALIGNMENT, ALIGNMENT)?,
            };
            (start, padded - bytes, Backing::Slab)
        } else if self.live.len() < MOST_GUARDED {
            let mut map = self.spares.take(size)?;
            (map.as_mut_ptr().wrapping_add(size - padded), padded - bytes, Backing::Guarded(map))
        } else {
            let mut plain = Vec::<u8>::new();
            plain.try_reserve_exact(padded + 2 * ALIGNMENT).ok()?;
            let start = plain.as_mut_ptr().map_addr(|address| address.next_multiple_of(ALIGNMENT));
            (start, padded + ALIGNMENT - bytes, Backing::Plain { _bytes: plain })
        };
        // SAFETY: the backing has that many writable bytes from `start` on.
        unsafe {
            start.write_bytes(UNWRITTEN, bytes);
            start.add(bytes).write_bytes(CANARY, canary);
        }
        let number = self.allocated;
        self.allocated += 1;
        self.live.insert(start.addr(), Buffer { start, bytes, canary, number, backing });
        Some(start)
    }

    pub(super) fn free(&mut self, address: usize) -> Result<()> {
        let buffer = self.live.remove(&address);
        let buffer =
            buffer.ok_or_else(|| error!(InvalidArgument, "{address:#x} is no device buffer"))?;
        self.spares.give(buffer.backing);
        Ok(())
    }

    /// The live buffers, by address.
    pub(super) fn buffers(&self) -> impl Iterator<Item = &Buffer> {
        self.live.values()
    }

    /// The buffer that holds `address`, or ends at it.
    pub(super) fn find(&self, address: usize) -> Option<&Buffer> {
        let (start, buffer) = self.live.range(..=address).next_back()?;
        (address - start <= buffer.bytes).then_some(buffer)
    }

    /// Refuses bytes that are not within one buffer.
    pub(super) fn check(&self, Range { start, end }: Range<usize>) -> Result<()> {
        let Buffer { start: first, bytes, .. } = (self.find(start))
            .ok_or_else(|| error!(InvalidArgument, "{start:#x} is not in a device buffer"))?;
        let reach = end - first.addr();
        ensure!(reach <= *bytes, "it reaches to byte {reach} of a device buffer that has {bytes}");
        Ok(())
    }

    /// Finds a write that went past a buffer but not as far as its guard. No kernel is running.
    pub(super) fn check_canaries(&self) -> Result<()> {
        for &Buffer { start, bytes, canary, number, .. } in self.live.values() {
            // SAFETY: `alloc` wrote these bytes, and nothing is writing them now.
            let canary = unsafe { std::slice::from_raw_parts(start.add(bytes), canary) };
            ensure!(
                canary.iter().all(|&byte| byte == CANARY),
                "a kernel wrote past the end of a device buffer: number {number} from \
                 device_malloc, of {bytes} bytes"
            );
        }
        Ok(())
    }

    /// Frees every buffer.
    pub(super) fn release(mut self) -> Spares {
        self.live.into_values().for_each(|buffer| self.spares.give(buffer.backing));
        self.spares
    }
}
