//! Freeing an arena buffer, whose memory is released after the tasks that use it, or cached if it is a
//! temporary.

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use super::{Completion, CompletionBatch};
use crate::call::{Access, Arg};
use crate::clock::{MS, NEVER};
use crate::engine::context::Running;
use crate::exec::threads::Topic;
use crate::graph::tile::Tile;
use crate::graph::{Domain, Hold, Kind, Options, Spec, Users};
use crate::memory::{Owner, Retired, Suspension};
use crate::{Result, log};

/// A cached temporary gives its pages back once it has been idle for one to two of these.
const IDLE_PERIOD: u64 = 1000 * MS;

fn release_arg(buffer: Tile) -> Arg {
    Arg::new(ptr::with_exposed_provenance_mut(buffer.start), buffer.bytes, Access::Out)
}

impl Completion {
    /// Whether no other memory has copies of the arena's bytes, which a release would have to drop.
    pub(crate) fn may_cache_temporaries(&self) -> bool {
        !self.executors.has_copies() && !self.devices.is_active() && !self.devices.has_records()
    }

    /// If `owner` was the buffer's last, caches it, releases it now, or adds a node that will.
    pub(crate) fn let_go(&self, running: Option<&Running<'_>>, owner: Owner) -> Result<()> {
        let table = &self.graph.table;
        let mut root = self.graph.lock_shard_for(&[]);
        if !root.has_all_bytes() {
            drop(root);
            root =
                self.graph.lock_shard_for(self.arena.bytes_of(owner).map(release_arg).as_slice());
        }
        let retired = self.arena.retire(owner, self.may_cache_temporaries(), |buffer| {
            let mut users = Users::default();
            root.domain.retire_bytes(table, buffer.clone(), &mut users);
            if let Some(running) = running
                && let Some(nested) = &mut *running.domain.borrow_mut()
            {
                nested.retire_bytes(table, buffer, &mut users);
            }
            users
        })?;
        match retired {
            Retired::StillOwned | Retired::Cached { is_first: false } => {}
            Retired::Cached { is_first: true } => self.executors.control.doorbell().ring(),
            Retired::ToRelease(buffer, users) => {
                let is_on_devices = self.devices.retire(buffer, !users.is_empty());
                if users.is_empty() && !self.executors.has_copies() && !is_on_devices {
                    drop(root);
                    self.release_buffer(buffer);
                } else {
                    let hold = self.add_release(&mut root.domain, buffer, &users)?;
                    drop(root);
                    self.advance_releases(running, [hold]);
                }
            }
        }
        Ok(())
    }

    /// Adds the node that releases `buffer` after its `users`. It takes no notice of the window, and
    /// is in a `root` domain even for a task, which may be one of the users.
    fn add_release(&self, root: &mut Domain, buffer: Tile, users: &Users) -> Result<Hold> {
        let (table, failures) = (&self.graph.table, &*self.graph.failures);
        let mut vacant = root.prepare(table, failures, &[], |_, _| Ok(()))?;
        vacant.fill(
            Spec { callable: Spec::NO_CALLABLE, kind: Kind::Free, traits: 0 },
            &Options::NONE,
            &[release_arg(buffer)],
            &[],
            None,
        );
        users.ids().iter().for_each(|&user| root.depend_on(user, false));
        self.arena.release_later(buffer.start, vacant.id());
        self.graph.uncounted.fetch_add(1, Relaxed);
        Ok(root.publish(table, failures, vacant, None))
    }

    fn advance_releases(
        &self,
        running: Option<&Running<'_>>,
        holds: impl IntoIterator<Item = Hold>,
    ) {
        let mut batch = CompletionBatch::new(self, running.map(|running| running.thread_cx));
        holds.into_iter().for_each(|hold| batch.advance(hold));
        batch.finish();
    }

    /// Empties the cache of temporaries and keeps it so, for an allocation that has found no room. Each
    /// busy one gets a node that releases it, and that the allocation can wait for.
    pub(crate) fn flush_temporaries(&self, running: Option<&Running<'_>>) -> Suspension<'_> {
        let mut root = self.graph.lock_shard_for(&[]);
        let (suspension, busy) = self.arena.suspend_cache(&self.graph.table);
        let mut holds = Vec::new();
        for (buffer, users) in busy {
            match self.add_release(&mut root.domain, buffer, &users) {
                Ok(hold) => holds.push(hold),
                Err(error) => log::error!("a buffer is lost: {error}"),
            }
        }
        drop(root);
        self.advance_releases(running, holds);
        self.discard_temporaries(true);
        suspension
    }

    fn discard_temporaries(&self, all: bool) {
        if self.arena.discard_idle(all, &self.graph.table) {
            self.graph.waiters.wake(Topic::Memory);
        }
    }

    /// Gives back the pages of the temporaries that have lain idle. `due` is what the last call
    /// returned: the time of the next.
    pub(crate) fn expire_temporaries(&self, now: u64, due: u64) -> u64 {
        if now < due && due != NEVER {
            return due;
        }
        if due != NEVER {
            self.discard_temporaries(false);
        }
        if self.arena.has_cached_temporaries() { now + IDLE_PERIOD } else { NEVER }
    }
}
