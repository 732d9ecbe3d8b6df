//! Puts a stray write into words, by the argument that most likely led to it.

use std::ops::Range;

use crate::call::Arg;

/// A write this close to an argument is taken for an overrun of it.
const NEAR: usize = 256;

/// From the first byte of `arg` to its last.
pub(super) fn span(arg: &Arg) -> Range<usize> {
    let before_last = if arg.bytes == 0 { 0 } else { arg.rows.saturating_sub(1) * arg.stride };
    arg.ptr.addr()..arg.ptr.addr() + before_last + arg.bytes
}

/// The row of `arg` at or before `address`, and how far into it that is.
fn locate(arg: &Arg, address: usize) -> Option<(usize, usize)> {
    let offset = span(arg).contains(&address).then(|| address - arg.ptr.addr())?;
    Some(match (arg.rows, arg.stride) {
        (2.., stride @ 1..) => (offset / stride, offset % stride),
        _ => (0, offset),
    })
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

    if let Some((index, arg, (row, byte))) = around().find(|(_, arg, (_, byte))| *byte < arg.bytes)
    {
        let row = if arg.rows > 1 { format!(" of row {row}") } else { String::new() };
        return format!("it wrote to argument {index}, which is DIST_IN, at byte {byte}{row}");
    }
    let undeclared = format!("to {memory} memory that it did not declare, at {at:#x}");
    let gaps = around().map(|(index, arg, (row, byte))| {
        let far = count(byte - arg.bytes + stray.len());
        let text = format!("between the rows of argument {index}, {far} past the end of row {row}");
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
