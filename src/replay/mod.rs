//! Captured graphs, apart from the engine that launches them.
//!
//! A [`Recording`] takes the tasks of a capture, finds their edges, and ends as a [`Plan`], which
//! never changes. A plan is a tree of *blocks*: the graph itself, and the bodies of its *subgraphs*,
//! which are branches, loops and captured launches. In a plan, placeholders stand for the graph's
//! arguments and temporaries.
//!
//! An [`Instance`] is what one launch needs while it runs: slots with the plan's edges in place,
//! and memory for the temporaries. A launch takes one from the plan's [`InstancePool`] when its turn
//! comes, and *binds* it, which puts real addresses in the place of the placeholders.

mod aliasing;
mod block;
mod buffers;
mod footprint;
mod instance;
mod liveness;
mod plan;
mod pool;
mod recording;
mod splice;
mod timing;

pub(crate) use aliasing::Aliasing;
pub use block::Conditional;
pub(crate) use block::Visibility;
pub(crate) use instance::{Instance, Slots};
pub use plan::ParamUpdate;
pub(crate) use plan::{Bindings, Plan};
pub(crate) use pool::{Admission, Concurrency, InstancePool};
pub(crate) use recording::Recording;
pub(crate) use timing::ReplayTiming;
