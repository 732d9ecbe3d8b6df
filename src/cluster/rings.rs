//! The link to children on this machine: a ring of bytes each way, in shared memory.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crossbeam_utils::CachePadded;

use super::link::{Channel, Link, Outgoing, SharedWaiters};
use crate::Result;
use crate::os::Region;

const RING_BYTES: usize = 1 << 18;

/// The bytes that have ever been written and read. Each has one writer.
#[repr(C)]
struct Counts {
    written: CachePadded<AtomicUsize>,
    read: CachePadded<AtomicUsize>,
}

#[derive(Clone)]
struct Ring {
    counts: Region,
    data: Region,
}

impl Ring {
    fn counts(&self) -> &Counts {
        // SAFETY: the region is aligned and large enough, and atomics are valid with any bytes.
        unsafe { &*self.counts.start().cast() }
    }

    /// The number of unread bytes. The other process may have written anything to the counts, so it
    /// is kept in bounds.
    fn len(&self) -> usize {
        let Counts { written, read } = self.counts();
        // Acquire "bytes", and "room".
        written.load(Acquire).wrapping_sub(read.load(Acquire)).min(RING_BYTES)
    }

    /// The `bytes` from position `at`: up to the end of the ring, and from its start.
    fn runs(&self, at: usize, bytes: usize) -> [(*mut u8, usize); 2] {
        let (offset, start) = (at % RING_BYTES, self.data.start());
        let first = bytes.min(RING_BYTES - offset);
        [(start.wrapping_add(offset), first), (start, bytes - first)]
    }

    fn write(&self, mut bytes: &[u8]) -> usize {
        let (written, count) = (&self.counts().written, bytes.len().min(RING_BYTES - self.len()));
        let at = written.load(Relaxed);
        for (to, len) in self.runs(at, count) {
            // SAFETY: the run is in the ring, and the reader has left it.
            unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), len) };
            bytes = &bytes[len..];
        }
        // Release "bytes".
        written.store(at.wrapping_add(count), Release);
        count
    }

    fn read(&self, into: &mut Vec<u8>) -> bool {
        let (read, count) = (&self.counts().read, self.len());
        if count != 0 {
            let at = read.load(Relaxed);
            for (from, len) in self.runs(at, count) {
                // SAFETY: the run is in the ring, and the writer has left it.
                into.extend_from_slice(unsafe { std::slice::from_raw_parts(from, len) });
            }
            // Release "room".
            read.store(at.wrapping_add(count), Release);
        }
        count != 0
    }
}

/// The memory between a worker and one child.
#[derive(Clone)]
pub(super) struct RingPair {
    whole: Region,
    down: Ring,
    up: Ring,
    pub(super) child: SharedWaiters,
}

impl RingPair {
    const BYTES: usize = 3 * Region::ALIGNMENT + 2 * RING_BYTES;

    pub(super) fn allocate(count: usize) -> Result<Vec<Self>> {
        let mut all = Region::new("links", count * Self::BYTES)?;
        let one = |_| {
            let whole = all.take(Self::BYTES);
            let mut rest = whole.clone();
            let [down, up] =
                [(); 2].map(|()| Ring { counts: rest.take(1), data: rest.take(RING_BYTES) });
            Self { whole, down, up, child: SharedWaiters::at(rest) }
        };
        Ok((0..count).map(one).collect())
    }
}

struct End {
    whole: Region,
    to: Ring,
    from: Ring,
    peer: SharedWaiters,
    outgoing: Outgoing,
}

pub(super) struct RingLink(Vec<End>);

impl RingLink {
    pub(super) fn to_children(pairs: &[RingPair]) -> Self {
        let end = |RingPair { whole, down, up, child }| End {
            whole,
            to: down,
            from: up,
            peer: child,
            outgoing: Outgoing::default(),
        };
        Self(pairs.iter().cloned().map(end).collect())
    }

    pub(super) fn to_parent(
        RingPair { whole, down, up, .. }: RingPair,
        peer: SharedWaiters,
    ) -> Self {
        Self(vec![End { whole, to: up, from: down, peer, outgoing: Outgoing::default() }])
    }
}

impl Link for RingLink {
    fn exchange(&mut self, channels: &mut [Channel], now: u64) -> Result<bool> {
        let mut has_progressed = false;
        for (end, channel) in self.0.iter_mut().zip(channels) {
            while let bytes @ [_, ..] = end.outgoing.refill(channel)
                && let count @ 1.. = end.to.write(bytes)
            {
                end.outgoing.advance(count);
                end.peer.wake();
                has_progressed = true;
            }
            if end.from.read(&mut channel.input) {
                (channel.received_at, has_progressed) = (now, true);
            }
        }
        Ok(has_progressed)
    }

    fn is_flushed(&self) -> bool {
        self.0.iter().all(|end| end.outgoing.is_empty())
    }

    /// A reader wakes nobody when it makes room, so a writer with bytes left has to poll.
    fn must_poll(&self) -> bool {
        !self.is_flushed()
    }

    fn has_input(&self) -> bool {
        self.0.iter().any(|end| end.from.len() != 0)
    }

    fn reset(&mut self, peer: usize) {
        let end = &mut self.0[peer];
        end.outgoing = Outgoing::default();
        // SAFETY: the only other user is dead.
        unsafe { end.whole.discard(0..RingPair::BYTES) };
    }
}
