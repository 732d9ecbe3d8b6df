//! Events and notifies.
//!
//! In a model an event is its `flag`. On plain streams each record has a flag of its own, its
//! *mark*, so that a wait covers the latest record and no later one.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use crate::engine::{Kind, Node, engine};
use crate::error::{Result, ensure, error};
use crate::flag::Flag;
use crate::host_task::HostTask;
use crate::memory::ipc::SharedRecords;
use crate::queue::Queue;
use crate::settings::settings;
use crate::task::{Task, Work};
use crate::{lock, thread};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EventKind {
    /// It must be recorded before it is waited for.
    Event,
    /// An event that may be waited for before it is recorded.
    SyncEvent,
    /// The same, and in a capture it stays the flag that it is in any other model.
    External,
    /// One from `aclrtCreateEventExWithFlag`. Until its first record it counts as reached.
    Reusable,
    /// One record during a capture. It is cleared before each run of the model.
    Captured,
    Notify,
}

#[derive(Default)]
struct Marks {
    /// Of the latest record since the last reset.
    latest: Option<Arc<Flag>>,
    /// Of the next records, if they are waited for already, and whether a reset has come since.
    awaited: VecDeque<(Arc<Flag>, bool)>,
}

pub struct Event {
    pub handle: usize,
    pub kind: EventKind,
    pub device: u32,
    pub flag: Flag,
    marks: Mutex<Marks>,
    /// The loaded models that record it.
    pub recorders: AtomicUsize,
    /// The waits on plain streams that have not ended.
    pub waits: AtomicUsize,
    /// If other processes may use it, these stand in for the marks.
    shared: Option<Arc<SharedRecords>>,
    is_destroyed: AtomicBool,
}

/// Counts among an event's waits for as long as it exists.
struct PendingWait(Arc<Event>);

impl Drop for PendingWait {
    fn drop(&mut self) {
        self.0.waits.fetch_sub(1, Relaxed);
    }
}

impl Event {
    pub fn new(handle: usize, kind: EventKind, device: u32) -> Self {
        let (flag, marks, recorders, waits, shared, is_destroyed) = Default::default();
        Self { handle, kind, device, flag, marks, recorders, waits, shared, is_destroyed }
    }

    pub fn between_processes(handle: usize, device: u32, records: SharedRecords) -> Self {
        Self { shared: Some(Arc::new(records)), ..Self::new(handle, EventKind::Reusable, device) }
    }

    pub fn export(&self) -> Result<u64> {
        let local = || error!(PARAM_INVALID, "the event was not made with ACL_EVENT_IPC");
        self.shared.as_ref().ok_or_else(local)?.export()
    }

    /// Refuses `what` for an event that processes share.
    pub fn check_local(&self, what: &str) -> Result<()> {
        ensure!(self.shared.is_none(), FEATURE_NOT_SUPPORT, "an IPC event cannot {what}");
        Ok(())
    }

    pub fn noun(&self) -> &'static str {
        if self.kind == EventKind::Notify { "notify" } else { "event" }
    }

    /// Fails the waits that no record can end any more.
    pub fn destroy(&self) {
        self.is_destroyed.store(true, Relaxed);
        let gone = error!(INVALID_HANDLE, "the {} was destroyed before it was set", self.noun());
        let awaited = std::mem::take(&mut lock(&self.marks).awaited);
        awaited.iter().for_each(|(mark, _)| mark.abandon(gone.clone()));
        self.flag.abandon(gone);
    }

    pub fn check_live(&self) -> Result<()> {
        let (noun, handle) = (self.noun(), self.handle);
        let is_live = !self.is_destroyed.load(Relaxed);
        ensure!(is_live, INVALID_HANDLE, "it uses {noun} {handle:#x}, which has been destroyed");
        Ok(())
    }

    /// Whether anything could set the flag besides a model that has `own` records of it.
    pub fn may_be_set_from_outside(&self, own: bool) -> bool {
        !matches!(self.kind, EventKind::Event | EventKind::Captured)
            || self.recorders.load(Relaxed) > own.into()
            || lock(&self.marks).latest.as_ref().is_some_and(|mark| mark.value().is_none())
    }

    /// The mark of the latest record.
    pub fn latest(&self) -> Option<Arc<Flag>> {
        lock(&self.marks).latest.clone()
    }

    /// Gives the mark of a new record, which the caller sets when that is reached.
    pub fn begin_record(&self) -> Arc<Flag> {
        let mut marks = lock(&self.marks);
        let (mark, is_reset) = marks.awaited.pop_front().unwrap_or_default();
        marks.latest = (!is_reset).then(|| mark.clone());
        mark
    }

    pub fn record_on(self: &Arc<Self>, queue: &Arc<Queue>) -> Result<()> {
        if let Some(records) = self.shared.clone() {
            let number = records.begin();
            // A record that is dropped is never reached, and waits for it time out.
            return queue.then(move |outcome| outcome.iter().for_each(|()| records.reach(number)));
        }
        let mark = self.begin_record();
        let (event, reached) = (self.clone(), mark.clone());
        let queued = queue.then(move |outcome| {
            event.flag.set(outcome.clone());
            reached.set(outcome);
        });
        queued.inspect_err(|error| mark.set(Err(error.clone())))
    }

    pub fn reset_on(self: &Arc<Self>, queue: &Arc<Queue>) -> Result<()> {
        self.check_local("be reset")?;
        let mut marks = lock(&self.marks);
        marks.latest = None;
        marks.awaited.iter_mut().for_each(|(_, is_reset)| *is_reset = true);
        drop(marks);
        let event = self.clone();
        queue.then(move |_| event.flag.clear())
    }

    /// Without `timeout_ms` only a wait that may never end has a limit. 0 is no limit.
    pub fn wait_on(self: &Arc<Self>, queue: &Arc<Queue>, timeout_ms: Option<u64>) -> Result<()> {
        if let Some(records) = self.shared.clone() {
            let (number, limit) =
                (records.latest(), timeout_ms.unwrap_or(settings()?.wait_timeout_ms));
            let wait = HostTask::new("event wait", Vec::new(), move |run| {
                run.poll("the event's record", limit, || records.is_reached(number))
            });
            return Task::new(Work::Host(Arc::new(wait))).run_on(queue);
        }
        let mut marks = lock(&self.marks);
        // Without a mark it is the flag that counts. A record that is queued needs no limit.
        let (mark, is_certain) = match &marks.latest {
            _ if self.kind == EventKind::Notify => (None, false),
            Some(mark) => (Some(mark.clone()), true),
            None if self.recorders.load(Relaxed) != 0 => (None, false),
            None if self.kind == EventKind::Reusable => return Ok(()),
            None if matches!(self.kind, EventKind::SyncEvent | EventKind::External) => {
                if marks.awaited.back().is_none_or(|(_, is_reset)| *is_reset) {
                    marks.awaited.push_back(Default::default());
                }
                (marks.awaited.back().map(|(mark, _)| mark.clone()), false)
            }
            None => {
                return Err(error!(
                    PARAM_INVALID,
                    "the event has not been recorded since it was made or reset; only one made \
                     with ACL_EVENT_SYNC may be waited for first"
                ));
            }
        };
        drop(marks);
        self.waits.fetch_add(1, Relaxed);
        let (event, pending) = (self.clone(), PendingWait(self.clone()));
        queue.block(move |blocker| {
            let flag = mark.as_deref().unwrap_or(&event.flag);
            let held = blocker.clone();
            let waiting = flag.wait(event.kind == EventKind::Notify, move |end| {
                drop(pending);
                held.finish(end);
            });
            if !is_certain || timeout_ms.is_some() {
                waiting.limit(event.noun(), timeout_ms);
            }
            blocker.on_abort(move |why| waiting.end(Err(why)));
        })
    }

    /// When the latest record was reached; `None` if it has not been yet.
    pub fn reached(&self) -> Result<Option<u64>> {
        self.check_local("be timed")?;
        let latest = self.latest();
        let value = latest.as_deref().unwrap_or(&self.flag).value();
        let is_recorded = latest.is_some() || value.is_some();
        ensure!(is_recorded, EVENT_TIMESTAMP_INVALID, "the event has not been recorded");
        value.transpose()
    }

    /// Whether the latest record has been reached, or dropped. One that was never recorded has not,
    /// unless it is reusable.
    pub fn is_complete(&self) -> bool {
        match (&self.shared, self.latest()) {
            (Some(records), _) => records.is_reached(records.latest()),
            (None, Some(mark)) => mark.value().is_some(),
            (None, None) => self.kind == EventKind::Reusable || self.flag.value().is_some(),
        }
    }

    /// Waits for the latest record, if there is one.
    pub fn synchronize(&self, timeout_ms: Option<u64>) -> Result<()> {
        thread::check_outside_callback()?;
        let late = |ms| error!(EVENT_SYNC_TIMEOUT, "the event was not reached within {ms} ms");
        if let Some(records) = &self.shared {
            let (number, limit) =
                (records.latest(), timeout_ms.unwrap_or(settings()?.wait_timeout_ms));
            let is_reached = crate::host_task::poll(limit, || records.is_reached(number));
            return if is_reached { Ok(()) } else { Err(late(limit)) };
        }
        let Some(mark) = self.latest() else { return Ok(()) };
        let node = engine().submit(Node::new(Kind::Event, &[]))?;
        let waiting = mark.wait(false, move |_| engine().complete(node, true));
        engine().wait(node, timeout_ms)?;
        waiting.end(Ok(()));
        mark.value().ok_or_else(|| late(timeout_ms.unwrap_or_default()))?.map(drop)
    }
}
