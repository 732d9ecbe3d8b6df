//! Finds tasks that wait in one child while a worker that could run them is idle in another, and
//! takes them back.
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

use super::in_flight::InFlight;
use super::link::Turn;
use super::load::{Child, LOOKAHEAD, kind_of};
use super::placement::{LATENCY, Placement};
use super::wire::Command;
use crate::Engine;
use crate::clock::{MS, NEVER, US};
use crate::engine::Question;
use crate::graph::{Kind, Spec};

/// A child that has ended no task for this long gives back its backlog if another is idle.
const STALL: u64 = 5 * MS;
/// The serial number that every poll has, and no survey.
pub(super) const POLL: u64 = 0;
/// The longest time between two polls, and what each child adds to that.
const LONGEST_INTERVAL: (u64, u64) = (32 * MS, 100 * US);

/// Asks child `index` to return every task that could run elsewhere and has not started.
pub(super) fn take_back_all(
    index: usize,
    child: &mut Child,
    in_flight: &mut InFlight,
    turn: &mut Turn,
) {
    child.loads.iter_mut().for_each(|load| load.movable_at = NEVER);
    let mut ids = in_flight.select(|sent| sent.child == index && sent.can_be_taken_back());
    ids.iter().for_each(|&id| _ = in_flight.get_mut(id).map(|sent| sent.is_asked_back = true));
    ids.reverse();
    turn.send(index, Command::TakeBack(ids));
}

/// Called when a child has idle workers of type `kind`. Asks the others to return the tasks that
/// they will not start soon, and gives the time at which there may be more.
pub(super) fn steal(
    kind: usize,
    children: &mut [Child],
    placement: &Placement,
    in_flight: &mut InFlight,
    turn: &mut Turn,
) -> u64 {
    let mut next = NEVER;
    for (index, child) in children.iter_mut().enumerate() {
        if let Some((_, queued)) = placement.backlogs[kind].of(Some(index)).peek() {
            next = next.min(queued.movable_at.max(turn.now + LATENCY));
        }
        let load = &child.loads[kind];
        let tasks = load.wanted + load.pipelined;
        let stalls_at = if tasks > 4 * child.depth(kind) { 0 } else { load.progressed + STALL };
        match load.movable_at.max(stalls_at) {
            _ if tasks <= load.workers || load.occupied() < load.workers => {}
            due if due > turn.now => next = next.min(due),
            _ => {
                child.task_interval = child.task_interval.max(LOOKAHEAD);
                take_back_all(index, child, in_flight, turn);
            }
        }
    }
    next
}

/// Polls the children.
pub(super) struct Poller {
    /// `NEVER` while no task could move.
    next: u64,
    /// It doubles for as long as nothing is found.
    interval: u64,
}

impl Poller {
    pub(super) const OFF: Self = Self { next: NEVER, interval: STALL };

    /// Starts the polls, if they are off. Called for a task that may run in any child, and for a
    /// staged one, since others may be waiting for its staging space.
    #[inline]
    pub(super) fn start(&mut self, now: u64) {
        if self.next == NEVER {
            self.poll_soon(now);
        }
    }

    pub(super) fn poll_soon(&mut self, now: u64) {
        *self = Self { next: self.next.min(now + STALL), interval: STALL };
    }

    /// Takes back what the last poll has shown to be stuck, and polls again, if that is due. Gives
    /// the time of the next call.
    pub(super) fn poll(
        &mut self,
        engine: &Engine,
        children: &mut [Child],
        placement: &Placement,
        in_flight: &mut InFlight,
        turn: &mut Turn,
    ) -> u64 {
        let now = turn.now;
        if now < self.next {
            return self.next;
        }
        let room: [u32; 4] = std::array::from_fn(|kind| {
            let open = children.iter().filter(|child| child.is_open());
            open.map(|child| child.loads[kind].room()).max().unwrap_or(0)
        });
        let mut can_move = placement.backlogs.iter().any(|backlog| !backlog.is_empty());
        let (mut is_slow, mut is_staged, mut stuck) = (false, false, vec![false; children.len()]);
        for (_, sent) in in_flight.tasks.iter() {
            let is_movable = sent.movable_at != NEVER && !sent.is_asked_back;
            can_move |= is_movable;
            is_slow = is_slow || sent.sent_at + STALL <= now && sent.hold.kind() == Kind::Hosted;
            is_staged = is_staged || !can_move && sent.hold.spec().has(Spec::STAGED);
            let child = &children[sent.child];
            if is_movable && sent.movable_at.max(sent.sent_at + STALL) <= child.answered_poll {
                let (kind, size) = (kind_of(&sent.hold), sent.hold.options().group_size);
                stuck[sent.child] |= child.loads[kind].most_idle < size && size <= room[kind];
            }
        }
        // The scheduler is not told of a task that waits for staging space. Such a task waits for
        // staged tasks, so polling goes on while any of those is in flight.
        if !can_move && !is_staged {
            *self = Self::OFF;
            return NEVER;
        }
        let longest = LONGEST_INTERVAL.0 + LONGEST_INTERVAL.1 * children.len() as u64;
        *self = Self { next: now + self.interval, interval: longest.min(2 * self.interval) };
        let is_needed = is_slow && (can_move || engine.completion.has_unstaged_tasks());
        for (index, child) in children.iter_mut().enumerate().filter(|it| is_needed && it.1.is_up())
        {
            if stuck[index] {
                take_back_all(index, child, in_flight, turn);
                self.poll_soon(now);
            } else if child.polled_at == child.answered_poll {
                child.polled_at = now;
                turn.send(index, Command::Ask(POLL, Question::Idle));
            }
        }
        self.next
    }
}
