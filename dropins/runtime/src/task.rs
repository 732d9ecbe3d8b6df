//! The tasks that do work: kernels, copies, markers and functions of the host.
//!
//! A task that holds nothing, as most launches, is forgotten once it is submitted. Should it fail,
//! the engine's failure hook makes it again from the node's parameters.

use std::ffi::c_void;
use std::mem;
use std::sync::{Arc, Mutex};

use cann::{rtArgsSizeInfo_t, rtExceptionInfo, rtTaskFailCallback};
use support::fork::PerProcess;
use sys::DistStatus::DIST_CANCELLED;

use crate::engine::{Failure, Node};
use crate::error::{Error, Result, error};
use crate::host_task::HostTask;
use crate::launch::Launch;
use crate::memory::{ArenaBuffer, Span};
use crate::protocol::TaskTag;
use crate::queue::Queue;
use crate::transfer::Transfer;
use crate::{lock, profiler, thread};

pub static ON_FAILURE: PerProcess<Mutex<rtTaskFailCallback>> = PerProcess::new();

/// The thread that has made a task, for the report of its failure.
#[derive(Clone, Copy, Default)]
struct Origin {
    thread: u32,
    /// The words of `rtArgsSizeInfo_t`.
    size_info: (usize, u32),
}

#[derive(Clone)]
pub enum Work {
    Kernel(Launch),
    Transfer(Transfer),
    Host(Arc<HostTask>),
    /// It only shows in a profile, under this name.
    Marker(Arc<str>),
}

#[derive(Clone)]
pub struct Task {
    work: Work,
    /// Its place in its stream.
    pub number: Option<u32>,
    origin: Origin,
    /// Where its start and end go, while its device is profiled.
    times: Option<Arc<ArenaBuffer>>,
}

impl Task {
    #[inline]
    pub fn new(work: Work) -> Self {
        let origin =
            thread::with(|it| Origin { thread: it.id.get(), size_info: it.size_info.get() });
        Self { work, number: None, origin, times: None }
    }

    /// The task that a node with these parameters was made from, if it was forgotten, and the id of
    /// its queue.
    pub fn from_params(params: &[u8]) -> Option<(Self, u32)> {
        let (launch, TaskTag { queue, number, thread }) = Launch::from_params(params)?;
        let origin = Origin { thread, ..Origin::default() };
        Some((
            Self { work: Work::Kernel(launch), number: Some(number), origin, times: None },
            queue,
        ))
    }

    /// Adds it to `queue`. Unless it has a number from a model, it gets the next of that queue.
    #[inline]
    pub fn run_on(mut self, queue: &Arc<Queue>) -> Result<()> {
        if profiler::is_on(queue.device) {
            self.times = Some(Arc::new(ArenaBuffer::new(16)?));
        }
        if !self.is_node() {
            self.number.get_or_insert(queue.next_number()?);
            return self.run_beside(queue);
        }
        if !self.needs_callback() {
            return queue.submit(|number| self.node(queue, number));
        }
        let (own, mut task) = (queue.clone(), Box::new(self));
        queue.submit_then(|number| {
            (task.node(queue, number), move |failure: Failure<'_>| task.ended(&own, failure))
        })
    }

    /// For a model, which may outlive what it was recorded with.
    pub fn check_live(&self) -> Result<()> {
        match &self.work {
            Work::Kernel(launch) => launch.check_live(),
            Work::Transfer(transfer) => transfer.check_live(),
            Work::Host(host) => host.spans.iter().try_for_each(Span::check_live),
            Work::Marker(_) => Ok(()),
        }
    }

    fn name(&self) -> String {
        match &self.work {
            Work::Kernel(launch) => launch.kernel.name.clone(),
            Work::Transfer(transfer) => transfer.name().into(),
            Work::Host(host) => host.name.clone(),
            Work::Marker(name) => name.to_string(),
        }
    }

    /// Whether it is one task of the devices' worker.
    #[inline]
    fn is_node(&self) -> bool {
        matches!(self.work, Work::Kernel(_) | Work::Transfer(_))
    }

    pub fn may_write(&self) -> bool {
        !matches!(self.work, Work::Marker(_))
    }

    /// Whether it has to be kept until its node has ended.
    #[inline]
    fn needs_callback(&self) -> bool {
        let is_light = matches!(&self.work, Work::Kernel(launch) if !launch.has_buffer());
        !is_light || self.times.is_some() || self.origin.size_info != (0, 0)
    }

    fn times(&self) -> usize {
        self.times.as_ref().map_or(0, |times| times.address)
    }

    /// The node's parameters point into `self`.
    #[inline]
    fn node(&mut self, queue: &Queue, next: u32) -> Node {
        let (number, thread) = (*self.number.get_or_insert(next), self.origin.thread);
        let tag = (!self.needs_callback()).then_some(TaskTag { queue: queue.id, number, thread });
        let times = self.times();
        match &mut self.work {
            Work::Kernel(launch) => launch.node(queue.device, tag, times),
            Work::Transfer(transfer) => transfer.node(times),
            Work::Host(_) | Work::Marker(_) => unreachable!("it is no node"),
        }
    }

    /// Adds a task that is no node to `queue`.
    fn run_beside(self, queue: &Arc<Queue>) -> Result<()> {
        let (times, own) = (self.times(), queue.clone());
        let Work::Host(host) = self.work else {
            return queue.then(move |reached| {
                if reached.is_ok() {
                    // SAFETY: the task holds its times.
                    unsafe { profiler::timed(times, || ()) };
                    self.profile(&own);
                }
            });
        };
        // A `Task` is as large as a launch, so the closure that waits in the queue takes only its fields.
        let (number, origin, buffer) = (self.number, self.origin, self.times);
        host.run_on(queue, times, move |host, outcome| {
            if outcome.is_ok() && buffer.is_none() {
                return outcome;
            }
            let task = Self { work: Work::Host(host), number, origin, times: buffer };
            task.profile(&own);
            outcome.map_err(|error| task.report(&own, error))
        })
    }

    /// Takes note of the end of its node.
    pub fn ended(&self, queue: &Queue, failure: Failure<'_>) {
        self.profile(queue);
        if let Some((status, cause)) = failure.filter(|(status, _)| *status != DIST_CANCELLED) {
            let error = match &self.work {
                Work::Kernel(launch) => launch.explain(status, cause),
                _ => error!(SYS_DMA, "{cause}"),
            };
            queue.fail(self.report(queue, error));
        }
    }

    fn profile(&self, queue: &Queue) {
        if let Some(times) = &self.times {
            profiler::record(&self.name(), queue, self.number.unwrap_or_default(), times);
        }
    }

    /// Tells the log and the user's callback of a failure, and gives it with the task's name.
    #[cold]
    fn report(&self, queue: &Queue, error: Error) -> Error {
        let (task, name, Queue { id, device, .. }) = (self.number.unwrap_or(0), self.name(), queue);
        let reason = format!("{name:?}, task {task} of stream {id}: {}", error.reason).into();
        let error = Error { reason, ..error };
        error.log(format_args!("device {device}"));
        let Some(callback) = *lock(&ON_FAILURE) else { return error };
        let mut arguments = match &self.work {
            Work::Kernel(launch) => launch.arguments(),
            _ => Vec::new(),
        };
        let Origin { thread, size_info: (info, index) } = self.origin;
        let mut info = rtExceptionInfo {
            taskid: task,
            streamid: *id,
            tid: thread,
            deviceid: *device,
            retcode: error.code as u32,
            argsize: arguments.len() as u32,
            argAddr: arguments.as_mut_ptr().cast(),
            sizeInfo: rtArgsSizeInfo_t { infoAddr: info as *mut c_void, atomicIndex: index },
            // SAFETY: it is integers and raw pointers.
            ..unsafe { mem::zeroed() }
        };
        // SAFETY: the user vouched for the callback.
        thread::in_callback(|| unsafe { callback(&mut info) });
        error
    }
}
