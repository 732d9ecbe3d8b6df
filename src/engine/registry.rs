//! The functions that tasks can call, and the names that messages give to tasks.

use std::ffi::{CStr, c_void};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};

use super::executors::Executors;
use super::lifecycle::{Lifecycle, Stage};
use crate::builtin::Builtin;
use crate::call::{Call, Function};
use crate::error::{ensure, error};
use crate::exec::process::Symbol;
use crate::graph::{AppendVec, Fault, Kind, Label};
use crate::limits::{MAX_CALLABLES, MAX_NAME_BYTES};
use crate::{Error, Result};

/// Names a registered function.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct CallableId(pub i32);

pub(crate) struct Callable {
    pub(super) function: Function,
    pub(super) name: String,
    /// Where it was loaded from, if it was registered by name.
    pub(super) symbol: Option<Symbol>,
    /// Whether the children can run it. Set by `init`.
    pub(super) is_inherited: AtomicBool,
    /// Whether its thread runs no pinned task while it is blocked in a wait for its nested ones.
    pub(super) keeps_thread: bool,
    /// What the hosts call it: its own id, unless it is a late name for an earlier one.
    pub(super) known_as: AtomicU32,
    /// What `function.user` points to, for a closure.
    _owner: Option<Arc<dyn Send + Sync>>,
}

impl Callable {
    /// One of the engine's own, which every child has too.
    pub(super) fn builtin<F>(builtin: Builtin, closure: F) -> Self
    where
        F: Fn(&Call) -> std::result::Result<(), String> + Send + Sync + 'static,
    {
        let closure = Arc::new(closure);
        Self {
            function: Function::of(&*closure),
            name: builtin.name().into(),
            symbol: None,
            is_inherited: AtomicBool::new(true),
            // It has the chip to itself, and its kernels are not pinned.
            keeps_thread: builtin == Builtin::Job,
            known_as: AtomicU32::new(0),
            _owner: Some(closure),
        }
    }
}

pub(crate) struct Registry {
    pub(super) life: Arc<Lifecycle>,
    pub(super) executors: Arc<Executors>,
    pub(super) callables: AppendVec<Callable>,
    /// How many of them the children know.
    pub(super) inherited: AtomicUsize,
    /// In the order of [`Builtin::ALL`].
    builtins: [Callable; Builtin::ALL.len()],
}

impl Registry {
    /// `builtin` makes each of the engine's own callables.
    pub(super) fn new(
        life: Arc<Lifecycle>,
        executors: Arc<Executors>,
        builtin: impl Fn(Builtin) -> Callable,
    ) -> Self {
        let (callables, inherited) = (AppendVec::new(MAX_CALLABLES, "callables"), 0.into());
        Self { life, executors, callables, inherited, builtins: Builtin::ALL.map(builtin) }
    }

    /// Makes a closure callable by tasks. An error or a panic is the task's failure.
    pub fn register<F>(&self, name: &str, closure: F) -> Result<CallableId>
    where
        F: Fn(&Call) -> std::result::Result<(), String> + Send + Sync + 'static,
    {
        let closure = Arc::new(closure);
        self.add_callable(name, Function::of(&*closure), None, Some(closure))
    }

    /// Makes a C function callable by tasks.
    ///
    /// # Safety
    /// Any thread may call `entry`, with `user`, until the worker has been dropped.
    pub unsafe fn register_raw(
        &self,
        name: &str,
        entry: unsafe extern "C" fn(*const Call) -> i32,
        user: *mut c_void,
    ) -> Result<CallableId> {
        self.add_callable(name, Function { entry, user }, None, None)
    }

    /// Makes the function that `library` exports as `name` callable by tasks.
    ///
    /// # Safety
    /// The library may be loaded, and the symbol is a [`TaskFn`](crate::TaskFn).
    pub unsafe fn register_symbol(&self, library: &Path, name: &CStr) -> Result<CallableId> {
        self.life.check_usable()?;
        let symbol = Symbol::absolute(library, name);
        self.add_callable(&name.to_string_lossy(), symbol.load()?, Some(symbol), None)
    }

    pub(super) fn add_callable(
        &self,
        name: &str,
        function: Function,
        symbol: Option<Symbol>,
        _owner: Option<Arc<dyn Send + Sync>>,
    ) -> Result<CallableId> {
        self.life.check_usable()?;
        ensure!(
            name.len() <= MAX_NAME_BYTES,
            "`name` has {} bytes; the limit is {MAX_NAME_BYTES}",
            name.len()
        );
        let mut id = 0;
        self.callables.push(|index| {
            id = index as i32;
            Callable {
                function,
                name: name.into(),
                symbol,
                is_inherited: AtomicBool::new(false),
                keeps_thread: false,
                known_as: AtomicU32::new(index as u32),
                _owner,
            }
        })?;
        self.alias_if_inherited(CallableId(id))?;
        Ok(CallableId(id))
    }

    /// The children can run a late callable that only gives a new name to one that they have.
    fn alias_if_inherited(&self, id: CallableId) -> Result<()> {
        let new = self.callable(id)?;
        let key = |callable: &Callable| (callable.function.entry as usize, callable.function.user);
        let mut inherited = self.callables.iter().take(self.inherited.load(Relaxed));
        let first =
            inherited.position(|old| key(old) == key(new) && old.is_inherited.load(Relaxed));
        if let Some(first) = first.filter(|_| self.life.is(Stage::Running)) {
            self.executors.pools.iter().for_each(|pool| pool.alias(id.0 as u32, first as u32));
            new.known_as.store(first as u32, Relaxed);
            new.is_inherited.store(true, Relaxed);
        }
        Ok(())
    }

    /// The callable of a node: a registered one, or one of the engine's own.
    #[inline]
    pub(super) fn callable_of_node(&self, id: u32) -> Option<&Callable> {
        self.callables.get(id as usize).or_else(|| {
            std::hint::cold_path();
            Builtin::of(id).map(|builtin| &self.builtins[builtin as usize])
        })
    }

    #[inline]
    pub(super) fn callable(&self, id: CallableId) -> Result<&Callable> {
        let callable = self.callables.get(id.0 as usize);
        callable.ok_or_else(|| error!(InvalidArgument, "callable id {} was never registered", id.0))
    }

    #[cold]
    pub(super) fn not_inherited(&self, id: CallableId, name: &str) -> Error {
        match (id.0 as usize) < self.inherited.load(Relaxed) {
            true => error!(
                InvalidArgument,
                "callable {name:?} cannot run in a spawned child: no shared library exports its function"
            ),
            false if self.executors.hosts.is_some() => error!(
                InvalidArgument,
                "callable {name:?} was registered after init, so the hosts do not have it"
            ),
            false => error!(
                InvalidArgument,
                "callable {name:?} was registered after init, so it can serve thread tasks only"
            ),
        }
    }

    /// The id by which the hosts know `callable`.
    pub(crate) fn known_as(&self, callable: u32) -> u32 {
        self.callables.get(callable as usize).map_or(callable, |it| it.known_as.load(Relaxed))
    }

    pub(super) fn name(&self, Label { id, kind, callable }: Label) -> String {
        match (kind, self.callable_of_node(callable)) {
            (_, Some(callable)) => format!("task {id} '{}'", callable.name),
            (Kind::Launch, _) => format!("graph launch {id}"),
            (Kind::Free, _) => format!("buffer release {id}"),
            _ => format!("event {id}"),
        }
    }

    /// What a wait for the node reports.
    pub(super) fn describe(&self, label: Label, fault: &Fault) -> Error {
        Error::new(fault.kind(), format!("{} {fault}", self.name(label)))
    }
}
