//! What a worker and its children tell each other. A message is its length, its kind and its body.
//!
//! Most bodies are serde's, in the format of postcard. A task's arguments are written by hand, so
//! that they are read into memory that is used again. So are `STOP`, `BYE` and the version at the
//! start of a `HELLO`, which never change, so that different versions can refuse each other.

use std::ops::Range;

use abi::DistShape;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::engine::{Findings, Question};
use crate::error::error;
use crate::exec::process::Symbol;
use crate::graph::tile::Tile;
use crate::graph::{ArgList, Options};
use crate::limits::MAX_DIMS;
use crate::{Arg, Error, ErrorKind, Residence, Result};

/// The number after the plus rises when a message changes within a version.
const VERSION: &str = concat!(env!("CARGO_PKG_VERSION"), "+5");

/// The kinds of commands.
const STOP: u64 = 0;
const RUN: u64 = 2;
const TOUCH: u64 = 3;
/// The kinds of replies.
const HELLO: u64 = 0;
const BYE: u64 = 1;
/// The kind of every other message.
const SERDE: u64 = 4;

/// A task.
pub(super) struct TaskMessage<'a> {
    /// Its id in the worker above.
    pub(super) remote_id: u64,
    /// As the hosts know it, and as it was submitted.
    pub(super) callable: [u32; 2],
    /// Its `host` is counted from the child's first.
    pub(super) options: Options,
    pub(super) is_traced: bool,
    /// A child that works on copies is given offsets in its mirror.
    pub(super) args: &'a [Arg],
    pub(super) params: &'a [u8],
}

#[derive(Serialize, Deserialize)]
pub(super) enum Command<'a> {
    /// The sender's clock. It ends every batch, and is sent alone as a sign of life.
    Heartbeat(u64),
    /// For a rank: the next result that the following `Run` takes, if its task has left one.
    Input(#[serde(borrow, with = "serde_bytes")] Option<&'a [u8]>),
    Cancel(u64),
    /// Gives back those of these tasks that have not started, newest first.
    TakeBack(Vec<u64>),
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
    WriteBack,
    Reside(Range<usize>, Residence),
    Ask(u64, Question),
    StartTrace(Option<usize>),
    /// The next plug-in of the topmost worker.
    Plugin(Symbol),
    // These are written by hand. They come last, as serde would otherwise misnumber the rest.
    /// The child leaves. With an error, the whole job has failed.
    #[serde(skip)]
    Stop(Result<()>),
    #[serde(skip)]
    Run(TaskMessage<'a>),
    /// For the first child: a node that ends when these bytes may be used in this process.
    #[serde(skip)]
    Touch(u64, &'a [Arg]),
}

/// What a child is, once it is ready.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Hello {
    pub(super) name: String,
    /// A hash of the name of each callable.
    pub(super) callables: Vec<u64>,
    /// By host and type. It has at least one host.
    pub(super) workers: Vec<[u32; 4]>,
    pub(super) mirror_bytes: usize,
    pub(super) copy_bytes: usize,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Outcome {
    Succeeded,
    /// The text continues a sentence that begins with the task's name.
    Failed(Error),
    /// It has not started, and never will there.
    Returned,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    /// The sender's clock, and the nanoseconds between the ends of its tasks.
    Heartbeat(u64, u64),
    Done(u64, Outcome),
    /// This cancelled task will touch nothing.
    Released(u64),
    WrittenBack(Result<()>),
    /// The answer to the `Ask` with this serial number, with the sender's `Stats::min_delay`.
    Answer(u64, i64, Result<Findings>),
    /// From a rank: what this member of the task whose `Done` follows has returned.
    Result(u64, u32, #[serde(with = "serde_bytes")] Vec<u8>),
    /// What the courier has packed for the task whose `Done` follows.
    Packed(#[serde(with = "serde_bytes")] Vec<u8>),
    // These are written by hand. They come last, as serde would otherwise misnumber the rest.
    #[serde(skip)]
    Hello(Result<Hello>),
    #[serde(skip)]
    Bye,
}

impl Serialize for Error {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        (self.kind() as usize, self.message()).serialize(to)
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        let (kind, text) = <(usize, String)>::deserialize(from)?;
        let kind =
            ErrorKind::ALL.get(kind).ok_or_else(|| de::Error::custom("no such kind of error"))?;
        Ok(Self::new(*kind, text))
    }
}

#[inline]
fn put<const N: usize>(out: &mut Vec<u8>, words: [u64; N]) {
    out.extend_from_slice(words.map(u64::to_le_bytes).as_flattened());
}

/// Like every `take` function, it gives `None` if the bytes are cut short.
#[inline]
fn take<const N: usize>(from: &mut &[u8]) -> Option<[u64; N]> {
    let words = from.split_off(..8 * N)?.as_chunks().0;
    Some(std::array::from_fn(|index| u64::from_le_bytes(words[index])))
}

#[inline]
fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    put(out, [bytes.len() as u64]);
    out.extend_from_slice(bytes);
}

#[inline]
pub(super) fn take_bytes<'a>(from: &mut &'a [u8]) -> Option<&'a [u8]> {
    let [length] = take(from)?;
    from.split_off(..length as usize)
}

#[inline]
fn put_value(out: &mut Vec<u8>, value: &impl Serialize) {
    *out = postcard::to_extend(value, std::mem::take(out)).expect("it has no skipped variant");
}

#[inline]
fn take_value<'a, T: Deserialize<'a>>(from: &mut &'a [u8]) -> Option<T> {
    let (value, rest) = postcard::take_from_bytes(from).ok()?;
    *from = rest;
    Some(value)
}

/// Adds what `write` adds, behind its length.
#[inline]
fn put_message(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let start = out.len();
    put(out, [0]);
    write(out);
    let length = (out.len() - start - 8) as u64;
    out[start..start + 8].copy_from_slice(&length.to_le_bytes());
}

#[inline]
fn put_args(out: &mut Vec<u8>, args: &[Arg]) {
    put(out, [args.len() as u64]);
    for arg @ &Arg { ptr, bytes, rows, stride, access, flags, .. } in args {
        let mode = u64::from(access) | u64::from(flags) << 32;
        put(out, [ptr.expose_provenance() as u64, bytes as u64, rows as u64, stride as u64, mode]);
        // SAFETY: the arguments are those of a node, which has their shapes.
        if let Some(shape) = unsafe { arg.box_shape() } {
            put(out, [shape.num_dims as u64]);
            shape.dims().for_each(|(extent, stride)| put(out, [extent as u64, stride as u64]));
        }
    }
}

/// Those that stand for data are moved by `base`.
#[inline]
fn take_args<'a>(from: &mut &[u8], base: usize, args: &'a mut ArgList) -> Option<&'a [Arg]> {
    let [count] = take(from)?;
    args.clear();
    for _ in 0..count {
        let [start, bytes, rows, stride, mode] = take(from)?;
        let (bytes, rows, stride) = (bytes as usize, rows as usize, stride as usize);
        let (access, flags) = (mode as u32, (mode >> 32) as u32);
        let mut arg = Arg { bytes, rows, stride, access, flags, ..Arg::default() };
        let start = (start as usize).checked_add(if arg.is_data() { base } else { 0 })?;
        arg.ptr = std::ptr::with_exposed_provenance_mut(start);
        match arg.is_box() {
            true => args.push(arg.boxed(&take_shape(from)?)),
            false => args.push(arg),
        }
    }
    Some(args)
}

fn take_shape(from: &mut &[u8]) -> Option<DistShape> {
    let [count] = take(from).filter(|&[count]| count <= MAX_DIMS as u64)?;
    (0..count)
        .map(|_| take(from).map(|[extent, stride]| (extent as usize, stride as usize)))
        .collect()
}

impl<'a> Command<'a> {
    #[inline]
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        put_message(out, |out| match self {
            Self::Stop(Ok(())) => put(out, [STOP, 0]),
            Self::Stop(Err(why)) => {
                put(out, [STOP, 1 + why.kind() as u64]);
                put_bytes(out, why.message().as_bytes());
            }
            Self::Run(TaskMessage { remote_id, callable, options, is_traced, args, params }) => {
                let Options {
                    target,
                    split_args,
                    priority,
                    group_size,
                    host,
                    pin,
                    timeout,
                    is_streamed,
                    ..
                } = options;
                put(out, [RUN, *remote_id]);
                put_value(
                    out,
                    &(
                        callable,
                        is_traced,
                        target,
                        split_args,
                        priority,
                        group_size,
                        host,
                        pin,
                        timeout,
                        is_streamed,
                    ),
                );
                put_args(out, args);
                put_bytes(out, params);
            }
            Self::Touch(remote_id, args) => {
                put(out, [TOUCH, *remote_id]);
                put_args(out, args);
            }
            _ => {
                put(out, [SERDE]);
                put_value(out, self);
            }
        });
    }

    /// The addresses of data are moved by `base`. `args` is room for a task's.
    #[inline]
    pub(super) fn read(mut body: &'a [u8], base: usize, args: &'a mut ArgList) -> Option<Self> {
        let from = &mut body;
        Some(match take(from)? {
            [STOP] => Self::Stop(match take(from)? {
                [0] => Ok(()),
                [kind] => {
                    let text = String::from_utf8_lossy(take_bytes(from)?).into_owned();
                    Err(Error::new(*ErrorKind::ALL.get(kind as usize - 1)?, text))
                }
            }),
            [RUN] => {
                let [remote_id] = take(from)?;
                let (
                    callable,
                    is_traced,
                    target,
                    split_args,
                    priority,
                    group_size,
                    host,
                    pin,
                    timeout,
                    is_streamed,
                ) = take_value(from)?;
                let options = Options {
                    target,
                    split_args,
                    priority,
                    group_size,
                    host,
                    pin,
                    timeout,
                    is_streamed,
                    ..Options::NONE
                };
                let (args, params) = (take_args(from, base, args)?, take_bytes(from)?);
                Self::Run(TaskMessage { remote_id, callable, options, is_traced, args, params })
            }
            [TOUCH] => Self::Touch(take::<1>(from)?[0], take_args(from, base, args)?),
            [SERDE] => {
                let mut command = take_value(from)?;
                if let Self::Send(_, tile)
                | Self::Receive(_, tile)
                | Self::Discard(tile)
                | Self::Clear(tile) = &mut command
                {
                    tile.start += base;
                }
                command
            }
            _ => return None,
        })
    }
}

impl Reply {
    #[inline]
    pub(super) fn write(&self, out: &mut Vec<u8>) {
        put_message(out, |out| match self {
            Self::Hello(hello) => {
                put(out, [HELLO]);
                put_bytes(out, VERSION.as_bytes());
                put_value(out, hello);
            }
            Self::Bye => put(out, [BYE]),
            _ => {
                put(out, [SERDE]);
                put_value(out, self);
            }
        });
    }

    #[inline]
    pub(super) fn read(mut body: &[u8]) -> Option<Self> {
        match take(&mut body)? {
            [HELLO] => Some(Self::Hello(match String::from_utf8_lossy(take_bytes(&mut body)?) {
                theirs if theirs == VERSION => postcard::from_bytes(body).ok()?,
                theirs => Err(error!(InvalidArgument, "it has distworker {theirs}, not {VERSION}")),
            })),
            [BYE] => Some(Self::Bye),
            [SERDE] => postcard::from_bytes(body).ok(),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hello_of_another_version_is_a_refusal_whatever_follows() {
        let mut hello = Vec::new();
        put(&mut hello, [0]);
        put_bytes(&mut hello, b"9.1.0+4");
        put_bytes(&mut hello, b"fields that this version has never heard of");
        let Some(Reply::Hello(Err(why))) = Reply::read(&hello) else { panic!("it was accepted") };
        assert!(why.message().starts_with("it has distworker 9.1.0+4, not "), "{why}");
    }

    #[test]
    fn an_error_keeps_its_kind_and_a_reply_that_is_cut_short_is_none() {
        for kind in ErrorKind::ALL {
            let mut out = Vec::new();
            Reply::WrittenBack(Err(Error::new(kind, "late"))).write(&mut out);
            let body = take_bytes(&mut &out[..]).unwrap();
            let Some(Reply::WrittenBack(Err(why))) = Reply::read(body) else {
                panic!("it was garbled")
            };
            assert_eq!((why.kind(), why.message()), (kind, "late"));
            assert!((0..body.len()).all(|len| Reply::read(&body[..len]).is_none()));
        }
    }
}
