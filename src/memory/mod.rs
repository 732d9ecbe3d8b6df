//! Shared memory that has the same address in every process: the arena, which holds the users'
//! buffers, and the staging pool, which holds copies of other memory. The allocators of both keep
//! their state in the parent's own memory, out of a child's reach. The results of tasks lie beside
//! the arena. The [`directory`] knows which other memories hold copies of the caller's bytes.

mod blocks;
mod buffers;
pub(crate) mod device;
pub(crate) mod directory;
mod extents;
mod gates;
mod placeholder;
mod results;
mod staging;
mod temporaries;

pub(crate) use buffers::{Arena, Buffer, Owner, Retired, Suspension};
pub(crate) use extents::GRAIN;
pub(crate) use placeholder::{Placeholders, address_of_turn, is_placeholder};
pub(crate) use results::{Lease, Results, TaskResult};
pub(crate) use staging::Staging;
