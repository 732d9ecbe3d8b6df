//! What the host tells a chip process: the parameters of a chip task, and where a kernel is.

use std::mem::offset_of;
use std::{mem, ptr, slice};

use cann::rtHostInputInfo_t;
use smallvec::SmallVec;

/// What a task says of itself, for the host to report its failure. The parameters of every task
/// begin with one.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct TaskTag {
    pub queue: u32,
    pub number: u32,
    /// 0 if the task has a callback for that.
    pub thread: u32,
}

/// A launch. Unless its arguments lie elsewhere, their patches follow it, and then they do.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct LaunchHeader {
    pub tag: TaskTag,
    /// Tells the kernel from all others, earlier ones too. Without a `location`, a binary to unload.
    pub serial: u32,
    pub args_bytes: u32,
    pub blocks: u16,
    pub saturation_mode: u8,
    /// If it is 1, the header is cut off after `overflow`, and the rest is zero.
    pub is_short: u8,
    /// The address of the kernel's [`KernelLocation`].
    pub location: usize,
    pub overflow: usize,
    pub first_block: u32,
    pub patches: u16,
    pub together: u16,
    pub stacks: [u32; 2],
    /// Where the arguments are, unless they follow.
    pub args: usize,
    pub times: usize,
}

type Patches = SmallVec<[rtHostInputInfo_t; 4]>;

impl LaunchHeader {
    pub const SHORT_BYTES: usize = offset_of!(Self, first_block);

    /// The header at the start of `params`, and what follows it.
    #[inline]
    pub fn read(params: &[u8]) -> Option<(Self, &[u8])> {
        let mut header = Self::default();
        let is_short = *params.get(offset_of!(Self, is_short))? != 0;
        let mut take = |bytes| {
            let (own, rest) = params.split_at_checked(bytes)?;
            // SAFETY: any bytes are a header, and these fit.
            unsafe { ptr::copy_nonoverlapping(own.as_ptr(), (&raw mut header).cast(), bytes) };
            Some(rest)
        };
        let rest = if is_short { take(Self::SHORT_BYTES) } else { take(size_of::<Self>()) }?;
        Some((header, rest))
    }

    /// The patches and the arguments in what follows the header.
    pub fn split<'a>(&self, rest: &'a [u8]) -> (Patches, &'a [u8]) {
        let (patches, arguments) = rest.split_at(8 * self.patches as usize);
        // SAFETY: any eight bytes are a patch.
        let patch = |bytes: &[u8; 8]| unsafe { mem::transmute(*bytes) };
        (patches.as_chunks().0.iter().map(patch).collect(), arguments)
    }
}

/// Points slots of `arguments` at other parts of it. The offsets have been checked.
pub fn patch(arguments: &mut [u8], patches: &[rtHostInputInfo_t]) {
    let start = arguments.as_mut_ptr().expose_provenance();
    for patch in patches {
        let address = (start + patch.dataOffset as usize).to_ne_bytes();
        arguments[patch.addrOffset as usize..][..8].copy_from_slice(&address);
    }
}

/// Where to find a kernel. Two C strings follow it: its symbol, and its library's name if it has no
/// image.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct KernelLocation {
    pub binary: usize,
    pub image: usize,
    pub image_bytes: usize,
    /// The address of the table of what the host has mapped outside the arena.
    pub mappings: usize,
}

/// Bytes that are nothing but the fields of a `#[repr(C)]` struct.
///
/// # Safety
/// `T` has no padding.
pub unsafe fn bytes_of<T: ?Sized>(value: &T) -> &[u8] {
    // SAFETY: by the contract.
    unsafe { slice::from_raw_parts(ptr::from_ref(value).cast(), size_of_val(value)) }
}
