//! Nodes and their failures in words.

use super::Engine;
use crate::graph::{Failure, Fault, Kind, Label, Node};
use crate::{Error, ErrorKind, log};

impl Engine {
    pub(super) fn name(&self, Label { id, kind, callable }: Label) -> String {
        match (kind, self.callable_of_node(callable)) {
            (_, Some(callable)) => format!("task {id} '{}'", callable.name),
            (Kind::Launch, _) => format!("graph launch {id}"),
            (Kind::Free, _) => format!("buffer release {id}"),
            _ => format!("event {id}"),
        }
    }

    /// What a wait for the node reports.
    pub(super) fn describe(&self, label: Label, fault: &Fault) -> Error {
        Error::new(fault.kind(), format!("{} {fault}", self.name(label)))
    }

    /// `upstream` are the failed tasks that have cancelled `node`.
    pub(super) fn record_failure(&self, node: &Node, fault: Fault, upstream: Vec<u64>) -> Failure {
        let (label, order) = (node.label(), node.order());
        let origin = match &fault {
            Fault::Own { nested: None, .. } => self.describe(label, &fault),
            Fault::Own { nested: Some(cause), .. }
            | Fault::Upstream(cause)
            | Fault::Nested { cause, .. } => cause.clone(),
        };
        let failure = Failure { label, order, fault, origin };
        self.failures.record(&self.table, node, failure.clone(), upstream);
        failure
    }

    /// Logs a failure. No lock is held, since the sink is user code.
    pub(super) fn log_failure(&self, failure: &Failure) {
        if failure.fault.kind() != ErrorKind::Cancelled {
            log::debug!("{}", self.describe(failure.label, &failure.fault));
        }
    }
}
