//! For each byte of some pages, the task that changed it last in a sweep, and how.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::dag::Cone;
use super::pages::{Change, Patch};
use crate::os::page_bytes;

struct Page {
    writers: Vec<u32>,
    /// Zero where nothing has changed.
    bits: Vec<u8>,
}

pub(super) struct Shadow(FxHashMap<usize, Page>);

impl Shadow {
    pub(super) fn new(pages: impl Iterator<Item = usize>) -> Self {
        let blank = || Page { writers: vec![0; page_bytes()], bits: vec![0; page_bytes()] };
        Self(pages.map(|page| (page, blank())).collect())
    }

    pub(super) fn record(&mut self, task: usize, change: &Change) {
        for patch in &change.0 {
            let Some(page) = self.0.get_mut(&patch.page()) else { continue };
            let start = patch.offset % page_bytes();
            let bytes = page.writers[start..].iter_mut().zip(&mut page.bits[start..]);
            for ((writer, bits), &new) in bytes.zip(&patch.bits).filter(|(_, new)| **new != 0) {
                (*writer, *bits) = (task as u32, new);
            }
        }
    }

    /// The writer of the byte at `offset`, which is in one of the pages.
    pub(super) fn writer(&self, offset: usize) -> usize {
        self.0[&(offset / page_bytes())].writers[offset % page_bytes()] as usize
    }

    /// Takes out of `flips`, which is from [`Self::unordered`], the bytes at `offsets` whose writer
    /// is `chosen`.
    pub(super) fn leave_out(
        &self,
        flips: &mut Change,
        offsets: &Range<usize>,
        chosen: impl Fn(usize) -> bool,
    ) {
        for patch in &mut flips.0 {
            let writers = &self.0[&patch.page()].writers;
            let place = |offset: usize| offset.saturating_sub(patch.offset).min(writers.len());
            let span = place(offsets.start)..place(offsets.end);
            for (bits, &writer) in patch.bits[span.clone()].iter_mut().zip(&writers[span]) {
                if *bits != 0 && chosen(writer as usize) {
                    *bits = 0;
                }
            }
        }
    }

    /// The last changes to `pages`, as far as their writers are outside `ordered`.
    pub(super) fn unordered(&self, pages: &[usize], ordered: &Cone<'_>) -> Change {
        const BLOCK: usize = 32;
        let patch = |&number: &usize| {
            let Page { writers, bits } = &self.0[&number];
            let mut bits = bits.clone();
            let blocks = bits.as_chunks_mut::<BLOCK>().0.iter_mut();
            for (bits, writers) in blocks.zip(writers.as_chunks::<BLOCK>().0) {
                // Most blocks have one writer, and this loop is much of the time of a sweep.
                if writers[1..] != writers[..BLOCK - 1] {
                    for (bits, &writer) in bits.iter_mut().zip(writers) {
                        *bits *= u8::from(!ordered.contains(writer as usize));
                    }
                } else if ordered.contains(writers[0] as usize) {
                    *bits = [0; BLOCK];
                }
            }
            let is_changed = bits.as_chunks::<BLOCK>().0.iter().any(|it| *it != [0; BLOCK]);
            is_changed.then(|| Patch { offset: number * page_bytes(), bits })
        };
        Change(pages.iter().filter_map(patch).collect())
    }
}
