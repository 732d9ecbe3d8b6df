//! One call of a circuit, from `_dfr_start` to `_dfr_stop` on one thread: its tasks, and the
//! outputs that it has not dropped.

use std::cell::Cell;
use std::ffi::c_void;
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicI64, AtomicU64};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use crossbeam_utils::CachePadded;

use crate::functions::Function;
use crate::future::{Block, Handle, Origin, Spent};
use crate::ranks::root::Tour;
use crate::ranks::{self, serve};
use crate::report::{self, require};
use crate::runtime::{self, Runtime, lock};
use crate::{fork, loans, machine, settings, task};

/// Spent blocks are fetched once in this many tasks at most, so that they come in batches.
const FETCH_EVERY: i64 = 64;
/// How many futures before it is freed each is fetched from the cache of the core that wrote it.
const AHEAD: usize = 4;

/// The part of a call that other threads reach, through its tasks and futures.
pub(crate) struct Phase {
    generation: u32,
    held: Mutex<Vec<Handle>>,
    ends: CachePadded<Ends>,
}

/// What a task writes as it ends.
#[derive(Default)]
struct Ends {
    /// Each task subtracts one. The caller adds their number only when it waits for them, so that
    /// creating a task does not touch this. Whoever then brings it to zero is the last.
    balance: AtomicI64,
    /// What the caller waits for.
    event: AtomicU64,
    spent: Spent,
}

impl Phase {
    fn new() -> *mut Self {
        let (held, ends) = Default::default();
        Box::into_raw(Box::new(Self { generation: fork::generation(), held, ends }))
    }

    /// Whether it began before a fork. Its tasks may then never end, so it is never freed.
    #[inline]
    fn is_inherited(&self) -> bool {
        self.generation != fork::generation()
    }

    #[inline]
    pub(crate) fn recycle(&self, block: Block) {
        self.ends.spent.push(block);
    }

    /// # Safety
    /// This is the last thing that a task of the phase does, as the phase may then be freed.
    #[inline]
    pub(crate) unsafe fn end_task(phase: *const Self, runtime: &Runtime) {
        // SAFETY: the caller waits until the balance is zero and, if it was not at once, the event.
        let ends = unsafe { &(*phase).ends };
        if ends.balance.fetch_sub(1, AcqRel) == 1 {
            runtime.worker.complete_event(ends.event.load(Relaxed));
        }
    }
}

/// The part of a call that only its thread uses.
pub(crate) struct Circuit {
    /// Null for the stand-in that serves a task outside any call.
    phase: *mut Phase,
    outer: *mut Circuit,
    /// From its first task on.
    runtime: Option<Arc<Runtime>>,
    latest: Option<Function>,
    /// The tasks that are not yet in the phase's balance.
    unsettled: i64,
    spare: Spent,
    began: Option<Instant>,
    /// If its tasks may run on other ranks.
    pub(crate) tour: Option<Box<Tour>>,
    /// On another rank under a JIT: it has no tasks, and serves the root's call at its stop.
    is_hollow: bool,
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
        // SAFETY: a call in the chain has a phase.
        if unsafe { (*circuit.phase).is_inherited() } {
            std::mem::forget((circuit.runtime.take(), circuit.tour.take()));
            circuit.is_hollow = false;
            (circuit.phase, circuit.unsettled) = (Phase::new(), 0);
        }
        Some(circuit)
    })
}

impl Circuit {
    fn new(phase: *mut Phase, outer: *mut Self) -> Self {
        let (runtime, latest, unsettled, spare, began, tour, is_hollow) = Default::default();
        Self { phase, outer, runtime, latest, unsettled, spare, began, tour, is_hollow }
    }

    /// Calls `body`, which must run no user code, with the call that a new task belongs to.
    #[inline]
    pub(crate) fn with_current(body: impl FnOnce(&mut Self)) {
        // SAFETY: no reference outlives a function of this module that runs no user code.
        match unsafe { open() }.next() {
            Some(circuit) => body(circuit),
            None => body(&mut Self::new(ptr::null_mut(), ptr::null_mut())),
        }
    }

    /// Counts a task of `work`, which has to be submitted to the result.
    #[inline]
    pub(crate) fn add_task(&mut self, work: *const c_void) -> (*const Runtime, Function) {
        let runtime = self.runtime.get_or_insert_with(|| {
            let runtime = runtime::started();
            runtime.functions.forget_unloaded();
            self.latest = None;
            runtime
        });
        let known = self.latest.filter(|function| function.address == work.addr());
        let function = known.unwrap_or_else(|| runtime.functions.get(runtime, work));
        self.latest = Some(function);
        self.unsettled += 1;
        (Arc::as_ptr(runtime), function)
    }

    pub(crate) fn phase(&self) -> *const Phase {
        self.phase
    }

    /// A new output, which the call holds until it is dropped.
    #[inline]
    pub(crate) fn add_output(&mut self, size: usize, kind: usize, origin: Origin) -> Handle {
        // SAFETY: the phase lives until `stop`.
        let Some(phase) = (unsafe { self.phase.as_ref() }) else {
            return Handle::output(size, kind, origin, None);
        };
        let mut spare = self.spare.pop();
        if spare.is_none() && self.unsettled % FETCH_EVERY == 0 {
            self.spare = phase.ends.spent.take_all();
            spare = self.spare.pop();
        }
        let future = Handle::output(size, kind, origin, spare);
        let mut held = lock(&phase.held);
        require!(held.len() < u32::MAX as usize, "a circuit call holds {} futures", held.len());
        future.index.store(held.len() as u32, Relaxed);
        held.push(future);
        future
    }

    /// Waits for the call's tasks, and lets go of the runtime.
    fn settle(&mut self) {
        let Some(runtime) = self.runtime.take() else { return };
        // SAFETY: the phase lives until `stop`.
        let ends = unsafe { &(*self.phase).ends };
        let count = std::mem::take(&mut self.unsettled);
        runtime.cores.end_burst();
        if ends.balance.compare_exchange(-count, 0, Acquire, Relaxed).is_err() {
            let event = runtime.worker.open_event();
            ends.event.store(event, Relaxed);
            match ends.balance.fetch_add(count, AcqRel) + count {
                0 => runtime.worker.complete_event(event),
                _ => task::wait(&runtime, event),
            }
        }
    }
}

/// On a rank other than the root, an outermost call that `has_tasks` does not return unless `is_jit`.
pub(crate) fn start(has_tasks: bool, is_jit: bool) {
    let (mut tour, mut is_hollow) = (None, false);
    if OPEN.get().is_null() {
        loans::recall();
        match ranks::rank().filter(|_| has_tasks && task::worker_index().is_none()) {
            None => {}
            Some(0) => tour = Tour::begin(),
            Some(_) if is_jit => is_hollow = true,
            Some(_) => {
                serve::calls(u64::MAX);
                std::process::exit(0);
            }
        }
    }
    let began = settings::is_timed().then(Instant::now);
    let circuit = Circuit { began, tour, is_hollow, ..Circuit::new(Phase::new(), OPEN.get()) };
    OPEN.set(Box::into_raw(Box::new(circuit)));
}

/// Ends the innermost call, if there is one. Its tasks may use its context, so it waits for them.
pub(crate) fn stop() {
    // SAFETY: no other reference is in use, and the call leaves the chain at once.
    let Some(mut circuit) = (unsafe { open().next().map(|_| Box::from_raw(OPEN.get())) }) else {
        return;
    };
    OPEN.set(circuit.outer);
    let tasks = circuit.unsettled;
    circuit.settle();
    circuit.tour = None;
    if circuit.is_hollow {
        serve::calls(1);
    }
    // SAFETY: its tasks have ended, and the futures that point to it are about to go.
    let phase = unsafe { Box::from_raw(circuit.phase) };
    let held = std::mem::take(&mut *lock(&phase.held));
    for (index, future) in held.iter().enumerate() {
        held.get(index + 2 * AHEAD).inspect(|later| machine::warm(later.address().addr()));
        held.get(index + AHEAD).inspect(|later| later.warm_block());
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
    // SAFETY: a phase lives for as long as it lists a future.
    let phase = unsafe { future.set_dropped().as_ref() };
    if let Some(phase) = phase.filter(|phase| !phase.is_inherited()) {
        let mut held = lock(&phase.held);
        let index = future.index.load(Relaxed);
        held.swap_remove(index as usize);
        held.get(index as usize).inspect(|moved| moved.index.store(index, Relaxed));
    }
    // SAFETY: as the caller says.
    unsafe { future.release() };
}

/// Ends the threads until the next task, unless they are in use: see [`runtime::shut_down`].
pub(crate) fn terminate(patience_ms: u64) {
    if task::worker_index().is_none() {
        // SAFETY: outside a task, waiting runs no user code on this thread.
        let own = || unsafe { open() }.filter(|circuit| circuit.runtime.is_some());
        runtime::shut_down(own().count(), patience_ms, || own().for_each(Circuit::settle));
    }
}
