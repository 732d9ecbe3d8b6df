//! The description of a process tree: its children, their callables and their shared memory.

use std::ffi::{OsString, c_void};
use std::ops::Range;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use super::{ControlRegion, Symbol};
use crate::call::{Function, Place};
use crate::chip::Recipe;
use crate::os::Region;
use crate::spin::SpinBudget;

/// A callable. A spawned child knows it only by `symbol`.
#[derive(Clone)]
pub(crate) struct CallableEntry {
    pub(crate) function: Function,
    pub(crate) symbol: Option<Symbol>,
}

/// Functions that run around every fork, those of the fork server (the template process) included,
/// so that an interpreter can keep its state sound. Spawn mode does not use them.
#[derive(Clone, Copy, Debug, Default)]
pub struct ForkHooks {
    /// Runs before the fork.
    pub before: Option<unsafe extern "C" fn(*mut c_void)>,
    /// Runs after it in the process that forked, even if the fork failed.
    pub parent: Option<unsafe extern "C" fn(*mut c_void)>,
    /// Runs in the new process.
    pub child: Option<unsafe extern "C" fn(*mut c_void)>,
    /// The argument of all three.
    pub user: *mut c_void,
}

// SAFETY: whoever sets the hooks promises that any thread may call them with `user`.
unsafe impl Send for ForkHooks {}
// SAFETY: as above.
unsafe impl Sync for ForkHooks {}

impl ForkHooks {
    /// Calls `hook`, which is one of the three.
    pub(super) fn run(&self, hook: Option<unsafe extern "C" fn(*mut c_void)>) {
        if let Some(hook) = hook {
            // SAFETY: whoever set the hook vouched for it.
            unsafe { hook(self.user) }
        }
    }
}

/// How the fork server is started.
#[derive(Clone, Debug)]
pub(crate) enum Start {
    Fork(ForkHooks),
    /// With no `program`, `distworker-child` is looked for.
    Spawn {
        program: Option<PathBuf>,
        arguments: Vec<OsString>,
    },
}

/// One child.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ChildSpec {
    pub(crate) place: Place,
    /// Empty to inherit the affinity.
    pub(crate) cpus: Vec<u32>,
}

/// What `ProcessTree::launch` is given.
pub(crate) struct Plan<'a> {
    pub(crate) start: Start,
    /// Child `i` uses mailbox `i`.
    pub(crate) children: Vec<ChildSpec>,
    /// By id.
    pub(crate) callables: Vec<CallableEntry>,
    /// Callables that each child runs, with no arguments, before its first task and after its last.
    pub(crate) start_hook: Option<u32>,
    pub(crate) stop_hook: Option<u32>,
    pub(crate) control: &'a ControlRegion,
    pub(crate) arena: &'a Region,
    pub(crate) staging: &'a Region,
    pub(crate) spin_budget: SpinBudget,
    pub(crate) check_writes: bool,
    /// For the children that are chips.
    pub(crate) chip: Option<Recipe>,
}

/// The callables of a child, by id.
#[derive(Serialize, Deserialize)]
pub(super) enum Callables {
    Named(Vec<Option<Symbol>>),
    #[serde(skip)]
    Inherited(Vec<Function>),
}

/// The fork server's own copy of a [`Plan`], with addresses in place of regions. A spawned fork
/// server gets it in the *manifest*.
#[derive(Serialize, Deserialize)]
pub(super) struct ServerConfig {
    #[serde(skip)]
    pub(super) hooks: ForkHooks,
    pub(super) children: Vec<ChildSpec>,
    pub(super) callables: Callables,
    pub(super) start_hook: Option<u32>,
    pub(super) stop_hook: Option<u32>,
    pub(super) control: Range<usize>,
    pub(super) arena: Range<usize>,
    pub(super) staging: Range<usize>,
    pub(super) spin_budget: SpinBudget,
    pub(super) check_writes: bool,
    pub(super) chip: Option<Recipe>,
}

impl ServerConfig {
    pub(super) fn of(plan: &Plan<'_>) -> Self {
        let entries = plan.callables.iter();
        let (hooks, callables) = match plan.start {
            Start::Fork(hooks) => {
                (hooks, Callables::Inherited(entries.map(|entry| entry.function).collect()))
            }
            Start::Spawn { .. } => {
                let symbols = entries.map(|entry| entry.symbol.clone());
                (ForkHooks::default(), Callables::Named(symbols.collect()))
            }
        };
        Self {
            hooks,
            children: plan.children.clone(),
            callables,
            start_hook: plan.start_hook,
            stop_hook: plan.stop_hook,
            control: plan.control.region().addresses(),
            arena: plan.arena.addresses(),
            staging: plan.staging.addresses(),
            spin_budget: plan.spin_budget,
            check_writes: plan.check_writes,
            chip: plan.chip.clone(),
        }
    }
}
