//! PyPTO's payloads as tasks, and the chip of a level 2 worker.

mod relay;

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use smallvec::SmallVec;

use self::relay::Relays;
use super::buffers::Buffers;
use super::completion::Completion;
use super::config::Config;
use super::context::Context;
use super::executors::Executors;
use super::lifecycle::Lifecycle;
use super::registry::CallableId;
use super::submitter::Submitter;
use super::task::{Args, CheckedTask, Task};
use super::task_graph::TaskGraph;
use super::waits::Waits;
use crate::builtin::Builtin;
use crate::chip::job::Packing;
use crate::chip::{ActivityWriter, Chip, KernelEngine};
use crate::error::{ensure, error};
use crate::graph::{Kind, Options};
use crate::limits::{MAX_LOADED_CALLABLES, MAX_WORKERS};
use crate::memory::Buffer;
use crate::sync::Mutex;
use crate::{
    Access, Arg, Call, ChipArgs, ChipCallable, ErrorKind, Payload, Result, TaskId, WorkerType, os,
};

/// The arena's copy of a PTO callable. A chip knows it by the buffer's serial number.
pub(crate) struct Stored {
    buffer: Buffer,
    bytes: usize,
    /// Where the user had it last.
    seen_at: AtomicUsize,
    /// A nested task has used it, and a `free` would not wait for that.
    is_kept: AtomicBool,
}

impl Stored {
    fn arg(&self) -> Arg {
        Arg::new(ptr::with_exposed_provenance_mut(self.buffer.address), self.bytes, Access::In)
    }

    fn holds(&self, blob: &[u8]) -> bool {
        // SAFETY: the buffer lives as long as this does, and no task writes it.
        blob == unsafe { std::slice::from_raw_parts(self.arg().ptr.cast::<u8>(), self.bytes) }
    }
}

/// A chip that is only ever used by tasks pinned to one thread.
pub(crate) struct LocalChip(Chip);

// SAFETY: the chip's pointers are to memory that it owns.
unsafe impl Send for LocalChip {}

pub(crate) struct Payloads {
    pub(super) config: Arc<Config>,
    pub(super) life: Arc<Lifecycle>,
    pub(super) graph: Arc<TaskGraph>,
    pub(super) executors: Arc<Executors>,
    pub(super) completion: Arc<Completion>,
    pub(super) buffers: Arc<Buffers>,
    pub(super) waits: Arc<Waits>,
    pub(super) submitter: Arc<Submitter>,
    /// The latest is last.
    pub(super) stored: Mutex<Vec<Arc<Stored>>>,
    pub(super) local_chip: Mutex<Option<LocalChip>>,
    pub(super) relays: Relays,
}

impl Payloads {
    /// Submits one task with a member for each payload. All of `options` applies but `callable`,
    /// and for a chip `params`. Its `args` order the task besides a chip's tensors.
    ///
    /// # Safety
    /// As for `Submitter::submit`, the tensors included. A callable's code may be run.
    pub unsafe fn submit_payloads(
        &self,
        payloads: &[Payload],
        options: Task<'_>,
    ) -> Result<TaskId> {
        self.life.check_running()?;
        let (count, size) = (payloads.len(), options.group_size);
        ensure!(
            (1..=MAX_WORKERS as usize).contains(&count),
            "there are {count} payloads; a task has 1 to {MAX_WORKERS}"
        );
        ensure!(
            size <= 1 || size as usize == count,
            "`group_size` is {size}, with {count} payloads"
        );
        let task = Task { group_size: count as u32, ..options };
        // SAFETY: by the contract.
        unsafe {
            if self.relays.serves(task.worker_type) {
                return self.submit_relayed(payloads, task);
            }
            if task.worker_type == WorkerType::Chip {
                return self.submit_to_chips(payloads, task);
            }
            let id = payloads[0].callable_id;
            let is_uniform = payloads.iter().all(|payload| payload.callable_id == id);
            ensure!(is_uniform, "the members of a group have different values of `callable_id`");
            self.submitter.submit(Task { callable: CallableId(id), ..task })
        }
    }

    unsafe fn submit_to_chips(&self, payloads: &[Payload], mut task: Task<'_>) -> Result<TaskId> {
        ensure!(!task.split_args, "the arguments of PTO callables cannot be split");
        let mut packing = Packing::default();
        packing.args.extend_from_slice(&task.args);
        let mut used = SmallVec::<[_; 4]>::new();
        let packed = payloads.iter().try_for_each(|payload| {
            self.config.chip_platform().check_launch(payload)?;
            let likely_bytes = (self.stored.lock().iter())
                .rfind(|stored| stored.seen_at.load(Relaxed) == payload.callable.addr())
                .map_or(0, |stored| stored.bytes);
            // SAFETY: the caller passes null or live pointers.
            let (callable, args) = unsafe {
                (ChipCallable::read_at(payload.callable, likely_bytes)?, chip_args(payload)?)
            };
            callable.check_runnable()?;
            let stored = self.store(callable.bytes())?;
            let copy = (stored.buffer.serial, stored.arg());
            used.push(stored);
            packing.add(payload, copy, callable.signature(), args, |at| {
                self.buffers.arena.contains(at)
            })
        });
        let (all, params) = (&mut packing.args[..], &packing.params[..]);
        let own = std::mem::replace(&mut task.args, Args::Shared(&[]));
        let args = if let Args::Mutable(_) = own { Args::Mutable(all) } else { Args::Shared(all) };
        // SAFETY: the caller keeps the tensors valid, and a copy is freed after its tasks.
        let id = packed.and_then(|()| unsafe {
            self.submitter.submit_pto(Task { args, params, ..task }, &packing.staged)
        });
        if let Args::Mutable(own) = own {
            own.copy_from_slice(&packing.args[..own.len()]);
        }
        used.into_iter().for_each(|stored| self.let_go_of(stored));
        id
    }

    /// The arena's copy of `blob`. Its bytes are compared, as its address may have been reused.
    fn store(&self, blob: &[u8]) -> Result<Arc<Stored>> {
        let mut all = self.stored.lock();
        let stored = match all.iter().rposition(|stored| stored.holds(blob)) {
            Some(index) => all.remove(index),
            None => {
                drop(all);
                let buffer =
                    self.waits.allocate(blob.len()).map_err(|why| why.within("the callable"))?;
                let (seen_at, is_kept) = Default::default();
                let stored = Stored { buffer, bytes: blob.len(), seen_at, is_kept };
                // SAFETY: the buffer is new, and that large.
                unsafe { ptr::copy(blob.as_ptr(), stored.arg().ptr.cast(), blob.len()) };
                all = self.stored.lock();
                Arc::new(stored)
            }
        };
        stored.seen_at.store(blob.as_ptr().addr(), Relaxed);
        stored.is_kept.fetch_or(self.life.context().task().is_some(), Relaxed);
        all.push(stored.clone());
        let oldest = (all.len() > MAX_LOADED_CALLABLES)
            .then(|| all.iter().position(|stored| !stored.is_kept.load(Relaxed)));
        if let Some(oldest) = oldest.flatten().map(|index| all.remove(index)) {
            drop(all);
            self.let_go_of(oldest);
        }
        Ok(stored)
    }

    fn let_go_of(&self, stored: Arc<Stored>) {
        self.buffers.free_scope(None, Arc::into_inner(stored).map(|stored| stored.buffer));
    }

    /// Runs one payload on a chip, and drains.
    ///
    /// # Safety
    /// As for `Payloads::submit_payloads`.
    pub(crate) unsafe fn run_on_chip(&self, payload: &Payload) -> Result<()> {
        let task = Task { worker_type: WorkerType::Chip, ..Task::default() };
        // SAFETY: by the contract.
        unsafe { self.submit_payloads(std::slice::from_ref(payload), task) }?;
        self.waits.drain(None)
    }

    /// Starts or stops the chip of a level 2 worker, on the thread that runs its tasks.
    pub(super) fn switch_local_chip(&self, on: bool) -> Result<()> {
        let is_on = self.local_chip.lock().is_some();
        let (builtin, limit) = match on {
            true => (Builtin::Open, self.config.init_timeout),
            false => (Builtin::Close, self.config.grace),
        };
        if on == is_on {
            Ok(())
        } else {
            self.run_local_hook(CallableId(builtin.id() as i32), limit)
        }
    }

    /// Runs a hook of a level 2 worker's chip on that chip's thread. No other task is unfinished.
    pub(super) fn run_local_hook(&self, hook: CallableId, limit: Duration) -> Result<()> {
        let checked = CheckedTask::new(
            Kind::LocalChip,
            hook.0 as u32,
            Options { pin: Some(0), ..Options::NONE },
        );
        self.graph.uncounted.fetch_add(1, Relaxed);
        let id =
            self.submitter.add_node(Context::Guest, checked, &mut Task::default(), None, |_| ())?;
        let outcome = self.waits.wait(id, Some(limit));
        self.graph.failures.forget(id.0);
        outcome.map_err(|error| match error.kind() {
            ErrorKind::NotReady => self
                .completion
                .cancel(id)
                .err()
                .unwrap_or(error!(Timeout, "its hook did not return")),
            _ => error,
        })
    }

    /// Opens the chip of a level 2 worker, runs a PTO callable on it, or closes it.
    pub(super) fn use_local_chip(&self, builtin: Builtin, call: &Call) -> Result<()> {
        // Taken out while in use, so that nothing waits for the lock behind a run.
        let chip = self.local_chip.lock().take();
        let (chip, outcome) = match (builtin, chip) {
            (Builtin::Open, _) => {
                let chip = Chip::open(
                    &self.config.chip_platform().recipe()?,
                    call.device_id,
                    ActivityWriter::default(),
                )?;
                (Some(LocalChip(chip)), Ok(()))
            }
            (Builtin::Job, Some(mut chip)) => {
                let outcome = chip.0.run(call, Some(self));
                (Some(chip), outcome)
            }
            (Builtin::Job, None) => (None, Err(error!(InvalidArgument, "the chip is in use"))),
            _ => (None, Ok(())),
        };
        *self.local_chip.lock() = chip;
        outcome
    }
}

/// # Safety
/// What is mapped of the payload's `args` stays so for `'a`.
unsafe fn chip_args<'a>(payload: &Payload) -> Result<Option<&'a ChipArgs>> {
    let args = payload.args.cast::<ChipArgs>();
    let is_mapped = || os::is_mapped(args.addr(), size_of::<ChipArgs>());
    ensure!(
        args.is_null() || args.is_aligned() && is_mapped(),
        "`args` is {args:?}, where this process has no ChipStorageTaskArgs"
    );
    // SAFETY: by the contract, and any bytes are valid.
    Ok(unsafe { args.as_ref() })
}

impl KernelEngine for Payloads {
    unsafe fn submit_kernel(&self, params: &[u8], after: &[TaskId]) -> Result<TaskId> {
        // SAFETY: it has no arguments, and the caller vouches for the parameters.
        unsafe {
            self.submitter
                .submit_builtin(Builtin::Kernel, Task { params, after, ..Task::default() })
        }
    }

    fn wait_for(&self, kernel: TaskId) -> Result<()> {
        self.waits.wait(kernel, None)
    }

    fn has_ended(&self, TaskId(id): TaskId) -> bool {
        self.graph.table.has_ended(id)
    }
}
