//! A function of the host as a task of a stream: a user's callback, another library's collective,
//! or a task of the device's own that may block. It runs on a thread that serves only its stream.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use sys::{Call, dist_call_should_stop};

use crate::batch::{Batch, Entry};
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

/// What a host task does.
pub trait Body: Send + Sync {
    fn run(&self, run: Run) -> Result<()>;

    /// Called in the place of a run that its queue has dropped.
    fn dropped(&self) {}
}

impl<F: Fn(Run) -> Result<()> + Send + Sync> Body for F {
    fn run(&self, run: Run) -> Result<()> {
        self(run)
    }
}

pub struct HostTask {
    pub name: String,
    /// The device memory that it uses.
    pub spans: Vec<Span>,
    body: Box<dyn Body>,
}

/// A task that is in a queue, until it starts.
struct Pending(Option<Arc<HostTask>>);

impl Pending {
    fn start(mut self) -> Arc<HostTask> {
        self.0.take().expect("it starts once")
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        self.0.iter().for_each(|task| thread::in_callback(|| task.body.dropped()));
    }
}

/// What the stream's thread is given, by its address. The batch ends with it, if not before.
struct Invocation {
    batch: Arc<Batch>,
    queue: Arc<Queue>,
    /// Set unless the batch never started.
    outcome: Mutex<Option<Result<()>>>,
}

impl Drop for Invocation {
    fn drop(&mut self) {
        self.batch.end();
    }
}

impl Invocation {
    /// Runs the batch until it is empty, or until the queue is to stop.
    fn run(&self, call: *const Call) -> Result<()> {
        while let Some(entry) = self.batch.pop() {
            match entry(call) {
                _ if Run(call).should_stop() => return Err(aborted()),
                Err(error) if !self.queue.stops_at_failure.load(Relaxed) => self.queue.fail(error),
                outcome => outcome?,
            }
        }
        Ok(())
    }
}

unsafe extern "C" fn invoke(call: *const Call) -> i32 {
    // SAFETY: the parameters are the address of an invocation, which its callback keeps alive.
    let it = unsafe { &**(*call).params().as_ptr().cast::<*const Invocation>() };
    *lock(&it.outcome) = Some(it.run(call));
    0
}

impl HostTask {
    pub fn new(
        name: impl Into<String>,
        spans: Vec<Span>,
        body: impl Fn(Run) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        Self::with_body(name.into(), spans, body)
    }

    pub fn with_body(name: String, spans: Vec<Span>, body: impl Body + 'static) -> Self {
        Self { name, spans, body: Box::new(body) }
    }

    /// Adds a run to `queue`. Unless it is aborted, its outcome passes through `ended`.
    pub fn run_on(
        self: Arc<Self>,
        queue: &Arc<Queue>,
        times: usize,
        ended: impl FnOnce(Arc<Self>, Result<()>) -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let pending = Pending(Some(self));
        let entry: Entry = Box::new(move |call| {
            let task = pending.start();
            let run = || thread::in_callback(|| task.body.run(Run(call)));
            // SAFETY: `ended` holds the times.
            let outcome = unsafe { profiler::timed(times, run) };
            if Run(call).should_stop() { Err(aborted()) } else { ended(task, outcome) }
        });
        queue.join_batch(entry).or_else(|entry| start_batch(queue, entry))
    }
}

/// Adds a batch that begins with `first` to `queue`.
fn start_batch(queue: &Arc<Queue>, first: Entry) -> Result<()> {
    // Only the queue keeps the thread, so that it is never ended from inside itself.
    let thread = Arc::downgrade(&thread_of(queue)?);
    let (batch, outcome) = (Arc::new(Batch::new(first)), Mutex::default());
    let invocation = Arc::new(Invocation { batch: batch.clone(), queue: queue.clone(), outcome });
    queue.block_for(Some(batch), move |blocker| {
        let Some(worker) = thread.upgrade() else { return blocker.finish(Err(aborted())) };
        let (held, own) = (blocker.clone(), invocation.clone());
        let on_end = move |failure: Failure<'_>| {
            let outcome = lock(&own.outcome).take().filter(|_| failure.is_none());
            own.batch.end();
            held.finish(outcome.unwrap_or_else(|| Err(aborted())));
        };
        let address = Arc::as_ptr(&invocation).expose_provenance().to_ne_bytes();
        let id = match worker.submit_then(Node::new(Kind::Thread, &address), on_end) {
            Ok(id) => id,
            Err(error) => return blocker.finish(Err(error)),
        };
        blocker.on_abort(move |_| thread.upgrade().iter().for_each(|it| it.cancel(id)));
    })
}

/// The thread of `queue` for functions that may block.
fn thread_of(queue: &Queue) -> Result<Arc<Worker>> {
    let mut thread = lock(&queue.host_thread);
    if thread.is_none() {
        *thread = Some(Arc::new(Worker::of_threads(1, c"stream task", invoke)?));
    }
    thread.clone().ok_or_else(aborted)
}
