//! Stream capture: plain streams record their tasks into a new model for a while.
//!
//! A capture begins on one stream, and spreads to each that waits for an event recorded in it. Each
//! such record becomes a private event of the model, so the user's event can be used again.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use super::Runtime;
use crate::context::Context;
use crate::error::{Result, ensure, error};
use crate::event::{Event, EventKind};
use crate::model::{Model, Step};
use crate::stream::Stream;
use crate::{handles, lock, thread};

/// Values of `aclmdlRICaptureMode`. The one between them is thread-local.
const GLOBAL: u32 = 0;
const RELAXED: u32 = 2;

/// A record of the user's event during a capture.
#[derive(Clone)]
struct Record {
    private: Arc<Event>,
    /// The handle of its stream, and the number of tasks that this had then.
    after: (usize, usize),
}

struct Capture {
    model: Arc<Model>,
    mode: u32,
    thread: u32,
    /// The first is the one that it began on. Each has the number of its tasks that another stream
    /// has waited for.
    streams: Vec<(Arc<Stream>, usize)>,
    /// The latest record of each event, by its handle.
    records: FxHashMap<usize, Record>,
}

/// The captures that have begun and not ended.
#[derive(Default)]
pub struct Captures(Mutex<Vec<Capture>>);

impl Runtime {
    /// Captures into `branch` if that is given, and otherwise into a new model.
    pub fn begin_capture(
        &self,
        stream: &Arc<Stream>,
        branch: Option<Arc<Model>>,
        mode: u32,
    ) -> Result<()> {
        ensure!(!stream.is_capturing(), STREAM_CAPTURED, "the stream is being captured already");
        let is_default = *lock(&stream.context.default_stream) == stream.handle;
        ensure!(!is_default, STREAM_CAPTURE_IMPLICIT, "a default stream cannot be captured");
        let is_plain = !stream.is_persistent() && !stream.is_bound();
        ensure!(is_plain, STREAM_MODEL, "only a plain stream can be captured");
        let is_new = branch.is_none();
        let model = match branch {
            Some(branch) => branch,
            None => self.models.get(self.create_model(&stream.context, true)?)?,
        };
        let bound = stream.record_into(&model, true);
        bound.inspect_err(|_| {
            if is_new {
                self.discard(&model)
            }
        })?;
        let (streams, records) = (vec![(stream.clone(), 0)], FxHashMap::default());
        lock(&self.captures.0).push(Capture {
            model,
            mode,
            thread: thread::id(),
            streams,
            records,
        });
        Ok(())
    }

    /// Gives the handle of the model. If that is not sound, the capture ends without one.
    pub fn end_capture(&self, stream: &Stream) -> Result<usize> {
        ensure!(stream.is_capturing(), STREAM_NOT_CAPTURED, "the stream is not being captured");
        let mut captures = lock(&self.captures.0);
        let at = captures.iter().position(|it| it.streams[0].0.handle == stream.handle);
        let at =
            at.ok_or_else(|| error!(STREAM_CAPTURE_UNMATCHED, "it began on another stream"))?;
        let may_end = captures[at].mode == RELAXED || captures[at].thread == thread::id();
        ensure!(may_end, STREAM_CAPTURE_WRONG_THREAD, "the capture began on another thread");
        let Capture { model, streams, .. } = captures.swap_remove(at);
        drop(captures);
        streams.iter().for_each(|(stream, _)| stream.stop_recording());
        let complete = || {
            let is_valid = !model.is_invalidated.load(Relaxed);
            ensure!(is_valid, STREAM_CAPTURE_INVALIDATED, "a call during the capture was refused");
            for (stream, awaited) in &streams[1..] {
                let (is_joined, id) = (*awaited == model.tasks_of(stream.handle), stream.queue.id);
                ensure!(is_joined, STREAM_UNJOINED, "nothing waits for the tasks of stream {id}");
            }
            model.complete_load().map(|()| model.handle)
        };
        complete().inspect_err(|_| self.discard(&model))
    }

    fn discard(&self, model: &Model) {
        self.models.remove(model.handle).iter().for_each(|model| self.close_model(model));
    }

    /// The event, for a call that asks about its latest record. A record in a capture has not run.
    pub fn event_outside_capture(&self, handle: usize) -> Result<Arc<Event>> {
        let is_captured = lock(&self.captures.0).iter().any(|it| it.records.contains_key(&handle));
        ensure!(!is_captured, EVENT_CAPTURED, "the event's latest record is in a capture");
        self.events.get(handle)
    }

    pub(super) fn check_capture_has_ended(&self, model: usize) -> Result<()> {
        let has_ended = lock(&self.captures.0).iter().all(|it| it.model.handle != model);
        ensure!(has_ended, MODEL_CAPTURED, "the model is still being captured");
        Ok(())
    }

    pub(super) fn drop_captures_of(&self, context: &Context) {
        let is_own = |it: &mut Capture| it.model.context == context.handle;
        let _dropped: Vec<_> = lock(&self.captures.0).extract_if(.., is_own).collect();
    }

    /// Refuses a synchronous copy or fill during a capture, unless the capture's mode or this thread's
    /// allows it.
    pub fn check_immediate_call(&self) -> Result<()> {
        let (mode, id) = thread::with(|thread| (thread.capture_mode.get(), thread.id.get()));
        let forbids = |it: &Capture| match it.thread == id {
            true => it.mode != RELAXED && mode != RELAXED,
            false => it.mode == GLOBAL && mode == GLOBAL,
        };
        ensure!(
            !lock(&self.captures.0).iter().any(forbids),
            CAPTURE_MODE_NOT_SUPPORT,
            "a stream is being captured, in a mode that forbids a synchronous copy or fill"
        );
        Ok(())
    }

    pub fn record_event(&self, stream: &Stream, event: Arc<Event>) -> Result<()> {
        let mut captures = lock(&self.captures.0);
        captures.iter_mut().for_each(|capture| drop(capture.records.remove(&event.handle)));
        let capture = captures.iter_mut().find(|it| stream.records_into(&it.model));
        let Some(capture) = capture.filter(|_| event.kind != EventKind::External) else {
            drop(captures);
            return stream.add(Step::Record(event));
        };
        event.check_local("be captured")?;
        let private = Arc::new(Event::new(handles::next(), EventKind::Captured, event.device));
        stream.add(Step::Record(private.clone()))?;
        let after = (stream.handle, capture.model.tasks_of(stream.handle));
        capture.records.insert(event.handle, Record { private, after });
        Ok(())
    }

    pub fn wait_event(
        &self,
        stream: &Arc<Stream>,
        event: Arc<Event>,
        timeout_ms: Option<u64>,
    ) -> Result<()> {
        let mut captures = lock(&self.captures.0);
        let Some(capture) = captures.iter_mut().find(|it| it.records.contains_key(&event.handle))
        else {
            drop(captures);
            if !stream.is_capturing() || event.kind == EventKind::External {
                return stream.add(Step::Wait(event, timeout_ms));
            }
            ensure!(
                event.kind == EventKind::Reusable && event.latest().is_none(),
                CAPTURE_DEPENDENCY,
                "the event was not recorded in this capture; wait with ACL_EVENT_WAIT_EXTERNAL"
            );
            return Ok(());
        };
        if !stream.records_into(&capture.model) {
            ensure!(!stream.is_capturing(), STREAM_CAPTURED, "the stream is in another capture");
            stream.record_into(&capture.model, true)?;
            capture.streams.push((stream.clone(), 0));
        }
        let Record { private, after: (source, tasks) } = capture.records[&event.handle].clone();
        for (member, awaited) in &mut capture.streams {
            if member.handle == source && source != stream.handle {
                *awaited = tasks.max(*awaited);
            }
        }
        stream.add(Step::Wait(private, None))
    }
}
