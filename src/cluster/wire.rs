//! What a worker and its children tell each other. A message is its length, its kind and its body.
//! The kinds `HELLO`, `STOP` and `BYE`, and the version at the start of a hello, never change, so
//! that different versions can refuse each other.

use std::ops::Range;

use crate::bytes::{Reader, Writer};
use crate::graph::Options;
use crate::graph::tile::Tile;
use crate::trace::Excerpt;
use crate::worker::{Findings, Question};
use crate::{Arg, Error, ErrorKind, HostInfo, Residence, Result, WorkerType};

/// The number after the plus rises when a message changes within a version.
fn version() -> &'static str {
    // Kept as text in the library, not folded into instructions: a test edits it in a copy.
    std::hint::black_box(concat!(env!("CARGO_PKG_VERSION"), "+2"))
}

/// A task. Its ticket is its id in the worker above.
pub(super) struct Order<'a> {
    pub(super) ticket: u64,
    /// As the hosts know it, and as it was submitted.
    pub(super) callable: [u32; 2],
    /// Its `host` is counted from the child's first.
    pub(super) options: Options,
    pub(super) is_traced: bool,
    /// A child that works on copies is given offsets in its mirror.
    pub(super) args: &'a [Arg],
    pub(super) params: &'a [u8],
}

pub(super) enum Command<'a> {
    /// The child leaves. With an error, the whole job has failed.
    Stop(Result<()>),
    /// The sender's clock. It ends every batch, and is sent alone as a sign of life.
    Beat(u64),
    Run(Order<'a>),
    /// For a rank: the next result that the following `Run` takes, if its task has left one.
    Input(Option<&'a [u8]>),
    /// For the first child: a ticket that ends when these bytes may be used in this process.
    Touch(u64, &'a [Arg]),
    Cancel(u64),
    /// Gives back those of these tasks that have not started, newest first.
    Recall(Vec<u64>),
    /// The failure of this task has been noted, and no longer holds anything up.
    Forget(u64),
    /// With the peer's host. Those of one pair of hosts match in order.
    Send(u32, Tile),
    Receive(u32, Tile),
    /// Gives these bytes of the mirror back to the system.
    Discard(Tile),
    /// Makes these bytes of the mirror zero. They are an output, and may hold another task's data.
    Clear(Tile),
    /// For the first child: answers once the earlier transfers are over, and all data is home.
    Settle,
    Reside(Range<usize>, Residence),
    Ask(u64, Question),
    StartTrace(Option<usize>),
}

/// What a child is, once it is ready.
#[derive(Clone)]
pub(super) struct Hello {
    pub(super) name: String,
    /// A hash of the name of each callable.
    pub(super) callables: Vec<u64>,
    /// By host and type. It has at least one host.
    pub(super) workers: Vec<[u32; 4]>,
    pub(super) mirror_bytes: usize,
    pub(super) copy_bytes: usize,
}

pub(super) enum Outcome {
    Succeeded,
    /// The text continues a sentence that begins with the task's name.
    Failed(Error),
    /// It has not started, and never will there.
    Returned,
}

pub(super) enum Reply {
    Hello(Result<Hello>),
    Bye,
    /// The sender's clock, and the nanoseconds between the ends of its tasks.
    Beat(u64, u64),
    Done(u64, Outcome),
    /// This cancelled task will touch nothing.
    Released(u64),
    Settled(Result<()>),
    /// With the least time that a beat has seemed to take on its way there.
    Answer(u64, i64, Result<Findings>),
    /// From a rank: what this member of the task whose `Done` follows has returned.
    Result(u64, u32, Vec<u8>),
    /// What the courier has packed for the task whose `Done` follows.
    Parcel(Vec<u8>),
}

fn optional(value: Option<impl Into<u64>>) -> u64 {
    value.map_or(0, |value| value.into() + 1)
}

impl Writer {
    #[inline]
    fn message(&mut self, body: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        self.words([0]);
        body(self);
        let length = (self.0.len() - start - 8) as u64;
        self.0[start..start + 8].copy_from_slice(&length.to_le_bytes());
    }

    fn result<T>(&mut self, result: &Result<T>, write: impl FnOnce(&mut Self, &T)) {
        match result {
            Ok(value) => {
                self.number(0);
                write(self, value);
            }
            Err(error) => {
                self.number(1 + error.kind() as usize);
                self.bytes(error.message().as_bytes());
            }
        }
    }

    fn tile(&mut self, kind: u64, peer: u32, &Tile { start, bytes, rows, stride }: &Tile) {
        self.words([kind, peer.into()]);
        self.words([start, bytes, rows, stride].map(|number| number as u64));
    }

    #[inline]
    fn args(&mut self, args: &[Arg]) {
        self.list(args, |out, arg| {
            let mode = u64::from(arg.access) | u64::from(arg.flags) << 32;
            out.words([
                arg.ptr.expose_provenance() as u64,
                arg.bytes as u64,
                arg.rows as u64,
                arg.stride as u64,
                mode,
            ]);
        });
    }

    fn findings(&mut self, findings: &Findings) {
        self.list(&findings.hosts, |out, (host, info)| {
            out.words([(*host).into(), info.pid as u64, info.tasks, info.running, info.respawned]);
            out.words([info.bytes_sent, info.bytes_received, info.copy_bytes]);
            out.bytes(info.name.as_bytes());
        });
        self.list(&findings.traces, |out, trace| trace.write(out));
        self.list(&findings.idle, |out, host| {
            out.words(host.by_type.map(u64::from));
            out.number(host.is_receiving.into())
        });
    }
}

impl Reader<'_> {
    fn result<T>(&mut self, read: impl FnOnce(&mut Self) -> Option<T>) -> Option<Result<T>> {
        Some(match self.number()?.checked_sub(1) {
            None => Ok(read(self)?),
            Some(kind) => Err(Error::new(*ErrorKind::ALL.get(kind)?, self.text()?)),
        })
    }

    fn tile(&mut self) -> Option<(u32, Tile)> {
        let (peer, [start, bytes, rows, stride]) =
            (self.small()?, self.words()?.map(|it| it as usize));
        Some((peer, Tile { start, bytes, rows, stride }))
    }

    /// Those that stand for data are moved by `base`.
    #[inline]
    fn args<'b>(&mut self, base: usize, args: &'b mut Vec<Arg>) -> Option<&'b [Arg]> {
        args.clear();
        for _ in 0..self.number()? {
            let [start, bytes, rows, stride, mode] = self.words()?;
            let (bytes, rows, stride) = (bytes as usize, rows as usize, stride as usize);
            let (access, flags) = (mode as u32, (mode >> 32) as u32);
            let arg = args.push_mut(Arg {
                ptr: std::ptr::null_mut(),
                bytes,
                rows,
                stride,
                access,
                flags,
                reserved: [0; 3],
            });
            arg.ptr = std::ptr::with_exposed_provenance_mut(
                start as usize + if arg.is_data() { base } else { 0 },
            );
        }
        Some(args)
    }

    fn findings(&mut self) -> Option<Findings> {
        let hosts = self.list(|from| {
            let [host, pid, tasks, running, respawned, bytes_sent, bytes_received, copy_bytes] =
                from.words()?;
            let (name, pid) = (from.text()?, pid as i32);
            Some((
                host as u32,
                HostInfo {
                    name,
                    pid,
                    tasks,
                    running,
                    respawned,
                    bytes_sent,
                    bytes_received,
                    copy_bytes,
                },
            ))
        })?;
        let traces = self.list(Excerpt::read)?;
        let idle = self.list(|from| {
            Some(crate::worker::IdleWorkers {
                by_type: from.words()?.map(|count| count as u32),
                is_receiving: from.number()? != 0,
            })
        })?;
        Some(Findings { hosts, traces, idle })
    }
}

impl<'a> Command<'a> {
    #[inline]
    pub(super) fn write(&self, out: &mut Writer) {
        out.message(|out| match self {
            Self::Stop(why) => {
                out.words([0]);
                out.result(why, |_, ()| {});
            }
            Self::Beat(time) => out.words([1, *time]),
            Self::Run(Order { ticket, callable, options, is_traced, args, params }) => {
                let halves = |low: u32, high: u32| u64::from(low) | u64::from(high) << 32;
                let flags = options.target as u32
                    | u32::from(options.split_args) << 8
                    | u32::from(*is_traced) << 9;
                out.words([
                    2,
                    *ticket,
                    halves(callable[0], callable[1]),
                    halves(flags, options.priority as u32),
                    halves(options.group_size, optional(options.host) as u32),
                    optional(options.pin),
                    options.timeout,
                ]);
                out.args(args);
                out.bytes(params);
            }
            Self::Touch(ticket, args) => {
                out.words([3, *ticket]);
                out.args(args);
            }
            Self::Cancel(ticket) => out.words([4, *ticket]),
            Self::Recall(tickets) => {
                out.words([5]);
                out.list(tickets, |out, &ticket| out.words([ticket]));
            }
            Self::Forget(ticket) => out.words([6, *ticket]),
            Self::Send(peer, tile) => out.tile(7, *peer, tile),
            Self::Receive(peer, tile) => out.tile(8, *peer, tile),
            Self::Discard(tile) => out.tile(9, 0, tile),
            Self::Clear(tile) => out.tile(15, 0, tile),
            Self::Settle => out.words([10]),
            Self::Reside(range, residence) => {
                out.words([11, range.start as u64, range.end as u64, *residence as u64])
            }
            Self::Ask(serial, question) => out.words([12, *serial, *question as u64]),
            Self::StartTrace(most) => out.words([13, most.unwrap_or(0) as u64]),
            Self::Input(data) => {
                out.words([14]);
                out.list(data.as_slice(), |out, data| out.bytes(data));
            }
        });
    }

    /// The addresses of data are moved by `base`. `args` is room for a task's.
    #[inline]
    pub(super) fn read(body: &'a [u8], base: usize, args: &'a mut Vec<Arg>) -> Option<Self> {
        let mut from = Reader(body);
        let moved = |(peer, tile): (u32, Tile)| (peer, Tile { start: tile.start + base, ..tile });
        Some(match from.word()? {
            0 => Self::Stop(from.result(|_| Some(()))?),
            1 => Self::Beat(from.word()?),
            2 => {
                let [ticket, callable, flags, group, pin, timeout] = from.words()?;
                let options = Options {
                    target: *WorkerType::ALL.get(flags as u8 as usize)?,
                    split_args: flags & 1 << 8 != 0,
                    priority: (flags >> 32) as i32,
                    group_size: group as u32,
                    host: (group >> 32).checked_sub(1).map(|host| host as u16),
                    pin: pin.checked_sub(1).map(|pin| pin as u32),
                    timeout,
                    ..Options::NONE
                };
                let (callable, is_traced) =
                    ([callable as u32, (callable >> 32) as u32], flags & 1 << 9 != 0);
                Self::Run(Order {
                    ticket,
                    callable,
                    options,
                    is_traced,
                    args: from.args(base, args)?,
                    params: from.bytes()?,
                })
            }
            3 => Self::Touch(from.word()?, from.args(base, args)?),
            4 => Self::Cancel(from.word()?),
            5 => Self::Recall(from.list(Reader::word)?),
            6 => Self::Forget(from.word()?),
            7 => from.tile().map(moved).map(|(peer, tile)| Self::Send(peer, tile))?,
            8 => from.tile().map(moved).map(|(peer, tile)| Self::Receive(peer, tile))?,
            9 => Self::Discard(moved(from.tile()?).1),
            15 => Self::Clear(moved(from.tile()?).1),
            10 => Self::Settle,
            11 => {
                Self::Reside(from.number()?..from.number()?, *Residence::ALL.get(from.number()?)?)
            }
            12 => Self::Ask(
                from.word()?,
                *[Question::Info, Question::Trace, Question::Idle].get(from.number()?)?,
            ),
            13 => Self::StartTrace(Some(from.number()?)),
            14 => Self::Input(from.list(Reader::bytes)?.pop()),
            _ => return None,
        })
    }
}

impl Reply {
    #[inline]
    pub(super) fn write(&self, out: &mut Writer) {
        out.message(|out| match self {
            Self::Hello(hello) => {
                out.words([0]);
                out.bytes(version().as_bytes());
                out.result(hello, |out, hello| {
                    out.bytes(hello.name.as_bytes());
                    out.list(&hello.callables, |out, &hash| out.words([hash]));
                    out.list(&hello.workers, |out, host| out.words(host.map(u64::from)));
                    out.words([hello.mirror_bytes as u64, hello.copy_bytes as u64]);
                });
            }
            Self::Bye => out.words([1]),
            Self::Beat(time, pace) => out.words([2, *time, *pace]),
            Self::Done(ticket, Outcome::Succeeded) => out.words([3, *ticket]),
            Self::Done(ticket, Outcome::Returned) => out.words([4, *ticket]),
            Self::Done(ticket, Outcome::Failed(error)) => {
                out.words([5, *ticket]);
                out.result(&Err(error.clone()), |_, ()| {});
            }
            Self::Released(ticket) => out.words([6, *ticket]),
            Self::Settled(result) => {
                out.words([7]);
                out.result(result, |_, ()| {});
            }
            Self::Answer(serial, lag, findings) => {
                out.words([8, *serial, *lag as u64]);
                out.result(findings, Writer::findings);
            }
            Self::Result(ticket, member, data) => {
                out.words([9, *ticket, (*member).into()]);
                out.bytes(data);
            }
            Self::Parcel(bytes) => {
                out.words([32]);
                out.bytes(bytes);
            }
        });
    }

    #[inline]
    pub(super) fn read(body: &[u8]) -> Option<Self> {
        let mut from = Reader(body);
        Some(match from.word()? {
            0 => Self::Hello(match from.text()? {
                theirs if theirs == version() => from.result(|from| {
                    Some(Hello {
                        name: from.text()?,
                        callables: from.list(Reader::word)?,
                        workers: from.list(|from| Some(from.words()?.map(|count| count as u32)))?,
                        mirror_bytes: from.number()?,
                        copy_bytes: from.number()?,
                    })
                })?,
                theirs => Err(crate::error::error!(
                    InvalidArgument,
                    "it has distworker {theirs}, not {}",
                    version()
                )),
            }),
            1 => Self::Bye,
            2 => Self::Beat(from.word()?, from.word()?),
            3 => Self::Done(from.word()?, Outcome::Succeeded),
            4 => Self::Done(from.word()?, Outcome::Returned),
            5 => Self::Done(from.word()?, Outcome::Failed(from.result(|_| Some(()))?.err()?)),
            6 => Self::Released(from.word()?),
            7 => Self::Settled(from.result(|_| Some(()))?),
            8 => Self::Answer(from.word()?, from.word()? as i64, from.result(Reader::findings)?),
            9 => Self::Result(from.word()?, from.small()?, from.bytes()?.into()),
            32 => Self::Parcel(from.bytes()?.into()),
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::{Reader, Reply, Writer};

    #[test]
    fn the_hello_of_another_version_is_a_refusal_whatever_follows() {
        let mut hello = Writer::default();
        hello.number(0);
        hello.bytes(b"9.1.0+4");
        hello.bytes(b"fields that this version has never heard of");
        let Some(Reply::Hello(Err(why))) = Reply::read(&hello.0) else { panic!("it was accepted") };
        assert!(why.message().starts_with("it has distworker 9.1.0+4, not "), "{why}");
    }

    #[test]
    fn a_reply_that_is_cut_short_is_none() {
        let mut out = Writer::default();
        Reply::Settled(Err(crate::error::error!(Timeout, "late"))).write(&mut out);
        let body = Reader(&out.0).bytes().unwrap();
        assert!(
            matches!(Reply::read(body), Some(Reply::Settled(Err(why))) if why.message() == "late")
        );
        assert!((0..body.len()).all(|len| Reply::read(&body[..len]).is_none()));
    }
}
