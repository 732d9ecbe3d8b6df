//! Capture and replay: the engine's side of [`crate::replay`].
//!
//! [`Captures`] records a thread's tasks, and makes a [`Graph`] of them. [`Graph::launch`] submits a
//! launch, which is one node. When its turn comes, [`Launches`] takes an instance of the graph and
//! makes its slots live, nested in the launch (`running.rs`). It also makes instances and gives up
//! those that lie idle (`instances.rs`), and has a shortcut for very short tasks (`inline.rs`).

mod capture;
mod inline;
mod instances;
mod launch;
mod running;

use std::sync::{Arc, Weak};

pub(super) use self::capture::Captures;
use self::inline::InlineReplays;
pub(super) use self::inline::replay_inline;
use self::instances::WatchedGraphs;
use self::launch::Variant;
use super::Engine;
use super::completion::{Completion, CompletionBatch};
use super::executors::Executors;
use super::task_graph::TaskGraph;
use crate::graph::Guard;
use crate::memory::{Arena, Buffer, Results, TaskResult};
use crate::replay::{Bindings, Concurrency, Instance, InstancePool, Plan};
use crate::sync::Mutex;

/// The part of the engine that runs launches. What it makes ready or ends goes into a batch.
pub(crate) struct Launches {
    pub(super) graph: Arc<TaskGraph>,
    pub(super) executors: Arc<Executors>,
    pub(super) arena: Arc<Arena>,
    pub(super) results: Arc<Results>,
    pub(super) watched: Mutex<WatchedGraphs>,
    pub(super) inline_replays: Mutex<InlineReplays>,
}

impl Launches {
    /// Does what is due at `now`. Returns the time of the next call.
    pub(super) fn supervise(&self, now: u64, batch: &mut CompletionBatch<'_>) -> u64 {
        self.supervise_inline_replays(now, batch).min(self.tick_pools(now, batch))
    }
}

/// A plan with its instances. The [`Graph`] and its unfinished launches share it.
struct Executable {
    plan: Arc<Plan>,
    pool: InstancePool,
    /// It is higher in a graph that was captured later.
    serial: u64,
}

impl Executable {
    fn is_reentrant(&self) -> bool {
        !matches!(self.pool.concurrency, Concurrency::InTurn)
    }
}

/// The arena buffers that a graph keeps allocated, until this is dropped. A launch from outside any
/// task needs no claim on them: they are in its footprint, so their release follows it. A nested
/// launch is unknown to the root domain, and so shares this.
struct KeptBuffers {
    /// The caller's.
    used: Vec<Buffer>,
    /// Those that the graph has allocated itself.
    own: Vec<Buffer>,
    /// That of the graph's engine. A launch on a host ends in another.
    completion: Weak<Completion>,
}

/// The attachment of a launch's node.
struct Launch {
    graph: Arc<Executable>,
    bindings: Bindings,
    /// Whether it is nested in another launch of the same graph.
    is_recursive: bool,
    result: Option<TaskResult>,
    /// If it is nested.
    buffers: Option<Arc<KeptBuffers>>,
    /// From its start on.
    instance: Option<Box<Instance>>,
}

impl Launch {
    fn of<'a>(node: &'a mut Guard<'_>) -> Option<&'a mut Self> {
        node.attachment.as_mut()?.downcast_mut()
    }
}

/// Captured tasks that can be launched many times.
pub struct Graph {
    engine: Weak<Engine>,
    /// `None` only while it is being made or dropped.
    executable: Option<Arc<Executable>>,
    buffers: Arc<KeptBuffers>,
    /// The graphs that run its unusual launches. The most recently used is last.
    variants: Mutex<Vec<(Variant, Arc<Graph>)>>,
}

impl Graph {
    fn executable(&self) -> &Arc<Executable> {
        self.executable.as_ref().expect("the graph is whole")
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let engine = self.engine.upgrade().filter(|engine| engine.life.check_usable().is_ok());
        let Some(engine) = engine else { return };
        self.executable.take().into_iter().for_each(|it| it.let_go(&engine.completion));
    }
}
