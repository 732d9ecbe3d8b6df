//! PyPTO's `CoreCallable` and `ChipCallable`: their builders, and a reader that believes nothing.

use std::ffi::c_void;
use std::mem::offset_of;

use bytemuck::{Pod, Zeroable, bytes_of, pod_read_unaligned};
use smallvec::SmallVec;

use super::args::{Direction, assert_layout};
use crate::error::{ensure, error};
use crate::limits::{MAX_CHIP_CALLABLE_BYTES, MAX_CHIP_KERNELS, MAX_CHIP_TENSORS};
use crate::{Result, os};

/// Of a kernel's place in the storage, which follows the header.
const ALIGNMENT: usize = 64;
const NAME_BYTES: usize = 64;
const STORAGE: usize = size_of::<ChipHeader>();

type Signature = SmallVec<[Direction; MAX_CHIP_TENSORS]>;

/// How both kinds begin.
#[repr(C)]
#[derive(Clone, Copy)]
struct Head {
    signature: [i32; MAX_CHIP_TENSORS],
    sig_count: i32,
    binary_size: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct CoreHeader {
    head: Head,
    resolved_addr: u64,
    padding: [u8; 48],
}

#[repr(C)]
#[derive(Clone, Copy)]
struct ChipHeader {
    head: Head,
    func_name: [u8; NAME_BYTES],
    func_name_len: u32,
    child_func_ids: [i32; MAX_CHIP_KERNELS],
    child_offsets: [u32; MAX_CHIP_KERNELS],
    child_count: i32,
}

assert_layout!(Head, 72, signature @ 0, sig_count @ 64, binary_size @ 68);
assert_layout!(CoreHeader, 128, head @ 0, resolved_addr @ 72, padding @ 80);
assert_layout!(ChipHeader, 400, head @ 0, func_name @ 72, func_name_len @ 136);
assert_layout!(ChipHeader, 400, child_func_ids @ 140, child_offsets @ 268, child_count @ 396);
super::args::plain_data!(CoreHeader, ChipHeader);

fn check_size(bytes: usize) -> Result<()> {
    ensure!(
        bytes <= MAX_CHIP_CALLABLE_BYTES,
        "the callable reaches to byte {bytes}; the limit is {MAX_CHIP_CALLABLE_BYTES}"
    );
    Ok(())
}

impl Head {
    fn new(signature: &[Direction], binary: &[u8]) -> Result<Self> {
        let count = signature.len();
        ensure!(
            count <= MAX_CHIP_TENSORS,
            "the signature has {count} entries; the limit is {MAX_CHIP_TENSORS}"
        );
        check_size(binary.len())?;
        Ok(Self {
            signature: std::array::from_fn(|i| signature.get(i).map_or(0, |&entry| entry as i32)),
            sig_count: count as i32,
            binary_size: binary.len() as u32,
        })
    }

    fn signature(&self) -> Result<Signature> {
        let codes = super::args::counted(&self.signature, self.sig_count, "sig_count")?;
        codes.iter().map(|&code| Direction::from_code(code)).collect()
    }
}

/// Gives the first so many bytes of a blob, if it has them.
trait Source<'a>: Fn(usize) -> Result<&'a [u8]> {
    fn part(&self, offset: usize, len: usize) -> Result<&'a [u8]> {
        check_size(offset + len)?;
        Ok(&self(offset + len)?[offset..])
    }

    fn header<T: Pod>(&self, offset: usize) -> Result<T> {
        self.part(offset, size_of::<T>()).map(pod_read_unaligned)
    }
}

impl<'a, F: Fn(usize) -> Result<&'a [u8]>> Source<'a> for F {}

fn whole<'a>(blob: &'a [u8]) -> impl Source<'a> {
    move |end| {
        let len = blob.len();
        blob.get(..end).ok_or_else(|| {
            error!(InvalidArgument, "the callable is cut short: it has {len} bytes of {end}")
        })
    }
}

/// A kernel.
#[derive(Clone, Debug)]
pub struct CoreCallable<'a> {
    bytes: &'a [u8],
}

impl<'a> CoreCallable<'a> {
    /// The blob for a kernel: a shared object, or on hardware an object's `.text`.
    pub fn build(signature: &[Direction], binary: &[u8]) -> Result<Vec<u8>> {
        let header = CoreHeader { head: Head::new(signature, binary)?, ..Zeroable::zeroed() };
        Ok([bytes_of(&header), binary].concat())
    }

    /// Checks the blob that `blob` begins with.
    pub fn read(blob: &'a [u8]) -> Result<Self> {
        Self::read_at(&whole(blob), 0)
    }

    fn read_at(source: &impl Source<'a>, offset: usize) -> Result<Self> {
        let CoreHeader { head, .. } = source.header(offset)?;
        let len = size_of::<CoreHeader>() + head.binary_size as usize;
        head.signature()?;
        Ok(Self { bytes: source.part(offset, len)? })
    }

    /// The code.
    pub fn binary(&self) -> &'a [u8] {
        &self.bytes[size_of::<CoreHeader>()..]
    }
}

/// An orchestration and its kernels.
#[derive(Clone, Debug)]
pub struct ChipCallable<'a> {
    signature: Signature,
    func_name: &'a [u8],
    binary: &'a [u8],
    kernels: SmallVec<[(i32, CoreCallable<'a>); 8]>,
    bytes: &'a [u8],
}

impl<'a> ChipCallable<'a> {
    /// The blob for the shared object `binary`, which exports `func_name`, and for the kernels by
    /// their `func_id`. The name is cut to 63 bytes.
    pub fn build(
        signature: &[Direction],
        func_name: &[u8],
        binary: &[u8],
        kernels: &[(i32, CoreCallable<'_>)],
    ) -> Result<Vec<u8>> {
        let count = kernels.len();
        ensure!(
            count <= MAX_CHIP_KERNELS,
            "there are {count} kernels; the limit is {MAX_CHIP_KERNELS}"
        );
        let name = &func_name[..func_name.len().min(NAME_BYTES - 1)];
        let mut header = ChipHeader {
            head: Head::new(signature, binary)?,
            func_name_len: name.len() as u32,
            child_count: count as i32,
            ..Zeroable::zeroed()
        };
        header.func_name[..name.len()].copy_from_slice(name);
        let mut blob = [&[0; STORAGE], binary].concat();
        for (index, (func_id, kernel)) in kernels.iter().enumerate() {
            let offset = (blob.len() - STORAGE).next_multiple_of(ALIGNMENT);
            check_size(STORAGE + offset + kernel.bytes.len())?;
            (header.child_func_ids[index], header.child_offsets[index]) = (*func_id, offset as u32);
            blob.resize(STORAGE + offset, 0);
            blob.extend_from_slice(kernel.bytes);
        }
        blob[..STORAGE].copy_from_slice(bytes_of(&header));
        Ok(blob)
    }

    /// Checks every count, size and offset of the blob that `blob` begins with.
    pub fn read(blob: &'a [u8]) -> Result<Self> {
        Self::read_from(&whole(blob))
    }

    /// [`ChipCallable::read`] for a blob of unknown length. The system is asked whether its
    /// pages exist: only once, if it has no more than `likely_bytes`.
    ///
    /// # Safety
    /// What is mapped of the blob stays so for `'a`, and unchanged.
    pub(crate) unsafe fn read_at(start: *const c_void, likely_bytes: usize) -> Result<Self> {
        ensure!(!start.is_null(), "`callable` is NULL");
        let mapped = if os::is_mapped(start.addr(), likely_bytes) { likely_bytes } else { 0 };
        Self::read_from(&|end| {
            ensure!(
                end <= mapped || os::is_mapped(start.addr(), end),
                "`callable` is {start:?}, where this process does not have {end} bytes"
            );
            // SAFETY: by the contract.
            Ok(unsafe { std::slice::from_raw_parts(start.cast(), end) })
        })
    }

    fn read_from(source: &impl Source<'a>) -> Result<Self> {
        let header: ChipHeader = source.header(0)?;
        let signature = header.head.signature()?;
        let name_len = header.func_name_len as usize;
        ensure!(
            name_len < NAME_BYTES && header.func_name[name_len] == 0,
            "`func_name_len` is {name_len}, which is not where `func_name` ends"
        );
        let func_ids =
            super::args::counted(&header.child_func_ids, header.child_count, "child_count")?;
        let binary = source.part(STORAGE, header.head.binary_size as usize)?;
        let (mut kernels, mut end) = (SmallVec::new(), binary.len());
        for (index, (&func_id, offset)) in func_ids.iter().zip(header.child_offsets).enumerate() {
            let offset = offset as usize;
            ensure!(
                offset >= end && offset.is_multiple_of(ALIGNMENT),
                "`child_offsets[{index}]` is {offset}; it must be a multiple of {ALIGNMENT}, from {end} on"
            );
            let kernel = CoreCallable::read_at(source, STORAGE + offset);
            let kernel = kernel.map_err(|why| why.within(format_args!("child {index}")))?;
            end = offset + kernel.bytes.len();
            kernels.push((func_id, kernel));
        }
        let bytes = source.part(0, STORAGE + end)?;
        let func_name = &bytes[offset_of!(ChipHeader, func_name)..][..name_len];
        Ok(Self { signature, func_name, binary, kernels, bytes })
    }

    /// Refuses what PyPTO can build but no runtime can run.
    pub fn check_runnable(&self) -> Result<()> {
        let mut seen = [false; MAX_CHIP_KERNELS];
        for &(func_id, _) in &self.kernels {
            let seen = seen.get_mut(func_id as usize).ok_or_else(|| {
                let most = MAX_CHIP_KERNELS - 1;
                error!(InvalidArgument, "a kernel has func_id {func_id}; it must be 0 to {most}")
            })?;
            ensure!(!std::mem::replace(seen, true), "two kernels have func_id {func_id}");
        }
        Ok(())
    }

    /// The directions of its arguments; it may be empty.
    pub fn signature(&self) -> &[Direction] {
        &self.signature
    }

    /// The function that the orchestration exports.
    pub fn func_name(&self) -> &'a [u8] {
        self.func_name
    }

    /// The orchestration's shared object.
    pub fn binary(&self) -> &'a [u8] {
        self.binary
    }

    /// Each kernel with its `func_id`.
    pub fn kernels(&self) -> &[(i32, CoreCallable<'a>)] {
        &self.kernels
    }

    /// The whole blob.
    pub fn bytes(&self) -> &'a [u8] {
        self.bytes
    }
}
