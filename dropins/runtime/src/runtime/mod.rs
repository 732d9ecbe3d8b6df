//! The state of a process: its devices, and the objects that its handles name. The operations here
//! are those that span several kinds of object.

mod acl_state;
mod capture;
mod devices;
pub mod fast_path;
mod streams;

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::atomic::Ordering::Release;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex};

use support::fork::PerProcess;

pub use self::acl_state::{AclState, OpenRange, Route, TaskGroup};
use self::capture::Captures;
use crate::binary::{Binary, Functions};
use crate::context::{Context, Device};
use crate::engine::{self, Failure, Worker};
use crate::error::{Result, ensure};
use crate::event::{Event, EventKind};
use crate::handles::{self, Boxes, Table};
use crate::model::{Label, Model};
use crate::report::Subscriber;
use crate::settings::MAX_DEVICES;
use crate::stream::Stream;
use crate::task::Task;
use crate::{chip, lock, memory, transfer};

/// Is told of a stream's handle after it is made, with true, and before it is destroyed.
pub type StreamWatcher = Arc<dyn Fn(usize, bool) + Send + Sync>;

pub struct Runtime {
    pub devices: [Device; MAX_DEVICES],
    /// The device of a thread that has chosen none, plus 1, if the user has named one.
    pub default_device: AtomicU32,
    pub contexts: Table<Context>,
    pub streams: Table<Stream>,
    pub events: Table<Event>,
    pub notifies: Table<Event>,
    pub models: Table<Model>,
    pub labels: Table<Label>,
    pub binaries: Table<Binary>,
    pub functions: Functions,
    /// What `rtCreateLaunchArgs` has made.
    pub launch_args: Boxes,
    pub acl: AclState,
    pub stream_watchers: Mutex<BTreeMap<CString, StreamWatcher>>,
    /// The threads that run callbacks, by the id that the user gave, with their number of streams.
    subscribers: Mutex<BTreeMap<u64, (Arc<Subscriber>, usize)>>,
    captures: Captures,
    /// Rises when a stream or a kernel goes, so that threads look theirs up again.
    epoch: AtomicU64,
}

impl Default for Runtime {
    fn default() -> Self {
        Self {
            devices: std::array::from_fn(|_| Device::default()),
            default_device: AtomicU32::new(0),
            contexts: Table::new("context"),
            streams: Table::new("stream"),
            events: Table::new("event"),
            notifies: Table::new("notify"),
            models: Table::new("model"),
            labels: Table::new("label"),
            binaries: Table::new("binary"),
            functions: Functions::default(),
            launch_args: Boxes::default(),
            acl: AclState::default(),
            stream_watchers: Mutex::default(),
            subscribers: Mutex::default(),
            captures: Captures::default(),
            // Unlike any epoch of the process that this one was forked from.
            epoch: AtomicU64::new((u64::from(support::fork::generation()) << 48) + 1),
        }
    }
}

#[inline]
pub fn runtime() -> &'static Runtime {
    static RUNTIME: PerProcess<Runtime> = PerProcess::new();
    &RUNTIME
}

/// Starts the worker that all devices share, unless that has been done.
pub fn start() -> Result<&'static Worker> {
    let worker = engine::start(chip::dist_cpu_run_kernel, transfer::run_task, on_failure)?;
    memory::mapping_table().map(|_| worker)
}

/// Reports the failure of the node with these parameters, if it is a task that was not kept.
fn on_failure(params: &[u8], failure: Failure<'_>) {
    let Some((task, id)) = Task::from_params(params) else { return };
    let Runtime { streams, models, .. } = runtime();
    let of_stream = streams.get(handles::of_serial(id)).ok().map(|stream| stream.queue.clone());
    let of_capture = || models.find(|it| it.is_captured).iter().find_map(|it| it.queue(id));
    of_stream.or_else(of_capture).inspect(|queue| task.ended(queue, failure));
}

impl Runtime {
    pub fn create_event(&self, kind: EventKind, device: u32) -> Result<usize> {
        let table = if kind == EventKind::Notify { &self.notifies } else { &self.events };
        table.add(|handle| Ok(Event::new(handle, kind, device)))
    }

    pub fn create_model(&self, context: &Context, is_captured: bool) -> Result<usize> {
        self.models.add(|handle| Ok(Model::new(handle, context.handle, is_captured)))
    }

    /// Destroys a model, and unbinds the streams that are still bound to it.
    pub fn destroy_model(&self, handle: usize) -> Result<()> {
        self.check_capture_has_ended(handle)?;
        let is_root = !lock(&self.acl.branch_owners).contains_key(&handle);
        ensure!(is_root, PARAM_INVALID, "a branch is destroyed with the model that it is part of");
        self.models.get(handle)?.check_idle()?;
        let model = self.models.remove(handle)?;
        self.streams.find(|it| it.records_into(&model)).iter().for_each(|it| it.stop_recording());
        self.close_model(&model);
        Ok(())
    }

    /// Releases what belongs to a model that has been removed.
    fn close_model(&self, model: &Model) {
        self.acl.task_groups.remove_if(|group| group.model == model.handle);
        self.acl.conditions.remove_if(|condition| condition.model == model.handle);
        let is_own = |_: &usize, owner: &mut usize| *owner == model.handle;
        let branches: Vec<_> = lock(&self.acl.branch_owners).extract_if(.., is_own).collect();
        let branches = branches.iter().filter_map(|(branch, _)| self.models.remove(*branch).ok());
        branches.for_each(|branch| self.close_model(&branch));
        model.close();
    }

    /// Drops the stubs of a binary and their names, so that they can be used again.
    pub fn unregister(&self, binary: &Binary) {
        let kernels = self.functions.remove_all_of(binary);
        self.epoch.fetch_add(1, Release);
        // Launches do not hold their kernels, so each stream that may have some does.
        for stream in self.streams.find(|it| binary.is_used_on(it.queue.device) && !it.is_bound()) {
            if !stream.queue.wait(Some(0)).unwrap_or(false) {
                let kernels = kernels.clone();
                let kept = stream.queue.then(move |_| drop(kernels));
                kept.unwrap_or_else(|error| error.log("queued launches lose their binary"));
            }
        }
    }
}
