//! The two ways to block: as a caller, who may borrow a seat and run tasks, and as a task, which
//! has a seat and lends it. Both collect the children's answers, spin a little, and then sleep.

use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashSet;

use super::Engine;
use super::frame::{Context, Running};
use super::run::Hand;
use crate::Result;
use crate::clock::{self, NEVER, US};
use crate::error::{ensure, error};
use crate::graph::{Flag, Hold, Kind, Node, Options, Phase};
use crate::limits::{MAX_BLOCKED_TASKS, MAX_NESTING_DEPTH};
use crate::pool::Visitor;
use crate::spin::Spin;

/// With more tasks than this in the rings, a waiter collects in batches.
const DEEP: usize = 16;

/// Which tasks a caller would do well to run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Help {
    None,
    Only(u64),
    Any,
}

/// Something to wait for.
pub(super) trait Goal {
    fn is_reached(&mut self) -> bool;

    /// Sees to it that the waiters are woken when the goal may have been reached. False if it has
    /// been already.
    fn watch(&mut self) -> bool;

    fn help(&self) -> Help;

    /// The task that is waited for, if it is one.
    fn task(&self) -> Option<u64> {
        None
    }
}

/// A caller that may run tasks.
struct Helper<'a> {
    engine: &'a Engine,
    hand: Hand,
    /// False once it has had to give its seat to someone else.
    is_willing: bool,
    is_asking: bool,
    may_ask: bool,
}

impl Helper<'_> {
    fn is_seated(&self) -> bool {
        self.hand.seat.borrow().is_some()
    }

    fn sit_down(&mut self) -> bool {
        let threads = &self.engine.threads;
        if self.is_seated() {
            return true;
        }
        let Some(seat) = threads.seating.borrow(self.is_asking) else {
            // A pool thread would otherwise share a CPU with this one, turn after turn.
            if std::mem::take(&mut self.may_ask) {
                self.is_asking = true;
                threads.seating.ask(true, || threads.has_work());
            }
            return false;
        };
        self.is_asking = false;
        self.hand.seat.replace(Some(seat));
        threads.caller_is_seated(true);
        true
    }

    fn stand_up(&mut self) {
        let threads = &self.engine.threads;
        if std::mem::take(&mut self.is_asking) {
            threads.seating.ask(false, || threads.has_work());
        }
        if let Some(seat) = self.hand.seat.take() {
            threads.caller_is_seated(false);
            threads.give_back(seat);
        }
    }

    /// Runs what `goal` calls for. False if there was nothing.
    fn help(&mut self, goal: &mut impl Goal, deadline: u64) -> bool {
        let engine = self.engine;
        if self.is_seated() && engine.threads.seating.is_wanted() {
            self.stand_up();
            self.is_willing = false;
        }
        let found = match goal.help() {
            _ if !self.is_willing => None,
            Help::Only(id) if self.sit_down() => engine.table.claim(id),
            Help::Any if (self.is_seated() || engine.threads.has_work()) && self.sit_down() => {
                engine.find(&self.hand)
            }
            _ => None,
        };
        let Some(hold) = found else { return false };
        let (only_one, mut runs) = (goal.help() != Help::Any && deadline == NEVER, 0_u32);
        engine.work(&self.hand, hold, || {
            runs = runs.wrapping_add(1);
            only_one
                || goal.is_reached()
                || deadline != NEVER && runs.is_multiple_of(32) && clock::now() >= deadline
        });
        true
    }
}

impl Drop for Helper<'_> {
    fn drop(&mut self) {
        self.stand_up();
    }
}

impl Engine {
    /// Waits until `goal` is reached, which gives true, or until `deadline`. It runs tasks meanwhile
    /// only if it `may_help`.
    pub(super) fn block(
        &self,
        context: Context<'_>,
        goal: &mut impl Goal,
        deadline: u64,
        may_help: bool,
    ) -> Result<bool> {
        match context {
            Context::Outside => self.block_caller(goal, deadline, may_help && self.config.helping),
            Context::Guest => self.block_caller(goal, deadline, false),
            Context::Task(running) => self.block_task(running, goal, deadline, may_help),
            Context::Callback(_) if goal.is_reached() => Ok(true),
            Context::Callback(_) => {
                Err(error!(InvalidArgument, "a completion callback cannot wait for tasks"))
            }
        }
    }

    fn busy_children(&self) -> usize {
        (self.pools[0].busy() + self.pools[1].busy()) as usize
    }

    /// Whether a CPU is left for a waiter to spin on.
    fn has_spare_cpu(&self) -> bool {
        self.busy_children() < self.cpus
    }

    /// One look at the children. True if they had answered.
    #[inline]
    fn look_around(&self, hand: &Hand, spin: &mut Spin) -> bool {
        let harvest = self.collect(Some(hand), Visitor::Waiter);
        spin.let_batch_gather(3 * US, || harvest.in_rings > DEEP && self.has_spare_cpu());
        harvest.ended != 0
    }

    fn block_caller(&self, goal: &mut impl Goal, deadline: u64, is_willing: bool) -> Result<bool> {
        self.threads.end_stream();
        let mut helper = Helper {
            engine: self,
            hand: Hand::new(None),
            is_willing,
            is_asking: false,
            may_ask: true,
        };
        let mut spin = Spin::new(self.patience);
        // A look at a task that was just posted would take its cell from the child that runs it.
        if self.busy_children() == 1 && goal.task().is_some() && !goal.is_reached() {
            Spin::hold_off();
        }
        while !goal.is_reached() {
            let progressed =
                self.look_around(&helper.hand, &mut spin) | helper.help(goal, deadline);
            if progressed {
                spin = Spin::new(self.patience);
            } else if self.has_spare_cpu() && spin.again() {
                continue;
            }
            if deadline != NEVER && !goal.is_reached() && clock::now() >= deadline {
                return Ok(false);
            }
            if !progressed {
                helper.stand_up();
                self.threads.caller_leaves();
                self.sleep(goal, deadline, || false)?;
            }
        }
        Ok(true)
    }

    /// Sleeps until `goal` may have been reached, `deadline` has come or `is_called`.
    fn sleep(
        &self,
        goal: &mut impl Goal,
        deadline: u64,
        is_called: impl Fn() -> bool,
    ) -> Result<()> {
        self.pools.iter().for_each(|pool| pool.caller_leaves());
        let mut usable = Ok(());
        self.waiters.sleep(clock::until(deadline), || {
            goal.watch() && !is_called() && {
                usable = self.check_usable();
                usable.is_ok()
            }
        });
        usable
    }

    fn block_task(
        &self,
        running: &Running<'_>,
        goal: &mut impl Goal,
        deadline: u64,
        may_help: bool,
    ) -> Result<bool> {
        let hand = running.hand;
        let mut spin = Spin::new(self.threads.patience);
        let callable = self.callable_of_node(running.hold.spec().callable);
        // The least depth of the pinned tasks that this thread runs while it is blocked.
        let mut pinned_from = match callable.is_some_and(|callable| callable.keeps_thread) {
            true => MAX_NESTING_DEPTH + 1,
            false => running.hold.order().depth + 1,
        };
        let mut is_checked = false;
        while !goal.is_reached() {
            let found = may_help.then(|| self.find_for_blocked(running, pinned_from)).flatten();
            if let Some(hold) = found {
                self.run_one(hand, hold, 0);
                spin = Spin::new(self.threads.patience);
                continue;
            }
            self.look_around(hand, &mut spin);
            if !self.threads.seating.is_wanted() && self.has_spare_cpu() && spin.again() {
                continue;
            }
            if let Some(id) = goal.task().filter(|&id| {
                !std::mem::replace(&mut is_checked, true) && !self.descends(id, running.hold)
            }) {
                let tasks =
                    self.contexts().filter_map(Context::task).map(|running| running.hold.id());
                let tasks = tasks.chain(self.gangs_that_need(hand.thread));
                self.link_all();
                ensure!(
                    !self.held_up_by(tasks.collect()).contains(&id),
                    "task {id} cannot end before the task that waits for it"
                );
                // Any task pinned here may be one that it needs. Each is run on top of this one.
                if self.contexts().count() < MAX_NESTING_DEPTH as usize {
                    pinned_from = 0;
                }
                continue;
            }
            if deadline != NEVER && clock::now() >= deadline {
                return Ok(goal.is_reached());
            }
            let is_called = || may_help && self.threads.has_pinned_below(hand.thread, pinned_from);
            self.without_seat(running, || {
                while !goal.is_reached() && !is_called() && clock::now() < deadline {
                    self.sleep(goal, deadline, is_called)?;
                }
                Ok(())
            })?;
        }
        Ok(true)
    }

    /// The unfinished groups that are pinned to `thread`, and cannot start while it is in a task.
    fn gangs_that_need(&self, thread: Option<usize>) -> Vec<u64> {
        let Some(thread) = thread.filter(|_| self.has_pinned_gangs.load(Relaxed)) else {
            return Vec::new();
        };
        let needs_it = |node: &Node| {
            let Options { pin, group_size, .. } = *node.options();
            node.kind() == Kind::Thread
                && node.state().phase() != Phase::Running
                && group_size > 1
                && pin.is_some_and(|first| (first..first + group_size).contains(&(thread as u32)))
        };
        let unfinished = self.table.unfinished();
        unfinished.filter(|&id| self.table.lock(id).is_some_and(|it| needs_it(it.node()))).collect()
    }

    /// Whether `id` is nested in `ancestor`, or has ended.
    fn descends(&self, id: u64, ancestor: &Hold) -> bool {
        self.table.lock(id).is_none_or(|other| {
            other.node().lineage().skip(1).any(|outer| outer.id() == ancestor.id())
        })
    }

    /// A task that may run on top of a blocked one: a descendant, which cannot be waiting for it,
    /// or one that no other thread can run.
    fn find_for_blocked(&self, running: &Running<'_>, pinned_from: u32) -> Option<Hold> {
        let seat = running.hand.seat();
        while let Some(id) = seat.pop() {
            if !self.descends(id, running.hold) {
                seat.push(id);
                self.threads.seating.notify();
                break;
            }
            if let Some(hold) = self.table.claim(id) {
                return Some(hold);
            }
        }
        std::iter::from_fn(|| self.threads.pop_pinned_below(running.hand.thread, pinned_from))
            .find_map(|id| self.table.claim(id))
    }

    /// Lends the task's seat while it does `sleep`, with a thread to sit in it.
    fn without_seat(
        &self,
        running: &Running<'_>,
        sleep: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let is_pool_thread = running.hand.thread.is_some();
        if is_pool_thread {
            let mut staff = self.staff.lock();
            let blocked = self.blocked.load(Relaxed) + 1;
            ensure!(
                blocked <= MAX_BLOCKED_TASKS,
                "too many tasks are blocked in a wait; the limit is {MAX_BLOCKED_TASKS}"
            );
            if staff.threads.len() < self.threads.len() + blocked {
                self.hire(&mut staff, Vec::new())?;
            }
            self.blocked.fetch_add(1, Relaxed);
        }
        let is_alone = running.hold.options().group_size == 1;
        running.hold.lock().set(Flag::Resting, is_alone);
        self.threads.give_back(running.hand.seat.take().expect("a running task has a seat"));
        self.threads.caller_leaves();
        let slept = sleep();
        running.hand.seat.replace(Some(self.threads.seating.claim()));
        running.hold.lock().set(Flag::Resting, false);
        self.blocked.fetch_sub(is_pool_thread.into(), Relaxed);
        slept
    }

    /// The unfinished nodes that cannot end before one of `tasks` has, and those themselves. It
    /// follows edges, so `link_all` comes first.
    pub(super) fn held_up_by(&self, mut tasks: Vec<u64>) -> FxHashSet<u64> {
        let mut found = FxHashSet::default();
        while let Some(id) = tasks.pop() {
            if found.insert(id)
                && let Some(locked) = self.table.lock(id)
            {
                tasks.extend(
                    locked.node().successors().chain(locked.node().parent()).map(|node| node.id()),
                );
            }
        }
        found
    }
}
