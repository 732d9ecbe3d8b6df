//! A call as a task of a stream: checked and copied now, and run each time that it is reached.

use std::ffi::{CStr, CString, c_void};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cann::code;
use sys::DistCommFailure::{self, *};
use sys::DistDataType::{self, *};
use sys::{
    DistCollective, DistCommWait, DistTransfer, Part, dist_comm_exchange, dist_comm_fail,
    dist_comm_run,
};

use crate::communicator::Communicator;
use crate::imports::*;
use crate::result::{PARA, RUNTIME, Result, ensure, failure, of_device, of_engine};

/// A type of element.
#[derive(Clone, Copy)]
pub struct Element {
    /// Its `DistDataType`.
    pub dtype: i32,
    bytes: u64,
}

impl Element {
    pub fn of(hccl_type: u32) -> Result<Self> {
        #[rustfmt::skip]
        const ALL: [(DistDataType, u64); 13] = [
            (DIST_INT8, 1), (DIST_INT16, 2), (DIST_INT32, 4), (DIST_FLOAT16, 2), (DIST_FLOAT32, 4),
            (DIST_INT64, 8), (DIST_UINT64, 8), (DIST_UINT8, 1), (DIST_UINT16, 2), (DIST_UINT32, 4),
            (DIST_FLOAT64, 8), (DIST_BFLOAT16, 2), (DIST_INT128, 16),
        ];
        let (dtype, bytes) = match hccl_type {
            // Floats of 8 bits, which are only moved.
            14..=17 => (DIST_UINT8, 1),
            _ => *(ALL.get(hccl_type as usize))
                .ok_or_else(|| failure!(PARA, "{hccl_type} is no HcclDataType"))?,
        };
        Ok(Self { dtype: dtype as i32, bytes })
    }

    /// Checks a buffer of `count` of them.
    pub fn check(self, buffer: *const c_void, count: u64, name: &str) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        ensure!(!buffer.is_null(), PTR, "`{name}` is null");
        let bytes = count.saturating_mul(self.bytes);
        ensure!(
            bytes < 1 << 56,
            PARA,
            "`{name}` would have {count} elements, past the limit of 64 PiB"
        );
        of_device(dist_cpu_check_memory(buffer, bytes as usize, true), PARA)
    }
}

/// A buffer, its elements, and its name.
pub type Use = (*const c_void, Element, u64, &'static str);

pub struct Collective {
    pub call: DistCollective,
    /// What `call` points to.
    pub _parts: [Vec<Part>; 2],
    pub uses: [Use; 2],
}

/// Sends and receives that are made at once.
pub struct Batch {
    pub transfers: Vec<DistTransfer>,
    pub uses: Vec<Use>,
}

impl Batch {
    pub fn len(&self) -> usize {
        self.transfers.len()
    }

    pub fn append(&mut self, other: Self) {
        self.transfers.extend(other.transfers);
        self.uses.extend(other.uses);
    }
}

pub enum Work {
    Collective(Collective),
    Batch(Batch),
    /// It takes the place of a bad call, and tells the other ranks the reason.
    Refusal(DistCommFailure, CString),
}

impl Work {
    pub fn check_buffers(&self) -> Result<()> {
        let uses = match self {
            Self::Collective(collective) => &collective.uses[..],
            Self::Batch(batch) => &batch.uses,
            Self::Refusal(..) => &[],
        };
        uses.iter()
            .try_for_each(|&(buffer, element, count, name)| element.check(buffer, count, name))
    }

    /// What is lost if it cannot be done.
    fn failure(&self) -> DistCommFailure {
        match self {
            Self::Collective(_) => DIST_FAIL_COLLECTIVE,
            Self::Batch(_) => DIST_FAIL_EXCHANGE,
            Self::Refusal(what, _) => *what,
        }
    }
}

struct Task {
    comm: Arc<Communicator>,
    work: Work,
}

impl Task {
    /// # Safety
    /// `run` is live, and whoever queued the task keeps its buffers.
    unsafe fn run(&self, run: *mut c_void) -> Result<()> {
        let wait = DistCommWait {
            timeout_ms: self.comm.timeout_ms,
            should_stop: Some(dist_cpu_run_should_stop),
            user: run,
            ..Default::default()
        };
        let link = self.comm.link();
        // SAFETY: by the contract; the link keeps the communicator.
        unsafe {
            let comm = link.wait_unless(|| dist_cpu_run_should_stop(run))?;
            let fail =
                |why: &CStr| dist_comm_fail(comm, self.work.failure() as i32, why.as_ptr(), &wait);
            // A model may be run after its buffers have been freed.
            self.work.check_buffers().inspect_err(|why| _ = fail(&why.c_reason()))?;
            of_engine(match &self.work {
                Work::Collective(collective) => dist_comm_run(comm, &collective.call, &wait),
                Work::Batch(batch) => {
                    dist_comm_exchange(comm, batch.transfers.as_ptr(), batch.len(), &wait)
                }
                Work::Refusal(_, reason) => fail(reason),
            })
        }
    }
}

unsafe extern "C" fn run(user: *mut c_void, run: *const c_void) -> i32 {
    // SAFETY: `user` is the task, which lives until it is released.
    let task = unsafe { &*user.cast::<Task>() };
    // SAFETY: the device passes a live run.
    let Err(why) = (unsafe { task.run(run.cast_mut()) }) else { return 0 };
    let _ = task.comm.failure.compare_exchange(0, why.code, Relaxed, Relaxed);
    // SAFETY: `run` is live, and the reason is a C string.
    unsafe { dist_cpu_run_explain(run, why.c_reason().as_ptr()) };
    if why.code == PARA { code::PARAM_INVALID } else { code::INTERNAL_ERROR }
}

unsafe extern "C" fn dropped(user: *mut c_void) {
    // SAFETY: `user` is the task, which lives until it is released.
    let task = unsafe { &*user.cast::<Task>() };
    task.comm.link().abort(c"its stream has failed or was stopped, and has dropped a call");
}

unsafe extern "C" fn release(user: *mut c_void) {
    // SAFETY: `user` is the box of the task, which is released once.
    drop(unsafe { Box::from_raw(user.cast::<Task>()) });
}

/// Tells the other ranks of a call that no stream has taken.
#[cold]
fn fail_unqueued(comm: &Arc<Communicator>, what: DistCommFailure, reason: &CStr) {
    // Two references are those of the table of handles and the caller. More mean queued tasks. The
    // failed call cannot be ordered among those, so the whole communicator is broken instead.
    let what = if Arc::strong_count(comm) <= 2 { what } else { DIST_FAIL_COMM };
    let wait = DistCommWait { timeout_ms: comm.timeout_ms, ..Default::default() };
    let link = comm.link();
    // SAFETY: the link keeps the communicator, and the reason is a C string.
    let _ =
        link.wait().map(|raw| unsafe { dist_comm_fail(raw, what as i32, reason.as_ptr(), &wait) });
}

/// Adds `work` to `stream`, as a task with the name `call`.
#[inline]
pub fn submit(call: &CStr, comm: Arc<Communicator>, stream: *mut c_void, work: Work) -> Result<()> {
    let what = work.failure();
    let user = Box::into_raw(Box::new(Task { comm: comm.clone(), work })).cast();
    let (size, name) = (size_of::<CpuTask>(), call.as_ptr());
    let task = CpuTask { size, name, run, release, user, dropped };
    // SAFETY: the task is well formed, so the device releases it whatever the result.
    let queued = of_device(unsafe { dist_cpu_stream_enqueue(stream, &task) }, RUNTIME);
    queued.inspect_err(|why| fail_unqueued(&comm, what, &why.c_reason()))
}
