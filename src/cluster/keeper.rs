//! The processes of children on this machine. Each is a sub worker of a small worker of our own,
//! running one long task, so it is started, watched, replaced and ended like any other child.

use std::sync::Arc;
use std::time::Duration;

use super::estate::Estate;
use super::pipes::{Duct, Pipes};
use super::tree::Branch;
use super::{Hub, Kin, Letter, serve};
use crate::error::error;
use crate::worker::Worker;
use crate::{CallableId, Config, OnComplete, Result, Task, TaskId, WorkerType};

pub(super) struct Keeper {
    worker: Worker,
    callable: CallableId,
    hub: Arc<Hub>,
    /// The latest task of each child but the first.
    tasks: Vec<Option<TaskId>>,
}

impl Keeper {
    /// Starts `children`, which are all but the first.
    pub(super) fn start(
        kin: &Kin,
        hub: &Arc<Hub>,
        children: Vec<(Branch, Estate)>,
    ) -> Result<(Self, Pipes)> {
        let (count, ducts) = (children.len(), Duct::lay(children.len())?);
        let link = Pipes::to_children(&ducts);
        let Config { grace, init_timeout, .. } = kin.config;
        let worker = Worker::new(Config {
            num_sub_workers: count as u32,
            staging_bytes: Some(1),
            grace,
            init_timeout,
            ..Config::internal(1)
        })?;
        // SAFETY: whoever set the hooks vouched for them.
        unsafe { worker.set_fork_hooks(kin.heritage.fork_hooks()) }?;
        let (kin, bell) = (kin.clone(), hub.inbox.bell.clone());
        let callable = worker.register("host", move |call| {
            let ((branch, estate), duct) =
                (&children[call.worker_index as usize], &ducts[call.worker_index as usize]);
            if call.params() != [0] {
                // SAFETY: the process that used it is dead, and so are its children.
                unsafe { estate.wipe() };
            }
            serve::as_process(&kin, *branch, estate.clone(), duct.clone(), bell.clone())
                .map_err(|why| why.to_string())
        })?;
        worker.init()?;
        let mut keeper = Self { worker, callable, hub: hub.clone(), tasks: vec![None; count] };
        (1..=count).try_for_each(|child| keeper.launch(child))?;
        Ok((keeper, link))
    }

    /// Has `child` served, by a new process if the last has died. Its end is a [`Letter::Lost`].
    pub(super) fn launch(&mut self, child: usize) -> Result<()> {
        let (hub, latest) = (self.hub.clone(), &mut self.tasks[child - 1]);
        let on_end = move |_, outcome: std::result::Result<(), &crate::Error>| {
            let Err(why) = outcome else { return };
            let place = format!("{} {}", WorkerType::Sub, child - 1);
            let how = why.message().split_once(&place).map_or(" was killed", |(_, how)| how);
            hub.inbox.put(Letter::Lost(child, error!(WorkerDied, "{how}")));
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
        *latest = Some(unsafe { self.worker.submit(task) }?);
        self.worker.leave();
        Ok(())
    }

    pub(super) fn kill(&self, child: usize) {
        self.tasks[child - 1].inspect(|&id| _ = self.worker.cancel(id));
    }

    /// Gives the children, which have been told to stop, until `limit`.
    pub(super) fn finish(self, limit: Duration) {
        let _ = self.worker.drain(Some(limit));
        let _ = self.worker.cancel_all();
    }
}
