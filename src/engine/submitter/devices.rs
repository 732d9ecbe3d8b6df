//! Tasks with arguments in device memory, and the marks that send nodes through the gate of
//! `exec/devices`.

use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::Submitter;
use super::check::check_has_no_results;
use crate::builtin::Builtin;
use crate::call::Arg;
use crate::engine::registry::{Callable, CallableId};
use crate::engine::task::{Args, CheckedTask, Task};
use crate::error::{ensure, error};
use crate::exec::devices::Opener;
use crate::graph::tile::Tile;
use crate::graph::{Gate, Kind, Spec, TaskId, check_device_aliases};
use crate::{Result, WorkerType};

/// What the parameters of a kernel task begin with.
const KERNEL_PREFIX: &[u8] = b"kernel/";

impl Task<'_> {
    /// Whether it has to go through [`Submitter::submit_to_device`].
    #[inline(always)]
    pub(super) fn may_need_device(&self) -> bool {
        self.worker_type == WorkerType::Chip
            && (self.params.starts_with(KERNEL_PREFIX)
                || self.args.iter().any(|it| it.flags & Arg::DEVICE != 0))
    }

    /// Whether a node of this task could tell where its bytes are.
    #[inline(always)]
    pub(super) fn needs_gate(&self) -> bool {
        !self.args.is_empty() || !self.after.is_empty() || self.leaves_data
    }
}

impl Submitter {
    /// Sends the node of `task` through the gate.
    pub(super) fn with_gate(&self, mut checked: CheckedTask, task: &Task<'_>) -> CheckedTask {
        // The tasks whose results it takes are in `after` too, but have nothing else for it.
        let is_input = |id: &TaskId| task.inputs.iter().any(|input| input.task() == *id);
        let options = &mut checked.options;
        options.gate = match checked.spec.kind {
            Kind::Chip | Kind::LocalChip if task.args.iter().any(Arg::is_on_device) => Gate::Device,
            _ if task.after.iter().all(is_input) => Gate::Host,
            _ => Gate::HostAfter,
        };
        (options.epoch, options.leaves_data) = (self.completion.devices.epoch(), task.leaves_data);
        options.follows_by_id = !task.after.is_empty();
        checked.spec.set(Spec::OPTIONS, true);
        checked
    }

    /// [`Submitter::submit`] for a kernel task, or one that has `DIST_ARG_DEVICE`.
    #[inline(never)]
    pub(super) fn submit_to_device(
        &self,
        callable: &Callable,
        mut task: Task<'_>,
    ) -> Result<TaskId> {
        // A stream has one outcome for many kernels, so nothing could time a single one.
        task.is_streamed &= !(callable.is_kernel() && task.timeout.is_some());
        self.submit_moved(callable, task, |task| {
            // The task itself copies one that is sparse, since its gaps would need room too.
            let is_dense = |tile: Tile| tile.end() - tile.start <= tile.area().saturating_mul(2);
            match callable.is_kernel() && self.keeps_data_of(callable, task) {
                true => self.move_to_device(task, |_, arg| Tile::of(arg).is_some_and(is_dense)),
                false => Ok(()),
            }
        })
    }

    /// Submits `task` with a copy of its arguments, which `choose` may give `DIST_ARG_DEVICE`.
    fn submit_moved(
        &self,
        callable: &Callable,
        mut task: Task<'_>,
        choose: impl FnOnce(&mut Task<'_>) -> Result<()>,
    ) -> Result<TaskId> {
        let mut args = SmallVec::<[Arg; 8]>::from_slice(&task.args);
        for (index, arg) in
            args.iter_mut().enumerate().filter(|(_, it)| it.flags & Arg::DEVICE != 0)
        {
            ensure!(
                arg.flags & Arg::NO_COPY == 0,
                "argument {index} has both DIST_ARG_DEVICE and DIST_ARG_NO_COPY"
            );
            if arg.bytes == 0 {
                arg.flags &= !Arg::DEVICE;
            }
        }
        let mut own_args = std::mem::replace(&mut task.args, Args::Shared(&[]));
        let is_mutable = matches!(own_args, Args::Mutable(_));
        let lend = |args| if is_mutable { Args::Mutable(args) } else { Args::Shared(args) };
        let mut task = Task { args: Args::Mutable(&mut args), may_use_device: true, ..task };
        choose(&mut task)?;
        let Args::Mutable(moved) = std::mem::replace(&mut task.args, Args::Shared(&[])) else {
            unreachable!("it was made so above")
        };
        task.args = lend(moved);
        let id = self.submit_checked(self.check_device_task(callable, &task)?, task)?;
        if let Args::Mutable(own_args) = &mut own_args {
            let pairs = own_args.iter_mut().zip(&args);
            pairs.filter(|(own, _)| own.asks_for_buffer()).for_each(|(own, new)| own.ptr = new.ptr);
        }
        Ok(id)
    }

    pub(super) fn check_device_task(
        &self,
        callable: &Callable,
        task: &Task<'_>,
    ) -> Result<CheckedTask> {
        let checked = self.check_task(callable, task)?;
        if !task.args.iter().any(Arg::is_on_device) {
            return Ok(checked);
        }
        check_device_aliases(&checked.options, &task.args)?;
        if checked.spec.kind != Kind::Hosted {
            let devices = &self.completion.devices;
            devices.opener().get().ok_or_else(|| {
                error!(
                    InvalidArgument,
                    "an argument has DIST_ARG_DEVICE, but the worker has no hooks for device memory; \
                     call `dist_worker_set_device_memory` before init"
                )
            })?;
            devices.activate()?;
            return Ok(self.with_gate(checked, task));
        }
        Ok(checked)
    }

    /// Whether the device memory of the worker is that of the runtime of this kernel task. The first
    /// such task decides that, unless the worker was given hooks.
    fn keeps_data_of(&self, callable: &Callable, task: &Task<'_>) -> bool {
        let can_run = task.worker_type == WorkerType::Chip
            && (self.config.level == 2
                || self.config.level == 3 && callable.is_inherited.load(Relaxed));
        let Some((prefix, key)) = memory_params(task.params).filter(|_| can_run) else {
            return false;
        };
        let opener = self.completion.devices.opener().get_or_init(|| Opener {
            callable: callable.known_as.load(Relaxed),
            function: callable.function,
            params: [prefix, key].concat().into(),
            is_explicit: false,
        });
        opener.params.strip_prefix(prefix) == Some(key)
    }

    /// [`Submitter::submit_builtin`] for PTO callables. If their chips can use the devices' memory, the
    /// `tensors` among the arguments stay there and are not staged. The user has to ask for that, as
    /// a PyPTO program may order its tasks by tokens, and read tensors that it has not declared.
    ///
    /// # Safety
    /// As there.
    pub(crate) unsafe fn submit_pto(&self, task: Task<'_>, tensors: &[usize]) -> Result<TaskId> {
        let opener = self.completion.devices.opener().get();
        if tensors.is_empty()
            || self.config.level != 3
            || !self.config.chip_platform().is_cpu()
            || !opener.is_some_and(|it| it.is_explicit && opens_cpu_device(&it.params))
        {
            // SAFETY: by the contract.
            return unsafe { self.submit_builtin(Builtin::Job, task) };
        }
        self.life.check_running()?;
        let (id, mut task) = (Builtin::Job.id(), task);
        let callable = self.registry.callable_of_node(id).expect("the registry has them all");
        task.callable = CallableId(id as i32);
        self.submit_moved(callable, task, |task| {
            self.move_to_device(task, |index, _| tensors.contains(&index))
        })
    }

    /// Gives `DIST_ARG_DEVICE` to the arguments that are `wanted`, or to none if they alias in a way
    /// that the flag does not allow.
    fn move_to_device(
        &self,
        task: &mut Task<'_>,
        wanted: impl Fn(usize, &Arg) -> bool,
    ) -> Result<()> {
        check_has_no_results(task)?;
        self.check_sizes(task)?;
        let Args::Mutable(args) = &mut task.args else { return Ok(()) };
        let moved = args.iter_mut().enumerate().filter(|(at, it)| it.is_data() && wanted(*at, it));
        moved.for_each(|(_, arg)| arg.flags |= Arg::DEVICE);
        let members = task.group_size.max(1) as usize;
        if (task.split_args && !task.args.len().is_multiple_of(members)
            || check_device_aliases(&task.options(), &task.args).is_err())
            && let Args::Mutable(args) = &mut task.args
        {
            args.iter_mut().for_each(|arg| arg.flags &= !Arg::DEVICE);
        }
        Ok(())
    }
}

/// Whether an opener with these parameters gives memory that the chip's process can dereference.
fn opens_cpu_device(params: &[u8]) -> bool {
    params.strip_prefix(crate::device::hooks::OPEN).is_some_and(|key| key.starts_with(b"cpu\0"))
}

/// The two parts of the parameters with which a kernel task's function opens its device's memory.
fn memory_params(params: &[u8]) -> Option<(&[u8], &[u8])> {
    use crate::device::{hooks::OPEN, task::KernelParams};
    Some((OPEN, KernelParams::unpack(params)?.runtime_key))
}
