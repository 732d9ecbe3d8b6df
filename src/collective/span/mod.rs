//! A communicator whose ranks are MPI processes on several hosts.
//!
//! Its [`Comm`] has rank slots only for the ranks of its own host, and its [`Span`] says where the
//! others are. Ranks of one host never communicate through MPI, and MPI never sees a caller's
//! buffer.
//!
//! - [`rank_table`] finds out which rank is on which host;
//! - [`hierarchical`] makes a collective of those within a host and of messages between hosts;
//! - [`flat`] is its fast path where each host has one rank;
//! - [`mpi_messages`] carries these messages, and a caller's own;
//! - [`notices`] tells the other hosts of a rank that will not do its part.

mod flat;
mod hierarchical;
mod mpi_messages;
mod notices;
mod rank_table;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use self::flat::Flat;
pub(super) use self::hierarchical::HierarchicalCall;
pub(super) use self::mpi_messages::{Message, MpiMessages};
use self::notices::Notices;
use super::Comm;
use crate::Result;
use crate::error::error;
use crate::mpi::{self, Operation, Session};
use crate::sync::Mutex;

/// The kinds of message, each of which has a tag. Tag 0 is for making communicators.
#[derive(Clone, Copy)]
enum Channel {
    Collective = 1,
    /// A sender's labels and data.
    Offer,
    /// A receiver's labels.
    Request,
    Notice,
}

/// How a rank is reached. Sub-communicators share their parent's MPI communicator, so each rank
/// chooses tags for what it receives that no other communicator of its process has.
#[derive(Clone, Copy, Default)]
struct Address {
    /// Its rank in MPI.
    process: u32,
    /// What the number of a [`Channel`] is added to.
    tags: i32,
}

impl Address {
    fn tag(self, channel: Channel) -> i32 {
        self.tags + channel as i32
    }
}

/// Where a rank is.
#[derive(Clone, Copy, Default)]
struct Place {
    host: usize,
    /// Its slot there.
    index: usize,
    address: Address,
}

pub(super) struct Span {
    rank: usize,
    /// By rank.
    places: Box<[Place]>,
    /// The ranks of each host, in order. Hosts are in the order of their first ranks.
    hosts: Box<[Vec<usize>]>,
    /// By rank, whether a receive from it and a send to it are under way.
    queue_locks: Box<[[AtomicBool; 2]]>,
    session: Arc<Session>,
    cache: Mutex<BufferCache>,
    /// `None` unless each host has one rank.
    flat: Option<Mutex<Flat>>,
    pub(super) notices: Arc<Notices>,
}

impl Drop for Span {
    fn drop(&mut self) {
        self.notices.leave();
    }
}

/// Memory that is kept from one call to the next, as fresh pages cost more than copying.
#[derive(Default)]
struct BufferCache {
    /// For bounce buffers.
    rooms: Vec<Vec<u8>>,
    /// For the results of single hosts.
    scratch: Vec<u8>,
}

/// Gives `room`, which has no length, a capacity of `bytes`.
fn reserve(room: &mut Vec<u8>, bytes: usize) -> Result<()> {
    room.try_reserve_exact(bytes)
        .map_err(|_| error!(OutOfMemory, "no room for {bytes} bytes on their way between hosts"))
}

impl Span {
    pub(super) fn size(&self) -> usize {
        self.places.len()
    }

    fn host(&self) -> usize {
        self.places[self.rank].host
    }

    /// The ranks of this host.
    pub(super) fn members(&self) -> &[usize] {
        &self.hosts[self.host()]
    }

    fn other_hosts(&self) -> impl Iterator<Item = usize> {
        (0..self.hosts.len()).filter(|&host| host != self.host())
    }

    /// The rank of `host` that exchanges data with `rank`, which on its own host is itself.
    fn proxy(&self, rank: usize, host: usize) -> usize {
        let (place, members) = (self.places[rank], &self.hosts[host]);
        if place.host == host { rank } else { members[place.index % members.len()] }
    }

    /// A message to or from the rank `peer`.
    fn message(
        &self,
        operation: Operation,
        peer: usize,
        channel: Channel,
        data: *mut [u8],
        token: usize,
    ) -> mpi::Message {
        let receiver = if operation == Operation::Receive { self.rank } else { peer };
        let tag = self.places[receiver].address.tag(channel);
        mpi::Message::new(operation, self.places[peer].address.process, tag, data, token as u64)
    }
}

impl Comm {
    /// The rank that has slot `index`.
    pub(super) fn rank_at(&self, index: usize) -> usize {
        self.span.as_ref().map_or(index, |span| span.members()[index])
    }

    /// The slot of `rank`, unless that is on another host.
    pub(super) fn index_of(&self, rank: usize) -> Option<usize> {
        let Some(span) = &self.span else { return Some(rank) };
        Some(span.places[rank]).filter(|place| place.host == span.host()).map(|place| place.index)
    }
}
