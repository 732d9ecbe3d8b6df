//! The checks that a node has to pass, and the choice of its executor.

use std::sync::atomic::Ordering::Relaxed;

use super::Submitter;
use super::loops::check_reductions;
use crate::builtin::Builtin;
use crate::call::Arg;
use crate::engine::registry::{Callable, CallableId};
use crate::engine::task::{Args, CheckedTask, Task};
use crate::error::{ensure, error};
use crate::graph::loops::Loop;
use crate::graph::tile::{Dim, Tile};
use crate::graph::{Kind, Options, Spec, check_retries};
use crate::limits::{
    MAX_AFTER, MAX_ARG_BYTES, MAX_ARGS, MAX_DIMS, MAX_PARAMS_BYTES, MAX_RETRIES, MAX_ROWS,
};
use crate::{Error, Result, WorkerType};

#[cold]
fn bad_argument(index: usize, problem: std::fmt::Arguments<'_>) -> Error {
    error!(InvalidArgument, "argument {index} {problem}")
}

/// Checks the shape of a box. Gives the bytes from its first to its last, unless that overflows.
#[inline(never)]
fn check_box(index: usize, arg: &Arg) -> Result<Option<usize>> {
    let refuse = |problem: std::fmt::Arguments<'_>| Err(bad_argument(index, problem));
    if arg.rows | arg.stride != 0 {
        return refuse(format_args!("has DIST_ARG_BOX, so its `rows` and `stride` must be 0"));
    }
    if arg.shape.is_null() || !arg.shape.is_aligned() {
        return refuse(format_args!("has DIST_ARG_BOX, but its `shape` is NULL or misaligned"));
    }
    // SAFETY: whoever submits lends the shape for the call.
    let (shape, span) = unsafe { (&*arg.shape, arg.span()) };
    if shape.num_dims > MAX_DIMS {
        return refuse(format_args!("has {} dimensions; the limit is {MAX_DIMS}", shape.num_dims));
    }
    let dims = shape.dims().map(|(count, stride)| Dim { count, stride });
    if span.is_some_and(|span| span != 0)
        && let Err(Dim { count, stride }) = Tile::of_dims(0, arg.bytes, dims)
    {
        return refuse(format_args!(
            "is no box: its {count} elements at a stride of {stride} interleave with those at \
             shorter strides"
        ));
    }
    Ok(span)
}

/// What a task's arguments may have, which depends on the steps that it has been through.
#[derive(Clone, Copy)]
struct Allowed {
    flags: u32,
    updates: bool,
    devices: bool,
    new_buffers: bool,
}

/// Checks any argument. Gives the address after its last byte, unless it has no byte or no address.
#[inline(never)]
fn check_argument(index: usize, arg: &Arg, allowed: Allowed) -> Result<Option<usize>> {
    macro_rules! require {
        ($holds:expr, $($text:tt)+) => {
            if !$holds {
                return Err(bad_argument(index, format_args!($($text)+)));
            }
        };
    }
    let Arg { bytes, rows, stride, access, flags, .. } = *arg;
    require!(
        !arg.is_update() || allowed.updates,
        "has `access` {access}, which is no DistAccess that an event, a launch, a collective or a \
         payload can have"
    );
    require!(
        flags & Arg::DEVICE == 0 || allowed.devices,
        "has DIST_ARG_DEVICE, which only a chip task of a registered function may have"
    );
    require!(flags & !allowed.flags == 0, "has `flags` {flags:#x}, with an unknown bit");
    let span = match rows {
        _ if arg.is_box() => check_box(index, arg)?,
        _ if rows <= 1 || bytes == 0 => Some(bytes),
        _ => {
            require!(rows <= MAX_ROWS, "has {rows} `rows`; the limit is {MAX_ROWS}");
            require!(
                stride >= bytes,
                "has a `stride` of {stride}, less than its {bytes} bytes a row"
            );
            (rows - 1).checked_mul(stride).and_then(|it| it.checked_add(bytes))
        }
    };
    if span == Some(0) {
        return Ok(None);
    }
    let end = span.and_then(|span| end_of(arg, span));
    require!(
        end.is_some(),
        "overflows: its size is over the limit of {MAX_ARG_BYTES} bytes or wraps around"
    );
    if arg.ptr.is_null() {
        require!(!arg.reads(), "is NULL, which only DIST_OUT may be");
        require!(allowed.new_buffers, "asks for a new buffer but cannot be written to");
        return Ok(None);
    }
    Ok(end)
}

/// The address that is `span` bytes past `arg`, unless that is too far.
#[inline(always)]
fn end_of(arg: &Arg, span: usize) -> Option<usize> {
    arg.ptr.addr().checked_add(span).filter(|_| span <= MAX_ARG_BYTES)
}

#[cold]
fn too_large(args: usize, params: usize, after: usize) -> Error {
    if args > MAX_ARGS {
        error!(InvalidArgument, "the task has {args} arguments; the limit is {MAX_ARGS}")
    } else if params > MAX_PARAMS_BYTES {
        error!(
            InvalidArgument,
            "the task has {params} parameter bytes; the limit is {MAX_PARAMS_BYTES}"
        )
    } else {
        error!(InvalidArgument, "`after` has {after} ids; the limit is {MAX_AFTER}")
    }
}

impl Submitter {
    /// Checks what events and launches have in common with tasks. True if an argument stands for
    /// data outside the arena.
    #[inline(always)]
    pub(super) fn check_sizes(&self, task: &Task<'_>) -> Result<bool> {
        let (args, params, after) = (task.args.len(), task.params.len(), task.after.len());
        if args > MAX_ARGS || params > MAX_PARAMS_BYTES || after > MAX_AFTER {
            return Err(too_large(args, params, after));
        }
        let allowed = Allowed {
            flags: Arg::NO_COPY
                | Arg::BOX
                | Arg::DEVICE
                | if task.has_cells { Arg::RESULT | Arg::OUTPUT } else { 0 }
                // The worker above sends the chunks of its loops.
                | if task.is_loop || task.is_relayed { Arg::LOOP } else { 0 },
            updates: task.has_updates,
            devices: task.may_use_device || task.is_relayed,
            new_buffers: matches!(task.args, Args::Mutable(_)),
        };
        let mut is_foreign = false;
        for (index, arg) in task.args.iter().enumerate() {
            let is_range =
                arg.flags == 0 && arg.rows <= 1 && !arg.is_update() && !arg.ptr.is_null();
            let end = match end_of(arg, arg.bytes) {
                Some(end) if is_range => Some(end),
                _ => check_argument(index, arg, allowed)?,
            };
            let start = arg.ptr.addr();
            if let Some(end) = end.filter(|_| arg.is_data() && !self.buffers.arena.is_shared(start))
            {
                let arena = self.buffers.arena.region().mapping_addresses();
                if start < arena.end && end > arena.start {
                    let problem = format_args!("starts outside the arena and reaches into it");
                    return Err(bad_argument(index, problem));
                }
                // A device's bytes are copied from where they are, but a host has to see them first.
                is_foreign |= arg.flags & Arg::DEVICE == 0 || self.executors.hosts.is_some();
            }
        }
        if task.has_updates {
            check_reductions(&task.args)?;
        }
        if task.is_loop {
            Loop::of(&task.args).check()?;
        }
        Ok(is_foreign)
    }

    /// Checks an event or a launch.
    pub(crate) fn check_node(&self, kind: Kind, task: &Task<'_>) -> Result<CheckedTask> {
        match kind {
            Kind::Launch => task.check_applies_to("a launch", &[]),
            _ => task.check_applies_to("an event", &[("`priority`", task.priority != 0)]),
        }?;
        check_has_no_results(task)?;
        self.check_sizes(task)?;
        Ok(CheckedTask::new(
            kind,
            Spec::NO_CALLABLE,
            Options {
                timeout: task.timeout(),
                notify: task.notify,
                is_relayed: task.is_relayed,
                ..Options::NONE
            },
        ))
    }

    /// Checks a task, and refuses one that no worker could ever run.
    pub(super) fn check_task(&self, callable: &Callable, task: &Task<'_>) -> Result<CheckedTask> {
        check_has_no_results(task)?;
        let is_orchestration = task.worker_type == WorkerType::Dist && task.is_relayed;
        match self.executors.hosts.is_some() && !is_orchestration {
            true => self.check_hosted(callable, task, self.check_sizes(task)?),
            false => self.check_local(callable, task),
        }
    }

    /// Checks a task that one of this worker's own threads or children is to run.
    #[inline(always)]
    pub(super) fn check_local(&self, callable: &Callable, task: &Task<'_>) -> Result<CheckedTask> {
        let is_foreign = self.check_sizes(task)?;
        let (kind, workers) = match task.worker_type {
            WorkerType::Dist if task.is_relayed => {
                (Kind::Orchestration, self.executors.threads.len())
            }
            WorkerType::Thread => (Kind::Thread, self.executors.threads.len()),
            WorkerType::Sub => (Kind::Sub, self.executors.children[Kind::Sub as usize]),
            WorkerType::Chip if self.config.level == 2 => (Kind::LocalChip, 1),
            WorkerType::Chip => (Kind::Chip, self.executors.children[Kind::Chip as usize]),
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
        // A plain thread task may be queued before `Submitter::check_inputs` could cancel it.
        let is_unusual =
            kind == Kind::Orchestration || kind == Kind::Thread && !task.inputs.is_empty();
        checked.spec.traits |= if is_unusual { Spec::OPTIONS } else { 0 };
        if checked.spec.has(Spec::OPTIONS) || workers == 0 {
            check_options(task.worker_type, &task.args, options, workers)?;
            if kind == Kind::Thread && options.group_size > 1 && options.pin.is_some() {
                self.executors.threads.has_pinned_gangs.store(true, Relaxed);
            }
        }
        if kind.pool().is_some() {
            if !callable.is_inherited.load(Relaxed) {
                return Err(self.registry.not_inherited(task.callable, &callable.name));
            }
            if is_foreign {
                self.executors.staging.check(&task.args)?;
                checked.spec.set(Spec::STAGED, true);
            }
        }
        Ok(checked)
    }

    /// Checks a task that the worker above has captured, for a launch by a task on this one.
    pub(crate) fn check_on_host(
        &self,
        (spec, options): (Spec, Options),
        args: &[Arg],
    ) -> Result<(Spec, Options)> {
        let task = Task {
            worker_type: options.target,
            callable: CallableId(spec.callable as i32),
            args: Args::Shared(args),
            group_size: options.group_size,
            worker_index: options.pin,
            host: options.host.map(u32::from),
            split_args: options.split_args,
            has_cells: true,
            may_use_device: true,
            has_updates: options.is_in_set,
            is_loop: options.is_loop,
            ..Task::default()
        };
        let callable = self.registry.callable_of_node(spec.callable).expect("it was registered");
        let checked = self.check_device_task(callable, &task)?;
        let Options { pin, target, host, gate, .. } = checked.options;
        let options = Options { pin, target, host, gate, is_relayed: false, ..options };
        Ok((CheckedTask::new(checked.spec.kind, spec.callable, options).spec, options))
    }

    /// Checks a task for a worker with hosts.
    #[inline(never)]
    pub(super) fn check_hosted(
        &self,
        callable: &Callable,
        task: &Task<'_>,
        is_foreign: bool,
    ) -> Result<CheckedTask> {
        let hosts = self.executors.hosts.as_ref().expect("the caller has looked");
        let ((count, workers), id) = (hosts.size()?, task.callable.0 as u32);
        match Builtin::of(id) {
            None if !callable.is_inherited.load(Relaxed) => {
                return Err(self.registry.not_inherited(task.callable, &callable.name));
            }
            None | Some(Builtin::Collective | Builtin::Combine) => {}
            Some(_) => {
                return Err(error!(
                    Unsupported,
                    "a PTO payload needs a worker of level 2 or 3: submit it from a DIST_WORKER_DIST task"
                ));
            }
        }
        // The workers of different hosts are different workers, so a pin needs a host.
        let host = task.host.or(task.worker_index.map(|_| 0));
        if let Some(host) = host {
            ensure!(host < count, "`host` is {host}, but the worker has {count} hosts");
        }
        ensure!(
            task.worker_type != WorkerType::Dist
                || task.group_size <= 1 && task.worker_index.is_none(),
            "a DIST_WORKER_DIST task cannot be a group or have a `worker_index`; set its `host`"
        );
        let options = Options {
            target: task.worker_type,
            host: host.map(|host| host as u16),
            is_relayed: task.is_relayed || task.leaves_data,
            ..task.options()
        };
        let kind = task.worker_type as usize;
        match host {
            Some(host) => check_options(
                task.worker_type,
                &task.args,
                options,
                hosts.workers_by_host()[host as usize][kind] as usize,
            )
            .map_err(|why| why.within(format_args!("on host {host}")))?,
            None => check_options(task.worker_type, &task.args, options, workers[kind] as usize)?,
        }
        let mut checked = CheckedTask::new(Kind::Hosted, id, options);
        if is_foreign && hosts.staged_at_once() != 0 {
            self.executors.staging.check(&task.args)?;
            checked.spec.set(Spec::STAGED, true);
        }
        Ok(checked)
    }
}

/// Refuses results that [`Submitter::submit`] or a launch has not taken care of.
pub(super) fn check_has_no_results(task: &Task<'_>) -> Result<()> {
    ensure!(
        !task.needs_cells(),
        "only a task of a registered callable can take a result, and only that or a launch can \
         have one"
    );
    Ok(())
}

fn check_options(kind: WorkerType, args: &[Arg], options: Options, workers: usize) -> Result<()> {
    let size = options.group_size as usize;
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
    let count = args.len();
    ensure!(
        !options.split_args || count.is_multiple_of(size),
        "{count} arguments cannot be split evenly among a `group_size` of {size}"
    );
    let retries = options.max_retries;
    ensure!(retries <= MAX_RETRIES, "`max_retries` is {retries}; the limit is {MAX_RETRIES}");
    check_retries(&options, args)
}
