//! Decides when a ready task gets its block of the staging pool.
//!
//! So that a thousand ready tasks do not all hold a copy, each passes a *gate*, which admits enough
//! to keep its workers busy. Tasks share a gate only if they need the same workers and about as
//! much room. So if the first at a gate cannot start, none behind it could.
//!
//! When the pool is full, the gates queue for room. Smaller tasks may pass the first gate's, but
//! only in [`Turns`], so that they cannot keep the pool occupied for ever.

use std::collections::BTreeMap;
use std::ops::Range;

use smallvec::SmallVec;

use super::blocks::Blocks;
use crate::clock::{self, NEVER};
use crate::graph::{Flag, Hold, Node};
use crate::sched::{Ranked, Turns};

/// The bytes that a gate admits beyond two tasks for each of its workers.
const BUDGET: usize = 8 << 20;
/// Tasks that take less than one part in this many of the pool count as equally large.
const SMALL: usize = 1024;
/// Up to this many gates are kept while they are unused.
const KEPT_GATES: usize = 256;
/// The number of workers on hosts follows those of the two pools of children.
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
    /// With the bytes that each needs.
    waiting: Ranked<(Hold, usize)>,
    /// The tasks that have been admitted and have not left, and their bytes.
    tasks: usize,
    bytes: usize,
    /// How many may be admitted in any case, until the next leaves.
    widened_to: usize,
}

impl Gate {
    /// The bytes of the first task, if it lacks nothing but room in the pool.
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
    /// Those of the first in the queue, once another has wanted to pass it.
    turns: Option<Turns>,
    /// Has the supervisor call [`Gates::advance_turns`].
    alarm: Box<dyn Fn() + Send + Sync>,
    free: Blocks,
    pool_bytes: usize,
    pub(super) in_use: usize,
    /// By `Key::pool`.
    workers: [usize; 3],
}

impl Gates {
    pub(super) fn new(
        pool_bytes: usize,
        workers: [usize; 3],
        alarm: Box<dyn Fn() + Send + Sync>,
    ) -> Self {
        let (gates, queue, free) = (BTreeMap::new(), Vec::new(), Blocks::new(pool_bytes));
        Self { gates, queue, turns: None, alarm, free, pool_bytes, in_use: 0, workers }
    }

    /// The gate of `node`, which the next [`Gates::admit`] looks at.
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

    /// Lets further tasks in for `idle` workers of type `target`, on `host` if that is known. A task
    /// on a host keeps its copy, but not its worker, while it waits for the tasks nested in it.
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

    /// Moves the turns on to `now`, and gives the time of their next change.
    pub(super) fn advance_turns(&mut self, now: u64) -> u64 {
        self.turns.as_mut().map_or(NEVER, |turns| turns.advance(now))
    }

    /// Gives blocks to the tasks that may have one. It follows every change.
    pub(super) fn admit(&mut self) -> Admitted {
        let (mut admitted, mut at) = (Admitted::new(), 0);
        for _ in 0..self.queue.len() {
            let (key, before) = (self.queue[at], admitted.len());
            let gate = self.gates.get_mut(&key).expect("a gate is kept while it is queued");
            let workers = if key.pin.is_some() { 1 } else { self.workers[key.pool] };
            let begin_turns = || {
                (self.alarm)();
                Turns::new(clock::now())
            };
            while let Some(bytes) = gate.next(workers)
                && (at == 0 || !self.turns.get_or_insert_with(begin_turns).holding())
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
                self.turns = None;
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
