//! Waiting as a caller, outside the worker's tasks. A caller collects the children's answers, may
//! borrow a permit to run the tasks that its goal needs, spins a little, and then sleeps.

use super::wait_graph::Needs;
use super::{Goal, Waits};
use crate::Result;
use crate::clock::{self, MS, NEVER, US};
use crate::engine::context::{Context, ThreadContext};
use crate::engine::runner::Policy;
use crate::error::{ensure, error};
use crate::exec::pool::Collector;
use crate::exec::threads::{Member, Topic};
use crate::graph::{Hold, Node, Phase};
use crate::spin::Spin;

/// With more tasks than this in the rings, a waiter collects in batches.
const DEEP: usize = 16;
/// A caller with a deadline looks at the clock once in this many tasks.
const CLOCK_EVERY: u32 = 32;
/// Between two calls of the interrupt hook. It is about as long as people do not notice.
const HOOK_INTERVAL: u64 = 20 * MS;

/// Says whether a blocked caller should give up its wait.
pub(super) type InterruptHook = Box<dyn Fn() -> bool + Send + Sync>;

/// Runs tasks only for as long as a goal needs them.
struct OwnWork<'a, G> {
    waits: &'a Waits,
    goal: &'a mut G,
    deadline: u64,
    needs: Needs,
    runs: u32,
    /// Whether it has taken a task that the goal does not need. The queues then belong to others,
    /// and it leaves them alone.
    has_met_other_work: bool,
}

impl<G: Goal> Policy for OwnWork<'_, G> {
    #[inline(always)]
    fn is_done(&mut self) -> bool {
        self.runs = self.runs.wrapping_add(1);
        let looks = self.deadline != NEVER && self.runs.is_multiple_of(CLOCK_EVERY);
        self.goal.is_reached() || looks && clock::now() >= self.deadline
    }

    #[inline(always)]
    fn wants(&mut self, task: &Node) -> bool {
        self.goal.includes(task) || self.leads_to_goal(task.id())
    }
}

impl<G: Goal> OwnWork<'_, G> {
    #[inline(never)]
    fn leads_to_goal(&mut self, id: u64) -> bool {
        let is_needed = self.needs.contains(&self.waits.graph.table, self.goal, id);
        self.has_met_other_work |= !is_needed;
        is_needed
    }

    /// The awaited task itself, if it is queued for any thread and no task of a higher priority is.
    fn awaited_task(&self) -> Option<u64> {
        let (table, threads) = (&self.waits.graph.table, &self.waits.executors.threads);
        let is_queued = |&id: &u64| table.state(id).is_some_and(|it| it.phase() == Phase::Queued);
        let is_next = |&id: &u64| {
            let options = table.lock(id).map(|task| *task.node().options());
            options.is_some_and(|it| it.pin.is_none() && !threads.has_priority_above(it.priority))
        };
        self.goal.task().filter(is_queued).filter(is_next)
    }
}

/// A caller that may run tasks.
struct Helper<'a> {
    waits: &'a Waits,
    thread_cx: ThreadContext,
    /// False once it has had to give its permit to someone else.
    is_willing: bool,
    is_asking: bool,
    may_ask: bool,
}

impl Helper<'_> {
    fn has_permit(&self) -> bool {
        self.thread_cx.permit.borrow().is_some()
    }

    fn acquire_permit(&mut self) -> bool {
        let threads = &self.waits.executors.threads;
        if self.has_permit() {
            return true;
        }
        let Some(permit) = threads.permits.borrow() else {
            // Ask a pool thread to give up its permit. It would otherwise keep sharing a CPU with
            // this caller.
            if std::mem::take(&mut self.may_ask) {
                self.is_asking = true;
                threads.permits.ask();
            }
            return false;
        };
        threads.permits.caller_has_permit(true);
        self.stop_asking();
        self.thread_cx.permit.replace(Some(permit));
        true
    }

    fn stop_asking(&mut self) {
        let threads = &self.waits.executors.threads;
        if std::mem::take(&mut self.is_asking) {
            threads.permits.stop_asking(|| threads.has_work());
        }
    }

    fn release_permit(&mut self) {
        let threads = &self.waits.executors.threads;
        self.stop_asking();
        if let Some(permit) = self.thread_cx.permit.take() {
            threads.permits.caller_has_permit(false);
            threads.give_back(permit);
        }
    }

    /// Starts a task that `work` wants: the next in the queues, or else the awaited one.
    fn find(&mut self, work: &mut OwnWork<'_, impl Goal>) -> Option<Hold> {
        let waits = self.waits;
        if !work.has_met_other_work
            && work.goal.may_need_queued_tasks()
            && (self.has_permit() || waits.executors.threads.has_work())
            && self.acquire_permit()
            && let Some(hold) = waits.runner.find(&self.thread_cx)
        {
            if work.wants(&hold) {
                return Some(hold);
            }
            waits.runner.put_back(&self.thread_cx, hold);
        }
        waits.graph.table.claim(work.awaited_task().filter(|_| self.acquire_permit())?)
    }

    /// Runs the deferred member of a group if `work` includes that, and otherwise leaves it to its
    /// thread. True if it has run one.
    #[inline(never)]
    fn join_group(&mut self, work: &OwnWork<'_, impl Goal>) -> bool {
        let threads = &self.waits.executors.threads;
        let is_free = self.is_willing && !self.has_permit();
        let suits = |member: &Member| is_free && work.goal.includes(&member.hold);
        let Some(taken) = threads.permits.take_member(suits) else { return false };
        threads.park(&taken.parker, None);
        // That withdraws its request for a permit, which would keep one from the pool threads.
        self.release_permit();
        self.thread_cx.permit.replace(Some(taken.permit));
        threads.permits.caller_has_permit(true);
        self.waits.runner.run_member(&self.thread_cx, taken.member);
        self.release_permit();
        true
    }

    /// Runs what `work` calls for. False if there was nothing.
    fn help(&mut self, work: &mut OwnWork<'_, impl Goal>) -> bool {
        let waits = self.waits;
        if waits.executors.threads.permits.has_member() && self.join_group(work) {
            return true;
        }
        if self.has_permit() && waits.executors.threads.permits.is_wanted() {
            self.release_permit();
            self.is_willing = false;
        }
        let found = self.is_willing.then(|| self.find(work)).flatten();
        let has_helped = found.map(|hold| waits.runner.work(&self.thread_cx, hold, work)).is_some();
        // Tasks that the goal does not need are queued. Release the permit, so that a pool thread
        // runs them.
        if work.has_met_other_work && self.has_permit() {
            self.release_permit();
            waits.executors.threads.caller_leaves();
        }
        has_helped
    }
}

impl Drop for Helper<'_> {
    fn drop(&mut self) {
        self.release_permit();
    }
}

impl Waits {
    /// Sets the function that a blocked caller asks, now and then, whether to give up. Such a
    /// caller runs no task, since one could keep it from asking.
    pub fn set_interrupt_hook(&self, hook: InterruptHook) -> Result<()> {
        self.life.check_usable()?;
        ensure!(self.interrupt_hook.set(hook).is_ok(), "the worker has an interrupt hook already");
        Ok(())
    }

    /// Waits until `goal` is reached, which gives true, or until `deadline`. Unless it `may_help`,
    /// the only tasks that it runs meanwhile are those that no other thread can.
    #[inline]
    pub(crate) fn block(
        &self,
        context: Context<'_>,
        goal: &mut impl Goal,
        deadline: u64,
        may_help: bool,
    ) -> Result<bool> {
        match (context, self.interrupt_hook.get()) {
            _ if goal.is_reached() && context.is_inside() => Ok(true),
            (Context::Task(running), _) => self.block_task(running, goal, deadline, may_help),
            (Context::Callback(_), _) => self.life.check_may_wait().map(|()| false),
            (Context::Outside, Some(hook)) => self.block_interruptibly(goal, deadline, hook),
            (Context::Outside, None) => {
                self.block_caller(goal, deadline, may_help && self.config.helping)
            }
            (Context::Guest, _) => self.block_caller(goal, deadline, false),
        }
    }

    #[inline(never)]
    fn block_interruptibly(
        &self,
        goal: &mut impl Goal,
        deadline: u64,
        hook: &InterruptHook,
    ) -> Result<bool> {
        loop {
            let until = deadline.min(clock::now() + HOOK_INTERVAL);
            if self.block_caller(goal, until, false)? {
                return Ok(true);
            }
            if hook() {
                return Err(error!(Interrupted, "the wait was interrupted"));
            }
            if until == deadline {
                return Ok(false);
            }
        }
    }

    /// One look at the children. True if they had answered.
    #[inline]
    pub(super) fn look_around(&self, thread_cx: &ThreadContext, spin: &mut Spin) -> bool {
        let collected = self.completion.collect(Some(thread_cx), Collector::Waiter);
        spin.let_batch_gather(3 * US, || {
            collected.in_flight > DEEP && self.executors.has_spare_cpu()
        });
        collected.ended != 0
    }

    /// Whether `goal` ends with a loop or a group that has started. Its parts end at about one time, so
    /// no child stays idle for long if their answers are collected late.
    fn is_spread_over_children(&self, goal: &impl Goal) -> bool {
        let Topic::Task(id) = goal.topic() else { return false };
        self.graph.table.lock(id).is_some_and(|task| {
            let options = task.node().options();
            (options.is_loop || options.group_size > 1) && task.state().phase() != Phase::Waiting
        })
    }

    #[inline(never)]
    fn block_caller(&self, goal: &mut impl Goal, deadline: u64, is_willing: bool) -> Result<bool> {
        self.executors.threads.end_stream(self.graph.shards.home());
        let mut helper = Helper {
            waits: self,
            thread_cx: ThreadContext::new(None),
            is_willing,
            is_asking: false,
            may_ask: true,
        };
        let mut spin = Spin::new(self.executors.spin_budget);
        // Reading the cell of a task that was just posted would take its cache line from the child
        // that runs it.
        if self.executors.busy_children() == 1 && goal.task().is_some() && !goal.is_reached() {
            Spin::pause_briefly();
        }
        let needs = Needs::brief(None);
        let mut work =
            OwnWork { waits: self, goal, deadline, needs, runs: 0, has_met_other_work: false };
        let mut may_yield = true;
        while !work.goal.is_reached() {
            let progressed =
                self.look_around(&helper.thread_cx, &mut spin) | helper.help(&mut work);
            if progressed {
                spin = Spin::new(self.executors.spin_budget);
                may_yield = true;
            } else if self.executors.has_spare_cpu() {
                if spin.again() {
                    continue;
                }
            } else if std::mem::take(&mut may_yield) && self.is_spread_over_children(work.goal) {
                // The child that shares this CPU hands it back when its part is done, which saves
                // the wake-ups of the supervisor and of this thread. If no child shares it, nothing
                // has ended by the next round, and the sleep then frees the CPU for one.
                std::thread::yield_now();
                continue;
            }
            if deadline != NEVER && !work.goal.is_reached() && clock::now() >= deadline {
                return Ok(false);
            }
            if !progressed {
                helper.release_permit();
                self.executors.threads.caller_leaves();
                self.sleep(work.goal, deadline, None, || false)?;
            }
        }
        Ok(true)
    }

    /// Sleeps until `goal` may have been reached or `deadline` has come. With a `second` topic, that
    /// wakes it too, and `has_happened` says whether it has missed that.
    pub(crate) fn sleep(
        &self,
        goal: &mut impl Goal,
        deadline: u64,
        second: Option<Topic>,
        has_happened: impl Fn() -> bool,
    ) -> Result<()> {
        self.executors.caller_sleeps();
        let mut usable = Ok(());
        self.graph.waiters.sleep(
            second.into_iter().chain([goal.topic()]),
            clock::until(deadline),
            || {
                goal.watch(&self.graph.table) && !has_happened() && {
                    usable = self.life.check_usable();
                    usable.is_ok()
                }
            },
        );
        usable
    }
}
