//! Why a node does not succeed.

use std::sync::Arc;

use super::{Label, Order};
use crate::exception::Exception;
use crate::{Error, ErrorKind};

/// Why a node will not succeed. Errors are shared, so a wave of cancellations copies no text.
#[derive(Clone, Debug)]
pub(crate) enum Fault {
    /// Its own. The text continues a sentence that begins with the node's name. `nested` is the
    /// failure of a task inside it that came first.
    Own { error: Error, nested: Option<Error> },
    /// It needed the output of a task that failed, or was cancelled, for this first cause.
    Upstream(Error),
    /// The nested task `seq` failed, for this first cause.
    Nested { seq: u64, cause: Error },
}

/// It continues a sentence that begins with the node's name.
impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Own { error, nested: None } => write!(f, "{error}"),
            Self::Own { error, nested: Some(cause) } => {
                write!(f, "{error}, after its nested {cause}")
            }
            Self::Upstream(cause) => write!(f, "was cancelled because {cause}"),
            Self::Nested { cause, .. } => write!(f, "failed because its nested {cause}"),
        }
    }
}

impl Fault {
    pub(crate) fn own(error: Error) -> Self {
        Self::Own { error, nested: None }
    }

    pub(crate) fn kind(&self) -> ErrorKind {
        match self {
            Self::Own { error, .. } | Self::Nested { cause: error, .. } => error.kind(),
            Self::Upstream(_) => ErrorKind::Cancelled,
        }
    }

    /// What the node has thrown, or the nested task that it has failed with.
    pub(crate) fn exception(&self) -> Option<Arc<Exception>> {
        match self {
            Self::Own { error, .. } | Self::Nested { cause: error, .. } => {
                error.exception().cloned()
            }
            Self::Upstream(_) => None,
        }
    }

    /// The first fault stands, except that nested ones go by submit order and yield to an own one.
    pub(super) fn merge(self, later: Self) -> Self {
        match (self, later) {
            (Self::Nested { cause, .. }, Self::Own { error, .. }) => {
                Self::Own { error, nested: Some(cause) }
            }
            (Self::Nested { seq, .. }, earlier @ Self::Nested { seq: other, .. })
                if other < seq =>
            {
                earlier
            }
            (first, _) => first,
        }
    }
}

/// The outcome of a node that did not succeed.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub(crate) label: Label,
    pub(crate) order: Order,
    pub(crate) fault: Fault,
    /// What its dependants are told.
    pub(crate) origin: Error,
}
