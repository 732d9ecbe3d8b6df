//! Waiting for the hosts of a worker of level 4 or above: for data to come home, or for an answer.

use std::sync::{Arc, OnceLock};

use super::{Goal, Waits};
use crate::Result;
use crate::clock::NEVER;
use crate::engine::context::Context;
use crate::engine::hosts::{Findings, Note, Question, Then};
use crate::error::{ensure, error};
use crate::exec::devices::Awaited;
use crate::exec::threads::Topic;
use crate::memory::directory::Residence;

pub(super) struct Reply<'a, T>(pub(super) &'a OnceLock<T>);

impl<T> Goal for Reply<'_, T> {
    fn is_reached(&mut self) -> bool {
        self.0.get().is_some()
    }

    fn topic(&self) -> Topic {
        Topic::Hosts
    }
}

impl Waits {
    /// Makes the caller's buffers current, at least those of `awaited`. False if that is not done
    /// by `deadline`, or if this thread is in a callback, which cannot wait for it.
    #[inline]
    pub(crate) fn write_back(&self, awaited: Awaited, deadline: u64) -> Result<bool> {
        if self.completion.devices.is_active() {
            return self.write_back_from_devices(awaited, deadline);
        }
        if self.executors.hosts.as_ref().is_none_or(|hosts| hosts.is_written_back()) {
            return Ok(true);
        }
        if matches!(self.life.context(), Context::Callback(_)) {
            return Ok(false);
        }
        Ok(self.ask_hosts(deadline, Note::WriteBack)?.is_some())
    }

    #[inline(never)]
    fn ask_hosts<T: Clone + Send + Sync + 'static>(
        &self,
        deadline: u64,
        note: impl FnOnce(Then<T>) -> Note,
    ) -> Result<Option<T>> {
        let reply = Arc::new(OnceLock::new());
        let (theirs, waiters) = (reply.clone(), self.graph.waiters.clone());
        self.executors.tell_hosts(note(Box::new(move |result| {
            let _ = theirs.set(result);
            drop(theirs);
            waiters.wake(Topic::Hosts);
        })));
        self.block(self.life.context(), &mut Reply(&reply), deadline, false)?;
        Arc::try_unwrap(reply)
            .map_or_else(|shared| shared.get().cloned(), OnceLock::into_inner)
            .transpose()
    }

    /// The answers of all hosts.
    pub(crate) fn survey(&self, question: Question) -> Result<Findings> {
        ensure!(
            !self.life.contexts().any(|context| matches!(context, Context::Callback(_))),
            "a completion callback cannot wait for the hosts"
        );
        Ok(self.ask_hosts(NEVER, |then| Note::Survey(question, then))?.unwrap_or_default())
    }

    /// Says what the caller does with `bytes` from `start` between tasks. It returns when they are
    /// as `residence` promises.
    pub fn set_residence(
        &self,
        start: *const u8,
        bytes: usize,
        residence: Residence,
    ) -> Result<()> {
        self.life.check_running()?;
        let (context, start) = (self.life.context(), start.addr());
        ensure!(
            !matches!(context, Context::Callback(_)),
            "a completion callback cannot set a residence"
        );
        let end = start.checked_add(bytes).filter(|_| bytes <= crate::limits::MAX_ARG_BYTES);
        let end = end.ok_or_else(|| error!(InvalidArgument, "`bytes` overflows: it is {bytes}"))?;
        ensure!(start != 0 || bytes == 0, "`ptr` is NULL");
        if bytes != 0 && self.executors.has_copies() {
            self.executors.tell_hosts(Note::Reside(start..end, residence));
            self.ask_hosts(NEVER, Note::WriteBack)?;
        }
        if bytes != 0 { self.set_residence_on_devices(start..end, residence) } else { Ok(()) }
    }
}
