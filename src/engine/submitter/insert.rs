//! From a checked task to a live node of the graph, which is with its executor if it is ready.

use std::sync::atomic::Ordering::SeqCst;

use super::Submitter;
use crate::Result;
use crate::call::Arg;
use crate::engine::completion::{CompletionBatch, Reach, cancelled};
use crate::engine::context::{Context, Running};
use crate::engine::executors::{ExecutorId, on_executor};
use crate::engine::job::{Job, Joining};
use crate::engine::shards::Shard;
use crate::engine::task::{CheckedTask, Task};
use crate::error::ensure;
use crate::exec::pool::{COLLECT_EVERY, Collector};
use crate::graph::{
    Domain, Fault, Flag, Gate, Hold, Kind, Label, Spec, SubmittedBy, TaskId, Vacant,
};
use crate::limits::MAX_NESTING_DEPTH;
use crate::trace::TraceWriter;

/// A task with more unfinished predecessors than this is never sent ahead of their end.
const MOST_AHEAD: usize = 8;

/// A node that has just become live.
enum Inserted {
    /// A node for any thread that waits for nothing, or is `Unlinked`. Its id has to be put in a queue.
    Queued,
    /// It is left to its predecessors.
    Waiting,
    Held(Hold),
    /// With the predecessors that it may be sent behind, and their number.
    Behind(Hold, [u64; MOST_AHEAD], usize),
}

/// The bytes by which a launch is ordered.
#[derive(Clone, Copy)]
pub(crate) struct Footprint<'a> {
    pub(crate) args: &'a [Arg],
    /// How many of the first lie in the launch's own buffers. Its graph keeps the others allocated.
    pub(crate) unkept: usize,
}

impl Submitter {
    /// Adds a node to a root domain, or to that of the task which submits it. The node is ordered by
    /// `footprint`, or else by its arguments. `attach` sees its slot before it becomes live.
    #[inline(always)]
    pub(crate) fn add_node(
        &self,
        context: Context<'_>,
        checked: CheckedTask,
        task: &mut Task<'_>,
        footprint: Option<Footprint<'_>>,
        attach: impl FnOnce(&mut Vacant),
    ) -> Result<TaskId> {
        let (table, failures, threads) =
            (&self.graph.table, &*self.graph.failures, &self.executors.threads);
        self.check_backlogs(task)?;
        task.after.iter().try_for_each(|id| table.check_issued(id.0))?;
        let by = Job::submitted_by(task.job, &self.life, context)?;
        let parent = context.task().map(|running| running.hold);

        let (mut root, mut nested, mut permit) = (None, None, None);
        let (domain, trace_writer, injector) = match context.task() {
            None => {
                let uses = footprint.map_or(&*task.args, |it| it.args);
                let locked =
                    self.lock_shard_with_space(context, uses, by.client, task.never_waits)?;
                let Shard { domain, trace_writer, injector, .. } = &mut **root.insert(locked);
                (domain, trace_writer, Some(injector))
            }
            Some(running) => {
                self.check_nested(running, checked.spec.kind, checked.options, task.after)?;
                let local = &mut permit.insert(running.thread_cx.permit()).local;
                let domain = nested.insert(running.domain.borrow_mut()).get_or_insert_with(|| {
                    running.hold.lock().set(Flag::Nests, true);
                    local.domains.pop().unwrap_or_default()
                });
                (&mut **domain, &mut local.trace_writer, None)
            }
        };
        // Under the lock, so that no node which follows a device task can miss it.
        if self.completion.devices.is_active()
            && checked.options.gate == Gate::None
            && (task.needs_gate() || footprint.is_some())
        {
            drop(root);
            drop(nested);
            drop(permit);
            // It is moved, so that the compiler need not keep a plain task in memory for this call.
            let mut moved = std::mem::take(task);
            let added = self.add_gated_node(context, checked, &mut moved, footprint, attach);
            std::mem::forget(std::mem::replace(task, moved));
            return added;
        }
        // A buffer that has been freed still serves the tasks nested in its users.
        let mut unkept = footprint.map(|it| 0..it.unkept);
        let mut vacant = domain.prepare(
            table,
            failures,
            footprint.map_or(&task.args, |it| it.args),
            #[inline(always)]
            |tile, stamp| {
                let must_be_allocated =
                    parent.is_none() && unkept.as_mut().is_none_or(|left| left.next().is_some());
                if must_be_allocated { self.buffers.arena.check(tile, stamp) } else { Ok(()) }
            },
        )?;
        attach(&mut vacant);
        let (id, joining) = (vacant.id(), Joining::begin(task.job, by));
        let inserted = self.insert(domain, vacant, trace_writer, (parent, by), checked, task);
        let is_job_cancelled = joining.is_some_and(|joining| joining.finish(table, id));
        let seq = domain.seq();
        match (&inserted, injector) {
            (Inserted::Queued, Some(injector)) => {
                threads.push_new(injector, seq, checked.options.priority, id)
            }
            (Inserted::Queued, None) => permit.iter().for_each(|permit| permit.push(id)),
            _ => {}
        }
        if !context.is_inside() {
            threads.caller_submits(seq);
        }
        drop(root);
        drop(nested);
        drop(permit);

        self.dispatch_new(context, inserted);
        if is_job_cancelled || parent.is_some_and(|parent| parent.stop_flag().load(SeqCst) != 0) {
            self.completion.cancel_each(&[id], Reach::Indirect);
        }
        if seq.is_multiple_of(COLLECT_EVERY as u64) && !context.is_inside() {
            self.collect_between_submits();
        }
        Ok(TaskId(id))
    }

    #[inline(never)]
    fn add_gated_node(
        &self,
        context: Context<'_>,
        checked: CheckedTask,
        task: &mut Task<'_>,
        footprint: Option<Footprint<'_>>,
        attach: impl FnOnce(&mut Vacant),
    ) -> Result<TaskId> {
        self.add_node(context, self.with_gate(checked, task), task, footprint, attach)
    }

    #[inline(never)]
    fn collect_between_submits(&self) {
        self.completion.collect(None, Collector::Submitter);
    }

    /// Refuses a nested task that could wait for its own parent, or is too deep for the stack.
    #[inline(always)]
    fn check_nested(
        &self,
        running: &Running<'_>,
        kind: Kind,
        options: crate::graph::Options,
        after: &[TaskId],
    ) -> Result<()> {
        let parent = running.hold;
        ensure!(
            parent.order().depth < MAX_NESTING_DEPTH,
            "tasks are nested too deep; the limit is {MAX_NESTING_DEPTH}"
        );
        ensure!(
            kind != Kind::Thread || options.group_size == 1 || options.pin.is_none(),
            "a nested group of threads cannot be pinned: its parent may be on one of them"
        );
        for &TaskId(id) in after {
            let is_stranger = self.graph.table.lock(id).is_some_and(|other| {
                other.node().parent().is_none_or(|its| its.id() != parent.id())
            });
            ensure!(
                !is_stranger,
                "a nested task can follow only its siblings, and task {id} is none"
            );
        }
        Ok(())
    }

    /// Fills the slot of the task that `domain` has prepared, finds its predecessors, and makes it live.
    #[inline(always)]
    fn insert(
        &self,
        domain: &mut Domain,
        mut vacant: Vacant,
        trace_writer: &mut TraceWriter,
        (parent, by): (Option<&Hold>, SubmittedBy),
        CheckedTask { mut spec, options }: CheckedTask,
        task: &mut Task<'_>,
    ) -> Inserted {
        let (table, failures, id) = (&self.graph.table, &*self.graph.failures, vacant.id());
        let traced = self.graph.tracer.is_on();
        spec.set(Spec::TRACED, traced);
        spec.set(Spec::CALLS_BACK, task.on_complete.is_some());
        let ahead = domain.look_ahead(task.params.len() + size_of_val(&*task.args));
        if let Some(ahead) = ahead.filter(|_| spec.has(Spec::OPTIONS | Spec::CALLS_BACK)) {
            table.prefetch_extras(ahead, spec, &options);
        }
        if spec.kind == Kind::Thread && options.is_timeout_only() && task.inputs.is_empty() {
            spec.set(Spec::OPTIONS, false);
            spec.set(Spec::TIMED, true);
        }
        vacant.fill(spec, &options, &task.args, task.params, ahead);
        if vacant.is_spilled() {
            domain.prefetch_spill_ahead();
        }
        if let Some(callback) = task.on_complete.take() {
            vacant.notes().callback = Some(callback);
            domain.note_callback();
        }
        task.after.iter().for_each(|after| domain.depend_on(after.0, true));
        let witness = traced.then_some(|earlier, join| match join {
            Some(join) => trace_writer.join(&self.graph.tracer, earlier, join),
            None => trace_writer.edge(&self.graph.tracer, earlier, id),
        });
        let label = Label { id, kind: spec.kind, callable: spec.callable };
        let is_free = domain.analyse(table, failures, label, (parent, by), witness);
        if options.is_in_set {
            domain.join_sets(&mut vacant, &task.args);
        }
        if let Some(parent) = parent {
            if traced {
                trace_writer.nest(&self.graph.tracer, parent.id(), id);
            }
            vacant.nest_in(parent.share());
        }
        let parent = parent.map(|parent| &**parent);
        // A task from outside that has only a priority is queued like a plain one.
        let is_ranked = spec.kind == Kind::Thread
            && parent.is_none()
            && options.priority != 0
            && options.is_priority_only()
            && task.inputs.is_empty();
        // While no thread is free, a launch is queued like a task. The thread that runs its tasks
        // then also makes them live, so their slots stay in one cache and the caller goes on.
        let is_plain = spec.is_plain_thread()
            || is_ranked
            || task.is_for_threads
                && parent.is_none()
                && !spec.has(Spec::OPTIONS)
                && self.executors.threads.is_saturated(domain.seq());
        let is_cancelled = task.job.is_some_and(Job::is_cancelled);
        let may_fail = is_cancelled || !task.after.is_empty();
        // A task that overtook its predecessors in the queue would only be given its edges there.
        let keeps_its_place = options.priority == 0 || domain.repeats_priority(options.priority);
        if is_plain && is_free && !may_fail {
            domain.publish_queued(vacant, parent);
            return Inserted::Queued;
        }
        if is_plain
            && parent.is_none()
            && !may_fail
            && keeps_its_place
            && self.executors.threads.is_saturated(domain.seq())
            && domain.may_put_off_edges(table, failures)
        {
            domain.publish_unlinked(vacant);
            return Inserted::Queued;
        }
        let hold = domain.publish(table, failures, vacant, parent);
        domain.check_after(table, failures, &hold, task.after);
        if is_cancelled {
            hold.lock().fail(Fault::own(cancelled()));
        }
        if is_plain {
            return match hold.release().map(Hold::enqueue) {
                None => Inserted::Waiting,
                Some(Ok(_)) => Inserted::Queued,
                Some(Err(faulted)) => Inserted::Held(faulted),
            };
        }
        self.check_inputs(task.inputs, &hold);
        let (count, has_after) = (domain.predecessors().len(), !task.after.is_empty());
        let may_go_ahead = (1..=MOST_AHEAD).contains(&count)
            && match options.gate {
                Gate::None => ExecutorId::of(spec.kind).is_some_and(|its| {
                    on_executor!(self.executors, its, |it| it
                        .may_go_ahead(table, domain, has_after))
                }),
                gate => gate == Gate::Device && spec.kind == Kind::Chip,
            };
        if !may_go_ahead {
            return Inserted::Held(hold);
        }
        let mut ids = [0; MOST_AHEAD];
        ids.iter_mut().zip(domain.predecessors()).for_each(|(to, id)| *to = id);
        Inserted::Behind(hold, ids, count)
    }

    /// Releases the submitter's hold on a new node, and sends the node to its executor if it is
    /// ready. No domain may be locked.
    #[inline]
    fn dispatch_new(&self, context: Context<'_>, inserted: Inserted) {
        match inserted {
            Inserted::Queued => self.executors.threads.permits.notify(),
            Inserted::Waiting => {}
            Inserted::Held(hold) => self.release_new(context, hold, &[]),
            Inserted::Behind(hold, ids, count) => self.release_new(context, hold, &ids[..count]),
        }
    }

    #[inline(never)]
    fn release_new(&self, context: Context<'_>, hold: Hold, predecessors: &[u64]) {
        let (executors, submitted) = (&*self.executors, !context.is_inside());
        let ready = match ExecutorId::of(hold.kind()) {
            // The gate can pipeline it only once the submitter has let go.
            Some(_) if hold.is_device_task() => {
                let (id, ready) = (hold.id(), hold.release());
                if ready.is_none() && !predecessors.is_empty() {
                    self.completion.devices.expect(id, predecessors);
                }
                ready
            }
            Some(its) => on_executor!(executors, its, |executor| {
                let held = match predecessors {
                    [] => Some(hold),
                    _ => executor.dispatch_ahead(&self.graph.table, hold, predecessors),
                };
                held.and_then(Hold::release).and_then(|last| executor.try_dispatch(last, submitted))
            }),
            None if hold.kind() == Kind::Event => {
                self.completion.open_event(&hold);
                hold.release()
            }
            None => hold.release(),
        };
        let Some(last) = ready else { return };
        let thread_cx = context.task().map(|running| running.thread_cx);
        let mut batch = CompletionBatch::new(&self.completion, thread_cx);
        batch.submitted = submitted;
        batch.ready(last);
        batch.finish();
    }
}
