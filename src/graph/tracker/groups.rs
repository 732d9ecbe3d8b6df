//! Neighbouring pieces that are often read together, as a segment tree.
//!
//! A task that reads all of a group is listed once, as a reader of the group, and follows one join
//! node that stands for the group's unfinished writers. Any range is a logarithmic number of groups
//! and pieces, so neither the time of a submit nor its edges grow with the pieces that it reads.
//!
//! A task that writes part of a group follows the readers of each group on its way down. They stay
//! listed there, since they have read the other bytes too.

use smallvec::{SmallVec, smallvec};

use super::history::History;
use super::{Depend, Joins, MOST_CAUSES, Progress, Source, SourceKind, TaskRef, Threshold};
use crate::graph::tile::Tile;

/// How many parts of one level make a group of the next.
const FAN_OUT: Threshold = Threshold::new(8, 2);
/// The most levels, which bounds the recursion.
const LEVELS: u8 = 20;
/// With more parts than this left over, smaller and irregular groups are made too.
const MOST_LOOSE: Threshold = Threshold::new(128, 8);
/// A group gets a join at this read since its last write. A single reader gains nothing by one.
const READS_BEFORE_JOIN: usize = 2;
/// A topmost group is dissolved after this many uses in a row that it has not made cheaper.
const CREDIT: u8 = 4;

type Sources = SmallVec<[Source; 8]>;

/// One task's use of some bytes.
pub(super) struct Visit<'a> {
    pub task: TaskRef,
    pub progress: &'a dyn Progress,
    joins: &'a mut dyn Joins,
    depend: &'a mut dyn Depend,
    /// What has been allocated meanwhile, in units of load.
    pub load: usize,
    /// How many failed writers the task has been given that cancel it.
    causes: usize,
}

impl<'a> Visit<'a> {
    pub fn new(
        task: TaskRef,
        progress: &'a dyn Progress,
        joins: &'a mut dyn Joins,
        depend: &'a mut dyn Depend,
    ) -> Self {
        Self { task, progress, joins, depend, load: 0, causes: 0 }
    }

    pub fn read(&mut self, history: &mut History) {
        let depend = &mut |task, needs| self.depend.on(task, needs);
        history.read(self.task, self.progress, &mut self.load, depend);
    }

    pub fn write(&mut self, history: &mut History, also_reads: bool) {
        history.write(self.task, also_reads, &mut |task, needs| self.depend.on(task, needs));
    }

    /// Makes the task follow `other`, unless that is the task itself.
    #[inline]
    pub fn follow(&mut self, other: TaskRef, needs: bool) {
        if other != self.task {
            self.depend.on(other, needs);
        }
    }

    /// Shortens a list of readers that is about to be copied or followed again.
    pub fn condense(&mut self, history: &mut History) {
        history.condense(self.task, self.progress, self.joins);
    }

    /// `None` if `writer` has finished.
    fn kind_of(&self, writer: TaskRef) -> Option<SourceKind> {
        let kind =
            || if self.progress.failed(writer) { SourceKind::Failed } else { SourceKind::Task };
        (!self.progress.finished(writer)).then(kind)
    }

    /// Gives the task a `writer` if it is poisoned. True if so.
    fn inherit(&mut self, writer: TaskRef) -> bool {
        let is_poisoned = self.progress.poisoned(writer);
        if is_poisoned {
            self.depend.on(writer, true);
            self.causes += usize::from(self.joins.is_cancelled_by(writer));
        }
        is_poisoned
    }
}

/// What a task does with the bytes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Use {
    Read,
    Write { also_reads: bool },
}

/// A piece or a group. The history of a group has no writer, and the readers of all its bytes.
pub(super) struct Part {
    pub tile: Tile,
    pub history: History,
    pub group: Option<Box<Group>>,
}

/// The last writers of a group's bytes.
#[derive(Clone, Copy)]
struct Summary {
    /// It ends after all those that were unfinished.
    pending: Option<Source>,
    /// Whether one of them may be poisoned.
    has_failed: bool,
}

pub(super) struct Group {
    /// They partition its bytes.
    parts: Vec<Part>,
    /// Above that of each part. A piece has level 0.
    level: u8,
    /// When cuts have made more parts than this, it is split.
    capacity: usize,
    credit: u8,
    /// The reads of all its bytes since one of them was written, up to `READS_BEFORE_JOIN`.
    reads: usize,
    summary: Option<Summary>,
    /// Of its parts, at any depth.
    strides: Strides,
}

/// The strides of some tiles.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Strides {
    None,
    One(usize),
    Several,
}

impl Strides {
    fn of(tile: &Tile) -> Self {
        match *tile.dims {
            [] => Self::None,
            [dim] => Self::One(dim.stride),
            _ => Self::Several,
        }
    }

    fn and(self, other: Self) -> Self {
        match (self, other) {
            (Self::None, only) | (only, Self::None) => only,
            _ if self == other => self,
            _ => Self::Several,
        }
    }
}

impl Part {
    fn level(&self) -> u8 {
        self.group.as_ref().map_or(0, |group| group.level)
    }

    fn of(tile: Tile, parts: Vec<Part>) -> Self {
        let level = 1 + parts.iter().map(Part::level).max().unwrap_or(0);
        let capacity = (parts.len() + FAN_OUT.get()).max(parts.len() * 3 / 2);
        let strides = parts.iter().fold(Strides::None, |all, part| {
            let inner = part.group.as_ref().map_or(Strides::None, |group| group.strides);
            all.and(Strides::of(&part.tile)).and(inner)
        });
        let group =
            Group { parts, level, capacity, credit: CREDIT, reads: 0, summary: None, strides };
        Self { tile, history: History::default(), group: Some(Box::new(group)) }
    }

    /// The smaller parts that take the place of one that straddles the edge of `by`.
    fn split(mut self, by: &Tile, visit: &mut Visit<'_>) -> Vec<Part> {
        visit.condense(&mut self.history);
        let mut parts = Vec::new();
        match self.group {
            Some(group) => {
                // As in a B-tree: groups of the same level and of about equal length.
                let (level, count) = (group.level, group.parts.len());
                let each = count.div_ceil((count / FAN_OUT.get()).max(2));
                parts = group.dissolve(&self.history);
                parts.sort_unstable_by_key(|part| part.tile.start);
                parts = group_runs(parts, level - 1, true, |len, _| len == each);
            }
            None => self.tile.cut(by, &mut |tile, _| {
                parts.push(Part { tile, history: self.history.clone(), group: None });
            }),
        }
        visit.load += parts.len();
        parts
    }
}

impl Group {
    /// Enters the task as a user of all of the group, whose own history is `history`. What a write
    /// leaves is that history alone: the caller then drops the group.
    pub fn use_all(&mut self, history: &mut History, how: Use, visit: &mut Visit<'_>) {
        match how {
            Use::Read => {
                let mut pending = Sources::new();
                self.find_writers(false, &mut pending, visit);
                for Source { task, kind } in pending {
                    visit.depend.on(task, kind != SourceKind::Failed);
                }
                visit.read(history);
                self.credit = CREDIT;
            }
            Use::Write { also_reads } => {
                visit.write(history, false);
                for part in &mut self.parts {
                    match &mut part.group {
                        Some(group) => group.use_all(&mut part.history, how, visit),
                        None => visit.write(&mut part.history, also_reads),
                    }
                }
            }
        }
    }

    /// Enters the task as a user of the bytes in `tile`, which are only some of the group's. True if
    /// it has read all of a group inside.
    pub fn use_some(
        &mut self,
        history: &mut History,
        tile: &Tile,
        how: Use,
        visit: &mut Visit<'_>,
    ) -> bool {
        if how != Use::Read {
            visit.condense(history);
            history.users().for_each(|reader| visit.follow(reader, false));
            (self.reads, self.summary) = (0, None);
        }
        self.strides = self.strides.and(Strides::of(tile));
        let (mut at, mut was_of_use) = (0, false);
        while let Some(part) = self.parts.get_mut(at) {
            if !part.tile.overlaps(tile) {
                at += 1;
                continue;
            }
            let is_inside = tile.contains(&part.tile);
            match (&mut part.group, how) {
                (None, Use::Read) if is_inside => visit.read(&mut part.history),
                (None, Use::Write { also_reads }) if is_inside => {
                    visit.write(&mut part.history, also_reads)
                }
                (Some(group), _) if is_inside => {
                    group.use_all(&mut part.history, how, visit);
                    was_of_use |= how == Use::Read;
                    part.group.take_if(|_| how != Use::Read);
                }
                (Some(group), _) if group.parts.len() <= group.capacity => {
                    was_of_use |= group.use_some(&mut part.history, tile, how, visit);
                }
                _ => {
                    let smaller = self.parts.swap_remove(at).split(tile, visit);
                    self.parts.extend(smaller);
                    continue;
                }
            }
            at += 1;
        }
        self.credit = if was_of_use { CREDIT } else { self.credit.saturating_sub(1) };
        was_of_use
    }

    /// Adds to `pending` what a reader of all its bytes has to wait for, and gives the task the
    /// poisoned writers. True if there may be any. It summarises them if that `is_due`.
    fn find_writers(&mut self, is_due: bool, pending: &mut Sources, visit: &mut Visit<'_>) -> bool {
        let is_current = |source: Source| match source.kind {
            SourceKind::Join => visit.joins.is_intact(source.task),
            kind => visit.kind_of(source.task) == Some(kind),
        };
        self.summary = self.summary.filter(|it| it.pending.is_none_or(is_current));
        if let Some(summary) = self.summary {
            pending.extend(summary.pending);
            return self.find_failed(visit);
        }
        self.reads = READS_BEFORE_JOIN.min(self.reads + 1);
        let is_due = is_due || self.reads == READS_BEFORE_JOIN;
        let (first, mut has_failed) = (pending.len(), false);
        for part in &mut self.parts {
            match (&mut part.group, part.history.writer()) {
                (Some(group), _) => has_failed |= group.find_writers(is_due, pending, visit),
                (None, Some(task)) if is_due => {
                    pending.extend(visit.kind_of(task).map(|kind| Source { task, kind }));
                    has_failed |= visit.inherit(task);
                }
                (None, Some(task)) => pending.push(Source { task, kind: SourceKind::Task }),
                (None, None) => {}
            }
        }
        if is_due {
            let mut members: Sources = pending.drain(first..).collect();
            members.sort_unstable_by_key(|member| member.task.id);
            members.dedup();
            if members.len() > 1
                && let Some(task) = visit.joins.join_writers(&members)
            {
                members = smallvec![Source { task, kind: SourceKind::Join }];
            }
            if members.len() <= 1 {
                self.summary = Some(Summary { pending: members.first().copied(), has_failed });
            }
            pending.append(&mut members);
        }
        has_failed
    }

    /// Gives the task the poisoned writers that a summary leaves out. True if there may be any.
    fn find_failed(&mut self, visit: &mut Visit<'_>) -> bool {
        if self.summary.is_some_and(|summary| !summary.has_failed) {
            return false;
        }
        let mut has_failed = false;
        for part in &mut self.parts {
            if visit.causes >= MOST_CAUSES {
                return true;
            }
            has_failed |= match (&mut part.group, part.history.writer()) {
                (Some(group), _) => group.find_failed(visit),
                (_, writer) => writer.is_some_and(|writer| visit.inherit(writer)),
            };
        }
        self.summary.iter_mut().for_each(|summary| summary.has_failed = has_failed);
        has_failed
    }

    /// Whether a topmost group should be dissolved before another task uses some of it.
    pub fn is_worn(&self) -> bool {
        self.credit == 0 || self.parts.len() > self.capacity
    }

    /// Its parts, which take over the readers in its `history`.
    pub fn dissolve(mut self, history: &History) -> Vec<Part> {
        self.parts.iter_mut().for_each(|part| part.history.inherit_readers(history));
        self.parts
    }

    /// Gives the history of each part, at any depth, that has bytes in `tile`.
    pub fn histories(&self, tile: &Tile, each: &mut dyn FnMut(&Tile, &History)) {
        for part in self.parts.iter().filter(|part| part.tile.overlaps(tile)) {
            each(&part.tile, &part.history);
            part.group.iter().for_each(|group| group.histories(tile, each));
        }
    }

    pub fn histories_mut(&mut self, tile: &Tile, each: &mut dyn FnMut(&Tile, &mut History)) {
        for part in self.parts.iter_mut().filter(|part| part.tile.overlaps(tile)) {
            each(&part.tile, &mut part.history);
            part.group.iter_mut().for_each(|group| group.histories_mut(tile, each));
        }
    }

    /// Whether `tile` cuts each part cheaply, at any depth.
    pub fn is_cut_cheaply_by(&self, tile: &Tile) -> bool {
        let mut parts = self.parts.iter().filter(|part| part.tile.overlaps(tile));
        self.strides.and(Strides::of(tile)) != Strides::Several
            || parts.all(|part| {
                let is_cheap =
                    |group: &Group| tile.contains(&part.tile) || group.is_cut_cheaply_by(tile);
                part.tile.is_cut_cheaply_by(tile) && part.group.as_deref().is_none_or(is_cheap)
            })
    }

    /// Whether its parts order and cancel nothing any more. It drops the groups of which that holds
    /// as far as it looks, so that looking again is quick.
    pub fn is_spent(&mut self, current: TaskRef, progress: &dyn Progress) -> bool {
        self.parts.iter_mut().all(|part| {
            part.group.take_if(|group| group.is_spent(current, progress));
            part.group.is_none() && part.history.is_spent(current, progress)
        })
    }

    /// Drops the users that no longer order or cancel anything. Gives its load, or `None` if no
    /// user is left.
    pub fn prune(&mut self, progress: &impl Progress) -> Option<usize> {
        let (mut load, mut is_used) = (1, false);
        for part in &mut self.parts {
            let inner = part.group.as_mut().and_then(|group| group.prune(progress));
            part.group.take_if(|_| inner.is_none());
            part.history.prune(None, progress);
            part.history.shrink();
            load += 1 + part.history.load() + inner.unwrap_or(0);
            is_used |= inner.is_some() || !part.history.is_empty();
        }
        is_used.then_some(load)
    }
}

/// Groups neighbours among `parts`. `union` is their tile, if they are known to form one.
pub(super) fn gather(union: Option<Tile>, mut parts: Vec<Part>) -> Vec<Part> {
    let fan_out = FAN_OUT.get();
    // A group has several parts of the level below its own, which keeps the tree balanced.
    let is_full = |len, peers| peers == fan_out || peers >= 2 && len >= fan_out + fan_out / 2;
    parts.sort_unstable_by_key(|part| part.tile.start);
    loop {
        let mut level = 0;
        while level < LEVELS && parts.iter().any(|part| part.level() >= level) {
            parts = group_runs(parts, level, false, is_full);
            level += 1;
        }
        let before = parts.len();
        if before > MOST_LOOSE.get() {
            // The blocks of one row of a matrix have to become one tile before rows can be stacked.
            parts = group_runs(parts, LEVELS - 1, true, |_, _| false);
        }
        if parts.len() == before {
            break;
        }
    }
    // No geometry is needed to help those who read this very tile again.
    let is_irregular = parts.len() > MOST_LOOSE.get() && parts.iter().all(|it| it.level() < LEVELS);
    match union.filter(|_| is_irregular) {
        Some(tile) => vec![Part::of(tile, parts)],
        None => parts,
    }
}

/// Makes groups of runs of the sorted `parts`. A run forms a tile, and has no part above `level`. It
/// becomes a group when it `is_full`, given its length and how many of it have that very level; or
/// when it cannot go on, if `takes_rest`.
fn group_runs(
    parts: Vec<Part>,
    level: u8,
    takes_rest: bool,
    is_full: impl Fn(usize, usize) -> bool,
) -> Vec<Part> {
    let extended = |union: Option<Tile>, next: &Part| {
        union.filter(|_| next.level() <= level)?.followed_by(&next.tile)
    };
    let mut done = Vec::with_capacity(parts.len());
    // The run is `done[first..]`.
    let (mut first, mut union, mut peers) = (0, None, 0);
    let mut parts = parts.into_iter().peekable();
    while let Some(part) = parts.next() {
        union = extended(union, &part).or_else(|| {
            (first, peers) = (done.len(), 0);
            (part.level() <= level).then_some(part.tile)
        });
        peers += usize::from(part.level() == level);
        done.push(part);
        let len = done.len() - first;
        let is_rest = takes_rest && parts.peek().is_none_or(|next| extended(union, next).is_none());
        let is_complete = len > 1 && (is_full(len, peers) || is_rest);
        if let Some(tile) = union.take_if(|_| is_complete) {
            let run = done.split_off(first);
            done.push(Part::of(tile, run));
        }
    }
    done
}
