//! The one path into the graph, compiled again for a task with no option: once for a caller, once for
//! a task that nests, and once for a caller's task with only a priority or a timeout. Its steps are
//! `inline(always)` and no other call is given the [`Task`], so the compiler drops all that deals with
//! other options. That halves the cost of an empty task.

use std::mem::ManuallyDrop;
use std::time::Duration;

use super::Submitter;
use crate::call::Arg;
use crate::engine::context::{Context, Running};
use crate::engine::job::Job;
use crate::engine::registry::CallableId;
use crate::engine::task::Task;
use crate::graph::TaskId;
use crate::{Result, WorkerType};

/// The fields of a [`Task`] that are no options.
pub(crate) struct PlainTask<'a> {
    pub(crate) worker_type: WorkerType,
    pub(crate) callable: CallableId,
    pub(crate) args: &'a [Arg],
    pub(crate) params: &'a [u8],
    pub(crate) job: Option<&'a Job>,
}

/// When a task starts, and for how long it may run.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Timing {
    pub(crate) priority: i32,
    pub(crate) timeout: Option<Duration>,
}

impl<'a> PlainTask<'a> {
    /// It owns nothing, and a call to drop it would keep it in memory.
    #[inline(always)]
    fn to_task(&self) -> ManuallyDrop<Task<'a>> {
        let Self { worker_type, callable, args, params, job } = *self;
        let args = args.into();
        ManuallyDrop::new(Task { worker_type, callable, args, params, job, ..Task::default() })
    }
}

impl Submitter {
    /// [`Submitter::submit`], or `None` if the task needs one of the further steps there.
    ///
    /// # Safety
    /// As there.
    #[inline(always)]
    pub(crate) unsafe fn submit_plain(
        &self,
        task: &PlainTask<'_>,
        timing: Timing,
    ) -> Option<Result<TaskId>> {
        let context = self.life.context();
        for arg in task.args {
            if arg.is_update() || arg.flags & Arg::RESULT != 0 || arg.asks_for_buffer() {
                return None;
            }
        }
        if task.to_task().may_need_device()
            || self.executors.hosts.is_some()
            || self.captures.is_on(context)
        {
            return None;
        }
        match (context, timing == Timing::default()) {
            (Context::Outside, true) => Some(self.submit_from_outside(task)),
            (Context::Outside, false) => Some(self.submit_with_timing(task, timing)),
            (Context::Task(running), true) => Some(self.submit_nested(running, task)),
            _ => None,
        }
    }

    #[inline(never)]
    fn submit_from_outside(&self, task: &PlainTask<'_>) -> Result<TaskId> {
        self.check_and_add(Context::Outside, task, Timing::default())
    }

    #[inline(never)]
    fn submit_with_timing(&self, task: &PlainTask<'_>, timing: Timing) -> Result<TaskId> {
        self.check_and_add(Context::Outside, task, timing)
    }

    #[inline(never)]
    fn submit_nested(&self, running: &Running<'_>, task: &PlainTask<'_>) -> Result<TaskId> {
        self.check_and_add(Context::Task(running), task, Timing::default())
    }

    #[inline(always)]
    fn check_and_add(
        &self,
        context: Context<'_>,
        task: &PlainTask<'_>,
        timing: Timing,
    ) -> Result<TaskId> {
        self.life.check_running()?;
        let mut task = task.to_task();
        (task.priority, task.timeout) = (timing.priority, timing.timeout);
        let checked = self.check_local(self.registry.callable(task.callable)?, &task)?;
        self.add_node(context, checked, &mut task, None, |_| ())
    }
}
