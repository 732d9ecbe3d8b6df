//! Reductions with the user's own operation.

use std::ffi::c_void;

/// Combines `bytes` of `from` into `into`, element by element, and returns 0 for success. It runs as
/// a thread task of the submitter's process, and must not throw or `longjmp` out.
pub type DistCombineFn = Option<
    unsafe extern "C" fn(
        user: *mut c_void,
        into: *mut c_void,
        from: *const c_void,
        bytes: usize,
    ) -> i32,
>;

/// An associative and commutative operation, for `dist_reduction_register`.
#[repr(C)]
pub struct DistReduction {
    /// `sizeof(DistReduction)`.
    pub size: usize,
    /// The size of one element: 1 to `DIST_MAX_REDUCTION_ELEMENT_BYTES`.
    pub element_bytes: usize,
    /// The element that changes no other when it is combined with it. It is copied. NULL means zeros.
    pub identity: *const c_void,
    /// The operation.
    pub combine: DistCombineFn,
    /// Passed to `combine`.
    pub user: *mut c_void,
}

/// The low byte of the `access` of a reducing argument. The number of its reduction lies above.
/// cbindgen:ignore
pub const REDUCING: u32 = 4;

/// The C macro `DIST_ACCESS_REDUCE`.
/// cbindgen:ignore
pub const fn access_reduce(dtype: u32, op: u32) -> u32 {
    REDUCING | op << 8 | dtype << 12
}
