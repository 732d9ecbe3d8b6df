//! Streams: a plain one runs its tasks, and one that is bound to a model records them.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use cann::{RT_STREAM_FORCE_COPY, RT_STREAM_PERSISTENT};

use crate::context::{self, Context};
use crate::engine::engine;
use crate::fault::{Result, ensure, fault};
use crate::handles::{Table, serial};
use crate::job::Job;
use crate::lane::Lane;
use crate::model::{MODELS, Step};
use crate::{express, lock};

/// How long a stream's tasks have to stop before it is destroyed regardless.
const STOP_MS: u64 = 5000;

pub struct Stream {
    pub handle: usize,
    pub context: Arc<Context>,
    flags: u32,
    pub lane: Arc<Lane>,
    /// The handle of the model that it is bound to, or 0.
    pub model: AtomicUsize,
}

pub static STREAMS: Table<Stream> = Table::new("stream");

thread_local! {
    static IS_IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

/// Runs a callback of the user's, which may be inside a call on any stream.
pub fn in_callback(callback: impl FnOnce()) {
    let outer = IS_IN_CALLBACK.replace(true);
    callback();
    IS_IN_CALLBACK.set(outer);
}

#[inline]
pub fn check_outside_callback() -> Result<()> {
    ensure!(
        !IS_IN_CALLBACK.get(),
        FEATURE_NOT_SUPPORT,
        "a callback cannot use streams or change devices: it could wait for itself"
    );
    Ok(())
}

pub fn create(context: &Arc<Context>, flags: u32) -> Result<usize> {
    STREAMS.add(|handle| Stream {
        handle,
        context: context.clone(),
        flags,
        lane: Arc::new(Lane::new(serial(handle), context.device)),
        model: AtomicUsize::new(0),
    })
}

/// The stream that `handle` names; null names the default one.
#[inline]
pub fn get(handle: usize) -> Result<Arc<Stream>> {
    check_outside_callback()?;
    STREAMS.get(if handle == 0 { context::current()?.default_stream()? } else { handle })
}

/// Like [`get`], for adding a task, which only the stream's own context may do.
#[inline]
pub fn get_own(handle: usize) -> Result<Arc<Stream>> {
    let (stream, chosen) = (get(handle)?, context::chosen());
    if chosen != 0 && chosen != stream.context.handle {
        let (here, there) = (context::current()?.device, stream.context.device);
        return Err(fault!(
            STREAM_CONTEXT,
            "the stream belongs to a context on device {there}, and this thread is in another, on \
             device {here}"
        ));
    }
    Ok(stream)
}

pub fn destroy(handle: usize, is_forced: bool) -> Result<()> {
    check_outside_callback()?;
    let stream = STREAMS.get(handle)?;
    ensure!(!stream.is_bound(), STREAM_MODEL, "the stream is still bound to a model");
    if !is_forced {
        stream.lane.wait(None)?;
    }
    stop(&[STREAMS.remove(handle)?]);
    Ok(())
}

/// Destroys the streams of `context`.
pub fn release(context: usize) {
    stop(&STREAMS.remove_if(|stream| stream.context.handle == context));
}

fn stop(streams: &[Arc<Stream>]) {
    express::forget_all();
    // A bound stream is stopped by its model's run, when the stream that executes it is.
    streams.iter().filter(|stream| !stream.is_bound()).for_each(|stream| stream.lane.close());
    for stream in streams {
        // A copy that is under way still uses the caller's memory.
        if !stream.lane.wait(Some(STOP_MS)).unwrap_or(true) {
            crate::fault::log(format_args!("a task of stream {} does not stop", stream.lane.id));
        }
        let side = lock(&stream.lane.side).take();
        drop(side);
    }
    if !streams.is_empty() {
        engine().forget_failures();
    }
}

impl Stream {
    #[inline]
    pub fn is_bound(&self) -> bool {
        self.model.load(Relaxed) != 0
    }

    /// Whether a kernel reads device-resident arguments when it runs, and not a copy.
    #[inline]
    pub fn reads_in_place(&self) -> bool {
        self.flags & RT_STREAM_FORCE_COPY == 0
    }

    /// Whether a task that is added now is run.
    #[inline]
    pub fn takes_tasks(&self) -> bool {
        !self.is_bound()
            && self.flags & RT_STREAM_PERSISTENT == 0
            && self.lane.check_going().is_ok()
    }

    #[inline]
    fn check_open(&self) -> Result<()> {
        ensure!(
            self.flags & RT_STREAM_PERSISTENT == 0,
            STREAM_MODEL,
            "a persistent stream takes tasks only while it is bound to a model"
        );
        self.lane.check_going()
    }

    #[inline]
    pub fn run(&self, job: Job) -> Result<()> {
        if self.is_bound() {
            return self.add(Step::Job(job));
        }
        self.check_open()?;
        self.lane.run(job)
    }

    pub fn add(&self, step: Step) -> Result<()> {
        if self.is_bound() {
            return MODELS.get(self.model.load(Relaxed))?.record(self.handle, step);
        }
        self.check_open().and_then(|()| self.lane.make_room())?;
        match step {
            Step::Job(job) => self.lane.run(job),
            Step::Record(event) => event.record_on(&self.lane),
            Step::Reset(event) => event.reset_on(&self.lane),
            Step::Wait(event) => event.wait_on(&self.lane),
            _ => Err(fault!(STREAM_MODEL, "control flow needs a stream that is bound to a model")),
        }
    }

    /// Checks that the stream can run a model.
    pub fn plain_lane(&self) -> Result<&Arc<Lane>> {
        ensure!(!self.is_bound(), STREAM_MODEL, "a model is executed on a plain stream");
        self.check_open().and_then(|()| self.lane.make_room()).map(|()| &self.lane)
    }

    /// Waits for the tasks so far, and reports the first of their failures.
    pub fn synchronize(&self, timeout_ms: Option<u64>) -> Result<()> {
        if self.is_bound() {
            return Ok(());
        }
        let ms = timeout_ms.unwrap_or_default();
        let id = self.lane.id;
        let has_ended = self.lane.wait(timeout_ms)?;
        ensure!(has_ended, STREAM_SYNC_TIMEOUT, "stream {id} was still busy after {ms} ms");
        engine().forget_failures();
        self.lane.take_fault()
    }
}
