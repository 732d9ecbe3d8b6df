//! Platform `cpu`: a `host_build_graph` callable on the engine's threads.
//!
//! The orchestration runs first and only records a graph. Its tasks then become thread tasks with
//! explicit edges: nested ones if the chip is in its worker's process, and otherwise those of a
//! worker that the chip's process makes for itself.

mod check;
mod graph;
mod memory;
mod orchestration;
mod profile;
mod program;

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use self::graph::SortedGraph;
use self::memory::{Memory, Spares};
use self::orchestration::{Orchestration, span};
use self::profile::Timing;
pub(super) use self::program::Program;
use super::ActivityWriter;
use super::activity::Doing;
use super::job::Invocation;
use crate::{Call, Result, TaskId, clock};

/// What runs the kernels: an engine, which lies above this module.
pub(crate) trait KernelEngine {
    /// Submits a thread task that calls [`run_kernel`].
    ///
    /// # Safety
    /// `params` is what that expects.
    unsafe fn submit_kernel(&self, params: &[u8], after: &[TaskId]) -> Result<TaskId>;

    /// Waits for a kernel, and may run others meanwhile.
    fn wait_for(&self, kernel: TaskId) -> Result<()>;

    /// Whether the kernel has ended, even if the engine has been closed.
    fn has_ended(&self, kernel: TaskId) -> bool;
}

/// Starts an engine with this many threads in a chip's process.
pub(crate) type StartEngine = fn(u32) -> Result<Box<dyn AsRef<dyn KernelEngine>>>;

pub(super) struct Cpu {
    threads: u32,
    start_engine: StartEngine,
    /// Started for the first callable: a chip that runs only functions has no threads.
    engine: Option<Box<dyn AsRef<dyn KernelEngine>>>,
    spares: Spares,
    /// If the golden runner has started this chip to check graphs, and not to run them.
    check: Option<check::Tolerance>,
}

/// What the kernels of one run use.
struct Run {
    recorded: Orchestration,
    activity: ActivityWriter,
    /// By task, or empty if there is no profiling.
    timings: Vec<Timing>,
}

/// The function of [`Builtin::Kernel`](crate::builtin::Builtin::Kernel).
pub(crate) fn run_kernel(call: &Call) {
    let [run, task]: [usize; 2] = bytemuck::pod_read_unaligned(call.params());
    // SAFETY: `Run::execute` made the parameters, and a run is kept until its tasks have ended.
    let run = unsafe { &*ptr::with_exposed_provenance::<Run>(run) };
    let node = &run.recorded.graph.nodes[task];
    let timing = run.timings.get(task);
    timing.inspect(|timing| timing.start.store(clock::now(), Relaxed));
    let doing = Doing::Kernel { func_id: node.func_id, task: task as u32 };
    let mut args = node.args;
    // SAFETY: whoever submitted the callable vouched for its code.
    run.activity.during(call.worker_index as usize + 1, doing, || unsafe {
        (node.entry)(args.as_mut_ptr().cast());
    });
    if let Some(timing) = timing {
        timing.end.store(clock::now(), Relaxed);
        timing.thread.store(call.worker_index, Relaxed);
    }
}

impl Run {
    /// Runs every task. `ids` gets those that were submitted, by task.
    fn execute(
        &self,
        engine: &dyn KernelEngine,
        order: &SortedGraph,
        ids: &mut [TaskId],
    ) -> Result<()> {
        let submitted = order.tasks.iter().try_for_each(|&task| {
            let after: SmallVec<[_; 8]> = order.before(task).map(|other| ids[other]).collect();
            let params = [ptr::from_ref(self).expose_provenance(), task];
            // SAFETY: they name this run and one of its tasks.
            ids[task] = unsafe { engine.submit_kernel(bytemuck::bytes_of(&params), &after) }?;
            Ok(())
        });
        let latest_first = order.tasks.iter().rev().map(|&task| ids[task]).filter(|id| id.0 != 0);
        latest_first.map(|id| engine.wait_for(id)).fold(submitted, |all, one| all.and(one))
    }
}

impl Cpu {
    pub(super) fn new(threads: u32, start_engine: StartEngine, activity: ActivityWriter) -> Self {
        // The check forks and takes signals, so only a chip with a process of its own makes it.
        let check = activity.0.and_then(|_| check::Tolerance::from_environment());
        Self { threads, start_engine, engine: None, spares: Spares::default(), check }
    }

    pub(super) fn run(
        &mut self,
        program: &Arc<Program>,
        job: &Invocation<'_>,
        host: Option<&dyn KernelEngine>,
        activity: ActivityWriter,
    ) -> Result<()> {
        if let Some(tolerance) = self.check {
            return check::answer(program, job, tolerance, activity);
        }
        if host.is_none() && self.engine.is_none() {
            self.engine = Some((self.start_engine)(self.threads)?);
        }
        let engine =
            host.or(self.engine.as_deref().map(AsRef::as_ref)).expect("one was just started");
        let tensors = job.tensors.iter().map(|arg| span(arg.ptr.cast(), arg.bytes));
        let memory = Memory::new(std::mem::take(&mut self.spares));
        let recorded = Orchestration::new(program.clone(), tensors, memory);
        let mut run = Box::new(Run { recorded, activity, timings: Vec::new() });
        let mut ids = Vec::new();
        let outcome = (|| {
            activity.during(0, Doing::Orchestration, || run.recorded.call(&job.args))?;
            let order = run.recorded.graph.order()?;
            if job.profiling {
                run.timings.resize_with(order.tasks.len(), Timing::default);
            }
            ids.resize(order.tasks.len(), TaskId(0));
            let began = clock::now();
            run.execute(engine, &order, &mut ids)?;
            activity.during(0, Doing::CopyingBack, || run.recorded.copy_back())?;
            match job.profiling {
                true => profile::write(&run.recorded.graph, &order, &run.timings, began),
                false => Ok(()),
            }
        })();
        if outcome.is_ok() || ids.iter().all(|&id| id.0 == 0 || engine.has_ended(id)) {
            self.spares = run.recorded.memory.release();
        } else {
            // A wait was refused, so kernels may still be using it.
            Box::leak(run);
        }
        outcome.map_err(|why| why.within(&program.name))
    }
}
