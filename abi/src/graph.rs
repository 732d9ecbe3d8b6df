//! Captured graphs.

use std::ffi::c_void;

use crate::DistTaskId;

/// How the condition of a branch or a loop, an `int32_t`, chooses among its bodies.
#[repr(C)]
pub enum DistConditionalType {
    /// The first body runs if it is not 0. Otherwise the second does, if there is one.
    DIST_CONDITIONAL_IF = 0,
    /// The one body runs for as long as it is not 0. A task of the body has to write it.
    DIST_CONDITIONAL_WHILE = 1,
    /// The body with that index runs, if there is one.
    DIST_CONDITIONAL_SWITCH = 2,
}

/// New parameter bytes for one launch of a graph.
#[repr(C)]
pub struct DistParamUpdate {
    /// The id that the task was given when it was captured; 0 for every task whose parameters
    /// reach to `offset + bytes`.
    pub task: DistTaskId,
    /// Where in the task's parameters the new bytes go.
    pub offset: usize,
    /// The new bytes. They are copied.
    pub data: *const c_void,
    /// The length of `data`.
    pub bytes: usize,
}
