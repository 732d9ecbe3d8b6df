//! Decides when a ready task gets its block of the staging pool.
//!
//! A thousand ready tasks must not all hold a staged copy. So each waits at a *gate*: an admission
//! queue that lets in only enough tasks to keep its workers busy. Tasks share a gate only if they
//! need the same workers and about as much room. So if the first at a gate cannot start, none
//! behind it could.
//!
//! When the pool is full, the gates queue for room. Smaller tasks of later gates may overtake the
//! task that waits at the first gate, but only during the periods that [`Reservation`] allows, so that
//! they cannot starve it.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

use super::blocks::Blocks;
use crate::clock::{self, NEVER};
use crate::exec::threads::{Ranked, Reservation};
use crate::graph::{Flag, Hold, Node};

/// A gate always admits two tasks for each of its workers. It admits more while its tasks' blocks
/// total at most this many bytes.
const BUDGET: usize = 8 << 20;
/// Tasks that take less than one part in this many of the pool count as equally large.
const SMALL: usize = 1024;
/// An unused gate is kept for its next task, unless there are more gates than this.
const KEPT_GATES: usize = 256;
/// The `Key::pool` of tasks that run on other hosts. 0 and 1 are the two pools of children.
const HOSTS: usize = 2;

/// Tasks that have been admitted, each with the offsets of its block.
pub(super) type Admitted = SmallVec<[(Hold, Range<usize>); 4]>;

/// What the tasks at one gate have in common.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    /// The pool of children, or `HOSTS`.
    pool: usize,
    /// The type of worker on a host.
    target: u8,
    host: Option<u16>,
    pin: Option<u32>,
    group_size: u32,
    size_class: Option<u32>,
}

#[derive(Default)]
struct Gate {
    /// The tasks that have not been admitted, each with the bytes that it needs.
    waiting: Ranked<(Hold, usize)>,
    /// The tasks that have been admitted and have not left, and their bytes.
    tasks: usize,
    bytes: usize,
    /// A higher limit on `tasks`, set by [`Gates::widen`]. It lasts until the next task leaves.
    widened_to: usize,
}

impl Gate {
    /// The bytes that the first waiting task needs, if the gate's limits allow it in.
    fn next(&self, workers: usize) -> Option<usize> {
        let (_, &(_, bytes)) = self.waiting.peek()?;
        (self.tasks < self.widened_to.max(2 * workers) || self.bytes + bytes <= BUDGET)
            .then_some(bytes)
    }
}

pub(super) struct Gates {
    gates: BTreeMap<Key, Gate>,
    /// The gates that wait for room, in the order in which they get it.
    queue: Vec<Key>,
    /// Says when the first gate in `queue` may be overtaken. Set once another gate has tried to.
    reservation: Option<Reservation>,
    /// Wakes the supervisor, so that it calls [`Gates::advance_reservation`].
    alarm: Box<dyn Fn() + Send + Sync>,
    free: Blocks,
    pool_bytes: usize,
    pub(super) in_use: usize,
    /// The number of workers, by `Key::pool`.
    workers: [usize; 3],
}

impl Gates {
    pub(super) fn new(
        pool_bytes: usize,
        workers: [usize; 3],
        alarm: Box<dyn Fn() + Send + Sync>,
    ) -> Self {
        let (gates, queue, free) = (BTreeMap::new(), Vec::new(), Blocks::new(pool_bytes));
        Self { gates, queue, reservation: None, alarm, free, pool_bytes, in_use: 0, workers }
    }

    /// Returns the gate of `node`, and queues it for the next [`Gates::admit`].
    fn gate_of(&mut self, node: &Node, bytes: usize) -> &mut Gate {
        let options = node.options();
        let key = Key {
            pool: node.kind().pool().unwrap_or(HOSTS),
            target: options.target as u8,
            host: options.host,
            pin: options.pin,
            group_size: options.group_size,
            size_class: (bytes * SMALL / self.pool_bytes).checked_ilog2(),
        };
        if !self.queue.contains(&key) {
            self.queue.push(key);
        }
        self.gates.entry(key).or_default()
    }

    /// Queues a task that needs a block of `bytes`.
    pub(super) fn enter(&mut self, hold: Hold, bytes: usize) {
        let priority = hold.options().priority;
        self.gate_of(&hold, bytes).waiting.push(priority, (hold, bytes));
    }

    /// Takes back the block of `node`.
    pub(super) fn leave(&mut self, node: &Node, offset: usize, bytes: usize) {
        self.free.give(offset, bytes);
        self.in_use -= bytes;
        let gate = self.gate_of(node, bytes);
        (gate.tasks, gate.bytes, gate.widened_to) = (gate.tasks - 1, gate.bytes - bytes, 0);
    }

    /// Takes out the waiting tasks that have a fault.
    pub(super) fn purge(&mut self) -> Vec<Hold> {
        let mut gone = Vec::new();
        for (key, gate) in &mut self.gates {
            let before = gone.len();
            gate.waiting.extract(|(hold, _)| hold.state().has(Flag::Faulted), &mut gone);
            if gone.len() != before && !self.queue.contains(key) {
                self.queue.push(*key);
            }
        }
        gone.into_iter().map(|(hold, _)| hold).collect()
    }

    pub(super) fn has_waiting(&self) -> bool {
        self.gates.values().any(|gate| !gate.waiting.is_empty())
    }

    /// Lets further tasks in for `idle` workers of type `target`, on `host` if that is known. A
    /// task on a host keeps its copy, but not its worker, while it waits for the tasks nested in
    /// it.
    pub(super) fn widen(&mut self, target: u8, host: Option<u16>, idle: u32) {
        for (key, gate) in &mut self.gates {
            let is_there = key.pin.is_none() && (key.host.is_none() || key.host == host);
            if is_there && key.target == target && !gate.waiting.is_empty() {
                gate.widened_to = gate.tasks + (idle / key.group_size) as usize;
                if !self.queue.contains(key) {
                    self.queue.push(*key);
                }
            }
        }
    }

    /// Advances the reservation to `now`. Returns the time of its next change.
    pub(super) fn advance_reservation(&mut self, now: u64) -> u64 {
        self.reservation.as_mut().map_or(NEVER, |reservation| reservation.advance(now))
    }

    /// Allocates blocks for the tasks that can now be admitted. Call it after every change.
    pub(super) fn admit(&mut self) -> Admitted {
        let (mut admitted, mut at) = (Admitted::new(), 0);
        for _ in 0..self.queue.len() {
            let (key, before) = (self.queue[at], admitted.len());
            let gate = self.gates.get_mut(&key).expect("a gate is kept while it is queued");
            let workers = if key.pin.is_some() { 1 } else { self.workers[key.pool] };
            let begin_reservation = || {
                (self.alarm)();
                Reservation::new(clock::now())
            };
            while let Some(bytes) = gate.next(workers)
                && (at == 0 || !self.reservation.get_or_insert_with(begin_reservation).holding())
                && let Some(offset) = self.free.take(bytes)
            {
                (gate.tasks, gate.bytes) = (gate.tasks + 1, gate.bytes + bytes);
                self.in_use += bytes;
                admitted.extend(gate.waiting.pop().map(|(hold, _)| (hold, offset..offset + bytes)));
            }
            let lacks_room = gate.next(workers).is_some();
            if lacks_room && admitted.len() == before {
                at += 1;
                continue;
            }
            self.queue.remove(at);
            if at == 0 {
                self.reservation = None;
            }
            if lacks_room {
                self.queue.push(key);
            } else if gate.tasks == 0 && self.gates.len() > KEPT_GATES {
                self.gates.remove(&key);
            }
        }
        admitted
    }
}
