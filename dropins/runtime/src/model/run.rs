//! One execution of a model.
//!
//! Each track hands its jobs to its lane as far as the next step that decides something, and takes
//! that step in a callback once they have ended. So a run has no thread. All that follows `execute`
//! happens in callbacks.

use std::collections::VecDeque;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard};

use cann::code;

use super::program::{Position, Program, Track};
use super::{Step, Test, label};
use crate::engine::engine;
use crate::event::{Event, Sort};
use crate::fault::{Fault, Result, ensure, fault};
use crate::flag::Waiting;
use crate::lane::{Hold, Lane, aborted};
use crate::lock;
use crate::settings::{MAX_PENDING_STARTS, STREAM_DEPTH};

/// How many branches a run takes, with no job between, before it waits for the jobs under way. If
/// there are none, nothing could change its course.
const MOST_IDLE_BRANCHES: u32 = 1 << 16;

/// The most jobs that a track hands over at once. Its lane always has room for them.
const BATCH: usize = STREAM_DEPTH / 2;

#[derive(Clone, Default)]
enum Status {
    #[default]
    Stopped,
    Ready,
    /// Until the jobs in its lane have ended.
    Working,
    Blocked(Arc<Waiting>, Arc<Event>),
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
    fault: Option<Fault>,
    /// Taken at the end.
    execution: Option<Execution>,
}

/// Counts among a model's executions for as long as it exists.
struct Execution(Arc<AtomicUsize>);

impl Drop for Execution {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

struct Run {
    program: Arc<Program>,
    hold: Arc<Hold>,
    state: Mutex<State>,
}

/// `fault`, with the task that it is about.
pub fn at(track: &Track, step: usize, fault: Fault) -> Fault {
    let reason = format!("task {step} of stream {}: {}", track.lane.id, fault.reason).into();
    Fault { reason, ..fault }
}

pub fn execute(program: Arc<Program>, count: &Arc<AtomicUsize>, lane: &Arc<Lane>) -> Result<()> {
    count.fetch_add(1, Relaxed);
    let execution = Execution(count.clone());
    lane.hold(move |hold| {
        if program.is_running.swap(true, AcqRel) {
            drop(execution);
            return hold
                .finish(Err(fault!(MODEL_EXECUTE, "the model is running on another stream")));
        }
        let cursor = |track: &Track| {
            let status = if track.is_head { Status::Ready } else { Status::Stopped };
            Cursor { status, ..Cursor::default() }
        };
        let cursors = program.tracks.iter().map(cursor).collect();
        let state = State { cursors, fault: None, execution: Some(execution) };
        let run = Arc::new(Run { program, hold: hold.clone(), state: Mutex::new(state) });
        let weak = Arc::downgrade(&run);
        hold.on_abort(move |why| {
            engine().soon(move || {
                weak.upgrade().iter().for_each(|it| it.go_on(None, Err(why.clone()), false))
            });
        });
        run.go_on(None, Ok(()), false);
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
    /// Takes the news that `track` has done what it waited for, which `may_have_written` to memory,
    /// and goes as far as is possible.
    fn go_on(self: &Arc<Self>, track: Option<usize>, outcome: Result<()>, may_have_written: bool) {
        let mut state = lock(&self.state);
        if state.execution.is_none() {
            return;
        }
        track.inspect(|&track| state.cursors[track].status = Status::Ready);
        if may_have_written {
            state.cursors.iter_mut().for_each(|cursor| cursor.idle_branches = 0);
        }
        let failed = outcome.and_then(|()| self.advance(&mut state)).err();
        let is_first_failure = failed.is_some() && state.fault.is_none();
        state.fault = state.fault.take().or(failed);
        if state.any(|status| matches!(status, Status::Working | Status::Blocked(..))) {
            if is_first_failure {
                self.stop_tracks(state);
            }
            return;
        }
        state.execution = None;
        let fault = state.fault.take();
        drop(state);
        let outcome = fault.map_or(Ok(()), |fault| {
            // The next run starts clean.
            self.program.recorded.values().for_each(|event| event.flag.clear());
            let is_quiet_end = fault.code == code::END_OF_SEQUENCE;
            Err(Fault {
                code: if is_quiet_end { fault.code } else { code::MODEL_EXECUTE },
                ..fault
            })
        });
        self.program.is_running.store(false, Release);
        self.hold.finish(outcome);
    }

    /// Stops the tracks that are busy. Each still calls `go_on`.
    fn stop_tracks(self: &Arc<Self>, mut state: MutexGuard<'_, State>) {
        let busy: Vec<_> = state.cursors.iter().map(|cursor| cursor.status.clone()).collect();
        // The run must not end, and the next begin, while its lanes are being aborted.
        state.cursors.push(Cursor { status: Status::Working, ..Cursor::default() });
        drop(state);
        for (status, track) in busy.iter().zip(&self.program.tracks) {
            match status {
                Status::Working => track.lane.abort(),
                Status::Blocked(waiting, _) => waiting.end(Err(aborted())),
                Status::Ready | Status::Stopped => {}
            }
        }
        self.go_on(Some(busy.len()), Ok(()), false);
    }

    fn advance(self: &Arc<Self>, state: &mut State) -> Result<()> {
        let may_step = |cursor: &Cursor| {
            matches!(cursor.status, Status::Ready) && cursor.idle_branches < MOST_IDLE_BRANCHES
        };
        let is_working = |status: &Status| matches!(status, Status::Working);
        if state.fault.is_some() {
            return Ok(());
        }
        while state.cursors.iter().any(may_step) {
            for (index, track) in self.program.tracks.iter().enumerate() {
                if may_step(&state.cursors[index]) {
                    let step = state.cursors[index].at;
                    self.take_step(state, index).map_err(|fault| at(track, step, fault))?;
                }
            }
        }
        let may_go_on = state.cursors.iter().any(|cursor| match &cursor.status {
            Status::Blocked(waiting, event) if self.is_open(event) => {
                waiting.limit(event.noun());
                true
            }
            Status::Blocked(waiting, _) => !waiting.is_pending(),
            status => is_working(status),
        });
        let mut places = state.cursors.iter().zip(&self.program.tracks);
        let stuck = places.find_map(|(cursor, track)| match &cursor.status {
            _ if may_go_on => None,
            Status::Ready => Some((track, cursor.at, "it is in a loop that does no work".into())),
            Status::Blocked(_, event) => Some((
                track,
                cursor.at - 1,
                format!("it waits for event {:#x}, which nothing will record", event.handle),
            )),
            _ => None,
        });
        stuck.map_or(Ok(()), |(track, step, why)| {
            Err(at(track, step, fault!(MODEL_EXECUTE, "the model can never finish: {why}")))
        })
    }

    /// Whether something besides this run may set `event`.
    fn is_open(&self, event: &Event) -> bool {
        event.may_be_set_from_outside(self.program.recorded.contains_key(&event.handle))
    }

    /// Hands over the jobs from here to the next decision.
    fn start_jobs(self: &Arc<Self>, cursor: &mut Cursor, index: usize) -> Result<()> {
        let Track { lane, steps, .. } = &self.program.tracks[index];
        let (mut refused, mut may_write, end) = (Ok(()), false, cursor.at + BATCH);
        while refused.is_ok() && cursor.at < end {
            match steps.get(cursor.at) {
                Some(Step::Job(job)) => {
                    may_write |= job.may_write();
                    refused = job.check_live().and_then(|()| lane.run(job.clone()));
                }
                Some(Step::Label(_)) => {}
                _ => break,
            }
            cursor.at += 1;
        }
        let refused =
            refused.map_err(|fault| at(&self.program.tracks[index], cursor.at - 1, fault));
        let run = self.clone();
        lane.then(move |reached| {
            let lane = &run.program.tracks[index].lane;
            lane.forget_all();
            run.go_on(Some(index), lane.take_fault().and(reached).and(refused), may_write);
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
        if let Step::Job(_) = step {
            return self.start_jobs(cursor, index);
        }
        cursor.at += 1;
        if let Step::Record(event) | Step::Reset(event) | Step::Wait(event) = step {
            event.check_live()?;
        }
        let target = match step {
            Step::Job(_) | Step::Label(_) => None,
            Step::Record(event) => {
                event.flag.set(Ok(()));
                None
            }
            Step::Reset(event) => {
                event.flag.clear();
                None
            }
            Step::Wait(event) if event.flag.try_wait(event.sort == Sort::Notify) => None,
            Step::Wait(event) => {
                let run = self.clone();
                let is_news = !program.recorded.contains_key(&event.handle);
                let waiting = event.flag.wait(event.sort == Sort::Notify, move |outcome| {
                    engine().soon(move || run.go_on(Some(index), outcome, is_news));
                });
                if self.is_open(event) {
                    waiting.limit(event.noun());
                }
                cursor.status = Status::Blocked(waiting, event.clone());
                None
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
