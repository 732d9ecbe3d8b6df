//! Which stage of its life an engine is in, and so which calls it accepts.

use std::any::Any;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::{Arc, Weak};

use super::context::new_key;
use crate::error::error;
use crate::{Error, Result, os};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Created,
    Starting,
    Running,
    Closing,
    Closed,
}

pub(crate) struct Lifecycle {
    stage: AtomicU8,
    fork_generation: u32,
    /// No other engine of this process has had the same.
    pub(super) serial: u64,
    /// The engine, which the parts can keep alive but cannot use.
    pub(super) owner: Weak<dyn Any + Send + Sync>,
}

impl Lifecycle {
    pub(super) fn new(owner: Weak<dyn Any + Send + Sync>) -> Self {
        let stage = AtomicU8::new(Stage::Created as u8);
        Self { stage, fork_generation: os::fork_generation(), serial: new_key(), owner }
    }

    /// Keeps the whole engine alive. A thread that may outlive `destroy` holds this.
    pub(super) fn keep_alive(&self) -> Arc<dyn Any + Send + Sync> {
        self.owner.upgrade().expect("an engine is only reached through its `Arc`")
    }

    /// Moves from `Created` to `Starting`. False if the engine is in another stage.
    pub(super) fn begin_start(&self) -> bool {
        let (from, to) = (Stage::Created as u8, Stage::Starting as u8);
        self.stage.compare_exchange(from, to, AcqRel, Acquire).is_ok()
    }

    pub(super) fn enter(&self, stage: Stage) {
        self.stage.store(stage as u8, Release);
    }

    #[inline]
    pub(super) fn is(&self, stage: Stage) -> bool {
        self.stage.load(Acquire) == stage as u8
    }

    pub(crate) fn is_forked(&self) -> bool {
        self.fork_generation != os::fork_generation()
    }

    /// Refuses a copy of the worker in a forked process, where no thread serves it and any lock
    /// may be held.
    #[inline]
    pub(super) fn check_usable(&self) -> Result<()> {
        if self.is_forked() || self.is(Stage::Closed) { Err(self.refusal()) } else { Ok(()) }
    }

    #[inline]
    pub(super) fn check_running(&self) -> Result<()> {
        if self.is_forked() || !self.is(Stage::Running) { Err(self.refusal()) } else { Ok(()) }
    }

    #[cold]
    pub(super) fn refusal(&self) -> Error {
        if self.is_forked() {
            error!(
                InvalidArgument,
                "the worker belongs to another process; a child or a forked copy cannot use it"
            )
        } else if self.is(Stage::Closing) || self.is(Stage::Closed) {
            error!(Cancelled, "the worker is being destroyed")
        } else {
            error!(
                InvalidArgument,
                "the worker has not been started; call `dist_worker_init` first"
            )
        }
    }
}
