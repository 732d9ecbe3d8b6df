//! The nodes and the waits that need bytes at home.

use std::collections::VecDeque;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::Released;
use super::copies::Copies;
use super::coverage::{Awaited, Coverage};
use super::task::epoch_of;
use super::transfers::Waiter;
use crate::graph::tile::Tile;
use crate::graph::{Fault, Hold, Kind, Node};
use crate::{Arg, Error};

#[derive(Clone, Copy)]
enum Need {
    /// See [`Copies::use_at_home`].
    Use {
        reads: bool,
        writes: bool,
        keeps_values: bool,
    },
    Release,
    Settle,
}

/// What has to be so before something can go on.
#[derive(Default)]
pub(crate) struct Needs {
    left: SmallVec<[(Tile, Need); 4]>,
    epoch: u32,
    write_back: Option<Awaited>,
}

impl Needs {
    /// Those of code on the host that has `args`, and belongs to `node`. An argument with
    /// `DIST_ARG_NO_COPY` counts, since it may be the caller's own shared memory.
    pub(crate) fn of(node: &Node, args: &[Arg]) -> Self {
        let need = |arg: &Arg| match node.kind() {
            Kind::Free => Need::Release,
            // Whoever completes an event may have written its outputs already.
            kind => Need::Use {
                reads: arg.reads(),
                writes: arg.writes(),
                keeps_values: arg.reads() || kind != Kind::Event,
            },
        };
        let on_host = args.iter().filter(|arg| !arg.is_on_device());
        let left = on_host.filter_map(|arg| Some((Tile::of(arg)?, need(arg)))).collect();
        Self { left, epoch: epoch_of(node), write_back: None }
    }

    /// The same with a *write-back* for some tasks. That brings home what the caller may read once
    /// they have ended, and drops the copies of what it may then write.
    pub(crate) fn with_write_back(self, write_back: Option<Awaited>) -> Self {
        Self { write_back, ..self }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.left.is_empty() && self.write_back.is_none()
    }
}

/// What goes on once its needs are met. A node that would read lost bytes gets a fault.
pub(crate) enum Then {
    /// The last hold on a ready node.
    Start(Hold),
    /// The last hold on a node that is about to end.
    End(Hold),
    /// It runs under the lock, and is given the loss, if any.
    Call(Box<dyn FnOnce(Option<Error>) + Send>),
}

struct Request {
    needs: Needs,
    then: Then,
    loss: Option<Error>,
    /// Whether its write-back settles everything.
    is_total: bool,
}

impl Request {
    /// Starts the transfers that are missing, and keeps the needs that wait for them. True if none is
    /// left.
    fn pursue(&mut self, copies: &mut Copies, coverage: &mut Coverage, key: u64) -> bool {
        let (mut latest, mut has_settled) = (None, false);
        self.needs.left.retain(|&mut (tile, need)| {
            let pending = match need {
                Need::Use { .. } if self.loss.is_some() => None,
                Need::Use { reads, writes, keeps_values } => copies
                    .use_at_home(tile, (reads, writes, keeps_values), self.needs.epoch)
                    .map_err(|loss| self.loss = Some(loss))
                    .unwrap_or(None),
                Need::Release => copies.release(tile),
                Need::Settle => copies.settle(tile),
            };
            if matches!(need, Need::Settle) && pending.is_none() {
                coverage.settled(tile);
                has_settled = true;
            }
            latest = latest.max(pending);
            pending.is_some()
        });
        if has_settled && latest.is_none() {
            coverage.sweep();
        }
        latest.inspect(|&transfer| copies.transfers.wait_for(transfer, Waiter::Home(key))).is_none()
    }

    /// Gives the node that may go on, if it is for one.
    fn finish(self) -> Option<Then> {
        match (self.then, self.loss) {
            (Then::Call(call), loss) => {
                call(loss);
                None
            }
            (Then::Start(hold) | Then::End(hold), Some(loss)) => {
                hold.lock().fail(Fault::own(loss));
                Some(Then::End(hold))
            }
            (then, None) => Some(then),
        }
    }

    fn release(self, released: &mut Released) {
        match self.finish() {
            Some(Then::Start(hold)) => released.at_home.push(hold),
            Some(Then::End(hold)) => released.ended.push(hold),
            _ => {}
        }
    }
}

#[derive(Default)]
pub(super) struct HomeRequests {
    /// Those that wait, by their keys.
    waiting: FxHashMap<u64, Request>,
    /// The keys of those among them that settle everything, oldest first.
    write_backs: VecDeque<u64>,
    pub(super) coverage: Coverage,
    /// The key of the latest that settles bytes of which `coverage` knows nothing.
    blind_key: u64,
    last_key: u64,
}

impl HomeRequests {
    /// Whether no write-back that has taken the dirty pieces is under way.
    pub(super) fn is_idle(&self) -> bool {
        self.write_backs.is_empty()
    }

    /// See [`super::Devices::bring_home`].
    pub(super) fn add(
        &mut self,
        copies: &mut Copies,
        mut needs: Needs,
        then: Then,
    ) -> Option<Then> {
        self.last_key += 1;
        let (key, mut is_total) = (self.last_key, false);
        if let Some(awaited) = needs.write_back {
            let is_blind = self.write_backs.front().is_some_and(|&it| it <= self.blind_key);
            let marks = self.coverage.marks_of(awaited).filter(|_| !is_blind);
            // It cleans the directory if that costs no further wait, so that later waits are quick.
            is_total = marks.is_none_or(|marks| self.is_idle() && self.coverage.are_all(marks));
            if self.coverage.recover() {
                self.blind_key = key;
            }
            let mut tiles = self.coverage.tiles(marks.unwrap_or(!0));
            tiles.extend(is_total.then(|| copies.take_dirty()).into_iter().flatten());
            copies.vacate_unused();
            needs.left.extend(tiles.into_iter().map(|tile| (tile, Need::Settle)));
        }
        let mut request = Request { needs, then, loss: None, is_total };
        if request.pursue(copies, &mut self.coverage, key) && (!is_total || self.is_idle()) {
            return request.finish();
        }
        self.waiting.insert(key, request);
        self.write_backs.extend(is_total.then_some(key));
        None
    }

    /// Goes on with request `key`, whose transfer is over.
    pub(super) fn retry(&mut self, copies: &mut Copies, key: u64, released: &mut Released) {
        let request = self.waiting.get_mut(&key).expect("it waits for one transfer at a time");
        if request.pursue(copies, &mut self.coverage, key) && !request.is_total {
            self.waiting.remove(&key).expect("it was there").release(released);
        }
        while let Some(key) =
            self.write_backs.pop_front_if(|key| self.waiting[key].needs.left.is_empty())
        {
            self.waiting.remove(&key).expect("it was there").release(released);
        }
    }
}
