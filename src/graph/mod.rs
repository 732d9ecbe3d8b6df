//! Tasks and the order among them. Nothing here starts a thread or sleeps.

mod append_vec;
mod arg_list;
mod client;
mod dependencies;
mod domain;
mod failures;
mod fault;
mod internal_nodes;
mod joins;
pub(crate) mod loops;
mod poison;
mod slot;
mod spec;
mod table;
pub(crate) mod tile;
pub(crate) mod tracker;
mod update_set;
mod users;

pub(crate) use append_vec::AppendVec;
pub(crate) use arg_list::ArgList;
pub(crate) use client::{Client, SubmittedBy};
pub(crate) use domain::Domain;
pub(crate) use failures::{Failures, Outcome, Waiter, expired};
pub(crate) use fault::{Failure, Fault};
pub(crate) use internal_nodes::InternalNodes;
pub(crate) use slot::{
    Closed, EndedRange, Flag, Guard, Hold, InstantiatedGraph, Node, NodeEditor, Phase, Start,
    Vacant, prefetch_edges,
};
use spec::first_seq;
pub(crate) use spec::{
    Gate, Kind, Label, Listener, Options, Order, Spec, check_device_aliases, check_reduced_apart,
    check_retries, shard_of,
};
pub use spec::{OnComplete, TaskId};
pub(crate) use table::Table;
pub(crate) use update_set::{
    FailedMember, MemberPhase, Membership, Memberships, NestedSets, Offer, PrivateCopy, Step, Turn,
    UpdateSet,
};
pub(crate) use users::Users;
