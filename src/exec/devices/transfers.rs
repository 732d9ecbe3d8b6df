//! The operations that the chips have yet to carry out, and the threads that wait for them: one for
//! each chip and direction, so that bytes move both ways while tasks run.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::ops::Range;
use std::sync::Arc;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::{Devices, Port, Shared, State};
use crate::error::error;
use crate::graph::tile::Tile;
use crate::memory::device::{Abilities, Direction};
use crate::trace::TraceWriter;
use crate::{Result, clock, log, os};

/// At level 2 these threads call the hooks, and so a vendor's driver.
const STACK_BYTES: usize = 2 << 20;

/// Names an operation. A later one has a higher number.
pub(super) type Serial = NonZeroU64;

#[derive(Clone)]
pub(super) enum Operation {
    Open,
    /// It `is_last_resort` if nothing could be evicted in its favour.
    Allocate {
        range: Range<usize>,
        is_last_resort: bool,
    },
    Free(Range<usize>),
    Copy(Direction, Tile),
    /// Makes zero what the chip has in the place of bytes that it does not hold.
    Clear(Tile),
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Waiter {
    Task(u64),
    /// The key of one of the `HomeRequests`.
    Home(u64),
}

struct Entry {
    operation: Operation,
    /// The task that fails if this does; 0 for none.
    task: u64,
    waiters: SmallVec<[Waiter; 1]>,
}

pub(super) struct Transfers {
    entries: FxHashMap<Serial, Entry>,
    /// By chip and direction, in order. The first may be under way.
    queues: Box<[[VecDeque<Serial>; 2]]>,
    /// The queues that were empty when the lock was taken.
    to_wake: Vec<(usize, Direction)>,
    /// Those whose transfers are over.
    pub(super) woken: VecDeque<Waiter>,
    next: Serial,
}

impl Transfers {
    pub(super) fn new(chips: usize) -> Self {
        Self {
            entries: FxHashMap::default(),
            queues: (0..chips).map(|_| Default::default()).collect(),
            to_wake: Vec::new(),
            woken: VecDeque::new(),
            next: Serial::MIN,
        }
    }

    pub(super) fn add(&mut self, chip: usize, operation: Operation, task: u64) -> Serial {
        let direction = if let Operation::Copy(way, _) = operation { way } else { Direction::In };
        let (serial, queue) = (self.next, &mut self.queues[chip][direction as usize]);
        self.next = serial.saturating_add(1);
        self.to_wake.extend(queue.is_empty().then_some((chip, direction)));
        queue.push_back(serial);
        self.entries.insert(serial, Entry { operation, task, waiters: SmallVec::new() });
        serial
    }

    pub(super) fn is_under_way(&self, operation: Serial) -> bool {
        self.entries.contains_key(&operation)
    }

    pub(super) fn wait_for(&mut self, transfer: Serial, waiter: Waiter) {
        let waiters = &mut self.entries.get_mut(&transfer).expect("it is under way").waiters;
        if waiters.last() != Some(&waiter) {
            waiters.push(waiter);
        }
    }

    pub(super) fn wake_lanes(&mut self, ports: &[Port]) {
        self.to_wake.drain(..).for_each(|(chip, direction)| ports[chip].wake(direction));
    }

    /// Removes the first operation of a queue, and wakes those who wait for it.
    fn pop(&mut self, chip: usize, direction: Direction) -> Option<(Operation, u64)> {
        let serial = self.queues[chip][direction as usize].pop_front()?;
        let Entry { operation, task, waiters } =
            self.entries.remove(&serial).expect("it was queued");
        self.woken.extend(waiters);
        Some((operation, task))
    }
}

impl State {
    /// Drops the operations of a chip that has died. Gives the task whose operation was under way.
    pub(super) fn abandon_operations(&mut self, chip: usize) -> Option<u64> {
        let transfers = &self.copies.transfers;
        let first = transfers.queues[chip][Direction::In as usize].front();
        let task = first.map(|serial| transfers.entries[serial].task);
        for direction in Direction::ALL {
            while let Some((operation, _)) = self.copies.transfers.pop(chip, direction) {
                if let Operation::Copy(_, tile) = operation {
                    self.copies.end_transfer(tile, chip, None);
                }
            }
        }
        task
    }

    /// Ends the first operation of a queue.
    fn end_operation(
        &mut self,
        shared: &Shared,
        (chip, direction): (usize, Direction),
        outcome: Result<Abilities>,
    ) {
        let (operation, task) = self.copies.transfers.pop(chip, direction).expect("it was begun");
        let place = shared.place(chip);
        let failure = match (operation, outcome) {
            (Operation::Open, outcome) => {
                self.chips[chip].opened(outcome.as_ref().ok().copied());
                shared.pool().filter(|_| outcome.is_ok()).inspect(|pool| pool.set_keeps_data(chip));
                outcome.err()
            }
            (Operation::Allocate { range, is_last_resort }, outcome) => {
                let bytes = range.len();
                self.chips[chip].allocated(range, outcome.is_ok());
                outcome.err().filter(|_| is_last_resort).map(|why| {
                    error!(OutOfMemory, "cannot run: {place} has no room for {bytes} bytes: {why}")
                })
            }
            (Operation::Free(_), outcome) => {
                outcome.err().inspect(|why| log::warn!("{place} could not free memory: {why}"));
                None
            }
            (Operation::Clear(_), outcome) => outcome.err().map(|why| {
                error!(TaskFailed, "failed on {place}: an output could not be cleared: {why}")
            }),
            (Operation::Copy(_, tile), Ok(_)) => {
                self.copies.end_transfer(tile, chip, Some(direction));
                None
            }
            (Operation::Copy(Direction::In, tile), Err(why)) => {
                self.copies.end_transfer(tile, chip, None);
                Some(error!(
                    TaskFailed,
                    "failed on {place}: an argument could not be copied in: {why}"
                ))
            }
            (Operation::Copy(Direction::Out, tile), Err(why)) => {
                self.copies.end_transfer(tile, chip, None);
                let how = format!("could not copy it out: {why}");
                self.losses.lose(shared, &mut self.copies, (chip, tile), &how);
                None
            }
        };
        failure.into_iter().for_each(|error| self.fail(task, error));
    }
}

impl Devices {
    pub(super) fn start_threads(self: &Arc<Self>) -> Result<()> {
        let mut threads = self.threads.lock();
        while let Some(port) = self.shared.ports.get(threads.len() / 2) {
            let (chip, direction) = (threads.len() / 2, Direction::ALL[threads.len() % 2]);
            let name = format!("copy-{}-{chip}", ["in", "out"][direction as usize]);
            let devices = self.clone();
            let thread =
                os::spawn_thread(&name, STACK_BYTES, move || devices.serve(chip, direction))?;
            port.adopt(direction, thread.thread().clone());
            threads.push(thread);
        }
        Ok(())
    }

    /// Abandons the operations that are left, and ends the threads. At level 2 it closes the device,
    /// but only if the worker `is_quiet`: otherwise a task or a hook may never return.
    pub(crate) fn stop(&self, is_quiet: bool) {
        self.shared.ports.iter().for_each(Port::stop);
        if is_quiet || self.shared.pool().is_some() {
            self.threads.lock().drain(..).for_each(|thread| drop(thread.join()));
            self.local_memory().inspect(|memory| memory.close());
        }
    }

    /// The loop of one thread.
    fn serve(&self, chip: usize, direction: Direction) {
        let (port, tracer) = (&self.shared.ports[chip], self.shared.surroundings.tracer());
        let mut trace_writer = TraceWriter::default();
        let first = |state: &State| {
            let transfers = &state.copies.transfers;
            let serial = *transfers.queues[chip][direction as usize].front()?;
            Some((serial, transfers.entries[&serial].operation.clone(), port.incarnation()))
        };
        while !port.is_stopped() {
            let next = first(&self.state.lock());
            let Some((serial, operation, incarnation)) = next else {
                std::thread::park();
                continue;
            };
            let began = clock::ticks();
            let outcome = port.carry_out(&self.shared, (direction, incarnation), &operation);
            if let (Operation::Copy(_, tile), Ok(_), true) = (&operation, &outcome, tracer.is_on())
            {
                let (is_in, ticks) = (direction == Direction::In, [began, clock::ticks()]);
                trace_writer.transfer(tracer, chip as u16, is_in, tile.area() as u64, ticks);
            }
            self.with(|state| {
                // Otherwise the chip has died meanwhile, or the worker is being stopped.
                if first(state).is_some_and(|(now, ..)| now == serial) && !port.is_stopped() {
                    state.end_operation(&self.shared, (chip, direction), outcome);
                }
            });
        }
    }
}
