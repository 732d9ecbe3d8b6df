//! A task as it is submitted.

use std::ops::Deref;
use std::time::Duration;

use super::{CallableId, Job};
use crate::call::Arg;
use crate::error::ensure;
use crate::graph::{Kind, OnComplete, Options, Spec, TaskId};
use crate::memory::TaskResult;
use crate::{Result, WorkerType, clock};

/// A task's arguments. They have to be mutable only to ask for new buffers.
#[derive(Debug)]
pub enum Args<'a> {
    /// None of them asks for a new buffer.
    Shared(&'a [Arg]),
    /// The addresses of new buffers are written into them.
    Mutable(&'a mut [Arg]),
}

impl<'a> From<&'a [Arg]> for Args<'a> {
    fn from(args: &'a [Arg]) -> Self {
        Self::Shared(args)
    }
}

impl<'a> From<&'a mut [Arg]> for Args<'a> {
    fn from(args: &'a mut [Arg]) -> Self {
        Self::Mutable(args)
    }
}

impl Deref for Args<'_> {
    type Target = [Arg];

    #[inline(always)]
    fn deref(&self) -> &[Arg] {
        match self {
            Self::Shared(args) => args,
            Self::Mutable(args) => args,
        }
    }
}

/// A task to submit. Start from the default and set what is needed.
#[derive(Debug)]
#[non_exhaustive]
pub struct Task<'a> {
    /// Where it runs.
    pub worker_type: WorkerType,
    /// What it runs.
    pub callable: CallableId,
    /// The bytes that it uses.
    pub args: Args<'a>,
    /// Plain values for the function. They are copied.
    pub params: &'a [u8],
    /// Tasks to follow, besides those that the arguments imply.
    pub after: &'a [TaskId],
    /// The number of workers that run it at once.
    pub group_size: u32,
    /// Whether each member gets its own equal part of `args`.
    pub split_args: bool,
    /// The worker that it, or its first member, must run on.
    pub worker_index: Option<u32>,
    /// Among ready tasks, higher goes first.
    pub priority: i32,
    /// How long it may run.
    pub timeout: Option<Duration>,
    /// How often it is run again after a failure.
    pub max_retries: u32,
    /// Whether its end is reported to `Completion::completions`.
    pub notify: bool,
    /// Runs when it has ended.
    pub on_complete: Option<OnComplete>,
    /// The host that it must run on, counted from the worker's first.
    pub host: Option<u32>,
    /// Whether its end is reported at once, while its results may be on other hosts.
    pub leaves_data: bool,
    /// Whether it is refused at a full window.
    pub never_waits: bool,
    /// For a launch: whether its tasks all need a thread of the pool, which can as well start it.
    pub is_for_threads: bool,
    /// Whether it may be called while the tokens of earlier tasks of its child are pending.
    pub is_streamed: bool,
    /// The job that it joins.
    pub job: Option<&'a Job>,
    /// See `Options::is_relayed`.
    pub(crate) is_relayed: bool,
    /// None, or a new one for each member.
    pub(crate) results: &'a [TaskResult],
    /// Whether it is being captured, and may give each launch its result.
    pub(crate) shares_launch_result: bool,
    /// Whether it has been through `Submitter::submit_to_device`.
    pub(crate) may_use_device: bool,
    /// Whether the engine has put the cells of results among `args`: see `results.rs`.
    pub(crate) has_cells: bool,
    /// Then, the results that it takes.
    pub(crate) inputs: &'a [TaskResult],
    /// Whether it is known to commute or to reduce, and may.
    pub(crate) has_updates: bool,
    /// Whether the engine has put the description of a loop among `args`: see `loops.rs`.
    pub(crate) is_loop: bool,
}

impl Default for Task<'_> {
    #[inline(always)]
    fn default() -> Self {
        Self {
            worker_type: WorkerType::Thread,
            callable: CallableId::default(),
            args: Args::Shared(&[]),
            params: &[],
            after: &[],
            group_size: 1,
            split_args: false,
            worker_index: None,
            priority: 0,
            timeout: None,
            max_retries: 0,
            notify: false,
            on_complete: None,
            host: None,
            leaves_data: false,
            never_waits: false,
            is_for_threads: false,
            job: None,
            is_relayed: false,
            results: &[],
            shares_launch_result: false,
            is_streamed: false,
            may_use_device: false,
            has_cells: false,
            inputs: &[],
            has_updates: false,
            is_loop: false,
        }
    }
}

/// What the checks make of a task.
#[derive(Clone, Copy)]
pub(crate) struct CheckedTask {
    pub(super) spec: Spec,
    pub(super) options: Options,
}

impl CheckedTask {
    #[inline(always)]
    pub(super) fn new(kind: Kind, callable: u32, options: Options) -> Self {
        let mut spec = Spec { callable, kind, traits: 0 };
        spec.set(Spec::OPTIONS, !options.is_none());
        Self { spec, options }
    }
}

impl Task<'_> {
    #[inline(always)]
    pub(super) fn timeout(&self) -> u64 {
        self.timeout.map_or(0, |timeout| clock::nanos(timeout).max(1))
    }

    /// Refuses what a `node` that no worker runs would ignore: all that says where or how to run,
    /// and whichever of `more` is set.
    pub(super) fn check_applies_to(&self, node: &str, more: &[(&str, bool)]) -> Result<()> {
        let common = [
            ("DIST_TASK_PINNED", self.worker_index.is_some()),
            ("DIST_TASK_SPLIT_ARGS", self.split_args),
            ("DIST_TASK_ON_HOST", self.host.is_some()),
            ("DIST_TASK_LEAVE_DATA", self.leaves_data),
            ("DIST_TASK_STREAMED", self.is_streamed),
            ("`group_size`", self.group_size > 1),
            ("`max_retries`", self.max_retries != 0),
            ("`params`", !self.params.is_empty()),
        ];
        for (option, is_set) in common.iter().chain(more) {
            ensure!(!is_set, "{option} does not apply to {node}");
        }
        Ok(())
    }

    #[inline(always)]
    pub(super) fn options(&self) -> Options {
        Options {
            pin: self.worker_index,
            priority: self.priority,
            group_size: self.group_size.max(1),
            max_retries: self.max_retries,
            timeout: self.timeout(),
            split_args: self.split_args,
            notify: self.notify,
            is_streamed: self.is_streamed,
            is_in_set: self.has_updates,
            is_loop: self.is_loop,
            ..Options::NONE
        }
    }
}
