//! The communicator of a group task, which a member makes when it first asks for it.
//!
//! Each child has a rank slot for life, which its pool assigns before it posts a group. Threads
//! have none: the first member to ask takes a [`SlotBlock`] with a slot for each member.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::{LazyLock, OnceLock};

use memmap2::MmapMut;
use smallvec::SmallVec;

use super::rank_slot::{RankSlot, RankSlots, State, Tag};
use super::{Comm, SharedMemory};
use crate::call::{Function, Place, Work};
use crate::error::error;
use crate::sync::{Mutex, MutexGuard};
use crate::{Call, Error, Result};

/// Where a child has its slot.
pub(crate) struct ChildSlot {
    pub(crate) slots: RankSlots,
    pub(crate) index: usize,
    /// The memory that every child may write.
    pub(crate) shared: [Range<usize>; 2],
}

/// The rank slots of one group of threads. It is reused for later groups.
struct SlotBlock {
    _memory: MmapMut,
    slots: RankSlots,
    capacity: usize,
    /// How many groups have had it.
    uses: u64,
}

/// A group of threads of which some member has asked for the communicator or has returned.
struct ThreadGroup {
    /// The address of its stop flag.
    key: usize,
    running: u32,
    /// The members that have succeeded.
    gone: SmallVec<[u32; 8]>,
    block: Option<SlotBlock>,
}

#[derive(Default)]
struct Registry {
    groups: Vec<ThreadGroup>,
    spare: Option<SlotBlock>,
}

/// The groups of one worker's threads.
#[derive(Default)]
pub(crate) struct ThreadGroups(Mutex<Registry>);

impl ThreadGroups {
    /// The registry, and the index in it of the group of `member`.
    fn open(&self, member: &Member<'_>) -> (MutexGuard<'_, Registry>, usize) {
        let mut registry = self.0.lock();
        let (groups, key) = (&mut registry.groups, ptr::from_ref(member.stop).addr());
        let index = groups.iter().position(|group| group.key == key).unwrap_or_else(|| {
            let gone = SmallVec::new();
            groups.push(ThreadGroup { key, running: member.size, gone, block: None });
            groups.len() - 1
        });
        (registry, index)
    }

    fn join(&self, member: &Member<'_>) -> Result<Comm> {
        let (mut registry, index) = self.open(member);
        let (Registry { groups, spare }, size) = (&mut *registry, member.size as usize);
        let group = &mut groups[index];
        let block = match &mut group.block {
            Some(block) => block,
            none => {
                let mut block =
                    spare.take_if(|it| it.capacity >= size).map_or_else(|| new_block(size), Ok)?;
                block.uses += 1;
                block.slots.assign(block.uses, 0..size);
                for &rank in &group.gone {
                    block.slots.get(rank as usize).leave(Tag::numbered(block.uses), State::Left);
                }
                none.insert(block)
            }
        };
        let (rank, tag) = (member.rank as usize, Tag::numbered(block.uses));
        Ok(Comm::new(rank, tag, block.slots.first(size), SharedMemory::All))
    }

    fn leave(&self, member: &Member<'_>, has_succeeded: bool) {
        let (mut registry, index) = self.open(member);
        let group = &mut registry.groups[index];
        match &group.block {
            _ if !has_succeeded => {}
            Some(block) => {
                block.slots.get(member.rank as usize).leave(Tag::numbered(block.uses), State::Left);
            }
            None => group.gone.push(member.rank),
        }
        group.running -= 1;
        if group.running == 0
            && let Some(block) = registry.groups.swap_remove(index).block
        {
            registry.spare = Some(block);
        }
    }
}

fn new_block(capacity: usize) -> Result<SlotBlock> {
    let mut memory = MmapMut::map_anon(RankSlots::bytes(capacity))
        .map_err(|cause| Error::system("map the memory of a communicator", cause))?;
    let start = memory.as_mut_ptr().expose_provenance();
    // SAFETY: the pages are new, and the block is kept until its last member has returned.
    let slots = unsafe { RankSlots::at(start..start + memory.len()) };
    Ok(SlotBlock { _memory: memory, slots, capacity, uses: 0 })
}

impl ChildSlot {
    fn join(&self, member: &Member<'_>) -> Result<Comm> {
        let own = self.slots.get(self.index);
        let tag = own.holder().0;
        let mut found = vec![None; member.size as usize];
        let mut foreign = None;
        for slot in self.slots.iter() {
            match slot.holder() {
                (its, rank) if its == tag && rank < found.len() => found[rank] = Some(slot),
                _ => foreign = Some(slot),
            }
        }
        // A member whose slot has passed to another group has left. Any slot with another tag reads
        // as `State::Left`, so one of those stands in for it.
        let slots = found.into_iter().map(|slot| slot.or(foreign).map(ptr::from_ref));
        let slots = slots.collect::<Option<Box<[*const RankSlot]>>>();
        let slots = slots.filter(|slots| ptr::eq(slots[member.rank as usize], own));
        let slots = slots.ok_or_else(|| error!(Internal, "the group's memory was overwritten"))?;
        Ok(Comm::new(member.rank as usize, tag, slots, SharedMemory::Only(self.shared.clone())))
    }

    /// The slot may serve another group as soon as the member has returned, so the member first
    /// waits until no peer is reading it. After a failure the pool waits instead.
    fn leave(&self, member: &Member<'_>) {
        let own = self.slots.get(self.index);
        own.leave(own.holder().0, State::Left);
        if let Some(comm) = member.comm.get().and_then(|it| it.as_ref().ok()) {
            comm.wait_for_readers();
        }
    }
}

#[derive(Clone, Copy)]
enum SlotSource<'a> {
    Threads(&'a ThreadGroups),
    Children(&'a ChildSlot),
}

/// One member of a group task, while it runs.
struct Member<'a> {
    source: SlotSource<'a>,
    rank: u32,
    size: u32,
    stop: &'a AtomicU32,
    comm: OnceLock<Result<Comm>>,
}

impl SlotSource<'_> {
    /// A member that fails does not say that it has left. The engine stops the others once it has
    /// the cause, which their own failures would otherwise race with.
    #[inline(never)]
    fn call(
        self,
        function: &Function,
        work: Work<'_>,
        place: Place,
        stop: &AtomicU32,
    ) -> Result<(), String> {
        let (rank, size) = (work.rank, work.group_size);
        let member = Member { source: self, rank, size, stop, comm: OnceLock::new() };
        let outcome = function.call_as(ptr::from_ref(&member).cast(), work, place, stop);
        match self {
            Self::Threads(groups) => groups.leave(&member, outcome.is_ok()),
            Self::Children(child) if outcome.is_ok() => child.leave(&member),
            Self::Children(_) => {}
        }
        outcome
    }
}

impl ThreadGroups {
    /// Like [`Function::call`], for a member of a group.
    pub(crate) fn call(
        &self,
        function: &Function,
        work: Work<'_>,
        place: Place,
        stop: &AtomicU32,
    ) -> Result<(), String> {
        SlotSource::Threads(self).call(function, work, place, stop)
    }
}

impl ChildSlot {
    /// Like [`Function::call`], for a member of a group.
    pub(crate) fn call(
        &self,
        function: &Function,
        work: Work<'_>,
        place: Place,
        stop: &AtomicU32,
    ) -> Result<(), String> {
        SlotSource::Children(self).call(function, work, place, stop)
    }
}

impl Call {
    /// The communicator of the task's group; for an ordinary task, one with a single rank.
    pub fn comm(&self) -> Result<&Comm> {
        static NEVER: AtomicU32 = AtomicU32::new(0);
        static ALONE: LazyLock<Comm> = LazyLock::new(|| {
            let mut comm = Comm::alone();
            comm.stop = &NEVER;
            comm
        });
        if self.group_size <= 1 {
            return Ok(&ALONE);
        }
        // SAFETY: it is null, or `SlotSource::call` keeps the member until the function has returned.
        let Some(member) = (unsafe { self.member().cast::<Member<'_>>().as_ref() }) else {
            return Err(error!(Unsupported, "the members of this group have no communicator"));
        };
        let comm = member.comm.get_or_init(|| {
            let mut comm = match member.source {
                SlotSource::Threads(groups) => groups.join(member),
                SlotSource::Children(child) => child.join(member),
            }?;
            comm.stop = member.stop;
            Ok(comm)
        });
        comm.as_ref().map_err(Error::clone)
    }
}
