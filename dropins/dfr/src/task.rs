//! A task: how it is created, what the engine runs for it, and waiting for one.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, ptr, slice};

use smallvec::SmallVec;
use sys::limits::{MAX_AFTER, MAX_PARAMS_BYTES};
use sys::{Call, DistTaskId};

use crate::circuit::{Circuit, Phase};
use crate::cores::Team;
use crate::future::{Handle, Origin};
use crate::openmp::OpenMp;
use crate::ranks::shipment::{self, Shipment};
use crate::report::{fatal, require};
use crate::runtime::{self, Runtime};
use crate::{fork, machine};

/// The most inputs of one task, and the most outputs. They are passed on its stack.
pub(crate) const MAX_VALUES: usize = MAX_AFTER;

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
pub(crate) struct Job {
    pub(crate) work: *const c_void,
    pub(crate) context: *mut c_void,
    phase: *const Phase,
    pub(crate) openmp: Option<&'static OpenMp>,
    depth: u32,
    pub(crate) outputs: u32,
    futures: usize,
}

impl Job {
    /// Makes its outputs ready, and gives up its references.
    ///
    /// # Safety
    /// It has run, with these `futures`, and this is the last that is done for it.
    #[inline]
    pub(crate) unsafe fn finish(&self, futures: &[Handle], runtime: &Runtime) {
        // SAFETY: `create` counted a reference to each future, and the phase outlives its tasks.
        unsafe {
            // Inputs go first, so that whoever sees an output ready finds them freed.
            let (outputs, inputs) = futures.split_at(self.outputs as usize);
            let release = |future: &Handle| {
                if let Some((block, phase)) = future.release().zip(self.phase.as_ref()) {
                    phase.recycle(block);
                }
            };
            inputs.iter().for_each(release);
            for output in outputs {
                output.set_ready();
                release(output);
            }
            if !self.phase.is_null() {
                Phase::end_task(self.phase, runtime);
            }
        }
    }
}

const JOB_WORDS: usize = size_of::<Job>() / 8;
const MOST_INLINE: usize = MAX_PARAMS_BYTES / 8 - JOB_WORDS;

/// # Safety
/// The arguments are as `_dfr_create_async_task` takes them.
#[inline]
pub(crate) unsafe fn create(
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
        words.resize(JOB_WORDS + outputs.len(), ptr::null_mut());
        let (mut after, mut depth) = (SmallVec::<[DistTaskId; 8]>::new(), 0);
        // Inputs first: a slot may be the variable that one of them came from.
        for input in inputs {
            // SAFETY: the caller has a reference, and the task takes its own.
            let future = unsafe { Handle::checked(input.address, "a task's input") };
            future.retain();
            depth = depth.max(future.depth);
            // Even if it has ended, so that a trace shows the edge.
            if future.epoch == runtime.epoch {
                after.push(future.task.load(Relaxed));
            } else if !future.is_ready() {
                stranded();
            }
            words.push(future.address());
        }
        let (phase, epoch, lends) = (circuit.phase(), runtime.epoch, function.lends);
        let origin = Origin { phase, epoch, lends, depth: depth.saturating_add(1) };
        for (output, word) in outputs.iter().zip(&mut words[JOB_WORDS..]) {
            require!(!output.address.is_null(), "the slot for a task's output is NULL");
            *word = circuit.add_output(output.size, output.kind, origin).address();
        }
        let job = Job {
            work,
            context,
            phase,
            openmp: function.openmp,
            depth: origin.depth,
            outputs: outputs.len() as u32,
            futures: words.len() - JOB_WORDS,
        };
        // SAFETY: these are the arguments of a task, and its inputs have been checked.
        let route = circuit.tour.as_mut().and_then(|tour| unsafe {
            tour.route(work, context).filter(|it| shipment::can_carry(it, outputs, inputs))
        });
        if job.openmp.is_some() && route.is_none() {
            runtime.cores.announce(job.depth);
        }
        // SAFETY: the parameters are as `Job` says. The caller's references keep the outputs alive.
        unsafe {
            words.as_mut_ptr().cast::<Job>().write(job);
            let id = if let Some(route) = route {
                let futures =
                    slice::from_raw_parts(words[JOB_WORDS..].as_ptr().cast(), job.futures);
                Shipment::book(route, runtime, job, futures, outputs.iter().chain(inputs), &after)
            } else if job.futures <= MOST_INLINE {
                runtime.worker.submit(function.callable, &words, &after)
            } else {
                let boxed = Box::into_raw(Box::<[_]>::from(&words[JOB_WORDS..]));
                let params = [&words[..JOB_WORDS], &[boxed.cast()]].concat();
                runtime.worker.submit(function.callable, &params, &after)
            };
            for (output, &future) in outputs.iter().zip(&words[JOB_WORDS..]) {
                mem::transmute::<*mut c_void, Handle>(future).task.store(id, Relaxed);
                output.address.cast::<*mut c_void>().write_unaligned(future);
            }
        }
    })
}

#[cold]
fn stranded() -> ! {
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
}

/// The innermost task on this thread. The reference must not outlive the current call.
fn running<'a>() -> Option<&'a Running<'a>> {
    // SAFETY: it is set only while `run` is further up this thread's stack.
    let running = unsafe { RUNNING.get().cast::<Running<'a>>().as_ref() };
    running.filter(|running| running.generation == fork::generation())
}

/// The index of the thread, inside a task.
pub(crate) fn worker_index() -> Option<u32> {
    running().map(|running| running.worker_index).or_else(|| shipment::WORKER_INDEX.get())
}

/// The `DistTaskFn` of every work function. Its `user` is the runtime.
pub(crate) unsafe extern "C" fn run(call: *const Call) -> i32 {
    // SAFETY: `create` made the parameters, and counted a reference to each future for this task.
    // The runtime outlives its worker, and the phase its tasks.
    unsafe {
        let runtime = &*(*call).user.cast::<Runtime>();
        let params = (*call).params().as_ptr().cast::<Job>();
        let (job, tail) = (params.read(), params.add(1));
        let boxed = (job.futures > MOST_INLINE).then(|| {
            Box::from_raw(ptr::slice_from_raw_parts_mut(*tail.cast::<*mut Handle>(), job.futures))
        });
        let futures =
            boxed.as_deref().unwrap_or_else(|| slice::from_raw_parts(tail.cast(), job.futures));
        let mut arguments: machine::Arguments = futures.iter().map(|future| future.cell).collect();
        if !job.context.is_null() {
            arguments.push(job.context);
        }

        let team = runtime.cores.begin(job.openmp, job.depth);
        let worker_index = (*call).worker_index;
        let running = Running { runtime, generation: fork::generation(), worker_index, team };
        RUNNING.with(|current| {
            let outer = current.replace(ptr::from_ref(&running).cast());
            machine::call(job.work, &mut arguments);
            current.set(outer);
        });
        team.inspect(|team| runtime.cores.end(team));
        job.finish(futures, runtime);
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
            _ => stranded(),
        };
        match running() {
            Some(running) => wait_in(Some(running.runtime)),
            None => wait_in(runtime::current().as_deref()),
        }
    }
    future.set_awaited();
    future.cell
}
