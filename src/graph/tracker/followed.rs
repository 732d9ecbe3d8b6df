//! A list of tasks that many others follow, directly or through a join.

use super::{Depend, Joins, MOST_CAUSES, Progress, Source, SourceKind, TaskRef};

/// A longer list of tasks is followed through a join.
pub(super) const MOST_DIRECT: usize = 8;

/// The task that is being added, and whom it tells of its predecessors.
pub(super) struct Follower<'a> {
    pub(super) task: TaskRef,
    pub(super) progress: &'a dyn Progress,
    pub(super) joins: &'a mut dyn Joins,
    pub(super) depend: &'a mut dyn Depend,
}

/// Tasks that many others follow.
#[derive(Default)]
pub(super) struct Followed {
    pub(super) tasks: Vec<TaskRef>,
    /// How many of them, from the first, have finished.
    finished: usize,
    /// The highest `seq` among them.
    pub(super) latest: u64,
    /// A join that only orders, and one that passes on failures.
    pub(super) order_join: Option<TaskRef>,
    pub(super) output_join: Option<TaskRef>,
    /// Those that had failed when `output_join` was made, and so do not reach a follower through it.
    failed: Vec<TaskRef>,
}

impl Followed {
    pub(super) fn push(&mut self, task: TaskRef) {
        self.tasks.push(task);
        self.latest = self.latest.max(task.seq);
    }

    /// Drops those that order and cancel nothing any more. `current` is the `seq` of a task that
    /// cannot be asked about yet.
    pub(super) fn prune(&mut self, current: u64, progress: &dyn Progress) {
        self.tasks.retain(|&it| it.seq == current || progress.matters(it));
        self.finished = 0;
    }

    pub(super) fn have_finished(&mut self, current: u64, progress: &dyn Progress) -> bool {
        let (before, rest) = (self.finished, self.tasks[self.finished..].iter());
        self.finished += rest.take_while(|it| it.seq != current && progress.finished(**it)).count();
        if self.finished == self.tasks.len() && self.finished != before {
            self.prune(current, progress);
            self.finished = self.tasks.len();
        }
        self.finished == self.tasks.len()
    }

    pub(super) fn has_poison(&self, current: u64, progress: &dyn Progress) -> bool {
        self.tasks.iter().any(|&it| it.seq != current && progress.poisoned(it))
    }

    /// The unfinished ones, as members of a join.
    pub(super) fn sources<'a>(
        &'a self,
        progress: &'a dyn Progress,
    ) -> impl Iterator<Item = Source> {
        self.tasks.iter().filter(|&&task| !progress.finished(task)).map(|&task| {
            let kind = if progress.failed(task) { SourceKind::Failed } else { SourceKind::Task };
            Source { task, kind }
        })
    }

    /// Makes `follower` wait for them all. If it `needs` them, their failures cancel it.
    pub(super) fn precede(&mut self, follower: &mut Follower<'_>, needs: bool) {
        let may_join = self.tasks.len() > MOST_DIRECT && self.latest != follower.task.seq;
        let Some(join) = may_join.then(|| self.join(follower, needs)).flatten() else {
            let others = self.tasks.iter().filter(|it| it.seq != follower.task.seq);
            return others.for_each(|&task| follower.depend.on(task, needs));
        };
        follower.depend.on(join, needs);
        let mut causes = 0;
        for &task in self.failed.iter().filter(|&&it| needs && follower.progress.poisoned(it)) {
            follower.depend.on(task, true);
            causes += usize::from(follower.joins.is_cancelled_by(task));
            if causes == MOST_CAUSES {
                break;
            }
        }
    }

    fn join(&mut self, follower: &mut Follower<'_>, needs: bool) -> Option<TaskRef> {
        let Follower { task, progress, ref mut joins, .. } = *follower;
        let known = match needs {
            true => self.output_join.filter(|&join| joins.is_intact(join)),
            false => self.order_join,
        };
        if known.is_some() {
            return known;
        }
        self.prune(task.seq, progress);
        if self.tasks.len() <= MOST_DIRECT {
            return None;
        }
        if !needs {
            self.order_join = joins.join_readers(&self.tasks);
            return self.order_join;
        }
        self.output_join = joins.join_writers(&self.sources(progress).collect::<Vec<_>>());
        // If all have finished, the last of them serves as a join that has ended.
        let has_ended = self.output_join.is_none() && self.have_finished(task.seq, progress);
        // This comes last, so that a failure is either found here or spoils the join.
        self.failed = self.tasks.iter().copied().filter(|&it| progress.poisoned(it)).collect();
        self.output_join.or(self.tasks.last().copied().filter(|_| has_ended))
    }
}
