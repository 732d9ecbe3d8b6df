//! The exports of `libruntime.so`. The comments on them become `runtime/rt.h`.

pub mod device;
pub mod kernel;
pub mod memory;
pub mod model;
pub mod stream;

/// These calls refuse a null pointer with the runtime's code, and not with ACL's.
type Out<T> = super::args::Out<T, { cann::code::PARAM_INVALID }>;
