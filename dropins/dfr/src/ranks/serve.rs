//! A rank other than the root. A thread of ours serves the root from the first call on, and the
//! host's thread waits here while a call lasts, so that its circuit stays loaded.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::{Condvar, LazyLock, Mutex, MutexGuard};
use std::{ptr, thread};

use sys::Call;

use super::cluster::Command;
use super::context::RebuiltContext;
use super::names::{self, Modules};
use crate::loader::locate;
use crate::lock;
use crate::openmp::OpenMp;
use crate::report::fatal;
use crate::settings::Settings;

/// How long the root waits for a rank to come to a call.
const ARRIVAL_SECONDS: u64 = 60;

#[derive(Clone, Copy, Default, PartialEq)]
enum Server {
    #[default]
    Unstarted,
    Joining,
    Serving,
    Ended,
}

#[derive(Default)]
struct State {
    server: Server,
    settings: Option<Settings>,
    /// By the address of the remote task, the outputs that wait for the courier.
    outputs: HashMap<usize, Vec<u8>>,
    /// The calls that the host has come to, and those that are over.
    arrived: u64,
    ended: u64,
    /// The host will come to no further call.
    has_stopped: bool,
    /// This field and the next two belong to the current call.
    modules: Option<Modules>,
    functions: HashMap<String, (usize, Option<&'static OpenMp>)>,
    context: Option<RebuiltContext>,
}

static STATE: LazyLock<Mutex<State>> = LazyLock::new(Mutex::default);
static CHANGED: Condvar = Condvar::new();

fn change(how: impl FnOnce(&mut State)) {
    how(&mut lock(&STATE));
    CHANGED.notify_all();
}

fn wait_until(is_done: impl Fn(&State) -> bool) -> MutexGuard<'static, State> {
    support::wait_until(&CHANGED, lock(&STATE), None, is_done)
}

/// Serves up to `count` more calls of the root. It returns at once if that has left.
pub(crate) fn serve_calls(count: u64) {
    let (mut last, mut is_first) = (0, false);
    change(|state| {
        state.arrived = state.arrived.saturating_add(count);
        (last, is_first) = (state.arrived, state.server == Server::Unstarted);
        state.server = if is_first { Server::Joining } else { state.server };
    });
    if is_first {
        let settings = *lock(&STATE).settings.insert(Settings::read());
        let serve = move || {
            super::join(settings);
            change(|state| state.server = Server::Ended);
        };
        let spawned = thread::Builder::new().name("dfr-rank".into()).spawn(serve);
        spawned.unwrap_or_else(|why| fatal!("cannot start a thread: {why}"));
        drop(wait_until(|state| state.server != Server::Joining));
        super::leave_at_exit();
    }
    drop(wait_until(|state| state.ended >= last || state.server == Server::Ended));
}

/// Takes no further call, and waits until the root has left.
pub(super) fn stop_serving() {
    change(|state| state.has_stopped = true);
    drop(wait_until(|state| matches!(state.server, Server::Unstarted | Server::Ended)));
}

/// The `DistTaskFn` of a [`Command`].
pub(super) unsafe extern "C" fn execute(call: *const Call) -> i32 {
    // SAFETY: `Cluster::broadcast` has made the task, with the same version of this library.
    let (call, command) = unsafe { (&*call, (*call).params().as_ptr().cast::<Command>().read()) };
    call.finish(match command {
        Command::Enter(number) => enter(number),
        // SAFETY: the argument is an input.
        Command::SetContext => RebuiltContext::from(unsafe { call.args()[0].bytes() })
            .map(|context| lock(&STATE).context = Some(context)),
        Command::Leave(number) => {
            let mut state = lock(&STATE);
            let finished = (state.context.take(), state.modules.take());
            state.functions.clear();
            drop(state);
            drop(finished);
            names::forget_registered();
            change(|state| state.ended = number);
            Ok(())
        }
    })
}

fn enter(number: u64) -> Result<(), String> {
    change(|state| state.server = Server::Serving);
    let is_decided = |state: &State| state.arrived >= number || state.has_stopped;
    match support::wait_until(&CHANGED, lock(&STATE), Some(ARRIVAL_SECONDS * 1000), is_decided) {
        state if state.arrived >= number => Ok(()),
        state if state.has_stopped => Err(format!("its program has ended before call {number}")),
        _ => Err(format!("it had not come to call {number} after {ARRIVAL_SECONDS} s")),
    }
}

/// A work function of the current call, as this rank has it.
pub(super) struct LocalFunction {
    pub(super) work: *const c_void,
    pub(super) openmp: Option<&'static OpenMp>,
    pub(super) context: *mut c_void,
    pub(super) settings: Settings,
}

pub(super) fn find(name: &str) -> Option<LocalFunction> {
    let mut state = lock(&STATE);
    if !state.functions.contains_key(name) {
        let work = state.modules.get_or_insert_with(Modules::open).find(name)?;
        // SAFETY: `modules` keeps it loaded.
        let openmp = OpenMp::used_by(unsafe { locate(ptr::with_exposed_provenance(work)) }.1);
        state.functions.insert(name.into(), (work, openmp));
    }
    let ((work, openmp), settings) = (state.functions[name], state.settings?);
    let context = state.context.as_ref().map_or(ptr::null_mut(), RebuiltContext::get);
    Some(LocalFunction { work: ptr::with_exposed_provenance(work), openmp, context, settings })
}

pub(super) fn keep_outputs(task: usize, packed: Vec<u8>) {
    lock(&STATE).outputs.insert(task, packed);
}

pub(super) fn take_outputs(task: usize) -> Option<Vec<u8>> {
    lock(&STATE).outputs.remove(&task)
}
