//! Which child a ready task goes to.
//!
//! A child is sent about two milliseconds of work, and at least two tasks for each of its workers,
//! so that data moves while they run. The rest waits here. A task waits for the child that holds
//! most of its input for as long as moving that would take; after that, any idle child may have it.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::copies::{Copies, Refusal};
use super::in_flight::SentTask;
use super::link::Channel;
use super::pipeline::Predecessors;
use super::rebalance::{Idle, PollSchedule, Polled};
use super::tickets::Tickets;
use super::tree::Subtree;
use super::wire::{Command, Hello};
use crate::clock::{MS, NEVER, US};
use crate::error::error;
use crate::exec::threads::Ranked;
use crate::graph::{Fault, Flag, Hold, Kind};
use crate::memory::directory::HOME;
use crate::{Arg, Engine, Error, WorkerType};

/// The work that a child is sent ahead, and the most tasks that this may be.
pub(super) const LOOKAHEAD: u64 = 2 * MS;
pub(super) const MAX_DEPTH: u32 = 4096;
/// What moving a task is taken to cost: this, and a nanosecond for each byte.
pub(super) const LATENCY: u64 = 50 * US;

pub(super) enum Health {
    Up,
    Starting,
    GivenUp(Error),
}

pub(super) struct QueuedTask {
    pub(super) hold: Hold,
    /// Until this time it waits for the child that has its data. Afterwards any child may have it.
    pub(super) movable_at: u64,
}

/// A child's tasks of one type.
#[derive(Default)]
pub(super) struct Load {
    pub(super) workers: u32,
    /// The number of workers that its ready tasks need, and the number of its pipelined tasks.
    pub(super) wanted: u32,
    pub(super) pipelined: u32,
    /// How many of its tasks are pinned to each worker, by host and index. Those of one worker
    /// count once in `wanted`.
    pub(super) pinned: FxHashMap<(Option<u16>, u32), u32>,
    /// When a task last ended, or when the child went from no task to one.
    pub(super) progressed: u64,
    /// The first `movable_at` of those sent since the last recall.
    pub(super) recall_at: u64,
    /// The queued tasks that prefer this child, because it has their data.
    pub(super) preferred: Ranked<QueuedTask>,
    /// What the latest poll has found.
    pub(super) idle: Idle,
    /// Whether that poll found every worker busy, and no task of the child has ended since.
    pub(super) is_saturated: bool,
}

impl Load {
    pub(super) fn occupied(&self) -> u32 {
        self.wanted.max(self.pipelined.min(1)).max(if self.is_saturated { self.workers } else { 0 })
    }
}

pub(super) struct Child {
    pub(super) health: Health,
    /// By type.
    pub(super) loads: [Load; 4],
    /// The nanoseconds between the ends of its tasks; 0 if that is not known.
    pub(super) task_interval: u64,
    pub(super) polled: Polled,
    /// Whether it has had no room for a task's data since the last answer from any child.
    pub(super) is_full: bool,
    /// The tasks that must run here, while it cannot take them.
    pub(super) bound: VecDeque<Hold>,
    /// Those of them that wait until it has answered for a task that was cancelled in flight.
    pub(super) blocked: VecDeque<Hold>,
}

impl Child {
    pub(super) fn is_open(&self) -> bool {
        matches!(self.health, Health::Up) && !self.is_full
    }

    pub(super) fn depth(&self, kind: usize) -> u32 {
        let by_interval =
            LOOKAHEAD.checked_div(self.task_interval).unwrap_or(0).min(MAX_DEPTH.into()) as u32;
        by_interval.max(2 * self.loads[kind].workers)
    }

    fn is_idle(&self, kind: usize) -> bool {
        self.is_open() && self.loads[kind].occupied() < self.loads[kind].workers
    }
}

/// The scheduler's state: the tasks that the graph has handed over, queued or in flight.
pub(super) struct Scheduler {
    pub(super) engine: Arc<Engine>,
    pub(super) subtree: Subtree,
    pub(super) children: Vec<Child>,
    /// `None` unless the children are ranks.
    pub(super) copies: Option<Copies>,
    /// By type, the tasks that prefer no child.
    pub(super) anywhere: [Ranked<QueuedTask>; 4],
    pub(super) schedule: PollSchedule,
    pub(super) in_flight: Tickets<SentTask>,
    /// The number of tasks sent so far.
    pub(super) serial: u64,
    /// Tasks that may be sent behind their predecessors, and those to look at for that now.
    pub(super) expected: Tickets<Predecessors>,
    pub(super) candidates: Vec<u64>,
    /// Those that could have been pipelined if their child had had room. They become candidates
    /// again at the next answer.
    pub(super) deferred: Vec<u64>,
    /// Recalled tasks that are back, and wait for their pipelined successors to come back too.
    pub(super) parked: FxHashMap<u64, SentTask>,
    /// Cancelled tasks that their child will not start, and has yet to answer for. See `pipeline`.
    pub(super) cancelled_in_flight: FxHashSet<u64>,
    /// Tells the worker above, if there is one, that one of its tasks is now in
    /// `cancelled_in_flight`.
    pub(super) above: Option<Box<dyn Fn(u64) + Send>>,
    /// For the graph: nodes to end, holds to let go of, and cancelled nodes that touch nothing.
    ended: Vec<Hold>,
    pub(super) returned: Vec<Hold>,
    pub(super) released: Vec<u64>,
    pub(super) broken: Option<Error>,
    /// Scratch space.
    held: Vec<usize>,
    pub(super) args: Vec<Arg>,
}

impl Scheduler {
    pub(super) fn new(
        engine: Arc<Engine>,
        subtree: Subtree,
        hellos: &[Hello],
        copies: Option<Copies>,
    ) -> Self {
        let child = |hello: &Hello| {
            let mut workers: [u32; 4] =
                std::array::from_fn(|kind| hello.workers.iter().map(|host| host[kind]).sum());
            workers[WorkerType::Dist as usize] = hello.workers[0][WorkerType::Dist as usize];
            let loads =
                workers.map(|workers| Load { workers, recall_at: NEVER, ..Load::default() });
            let (polled, bound, blocked) = Default::default();
            Child {
                health: Health::Up,
                loads,
                task_interval: 0,
                polled,
                is_full: false,
                bound,
                blocked,
            }
        };
        let (children, held) = (hellos.iter().map(child).collect(), vec![0; hellos.len()]);
        let (anywhere, in_flight, expected, candidates, deferred, ended, returned, released, args) =
            Default::default();
        Self {
            engine,
            subtree,
            children,
            copies,
            anywhere,
            schedule: PollSchedule::OFF,
            in_flight,
            serial: 0,
            expected,
            candidates,
            deferred,
            parked: FxHashMap::default(),
            cancelled_in_flight: FxHashSet::default(),
            above: None,
            ended,
            returned,
            released,
            broken: None,
            held,
            args,
        }
    }

    /// The children that commands can be sent to.
    pub(super) fn present(&self) -> impl Iterator<Item = usize> {
        let is_present = |&child: &usize| {
            matches!(self.children[child].health, Health::Up)
                && (child == 0 || self.broken.is_none())
        };
        (0..self.children.len()).filter(is_present)
    }

    pub(super) fn end(&mut self, hold: Hold) {
        self.ended.push(hold);
    }

    /// Ends a node with `error`, whose text continues a sentence that begins with its name.
    pub(super) fn fail(&mut self, hold: Hold, error: Error) {
        hold.set_whereabouts(None);
        // A buffer is released whatever has happened.
        if hold.kind() != Kind::Free {
            hold.lock().fail(Fault::own(error));
        }
        self.end(hold);
    }

    pub(super) fn lose(&mut self, hold: Hold, why: &Error) {
        self.fail(hold, error!(WorkerDied, "was lost: {why}"));
    }

    /// Hands `ended`, `returned` and `released` to the graph. True if there was anything.
    pub(super) fn hand_back(&mut self) -> bool {
        let has_any =
            !(self.ended.is_empty() && self.returned.is_empty() && self.released.is_empty());
        if has_any {
            self.engine.take_from_hosts(self.ended.drain(..), self.returned.drain(..));
            self.released.drain(..).for_each(|id| self.engine.release_waiters_of(id));
        }
        has_any
    }

    /// Takes a node that has become ready.
    pub(super) fn admit(&mut self, hold: Hold, channels: &mut [Channel], now: u64) {
        self.engine.table().prefetch_all_after(&hold);
        self.expected.remove(hold.id());
        self.queue(hold, None, channels, now);
    }

    /// Queues a ready node, or sends it if it has only one place to go. `movable_at` is given for
    /// a task that a child has returned.
    pub(super) fn queue(
        &mut self,
        hold: Hold,
        movable_at: Option<u64>,
        channels: &mut [Channel],
        now: u64,
    ) {
        let options = *hold.options();
        match options.host {
            _ if hold.state().has(Flag::Faulted) => self.end(hold),
            _ if let Some(why) = self.broken.clone() => self.lose(hold, &why),
            _ if hold.kind() != Kind::Hosted => self.touch(hold, channels),
            Some(host) => self.bind(self.subtree.locate(host.into()).0, hold, channels, now),
            None => {
                let (kind, preferred) = (options.target as usize, self.preferred_child(&hold));
                let locality_wait = preferred
                    .map_or(0, |(_, lead)| if lead == 0 { 0 } else { LATENCY + lead as u64 });
                let queued =
                    QueuedTask { hold, movable_at: movable_at.unwrap_or(now + locality_wait) };
                self.schedule.start(now);
                match preferred {
                    // It has been recalled, and placement might send it to the same child again.
                    _ if movable_at.is_some_and(|at| at <= now)
                        && let Some(child) = self.child_with_room(&queued.hold) =>
                    {
                        self.send_or_queue(child, queued, channels, now)
                    }
                    Some((child, _)) => {
                        self.children[child].loads[kind].preferred.push(options.priority, queued)
                    }
                    None => self.anywhere[kind].push(options.priority, queued),
                }
            }
        }
    }

    /// The child that holds most of the input of `hold`, and how many bytes more than the next
    /// best; `None` if all hold the same.
    fn preferred_child(&mut self, hold: &Hold) -> Option<(usize, usize)> {
        let copies = self.copies.as_mut().filter(|_| !hold.args().is_empty())?;
        self.held.fill(0);
        copies.count_held(hold.args(), &mut self.held);
        let (held, kind) = (&mut self.held, hold.options().target as usize);
        let unable =
            held.iter_mut().zip(&self.children).filter(|(_, it)| it.loads[kind].workers == 0);
        unable.for_each(|(bytes, _)| *bytes = 0);
        let most =
            held.iter().copied().max().filter(|&most| held.iter().any(|&other| other < most))?;
        let best = (0..held.len()).filter(|&child| held[child] == most);
        let best = best.min_by_key(|&child| self.children[child].loads[kind].occupied())?;
        let second =
            (0..held.len()).filter(|&child| child != best).map(|child| held[child]).max()?;
        Some((best, most - second))
    }

    /// Sends a task that must run in `child`, however much that has to do.
    fn bind(&mut self, child: usize, hold: Hold, channels: &mut [Channel], now: u64) {
        self.children[child].bound.push_back(hold);
        self.send_bound(child, channels, now);
    }

    fn send_bound(&mut self, child: usize, channels: &mut [Channel], now: u64) {
        while let Some(hold) = self.children[child].bound.pop_front() {
            let refused = match &self.children[child].health {
                Health::GivenUp(why) => Err((
                    hold,
                    Refusal::Never(error!(WorkerDied, "cannot run: {why}, and is given up")),
                )),
                _ if !self.children[child].is_open() => Err((hold, Refusal::Later)),
                _ => self.send(
                    child,
                    QueuedTask { hold, movable_at: NEVER },
                    Predecessors::new(),
                    channels,
                    now,
                ),
            };
            match refused {
                Ok(()) => {}
                Err((hold, Refusal::Never(why))) => self.fail(hold, why),
                Err((hold, Refusal::BlockedByCancelled)) => {
                    self.children[child].blocked.push_back(hold)
                }
                Err((hold, Refusal::Later)) => return self.children[child].bound.push_front(hold),
            }
        }
    }

    /// Sends what can be sent, and recalls what is stuck. Gives the time of the next call.
    pub(super) fn dispatch(&mut self, channels: &mut [Channel], now: u64) -> u64 {
        if !self.parked.is_empty() {
            self.clear_parked(channels, now);
        }
        (0..self.children.len()).for_each(|child| self.send_bound(child, channels, now));
        let mut next = NEVER;
        for kind in 0..self.anywhere.len() {
            while let Some((child, queued)) = self.choose(kind, now) {
                self.send_or_queue(child, queued, channels, now);
            }
            if !self.in_flight.is_empty() && self.children.iter().any(|child| child.is_idle(kind)) {
                next = next.min(self.recall(kind, channels, now));
            }
        }
        self.send_pipelined(channels, now);
        next.min(self.rebalance(channels, now))
    }

    /// Sends a task that may run anywhere to `child`, or finds it another place if that refuses it.
    pub(super) fn send_or_queue(
        &mut self,
        child: usize,
        queued: QueuedTask,
        channels: &mut [Channel],
        now: u64,
    ) {
        let (options, movable_at) = (*queued.hold.options(), queued.movable_at);
        let kind = options.target as usize;
        match self.send(child, queued, Predecessors::new(), channels, now) {
            Ok(()) => {}
            Err((hold, Refusal::Later)) => {
                self.anywhere[kind].push_front(options.priority, QueuedTask { hold, movable_at })
            }
            // The first child works on the caller's memory, so the task needs no copy there.
            Err((hold, _)) if self.children[HOME].loads[kind].workers != 0 => {
                self.bind(HOME, hold, channels, now)
            }
            Err((hold, _)) => self.bind(child, hold, channels, now),
        }
    }

    /// The least busy child that has room and a task to take, with that task.
    fn choose(&mut self, kind: usize, now: u64) -> Option<(usize, QueuedTask)> {
        let has_movable_task = |child: &Child| {
            child.loads[kind]
                .preferred
                .peek()
                .is_some_and(|(_, queued)| queued.movable_at <= now || !child.is_open())
        };
        let victim =
            self.children.iter().position(|child| has_movable_task(child) && !child.is_idle(kind));
        let anywhere = self.anywhere[kind].peek().map(|(priority, _)| priority);
        let can_take =
            |child: &Child| match anywhere.is_some() || !child.loads[kind].preferred.is_empty() {
                true => {
                    child.is_open()
                        && child.loads[kind].wanted < child.depth(kind)
                        && child.loads[kind].workers != 0
                }
                false => victim.is_some() && child.is_idle(kind),
            };
        let busyness = |child: &Child| {
            (u64::from(child.loads[kind].occupied()) << 24) / u64::from(child.loads[kind].workers)
        };
        let (index, child) = self
            .children
            .iter()
            .enumerate()
            .filter(|(_, it)| can_take(it))
            .min_by_key(|(_, it)| busyness(it))?;
        let queued = match child.loads[kind].preferred.peek().map(|(priority, _)| priority) {
            own @ Some(_) if own >= anywhere => self.children[index].loads[kind].preferred.pop(),
            _ => self.anywhere[kind]
                .pop()
                .or_else(|| self.children[victim?].loads[kind].preferred.pop()),
        };
        Some((index, queued?))
    }

    /// Takes the tasks that wait here and that `unwanted` picks.
    fn extract(&mut self, unwanted: impl Fn(&Hold) -> bool) -> Vec<Hold> {
        let (mut tasks, mut holds) = (Vec::new(), Vec::new());
        for Child { loads, bound, blocked, .. } in &mut self.children {
            loads.iter_mut().for_each(|load| {
                load.preferred.extract(|queued| unwanted(&queued.hold), &mut tasks)
            });
            bound.append(blocked);
            for hold in std::mem::take(bound) {
                if unwanted(&hold) { holds.push(hold) } else { bound.push_back(hold) }
            }
        }
        self.anywhere
            .iter_mut()
            .for_each(|queue| queue.extract(|queued| unwanted(&queued.hold), &mut tasks));
        holds.into_iter().chain(tasks.into_iter().map(|queued| queued.hold)).collect()
    }

    /// Cancels the tasks `ids`, which have been given a fault, whether they are in flight or
    /// queued.
    pub(super) fn interrupt(&mut self, ids: &[u64], channels: &mut [Channel]) {
        let mut may_wait_here = false;
        for &id in ids {
            match self.in_flight.get(id) {
                Some(sent) if sent.hold.state().has(Flag::Faulted) => {
                    Command::Cancel(id).write(&mut channels[sent.child].out)
                }
                Some(_) => {}
                None => {
                    may_wait_here |= self
                        .engine
                        .table()
                        .state(id)
                        .is_some_and(|it| it.phase() == crate::graph::Phase::Ready)
                }
            }
        }
        if may_wait_here {
            let faulted = self.extract(|hold| hold.state().has(Flag::Faulted));
            self.ended.extend(faulted);
        }
    }

    /// Fails every task, but for those that the first child has yet to answer for.
    pub(super) fn give_up(&mut self, why: &Error) {
        self.broken = Some(why.clone());
        self.copies = None;
        self.fail_in_flight(|child| child != 0, why);
        self.extract(|_| true).into_iter().for_each(|hold| self.lose(hold, why));
    }
}
