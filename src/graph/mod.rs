//! Tasks and the order among them. Nothing here starts a thread or sleeps.

mod client;
mod dependencies;
mod domain;
mod failures;
mod fault;
mod joins;
mod poison;
mod shelf;
mod slot;
mod spec;
mod table;
pub(crate) mod tile;
pub(crate) mod tracker;

pub(crate) use client::{Client, Submitter};
pub(crate) use domain::Domain;
pub(crate) use failures::{Failures, Outcome, Waiter, expired};
pub(crate) use fault::{Failure, Fault};
pub(crate) use shelf::Shelf;
pub(crate) use slot::{
    Closed, Flag, Guard, Hold, MOST_PACKED, Node, Packed, Phase, Rigged, Start, Streak, Vacant,
    prefetch_edges,
};
pub(crate) use spec::{Kind, Label, Listener, Options, Order, Spec};
pub use spec::{OnComplete, TaskId};
pub(crate) use table::Table;
