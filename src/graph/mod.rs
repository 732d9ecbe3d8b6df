//! .

pub(crate) mod tile;
pub(crate) mod tracker;
