//! The private copies of reductions: arena buffers that start as the identity, and are combined into
//! their target by a thread task of the submitter's process.

use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::{Completion, CompletionBatch};
use crate::builtin::Builtin;
use crate::call::{Access, Arg};
use crate::clock::{self, MS};
use crate::engine::reductions::Reduction;
use crate::error::error;
use crate::exec::devices::epoch_of;
use crate::graph::tile::Tile;
use crate::graph::{
    Fault, Kind, MemberPhase, Membership, Options, Order, PrivateCopy, Spec, Turn, UpdateSet,
    Vacant,
};
use crate::memory::Owner;
use crate::{Result, log};

/// A copy keeps the address of its target modulo this, as a staged one does.
const ALIGNMENT: usize = 64;
/// A copy takes at most one part in this many of the arena's free memory, which is the user's first.
const SHARE_OF_ARENA: usize = 4;
/// How long a copy may keep its members from ending while others are waiting for it: this, and so
/// many nanoseconds for each byte. Making and combining it then costs about a hundredth of that.
const LIFETIME: u64 = 2 * MS;
const LIFETIME_PER_BYTE: u64 = 64;

/// Makes the new copy of `target` at `start` the identity.
///
/// # Safety
/// Nothing else uses the copy.
pub(super) unsafe fn fill(start: usize, target: &Arg) {
    let (reduction, tile) =
        Reduction::of(target.access).zip(Tile::of(target)).expect("it was checked");
    // SAFETY: by the contract, and new arena memory is zero.
    unsafe { reduction.fill(Tile { start, ..tile }) };
}

impl Completion {
    /// `None` if the arena has too little room.
    pub(super) fn new_copy(&self, target: &Arg) -> Option<PrivateCopy> {
        let tile = Tile::of(target)?;
        let offset = tile.start % ALIGNMENT;
        let bytes = offset + (tile.end() - tile.start);
        let room = (self.arena.region().len() - self.arena.in_use()) / SHARE_OF_ARENA;
        let buffer = (bytes <= room).then(|| self.arena.try_alloc(bytes))??.address;
        let due_at = clock::now() + LIFETIME + tile.area() as u64 * LIFETIME_PER_BYTE;
        let (start, contributors) = (buffer + offset, Vec::new());
        Some(PrivateCopy { buffer, start, contributors, due_at, is_due: false })
    }

    fn disown_copy(&self, buffer: usize) -> Tile {
        self.arena.drop_owner(Owner::User(buffer)).ok().flatten().expect("a copy has one owner")
    }

    /// Frees a copy that no other host has.
    pub(super) fn release_copy(&self, buffer: usize) {
        self.release_buffer(self.disown_copy(buffer));
    }

    /// Adds a node that users do not see. `fill` writes it.
    fn add_hidden(
        &self,
        order: Order,
        fill: impl FnOnce(&mut Vacant),
    ) -> Result<crate::graph::Hold> {
        let (mut fill, mut hold) = (Some(fill), None);
        self.internal_nodes.lock().add(&self.graph.table, 1, |_, mut vacant| {
            fill.take().into_iter().for_each(|fill| fill(&mut vacant));
            self.graph.uncounted.fetch_add(1, Relaxed);
            hold = Some(vacant.publish_ready(order));
        })?;
        Ok(hold.expect("it was given a slot"))
    }
}

impl CompletionBatch<'_> {
    /// Starts the node that combines `copies` into the target of `set`, which has been taken for it.
    pub(super) fn combine(&mut self, set: &Arc<UpdateSet>, copies: Vec<PrivateCopy>) {
        let (completion, (member, index)) = (self.completion, &copies[0].contributors[0]);
        // Its shape stays valid, since the copy holds the member.
        let (target, order) = (member.args()[*index], member.order());
        let target = Arg { flags: target.flags & !Arg::DEVICE, ..target };
        let args = copies.iter().map(|copy| {
            let ptr = ptr::with_exposed_provenance_mut(copy.start);
            Arg { ptr, access: Access::In as u32, ..target }
        });
        let args: Vec<_> =
            [Arg { access: Access::InOut as u32, ..target }].into_iter().chain(args).collect();
        let (priority, epoch) = (member.options().priority, epoch_of(member));
        let mut options = Options { is_in_set: true, priority, epoch, ..Options::NONE };
        let mut spec =
            Spec { callable: Builtin::Combine.id(), kind: Kind::Thread, traits: Spec::OPTIONS };
        if let Some(hosts) = &completion.executors.hosts {
            // The first host is this process, which has the user's operation.
            (spec.kind, options.host) = (Kind::Hosted, Some(0));
            let is_foreign = !completion.arena.is_shared(target.ptr.addr());
            spec.set(Spec::STAGED, is_foreign && hosts.staged_at_once() != 0);
        }
        let mut turn = Turn::Combining(copies);
        let added = completion.add_hidden(order, |vacant| {
            vacant.fill(spec, &options, &args, bytemuck::bytes_of(&target.access), None);
            let memberships = vacant.notes().memberships.get_or_insert_default();
            let turn = std::mem::take(&mut turn);
            memberships.all.push(Membership { turn, ..Membership::new(set.clone(), None) });
            memberships.phase = MemberPhase::Started;
        });
        match added {
            Ok(hold) => self.ready_with_turns(hold),
            Err(why) => {
                let copies = set.lock().give_back(turn, true);
                self.release_copies(copies, Some(&Fault::own(why)));
            }
        }
    }

    /// Frees `copies`, and lets their members end. They fail if the `fault` of a combining node is given.
    pub(super) fn release_copies(&mut self, copies: Vec<PrivateCopy>, fault: Option<&Fault>) {
        let error = fault.map(|fault| {
            let lost = error!(TaskFailed, "lost its part of a reduction: combining it {fault}");
            crate::Error::new(fault.kind(), lost.message())
        });
        for PrivateCopy { buffer, contributors, .. } in copies {
            self.free_copy(buffer);
            // The batch ends the last first.
            for (member, _) in contributors.into_iter().rev() {
                error.iter().for_each(|error| member.lock().fail(Fault::own(error.clone())));
                self.advance(member);
            }
        }
    }

    fn free_copy(&mut self, buffer: usize) {
        let completion = self.completion;
        let whole @ Tile { start, bytes, .. } = completion.disown_copy(buffer);
        if !completion.executors.has_copies() && !completion.devices.retire(whole, false) {
            return completion.release_buffer(whole);
        }
        // The hosts or the devices have to forget it first.
        let arg = Arg::new(ptr::with_exposed_provenance_mut(start), bytes, Access::Out);
        let spec = Spec { callable: Spec::NO_CALLABLE, kind: Kind::Free, traits: 0 };
        let fill = |vacant: &mut Vacant| vacant.fill(spec, &Options::NONE, &[arg], &[], None);
        match completion.add_hidden(Order::default(), fill) {
            Ok(hold) => self.ready(hold),
            Err(error) => log::error!("a buffer is lost: {error}"),
        }
    }
}
