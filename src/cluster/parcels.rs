//! A rank's side of the [`Courier`]. A rank in between unpacks a parcel and packs it again, so
//! nothing is kept here but the parameters of unfinished tasks.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::link::Line;
use super::wire::{Order, Reply};
use crate::worker::Courier;

#[derive(Default)]
pub(super) struct Parcels {
    courier: Option<(u32, Arc<dyn Courier>)>,
    /// By ticket.
    params: FxHashMap<u64, Box<[u8]>>,
}

impl Parcels {
    pub(super) fn new(courier: Option<Arc<dyn Courier>>) -> Self {
        Self { courier: courier.map(|it| (it.callable().0 as u32, it)), ..Self::default() }
    }

    #[inline]
    pub(super) fn expect(&mut self, order: &Order<'_>) {
        if self.courier.as_ref().is_some_and(|(callable, _)| *callable == order.callable[0]) {
            self.params.insert(order.ticket, order.params.into());
        }
    }

    /// Sends what the task `ticket` has left, ahead of its end.
    #[inline]
    pub(super) fn send(&mut self, ticket: u64, line: &mut Line) {
        if let Some((_, courier)) = &self.courier
            && let Some(params) = self.params.remove(&ticket)
        {
            courier.pack(&params, &mut |parcel| Reply::Parcel(parcel.into()).write(&mut line.out));
        }
    }
}
