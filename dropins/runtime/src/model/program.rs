//! A model once it is loaded: its references resolved, and checked to have a way to its end.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::{Condition, Step};
use crate::error::{Error, Result, ensure, error};
use crate::event::Event;
use crate::queue::Queue;
use crate::task::Task;

/// The tasks of one bound stream.
pub struct Track {
    pub stream: usize,
    pub queue: Arc<Queue>,
    pub is_head: bool,
    pub steps: Vec<Step>,
    /// How many of the steps do work.
    pub tasks: usize,
    /// The tasks that have replaced some of those, by step.
    pub updates: Mutex<FxHashMap<usize, Task>>,
}

impl Track {
    /// `error`, with the task that it is about.
    pub fn locate(&self, step: usize, error: Error) -> Error {
        let reason = format!("task {step} of stream {}: {}", self.queue.id, error.reason).into();
        Error { reason, ..error }
    }
}

/// A track and a step of it. The step after the last is the track's end.
pub type Position = (usize, usize);

#[derive(Default)]
pub struct Program {
    pub tracks: Vec<Track>,
    starts: FxHashMap<usize, Position>,
    labels: FxHashMap<u32, Position>,
    /// The events that it records, by handle.
    pub recorded: FxHashMap<usize, Arc<Event>>,
    /// The events that it records, and those that it waits for, as a plain stream would.
    pub external: [FxHashMap<usize, Arc<Event>>; 2],
    pub conditions: Vec<Arc<Condition>>,
    pub is_running: AtomicBool,
}

impl Drop for Program {
    fn drop(&mut self) {
        for event in self.recorded.values() {
            event.recorders.fetch_sub(1, Relaxed);
        }
    }
}

impl Program {
    /// Takes the tracks, unless they make no sound program.
    pub fn link(tracks: &mut Vec<Track>) -> Result<Self> {
        let mut program = Self::default();
        for (index, track) in tracks.iter().enumerate() {
            program.starts.insert(track.stream, (index, 0));
            for (at, step) in track.steps.iter().enumerate() {
                match step {
                    Step::Label(label) => {
                        let is_first = program.labels.insert(*label, (index, at)).is_none();
                        ensure!(is_first, PARAM_INVALID, "label {label} is set twice");
                    }
                    Step::Record(event) if !program.recorded.contains_key(&event.handle) => {
                        event.recorders.fetch_add(1, Relaxed);
                        program.recorded.insert(event.handle, event.clone());
                    }
                    Step::ExternalRecord(event) | Step::ExternalWait(event) => {
                        let is_first =
                            program.external.iter().all(|it| !it.contains_key(&event.handle));
                        ensure!(
                            is_first,
                            PARAM_INVALID,
                            "a model uses an event externally only once"
                        );
                        let side = usize::from(matches!(step, Step::ExternalWait(_)));
                        program.external[side].insert(event.handle, event.clone());
                    }
                    _ => {}
                }
            }
        }
        program.check_ends(tracks)?;
        program.tracks = std::mem::take(tracks);
        Ok(program)
    }

    pub fn start_of(&self, stream: usize) -> Result<Position> {
        let start = self.starts.get(&stream).copied();
        start.ok_or_else(|| error!(STREAM_MODEL, "it starts a stream that is not in the model"))
    }

    pub fn place_of(&self, label: u32) -> Result<Position> {
        let place = self.labels.get(&label).copied();
        place.ok_or_else(|| error!(PARAM_INVALID, "it jumps to a label that the model has not set"))
    }

    /// Refuses a model in which a head stream goes round in circles whatever the data.
    ///
    /// A position can end if enough of those that follow it can: both after an activation, and
    /// otherwise any one. That is spread backwards from the ends of the tracks.
    fn check_ends(&self, tracks: &[Track]) -> Result<()> {
        let mut firsts = vec![0];
        tracks
            .iter()
            .for_each(|track| firsts.push(firsts[firsts.len() - 1] + track.steps.len() + 1));
        let number = |(track, at): Position| firsts[track] + at;
        let mut missing = vec![0_u8; firsts[tracks.len()]];
        let mut edges = Vec::new();
        for (index, track) in tracks.iter().enumerate() {
            for (at, step) in track.steps.iter().enumerate() {
                let next = Some((index, at + 1));
                let follow = || {
                    Ok(match step {
                        Step::Activate(stream) => (2, [next, Some(self.start_of(*stream)?)]),
                        Step::Switch(_, stream) => (1, [next, Some(self.start_of(*stream)?)]),
                        Step::Goto(label) => (1, [None, Some(self.place_of(*label)?)]),
                        // Its table is not known before it runs.
                        Step::Jump { .. } => (0, [None, None]),
                        _ => (1, [next, None]),
                    })
                };
                let (needed, followers) = follow().map_err(|error| track.locate(at, error))?;
                missing[number((index, at))] = needed;
                edges.extend(
                    followers.iter().flatten().map(|&to| (number(to), number((index, at)))),
                );
            }
        }
        edges.sort_unstable();
        let mut ending: Vec<_> = (0..missing.len()).filter(|&at| missing[at] == 0).collect();
        while let Some(position) = ending.pop() {
            let first = edges.partition_point(|&(to, _)| to < position);
            for &(_, from) in edges[first..].iter().take_while(|&&(to, _)| to == position) {
                if missing[from] == 1 {
                    ending.push(from);
                }
                missing[from] = missing[from].saturating_sub(1);
            }
        }
        for (index, track) in tracks.iter().enumerate().filter(|(_, track)| track.is_head) {
            ensure!(
                missing[firsts[index]] == 0,
                MODEL_EXECUTE,
                "the model can never finish: head stream {} leads into a loop with no way out",
                track.queue.id
            );
        }
        Ok(())
    }
}
