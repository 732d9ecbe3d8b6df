//! The structs that C shares with this module.

use std::ffi::c_void;

/// One rank's part of a buffer, in elements.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Part {
    /// Where it begins.
    pub offset: u64,
    /// Its length.
    pub count: u64,
}

/// The buffers of one rank.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct Buffers {
    /// What it gives.
    pub send: *const c_void,
    /// What it gets.
    pub recv: *mut c_void,
}
