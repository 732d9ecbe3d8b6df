//! Waiting for data to come home from the chips' devices.

use std::ops::Range;
use std::sync::{Arc, OnceLock};

use super::Waits;
use super::hosts::Reply;
use crate::clock::NEVER;
use crate::engine::context::{Context, thread_key};
use crate::exec::devices::{Asker, Awaited, Needs, Then};
use crate::exec::threads::Topic;
use crate::graph::Client;
use crate::graph::tile::Tile;
use crate::memory::directory::Residence;
use crate::{Error, Result};

impl Waits {
    /// [`Waits::write_back`] below level 4. Inside a task, that task's own bytes come home whatever
    /// their residence, since it may use them next.
    #[inline(never)]
    pub(super) fn write_back_from_devices(&self, awaited: Awaited, deadline: u64) -> Result<bool> {
        let (devices, context) = (&self.completion.devices, self.life.context());
        let own = context.task().map(|running| Needs::of(running.hold, running.hold.args()));
        let needs =
            own.unwrap_or_default().with_write_back((!devices.is_settled()).then_some(awaited));
        if needs.is_empty() {
            return Ok(true);
        }
        let reply = Arc::new(OnceLock::new());
        let (theirs, waiters) = (reply.clone(), self.graph.waiters.clone());
        let answer = Box::new(move |loss| {
            let _ = theirs.set(loss);
            waiters.wake(Topic::Hosts);
        });
        devices.bring_home(needs, Then::Call(answer));
        if reply.get().is_none() && !matches!(context, Context::Callback(_)) {
            self.block(context, &mut Reply(&reply), deadline, false)?;
        }
        reply.get().map_or(Ok(false), |loss| loss.clone().map_or(Ok(true), Err))
    }

    /// [`Waits::set_residence`] below level 4.
    pub(super) fn set_residence_on_devices(
        &self,
        bytes: Range<usize>,
        residence: Residence,
    ) -> Result<()> {
        let (devices, tile) = (&self.completion.devices, Tile::span(bytes.start, bytes.len()));
        devices.set_residence(tile, residence);
        if devices.has_records() {
            self.write_back_from_devices(Awaited::All, NEVER)?;
        }
        self.with_losses(Ok(()), || Asker::Bytes(tile))
    }

    /// The `outcome` of a wait, with the lost bytes that `asker` has to be told of.
    #[inline]
    pub(crate) fn with_losses(
        &self,
        outcome: Result<()>,
        asker: impl FnOnce() -> Asker,
    ) -> Result<()> {
        match self.completion.devices.is_settled() {
            true => outcome,
            false => add_loss(outcome, self.completion.devices.report_losses(asker())),
        }
    }
}

/// Who asks for task `id` in `context`.
pub(super) fn asker(context: Context<'_>, id: u64) -> Asker {
    match context {
        Context::Task(running) => Asker::Inside(id, running.hold.id()),
        Context::Callback(_) => Asker::Callback(id, Client::NONE),
        Context::Outside | Context::Guest => Asker::Task(id, Client::thread(thread_key())),
    }
}

#[cold]
fn add_loss(outcome: Result<()>, loss: Option<Error>) -> Result<()> {
    match (outcome, loss) {
        (Ok(()), Some(loss)) => Err(loss),
        (Err(error), Some(loss)) if !error.message().contains(loss.message()) => {
            Err(Error::new(error.kind(), format!("{error}; also, {loss}")))
        }
        (outcome, _) => outcome,
    }
}
