//! The graph under check: recorded into one slab, with copies of the tensors in the same slab.

use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::super::Program;
use super::super::memory::{Buffer, Memory, Slab};
use super::super::orchestration::{Orchestration, Transfer, span};
use super::dag::Dag;

use crate::chip::activity::Doing;
use crate::chip::job::Invocation;
use crate::chip::{ActivityWriter, ArgList, ChipArgs, ContinuousTensor, DataType};
use crate::error::error;
use crate::{Result, os};

/// By how much two floats may differ and still be the same result, as in a golden file. Atomic
/// sums round differently in each order, and are no race.
#[derive(Clone, Copy)]
pub(in crate::chip::cpu) struct Tolerance {
    relative: f64,
    absolute: f64,
}

impl Tolerance {
    pub(in crate::chip::cpu) fn from_environment() -> Option<Self> {
        let text = std::env::var(super::VARIABLE).ok()?;
        let (relative, absolute) = text.split_once(' ')?;
        Some(Self { relative: relative.parse().ok()?, absolute: absolute.parse().ok()? })
    }
}

/// What `task` does depends on the byte at `offset` in the slab, which `writer` changes.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Conflict {
    pub(super) task: usize,
    pub(super) writer: usize,
    pub(super) offset: usize,
    /// Whether `task` changes that byte too.
    pub(super) both_write: bool,
}

/// A tensor that may hold a result.
pub(super) struct Output {
    /// Among the job's tensors.
    pub(super) index: usize,
    pub(super) addresses: Range<usize>,
    pub(super) dtype: DataType,
}

impl Output {
    pub(super) fn bytes(&self) -> &[u8] {
        let start = ptr::with_exposed_provenance(self.addresses.start);
        // SAFETY: the tensor is in the slab, and is only looked at after the last kernel.
        unsafe { slice::from_raw_parts(start, self.addresses.len()) }
    }

    /// The value of an element, if it is a float.
    pub(super) fn float(&self, element: &[u8]) -> Option<f64> {
        let short = || u16::from_ne_bytes([element[0], element[1]]);
        Some(f64::from(match self.dtype {
            DataType::Float32 => f32::from_ne_bytes(element.try_into().ok()?),
            DataType::BFloat16 => f32::from_bits(u32::from(short()) << 16),
            DataType::Float16 => {
                let (sign, rest) = (u32::from(short() & 0x8000), u32::from(short() & 0x7FFF));
                let moved = sign << 16 | rest << 13;
                match rest >= 0x7C00 {
                    true => f32::from_bits(moved | 0x7F80_0000),
                    // The biases of the two exponents differ by 112.
                    false => f32::from_bits(moved) * 2f32.powi(112),
                }
            }
            _ => return None,
        }))
    }
}

pub(super) struct Subject {
    pub(super) recorded: Orchestration,
    pub(super) dag: Dag,
    pub(super) outputs: Vec<Output>,
    tolerance: Tolerance,
}

/// Copies the tensors into `slab`, so that those that overlap still do, and gives their addresses.
fn copy_tensors(job: &Invocation<'_>, slab: &mut Slab) -> Option<Vec<Range<usize>>> {
    let mut places: Vec<_> = job.tensors.iter().map(|it| span(it.ptr.cast(), it.bytes)).collect();
    let mut unplaced: Vec<_> = (0..places.len()).collect();
    unplaced.sort_by_key(|&index| places[index].start);
    let mut rest = &unplaced[..];
    while let Some(&first) = rest.first() {
        let (mut whole, mut count) = (places[first].clone(), 1);
        while let Some(&next) = rest.get(count).filter(|&&next| places[next].start < whole.end) {
            (whole.end, count) = (whole.end.max(places[next].end), count + 1);
        }
        let lead = whole.start % os::page_bytes();
        let copy = slab.take_guarded(lead + whole.len())?.wrapping_add(lead);
        if !whole.is_empty() {
            // SAFETY: the tensors are arguments of the running task, and the slab has room.
            unsafe { ptr::copy(job.tensors[first].ptr.cast(), copy, whole.len()) };
        }
        for &index in rest.split_off(..count)? {
            let place = &mut places[index];
            *place = span(copy.wrapping_add(place.start - whole.start), place.len());
        }
    }
    Some(places)
}

fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

impl Subject {
    /// Calls the orchestration.
    pub(super) fn record(
        program: &Arc<Program>,
        job: &Invocation<'_>,
        tolerance: Tolerance,
        activity: ActivityWriter,
    ) -> Result<Self> {
        let mut slab = Slab::reserve()?;
        let places = copy_tensors(job, &mut slab)
            .ok_or_else(|| error!(OutOfMemory, "the tensors do not fit in memory twice"))?;
        let mut args = ChipArgs::default();
        for (&tensor, place) in job.args.tensors()?.iter().zip(&places) {
            args.add_tensor(ContinuousTensor { data: place.start as u64, ..tensor })?;
        }
        job.args.scalars()?.iter().try_for_each(|&bits| args.add_scalar(bits))?;
        let memory = Memory::in_slab(slab);
        let mut recorded = Orchestration::new(program.clone(), places.iter().cloned(), memory);
        activity.during(0, Doing::Orchestration, || recorded.call(&args))?;
        let dag = Dag::new(recorded.graph.order()?);

        let mut outputs = Vec::new();
        for (index, (tensor, addresses)) in args.tensors()?.iter().zip(places).enumerate() {
            let is_copied = |all: &[Transfer]| {
                all.iter().any(|it| overlap(&span(it.host, it.bytes), &addresses))
            };
            // On this platform a kernel may also be given the host's address of a tensor.
            if is_copied(&recorded.results) || !is_copied(&recorded.uploads) {
                let dtype = DataType::from_code(tensor.dtype.into())?;
                outputs.push(Output { index, addresses, dtype });
            }
        }
        Ok(Self { recorded, dag, outputs, tolerance })
    }

    pub(super) fn slab(&self) -> Range<usize> {
        self.recorded.memory.slab.as_ref().map_or(0..0, Slab::addresses)
    }

    pub(super) fn func_id(&self, task: usize) -> u8 {
        self.recorded.graph.nodes[task].func_id
    }

    /// Runs the kernels of `tasks`, one by one. Only a fork calls it.
    pub(super) fn run(&self, tasks: &[usize]) {
        for &task in tasks {
            let node = &self.recorded.graph.nodes[task];
            let mut args = node.args;
            // SAFETY: whoever submitted the callable vouched for its code.
            unsafe { (node.entry)(args.as_mut_ptr().cast()) };
        }
    }

    /// Whether `output` now holds the result `expected`.
    pub(super) fn matches(&self, output: &Output, expected: &[u8]) -> bool {
        let Tolerance { relative, absolute } = self.tolerance;
        let is_close = |got: f64, want: f64| {
            let is_within =
                want.is_finite() && (got - want).abs() <= absolute + relative * want.abs();
            is_within || got.is_nan() && want.is_nan()
        };
        let size = output.dtype.bytes();
        let mut pairs = output.bytes().chunks(size).zip(expected.chunks(size));
        output.bytes() == expected
            || pairs.all(|(got, want)| {
                let floats = || output.float(got).zip(output.float(want));
                got == want || floats().is_some_and(|(got, want)| is_close(got, want))
            })
    }

    /// The device buffer or the tensor that holds `address`, or else that one byte.
    pub(super) fn extent(&self, address: usize) -> Range<usize> {
        let buffer = self.recorded.memory.find(address).map(|it| span(it.start, it.bytes));
        let all = buffer.into_iter().chain(self.recorded.tensors.iter().cloned());
        all.into_iter().find(|it| it.contains(&address)).unwrap_or(address..address + 1)
    }

    /// A buffer's number and size, and the tensor that it is copied from or to.
    pub(super) fn describe_buffer(&self, buffer: &Buffer) -> Value {
        let Orchestration { uploads, results, tensors, .. } = &self.recorded;
        let copies = results.iter().chain(uploads);
        let tensor = copies
            .filter(|it| span(buffer.start, buffer.bytes).contains(&it.device.addr()))
            .find_map(|it| tensors.iter().position(|tensor| tensor.contains(&it.host.addr())));
        json!({"number": buffer.number, "bytes": buffer.bytes, "tensor": tensor})
    }

    pub(super) fn describe_task(&self, task: usize) -> Value {
        json!({"id": task, "func_id": self.func_id(task)})
    }

    pub(super) fn describe_conflict(&self, conflict: &Conflict) -> Value {
        let address = self.slab().start + conflict.offset;
        let extent = self.extent(address);
        let describe = |task: usize| {
            let mut description = self.describe_task(task);
            // The nearest pointer at or below the byte, as a tile's is; or else any into the buffer.
            let words = self.recorded.graph.nodes[task].args.map(|word| word as usize);
            let pointers = (0..words.len()).filter(|&at| extent.contains(&words[at]));
            description["argument"] =
                pointers.min_by_key(|&at| address.wrapping_sub(words[at])).into();
            description
        };
        json!({
            "writer": describe(conflict.writer),
            "other": describe(conflict.task),
            "both_write": conflict.both_write,
            "buffer": self.recorded.memory.find(address).map(|it| self.describe_buffer(it)),
            "tensor": self.recorded.tensors.iter().position(|it| it.contains(&address)),
            "byte": address - extent.start,
        })
    }
}
