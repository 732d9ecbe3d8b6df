//! A Python task's outcome, in the result buffer that the engine keeps for it.
//!
//! The buffer has `Changes`, if the task has made any; an `Outcome`; then the parts that it lists, each aligned; and then `Pins`, if there
//! are any. A task that returns None and pins nothing leaves no buffer.

use std::ops::Range;
use std::ptr::{self, NonNull};
use std::slice;

use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyList};
use serde::{Deserialize, Serialize};
use sys::{Call, DistResult};

use crate::interpreter::without_gil;
use crate::loans::{Loans, Pins};
use crate::memory::{Bytes, Memory, Owner};
use crate::message::{Encoded, Plain, decode, overwritten};
use crate::package::{check, package};

const PART_ALIGNMENT: usize = 64;
/// A copy of this size is made without the GIL.
const LARGE: usize = 1 << 20;

#[derive(Serialize, Deserialize)]
enum Outcome<'a> {
    Plain(#[serde(borrow)] Plain<'a>),
    /// The lengths of a pickle, and of its out-of-band buffers.
    Pickled(Vec<usize>),
    /// What `dump_error` has made of an exception.
    Error(#[serde(with = "serde_bytes")] &'a [u8]),
    /// What `_write_back.py` says of the objects that it has changed. The outcome itself follows.
    Changes(#[serde(with = "serde_bytes")] &'a [u8]),
}

/// Where parts of these lengths lie, after `start` bytes.
fn places(start: usize, lengths: &[usize]) -> impl Iterator<Item = Range<usize>> {
    lengths.iter().scan(start, |end, &length| {
        let start = end.checked_next_multiple_of(PART_ALIGNMENT)?;
        *end = start.checked_add(length)?;
        Some(start..*end)
    })
}

/// Ends `loans`, and replies with the outcome that `reply` has, if any.
fn send(py: Python<'_>, call: &Call, reply: &mut Encoded, loans: &mut Loans<'_>) -> PyResult<()> {
    loans.reserve_pins();
    if let Some(pins) = loans.finish(py)? {
        if reply.0.is_empty() {
            reply.append(&Outcome::Plain(Plain::None));
        }
        reply.append(&pins);
    }
    match &reply.0[..] {
        [] => Ok(()),
        // SAFETY: the call is running, and the bytes are copied.
        bytes => check(py, unsafe {
            sys::dist_call_result_set(call, bytes.as_ptr().cast(), bytes.len())
        }),
    }
}

/// Replies with what a task has returned, and ends its loans.
pub fn send_value(
    call: &Call,
    value: Bound<'_, PyAny>,
    changes: Option<&[u8]>,
    loans: &mut Loans<'_>,
) -> PyResult<()> {
    let (py, mut outcome) = (value.py(), Encoded::default());
    if let Some(changes) = changes {
        outcome.append(&Outcome::Changes(changes));
    }
    if let Some(plain) = Plain::of(&value) {
        if !value.is_none() || changes.is_some() {
            outcome.append(&Outcome::Plain(plain));
        }
        return send(py, call, &mut outcome, loans);
    }
    let parts = package().dump_result.bind(py).call1((value,))?;
    let buffers = parts.try_iter()?.map(|part| Bytes::of(&part?)).collect::<PyResult<Vec<_>>>()?;
    drop(parts);
    let lengths: Vec<_> = buffers.iter().map(|buffer| buffer.len()).collect();
    outcome.append(&Outcome::Pickled(lengths.clone()));
    let outcome = outcome.0;
    let end = places(outcome.len(), &lengths).last().map_or(outcome.len(), |place| place.end);
    let (bytes, mut start) = (end + loans.reserve_pins(), ptr::null_mut());
    // SAFETY: the call is running.
    check(py, unsafe { sys::dist_call_result_alloc(call, bytes, &mut start) })?;
    // SAFETY: the engine has given so many bytes of shared memory, which only this task uses.
    let reply = unsafe { slice::from_raw_parts_mut(start.cast::<u8>(), bytes) };
    reply[..outcome.len()].copy_from_slice(&outcome);
    let mut previous = outcome.len();
    for (place, buffer) in places(outcome.len(), &lengths).zip(buffers) {
        // The memory has held other results, which must not travel with this one.
        reply[previous..place.start].fill(0);
        previous = place.end;
        let (target, source) = (&mut reply[place], &*buffer);
        match source.len() {
            LARGE.. => without_gil(py, || target.copy_from_slice(source)),
            _ => target.copy_from_slice(source),
        }
    }
    // Only now has the result let go of the arguments that it was a view of. Zeros mean no pins.
    reply[end..].fill(0);
    if let Some(pins) = loans.finish(py)? {
        postcard::to_slice(&pins, &mut reply[end..]).expect("`reserve_pins` has made room");
    }
    Ok(())
}

/// Replies with an exception, and ends the task's loans.
pub fn send_error(call: &Call, error: Bound<'_, PyAny>, loans: &mut Loans<'_>) -> PyResult<()> {
    let (py, mut outcome) = (error.py(), Encoded::default());
    let report = package().dump_error.bind(py).call1((error,));
    if let Some(report) = report.ok().and_then(|report| report.cast_into::<PyBytes>().ok()) {
        outcome.append(&Outcome::Error(report.as_bytes()));
    }
    send(py, call, &mut outcome, loans)
}

/// A reference to the result of one task, or of one member of a group.
pub struct ResultRef(NonNull<DistResult>);

// SAFETY: any thread may use a `DistResult`, and several at once.
unsafe impl Send for ResultRef {}
// SAFETY: as above.
unsafe impl Sync for ResultRef {}

impl ResultRef {
    /// Takes over a reference.
    ///
    /// # Safety
    /// `result` is null, or the caller owns a reference to it.
    pub unsafe fn adopt(result: *mut DistResult) -> Option<Self> {
        NonNull::new(result).map(Self)
    }

    /// # Safety
    /// `result` is null or live.
    pub unsafe fn retain(result: *mut DistResult) -> Option<Self> {
        // SAFETY: by the contract.
        NonNull::new(result).inspect(|it| unsafe { sys::dist_result_retain(it.as_ptr()) }).map(Self)
    }

    pub fn as_ptr(&self) -> *mut DistResult {
        self.0.as_ptr()
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: `self` holds the result.
        unsafe { bytes_of(self.as_ptr()) }
    }
}

/// Empty before the task has ended.
///
/// # Safety
/// `result` stays live for `'a`.
pub unsafe fn bytes_of<'a>(result: *const DistResult) -> &'a [u8] {
    let (mut start, mut bytes) = (ptr::null_mut(), 0);
    // SAFETY: by the contract. The bytes are valid until the last reference goes.
    unsafe {
        sys::dist_result_data(result, &mut start, &mut bytes);
        if bytes == 0 { &[] } else { slice::from_raw_parts(start.cast(), bytes) }
    }
}

impl Drop for ResultRef {
    fn drop(&mut self) {
        // SAFETY: this gives up the reference that `self` owns.
        unsafe { sys::dist_result_release(self.as_ptr()) };
    }
}

/// The result of a task in shared memory, to be an argument of another.
#[pyclass(frozen, module = "distworker._native")]
pub struct StoredResult {
    pub members: Vec<ResultRef>,
    pub is_group: bool,
}

/// A reply, taken apart.
pub struct Reply<'a> {
    bytes: &'a [u8],
    outcome: Outcome<'a>,
    parts: Vec<Range<usize>>,
    pub changes: Option<&'a [u8]>,
    pub pins: Option<Pins>,
}

impl<'a> Reply<'a> {
    pub fn parse(bytes: &'a [u8]) -> PyResult<Self> {
        let (mut outcome, mut rest) =
            if bytes.is_empty() { (Outcome::Plain(Plain::None), bytes) } else { decode(bytes)? };
        let (mut parts, mut changes) = (Vec::new(), None);
        if let Outcome::Changes(report) = outcome {
            changes = Some(report);
            (outcome, rest) = decode(rest)?;
        }
        if let Outcome::Pickled(lengths) = &outcome {
            parts.extend(places(bytes.len() - rest.len(), lengths));
            rest = parts.last().and_then(|last| bytes.get(last.end..)).ok_or_else(overwritten)?;
        }
        let pins = if rest.is_empty() { None } else { Some(decode(rest)?.0) };
        Ok(Self { bytes, outcome, parts, changes, pins })
    }

    pub fn error(&self) -> Option<&'a [u8]> {
        if let Outcome::Error(report) = self.outcome { Some(report) } else { None }
    }

    pub fn plain(&self) -> Option<&Plain<'a>> {
        if let Outcome::Plain(plain) = &self.outcome { Some(plain) } else { None }
    }

    /// What the task has returned. Its arrays are copies if `copies` is set, and otherwise read-only
    /// views of the reply, which `owner` holds.
    pub fn value<'py>(
        &self,
        py: Python<'py>,
        owner: Option<Owner>,
        copies: bool,
    ) -> PyResult<Bound<'py, PyAny>> {
        if let Some(plain) = self.plain() {
            return plain.to_python(py);
        }
        let start = self.bytes.as_ptr().expose_provenance();
        let parts = self
            .parts
            .iter()
            .map(|part| Memory::new(start + part.start..start + part.end, true, owner.clone()));
        package().load_result.bind(py).call1((PyList::new(py, parts)?, copies))
    }
}
