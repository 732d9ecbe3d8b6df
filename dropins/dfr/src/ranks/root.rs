//! The root's side of a circuit call. One call at a time is a [`DistributedCall`], which uses the
//! other ranks. Those that overlap it stay on the root, but are counted, so that the ranks keep in
//! step.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use sys::limits::{MAX_CALLABLES, MAX_NAME_BYTES};

use super::cluster::{Cluster, Command};
use super::context;
use super::names::{self, Modules};
use crate::lock;
use crate::report::warn;
use crate::runtime::Runtime;
use crate::settings::Settings;

/// What is kept from one distributed call to the next.
struct Session {
    cluster: Arc<Cluster>,
    callables: HashMap<String, i32>,
    has_warned: bool,
}

enum Stage {
    Unstarted,
    Idle(Session),
    InUse,
    Stopped,
}

/// The state of the cluster, and the number of calls so far.
static STATE: Mutex<(Stage, u64)> = Mutex::new((Stage::Unstarted, 0));

/// How the other ranks know a work function.
pub(crate) struct Route {
    pub(super) cluster: Arc<Cluster>,
    pub(super) name: String,
    pub(super) callable: i32,
    /// Whether a rank has not found the function. Its tasks then stay on the root.
    pub(super) stays_on_root: AtomicBool,
}

pub(crate) struct DistributedCall {
    /// `None` only while it is dropped.
    session: Option<Session>,
    /// It stays until the callbacks of the remote tasks have returned.
    _runtime: Arc<Runtime>,
    modules: Option<Modules>,
    /// By address.
    routes: FxHashMap<usize, Option<Arc<Route>>>,
    /// The first context that a task has had, and whether the other ranks have rebuilt it.
    context: Option<(*mut c_void, bool)>,
}

impl DistributedCall {
    /// Counts a call, and waits until the other ranks have come to it.
    pub(crate) fn begin(started_runtime: fn() -> Arc<Runtime>) -> Option<Box<Self>> {
        let mut state = lock(&STATE);
        state.1 += 1;
        if matches!(state.0, Stage::InUse | Stage::Stopped) {
            return None;
        }
        let (former, number) = (std::mem::replace(&mut state.0, Stage::InUse), state.1);
        drop(state);
        let session = match former {
            Stage::Idle(session) => session,
            _ => {
                let cluster = super::join(Settings::read()).expect("rank 0 does not serve");
                super::leave_at_exit();
                Session { cluster: cluster.into(), callables: HashMap::new(), has_warned: false }
            }
        };
        if let Err(why) = session.cluster.broadcast(Command::Enter(number), &[]) {
            warn(format_args!("from now on all tasks stay on the root: {why}"));
            lock(&STATE).0 = Stage::Stopped;
            return None;
        }
        let (modules, routes, context) = Default::default();
        let (session, _runtime) = (Some(session), started_runtime());
        Some(Box::new(Self { session, _runtime, modules, routes, context }))
    }

    /// How to send a task of `work` with `context` to other ranks; `None` if it has to stay on the
    /// root.
    ///
    /// # Safety
    /// The arguments are those of a task.
    pub(crate) unsafe fn route(
        &mut self,
        work: *const c_void,
        context: *mut c_void,
    ) -> Option<Arc<Route>> {
        let Session { cluster, callables, has_warned } = self.session.as_mut()?;
        let mut share = || {
            // SAFETY: by the contract.
            let Some(bytes) = (unsafe { context::serialize(context) }) else { return false };
            let told = cluster.broadcast(Command::SetContext, &bytes);
            if let Err(why) = &told
                && !std::mem::replace(has_warned, true)
            {
                warn(format_args!("tasks with a context stay on the root: {why}"));
            }
            told.is_ok()
        };
        if !context.is_null()
            && *self.context.get_or_insert_with(|| (context, share())) != (context, true)
        {
            return None;
        }
        let make = || {
            let name = self.modules.get_or_insert_with(Modules::open).name_of(work)?;
            if !callables.contains_key(&name) && callables.len() < MAX_CALLABLES / 2 {
                let callable = cluster.name(&name[..name.floor_char_boundary(MAX_NAME_BYTES)]);
                callables.insert(name.clone(), callable);
            }
            let callable = callables.get(&name).copied().unwrap_or(cluster.work);
            let stays_on_root = AtomicBool::new(false);
            Some(Arc::new(Route { cluster: cluster.clone(), name, callable, stays_on_root }))
        };
        let route = self.routes.entry(work.addr()).or_insert_with(make);
        route.as_ref().filter(|route| !route.stays_on_root.load(Relaxed)).cloned()
    }
}

/// Ends the call on the other ranks. Its tasks have ended by now.
impl Drop for DistributedCall {
    fn drop(&mut self) {
        let session = self.session.take().expect("it is dropped once");
        names::forget_registered();
        loop {
            let calls = lock(&STATE).1;
            // No rank refuses this command.
            let _ = session.cluster.broadcast(Command::Leave(calls), &[]);
            if let mut state = lock(&STATE)
                && state.1 == calls
            {
                return state.0 = Stage::Idle(session);
            }
        }
    }
}

/// Stops the other ranks, unless a call is using them.
pub(super) fn stop_ranks() {
    let mut state = lock(&STATE);
    if matches!(state.0, Stage::Idle(_)) {
        state.0 = Stage::Stopped;
    }
}
