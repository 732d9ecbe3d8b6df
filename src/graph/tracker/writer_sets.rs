//! Bytes with several last writers: the members of an [`UpdateSet`].
//!
//! A history has room for one writer, so a set is entered there under a *stand-in*: a [`TaskRef`] that
//! names no node. [`Resolved`] turns each question about a stand-in into one about its members, and
//! whoever would follow a stand-in follows those. Each member follows what the first one had to.
//!
//! A set is *open* until another task uses one of its bytes. Until then, a task with the same access
//! to exactly the same bytes joins it. Any other commuting or reducing argument begins a new set,
//! which follows the earlier users as a writer does.

use std::cell::{Cell, RefCell};
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::followed::{Followed, Follower, MOST_DIRECT};
use super::shapes::ShapeId;
use super::{Depend, Joins, Progress, Source, TaskRef, Tracker};
use crate::call::Access;
use crate::graph::tile::Tile;
use crate::graph::{Membership, UpdateSet};
use crate::limits::MAX_ARGS;

/// Marks the id of a stand-in. The ids of nodes have 62 bits.
const STAND_IN: u64 = 1 << 63;
/// The fewest tasks between two searches for sets that have ended.
const COLLECT_EVERY: usize = 256;

/// What the first member of a set had to follow.
#[derive(Default)]
struct Predecessors {
    writers: Followed,
    /// The stand-in of a set that has written the bytes, if just one has. The members of several are
    /// among `writers`.
    set: Option<TaskRef>,
    readers: Followed,
}

struct WriterSet {
    shared: Arc<UpdateSet>,
    tile: Tile,
    access: u32,
    is_open: Cell<bool>,
    members: RefCell<Followed>,
    /// The length of `members` at which those that have finished are dropped.
    prune_at: usize,
    before: Predecessors,
}

#[derive(Default)]
pub(super) struct WriterSets {
    /// By the id of the stand-in. A set that is missing has ended, and poisons nothing.
    all: FxHashMap<u64, WriterSet>,
    /// The latest set on each tile.
    latest: FxHashMap<Tile, u64>,
    /// The `seq` of the task that has opened the latest set.
    opened_at: u64,
    /// The tasks that may still be added before the next collection.
    credit: usize,
}

/// Answers for stand-ins, and leaves the other tasks to `inner`.
pub(super) struct Resolved<'a, T> {
    sets: Option<&'a WriterSets>,
    /// The `seq` of the task that is being added, or 0.
    current: u64,
    progress: &'a dyn Progress,
    inner: T,
}

impl<'a, T> Resolved<'a, T> {
    fn set(&self, stand_in: TaskRef) -> Option<&'a WriterSet> {
        self.sets?.all.get(&stand_in.id)
    }
}

pub(super) fn is_stand_in(task: TaskRef) -> bool {
    task.id & STAND_IN != 0
}

impl Progress for Resolved<'_, ()> {
    #[inline]
    fn finished(&self, task: TaskRef) -> bool {
        if !is_stand_in(task) {
            return self.progress.finished(task);
        }
        self.set(task).is_none_or(|set| {
            let has_finished = set.members.borrow_mut().have_finished(self.current, self.progress);
            // The tracker may now forget the stand-in, and would not show the next use of its bytes.
            set.is_open.set(set.is_open.get() && !has_finished);
            has_finished
        })
    }

    fn poisoned(&self, task: TaskRef) -> bool {
        let has_poison =
            |set: &WriterSet| set.members.borrow().has_poison(self.current, self.progress);
        if is_stand_in(task) {
            self.set(task).is_some_and(has_poison)
        } else {
            self.progress.poisoned(task)
        }
    }

    fn failed(&self, task: TaskRef) -> bool {
        !is_stand_in(task) && self.progress.failed(task)
    }
}

impl Joins for Resolved<'_, &mut dyn Joins> {
    fn join_readers(&mut self, members: &[TaskRef]) -> Option<TaskRef> {
        self.inner.join_readers(members)
    }

    fn join_writers(&mut self, members: &[Source]) -> Option<TaskRef> {
        if !members.iter().any(|it| is_stand_in(it.task)) {
            return self.inner.join_writers(members);
        }
        let mut tasks: Vec<_> =
            members.iter().copied().filter(|it| !is_stand_in(it.task)).collect();
        for set in members.iter().filter_map(|it| self.set(it.task)) {
            set.is_open.set(false);
            let members = set.members.borrow();
            tasks.extend(members.sources(self.progress));
            // A join would leave out a failure that has come since the caller asked.
            if members.has_poison(self.current, self.progress) {
                return None;
            }
        }
        self.inner.join_writers(&tasks)
    }

    fn is_intact(&mut self, join: TaskRef) -> bool {
        self.inner.is_intact(join)
    }

    fn is_cancelled_by(&mut self, writer: TaskRef) -> bool {
        !is_stand_in(writer) && self.inner.is_cancelled_by(writer)
    }
}

impl WriterSets {
    /// Closes the set of `stand_in`, and makes `follower` wait for its members.
    fn precede(&self, stand_in: TaskRef, follower: &mut Follower<'_>, needs: bool) {
        if let Some(set) = self.all.get(&stand_in.id) {
            set.is_open.set(false);
            set.members.borrow_mut().precede(follower, needs);
        }
    }

    pub(super) fn was_opened_by(&self, task: TaskRef) -> bool {
        self.opened_at == task.seq
    }

    /// Whether the tracker should collect, which drops the sets that have ended.
    #[inline]
    pub(super) fn is_untidy(&self) -> bool {
        self.credit == 0
    }
}

impl Tracker {
    /// Runs `enter` with a view of `progress`, `joins` and `depend` that knows stand-ins.
    #[inline]
    pub(super) fn enter_resolved(
        &mut self,
        task: TaskRef,
        (progress, joins, depend): (&dyn Progress, &mut dyn Joins, &mut impl Depend),
        enter: impl FnOnce(
            &mut Self,
            &Resolved<'_, ()>,
            &mut Resolved<'_, &mut dyn Joins>,
            &mut Deferring<'_>,
        ),
    ) {
        let (mut taken, current) = (self.sets.take(), task.seq);
        let sets = taken.as_deref();
        let mut deferring = Deferring { depend, stand_ins: SmallVec::new() };
        enter(
            self,
            &Resolved { sets, current, progress, inner: () },
            &mut Resolved { sets, current, progress, inner: &mut *joins },
            &mut deferring,
        );
        let Deferring { depend, mut stand_ins } = deferring;
        if let Some(sets) = &mut taken {
            stand_ins.sort_unstable_by_key(|&(set, needs)| (set.id, !needs));
            stand_ins.dedup_by_key(|(set, _)| set.id);
            let follower = &mut Follower { task, progress, joins, depend };
            stand_ins.into_iter().for_each(|(set, needs)| sets.precede(set, follower, needs));
            sets.credit = sets.credit.saturating_sub(1);
        }
        self.sets = taken;
    }

    /// Enters `task` as one that commutes on `shape` or reduces into it. `number` tells its arguments
    /// apart. This comes after its reads, and before its other writes.
    pub(super) fn update(
        &mut self,
        (shape, access, number): (ShapeId, u32, usize),
        task: TaskRef,
        (progress, joins, depend): (&dyn Progress, &mut dyn Joins, &mut dyn Depend),
    ) -> Membership {
        let tile = self.shapes.open(shape).0;
        let is_joinable =
            |set: &WriterSet| set.is_open.get() && set.access == access && !set.shared.is_closed();
        let latest = self.sets.as_ref().and_then(|sets| {
            sets.latest.get(&tile).copied().filter(|id| sets.all.get(id).is_some_and(is_joinable))
        });
        let id = latest.unwrap_or_else(|| {
            let id = STAND_IN + task.seq * MAX_ARGS as u64 + number as u64;
            self.open_set(TaskRef { id, seq: task.seq }, (shape, access), progress, joins);
            id
        });
        let sets = self.sets.as_mut().expect("it has a set");
        let follower = &mut Follower { task, progress, joins, depend };
        if let Some(earlier) = sets.all[&id].before.set {
            sets.precede(earlier, follower, true);
        }
        let set = sets.all.get_mut(&id).expect("it is open");
        set.before.writers.precede(follower, true);
        set.before.readers.precede(follower, false);
        let members = set.members.get_mut();
        let previous =
            members.tasks.last().filter(|_| access != Access::Commute as u32).map(|it| it.id);
        if members.latest != task.seq {
            members.push(task);
        }
        if members.tasks.len() >= set.prune_at {
            members.prune(task.seq, progress);
            set.prune_at = 2 * members.tasks.len().max(MOST_DIRECT);
        }
        Membership::new(set.shared.clone(), previous)
    }

    /// Makes `stand_in` the writer of `shape`.
    fn open_set(
        &mut self,
        stand_in: TaskRef,
        (shape, access): (ShapeId, u32),
        progress: &dyn Progress,
        joins: &mut dyn Joins,
    ) {
        let (tile, mut writers, mut readers) = (self.shapes.open(shape).0, Vec::new(), Vec::new());
        self.entered_writers(tile, |task| writers.push(task));
        self.entered_users(tile, |task| readers.push(task));
        let credit = self.pieces.load().max(COLLECT_EVERY);
        let sets =
            self.sets.get_or_insert_with(|| Box::new(WriterSets { credit, ..Default::default() }));
        for list in [&mut writers, &mut readers] {
            list.sort_unstable_by_key(|task| task.id);
            list.dedup();
        }
        // Whoever has replaced a set as the writer follows it.
        readers.retain(|it| {
            !is_stand_in(*it) && writers.binary_search_by_key(&it.id, |it| it.id).is_err()
        });
        let mut before = Predecessors::default();
        let earlier = writers.split_off(writers.partition_point(|&it| !is_stand_in(it)));
        for set in earlier.iter().filter_map(|it| sets.all.get(&it.id)) {
            set.is_open.set(false);
            if earlier.len() > 1 {
                writers.extend(&set.members.borrow().tasks);
            }
        }
        before.set = earlier.first().copied().filter(|_| earlier.len() == 1);
        writers.into_iter().for_each(|task| before.writers.push(task));
        readers.into_iter().for_each(|task| before.readers.push(task));

        // Of two overlapping writers with one `seq`, the tracker cannot tell which came last.
        let is_open = Cell::new(earlier.iter().all(|it| it.seq != stand_in.seq));
        let (shared, members) = Default::default();
        let set =
            WriterSet { shared, tile, access, is_open, members, prune_at: MOST_DIRECT, before };
        // `before` has all that the write would give.
        self.enter_resolved(
            stand_in,
            (progress, joins, &mut |_, _| ()),
            |this, progress, joins, _| {
                this.write(shape, stand_in, false, progress, joins, &mut |_, _| ());
            },
        );
        let sets = self.sets.as_mut().expect("it was made above");
        sets.all.insert(stand_in.id, set);
        sets.latest.insert(tile, stand_in.id);
        sets.opened_at = stand_in.seq;
    }

    /// Gives `task`, or its members if it is a stand-in.
    pub(super) fn expand(&self, task: TaskRef, each: &mut impl FnMut(TaskRef)) {
        match self.sets.as_ref().and_then(|sets| sets.all.get(&task.id)) {
            Some(set) => set.members.borrow().tasks.iter().copied().for_each(each),
            None if is_stand_in(task) => {}
            None => each(task),
        }
    }

    /// Lets no task join the sets that have bytes in `tile`.
    pub(super) fn close_sets(&self, tile: Tile) {
        let Some(sets) = &self.sets else { return };
        self.entered_writers(tile, |it| {
            _ = sets.all.get(&it.id).inspect(|set| set.is_open.set(false))
        });
    }

    /// Drops the sets that have ended, and has `collect` drop the pieces. Once no set is left, no piece
    /// has a stand-in, and tasks take the direct path again.
    pub(super) fn collect_with_sets(
        &mut self,
        progress: &dyn Progress,
        collect: impl FnOnce(&mut Self, &Resolved<'_, ()>),
    ) {
        let mut taken = self.sets.take();
        if let Some(WriterSets { all, latest, .. }) = taken.as_deref_mut() {
            all.retain(|_, set| {
                let members = set.members.get_mut();
                !members.have_finished(0, progress) || members.has_poison(0, progress)
            });
            all.shrink_to(2 * all.len());
            let open = all.iter().filter(|(_, set)| set.is_open.get());
            *latest = open.map(|(&id, set)| (set.tile, id)).collect();
        }
        collect(self, &Resolved { sets: taken.as_deref(), current: 0, progress, inner: () });
        self.sets = taken.filter(|sets| !sets.all.is_empty());
        if let Some(sets) = &mut self.sets {
            sets.credit = (self.pieces.load() + sets.all.len()).max(COLLECT_EVERY);
        }
    }
}

/// Passes tasks on to `depend`, and keeps stand-ins for later.
pub(super) struct Deferring<'a> {
    depend: &'a mut dyn Depend,
    stand_ins: SmallVec<[(TaskRef, bool); 2]>,
}

impl Depend for Deferring<'_> {
    #[inline]
    fn on(&mut self, task: TaskRef, needs: bool) {
        if is_stand_in(task) {
            self.stand_ins.push((task, needs))
        } else {
            self.depend.on(task, needs)
        }
    }
}
