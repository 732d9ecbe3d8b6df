//! From a task's end to its future.
//!
//! The engine reports an end on any thread, and that thread must not wait for the GIL. So it only
//! leaves a note in the `Inbox`. The next call that has the GIL *settles* the task: it reads the
//! reply, and lets go of the arguments. Only a *watched* task, one that has a callback or is in
//! `concurrent.futures.wait`, wakes a thread for that.
//!
//! Over ranks and with devices, a task ends while its data may be elsewhere. It then stays unsettled, with its
//! arguments, until a wait has brought all data home.

use std::collections::VecDeque;
use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize, Ordering::Relaxed, Ordering::SeqCst};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, ptr, thread};

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use rustc_hash::FxHashMap;
use sys::DistStatus::{self, *};
use sys::{DistTask, DistTaskId};

use crate::future::{Identity, Listing, Outcome, Task, await_close};
use crate::graph::CapturedGraph;
use crate::handle::{Allocation, lock};
use crate::interpreter::{fork_generation, raise_later, text_of, without_gil};
use crate::loans::Pins;
use crate::package::error_of;
use crate::reply::Reply;
use crate::worker::Core;

/// Unasked, data is brought home this often, or after this many times what that took.
const HOME_PERIOD: Duration = Duration::from_secs(1);
const HOME_RATIO: u32 = 10;

struct End {
    serial: u64,
    id: DistTaskId,
    status: DistStatus,
    message: String,
}

#[derive(Default)]
struct Notes {
    ends: Vec<End>,
    /// The events whose holders should stop.
    stops: Vec<u64>,
    /// Something has happened that the thread which runs callbacks has not seen.
    has_news: bool,
}

#[derive(Default)]
pub struct Inbox {
    notes: Mutex<Notes>,
    news: Condvar,
    has_ends: AtomicBool,
    /// The unsettled tasks that are watched.
    watched: AtomicUsize,
}

/// An inbox is never freed, since a thread of the engine may still be leaving one whose last task has
/// been settled. To count those threads would cost each task a cache line from another core.
static SPARE_INBOXES: Mutex<Vec<&'static Inbox>> = Mutex::new(Vec::new());

impl Inbox {
    /// The caller has the GIL, as for `give_back`, so no fork finds the spares locked.
    pub fn take() -> &'static Self {
        static GENERATION: AtomicU32 = AtomicU32::new(0);
        let mut spares = lock(&SPARE_INBOXES);
        if GENERATION.swap(fork_generation(), Relaxed) != fork_generation() {
            spares.clear();
        }
        spares.pop().unwrap_or_else(|| Box::leak(Box::default()))
    }

    /// No task of its worker is unsettled.
    pub fn give_back(&'static self) {
        *lock(&self.notes) = Notes::default();
        self.watched.store(0, SeqCst);
        lock(&SPARE_INBOXES).push(self);
    }

    /// The caller settles afterwards, so either that or `on_complete` sees the other.
    pub fn watch(&self) {
        self.watched.fetch_add(1, SeqCst);
    }

    pub fn announce(&self) {
        if !mem::replace(&mut lock(&self.notes).has_news, true) {
            self.news.notify_one();
        }
    }

    fn await_news(&self) {
        let notes = self.news.wait_while(lock(&self.notes), |notes| !notes.has_news);
        notes.unwrap_or_else(PoisonError::into_inner).has_news = false;
    }
}

unsafe extern "C" fn on_complete(
    user: *mut c_void,
    id: DistTaskId,
    status: DistStatus,
    message: *const c_char,
) {
    // SAFETY: the worker holds the task until it has read this note. The engine lends the message.
    let (task, message) = unsafe { (&*user.cast::<Task>(), text_of(message)) };
    let Some(identity) = task.identity.get() else { return };
    // A long chain must not hold every step's result until the next thread with the GIL settles it.
    if status == DIST_OK && task.is_unwanted.load(SeqCst) {
        let is_only_value =
            |bytes| Reply::parse(bytes).is_ok_and(|it| it.pins.is_none() && it.changes.is_none());
        // SAFETY: no other thread uses the results of an unwanted task before it is settled.
        if unsafe { task.reply_bytes() }.all(is_only_value) {
            task.release_results();
        }
    }
    let (inbox, serial) = (identity.inbox, identity.serial);
    let mut notes = lock(&inbox.notes);
    if notes.ends.is_empty() {
        inbox.has_ends.store(true, SeqCst);
    }
    notes.ends.push(End { serial, id, status, message });
    drop(notes);
    if inbox.watched.load(SeqCst) != 0 {
        inbox.announce();
    }
}

pub unsafe extern "C" fn on_stop(user: *mut c_void, _: DistTaskId) {
    // SAFETY: this comes before `on_complete`, so the worker still holds the event.
    let Some(Identity { inbox, serial, .. }) = unsafe { &*user.cast::<Task>() }.identity.get()
    else {
        return;
    };
    lock(&inbox.notes).stops.push(*serial);
    inbox.announce();
}

/// The tasks of a worker that are not settled, and the buffers that its children hold.
#[derive(Default)]
pub struct Tasks {
    /// By their places in submit order.
    pub unsettled: FxHashMap<u64, Py<Task>>,
    pub submitted: u64,
    /// No task before this place is unsettled.
    settled_before: u64,
    /// Those whose results other tasks have taken since the last wait.
    taken: Vec<u64>,
    ended: VecDeque<End>,
    /// How many ends have left that queue, and how many have had their data brought home.
    num_settled: u64,
    num_home: u64,
    /// The thread that is writing a task's objects back, which lets go of the GIL now and then. No
    /// other settles a task meanwhile, since the caller may read those objects after any later one.
    writer: Option<thread::ThreadId>,
    /// When a submission next brings data home.
    home_at: Option<Instant>,
    /// The watched tasks that have been settled.
    due: Vec<Py<Task>>,
    /// Whether the callbacks of those that were taken last may still be running.
    pub is_announcing: bool,
    /// By process and by the number of its pin.
    pins: FxHashMap<u32, FxHashMap<u64, Arc<Allocation>>>,
    /// By their addresses, the buffers of graphs whose tasks have kept an array.
    pinned_for_good: FxHashMap<usize, Arc<Allocation>>,
}

impl Tasks {
    pub fn note_taken(&mut self, py: Python<'_>, serial: u64) {
        const MAX_TAKEN: usize = 4096;
        if self.taken.len() == MAX_TAKEN {
            self.mark_unwanted(py);
        }
        self.taken.push(serial);
    }

    /// Before a wait, finds those of them whose futures nothing but `unsettled` holds.
    pub fn mark_unwanted(&mut self, py: Python<'_>) {
        for task in self.taken.drain(..).filter_map(|serial| self.unsettled.get(&serial)) {
            // SAFETY: the object is live, and this thread has the GIL.
            let is_dropped = unsafe { pyo3::ffi::Py_REFCNT(task.as_ptr()) } == 1;
            // A dropped one is not borrowed by the caller. A watched one goes to its callbacks.
            task.get()
                .is_unwanted
                .store(is_dropped && !task.get().state.get(py).is_watched, SeqCst);
        }
    }

    pub fn oldest(&mut self) -> Option<&Task> {
        while self.settled_before <= self.submitted
            && !self.unsettled.contains_key(&self.settled_before)
        {
            self.settled_before += 1;
        }
        self.unsettled.get(&self.settled_before).map(Py::get)
    }

    fn is_writing_elsewhere(&self) -> bool {
        self.writer.is_some_and(|writer| writer != thread::current().id())
    }

    pub fn has_due(&self) -> bool {
        self.is_announcing || !self.due.is_empty()
    }

    /// Frees the buffers that only dead children held, or with `all` those that any child does.
    pub fn unpin(&mut self, all: bool) {
        // SAFETY: the signal 0 only asks whether the process exists.
        self.pins.retain(|&pid, _| !all && unsafe { libc::kill(pid.cast_signed(), 0) } == 0);
        if all {
            self.pinned_for_good.clear();
        }
    }
}

impl Core {
    /// Has the end of `task` reported here, before it is submitted.
    pub fn enlist(this: &Bound<'_, Self>, task: &Bound<'_, Task>, options: &mut DistTask) {
        let py = this.py();
        task.get().state.get(py).core = Some(this.clone().unbind());
        this.get().tasks.get(py).unsettled.insert(task.get().serial(), task.clone().unbind());
        options.on_complete = Some(on_complete);
        options.on_complete_user = ptr::from_ref(task.get()).cast_mut().cast();
    }

    /// Undoes that for a task that was refused. The caller holds both.
    pub fn discharge(&self, task: &Bound<'_, Task>) {
        self.tasks.get(task.py()).unsettled.remove(&task.get().serial());
        task.get().state.get(task.py()).core = None;
    }

    /// Settles every task that has ended, and whose data is home. It may run any Python code.
    #[inline]
    pub fn settle(&self, py: Python<'_>) {
        if self.inbox.has_ends.load(SeqCst) || !self.tasks.get(py).ended.is_empty() {
            self.settle_ended(py);
        }
    }

    /// The same, even if it has to wait for another thread that is settling tasks.
    pub fn settle_fully(&self, py: Python<'_>) {
        while self.handle.is_ours() && self.tasks.get(py).is_writing_elsewhere() {
            without_gil(py, || thread::sleep(Duration::from_micros(50)));
        }
        self.settle(py);
    }

    fn settle_ended(&self, py: Python<'_>) {
        let mut interruption = None;
        self.settle_each(py, &mut interruption);
        interruption.into_iter().for_each(raise_later);
    }

    /// Ctrl-C may come while a claim is settled. It goes to `interruption`.
    fn settle_each(&self, py: Python<'_>, interruption: &mut Option<PyErr>) {
        while self.handle.is_ours() {
            let mut guard = self.tasks.get(py);
            let tasks = &mut *guard;
            if tasks.is_writing_elsewhere() {
                return;
            }
            if self.inbox.has_ends.load(Relaxed) {
                let mut notes = lock(&self.inbox.notes);
                self.inbox.has_ends.store(false, Relaxed);
                for end in notes.ends.drain(..) {
                    if self.handle.leaves_data() {
                        tasks.unsettled[&end.serial].get().state.get(py).has_ended = true;
                    }
                    tasks.ended.push_back(end);
                }
            }
            if self.handle.leaves_data() && tasks.num_settled == tasks.num_home {
                return;
            }
            let Some(end) = tasks.ended.pop_front() else { return };
            tasks.num_settled += 1;
            let task = tasks.unsettled.remove(&end.serial).expect("it was enlisted, and ends once");
            drop(guard);
            self.settle_one(task.bind(py), end, interruption);
        }
    }

    fn settle_one(&self, future: &Bound<'_, Task>, end: End, interruption: &mut Option<PyErr>) {
        let (py, task, mut status) = (future.py(), future.get(), end.status);
        task.id.store(end.id, Relaxed);
        let mut state = task.state.get(py);
        state.has_ended = true;
        let exports = state.call.as_ref().is_some_and(|call| call.exports);
        let claim = state.held.claim.take();
        drop(state);
        let failed = |error: PyErr| Outcome::Error(error.into_value(py).into_any());
        let mut outcome = self.outcome_of(py, task, end).unwrap_or_else(failed);
        if let Some(claim) = claim
            && let Err(error) = self.settle_claim(claim.bind(py), task, status, interruption)
        {
            (status, outcome) = (DIST_TASK_FAILED, failed(error));
        }
        if !exports && !matches!(outcome, Outcome::Stored) {
            task.release_results();
        }

        // What is taken here is dropped at the end, so no other thread sees a half-settled task.
        let mut state = task.state.get(py);
        state.outcome = outcome;
        let written = (status == DIST_OK).then(|| mem::take(&mut state.held.written));
        let parts = (state.core.take(), state.call.take(), state.value.take(), state.error.take());
        let _dropped = (parts, written, mem::take(&mut state.held.others));
        if state.is_watched {
            self.tasks.get(py).due.push(future.clone().unbind());
            self.inbox.watched.fetch_sub(1, SeqCst);
            self.inbox.announce();
        }
        drop(state);
        if status != DIST_OK {
            self.note_failure(future, status != DIST_CANCELLED);
        }
    }

    #[cold]
    fn note_failure(&self, future: &Bound<'_, Task>, is_error: bool) {
        let (py, task) = (future.py(), future.get());
        let mut state = task.state.get(py);
        state.to_report = Some(Arc::downgrade(&self.handle));
        if let Listing::Worker = state.listing {
            state.listing = Listing::In(Arc::downgrade(&self.failures));
        }
        if let Some(failures) = state.listing.failures() {
            if state.is_cancelled_by_caller {
                failures.note_cancel(py);
            }
            if is_error || !state.held.written.is_empty() {
                failures.add(future, is_error, is_error || state.is_cancelled_by_caller);
            }
        }
        let is_unlisted = matches!(state.listing, Listing::None);
        drop(state);
        if is_unlisted {
            task.acknowledge(py);
        } else if !self.handle.has_ranks {
            self.freed.hold_weakly(py, task);
        }
    }

    /// Writes back the objects that a child has changed. An error fails the task after all.
    fn settle_claim(
        &self,
        claim: &Bound<'_, PyAny>,
        task: &Task,
        status: DistStatus,
        interruption: &mut Option<PyErr>,
    ) -> PyResult<()> {
        let py = claim.py();
        // SAFETY: nothing releases the results of a task before it has been settled.
        let reports = unsafe { task.reply_bytes() }.filter_map(|it| Reply::parse(it).ok()?.changes);
        let changes: Vec<_> = reports.map(|it| PyBytes::new(py, it)).collect();
        let has_changes = !changes.is_empty();
        let former = self.tasks.get(py).writer.replace(thread::current().id());
        let settled = claim.call_method1("settle", ((status == DIST_OK).then_some(changes),));
        self.tasks.get(py).writer = former;
        match settled {
            Err(error) if !error.is_instance_of::<pyo3::exceptions::PyException>(py) => {
                *interruption = Some(error.clone_ref(py));
                // The changes may have been written back only in part.
                if has_changes { Err(error) } else { Ok(()) }
            }
            settled => settled.map(drop),
        }
    }

    fn outcome_of(&self, py: Python<'_>, task: &Task, end: End) -> PyResult<Outcome> {
        let state = task.state.get(py);
        let (is_group, is_local) = (state.is_group, state.call.is_some());
        let value = state.value.as_ref().map(|value| value.clone_ref(py));
        let error = state.error.as_ref().map(|error| error.1.clone_ref(py));
        drop(state);
        // What the replies say: the value if it needs no unpickling, and the first exception.
        let (mut has_reply, mut plain, mut report) = (false, None, None);
        // SAFETY: nothing releases the results of a task before it has been settled.
        for bytes in unsafe { task.reply_bytes() } {
            let reply = Reply::parse(bytes)?;
            (has_reply, report) = (true, report.or(reply.error()));
            if let (Some(value), false) = (reply.plain(), is_group) {
                plain = Some(value.to_python(py)?.unbind());
            }
            if let Some(pins) = reply.pins {
                self.pin(py, task, pins);
            }
        }
        Ok(match (end.status, value.or(plain), error, report) {
            (DIST_OK, Some(value), ..) => Outcome::Value(value),
            (DIST_OK, ..) if is_local || !has_reply => Outcome::Value(py.None()),
            (DIST_OK, ..) => Outcome::Stored,
            (DIST_TASK_FAILED, _, Some(error), _) => Outcome::Error(error),
            (DIST_TASK_FAILED, .., Some(report)) => {
                Outcome::PickledError(PyBytes::new(py, report).unbind())
            }
            (status, ..) => Outcome::Status(status, end.message),
        })
    }

    /// Holds the arena buffers that a task has kept, while the task's own hold on them lasts.
    #[cold]
    fn pin(&self, py: Python<'_>, task: &Task, Pins { pid, added, removed }: Pins) {
        if !added.is_empty() && task.state.get(py).is_launch {
            // Only one task of a launch can reply, and the others may have kept arrays too.
            let graphs = task.held(py);
            for graph in graphs.iter().filter_map(|it| it.bind(py).cast::<CapturedGraph>().ok()) {
                let buffers = graph.get().buffers.iter().map(|it| (it.range.start, it.clone()));
                self.tasks.get(py).pinned_for_good.extend(buffers);
            }
        }
        if !(added.is_empty() && removed.is_empty()) {
            let mut tasks = self.tasks.get(py);
            let pins = tasks.pins.entry(pid).or_default();
            pins.extend(
                added
                    .iter()
                    .filter_map(|&(number, at)| Some((number, self.handle.allocation_at(at)?))),
            );
            removed.iter().for_each(|number| drop(pins.remove(number)));
        }
    }

    /// From now on, tasks end while their data may be on the chips' devices.
    pub fn use_devices(&self, py: Python<'_>) {
        if self.handle.level < 4
            && self.handle.outer.is_none()
            && !self.handle.uses_devices.swap(true, Relaxed)
        {
            let mut tasks = self.tasks.get(py);
            tasks.num_home = tasks.num_settled;
            for end in &tasks.ended {
                tasks.unsettled[&end.serial].get().state.get(py).has_ended = true;
            }
        }
    }

    /// Brings home from the devices the data of the first `count` tasks to end, and fails those whose
    /// outputs have been lost. Any earlier wait may have been told of that, but a poll for the task
    /// itself always is.
    fn fetch_from_devices(&self, py: Python<'_>, count: u64) {
        let (worker, tasks) = (&self.handle, self.tasks.get(py));
        let ends = (tasks.num_settled..count).zip(&tasks.ended);
        let ids: Vec<_> = ends.map(|(_, end)| (end.id, end.status == DIST_OK)).collect();
        drop(tasks);
        let loss = |(id, has_succeeded)| {
            // SAFETY: the worker is live.
            let status = unsafe {
                match has_succeeded {
                    true => sys::dist_worker_poll(worker.raw(), id),
                    false => sys::dist_worker_has_ended(worker.raw(), id, 0, &mut false),
                }
            };
            (status == DIST_WORKER_DIED).then(|| (id, sys::last_error()))
        };
        let mut lost: FxHashMap<_, _> =
            without_gil(py, || ids.into_iter().filter_map(loss).collect());
        for end in &mut self.tasks.get(py).ended {
            if let Some(message) = lost.remove(&end.id) {
                (end.status, end.message) = (DIST_WORKER_DIED, message);
            }
        }
    }

    /// Brings home the data of the tasks that have ended. Then it settles them.
    pub fn bring_home(&self, py: Python<'_>) -> PyResult<()> {
        self.settle_fully(py);
        let worker = &self.handle;
        let tasks = self.tasks.get(py);
        // Any wait brings all data home from the hosts. One for a failed task would also report its failure.
        let last = tasks.ended.iter().rfind(|end| end.status == DIST_OK).or(tasks.ended.back());
        let (Some(id), count) =
            (last.map(|end| end.id), tasks.num_settled + tasks.ended.len() as u64)
        else {
            return Ok(());
        };
        drop(tasks);
        if !worker.leaves_data() || worker.check_open().is_err() {
            return Ok(());
        }
        let began = Instant::now();
        // SAFETY: the worker is live.
        if without_gil(py, || unsafe { sys::dist_worker_wait(worker.raw(), id, 0) })
            == DIST_INTERRUPTED
        {
            return Err(error_of(py, DIST_INTERRUPTED));
        }
        self.tasks.get(py).home_at =
            Some(Instant::now() + HOME_PERIOD.max(began.elapsed() * HOME_RATIO));
        if worker.uses_devices.load(Relaxed) {
            self.fetch_from_devices(py, count);
        }
        // The wait's status is the task's own, and this tells whether a rank has been lost.
        // SAFETY: the worker is live.
        match unsafe { sys::dist_worker_num_hosts(worker.raw(), &mut 0) } {
            status @ (DIST_OK | DIST_WORKER_DIED) => {
                self.mark_home(py, count, status, &sys::last_error())
            }
            // Another thread is closing the worker, which may still use the arguments.
            _ => await_close(py)?,
        }
        Ok(())
    }

    /// The same now and then, so that a program that never waits hoards no arguments and results.
    pub fn bring_home_if_due(&self, py: Python<'_>) -> PyResult<()> {
        let (mut tasks, now) = (self.tasks.get(py), Instant::now());
        if tasks.ended.is_empty() || tasks.home_at.is_none() {
            tasks.home_at = tasks.home_at.max(Some(now + HOME_PERIOD));
        }
        let is_due = tasks.home_at <= Some(now);
        drop(tasks);
        if is_due { self.bring_home(py) } else { Ok(()) }
    }

    /// Settles the first `count` tasks to end. Unless `status` is `DIST_OK` their data is lost, and
    /// they fail with it.
    pub fn mark_home(&self, py: Python<'_>, count: u64, status: DistStatus, message: &str) {
        let mut guard = self.tasks.get(py);
        let tasks = &mut *guard;
        let count = count.min(tasks.num_settled + tasks.ended.len() as u64);
        for (at, end) in (tasks.num_settled..count).zip(&mut tasks.ended) {
            if status != DIST_OK && at >= tasks.num_home && end.status == DIST_OK {
                (end.status, end.message) = (status, message.into());
            }
        }
        tasks.num_home = tasks.num_home.max(count);
        drop(guard);
        self.settle_fully(py);
    }

    /// Waits for watched tasks to be settled, and gives them. Gives none once the worker is closed.
    pub fn await_due(&self, py: Python<'_>) -> PyResult<Vec<Py<Task>>> {
        loop {
            self.settle(py);
            let stops = mem::take(&mut lock(&self.inbox.notes).stops);
            let mut tasks = self.tasks.get(py);
            let mut due = mem::take(&mut tasks.due);
            for event in stops.iter().filter_map(|serial| tasks.unsettled.get(serial)) {
                event.get().state.get(py).is_stopped = true;
                due.push(event.clone_ref(py));
            }
            tasks.is_announcing = !due.is_empty();
            drop(tasks);
            if !due.is_empty() || self.handle.is_closed() {
                return Ok(due);
            }
            let is_away = self.handle.leaves_data() && !self.tasks.get(py).ended.is_empty();
            if is_away && self.inbox.watched.load(SeqCst) != 0 {
                self.bring_home(py)?;
            } else {
                without_gil(py, || self.inbox.await_news());
            }
        }
    }
}
