//! The way of a task through the coordinator: it is admitted, queued, sent and answered, and may be
//! taken back in between. The scheduler only moves it from part to part.
//!
//! | part | owns |
//! |---|---|
//! | [`Child`] | how much work a child has |
//! | [`Placement`] | the ready tasks, and the choice of a child |
//! | [`Successors`] | the tasks that may be sent before they are ready |
//! | [`InFlight`] | the tasks that have been sent |
//! | [`Copies`] | where the data is |
//! | [`Poller`] | the search for idle workers |
//! | [`Outcomes`] | the nodes on their way back to the graph |

use std::sync::Arc;

use super::copies::{Copies, Refusal};
use super::in_flight::{InFlight, Predecessors, SentTask};
use super::link::Turn;
use super::load::{Child, Health, kind_of};
use super::outcomes::Outcomes;
use super::placement::{LATENCY, Placement, QueuedTask};
use super::rebalance::{self, Poller};
use super::results;
use super::successors::Successors;
use super::tree::Subtree;
use super::wire::{Command, Hello, Outcome, TaskMessage};
use crate::clock::NEVER;
use crate::engine::{IdleWorkers, taken_back};
use crate::error::error;
use crate::exec::pipeline::{self, TakenBack, can_pipeline, is_faulted};
use crate::graph::tile::Tile;
use crate::graph::{Hold, Kind, Options, Phase, Spec};
use crate::memory::directory::HOME;
use crate::{Engine, Error, Residence, TaskId};

pub(super) struct Scheduler {
    engine: Arc<Engine>,
    subtree: Subtree,
    pub(super) children: Vec<Child>,
    placement: Placement,
    successors: Successors,
    pub(super) in_flight: InFlight,
    /// `None` unless the children are ranks.
    pub(super) copies: Option<Copies>,
    poller: Poller,
    pub(super) outcomes: Outcomes,
    /// Why no task can run any more.
    broken: Option<Error>,
}

impl Scheduler {
    pub(super) fn new(
        engine: &Arc<Engine>,
        subtree: Subtree,
        hellos: &[Hello],
        copies: Option<Copies>,
    ) -> Self {
        Self {
            engine: engine.clone(),
            subtree,
            children: hellos.iter().map(Child::new).collect(),
            placement: Placement::new(hellos.len()),
            successors: Successors::new(subtree, copies.is_some()),
            in_flight: InFlight::default(),
            copies,
            poller: Poller::OFF,
            outcomes: Outcomes::new(engine.clone()),
            broken: None,
        }
    }

    /// Takes a node that has become ready.
    pub(super) fn admit(&mut self, hold: Hold, turn: &mut Turn) {
        self.engine.table().prefetch_all_after(&hold);
        self.successors.expected.remove(hold.id());
        self.queue(hold, None, turn);
    }

    /// Takes note of a new task that waits for `predecessors`.
    pub(super) fn expect(&mut self, id: u64, predecessors: Predecessors, turn: &mut Turn) {
        let table = self.engine.table();
        let task = table.lock(id).inspect(|task| table.prefetch_all_after(task.node()));
        if task.is_some_and(|task| can_pipeline(task.node())) {
            self.successors.expected.insert(id, predecessors);
            self.successors.candidates.push(id);
            self.send_pipelined(turn);
        }
    }

    /// Queues a ready node, or sends it if it has only one place to go. `movable_at` is given for
    /// a task that a child has returned.
    fn queue(&mut self, hold: Hold, movable_at: Option<u64>, turn: &mut Turn) {
        let (kind, Options { host, group_size, .. }) = (kind_of(&hold), *hold.options());
        match host {
            _ if is_faulted(&hold) => return self.outcomes.ended.push(hold),
            _ if let Some(why) = &self.broken => return self.outcomes.lose(hold, why),
            _ if hold.kind() != Kind::Hosted => return self.touch(hold, turn),
            Some(host) => return self.bind(self.subtree.locate(host.into()).0, hold, turn),
            None => self.poller.start(turn.now),
        }
        let copies = self.copies.as_mut().filter(|_| !hold.args().is_empty());
        let preferred =
            copies.and_then(|it| self.placement.preferred_child(&hold, it, &self.children));
        let (preferred, wait) = preferred.unzip();
        let queued =
            QueuedTask { hold, movable_at: movable_at.unwrap_or(turn.now + wait.unwrap_or(0)) };
        // Placement might send a task that was taken back to the same child again.
        let has_room = |child: &Child| child.is_open() && child.loads[kind].room() >= group_size;
        match movable_at
            .filter(|&at| at <= turn.now)
            .and_then(|_| self.children.iter().position(has_room))
        {
            Some(child) => self.send_or_queue(child, queued, turn),
            None => self.placement.backlogs[kind].push(preferred, queued),
        }
    }

    /// Sends what can be sent, and takes back what is stuck. Gives the time of the next call.
    pub(super) fn dispatch(&mut self, turn: &mut Turn) -> u64 {
        // A parked task with a fault will never run. Its successors may be running, so it does not
        // wait for them.
        let faulted = self.in_flight.parked.extract_if(|_, sent| is_faulted(&sent.hold));
        for (_, sent) in faulted.collect::<Vec<_>>() {
            self.place_again(Some(sent), turn);
        }
        (0..self.children.len()).for_each(|child| self.send_bound(child, turn));
        let mut next = NEVER;
        for kind in 0..self.placement.backlogs.len() {
            while let Some((child, queued)) = self.placement.choose(kind, &self.children, turn.now)
            {
                self.send_or_queue(child, queued, turn);
            }
            let Self { children, placement, in_flight, .. } = self;
            if !in_flight.tasks.is_empty() && children.iter().any(|child| child.is_idle(kind)) {
                next = next.min(rebalance::steal(kind, children, placement, in_flight, turn));
            }
        }
        self.send_pipelined(turn);
        let Self { engine, children, placement, in_flight, .. } = self;
        next.min(self.poller.poll(engine, children, placement, in_flight, turn))
    }

    /// Takes the answer of child `index` to a poll, and sends it tasks that fit its idle workers.
    pub(super) fn note_idle(&mut self, index: usize, idle: &[IdleWorkers], turn: &mut Turn) {
        self.children[index].note_idle(idle);
        // A task that names a host may be staged only if that is sure to be the idle one.
        let host = Some(self.subtree.child(index)).filter(|it| it.count == 1);
        let host = host.map(|it| (it.first - self.subtree.first) as u16);
        for kind in 0..self.placement.backlogs.len() {
            let room = self.children[index].loads[kind].room();
            if room != 0 && self.children[index].is_open() {
                let tasks = self.placement.take_fitting(index, kind, &self.children, turn.now);
                if !tasks.is_empty() || self.engine.completion.stage_more(kind as u8, host, room) {
                    self.poller.poll_soon(turn.now);
                }
                tasks.into_iter().for_each(|queued| self.send_or_queue(index, queued, turn));
            }
        }
    }

    /// Sends a task that must run in `child`, however much that has to do.
    fn bind(&mut self, child: usize, hold: Hold, turn: &mut Turn) {
        self.placement.bound[child].push_back(hold);
        self.send_bound(child, turn);
    }

    fn send_bound(&mut self, child: usize, turn: &mut Turn) {
        while let Some(hold) = self.placement.bound[child].pop_front() {
            let sent = match &self.children[child].health {
                Health::GivenUp(why) => {
                    let why = error!(WorkerDied, "cannot run: {why}, and is given up");
                    Err((hold, Refusal::Never(why)))
                }
                _ if !self.children[child].is_open() => Err((hold, Refusal::Later)),
                _ => self.send(child, hold, NEVER, Predecessors::new(), turn),
            };
            match sent {
                Ok(()) => {}
                Err((hold, Refusal::Faulted)) => self.outcomes.ended.push(hold),
                Err((hold, Refusal::Never(why))) => self.outcomes.fail(hold, why),
                Err((hold, Refusal::Blocked)) => self.placement.blocked[child].push_back(hold),
                Err((hold, Refusal::Later | Refusal::NotAhead)) => {
                    return self.placement.bound[child].push_front(hold);
                }
            }
        }
    }

    /// Sends a task that may run anywhere to `child`, or finds it another place if that refuses it.
    fn send_or_queue(&mut self, child: usize, queued: QueuedTask, turn: &mut Turn) {
        let (kind, QueuedTask { hold, movable_at }) = (kind_of(&queued.hold), queued);
        match self.send(child, hold, movable_at, Predecessors::new(), turn) {
            Ok(()) => {}
            Err((hold, Refusal::Faulted)) => self.outcomes.ended.push(hold),
            Err((hold, Refusal::Later)) => {
                self.placement.backlogs[kind].push_front(None, QueuedTask { hold, movable_at })
            }
            // The first child works on the caller's memory, so the task needs no copy there.
            Err((hold, _)) if self.children[HOME].loads[kind].workers != 0 => {
                self.bind(HOME, hold, turn)
            }
            Err((hold, _)) => self.bind(child, hold, turn),
        }
    }

    fn send_pipelined(&mut self, turn: &mut Turn) {
        while let Some(id) = self.successors.candidates.pop() {
            if self.broken.is_none()
                && let Some((child, hold, predecessors)) =
                    self.successors.take(id, &self.engine, &self.in_flight, &self.children)
            {
                if self.has_large_input_elsewhere(&hold, child) {
                    hold.shed(1);
                    continue;
                }
                let movable_at = if hold.options().host.is_some() { NEVER } else { turn.now };
                // If it is refused, it becomes ready in the usual way, when its predecessors end.
                if let Err((hold, _)) = self.send(child, hold, movable_at, predecessors, turn) {
                    hold.shed(1);
                }
            }
        }
    }

    /// Whether `task` would lose more by moving its input to `child` than it gains by being pipelined.
    fn has_large_input_elsewhere(&mut self, task: &Hold, child: usize) -> bool {
        // Moving a byte is taken to cost a nanosecond.
        let is_large = |tile: Tile| tile.area() as u64 > LATENCY;
        task.options().host.is_none()
            && task.args().iter().filter(|arg| arg.reads()).filter_map(Tile::of).any(is_large)
            && (self.copies.as_mut())
                .and_then(|copies| self.placement.preferred_child(task, copies, &self.children))
                .is_some_and(|(best, wait)| best != child && wait > 2 * LATENCY)
    }

    /// Sends a task and its data to `child`, pipelined behind `predecessors` if there are any.
    fn send(
        &mut self,
        child: usize,
        hold: Hold,
        movable_at: u64,
        predecessors: Predecessors,
        turn: &mut Turn,
    ) -> Result<(), (Hold, Refusal)> {
        let is_for_rank = self.copies.is_some() && child != HOME;
        // Under the lock, so that whoever gives it a fault knows whether it may have started.
        let locked = hold.lock();
        let is_faulted = is_faulted(&hold);
        hold.set_whereabouts((!is_faulted).then(|| (0, self.subtree.child(child).first)));
        if is_for_rank && !is_faulted {
            results::begin(&hold);
        }
        drop(locked);
        let (spec, options) = (hold.spec(), hold.options());
        let args = if spec.has(Spec::STAGED) { &hold.staged().args } else { hold.args() };
        let args = match self.copies.as_mut().filter(|_| !args.is_empty()) {
            _ if is_faulted => return Err((hold, Refusal::Faulted)),
            None => Ok(args),
            Some(copies) => match self.in_flight.blocks(child, args, copies) {
                true => Err(Refusal::Blocked),
                false => (copies.acquire(child, args, !predecessors.is_empty(), turn))
                    .map(|()| copies.translate(child, args)),
            },
        };
        let args = match args {
            Ok(args) => args,
            Err(refusal) => {
                hold.set_whereabouts(None);
                self.children[child].is_full = matches!(refusal, Refusal::Later);
                return Err((hold, refusal));
            }
        };
        if is_for_rank {
            results::send_inputs(&hold, &mut turn.channels[child]);
        }
        let host = options.host.map(|host| self.subtree.locate(host.into()).1 as u16);
        let message = TaskMessage {
            remote_id: hold.id(),
            callable: [self.engine.registry.known_as(spec.callable), spec.callable],
            options: Options { host, ..*options },
            is_traced: spec.has(Spec::TRACED),
            args,
            params: hold.params(),
        };
        turn.send(child, Command::Run(message));
        self.successors.note_sent(&hold);
        let load = &mut self.children[child].loads[kind_of(&hold)];
        load.count(&hold, !predecessors.is_empty(), 1, turn.now);
        load.movable_at = load.movable_at.min(movable_at);
        if movable_at != NEVER || spec.has(Spec::STAGED) {
            self.poller.start(turn.now);
        }
        self.in_flight.insert(hold, child, predecessors, movable_at, turn.now);
        Ok(())
    }

    /// Sends an event or a buffer's release to the first child, which answers once its bytes may be
    /// used at home.
    fn touch(&mut self, hold: Hold, turn: &mut Turn) {
        let copies = self.copies.as_mut().expect("only a worker with copies hands over events");
        if hold.kind() == Kind::Free {
            let buffer = Tile::of(&hold.args()[0]).expect("a buffer has bytes");
            copies.free(buffer, turn);
            // A first child with hosts of its own has to forget its residence too.
            turn.send(HOME, Command::Reside(buffer.start..buffer.end(), Residence::Home));
        }
        let is_taken = copies.acquire(HOME, hold.args(), false, turn).is_ok();
        debug_assert!(is_taken, "home needs no room");
        turn.send(HOME, Command::Touch(hold.id(), hold.args()));
        self.in_flight.insert(hold, HOME, Predecessors::new(), NEVER, turn.now);
    }

    /// Takes the answer of `child` for task `id`. False if it has no such task.
    pub(super) fn answer(
        &mut self,
        child: usize,
        id: u64,
        outcome: Outcome,
        turn: &mut Turn,
    ) -> bool {
        if self.in_flight.at(child, id).is_none() {
            return false;
        }
        let sent = self.remove_in_flight(id, turn.now);
        if !matches!(outcome, Outcome::Succeeded) {
            turn.send(child, Command::Forget(id));
            sent.hold.set_whereabouts(None);
        }
        match outcome {
            Outcome::Returned if sent.is_asked_back && sent.successors != 0 => {
                _ = self.in_flight.parked.insert(id, sent)
            }
            Outcome::Returned => self.place_again(Some(sent), turn),
            _ => {
                self.children[child].loads.iter_mut().for_each(|load| load.is_saturated = false);
                self.release_data(&sent);
                let unparked = self.in_flight.unlink(sent.movable_predecessor);
                self.place_again(unparked, turn);
                match (&self.broken, outcome) {
                    // A rank is lost, so the task may have run without its input.
                    (Some(why), _) => self.outcomes.lose(sent.hold, why),
                    (_, Outcome::Failed(why)) => self.outcomes.fail(sent.hold, why),
                    _ => self.outcomes.succeed(sent.hold),
                }
            }
        }
        true
    }

    fn remove_in_flight(&mut self, id: u64, now: u64) -> SentTask {
        let sent = self.in_flight.tasks.remove(id).expect("it is in flight");
        self.engine.table().prefetch_all_after(&sent.hold);
        if sent.hold.kind() == Kind::Hosted {
            let load = &mut self.children[sent.child].loads[kind_of(&sent.hold)];
            load.count(&sent.hold, !sent.predecessors.is_empty(), -1, now);
        }
        self.successors.note_answer();
        sent
    }

    /// Notes that a task which is no longer in flight does not need its data in the child any more.
    fn release_data(&mut self, sent: &SentTask) {
        let cancelled = &mut self.in_flight.cancelled;
        let was_cancelled = !cancelled.is_empty() && cancelled.remove(&sent.hold.id());
        if was_cancelled {
            self.placement.unblock(sent.child);
        }
        if let Some(copies) = self.copies.as_mut().filter(|_| !sent.hold.args().is_empty()) {
            copies.release(sent.child, sent.hold.args(), was_cancelled);
            self.children.iter_mut().for_each(|child| child.is_full = false);
        }
    }

    /// Takes back a task that its child has `returned`, and then each parked predecessor that was
    /// waiting only for that.
    fn place_again(&mut self, mut returned: Option<SentTask>, turn: &mut Turn) {
        while let Some(sent) = returned {
            self.release_data(&sent);
            let (id, hold, predecessors) = (sent.hold.id(), sent.hold, sent.predecessors);
            if sent.is_wanted_above {
                hold.lock().fail(taken_back());
            }
            let movable_at =
                Some(sent.movable_at).filter(|&at| at != NEVER && predecessors.is_empty());
            match &self.broken {
                Some(why) => self.outcomes.lose(hold, why),
                None => match pipeline::take_back(hold, &mut self.outcomes.ended) {
                    TakenBack::Ready(hold) => self.queue(hold, movable_at, turn),
                    TakenBack::Waiting => self.successors.expected.insert(id, predecessors),
                    TakenBack::Ended => {}
                },
            }
            returned = self.in_flight.unlink(sent.movable_predecessor);
        }
    }

    /// Ends those of `tasks` that have not started, for the worker above to place again. Those that
    /// have gone on to a child are ended if that returns them.
    pub(super) fn give_back(&mut self, mut tasks: Vec<TaskId>, turn: &mut Turn) {
        let mut is_asked = vec![false; self.children.len()];
        tasks.retain(|&TaskId(id)| {
            let Some(sent) = self.in_flight.get_mut(id) else { return true };
            sent.is_wanted_above = sent.can_be_taken_back();
            is_asked[sent.child] |= sent.is_wanted_above;
            false
        });
        self.engine.completion.withdraw(tasks.into_iter());
        for (index, child) in self.children.iter_mut().enumerate().filter(|it| is_asked[it.0]) {
            rebalance::take_back_all(index, child, &mut self.in_flight, turn);
        }
    }

    /// Cancels the tasks `ids`, which have been given a fault, whether they are in flight or queued.
    pub(super) fn interrupt(&mut self, ids: &[u64], turn: &mut Turn) {
        let is_ready =
            |id| self.engine.table().state(id).is_some_and(|it| it.phase() == Phase::Ready);
        let mut may_be_queued = false;
        for &id in ids {
            match self.in_flight.tasks.get(id) {
                Some(sent) if is_faulted(&sent.hold) => turn.send(sent.child, Command::Cancel(id)),
                Some(_) => {}
                None => may_be_queued |= is_ready(id),
            }
        }
        if may_be_queued {
            self.outcomes.ended.extend(self.placement.extract(is_faulted));
        }
    }

    /// Notes that `child` will not start the cancelled task `id`, so that a wait for the task can
    /// return before its predecessors have ended.
    pub(super) fn note_released(&mut self, child: usize, id: u64) {
        let sent = self.in_flight.tasks.get(id).filter(|sent| sent.child == child);
        if let Some(sent) = sent.filter(|_| self.in_flight.cancelled.insert(id)) {
            self.copies.iter_mut().for_each(|it| it.release_inputs(child, sent.hold.args()));
            self.outcomes.release(&sent.hold);
        }
    }

    /// Fails the tasks of the children that are `lost`.
    pub(super) fn fail_in_flight(&mut self, lost: impl Fn(usize) -> bool, why: &Error) {
        let parked = self.in_flight.parked.extract_if(|_, sent| lost(sent.child));
        let mut tasks: Vec<_> = parked.map(|(_, sent)| sent).collect();
        let ids = self.in_flight.select(|sent| lost(sent.child));
        tasks.extend(ids.into_iter().map(|id| self.remove_in_flight(id, 0)));
        for sent in tasks {
            self.release_data(&sent);
            self.outcomes.lose(sent.hold, why);
        }
    }

    /// Fails every task, but for those that the first child has yet to answer for.
    pub(super) fn give_up(&mut self, why: &Error) {
        (self.broken, self.copies) = (Some(why.clone()), None);
        self.children[1..].iter_mut().for_each(|it| it.health = Health::GivenUp(why.clone()));
        self.fail_in_flight(|child| child != HOME, why);
        self.placement.extract(|_| true).into_iter().for_each(|it| self.outcomes.lose(it, why));
    }
}
