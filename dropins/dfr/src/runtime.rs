//! The process's one worker, which starts at the first task.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::cores::Cores;
use crate::engine::Worker;
use crate::fork::PerProcess;
use crate::functions::Functions;
use crate::lock;
use crate::settings::Settings;

pub(crate) struct Runtime {
    /// It is the first field, and so is dropped first: its threads have ended before the fields
    /// that they use are dropped.
    pub(crate) worker: Worker,
    /// Tells this runtime's task ids from those of earlier ones. Never 0.
    pub(crate) epoch: u32,
    pub(crate) cores: Cores,
    pub(crate) functions: Functions,
}

fn slot() -> MutexGuard<'static, Option<Arc<Runtime>>> {
    /// A forked child abandons the runtime that it inherits, and starts another at its first task.
    static CURRENT: PerProcess<Mutex<Option<Arc<Runtime>>>> = PerProcess::new();
    lock(&CURRENT)
}

/// The runtime, if it is running.
pub(crate) fn current() -> Option<Arc<Runtime>> {
    slot().clone()
}

/// The runtime, started if need be. If it is traced, `at_exit` is registered to end it.
pub(crate) fn started(at_exit: extern "C" fn()) -> Arc<Runtime> {
    slot().get_or_insert_with(|| start(at_exit)).clone()
}

#[cold]
fn start(at_exit: extern "C" fn()) -> Arc<Runtime> {
    static EPOCH: AtomicU32 = AtomicU32::new(1);
    static IS_HOOKED: AtomicBool = AtomicBool::new(false);
    // The worker writes the trace as it ends, and few programs but Python call `_dfr_terminate`.
    if std::env::var_os("DISTWORKER_TRACE").is_some() && !IS_HOOKED.swap(true, Relaxed) {
        // SAFETY: the function stays mapped.
        unsafe { libc::atexit(at_exit) };
    }
    let settings = Settings::read();
    Arc::new(Runtime {
        worker: Worker::new(settings.threads(), false).start("start").expect("it has no ranks"),
        epoch: EPOCH.fetch_add(1, Relaxed),
        cores: Cores::new(settings),
        functions: Functions::default(),
    })
}

/// Ends the threads, once their tasks have ended, if that takes less than `timeout_ms` (0: any
/// time). It does nothing while another thread uses the runtime. `release_own` is called once the tasks
/// have ended, and drops this thread's `own` references.
pub(crate) fn shut_down(own: usize, timeout_ms: u64, release_own: impl FnOnce()) {
    let is_unused = |runtime: &Arc<Runtime>| Arc::strong_count(runtime) == own + 2;
    if !current().filter(is_unused).is_some_and(|runtime| runtime.worker.drain(timeout_ms)) {
        return;
    }
    release_own();
    // Under the lock nobody can submit, but somebody may have done so since the drain.
    let ended =
        slot().take_if(|runtime| Arc::strong_count(runtime) == 1 && runtime.worker.drain(1));
    drop(ended);
}
