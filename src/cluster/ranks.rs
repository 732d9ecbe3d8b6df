//! The link to children that are MPI ranks. One receive is always posted for each peer, and at most
//! one send: what is written meanwhile makes the next message a larger one.

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use super::link::{Channel, Link, Outgoing};
use crate::error::error;
use crate::mpi::{Done, Operation, Port, Session};

use crate::{Result, clock};

const MESSAGE_BYTES: usize = 1 << 18;

/// Whether all ranks give the same `value`. Each tells what it has heard to the ranks 1, 2, 4, ...
/// further on. No version changes these messages, as versions are compared only later.
pub(super) fn all_have(session: &Arc<Session>, value: u64, limit: Duration) -> Result<bool> {
    let (mut port, (rank, size)) = (Port::new(session)?, (session.rank, session.size));
    let deadline = clock::after(limit);
    // Two pairs, the one to send and the one received: a value, and whether any other has been
    // seen. On an error they are leaked, since MPI may still use them.
    let mut words = ManuallyDrop::new(Box::new([[value, 0]; 2]));
    for step in (0..u32::BITS).map(|bit| 1 << bit).take_while(|&step| step < size) {
        let peers = [
            (Operation::Send, (rank + step) % size),
            (Operation::Receive, (rank + size - step) % size),
        ];
        for ((operation, peer), words) in peers.into_iter().zip(words.iter_mut()) {
            // SAFETY: the words are left alone until both requests have ended, or for ever.
            unsafe { port.post(operation, peer, 0, bytemuck::bytes_of_mut(words), 0) }?;
        }
        if !port.wait_for(2, deadline)? {
            session.abandon();
            return Err(error!(Timeout, "rank {} did not answer (`init_timeout_ms`)", peers[1].1));
        }
        words[0][1] |= words[1][1] | (words[1][0] ^ value);
    }
    Ok(ManuallyDrop::into_inner(words)[0][1] == 0)
}

struct Peer {
    rank: u32,
    /// MPI receives into its spare capacity, so its length stays 0.
    incoming: Vec<u8>,
    outgoing: Outgoing,
    /// The bytes of the send that is under way.
    sending: usize,
}

pub(super) struct MpiLink {
    port: Port,
    tag: i32,
    peers: Vec<Peer>,
    ended: Vec<Done>,
}

impl MpiLink {
    pub(super) fn new(
        session: &Arc<Session>,
        tag: i32,
        ranks: impl Iterator<Item = u32>,
    ) -> Result<Self> {
        let peer = |rank| Peer {
            rank,
            incoming: Vec::with_capacity(MESSAGE_BYTES),
            outgoing: Outgoing::default(),
            sending: 0,
        };
        let mut this = Self {
            port: Port::new(session)?,
            tag,
            peers: ranks.map(peer).collect(),
            ended: Vec::new(),
        };
        (0..this.peers.len()).try_for_each(|index| this.listen(index))?;
        Ok(this)
    }

    fn listen(&mut self, index: usize) -> Result<()> {
        let peer = &mut self.peers[index];
        let room = std::ptr::slice_from_raw_parts_mut(peer.incoming.as_mut_ptr(), MESSAGE_BYTES);
        // SAFETY: the buffer is next touched when the receive has ended, and `drop` sees to its life.
        unsafe { self.port.post(Operation::Receive, peer.rank, self.tag, room, 2 * index as u64) }
    }
}

impl Link for MpiLink {
    fn exchange(&mut self, channels: &mut [Channel], now: u64) -> Result<bool> {
        for ((peer, channel), index) in self.peers.iter_mut().zip(&mut *channels).zip(0..) {
            if peer.sending == 0
                && let bytes @ [_, ..] = peer.outgoing.refill(channel)
            {
                peer.sending = bytes.len().min(MESSAGE_BYTES);
                let data = std::ptr::from_ref(&bytes[..peer.sending]).cast_mut();
                // SAFETY: as in `listen`. A send only reads.
                unsafe {
                    self.port.post(Operation::Send, peer.rank, self.tag, data, 2 * index + 1)
                }?;
            }
        }
        self.port.poll(&mut self.ended)?;
        let has_progressed = !self.ended.is_empty();
        while let Some(Done { token, bytes }) = self.ended.pop() {
            let index = token as usize / 2;
            let (peer, channel) = (&mut self.peers[index], &mut channels[index]);
            if token % 2 == 1 {
                peer.outgoing.advance(std::mem::take(&mut peer.sending));
                continue;
            }
            // SAFETY: MPI has written that many bytes there.
            channel.input.extend_from_slice(unsafe {
                std::slice::from_raw_parts(peer.incoming.as_ptr(), bytes as usize)
            });
            channel.received_at = now;
            self.listen(index)?;
        }
        Ok(has_progressed)
    }

    fn is_flushed(&self) -> bool {
        self.peers.iter().all(|peer| peer.outgoing.is_empty())
    }

    fn must_poll(&self) -> bool {
        !self.peers.is_empty()
    }
}

impl Drop for MpiLink {
    fn drop(&mut self) {
        if !self.port.close() {
            std::mem::forget(std::mem::take(&mut self.peers));
        }
    }
}
