//! The calls of `distworker.h` that the device is built on, behind safe types.

use std::ffi::{CStr, c_char, c_void};
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, OnceLock};
use std::{mem, ptr, slice};

use support::fork::PerProcess;
use sys::DistStatus::{DIST_INVALID_ARGUMENT, DIST_NOT_READY, DIST_OK, DIST_OUT_OF_MEMORY};
use sys::DistWorkerType::{DIST_WORKER_CHIP, DIST_WORKER_THREAD};
use sys::*;

use crate::error::{Result, error};
use crate::lock;
use crate::settings::{STREAM_DEPTH, settings};

fn check(status: DistStatus) -> Result<()> {
    match status {
        DIST_OK => Ok(()),
        DIST_OUT_OF_MEMORY => Err(error!(MEMORY_ALLOCATION, "{}", last_error())),
        _ => Err(error!(INTERNAL_ERROR, "{}", last_error())),
    }
}

/// What a node is.
#[derive(Clone, Copy)]
pub enum Kind {
    /// Runs the worker's first callable in the process of this device.
    Chip(u32),
    /// Runs the worker's last callable on one of its threads.
    Thread,
    /// Ends once it has been completed.
    Event,
}

/// The byte by which the nodes of one chain are ordered. It is never touched.
#[derive(Clone, Copy)]
pub struct Token {
    pub address: usize,
    /// Whether the node is cancelled if the one before it has failed.
    pub needs_success: bool,
}

pub struct Node {
    pub kind: Kind,
    pub token: Option<Token>,
    /// Copied by `submit`.
    pub params: *const [u8],
    pub timeout_ms: u64,
}

impl Node {
    pub fn new(kind: Kind, params: &[u8]) -> Self {
        Self { kind, token: None, params, timeout_ms: 0 }
    }
}

/// The status and the cause, if a node has not succeeded.
pub type Failure<'a> = Option<(DistStatus, &'a str)>;

/// Is given the parameters of each node that fails.
pub type FailureHook = fn(&[u8], Failure<'_>);

/// # Safety
/// `text` is a C string unless `status` is `DIST_OK`.
unsafe fn tell(status: DistStatus, text: *const c_char, listener: impl FnOnce(Failure<'_>)) {
    // SAFETY: by the contract.
    let text = (status != DIST_OK).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy());
    let failure = text.as_deref().map(|text| (status, text));
    // The panic hook has logged it.
    let _ = panic::catch_unwind(AssertUnwindSafe(|| listener(failure)));
}

unsafe extern "C" fn on_end<F: FnOnce(Failure<'_>)>(
    user: *mut c_void,
    _: u64,
    status: DistStatus,
    text: *const c_char,
) {
    // SAFETY: `submit_then` gave up this box, and the engine calls back once.
    unsafe { tell(status, text, Box::from_raw(user.cast::<F>())) }
}

unsafe extern "C" fn on_failure(
    hook: *mut c_void,
    _: u64,
    status: DistStatus,
    text: *const c_char,
    params: *const c_void,
    bytes: usize,
) {
    if bytes != 0 {
        // SAFETY: `hook` is the one that was registered. The engine lends the rest.
        unsafe {
            let hook = mem::transmute::<*mut c_void, FailureHook>(hook);
            tell(status, text, |it| hook(slice::from_raw_parts(params.cast(), bytes), it));
        }
    }
}

pub struct Worker {
    handle: Handle,
    thread_callable: i32,
    /// An upper bound on the failed and cancelled nodes that the engine remembers.
    failures: AtomicUsize,
}

// SAFETY: every call on a `DistWorker` is safe from any thread.
unsafe impl Send for Worker {}
// SAFETY: as above.
unsafe impl Sync for Worker {}

/// The worker that all devices share, and the lock under which it is started.
static DEVICES: PerProcess<(OnceLock<Worker>, Mutex<()>)> = PerProcess::new();

/// Starts that worker, unless that has been done, with the functions of its chip and thread tasks.
pub fn start(on_chip: TaskFn, on_thread: TaskFn, hook: FailureHook) -> Result<&'static Worker> {
    let (shared, starting) = &*DEVICES;
    let _alone = shared.get().is_none().then(|| lock(starting));
    if let Some(worker) = shared.get() {
        return Ok(worker);
    }
    let config = DistWorkerConfig {
        num_devices: settings()?.devices.len(),
        arena_bytes: settings()?.memory_bytes,
        staging_bytes: 1,
        flags: DistConfigFlags::DIST_CONFIG_SPAWN as u32,
        // Each stream has a depth of its own, so that a blocked one holds up no other.
        window: limits::MAX_WINDOW,
        ..DistWorkerConfig::default()
    };
    let worker = Worker::new(config, &[(c"kernel", on_chip), (c"copy", on_thread)], Some(hook))
        .map_err(|cause| error!(DEV_SETUP_ERROR, "the device cannot start: {}", cause.reason))?;
    Ok(shared.get_or_init(|| worker))
}

/// The same worker. It has been started if the caller has a context, or any object made in one.
pub fn engine() -> &'static Worker {
    DEVICES.0.get().expect("a context is made only after the start")
}

impl Worker {
    fn new(
        config: DistWorkerConfig,
        callables: &[(&CStr, TaskFn)],
        hook: Option<FailureHook>,
    ) -> Result<Self> {
        let mut worker = Self { handle: ptr::null_mut(), thread_callable: 0, failures: 0.into() };
        // SAFETY: the arguments are live, and the functions take no `user`.
        unsafe {
            check(dist_worker_create(&config, &mut worker.handle))?;
            for (name, function) in callables {
                let (name, id) = (name.as_ptr(), &mut worker.thread_callable);
                check(dist_worker_register(worker.handle, name, *function, ptr::null_mut(), id))?;
            }
            if let Some(hook) = hook {
                check(dist_worker_set_failure_hook(
                    worker.handle,
                    Some(on_failure),
                    hook as *mut c_void,
                ))?;
            }
            check(dist_worker_init(worker.handle))?;
        }
        Ok(worker)
    }

    /// A worker with nothing but `count` threads, whose tasks run `function`.
    pub fn of_threads(count: u32, name: &CStr, function: TaskFn) -> Result<Self> {
        let config =
            DistWorkerConfig { num_threads: count, arena_bytes: 1, ..DistWorkerConfig::default() };
        Self::new(config, &[(name, function)], None)
    }

    pub fn alloc(&self, bytes: usize) -> Result<usize> {
        let mut address = 0;
        // SAFETY: the worker is live.
        check(unsafe { dist_worker_alloc(self.handle, bytes, &mut address) }).map(|()| address)
    }

    pub fn free(&self, address: usize) {
        // SAFETY: the worker is live, and checks the address.
        unsafe { dist_worker_free(self.handle, address) };
    }

    /// The bytes of the arena that are free, and all of them.
    pub fn memory(&self) -> Result<(u64, u64)> {
        let mut counters = DistCounters::default();
        // SAFETY: the worker is live.
        check(unsafe { dist_worker_counters(self.handle, &mut counters) })?;
        Ok((counters.arena_bytes - counters.arena_in_use, counters.arena_bytes))
    }

    #[inline(always)]
    fn add(&self, node: Node, callback: DistTask) -> Result<u64> {
        use DistAccess::{DIST_INOUT, DIST_OUT};
        let mut arg = node.token.map_or_else(Arg::default, |token| Arg {
            ptr: ptr::without_provenance_mut(token.address),
            bytes: 1,
            access: if token.needs_success { DIST_INOUT } else { DIST_OUT } as u32,
            flags: DistArgFlags::DIST_ARG_NO_COPY as u32,
            ..Arg::default()
        });
        let (worker_type, callable_id, flags, worker_index) = match node.kind {
            Kind::Chip(device) => {
                (DIST_WORKER_CHIP, 0, DistTaskFlags::DIST_TASK_PINNED as u32, device)
            }
            Kind::Thread | Kind::Event => (DIST_WORKER_THREAD, self.thread_callable, 0, 0),
        };
        let task = DistTask {
            worker_type: worker_type as i32,
            callable_id,
            args: &mut arg,
            num_args: node.token.is_some().into(),
            params: node.params.cast(),
            params_bytes: node.params.len(),
            flags,
            timeout_ms: node.timeout_ms,
            worker_index,
            ..callback
        };
        let mut id = 0;
        // SAFETY: the task names no memory but its parameters, which are live and are copied.
        check(unsafe {
            match node.kind {
                Kind::Event => dist_worker_submit_event(self.handle, &task, &mut id),
                _ => dist_worker_submit(self.handle, &task, &mut id),
            }
        })?;
        Ok(id)
    }

    #[inline]
    pub fn submit(&self, node: Node) -> Result<u64> {
        self.add(node, DistTask::default())
    }

    /// Submits `node`, and tells `listener` of its end on whichever thread ends it.
    pub fn submit_then<F: FnOnce(Failure<'_>) + Send + 'static>(
        &self,
        node: Node,
        listener: F,
    ) -> Result<u64> {
        let user = Box::into_raw(Box::new(listener));
        let callback = DistTask {
            on_complete: Some(on_end::<F>),
            on_complete_user: user.cast(),
            ..DistTask::default()
        };
        // SAFETY: a node that was refused has no callback, so the box is still ours.
        self.add(node, callback).inspect_err(|_| drop(unsafe { Box::from_raw(user) }))
    }

    /// Runs `action` in a callback, but never inside the callback that this is called from.
    pub fn defer(&self, action: impl FnOnce() + Send + 'static) {
        match self.submit_then(Node::new(Kind::Event, &[]), |_| action()) {
            Ok(id) => self.complete(id, true),
            Err(error) => error.log("a step of the device is lost"),
        }
    }

    /// Does nothing for an event that has ended.
    pub fn complete(&self, event: u64, is_success: bool) {
        let failure = if is_success { ptr::null() } else { c"its work failed".as_ptr() };
        // SAFETY: the worker is live, and the text is copied.
        unsafe { dist_worker_complete_event(self.handle, event, failure) };
    }

    pub fn cancel(&self, id: u64) {
        // SAFETY: the worker is live.
        unsafe { dist_worker_cancel(self.handle, id) };
    }

    /// Whether node `id` has ended, in whatever way, within `timeout_ms`; `None` is no limit.
    ///
    /// A wait reports a failure, which then no longer cancels new nodes. With a timeout of 0 it only
    /// looks, so a thread that watches a queue changes nothing for the thread that fills it.
    pub fn wait(&self, id: u64, timeout_ms: Option<u64>) -> Result<bool> {
        if timeout_ms == Some(0) {
            let mut has_ended = false;
            // SAFETY: the worker is live.
            check(unsafe { dist_worker_has_ended(self.handle, id, 0, &mut has_ended) })?;
            return Ok(has_ended);
        }
        // SAFETY: the worker is live.
        let status = unsafe { dist_worker_wait(self.handle, id, timeout_ms.unwrap_or(0)) };
        check(if status == DIST_INVALID_ARGUMENT { status } else { DIST_OK })?;
        Ok(status != DIST_NOT_READY)
    }

    /// Waits for all nodes. False if `timeout_ms`, unless it is 0, ran out.
    pub fn drain(&self, timeout_ms: u64) -> bool {
        // SAFETY: the worker is live.
        unsafe { dist_worker_drain_for(self.handle, timeout_ms) != DIST_NOT_READY }
    }

    pub fn count_failures(&self, count: usize) {
        self.failures.fetch_add(count, Relaxed);
    }

    /// Lets the engine forget failures, of which it keeps only so many. Queues have their own record.
    pub fn forget_failures(&self) {
        if self.failures.load(Relaxed) >= STREAM_DEPTH {
            // While another stream is busy, it is tried again only after further failures.
            self.failures.store(if self.drain(1) { 0 } else { STREAM_DEPTH - 16 }, Relaxed);
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        // SAFETY: the handle is null or live, and nothing else has it.
        unsafe { dist_worker_destroy(mem::take(&mut self.handle)) }
    }
}
