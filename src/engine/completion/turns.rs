//! The way of a task that commutes or reduces, from ready to its end. `graph/update_set.rs` explains
//! sets and turns.
//!
//! While the task has its turns, each of those arguments is a `DIST_INOUT` one on its accumulator, so
//! executors know nothing of sets. Its end then comes in up to three steps: it gives back its turns,
//! the copies that it has used are combined, and the reducing members before it end. So whoever sees
//! a reducing task end finds all parts up to its own in the target.

use std::ptr;
use std::sync::Arc;

use smallvec::SmallVec;

use super::CompletionBatch;
use crate::builtin::Builtin;
use crate::call::Access;
use crate::clock;
use crate::graph::{
    FailedMember, Fault, Flag, Guard, Hold, Kind, MemberPhase, Membership, Memberships, Node,
    Offer, PrivateCopy, Spec, Step, Turn, UpdateSet,
};

/// The turns of a reduction for each worker in another process. A child that finds its next task in its
/// ring needs no round trip.
const TURNS_PER_CHILD: usize = 3;

fn memberships<'a>(node: &'a mut Guard<'_>) -> &'a mut Memberships {
    node.memberships.get_or_insert_default()
}

/// Gives a node of a launch or a loop its sets, which its parent keeps.
fn join_sets_of_parent(node: &Node) {
    let parent = node.parent().expect("a domain gives sets to all other nodes");
    let sets = parent.lock().nested_sets.get_or_insert_default().find(node.args());
    memberships(&mut node.lock()).join(sets.into_iter(), node.args());
}

impl CompletionBatch<'_> {
    /// Starts a member that is ready if it can have its turns, and otherwise leaves it to a set.
    pub(super) fn take_turns(&mut self, hold: Hold) {
        let (completion, id, seq) = (self.completion, hold.id(), hold.order().seq);
        let lock = || completion.graph.table.lock(id).expect("it is held");
        let mut locked = lock();
        if memberships(&mut locked).phase == MemberPhase::Outside {
            drop(locked);
            join_sets_of_parent(&hold);
            locked = lock();
        }
        if locked.state().has(Flag::Faulted)
            || memberships(&mut locked).phase != MemberPhase::Waiting
        {
            return self.ended.push(hold);
        }
        let sets = memberships(&mut locked).all.iter().map(|it| (it.set.clone(), it.arg));
        let sets: SmallVec<[_; 2]> = sets.collect();
        let mut states: SmallVec<[_; 2]> = sets.iter().map(|(set, _)| set.lock()).collect();
        if let Some(failed) = states.iter().find_map(|state| state.failure_before(seq)) {
            locked.cancel_for(failed.id, failed.cause);
            return self.ended.push(hold);
        }
        for (state, &(_, arg)) in states.iter_mut().zip(&sets) {
            let is_reducing = hold.args()[arg].is_reduced();
            state.widen(if is_reducing { self.turns_for(&hold) } else { 1 });
        }

        let mut new = SmallVec::<[PrivateCopy; 1]>::new();
        // A set that has no memory for a copy makes another offer, or none.
        while let Some(refusing) = (0..sets.len()).find(|&at| {
            let offer = states[at].offer();
            offer.is_none()
                || offer == Some(Offer::NewCopy)
                    && completion
                        .new_copy(&hold.args()[sets[at].1])
                        .map(|it| new.push(it))
                        .is_none()
        }) {
            new.drain(..).for_each(|unused| completion.release_copy(unused.buffer));
            if states[refusing].offer().is_none() {
                return states[refusing].wait(hold, memberships(&mut locked));
            }
            states[refusing].note_lack_of_memory();
        }

        let (mut new, mut blank) = (new.into_iter(), SmallVec::<[_; 1]>::new());
        for (membership, state) in memberships(&mut locked).all.iter_mut().zip(&mut states) {
            let offer = state.offer().expect("it has just made one");
            membership.turn = state.accept(offer, || {
                let copy = new.next().expect("it was allocated");
                blank.push((copy.start, hold.args()[membership.arg]));
                copy
            });
        }
        drop(states);
        // SAFETY: this is the last hold.
        unsafe { redirect_args(&mut locked) };
        drop(locked);
        // SAFETY: each copy is new, and this task's alone.
        blank.iter().for_each(|(start, target)| unsafe { super::copies::fill(*start, target) });
        self.ready_with_turns(hold);
    }

    /// How many members like `node` keep their workers busy.
    fn turns_for(&self, node: &Node) -> usize {
        let workers = self.completion.executors.workers_for(node);
        // A copy on a device costs two transfers, which is more than a round trip.
        if matches!(node.kind(), Kind::Chip | Kind::Sub | Kind::Hosted) && !node.is_device_task() {
            workers * TURNS_PER_CHILD
        } else {
            workers
        }
    }

    /// Takes the next step towards the end of a member. Gives `hold` back when it may be concluded.
    pub(super) fn leave_sets(&mut self, mut hold: Hold) -> Option<Hold> {
        let phase = memberships(&mut hold.lock()).phase;
        if phase == MemberPhase::Started {
            hold = self.give_back_turns(hold)?;
        }
        if phase != MemberPhase::Combined {
            hold = self.follow_earlier_members(hold)?;
        }
        let (mut locked, seq) = (hold.lock(), hold.order().seq);
        let all = std::mem::take(memberships(&mut locked)).all;
        let failed = all.iter().filter(|it| hold.args()[it.arg].is_reduced());
        if let Some(failed) = { failed }.find_map(|it| it.set.lock().failure_before(seq)) {
            locked.cancel_for(failed.id, failed.cause);
        }
        let fault = locked.fault().cloned();
        drop(locked);
        fault.inspect(|fault| {
            all.iter().for_each(|it| self.note_failure(&hold, fault, &it.set, seq))
        });
        Some(hold)
    }

    /// Makes the `fault` of `node` cancel the members of `set` whose `seq` is above `after_seq`.
    fn note_failure(&self, node: &Node, fault: &Fault, set: &UpdateSet, after_seq: u64) {
        let cause = self.completion.first_cause(node.label(), fault);
        set.close();
        set.lock().note_failure(FailedMember { id: node.id(), cause, after_seq });
    }

    /// Ends the turns of a node that will not run again. Gives `hold` back if no copy holds it.
    fn give_back_turns(&mut self, mut hold: Hold) -> Option<Hold> {
        let (completion, id) = (self.completion, hold.id());
        hold.mark_started();
        let mut locked = completion.graph.table.lock(id).expect("it is held");
        let fault = self.take_final_fault(&mut locked);
        // Its nested tasks have been accounted for, and its time no longer counts.
        locked.set(Flag::Nests, false);
        locked.set(Flag::Resting, true);
        let deadline = std::mem::take(&mut locked.deadline);
        let is_combining = hold.spec().callable == Builtin::Combine.id();
        fault.iter().filter(|_| !is_combining).for_each(|fault| locked.fail(fault.clone()));
        drop(locked);
        if deadline != 0 {
            completion.timers.remove(deadline, id);
        }
        if hold.spec().has(Spec::STAGED) {
            let staging = &completion.executors.staging;
            staging.leave(&mut hold, fault.is_none(), |staged| self.send(staged));
        }

        let mut locked = hold.lock();
        // SAFETY: this is the last hold.
        unsafe { restore_args(&mut locked) };
        let all = memberships(&mut locked).all.iter_mut();
        let turns = all.map(|it| (it.set.clone(), it.arg, std::mem::take(&mut it.turn)));
        let turns: SmallVec<[_; 1]> = turns.collect();
        // The failure of a combining node is that of the members whose parts it has lost.
        locked.set(Flag::Sealed, is_combining);
        is_combining.then(|| locked.take_fault());
        drop(locked);
        let mut sets = SmallVec::<[_; 2]>::new();
        for (set, arg, mut turn) in turns {
            if let Turn::Copy(copy) = &mut turn {
                copy.contributors.push((hold.share(), arg));
                copy.is_due = clock::now() >= copy.due_at;
            }
            if let Some(fault) = fault.as_ref().filter(|_| !is_combining) {
                // The members before a reducing one only add to bytes that are lost anyway, but a
                // commuting one would read what this has left.
                let is_reducing = hold.args()[arg].is_reduced();
                self.note_failure(
                    &hold,
                    fault,
                    &set,
                    if is_reducing { hold.order().seq } else { 0 },
                );
            }
            let combined = set.lock().give_back(turn, fault.is_some());
            self.release_copies(combined, fault.as_ref());
            sets.push(set);
        }
        sets.iter().for_each(|set| self.serve(set));
        hold.release()
    }

    /// Puts a reducing member behind those that were submitted before it. Gives `hold` back if they
    /// have ended.
    fn follow_earlier_members(&mut self, hold: Hold) -> Option<Hold> {
        let (completion, id) = (self.completion, hold.id());
        let (table, mut locked) = (&completion.graph.table, hold.lock());
        let is_cancelled = locked.state().has(Flag::Cancelled);
        let memberships = memberships(&mut locked);
        memberships.phase = MemberPhase::Combined;
        let earlier =
            memberships.all.iter().filter_map(|it| it.previous).filter(|&it| !table.has_ended(it));
        let earlier: SmallVec<[u64; 2]> = earlier.collect();
        drop(locked);
        if earlier.is_empty() {
            return Some(hold);
        }
        let last = hold.wait_again(table, &earlier).release();
        if last.is_none() && is_cancelled {
            completion.release_waiters_of(id);
        }
        last
    }

    /// Does what a change of `set` has made possible.
    pub(super) fn serve(&mut self, set: &Arc<UpdateSet>) {
        loop {
            let step = set.lock().next_step();
            match step {
                Some(Step::Start(member)) => self.take_turns(member),
                Some(Step::Combine(copies)) => self.combine(set, copies),
                Some(Step::Discard(copies)) => self.release_copies(copies, None),
                None => return,
            }
        }
    }
}

/// Points the arguments of a member at the accumulators that it has been given.
///
/// # Safety
/// The caller has the last hold.
unsafe fn redirect_args(node: &mut Guard<'_>) {
    // The chunks of a loop commute or reduce in turn.
    let keeps_access = node.node().options().is_loop;
    let mut memberships = node.memberships.take().expect("it has joined its sets");
    // SAFETY: by the contract.
    let args = unsafe { node.args_mut() };
    for (index, arg) in args.iter_mut().enumerate().filter(|(_, arg)| arg.is_update()) {
        memberships.originals.push((index, arg.ptr.expose_provenance(), arg.access));
        arg.access = if keeps_access { arg.access } else { Access::InOut as u32 };
    }
    for Membership { arg, turn, .. } in &memberships.all {
        if let Turn::Copy(copy) = turn {
            args[*arg].ptr = ptr::with_exposed_provenance_mut(copy.start);
        }
    }
    memberships.phase = MemberPhase::Started;
    node.memberships = Some(memberships);
}

/// Undoes [`redirect_args`].
///
/// # Safety
/// As there.
unsafe fn restore_args(node: &mut Guard<'_>) {
    let memberships = memberships(node);
    memberships.phase = MemberPhase::Returned;
    for (index, address, access) in std::mem::take(&mut memberships.originals) {
        // SAFETY: by the contract.
        let arg = unsafe { &mut node.args_mut()[index] };
        (arg.ptr, arg.access) = (ptr::with_exposed_provenance_mut(address), access);
    }
}
