//! The arguments of tasks.

use std::ffi::c_void;
use std::{ptr, slice};

use crate::DistShape;

/// How a task uses an argument.
#[repr(C)]
pub enum DistAccess {
    /// It reads the bytes.
    DIST_IN = 0,
    /// It writes them, and reads none first. Those that it leaves unwritten keep their values, but
    /// between MPI ranks they may have an earlier value of the same buffer, or zero.
    DIST_OUT = 1,
    /// It reads and writes them.
    DIST_INOUT = 2,
    /// It reads and writes them, and need not do so in submit order. Tasks that commute on exactly the
    /// same bytes, with no other user of those submitted between them, run one at a time in any order.
    /// Other tasks are ordered against all of them, but a wait for one covers only that one. If one
    /// fails after it was given its turn, those that have not had theirs are cancelled; if before,
    /// only the later ones are. The function sees `DIST_INOUT`.
    DIST_COMMUTE = 3,
}

/// `DistAccess`, as Rust code names it.
/// cbindgen:ignore
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Reads it.
    In = DistAccess::DIST_IN as isize,
    /// Overwrites all of it without reading.
    Out = DistAccess::DIST_OUT as isize,
    /// Reads and writes it.
    InOut = DistAccess::DIST_INOUT as isize,
    /// Reads and writes it, in any order with other such tasks.
    Commute = DistAccess::DIST_COMMUTE as isize,
}

/// Bits of `DistArg.flags`.
#[repr(C)]
pub enum DistArgFlags {
    /// The argument orders tasks but is never read or staged: a device pointer, a token, or the
    /// caller's own shared memory.
    DIST_ARG_NO_COPY = 1,
    /// `ptr` is a `DistResult`, and all other fields are zero. The task follows the one that returns
    /// it, and is cancelled unless that succeeds, or has succeeded. Its function is given the
    /// result's bytes as an ordinary `DIST_IN` argument. The caller may release the result at once.
    DIST_ARG_RESULT = 2,
    /// The argument is a box of a tensor: `shape` has its dimensions, `ptr` is its first element,
    /// `bytes` is the size of one element, and `rows` and `stride` are 0.
    DIST_ARG_BOX = 8,
    /// A chip task is given the address of a copy on its device, with the same strides: see
    /// `dist_worker_set_device_memory`. A `DIST_OUT` is not copied there, so the task has to write
    /// all of it.
    DIST_ARG_DEVICE = 16,
}

/// Bytes that a task reads or writes. Tasks are ordered by the bytes they have in common.
///
/// Memory from `dist_worker_alloc` reaches a child process without a copy. Other memory is copied
/// in before the task and, if the task succeeds, out after it. The caller keeps it valid until
/// a wait or a drain has covered the task.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Arg {
    /// The first byte. NULL with `DIST_OUT` asks for a new buffer, whose address is written here.
    /// It is not zeroed.
    pub ptr: *mut c_void,
    /// The length of one row, or of one element of a box. An argument of 0 bytes orders nothing.
    pub bytes: usize,
    /// A `DistAccess`, a `DIST_ACCESS_REDUCE`, or what `dist_reduction_register` gave.
    pub access: u32,
    /// The number of rows of a tile; 0 means 1.
    pub rows: usize,
    /// The distance between the starts of two rows: at least `bytes`, if there are several.
    pub stride: usize,
    /// `DistArgFlags`, or-ed together.
    pub flags: u32,
    /// Room to grow. Ignored until a flag gives it a meaning.
    pub reserved: [u32; 1],
    /// With `DIST_ARG_BOX`, the dimensions; otherwise it is ignored. A submit copies them, and the
    /// task is given the copy.
    pub shape: *const DistShape,
}

// SAFETY: an `Arg` only describes memory. Whoever dereferences `ptr` answers for that.
unsafe impl Send for Arg {}
// SAFETY: as above.
unsafe impl Sync for Arg {}

/// cbindgen:ignore
impl Arg {
    /// In `flags`: the argument orders tasks but is never read or staged.
    pub const NO_COPY: u32 = DistArgFlags::DIST_ARG_NO_COPY as u32;
    /// In `flags`: `ptr` names the result of an earlier task.
    pub const RESULT: u32 = DistArgFlags::DIST_ARG_RESULT as u32;
    /// In `flags`: the task is given a copy on its chip's device.
    pub const DEVICE: u32 = DistArgFlags::DIST_ARG_DEVICE as u32;
    /// In `flags`, and only the engine sets it: `ptr` names the task's own result.
    pub const OUTPUT: u32 = 4;
    /// In `flags`, and only the engine sets it: the argument describes a loop, or a chunk of one.
    pub const LOOP: u32 = 32;
    /// In `flags`: `shape` has the dimensions.
    pub const BOX: u32 = DistArgFlags::DIST_ARG_BOX as u32;

    /// `bytes` contiguous bytes at `ptr`.
    #[inline]
    pub const fn new(ptr: *mut c_void, bytes: usize, access: Access) -> Self {
        let (access, shape) = (access as u32, ptr::null());
        Self { ptr, bytes, access, rows: 0, stride: 0, flags: 0, reserved: [0], shape }
    }

    /// An argument that reads `data`.
    #[inline]
    pub fn input(data: &[u8]) -> Self {
        Self::new(data.as_ptr().cast_mut().cast(), data.len(), Access::In)
    }

    /// This argument as the first of `rows` rows, `stride` bytes apart.
    #[inline]
    pub const fn tile(self, rows: usize, stride: usize) -> Self {
        Self { rows, stride, ..self }
    }

    /// This argument, moved to `address`.
    #[inline]
    pub const fn at(self, address: usize) -> Self {
        Self { ptr: std::ptr::with_exposed_provenance_mut(address), ..self }
    }

    /// This argument with [`Arg::NO_COPY`].
    #[inline]
    pub const fn no_copy(self) -> Self {
        Self { flags: self.flags | Self::NO_COPY, ..self }
    }

    /// This argument without [`Arg::NO_COPY`].
    #[inline]
    pub const fn as_data(self) -> Self {
        Self { flags: self.flags & !Self::NO_COPY, ..self }
    }

    /// Whether the task is given these bytes on its chip's device.
    #[inline]
    pub fn is_on_device(&self) -> bool {
        self.flags & Self::DEVICE != 0 && self.bytes != 0
    }

    /// Whether the engine is to allocate the buffer.
    #[inline]
    pub fn asks_for_buffer(&self) -> bool {
        self.ptr.is_null() && self.bytes != 0 && !self.reads()
    }

    #[inline]
    pub fn reads(&self) -> bool {
        self.access != Access::Out as u32
    }

    #[inline]
    pub fn writes(&self) -> bool {
        self.access != Access::In as u32
    }

    /// Whether the task commutes on the bytes, or reduces into them.
    #[inline]
    pub fn is_update(&self) -> bool {
        self.access > Access::InOut as u32
    }

    #[inline]
    pub fn is_reduced(&self) -> bool {
        self.access > Access::Commute as u32
    }

    /// Whether the argument stands for bytes that the engine may read and write.
    #[inline]
    pub fn is_data(&self) -> bool {
        self.bytes != 0 && self.flags & Self::NO_COPY == 0
    }

    /// # Safety
    /// It is a running task's, and has one row, which nobody writes meanwhile.
    #[inline]
    pub unsafe fn bytes(&self) -> &[u8] {
        if self.bytes == 0 {
            return &[];
        }
        // SAFETY: by the contract.
        unsafe { slice::from_raw_parts(self.ptr.cast(), self.bytes) }
    }
}
