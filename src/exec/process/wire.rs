//! The messages on the socket between the host and the fork server.

use std::io::{self, IoSlice, IoSliceMut};
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};

use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType,
};

use crate::error::{Error, Result};
use crate::os::Descriptor;

const HEADER_BYTES: usize = 16;
const MAX_TEXT_BYTES: usize = 2048;
const MAX_DESCRIPTORS: usize = 4;

/// The header and `Refusal` never change, so that a program of another version can say so.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// From the fork server: why it cannot run.
    Refusal,
    /// From the fork server: it runs.
    Hello,
    /// From a child: its process id and its lifeline.
    Started,
    /// From a child: why it is about to exit without having started.
    StartFailed,
    /// From the fork server: how a child ended.
    Exited,
    /// To a spawned fork server: the manifest and the shared memory.
    Manifest,
    /// To the fork server: fork a child.
    Start,
    /// To the fork server: kill a child whose id the host does not know.
    Kill,
    /// To the fork server: exit once the last child has exited.
    Close,
}

const KINDS: [Kind; 9] = {
    use Kind::*;
    [Refusal, Hello, Started, StartFailed, Exited, Manifest, Start, Kill, Close]
};

/// One start of one child.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Incarnation {
    pub(super) index: u32,
    /// The number of earlier starts of this child, so that a late message about one of them can be
    /// ignored.
    pub(super) serial: u32,
}

#[derive(Debug)]
pub(super) struct Message {
    pub(super) kind: Kind,
    pub(super) incarnation: Incarnation,
    pub(super) pid: i32,
    pub(super) text: String,
}

/// What [`receive`] found.
pub(super) enum Received {
    /// With the descriptors that came along, or the reason that they were lost.
    Message(Message, Result<Vec<Descriptor>>),
    Nothing,
    /// The other side has closed its end, or does not speak this protocol.
    End,
}

impl Message {
    pub(super) fn new(kind: Kind, incarnation: Incarnation) -> Self {
        Self { kind, incarnation, pid: 0, text: String::new() }
    }

    pub(super) fn with_text(self, text: impl ToString) -> Self {
        Self { text: text.to_string(), ..self }
    }

    /// Blocks while the socket's buffer is full.
    pub(super) fn send(&self, socket: BorrowedFd<'_>, fds: &[RawFd]) -> nix::Result<()> {
        self.send_with(socket, fds, MsgFlags::empty())
    }

    /// Fails with `EAGAIN` if there is no room.
    pub(super) fn try_send(&self, socket: BorrowedFd<'_>) -> nix::Result<()> {
        self.send_with(socket, &[], MsgFlags::MSG_DONTWAIT)
    }

    fn send_with(&self, socket: BorrowedFd<'_>, fds: &[RawFd], flags: MsgFlags) -> nix::Result<()> {
        let header =
            [self.kind as u32, self.incarnation.index, self.incarnation.serial, self.pid as u32];
        let header = header.map(u32::to_ne_bytes);
        let text = &self.text.as_bytes()[..self.text.len().min(MAX_TEXT_BYTES)];
        let parts = [IoSlice::new(header.as_flattened()), IoSlice::new(text)];
        let rights = (!fds.is_empty()).then_some(ControlMessage::ScmRights(fds));
        let flags = flags | MsgFlags::MSG_NOSIGNAL;
        let mut retries = 0..3;
        loop {
            match socket::sendmsg::<()>(socket.as_raw_fd(), &parts, rights.as_slice(), flags, None)
            {
                Err(Errno::EINTR) => {}
                Err(Errno::ENOBUFS | Errno::ENOMEM) if retries.next().is_some() => {
                    std::thread::sleep(std::time::Duration::from_millis(1));
                }
                sent => return sent.map(drop),
            }
        }
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let (header, text) = bytes.split_at_checked(HEADER_BYTES)?;
        let word = |at: usize| u32::from_ne_bytes(header.as_chunks().0[at]);
        Some(Self {
            kind: *KINDS.get(word(0) as usize)?,
            incarnation: Incarnation { index: word(1), serial: word(2) },
            pid: word(3) as i32,
            text: String::from_utf8_lossy(text).into_owned(),
        })
    }
}

/// Two connected sockets.
pub(super) fn pair() -> Result<[Descriptor; 2]> {
    let ends = Descriptor::adopting(|adopt| {
        let (kind, flags) = (SockType::SeqPacket, SockFlag::SOCK_CLOEXEC);
        socket::socketpair(AddressFamily::Unix, kind, None, flags)
            .map(|(a, b)| (adopt(a), adopt(b)))
    })?;
    let ends = ends.map_err(io::Error::from).and_then(|(a, b)| Ok([a?, b?]));
    ends.map_err(|cause| Error::system("create a socket pair", cause))
}

/// The next message, without waiting.
pub(super) fn receive(socket: BorrowedFd<'_>) -> Received {
    let mut bytes = [0; HEADER_BYTES + MAX_TEXT_BYTES];
    let mut control = nix::cmsg_space!([RawFd; MAX_DESCRIPTORS]);
    let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_CMSG_CLOEXEC;
    loop {
        let outcome = Descriptor::adopting(|adopt| {
            let mut parts = [IoSliceMut::new(&mut bytes)];
            let got =
                socket::recvmsg::<()>(socket.as_raw_fd(), &mut parts, Some(&mut control), flags)?;
            // The kernel cuts the control data short when it has no number for a descriptor.
            let Ok(controls) = got.cmsgs() else {
                return Ok((got.bytes, vec![Err(Errno::EMFILE.into())]));
            };
            let fds = controls.flat_map(|control| match control {
                ControlMessageOwned::ScmRights(fds) => fds,
                _ => Vec::new(),
            });
            // SAFETY: the kernel has just opened these for us.
            Ok((got.bytes, fds.map(|fd| adopt(unsafe { OwnedFd::from_raw_fd(fd) })).collect()))
        });
        return match outcome {
            Ok(Ok((len, fds))) => {
                let fds = fds.into_iter().collect::<io::Result<_>>();
                let fds = fds.map_err(|cause| Error::system("receive a descriptor", cause));
                Message::parse(&bytes[..len]).map_or(Received::End, |it| Received::Message(it, fds))
            }
            // A reset is reported once, ahead of what the other side sent before it closed.
            Ok(Err(Errno::EINTR | Errno::ECONNRESET)) => continue,
            Ok(Err(Errno::EAGAIN)) => Received::Nothing,
            _ => Received::End,
        };
    }
}
