//! How MPI processes come to be a communicator. Each tells the first process who it is, and gets
//! the rank table, which has an entry for each. All then check it alike. The ranks of each host go
//! on to a rendezvous.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{Address, Channel, Flat, Notices, Place, Span};
use crate::collective::Comm;
use crate::collective::rendezvous::{self, check_join_args};
use crate::collective::waiting::default_timeout;
use crate::error::{ensure, error};
use crate::mpi::{Operation, Port, Session, launcher};

use crate::sync::Mutex;
use crate::{Result, clock};

/// A process's version of the library, the name, its rank, the number of ranks, its host, and a
/// random number. No version changes this. In a sub-communicator, the last is its first tag.
type Entry = [u64; 6];

/// The same in every process that has this build of the library.
pub(super) fn digest(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// The entries of all `processes`, of which this is one, in their order.
fn gather_table(
    session: &Arc<Session>,
    processes: &[u32],
    own: Entry,
    limit: Duration,
) -> Result<Vec<Entry>> {
    let (mut port, deadline) = (Port::new(session)?, clock::after(limit));
    let is_first = session.rank == processes[0];
    // On an error it is leaked, since MPI may still use it.
    let mut table = ManuallyDrop::new(vec![own; processes.len()]);
    let (start, count) = (table.as_mut_ptr(), table.len());
    let own_index = processes.iter().position(|&it| it == session.rank).unwrap_or(0);
    for is_gathering in [true, false] {
        let peers = if is_first { 1..count } else { 0..1 };
        let operation = if is_first == is_gathering { Operation::Receive } else { Operation::Send };
        for peer in peers.clone() {
            let (first, count) = if is_gathering { (peer.max(own_index), 1) } else { (0, count) };
            let (first, bytes) = (start.wrapping_add(first).cast(), count * size_of::<Entry>());
            let data = std::ptr::slice_from_raw_parts_mut(first, bytes);
            // SAFETY: the table is left alone until the requests have ended, or for ever.
            unsafe { port.post(operation, processes[peer], 0, data, 0) }?;
        }
        if !port.wait_for(peers.len(), deadline)? {
            let ms = limit.as_millis();
            return Err(error!(Timeout, "not all {count} ranks had answered after {ms} ms"));
        }
    }
    Ok(ManuallyDrop::into_inner(table))
}

/// The process of each rank.
fn check(table: &[Entry]) -> Result<Vec<usize>> {
    let mut processes = vec![None; table.len()];
    for (process, &[version, name, rank, size, ..]) in table.iter().enumerate() {
        ensure!(version == table[0][0], "rank {rank} has another version of the library");
        ensure!(
            size == table.len() as u64 && rank < size,
            "rank {rank} is one of {size} ranks, but MPI has {} processes; start one for each rank",
            table.len()
        );
        ensure!(
            name == table[0][1],
            "rank {} and rank {rank} are joining communicators of different names or members",
            table[0][2]
        );
        if let Some(first) = processes[rank as usize].replace(process) {
            return Err(error!(
                InvalidArgument,
                "rank {rank} has come twice, as MPI processes {first} and {process}"
            ));
        }
    }
    Ok(processes.into_iter().flatten().collect())
}

impl Span {
    /// `ranks` has a key for the host of each, and its address. `None` if there is only one host.
    fn new(
        session: &Arc<Session>,
        rank: usize,
        ranks: impl Iterator<Item = (u64, Address)>,
    ) -> Result<Option<Box<Self>>> {
        let (mut hosts, mut numbers) = (Vec::<Vec<usize>>::new(), FxHashMap::default());
        let place = |(rank, (key, address))| {
            let host = *numbers.entry(key).or_insert(hosts.len());
            hosts.resize_with(numbers.len(), Vec::new);
            hosts[host].push(rank);
            Place { host, index: hosts[host].len() - 1, address }
        };
        let places: Box<[Place]> = ranks.enumerate().map(place).collect();
        if hosts.len() == 1 {
            return Ok(None);
        }
        let (own, size) = (places[rank], places.len());
        let flat = (hosts.len() == size).then(|| Flat::new(Port::new(session)?, size));
        let others = places.iter().enumerate().filter(|(_, place)| place.host != own.host);
        let others = others.map(|(rank, place)| (rank, place.address)).collect();
        Ok(Some(Box::new(Self {
            flat: flat.transpose()?.map(Mutex::new),
            notices: Notices::open(session, (rank, own.address), size, others)?,
            rank,
            queue_locks: places.iter().map(|_| Default::default()).collect(),
            places,
            hosts: hosts.into(),
            session: session.clone(),
            cache: Default::default(),
        })))
    }

    /// The span of a sub-communicator of `ranks`, in which this one is `rank`.
    fn subset(
        &self,
        key: u64,
        rank: usize,
        ranks: &[u32],
        limit: Duration,
    ) -> Result<Option<Box<Self>>> {
        let places: Vec<Place> = ranks.iter().map(|&it| self.places[it as usize]).collect();
        if places.iter().all(|place| place.host == self.host()) {
            return Ok(None);
        }
        let tags = self.session.take_tags(Channel::Notice as i32 + 1)?;
        let own = [0, key, rank as u64, ranks.len() as u64, self.host() as u64, tags as u64];
        // In an order that does not depend on the caller's, so that ranks that disagree find out.
        let mut processes: Vec<u32> = places.iter().map(|place| place.address.process).collect();
        processes.sort_unstable();
        let table = gather_table(&self.session, &processes, own, limit);
        let table = table.inspect_err(|_| self.session.abandon())?;
        let ranks = check(&table)?.into_iter().map(|index| {
            (table[index][4], Address { process: processes[index], tags: table[index][5] as i32 })
        });
        Self::new(&self.session, rank, ranks)
    }
}

impl Comm {
    /// Waits until every process of `mpi_comm` has called it with the same `name`. Those of one
    /// machine that give the same `host` share memory; MPI carries the rest.
    pub fn join_mpi(
        name: &[u8],
        host: &[u8],
        rank: u32,
        size: u32,
        mpi_comm: i32,
        timeout: Option<Duration>,
    ) -> Result<Self> {
        check_join_args(name, rank, size)?;
        let limit = timeout.unwrap_or_else(default_timeout);
        let session = Session::open(mpi_comm, limit)?;
        let own = [
            digest((env!("CARGO_PKG_VERSION"), rendezvous::LAYOUT)),
            digest(name),
            rank.into(),
            size.into(),
            digest((host, launcher::machine(), rendezvous::user())),
            rendezvous::nonce(),
        ];
        let everyone: Vec<u32> = (0..session.size).collect();
        let table =
            gather_table(&session, &everyone, own, limit).inspect_err(|_| session.abandon())?;
        let processes = check(&table)?;
        let ranks =
            processes.iter().map(|&it| (table[it][4], Address { process: it as u32, tags: 0 }));
        let span = Span::new(&session, rank as usize, ranks)?;
        session.let_finalise();
        let first = span.as_ref().map_or(0, |span| span.members()[0]);
        Self::rendezvous_on_host(table[processes[first]][5], span, rank, size, limit)
    }

    /// Waits until the `ranks` of this communicator have called it with the same `name` and `ranks`,
    /// and gives a communicator of them alone, in that order. This one is `ranks[rank]`.
    pub fn join_subset(
        &self,
        name: &[u8],
        rank: u32,
        ranks: &[u32],
        timeout: Option<Duration>,
    ) -> Result<Self> {
        check_join_args(name, rank, ranks.len() as u32)?;
        ensure!(self.is_joined(), "`parent` is a task's communicator, and not one that was joined");
        let mut is_listed = vec![false; self.size() as usize];
        for &member in ranks {
            let size = self.size();
            ensure!(member < size, "rank {member} is listed, but the parent has {size} ranks");
            let was_listed = std::mem::replace(&mut is_listed[member as usize], true);
            ensure!(!was_listed, "rank {member} is listed twice");
        }
        let (listed, own) = (ranks[rank as usize], self.rank());
        ensure!(
            listed == own,
            "place {rank} of the list has rank {listed}, but this is rank {own}"
        );
        if ranks.len() == 1 {
            return Ok(Self::alone());
        }
        let (key, limit) = (digest((name, ranks)), timeout.unwrap_or_else(default_timeout));
        let span = self
            .span
            .as_ref()
            .map_or(Ok(None), |it| it.subset(key, rank as usize, ranks, limit))?;
        let key_on_host = digest((self.own().nonce.load(Relaxed), key));
        Self::rendezvous_on_host(key_on_host, span, rank, ranks.len() as u32, limit)
    }

    /// Meets the ranks of this host, which all have the same `key_on_host`.
    fn rendezvous_on_host(
        key_on_host: u64,
        span: Option<Box<Span>>,
        rank: u32,
        size: u32,
        limit: Duration,
    ) -> Result<Self> {
        let name = format!("host-{key_on_host:016x}");
        let Some(span) = span else {
            return Self::rendezvous(name.as_bytes(), rank as usize, size as usize, limit);
        };
        let (index, members) = (span.places[span.rank].index, span.members().len());
        let mut comm = Self::rendezvous(name.as_bytes(), index, members, limit)
            .map_err(|why| why.within(format_args!("on the host of rank {rank}")))?;
        comm.span = Some(span);
        Ok(comm)
    }
}
