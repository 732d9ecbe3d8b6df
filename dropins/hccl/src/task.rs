//! A call as a task of a stream: checked and copied now, and run each time that it is reached.

use std::ffi::{CStr, c_void};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use cann::code;
use sys::DistDataType::{self, *};
use sys::{DistCollective, DistCommWait, DistTransfer, Part, dist_comm_exchange, dist_comm_run};

use crate::communicator::{self, Communicator};
use crate::imports::*;
use crate::result::{PARA, RUNTIME, Result, ensure, failure, guard, of_device, of_engine};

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

pub enum Work {
    /// With the parts that it points to.
    Collective(DistCollective, #[expect(dead_code, reason = "only kept alive")] [Vec<Part>; 2]),
    Transfers(Vec<DistTransfer>),
}

/// A buffer, its elements, and its name.
pub type Use = (*const c_void, Element, u64, &'static str);

/// The work of a call, and the buffers to check for it.
pub type Planned = Result<(Work, Vec<Use>)>;

struct Task {
    comm: Arc<Communicator>,
    work: Work,
    uses: Vec<Use>,
}

fn check(uses: &[Use]) -> Result<()> {
    uses.iter().try_for_each(|&(buffer, element, count, name)| element.check(buffer, count, name))
}

unsafe extern "C" fn run(user: *mut c_void, run: *const c_void) -> i32 {
    // SAFETY: `user` is the task, which lives until it is released.
    let Task { comm, work, uses } = unsafe { &*user.cast::<Task>() };
    let wait = DistCommWait {
        timeout_ms: comm.timeout_ms,
        should_stop: Some(dist_cpu_run_should_stop),
        user: run.cast_mut(),
        ..Default::default()
    };
    // A model may be run after its buffers have been freed.
    let checked = check(uses);
    if let (Err(_), Work::Collective(planned, _)) = (&checked, work) {
        // With no elements, so that the other ranks fail too, and all stay in step.
        let (send_parts, recv_parts) = (ptr::null(), ptr::null());
        let none = DistCollective { count: 0, send_parts, recv_parts, ..*planned };
        // SAFETY: it touches no buffer, and `run` is live.
        unsafe { dist_comm_run(comm.raw, &none, &wait) };
    }
    let outcome = checked.and_then(|()| {
        // SAFETY: whoever queued the task keeps its buffers, and `run` is live.
        of_engine(unsafe {
            match work {
                Work::Collective(collective, _) => dist_comm_run(comm.raw, collective, &wait),
                Work::Transfers(all) => {
                    dist_comm_exchange(comm.raw, all.as_ptr(), all.len(), &wait)
                }
            }
        })
    });
    let Err(why) = outcome else { return 0 };
    let _ = comm.failure.compare_exchange(0, why.code, Relaxed, Relaxed);
    // SAFETY: `run` is live, and the reason is a C string.
    unsafe { dist_cpu_run_explain(run, why.c_reason().as_ptr()) };
    if why.code == PARA { code::PARAM_INVALID } else { code::INTERNAL_ERROR }
}

unsafe extern "C" fn release(user: *mut c_void) {
    // SAFETY: `user` is the box of the task, which is released once.
    drop(unsafe { Box::from_raw(user.cast::<Task>()) });
}

/// The body of the entry point `call`: it adds the work that `plan` gives to `stream`.
pub fn enqueue(
    call: &CStr,
    comm: usize,
    stream: *mut c_void,
    plan: &dyn Fn(&Communicator) -> Planned,
) -> i32 {
    guard(call, || {
        let comm = communicator::get(comm)?;
        let (work, uses) = plan(&comm)?;
        check(&uses)?;
        let user = ptr::from_mut(Box::leak(Box::new(Task { comm, work, uses }))).cast();
        let task = CpuTask { size: size_of::<CpuTask>(), name: call.as_ptr(), run, release, user };
        // SAFETY: the task is well formed, so the device releases it whatever the result.
        of_device(unsafe { dist_cpu_stream_enqueue(stream, &task) }, RUNTIME)
    })
}
