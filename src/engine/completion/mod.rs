//! Moving nodes on: from ready to their executors, and from their end to their successors.

mod batch;
mod cancel;
mod chunks;
mod conclude;
mod copies;
mod devices;
mod events;
mod frees;
mod queue;
mod timers;
mod turns;
mod withdraw;

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

pub(super) use self::batch::CompletionBatch;
pub(super) use self::cancel::{WaitSites, cancelled};
pub(super) use self::devices::new_devices;
pub(super) use self::events::Reach;
use self::queue::CompletionQueue;
pub(super) use self::timers::Timers;
pub(crate) use self::withdraw::taken_back;
use super::context::ThreadContext;
use super::executors::{ExecutorId, Executors, on_executor};
use super::lifecycle::Lifecycle;
use super::registry::Registry;
use super::replay::Launches;
use super::task_graph::TaskGraph;
use crate::Error;
use crate::exec::devices::Devices;
use crate::exec::pool::{COLLECT_BATCH, Collector};
use crate::exec::threads::Topic;
use crate::graph::tile::Tile;
use crate::graph::{Failure, Fault, Hold, InternalNodes, Label, Node, TaskId};
use crate::memory::Arena;
use crate::sync::Mutex;
use crate::trace::TraceWriter;

/// The most batches that one collection takes from an executor, so that children which keep
/// answering cannot keep the collector there.
const MOST_BATCHES: usize = 64;

pub(super) type FailureHook = dyn Fn(TaskId, &Error, &[u8]) + Send + Sync;

pub(crate) struct Completion {
    pub(super) life: Arc<Lifecycle>,
    pub(super) registry: Arc<Registry>,
    pub(super) graph: Arc<TaskGraph>,
    pub(super) executors: Arc<Executors>,
    /// The gate that nodes pass once tasks have arguments on the chips' devices.
    pub(super) devices: Arc<Devices>,
    pub(super) arena: Arc<Arena>,
    pub(super) timers: Timers,
    pub(super) queue: CompletionQueue,
    pub(super) failure_hook: Mutex<Option<Arc<FailureHook>>>,
    pub(super) launches: Launches,
    /// The trace writer of the threads that have no permit.
    pub(super) trace_writer: Mutex<TraceWriter>,
    /// The number of further attempts at tasks that had failed.
    pub(super) retried: AtomicU64,
    pub(super) internal_nodes: Mutex<InternalNodes>,
}

/// How many tasks a collection ended, and how many the executors still have.
#[derive(Default)]
pub(crate) struct Collected {
    pub(super) ended: usize,
    pub(super) in_flight: usize,
}

impl Completion {
    /// Polls the executors, and ends the tasks that they report.
    #[inline]
    pub(super) fn collect(
        &self,
        thread_cx: Option<&ThreadContext>,
        collector: Collector,
    ) -> Collected {
        let (mut collected, mut batch) =
            (Collected::default(), CompletionBatch::new(self, thread_cx));
        for id in ExecutorId::ALL {
            for _ in 0..MOST_BATCHES {
                let polled =
                    on_executor!(self.executors, id, |it| it.poll(collector, &mut batch.ended));
                let Some(in_flight) = polled else { break };
                let count = batch.ended.len();
                collected.ended += count;
                batch.finish();
                if count < COLLECT_BATCH {
                    collected.in_flight += in_flight;
                    break;
                }
            }
        }
        collected
    }

    /// Ends nodes that have run or never will, in this order. It is for an executor with a thread of
    /// its own.
    pub(crate) fn end_all(&self, ended: impl Iterator<Item = Hold>) {
        let mut batch = CompletionBatch::new(self, None);
        batch.ended.extend(ended);
        batch.flush();
    }

    /// What the tasks that are cancelled by the `fault` of a node are told.
    fn first_cause(&self, label: Label, fault: &Fault) -> Error {
        match fault {
            Fault::Own { nested: None, .. } => self.registry.describe(label, fault),
            Fault::Own { nested: Some(cause), .. }
            | Fault::Upstream(cause)
            | Fault::Nested { cause, .. } => cause.clone(),
        }
    }

    /// `upstream` are the failed tasks that have cancelled `node`.
    fn record_failure(&self, node: &Node, fault: Fault, upstream: Vec<u64>) -> Failure {
        let (label, order) = (node.label(), node.order());
        let failure = Failure { label, order, origin: self.first_cause(label, &fault), fault };
        self.graph.failures.record(&self.graph.table, node, failure.clone(), upstream);
        failure
    }

    pub(super) fn release_buffer(&self, buffer: Tile) {
        self.arena.release(buffer);
        self.graph.waiters.wake(Topic::Memory);
    }
}
