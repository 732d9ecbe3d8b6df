//! The link to children that are MPI ranks. One receive is always posted for each peer, and at most
//! one send: what is written meanwhile makes the next message a larger one.

use std::sync::Arc;

use super::link::{Line, Link, Outgoing};
use crate::Result;
use crate::mpi::{Done, Port, Session};

const MESSAGE_BYTES: usize = 1 << 18;

struct Peer {
    rank: u32,
    /// It has room for a message, and no length.
    incoming: Vec<u8>,
    outgoing: Outgoing,
    /// The bytes of the send that is under way.
    sending: usize,
}

pub(super) struct Ranks {
    port: Port,
    tag: i32,
    peers: Vec<Peer>,
    ended: Vec<Done>,
}

impl Ranks {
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
        unsafe { self.port.post(true, peer.rank, self.tag, room, 2 * index as u64) }
    }
}

impl Link for Ranks {
    fn exchange(&mut self, lines: &mut [Line], now: u64) -> Result<bool> {
        for ((peer, line), index) in self.peers.iter_mut().zip(&mut *lines).zip(0..) {
            if peer.sending == 0
                && let bytes @ [_, ..] = peer.outgoing.refill(line)
            {
                peer.sending = bytes.len().min(MESSAGE_BYTES);
                let data = std::ptr::from_ref(&bytes[..peer.sending]).cast_mut();
                // SAFETY: as in `listen`. A send only reads.
                unsafe { self.port.post(false, peer.rank, self.tag, data, 2 * index + 1) }?;
            }
        }
        self.port.poll(&mut self.ended)?;
        let has_moved = !self.ended.is_empty();
        while let Some(Done { token, bytes }) = self.ended.pop() {
            let index = token as usize / 2;
            let (peer, line) = (&mut self.peers[index], &mut lines[index]);
            if token % 2 == 1 {
                peer.outgoing.advance(std::mem::take(&mut peer.sending));
                continue;
            }
            // SAFETY: MPI has written that many bytes there.
            line.input.extend_from_slice(unsafe {
                std::slice::from_raw_parts(peer.incoming.as_ptr(), bytes as usize)
            });
            line.heard = now;
            self.listen(index)?;
        }
        Ok(has_moved)
    }

    fn is_flushed(&self) -> bool {
        self.peers.iter().all(|peer| peer.outgoing.is_empty())
    }

    fn must_poll(&self) -> bool {
        !self.peers.is_empty()
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        if !self.port.close() {
            std::mem::forget(std::mem::take(&mut self.peers));
        }
    }
}
