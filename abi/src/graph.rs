//! Captured graphs.

use std::ffi::c_void;

use crate::DistTaskId;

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
