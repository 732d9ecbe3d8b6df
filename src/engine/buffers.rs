//! Arena buffers in the graph: frees that follow their users, and scopes.

use std::collections::hash_map::Entry;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use rustc_hash::FxHashMap;

use super::completion::Completion;
use super::context::{Context, Running, thread_key};
use super::lifecycle::Lifecycle;
use crate::error::{ensure, error};
use crate::limits::MAX_SCOPE_DEPTH;
use crate::memory::{Arena, Buffer, Owner, Results};
use crate::sync::Mutex;
use crate::{Result, log};

pub(crate) struct Buffers {
    pub(super) life: Arc<Lifecycle>,
    pub(super) completion: Arc<Completion>,
    pub(super) arena: Arc<Arena>,
    pub(super) results: Arc<Results>,
    /// The open scopes of the threads that have any, innermost last.
    pub(super) scopes: Mutex<FxHashMap<u64, Vec<Vec<Buffer>>>>,
    /// The task for which a submitter has last waited in vain to reuse a temporary, or 0. None waits
    /// again until it has ended.
    pub(super) stalled_on: AtomicU64,
}

impl Buffers {
    /// Gives back a buffer. Its memory is released after the tasks that use it.
    pub fn free(&self, buffer: *mut u8) -> Result<()> {
        self.give_back(buffer, Owner::User)
    }

    /// The same, but a buffer that graphs use is not refused: it goes with the last of them.
    pub fn release(&self, buffer: *mut u8) -> Result<()> {
        self.give_back(buffer, Owner::UserBeforeGraphs)
    }

    fn give_back(&self, buffer: *mut u8, owner: fn(usize) -> Owner) -> Result<()> {
        self.life.check_usable()?;
        if buffer.is_null() {
            return Ok(());
        }
        self.completion.let_go(self.life.context().task(), owner(buffer.addr()))
    }

    pub(super) fn free_scope(
        &self,
        running: Option<&Running<'_>>,
        buffers: impl IntoIterator<Item = Buffer>,
    ) {
        for buffer in buffers {
            self.completion
                .let_go(running, Owner::Scope(buffer))
                .unwrap_or_else(|error| log::error!("a buffer is lost: {error}"));
        }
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
        let mut all = self.scopes.lock();
        match all.entry(thread_key()) {
            Entry::Occupied(mut scopes) => {
                let result = change(scopes.get_mut());
                if scopes.get().is_empty() {
                    scopes.remove();
                }
                result
            }
            Entry::Vacant(vacant) => {
                let mut scopes = Vec::new();
                let result = change(&mut scopes);
                if !scopes.is_empty() {
                    vacant.insert(scopes);
                }
                result
            }
        }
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
