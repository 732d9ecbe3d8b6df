//! A task as it is submitted, and the checks that it has to pass.

use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use super::registry::Callable;
use super::{CallableId, Engine, Job};
use crate::call::{Access, Arg};
use crate::error::{ensure, error};
use crate::graph::tile::Tile;
use crate::graph::tracker::TileIndex;
use crate::graph::{Kind, OnComplete, Options, Spec, TaskId};
use crate::limits::{MAX_AFTER, MAX_ARG_BYTES, MAX_ARGS, MAX_PARAMS_BYTES, MAX_RETRIES, MAX_ROWS};
use crate::memory::TaskResult;
use crate::{Error, Result, WorkerType, clock};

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

    #[inline]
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
    /// Whether its end is reported to [`Engine::completions`].
    pub notify: bool,
    /// Runs when it has ended.
    pub on_complete: Option<OnComplete>,
    /// The host that it must run on, counted from the worker's first.
    pub host: Option<u32>,
    /// Whether its end is reported at once, while its results may be on other hosts.
    pub leaves_data: bool,
    /// Whether it is refused at a full window.
    pub never_waits: bool,
    /// The job that it joins.
    pub job: Option<&'a Job>,
    /// See `Options::is_relayed`.
    pub(crate) is_relayed: bool,
    /// None, or a new one for each member.
    pub(crate) results: &'a [TaskResult],
    /// Whether it is being captured, and may give each launch its result.
    pub(crate) shares_launch_result: bool,
    /// Whether the engine has put the cells of results among `args`: see `results.rs`.
    pub(crate) has_cells: bool,
    /// Then, the results that it takes.
    pub(crate) inputs: &'a [TaskResult],
}

impl Default for Task<'_> {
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
            job: None,
            is_relayed: false,
            results: &[],
            shares_launch_result: false,
            has_cells: false,
            inputs: &[],
        }
    }
}

/// What the checks make of a task.
#[derive(Clone, Copy)]
pub(super) struct CheckedTask {
    pub(super) spec: Spec,
    pub(super) options: Options,
}

impl CheckedTask {
    #[inline(always)]
    pub(super) fn new(kind: Kind, callable: u32, options: Options) -> Self {
        let mut spec = Spec { callable, kind, traits: 0 };
        spec.set(Spec::OPTIONS, options != Options::NONE);
        Self { spec, options }
    }
}

/// The callable of a node that has none.
pub(super) const NO_CALLABLE: u32 = u32::MAX;

/// The bytes from the first of `arg` to its last, if that is within the limit.
#[inline]
pub(super) fn span(arg: &Arg) -> Option<usize> {
    let span = arg.rows.saturating_sub(1).checked_mul(arg.stride)?.checked_add(arg.bytes)?;
    (span <= MAX_ARG_BYTES).then_some(span)
}

#[cold]
fn bad_argument(index: usize, problem: std::fmt::Arguments<'_>) -> Error {
    error!(InvalidArgument, "argument {index} {problem}")
}

impl Task<'_> {
    #[inline]
    fn timeout(&self) -> u64 {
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
            ("`group_size`", self.group_size > 1),
            ("`max_retries`", self.max_retries != 0),
            ("`params`", !self.params.is_empty()),
        ];
        for (option, is_set) in common.iter().chain(more) {
            ensure!(!is_set, "{option} does not apply to {node}");
        }
        Ok(())
    }

    #[inline]
    pub(super) fn options(&self) -> Options {
        Options {
            pin: self.worker_index,
            priority: self.priority,
            group_size: self.group_size.max(1),
            max_retries: self.max_retries,
            timeout: self.timeout(),
            split_args: self.split_args,
            notify: self.notify,
            ..Options::NONE
        }
    }
}

impl Engine {
    /// Checks what events and launches have in common with tasks. True if an argument stands for
    /// data outside the arena.
    #[inline]
    fn check_node(&self, task: &Task<'_>) -> Result<bool> {
        let (args, params, after) = (task.args.len(), task.params.len(), task.after.len());
        ensure!(args <= MAX_ARGS, "the task has {args} arguments; the limit is {MAX_ARGS}");
        ensure!(
            params <= MAX_PARAMS_BYTES,
            "the task has {params} parameter bytes; the limit is {MAX_PARAMS_BYTES}"
        );
        ensure!(after <= MAX_AFTER, "`after` has {after} ids; the limit is {MAX_AFTER}");
        ensure!(
            !task.needs_cells(),
            "only a task of a registered callable can take a result, and only that or a launch can \
             have one"
        );
        let known_flags = Arg::NO_COPY | if task.has_cells { Arg::RESULT | Arg::OUTPUT } else { 0 };
        let mut is_foreign = false;
        for (index, arg) in task.args.iter().enumerate() {
            macro_rules! require {
                ($holds:expr, $($text:tt)+) => {
                    if !$holds {
                        return Err(bad_argument(index, format_args!($($text)+)));
                    }
                };
            }
            let Arg { bytes, rows, stride, access, flags, .. } = *arg;
            require!(
                access <= Access::InOut as u32,
                "has `access` {access}, which is no DistAccess"
            );
            require!(flags & !known_flags == 0, "has `flags` {flags:#x}, with an unknown bit");
            if bytes == 0 {
                continue;
            }
            require!(rows <= MAX_ROWS, "has {rows} `rows`; the limit is {MAX_ROWS}");
            require!(
                rows <= 1 || stride >= bytes,
                "has a `stride` of {stride}, less than its {bytes} bytes a row"
            );
            let start = arg.ptr.addr();
            let end = span(arg).and_then(|span| start.checked_add(span));
            require!(
                end.is_some(),
                "overflows: its size is over the limit of {MAX_ARG_BYTES} bytes or wraps around"
            );
            if start == 0 {
                require!(!arg.reads(), "is NULL, which only DIST_OUT may be");
                require!(
                    matches!(task.args, Args::Mutable(_)),
                    "asks for a new buffer but cannot be written to"
                );
            } else if arg.is_data() && !self.arena.is_shared(start) {
                let arena = self.arena.region().mapping_addresses();
                require!(
                    start >= arena.end || end <= Some(arena.start),
                    "starts outside the arena and reaches into it"
                );
                is_foreign = true;
            }
        }
        Ok(is_foreign)
    }

    /// Checks an event or a launch.
    pub(super) fn plan_node(&self, kind: Kind, task: &Task<'_>) -> Result<CheckedTask> {
        let priority = ("`priority`", task.priority != 0);
        match kind {
            Kind::Launch => {
                task.check_applies_to("a launch", &[priority, ("`args`", !task.args.is_empty())])
            }
            _ => task.check_applies_to("an event", &[priority]),
        }?;
        self.check_node(task)?;
        Ok(CheckedTask::new(
            kind,
            NO_CALLABLE,
            Options {
                timeout: task.timeout(),
                notify: task.notify,
                is_relayed: task.is_relayed,
                ..Options::NONE
            },
        ))
    }

    /// Checks a task, and refuses one that no worker could ever run.
    #[inline]
    pub(super) fn plan_task(&self, task: &Task<'_>) -> Result<CheckedTask> {
        self.plan_call(self.callable(task.callable)?, task)
    }

    #[inline(always)]
    pub(super) fn plan_call(&self, callable: &Callable, task: &Task<'_>) -> Result<CheckedTask> {
        let is_foreign = self.check_node(task)?;
        let (kind, workers) = match task.worker_type {
            WorkerType::Dist if task.is_relayed => (Kind::Orchestration, self.threads.len()),
            _ if self.hosts.is_some() => return self.plan_hosted(callable, task, is_foreign),
            WorkerType::Thread => (Kind::Thread, self.threads.len()),
            WorkerType::Sub => (Kind::Sub, self.children[Kind::Sub as usize]),
            WorkerType::Chip if self.config.level == 2 => (Kind::LocalChip, 1),
            WorkerType::Chip => (Kind::Chip, self.children[Kind::Chip as usize]),
            WorkerType::Dist => {
                return Err(error!(
                    InvalidArgument,
                    "a DIST_WORKER_DIST task needs a worker of level 4 or above, not {}",
                    self.config.level
                ));
            }
        };
        if let Some(host @ 1..) = task.host {
            return Err(error!(InvalidArgument, "`host` is {host}, but the worker has one host"));
        }
        let mut options = task.options();
        if kind == Kind::LocalChip {
            options.pin.get_or_insert(0);
        }
        let mut checked = CheckedTask::new(kind, task.callable.0 as u32, options);
        // A plain thread task may be queued before `Engine::check_inputs` could cancel it.
        let is_unusual =
            kind == Kind::Orchestration || kind == Kind::Thread && !task.inputs.is_empty();
        checked.spec.traits |= if is_unusual { Spec::OPTIONS } else { 0 };
        if checked.spec.has(Spec::OPTIONS) || workers == 0 {
            check_options(task, &options, workers)?;
            if kind == Kind::Thread && options.group_size > 1 && options.pin.is_some() {
                self.has_pinned_gangs.store(true, Relaxed);
            }
        }
        if kind.pool().is_some() {
            if !callable.is_inherited.load(Relaxed) {
                return Err(self.not_inherited(task.callable, &callable.name));
            }
            if is_foreign {
                self.staging.check(&task.args)?;
                checked.spec.set(Spec::STAGED, true);
            }
        }
        Ok(checked)
    }

    #[cold]
    pub(super) fn not_inherited(&self, id: CallableId, name: &str) -> Error {
        match (id.0 as usize) < self.inherited.load(Relaxed) {
            true => error!(
                InvalidArgument,
                "callable {name:?} cannot run in a spawned child: no shared library exports its function"
            ),
            false if self.hosts.is_some() => error!(
                InvalidArgument,
                "callable {name:?} was registered after init, so the hosts do not have it"
            ),
            false => error!(
                InvalidArgument,
                "callable {name:?} was registered after init, so it can serve thread tasks only"
            ),
        }
    }
}

pub(super) fn check_options(task: &Task<'_>, options: &Options, workers: usize) -> Result<()> {
    let (kind, size) = (task.worker_type, options.group_size as usize);
    let setting = match kind {
        WorkerType::Chip => "num_devices",
        WorkerType::Sub => "num_sub_workers",
        _ => "num_threads",
    };
    ensure!(workers != 0, "the task needs a {kind}, but `{setting}` is 0");
    ensure!(
        size <= workers,
        "`group_size` is {size}, but the limit is the worker's `{setting}`, {workers}"
    );
    let first = options.pin.unwrap_or(0) as usize;
    ensure!(
        first + size <= workers,
        "`worker_index` is {first}, so the task needs {kind} {}, but `{setting}` is {workers}",
        first + size - 1
    );
    let count = task.args.len();
    ensure!(
        !options.split_args || count.is_multiple_of(size),
        "{count} arguments cannot be split evenly among a `group_size` of {size}"
    );
    let retries = options.max_retries;
    ensure!(retries <= MAX_RETRIES, "`max_retries` is {retries}; the limit is {MAX_RETRIES}");
    if retries != 0 {
        let written = task.args.iter().filter(|arg| arg.writes() && !arg.ptr.is_null());
        let written = TileIndex::new(written.filter_map(Tile::of));
        for (index, arg) in task.args.iter().enumerate().filter(|(_, arg)| arg.reads()) {
            ensure!(
                Tile::of(arg).is_none_or(|read| !written.overlaps(&read)),
                "the task cannot have `max_retries`: it writes bytes that it reads in argument {index}"
            );
        }
    }
    Ok(())
}
