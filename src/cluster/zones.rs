//! Where the caller's addresses lie in a mirror.
//!
//! A mirror is far larger than any memory but smaller than the address space. It is handed out in
//! *zones*, each a wide stretch of the caller's addresses with their distances kept, so that strides,
//! halos and overlapping arguments mean on every host what they mean at home.

use std::ops::Range;

use crate::os::Region;

/// Zones begin and end at multiples of this, and copies are counted in it.
pub(super) const BLOCK: usize = Region::ALIGNMENT;
/// A zone reaches this share of the mirror beyond its first bytes, on either side.
const MARGIN: usize = 32;

pub(super) struct Zones {
    /// The addresses of each, and its offset in the mirror.
    zones: Vec<(Range<usize>, usize)>,
    used: usize,
    size: usize,
}

impl Zones {
    pub(super) fn new(size: usize) -> Self {
        Self { zones: Vec::new(), used: 0, size }
    }

    /// The offset of an address that has been admitted, and the end of its zone.
    pub(super) fn locate(&self, address: usize) -> (usize, usize) {
        let zone = self.zones.iter().find(|(zone, _)| zone.contains(&address));
        let (zone, offset) = zone.expect("the address has been admitted");
        (offset + address - zone.start, zone.end)
    }

    /// Puts each of `hulls` within one zone, opening zones as needed. False if the zones have to be
    /// laid out anew for that.
    pub(super) fn admit(&mut self, hulls: impl Iterator<Item = Range<usize>>) -> bool {
        let margin = self.size / MARGIN / BLOCK * BLOCK;
        hulls.into_iter().all(|hull| {
            self.zones.iter().any(|(zone, _)| zone.start <= hull.start && hull.end <= zone.end)
                || self.open(hull, margin)
        })
    }

    fn open(&mut self, hull: Range<usize>, margin: usize) -> bool {
        let Some(end) = hull.end.checked_next_multiple_of(BLOCK) else { return false };
        let mut new = (hull.start / BLOCK * BLOCK).saturating_sub(margin)
            ..end.checked_add(margin).unwrap_or(end);
        for (zone, _) in &self.zones {
            match (zone.end <= hull.start, hull.end <= zone.start) {
                (true, _) => new.start = new.start.max(zone.end),
                (_, true) => new.end = new.end.min(zone.start),
                _ => return false,
            }
        }
        let fits = new.len() <= self.size - self.used;
        if fits {
            self.zones.push((new.clone(), self.used));
            self.used += new.len();
        }
        fits
    }

    /// New zones for `hulls` alone; `None` if they do not fit the mirror even then.
    pub(super) fn rebuilt_for(&self, hulls: impl Iterator<Item = Range<usize>>) -> Option<Self> {
        let mut hulls: Vec<_> = hulls.collect();
        hulls.sort_unstable_by_key(|hull| hull.start);
        [self.size / MARGIN / BLOCK * BLOCK, 0].into_iter().find_map(|margin| {
            let (mut zones, mut joined) = (Self::new(self.size), hulls.clone());
            joined.dedup_by(|next, last| {
                let is_near = next.start.saturating_sub(last.end) < 2 * (margin + BLOCK);
                last.end = if is_near { last.end.max(next.end) } else { last.end };
                is_near
            });
            joined.into_iter().all(|hull| zones.open(hull, margin)).then_some(zones)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{BLOCK, Zones};

    #[test]
    fn distances_are_kept_until_the_mirror_is_used_up() {
        let (mut zones, far) = (Zones::new(64 * BLOCK), 1 << 40);
        let one = |start: usize, bytes: usize| std::iter::once(start..start + bytes);
        assert!(zones.admit(one(far + 5, 10)) && zones.admit(one(far + BLOCK, 10)));
        assert_eq!(zones.locate(far + BLOCK).0 - zones.locate(far + 5).0, BLOCK - 5);
        assert!(!zones.admit(one(far, 4 * BLOCK)), "it lies across the zone's end");
        assert_eq!((2..20).filter(|step| zones.admit(one(step * far, 1))).count(), 11);
        let many = || (1..=60).map(|step| step * far..step * far + 1);
        assert!(zones.rebuilt_for(many()).unwrap().admit(many()));
        assert!(zones.rebuilt_for(one(far, 65 * BLOCK)).is_none());
    }
}
