//! Checks at compile time that each prototype in `abi/src/functions.rs` fits its definition here.

use std::ffi::{c_char, c_void};

use abi::*;

use crate::device::Device;
use crate::engine::{Job, Worker};
use crate::{Comm, Graph};

mod definitions {
    pub(super) use crate::ffi::device::{kernels::*, memory::*, *};
    pub(super) use crate::ffi::{call::*, callable::*, chip::*, collective::*, graph::*, hosts::*};
    pub(super) use crate::ffi::{device_memory::*, loops::*, tasks::*, worker::*};
    pub(super) use crate::ffi::{inspect::*, jobs::*, library::*, memory::*, results::*};
}

/// A prototype may declare `Self` where the definition takes `T`: C passes both in the same way.
trait PassesAs<T> {}

impl<T> PassesAs<T> for T {}
impl<T> PassesAs<*const T> for &T {}
impl<T> PassesAs<*mut T> for &mut T {}

macro_rules! passes {
    ($($declared:ty => $($defined:ty),+;)+) => {$($(impl PassesAs<$defined> for $declared {})+)+};
}

passes! {
    Handle => *mut Worker, *mut Graph, *mut Comm, *mut Device;
    &mut Handle => *mut *mut Worker, *mut *mut Graph, *mut *mut Comm, *mut *mut Device;
    *mut DistJob => *mut Job;
    &mut *mut DistJob => *mut *mut Job;
    *const Call => *const crate::Call;
    &Call => *const crate::Call;
    TaskFn => crate::TaskFn;
    usize => *const c_void, *mut c_void;
    &mut usize => *mut *mut c_void;
    *const c_void => *mut c_void;
    *const u8 => *const c_void;
    *mut u8 => *mut c_void;
    &mut [u8; 64] => *mut c_void;
}

fn pass<T>(_: impl PassesAs<T>) -> T {
    unreachable!("the closures of `check` are never called")
}

macro_rules! check {
    ($($safety:ident fn $name:ident($($parameter:ident: $type:ty),* $(,)?) $(-> $result:ty)?;)*) => {
        $(const _: unsafe fn($($type),*) $(-> $result)? = |$($parameter),*| {
            check!($safety definitions::$name($(pass($parameter)),*))
        };)*
    };
    (safe $call:expr) => { $call };
    // SAFETY: it never runs.
    (unsafe $call:expr) => { unsafe { $call } };
}

with_prototypes!(check);
