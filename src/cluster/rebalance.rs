//! Finds ready tasks that wait while a worker that could run them is idle.
//!
//! Placement goes by what each child has been sent, which can mislead. Nested tasks occupy workers
//! unseen, orchestrations share the threads with thread tasks, and a group that waits occupies no
//! worker at all. So when a task has been in flight for long and another could still move, the
//! children are *polled* for their idle workers.
//!
//! - A child with idle workers is sent queued tasks that fit them, however much it seems to have.
//!   If none is queued, more are staged for it.
//! - A child that has no room for a task, which it has had for long, is asked to return it if
//!   another has room. A task that is running is not returned, and is not asked for again.

use super::link::Channel;
use super::placement::{QueuedTask, Scheduler};
use super::recall::STALL;
use super::wire::Command;
use crate::clock::{MS, NEVER, US};
use crate::engine::{IdleWorkers, Question};
use crate::exec::threads::Ranked;
use crate::graph::{Kind, Node, Spec};

/// The serial number that every poll has, and no survey.
pub(super) const POLL: u64 = 0;
/// The longest time between two polls, and what each child adds to that.
const LONGEST_INTERVAL: (u64, u64) = (32 * MS, 100 * US);

/// A child's idle workers of one type, by its latest answer.
#[derive(Clone, Copy, Default)]
pub(super) struct Idle {
    /// Their number, less those that may be waiting for a task's data, or have been sent a task
    /// since.
    pub(super) unclaimed: u32,
    /// The most on one host, which is the largest group that could start.
    widest: u32,
}

impl Idle {
    /// The largest task that would start at once.
    fn room(self) -> u32 {
        self.unclaimed.min(self.widest)
    }
}

/// When the latest poll was sent to a child, and when the latest that it has answered was.
#[derive(Clone, Copy, Default)]
pub(super) struct Polled {
    asked: u64,
    answered: u64,
}

/// When to look for waiting tasks.
pub(super) struct PollSchedule {
    /// `NEVER` while no task could move.
    next: u64,
    /// It doubles for as long as nothing is found.
    interval: u64,
}

impl PollSchedule {
    pub(super) const OFF: Self = Self { next: NEVER, interval: STALL };

    /// Starts the polls, if they are off. Called for a task that may run in any child, and for a
    /// staged one, since others may be waiting for its staging space.
    #[inline]
    pub(super) fn start(&mut self, now: u64) {
        if self.next == NEVER {
            self.poll_soon(now);
        }
    }

    fn poll_soon(&mut self, now: u64) {
        *self = Self { next: self.next.min(now + STALL), interval: STALL };
    }
}

/// Moves the first tasks of `queue` that `fit` to `taken`, until that has `most`.
fn take_fitting(
    queue: &mut Ranked<QueuedTask>,
    fits: impl Fn(&QueuedTask) -> bool,
    most: usize,
    taken: &mut Vec<QueuedTask>,
) {
    let mut passed = Vec::new();
    while taken.len() < most
        && let Some(queued) = queue.pop()
    {
        if fits(&queued) { taken.push(queued) } else { passed.push(queued) }
    }
    passed
        .into_iter()
        .rev()
        .for_each(|queued| queue.push_front(queued.hold.options().priority, queued));
}

impl Scheduler {
    /// Recalls what the last poll has shown to be stuck, and polls again, if that is due. Gives the
    /// time of the next call.
    pub(super) fn rebalance(&mut self, channels: &mut [Channel], now: u64) -> u64 {
        if now < self.schedule.next {
            return self.schedule.next;
        }
        let room: [u32; 4] = std::array::from_fn(|kind| {
            let open = self.children.iter().filter(|child| child.is_open());
            open.map(|child| child.loads[kind].idle.room()).max().unwrap_or(0)
        });
        let mut preferred =
            self.children.iter().flat_map(|it| &it.loads).map(|load| &load.preferred);
        let mut can_move = preferred.any(|queue| !queue.is_empty())
            || self.anywhere.iter().any(|it| !it.is_empty());
        let (mut is_slow, mut is_staged) = (false, false);
        let mut stuck = vec![false; self.children.len()];
        for (_, sent) in self.in_flight.iter() {
            let is_movable = sent.movable_at != NEVER && !sent.is_recalled;
            can_move |= is_movable;
            is_slow = is_slow || sent.sent_at + STALL <= now && sent.hold.kind() == Kind::Hosted;
            is_staged = is_staged || !can_move && sent.hold.spec().has(Spec::STAGED);
            let child = &self.children[sent.child];
            if is_movable && sent.movable_at.max(sent.sent_at + STALL) <= child.polled.answered {
                let (kind, size) = needs(&sent.hold);
                stuck[sent.child] |= child.loads[kind].idle.widest < size && size <= room[kind];
            }
        }
        // The scheduler is not told of a task that waits for staging space. Such a task waits for
        // staged tasks, so polling goes on while any of those is in flight.
        if !can_move && !is_staged {
            self.schedule = PollSchedule::OFF;
            return NEVER;
        }
        let longest = LONGEST_INTERVAL.0 + LONGEST_INTERVAL.1 * self.children.len() as u64;
        let interval = self.schedule.interval;
        self.schedule = PollSchedule { next: now + interval, interval: longest.min(2 * interval) };
        let is_needed = is_slow && (can_move || self.engine.has_unstaged_tasks());
        for index in self.present().filter(|_| is_needed).collect::<Vec<_>>() {
            let polled = &mut self.children[index].polled;
            if stuck[index] {
                self.recall_all(index, channels);
                self.schedule.poll_soon(now);
            } else if polled.asked == polled.answered {
                polled.asked = now;
                Command::Ask(POLL, Question::Idle).write(&mut channels[index].out);
            }
        }
        self.schedule.next
    }

    /// Takes the answer of child `index` to a poll.
    pub(super) fn note_idle(
        &mut self,
        index: usize,
        idle: &[IdleWorkers],
        channels: &mut [Channel],
        now: u64,
    ) {
        let child = &mut self.children[index];
        child.polled.answered = child.polled.asked;
        let has_tasks = child.loads.iter().any(|load| load.wanted + load.pipelined != 0);
        for (kind, load) in child.loads.iter_mut().enumerate() {
            let count = |host: &IdleWorkers| host.by_type[kind].min(load.workers);
            load.idle = Idle {
                unclaimed: idle.iter().filter(|host| !host.is_receiving).map(count).sum(),
                widest: idle.iter().map(count).max().unwrap_or(0),
            };
            load.is_saturated = has_tasks && load.idle.widest == 0;
        }
        (0..self.anywhere.len()).for_each(|kind| self.feed(index, kind, channels, now));
    }

    /// Sends child `index` queued tasks that fit its idle workers of type `kind`.
    fn feed(&mut self, index: usize, kind: usize, channels: &mut [Channel], now: u64) {
        let child = &self.children[index];
        let room = child.loads[kind].idle.room();
        if room == 0 || !child.is_open() {
            return;
        }
        let (most, mut tasks) = (child.depth(kind) as usize, Vec::new());
        let fits = |queued: &QueuedTask| queued.hold.options().group_size <= room;
        take_fitting(&mut self.children[index].loads[kind].preferred, fits, most, &mut tasks);
        take_fitting(&mut self.anywhere[kind], fits, most, &mut tasks);
        let may_leave = |queued: &QueuedTask| fits(queued) && queued.movable_at <= now;
        for other in self.children.iter_mut().filter(|other| other.loads[kind].idle.room() == 0) {
            take_fitting(&mut other.loads[kind].preferred, may_leave, most, &mut tasks);
        }
        // A task that names a host may be staged only if that is sure to be the idle one.
        let host = Some(self.subtree.child(index)).filter(|it| it.count == 1);
        let host = host.map(|it| (it.first - self.subtree.first) as u16);
        if !tasks.is_empty() || self.engine.stage_more(kind as u8, host, room) {
            self.schedule.poll_soon(now);
        }
        tasks.into_iter().for_each(|queued| self.send_or_queue(index, queued, channels, now));
    }

    /// A child that has said that it has room for `node`.
    pub(super) fn child_with_room(&self, node: &Node) -> Option<usize> {
        let (kind, size) = needs(node);
        self.children.iter().position(|it| it.is_open() && it.loads[kind].idle.room() >= size)
    }
}

/// The type of the workers that a task needs, and their number.
fn needs(node: &Node) -> (usize, u32) {
    (node.options().target as usize, node.options().group_size)
}
