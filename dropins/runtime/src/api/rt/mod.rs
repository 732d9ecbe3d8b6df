//! The exports of `libruntime.so`. The comments on them become `runtime/rt.h`.

pub mod device;
pub mod kernel;
pub mod memory;
pub mod model;
pub mod stream;
