//! Where ready tasks wait, and how threads find them, sleep and wake.

mod entrance;
mod gangs;
mod inbox;
#[cfg(all(test, loom))]
mod model;
mod ranked;
mod seating;
mod threads;
mod trail;
mod turns;
mod wait_queue;
mod waiters;

pub(crate) use entrance::Entrance;
pub(crate) use inbox::Inbox;
pub(crate) use ranked::Ranked;
pub(crate) use seating::{Grant, Parker};
pub(crate) use threads::{Member, Seat, Threads};
pub(crate) use turns::Turns;
pub(crate) use wait_queue::{Topic, WaitQueue};
pub(crate) use waiters::Waiters;
