//! The worker of level 4 that every rank makes.

use std::ptr;

use sys::{Arg, DistCourier, DistTask, DistTaskFlags, TaskFn};

use crate::engine::Worker;
use crate::settings::Settings;

/// What the root tells each rank. Calls are counted from 1.
#[derive(Clone, Copy)]
#[repr(C, u64)]
pub(super) enum Command {
    /// It is answered once the rank's host program has come to this call.
    Enter(u64),
    /// The task's argument is the call's context.
    SetContext,
    /// The calls up to this one are over.
    Leave(u64),
}

pub(super) struct Cluster {
    pub(super) worker: Worker,
    pub(super) settings: Settings,
    /// The callables of a remote task and of a [`Command`].
    pub(super) work: i32,
    execute: i32,
    run: TaskFn,
}

impl Cluster {
    /// Joins the other ranks. On any but the root it serves until that leaves, and gives `None`.
    ///
    /// # Safety
    /// `run` runs a remote task, `courier` carries its outputs, and `execute` executes a [`Command`].
    /// None takes a `user`, and every rank gives the same.
    pub(super) unsafe fn join(
        settings: Settings,
        run: TaskFn,
        courier: DistCourier,
        execute: TaskFn,
    ) -> Option<Self> {
        let worker = Worker::new(settings.threads(), true);
        // SAFETY: by the contract.
        unsafe {
            let work = worker.register("work function", run, ptr::null());
            let execute = worker.register("circuit call", execute, ptr::null());
            worker.set_courier(&DistCourier { callable_id: work, ..courier });
            Some(Self {
                worker: worker.start("join the other ranks")?,
                settings,
                work,
                execute,
                run,
            })
        }
    }

    /// Registers `work` under another name, which traces show.
    pub(super) fn name(&self, name: &str) -> i32 {
        // SAFETY: by the contract of `join`.
        unsafe { self.worker.register(name, self.run, ptr::null()) }
    }

    /// Has every other rank execute `command`, and waits for that and for all earlier tasks. An error
    /// says why a rank could not.
    pub(super) fn broadcast(&self, command: Command, data: &[u8]) -> Result<(), String> {
        let (args, flags) = (&mut Arg::input(data), DistTaskFlags::DIST_TASK_ON_HOST as u32);
        for host in 1..self.worker.num_hosts() {
            let task = DistTask { args, num_args: 1, flags, host, ..Default::default() };
            // SAFETY: `execute` takes a command and one input, and the drain comes before they go.
            unsafe {
                self.worker.submit(&[command], DistTask { callable_id: self.execute, ..task })
            };
        }
        self.worker.drain_ranks()
    }
}
