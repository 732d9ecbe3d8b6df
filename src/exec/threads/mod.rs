//! Where ready tasks wait, and how threads find them, sleep and wake.

mod backoff;
mod demand;
mod deques;
mod gangs;
mod idle;
mod inbox;
mod injector;
#[cfg(all(test, loom))]
mod model;
mod parker;
mod permits;
mod queues;
mod ranked;
mod reservation;
mod shared;
mod wait_queue;
mod waiters;

pub(crate) use inbox::Inbox;
pub(crate) use injector::InjectorWriter;
pub(crate) use parker::{Grant, Parker};
pub(crate) use queues::{Member, Permit, Threads};
pub(crate) use ranked::Ranked;
pub(crate) use reservation::Reservation;
pub(crate) use wait_queue::{Topic, WaitQueue};
pub(crate) use waiters::Waiters;
