//! Freeing an arena buffer, whose memory is released after the tasks that use it.

use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::{Completion, CompletionBatch};
use crate::Result;
use crate::call::{Access, Arg};
use crate::engine::context::Running;
use crate::graph::{Kind, Options, Spec};
use crate::memory::Owner;

impl Completion {
    /// If `owner` was the buffer's last, releases it now or adds a node that will. That node takes
    /// no notice of the window, and is a root even in a task, which may be one of the users.
    pub(crate) fn let_go(&self, running: Option<&Running<'_>>, owner: Owner) -> Result<()> {
        let (table, failures) = (&self.graph.table, &*self.graph.failures);
        let mut root = self.graph.root.lock();
        let Some(buffer) = self.arena.drop_owner(owner)? else { return Ok(()) };
        let mut users = SmallVec::<[u64; 8]>::new();
        root.domain.retire_bytes(table, buffer, |user| users.push(user));
        if let Some(running) = running
            && let Some(nested) = &mut *running.domain.borrow_mut()
        {
            nested.retire_bytes(table, buffer, |user| users.push(user));
        }
        let is_on_devices = self.devices.retire(buffer, !users.is_empty());
        if users.is_empty() && !self.executors.has_copies() && !is_on_devices {
            drop(root);
            self.release_buffer(buffer);
            return Ok(());
        }
        let domain = &mut root.domain;
        let mut vacant = domain.prepare(table, failures, &[], |_, _| Ok(()))?;
        let arg =
            Arg::new(ptr::with_exposed_provenance_mut(buffer.start), buffer.bytes, Access::Out);
        vacant.fill(
            Spec { callable: Spec::NO_CALLABLE, kind: Kind::Free, traits: 0 },
            &Options::NONE,
            &[arg],
            &[],
            None,
        );
        users.into_iter().for_each(|user| domain.depend_on(user, false));
        self.arena.release_later(buffer.start, vacant.id());
        self.graph.uncounted.fetch_add(1, Relaxed);
        let hold = domain.publish(table, failures, vacant, None);
        drop(root);
        let mut batch = CompletionBatch::new(self, running.map(|running| running.thread_cx));
        batch.advance(hold);
        batch.finish();
        Ok(())
    }
}
