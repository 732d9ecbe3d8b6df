//! Which child a ready task goes to.
//!
//! A child is sent about two milliseconds of work, and at least two tasks for each of its workers,
//! so that data moves while they run. The rest waits here. A task waits for the child that holds
//! most of its input for as long as moving that would take; after that, any idle child may have it.

use std::collections::VecDeque;
use std::sync::Arc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::copies::{Copies, Refusal};
use super::directory::HOME;
use super::flights::Flight;
use super::followers::Predecessors;
use super::link::Line;
use super::rebalance::{Idle, Polled, Schedule};
use super::tickets::Tickets;
use super::tree::Branch;
use super::wire::{Command, Hello};
use crate::clock::{MS, NEVER, US};
use crate::error::error;
use crate::graph::{Fault, Flag, Hold, Kind};
use crate::sched::Ranked;
use crate::{Arg, Engine, Error, WorkerType};

/// The work that a child is sent ahead, and the most tasks that this may be.
pub(super) const HORIZON: u64 = 2 * MS;
pub(super) const DEEPEST: u32 = 4096;
/// What moving a task is taken to cost: this, and a nanosecond for each byte.
pub(super) const LATENCY: u64 = 50 * US;

pub(super) enum Health {
    Up,
    Starting,
    GivenUp(Error),
}

pub(super) struct Job {
    pub(super) hold: Hold,
    /// From when on any child may have it.
    pub(super) restless_at: u64,
}

/// A child's tasks of one type.
#[derive(Default)]
pub(super) struct Load {
    pub(super) workers: u32,
    /// The workers that its ready tasks want, and the tasks that were sent behind others.
    pub(super) wanted: u32,
    pub(super) behind: u32,
    /// By host and index, its tasks that are pinned to a worker. Together they want only that one.
    pub(super) pinned: FxHashMap<(Option<u16>, u32), u32>,
    /// When one last ended, or the first came.
    pub(super) progressed: u64,
    /// The first `restless_at` of those sent since the last recall.
    pub(super) recall_at: u64,
    /// Those that wait for this child because of their data.
    pub(super) drawn: Ranked<Job>,
    /// What the latest poll has found.
    pub(super) idle: Idle,
    /// Whether that found every worker busy, and no task of the child has ended since.
    pub(super) is_saturated: bool,
}

impl Load {
    pub(super) fn occupied(&self) -> u32 {
        self.wanted.max(self.behind.min(1)).max(if self.is_saturated { self.workers } else { 0 })
    }
}

pub(super) struct Child {
    pub(super) health: Health,
    /// By type.
    pub(super) loads: [Load; 4],
    /// The nanoseconds between the ends of its tasks; 0 if that is not known.
    pub(super) pace: u64,
    pub(super) polled: Polled,
    /// Whether it has had no room for a task's data since the last answer from any child.
    pub(super) is_full: bool,
    /// The tasks that must run here, while it cannot take them; and those that a ghost holds up.
    pub(super) bound: VecDeque<Hold>,
    pub(super) detained: VecDeque<Hold>,
}

impl Child {
    pub(super) fn is_open(&self) -> bool {
        matches!(self.health, Health::Up) && !self.is_full
    }

    pub(super) fn depth(&self, kind: usize) -> u32 {
        let by_pace = HORIZON.checked_div(self.pace).unwrap_or(0).min(DEEPEST.into()) as u32;
        by_pace.max(2 * self.loads[kind].workers)
    }

    fn is_idle(&self, kind: usize) -> bool {
        self.is_open() && self.loads[kind].occupied() < self.loads[kind].workers
    }
}

/// The tasks that the graph has handed over.
pub(super) struct Board {
    pub(super) engine: Arc<Engine>,
    pub(super) branch: Branch,
    pub(super) children: Vec<Child>,
    /// If the children are ranks.
    pub(super) copies: Option<Copies>,
    /// By type, the tasks that are drawn to no child.
    pub(super) anywhere: [Ranked<Job>; 4],
    pub(super) schedule: Schedule,
    pub(super) flights: Tickets<Flight>,
    /// The number of flights so far.
    pub(super) serial: u64,
    /// Tasks that may be sent behind their predecessors, and those to look at for that now.
    pub(super) expected: Tickets<Predecessors>,
    pub(super) candidates: Vec<u64>,
    /// Those that could have been, had their child had room.
    pub(super) crowded: Vec<u64>,
    /// As `followers` describes them.
    pub(super) parked: FxHashMap<u64, Flight>,
    pub(super) ghosts: FxHashSet<u64>,
    /// Tells the worker above, if there is one, that a task of its has become a ghost.
    pub(super) above: Option<Box<dyn Fn(u64) + Send>>,
    /// For the graph: nodes to end, holds to let go of, and cancelled nodes that touch nothing.
    ended: Vec<Hold>,
    pub(super) returned: Vec<Hold>,
    pub(super) released: Vec<u64>,
    pub(super) broken: Option<Error>,
    /// Room to work in.
    held: Vec<usize>,
    pub(super) args: Vec<Arg>,
}

impl Board {
    pub(super) fn new(
        engine: Arc<Engine>,
        branch: Branch,
        hellos: &[Hello],
        copies: Option<Copies>,
    ) -> Self {
        let child = |hello: &Hello| {
            let mut workers: [u32; 4] =
                std::array::from_fn(|kind| hello.workers.iter().map(|host| host[kind]).sum());
            workers[WorkerType::Dist as usize] = hello.workers[0][WorkerType::Dist as usize];
            let loads =
                workers.map(|workers| Load { workers, recall_at: NEVER, ..Load::default() });
            let (polled, bound, detained) = Default::default();
            Child { health: Health::Up, loads, pace: 0, polled, is_full: false, bound, detained }
        };
        let (children, held) = (hellos.iter().map(child).collect(), vec![0; hellos.len()]);
        let (anywhere, flights, expected, candidates, crowded, ended, returned, released, args) =
            Default::default();
        Self {
            engine,
            branch,
            children,
            copies,
            anywhere,
            schedule: Schedule::OFF,
            flights,
            serial: 0,
            expected,
            candidates,
            crowded,
            parked: FxHashMap::default(),
            ghosts: FxHashSet::default(),
            above: None,
            ended,
            returned,
            released,
            broken: None,
            held,
            args,
        }
    }

    /// The children that can be spoken to.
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

    /// Gives the graph what is its. True if there was anything.
    pub(super) fn hand_back(&mut self) -> bool {
        let has_any =
            !(self.ended.is_empty() && self.returned.is_empty() && self.released.is_empty());
        if has_any {
            self.engine.take_from_hosts(self.ended.drain(..), self.returned.drain(..));
            self.released.drain(..).for_each(|id| self.engine.release_waiters_of(id));
        }
        has_any
    }

    /// Takes a node whose turn has come.
    pub(super) fn admit(&mut self, hold: Hold, lines: &mut [Line], now: u64) {
        self.engine.table().prefetch_all_after(&hold);
        self.expected.remove(hold.id());
        self.queue(hold, None, lines, now);
    }

    /// `restless_at` is known if it has been here before.
    pub(super) fn queue(
        &mut self,
        hold: Hold,
        restless_at: Option<u64>,
        lines: &mut [Line],
        now: u64,
    ) {
        let options = *hold.options();
        match options.host {
            _ if hold.state().has(Flag::Faulted) => self.end(hold),
            _ if let Some(why) = self.broken.clone() => self.lose(hold, &why),
            _ if hold.kind() != Kind::Hosted => self.touch(hold, lines),
            Some(host) => self.bind(self.branch.locate(host.into()).0, hold, lines, now),
            None => {
                let (kind, drawn) = (options.target as usize, self.draw(&hold));
                let patience =
                    drawn.map_or(0, |(_, lead)| if lead == 0 { 0 } else { LATENCY + lead as u64 });
                let job = Job { hold, restless_at: restless_at.unwrap_or(now + patience) };
                self.schedule.start(now);
                match drawn {
                    // It has been recalled, and placement might send it to the same child again.
                    _ if restless_at.is_some_and(|at| at <= now)
                        && let Some(child) = self.child_with_room(&job.hold) =>
                    {
                        self.send_or_queue(child, job, lines, now)
                    }
                    Some((child, _)) => {
                        self.children[child].loads[kind].drawn.push(options.priority, job)
                    }
                    None => self.anywhere[kind].push(options.priority, job),
                }
            }
        }
    }

    /// The child that holds most of the input of `hold`, and by how many bytes; `None` if all hold
    /// the same.
    fn draw(&mut self, hold: &Hold) -> Option<(usize, usize)> {
        let copies = self.copies.as_mut().filter(|_| !hold.args().is_empty())?;
        self.held.fill(0);
        copies.tally(hold.args(), &mut self.held);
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
    fn bind(&mut self, child: usize, hold: Hold, lines: &mut [Line], now: u64) {
        self.children[child].bound.push_back(hold);
        self.send_bound(child, lines, now);
    }

    fn send_bound(&mut self, child: usize, lines: &mut [Line], now: u64) {
        while let Some(hold) = self.children[child].bound.pop_front() {
            let refused = match &self.children[child].health {
                Health::GivenUp(why) => Err((
                    hold,
                    Refusal::Never(error!(WorkerDied, "cannot run: {why}, and is given up")),
                )),
                _ if !self.children[child].is_open() => Err((hold, Refusal::Later)),
                _ => self.send(
                    child,
                    Job { hold, restless_at: NEVER },
                    Predecessors::new(),
                    lines,
                    now,
                ),
            };
            match refused {
                Ok(()) => {}
                Err((hold, Refusal::Never(why))) => self.fail(hold, why),
                Err((hold, Refusal::Haunted)) => self.children[child].detained.push_back(hold),
                Err((hold, Refusal::Later)) => return self.children[child].bound.push_front(hold),
            }
        }
    }

    /// Sends what can be sent, and recalls what is stuck. Gives the time of the next call.
    pub(super) fn dispatch(&mut self, lines: &mut [Line], now: u64) -> u64 {
        if !self.parked.is_empty() {
            self.clear_parked(lines, now);
        }
        (0..self.children.len()).for_each(|child| self.send_bound(child, lines, now));
        let mut next = NEVER;
        for kind in 0..self.anywhere.len() {
            while let Some((child, job)) = self.choose(kind, now) {
                self.send_or_queue(child, job, lines, now);
            }
            if !self.flights.is_empty() && self.children.iter().any(|child| child.is_idle(kind)) {
                next = next.min(self.recall(kind, lines, now));
            }
        }
        self.send_followers(lines, now);
        next.min(self.rebalance(lines, now))
    }

    /// Sends a task that may run anywhere to `child`, or finds it another place if that refuses it.
    pub(super) fn send_or_queue(&mut self, child: usize, job: Job, lines: &mut [Line], now: u64) {
        let (options, restless_at) = (*job.hold.options(), job.restless_at);
        let kind = options.target as usize;
        match self.send(child, job, Predecessors::new(), lines, now) {
            Ok(()) => {}
            Err((hold, Refusal::Later)) => {
                self.anywhere[kind].push_front(options.priority, Job { hold, restless_at })
            }
            // There it needs no copy.
            Err((hold, _)) if self.children[HOME].loads[kind].workers != 0 => {
                self.bind(HOME, hold, lines, now)
            }
            Err((hold, _)) => self.bind(child, hold, lines, now),
        }
    }

    /// The least busy child that has room and a task to take, with that task.
    fn choose(&mut self, kind: usize, now: u64) -> Option<(usize, Job)> {
        let is_restless = |child: &Child| {
            child.loads[kind]
                .drawn
                .peek()
                .is_some_and(|(_, job)| job.restless_at <= now || !child.is_open())
        };
        let victim =
            self.children.iter().position(|child| is_restless(child) && !child.is_idle(kind));
        let anywhere = self.anywhere[kind].peek().map(|(priority, _)| priority);
        let can_take =
            |child: &Child| match anywhere.is_some() || !child.loads[kind].drawn.is_empty() {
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
        let job = match child.loads[kind].drawn.peek().map(|(priority, _)| priority) {
            own @ Some(_) if own >= anywhere => self.children[index].loads[kind].drawn.pop(),
            _ => {
                self.anywhere[kind].pop().or_else(|| self.children[victim?].loads[kind].drawn.pop())
            }
        };
        Some((index, job?))
    }

    /// Takes the tasks that wait here and that `unwanted` picks.
    fn extract(&mut self, unwanted: impl Fn(&Hold) -> bool) -> Vec<Hold> {
        let (mut jobs, mut holds) = (Vec::new(), Vec::new());
        for Child { loads, bound, detained, .. } in &mut self.children {
            loads
                .iter_mut()
                .for_each(|load| load.drawn.extract(|job| unwanted(&job.hold), &mut jobs));
            bound.append(detained);
            for hold in std::mem::take(bound) {
                if unwanted(&hold) { holds.push(hold) } else { bound.push_back(hold) }
            }
        }
        self.anywhere
            .iter_mut()
            .for_each(|queue| queue.extract(|job| unwanted(&job.hold), &mut jobs));
        holds.into_iter().chain(jobs.into_iter().map(|job| job.hold)).collect()
    }

    /// `ids` have been given a fault.
    pub(super) fn interrupt(&mut self, ids: &[u64], lines: &mut [Line]) {
        let mut may_wait_here = false;
        for &id in ids {
            match self.flights.get(id) {
                Some(flight) if flight.hold.state().has(Flag::Faulted) => {
                    Command::Cancel(id).write(&mut lines[flight.child].out)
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
        self.fail_flights(|child| child != 0, why);
        self.extract(|_| true).into_iter().for_each(|hold| self.lose(hold, why));
    }
}
