//! Inline replay, for launches whose tasks are so short that handing them to other threads costs
//! more than it gains.
//!
//! One thread runs the tasks of such a launch in submit order, and follows no edge. As soon as
//! anything else happens (a task fails, nests, is cancelled or is slow) the replay *falls back*:
//! the remaining tasks are made live with their edges, as in any other launch. If the thread is
//! stuck in a task, the supervisor makes the replay fall back, so that other threads can go on.

use std::sync::atomic::Ordering::Relaxed;

use super::Launches;
use super::running::pass_on_interruption;
use crate::clock::{self, MS, NEVER, US};
use crate::engine::completion::CompletionBatch;
use crate::engine::context::ThreadContext;
use crate::engine::runner::Runner;
use crate::graph::{Flag, Hold, Kind, Phase};
use crate::replay::{ReplayTiming, Slots};

/// The thread looks at the clock once in this many tasks.
const STRIDE: usize = 32;
/// Once in this many tasks, the thread falls back if somebody waits for a permit.
const LAP: usize = 16384;
/// The supervisor makes a replay fall back if it has run less than one task a microsecond for this
/// long.
const TICK: u64 = MS;

/// What `ReplayTiming::reached` is once an inline replay is over.
const OVER: usize = usize::MAX;

/// The inline replays that the supervisor watches.
#[derive(Default)]
pub(crate) struct InlineReplays {
    /// Each launch, and how far it was at the last tick.
    running: Vec<(u64, Option<usize>)>,
    /// The time of the next tick, if the supervisor has planned one.
    next: Option<u64>,
}

impl Launches {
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
    pub(super) fn supervise_inline_replays(
        &self,
        now: u64,
        batch: &mut CompletionBatch<'_>,
    ) -> u64 {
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
            self.with_slots(*launch, |slots| {
                let reached = slots.timing.reached.load(Relaxed);
                if reached == OVER {
                    return false;
                }
                if seen.replace(reached).is_none_or(|seen| reached >= seen + (TICK / US) as usize) {
                    return true;
                }
                let fell_back = self.fall_back(slots, slots.blocks[0].id(reached), batch);
                if fell_back {
                    slots.timing.judge(false);
                }
                batch.flush();
                !fell_back
            }) == Some(true)
        });
        self.inline_replays.lock().running.append(&mut running);
        next
    }

    /// Makes the inline replay of `slots` fall back at task `id`. Returns false if that task has
    /// ended.
    fn fall_back(&self, slots: &Slots, id: u64, batch: &mut CompletionBatch<'_>) -> bool {
        let Some(mut live) = self.graph.table.lock(id) else { return false };
        let launch = live.hold_parent().expect("it has a launch");
        if !live.state().has(Flag::FellBack) {
            self.graph
                .table
                .count_joins(slots.plan.block(0).joins_from(live.node().order().seq as usize));
        }
        // SAFETY: `id` is a task of these slots.
        let roots = unsafe {
            slots.blocks[0]
                .fall_back(&mut live, |task, from| slots.plan.block(0).predecessors(task, from))
        };
        drop(live);
        pass_on_interruption(&launch, batch);
        roots.into_iter().for_each(|root| batch.ready(root));
        batch.advance(launch);
        true
    }
}

/// Replays a launch inline from its first task, which has been started.
pub(crate) fn replay_inline(
    runner: &Runner,
    batch: &mut CompletionBatch<'_>,
    thread_cx: &ThreadContext,
    first: Hold,
) {
    let launch = first.parent().expect("it has a launch").id();
    let last = runner.completion.launches.with_slots(launch, |slots| {
        let last = run_in_order(runner, slots, thread_cx, first);
        slots.timing.reached.store(OVER, Relaxed);
        runner.completion.launches.fall_back(slots, last.id(), batch);
        last
    });

    batch.end(last.expect("its task holds the launch"));
    batch.flush();
}

/// Runs tasks for as long as nothing unusual happens. Gives the last, which has yet to be ended.
fn run_in_order(runner: &Runner, slots: &Slots, thread_cx: &ThreadContext, mut hold: Hold) -> Hold {
    let (began, mut now) = (clock::now(), clock::coarse_ms());
    for next in 1..slots.timing.tasks + 1 {
        if hold.kind() == Kind::Join {
            runner.graph.table.count_joins(1);
        } else if !hold.state().has(Flag::Faulted) {
            runner.call_plain(thread_cx, &hold, now);
        }
        if next == slots.timing.tasks {
            slots.timing.judge(true);
            break;
        }
        if next.is_multiple_of(STRIDE) {
            runner.executors.threads.count_runs(&mut thread_cx.permit(), STRIDE as u64);
            now = clock::coarse_ms();
            if ReplayTiming::is_slow(next, clock::now() - began) {
                slots.timing.judge(false);
                break;
            }
            let is_wanted =
                next.is_multiple_of(LAP) && runner.executors.threads.permits.is_wanted();
            if is_wanted || runner.executors.threads.has_urgent_work(thread_cx.thread, 0) {
                break;
            }
        }
        if !hold.is_last() || hold.parent().is_some_and(|it| it.stop_flag().load(Relaxed) != 0) {
            break;
        }
        let closed = match hold.try_close() {
            Ok(closed) => closed,
            Err(unusual) => return unusual,
        };
        closed.waited.inspect(|&id| runner.graph.waiters.wake_for_task(id));
        let launch = closed.parent.expect("a task of an inline replay holds its launch");
        // SAFETY: the task before was closed here, and the replay had not fallen back at it.
        hold = unsafe { slots.blocks[0].start_inline(next, launch, Phase::Running) };
        slots.timing.reached.store(next, Relaxed);
    }
    hold
}
