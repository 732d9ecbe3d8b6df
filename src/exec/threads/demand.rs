//! Those who wait for permits, and the deferral of wake-ups: the part of `permits.rs` that has a lock.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Reservation;
use super::gangs::{Gangs, Shape};
use super::idle::{IdleSet, Numbered};
use super::parker::{Grant, Parker};
use crate::clock::{self, NEVER};

// The bits of `Demand::flags`.
/// Somebody may be served by a permit that becomes free, or by a thread that parks.
pub(super) const WAITING: u32 = 1;
/// Free permits are kept for someone who comes before a caller.
pub(super) const RESERVED: u32 = 2;
/// They are kept for a gang.
pub(super) const GATHERING: u32 = 4;
/// No thread is woken to search, so that a caller keeps its CPU.
pub(super) const DEFERRED: u32 = 8;
/// The last member of a gang is deferred.
pub(super) const HAS_MEMBER: u32 = 16;

/// What there is to grant. Other threads put and take at any time.
pub(super) struct Supply<S, M> {
    pub(super) free: IdleSet<S>,
    pub(super) parked: IdleSet<Arc<Parker<S, M>>>,
}

/// For each member of a gang, a permit and a thread.
type Pairs<S, M> = SmallVec<[(S, Arc<Parker<S, M>>); 8]>;

impl<S: Numbered, M> Supply<S, M> {
    /// Takes a permit, and the thread `index` or any. If no thread is there, it puts the permit back,
    /// and the caller must do what follows any addition to the supply.
    pub(super) fn take_pair(&self, index: Option<usize>) -> Option<(S, Arc<Parker<S, M>>)> {
        let permit = self.free.take_any()?;
        match index.map_or_else(|| self.parked.take_any(), |index| self.parked.take(index)) {
            Some(parker) => Some((permit, parker)),
            None => {
                self.free.put(permit);
                None
            }
        }
    }

    fn fits(&self, Shape { size, first }: Shape) -> bool {
        self.free.len() >= size
            && match first {
                Some(first) => (first..first + size).all(|index| self.parked.contains(index)),
                None => self.parked.len() >= size,
            }
    }

    /// Takes all that a gang needs, or nothing.
    fn take_for(&self, Shape { size, first }: Shape) -> Option<Pairs<S, M>> {
        let pairs: Pairs<S, M> =
            (0..size).map_while(|rank| self.take_pair(first.map(|first| first + rank))).collect();
        if pairs.len() == size {
            return Some(pairs);
        }
        for (permit, parker) in pairs {
            self.free.put(permit);
            self.parked.put(parker);
        }
        None
    }
}

/// A member of a gang that has started, and the thread that runs it unless a caller does.
pub(crate) struct DeferredMember<S, M> {
    pub(crate) member: M,
    pub(crate) permit: S,
    pub(crate) parker: Arc<Parker<S, M>>,
}

pub(super) struct Demand<S, M> {
    pub(super) claimants: VecDeque<Arc<Parker<S, M>>>,
    pub(super) gangs: Gangs<M>,
    /// Set while the first gang has to wait. It says when free permits are kept for that gang.
    pub(super) reservation: Option<Reservation>,
    /// When the supervisor will next advance the reservation.
    pub(super) next_advance: u64,
    pub(super) deferred: bool,
    pub(super) deferred_member: Option<DeferredMember<S, M>>,
    /// Whether a `tick` is due without another alarm.
    pub(super) ticking: bool,
    pub(super) quit: bool,
}

impl<S: Numbered, M> Demand<S, M> {
    pub(super) fn new() -> Self {
        Self {
            claimants: VecDeque::new(),
            gangs: Gangs::default(),
            reservation: None,
            next_advance: NEVER,
            deferred: false,
            deferred_member: None,
            ticking: false,
            quit: false,
        }
    }

    /// What other threads have to know of it after [`Demand::serve`].
    pub(super) fn flags(&self) -> u32 {
        let is_gathering = self.reservation.as_ref().is_some_and(Reservation::holding);
        let is_reserved = self.quit || !self.claimants.is_empty() || is_gathering;
        [
            (WAITING, is_reserved || self.reservation.is_some()),
            (RESERVED, is_reserved),
            (GATHERING, is_gathering),
            (DEFERRED, self.deferred),
            (HAS_MEMBER, self.deferred_member.is_some()),
        ]
        .into_iter()
        .filter_map(|(flag, is_set)| is_set.then_some(flag))
        .sum()
    }

    /// Grants what `supply` has to claimants, and then to gangs. `caller_needs` is the number of free
    /// permits that leave a CPU for the caller, if one is present. True if the supervisor must be woken.
    pub(super) fn serve(&mut self, supply: &Supply<S, M>, caller_needs: Option<usize>) -> bool {
        while !self.claimants.is_empty()
            && let Some(permit) = supply.free.take_any()
        {
            self.claimants.pop_front().expect("there is one").give(Grant::Permit(permit));
        }
        let has_new_reservation = self.serve_gangs(supply, caller_needs.unwrap_or(0));
        if self.quit || caller_needs.is_none() {
            self.end_deferral();
        }
        while self.quit
            && let Some(parker) = supply.parked.take_any()
        {
            parker.give(Grant::Quit);
        }
        has_new_reservation | (self.deferred && !std::mem::replace(&mut self.ticking, true))
    }

    /// Starts the gangs that have enough permits and parked threads. Later gangs may overtake the
    /// first, except while `reservation` keeps the permits for it. Returns true if the supervisor
    /// must be woken to time a new reservation. In a stream of gangs it is due anyway.
    fn serve_gangs(&mut self, supply: &Supply<S, M>, caller_needs: usize) -> bool {
        // A permit that has become free since the claimants were served is still theirs.
        let has_claimants = !self.claimants.is_empty();
        let fits = |shape| !has_claimants && supply.fits(shape);
        while let Some(first) = self.gangs.first(|_| true) {
            if fits(first) {
                if self.start_gang(supply, first, caller_needs) {
                    self.reservation = None;
                }
                continue;
            }
            let Some(reservation) = &self.reservation else {
                let now = clock::now();
                let ends = self.reservation.insert(Reservation::new(now)).advance(now);
                let is_sooner = ends < self.next_advance;
                self.next_advance = self.next_advance.min(ends);
                return is_sooner;
            };
            match self.gangs.first(|shape| !reservation.holding() && fits(shape)) {
                Some(later) => self.start_gang(supply, later, caller_needs),
                None => return false,
            };
        }
        self.reservation = None;
        false
    }

    /// If it leaves fewer permits free than `caller_needs`, the last member is deferred. False if
    /// another thread has just taken something that the gang needs.
    fn start_gang(&mut self, supply: &Supply<S, M>, shape: Shape, caller_needs: usize) -> bool {
        let Some(pairs) = supply.take_for(shape) else { return false };
        let defers = supply.free.len() < caller_needs
            && shape.first.is_none()
            && self.deferred_member.is_none();
        let members = self.gangs.pop(shape).into_iter().enumerate();
        for ((rank, member), (permit, parker)) in members.zip(pairs) {
            if defers && rank + 1 == shape.size {
                (self.deferred, self.deferred_member) =
                    (true, Some(DeferredMember { member, permit, parker }));
            } else {
                parker.give(Grant::Member(permit, member));
            }
        }
        true
    }

    pub(super) fn start_deferred_member(&mut self) {
        if let Some(DeferredMember { member, permit, parker }) = self.deferred_member.take() {
            parker.give(Grant::Member(permit, member));
        }
    }

    /// Ends the deferral of wake-ups. True if there was one.
    pub(super) fn end_deferral(&mut self) -> bool {
        self.start_deferred_member();
        std::mem::take(&mut self.deferred)
    }
}
