//! The table that an orchestration calls, as `orchestration_api.h` declares it.
//!
//! Several entries cannot report a mistake, and orchestrations seldom look at those that can. So
//! the first mistake is kept, and fails the run before any kernel has started.

use std::ffi::c_int;
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use smallvec::SmallVec;

use super::Program;
use super::graph::{Graph, Node};
use super::memory::Memory;
use crate::chip::ChipArgs;
use crate::chip::args::assert_layout;
use crate::error::{ensure, error};
use crate::limits::{MAX_CHIP_TENSORS, MAX_ORCHESTRATION_ARGS, MAX_ORCHESTRATION_TASKS};
use crate::{Error, Result, log};

#[repr(C)]
struct Table {
    add_task: unsafe extern "C" fn(&mut Orchestration, *const u64, c_int, c_int, c_int) -> c_int,
    add_successor: extern "C" fn(&mut Orchestration, c_int, c_int),
    record_tensor_pair: extern "C" fn(&mut Orchestration, *mut u8, *mut u8, usize),
    get_task_count: extern "C" fn(&mut Orchestration) -> c_int,
    print_runtime: extern "C" fn(&mut Orchestration),
    device_malloc: extern "C" fn(&mut Orchestration, usize) -> *mut u8,
    device_free: extern "C" fn(&mut Orchestration, *mut u8),
    copy_to_device: unsafe extern "C" fn(&mut Orchestration, *mut u8, *mut u8, usize) -> c_int,
}

assert_layout!(Table, 64, add_task @ 0, add_successor @ 8, record_tensor_pair @ 16);
assert_layout!(Table, 64, get_task_count @ 24, print_runtime @ 32, device_malloc @ 40);
assert_layout!(Table, 64, device_free @ 48, copy_to_device @ 56);

static TABLE: Table = Table {
    add_task,
    add_successor,
    record_tensor_pair,
    get_task_count,
    print_runtime,
    device_malloc,
    device_free,
    copy_to_device,
};

/// A copy between the host and the device.
#[derive(Clone, Copy)]
pub(super) struct Transfer {
    pub(super) host: *mut u8,
    pub(super) device: *mut u8,
    pub(super) bytes: usize,
}

/// What an orchestration knows as its `OrchestrationRuntime`.
#[repr(C)]
pub(super) struct Orchestration {
    table: &'static Table,
    program: Arc<Program>,
    pub(super) tensors: SmallVec<[Range<usize>; MAX_CHIP_TENSORS]>,
    pub(super) graph: Graph,
    pub(super) memory: Memory,
    /// The copies to the device. They are kept only for the graph check, which has a slab.
    pub(super) uploads: Vec<Transfer>,
    pub(super) results: Vec<Transfer>,
    mistake: Option<Error>,
}

pub(super) fn span(start: *mut u8, bytes: usize) -> Range<usize> {
    start.addr()..start.addr().saturating_add(bytes)
}

impl Orchestration {
    pub(super) fn new(
        program: Arc<Program>,
        tensors: impl Iterator<Item = Range<usize>>,
        memory: Memory,
    ) -> Self {
        Self {
            table: &TABLE,
            program,
            tensors: tensors.collect(),
            graph: Graph::default(),
            memory,
            uploads: Vec::new(),
            results: Vec::new(),
            mistake: None,
        }
    }

    /// Runs the orchestration's function.
    pub(super) fn call(&mut self, args: &ChipArgs) -> Result<()> {
        let function = self.program.orchestration;
        // SAFETY: whoever submitted the callable vouched for its code.
        let code = unsafe { function(ptr::from_mut(self).cast(), args) };
        self.mistake.take().map_or(Ok(()), Err)?;
        ensure!(code == 0, "the orchestration returned {code}");
        // It may have freed a buffer since it recorded it.
        let checked = self.results.iter().try_for_each(|&result| self.check(result));
        checked.map_err(|why| why.within("record_tensor_pair"))
    }

    /// Follows the last kernel.
    pub(super) fn copy_back(&self) -> Result<()> {
        self.memory.check_canaries()?;
        for &Transfer { host, device, bytes } in self.results.iter().filter(|it| it.bytes != 0) {
            // SAFETY: `call` checked the device's side, and the orchestration vouches for the other.
            unsafe { ptr::copy(device, host, bytes) };
        }
        Ok(())
    }

    fn check(&self, Transfer { host, device, bytes }: Transfer) -> Result<()> {
        if bytes == 0 {
            return Ok(());
        }
        ensure!(!host.is_null() && !device.is_null(), "a pointer is null");
        let host = span(host, bytes);
        let around = self.tensors.iter().enumerate().filter(|(_, it)| it.contains(&host.start));
        if let Some((index, tensor)) = around.max_by_key(|(_, tensor)| tensor.end) {
            let (reach, has) = (host.end - tensor.start, tensor.len());
            ensure!(reach <= has, "it reaches to byte {reach} of tensor {index}, which has {has}");
        }
        self.memory.check(span(device, bytes))
    }

    /// Runs the body of the entry `name`, and keeps its mistake.
    fn entry<T>(&mut self, name: &str, body: impl FnOnce(&mut Self) -> Result<T>) -> Option<T> {
        body(self).map_err(|why| _ = self.mistake.get_or_insert_with(|| why.within(name))).ok()
    }
}

unsafe extern "C" fn add_task(
    this: &mut Orchestration,
    args: *const u64,
    count: c_int,
    func_id: c_int,
    core_type: c_int,
) -> c_int {
    let id = this.entry("add_task", |this| {
        let entry = this.program.kernels.get(func_id as usize).copied().flatten();
        let entry = entry.ok_or_else(|| {
            let known = (0..).zip(this.program.kernels).filter_map(|(id, entry)| entry.map(|_| id));
            let known: Vec<i32> = known.collect();
            error!(InvalidArgument, "func_id {func_id} is unknown; the callable has {known:?}")
        })?;
        ensure!(
            count as usize <= MAX_ORCHESTRATION_ARGS,
            "the task has {count} arguments; the limit is {MAX_ORCHESTRATION_ARGS}"
        );
        ensure!(count == 0 || !args.is_null(), "`args` is null");
        ensure!(matches!(core_type, 0 | 1), "{core_type} is no CoreType");
        let args = std::array::from_fn(|index| match index < count as usize {
            // SAFETY: the orchestration passes `count` words.
            true => unsafe { args.add(index).read_unaligned() },
            false => 0,
        });
        this.graph.add(Node { entry, args, func_id: func_id as u8, is_vector: core_type == 1 })
    });
    id.unwrap_or(-1)
}

extern "C" fn add_successor(this: &mut Orchestration, from: c_int, to: c_int) {
    this.entry("add_successor", |this| this.graph.link(from, to));
}

extern "C" fn record_tensor_pair(
    this: &mut Orchestration,
    host: *mut u8,
    device: *mut u8,
    bytes: usize,
) {
    this.entry("record_tensor_pair", |this| {
        ensure!(
            this.results.len() < MAX_ORCHESTRATION_TASKS,
            "too many; the limit is {MAX_ORCHESTRATION_TASKS}"
        );
        this.results.push(Transfer { host, device, bytes });
        Ok(())
    });
}

extern "C" fn get_task_count(this: &mut Orchestration) -> c_int {
    this.graph.nodes.len() as c_int
}

extern "C" fn print_runtime(this: &mut Orchestration) {
    let (tasks, results) = (this.graph.nodes.len(), this.results.len());
    log::debug!("{} has added {tasks} tasks and {results} results", this.program.name);
}

extern "C" fn device_malloc(this: &mut Orchestration, bytes: usize) -> *mut u8 {
    this.memory.alloc(bytes).unwrap_or_default()
}

extern "C" fn device_free(this: &mut Orchestration, device: *mut u8) {
    if !device.is_null() {
        this.entry("device_free", |this| this.memory.free(device.addr()));
    }
}

unsafe extern "C" fn copy_to_device(
    this: &mut Orchestration,
    device: *mut u8,
    host: *mut u8,
    bytes: usize,
) -> c_int {
    let checked = this.entry("copy_to_device", |this| this.check(Transfer { host, device, bytes }));
    if checked.is_none() || host.is_null() || device.is_null() {
        return -1;
    }
    // SAFETY: the device's side was checked, and the orchestration vouches for the other.
    unsafe { ptr::copy(host, device, bytes) };
    if this.memory.slab.is_some() {
        this.uploads.push(Transfer { host, device, bytes });
    }
    0
}
