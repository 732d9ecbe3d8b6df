//! Events and notifies.
//!
//! In a model an event is its `flag`. On plain streams each record has a flag of its own, its
//! *mark*, so that a wait covers the latest record and no later one.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crate::engine::{Kind, Node, engine};
use crate::fault::{Result, ensure, fault};
use crate::flag::Flag;
use crate::handles::Table;
use crate::lane::Lane;
use crate::{lock, stream};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sort {
    Event,
    /// An event that may be waited for before it is recorded.
    SyncEvent,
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
    pub sort: Sort,
    device: u32,
    pub flag: Flag,
    marks: Mutex<Marks>,
    /// The loaded models that record it.
    pub recorders: AtomicUsize,
    is_destroyed: AtomicBool,
}

pub static EVENTS: Table<Event> = Table::new("event");
pub static NOTIFIES: Table<Event> = Table::new("notify");

pub fn create(sort: Sort, device: u32) -> Result<usize> {
    if sort == Sort::Notify { &NOTIFIES } else { &EVENTS }.add(|handle| Event {
        handle,
        sort,
        device,
        flag: Flag::default(),
        marks: Mutex::default(),
        recorders: AtomicUsize::new(0),
        is_destroyed: AtomicBool::new(false),
    })
}

pub fn release(device: u32) {
    let gone = [&EVENTS, &NOTIFIES].map(|table| table.remove_if(|event| event.device == device));
    gone.iter().flatten().for_each(|event| event.destroy());
}

impl Event {
    pub fn noun(&self) -> &'static str {
        if self.sort == Sort::Notify { "notify" } else { "event" }
    }

    /// Fails the waits that no record can end any more.
    pub fn destroy(&self) {
        self.is_destroyed.store(true, Relaxed);
        let gone = fault!(INVALID_HANDLE, "the {} was destroyed before it was set", self.noun());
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
        self.sort != Sort::Event
            || self.recorders.load(Relaxed) > own.into()
            || lock(&self.marks).latest.as_ref().is_some_and(|mark| mark.value().is_none())
    }

    pub fn record_on(self: &Arc<Self>, lane: &Arc<Lane>) -> Result<()> {
        let mut marks = lock(&self.marks);
        let (mark, is_reset) = marks.awaited.pop_front().unwrap_or_default();
        marks.latest = (!is_reset).then(|| mark.clone());
        drop(marks);
        let (event, reached) = (self.clone(), mark.clone());
        let queued = lane.then(move |outcome| {
            event.flag.set(outcome.clone());
            reached.set(outcome);
        });
        queued.inspect_err(|fault| mark.set(Err(fault.clone())))
    }

    pub fn reset_on(self: &Arc<Self>, lane: &Arc<Lane>) -> Result<()> {
        let mut marks = lock(&self.marks);
        marks.latest = None;
        marks.awaited.iter_mut().for_each(|(_, is_reset)| *is_reset = true);
        drop(marks);
        let event = self.clone();
        lane.then(move |_| event.flag.clear())
    }

    pub fn wait_on(self: &Arc<Self>, lane: &Arc<Lane>) -> Result<()> {
        let mut marks = lock(&self.marks);
        // Without a mark it is the flag that counts. A record that is queued needs no limit.
        let (mark, is_certain) = match &marks.latest {
            _ if self.sort == Sort::Notify => (None, false),
            Some(mark) => (Some(mark.clone()), true),
            None if self.recorders.load(Relaxed) != 0 => (None, false),
            None if self.sort == Sort::SyncEvent => {
                if marks.awaited.back().is_none_or(|(_, is_reset)| *is_reset) {
                    marks.awaited.push_back(Default::default());
                }
                (marks.awaited.back().map(|(mark, _)| mark.clone()), false)
            }
            None => {
                return Err(fault!(
                    PARAM_INVALID,
                    "the event has not been recorded since it was made or reset; only one made \
                     with ACL_EVENT_SYNC may be waited for first"
                ));
            }
        };
        drop(marks);
        let event = self.clone();
        lane.hold(move |hold| {
            let flag = mark.as_deref().unwrap_or(&event.flag);
            let held = hold.clone();
            let waiting = flag.wait(event.sort == Sort::Notify, move |end| held.finish(end));
            if !is_certain {
                waiting.limit(event.noun());
            }
            hold.on_abort(move |why| waiting.end(Err(why)));
        })
    }

    /// When the latest record was reached; `None` if it has not been yet.
    pub fn reached(&self) -> Result<Option<Instant>> {
        let latest = lock(&self.marks).latest.clone();
        let value = latest.as_deref().unwrap_or(&self.flag).value();
        let is_recorded = latest.is_some() || value.is_some();
        ensure!(is_recorded, EVENT_TIMESTAMP_INVALID, "the event has not been recorded");
        value.transpose()
    }

    /// Waits for the latest record, if there is one.
    pub fn synchronize(&self) -> Result<()> {
        stream::check_outside_callback()?;
        let Some(mark) = lock(&self.marks).latest.clone() else { return Ok(()) };
        let node = engine().submit(Node::new(Kind::Event, &[]))?;
        mark.wait(false, move |_| engine().complete(node, true));
        engine().wait(node, None)?;
        mark.value().transpose().map(drop)
    }
}
