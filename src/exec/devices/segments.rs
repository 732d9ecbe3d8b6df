//! One chip's segments, as the host knows them, and the making of room for new ones. What a segment
//! is, is in `memory/device`.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use smallvec::SmallVec;

use super::copies::{Contents, Copies};
use super::span;
use super::transfers::Operation;
use crate::memory::device::Abilities;

struct Segment {
    end: usize,
    /// The `Reserved` and `Posted` tasks that use it.
    pins: u32,
    /// When it last lost its last pin, by `Segments::clock`.
    last_use: u64,
}

/// How far a task has come towards having a segment for each argument.
#[derive(PartialEq, Eq)]
pub(super) enum Room {
    Ready,
    /// An operation of the chip is under way.
    Coming,
    /// Other tasks have to end first, or bytes have to go home.
    Taken,
}

#[derive(Default)]
pub(super) struct Segments {
    by_start: BTreeMap<usize, Segment>,
    /// The `last_use` and the start of those without pins.
    idle: BTreeSet<(u64, usize)>,
    bytes: usize,
    clock: u64,
    /// `None` until the device has been opened.
    abilities: Option<Abilities>,
    /// The most bytes that the device is thought to have room for, since it has refused more.
    refused_above: Option<usize>,
    /// Whether the device is being opened, or is allocating.
    is_busy: bool,
}

/// Who asks for room.
pub(super) struct Claim<'a> {
    pub(super) task: u64,
    pub(super) chip: usize,
    /// Sorted and disjoint.
    pub(super) hulls: &'a [Range<usize>],
    /// 0 for none.
    pub(super) max_bytes: usize,
    /// Whether bytes may be sent home to make room.
    pub(super) may_save: bool,
}

fn overlaps(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start < b.end && b.start < a.end
}

impl Segments {
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn can_clear(&self) -> bool {
        self.abilities.is_some_and(|it| it.clears)
    }

    pub(super) fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.by_start.iter().map(|(&start, segment)| start..segment.end)
    }

    /// From the last to the first.
    fn overlapping(&self, range: &Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let before = self.by_start.range(..range.end).rev();
        let start = range.start;
        before.map(|(&start, it)| start..it.end).take_while(move |it| it.end > start)
    }

    fn holding(&self, hull: &Range<usize>) -> Option<Range<usize>> {
        self.overlapping(hull).next().filter(|it| it.start <= hull.start && hull.end <= it.end)
    }

    /// Keeps the segment that holds `hull` from being evicted or moved, or undoes that.
    pub(super) fn set_pinned(&mut self, hull: &Range<usize>, is_pinned: bool) {
        let found = self.by_start.range_mut(..=hull.start).next_back();
        let (&start, segment) = found.expect("the task has been given room");
        if is_pinned && segment.pins == 0 {
            self.idle.remove(&(segment.last_use, start));
        }
        segment.pins = if is_pinned { segment.pins + 1 } else { segment.pins - 1 };
        if segment.pins == 0 {
            self.clock += 1;
            segment.last_use = self.clock;
            self.idle.insert((self.clock, start));
        }
    }

    fn is_pinned(&self, segment: &Range<usize>) -> bool {
        self.by_start[&segment.start].pins != 0
    }

    fn remove(&mut self, range: &Range<usize>) {
        let segment = self.by_start.remove(&range.start).expect("it was found");
        self.idle.remove(&(segment.last_use, range.start));
        self.bytes -= range.len();
    }

    /// Frees an idle segment that holds no only copy.
    fn free(&mut self, copies: &mut Copies, chip: usize, range: Range<usize>) {
        copies.drop_copies(chip, span(&range), |_, _| unreachable!("its bytes are at home"));
        self.remove(&range);
        copies.transfers.add(chip, Operation::Free(range), 0);
    }

    /// Frees the idle segments in the `vacated` ranges that hold nothing.
    pub(super) fn free_empty(
        &mut self,
        copies: &mut Copies,
        chip: usize,
        vacated: &[Range<usize>],
    ) {
        if self.is_busy {
            return;
        }
        let found = vacated.iter().flat_map(|range| self.overlapping(range));
        let found: BTreeSet<_> = found.map(|it| (it.start, it.end)).collect();
        for range in found.into_iter().map(|(start, end)| start..end) {
            if !self.is_pinned(&range) && copies.contents(chip, &range) == Contents::Empty {
                self.free(copies, chip, range);
            }
        }
        self.refused_above.take_if(|_| self.bytes == 0);
    }

    /// Frees the idle segments `victims`, or starts what has to come first.
    fn evict(&mut self, copies: &mut Copies, claim: &Claim<'_>, victims: &[Range<usize>]) -> Room {
        let mut room = Room::Ready;
        for victim in victims {
            match copies.contents(claim.chip, victim) {
                contents @ (Contents::Empty | Contents::Copies) => {
                    copies.counters.evictions += u64::from(contents == Contents::Copies);
                    self.free(copies, claim.chip, victim.clone());
                }
                _ if !claim.may_save => return Room::Taken,
                _ => {
                    copies.save(claim.chip, victim);
                    room = Room::Taken;
                }
            }
        }
        room
    }

    /// Takes the next step towards a segment for each hull. It keeps no state, so it may be called
    /// again at any time, and for another task.
    pub(super) fn make_room(&mut self, copies: &mut Copies, claim: &Claim<'_>) -> Room {
        loop {
            if self.is_busy {
                return Room::Coming;
            }
            let Some(missing) = claim.hulls.iter().find(|hull| self.holding(hull).is_none()) else {
                return Room::Ready;
            };
            let Some(abilities) = self.abilities else {
                return self.start(copies, claim, Operation::Open);
            };
            let limits = [claim.max_bytes, abilities.capacity].into_iter().filter(|&it| it != 0);
            let limit = limits.chain(self.refused_above).min().unwrap_or(usize::MAX);

            let inside: SmallVec<[_; 4]> = self.overlapping(missing).collect();
            if inside.iter().any(|it| self.is_pinned(it)) {
                return Room::Taken;
            }
            let new = self.grown(missing, &inside);
            let contents = inside.iter().map(|it| copies.contents(claim.chip, it)).max();
            let needed = claim.hulls.iter().chain(&inside).map(Range::len).sum::<usize>();
            let may_move = abilities.copies_within
                && contents > Some(Contents::Empty)
                && needed - missing.len() + new.len() <= limit;
            let victims = match inside.is_empty() || may_move {
                true => {
                    self.victims(claim, &inside, (self.bytes + new.len()).saturating_sub(limit))
                }
                false => Some(inside.to_vec()),
            };
            match victims {
                None => return Room::Taken,
                Some(victims) if !victims.is_empty() => match self.evict(copies, claim, &victims) {
                    Room::Ready => continue,
                    room => return room,
                },
                Some(_) => {}
            }
            let is_last_resort = inside.is_empty() && self.ranges().all(|it| claim.is_all_of(&it));
            return self.start(copies, claim, Operation::Allocate { range: new, is_last_resort });
        }
    }

    /// The segment for `hull` that takes in those `inside`. One that sticks out of them is given as
    /// much again on that side, so that a window which slides moves its bytes only a few times.
    fn grown(&self, hull: &Range<usize>, inside: &[Range<usize>]) -> Range<usize> {
        let (Some(first), Some(last)) = (inside.last(), inside.first()) else {
            return hull.clone();
        };
        let union = first.start.min(hull.start)..last.end.max(hull.end);
        let spare = (2 * (last.end - first.start)).saturating_sub(union.len());
        if first.start < hull.start && last.end < hull.end {
            let next = self.by_start.range(union.end..).next().map_or(usize::MAX, |it| *it.0);
            union.start..union.end.saturating_add(spare).min(next)
        } else if hull.start < first.start && hull.end < last.end {
            let previous = self.by_start.range(..union.start).next_back().map_or(0, |it| it.1.end);
            union.start.saturating_sub(spare).max(previous)..union.end
        } else {
            union
        }
    }

    /// What to evict to free `excess` bytes, the least recently used first. `None` if tasks have to
    /// end first. With too few, or none, the claim is alone on the chip and has to try its luck.
    fn victims(
        &self,
        claim: &Claim<'_>,
        spared: &[Range<usize>],
        excess: usize,
    ) -> Option<Vec<Range<usize>>> {
        let idle = || self.idle.iter().map(|&(_, start)| start..self.by_start[&start].end);
        let is_needed = |it: &Range<usize>| claim.hulls.iter().any(|hull| overlaps(hull, it));
        let mut freed = 0;
        let is_wanted = |it: &Range<usize>| {
            freed += it.len();
            freed - it.len() < excess
        };
        let victims: Vec<_> = idle().filter(|it| !is_needed(it)).take_while(is_wanted).collect();
        if excess == 0 || !victims.is_empty() {
            return Some(victims);
        }
        if self.idle.len() < self.by_start.len() {
            return None;
        }
        // The segments of the claim itself are larger than it needs.
        Some(idle().filter(|it| spared.contains(it) || !claim.is_all_of(it)).collect())
    }

    fn start(&mut self, copies: &mut Copies, claim: &Claim<'_>, operation: Operation) -> Room {
        self.is_busy = true;
        copies.transfers.add(claim.chip, operation, claim.task);
        Room::Coming
    }

    /// Notes the end of `Operation::Open`.
    pub(super) fn opened(&mut self, abilities: Option<Abilities>) {
        (self.abilities, self.is_busy) = (abilities, false);
    }

    /// Notes the end of `Operation::Allocate`.
    pub(super) fn allocated(&mut self, range: Range<usize>, has_succeeded: bool) {
        self.is_busy = false;
        if !has_succeeded {
            self.refused_above = Some(self.bytes + range.len() - 1);
            return;
        }
        let inside: SmallVec<[_; 4]> = self.overlapping(&range).collect();
        inside.iter().for_each(|old| self.remove(old));
        self.clock += 1;
        self.by_start
            .insert(range.start, Segment { end: range.end, pins: 0, last_use: self.clock });
        self.idle.insert((self.clock, range.start));
        self.bytes += range.len();
    }
}

impl Claim<'_> {
    /// Whether its hulls cover `segment`.
    fn is_all_of(&self, segment: &Range<usize>) -> bool {
        let inside = self.hulls.iter().filter(|hull| overlaps(hull, segment));
        inside.map(Range::len).sum::<usize>() == segment.len()
    }
}
