//! Models: streams that record their tasks, to be replayed with control flow.

mod condition;
mod label;
mod program;
mod run;

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

pub use self::condition::{Condition, Conditional, Control};
pub use self::label::{ENTRY_BYTES, Label, fill_table};
use self::program::{Program, Track};
use crate::error::{Result, ensure, error};
use crate::event::Event;
use crate::handles::{self, serial};
use crate::lock;
use crate::memory::Span;
use crate::queue::Queue;
use crate::settings::MAX_MODEL_TASKS;
use crate::task::Task;

/// A comparison of two integers in device memory.
pub struct Test {
    pub sides: [Span; 2],
    /// An `rtCondition_t`.
    pub condition: u32,
    pub is_wide: bool,
}

/// A task of a stream. Streams are named by their handles, and labels by their serials.
pub enum Step {
    Task(Task),
    Record(Arc<Event>),
    Reset(Arc<Event>),
    /// With the limit in milliseconds that the user has given it, if any.
    Wait(Arc<Event>, Option<u64>),
    /// A record that each execution makes as if on a plain stream, at the time that it is queued.
    ExternalRecord(Arc<Event>),
    /// A wait for the event's latest record at that time.
    ExternalWait(Arc<Event>),
    Conditional(Conditional<Model>),
    Activate(usize),
    Switch(Test, usize),
    Label(u32),
    Goto(u32),
    /// To the label that the `u32` at `index` picks from the first `count` of `table`.
    Jump {
        index: Span,
        count: u32,
        table: Span,
    },
}

enum Stage {
    Recording(Vec<Track>),
    Loaded(Arc<Program>),
    /// A stream was unbound after the load.
    Unloaded,
}

struct State {
    stage: Stage,
    tasks: usize,
    /// The ids of the task that was recorded last, and of its stream.
    last: (u32, u32),
    conditions: Vec<Arc<Condition>>,
}

pub struct Model {
    pub handle: usize,
    pub context: usize,
    /// Whether it comes from a capture, and so has queues of its own.
    pub is_captured: bool,
    /// Whether a call has spoilt its capture.
    pub is_invalidated: AtomicBool,
    state: Mutex<State>,
    /// The executions that are queued or running.
    executions: Arc<AtomicUsize>,
}

impl Model {
    pub fn new(handle: usize, context: usize, is_captured: bool) -> Self {
        let state = Mutex::new(State {
            stage: Stage::Recording(Vec::new()),
            tasks: 0,
            last: (0, 0),
            conditions: Vec::new(),
        });
        let (is_invalidated, executions) = Default::default();
        Self { handle, context, is_captured, is_invalidated, state, executions }
    }

    fn with_tracks<R>(&self, visit: impl FnOnce(&[Track]) -> R) -> R {
        match &lock(&self.state).stage {
            Stage::Recording(tracks) => visit(tracks),
            Stage::Loaded(program) => visit(&program.tracks),
            Stage::Unloaded => visit(&[]),
        }
    }

    pub fn queue(&self, id: u32) -> Option<Arc<Queue>> {
        self.with_tracks(|all| all.iter().find(|it| it.queue.id == id).map(|it| it.queue.clone()))
    }

    /// How many tasks that do work `stream` has recorded.
    pub fn tasks_of(&self, stream: usize) -> usize {
        self.with_tracks(|all| all.iter().find(|it| it.stream == stream).map_or(0, |it| it.tasks))
    }

    pub fn steps_of(&self, stream: usize) -> usize {
        self.with_tracks(|all| {
            all.iter().find(|it| it.stream == stream).map_or(0, |it| it.steps.len())
        })
    }

    /// Replaces those steps of `stream`, which must be tasks, by all that `new` has recorded.
    pub fn update(&self, stream: usize, steps: Range<usize>, new: &Self) -> Result<()> {
        let tasks_in = |steps: &[Step]| -> Option<Vec<Task>> {
            let task =
                |step: &Step| if let Step::Task(it) = step { Some(it.clone()) } else { None };
            steps.iter().map(task).collect()
        };
        let new = new.with_tracks(|all| tasks_in(&all.first()?.steps));
        // They are dropped after the locks, as other libraries' tasks call back then.
        let _replaced = self.with_tracks(|all| {
            let track = all.iter().find(|track| track.stream == stream);
            let old = track.and_then(|track| tasks_in(track.steps.get(steps.clone())?));
            let (Some(track), Some(old), Some(new)) = (track, old, new) else {
                return Err(error!(TASK_TYPE_NOT_SUPPORT, "a group can have no events"));
            };
            let (before, after) = (old.len(), new.len());
            ensure!(before == after, PARAM_INVALID, "the group has {before} tasks, not {after}");
            let mut updates = lock(&track.updates);
            let replace = |(step, mut task): (usize, Task)| {
                task.number = Some(step as u32);
                updates.insert(step, task)
            };
            Ok(steps.zip(new).map(replace).collect::<Vec<_>>())
        })?;
        Ok(())
    }

    /// Ends the threads of its own queues. It must not be executing.
    pub fn close(&self) {
        let queues: Vec<_> =
            self.with_tracks(|all| all.iter().map(|it| it.queue.clone()).collect());
        queues.iter().filter(|_| self.is_captured).for_each(|queue| queue.end_host_thread());
    }

    pub fn check_idle(&self) -> Result<()> {
        let is_idle = self.executions.load(Relaxed) == 0;
        ensure!(is_idle, MODEL_EXECUTE, "the model is still executing: synchronize its stream");
        Ok(())
    }

    /// Changes the model while it is being recorded.
    fn edit<R>(&self, change: impl FnOnce(&mut Vec<Track>) -> Result<R>) -> Result<R> {
        match &mut lock(&self.state).stage {
            Stage::Recording(tracks) => change(tracks),
            _ => Err(error!(STREAM_MODEL, "the model cannot change after rtModelLoadComplete")),
        }
    }

    /// Begins to record the tasks of `stream`, whose queue that is.
    pub fn add_track(&self, stream: usize, queue: &Arc<Queue>, is_head: bool) -> Result<()> {
        let queue = match self.is_captured {
            true => Arc::new(Queue::new(serial(handles::next()), queue.device)),
            false => queue.clone(),
        };
        self.edit(|tracks| {
            queue.stops_at_failure.store(true, Relaxed);
            tracks.push(Track {
                stream,
                queue,
                is_head,
                steps: Vec::new(),
                tasks: 0,
                updates: Mutex::default(),
            });
            Ok(())
        })
    }

    pub fn remove_track(&self, stream: usize) -> Result<()> {
        self.check_idle()?;
        let mut state = lock(&self.state);
        // They are dropped after the lock, as other libraries' tasks call back then.
        let (mut _tracks, mut _stage) = (Vec::new(), Stage::Unloaded);
        match &mut state.stage {
            Stage::Recording(tracks) => {
                _tracks.extend(tracks.extract_if(.., |track| track.stream == stream));
            }
            stage => std::mem::swap(stage, &mut _stage),
        }
        drop(state);
        Ok(())
    }

    pub fn record(&self, stream: usize, step: Step) -> Result<()> {
        if let Step::Record(event)
        | Step::Reset(event)
        | Step::Wait(event, _)
        | Step::ExternalRecord(event)
        | Step::ExternalWait(event) = &step
        {
            event.check_local("be used in a model")?;
        }
        let mut step = Some(step);
        let mut state = lock(&self.state);
        let State { stage: Stage::Recording(tracks), tasks, last, .. } = &mut *state else {
            return Err(error!(STREAM_MODEL, "the model takes no task after rtModelLoadComplete"));
        };
        ensure!(
            *tasks < MAX_MODEL_TASKS,
            STREAM_TASK_FULL,
            "the model is full; the limit is {MAX_MODEL_TASKS} tasks"
        );
        let track = tracks.iter_mut().find(|track| track.stream == stream);
        let track = track.ok_or_else(|| error!(STREAM_MODEL, "the stream is unbound"))?;
        (*tasks, *last) = (*tasks + 1, (track.steps.len() as u32, track.queue.id));
        if let Some(Step::Task(task)) = &mut step {
            task.number = Some(last.0);
        }
        track.tasks += usize::from(matches!(step, Some(Step::Task(_) | Step::Conditional(_))));
        track.steps.extend(step.take());
        Ok(())
    }

    /// Has each run start the condition anew.
    pub fn add_condition(&self, condition: Arc<Condition>) {
        lock(&self.state).conditions.push(condition);
    }

    /// Whether no stream has ever recorded into it.
    pub fn is_blank(&self) -> bool {
        matches!(&lock(&self.state).stage, Stage::Recording(tracks) if tracks.is_empty())
    }

    pub fn last_task(&self) -> (u32, u32) {
        lock(&self.state).last
    }

    pub fn complete_load(&self) -> Result<()> {
        let mut program = self.edit(Program::link)?;
        let mut state = lock(&self.state);
        program.conditions = std::mem::take(&mut state.conditions);
        state.stage = Stage::Loaded(Arc::new(program));
        Ok(())
    }

    pub fn execute(&self, queue: &Arc<Queue>) -> Result<()> {
        let program = match &lock(&self.state).stage {
            Stage::Loaded(program) => program.clone(),
            Stage::Recording(_) => {
                return Err(error!(MODEL_EXECUTE, "rtModelLoadComplete has not been called"));
            }
            Stage::Unloaded => {
                return Err(error!(MODEL_EXECUTE, "a stream of the model has been unbound"));
            }
        };
        run::execute(program, &self.executions, queue)
    }
}
