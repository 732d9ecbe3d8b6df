//! The edges that update sets add to the wait graph. A task that has a turn holds up the other members
//! of its set, and a reducing task holds up the end of the next one.

use std::cell::OnceCell;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::graph::{MemberPhase, Table, Turn, UpdateSet};

#[derive(Default)]
struct Members {
    /// Those that cannot end without a turn, their own or that of a node that combines.
    by_set: FxHashMap<*const UpdateSet, Vec<u64>>,
    /// By the member whose end they wait for.
    by_previous: FxHashMap<u64, Vec<u64>>,
}

/// It looks at all unfinished nodes, but only once it has been asked about a member.
pub(super) struct Rivals<'a> {
    table: &'a Table,
    members: OnceCell<Members>,
}

impl<'a> Rivals<'a> {
    pub(super) fn new(table: &'a Table) -> Self {
        Self { table, members: OnceCell::new() }
    }

    /// Adds the tasks that `id` holds up through its sets to `next`.
    pub(super) fn add_held_up_by(&self, id: u64, next: &mut impl Extend<u64>) {
        let Some(node) = self.table.lock(id).filter(|it| it.node().options().is_in_set) else {
            return;
        };
        let all = node.memberships.iter().flat_map(|it| &it.all);
        let taken = all.filter(|it| !matches!(it.turn, Turn::None)).map(|it| Arc::as_ptr(&it.set));
        let taken: Vec<_> = taken.collect();
        drop(node);
        let Members { by_set, by_previous } = self.members.get_or_init(|| self.find_members());
        let rivals = taken.iter().filter_map(|set| by_set.get(set));
        next.extend(rivals.chain(by_previous.get(&id)).flatten().copied().filter(|&it| it != id));
    }

    fn find_members(&self) -> Members {
        let mut members = Members::default();
        for node in self.table.unfinished().filter_map(|id| self.table.lock(id)) {
            let Some(memberships) = &node.memberships else { continue };
            for it in &memberships.all {
                let id = node.node().id();
                if memberships.phase != MemberPhase::Combined {
                    members.by_set.entry(Arc::as_ptr(&it.set)).or_default().push(id);
                }
                it.previous
                    .inspect(|&previous| members.by_previous.entry(previous).or_default().push(id));
            }
        }
        members
    }
}
