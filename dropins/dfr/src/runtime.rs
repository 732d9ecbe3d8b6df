//! The process's one worker, which starts at the first task.

use std::cell::UnsafeCell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::cores::Cores;
use crate::engine::Worker;
use crate::fork;
use crate::functions::Functions;
use crate::settings::Settings;
use crate::sync::lock;

pub(crate) const STACK_BYTES: usize = 128 << 20;

pub(crate) struct Runtime {
    /// It is the first field, and so is dropped first: its threads have ended before the fields
    /// that they use are dropped.
    pub(crate) worker: Worker,
    /// Tells this runtime's task ids from those of earlier ones. Never 0.
    pub(crate) epoch: u32,
    pub(crate) cores: Cores,
    pub(crate) functions: Functions,
}

struct Current(UnsafeCell<Mutex<Option<Arc<Runtime>>>>);

// SAFETY: only `abandon` writes to the cell, when no other thread exists.
unsafe impl Sync for Current {}

static CURRENT: Current = Current(UnsafeCell::new(Mutex::new(None)));

#[used]
#[unsafe(link_section = ".init_array")]
static WATCH_FORKS: extern "C" fn() = {
    extern "C" fn in_child() {
        fork::in_child();
        // SAFETY: a new child has one thread, and no code that has the runtime locked ever forks.
        unsafe { abandon() };
    }
    extern "C" fn watch() {
        // SAFETY: the handlers stay mapped, since the library is linked with `nodelete`.
        unsafe { libc::pthread_atfork(Some(fork::lock), Some(fork::unlock), Some(in_child)) };
    }
    watch
};

fn slot() -> MutexGuard<'static, Option<Arc<Runtime>>> {
    // SAFETY: see `Current`.
    lock(unsafe { &*CURRENT.0.get() })
}

/// Forgets the runtime without touching it.
///
/// # Safety
/// The process has one thread, which is not inside this module.
unsafe fn abandon() {
    // SAFETY: nobody else has a reference.
    unsafe { CURRENT.0.get().write(Mutex::new(None)) }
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
        worker: Worker::start(settings.threads(), STACK_BYTES),
        epoch: EPOCH.fetch_add(1, Relaxed),
        cores: Cores::new(settings),
        functions: Functions::default(),
    })
}

/// Ends the threads, once their tasks have ended, if that takes less than `timeout_ms` (0: any
/// time). It does nothing while another thread uses the runtime. `let_go` is called once the tasks
/// have ended, and drops this thread's `own` references.
pub(crate) fn shut_down(own: usize, timeout_ms: u64, let_go: impl FnOnce()) {
    let is_unused = |runtime: &Arc<Runtime>| Arc::strong_count(runtime) == own + 2;
    if !current().filter(is_unused).is_some_and(|runtime| runtime.worker.drain(timeout_ms)) {
        return;
    }
    let_go();
    // Under the lock nobody can submit, but somebody may have done so since the drain.
    let ended =
        slot().take_if(|runtime| Arc::strong_count(runtime) == 1 && runtime.worker.drain(1));
    drop(ended);
}
