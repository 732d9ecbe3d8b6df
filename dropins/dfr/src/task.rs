//! A task: its parameters, what the engine runs for it, and waiting for one.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::{ptr, slice};

use sys::limits::MAX_PARAMS_BYTES;
use sys::{Call, DistTaskId};

use crate::call_state::CallState;
use crate::cores::Team;
use crate::future::Handle;
use crate::openmp::OpenMp;
use crate::report::fatal;
use crate::runtime::{self, Runtime};
use crate::{fork, machine};

/// An input or an output, as the circuit describes it.
#[derive(Clone, Copy)]
pub(crate) struct Value {
    /// An input's future, or the slot for an output's.
    pub(crate) address: *mut c_void,
    /// The bytes of the cell.
    pub(crate) size: usize,
    /// The type word.
    pub(crate) kind: usize,
}

/// The engine task's parameters. The futures follow, outputs first; if they are too many for
/// that, the address of a boxed slice of them follows.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct TaskParams {
    pub(crate) work: *const c_void,
    pub(crate) context: *mut c_void,
    pub(crate) call_state: *const CallState,
    pub(crate) openmp: Option<&'static OpenMp>,
    pub(crate) depth: u32,
    pub(crate) outputs: u32,
    pub(crate) futures: usize,
}

impl TaskParams {
    /// Makes its outputs ready, and gives up its references.
    ///
    /// # Safety
    /// It has run, with these `futures`, and this is the last that is done for it.
    #[inline]
    pub(crate) unsafe fn finish(&self, futures: &[Handle], runtime: &Runtime) {
        // SAFETY: `create_task` counted a reference to each future, and the call state outlives its
        // tasks.
        unsafe {
            // Inputs go first, so that whoever sees an output ready finds them freed.
            let (outputs, inputs) = futures.split_at(self.outputs as usize);
            let release = |future: &Handle| {
                if let Some((block, call_state)) = future.release().zip(self.call_state.as_ref()) {
                    call_state.recycle(block);
                }
            };
            inputs.iter().for_each(release);
            for output in outputs {
                output.set_ready();
                release(output);
            }
            if !self.call_state.is_null() {
                CallState::end_task(self.call_state, runtime);
            }
        }
    }
}

pub(crate) const PARAMS_WORDS: usize = size_of::<TaskParams>() / 8;
pub(crate) const MOST_INLINE: usize = MAX_PARAMS_BYTES / 8 - PARAMS_WORDS;

#[cold]
pub(crate) fn abort_unfinished_at_fork() -> ! {
    fatal!("a future was unfinished when this process was forked, so it will never be ready here")
}

/// A task that is running on this thread.
struct Running<'a> {
    runtime: &'a Runtime,
    generation: u32,
    worker_index: u32,
    team: Option<Team>,
}

thread_local! {
    static RUNNING: Cell<*const Running<'static>> = const { Cell::new(ptr::null()) };
    /// The index of this thread, while it runs a remote task.
    pub(crate) static WORKER_INDEX: Cell<Option<u32>> = const { Cell::new(None) };
}

/// The innermost task on this thread. The reference must not outlive the current call.
fn running<'a>() -> Option<&'a Running<'a>> {
    // SAFETY: it is set only while `run` is further up this thread's stack.
    let running = unsafe { RUNNING.get().cast::<Running<'a>>().as_ref() };
    running.filter(|running| running.generation == fork::generation())
}

/// The index of the thread, inside a task.
pub(crate) fn worker_index() -> Option<u32> {
    running().map(|running| running.worker_index).or_else(|| WORKER_INDEX.get())
}

/// The `DistTaskFn` of every work function. Its `user` is the runtime.
pub(crate) unsafe extern "C" fn run(call: *const Call) -> i32 {
    // SAFETY: `create_task` made the parameters, and counted a reference to each future for this
    // task. The runtime outlives its worker, and the call state its tasks.
    unsafe {
        let runtime = &*(*call).user.cast::<Runtime>();
        let params = (*call).params().as_ptr().cast::<TaskParams>();
        let (task_params, tail) = (params.read(), params.add(1));
        let boxed = (task_params.futures > MOST_INLINE).then(|| {
            Box::from_raw(ptr::slice_from_raw_parts_mut(
                *tail.cast::<*mut Handle>(),
                task_params.futures,
            ))
        });
        let futures = boxed
            .as_deref()
            .unwrap_or_else(|| slice::from_raw_parts(tail.cast(), task_params.futures));
        let mut arguments: machine::Arguments = futures.iter().map(|future| future.cell).collect();
        if !task_params.context.is_null() {
            arguments.push(task_params.context);
        }

        let team = runtime.cores.begin(task_params.openmp, task_params.depth);
        let worker_index = (*call).worker_index;
        let running = Running { runtime, generation: fork::generation(), worker_index, team };
        RUNNING.with(|current| {
            let outer = current.replace(ptr::from_ref(&running).cast());
            machine::call(task_params.work, &mut arguments);
            current.set(outer);
        });
        team.inspect(|team| runtime.cores.end(team));
        task_params.finish(futures, runtime);
    }
    0
}

/// Waits for a task or an event. A task that does so lends its cores meanwhile.
pub(crate) fn wait(runtime: &Runtime, id: DistTaskId) {
    runtime.cores.end_burst();
    match running().and_then(|running| running.team) {
        Some(team) => runtime.cores.lend(&team, || runtime.worker.wait(id)),
        None => runtime.worker.wait(id),
    }
}

/// Waits until `future` is ready, and gives its cell.
#[inline]
pub(crate) fn get(future: Handle) -> *mut c_void {
    if !future.is_ready() {
        let wait_in = |runtime: Option<&Runtime>| match runtime {
            Some(runtime) if runtime.epoch == future.epoch => {
                wait(runtime, future.task.load(Relaxed))
            }
            // A runtime ends only after its tasks.
            _ if future.is_ready() => {}
            _ => abort_unfinished_at_fork(),
        };
        match running() {
            Some(running) => wait_in(Some(running.runtime)),
            None => wait_in(runtime::current().as_deref()),
        }
    }
    future.set_awaited();
    future.cell
}
