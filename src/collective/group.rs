//! The communicator of a group task, which a member makes when it first asks for it.
//!
//! Each child has a desk for life, which its pool assigns before it posts a group. Threads have
//! none: the first member to ask takes a *hall* with a desk for each.

use std::ops::Range;
use std::ptr;
use std::sync::atomic::AtomicU32;
use std::sync::{LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

use memmap2::MmapMut;
use smallvec::SmallVec;

use super::desk::{Desk, Desks, State, Tag};
use super::{Comm, Reach};
use crate::call::{Function, Place, Work};
use crate::error::error;
use crate::{Call, Error, Result};

/// Where a child has its desk.
pub(crate) struct Post {
    pub(crate) desks: Desks,
    pub(crate) index: usize,
    /// The memory that every child may write.
    pub(crate) shared: [Range<usize>; 2],
}

struct Hall {
    _memory: MmapMut,
    desks: Desks,
    room: usize,
    /// How many groups have had it.
    uses: u64,
}

/// A group of threads of which some member has asked for the communicator or has returned.
struct Party {
    /// The address of its stop flag.
    key: usize,
    running: u32,
    /// The members that have succeeded.
    gone: SmallVec<[u32; 8]>,
    hall: Option<Hall>,
}

#[derive(Default)]
struct Register {
    parties: Vec<Party>,
    spare: Option<Hall>,
}

/// The groups of one worker's threads.
#[derive(Default)]
pub(crate) struct Parties(Mutex<Register>);

impl Parties {
    /// The register, and the place in it of the party of `member`.
    fn open(&self, member: &Member<'_>) -> (MutexGuard<'_, Register>, usize) {
        let mut register = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let (parties, key) = (&mut register.parties, ptr::from_ref(member.stop).addr());
        let index = parties.iter().position(|party| party.key == key).unwrap_or_else(|| {
            parties.push(Party { key, running: member.size, gone: SmallVec::new(), hall: None });
            parties.len() - 1
        });
        (register, index)
    }

    fn join(&self, member: &Member<'_>) -> Result<Comm> {
        let (mut register, index) = self.open(member);
        let (Register { parties, spare }, size) = (&mut *register, member.size as usize);
        let party = &mut parties[index];
        let hall = match &mut party.hall {
            Some(hall) => hall,
            none => {
                let mut hall =
                    spare.take_if(|it| it.room >= size).map_or_else(|| build(size), Ok)?;
                hall.uses += 1;
                hall.desks.assign(hall.uses, 0..size);
                for &rank in &party.gone {
                    hall.desks.get(rank as usize).leave(Tag::numbered(hall.uses), State::Left);
                }
                none.insert(hall)
            }
        };
        let (rank, tag) = (member.rank as usize, Tag::numbered(hall.uses));
        Ok(Comm::new(rank, tag, hall.desks.first(size), Reach::All))
    }

    fn leave(&self, member: &Member<'_>, has_succeeded: bool) {
        let (mut register, index) = self.open(member);
        let party = &mut register.parties[index];
        match &party.hall {
            _ if !has_succeeded => {}
            Some(hall) => {
                hall.desks.get(member.rank as usize).leave(Tag::numbered(hall.uses), State::Left);
            }
            None => party.gone.push(member.rank),
        }
        party.running -= 1;
        if party.running == 0
            && let Some(hall) = register.parties.swap_remove(index).hall
        {
            register.spare = Some(hall);
        }
    }
}

fn build(room: usize) -> Result<Hall> {
    let mut memory = MmapMut::map_anon(Desks::bytes(room))
        .map_err(|cause| Error::system("map the memory of a communicator", cause))?;
    let start = memory.as_mut_ptr().expose_provenance();
    // SAFETY: the pages are new, and the hall is kept until its last member has returned.
    let desks = unsafe { Desks::at(start..start + memory.len()) };
    Ok(Hall { _memory: memory, desks, room, uses: 0 })
}

impl Post {
    fn join(&self, member: &Member<'_>) -> Result<Comm> {
        let own = self.desks.get(self.index);
        let tag = own.holder().0;
        let mut found = vec![None; member.size as usize];
        let mut stranger = None;
        for desk in self.desks.iter() {
            match desk.holder() {
                (its, rank) if its == tag && rank < found.len() => found[rank] = Some(desk),
                _ => stranger = Some(desk),
            }
        }
        // A member that has no desk any more has left, which is what a stranger's desk says too.
        let desks = found.into_iter().map(|desk| desk.or(stranger).map(ptr::from_ref));
        let desks = desks.collect::<Option<Box<[*const Desk]>>>();
        let desks = desks.filter(|desks| ptr::eq(desks[member.rank as usize], own));
        let desks = desks.ok_or_else(|| error!(Internal, "the group's memory was overwritten"))?;
        Ok(Comm::new(member.rank as usize, tag, desks, Reach::Only(self.shared.clone())))
    }

    /// The desk may serve another group as soon as the member has returned, so the member lingers.
    /// After a failure it is the pool that waits.
    fn leave(&self, member: &Member<'_>) {
        let own = self.desks.get(self.index);
        own.leave(own.holder().0, State::Left);
        if let Some(comm) = member.comm.get().and_then(|it| it.as_ref().ok()) {
            comm.linger();
        }
    }
}

#[derive(Clone, Copy)]
enum Venue<'a> {
    Threads(&'a Parties),
    Children(&'a Post),
}

/// One member of a group task, while it runs.
struct Member<'a> {
    venue: Venue<'a>,
    rank: u32,
    size: u32,
    stop: &'a AtomicU32,
    comm: OnceLock<Result<Comm>>,
}

impl Venue<'_> {
    /// A member that fails does not say that it has left. The engine stops the others once it has
    /// the cause, which their own failures would otherwise race with.
    #[inline(never)]
    fn call(
        self,
        function: &Function,
        work: Work<'_>,
        place: Place,
        stop: &AtomicU32,
    ) -> std::result::Result<(), String> {
        let (rank, size) = (work.rank, work.group_size);
        let member = Member { venue: self, rank, size, stop, comm: OnceLock::new() };
        let outcome = function.call_as(ptr::from_ref(&member).cast(), work, place, stop);
        match self {
            Self::Threads(parties) => parties.leave(&member, outcome.is_ok()),
            Self::Children(post) if outcome.is_ok() => post.leave(&member),
            Self::Children(_) => {}
        }
        outcome
    }
}

impl Parties {
    /// Like [`Function::call`], for a member of a group.
    pub(crate) fn call(
        &self,
        function: &Function,
        work: Work<'_>,
        place: Place,
        stop: &AtomicU32,
    ) -> std::result::Result<(), String> {
        Venue::Threads(self).call(function, work, place, stop)
    }
}

impl Post {
    /// Like [`Function::call`], for a member of a group.
    pub(crate) fn call(
        &self,
        function: &Function,
        work: Work<'_>,
        place: Place,
        stop: &AtomicU32,
    ) -> std::result::Result<(), String> {
        Venue::Children(self).call(function, work, place, stop)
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
        // SAFETY: it is null, or `Venue::call` keeps the member until the function has returned.
        let Some(member) = (unsafe { self.member().cast::<Member<'_>>().as_ref() }) else {
            return Err(error!(Unsupported, "the members of this group have no communicator"));
        };
        let comm = member.comm.get_or_init(|| {
            let mut comm = match member.venue {
                Venue::Threads(parties) => parties.join(member),
                Venue::Children(post) => post.join(member),
            }?;
            comm.stop = member.stop;
            Ok(comm)
        });
        comm.as_ref().map_err(Error::clone)
    }
}
