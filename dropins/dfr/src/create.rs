//! Creates a task: counts its references, makes its outputs, and submits it here or to the ranks.

use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr, slice};

use smallvec::SmallVec;
use sys::limits::MAX_AFTER;
use sys::{DistTask, DistTaskId};

use crate::circuit::Circuit;
use crate::future::{Handle, Origin};
use crate::ranks::remote_task::{self, RemoteTask};
use crate::report::require;
use crate::task::{MOST_INLINE, PARAMS_WORDS, TaskParams, Value, abort_unfinished_at_fork};

/// The most inputs of one task, and the most outputs. They are passed on its stack.
pub(crate) const MAX_VALUES: usize = MAX_AFTER;

/// # Safety
/// The arguments are as `_dfr_create_async_task` takes them.
#[inline]
pub(crate) unsafe fn create_task(
    work: *const c_void,
    context: *mut c_void,
    outputs: &[Value],
    inputs: &[Value],
) {
    require!(!work.is_null(), "a task's work function is NULL");
    Circuit::with_current(|circuit| {
        let (runtime, function) = circuit.add_task(work);
        // SAFETY: the call keeps the runtime.
        let runtime = unsafe { &*runtime };
        let mut words = SmallVec::<[*mut c_void; 24]>::new();
        words.resize(PARAMS_WORDS + outputs.len(), ptr::null_mut());
        let (mut after, mut depth) = (SmallVec::<[DistTaskId; 8]>::new(), 0);
        // Read the inputs first, since an output's slot may be the variable that one of them came
        // from.
        for input in inputs {
            // SAFETY: the caller has a reference, and the task takes its own.
            let future = unsafe { Handle::checked(input.address, "a task's input") };
            future.retain();
            depth = depth.max(future.depth);
            // The producer goes into `after` even if it has ended, so that a trace shows the edge.
            if future.epoch == runtime.epoch {
                after.push(future.task.load(Relaxed));
            } else if !future.is_ready() {
                abort_unfinished_at_fork();
            }
            words.push(future.address());
        }
        let (call_state, epoch, lends) = (circuit.call_state(), runtime.epoch, function.lends);
        let origin =
            Origin { call_state: call_state.cast(), epoch, lends, depth: depth.saturating_add(1) };
        for (output, word) in outputs.iter().zip(&mut words[PARAMS_WORDS..]) {
            require!(!output.address.is_null(), "the slot for a task's output is NULL");
            *word = circuit.add_output(output.size, output.kind, origin).address();
        }
        let task_params = TaskParams {
            work,
            context,
            call_state,
            openmp: function.openmp,
            depth: origin.depth,
            outputs: outputs.len() as u32,
            futures: words.len() - PARAMS_WORDS,
        };
        // SAFETY: these are the arguments of a task, and its inputs have been checked.
        let route = circuit.distributed.as_mut().and_then(|distributed| unsafe {
            distributed.route(work, context).filter(|it| remote_task::fits(it, outputs, inputs))
        });
        if task_params.openmp.is_some() && route.is_none() {
            runtime.cores.add_task(task_params.depth);
        }
        let (callable_id, num_after) = (function.callable, after.len());
        let task = DistTask { callable_id, after: after.as_ptr(), num_after, ..Default::default() };
        // SAFETY: the parameters are as `TaskParams` says. The caller's references keep the outputs
        // alive.
        unsafe {
            words.as_mut_ptr().cast::<TaskParams>().write(task_params);
            let id = if let Some(route) = route {
                let first = words[PARAMS_WORDS..].as_ptr().cast();
                let futures = slice::from_raw_parts(first, task_params.futures);
                let values = outputs.iter().chain(inputs);
                RemoteTask::schedule(route, runtime, task_params, futures, values, &after)
            } else if task_params.futures <= MOST_INLINE {
                runtime.worker.submit(&words, task)
            } else {
                let boxed = Box::into_raw(Box::<[_]>::from(&words[PARAMS_WORDS..]));
                let params = [&words[..PARAMS_WORDS], &[boxed.cast()]].concat();
                runtime.worker.submit(&params, task)
            };
            for (output, &future) in outputs.iter().zip(&words[PARAMS_WORDS..]) {
                mem::transmute::<*mut c_void, Handle>(future).task.store(id, Relaxed);
                output.address.cast::<*mut c_void>().write_unaligned(future);
            }
        }
    })
}
