//! A rank's side of the [`Courier`]. A rank in between unpacks a result and packs it again, so
//! nothing is kept here but the parameters of unfinished tasks.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::link::Channel;
use super::wire::{Reply, TaskMessage};
use crate::engine::Courier;

#[derive(Default)]
pub(super) struct CourierSender {
    courier: Option<(u32, Arc<dyn Courier>)>,
    /// By ticket.
    params: FxHashMap<u64, Box<[u8]>>,
}

impl CourierSender {
    pub(super) fn new(courier: Option<Arc<dyn Courier>>) -> Self {
        Self { courier: courier.map(|it| (it.callable().0 as u32, it)), ..Self::default() }
    }

    #[inline]
    pub(super) fn expect(&mut self, message: &TaskMessage<'_>) {
        if self.courier.as_ref().is_some_and(|(callable, _)| *callable == message.callable[0]) {
            self.params.insert(message.ticket, message.params.into());
        }
    }

    /// Sends what the courier packs for task `ticket`, ahead of the task's `Done`.
    #[inline]
    pub(super) fn send(&mut self, ticket: u64, channel: &mut Channel) {
        if let Some((_, courier)) = &self.courier
            && let Some(params) = self.params.remove(&ticket)
        {
            courier.pack(&params, &mut |packed| {
                Reply::CourierResult(packed.into()).write(&mut channel.out)
            });
        }
    }
}
