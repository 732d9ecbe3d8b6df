//! Arguments in 12 bytes in place of 56. Between distant cores a stream of tasks is limited by the
//! number of cache lines that each takes along. The rules are those of the parent module.

use std::ffi::c_void;
use std::mem::MaybeUninit;

use super::Node;
use crate::call::Arg;
use crate::graph::Spec;
use crate::sync::{prefetch, prefetch_to_read};

/// The most arguments of a node that has them packed.
pub(crate) const MOST_PACKED: usize = 8;
/// The bits that `access` and `flags` leave for `bytes`.
const BYTES_BITS: u32 = 29;

/// Room for the arguments of such a node.
pub(crate) type Unpacked = [MaybeUninit<Arg>; MOST_PACKED];

#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub(crate) struct Packed {
    ptr: *mut c_void,
    /// `bytes`, above `access`, above `flags`.
    rest: u32,
}

impl Packed {
    /// Zero if the valid `arg` loses nothing by being packed.
    #[inline(always)]
    pub(crate) fn excess(arg: &Arg) -> usize {
        arg.rows | arg.stride | arg.bytes >> BYTES_BITS
    }

    /// # Safety
    /// `to` has room for `args`.
    #[inline(always)]
    pub(super) unsafe fn write(args: &[Arg], to: *mut Self) {
        for (at, arg) in args.iter().enumerate().take(MOST_PACKED) {
            let rest = (arg.bytes as u32) << 3 | arg.access << 1 | arg.flags;
            // SAFETY: by the contract.
            unsafe { to.add(at).write(Self { ptr: arg.ptr, rest }) };
        }
    }

    #[inline(always)]
    fn unpack(self) -> Arg {
        let (bytes, access, flags) = (self.rest as usize >> 3, self.rest >> 1 & 3, self.rest & 1);
        Arg { ptr: self.ptr, bytes, access, rows: 0, stride: 0, flags, reserved: [0; 3] }
    }
}

impl Spec {
    /// The size of `count` arguments in the slot.
    #[inline(always)]
    pub(crate) fn bytes_of_args(self, count: usize) -> usize {
        count * if self.has(Self::PACKED) { size_of::<Packed>() } else { size_of::<Arg>() }
    }
}

impl Node {
    /// Fetches the first line of each of its buffers, if its arguments are packed.
    #[inline(always)]
    pub(super) fn prefetch_buffers(&self) {
        if self.spec().has(Spec::PACKED) {
            let (start, count) = self.arg_memory();
            for at in 0..count {
                // SAFETY: `Vacant::fill` wrote that many there (rule 2).
                let arg = unsafe { start.cast::<Packed>().add(at).read() }.unpack();
                if arg.writes() { prefetch(arg.ptr) } else { prefetch_to_read(arg.ptr) }
            }
        }
    }

    /// Its arguments, which are put in `buffer` if they are packed.
    #[inline(always)]
    pub(crate) fn args_in<'a>(&'a self, buffer: &'a mut Unpacked) -> &'a [Arg] {
        if !self.spec().has(Spec::PACKED) {
            return self.args();
        }
        let (start, count) = self.arg_memory();
        let buffer = &mut buffer[..count];
        // SAFETY: `Vacant::fill` wrote that many there (rule 2), and each goes into `buffer`.
        unsafe {
            for (at, place) in buffer.iter_mut().enumerate() {
                place.write(start.cast::<Packed>().add(at).read().unpack());
            }
            buffer.assume_init_ref()
        }
    }
}
