//! A collective as a node of the graph: one task that has the buffers of every rank, or, if the
//! ranks are on several hosts, a launch of tasks that each run on one.

use std::ptr::with_exposed_provenance_mut;

use super::Submitter;
use crate::builtin::Builtin;
use crate::collective::{self, Buffers, Pattern, Shape, Stages};
use crate::engine::task::{Args, Task};
use crate::error::ensure;
use crate::limits::MAX_NODE_RANKS;
use crate::{Access, Arg, Call, Result, TaskId, WorkerType};

/// A further thread is worth holding for this many bytes of results.
const BYTES_PER_THREAD: usize = 2 << 20;

/// The parameters of the task: its packed shape, and the number of ranks. For a stage task they are
/// the first word of the shape, its complement, and 0.
type Params = [u64; 3];

impl Submitter {
    /// Submits a collective over the buffers of `ranks`. It runs on threads. `hosts` is empty, or has
    /// the host of each rank. Of `options`, `args` order it besides those buffers, and what says
    /// where and how often a task runs is refused.
    ///
    /// # Safety
    /// As for `Submitter::submit`, the buffers included.
    pub unsafe fn submit_collective(
        &self,
        shape: &Shape,
        ranks: &[Buffers],
        hosts: &[u32],
        options: Task<'_>,
    ) -> Result<TaskId> {
        options.check_applies_to("a collective", &[])?;
        let size = ranks.len();
        ensure!(
            (1..=MAX_NODE_RANKS).contains(&size),
            "there are {size} ranks; a node has 1 to {MAX_NODE_RANKS}"
        );
        ensure!(shape.pattern != Pattern::Barrier, "a barrier has no buffers; submit an event");
        collective::check_all(shape, ranks)?;
        self.life.check_running()?;
        let (count, given) = (self.executors.size()?.0, hosts.len());
        ensure!(given == 0 || given == size, "`hosts` has {given} entries for {size} ranks");
        for (rank, &host) in hosts.iter().enumerate() {
            ensure!(
                host < count,
                "rank {rank} is on host {host}, but the worker has {count} hosts"
            );
        }
        if shape.count != 0 && hosts.iter().any(|&host| host != hosts[0]) {
            // SAFETY: by the contract.
            return unsafe {
                self.submit_stages(shape, &Stages::new(shape, ranks, hosts), options)
            };
        }
        let mut args = Vec::with_capacity(2 * size + options.args.len());
        for (rank, buffers) in ranks.iter().enumerate() {
            let [send, recv] = shape.lengths(rank, size);
            args.push(Arg::new(buffers.send.cast_mut(), send, Access::In));
            args.push(Arg::new(buffers.recv, recv, Access::Out));
        }
        let group_size = self.threads_for(&args)?;
        args.extend_from_slice(&options.args);
        let [word, count] = shape.pack(false);
        let params: Params = [word, count, size as u64];
        let task = Task {
            worker_type: WorkerType::Thread,
            args: Args::Shared(&args),
            params: bytemuck::bytes_of(&params),
            group_size,
            host: hosts.first().copied(),
            after: options.after,
            priority: options.priority,
            timeout: options.timeout,
            notify: options.notify,
            on_complete: options.on_complete,
            ..Task::default()
        };
        // SAFETY: by the contract.
        unsafe { self.submit_builtin(Builtin::Collective, task) }
    }

    fn threads_for(&self, args: &[Arg]) -> Result<u32> {
        let written = args.iter().filter(|arg| arg.writes());
        let written = written.fold(0usize, |sum, arg| sum.saturating_add(arg.bytes));
        let threads = self.executors.size()?.1[WorkerType::Thread as usize];
        Ok((written / BYTES_PER_THREAD).min(threads as usize).max(1) as u32)
    }

    /// As a launch, the stage tasks are one node. Where there can be no launch, a last task stands
    /// for them.
    ///
    /// # Safety
    /// As for `Submitter::submit_collective`.
    unsafe fn submit_stages(
        &self,
        shape: &Shape,
        stages: &Stages<'_>,
        options: Task<'_>,
    ) -> Result<TaskId> {
        let context = self.life.context();
        if context.is_inside() || self.captures.is_on(context) {
            // SAFETY: by the contract.
            return unsafe {
                let after = &self.submit_stage_tasks(shape, stages, &options)?;
                let Task { args, priority, notify, on_complete, .. } = options;
                let last = Task { priority, notify, on_complete, after, ..Task::default() };
                self.submit_stage_task(shape, 0, &[], Task { args: Args::Shared(&args), ..last })
            };
        }
        self.captures.begin()?;
        let (args, priority) = (Args::Shared(&options.args), options.priority);
        // SAFETY: by the contract.
        unsafe {
            let recorded =
                self.submit_stage_tasks(shape, stages, &Task { args, priority, ..Task::default() });
            let graph = self.captures.end();
            // The stage tasks have the arguments and the priority.
            let options = Task { args: Args::Shared(&[]), priority: 0, ..options };
            recorded.and(graph)?.launch(options, &[])
        }
    }

    /// Of `options`, `args`, `after`, `priority` and `timeout` apply to each.
    ///
    /// # Safety
    /// As for `Submitter::submit_collective`.
    unsafe fn submit_stage_tasks(
        &self,
        shape: &Shape,
        stages: &Stages<'_>,
        options: &Task<'_>,
    ) -> Result<Vec<TaskId>> {
        let Task { priority, timeout, after, .. } = *options;
        let like = |after| Task { priority, timeout, after, ..Task::default() };
        let first = (!options.args.is_empty()).then(|| {
            let task = Task { args: Args::Shared(&options.args), ..like(after) };
            // SAFETY: by the contract.
            unsafe { self.submit_stage_task(shape, 0, &[], task) }
        });
        let first = first.transpose()?;
        let after = if first.is_some() { first.as_slice() } else { after };
        let scratch = Some(stages.scratch_bytes()).filter(|&bytes| bytes != 0);
        let scratch = scratch.map(|bytes| self.waits.allocate(bytes)).transpose();
        let scratch = scratch.map_err(|why| why.within("room for the hosts' results"))?;
        let stage_tasks =
            stages.tasks(with_exposed_provenance_mut(scratch.map_or(0, |it| it.address)));
        // SAFETY: by the contract; the scratch is released after its tasks.
        let ids = stage_tasks.iter().map(|stage_task| unsafe {
            self.submit_stage_task(shape, stage_task.host, &stage_task.args, like(after))
        });
        let ids = ids.chain(first.map(Ok)).collect();
        self.buffers.free_scope(self.life.context().task(), scratch);
        ids
    }

    /// With no `work`, it does nothing, and is ordered by the arguments of `task`.
    ///
    /// # Safety
    /// As for `Submitter::submit_collective`.
    unsafe fn submit_stage_task(
        &self,
        shape: &Shape,
        host: u32,
        work: &[Arg],
        task: Task<'_>,
    ) -> Result<TaskId> {
        let word = shape.pack(false)[0];
        let params: Params = [word, !word, 0];
        let (args, params) = match work {
            [] => (task.args, &[][..]),
            _ => (Args::Shared(work), bytemuck::bytes_of(&params)),
        };
        let (worker_type, group_size) = (WorkerType::Thread, self.threads_for(work)?);
        let task = Task { worker_type, args, params, group_size, host: Some(host), ..task };
        // SAFETY: by the contract.
        unsafe { self.submit_builtin(Builtin::Collective, task) }
    }
}

/// One member's share of such a task. A launch may have changed its parameters.
pub(crate) fn run(call: &Call) -> Result<()> {
    if call.params().is_empty() {
        return Ok(());
    }
    let [word, count, size]: Params = bytemuck::pod_read_unaligned(call.params());
    let (index, parts) = (call.rank as usize, call.group_size as usize);
    if (count, size) == (!word, 0) {
        // SAFETY: the buffers are the task's arguments.
        return unsafe {
            collective::run_stage_task(&Shape::unpack([word, 0]), call.args(), index, parts)
        };
    }
    let (shape, pairs) = (Shape::unpack([word, count]), call.args().as_chunks::<2>().0);
    let pairs = pairs.get(..size as usize).filter(|it| !it.is_empty()).unwrap_or_default();
    let fits = |(rank, [send, recv]): (usize, &[Arg; 2])| {
        shape.lengths(rank, pairs.len()) == [send.bytes, recv.bytes]
    };
    ensure!(
        !pairs.is_empty() && shape.check(pairs.len()).is_ok() && pairs.iter().enumerate().all(fits),
        "a launch has overwritten the parameters of a collective"
    );
    let ranks = pairs.iter().map(|[send, recv]| Buffers { send: send.ptr, recv: recv.ptr });
    let ranks: smallvec::SmallVec<[_; 16]> = ranks.collect();
    // SAFETY: the buffers are the task's arguments, and were checked when it was submitted.
    unsafe { collective::run_share(&shape, &ranks, index, parts) };
    Ok(())
}
