//! The layouts, values and error codes of Ascend's `libruntime.so`, for those who call it and
//! those who implement it. The comments in `layouts` become part of `runtime/rt.h`.

#![no_std]

mod acl_calls;
pub mod code;
mod layouts;

pub use layouts::*;
