//! Platform `cpu`: a `host_build_graph` callable on the engine's threads.
//!
//! The orchestration runs first and only records a graph. Its tasks then become thread tasks with
//! explicit edges: nested ones if the chip is in its worker's process, and otherwise those of a
//! worker that the chip's process makes for itself.

mod graph;
mod memory;
mod orchestration;
mod profile;
mod program;

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use self::graph::Order;
use self::memory::Spares;
use self::orchestration::Orchestration;
use self::profile::Timing;
pub(super) use self::program::Program;
use super::activity::Doing;
use super::job::Job;
use super::{Board, Builtin};
use crate::{Call, Config, Engine, Result, Task, TaskId, Worker, clock};

pub(super) struct Cpu {
    threads: u32,
    /// Made for the first callable: a chip that runs only functions has no threads.
    worker: Option<Worker>,
    spares: Spares,
}

/// What the kernels of one run use.
struct Run {
    recorded: Orchestration,
    board: Board,
    /// By task, or empty if there is no profiling.
    timings: Vec<Timing>,
}

/// The function of [`Builtin::Kernel`].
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
    run.board.during(call.worker_index as usize + 1, doing, || unsafe {
        (node.entry)(args.as_mut_ptr().cast());
    });
    if let Some(timing) = timing {
        timing.end.store(clock::now(), Relaxed);
        timing.thread.store(call.worker_index, Relaxed);
    }
}

impl Run {
    /// Runs every task. `ids` gets those that were submitted, by task.
    fn execute(&self, engine: &Engine, order: &Order, ids: &mut [TaskId]) -> Result<()> {
        let submitted = order.tasks.iter().try_for_each(|&task| {
            let after: SmallVec<[_; 8]> = order.before(task).map(|other| ids[other]).collect();
            let params = [ptr::from_ref(self).expose_provenance(), task];
            let kernel =
                Task { params: bytemuck::bytes_of(&params), after: &after, ..Task::default() };
            // SAFETY: it has no arguments.
            ids[task] = unsafe { engine.submit_builtin(Builtin::Kernel, kernel) }?;
            Ok(())
        });
        let latest_first = order.tasks.iter().rev().map(|&task| ids[task]).filter(|id| id.0 != 0);
        latest_first.map(|id| engine.wait(id, None)).fold(submitted, |all, one| all.and(one))
    }
}

impl Cpu {
    pub(super) fn new(threads: u32) -> Self {
        Self { threads, worker: None, spares: Spares::default() }
    }

    fn start_worker(&self) -> Result<Worker> {
        // A child never logs: the sink is the host's.
        log::set_max_level(log::LevelFilter::Off);
        let worker = Worker::new(Config::internal(self.threads))?;
        worker.init()?;
        Ok(worker)
    }

    pub(super) fn run(
        &mut self,
        program: &Arc<Program>,
        job: &Job<'_>,
        host: Option<&Engine>,
        board: Board,
    ) -> Result<()> {
        if host.is_none() && self.worker.is_none() {
            self.worker = Some(self.start_worker()?);
        }
        let engine = host.or(self.worker.as_deref()).expect("one was just made");
        let recorded = Orchestration::new(program.clone(), job, std::mem::take(&mut self.spares));
        let mut run = Box::new(Run { recorded, board, timings: Vec::new() });
        let mut ids = Vec::new();
        let outcome = (|| {
            board.during(0, Doing::Orchestration, || run.recorded.call(&job.args))?;
            let order = run.recorded.graph.order()?;
            if job.profiling {
                run.timings.resize_with(order.tasks.len(), Timing::default);
            }
            ids.resize(order.tasks.len(), TaskId(0));
            let began = clock::now();
            run.execute(engine, &order, &mut ids)?;
            board.during(0, Doing::CopyingBack, || run.recorded.copy_back())?;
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
