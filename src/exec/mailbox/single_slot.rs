//! PyPTO's mailboxes: one task at a time, and both sides poll.
//!
//! | state | stored by | then |
//! |---|---|---|
//! | `IDLE` | the parent, once it has read the answer | the parent may fill in a task |
//! | `READY` | the parent | the child runs it and writes the error |
//! | `DONE` | the child | the parent reads the error |
//! | `SHUTDOWN` | the parent | the child exits |

use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicI32, AtomicU64};
use std::time::Duration;

use crate::error::{ensure, error};
use crate::spin::Backoff;
use crate::{ChipArgs, Payload, Result, WorkerType, os};

const IDLE: i32 = 0;
const READY: i32 = 1;
const DONE: i32 = 2;
const SHUTDOWN: i32 = 3;

/// The offsets of the fields. The state is at 0 in both kinds.
const SUB_CALLABLE_ID: usize = 4;
const SUB_ERROR: usize = 24;
const CHIP_ERROR: usize = 4;
const CHIP_CALLABLE: usize = 8;
const CHIP_BLOCK_DIM: usize = 16;
const CHIP_THREADS: usize = 20;
const CHIP_PROFILING: usize = 24;
const CHIP_ARGS: usize = 64;

/// Whether the peer process still lives is checked once in this many sleeps, since that reads
/// `/proc`.
const SLEEPS_PER_CHECK: u32 = 32;

/// What a child answers.
#[derive(Clone, Copy)]
pub(crate) enum SlotReply {
    Success,
    UnknownCallable,
    Failure,
}

/// A sub worker's or a chip's mailbox, in the user's memory.
#[derive(Clone, Copy, Debug)]
pub struct SingleSlot {
    memory: *mut u8,
    worker_type: WorkerType,
    args_bytes: usize,
    peer: Option<i32>,
}

// SAFETY: the fields are atomic, or guarded by the state.
unsafe impl Send for SingleSlot {}
// SAFETY: as above.
unsafe impl Sync for SingleSlot {}

/// cbindgen:ignore
impl SingleSlot {
    const START_FAILED: i32 = 99;

    /// The mailbox at `memory`. `args_bytes` of a chip task's arguments are copied into it, by
    /// default a [`ChipArgs`]. If the process `peer` ends, so does any wait for it.
    ///
    /// # Safety
    /// The mailbox stays mapped while it is used, and one parent and one child use it.
    pub unsafe fn new(
        memory: *mut c_void,
        worker_type: WorkerType,
        args_bytes: Option<usize>,
        peer: Option<i32>,
    ) -> Result<Self> {
        let bytes = match worker_type {
            WorkerType::Chip => crate::limits::CHIP_MAILBOX_BYTES,
            WorkerType::Sub => crate::limits::SUB_MAILBOX_BYTES,
            _ => return Err(error!(InvalidArgument, "a {worker_type} has no kind of mailbox")),
        };
        ensure!(
            memory.addr().is_multiple_of(8) && os::is_mapped(memory.addr(), bytes),
            "a mailbox is {bytes} bytes, aligned to 8, but {memory:?} is not"
        );
        let args_bytes = args_bytes.unwrap_or(size_of::<ChipArgs>());
        let most = crate::limits::CHIP_MAILBOX_BYTES - CHIP_ARGS;
        ensure!(args_bytes <= most, "`args_bytes` is {args_bytes}; the limit is {most}");
        ensure!(peer.is_none_or(|pid| pid > 0), "`peer_pid` is negative");
        Ok(Self { memory: memory.cast(), worker_type, args_bytes, peer })
    }

    /// The kind of child.
    pub fn worker_type(&self) -> WorkerType {
        self.worker_type
    }

    fn is_chip(&self) -> bool {
        self.worker_type == WorkerType::Chip
    }

    fn field(&self, offset: usize) -> &AtomicI32 {
        // SAFETY: every offset here is aligned and inside the mailbox.
        unsafe { AtomicI32::from_ptr(self.memory.add(offset).cast()) }
    }

    fn callable(&self) -> &AtomicU64 {
        // SAFETY: as above.
        unsafe { AtomicU64::from_ptr(self.memory.add(CHIP_CALLABLE).cast()) }
    }

    fn error(&self) -> &AtomicI32 {
        self.field(if self.is_chip() { CHIP_ERROR } else { SUB_ERROR })
    }

    /// Waits until `look`, given the state, has an outcome.
    fn poll<T>(&self, mut look: impl FnMut(i32) -> Option<Result<T>>) -> Result<T> {
        let (mut backoff, mut sleeps, mut gone) = (Backoff::default(), 0, None);
        loop {
            // Acquire "slot": the task, or its answer.
            if let Some(outcome) = look(self.field(0).load(Acquire)) {
                return outcome;
            }
            if let Some(pid) = gone {
                return Err(error!(
                    WorkerDied,
                    "process {pid}, at the mailbox's other end, has ended"
                ));
            }
            let Some(nanos) = backoff.next() else { continue };
            std::thread::sleep(Duration::from_nanos(nanos));
            sleeps = sleeps % SLEEPS_PER_CHECK + 1;
            gone =
                self.peer.filter(|&pid| sleeps == SLEEPS_PER_CHECK && os::status::has_ended(pid));
        }
    }

    /// As the parent, waits until the child has no task.
    fn await_child(&self, mut give_up: impl FnMut() -> bool) -> Result<()> {
        self.poll(|state| match state {
            _ if self.is_chip() && self.error().load(Acquire) == Self::START_FAILED => {
                Some(Err(error!(WorkerDied, "the chip behind the mailbox could not start")))
            }
            IDLE | DONE => Some(Ok(())),
            READY => give_up().then(|| Err(error!(Cancelled, "the child has not answered"))),
            SHUTDOWN => Some(Err(error!(WorkerDied, "the mailbox has been shut down"))),
            _ => Some(Err(error!(WorkerDied, "the mailbox has the unknown state {state}"))),
        })
    }

    /// As the parent, has the child run `payload`. It stops waiting when `give_up` returns true.
    /// The argument of that says whether the child has been given the payload.
    ///
    /// # Safety
    /// The payload's `args` is null or has `args_bytes`.
    pub(crate) unsafe fn run(
        &self,
        payload: &Payload,
        mut give_up: impl FnMut(bool) -> bool,
    ) -> Result<()> {
        // It may still be busy with a task that was given up.
        self.await_child(|| give_up(false))?;
        if self.is_chip() {
            let (block_dim, threads) = payload.launch();
            self.callable().store(payload.callable.expose_provenance() as u64, Relaxed);
            self.field(CHIP_BLOCK_DIM).store(block_dim, Relaxed);
            self.field(CHIP_THREADS).store(threads, Relaxed);
            self.field(CHIP_PROFILING).store(payload.enable_profiling.into(), Relaxed);
            if !payload.args.is_null() {
                let (args, bytes) = (payload.args, self.args_bytes);
                ensure!(
                    os::is_mapped(args.addr(), bytes),
                    "`args` is {args:?}, where this process does not have {bytes} bytes"
                );
                // SAFETY: by the contract; the child does not look until the state changes.
                unsafe {
                    ptr::copy(payload.args.cast(), self.memory.add(CHIP_ARGS), self.args_bytes)
                };
            }
        } else {
            self.field(SUB_CALLABLE_ID).store(payload.callable_id, Relaxed);
        }
        // Release "slot". A `SHUTDOWN` is never overwritten.
        let _ = self
            .field(0)
            .try_update(Release, Relaxed, |state| (state != SHUTDOWN).then_some(READY));
        self.await_child(|| give_up(true))?;
        let code = self.error().load(Relaxed);
        let _ = self.field(0).compare_exchange(DONE, IDLE, Release, Relaxed);
        let id = payload.callable_id;
        match (code, self.is_chip()) {
            (0, _) => Ok(()),
            (1, true) => Err(error!(TaskFailed, "the chip behind the mailbox failed to run it")),
            (1, false) => Err(error!(TaskFailed, "the child does not know callable {id}")),
            (2, false) => Err(error!(TaskFailed, "callable {id} failed in the child")),
            _ => Err(error!(TaskFailed, "the child answered with error {code}")),
        }
    }

    /// As the parent, tells the child to exit.
    pub fn shut_down(&self) {
        self.field(0).store(SHUTDOWN, Release);
    }

    /// As a chip, says that it could not start.
    pub(crate) fn refuse(&self) {
        self.error().store(Self::START_FAILED, Release);
    }

    /// As the child, gives each task to `run` until the parent says to exit.
    pub(crate) fn serve(&self, mut run: impl FnMut(&Payload) -> SlotReply) -> Result<()> {
        while self.poll(|state| matches!(state, READY | SHUTDOWN).then_some(Ok(state)))? == READY {
            let read = |offset| self.field(offset).load(Relaxed);
            let payload = match self.is_chip() {
                true => Payload {
                    callable: ptr::with_exposed_provenance(self.callable().load(Relaxed) as usize),
                    args: self.memory.wrapping_add(CHIP_ARGS).cast(),
                    block_dim: read(CHIP_BLOCK_DIM),
                    aicpu_thread_num: read(CHIP_THREADS),
                    enable_profiling: read(CHIP_PROFILING) != 0,
                    ..Payload::default()
                },
                false => Payload { callable_id: read(SUB_CALLABLE_ID), ..Payload::default() },
            };
            let code = match run(&payload) {
                SlotReply::Success => 0,
                SlotReply::Failure if !self.is_chip() => 2,
                SlotReply::Failure | SlotReply::UnknownCallable => 1,
            };
            self.error().store(code, Relaxed);
            // Release "slot". A `SHUTDOWN` is never overwritten.
            let _ = self.field(0).compare_exchange(READY, DONE, Release, Relaxed);
        }
        Ok(())
    }
}
