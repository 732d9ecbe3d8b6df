//! One call of a circuit, from `_dfr_start` to `_dfr_stop` on one thread: its tasks, and the
//! outputs that it has not dropped.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::time::Instant;

use crate::call_state::CallState;
use crate::functions::Function;
use crate::future::{FreeList, Handle, Origin};
use crate::lock;
use crate::ranks::root::DistributedCall;
use crate::report::{self, require};
use crate::runtime::{self, Runtime};
use crate::{loans, machine, ranks, settings, task};

/// The blocks that tasks have freed are fetched at most once in this many tasks, so that they come
/// in batches.
const FETCH_EVERY: i64 = 64;
/// When a call frees its futures, it prefetches this many ahead, since they are in the cache of the
/// core that wrote them.
const AHEAD: usize = 4;
/// How long `exit` waits for tasks, so as to write their trace.
const EXIT_TIMEOUT_MS: u64 = 1000;

/// The part of a call that only its thread uses.
#[derive(Default)]
pub(crate) struct Circuit {
    /// Null in the temporary `Circuit` of a task that is created outside any call.
    call_state: *mut CallState,
    outer: *mut Circuit,
    /// `None` until its first task.
    runtime: Option<Arc<Runtime>>,
    latest: Option<Function>,
    /// The tasks that are not yet in the call state's balance.
    uncounted: i64,
    spare: FreeList,
    began: Option<Instant>,
    /// `None` unless its tasks may run on other ranks.
    pub(crate) distributed: Option<Box<DistributedCall>>,
    /// True on another rank than the root under a JIT. The call then has no tasks, and its stop
    /// serves the root's call.
    serves_root: bool,
}

thread_local! {
    /// The innermost open call. It has no destructor, so it works in `atexit` too.
    static OPEN: Cell<*mut Circuit> = const { Cell::new(ptr::null_mut()) };
}

/// This thread's open calls, innermost first.
///
/// # Safety
/// No other reference to one of them is in use.
#[inline]
unsafe fn open<'a>() -> impl Iterator<Item = &'a mut Circuit> {
    let mut next = OPEN.get();
    std::iter::from_fn(move || {
        // SAFETY: a call is in the chain from `start` to `stop`.
        let circuit = unsafe { next.as_mut() }?;
        next = circuit.outer;
        // SAFETY: a call in the chain has a call state.
        if unsafe { (*circuit.call_state).is_inherited() } {
            std::mem::forget((circuit.runtime.take(), circuit.distributed.take()));
            circuit.serves_root = false;
            (circuit.call_state, circuit.uncounted) = (CallState::new(), 0);
        }
        Some(circuit)
    })
}

impl Circuit {
    /// Calls `body`, which must run no user code, with the call that a new task belongs to.
    #[inline]
    pub(crate) fn with_current(body: impl FnOnce(&mut Self)) {
        // SAFETY: no reference outlives a function of this module that runs no user code.
        match unsafe { open() }.next() {
            Some(circuit) => body(circuit),
            None => body(&mut Self::default()),
        }
    }

    /// Counts a task of `work`, and gives the runtime that it must be submitted to.
    #[inline]
    pub(crate) fn add_task(&mut self, work: *const c_void) -> (*const Runtime, Function) {
        let runtime = self.runtime.get_or_insert_with(|| {
            let runtime = started_runtime();
            runtime.functions.forget_unloaded();
            self.latest = None;
            runtime
        });
        let known = self.latest.filter(|function| function.address == work.addr());
        // SAFETY: `run` takes the runtime as its `user`, and that outlives its worker.
        let register = |name: &str| unsafe {
            runtime.worker.register(name, task::run, Arc::as_ptr(runtime).cast())
        };
        let function = known.unwrap_or_else(|| runtime.functions.get(work, register));
        self.latest = Some(function);
        self.uncounted += 1;
        (Arc::as_ptr(runtime), function)
    }

    pub(crate) fn call_state(&self) -> *const CallState {
        self.call_state
    }

    /// A new output, which the call holds until it is dropped.
    #[inline]
    pub(crate) fn add_output(&mut self, size: usize, kind: usize, origin: Origin) -> Handle {
        // SAFETY: the call state lives until `stop`.
        let Some(call_state) = (unsafe { self.call_state.as_ref() }) else {
            return Handle::output(size, kind, origin, None);
        };
        let mut spare = self.spare.pop();
        if spare.is_none() && self.uncounted % FETCH_EVERY == 0 {
            self.spare = call_state.completions.free_list.take_all();
            spare = self.spare.pop();
        }
        let future = Handle::output(size, kind, origin, spare);
        let mut held = lock(&call_state.held);
        require!(held.len() < u32::MAX as usize, "a circuit call holds {} futures", held.len());
        future.index.store(held.len() as u32, Relaxed);
        held.push(future);
        future
    }

    /// Waits for the call's tasks, and lets go of the runtime.
    fn wait_for_tasks(&mut self) {
        let Some(runtime) = self.runtime.take() else { return };
        // SAFETY: the call state lives until `stop`.
        let completions = unsafe { &(*self.call_state).completions };
        let count = std::mem::take(&mut self.uncounted);
        runtime.cores.end_burst();
        if completions.balance.compare_exchange(-count, 0, Acquire, Relaxed).is_err() {
            let event = runtime.worker.open_event();
            completions.event.store(event, Relaxed);
            match completions.balance.fetch_add(count, AcqRel) + count {
                0 => runtime.worker.complete_event(event),
                _ => task::wait(&runtime, event),
            }
        }
    }
}

/// The runtime, started if need be.
fn started_runtime() -> Arc<Runtime> {
    extern "C" fn at_exit() {
        terminate(EXIT_TIMEOUT_MS);
    }
    runtime::started(at_exit)
}

/// Opens a call. On a rank other than the root, an outermost call that `has_tasks` serves the root
/// until that is done and then exits the process, unless `is_jit`.
pub(crate) fn start(has_tasks: bool, is_jit: bool) {
    let (mut distributed, mut serves_root) = (None, false);
    if OPEN.get().is_null() {
        loans::free_all();
        match ranks::rank().filter(|_| has_tasks && task::worker_index().is_none()) {
            None => {}
            Some(0) => distributed = DistributedCall::begin(started_runtime),
            Some(_) if is_jit => serves_root = true,
            Some(_) => {
                ranks::serve_calls(u64::MAX);
                std::process::exit(0);
            }
        }
    }
    let began = settings::is_timed().then(Instant::now);
    let (call_state, outer) = (CallState::new(), OPEN.get());
    let circuit =
        Circuit { call_state, outer, began, distributed, serves_root, ..Default::default() };
    OPEN.set(Box::into_raw(Box::new(circuit)));
}

/// Ends the innermost call, if there is one. Its tasks may use its context, so it waits for them.
pub(crate) fn stop() {
    // SAFETY: no other reference is in use, and the call leaves the chain at once.
    let Some(mut circuit) = (unsafe { open().next().map(|_| Box::from_raw(OPEN.get())) }) else {
        return;
    };
    OPEN.set(circuit.outer);
    let tasks = circuit.uncounted;
    circuit.wait_for_tasks();
    circuit.distributed = None;
    if circuit.serves_root {
        ranks::serve_calls(1);
    }
    // SAFETY: its tasks have ended, and the futures that point to it are about to go.
    let call_state = unsafe { Box::from_raw(circuit.call_state) };
    let held = std::mem::take(&mut *lock(&call_state.held));
    for (index, future) in held.iter().enumerate() {
        held.get(index + 2 * AHEAD).inspect(|later| machine::prefetch(later.address().addr()));
        held.get(index + AHEAD).inspect(|later| later.prefetch_block());
        future.set_stopped();
        // SAFETY: the list stands for the caller's reference.
        unsafe { future.release() };
    }
    if let Some(began) = circuit.began {
        let seconds = began.elapsed().as_secs_f64();
        let node = ranks::rank().unwrap_or(0);
        report::print(format_args!(
            "[node {node}] circuit call: {tasks} tasks, time {seconds:.9} s"
        ));
    }
}

/// Gives up the caller's reference, from any thread.
///
/// # Safety
/// The caller has it, and does not use it again.
#[inline]
pub(crate) unsafe fn drop_future(future: Handle) {
    // SAFETY: a call state lives for as long as it lists a future.
    let call_state = unsafe { future.set_dropped().cast::<CallState>().as_ref() };
    if let Some(call_state) = call_state.filter(|call_state| !call_state.is_inherited()) {
        let mut held = lock(&call_state.held);
        let index = future.index.load(Relaxed);
        held.swap_remove(index as usize);
        held.get(index as usize).inspect(|moved| moved.index.store(index, Relaxed));
    }
    // SAFETY: as the caller says.
    unsafe { future.release() };
}

/// Ends the threads until the next task, unless they are in use: see [`runtime::shut_down`].
pub(crate) fn terminate(timeout_ms: u64) {
    if task::worker_index().is_none() {
        // SAFETY: outside a task, waiting runs no user code on this thread.
        let own = || unsafe { open() }.filter(|circuit| circuit.runtime.is_some());
        runtime::shut_down(own().count(), timeout_ms, || own().for_each(Circuit::wait_for_tasks));
    }
}
