//! Launches whose buffers overlap each other, or the graph's fixed bytes.
//!
//! The edges of a plan hold only if its arguments are apart. So such a launch runs a *variant* of the
//! plan, in which each set of overlapping arguments has become one.

use std::ops::Range;

use smallvec::SmallVec;

use super::plan::{Bindings, Plan};
use super::recording::Recording;
use super::splice::recheck_overlaps;
use crate::Result;
use crate::call::{Access, Arg};

/// Where an argument of a plan lies in a variant.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// In the variant's argument with this index, at this offset.
    Within(usize, usize),
    /// At this address, among the fixed bytes.
    Fixed(usize),
}

/// The bytes that some overlapping arguments cover together, and those arguments with their indices.
type OverlappingSet = (Range<usize>, Vec<(usize, Arg)>);

/// How the buffers of a launch overlap. Launches for which it is equal can share a variant.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Aliasing {
    places: Vec<Place>,
    /// The size of each argument of the variant.
    sizes: Vec<usize>,
}

impl Aliasing {
    /// `None` if no overlap involves a written buffer. Otherwise also the addresses that the variant
    /// is to be given.
    pub(crate) fn of(plan: &Plan, bindings: &Bindings) -> Option<(Self, Vec<usize>)> {
        let mut sorted: SmallVec<[_; 8]> = plan.bound_arguments(bindings).enumerate().collect();
        sorted.sort_unstable_by_key(|(_, arg)| arg.ptr.addr());
        let (mut end, mut written_end) = (0, 0);
        let is_aliased = sorted.iter().filter(|(_, arg)| arg.bytes != 0).any(|(_, arg)| {
            let start = arg.ptr.addr();
            let overlaps = start < if arg.writes() { end } else { written_end };
            end = end.max(start + arg.bytes);
            written_end = if arg.writes() { end } else { written_end };
            overlaps || plan.conflicts_with_fixed(arg)
        });
        is_aliased.then(|| Self::merge(plan, &sorted))
    }

    #[cold]
    fn merge(plan: &Plan, sorted: &[(usize, Arg)]) -> (Self, Vec<usize>) {
        let mut sets: Vec<OverlappingSet> = Vec::new();
        for &(index, arg) in sorted.iter().filter(|(_, arg)| arg.bytes != 0) {
            let bytes = arg.ptr.addr()..arg.ptr.addr() + arg.bytes;
            match sets.last_mut().filter(|(all, _)| bytes.start < all.end) {
                Some((all, members)) => {
                    all.end = all.end.max(bytes.end);
                    members.push((index, arg));
                }
                None => sets.push((bytes, vec![(index, arg)])),
            }
        }
        // Not by address, which would make more variants.
        sets.sort_by_key(|(_, members)| members.iter().map(|&(index, _)| index).min());
        let mut aliasing = Self { places: vec![Place::Fixed(0); sorted.len()], sizes: Vec::new() };
        let mut addresses = Vec::new();
        for (all, members) in sets {
            let is_fixed = members.iter().any(|(_, arg)| plan.conflicts_with_fixed(arg));
            for (index, arg) in members {
                aliasing.places[index] = match is_fixed {
                    true => Place::Fixed(arg.ptr.addr()),
                    false => Place::Within(addresses.len(), arg.ptr.addr() - all.start),
                };
            }
            if !is_fixed {
                aliasing.sizes.push(all.len());
                addresses.push(all.start);
            }
        }
        (aliasing, addresses)
    }

    /// The variant of `plan`. Its tasks have the same ids.
    pub(crate) fn variant(&self, plan: &Plan) -> Result<Plan> {
        let formal = |&bytes| Arg::new(std::ptr::null_mut(), bytes, Access::InOut);
        let formals: Vec<_> = self.sizes.iter().map(formal).collect();
        let mut recording = Recording::new(&formals, plan.visibility().clone())?;
        let addresses = self.places.iter().map(|&place| match place {
            Place::Within(index, offset) => recording.argument(index) + offset,
            Place::Fixed(address) => address,
        });
        let bindings = Bindings { addresses: addresses.collect(), ..Bindings::default() };
        recording.splice(plan, &bindings, &recheck_overlaps)?;
        recording.finish()
    }
}
