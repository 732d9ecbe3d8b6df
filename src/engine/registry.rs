//! The functions that tasks can call, and the names that messages give to tasks.

use std::ffi::{CStr, c_void};
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicUsize};
use std::sync::{Arc, OnceLock};

use super::call_sites::CallSites;
use super::executors::Executors;
use super::hosts::Note;
use super::lifecycle::{Lifecycle, Stage};
use crate::builtin::Builtin;
use crate::call::{Call, Function};
use crate::error::{ensure, error};
use crate::exec::process::Symbol;
use crate::graph::{AppendVec, Fault, Kind, Label, Spec};
use crate::limits::{MAX_CALLABLES, MAX_NAME_BYTES};
use crate::os::LoadedCode;
use crate::os::library::is_named;
use crate::sync::Mutex;
use crate::trace::Names;
use crate::{Error, Result};

/// The id of the first plug-in of a worker with hosts. A host numbers the callables that its own tasks
/// register from where the inherited ones end, so an id that all hosts agree on has to lie elsewhere.
const FIRST_SHARED_PLUGIN: u32 = 1 << 30;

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
    /// See [`Callable::is_kernel`].
    is_kernel: OnceLock<bool>,
    /// What `function.user` points to, for a closure.
    _owner: Option<Arc<dyn Send + Sync>>,
}

impl Callable {
    fn new(id: u32, name: &str, function: Function, _owner: Option<Arc<dyn Send + Sync>>) -> Self {
        let (name, is_inherited, known_as) = (name.into(), false.into(), id.into());
        Self {
            function,
            name,
            symbol: None,
            is_inherited,
            keeps_thread: false,
            known_as,
            is_kernel: OnceLock::new(),
            _owner,
        }
    }

    fn of_closure<F>(id: u32, name: &str, closure: F) -> Self
    where
        F: Fn(&Call) -> std::result::Result<(), String> + Send + Sync + 'static,
    {
        let closure = Arc::new(closure);
        Self::new(id, name, Function::of(&*closure), Some(closure))
    }

    /// One of the engine's own, which every child has too.
    pub(super) fn builtin<F>(builtin: Builtin, closure: F) -> Self
    where
        F: Fn(&Call) -> std::result::Result<(), String> + Send + Sync + 'static,
    {
        Self {
            is_inherited: true.into(),
            // It has the chip to itself, and its kernels are not pinned.
            keeps_thread: builtin == Builtin::Job,
            ..Self::of_closure(builtin.id(), builtin.name(), closure)
        }
    }

    /// Whether it is the function of the device layer's kernel tasks. A program may have an address of
    /// its own for that, which only the name gives away.
    pub(super) fn is_kernel(&self) -> bool {
        let entry = self.function.entry as *const c_void;
        #[cfg(feature = "capi")]
        if entry == abi::dist_kernel_task_run as *const c_void {
            return true;
        }
        *self.is_kernel.get_or_init(|| is_named(entry, c"dist_kernel_task_run"))
    }
}

pub(crate) struct Registry {
    pub(super) life: Arc<Lifecycle>,
    pub(super) executors: Arc<Executors>,
    pub(super) callables: AppendVec<Callable>,
    /// The plug-ins of the topmost worker, if that has hosts. All its workers have the same.
    shared_plugins: AppendVec<Callable>,
    is_topmost: bool,
    /// How many of `callables` the children were started with.
    pub(super) inherited: AtomicUsize,
    /// How many of `callables` it has taken over from the worker above.
    pub(super) from_above: AtomicUsize,
    /// The code that forked children have. Set by `init`.
    pub(super) code_at_init: Mutex<Option<LoadedCode>>,
    pub(super) sites: CallSites,
    /// In the order of [`Builtin::ALL`].
    builtins: [Callable; Builtin::ALL.len()],
}

impl Registry {
    /// `builtin` makes each of the engine's own callables.
    pub(super) fn new(
        life: Arc<Lifecycle>,
        executors: Arc<Executors>,
        is_topmost: bool,
        builtin: impl Fn(Builtin) -> Callable,
    ) -> Self {
        let (callables, inherited) = (AppendVec::new(MAX_CALLABLES, "callables"), 0.into());
        let shared_plugins = AppendVec::new(MAX_CALLABLES, "plug-ins");
        let (code_at_init, builtins) = (Mutex::default(), Builtin::ALL.map(builtin));
        Self {
            life,
            executors,
            callables,
            shared_plugins,
            is_topmost,
            inherited,
            from_above: 0.into(),
            code_at_init,
            sites: CallSites::default(),
            builtins,
        }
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
        let function = symbol.load()?;
        let has_started = || !self.life.is(Stage::Created);
        if self.executors.hosts.is_some() && has_started() {
            self.life.check_running()?;
            if self.is_topmost {
                return self.add_shared_plugin(symbol, Ok(function));
            }
        }
        let id = self.add_callable(&symbol.name(), function, Some(symbol.clone()), None)?;
        let callable = self.callable(id)?;
        if has_started() && self.executors.hosts.is_none() && !callable.is_inherited.load(Relaxed) {
            self.executors.control.add_plugin(id.0 as u32, &symbol)?;
            callable.is_inherited.store(true, Relaxed);
        }
        Ok(id)
    }

    /// Adds the next plug-in of the topmost worker, here and below. If this process could not load
    /// its `function`, its thread tasks fail with that error.
    pub(crate) fn add_shared_plugin(
        &self,
        symbol: Symbol,
        function: Result<Function>,
    ) -> Result<CallableId> {
        let mut added = Ok(CallableId::default());
        self.shared_plugins.push(|index| {
            let id = FIRST_SHARED_PLUGIN + index as u32;
            // In here, so that the hosts hear of the plug-ins in the order of their ids.
            self.executors.hosts.iter().for_each(|hosts| hosts.tell(Note::Plugin(symbol.clone())));
            added = self.executors.control.add_plugin(id, &symbol).map(|()| CallableId(id as i32));
            let callable = match function {
                Ok(function) => Callable::new(id, &symbol.name(), function, None),
                Err(why) => Callable::of_closure(id, &symbol.name(), move |_| Err(why.to_string())),
            };
            Callable { is_inherited: true.into(), ..callable }
        })?;
        added
    }

    /// Refuses code that was loaded after `init`, since forked children do not have it.
    pub(crate) fn check_inherited_code(&self, address: usize) -> Result<()> {
        self.life.check_usable()?;
        ensure!(
            self.code_at_init.lock().as_mut().is_none_or(|code| code.has(address)),
            "the function's code was loaded after init, so forked children do not have it: export it \
             from its library, and register it by its symbol"
        );
        Ok(())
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
            Callable { symbol, ..Callable::new(index as u32, name, function, _owner) }
        })?;
        self.alias_if_inherited(CallableId(id))?;
        Ok(CallableId(id))
    }

    /// The children can run a late callable that only gives a new name to one that they have.
    fn alias_if_inherited(&self, id: CallableId) -> Result<()> {
        let new = self.callable(id)?;
        let key = |callable: &Callable| (callable.function.entry as usize, callable.function.user);
        let inherited = self.callables.iter().take(self.inherited.load(Relaxed));
        let mut known = inherited.chain(self.shared_plugins.iter());
        let first = known.find(|old| key(old) == key(new) && old.is_inherited.load(Relaxed));
        first.map_or(Ok(()), |first| self.alias(id, first))
    }

    /// Lets the children and hosts run `id` as `original`, if they have that.
    pub(super) fn alias(&self, id: CallableId, original: &Callable) -> Result<()> {
        if self.life.is(Stage::Running) && original.is_inherited.load(Relaxed) {
            let (new, first) = (self.callable(id)?, original.known_as.load(Relaxed));
            self.executors.pools.iter().for_each(|pool| pool.alias(id.0 as u32, first));
            new.known_as.store(first, Relaxed);
            new.is_inherited.store(true, Relaxed);
        }
        Ok(())
    }

    #[inline(never)]
    fn shared_plugin(&self, id: u32) -> Option<&Callable> {
        self.shared_plugins.get(id.checked_sub(FIRST_SHARED_PLUGIN)? as usize)
    }

    /// The names of all that has been registered.
    pub(super) fn names(&self) -> Names {
        let plugins = (FIRST_SHARED_PLUGIN..).zip(self.shared_plugins.iter());
        let all = (0..).zip(self.callables.iter()).chain(plugins);
        all.map(|(id, callable)| (id, callable.name.clone())).collect()
    }

    /// The names of what this worker's own tasks have registered, which the worker above lacks.
    pub(crate) fn local_names(&self) -> Names {
        let local = (0..).zip(self.callables.iter()).skip(self.from_above.load(Relaxed));
        local.map(|(id, callable)| (id, callable.name.clone())).collect()
    }

    /// The callable of a node: a registered one, or one of the engine's own.
    #[inline]
    pub(super) fn callable_of_node(&self, id: u32) -> Option<&Callable> {
        self.callables.get(id as usize).or_else(|| {
            std::hint::cold_path();
            self.shared_plugin(id).or_else(|| Some(&self.builtins[Builtin::of(id)? as usize]))
        })
    }

    #[inline]
    pub(super) fn callable(&self, id: CallableId) -> Result<&Callable> {
        let callable =
            self.callables.get(id.0 as usize).or_else(|| self.shared_plugin(id.0 as u32));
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
            (Kind::Launch, _) if callable == Spec::NO_CALLABLE => format!("graph launch {id}"),
            (Kind::Launch, _) => format!("subgraph {id}"),
            (_, Some(callable)) => format!("task {id} '{}'", callable.name),
            (Kind::Free, _) => format!("buffer release {id}"),
            _ => format!("event {id}"),
        }
    }

    /// What a wait for the node reports.
    pub(super) fn describe(&self, label: Label, fault: &Fault) -> Error {
        Error::thrown(fault.kind(), format!("{} {fault}", self.name(label)), fault.exception())
    }
}
