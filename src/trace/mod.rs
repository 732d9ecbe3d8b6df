//! Tracing: [`recorder`] keeps events while tasks run, [`timeline`] and [`critical`] make sense of
//! them afterwards, and one module per [`TraceFormat`] writes them out.

mod chrome;
mod critical;
mod dot;
mod event;
mod excerpt;
mod export;
mod joins;
mod recorder;
mod summary;
#[cfg(all(test, not(loom)))]
mod tests;
mod text;
mod timeline;

pub(crate) use event::Mark;
pub(crate) use excerpt::{Excerpt, Names};
pub(crate) use export::Trace;
pub use export::TraceFormat;
pub(crate) use recorder::{TraceWriter, Tracer};
