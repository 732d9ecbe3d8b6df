//! Tasks that return or take results. Such a task becomes an ordinary one: its cells are added to
//! its arguments, the tasks whose results it takes to its `after`, and a callback ends its results.

use std::ptr;

use smallvec::SmallVec;

use super::Submitter;
use crate::Result;
use crate::call::{Access, Arg};
use crate::engine::completion::{CompletionBatch, WaitSites, cancelled};
use crate::engine::task::{Args, Task};
use crate::error::{ensure, error};
use crate::graph::{Fault, Flag, Guard, Hold, Kind, OnComplete, TaskId};
use crate::limits::MAX_ARGS;
use crate::memory::TaskResult;
use crate::result_cell::Output;

type Handles = SmallVec<[TaskResult; 1]>;

impl Task<'_> {
    /// Whether it has to go through `Submitter::submit_with_results`.
    #[inline]
    pub(super) fn needs_cells(&self) -> bool {
        !self.has_cells
            && (!self.results.is_empty()
                || self.shares_launch_result
                || self.args.iter().any(|arg| arg.flags & Arg::RESULT != 0))
    }
}

/// The callback that ends `results`, lets go of `inputs`, and then runs the caller's own.
#[inline]
fn end_results(
    results: &[TaskResult],
    inputs: &[TaskResult],
    own: Option<OnComplete>,
) -> OnComplete {
    if let ([only], []) = (results, inputs) {
        return only.end_before(own);
    }
    let (results, inputs) = (Handles::from(results), Handles::from(inputs));
    OnComplete::new(move |id, outcome| {
        let upstream = inputs.iter().find_map(TaskResult::failure);
        results.iter().for_each(|result| result.end(outcome, upstream));
        drop((results, inputs));
        own.into_iter().for_each(|own| own.call(id, outcome));
    })
}

impl Submitter {
    /// Cancels `node`, which has just been linked, if the task of one of its `inputs`
    /// did not succeed. The graph may have forgotten that; if that task has not ended, the edge will tell.
    #[inline]
    pub(super) fn check_inputs(&self, inputs: &[TaskResult], node: &Hold) {
        for input in inputs {
            let Some(cause) = input.failure().map(|it| it.origin.clone()) else { continue };
            match input.belongs_to(&self.buffers.results) {
                true => node.lock().cancel_for(input.task().0, cause),
                false => node.lock().fail(Fault::Upstream(cause)),
            }
        }
    }

    /// `Submitter::submit` for a task that [`Task::needs_cells`].
    ///
    /// # Safety
    /// As there, and each argument with `Arg::RESULT` has a live [`TaskResult::into_raw`].
    #[inline(never)]
    pub(super) unsafe fn submit_with_results(&self, mut task: Task<'_>) -> Result<TaskId> {
        let is_captured = self.captures.is_on(self.life.context());
        let (mut args, mut after) = (SmallVec::<[Arg; 4]>::new(), SmallVec::<[TaskId; 4]>::new());
        let mut inputs = Handles::new();
        after.extend_from_slice(task.after);
        for (index, arg) in task.args.iter().enumerate() {
            ensure!(
                arg.flags & Arg::OUTPUT == 0,
                "argument {index} has `flags` {:#x}, with an unknown bit",
                arg.flags
            );
            if arg.flags & Arg::RESULT == 0 {
                args.push(*arg);
                continue;
            }
            // SAFETY: by the contract.
            let input = unsafe { self.input(index, arg) }?;
            args.push(input.lease().cell().as_arg(Arg::RESULT));
            after.extend((!input.is_ready()).then(|| input.task()));
            inputs.push(input);
        }

        let outputs = if is_captured {
            ensure!(
                task.results.is_empty() && inputs.is_empty(),
                "a task that has `results` or takes one cannot be captured"
            );
            // The recording puts in the task's own number.
            SmallVec::from_elem(Output::of_launch(1), 1)
        } else {
            ensure!(
                !task.shares_launch_result,
                "DIST_TASK_LAUNCH_RESULT is only for a task that is being captured"
            );
            // The results are at home by the task's end, and nobody else is told of that.
            task.leaves_data |= task.on_complete.is_none() && !task.notify;
            let own = task.on_complete.take();
            task.on_complete = Some(end_results(task.results, &inputs, own));
            self.bind(task.results)?
        };
        let (results, own_count) = (task.results, args.len());
        let members = if task.split_args { task.group_size.max(1) as usize } else { 1 };
        ensure!(
            own_count.is_multiple_of(members),
            "{own_count} arguments cannot be split evenly among a `group_size` of {members}"
        );
        let (part, added) = (own_count / members, outputs.len().max(members));
        ensure!(
            own_count + added <= MAX_ARGS,
            "the task has {own_count} arguments, and needs {added} more for results; the limit is \
             {MAX_ARGS}"
        );
        match members {
            1 => args.extend_from_slice(&outputs),
            _ => (0..members).rev().for_each(|member| {
                args.insert((member + 1) * part, outputs[member.min(outputs.len() - 1)])
            }),
        }

        let mut own_args = std::mem::replace(&mut task.args, Args::Shared(&[]));
        let with_cells = match own_args {
            Args::Shared(_) => Args::Shared(&args),
            Args::Mutable(_) => Args::Mutable(&mut args),
        };
        let task =
            Task { args: with_cells, after: &after, inputs: &inputs, has_cells: true, ..task };
        // SAFETY: by the contract; the callback keeps the cells.
        let id = unsafe { self.submit(task) }?;
        if let Args::Mutable(own_args) = &mut own_args {
            let submitted = args.iter().filter(|arg| arg.flags != Arg::OUTPUT);
            let pairs = own_args.iter_mut().zip(submitted);
            pairs.filter(|(own, _)| own.asks_for_buffer()).for_each(|(own, new)| own.ptr = new.ptr);
        }
        results.iter().for_each(|result| result.set_task(id));
        Ok(id)
    }

    /// The result that argument `index` names.
    ///
    /// # Safety
    /// As for `Submitter::submit_with_results`.
    unsafe fn input(&self, index: usize, arg: &Arg) -> Result<TaskResult> {
        ensure!(
            arg.flags == Arg::RESULT
                && arg.access == Access::In as u32
                && arg.bytes | arg.rows | arg.stride == 0,
            "argument {index} has DIST_ARG_RESULT, so it must be DIST_IN, with no other flag and \
             no `bytes`, `rows` or `stride`"
        );
        ensure!(!arg.ptr.is_null(), "argument {index} has DIST_ARG_RESULT, but is NULL");
        // SAFETY: by the contract.
        let input = unsafe { TaskResult::borrow_raw(arg.ptr) };
        // What a worker above has finished lies in memory that this one's children share too.
        let is_shared = || self.buffers.arena.is_shared(ptr::from_ref(input.lease().cell()).addr());
        ensure!(
            input.belongs_to(&self.buffers.results) || input.is_ready() && is_shared(),
            "argument {index} is a result of another worker"
        );
        Ok(TaskResult::clone(&input))
    }

    /// Gives each of a task's new `results` a cell. Gives the arguments that name them, or one that
    /// names none.
    fn bind(&self, results: &[TaskResult]) -> Result<SmallVec<[Arg; 1]>> {
        let (mut outputs, mut first) = (SmallVec::new(), None);
        for result in results {
            let lease = self.buffers.results.lease(|index| *first.get_or_insert(index))?;
            outputs.push(lease.cell().as_arg(Arg::OUTPUT));
            result.bind(lease);
        }
        if outputs.is_empty() {
            outputs.push(Arg { flags: Arg::OUTPUT, ..Arg::new(ptr::null_mut(), 0, Access::In) });
        }
        Ok(outputs)
    }

    /// Gives a launch that has `results` its cell, and the callback that ends it.
    pub(crate) fn bind_launch(&self, launch: &mut Task<'_>) -> Result<()> {
        let Some(result) = launch.results.get(..1) else { return Ok(()) };
        ensure!(!launch.shares_launch_result, "DIST_TASK_LAUNCH_RESULT does not apply to a launch");
        self.bind(result)?;
        launch.has_cells = true;
        launch.on_complete = Some(end_results(result, &[], launch.on_complete.take()));
        Ok(())
    }

    /// A result that is ready, and has a copy of `data`.
    pub(crate) fn result_of(&self, data: Option<&[u8]>) -> Result<TaskResult> {
        let result = TaskResult::default();
        result.bind(self.buffers.results.lease(|index| index)?);
        data.map(|data| result.lease().set(data)).transpose()?;
        result.end(Ok(()), None);
        Ok(result)
    }

    /// Cancels the task of `result`, the first of a group's, unless it has started. It kills no child.
    pub(crate) fn try_cancel(&self, result: &TaskResult) -> Result<bool> {
        self.life.check_usable()?;
        if !result.belongs_to(&self.buffers.results) {
            return Err(error!(InvalidArgument, "`result` is a result of another worker"));
        }
        let TaskId(id) = result.task();
        self.graph.table.link(id);
        // Under the lock, so that the failure of a task that finds itself withdrawn comes second.
        let is_open = |task: &Guard<'_>| !task.state().has(Flag::Sealed) && !result.is_ready();
        let Some(mut task) = self.graph.table.lock(id).filter(is_open) else { return Ok(false) };
        if !result.lease().cell().withdraw() {
            return Ok(false);
        }
        task.fail(Fault::own(cancelled()));
        let kind = task.node().kind();
        drop(task);
        if kind.pool().is_none() && kind != Kind::Hosted {
            return self.completion.cancel(TaskId(id)).map(|()| true);
        }
        // A cancel would kill a child that has just taken the task from its ring. Left there, it
        // fails when its turn comes.
        let mut sites = WaitSites::default();
        kind.pool().inspect(|_| sites.add(kind, id));
        self.completion.end_interrupted(sites, CompletionBatch::here(&self.completion));
        self.completion.release_waiters_of(id);
        Ok(true)
    }
}
