//! How MPI processes come to be a communicator. Each tells the first process who it is, and gets
//! the roll of all, which all then check alike. The ranks of each host go on to a meeting.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash, RandomState};
use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::{Place, Span};
use crate::collective::Comm;
use crate::collective::meeting::{self, check_seat};
use crate::collective::waiting::default_timeout;
use crate::error::{ensure, error};
use crate::mpi::{Act, Port, Session, launcher};
use crate::spin::Backoff;
use crate::{Result, clock};

/// A process's version of the library, the name, its rank, the number of ranks, its host, and a
/// random number. No version changes this.
type Entry = [u64; 6];

/// The same in every process that has this build of the library.
pub(super) fn digest(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

/// The entries of all, by process.
fn call(session: &Arc<Session>, own: Entry, limit: Duration) -> Result<Vec<Entry>> {
    let (mut port, deadline) =
        (Port::new(session)?, clock::now().saturating_add(clock::nanos(limit)));
    let is_first = session.rank == 0;
    // MPI keeps it if this fails.
    let mut roll = ManuallyDrop::new(vec![own; session.size as usize]);
    let (start, count) = (roll.as_mut_ptr(), roll.len());
    for is_gathering in [true, false] {
        let peers = if is_first { 1..session.size } else { 0..1 };
        let act = if is_first == is_gathering { Act::Receive } else { Act::Send };
        for peer in peers.clone() {
            let (first, count) = if is_gathering { (peer as usize, 1) } else { (0, count) };
            let (first, bytes) = (start.wrapping_add(first).cast(), count * size_of::<Entry>());
            let data = std::ptr::slice_from_raw_parts_mut(first, bytes);
            // SAFETY: the roll is left alone until the requests have ended, or for ever.
            unsafe { port.post(act, peer, 0, data, 0) }?;
        }
        let (mut ended, mut backoff) = (Vec::new(), Backoff::default());
        while port.poll(&mut ended).map(|()| ended.len() < peers.len())? {
            if clock::now() >= deadline {
                let ms = limit.as_millis();
                return Err(error!(Timeout, "not all {count} ranks had answered after {ms} ms"));
            }
            backoff.pause();
        }
    }
    Ok(ManuallyDrop::into_inner(roll))
}

/// The process of each rank.
fn check(roll: &[Entry]) -> Result<Vec<usize>> {
    let mut processes = vec![None; roll.len()];
    for (process, &[version, name, rank, size, ..]) in roll.iter().enumerate() {
        ensure!(version == roll[0][0], "rank {rank} has another version of the library");
        ensure!(
            size == roll.len() as u64 && rank < size,
            "rank {rank} is one of {size} ranks, but MPI has {} processes; start one for each rank",
            roll.len()
        );
        ensure!(
            name == roll[0][1],
            "rank {} and rank {rank} are joining communicators of different names",
            roll[0][2]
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
        check_seat(name, rank, size)?;
        let limit = timeout.unwrap_or_else(default_timeout);
        let session = Session::open(mpi_comm, limit)?;
        let own = [
            digest((env!("CARGO_PKG_VERSION"), meeting::LAYOUT)),
            digest(name),
            rank.into(),
            size.into(),
            digest((host, launcher::machine(), meeting::user())),
            RandomState::new().hash_one((std::process::id(), clock::now())),
        ];
        let roll = call(&session, own, limit).inspect_err(|_| session.abandon())?;

        let (mut hosts, mut numbers) = (Vec::<Vec<usize>>::new(), FxHashMap::default());
        let place = |(rank, process): (usize, usize)| {
            let host = *numbers.entry(roll[process][4]).or_insert(hosts.len());
            hosts.resize_with(numbers.len(), Vec::new);
            hosts[host].push(rank);
            Place { host, index: hosts[host].len() - 1, process: process as u32 }
        };
        let places: Box<[Place]> = check(&roll)?.into_iter().enumerate().map(place).collect();

        let Place { host, index, .. } = places[rank as usize];
        let venue = format!("mpi-{:016x}", roll[places[hosts[host][0]].process as usize][5]);
        let mut comm = Self::meet(venue.as_bytes(), index, hosts[host].len(), limit)
            .map_err(|why| why.within(format_args!("on the host of rank {rank}")))?;
        if hosts.len() > 1 {
            session.let_finalise();
            let (rank, lines) =
                (rank as usize, places.iter().map(|_| Default::default()).collect());
            let (hosts, stock) = (hosts.into(), Default::default());
            comm.span = Some(Box::new(Span { rank, places, hosts, lines, session, stock }));
        }
        Ok(comm)
    }
}
