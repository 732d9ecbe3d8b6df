//! One execution of a model.
//!
//! Each track hands its tasks to its queue as far as the next step that decides something, and takes
//! that step in a callback once they have ended. So a run has no thread. All that follows `execute`
//! happens in callbacks.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard};

use cann::code;
use rustc_hash::FxHashMap;

use super::program::{Position, Program, Track};
use super::{Control, Step, Test, label};
use crate::engine::engine;
use crate::error::{Error, Result, ensure, error};
use crate::event::{Event, EventKind};
use crate::flag::{Flag, Waiting};
use crate::lock;
use crate::queue::{Blocker, Queue, aborted};
use crate::settings::{MAX_PENDING_STARTS, STREAM_DEPTH};

/// How many branches a run takes, with no task between, before it waits for the tasks under way. If
/// there are none, nothing could change its course.
const MOST_IDLE_BRANCHES: u32 = 1 << 16;

/// The most tasks that a track hands over at once. Its queue always has room for them.
const BATCH: usize = STREAM_DEPTH / 2;

#[derive(Clone, Default)]
enum Status {
    #[default]
    Stopped,
    Ready,
    /// Until the tasks in its queue have ended.
    Working,
    /// For the flag of that event, or without one for a record that has been queued.
    Blocked(Arc<Waiting>, Option<Arc<Event>>),
}

#[derive(Default)]
struct Cursor {
    status: Status,
    at: usize,
    /// Where it starts again each time that it has stopped.
    starts: VecDeque<usize>,
    /// Its branches since anything may have been written.
    idle_branches: u32,
}

struct State {
    cursors: Vec<Cursor>,
    error: Option<Error>,
    /// Taken at the end.
    execution: Option<Execution>,
}

/// Counts among a model's executions for as long as it exists.
struct Execution {
    count: Arc<AtomicUsize>,
    /// The marks that its external records set, and those that its external waits wait for, by the
    /// handles of their events.
    records: FxHashMap<usize, Arc<Flag>>,
    waits: FxHashMap<usize, Arc<Flag>>,
}

impl Drop for Execution {
    fn drop(&mut self) {
        self.count.fetch_sub(1, Relaxed);
        self.records.values().for_each(|mark| mark.abandon(aborted()));
    }
}

struct Run {
    program: Arc<Program>,
    blocker: Arc<Blocker>,
    state: Mutex<State>,
}

pub fn execute(program: Arc<Program>, count: &Arc<AtomicUsize>, queue: &Arc<Queue>) -> Result<()> {
    count.fetch_add(1, Relaxed);
    let [records, waits] = &program.external;
    let execution = Execution {
        count: count.clone(),
        records: records.iter().map(|(&handle, it)| (handle, it.begin_record())).collect(),
        waits: waits.iter().filter_map(|(&handle, it)| Some((handle, it.latest()?))).collect(),
    };
    queue.block(move |blocker| {
        if program.is_running.swap(true, AcqRel) {
            drop(execution);
            return blocker
                .finish(Err(error!(MODEL_EXECUTE, "the model is running on another stream")));
        }
        program.conditions.iter().for_each(|condition| condition.restart());
        let private = program.recorded.values().filter(|event| event.kind == EventKind::Captured);
        private.for_each(|event| event.flag.clear());
        let cursor = |track: &Track| {
            let status = if track.is_head { Status::Ready } else { Status::Stopped };
            Cursor { status, ..Cursor::default() }
        };
        let cursors = program.tracks.iter().map(cursor).collect();
        let state = State { cursors, error: None, execution: Some(execution) };
        let run = Arc::new(Run { program, blocker: blocker.clone(), state: Mutex::new(state) });
        let weak = Arc::downgrade(&run);
        blocker.on_abort(move |why| {
            engine().defer(move || {
                weak.upgrade().iter().for_each(|it| it.resume(None, Err(why.clone()), false))
            });
        });
        run.resume(None, Ok(()), false);
    })
}

impl Test {
    fn holds(&self) -> Result<bool> {
        let read = |side: usize| match self.is_wide {
            true => self.sides[side].read(0).map(i64::from_ne_bytes),
            false => self.sides[side].read(0).map(|bytes| i32::from_ne_bytes(bytes).into()),
        };
        let (a, b) = (read(0)?, read(1)?);
        Ok([a == b, a != b, a > b, a >= b, a < b, a <= b][self.condition as usize])
    }
}

impl State {
    fn any(&self, is: impl Fn(&Status) -> bool) -> bool {
        self.cursors.iter().any(|cursor| is(&cursor.status))
    }

    /// Starts a track at a step, now or once it has stopped.
    fn start(&mut self, (track, at): Position) -> Result<()> {
        let cursor = &mut self.cursors[track];
        if let Status::Stopped = cursor.status {
            (cursor.status, cursor.at) = (Status::Ready, at);
            return Ok(());
        }
        ensure!(
            cursor.starts.len() < MAX_PENDING_STARTS,
            MODEL_EXECUTE,
            "it starts a busy stream once too often; the limit is {MAX_PENDING_STARTS} waiting starts"
        );
        cursor.starts.push_back(at);
        Ok(())
    }

    fn stop(&mut self, track: usize) {
        let cursor = &mut self.cursors[track];
        (cursor.status, cursor.at) = match cursor.starts.pop_front() {
            Some(at) => (Status::Ready, at),
            None => (Status::Stopped, 0),
        };
    }
}

impl Run {
    /// Advances every track as far as it can go. It is called when the tasks or the wait of `track`
    /// have ended; `may_have_written` says whether memory may have changed meanwhile.
    fn resume(self: &Arc<Self>, track: Option<usize>, outcome: Result<()>, may_have_written: bool) {
        let mut state = lock(&self.state);
        if state.execution.is_none() {
            return;
        }
        track.inspect(|&track| state.cursors[track].status = Status::Ready);
        if may_have_written {
            state.cursors.iter_mut().for_each(|cursor| cursor.idle_branches = 0);
        }
        let failed = outcome.and_then(|()| self.advance(&mut state)).err();
        let is_first_failure = failed.is_some() && state.error.is_none();
        state.error = state.error.take().or(failed);
        if state.any(|status| matches!(status, Status::Working | Status::Blocked(..))) {
            if is_first_failure {
                self.stop_tracks(state);
            }
            return;
        }
        let (execution, error) = (state.execution.take(), state.error.take());
        drop(state);
        drop(execution);
        let outcome = error.map_or(Ok(()), |error| {
            // The next run starts clean.
            self.program.recorded.values().for_each(|event| event.flag.clear());
            let is_end_of_sequence = error.code == code::END_OF_SEQUENCE;
            Err(Error {
                code: if is_end_of_sequence { error.code } else { code::MODEL_EXECUTE },
                ..error
            })
        });
        self.program.is_running.store(false, Release);
        self.blocker.finish(outcome);
    }

    /// Stops the tracks that are busy. Each still calls `resume`.
    fn stop_tracks(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        let busy: Vec<_> = state.cursors.iter().map(|cursor| cursor.status.clone()).collect();
        // The run must not end, and the next begin, while its queues are being aborted.
        state.cursors.push(Cursor { status: Status::Working, ..Cursor::default() });
        drop(state);
        for (status, track) in busy.iter().zip(&self.program.tracks) {
            match status {
                Status::Working => track.queue.abort(),
                Status::Blocked(waiting, _) => waiting.end(Err(aborted())),
                Status::Ready | Status::Stopped => {}
            }
        }
        self.resume(Some(busy.len()), Ok(()), false);
    }

    fn advance(self: &Arc<Self>, state: &mut State) -> Result<()> {
        let may_step = |cursor: &Cursor| {
            matches!(cursor.status, Status::Ready) && cursor.idle_branches < MOST_IDLE_BRANCHES
        };
        let is_working = |status: &Status| matches!(status, Status::Working);
        if state.error.is_some() {
            return Ok(());
        }
        while state.cursors.iter().any(may_step) {
            for (index, track) in self.program.tracks.iter().enumerate() {
                if may_step(&state.cursors[index]) {
                    let step = state.cursors[index].at;
                    self.take_step(state, index).map_err(|error| track.locate(step, error))?;
                }
            }
        }
        let may_go_on = state.cursors.iter().any(|cursor| match &cursor.status {
            Status::Blocked(_, None) => true,
            Status::Blocked(waiting, Some(event)) if self.is_open(event) => {
                waiting.limit(event.noun(), None);
                true
            }
            Status::Blocked(waiting, _) => !waiting.is_pending(),
            status => is_working(status),
        });
        let mut places = state.cursors.iter().zip(&self.program.tracks);
        let stuck = places.find_map(|(cursor, track)| match &cursor.status {
            _ if may_go_on => None,
            Status::Ready => Some((track, cursor.at, "it is in a loop that does no work".into())),
            Status::Blocked(_, Some(event)) => Some((
                track,
                cursor.at - 1,
                format!("it waits for event {:#x}, which nothing will record", event.handle),
            )),
            _ => None,
        });
        stuck.map_or(Ok(()), |(track, step, why)| {
            Err(track.locate(step, error!(MODEL_EXECUTE, "the model can never finish: {why}")))
        })
    }

    /// Whether something besides this run may set `event`.
    fn is_open(&self, event: &Event) -> bool {
        event.may_be_set_from_outside(self.program.recorded.contains_key(&event.handle))
    }

    /// Hands over the tasks from here to the next decision.
    fn start_tasks(self: &Arc<Self>, cursor: &mut Cursor, index: usize) -> Result<()> {
        let Track { queue, steps, updates, .. } = &self.program.tracks[index];
        let (mut refused, mut may_write, end) = (Ok(()), false, cursor.at + BATCH);
        while refused.is_ok() && cursor.at < end {
            match steps.get(cursor.at) {
                Some(Step::Task(task)) => {
                    let task = lock(updates).get(&cursor.at).unwrap_or(task).clone();
                    may_write |= task.may_write();
                    refused = task.check_live().and_then(|()| task.run_on(queue));
                }
                Some(Step::Label(_)) => {}
                _ => break,
            }
            cursor.at += 1;
        }
        let refused =
            refused.map_err(|error| self.program.tracks[index].locate(cursor.at - 1, error));
        self.await_queue(cursor, index, refused, may_write)
    }

    /// Goes on with the track once its queue has ended, and fails then if a task was `refused`.
    fn await_queue(
        self: &Arc<Self>,
        cursor: &mut Cursor,
        index: usize,
        refused: Result<()>,
        may_write: bool,
    ) -> Result<()> {
        let run = self.clone();
        self.program.tracks[index].queue.then(move |reached| {
            let queue = &run.program.tracks[index].queue;
            queue.forget_all();
            run.resume(Some(index), queue.take_error().and(reached).and(refused), may_write);
        })?;
        cursor.status = Status::Working;
        Ok(())
    }

    fn take_step(self: &Arc<Self>, state: &mut State, index: usize) -> Result<()> {
        let (program, cursor) = (&*self.program, &mut state.cursors[index]);
        let Some(step) = program.tracks[index].steps.get(cursor.at) else {
            state.stop(index);
            return Ok(());
        };
        if let Step::Task(_) = step {
            return self.start_tasks(cursor, index);
        }
        cursor.at += 1;
        if let Step::Record(event) | Step::Reset(event) | Step::Wait(event, _) = step {
            event.check_live()?;
        }
        let target = match step {
            Step::Task(_) | Step::Label(_) => None,
            Step::Record(event) => {
                event.flag.set(Ok(()));
                None
            }
            Step::Reset(event) => {
                event.flag.clear();
                None
            }
            Step::Wait(event, _) if event.flag.try_wait(event.kind == EventKind::Notify) => None,
            Step::Wait(event, timeout_ms) => {
                let run = self.clone();
                let is_from_outside = !program.recorded.contains_key(&event.handle);
                let waiting = event.flag.wait(event.kind == EventKind::Notify, move |outcome| {
                    engine().defer(move || run.resume(Some(index), outcome, is_from_outside));
                });
                if self.is_open(event) || timeout_ms.is_some() {
                    waiting.limit(event.noun(), *timeout_ms);
                }
                cursor.status = Status::Blocked(waiting, Some(event.clone()));
                None
            }
            Step::ExternalRecord(event) => {
                state.execution.iter().for_each(|it| it.records[&event.handle].set(Ok(())));
                None
            }
            Step::ExternalWait(event) => {
                if let Some(mark) =
                    state.execution.as_ref().and_then(|it| it.waits.get(&event.handle))
                {
                    let run = self.clone();
                    let waiting = mark.wait(false, move |outcome| {
                        engine().defer(move || run.resume(Some(index), outcome, true));
                    });
                    cursor.status = Status::Blocked(waiting, None);
                }
                None
            }
            Step::Conditional(conditional) => {
                let Some(branch) = conditional.pick() else { return Ok(()) };
                if conditional.control == Control::While {
                    cursor.at -= 1;
                    cursor.idle_branches += 1;
                }
                if branch.is_blank() {
                    return Ok(());
                }
                let refused = branch.execute(&program.tracks[index].queue);
                return self.await_queue(cursor, index, refused, true);
            }
            Step::Activate(stream) => {
                state.cursors[index].idle_branches += 1;
                return state.start(program.start_of(*stream)?);
            }
            Step::Switch(test, stream) => test.holds()?.then(|| program.start_of(*stream)),
            Step::Goto(label) => Some(program.place_of(*label)),
            Step::Jump { index, count, table } => {
                let picked = u32::from_ne_bytes(index.read(0)?).min(count - 1);
                Some(program.place_of(label::look_up(table, picked)?))
            }
        };
        match target.transpose()? {
            None => return Ok(()),
            Some((track, step)) if track == index => cursor.at = step,
            Some(elsewhere) => {
                state.stop(index);
                state.start(elsewhere)?;
            }
        }
        state.cursors[index].idle_branches += 1;
        Ok(())
    }
}
