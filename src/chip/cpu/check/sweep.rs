//! The pass of the scan that tells sharing a page from sharing a byte. It runs in a fork.
//!
//! Going forwards, each task is run as usual, and then *probed*: run again with the last change
//! of each byte undone, where an unordered task made that change. Going backwards, the tasks are
//! undone one by one, and each is probed with the next change of each byte made early. A probe that
//! changes other bytes than the usual run, or changes them otherwise, has found a suspect.
//!
//! Only the nearest change of a byte is tried in each direction, so the work is linear in the pages
//! that tasks touch. That is enough to notice any unordered writer: if the writers of a byte are in
//! order and the nearest one is ordered with the task, all are; and if they are not in order, two
//! of them are suspects themselves.

use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustc_hash::{FxHashMap, FxHashSet};
use serde::{Deserialize, Serialize};

use super::bisect;
use super::dag::Cone;
use super::fork::{Sender, bounded, in_fork, timed};
use super::pages::{Change, Notice, Tracker, Watch};

use super::shadow::Shadow;
use super::subject::{Conflict, Subject};
use crate::Result;

/// The most bytes of changes that are kept for going backwards. Earlier ones are dropped, and made
/// again by running the graph from its start.
const MOST_LOGGED: usize = 1 << 30;
/// Each suspect costs some runs of the whole graph, and a graph with atomic sums has thousands that
/// are harmless. So many are given for two kernels and one buffer, and so many for two kernels.
const MOST_PER_BUFFER: usize = 8;
const MOST_PER_KERNELS: usize = 32;

/// What a scan finds.
#[derive(Serialize, Deserialize)]
pub(super) enum Event {
    /// This order has not given the reference's result.
    WrongOrder(Vec<usize>),
    Suspect(Conflict),
    /// Some suspects are left out, as many like them have been harmless.
    Skipped,
    /// The kernels have not done the same twice, so the scan cannot go on.
    Unrepeatable,
    End,
}

/// The shared pages of each task that has some.
pub(super) type Footprints = FxHashMap<usize, Vec<usize>>;

/// A task that is next to run, to be tried on other bytes.
pub(super) struct Probe<'a> {
    pub(super) subject: &'a Subject,
    pub(super) tracker: &'a mut Tracker,
    pub(super) task: usize,
    /// Its CPU time.
    pub(super) usual: Duration,
}

impl Probe<'_> {
    /// What the task changes if `flips` is applied first. Memory is left as it was.
    fn change_after(&mut self, flips: &Change) -> Change {
        self.tracker.toggle(flips);
        let change =
            self.tracker.measure(|| bounded(self.usual, || self.subject.run(&[self.task])));
        self.tracker.toggle(flips);
        change
    }

    /// The offset of a byte of `flips` that matters to the task. A crash only shows that it does.
    pub(super) fn first_relevant(&mut self, flips: &Change) -> Result<Option<usize>> {
        let offset = |index: usize| flips.offsets().nth(index);
        let count = flips.offsets().count();
        let mut digest = |count: usize| {
            let flips = flips.before(offset(count).unwrap_or(usize::MAX));
            in_fork(|| Ok(self.change_after(&flips).digest()))
        };
        let usual = digest(0)?;
        if digest(count)? == usual {
            return Ok(None);
        }
        Ok(offset(bisect(0..count, |count| Ok(digest(count)? != usual))?))
    }
}

/// The `func_id`s of a task and of a writer.
type Kernels = (u8, u8);

/// How many suspects of each kind have been given.
#[derive(Default)]
struct Quota {
    counts: FxHashMap<(Kernels, Range<usize>), usize>,
    /// The kinds that have had their share: kernels, and offsets in the slab.
    spent: Vec<(Kernels, Range<usize>)>,
}

impl Quota {
    /// Counts a suspect, and says whether it was the last of a kind.
    fn count(&mut self, kernels: Kernels, buffer: Range<usize>) -> bool {
        let spent_before = self.spent.len();
        for (offsets, most) in [(buffer, MOST_PER_BUFFER), (0..usize::MAX, MOST_PER_KERNELS)] {
            let count = self.counts.entry((kernels, offsets.clone())).or_default();
            *count += 1;
            if *count == most {
                self.spent.push((kernels, offsets));
            }
        }
        self.spent.len() > spent_before
    }
}

/// A task's usual run.
struct Step {
    task: usize,
    change: Change,
    cpu_time: Duration,
}

pub(super) struct Sweep<'a> {
    subject: &'a Subject,
    footprints: &'a Footprints,
    /// Tasks that are only probed in forks, since a probe has crashed.
    fragile: &'a [usize],
    /// One more than the task that is being probed, or 0. The parent reads it if this fork dies.
    probing: &'a AtomicUsize,
    sender: &'a mut Sender,
    tracker: Tracker,
    quota: Quota,
}

impl<'a> Sweep<'a> {
    pub(super) fn new(
        subject: &'a Subject,
        written: &[usize],
        footprints: &'a Footprints,
        fragile: &'a [usize],
        probing: &'a AtomicUsize,
        sender: &'a mut Sender,
    ) -> Result<Self> {
        let tracker = Tracker::new(Watch::start(subject.slab(), Some(written))?)?;
        Ok(Self { subject, footprints, fragile, probing, sender, tracker, quota: Quota::default() })
    }

    /// Sends each suspect, and at last [`Event::End`].
    pub(super) fn run(mut self) -> Result<()> {
        let (dag, footprints) = (&self.subject.dag, self.footprints);
        let order = &dag.depth_first[..];
        let shared: FxHashSet<_> = footprints.values().flatten().copied().collect();
        let mut initial = Tracker::new(self.tracker.watch)?;

        let (mut shadow, mut ancestors) = (Shadow::new(shared.iter().copied()), dag.ancestors());
        // The log has the steps from the last of `starts` on.
        let (mut log, mut logged, mut starts) = (Vec::new(), 0, vec![0]);
        for (place, &task) in order.iter().enumerate() {
            let step = self.measure(task);
            self.examine(&step, &mut shadow, &mut ancestors)?;
            self.tracker.toggle(&step.change);
            if logged > MOST_LOGGED {
                (log, logged) = (Vec::new(), 0);
                starts.push(place);
            }
            logged += step.change.bytes();
            log.push(step);
        }

        drop(shadow);
        let (mut shadow, mut descendants) = (Shadow::new(shared.into_iter()), dag.descendants());
        while let Some(end) = starts.pop() {
            while let Some(step) = log.pop() {
                self.tracker.watch.close(Notice::Writes);
                self.tracker.toggle(&step.change);
                self.examine(&step, &mut shadow, &mut descendants)?;
            }
            let Some(&start) = starts.last() else { break };
            initial.restore();
            self.subject.run(&order[..start]);
            self.tracker = Tracker::new(self.tracker.watch)?;
            for &task in &order[start..end] {
                let step = self.measure(task);
                self.tracker.toggle(&step.change);
                log.push(step);
            }
        }
        self.sender.send(&Event::End);
        Ok(())
    }

    fn measure(&mut self, task: usize) -> Step {
        self.tracker.watch.close(Notice::Writes);
        let (change, cpu_time) = timed(|| self.tracker.measure(|| self.subject.run(&[task])));
        Step { task, change, cpu_time }
    }

    /// Probes a task, whose change is not applied, and then adds that change to `shadow`.
    fn examine(&mut self, step: &Step, shadow: &mut Shadow, ordered: &mut Cone<'_>) -> Result<()> {
        let (subject, task) = (self.subject, step.task);
        let Some(pages) = self.footprints.get(&task) else { return Ok(()) };
        ordered.move_to(task);
        let mut flips = shadow.unordered(pages, ordered);
        let kernels = |writer: usize| (subject.func_id(task), subject.func_id(writer));
        let mut probe = Probe { subject, tracker: &mut self.tracker, task, usual: step.cpu_time };
        loop {
            for (spent, offsets) in self.quota.spent.iter().filter(|it| it.0.0 == kernels(task).0) {
                shadow.leave_out(&mut flips, offsets, |writer| kernels(writer) == *spent);
            }
            let Some(any) = flips.offsets().next() else { break };
            if !self.fragile.contains(&task) {
                self.probing.store(task + 1, Relaxed);
                let is_usual = probe.change_after(&flips) == step.change;
                self.probing.store(0, Relaxed);
                if is_usual {
                    break;
                }
            }
            // None is relevant if the kernel differs from run to run. That uses up the quota too.
            let relevant = probe.first_relevant(&flips)?;
            let offset = relevant.unwrap_or(any);
            let writer = shadow.writer(offset);
            if relevant.is_some() {
                let both_write = step.change.covers(offset);
                self.sender.send(&Event::Suspect(Conflict { task, writer, offset, both_write }));
            } else if self.fragile.contains(&task) {
                break;
            }
            let base = subject.slab().start;
            let buffer = subject.extent(base + offset);
            if self.quota.count(kernels(writer), buffer.start - base..buffer.end - base) {
                self.sender.send(&Event::Skipped);
            }
            // If this pair is harmless, it must not hide another.
            shadow.leave_out(&mut flips, &(0..usize::MAX), |other| other == writer);
        }
        shadow.record(task, &step.change);
        Ok(())
    }
}
