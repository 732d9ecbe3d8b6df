//! Puts a stray write into words, by the argument that most likely led to it.

use std::cmp::Reverse;
use std::ops::Range;

use crate::call::Arg;
use crate::graph::tile::{Hull, Tile};

/// A write this close to an argument is taken for an overrun of it.
const NEAR: usize = 256;

/// From the first byte of `arg` to its last.
fn span(arg: &Arg) -> Range<usize> {
    Tile::of(arg).map_or(0..0, |tile| tile.hull())
}

/// The row or the element of `arg` at or before `address`, in words, and how far into it that is.
fn locate(arg: &Arg, address: usize) -> Option<(String, usize)> {
    let mut offset = span(arg).contains(&address).then(|| address - arg.ptr.addr())?;
    // SAFETY: it is an argument of the task that has just run.
    let mut dims: Vec<_> = unsafe { arg.dims() }.enumerate().collect();
    let mut index = vec![0; dims.len()];
    dims.sort_by_key(|&(_, (_, stride))| Reverse(stride));
    for (dim, (extent, stride)) in dims {
        index[dim] = offset.checked_div(stride).unwrap_or(0).min(extent - 1);
        offset -= index[dim] * stride;
    }
    let place = match index[..] {
        [] => String::new(),
        [row] if !arg.is_box() => format!(" of row {row}"),
        _ => format!(" of element {index:?}"),
    };
    Some((place, offset))
}

fn count(bytes: usize) -> String {
    format!("{bytes} byte{}", if bytes == 1 { "" } else { "s" })
}

/// `stray` is the first run of bytes that should not have been written, in the region `memory`.
pub(super) fn describe(stray: &Range<usize>, args: &[Arg], memory: &str) -> String {
    let at = stray.start;
    let mut args: Vec<_> = args.iter().enumerate().filter(|(_, arg)| arg.bytes != 0).collect();
    // Of several tiles that interleave, the one that the task writes is the likelier cause.
    args.sort_by_key(|(_, arg)| !arg.writes());
    let around = || args.iter().filter_map(|&(index, arg)| Some((index, arg, locate(arg, at)?)));

    if let Some((index, _, (place, byte))) = around().find(|(_, arg, (_, byte))| *byte < arg.bytes)
    {
        return format!("it wrote to argument {index}, which is DIST_IN, at byte {byte}{place}");
    }
    let undeclared = format!("to {memory} memory that it did not declare, at {at:#x}");
    let gaps = around().map(|(index, arg, (place, byte))| {
        let far = count(byte - arg.bytes + stray.len());
        let parts = if arg.is_box() { "elements" } else { "rows" };
        let text = format!("between the {parts} of argument {index}, {far} past the end{place}");
        (byte - arg.bytes, text)
    });
    let overruns = args.iter().filter_map(|&(index, arg)| {
        let span = span(arg);
        let (distance, far, side) = match at.checked_sub(span.end) {
            Some(distance) => (distance, stray.end - span.end, "past the end"),
            None => (span.start.checked_sub(stray.end)?, span.start - at, "before the start"),
        };
        (distance < NEAR).then(|| (distance, format!("{} {side} of argument {index}", count(far))))
    });
    match gaps.chain(overruns).min_by_key(|&(distance, _)| distance) {
        Some((_, place)) => format!("it wrote {place}, {undeclared}"),
        None => format!("it wrote {undeclared}"),
    }
}
