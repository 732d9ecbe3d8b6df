//! What only ACL's calls use.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use crate::channel::{Channels, Dataset, Queues, Tensor, TensorChannel};
use crate::handles::{Boxes, Table};
use crate::memory::ipc::Export;
use crate::memory::physical::Physical;
use crate::model::Condition;

#[derive(Default)]
pub struct Lifetime {
    /// The calls of `aclInit` that have not been undone.
    pub references: u64,
    pub is_finalized: bool,
}

/// What this process has of the memory behind an IPC key.
#[derive(Default)]
pub struct SharedMemory {
    pub export: Option<Export>,
    /// The addresses at which it has been imported.
    pub imports: Vec<usize>,
}

/// Some tasks in a row, of a stream of a captured model.
pub struct TaskGroup {
    pub model: usize,
    pub stream: usize,
    pub steps: Range<usize>,
}

/// A route between queues, and whether it is bound.
#[derive(Clone, Copy)]
pub struct Route {
    pub from: u32,
    pub to: u32,
    pub is_bound: bool,
}

/// A marked span of time that has begun: its name, and its start.
pub type OpenRange = (String, u64);

#[derive(Default)]
pub struct AclState {
    pub lifetime: Mutex<Lifetime>,
    /// Whether `aclGetRecentErrMsg` gives the last error of any thread, and that error.
    pub shares_errors: AtomicBool,
    pub shared_error: Mutex<Option<Arc<str>>>,

    pub physical: Table<Physical>,
    /// By shareable handle.
    pub shared_memory: Mutex<BTreeMap<u64, SharedMemory>>,
    /// An allocator's object and its four functions.
    pub allocators: Table<Mutex<[usize; 5]>>,
    pub stream_configs: Boxes,

    pub conditions: Table<Arc<Condition>>,
    /// The model that each branch of a conditional task belongs to, by their handles.
    pub branch_owners: Mutex<BTreeMap<usize, usize>>,
    pub task_groups: Table<TaskGroup>,
    /// The step at which a group has begun, by model and stream.
    pub open_groups: Mutex<BTreeMap<(usize, usize), usize>>,
    /// The group that each stream is updating.
    pub updates: Mutex<BTreeMap<usize, Arc<TaskGroup>>>,

    pub tensors: Table<Tensor>,
    pub datasets: Table<Mutex<Dataset>>,
    pub channels: Table<Arc<TensorChannel>>,
    pub channel_names: Channels,
    pub queues: Queues,
    /// A name and a depth.
    pub queue_attributes: Table<Mutex<(CString, u32)>>,
    pub routes: Table<Mutex<Route>>,
    pub route_lists: Table<Mutex<Vec<Route>>>,
    /// The mode, the source and the destination.
    pub route_queries: Table<Mutex<[Option<u32>; 3]>>,

    /// A bit for each device to profile.
    pub profile_configs: Table<u64>,
    /// The message of each.
    pub stamps: Table<Mutex<String>>,
    /// How many steps each has begun.
    pub step_infos: Table<Mutex<u64>>,
    pub ranges: Table<OpenRange>,
    /// The ranges that each thread has pushed, by its id.
    pub pushed: Mutex<BTreeMap<u32, Vec<OpenRange>>>,
}
