//! The processes of children on this machine. Each is a sub worker of a small worker of our own,
//! running one long task, so it is started, watched, replaced and ended like any other child.

use std::sync::Arc;
use std::time::Duration;

use super::mapping::SharedMapping;
use super::rings::{RingLink, RingPair};
use super::tree::Subtree;
use super::{ChildConfig, Shared, ToCoordinator, serve};
use crate::engine::Worker;
use crate::error::error;
use crate::{CallableId, Config, OnComplete, Result, Task, TaskId, WorkerType};

pub(super) struct LocalLauncher {
    worker: Worker,
    callable: CallableId,
    shared: Arc<Shared>,
    /// The latest task of each child but the first.
    tasks: Vec<Option<TaskId>>,
}

impl LocalLauncher {
    /// Starts `children`, which are all but the first.
    pub(super) fn start(
        child_config: &ChildConfig,
        shared: &Arc<Shared>,
        children: Vec<(Subtree, SharedMapping)>,
    ) -> Result<(Self, RingLink)> {
        let (count, pairs) = (children.len(), RingPair::allocate(children.len())?);
        let link = RingLink::to_children(&pairs);
        let Config { grace, init_timeout, .. } = child_config.config;
        let worker = Worker::new(Config {
            num_sub_workers: count as u32,
            staging_bytes: Some(1),
            grace,
            init_timeout,
            ..Config::internal(1)
        })?;
        // SAFETY: whoever set the hooks vouched for them.
        unsafe { worker.set_fork_hooks(child_config.registrations.fork_hooks()) }?;
        let (child_config, waiters) = (child_config.clone(), shared.inbox.waiters.clone());
        let callable = worker.registry.register("host", move |call| {
            let ((subtree, mapping), pair) =
                (&children[call.worker_index as usize], &pairs[call.worker_index as usize]);
            if call.params() != [0] {
                // SAFETY: the process that used it is dead, and so are its children.
                unsafe { mapping.wipe() };
            }
            serve::as_process(
                &child_config,
                *subtree,
                mapping.clone(),
                pair.clone(),
                waiters.clone(),
            )
            .map_err(|why| why.to_string())
        })?;
        worker.init()?;
        let mut launcher =
            Self { worker, callable, shared: shared.clone(), tasks: vec![None; count] };
        (1..=count).try_for_each(|child| launcher.launch(child))?;
        Ok((launcher, link))
    }

    /// Starts the task that serves as `child`, in a new process if the last has died. If the task
    /// fails, the coordinator gets a [`ToCoordinator::Lost`].
    pub(super) fn launch(&mut self, child: usize) -> Result<()> {
        let (shared, latest) = (self.shared.clone(), &mut self.tasks[child - 1]);
        let on_end = move |_, outcome: Result<(), &crate::Error>| {
            let Err(why) = outcome else { return };
            let place = format!("{} {}", WorkerType::Sub, child - 1);
            let how = why.message().split_once(&place).map_or(" was killed", |(_, how)| how);
            shared.inbox.put(ToCoordinator::Lost(child, error!(WorkerDied, "{how}")));
        };
        latest.inspect(|&id| _ = self.worker.forgive(id));
        let task = Task {
            worker_type: WorkerType::Sub,
            callable: self.callable,
            params: &[latest.is_some().into()],
            worker_index: Some(child as u32 - 1),
            on_complete: Some(OnComplete::new(on_end)),
            ..Task::default()
        };
        // SAFETY: the task has no arguments.
        *latest = Some(unsafe { self.worker.submitter.submit(task) }?);
        self.worker.executors.caller_sleeps();
        Ok(())
    }

    pub(super) fn kill(&self, child: usize) {
        self.tasks[child - 1].inspect(|&id| _ = self.worker.completion.cancel(id));
    }

    /// Waits up to `limit` for the children, which have been told to stop, and then kills them.
    pub(super) fn finish(self, limit: Duration) {
        let _ = self.worker.waits.drain(Some(limit));
        let _ = self.worker.completion.cancel_all();
    }
}
