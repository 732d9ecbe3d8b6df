//! Placeholders: addresses that stand for the arguments and temporaries of a graph while it is
//! captured. Each launch replaces them. They are not canonical on x86-64, and belong to the kernel
//! on aarch64, so no memory of the process ever has one.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::extents::GRAIN;
use crate::Result;
use crate::error::error;
use crate::limits::MAX_GRAPH_BYTES;

const ALL: Range<usize> = 0x4080 << 48..0x4100 << 48;

#[inline]
pub(crate) fn is_placeholder(address: usize) -> bool {
    ALL.contains(&address)
}

/// A byte that stands for the turn of the graph with this `serial`. It lies above all placeholders, so
/// no argument has it either.
pub(crate) fn address_of_turn(serial: u64) -> usize {
    ALL.end + serial as usize
}

/// The placeholders that one capture has yet to use.
pub(crate) struct Placeholders(Range<usize>);

impl Placeholders {
    /// Captures take different ranges in turn, so that the placeholder of another one is noticed.
    pub(crate) fn new() -> Self {
        static CAPTURES: AtomicUsize = AtomicUsize::new(0);
        let turn = CAPTURES.fetch_add(1, Relaxed) % (ALL.len() / MAX_GRAPH_BYTES);
        let start = ALL.start + turn * MAX_GRAPH_BYTES;
        Self(start..start + MAX_GRAPH_BYTES)
    }

    /// The start of `bytes` new ones. They touch no others, so no set of bytes merges two buffers.
    pub(crate) fn take(&mut self, bytes: usize) -> Result<usize> {
        let size = bytes.checked_add(1).and_then(|it| it.checked_next_multiple_of(GRAIN));
        let size = size.filter(|&size| size <= self.0.len()).ok_or_else(|| {
            error!(
                InvalidArgument,
                "the graph's arguments and temporaries are too large; the limit is \
                 {MAX_GRAPH_BYTES} bytes in all"
            )
        })?;
        self.0.start += size;
        Ok(self.0.start - size)
    }
}
