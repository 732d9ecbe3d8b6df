//! Finding the pairs of unordered tasks where one depends on a byte that the other changes.
//!
//! Each pass is a fork that runs the tasks in the depth-first order:
//!
//! 1. The first finds the pages that are ever written. Reads of the others are free from then on.
//! 2. The second finds each task's pages, and so the *shared* pages: those that one task changes
//!    and an unordered one touches. Without any, there is no race, and the scan ends.
//! 3. The third [sweeps](super::sweep) over the tasks that touch shared pages.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapMut;
use nix::sys::memfd::{MFdFlags, memfd_create};
use rustc_hash::FxHashMap;

use super::fork::{Fork, in_fork, timed};
use super::pages::{Notice, Tracker, Watch};
use super::replay::Judge;
use super::subject::{Conflict, Subject};
use super::sweep::{Event, Footprints, Probe, Sweep};
use crate::{Error, Result};

/// How often a sweep that has died in a probe is started again.
const MOST_RESTARTS: usize = 16;

pub(super) struct Scan<'a> {
    subject: &'a Subject,
    /// What ends the scan before any sweep.
    verdict: Option<Event>,
    written: Vec<usize>,
    footprints: Footprints,
    sweep: Option<Fork>,
    /// Shared with the sweep: see [`Sweep::probing`].
    probing: MmapMut,
    /// The tasks whose probe has killed a sweep.
    fragile: Vec<usize>,
}

impl<'a> Scan<'a> {
    /// Makes the first two passes.
    pub(super) fn new(subject: &'a Subject, judge: &Judge<'_>) -> Result<Self> {
        let probing = shared_word().map_err(|cause| Error::system("share memory", cause))?;
        let (written, footprints, fragile) = Default::default();
        let mut scan =
            Self { subject, verdict: None, written, footprints, sweep: None, probing, fragile };
        let dag = &subject.dag;
        scan.verdict = if judge.order != dag.by_id {
            Some(Event::WrongOrder(dag.by_id.clone()))
        } else if let Some(written) = find_written(subject, judge)? {
            scan.written = written;
            match find_footprints(subject, &scan.written)? {
                None => Some(Event::Unrepeatable),
                Some(footprints) if footprints.is_empty() => Some(Event::End),
                Some(footprints) => {
                    scan.footprints = footprints;
                    None
                }
            }
        } else {
            Some(Event::WrongOrder(dag.depth_first.clone()))
        };
        Ok(scan)
    }

    /// The next finding. Only `Suspect` and `Skipped` are followed by another.
    pub(super) fn next(&mut self) -> Result<Event> {
        if let Some(verdict) = self.verdict.take() {
            return Ok(verdict);
        }
        // SAFETY: the mapping is aligned and outlives this call, and is only used as this atomic.
        let probing = unsafe { AtomicUsize::from_ptr(self.probing.as_mut_ptr().cast()) };
        loop {
            let Self { subject, written, footprints, fragile, sweep, .. } = self;
            let fork = match sweep {
                Some(fork) => fork,
                None => sweep.insert(Fork::start(|sender| {
                    Sweep::new(subject, written, footprints, fragile, probing, sender)?.run()
                })?),
            };
            if let Some(event) = fork.receive() {
                return Ok(event);
            }
            self.sweep = None;
            match probing.swap(0, Relaxed).checked_sub(1) {
                Some(task) if self.fragile.len() < MOST_RESTARTS => self.fragile.push(task),
                Some(_) => {
                    self.verdict = Some(Event::End);
                    return Ok(Event::Skipped);
                }
                None => return Ok(Event::Unrepeatable),
            }
        }
    }
}

fn shared_word() -> std::io::Result<MmapMut> {
    let file = std::fs::File::from(memfd_create(c"distworker check", MFdFlags::MFD_CLOEXEC)?);
    file.set_len(size_of::<usize>() as u64)?;
    // SAFETY: the file has no name, so nobody else can shorten it.
    unsafe { MmapMut::map_mut(&file) }
}

/// The pages that any task writes. `None` unless the pass has the reference's result.
fn find_written(subject: &Subject, judge: &Judge<'_>) -> Result<Option<Vec<usize>>> {
    let written = in_fork(|| {
        let watch = Watch::start(subject.slab(), None)?;
        judge.run(&subject.dag.depth_first);
        let written = watch.open_pages();
        Ok(judge.first_difference()?.is_none().then_some(written))
    });
    Ok(written?.flatten())
}

/// Who has touched a page since it last changed.
#[derive(Default)]
struct History {
    writer: Option<usize>,
    readers: Vec<usize>,
    is_shared: bool,
}

/// `None` if the pass dies.
fn find_footprints(subject: &Subject, written: &[usize]) -> Result<Option<Footprints>> {
    in_fork(|| {
        let mut tracker = Tracker::new(Watch::start(subject.slab(), Some(written))?)?;
        let (mut ancestors, mut touches) = (subject.dag.ancestors(), Vec::new());
        let mut histories = FxHashMap::<usize, History>::default();
        for &task in &subject.dag.depth_first {
            tracker.watch.close(Notice::ReadsAndWrites);
            let change = tracker.measure(|| subject.run(&[task]));
            tracker.toggle(&change);
            ancestors.move_to(task);
            for page in tracker.watch.open_pages() {
                touches.push([task, page]);
                let history = histories.entry(page).or_default();
                history.is_shared |= history.writer.is_some_and(|it| !ancestors.contains(it));
                history.readers.push(task);
            }
            for patch in &change.0 {
                let history = histories.entry(patch.page()).or_default();
                history.is_shared |= history.readers.drain(..).any(|it| !ancestors.contains(it));
                history.writer = Some(task);
            }
        }
        touches.retain(|[_, page]| histories[page].is_shared);
        let by_task = touches.chunk_by(|a, b| a[0] == b[0]);
        Ok(by_task.map(|all| (all[0][0], all.iter().map(|[_, page]| *page).collect())).collect())
    })
}

/// The byte through which two tasks affect each other when they follow `prefix`. `None` if it is
/// not in the slab, as a static variable of a kernel is not.
pub(super) fn find_conflict(
    subject: &Subject,
    prefix: &[usize],
    first: usize,
    second: usize,
) -> Result<Option<Conflict>> {
    for (writer, task) in [(first, second), (second, first)] {
        let found = in_fork(|| {
            subject.run(prefix);
            let mut tracker = Tracker::new(Watch::start(subject.slab(), None)?)?;
            tracker.watch.close(Notice::Writes);
            let change = tracker.measure(|| subject.run(&[writer]));
            // `task` starts from the order that is known to work, and is probed with the other.
            if task == second {
                tracker.toggle(&change);
            }
            let (own, usual) = timed(|| tracker.measure(|| subject.run(&[task])));
            let mut probe = Probe { subject, tracker: &mut tracker, task, usual };
            let offset = probe.first_relevant(&change)?;
            Ok(offset.map(|offset| Conflict {
                task,
                writer,
                offset,
                both_write: own.covers(offset),
            }))
        })?;
        if let Some(conflict) = found.flatten() {
            return Ok(Some(conflict));
        }
    }
    Ok(None)
}
