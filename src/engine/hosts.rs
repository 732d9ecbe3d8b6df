//! A worker of level 4 or above keeps the graph, and hands its tasks to [`Hosts`]. This file has
//! that trait and its messages; `cluster` implements it.

use std::ops::Range;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Engine, Registrations};
use crate::exec::devices::DeviceCounters;
use crate::exec::process::Symbol;
use crate::graph::Hold;
use crate::memory::directory::Residence;
use crate::trace::Excerpt;
use crate::{Result, TaskId};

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
    /// What has been copied to and from the devices of its chips.
    pub devices: DeviceCounters,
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
    /// The worker above wants these back, as for `Completion::withdraw`.
    Withdraw(Vec<TaskId>),
    /// The last hold on a node, to be ended again once the caller's buffers are current.
    Conclude(Hold),
    /// Makes the caller's buffers current.
    WriteBack(Then<()>),
    Reside(Range<usize>, Residence),
    Survey(Question, Then<Findings>),
    StartTrace(Option<usize>),
    /// The next plug-in of the topmost worker.
    Plugin(Symbol),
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
