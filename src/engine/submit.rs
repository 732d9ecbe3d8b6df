//! From a checked task to a node of the graph.

use std::sync::atomic::Ordering::SeqCst;

use super::cancel::cancelled;
use super::completion_batch::CompletionBatch;
use super::events::Reach;
use super::frame::{Context, Running};
use super::job::Joining;
use super::task::{Args, CheckedTask, Task};
use super::{Engine, Job, Note, Root};
use crate::Result;
use crate::builtin::Builtin;
use crate::error::{ensure, error};
use crate::exec::pool::Collector;
use crate::graph::{Client, Domain, Fault, Flag, Hold, Kind, Label, Spec, Submitter, TaskId};
use crate::limits::MAX_NESTING_DEPTH;
use crate::sync::MutexGuard;
use crate::trace::TraceWriter;

/// A submitter collects the children's answers once in this many tasks.
const COLLECT_EVERY: u64 = 32;
/// A task with more unfinished predecessors than this is never posted behind them.
const MOST_AHEAD: usize = 8;

/// A node that has just become live.
pub(super) enum Inserted {
    /// A plain thread task that waits for nothing, or is `Unlinked`. Its id has to be put in a queue.
    Queued,
    /// It is left to its predecessors.
    Waiting,
    Held(Hold),
    /// With the predecessors that it may be posted behind, and their number.
    Behind(Hold, [u64; MOST_AHEAD], usize),
}

impl Engine {
    /// Adds a task to the graph, or to this thread's capture.
    ///
    /// # Safety
    /// The memory that its arguments name stays valid, and is left to the tasks, until a wait or a
    /// drain has covered it.
    pub unsafe fn submit(&self, task: Task<'_>) -> Result<TaskId> {
        // SAFETY: by the contract.
        unsafe {
            let submitted = task.as_plain().and_then(|plain| self.submit_plain(plain));
            submitted.unwrap_or_else(|| self.submit_any(task))
        }
    }

    /// # Safety
    /// As for [`Engine::submit`].
    #[inline]
    pub(crate) unsafe fn submit_any(&self, task: Task<'_>) -> Result<TaskId> {
        self.check_running()?;
        if task.needs_cells() {
            // SAFETY: by the contract.
            return unsafe { self.submit_with_results(task) };
        }
        self.submit_planned(self.plan_task(&task)?, task)
    }

    /// [`Engine::submit`] for one of the engine's own callables.
    ///
    /// # Safety
    /// As there, and the parameters are what `builtin` expects.
    pub(crate) unsafe fn submit_builtin(&self, builtin: Builtin, task: Task<'_>) -> Result<TaskId> {
        self.check_running()?;
        let task = Task { callable: super::CallableId(builtin.id() as i32), ..task };
        let callable = self.payloads.builtin(builtin.id()).expect("it has them all");
        self.submit_planned(self.plan_call(callable, &task)?, task)
    }

    /// Adds a node that ends once [`Engine::complete_event`] has been called for it and what it
    /// follows has ended. Its memory is never touched.
    pub fn submit_event(&self, event: Task<'_>) -> Result<TaskId> {
        self.check_running()?;
        self.submit_planned(self.plan_node(Kind::Event, &event)?, event)
    }

    #[inline(always)]
    fn submit_planned(&self, checked: CheckedTask, mut task: Task<'_>) -> Result<TaskId> {
        let context = self.context();
        if self.captures.is_on(context) {
            self.capture(checked, task)
        } else if let Args::Mutable(_) = task.args {
            self.submit_with_buffers(context, checked, task)
        } else {
            self.add(context, checked, &mut task)
        }
    }

    #[inline(never)]
    fn submit_with_buffers(
        &self,
        context: Context<'_>,
        checked: CheckedTask,
        mut task: Task<'_>,
    ) -> Result<TaskId> {
        let (id, buffers) =
            self.with_new_buffers(&mut task, |task| self.add(context, checked, task))?;
        self.adopt_into_scope(context, &buffers);
        Ok(id)
    }

    pub(super) fn add(
        &self,
        context: Context<'_>,
        checked: CheckedTask,
        task: &mut Task<'_>,
    ) -> Result<TaskId> {
        self.check_backlogs(task)?;
        if let Context::Task(running) = context {
            return self.add_nested(running, checked, task);
        }
        task.after.iter().try_for_each(|id| self.table.check_issued(id.0))?;
        self.add_root(context, checked, task)
    }

    #[inline(always)]
    pub(super) fn add_root(
        &self,
        context: Context<'_>,
        checked: CheckedTask,
        task: &mut Task<'_>,
    ) -> Result<TaskId> {
        let submitter = self.submitter_for(context, task.job)?;
        let mut guard = self.lock_root_with_space(context, submitter.client, task.never_waits)?;
        let Root { domain, injector, trace_writer } = &mut *guard;
        let vacant = domain.prepare(
            &self.table,
            &self.failures,
            &task.args,
            #[inline(always)]
            |tile, stamp| self.arena.check(tile, stamp),
        )?;
        let joining = Joining::begin(task.job, submitter);
        let (id, inserted) =
            self.insert(domain, vacant, trace_writer, (None, submitter), checked, task);
        let is_cancelled = joining.is_some_and(|joining| joining.finish(&self.table, id));
        if let Inserted::Queued = inserted {
            self.threads.push_new(injector, id);
        }
        let is_time_to_collect = domain.seq().is_multiple_of(COLLECT_EVERY);
        if !context.is_inside() {
            self.threads.caller_submits(domain.seq());
        }
        drop(guard);
        self.dispatch_new(context, inserted);
        if is_cancelled {
            self.cancel_each(&[id], Reach::Indirect);
        }
        if is_time_to_collect && !context.is_inside() {
            self.collect_between_submits();
        }
        Ok(TaskId(id))
    }

    #[inline(never)]
    fn collect_between_submits(&self) {
        self.collect(None, Collector::Submitter);
    }

    /// Refuses a task while too much has piled up that the caller has yet to collect.
    #[inline]
    pub(super) fn check_backlogs(&self, task: &Task<'_>) -> Result<()> {
        if self.failures.is_crowded() {
            self.root.lock().domain.trim_failures(&self.failures);
            if !task.is_relayed {
                self.failures.check_backlog(task.job.map_or(Client::NONE, Job::client))?;
            }
        }
        if task.notify { self.completion_queue.check_capacity() } else { Ok(()) }
    }

    /// Tasks and callbacks never wait for the window: it may be waiting for them.
    #[inline(always)]
    pub(super) fn lock_root_with_space(
        &self,
        context: Context<'_>,
        client: Client,
        never_waits: bool,
    ) -> Result<MutexGuard<'_, Root>> {
        let root = self.root.lock();
        if root.domain.len() < self.config.window as usize || context.is_inside() {
            return Ok(root);
        }
        if never_waits {
            self.try_free_window_space(root)
        } else {
            self.wait_for_window_space(context, client, root)
        }
    }

    /// Forgets the oldest tasks if they have ended, and refuses if that makes no room.
    #[cold]
    fn try_free_window_space<'a>(
        &self,
        mut root: MutexGuard<'a, Root>,
    ) -> Result<MutexGuard<'a, Root>> {
        root.domain.reap(&self.table);
        match root.domain.len() < self.config.window as usize {
            true => Ok(root),
            false => Err(error!(NotReady, "the window of {} tasks is full", self.config.window)),
        }
    }

    #[inline(never)]
    fn add_nested(
        &self,
        running: &Running<'_>,
        checked: CheckedTask,
        task: &mut Task<'_>,
    ) -> Result<TaskId> {
        let parent = running.hold;
        ensure!(
            parent.order().depth < MAX_NESTING_DEPTH,
            "tasks are nested too deep; the limit is {MAX_NESTING_DEPTH}"
        );
        let options = &checked.options;
        ensure!(
            checked.spec.kind != Kind::Thread || options.group_size == 1 || options.pin.is_none(),
            "a nested group of threads cannot be pinned: its parent may be on one of them"
        );
        for &TaskId(id) in task.after {
            self.table.check_issued(id)?;
            let is_stranger = self.table.lock(id).is_some_and(|other| {
                other.node().parent().is_none_or(|its| its.id() != parent.id())
            });
            ensure!(
                !is_stranger,
                "a nested task can follow only its siblings, and task {id} is none"
            );
        }
        let submitter = self.submitter_for(Context::Task(running), task.job)?;
        let is_cancelled;
        let (id, inserted) = {
            let (mut domain, mut permit) =
                (running.domain.borrow_mut(), running.thread_cx.permit());
            let domain = domain.get_or_insert_with(|| {
                parent.lock().set(Flag::Nests, true);
                permit.local.domains.pop().unwrap_or_default()
            });
            // Not checked against the arena: a buffer that has been freed still serves its tasks.
            let vacant = domain.prepare(&self.table, &self.failures, &task.args, |_, _| Ok(()))?;
            let joining = Joining::begin(task.job, submitter);
            let (id, inserted) = self.insert(
                domain,
                vacant,
                &mut permit.local.trace_writer,
                (Some(parent), submitter),
                checked,
                task,
            );
            is_cancelled = joining.is_some_and(|joining| joining.finish(&self.table, id));
            if let Inserted::Queued = inserted {
                permit.push(id);
            }
            (id, inserted)
        };
        self.dispatch_new(Context::Task(running), inserted);
        if is_cancelled || parent.stop_flag().load(SeqCst) != 0 {
            self.cancel_each(&[id], Reach::Indirect);
        }
        Ok(TaskId(id))
    }

    /// Makes the task that `domain` has prepared live.
    #[inline(always)]
    pub(super) fn insert(
        &self,
        domain: &mut Domain,
        mut vacant: crate::graph::Vacant,
        trace_writer: &mut TraceWriter,
        (parent, submitter): (Option<&Hold>, Submitter),
        CheckedTask { mut spec, options }: CheckedTask,
        task: &mut Task<'_>,
    ) -> (u64, Inserted) {
        let (table, failures, id) = (&self.table, &*self.failures, vacant.id());
        let traced = self.tracer.is_on();
        spec.set(Spec::TRACED, traced);
        spec.set(Spec::CALLS_BACK, task.on_complete.is_some());
        let ahead = domain.look_ahead(task.params.len() + spec.bytes_of_args(task.args.len()));
        if let Some(ahead) = ahead.filter(|_| spec.has(Spec::OPTIONS | Spec::CALLS_BACK)) {
            table.prefetch_extras(ahead);
        }
        vacant.fill(spec, &options, &task.args, task.params, ahead);
        if task.on_complete.is_some() {
            vacant.notes().callback = task.on_complete.take();
        }
        task.after.iter().for_each(|after| domain.depend_on(after.0, true));
        let witness = traced.then_some(|earlier, join| match join {
            Some(join) => trace_writer.join(&self.tracer, earlier, join),
            None => trace_writer.edge(&self.tracer, earlier, id),
        });
        let label = Label { id, kind: spec.kind, callable: spec.callable };
        let is_free = domain.analyse(table, failures, label, (parent, submitter), witness);
        if let Some(parent) = parent {
            if traced {
                trace_writer.nest(&self.tracer, parent.id(), id);
            }
            vacant.nest_in(parent.share());
        }
        let parent = parent.map(|parent| &**parent);
        let is_plain = spec.is_plain_thread();
        let is_cancelled = task.job.is_some_and(Job::is_cancelled);
        let may_fail = is_cancelled || !task.after.is_empty();
        if is_plain && is_free && !may_fail {
            domain.publish_queued(vacant, parent);
            return (id, Inserted::Queued);
        }
        if is_plain
            && parent.is_none()
            && !may_fail
            && self.threads.is_saturated()
            && domain.may_put_off_edges(table, failures)
        {
            domain.publish_unlinked(vacant);
            return (id, Inserted::Queued);
        }
        let hold = domain.publish(table, failures, vacant, parent);
        domain.check_after(table, failures, &hold, task.after);
        if is_cancelled {
            hold.lock().fail(Fault::own(cancelled()));
        }
        if is_plain {
            return match hold.release().map(Hold::enqueue) {
                None => (id, Inserted::Waiting),
                Some(Ok(_)) => (id, Inserted::Queued),
                Some(Err(faulted)) => (id, Inserted::Held(faulted)),
            };
        }
        self.check_inputs(task, &hold);
        let count = domain.predecessors().len();
        let may_go_early = (1..=MOST_AHEAD).contains(&count)
            && match spec.kind {
                Kind::Chip | Kind::Sub => {
                    domain.predecessors().all(|id| table.whereabouts(id).is_some())
                }
                // A host finds the edges again from the bytes, so it would not know of others.
                Kind::Hosted => task.after.is_empty() && !domain.may_follow_join(),
                _ => false,
            };
        if !may_go_early {
            return (id, Inserted::Held(hold));
        }
        let mut ids = [0; MOST_AHEAD];
        ids.iter_mut().zip(domain.predecessors()).for_each(|(to, id)| *to = id);
        (id, Inserted::Behind(hold, ids, count))
    }

    /// Releases the submitter's hold on a new node, and sends the node to its executor if it is
    /// ready. No domain may be locked.
    #[inline(always)]
    pub(super) fn dispatch_new(&self, context: Context<'_>, inserted: Inserted) {
        let held = match inserted {
            Inserted::Queued => return self.threads.permits.notify(),
            Inserted::Waiting => return,
            Inserted::Held(hold) => Some(hold),
            Inserted::Behind(hold, ahead, count) if hold.kind() == Kind::Hosted => {
                self.tell_hosts(Note::Coming(hold.id(), ahead[..count].into()));
                Some(hold)
            }
            Inserted::Behind(hold, ahead, count) => {
                self.pools[hold.kind() as usize].post_behind(&self.table, hold, &ahead[..count])
            }
        };
        let Some(hold) = held else { return };
        if hold.kind() == Kind::Event {
            self.open_event(&hold);
        }
        let Some(mut last) = hold.release() else { return };
        if let Some(pool) =
            last.kind().pool().filter(|_| !last.spec().has(Spec::OPTIONS | Spec::STAGED))
        {
            let Some(refused) = self.pools[pool].post_new(last, !context.is_inside()) else {
                return;
            };
            last = refused;
        }
        self.start_new(context, last);
    }

    #[inline(never)]
    fn start_new(&self, context: Context<'_>, last: Hold) {
        let mut batch = CompletionBatch::new(self, context.task().map(|running| running.thread_cx));
        batch.submitted = !context.is_inside();
        batch.ready(last);
        batch.finish();
    }

    /// Gives every task its edges. The root must not be locked.
    pub(super) fn link_all(&self) {
        self.root.lock().domain.link_all(&self.table);
    }
}
