//! The transport seam: a stream of bytes each way between a worker and each of its children, and
//! how the threads at their ends wait.

use std::fmt::Display;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crossbeam_utils::CachePadded;

use super::wire::{Command, take_bytes};
use crate::clock::{self, MS, NEVER};
use crate::error::error;
use crate::exec::threads::Waiters;
use crate::os::Region;
use crate::spin::Backoff;
use crate::sync::Mutex;
use crate::{Error, Result};

/// How long the sender of a last message, `Stop` or an error, waits for it to leave.
pub(super) const LAST_MESSAGE: u64 = 100 * MS;

/// One end of a pair of streams.
#[derive(Default)]
pub(super) struct Channel {
    /// Not yet given to the link.
    pub(super) out: Vec<u8>,
    pub(super) input: Vec<u8>,
    /// When bytes last came, and when a heartbeat last went.
    pub(super) received_at: u64,
    pub(super) heartbeat_at: u64,
    /// The length of `out` when it was last looked at for a heartbeat.
    pub(super) checked_len: usize,
}

impl Channel {
    pub(super) fn has_message(&self) -> bool {
        next_message(&mut &self.input[..]).is_some()
    }
}

/// One round of the coordinator's loop: when it began, and the channels to the children.
pub(super) struct Turn<'a> {
    pub(super) now: u64,
    pub(super) channels: &'a mut [Channel],
}

impl Turn<'_> {
    #[inline]
    pub(super) fn send(&mut self, child: usize, command: Command) {
        command.write(&mut self.channels[child].out);
    }
}

/// The body of the first message of `input`, if all of it has come. It leaves `input`.
#[inline]
pub(super) fn next_message<'a>(input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let mut rest = *input;
    take_bytes(&mut rest).inspect(|_| *input = rest)
}

pub(super) trait Link: Send {
    /// Moves what it can for `channels`, one for each peer, and never blocks. True if anything moved.
    fn exchange(&mut self, channels: &mut [Channel], now: u64) -> Result<bool>;

    /// Whether all that it was given has left.
    fn is_flushed(&self) -> bool;

    /// Whether `exchange` has something to do for which nobody will wake this thread.
    fn must_poll(&self) -> bool;

    /// Whether bytes have come, if it can tell.
    fn has_input(&self) -> bool {
        false
    }

    /// Empties the streams of a peer that has died.
    fn reset(&mut self, _peer: usize) {}
}

/// A condition that ends [`SharedWaiters::exchange_for`].
pub(super) trait IsDone: FnMut(&dyn Link, &mut [Channel]) -> bool {}
impl<F: FnMut(&dyn Link, &mut [Channel]) -> bool> IsDone for F {}

/// Whether all that has been written to `channels` has left.
pub(super) fn is_sent(link: &dyn Link, channels: &mut [Channel]) -> bool {
    link.is_flushed() && channels.iter().all(|channel| channel.out.is_empty())
}

/// Watches for silence among ranks. Processes of one machine are watched by their `LocalLauncher`.
pub(super) struct HeartbeatMonitor {
    /// `NEVER` if no watch is kept.
    timeout: u64,
    checked_at: u64,
}

impl HeartbeatMonitor {
    pub(super) fn new(child_config: &super::ChildConfig) -> Self {
        let timeout = if child_config.session.is_some() {
            clock::nanos(child_config.config.host_timeout)
        } else {
            NEVER
        };
        Self { timeout, checked_at: clock::now() }
    }

    pub(super) fn is_enabled(&self) -> bool {
        self.timeout != NEVER
    }

    pub(super) fn disable(&mut self) {
        self.timeout = NEVER;
    }

    pub(super) fn is_heartbeat_due(&self, channel: &Channel, now: u64) -> bool {
        self.is_enabled()
            && now.saturating_sub(channel.heartbeat_at) >= (self.timeout / 4).min(1000 * MS)
    }

    pub(super) fn find_silent(&mut self, channels: &mut [Channel], now: u64) -> Option<usize> {
        // If this process has itself not looked for a long time, the whole job may have been
        // suspended, so the peers' silence until now does not count.
        if now - std::mem::replace(&mut self.checked_at, now) > self.timeout / 2 {
            channels
                .iter_mut()
                .for_each(|channel| channel.received_at = channel.received_at.max(now));
        }
        channels.iter().position(|channel| now.saturating_sub(channel.received_at) > self.timeout)
    }

    pub(super) fn silence_error(&self, who: impl Display) -> Error {
        error!(WorkerDied, "{who} has been silent for {} ms (`host_timeout_ms`)", self.timeout / MS)
    }
}

/// A queue that other threads fill for one thread, which sleeps on `waiters`.
pub(super) struct Inbox<T> {
    items: CachePadded<Mutex<Vec<T>>>,
    /// Lets the reader poll without taking the lock from the writers.
    has_items: CachePadded<AtomicBool>,
    pub(super) waiters: SharedWaiters,
}

impl<T> Inbox<T> {
    pub(super) fn new(waiters: SharedWaiters) -> Self {
        Self { items: CachePadded::default(), has_items: CachePadded::default(), waiters }
    }

    #[inline]
    pub(super) fn put(&self, item: T) {
        let mut items = self.items.lock();
        items.push(item);
        if items.len() == 1 {
            self.has_items.store(true, Relaxed);
            drop(items);
            self.waiters.wake();
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        !self.has_items.load(Relaxed)
    }

    /// Moves all items to `into`, which is empty.
    pub(super) fn take(&self, into: &mut Vec<T>) {
        if !self.is_empty() {
            let mut items = self.items.lock();
            self.has_items.store(false, Relaxed);
            std::mem::swap(into, &mut items);
        }
    }

    pub(super) fn find<R>(&self, pick: impl FnMut(&T) -> Option<R>) -> Option<R> {
        self.items.lock().iter().find_map(pick)
    }

    pub(super) fn retain(&self, keep: impl FnMut(&T) -> bool) {
        self.items.lock().retain(keep);
    }
}

/// What a thread at the end of a link sleeps on: [`Waiters`] that another process can wake.
#[derive(Clone)]
pub(super) struct SharedWaiters(Region);

impl SharedWaiters {
    /// In the first bytes of `region`, which are zero.
    pub(super) fn at(region: Region) -> Self {
        assert!(region.len() >= size_of::<Waiters>());
        Self(region)
    }

    pub(super) fn new() -> Result<Self> {
        Region::new("waiters", 1).map(Self)
    }

    fn waiters(&self) -> &Waiters {
        // SAFETY: the region is aligned and large enough, and atomics are valid with any bytes.
        unsafe { &*self.0.start().cast() }
    }

    pub(super) fn wake(&self) {
        self.waiters().wake();
    }

    /// Spins for a moment, or sleeps until `deadline` unless `has_input` gives true. With `poll`, it
    /// sleeps for no longer than that, nor than `backoff` says. `before_sleep` runs before a sleep.
    pub(super) fn wait(
        &self,
        backoff: &mut Backoff,
        poll: Option<u64>,
        deadline: u64,
        before_sleep: impl FnOnce(),
        has_input: impl FnOnce() -> bool,
    ) {
        let Some(pause) = backoff.next() else { return };
        before_sleep();
        let limit = poll.map(|most| Duration::from_nanos(pause.min(most)));
        let limit = limit.into_iter().chain(clock::until(deadline)).min();
        self.waiters().sleep(limit, || !has_input());
    }

    /// Exchanges until `is_done`, for at most `limit`. False if the time ran out.
    pub(super) fn exchange_for(
        &self,
        link: &mut dyn Link,
        channels: &mut [Channel],
        limit: u64,
        mut is_done: impl IsDone,
    ) -> Result<bool> {
        let (deadline, mut backoff) = (clock::now().saturating_add(limit), Backoff::default());
        loop {
            let now = clock::now();
            if link.exchange(channels, now)? {
                backoff = Backoff::default();
            }
            if is_done(link, channels) {
                return Ok(true);
            }
            if now >= deadline {
                return Ok(false);
            }
            self.wait(&mut backoff, Some(NEVER), deadline, || {}, || link.has_input());
        }
    }
}

/// Bytes that a link has taken from a channel, and has sent in part.
#[derive(Default)]
pub(super) struct Outgoing {
    bytes: Vec<u8>,
    sent: usize,
}

impl Outgoing {
    /// What is left, after taking more from `channel` if nothing is.
    pub(super) fn refill(&mut self, channel: &mut Channel) -> &[u8] {
        if self.is_empty() && !channel.out.is_empty() {
            self.bytes.clear();
            self.bytes.shrink_to(1 << 20);
            self.sent = 0;
            channel.checked_len = 0;
            std::mem::swap(&mut self.bytes, &mut channel.out);
        }
        &self.bytes[self.sent..]
    }

    pub(super) fn advance(&mut self, bytes: usize) {
        self.sent += bytes;
    }

    pub(super) fn is_empty(&self) -> bool {
        self.sent == self.bytes.len()
    }
}
