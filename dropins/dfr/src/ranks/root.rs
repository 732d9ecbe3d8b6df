//! The root's side of a circuit call. One call at a time is a [`Tour`], which uses the other ranks.
//! Those that overlap it stay on the root, but are counted, so that the ranks keep in step.

use std::collections::HashMap;
use std::ffi::c_void;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use sys::limits::{MAX_CALLABLES, MAX_NAME_BYTES};

use super::cluster::Cluster;
use super::context;
use super::names::{self, Modules};
use super::serve::Order;
use crate::report::warn;
use crate::runtime::{self, Runtime, lock};
use crate::settings::Settings;

/// What outlives a tour.
struct Company {
    cluster: Arc<Cluster>,
    callables: HashMap<String, i32>,
    has_warned: bool,
}

enum Stage {
    Unstarted,
    Resting(Company),
    Touring,
    Over,
}

/// With the number of calls so far.
static STATE: Mutex<(Stage, u64)> = Mutex::new((Stage::Unstarted, 0));

/// How the other ranks know a work function.
pub(crate) struct Route {
    pub(super) cluster: Arc<Cluster>,
    pub(super) name: String,
    pub(super) callable: i32,
    /// Whether a rank has not found the function. Its tasks then stay on the root.
    pub(super) is_closed: AtomicBool,
}

pub(crate) struct Tour {
    /// `None` only while it is dropped.
    company: Option<Company>,
    /// It stays until the callbacks of the shipments have returned.
    _runtime: Arc<Runtime>,
    modules: Option<Modules>,
    /// By address.
    routes: FxHashMap<usize, Option<Arc<Route>>>,
    /// The first that a task has had, and whether the ranks have it.
    context: Option<(*mut c_void, bool)>,
}

impl Tour {
    /// Counts a call, and waits until the other ranks have come to it.
    pub(crate) fn begin() -> Option<Box<Self>> {
        let mut state = lock(&STATE);
        state.1 += 1;
        if matches!(state.0, Stage::Touring | Stage::Over) {
            return None;
        }
        let (former, number) = (std::mem::replace(&mut state.0, Stage::Touring), state.1);
        drop(state);
        let company = match former {
            Stage::Resting(company) => company,
            _ => {
                let cluster = Cluster::join(Settings::read()).expect("rank 0 does not serve");
                super::leave_at_exit();
                Company { cluster: cluster.into(), callables: HashMap::new(), has_warned: false }
            }
        };
        if let Err(why) = company.cluster.tell_all(Order::Enter(number), &[]) {
            warn(format_args!("from now on all tasks stay on the root: {why}"));
            lock(&STATE).0 = Stage::Over;
            return None;
        }
        let (modules, routes, context) = Default::default();
        let (company, _runtime) = (Some(company), runtime::started());
        Some(Box::new(Self { company, _runtime, modules, routes, context }))
    }

    /// `None` if such a task has to stay on the root.
    ///
    /// # Safety
    /// The arguments are those of a task.
    pub(crate) unsafe fn route(
        &mut self,
        work: *const c_void,
        context: *mut c_void,
    ) -> Option<Arc<Route>> {
        let Company { cluster, callables, has_warned } = self.company.as_mut()?;
        let mut share = || {
            // SAFETY: by the contract.
            let Some(bytes) = (unsafe { context::serialize(context) }) else { return false };
            let told = cluster.tell_all(Order::Adopt, &bytes);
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
            let is_closed = AtomicBool::new(false);
            Some(Arc::new(Route { cluster: cluster.clone(), name, callable, is_closed }))
        };
        let route = self.routes.entry(work.addr()).or_insert_with(make);
        route.as_ref().filter(|route| !route.is_closed.load(Relaxed)).cloned()
    }
}

/// Its tasks have ended.
impl Drop for Tour {
    fn drop(&mut self) {
        let company = self.company.take().expect("it is dropped once");
        names::forget_registered();
        loop {
            let calls = lock(&STATE).1;
            // No rank refuses this order.
            let _ = company.cluster.tell_all(Order::Leave(calls), &[]);
            if let mut state = lock(&STATE)
                && state.1 == calls
            {
                return state.0 = Stage::Resting(company);
            }
        }
    }
}

/// Sends the other ranks away, unless they are in use.
pub(super) fn dismiss() {
    let mut state = lock(&STATE);
    if matches!(state.0, Stage::Resting(_)) {
        state.0 = Stage::Over;
    }
}
