//! Models: streams that record their tasks, to be replayed with control flow.

mod label;
mod program;
mod run;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

pub use self::label::{LABELS, Label, fill_table};
use self::program::{Program, Track};
use crate::event::Event;
use crate::fault::{Result, ensure, fault};
use crate::handles::{Table, serial};
use crate::job::Job;
use crate::lock;
use crate::memory::Place;
use crate::settings::MAX_MODEL_TASKS;
use crate::stream::{STREAMS, Stream};

/// A comparison of two integers in device memory.
pub struct Test {
    pub sides: [Place; 2],
    /// An `rtCondition_t`.
    pub condition: u32,
    pub is_wide: bool,
}

/// A task of a stream. Streams are named by their handles, and labels by their serials.
pub enum Step {
    Job(Job),
    Record(Arc<Event>),
    Reset(Arc<Event>),
    Wait(Arc<Event>),
    Activate(usize),
    Switch(Test, usize),
    Label(u32),
    Goto(u32),
    /// To the label that the `u32` at `index` picks from the first `count` of `table`.
    Jump {
        index: Place,
        count: u32,
        table: Place,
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
}

pub struct Model {
    handle: usize,
    context: usize,
    state: Mutex<State>,
    /// The executions that are queued or running.
    executions: Arc<AtomicUsize>,
}

pub static MODELS: Table<Model> = Table::new("model");

pub fn create(context: usize) -> Result<usize> {
    let state = Mutex::new(State { stage: Stage::Recording(Vec::new()), tasks: 0, last: (0, 0) });
    MODELS.add(|handle| Model { handle, context, state, executions: Arc::default() })
}

/// Destroys a model, and unbinds the streams that are still bound to it.
pub fn destroy(handle: usize) -> Result<()> {
    MODELS.get(handle)?.check_idle()?;
    MODELS.remove(handle)?;
    STREAMS.find(|stream| stream.model.load(Relaxed) == handle).iter().for_each(|it| set_free(it));
    Ok(())
}

/// Destroys the models and labels of `context`, whose streams are gone.
pub fn release(context: usize) {
    MODELS.remove_if(|model| model.context == context);
    LABELS.remove_if(|label| label.context == context);
}

fn set_free(stream: &Stream) {
    stream.lane.stops_at_failure.store(false, Relaxed);
    stream.model.store(0, Relaxed);
}

impl Model {
    fn check_idle(&self) -> Result<()> {
        let is_idle = self.executions.load(Relaxed) == 0;
        ensure!(is_idle, MODEL_EXECUTE, "the model is still executing: synchronize its stream");
        Ok(())
    }

    /// Changes the model while it is being recorded.
    fn edit<R>(&self, change: impl FnOnce(&mut Vec<Track>) -> Result<R>) -> Result<R> {
        match &mut lock(&self.state).stage {
            Stage::Recording(tracks) => change(tracks),
            _ => Err(fault!(STREAM_MODEL, "the model cannot change after rtModelLoadComplete")),
        }
    }

    pub fn bind(&self, stream: &Stream, is_head: bool) -> Result<()> {
        let is_near = stream.context.handle == self.context;
        ensure!(is_near, MODEL_CONTEXT, "the stream and the model are in different contexts");
        if !stream.is_bound() {
            let is_idle = stream.lane.wait(Some(0))?;
            ensure!(is_idle, STREAM_MODEL, "a stream with unfinished tasks cannot be bound");
        }
        self.edit(|tracks| {
            let was_free = stream.model.compare_exchange(0, self.handle, Relaxed, Relaxed).is_ok();
            ensure!(was_free, STREAM_MODEL, "the stream is bound to a model already");
            stream.lane.stops_at_failure.store(true, Relaxed);
            let (lane, steps) = (stream.lane.clone(), Vec::new());
            tracks.push(Track { stream: stream.handle, lane, is_head, steps });
            Ok(())
        })
    }

    pub fn unbind(&self, stream: &Stream) -> Result<()> {
        let is_own = stream.model.load(Relaxed) == self.handle;
        ensure!(is_own, STREAM_MODEL, "the stream is not bound to this model");
        self.check_idle()?;
        let mut state = lock(&self.state);
        // They are dropped after the lock, as other libraries' tasks call back then.
        let (mut _tracks, mut _stage) = (Vec::new(), Stage::Unloaded);
        match &mut state.stage {
            Stage::Recording(tracks) => {
                _tracks.extend(tracks.extract_if(.., |track| track.stream == stream.handle));
            }
            stage => std::mem::swap(stage, &mut _stage),
        }
        set_free(stream);
        drop(state);
        Ok(())
    }

    pub fn record(&self, stream: usize, step: Step) -> Result<()> {
        let mut step = Some(step);
        let mut state = lock(&self.state);
        let State { stage: Stage::Recording(tracks), tasks, last } = &mut *state else {
            return Err(fault!(STREAM_MODEL, "the model takes no task after rtModelLoadComplete"));
        };
        ensure!(
            *tasks < MAX_MODEL_TASKS,
            STREAM_TASK_FULL,
            "the model is full; the limit is {MAX_MODEL_TASKS} tasks"
        );
        let track = tracks.iter_mut().find(|track| track.stream == stream);
        let steps = &mut track.ok_or_else(|| fault!(STREAM_MODEL, "the stream is unbound"))?.steps;
        (*tasks, *last) = (*tasks + 1, (steps.len() as u32, serial(stream)));
        if let Some(Step::Job(job)) = &mut step {
            job.number = Some(last.0);
        }
        steps.extend(step.take());
        Ok(())
    }

    pub fn last_task(&self) -> (u32, u32) {
        lock(&self.state).last
    }

    pub fn complete_load(&self) -> Result<()> {
        let program = self.edit(Program::link)?;
        lock(&self.state).stage = Stage::Loaded(Arc::new(program));
        Ok(())
    }

    pub fn execute(&self, stream: &Stream) -> Result<()> {
        let is_near = stream.context.handle == self.context;
        ensure!(is_near, MODEL_CONTEXT, "the stream and the model are in different contexts");
        let program = match &lock(&self.state).stage {
            Stage::Loaded(program) => program.clone(),
            Stage::Recording(_) => {
                return Err(fault!(MODEL_EXECUTE, "rtModelLoadComplete has not been called"));
            }
            Stage::Unloaded => {
                return Err(fault!(MODEL_EXECUTE, "a stream of the model has been unbound"));
            }
        };
        run::execute(program, &self.executions, stream.plain_lane()?)
    }
}
