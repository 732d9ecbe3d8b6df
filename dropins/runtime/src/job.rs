//! The tasks that do work: kernels, copies, markers and other libraries' functions.
//!
//! A job that holds nothing, as most launches, is forgotten once it is submitted. Should it fail,
//! the engine's failure hook makes it again from the task's parameters.

use std::cell::Cell;
use std::ffi::c_void;
use std::mem;
use std::sync::{Arc, Mutex};

use cann::{rtArgsSizeInfo_t, rtExceptionInfo, rtTaskFailCallback};
use sys::DistStatus::DIST_CANCELLED;

use crate::engine::{Failure, Node};
use crate::fault::{Fault, Result, fault};
use crate::foreign::Foreign;
use crate::fresh::Fresh;
use crate::lane::Lane;
use crate::launch::Launch;
use crate::memory::Shared;
use crate::order::Trail;
use crate::stream::{self, STREAMS};
use crate::transfer::Transfer;
use crate::{lock, profiler};

pub static ON_FAILURE: Fresh<Mutex<rtTaskFailCallback>> = Fresh::new();

/// Who makes a job.
#[derive(Clone, Copy, Default)]
struct Origin {
    /// 0 until it has been asked for.
    thread: u32,
    /// The words of `rtArgsSizeInfo_t`.
    size_info: (usize, u32),
}

thread_local! {
    static ORIGIN: Cell<Origin> = const { Cell::new(Origin { thread: 0, size_info: (0, 0) }) };
}

#[inline]
fn origin() -> Origin {
    let mut origin = ORIGIN.get();
    if origin.thread == 0 {
        // SAFETY: the call has no preconditions.
        origin.thread = unsafe { libc::gettid() } as u32;
        ORIGIN.set(origin);
    }
    origin
}

/// This thread's id, if a failure's report needs no more of it.
#[inline]
pub fn plain_thread() -> Option<u32> {
    Some(origin()).filter(|origin| origin.size_info == (0, 0)).map(|origin| origin.thread)
}

pub fn set_size_info(size_info: (usize, u32)) {
    ORIGIN.set(Origin { size_info, ..ORIGIN.get() });
}

pub fn forget_thread() {
    ORIGIN.take();
}

/// Reports the failure of the task with these parameters, if it is a job that was forgotten.
pub fn on_failure(params: &[u8], failure: Failure<'_>) {
    let Some((launch, Trail { lane, number, thread })) = Launch::recall(params) else { return };
    let origin = Origin { thread, ..Origin::default() };
    let job = Job { work: Work::Kernel(launch), number: Some(number), origin, times: None };
    STREAMS
        .find(|stream| stream.lane.id == lane)
        .iter()
        .for_each(|it| job.ended(&it.lane, failure));
}

#[derive(Clone)]
pub enum Work {
    Kernel(Launch),
    Transfer(Transfer),
    Foreign(Arc<Foreign>),
    Marker(u64),
}

#[derive(Clone)]
pub struct Job {
    work: Work,
    /// Its place in its stream.
    pub number: Option<u32>,
    origin: Origin,
    /// Where its start and end go, while its device is profiled.
    times: Option<Arc<Shared>>,
}

impl Job {
    #[inline]
    pub fn new(work: Work) -> Self {
        Self { work, number: None, origin: origin(), times: None }
    }

    /// For a model, which may outlive what it was recorded with.
    pub fn check_live(&self) -> Result<()> {
        match &self.work {
            Work::Kernel(launch) => launch.check_live(),
            Work::Transfer(transfer) => transfer.check_live(),
            Work::Foreign(_) | Work::Marker(_) => Ok(()),
        }
    }

    fn name(&self) -> String {
        match &self.work {
            Work::Kernel(launch) => launch.kernel.name.clone(),
            Work::Transfer(transfer) => transfer.name().into(),
            Work::Foreign(foreign) => foreign.name.clone(),
            Work::Marker(id) => format!("marker {id}"),
        }
    }

    /// Whether it is one task of the devices' worker.
    #[inline]
    pub fn is_node(&self) -> bool {
        matches!(self.work, Work::Kernel(_) | Work::Transfer(_))
    }

    pub fn may_write(&self) -> bool {
        !matches!(self.work, Work::Marker(_))
    }

    /// Whether it has to be kept until its node has ended.
    #[inline]
    pub fn needs_callback(&self) -> bool {
        let is_light = matches!(&self.work, Work::Kernel(launch) if !launch.has_buffer());
        !is_light || self.times.is_some() || self.origin.size_info != (0, 0)
    }

    #[inline]
    pub fn prepare(&mut self, lane: &Lane) -> Result<()> {
        if profiler::is_on(lane.device) {
            self.times = Some(Arc::new(Shared::new(16)?));
        }
        Ok(())
    }

    fn times(&self) -> usize {
        self.times.as_ref().map_or(0, |times| times.address)
    }

    /// Its parameters lie in the job.
    #[inline]
    pub fn node(&mut self, lane: &Lane) -> Node {
        let (number, thread) = (self.number.unwrap_or_default(), self.origin.thread);
        let trail = (!self.needs_callback()).then_some(Trail { lane: lane.id, number, thread });
        let times = self.times();
        match &mut self.work {
            Work::Kernel(launch) => launch.node(lane.device, trail, times),
            Work::Transfer(transfer) => transfer.node(times),
            Work::Foreign(_) | Work::Marker(_) => unreachable!("it is no node"),
        }
    }

    /// Adds a job that is no node to `lane`.
    pub fn run_beside(self, lane: &Arc<Lane>) -> Result<()> {
        let (times, own) = (self.times(), lane.clone());
        match self.work.clone() {
            Work::Foreign(foreign) => foreign.run_on(lane, times, move |outcome| {
                self.profile(&own);
                outcome.map_err(|fault| self.report(&own, fault))
            }),
            _ => lane.then(move |reached| {
                if reached.is_ok() {
                    // SAFETY: the job holds its times.
                    unsafe { profiler::timed(times, || ()) };
                    self.profile(&own);
                }
            }),
        }
    }

    /// Takes note of the end of its node.
    pub fn ended(&self, lane: &Lane, failure: Failure<'_>) {
        self.profile(lane);
        if let Some((status, cause)) = failure.filter(|(status, _)| *status != DIST_CANCELLED) {
            let fault = match &self.work {
                Work::Kernel(launch) => launch.explain(status, cause),
                _ => fault!(SYS_DMA, "{cause}"),
            };
            lane.fail(self.report(lane, fault));
        }
    }

    fn profile(&self, lane: &Lane) {
        if let Some(times) = &self.times {
            profiler::record(&self.name(), lane, self.number.unwrap_or_default(), times);
        }
    }

    /// Tells the log and the user's callback of a failure, and gives it with the task's name.
    #[cold]
    fn report(&self, lane: &Lane, fault: Fault) -> Fault {
        let (task, name, Lane { id, device, .. }) = (self.number.unwrap_or(0), self.name(), lane);
        let reason = format!("{name:?}, task {task} of stream {id}: {}", fault.reason).into();
        let fault = Fault { reason, ..fault };
        fault.log(format_args!("device {device}"));
        let Some(callback) = *lock(&ON_FAILURE) else { return fault };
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
            retcode: fault.code as u32,
            argsize: arguments.len() as u32,
            argAddr: arguments.as_mut_ptr().cast(),
            sizeInfo: rtArgsSizeInfo_t { infoAddr: info as *mut c_void, atomicIndex: index },
            // SAFETY: it is integers and raw pointers.
            ..unsafe { mem::zeroed() }
        };
        // SAFETY: the user vouched for the callback.
        stream::in_callback(|| unsafe { callback(&mut info) });
        fault
    }
}
