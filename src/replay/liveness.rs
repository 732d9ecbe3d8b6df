//! Lays out the temporaries of a block so that they share memory where their lifetimes allow.
//!
//! A temporary takes over the *region* of an earlier one only if the graph's edges already put every
//! user of the earlier one before every user of its own. Reuse therefore adds no edge, and costs no
//! parallelism.

use std::collections::BTreeSet;

use rustc_hash::FxHashSet;

use super::block::Block;
use crate::memory::GRAIN;

/// A search for the ancestors of a node gives up after this many edges, which keeps the time linear
/// in the graph. The regions that it has not reached are then not reused by that node.
const SEARCH_EDGES: usize = 2048;

/// A temporary's size, and the numbers of the nodes that use it, rising.
#[derive(Default)]
pub(super) struct Lifetime {
    pub(super) bytes: usize,
    pub(super) users: Vec<u32>,
}

impl Lifetime {
    fn is_used_by(&self, number: u32) -> bool {
        self.users.binary_search(&number).is_ok()
    }

    /// The users that follow no other user directly. Every other one has one of these before it.
    fn first_users(&self, block: &Block) -> impl Iterator<Item = u32> {
        self.users.iter().copied().filter(|&user| {
            !block.nodes[user as usize].before.iter().any(|&(earlier, _)| self.is_used_by(earlier))
        })
    }

    /// The users that no other user follows directly, rising.
    fn last_users(&self, block: &Block) -> Vec<u32> {
        let edges = self.users.iter().flat_map(|&user| &block.nodes[user as usize].before);
        let followed: FxHashSet<_> = edges.map(|&(earlier, _)| earlier).collect();
        self.users.iter().copied().filter(|user| !followed.contains(user)).collect()
    }
}

/// Memory that temporaries use one after another.
struct Region {
    bytes: usize,
    /// Those of its latest temporary.
    last_users: Vec<u32>,
}

struct Planner<'a> {
    block: &'a Block,
    regions: Vec<Region>,
    /// The index of each region, after the first of its `last_users`.
    by_user: BTreeSet<(u32, usize)>,
    /// For each node, the latest search that has reached it.
    reached: Vec<u64>,
    search: u64,
}

impl Planner<'_> {
    /// Marks ancestors of `node` in `reached`, the nearest first, and gives them.
    fn search_from(&mut self, node: u32) -> Vec<u32> {
        let oldest = self.by_user.first().map_or(node, |&(user, _)| user);
        let (mut found, mut next, mut budget) = (vec![node], 0, SEARCH_EDGES);
        self.search += 1;
        while let Some(&later) = found.get(next).filter(|_| budget != 0) {
            let before = self.block.nodes[later as usize].before.iter().rev();
            for &(earlier, _) in before.take_while(|edge| edge.0 >= oldest).take(budget) {
                budget -= 1;
                let mark = &mut self.reached[earlier as usize];
                if std::mem::replace(mark, self.search) != self.search {
                    found.push(earlier);
                }
            }
            next += 1;
        }
        found
    }

    /// Whether the latest search has reached all users of `region`.
    fn is_free(&self, region: usize) -> bool {
        let users = &self.regions[region].last_users;
        users.iter().all(|&user| self.reached[user as usize] == self.search)
    }

    /// The regions that all users of `temporary` find free.
    fn free_regions(&mut self, temporary: &Lifetime) -> Vec<usize> {
        let mut first_users = temporary.first_users(self.block);
        let ancestors = self.search_from(first_users.next().expect("it has a user"));
        let left_by = |&user| self.by_user.range((user, 0)..=(user, usize::MAX)).map(|it| it.1);
        let mut free: Vec<_> = ancestors.iter().flat_map(left_by).take(SEARCH_EDGES).collect();
        free.retain(|&region| self.is_free(region));
        while let Some(user) = first_users.next().filter(|_| !free.is_empty()) {
            self.search_from(user);
            free.retain(|&region| self.is_free(region));
        }
        free
    }

    /// Gives `temporary` the smallest free region that holds it. Failing that, the largest one grows.
    fn place(&mut self, temporary: &Lifetime) -> usize {
        let bytes = temporary.bytes.next_multiple_of(GRAIN);
        let free = self.free_regions(temporary).into_iter();
        let best = free.min_by_key(|&region| {
            let size = self.regions[region].bytes;
            (size < bytes, size.abs_diff(bytes))
        });
        let index = best.unwrap_or_else(|| {
            self.regions.push(Region { bytes, last_users: Vec::new() });
            self.regions.len() - 1
        });
        let region = &mut self.regions[index];
        region.last_users.first().map(|&user| self.by_user.remove(&(user, index)));
        region.bytes = region.bytes.max(bytes);
        region.last_users = temporary.last_users(self.block);
        self.by_user.insert((region.last_users[0], index));
        index
    }
}

/// The offset of each of the `temporaries` of `block`, and the bytes that they take together.
pub(super) fn lay_out(block: &Block, temporaries: &[Lifetime]) -> (Vec<usize>, usize) {
    let mut used: Vec<_> =
        (0..temporaries.len()).filter(|&at| !temporaries[at].users.is_empty()).collect();
    used.sort_by_key(|&at| temporaries[at].users[0]);
    let reached = vec![0; block.nodes.len()];
    let mut planner =
        Planner { block, regions: Vec::new(), by_user: BTreeSet::new(), reached, search: 0 };
    let placed: Vec<_> = used.iter().map(|&at| planner.place(&temporaries[at])).collect();

    let (mut starts, mut total) = (Vec::new(), 0);
    for region in &planner.regions {
        starts.push(total);
        total += region.bytes;
    }
    let mut offsets = vec![0; temporaries.len()];
    used.iter().zip(placed).for_each(|(&at, region)| offsets[at] = starts[region]);
    (offsets, total)
}
