//! Arena buffers in the graph: allocations that wait, frees that follow their users, and scopes.

use std::ptr::{self, NonNull};
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::{FxHashMap, FxHashSet};
use smallvec::SmallVec;

use super::Engine;
use super::completion_batch::CompletionBatch;
use super::frame::{Context, Running, thread_key};
use super::goal::Goal;
use super::task::{Args, NO_CALLABLE, Task, span};
use crate::call::{Access, Arg};
use crate::clock::NEVER;
use crate::error::{ensure, error};
use crate::exec::threads::Topic;
use crate::graph::tile::Tile;
use crate::graph::{Kind, Node, Options, Spec};
use crate::limits::MAX_SCOPE_DEPTH;
use crate::memory::{Buffer, Owner};
use crate::{Result, log};

/// The open scopes of the threads that have any, innermost last.
pub(super) type Scopes = FxHashMap<u64, Vec<Vec<Buffer>>>;
pub(super) type Buffers = SmallVec<[Buffer; 4]>;

/// The next release of arena memory, or the next wait that could keep one from coming.
struct Release<'a> {
    engine: &'a Engine,
    seen: (u64, u64),
}

impl<'a> Release<'a> {
    fn new(engine: &'a Engine) -> Self {
        Self { engine, seen: (engine.arena.releases(), engine.wait_graph.version()) }
    }
}

impl Goal for Release<'_> {
    fn is_reached(&mut self) -> bool {
        Self::new(self.engine).seen != self.seen
    }

    fn topic(&self) -> Topic {
        Topic::Memory
    }

    fn includes(&self, node: &Node) -> bool {
        node.kind() == Kind::Free
    }
}

impl Engine {
    /// Allocates zeroed memory that every child shares. If unfinished tasks will release the room,
    /// it waits for them.
    pub fn alloc(&self, bytes: usize) -> Result<NonNull<u8>> {
        self.check_usable()?;
        let address = self.allocate(bytes)?.address;
        Ok(NonNull::new(ptr::with_exposed_provenance_mut(address)).expect("the arena is not at 0"))
    }

    pub(super) fn allocate(&self, bytes: usize) -> Result<Buffer> {
        if let Some(buffer) = self.arena.try_alloc(bytes) {
            return Ok(buffer);
        }
        let context = self.context();
        let _waiting = context.task().map(|running| self.wait_for_memory_in(running));
        loop {
            let mut release = Release::new(self);
            if let Some(buffer) = self.arena.try_alloc(bytes) {
                return Ok(buffer);
            }
            // Under the root lock every freed buffer has its node.
            let mut root = self.root.lock();
            root.domain.link_all(&self.table);
            // A task cannot count on memory that is released only after it, or after another task
            // that is waiting for memory too.
            let stuck = context.task().map(|_| self.held_up_by_allocations()).unwrap_or_default();
            let will_fit = self.arena.will_fit(bytes, |node| !stuck.contains_key(&node));
            drop(root);
            if !will_fit || matches!(context, Context::Callback(_)) {
                return Err(self.arena.out_of_memory(bytes));
            }
            self.block(context, &mut release, NEVER, context.task().is_some())?;
        }
    }

    /// Allocates the buffers that `task` asks for and runs `submit`. If either fails, the task and
    /// the arena are left as they were.
    pub(super) fn with_new_buffers<R>(
        &self,
        task: &mut Task<'_>,
        submit: impl FnOnce(&mut Task<'_>) -> Result<R>,
    ) -> Result<(R, Buffers)> {
        let mut buffers = Buffers::new();
        let allocated = match &mut task.args {
            Args::Shared(_) => Ok(()),
            Args::Mutable(args) => {
                args.iter_mut().filter(|arg| arg.asks_for_buffer()).try_for_each(|arg| {
                    buffers.push(self.allocate(span(arg).expect("it was checked"))?);
                    arg.ptr = ptr::with_exposed_provenance_mut(buffers[buffers.len() - 1].address);
                    Ok(())
                })
            }
        };
        let error = match allocated.and_then(|()| submit(task)) {
            Ok(result) => return Ok((result, buffers)),
            Err(error) => error,
        };
        if let Args::Mutable(args) = &mut task.args {
            let new: FxHashSet<_> = buffers.iter().map(|buffer| buffer.address).collect();
            let is_new = |arg: &&mut Arg| new.contains(&arg.ptr.addr());
            args.iter_mut().filter(is_new).for_each(|arg| arg.ptr = ptr::null_mut());
        }
        self.free_scope(None, buffers);
        Err(error)
    }

    /// Gives back a buffer. Its memory is released after the tasks that use it.
    pub fn free(&self, buffer: *mut u8) -> Result<()> {
        self.check_usable()?;
        if buffer.is_null() {
            return Ok(());
        }
        self.let_go(self.context().task(), Owner::User(buffer.addr()))
    }

    pub(super) fn free_scope(
        &self,
        running: Option<&Running<'_>>,
        buffers: impl IntoIterator<Item = Buffer>,
    ) {
        for buffer in buffers {
            self.let_go(running, Owner::Scope(buffer))
                .unwrap_or_else(|error| log::error!("a buffer is lost: {error}"));
        }
    }

    /// If `owner` was the buffer's last, releases it now or adds a node that will. That node takes
    /// no notice of the window, and is a root even in a task, which may be one of the users.
    pub(super) fn let_go(&self, running: Option<&Running<'_>>, owner: Owner) -> Result<()> {
        let (table, failures) = (&self.table, &*self.failures);
        let mut root = self.root.lock();
        let Some(buffer) = self.arena.drop_owner(owner)? else { return Ok(()) };
        let mut users = SmallVec::<[u64; 8]>::new();
        root.domain.retire_bytes(table, buffer, |user| users.push(user));
        if let Some(running) = running
            && let Some(nested) = &mut *running.domain.borrow_mut()
        {
            nested.retire_bytes(table, buffer, |user| users.push(user));
        }
        if users.is_empty() && !self.has_copies() {
            drop(root);
            self.release_buffer(buffer);
            return Ok(());
        }
        let domain = &mut root.domain;
        let mut vacant = domain.prepare(table, failures, &[], |_, _| Ok(()))?;
        let arg =
            Arg::new(ptr::with_exposed_provenance_mut(buffer.start), buffer.bytes, Access::Out);
        vacant.fill(
            Spec { callable: NO_CALLABLE, kind: Kind::Free, traits: 0 },
            &Options::NONE,
            &[arg],
            &[],
            None,
        );
        users.into_iter().for_each(|user| domain.depend_on(user, false));
        self.arena.release_later(buffer.start, vacant.id());
        self.uncounted.fetch_add(1, Relaxed);
        let hold = domain.publish(table, failures, vacant, None);
        drop(root);
        let mut batch = CompletionBatch::new(self, running.map(|running| running.thread_cx));
        batch.advance(hold);
        batch.finish();
        Ok(())
    }

    pub(super) fn release_buffer(&self, buffer: Tile) {
        self.arena.release(buffer);
        self.waiters.wake(Topic::Memory);
    }

    /// Runs `change` on the open scopes of this task or thread.
    fn with_scopes<R>(
        &self,
        context: Context<'_>,
        change: impl FnOnce(&mut Vec<Vec<Buffer>>) -> R,
    ) -> R {
        if let Some(running) = context.task() {
            return change(&mut running.scopes.borrow_mut());
        }
        let (mut all, key) = (self.scopes.lock(), thread_key());
        let mut scopes = all.remove(&key).unwrap_or_default();
        let result = change(&mut scopes);
        if !scopes.is_empty() {
            all.insert(key, scopes);
        }
        result
    }

    pub(super) fn adopt_into_scope(&self, context: Context<'_>, buffers: &[Buffer]) {
        // What a callback submits has nothing to do with the scopes of the thread it happens to be on.
        if !buffers.is_empty() && !matches!(context, Context::Callback(_)) {
            self.with_scopes(context, |scopes| {
                scopes.last_mut().map(|scope| scope.extend_from_slice(buffers))
            });
        }
    }

    /// Opens a scope on this thread, which the new buffers of its tasks then belong to.
    pub fn scope_begin(&self) -> Result<()> {
        self.check_usable()?;
        self.with_scopes(self.scope_context()?, |scopes| {
            ensure!(
                scopes.len() < MAX_SCOPE_DEPTH,
                "scopes are nested too deep; the limit is {MAX_SCOPE_DEPTH}"
            );
            scopes.push(Vec::new());
            Ok(())
        })
    }

    /// Ends this thread's innermost scope and frees its buffers.
    pub fn scope_end(&self) -> Result<()> {
        self.check_usable()?;
        let context = self.scope_context()?;
        let scope = self.with_scopes(context, Vec::pop);
        self.free_scope(
            context.task(),
            scope.ok_or_else(|| error!(InvalidArgument, "this thread has no open scope"))?,
        );
        Ok(())
    }

    fn scope_context(&self) -> Result<Context<'_>> {
        let context = self.context();
        ensure!(!matches!(context, Context::Callback(_)), "a completion callback has no scopes");
        Ok(context)
    }
}
