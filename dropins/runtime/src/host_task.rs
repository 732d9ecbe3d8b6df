//! A function of the host as a task of a stream: a user's callback, another library's collective,
//! or a task of the device's own that may block. It runs on a thread that serves only its stream.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sys::{Call, dist_call_should_stop};

use crate::engine::{Failure, Kind, Node, Worker};
use crate::error::{Result, ensure};
use crate::memory::Span;
use crate::queue::{Queue, aborted};
use crate::{lock, profiler, thread};

/// The longest that a task which waits takes to notice that it may go on, or should stop.
pub const POLL_INTERVAL: Duration = Duration::from_millis(1);

/// One run of a task. It must not be kept beyond the task's function.
pub struct Run(*const Call);

impl Run {
    pub fn should_stop(&self) -> bool {
        // SAFETY: the call is live while the task's function runs.
        unsafe { dist_call_should_stop(self.0) }
    }

    /// Like [`poll`], for a task, which fails if `what` does not come.
    pub fn poll(&self, what: &str, timeout_ms: u64, holds: impl Fn() -> bool) -> Result<()> {
        let has_come = poll(timeout_ms, || holds() || self.should_stop());
        ensure!(has_come, WAIT_TIMEOUT, "{what} did not come within {timeout_ms} ms");
        if self.should_stop() { Err(aborted()) } else { Ok(()) }
    }
}

/// Waits for a change in memory, which kernels and other processes make without telling anyone.
/// False if `timeout_ms`, unless it is 0, ran out.
pub fn poll(timeout_ms: u64, holds: impl Fn() -> bool) -> bool {
    let start = Instant::now();
    while !holds() {
        let waited = start.elapsed();
        if timeout_ms != 0 && waited >= Duration::from_millis(timeout_ms) {
            return false;
        }
        std::thread::sleep((waited / 4).min(POLL_INTERVAL));
    }
    true
}

type Body = dyn Fn(Run) -> Result<()> + Send + Sync;

pub struct HostTask {
    pub name: String,
    /// The device memory that it uses.
    pub spans: Vec<Span>,
    body: Box<Body>,
}

/// What the stream's thread is given, by its address.
struct Invocation {
    task: Arc<HostTask>,
    times: usize,
    /// Set unless the function never ran.
    outcome: Mutex<Option<Result<()>>>,
}

unsafe extern "C" fn invoke(call: *const Call) -> i32 {
    // SAFETY: the parameters are the address of an invocation, which its callback keeps alive.
    let it = unsafe { &**(*call).params().as_ptr().cast::<*const Invocation>() };
    let run = || thread::in_callback(|| (it.task.body)(Run(call)));
    // SAFETY: the task holds its times until it has ended.
    *lock(&it.outcome) = Some(unsafe { profiler::timed(it.times, run) });
    0
}

impl HostTask {
    pub fn new(
        name: impl Into<String>,
        spans: Vec<Span>,
        body: impl Fn(Run) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self { name: name.into(), spans, body: Box::new(body) }
    }

    /// Adds a run to `queue`. Unless it is aborted, its outcome passes through `ended`.
    pub fn run_on(
        self: Arc<Self>,
        queue: &Arc<Queue>,
        times: usize,
        ended: impl FnOnce(Result<()>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        // Only the queue keeps the thread, so that it is never ended from inside itself.
        let thread = Arc::downgrade(&thread_of(queue)?);
        let invocation = Arc::new(Invocation { task: self, times, outcome: Mutex::default() });
        queue.block(move |blocker| {
            let Some(worker) = thread.upgrade() else { return blocker.finish(Err(aborted())) };
            let (held, own) = (blocker.clone(), invocation.clone());
            let on_end = move |failure: Failure<'_>| {
                let outcome = lock(&own.outcome).take().filter(|_| failure.is_none());
                held.finish(outcome.map_or_else(|| Err(aborted()), ended));
            };
            let address = Arc::as_ptr(&invocation).expose_provenance().to_ne_bytes();
            let id = match worker.submit_then(Node::new(Kind::Thread, &address), on_end) {
                Ok(id) => id,
                Err(error) => return blocker.finish(Err(error)),
            };
            blocker.on_abort(move |_| thread.upgrade().iter().for_each(|it| it.cancel(id)));
        })
    }
}

/// The thread of `queue` for functions that may block.
fn thread_of(queue: &Queue) -> Result<Arc<Worker>> {
    let mut thread = lock(&queue.host_thread);
    if thread.is_none() {
        *thread = Some(Arc::new(Worker::of_threads(1, c"stream task", invoke)?));
    }
    thread.clone().ok_or_else(aborted)
}
