//! Posts tasks whose predecessors are in several rings, so that the children release each other and
//! an edge costs no round trip through the parent. `mailbox/progress.rs` has the protocol.
//!
//! A *top-up* is list scheduling, in which every task is taken to last one round. In each round,
//! every ring runs its next task. A successor whose unfinished predecessors have all run in this way
//! becomes a *candidate* of the ring that had most of them, and so has most of its data. A ring that
//! has no task left is given its oldest candidate, or else one of another ring's. That task is posted,
//! with a mark for each other ring that it waits for. A top-up keeps nothing for the next one, so
//! answers, failures and take-backs have no plan to correct.
//!
//! The plan is a guess, and three rules limit what a wrong one costs:
//!
//! 1. Only rings of short tasks take part, and only while each has a CPU.
//! 2. A child that stays blocked loses all its tasks. It is then idle like any other, so the ready
//!    tasks that were behind the blocked one are placed again, and it can steal. The child that kept
//!    it waiting takes no part until its next answer.
//! 3. The depth of a top-up starts small, doubles while plans hold, and shrinks after a take-back.

use std::collections::VecDeque;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::placement::{BATCH, Placement};
use super::queues::Queues;
use super::successors::may_follow;
use super::{Ended, is_faulted};
use crate::clock::{MS, NEVER};
use crate::exec::mailbox::{CELLS, MOST_MARKS, Mark, TaskLength};
use crate::graph::{Hold, Node, Phase};

/// The least number of rounds in a top-up. Fewer would not outlast the supervisor's wake-up.
const MIN_DEPTH: usize = 16;
/// A ring is low while it is filled to less than this share of the depth. The supervisor comes when
/// half of a ring has been answered, and must find it low then.
const LOW_PERCENT: usize = 75;
/// How many of a task's newest successors are examined. It bounds the time under the pool's lock.
const MOST_SUCCESSORS: usize = 32;
/// How long a child may stay blocked before its tasks are taken back. Short tasks hold it up for much
/// less, even while the supervisor has the other child's CPU.
const LONGEST_BLOCK: u64 = MS;

/// The predecessors of a task that are in one ring.
#[derive(Clone, Copy)]
struct Source {
    /// The ring's place in `Lookahead::rings`.
    ring: u16,
    edges: u16,
    /// The place of the latest in that ring, counted from the oldest task.
    at: u16,
}

type Sources = SmallVec<[Source; 4]>;

/// A task whose unfinished predecessors are all in rings.
struct Candidate {
    hold: Hold,
    sources: Sources,
}

/// A ring that takes part in a top-up.
struct Ring {
    /// The child's index in the pool.
    index: usize,
    /// How many of its tasks have run in the rounds so far.
    ran: usize,
    candidates: VecDeque<Candidate>,
}

pub(super) struct Lookahead {
    /// The number of rounds in the next top-up.
    depth: usize,
    /// The other fields are empty between top-ups, and kept for their memory.
    rings: Vec<Ring>,
    spare_queues: Vec<VecDeque<Candidate>>,
    /// By id, the tasks of which some predecessors have run, but not all.
    waiting: FxHashMap<u64, Sources>,
}

/// Whether other rings may wait for that of child `index`, and it for them.
fn may_take_part(queues: &Queues, index: usize) -> bool {
    let queue = &queues[index];
    let is_quick = || {
        queue.ring.task_length() != TaskLength::Long
            && queue.stalled_at != Some(queue.ring.answered())
    };
    queue.is_open()
        && !queue.is_starved
        && !queue.ring.is_halted()
        && (queue.len() == 0 || queues.len() == 1 || is_quick())
}

/// The most rounds for the tasks of child `index`. A task that becomes ready may have to wait for
/// that many, which should take a few milliseconds at most.
fn max_depth(queues: &Queues, index: usize) -> usize {
    match queues[index].ring.task_length() {
        TaskLength::Tiny => CELLS,
        TaskLength::Short => CELLS / 4,
        TaskLength::Medium | TaskLength::Long => CELLS / 8,
    }
}

impl Lookahead {
    pub(super) fn new() -> Self {
        let (rings, spare_queues, waiting) = Default::default();
        Self { depth: MIN_DEPTH, rings, spare_queues, waiting }
    }

    /// Tops up the rings if they run low. It finds most when all collected tasks have been ended.
    #[inline]
    pub(super) fn top_up(&mut self, placement: &Placement, queues: &mut Queues) {
        // A top-up visits all tasks in the rings, so this makes its cost a constant for each task.
        if 2 * queues.turnover > queues.in_rings() {
            queues.turnover = 0;
            let has_successors = |index: usize| {
                let mut tasks = queues[index].entries.iter();
                tasks.any(|it| it.hold.successors().next().is_some())
                    && may_take_part(queues, index)
            };
            if !placement.priorities_differ && queues.busy_children().any(has_successors) {
                self.top_up_now(placement, queues);
            }
        }
    }

    #[inline(never)]
    fn top_up_now(&mut self, placement: &Placement, queues: &mut Queues) {
        let active = placement.active_count(queues);
        if active > placement.active_limit.cpus() {
            return;
        }
        if std::mem::take(&mut queues.has_taken_back) {
            self.depth = (self.depth / 4).max(MIN_DEPTH);
        }
        let limits = queues.busy_children().filter(|&index| may_take_part(queues, index));
        self.depth = limits.map(|index| max_depth(queues, index)).fold(self.depth, usize::min);
        let ready_each = queues.backlog.of(None).top().len() / active;
        let is_low =
            |index: usize| queues[index].len() + ready_each < self.depth * LOW_PERCENT / 100;
        if !(0..active).any(|index| is_low(index) && may_take_part(queues, index)) {
            return;
        }
        let indices = (0..active).chain(queues.busy_children().filter(|&index| index >= active));
        for index in indices.filter(|&index| may_take_part(queues, index)) {
            let candidates = self.spare_queues.pop().unwrap_or_default();
            self.rings.push(Ring { index, ran: 0, candidates });
        }
        // Only these are given tasks that may run anywhere. One of them is low, so there is one.
        let active = self.rings.partition_point(|ring| ring.index < active);
        let is_deep = (0..self.depth).all(|_| self.run_round(placement, queues, active));
        let left: usize = self.rings.iter().map(|ring| ring.candidates.len()).sum();
        if left >= BATCH * active {
            // So many tasks become ready together that the rings stay filled without a plan.
            self.depth = MIN_DEPTH;
        } else if is_deep {
            self.depth *= 2;
        }
        for Ring { mut candidates, .. } in self.rings.drain(..) {
            candidates.drain(..).for_each(|candidate| candidate.hold.shed(1));
            self.spare_queues.push(candidates);
        }
        self.waiting.clear();
    }

    /// Gives each ring a task if it has none left, and then lets each run one. False if none has.
    fn run_round(&mut self, placement: &Placement, queues: &mut Queues, active: usize) -> bool {
        let is_out = |ring: &Ring, queues: &Queues| ring.ran == queues[ring.index].len();
        for own in 0..self.rings.len() {
            while is_out(&self.rings[own], queues)
                && let Some(candidate) = self.rings[own].candidates.pop_front()
            {
                self.post(placement, queues, own, candidate);
            }
        }
        let mut victim = 0;
        for thief in 0..active {
            while is_out(&self.rings[thief], queues) && victim < self.rings.len() {
                let is_movable =
                    |it: &mut Candidate| it.hold.pin().is_none() && !it.hold.options().is_streamed;
                match self.rings[victim].candidates.pop_front_if(is_movable) {
                    Some(candidate) => self.post(placement, queues, thief, candidate),
                    None => victim += 1,
                }
            }
        }
        let mut has_run = false;
        for ring in 0..self.rings.len() {
            if !is_out(&self.rings[ring], queues) {
                self.run_task(queues, ring, active, placement.priority);
                has_run = true;
            }
        }
        has_run
    }

    /// Counts the edges from the next task of `ring`, and makes candidates of the successors that
    /// have no others left.
    fn run_task(&mut self, queues: &Queues, ring: usize, active: usize, priority: i32) {
        let Ring { index, ran: at, .. } = self.rings[ring];
        self.rings[ring].ran += 1;
        let task = &queues[index].entries[at].hold;
        // Only a task with whereabouts is over, with its results in place, once it is answered.
        let most = if task.whereabouts().is_some() { MOST_SUCCESSORS } else { 0 };
        // A successor may be in a ring already, or have been answered before this task is collected.
        let is_unposted =
            |it: &&Node| it.whereabouts().is_none() && it.state().phase() == Phase::Waiting;
        let (ring, at) = (ring as u16, at as u16);
        for next in task.successors().take(most).filter(is_unposted) {
            let mut entry = match self.waiting.entry(next.id()) {
                Entry::Occupied(entry) => entry,
                Entry::Vacant(_) if !may_follow(next, &queues[index], priority) => continue,
                vacant => vacant.insert_entry(Sources::new()),
            };
            let sources = entry.get_mut();
            match sources.iter_mut().find(|source| source.ring == ring) {
                Some(source) => (source.edges, source.at) = (source.edges + 1, at),
                None => sources.push(Source { ring, edges: 1, at }),
            }
            let edges = sources.iter().map(|source| u32::from(source.edges)).sum();
            // SAFETY: each edge was counted once, and comes from a task that is still in its ring.
            let Some(hold) = (unsafe { Hold::of_successor(next, edges) }) else { continue };
            let sources = entry.remove();
            // A few rounds from now it is posted, and then its own edges are counted.
            hold.prefetch_like(task);
            hold.prefetch_newest_edge();
            let home = match hold.pin() {
                Some(pin) => self.rings.iter().position(|ring| ring.index == pin),
                None => {
                    sources.iter().max_by_key(|it| it.edges).map(|it| it.ring as usize % active)
                }
            };
            match home {
                Some(home) => self.rings[home].candidates.push_back(Candidate { hold, sources }),
                None => hold.shed(1),
            }
        }
    }

    /// Posts a candidate to `ring`. If it cannot be, it becomes ready when its predecessors end.
    fn post(&self, placement: &Placement, queues: &mut Queues, ring: usize, candidate: Candidate) {
        let (Candidate { hold, sources }, index) = (candidate, self.rings[ring].index);
        let (mut marks, mut free_after) = (SmallVec::<[Mark; MOST_MARKS]>::new(), 0);
        for source in sources {
            let queue = &queues[self.rings[source.ring as usize].index];
            let tasks = queue.ring.answered() + u64::from(source.at) + 1;
            match source.ring as usize == ring {
                true => free_after = tasks,
                false => marks.push(queue.mark(tasks)),
            }
        }
        let most_marks = if hold.options().is_streamed { 0 } else { MOST_MARKS };
        let may_post =
            marks.len() <= most_marks && !is_faulted(&hold) && placement.accepts(queues, index);
        let refused = match may_post {
            true => placement.post(queues, index, hold, free_after, &marks),
            false => Err(hold),
        };
        refused.unwrap_or_else(|hold| hold.shed(1));
    }
}

/// Takes back the tasks of the children that have stayed blocked: rule 2. Returns the time at which
/// to call it again.
pub(super) fn release_blocked(queues: &mut Queues, now: u64, ended: &mut Ended) -> u64 {
    let mut next = NEVER;
    for index in 0..queues.len() {
        let queue = &mut queues[index];
        if !queue.is_ready() || !queue.ring.is_blocked() {
            queue.blocked_since = None;
            continue;
        }
        let position = queue.ring.answered();
        queue.blocked_since.take_if(|(earlier, _)| *earlier != position);
        let deadline = queue.blocked_since.get_or_insert((position, now)).1 + LONGEST_BLOCK;
        if now < deadline {
            next = next.min(deadline);
            continue;
        }
        queue.blocked_since = None;
        let marks: SmallVec<[_; MOST_MARKS]> = queue.ring.marks_of(0).collect();
        for mark in marks {
            if let Some(other) = queues.awaited_child(mark) {
                queues[other].stalled_at = Some(queues[other].ring.answered());
            }
        }
        queues.shorten(index, 0, ended);
    }
    next
}
