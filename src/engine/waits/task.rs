//! Waiting inside a thread task. The task first runs, on its own stack, the tasks that its goal
//! needs: those that are nested in it, and those that are pinned to its thread. Then it lends its
//! permit to another thread and sleeps.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::wait_graph::Needs;
use super::{Goal, Waits};
use crate::Result;
use crate::clock::{self, MS, NEVER};
use crate::engine::context::Running;
use crate::engine::executors::FIRST_THREAD;
use crate::engine::task_graph::{is_nested_in, task_depth};
use crate::error::ensure;
use crate::exec::threads::{Inbox, Topic};
use crate::graph::{Flag, Guard, Hold};
use crate::limits::{MAX_BLOCKED_TASKS, MAX_NESTING_DEPTH};
use crate::spin::Spin;

/// How many queued tasks are looked at for one that is needed. Beyond those it is cheaper to leave
/// them to another thread, or to a thorough search.
const MOST_LOOKED_AT: usize = 8;
/// The first and the longest pause before a thorough search of the inbox. Its time grows with the
/// graph, and most waits are over before the first.
const SEARCH_PAUSES: (u64, u64) = (MS, 256 * MS);

/// The search for the pinned tasks that a blocked task has to run, since no other thread can.
struct PinnedWork<'a> {
    inbox: &'a Inbox,
    thread: usize,
    /// Those that have been found to be needed, the next one last.
    found: Vec<u64>,
    /// `Inbox::arrivals` at the last look, unless something has happened since.
    arrivals: Option<u64>,
    /// The time of the next thorough search, and the pause before it.
    next_search: u64,
    pause: u64,
}

impl PinnedWork<'_> {
    fn has_news(&self) -> bool {
        self.arrivals != Some(self.inbox.arrivals())
    }
}

struct Blocked<'a, G> {
    waits: &'a Waits,
    running: &'a Running<'a>,
    goal: &'a mut G,
    deadline: u64,
    needs: Needs,
    pinned: Option<PinnedWork<'a>>,
}

impl<G: Goal> Blocked<'_, G> {
    /// Starts a needed task from the top of the permit's deque, where the nested ones are. Those
    /// cannot be waiting for the blocked task, and their depth bounds the stack.
    fn take_nested(&mut self) -> Option<Hold> {
        let (waits, permit) = (self.waits, self.running.thread_cx.permit());
        let (mut passed, mut found) = (SmallVec::<[u64; MOST_LOOKED_AT]>::new(), None);
        while found.is_none()
            && passed.len() < MOST_LOOKED_AT
            && let Some(id) = permit.pop()
        {
            if !waits.graph.is_queued(id) {
                continue;
            }
            let is_nested = waits.graph.descends(id, self.running.hold.id());
            if is_nested && self.needs.contains(&waits.graph.table, self.goal, id) {
                found = waits.graph.table.claim(id);
                continue;
            }
            passed.push(id);
            if !is_nested {
                break;
            }
        }
        passed.iter().rev().for_each(|&id| permit.push(id));
        if !passed.is_empty() {
            waits.executors.threads.permits.notify();
        }
        found
    }

    /// Leapfrogging: if another thread has stolen the awaited task, starts one that is nested in that,
    /// from the thief's deque. Otherwise this thread would idle for as long as the thief has work.
    fn take_from_thief(&self) -> Option<Hold> {
        let (graph, threads) = (&self.waits.graph, &self.waits.executors.threads);
        let (awaited, permit) = (self.goal.task()?, self.running.thread_cx.permit());
        let thief = graph.table.whereabouts(awaited)?.0.checked_sub(FIRST_THREAD)?;
        // The whereabouts of a pinned task name a thread, and not a permit.
        let is_stolen = |task: Guard<'_>| {
            task.node().options().pin.is_none() && is_nested_in(task.node(), self.running.hold.id())
        };
        if thief == permit.index
            || !threads.deques.has_queued(thief)
            || !graph.table.lock(awaited).is_some_and(is_stolen)
        {
            return None;
        }
        let id = std::iter::from_fn(|| threads.deques.steal_oldest(thief))
            .find(|&id| graph.is_queued(id))?;
        let found = graph.table.claim_if(id, |node| is_nested_in(node, awaited));
        if found.is_none() {
            // In this thread's deque, an unrelated task would hide the nested ones.
            match graph.descends(id, self.running.hold.id()) {
                true => permit.push(id),
                false => threads.push_shared(0, [id]),
            }
            threads.permits.notify();
        }
        found
    }

    /// Looks for needed tasks in the inbox, if there is a reason to. True if some have been found.
    fn look_for_pinned(&mut self) -> bool {
        let (waits, goal, running) = (self.waits, &*self.goal, self.running);
        let Some(pinned) = &mut self.pinned else { return false };
        if pinned.found.is_empty() && pinned.has_news() {
            pinned.arrivals = Some(pinned.inbox.arrivals());
            let is_here = |&id: &u64| {
                let pin = waits.graph.table.lock(id).and_then(|task| task.node().options().pin);
                pin == Some(pinned.thread as u32) && waits.graph.is_queued(id)
            };
            if !pinned.inbox.is_empty() {
                let mut needs = Needs::brief(Some(running.hold.id()));
                let is_of_use = |&id: &u64| {
                    !waits.graph.is_queued(id)
                        || needs.contains(&waits.graph.table, goal, id)
                        || waits.is_inner_work_of_another(running, id)
                };
                let first = || pinned.inbox.peek(MOST_LOOKED_AT).into_iter().find(is_of_use);
                pinned.found.extend(goal.task().filter(is_here).or_else(first));
            }
        }
        if pinned.found.is_empty() && !pinned.inbox.is_empty() {
            let now = clock::now();
            if now >= pinned.next_search.min(self.deadline) {
                let (tasks, has_stalled) =
                    (pinned.inbox.peek(usize::MAX), pinned.pause == SEARCH_PAUSES.1);
                pinned.found = waits.needed_among(running, goal, tasks, has_stalled);
                pinned.found.reverse();
                pinned.pause = (2 * pinned.pause).min(SEARCH_PAUSES.1);
                pinned.next_search = NEVER;
            }
            pinned.next_search = pinned.next_search.min(now + pinned.pause);
        }
        !pinned.found.is_empty()
    }

    fn take_pinned(&mut self) -> Option<Hold> {
        while self.look_for_pinned() {
            let pinned = self.pinned.as_mut()?;
            let id = pinned.found.pop()?;
            pinned.inbox.remove(id);
            (pinned.arrivals, pinned.pause) = (None, SEARCH_PAUSES.0);
            if let Some(hold) = self.waits.graph.table.claim(id) {
                return Some(hold);
            }
        }
        None
    }

    fn is_late(&self) -> bool {
        self.deadline != NEVER && clock::now() >= self.deadline
    }

    /// Sleeps, without its permit, until the goal is reached, the time is up or it has a task to
    /// run.
    fn sleep(&mut self) -> Result<()> {
        let (waits, running, is_timed) = (self.waits, self.running, self.deadline != NEVER);
        let register = |id: Option<u64>| {
            id.map(|id| waits.wait_for_task_in(running, id, is_timed)).transpose()
        };
        let mut awaited = self.goal.task();
        let mut _registration = register(awaited)?;
        if self.is_late() {
            return Ok(());
        }
        waits.without_permit(running, || {
            while !self.goal.is_reached() && !self.look_for_pinned() && !self.is_late() {
                if self.goal.task() != awaited {
                    awaited = self.goal.task();
                    _registration = register(awaited)?;
                }
                let pinned = self.pinned.as_ref();
                let search =
                    pinned.filter(|it| !it.inbox.is_empty()).map_or(NEVER, |it| it.next_search);
                let topic = pinned.map(|pinned| Topic::Pinned(pinned.thread));
                let has_news = || pinned.is_some_and(PinnedWork::has_news);
                waits.sleep(self.goal, self.deadline.min(search), topic, has_news)?;
            }
            Ok(())
        })
    }
}

impl Waits {
    /// Whether task `id` is nested in some other task, and deeper than `running` is. That one may well
    /// be waiting for it, and the depth bounds the stack.
    fn is_inner_work_of_another(&self, running: &Running<'_>, id: u64) -> bool {
        self.graph.table.lock(id).is_some_and(|task| {
            task_depth(task.node()) > running.hold.order().depth
                && !is_nested_in(task.node(), running.hold.id())
        })
    }

    /// Starts the awaited task `id` if it is nested in `running`, and is in a deque.
    #[inline(always)]
    fn take_awaited(&self, running: &Running<'_>, id: u64) -> Option<Hold> {
        let hold = self.graph.table.claim_if(id, |node| {
            let options = node.options();
            is_nested_in(node, running.hold.id()) && options.pin.is_none() && options.priority == 0
        })?;
        if running.thread_cx.permit().prune(|id| self.graph.is_queued(id)) {
            self.executors.threads.permits.notify();
        }
        Some(hold)
    }

    /// [`Waits::block`] for a task.
    #[inline]
    pub(super) fn block_task(
        &self,
        running: &Running<'_>,
        goal: &mut impl Goal,
        deadline: u64,
        may_help: bool,
    ) -> Result<bool> {
        // The usual wait of a recursive program.
        while may_help && let Some(hold) = goal.task().and_then(|id| self.take_awaited(running, id))
        {
            self.runner.run_one(running.thread_cx, hold, 0);
            if goal.is_reached() {
                return Ok(true);
            }
        }
        self.block_task_for_long(running, goal, deadline, may_help)
    }

    #[inline(never)]
    fn block_task_for_long(
        &self,
        running: &Running<'_>,
        goal: &mut impl Goal,
        deadline: u64,
        may_help: bool,
    ) -> Result<bool> {
        let (thread_cx, needs) = (running.thread_cx, Needs::brief(Some(running.hold.id())));
        let pinned = self.pinned_work(running);
        let mut blocked = Blocked { waits: self, running, goal, deadline, needs, pinned };
        let (mut spin, mut has_news) = (Spin::new(self.executors.threads.spin_budget), true);
        while !blocked.goal.is_reached() {
            let awaited = || blocked.goal.task().and_then(|id| self.take_awaited(running, id));
            let mut found = may_help.then(awaited).flatten();
            if found.is_none() && may_help && has_news && blocked.goal.may_need_queued_tasks() {
                found = blocked.take_nested();
            }
            let found = found.or_else(|| blocked.take_pinned());
            if let Some(hold) = found.or_else(|| may_help.then(|| blocked.take_from_thief())?) {
                self.runner.run_one(thread_cx, hold, 0);
                (spin, has_news) = (Spin::new(self.executors.threads.spin_budget), true);
            } else {
                has_news = self.look_around(thread_cx, &mut spin);
                if has_news
                    || !self.executors.threads.permits.is_wanted()
                        && self.executors.has_spare_cpu()
                        && spin.again()
                {
                    if !has_news || !blocked.is_late() {
                        continue;
                    }
                } else {
                    blocked.sleep()?;
                    // Even if the time is up: a loop of short waits has to make progress too.
                    blocked
                        .take_pinned()
                        .into_iter()
                        .for_each(|hold| self.runner.run_one(thread_cx, hold, 0));
                }
            }
            if blocked.is_late() {
                return Ok(blocked.goal.is_reached());
            }
        }
        Ok(true)
    }

    /// `None` if `running` must not run pinned tasks: it keeps its thread to itself, or the stack
    /// is already twice as deep as nesting alone could make it.
    fn pinned_work(&self, running: &Running<'_>) -> Option<PinnedWork<'_>> {
        let (thread, inbox) =
            running.thread_cx.thread.zip(self.executors.threads.inbox(running.thread_cx.thread))?;
        let callable = self.registry.callable_of_node(running.hold.spec().callable);
        let stacked =
            self.life.contexts().count().saturating_sub(running.hold.order().depth as usize);
        let may_run = !callable.is_some_and(|callable| callable.keeps_thread)
            && stacked < MAX_NESTING_DEPTH as usize;
        let (found, pause) = (Vec::new(), SEARCH_PAUSES.0);
        may_run.then_some(PinnedWork {
            inbox,
            thread,
            found,
            arrivals: None,
            next_search: NEVER,
            pause,
        })
    }

    /// Gives up the task's permit for the duration of `sleep`, and sees to it that there is a
    /// thread to use it.
    fn without_permit(
        &self,
        running: &Running<'_>,
        sleep: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let is_pool_thread = running.thread_cx.thread.is_some();
        if is_pool_thread {
            let mut handles = self.runner.handles.lock();
            let blocked = self.executors.threads.blocked.load(Relaxed) + 1;
            ensure!(
                blocked <= MAX_BLOCKED_TASKS,
                "too many tasks are blocked in a wait; the limit is {MAX_BLOCKED_TASKS}"
            );
            // With fewer, the worker is stopping and has taken the handles, and a new thread's index
            // would be that of another.
            let permits = self.executors.threads.len();
            if (permits..permits + blocked).contains(&handles.len()) {
                self.runner.spawn_thread(&mut handles, Vec::new())?;
            }
            self.executors.threads.blocked.fetch_add(1, Relaxed);
        }
        let is_alone = running.hold.options().group_size == 1;
        running.hold.lock().set(Flag::Resting, is_alone);
        self.executors
            .threads
            .give_back(running.thread_cx.permit.take().expect("a running task has a permit"));
        self.executors.threads.caller_leaves();
        let slept = sleep();
        running.thread_cx.permit.replace(Some(self.executors.threads.claim()));
        running.hold.lock().set(Flag::Resting, false);
        self.executors.threads.blocked.fetch_sub(is_pool_thread.into(), Relaxed);
        slept
    }
}
