//! The safe Rust API: all that the crate exports.

mod arguments;
mod buffer;
mod job;
mod scope;
mod worker;

pub use arguments::{Arguments, Data, In, InOut, Out, PlainArguments};
pub use buffer::Buffer;
pub use job::{Canceller, Job};
pub use scope::{Outcome, Scope, Sub};
pub use worker::{Builder, Worker};
