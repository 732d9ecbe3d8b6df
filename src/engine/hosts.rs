//! A worker of level 4 or above keeps the graph, and hands its tasks to [`Hosts`]. This is the
//! engine's side of that seam.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::completion_batch::CompletionBatch;
use super::frame::Context;
use super::goal::Goal;
use super::registry::Callable;
use super::task::{CheckedTask, Task, check_options};
use super::{Engine, Registrations};
use crate::builtin::Builtin;
use crate::clock::NEVER;
use crate::error::{ensure, error};
use crate::exec::threads::Topic;
use crate::graph::{Flag, Guard, Hold, Kind, Options, Spec, Table};
use crate::trace::Excerpt;
use crate::{Result, TaskId, WorkerType, os};

/// What the caller does with a buffer between tasks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Residence {
    /// It may read and write it. A wait brings it home, and drops the copies on other hosts.
    #[default]
    Home = 0,
    /// It only reads it. A wait brings it home, and the copies stay.
    Constant = 1,
    /// It leaves it to the tasks. A wait moves nothing.
    Resident = 2,
}

/// cbindgen:ignore
impl Residence {
    /// By discriminant.
    pub(crate) const ALL: [Self; 3] = [Self::Home, Self::Constant, Self::Resident];
}

/// What one host has done.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct HostInfo {
    /// The name of its machine.
    pub name: String,
    /// Its process there.
    pub pid: i32,
    /// The tasks that have run on it, but for those nested in a task that ran there.
    pub tasks: u64,
    /// Its workers that are running a task now.
    pub running: u64,
    /// Processes started in the place of others.
    pub respawned: u64,
    /// The bytes of buffers that it has sent to other hosts.
    pub bytes_sent: u64,
    /// Those that it has received.
    pub bytes_received: u64,
    /// The memory that it gives to copies now.
    pub copy_bytes: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Question {
    Info,
    Trace,
    Idle,
}

/// The answers of some hosts.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Findings {
    /// With each one's number among all.
    pub(crate) hosts: Vec<(u32, HostInfo)>,
    pub(crate) traces: Vec<Excerpt>,
    pub(crate) idle: Vec<IdleWorkers>,
}

/// The workers of one host that could start a task at once.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct IdleWorkers {
    pub(crate) by_type: [u32; 4],
    /// Whether they may have tasks whose data is on its way.
    pub(crate) is_receiving: bool,
}

/// Runs once, on the hosts' thread.
pub(crate) type Then<T> = Box<dyn FnOnce(Result<T>) + Send>;

pub(crate) enum Note {
    /// The last hold on a node whose turn has come. It may have a fault. An event or a release is
    /// one that uses bytes in the caller's memory.
    Ready(Hold),
    /// A new task, and those that it waits for.
    Coming(u64, SmallVec<[u64; 4]>),
    /// These have been given a fault.
    Interrupted(Vec<u64>),
    /// The worker above wants these back, as for [`Engine::withdraw`].
    Withdraw(Vec<TaskId>),
    /// The last hold on a node, to be ended again once the caller's buffers are current.
    Conclude(Hold),
    /// Makes the caller's buffers current.
    WriteBack(Then<()>),
    Reside(Range<usize>, Residence),
    Survey(Question, Then<Findings>),
    StartTrace(Option<usize>),
    /// From now on, a task of the worker above that is sure never to start, and has yet to end, is
    /// given to this, and its callback is left to its end.
    Above(Box<dyn Fn(u64) + Send>),
}

/// The workers of the level below.
pub(crate) trait Hosts: Send + Sync {
    /// Returns when all are ready. On another rank than the first it serves, and gives an error.
    fn start(&self, engine: &Arc<Engine>, registrations: Registrations) -> Result<()>;

    /// Ends them, if they are started.
    fn stop(&self);

    fn is_started(&self) -> bool;

    /// The number of hosts, and for each type the fewest workers on a host that has any. An error
    /// if no task can run any more.
    fn size(&self) -> Result<(u32, [u32; 4])>;

    fn workers_by_host(&self) -> &[[u32; 4]];

    /// Whether hosts work on copies of the caller's buffers.
    fn has_copies(&self) -> bool;

    /// How many tasks need a staged copy at once to keep the hosts busy; 0 if they use none.
    fn staged_at_once(&self) -> usize;

    /// Whether the caller's buffers are current, as far as tasks have ended.
    fn is_written_back(&self) -> bool;

    /// The child worker that is in this process.
    fn first(&self) -> Option<Arc<Engine>>;

    fn tell(&self, note: Note);
}

struct Reply<'a, T>(&'a OnceLock<T>);

impl<T> Goal for Reply<'_, T> {
    fn is_reached(&mut self) -> bool {
        self.0.get().is_some()
    }

    fn topic(&self) -> Topic {
        Topic::Hosts
    }
}

impl Engine {
    pub(crate) fn tell_hosts(&self, note: Note) {
        self.hosts.as_ref().expect("only a worker with hosts has notes").tell(note);
    }

    pub(crate) fn has_hosts(&self) -> bool {
        self.hosts.is_some()
    }

    #[inline]
    pub(crate) fn has_copies(&self) -> bool {
        self.hosts.as_ref().is_some_and(|hosts| hosts.has_copies())
    }

    /// Checks a task for a worker with hosts.
    #[inline(never)]
    pub(super) fn plan_hosted(
        &self,
        callable: &Callable,
        task: &Task<'_>,
        is_foreign: bool,
    ) -> Result<CheckedTask> {
        let hosts = self.hosts.as_ref().expect("the caller has looked");
        let ((count, workers), id) = (hosts.size()?, task.callable.0 as u32);
        match Builtin::of(id) {
            None if !callable.is_inherited.load(Relaxed) => {
                return Err(self.not_inherited(task.callable, &callable.name));
            }
            None | Some(Builtin::Collective) => {}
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
            Some(host) => {
                check_options(task, &options, hosts.workers_by_host()[host as usize][kind] as usize)
                    .map_err(|why| why.within(format_args!("on host {host}")))?
            }
            None => check_options(task, &options, workers[kind] as usize)?,
        }
        let mut checked = CheckedTask::new(Kind::Hosted, id, options);
        if is_foreign && hosts.staged_at_once() != 0 {
            self.staging.check(&task.args)?;
            checked.spec.set(Spec::STAGED, true);
        }
        Ok(checked)
    }

    /// Whether the caller is about to hear of the end of `node`, and its buffers may be stale.
    #[inline]
    pub(super) fn must_write_back(&self, node: &Guard<'_>) -> bool {
        self.hosts.as_ref().is_some_and(|hosts| {
            let options = node.node().options();
            (node.callback.is_some() || options.notify)
                && !options.is_relayed
                && !node.state().has(Flag::WrittenBack)
                && !hosts.is_written_back()
        })
    }

    /// Makes the caller's buffers current. False if that is not done by `deadline`, or if this
    /// thread is in a callback, which cannot wait for it.
    #[inline]
    pub(super) fn write_back(&self, deadline: u64) -> Result<bool> {
        if self.hosts.as_ref().is_none_or(|hosts| hosts.is_written_back()) {
            return Ok(true);
        }
        if matches!(self.context(), Context::Callback(_)) {
            return Ok(false);
        }
        Ok(self.ask_hosts(deadline, Note::WriteBack)?.is_some())
    }

    #[inline(never)]
    fn ask_hosts<T: Clone + Send + Sync + 'static>(
        &self,
        deadline: u64,
        note: impl FnOnce(Then<T>) -> Note,
    ) -> Result<Option<T>> {
        let reply = Arc::new(OnceLock::new());
        let (theirs, engine) = (reply.clone(), self.this.clone());
        self.tell_hosts(note(Box::new(move |result| {
            let _ = theirs.set(result);
            drop(theirs);
            engine.upgrade().inspect(|engine| engine.waiters.wake(Topic::Hosts));
        })));
        self.block(self.context(), &mut Reply(&reply), deadline, false)?;
        Arc::try_unwrap(reply)
            .map_or_else(|shared| shared.get().cloned(), OnceLock::into_inner)
            .transpose()
    }

    /// The answers of all hosts.
    pub(super) fn survey(&self, question: Question) -> Result<Findings> {
        ensure!(
            !self.contexts().any(|context| matches!(context, Context::Callback(_))),
            "a completion callback cannot wait for the hosts"
        );
        Ok(self.ask_hosts(NEVER, |then| Note::Survey(question, then))?.unwrap_or_default())
    }

    /// Says what the caller does with `bytes` from `start` between tasks. It returns when they are
    /// as `residence` promises.
    pub fn set_residence(
        &self,
        start: *const u8,
        bytes: usize,
        residence: Residence,
    ) -> Result<()> {
        self.check_running()?;
        let (context, start) = (self.context(), start.addr());
        ensure!(
            !matches!(context, Context::Callback(_)),
            "a completion callback cannot set a residence"
        );
        let end = start.checked_add(bytes).filter(|_| bytes <= crate::limits::MAX_ARG_BYTES);
        let end = end.ok_or_else(|| error!(InvalidArgument, "`bytes` overflows: it is {bytes}"))?;
        ensure!(start != 0 || bytes == 0, "`ptr` is NULL");
        if bytes != 0 && self.has_copies() {
            self.tell_hosts(Note::Reside(start..end, residence));
            self.ask_hosts(NEVER, Note::WriteBack)?;
        }
        Ok(())
    }

    /// The number of hosts; 1 below level 4.
    pub fn num_hosts(&self) -> Result<u32> {
        self.check_running()?;
        self.hosts.as_ref().map_or(Ok(1), |hosts| Ok(hosts.size()?.0))
    }

    /// What each host has done. One that is being replaced has no name and no process.
    pub fn host_info(&self) -> Result<Vec<HostInfo>> {
        let mut all = vec![HostInfo::default(); self.num_hosts()? as usize];
        if self.hosts.is_none() {
            let counters = self.own_counters();
            return Ok(vec![HostInfo {
                tasks: counters.succeeded + counters.failed,
                ..self.own_info()
            }]);
        }
        for (host, info) in self.survey(Question::Info)?.hosts {
            if let Some(entry) = all.get_mut(host.wrapping_sub(self.first_host) as usize) {
                *entry = info;
            }
        }
        Ok(all)
    }

    pub(crate) fn workers_by_host(&self) -> Vec<[u32; 4]> {
        match &self.hosts {
            Some(hosts) => hosts.workers_by_host().to_vec(),
            None => self.size().into_iter().map(|(_, own)| own).collect(),
        }
    }

    /// What a host's own worker knows of it.
    pub(crate) fn own_info(&self) -> HostInfo {
        let super::inspect::Counters { running, respawned, .. } = self.own_counters();
        let (name, pid) = (os::host_name(), std::process::id() as i32);
        HostInfo { name, pid, running, respawned, ..HostInfo::default() }
    }

    pub(crate) fn table(&self) -> &Table {
        &self.table
    }

    pub(crate) fn has_failed(&self, id: u64) -> bool {
        self.failures.get(&self.table, id).is_some()
    }

    /// The id by which the hosts know `callable`.
    pub(crate) fn known_as(&self, callable: u32) -> u32 {
        self.callables.get(callable as usize).map_or(callable, |it| it.known_as.load(Relaxed))
    }

    /// Ends the nodes that have run or never will, in this order, and lets go of other `holds`.
    pub(crate) fn take_from_hosts(
        &self,
        ended: impl Iterator<Item = Hold>,
        holds: impl Iterator<Item = Hold>,
    ) {
        let mut batch = CompletionBatch::new(self, None);
        batch.ended.extend(ended);
        batch.flush();
        holds.for_each(|hold| batch.advance(hold));
        batch.flush();
    }
}
