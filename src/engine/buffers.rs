//! Arena buffers in the graph: frees that follow their users, and scopes.

use std::ptr::{self};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::completion::{Completion, CompletionBatch};
use super::context::{Context, Running, thread_key};
use super::executors::Executors;
use super::lifecycle::Lifecycle;
use super::task_graph::TaskGraph;
use crate::call::{Access, Arg};
use crate::error::{ensure, error};
use crate::graph::{Kind, Options, Spec};
use crate::limits::MAX_SCOPE_DEPTH;
use crate::memory::{Arena, Buffer, Owner, Results};
use crate::sync::Mutex;
use crate::{Result, log};

pub(crate) struct Buffers {
    pub(super) life: Arc<Lifecycle>,
    pub(super) graph: Arc<TaskGraph>,
    pub(super) executors: Arc<Executors>,
    pub(super) completion: Arc<Completion>,
    pub(super) arena: Arc<Arena>,
    pub(super) results: Arc<Results>,
    /// The open scopes of the threads that have any, innermost last.
    pub(super) scopes: Mutex<FxHashMap<u64, Vec<Vec<Buffer>>>>,
}

impl Buffers {
    /// Gives back a buffer. Its memory is released after the tasks that use it.
    pub fn free(&self, buffer: *mut u8) -> Result<()> {
        self.life.check_usable()?;
        if buffer.is_null() {
            return Ok(());
        }
        self.let_go(self.life.context().task(), Owner::User(buffer.addr()))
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
        let (table, failures) = (&self.graph.table, &*self.graph.failures);
        let mut root = self.graph.root.lock();
        let Some(buffer) = self.arena.drop_owner(owner)? else { return Ok(()) };
        let mut users = SmallVec::<[u64; 8]>::new();
        root.domain.retire_bytes(table, buffer, |user| users.push(user));
        if let Some(running) = running
            && let Some(nested) = &mut *running.domain.borrow_mut()
        {
            nested.retire_bytes(table, buffer, |user| users.push(user));
        }
        if users.is_empty() && !self.executors.has_copies() {
            drop(root);
            self.completion.release_buffer(buffer);
            return Ok(());
        }
        let domain = &mut root.domain;
        let mut vacant = domain.prepare(table, failures, &[], |_, _| Ok(()))?;
        let arg =
            Arg::new(ptr::with_exposed_provenance_mut(buffer.start), buffer.bytes, Access::Out);
        vacant.fill(
            Spec { callable: Spec::NO_CALLABLE, kind: Kind::Free, traits: 0 },
            &Options::NONE,
            &[arg],
            &[],
            None,
        );
        users.into_iter().for_each(|user| domain.depend_on(user, false));
        self.arena.release_later(buffer.start, vacant.id());
        self.graph.uncounted.fetch_add(1, Relaxed);
        let hold = domain.publish(table, failures, vacant, None);
        drop(root);
        let mut batch =
            CompletionBatch::new(&self.completion, running.map(|running| running.thread_cx));
        batch.advance(hold);
        batch.finish();
        Ok(())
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
        self.life.check_usable()?;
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
        self.life.check_usable()?;
        let context = self.scope_context()?;
        let scope = self.with_scopes(context, Vec::pop);
        self.free_scope(
            context.task(),
            scope.ok_or_else(|| error!(InvalidArgument, "this thread has no open scope"))?,
        );
        Ok(())
    }

    fn scope_context(&self) -> Result<Context<'_>> {
        let context = self.life.context();
        ensure!(!matches!(context, Context::Callback(_)), "a completion callback has no scopes");
        Ok(context)
    }
}
