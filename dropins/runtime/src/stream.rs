//! Streams. A plain one runs its tasks; one that is bound to a model, or is being captured into one,
//! records them.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex};

use cann::{RT_STREAM_FORCE_COPY, RT_STREAM_PERSISTENT};

use crate::context::{Context, CoreLimits};
use crate::engine::engine;
use crate::error::{Result, ensure, error, log};
use crate::handles::serial;
use crate::host_task::HostTask;
use crate::launch::Target;
use crate::lock;
use crate::model::{Model, Step};
use crate::queue::Queue;
use crate::report::Subscriber;
use crate::task::{Task, Work};
use crate::transfer::Transfer;

/// How long a stream's tasks have to stop before it is destroyed regardless.
const STOP_MS: u64 = 5000;

#[derive(Clone, Copy, Default)]
pub struct Options {
    /// `RT_STREAM_` flags.
    pub flags: u32,
    /// The `ACL_STREAM_` flags that it was made with. They are only reported.
    pub acl_flags: u32,
}

/// The attributes that ACL's calls set and get.
#[derive(Default)]
pub struct Attributes {
    /// By `aclrtStreamAttr`, from the overflow switch on.
    pub words: [AtomicU32; 4],
    pub core_limits: CoreLimits,
    /// The thread that runs its callbacks, by the id that the user gave.
    pub subscriber: Mutex<Option<(u64, Arc<Subscriber>)>>,
    /// The descriptor of the user's allocator, its object and its four functions.
    pub allocator: Mutex<Option<[usize; 6]>>,
}

pub struct Stream {
    pub handle: usize,
    pub context: Arc<Context>,
    pub options: Options,
    pub attributes: Attributes,
    pub queue: Arc<Queue>,
    /// The device's saturation mode when the stream was made. A default stream has none of its own.
    saturation: Option<u32>,
    /// The model that takes its tasks.
    model: Mutex<Option<Arc<Model>>>,
    /// Whether there is such a model, readable without the lock.
    is_recording: AtomicBool,
    /// How often it has been aborted.
    aborts: AtomicU32,
}

impl Stream {
    pub fn new(handle: usize, context: &Arc<Context>, options: Options, is_default: bool) -> Self {
        let queue = Arc::new(Queue::new(serial(handle), context.device));
        queue.stops_at_failure.store(context.stops_at_failure.load(Relaxed), Relaxed);
        let saturation = (!is_default).then(|| context.device_state.saturation.load(Relaxed));
        let (context, (attributes, model, is_recording, aborts)) =
            (context.clone(), Default::default());
        Self {
            handle,
            context,
            options,
            attributes,
            queue,
            saturation,
            model,
            is_recording,
            aborts,
        }
    }

    /// The model that it is bound to, or is being captured into.
    #[inline]
    pub fn model(&self) -> Option<Arc<Model>> {
        self.is_recording.load(Relaxed).then(|| lock(&self.model).clone())?
    }

    pub fn is_bound(&self) -> bool {
        self.model().is_some_and(|model| !model.is_captured)
    }

    pub fn is_capturing(&self) -> bool {
        self.model().is_some_and(|model| model.is_captured)
    }

    pub fn records_into(&self, model: &Model) -> bool {
        self.model().is_some_and(|own| own.handle == model.handle)
    }

    /// What its kernels are told.
    #[inline]
    pub fn target(&self) -> Target {
        let device = self.context.device_state;
        Target {
            device: self.context.device,
            overflow: self.context.overflow,
            saturation: self.saturation.unwrap_or_else(|| device.saturation.load(Relaxed)),
            stacks: device.stacks.each_ref().map(|limit| limit.load(Relaxed)),
            reads_in_place: self.options.flags & RT_STREAM_FORCE_COPY == 0,
        }
    }

    #[inline]
    pub fn is_persistent(&self) -> bool {
        self.options.flags & RT_STREAM_PERSISTENT != 0
    }

    /// Whether a task that is added now is run.
    #[inline]
    pub fn takes_tasks(&self) -> bool {
        !self.is_recording.load(Relaxed)
            && !self.is_persistent()
            && self.queue.check_not_stopped().is_ok()
    }

    #[inline]
    fn check_open(&self) -> Result<()> {
        ensure!(
            !self.is_persistent(),
            STREAM_MODEL,
            "a persistent stream takes tasks only while it is bound to a model"
        );
        self.queue.check_not_stopped()
    }

    /// Refuses `what` during a capture, which is then spoilt.
    pub fn check_not_capturing(&self, what: &str) -> Result<()> {
        let Some(model) = self.model().filter(|model| model.is_captured) else { return Ok(()) };
        model.is_invalidated.store(true, Relaxed);
        Err(error!(STREAM_CAPTURED, "a stream that is being captured cannot {what}"))
    }

    #[inline]
    pub fn run(&self, work: Work) -> Result<()> {
        let task = Task::new(work);
        match self.model() {
            Some(model) => model.record(self.handle, Step::Task(task)),
            None => self.check_open().and_then(|()| task.run_on(&self.queue)),
        }
    }

    pub fn run_on_host(&self, task: HostTask) -> Result<()> {
        self.run(Work::Host(Arc::new(task)))
    }

    /// Adds a copy or a fill, if there is one. With pageable host memory it is done before this returns,
    /// behind the tasks so far, since the caller may reuse that memory at once.
    pub fn transfer(&self, transfer: impl Into<Option<Transfer>>) -> Result<()> {
        let Some(transfer) = transfer.into() else { return Ok(()) };
        if !transfer.uses_pageable_memory() || self.is_bound() {
            return self.run(Work::Transfer(transfer));
        }
        ensure!(
            !self.is_capturing(),
            PARAM_INVALID,
            "a captured copy needs pinned host memory, such as that of aclrtMallocHost"
        );
        self.check_open().and_then(|()| self.synchronize(None)).and_then(|()| transfer.run())
    }

    pub fn add(&self, step: Step) -> Result<()> {
        if let Some(model) = self.model() {
            return model.record(self.handle, step);
        }
        self.check_open().and_then(|()| self.queue.make_room())?;
        match step {
            Step::Task(task) => task.run_on(&self.queue),
            Step::Record(event) => event.record_on(&self.queue),
            Step::Reset(event) => event.reset_on(&self.queue),
            Step::Wait(event, timeout_ms) => event.wait_on(&self.queue, timeout_ms),
            _ => Err(error!(STREAM_MODEL, "control flow needs a stream that is bound to a model")),
        }
    }

    fn check_context(&self, model: &Model) -> Result<()> {
        let is_same = self.context.handle == model.context;
        ensure!(is_same, MODEL_CONTEXT, "the stream and the model are in different contexts");
        Ok(())
    }

    /// From now on `model` takes the stream's tasks. A bound stream lends it its queue. A captured
    /// one goes back to running tasks of its own, so the model makes another queue.
    pub fn record_into(&self, model: &Arc<Model>, is_head: bool) -> Result<()> {
        self.check_context(model)?;
        let is_idle = model.is_captured || self.model().is_some() || self.queue.wait(Some(0))?;
        ensure!(is_idle, STREAM_MODEL, "a stream with unfinished tasks cannot be bound");
        let mut own = lock(&self.model);
        ensure!(own.is_none(), STREAM_MODEL, "the stream is bound to a model already");
        model.add_track(self.handle, &self.queue, is_head)?;
        *own = Some(model.clone());
        self.is_recording.store(true, Relaxed);
        Ok(())
    }

    pub fn stop_recording(&self) {
        let _model = lock(&self.model).take();
        self.queue.stops_at_failure.store(self.context.stops_at_failure.load(Relaxed), Relaxed);
        self.is_recording.store(false, Relaxed);
    }

    pub fn unbind(&self, model: &Model) -> Result<()> {
        let is_own = self.is_bound() && self.records_into(model);
        ensure!(is_own, STREAM_MODEL, "the stream is not bound to this model");
        model.remove_track(self.handle).map(|()| self.stop_recording())
    }

    pub fn execute(&self, model: &Model) -> Result<()> {
        self.check_context(model)?;
        self.check_not_capturing("execute a model")?;
        ensure!(!self.is_bound(), STREAM_MODEL, "a model is executed on a plain stream");
        self.check_open().and_then(|()| self.queue.make_room())?;
        model.execute(&self.queue)
    }

    /// Whether the tasks so far have ended.
    pub fn is_idle(&self) -> Result<bool> {
        self.check_not_capturing("be queried")?;
        Ok(self.is_bound() || self.queue.wait(Some(0))?)
    }

    /// Waits for the tasks so far, and reports the first of their failures.
    pub fn synchronize(&self, timeout_ms: Option<u64>) -> Result<()> {
        if self.is_recording.load(Relaxed) {
            return self.check_not_capturing("be synchronised");
        }
        let (id, ms) = (self.queue.id, timeout_ms.unwrap_or_default());
        let aborts = self.aborts.load(Relaxed);
        let has_ended = self.queue.wait(timeout_ms)?;
        ensure!(has_ended, STREAM_SYNC_TIMEOUT, "stream {id} was still busy after {ms} ms");
        let is_whole = aborts.is_multiple_of(2) && aborts == self.aborts.load(Relaxed);
        ensure!(is_whole, STREAM_ABORT, "stream {id} was aborted");
        engine().forget_failures();
        self.queue.take_error()
    }

    /// Drops the tasks of `streams`, stops those that run, and forgets their failures. The streams
    /// then take tasks again.
    pub fn abort_all(streams: &[Arc<Self>], timeout_ms: Option<u64>) -> Result<()> {
        // The count is odd meanwhile.
        for stream in streams {
            stream.aborts.fetch_add(1, Relaxed);
            stream.queue.close();
        }
        let mut have_stopped = true;
        for stream in streams {
            have_stopped &= stream.queue.wait(timeout_ms).unwrap_or(false);
            stream.queue.reopen();
            stream.aborts.fetch_add(1, Relaxed);
        }
        ensure!(have_stopped, WAIT_TIMEOUT, "a task did not stop in time");
        Ok(())
    }

    /// Stops `streams` for good.
    pub fn close_all(streams: &[Arc<Self>]) {
        // A bound stream is stopped by its model's run, when the stream that executes it is.
        streams.iter().filter(|stream| !stream.is_bound()).for_each(|stream| stream.queue.close());
        for stream in streams {
            // A copy that is under way still uses the caller's memory.
            if !stream.queue.wait(Some(STOP_MS)).unwrap_or(true) {
                log(format_args!("a task of stream {} does not stop", stream.queue.id));
            }
            stream.queue.end_host_thread();
            stream.stop_recording();
        }
        if !streams.is_empty() {
            engine().forget_failures();
        }
    }
}
