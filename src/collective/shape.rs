//! What a collective is, and which bytes each rank gives to and gets from each other.

use std::fmt;
use std::ops::Range;

use super::{Element, Op, Part};
use crate::error::{ensure, error};
use crate::limits::MAX_ARG_BYTES;
use crate::{Error, Result};

/// Who gets what. The numbers are those of `DistPattern`, which describes them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pattern {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    Scatter,
    AllToAll,
    Barrier,
}

impl Pattern {
    /// By number.
    pub const ALL: [Self; 8] = {
        use Pattern::*;
        [AllReduce, Reduce, ReduceScatter, Broadcast, AllGather, Scatter, AllToAll, Barrier]
    };

    pub(super) fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    fn has_root(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Scatter)
    }

    /// Whether the send buffer has a part for each rank.
    pub(super) fn scatters(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::Scatter | Self::AllToAll)
    }

    /// Whether the receive buffer has.
    fn gathers(self) -> bool {
        matches!(self, Self::AllGather | Self::AllToAll)
    }
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::AllReduce => "all-reduce",
            Self::Reduce => "reduce",
            Self::ReduceScatter => "reduce-scatter",
            Self::Broadcast => "broadcast",
            Self::AllGather => "all-gather",
            Self::Scatter => "scatter",
            Self::AllToAll => "all-to-all",
            Self::Barrier => "barrier",
        })
    }
}

/// What the ranks have to agree on.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    /// Who gets what.
    pub pattern: Pattern,
    /// The type of the elements.
    pub element: Element,
    /// Ignored unless the pattern reduces.
    pub op: Op,
    /// Ignored unless the pattern has one.
    pub root: u32,
    /// The elements that one rank gives to one other.
    pub count: u64,
}

/// In the first word of a packed shape: the parts differ in length, and the count says nothing.
pub(super) const UNEVEN: u64 = 1 << 24;

impl Shape {
    /// As two words, in which what is ignored is zero.
    #[inline]
    pub(crate) fn pack(&self, is_uneven: bool) -> [u64; 2] {
        let Self { pattern, element, op, root, count } = *self;
        let op = if pattern.reduces() { op as u64 } else { 0 };
        let root = if pattern.has_root() { u64::from(root) } else { 0 };
        let word = pattern as u64 | (element as u64) << 8 | op << 16 | root << 32;
        match pattern {
            Pattern::Barrier => [pattern as u64, 0],
            _ if is_uneven => [word | UNEVEN, 0],
            _ => [word, count],
        }
    }

    /// The reverse. Any words give some shape.
    pub(crate) fn unpack([word, count]: [u64; 2]) -> Self {
        let byte = |index: usize| usize::from(word.to_le_bytes()[index]);
        Self {
            pattern: Pattern::ALL[byte(0) % Pattern::ALL.len()],
            element: Element::ALL[byte(1) % Element::ALL.len()],
            op: Op::ALL[byte(2) % Op::ALL.len()],
            root: (word >> 32) as u32,
            count,
        }
    }

    /// The bytes of `count` elements. The shape has been checked.
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        if self.pattern == Pattern::Barrier {
            0
        } else {
            self.count as usize * self.element.bytes()
        }
    }

    #[inline]
    pub(crate) fn check(&self, ranks: usize) -> Result<()> {
        let Self { pattern, root, count, .. } = *self;
        ensure!(
            !pattern.has_root() || (root as usize) < ranks,
            "`root` is {root}, but there are {ranks} ranks"
        );
        check_extent(count.saturating_mul(ranks as u64), self.element, "`count`")
    }

    #[inline]
    pub(super) fn gives(&self, rank: usize) -> bool {
        !matches!(self.pattern, Pattern::Broadcast | Pattern::Scatter) || rank == self.root as usize
    }

    #[inline]
    pub(super) fn gets(&self, rank: usize) -> bool {
        self.pattern != Pattern::Reduce || rank == self.root as usize
    }

    /// Where a send buffer has what is for `to`.
    #[inline]
    pub(super) fn send_offset(&self, to: usize) -> usize {
        if self.pattern.scatters() { to * self.bytes() } else { 0 }
    }

    /// Where a receive buffer has what is from `from`.
    #[inline]
    pub(super) fn recv_offset(&self, from: usize) -> usize {
        if self.pattern.gathers() { from * self.bytes() } else { 0 }
    }

    /// The lengths of the send and receive buffers of `rank`.
    #[inline]
    pub(crate) fn lengths(&self, rank: usize, ranks: usize) -> [usize; 2] {
        let send = if self.gives(rank) { self.send_offset(ranks - 1) + self.bytes() } else { 0 };
        let recv = if self.gets(rank) { self.recv_offset(ranks - 1) + self.bytes() } else { 0 };
        [send, recv]
    }

    /// Whether the part that `rank` gives itself is where it belongs, which does no harm.
    #[inline]
    pub(super) fn is_in_place(&self, rank: usize, send: usize, recv: usize) -> bool {
        self.pattern != Pattern::AllToAll
            && send.wrapping_add(self.send_offset(rank))
                == recv.wrapping_add(self.recv_offset(rank))
    }
}

#[inline]
pub(super) fn check_extent(elements: u64, element: Element, name: &str) -> Result<()> {
    ensure!(
        elements.saturating_mul(element.bytes() as u64) <= MAX_ARG_BYTES as u64,
        "{name} makes a buffer pass the limit of {MAX_ARG_BYTES} bytes"
    );
    Ok(())
}

pub(super) fn lower(value: impl fmt::Debug) -> String {
    format!("{value:?}").to_lowercase()
}

/// The error for rank 0 and `rank`, whose packed shapes differ.
#[cold]
pub(super) fn disagreement(first: [u64; 2], rank: usize, other: [u64; 2]) -> Error {
    let fields = |words: [u64; 2]| {
        let Shape { pattern, element, op, root, count } = Shape::unpack(words);
        let uneven = if words[0] & UNEVEN != 0 { "uneven " } else { "" };
        [
            format!("{uneven}{pattern}"),
            lower(element),
            lower(op),
            root.to_string(),
            count.to_string(),
        ]
    };
    let (first, other) = (fields(first), fields(other));
    let at = (0..first.len()).find(|&at| first[at] != other[at]).unwrap_or(0);
    let name = ["collective", "data type", "operation", "root", "count"][at];
    let (first, other) = (&first[at], &other[at]);
    error!(
        InvalidArgument,
        "the ranks disagree on the {name}: rank 0 has {first} and rank {rank} has {other}"
    )
}

/// One rank's call.
#[derive(Clone, Copy, Debug)]
pub struct Collective<'a> {
    /// What all ranks agree on.
    pub shape: Shape,
    /// What it gives.
    pub send: *const u8,
    /// What it gets.
    pub recv: *mut u8,
    /// Empty, or by rank where `send` has what is for it.
    pub send_parts: &'a [Part],
    /// Empty, or by rank where `recv` has what is from it.
    pub recv_parts: &'a [Part],
}

#[inline]
pub(super) fn overlap(a: Range<usize>, b: Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// The addresses of a buffer.
#[inline]
pub(super) fn address_range(start: usize, bytes: usize, name: &str) -> Result<Range<usize>> {
    ensure!(start != 0 || bytes == 0, "`{name}` is NULL");
    ensure!(start.checked_add(bytes).is_some(), "`{name}` wraps around");
    Ok(start..start + bytes)
}

impl Collective<'_> {
    #[inline]
    pub(super) fn is_uneven(&self) -> bool {
        !(self.send_parts.is_empty() && self.recv_parts.is_empty())
    }

    #[inline]
    fn part(&self, parts: &[Part], rank: usize, even_offset: usize) -> Range<usize> {
        let bytes = |elements: u64| elements as usize * self.shape.element.bytes();
        match parts.get(rank) {
            Some(Part { count: 0, .. }) => 0..0,
            Some(part) => bytes(part.offset)..bytes(part.offset + part.count),
            None => even_offset..even_offset + self.shape.bytes(),
        }
    }

    /// The bytes of `send` that rank `own` has for `to`.
    #[inline]
    pub(super) fn outgoing(&self, own: usize, to: usize) -> Range<usize> {
        let Self { shape, send_parts, .. } = self;
        if shape.gives(own) { self.part(send_parts, to, shape.send_offset(to)) } else { 0..0 }
    }

    /// The bytes of `recv` that rank `own` gets from `from`.
    #[inline]
    pub(super) fn incoming(&self, own: usize, from: usize) -> Range<usize> {
        let Self { shape, recv_parts, .. } = self;
        let flows = shape.gives(from) && shape.gets(own);
        if flows { self.part(recv_parts, from, shape.recv_offset(from)) } else { 0..0 }
    }

    /// Checks the parts, and gives the lengths of the two buffers.
    fn check_parts(&self, rank: usize, ranks: usize) -> Result<[usize; 2]> {
        let Shape { pattern, element, .. } = self.shape;
        let sides = [
            ("`send_parts`", self.send_parts, pattern.scatters()),
            ("`recv_parts`", self.recv_parts, pattern.gathers()),
        ];
        for (name, parts, is_wanted) in sides {
            let wanted = if is_wanted && !pattern.has_root() { ranks } else { 0 };
            ensure!(parts.len() == wanted, "an uneven {pattern} takes {wanted} entries of {name}");
            for part in parts.iter().filter(|part| part.count != 0) {
                check_extent(part.offset.saturating_add(part.count), element, name)?;
            }
        }
        let ends = (0..ranks).map(|it| [self.outgoing(rank, it).end, self.incoming(rank, it).end]);
        Ok(ends.fold([0, 0], |most, ends| [most[0].max(ends[0]), most[1].max(ends[1])]))
    }

    /// Checks the call of `rank`. If its buffers overlap other than in place, `send` becomes a copy,
    /// which is returned.
    #[inline]
    pub(super) fn prepare(&mut self, rank: usize, ranks: usize) -> Result<Vec<u8>> {
        self.shape.check(ranks)?;
        let is_uneven = self.is_uneven();
        let lengths = if is_uneven {
            self.check_parts(rank, ranks)?
        } else {
            self.shape.lengths(rank, ranks)
        };
        let send = address_range(self.send.addr(), lengths[0], "send")?;
        let recv = address_range(self.recv.addr(), lengths[1], "recv")?;
        let mut copy = Vec::new();
        let is_in_place = !is_uneven && self.shape.is_in_place(rank, send.start, recv.start);
        if !is_in_place && overlap(send.clone(), recv) {
            copy.try_reserve_exact(send.len()).map_err(|_| {
                error!(OutOfMemory, "no room to copy {} bytes that `recv` overlaps", send.len())
            })?;
            // SAFETY: the caller of `Comm::run` vouches for the buffer.
            copy.extend_from_slice(unsafe { std::slice::from_raw_parts(self.send, send.len()) });
            self.send = copy.as_ptr();
        }
        Ok(copy)
    }
}
