//! Inline replay, for launches whose tasks are so short that handing them to other threads costs
//! more than it gains.
//!
//! One thread runs the tasks of such a launch in submit order, and follows no edge. As soon as
//! anything else happens (a task fails, nests, is cancelled or is slow) the replay *falls back*:
//! the remaining tasks are made live with their edges, as in any other launch. If the thread is
//! stuck in a task, the supervisor makes the replay fall back, so that other threads can go on.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use crossbeam_utils::CachePadded;

use super::Plan;
use crate::clock::{self, MS, NEVER, US};
use crate::engine::completion::{Completion, CompletionBatch};
use crate::engine::context::ThreadContext;
use crate::engine::runner::Runner;
use crate::graph::{Flag, Hold, Kind, Phase};
use crate::sync::Mutex;

/// A smaller graph gains too little.
const FEWEST_TASKS: usize = 32;
/// Tasks that take more nanoseconds than this, on average, are worth another thread.
const SHORT: u64 = 150;
/// Inline replay is tried if the last launch took at most this many nanoseconds a task, summed over
/// all threads.
const PROMISING: u64 = 8 * SHORT;
/// Added to each time limit, for cold caches and interrupts.
const SLACK: u64 = 20 * US;
/// The thread looks at the clock once in this many tasks.
const STRIDE: usize = 32;
/// Once in this many tasks, the thread falls back if somebody waits for a permit.
const LAP: usize = 16384;
/// The supervisor makes a replay fall back if it has run less than one task a microsecond for this
/// long.
const TICK: u64 = MS;
/// The most launches that skip inline replay after one that was too slow.
const LONGEST_BAN: u32 = 1024;

const OVER: usize = usize::MAX;

/// What the launches of a graph have shown about the length of its tasks.
pub(crate) struct ReplayTiming {
    tasks: usize,
    may_run_inline: bool,
    record: Mutex<Record>,
    /// The number of the task that an inline replay has reached, or `OVER`.
    reached: CachePadded<AtomicUsize>,
}

#[derive(Default)]
struct Record {
    began: u64,
    is_promising: bool,
    /// How many more launches skip inline replay, and how many will after the next slow one.
    banned: u32,
    ban: u32,
}

impl ReplayTiming {
    /// `is_plain` if all the tasks are thread tasks with no option, or joins.
    pub(crate) fn new(tasks: usize, is_plain: bool) -> Self {
        let (record, reached) = Default::default();
        Self { tasks, may_run_inline: is_plain && tasks >= FEWEST_TASKS, record, reached }
    }

    /// Notes the start of a launch. Returns true if inline replay is `allowed` and is likely to
    /// pay.
    pub(crate) fn begin(&self, allowed: bool) -> bool {
        self.may_run_inline && {
            let mut record = self.record.lock();
            let is_banned = record.banned != 0;
            record.banned -= u32::from(is_banned);
            record.began = clock::now();
            self.reached.store(0, Relaxed);
            allowed && record.is_promising && !is_banned
        }
    }

    pub(crate) fn end(&self, threads: usize) {
        if self.may_run_inline {
            let mut record = self.record.lock();
            let spent = (clock::now() - record.began).saturating_mul(threads as u64);
            record.is_promising = spent < self.tasks as u64 * PROMISING + SLACK;
        }
    }

    fn judge(&self, was_quick: bool) {
        let mut record = self.record.lock();
        (record.banned, record.ban) = match was_quick {
            true => (0, 0),
            false => (record.ban, (2 * record.ban + 1).min(LONGEST_BAN)),
        };
    }
}

/// The inline replays that the supervisor watches.
#[derive(Default)]
pub(crate) struct InlineReplays {
    /// Each launch, and how far it was at the last tick.
    running: Vec<(u64, Option<usize>)>,
    /// The time of the next tick, if the supervisor has planned one.
    next: Option<u64>,
}

impl Completion {
    pub(super) fn watch_inline_replay(&self, launch: u64) {
        let mut inline_replays = self.inline_replays.lock();
        inline_replays.running.retain(|&(earlier, _)| !self.graph.table.has_ended(earlier));
        inline_replays.running.push((launch, None));
        if inline_replays.next.is_none() {
            inline_replays.next = Some(0);
            self.executors.control.doorbell().ring();
        }
    }

    /// Makes the inline replays that are stuck fall back. Returns the time of the next call.
    pub(crate) fn supervise_inline_replays(&self, now: u64) -> u64 {
        let mut inline_replays = self.inline_replays.lock();
        let next = inline_replays.next.unwrap_or(NEVER);
        if now < next {
            return next;
        }
        let mut running = std::mem::take(&mut inline_replays.running);
        inline_replays.next = (!running.is_empty()).then_some(now + TICK);
        let next = inline_replays.next.unwrap_or(NEVER);
        drop(inline_replays);
        running.retain_mut(|(launch, seen)| {
            self.with_plan(*launch, |plan| {
                let reached = plan.timing.reached.load(Relaxed);
                if reached == OVER {
                    return false;
                }
                if seen.replace(reached).is_none_or(|seen| reached >= seen + (TICK / US) as usize) {
                    return true;
                }
                let mut batch = CompletionBatch::new(self, None);
                let fell_back = self.fall_back(plan, plan.instantiated.id(reached), &mut batch);
                if fell_back {
                    plan.timing.judge(false);
                }
                batch.flush();
                !fell_back
            }) == Some(true)
        });
        self.inline_replays.lock().running.append(&mut running);
        next
    }

    /// Makes the inline replay of `plan` fall back at task `id`. Returns false if that task has
    /// ended.
    fn fall_back(&self, plan: &Plan, id: u64, batch: &mut CompletionBatch<'_>) -> bool {
        let Some(mut live) = self.graph.table.lock(id) else { return false };
        let launch = live.hold_parent().expect("it has a launch");
        if !live.state().has(Flag::FellBack) {
            self.graph.table.count_joins(plan.joins_from(live.node().order().seq as usize));
        }
        // SAFETY: `id` is a task of this plan.
        let roots = unsafe {
            plan.instantiated.fall_back(&mut live, |task, from| plan.predecessors(task, from))
        };
        drop(live);
        self.pass_on_interruption(&launch);
        roots.into_iter().for_each(|root| batch.ready(root));
        batch.advance(launch);
        true
    }
}

impl Runner {
    /// Replays a launch inline from its first task, which has been started.
    pub(crate) fn replay_inline(
        &self,
        batch: &mut CompletionBatch<'_>,
        thread_cx: &ThreadContext,
        first: Hold,
    ) {
        let launch = first.parent().expect("it has a launch").id();
        let last = self.completion.with_plan(launch, |plan| {
            let last = self.run_in_order(plan, thread_cx, first);
            plan.timing.reached.store(OVER, Relaxed);
            self.completion.fall_back(plan, last.id(), batch);
            last
        });

        batch.end(last.expect("its task holds the launch"));
        batch.flush();
    }

    /// Runs tasks for as long as nothing unusual happens. Gives the last, which has yet to be ended.
    fn run_in_order(&self, plan: &Plan, thread_cx: &ThreadContext, mut hold: Hold) -> Hold {
        let (began, mut now) = (clock::now(), clock::coarse_ms());
        for next in 1..plan.timing.tasks + 1 {
            if hold.kind() == Kind::Join {
                self.graph.table.count_joins(1);
            } else if !hold.state().has(Flag::Faulted) {
                self.call_plain(thread_cx, &hold, now);
            }
            if next == plan.timing.tasks {
                plan.timing.judge(true);
                break;
            }
            if next.is_multiple_of(STRIDE) {
                self.executors.threads.count_runs(&mut thread_cx.permit(), STRIDE as u64);
                now = clock::coarse_ms();
                if clock::now() - began > next as u64 * SHORT + SLACK {
                    plan.timing.judge(false);
                    break;
                }
                let is_wanted =
                    next.is_multiple_of(LAP) && self.executors.threads.permits.is_wanted();
                if is_wanted || self.executors.threads.has_urgent_work(thread_cx.thread) {
                    break;
                }
            }
            if !hold.is_last() || hold.parent().is_some_and(|it| it.stop_flag().load(Relaxed) != 0)
            {
                break;
            }
            let closed = match hold.try_close() {
                Ok(closed) => closed,
                Err(unusual) => return unusual,
            };
            closed.waited.inspect(|&id| self.graph.waiters.wake_for_task(id));
            let launch = closed.parent.expect("a task of an inline replay holds its launch");
            // SAFETY: the task before was closed here, and the replay had not fallen back at it.
            hold = unsafe { plan.instantiated.start_inline(next, launch, Phase::Running) };
            plan.timing.reached.store(next, Relaxed);
        }
        hold
    }
}
