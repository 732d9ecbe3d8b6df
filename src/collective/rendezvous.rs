//! The rendezvous by which unrelated threads and processes of one user get their rank slots.
//!
//! They meet at an abstract Unix socket. Whichever rank binds it first is the *server*: it waits
//! for a [`Hello`] from each of the others, frees the name, and sends all of them a verdict and a
//! memory file. If the server dies, the rest begin again. Neither socket nor file outlives its
//! processes.

use std::hash::{BuildHasher, RandomState};
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use memmap2::{MmapOptions, MmapRaw};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::socket::{self, ControlMessage, ControlMessageOwned, MsgFlags, sockopt};

use super::rank_slot::{self, RankSlots, Tag};
use super::waiting::{GRACE, default_timeout, list};
use super::{Comm, SharedMemory};
use crate::clock::{self, MS};
use crate::error::{ensure, error};
use crate::limits::{MAX_COMM_NAME_BYTES, MAX_RANKS};
use crate::os::Region;
use crate::{Error, ErrorKind, Result};

/// The layout of a rank slot, the rank, the number of ranks, the nanoseconds that the rank will
/// still wait, its pid, and the namespace of that.
type Hello = [u64; 6];

pub(super) const LAYOUT: u64 = 2 << 32 | RankSlots::bytes(1) as u64;
/// A verdict is one of these bytes, and after a failure its text.
const AGREED: u8 = b'+';
const LATE: u8 = b't';
const REFUSED: u8 = b'-';

struct Rendezvous {
    address: SocketAddr,
    rank: usize,
    size: usize,
    deadline: u64,
}

pub(super) fn user() -> u32 {
    // SAFETY: the call only reads.
    unsafe { libc::geteuid() }
}

/// A random number. A fork has the same random state, but not the same pid.
pub(super) fn nonce() -> u64 {
    RandomState::new().hash_one((std::process::id(), clock::now()))
}

fn is_same_user(stream: &UnixStream) -> bool {
    socket::getsockopt(stream, sockopt::PeerCredentials).is_ok_and(|peer| peer.uid() == user())
}

/// Waits until one of `files` can be read, or until `deadline`. Gives which can.
fn readable(files: &[&dyn AsFd], deadline: u64) -> Vec<bool> {
    let mut entries: Vec<_> =
        files.iter().map(|file| PollFd::new(file.as_fd(), PollFlags::POLLIN)).collect();
    let ms = deadline.saturating_sub(clock::now()).div_ceil(MS).min(1000) as u16;
    let has_failed = poll(&mut entries, ms).is_err();
    entries.iter().map(|entry| !has_failed && entry.any().unwrap_or(true)).collect()
}

fn send_verdict(client: &UnixStream, verdict: &[u8], files: &[RawFd]) {
    let rights = [ControlMessage::ScmRights(files)];
    let rights = &rights[..files.len().min(1)];
    let text = [IoSlice::new(verdict)];
    // An error is ignored: a rank that has died since its hello is found out in the first
    // collective.
    let _ = socket::sendmsg::<()>(client.as_raw_fd(), &text, rights, MsgFlags::MSG_NOSIGNAL, None);
}

fn map(file: RawFd, size: usize) -> Result<MmapRaw> {
    let mapping = MmapOptions::new().len(RankSlots::bytes(size)).map_raw(file);
    mapping.map_err(|cause| Error::system("map the memory of a communicator", cause))
}

fn slots_in(mapping: &MmapRaw) -> RankSlots {
    let start = mapping.as_mut_ptr().expose_provenance();
    // SAFETY: the file was new, and the communicator keeps the mapping.
    unsafe { RankSlots::at(start..start + mapping.len()) }
}

impl Rendezvous {
    fn hello(&self) -> Hello {
        let (left, pid) = (self.deadline.saturating_sub(clock::now()), std::process::id());
        [LAYOUT, self.rank as u64, self.size as u64, left, pid.into(), rank_slot::pid_space()]
    }

    fn run(&self) -> Result<MmapRaw> {
        loop {
            match UnixListener::bind_addr(&self.address) {
                Ok(listener) => return self.run_as_server(listener),
                Err(cause) if cause.kind() == io::ErrorKind::AddrInUse => {}
                Err(cause) => return Err(Error::system("open the ranks' socket", cause)),
            }
            if let Ok(stream) = UnixStream::connect_addr(&self.address)
                && let Some(mapping) = self.run_as_client(&stream)?
            {
                return Ok(mapping);
            }
            if clock::now() >= self.deadline {
                return Err(error!(Timeout, "the process that holds the ranks' socket is silent"));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
    }

    /// `None` if the server has gone without a verdict.
    fn run_as_client(&self, server: &UnixStream) -> Result<Option<MmapRaw>> {
        ensure!(is_same_user(server), "a process of another user holds the ranks' socket");
        let (socket, hello) = (server.as_raw_fd(), self.hello());
        if socket::send(socket, bytemuck::bytes_of(&hello), MsgFlags::MSG_NOSIGNAL).is_err() {
            return Ok(None);
        }
        let deadline = self.deadline.saturating_add(clock::nanos(GRACE));
        while !readable(&[server], deadline)[0] {
            if clock::now() >= deadline {
                let pid =
                    socket::getsockopt(server, sockopt::PeerCredentials).map_or(0, |it| it.pid());
                return Err(error!(
                    Timeout,
                    "the rank that came first (pid {pid}) does not answer"
                ));
            }
        }
        let (mut text, mut room) = ([0; 1024], nix::cmsg_space!(RawFd));
        let (mut parts, flags) = ([IoSliceMut::new(&mut text)], MsgFlags::MSG_CMSG_CLOEXEC);
        let Ok(reply) = socket::recvmsg::<()>(socket, &mut parts, Some(&mut room), flags) else {
            return Ok(None);
        };
        let file = reply.cmsgs().into_iter().flatten().find_map(|message| match message {
            // SAFETY: a descriptor that has just arrived has no other owner.
            ControlMessageOwned::ScmRights(files) => unsafe {
                files.first().map(|&file| OwnedFd::from_raw_fd(file))
            },
            _ => None,
        });
        let bytes = reply.bytes;
        match (&text[..bytes], file) {
            ([], _) => Ok(None),
            ([AGREED], Some(file)) => map(file.as_raw_fd(), self.size).map(Some),
            ([AGREED], None) => Err(Error::system("take the ranks' memory", nix::Error::EMFILE)),
            ([kind, why @ ..], _) => {
                let kind =
                    if *kind == LATE { ErrorKind::Timeout } else { ErrorKind::InvalidArgument };
                Err(Error::new(kind, String::from_utf8_lossy(why)))
            }
        }
    }

    fn run_as_server(&self, listener: UnixListener) -> Result<MmapRaw> {
        let mut clients = Vec::new();
        let gathered = self.gather(&listener, &mut clients);
        // Free the name before any rank gets its verdict, since that rank may begin the next
        // rendezvous under it at once.
        drop(listener);
        let outcome = gathered.and_then(|()| {
            let region = Region::new("communicator", RankSlots::bytes(self.size))?;
            let file = region.file()?.as_raw_fd();
            let mapping = map(file, self.size)?;
            let slots = slots_in(&mapping);
            slots.assign(0, 0..self.size);
            let nonce = nonce();
            slots.iter().for_each(|slot| slot.nonce.store(nonce, Relaxed));
            let hellos = clients.iter().filter_map(|client| client.1).chain([self.hello()]);
            hellos.for_each(|it| slots.get(it[1] as usize).set_process(it[4] as u32, it[5]));
            let ranks = clients.iter().filter(|client| client.1.is_some());
            ranks.for_each(|client| send_verdict(&client.0, &[AGREED], &[file]));
            Ok(mapping)
        });
        outcome.inspect_err(|why| {
            let kind = if why.kind() == ErrorKind::Timeout { LATE } else { REFUSED };
            let verdict = [&[kind], why.message().as_bytes()].concat();
            clients.iter().for_each(|client| send_verdict(&client.0, &verdict, &[]));
        })
    }

    /// Accepts `clients` until each rank has said hello.
    fn gather(
        &self,
        listener: &UnixListener,
        clients: &mut Vec<(UnixStream, Option<Hello>)>,
    ) -> Result<()> {
        let failed = |cause| Error::system("accept a rank", cause);
        listener.set_nonblocking(true).map_err(failed)?;
        let (began, mut deadline) = (clock::now(), self.deadline);
        let mut is_here = vec![false; self.size];
        is_here[self.rank] = true;
        while is_here.contains(&false) {
            if clock::now() >= deadline {
                let missing = (0..self.size).filter(|&rank| !is_here[rank]);
                let (missing, size) = (list(missing.map(|it| format!("rank {it}"))), self.size);
                let ms = (clock::now() - began) / MS;
                return Err(error!(Timeout, "of {size} ranks, {missing} did not come in {ms} ms"));
            }
            let files = clients.iter().map(|client| &client.0 as &dyn AsFd);
            let ready =
                readable(&files.chain([listener as &dyn AsFd]).collect::<Vec<_>>(), deadline);
            // Handle closed connections first, since a new hello may be for a rank that one of them
            // had.
            let mut order: Vec<_> = (0..clients.len()).filter(|&at| ready[at]).collect();
            order.sort_by_key(|&at| clients[at].1.is_none());
            let mut gone = Vec::new();
            for at in order {
                let ((stream, known), mut hello) = (&mut clients[at], Hello::default());
                if known.is_some() || stream.read_exact(bytemuck::bytes_of_mut(&mut hello)).is_err()
                {
                    known.take().inspect(|hello| is_here[hello[1] as usize] = false);
                    gone.push(stream.as_raw_fd());
                    continue;
                }
                self.check(hello, &is_here)?;
                (*known, is_here[hello[1] as usize]) = (Some(hello), true);
                deadline = deadline.min(clock::now().saturating_add(hello[3]));
            }
            clients.retain(|client| !gone.contains(&client.0.as_raw_fd()));
            match listener.accept() {
                Ok((stream, _)) if is_same_user(&stream) => {
                    stream.set_nonblocking(true).map_err(failed)?;
                    clients.push((stream, None));
                }
                Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => {
                    return Err(failed(cause));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn check(&self, [layout, rank, size, ..]: Hello, is_here: &[bool]) -> Result<()> {
        ensure!(layout == LAYOUT, "rank {rank} has another version of the library");
        ensure!(
            size == self.size as u64 && rank < size,
            "the ranks disagree on their number: rank {} has {} and rank {rank} has {size}",
            self.rank,
            self.size
        );
        ensure!(!is_here[rank as usize], "rank {rank} has come twice; do two jobs share a name?");
        Ok(())
    }
}

pub(super) fn check_join_args(name: &[u8], rank: u32, size: u32) -> Result<()> {
    ensure!(
        (1..=MAX_RANKS).contains(&size),
        "there are {size} ranks; the limit is 1 to {MAX_RANKS}"
    );
    ensure!(rank < size, "`rank` is {rank}, but there are {size} ranks");
    ensure!(
        name.len() <= MAX_COMM_NAME_BYTES,
        "`name` has {} bytes; the limit is {MAX_COMM_NAME_BYTES}",
        name.len()
    );
    Ok(())
}

impl Comm {
    /// Waits until `size` ranks of this user have called it with the same `name`.
    pub fn join(name: &[u8], rank: u32, size: u32, timeout: Option<Duration>) -> Result<Self> {
        check_join_args(name, rank, size)?;
        if size == 1 {
            return Ok(Self::alone());
        }
        let limit = timeout.unwrap_or_else(default_timeout);
        Self::rendezvous(name, rank as usize, size as usize, limit)
    }

    /// Like [`Comm::join`], but a single rank too gets a rank slot.
    pub(super) fn rendezvous(
        name: &[u8],
        rank: usize,
        size: usize,
        limit: Duration,
    ) -> Result<Self> {
        let address = [format!("distworker/{}/", user()).as_bytes(), name].concat();
        let rendezvous = Rendezvous {
            address: SocketAddr::from_abstract_name(address)
                .map_err(|cause| Error::system("name the ranks' socket", cause))?,
            rank,
            size,
            deadline: clock::after(limit),
        };
        let mapping = rendezvous.run()?;
        let slots = slots_in(&mapping);
        let own = slots.get(rendezvous.rank).process();
        let is_one_process = own.1 != 0 && slots.iter().all(|slot| slot.process() == own);
        let shared = if is_one_process { SharedMemory::All } else { SharedMemory::Nothing };
        let mut comm = Self::new(rendezvous.rank, Tag::FIRST, slots.first(rendezvous.size), shared);
        comm.mapping = Some(mapping);
        Ok(comm)
    }

    /// Whether it came from [`Comm::join`] or [`Comm::join_mpi`], and not from a task.
    pub fn is_joined(&self) -> bool {
        self.stop.is_null()
    }
}
