//! Capture and replay. A capture finds the edges once, and links them between slots that the graph
//! keeps (an [`InstantiatedGraph`]). A launch is one node; when its turn comes, those slots are
//! made live again, nested in it.

mod inline;
mod recording;

use std::any::Any;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Weak};

use rustc_hash::{FxHashMap, FxHashSet};

pub(super) use self::inline::InlineReplays;
use self::inline::ReplayTiming;
use self::recording::{Nodes, Recorded, Recording};
use super::Engine;
use super::buffers::Buffers;
use super::completion::{Completion, CompletionBatch};
use super::context::{Context, thread_key};
use super::submitter::Submitter;
use super::task::{CheckedTask, Task};
use crate::call::Arg;
use crate::error::{ensure, error};
use crate::graph::tile::Tile;
use crate::graph::{
    ArgList, Flag, Guard, Hold, InstantiatedGraph, Kind, Node, Phase, Spec, TaskId,
};
use crate::limits::MAX_CAPTURED_TASKS;
use crate::memory::{Buffer, Lease, Owner, TaskResult};
use crate::result_cell::Output;
use crate::sync::Mutex;
use crate::{Result, log};

/// A slot is prefetched this many tasks before it is run.
const AHEAD: usize = 4;

/// New parameter bytes for one launch.
#[derive(Clone, Copy, Debug)]
pub struct ParamUpdate<'a> {
    /// The id that the task was given at capture; `None` for every task that has those bytes.
    pub task: Option<TaskId>,
    /// Where in the task's parameters the new bytes go.
    pub offset: usize,
    /// The new bytes.
    pub data: &'a [u8],
}

/// A capture in progress.
#[derive(Default)]
struct Capture {
    recording: Recording,
    buffers: FxHashSet<Buffer>,
    /// Where tasks leave the result of a launch, if any may.
    result: Option<Arc<Lease>>,
}

/// The captures in progress, by thread.
#[derive(Default)]
pub(crate) struct Captures {
    by_thread: Mutex<FxHashMap<u64, Capture>>,
    count: AtomicUsize,
}

impl Captures {
    /// Whether any thread is capturing.
    #[inline]
    pub(super) fn any(&self) -> bool {
        self.count.load(Relaxed) != 0
    }

    #[inline]
    pub(super) fn is_on(&self, context: Context<'_>) -> bool {
        self.any() && !context.is_inside() && self.by_thread.lock().contains_key(&thread_key())
    }
}

/// Bytes to put into the parameters of one task, or of all that have room.
struct Patch {
    task: Option<usize>,
    offset: usize,
    data: Vec<u8>,
}

pub(crate) struct Plan {
    nodes: Nodes,
    pub(super) instantiated: InstantiatedGraph,
    pub(super) timing: ReplayTiming,
    /// The tasks whose parameters the last launch changed.
    patched: Mutex<Vec<usize>>,
    footprint: ArgList,
    /// The latest launch, which the next one follows. Changed under the root lock.
    latest: Mutex<Option<u64>>,
    /// As in [`Capture`].
    result: Option<Arc<Lease>>,
}

struct Launch {
    plan: Arc<Plan>,
    patches: Vec<Patch>,
    result: Option<TaskResult>,
}

/// Captured tasks that can be launched many times.
pub struct Graph {
    engine: Weak<Engine>,
    plan: Option<Arc<Plan>>,
    /// The arena buffers that its tasks use. A launch needs no claim on them: they are in its
    /// footprint, so their release follows it.
    buffers: FxHashSet<Buffer>,
}

impl Submitter {
    /// Starts to record, and not run, the tasks that this thread submits.
    pub fn capture_begin(&self) -> Result<()> {
        self.life.check_running()?;
        ensure!(
            !self.life.context().is_inside(),
            "a capture cannot begin inside a task or a callback"
        );
        let mut by_thread = self.captures.by_thread.lock();
        ensure!(!by_thread.contains_key(&thread_key()), "this thread is capturing already");
        by_thread.insert(thread_key(), Capture::default());
        self.captures.count.fetch_add(1, Relaxed);
        Ok(())
    }

    #[inline(never)]
    pub(super) fn capture(&self, checked: CheckedTask, mut task: Task<'_>) -> Result<TaskId> {
        ensure!(checked.spec.kind != Kind::Event, "an event cannot be captured");
        ensure!(
            task.job.is_none(),
            "a captured task cannot have a `job`: give that to each launch"
        );
        ensure!(
            task.on_complete.is_none() && !task.notify,
            "a task with a callback or DIST_TASK_NOTIFY cannot be captured"
        );
        let (id, new) = self.with_new_buffers(&mut task, |task| {
            let mut by_thread = self.captures.by_thread.lock();
            let capture =
                by_thread.get_mut(&thread_key()).expect("only this thread ends its capture");
            let count = capture.recording.nodes.task_count();
            ensure!(
                count < MAX_CAPTURED_TASKS,
                "the capture has too many tasks; the limit is {MAX_CAPTURED_TASKS}"
            );
            for &TaskId(id) in task.after {
                ensure!(
                    (1..=count as u64).contains(&id),
                    "`after` names task {id}, which is not in this capture"
                );
            }
            let in_arena = || {
                task.args
                    .iter()
                    .filter_map(Tile::of)
                    .filter(|tile| self.buffers.arena.contains(tile.start))
            };
            in_arena().try_for_each(|tile| self.buffers.arena.check(&tile, &mut 0))?;
            for tile in in_arena() {
                let buffer = self
                    .buffers
                    .arena
                    .keep_for_graph(tile, |buffer| capture.buffers.contains(&buffer))?;
                capture.buffers.insert(buffer);
            }
            Ok(capture.recording.record(checked, task))
        })?;
        // The graph is now their only owner.
        self.buffers.free_scope(None, new);
        Ok(id)
    }

    /// The argument through which the next task of this thread's capture gives a launch its result.
    pub(super) fn launch_output(&self) -> Result<Arg> {
        let mut by_thread = self.captures.by_thread.lock();
        let capture = by_thread.get_mut(&thread_key()).expect("only this thread ends its capture");
        let shared = match &mut capture.result {
            Some(shared) => shared,
            none => none.insert(Arc::new(self.buffers.results.lease(|_| 0)?)),
        };
        Ok(Output::shared(shared.cell(), capture.recording.nodes.task_count() + 1))
    }

    /// Ends this thread's capture.
    pub fn capture_end(&self) -> Result<Graph> {
        self.life.check_running()?;
        ensure!(self.captures.is_on(self.life.context()), "this thread is not capturing");
        let capture = self.captures.by_thread.lock().remove(&thread_key()).expect("it is on");
        self.captures.count.fetch_sub(1, Relaxed);
        let Capture { recording, buffers, result } = capture;
        let nodes = recording.into_nodes();
        let (tasks, footprint) = (&nodes.all, nodes.footprint());
        let mut slots = Vec::new();
        if let Err(error) = self.graph.table.lend(tasks.len(), &mut slots) {
            self.graph.table.take_back(slots.into_iter());
            self.buffers.let_go_for_graph(buffers);
            return Err(error);
        }
        for (index, Recorded { checked, args, params, .. }) in tasks.iter().enumerate() {
            let ahead = slots.get(index + AHEAD).map(|slot| slot.id());
            slots[index].fill(checked.spec, &checked.options, args, params, ahead);
        }
        let instantiated = InstantiatedGraph::new(slots, |index| &tasks[index].before);
        let is_plain = |node: &Recorded| node.checked.spec.is_plain_thread() || node.is_join();
        let timing = ReplayTiming::new(tasks.len(), tasks.iter().all(is_plain));
        let (patched, latest) = Default::default();
        let plan = Plan { nodes, instantiated, timing, patched, footprint, latest, result };
        Ok(Graph { engine: Engine::of(&self.life), plan: Some(Arc::new(plan)), buffers })
    }

    fn launch(
        &self,
        plan: &Arc<Plan>,
        mut task: Task<'_>,
        updates: &[ParamUpdate<'_>],
    ) -> Result<TaskId> {
        self.life.check_running()?;
        let context = self.life.context();
        ensure!(context.task().is_none(), "a graph cannot be launched from inside a task");
        ensure!(!self.captures.is_on(context), "a launch cannot be captured");
        self.bind_launch(&mut task, &plan.result)?;
        let checked = self.check_node(Kind::Launch, &task)?;
        let patches = updates.iter().map(|update| plan.patch(update)).collect::<Result<_>>()?;
        let result = task.results.first().cloned();
        self.add_node(context, checked, &mut task, Some(&plan.footprint), |domain, vacant| {
            result.iter().for_each(|result| result.set_task(TaskId(vacant.id())));
            vacant.notes().attachment =
                Some(Box::new(Launch { plan: plan.clone(), patches, result }));
            let previous = plan.latest.lock().replace(vacant.id());
            previous.inspect(|&previous| domain.depend_on(previous, false));
        })
    }
}

impl Completion {
    /// Makes the tasks of a launch whose turn has come live.
    pub(super) fn start_launch(&self, hold: Hold, batch: &mut CompletionBatch<'_>) {
        let mut locked = hold.lock();
        locked.set(Flag::Nests, true);
        let launch = Launch::of(&mut locked).expect("a launch has its graph");
        let (plan, patches) = (launch.plan.clone(), std::mem::take(&mut launch.patches));
        let is_withdrawn = launch.result.take().is_some_and(|it| !it.lease().cell().start());
        drop(locked);
        if is_withdrawn {
            return batch.ended.push(hold);
        }
        plan.result.iter().for_each(|shared| shared.renew());
        self.start_timer(&hold);
        let (instantiated, traced) = (&plan.instantiated, hold.spec().has(Spec::TRACED));
        // SAFETY: this launch follows the previous one, which ended after its tasks.
        unsafe {
            plan.apply(&patches);
            if plan.timing.begin(!traced) {
                self.watch_inline_replay(hold.id());
                batch.ready(instantiated.start_inline(0, hold.share(), Phase::Waiting));
            } else {
                self.graph.table.count_joins(plan.joins_from(0));
                instantiated.launch(&hold, traced, |root| batch.ready(root));
            }
        }
        if traced {
            batch.with_trace_writer(|trace_writer| {
                for (index, task) in plan.nodes.all.iter().enumerate() {
                    let id = instantiated.id(index);
                    let before =
                        task.before.iter().map(|&(earlier, _)| instantiated.id(earlier as usize));
                    if task.is_join() {
                        before.for_each(|member| trace_writer.join(&self.graph.tracer, member, id));
                    } else {
                        trace_writer.nest(&self.graph.tracer, hold.id(), id);
                        before
                            .for_each(|earlier| trace_writer.edge(&self.graph.tracer, earlier, id));
                    }
                }
            });
        }
        drop(plan);
        self.pass_on_interruption(&hold);
        batch.advance(hold);
    }

    /// Cancels the tasks of `launch` that an interruption has missed, as they were not live yet.
    pub(super) fn pass_on_interruption(&self, launch: &Node) {
        std::sync::atomic::fence(SeqCst);
        if launch.stop_flag().load(Relaxed) != 0 {
            self.cancel_nested(launch.id());
        }
    }

    /// Lends `borrower` the graph of `launch`, unless that is ending.
    pub(super) fn with_plan<R>(&self, launch: u64, borrower: impl FnOnce(&Plan) -> R) -> Option<R> {
        let plan = Launch::of(&mut self.graph.table.lock(launch)?)?.plan.clone();
        let result = borrower(&plan);
        self.let_go_of_plan(plan);
        Some(result)
    }

    pub(super) fn end_launch(&self, attachment: Box<dyn Any + Send>) {
        let plan = attachment.downcast::<Launch>().expect("it was attached as a `Launch`").plan;
        plan.timing.end(self.executors.threads.len());
        self.let_go_of_plan(plan);
    }

    fn let_go_of_plan(&self, plan: Arc<Plan>) {
        if let Some(Plan { instantiated, .. }) = Arc::into_inner(plan) {
            // SAFETY: each launch keeps the plan until its tasks have ended.
            self.graph.table.take_back(unsafe { instantiated.into_slots() });
        }
    }
}

impl Buffers {
    fn let_go_for_graph(&self, buffers: FxHashSet<Buffer>) {
        for buffer in buffers {
            self.let_go(None, Owner::Graph(buffer))
                .unwrap_or_else(|error| log::error!("a buffer is lost: {error}"));
        }
    }
}

impl Plan {
    fn patch(&self, &ParamUpdate { task, offset, data }: &ParamUpdate<'_>) -> Result<Patch> {
        let end = offset.saturating_add(data.len());
        let task = match task {
            Some(TaskId(id)) => {
                let index = self.nodes.number_of(TaskId(id)).ok_or_else(|| {
                    error!(InvalidArgument, "an update names task {id}, which is not in the graph")
                })?;
                let bytes = self.nodes.all[index].params.len();
                ensure!(
                    end <= bytes,
                    "an update reaches to byte {end}, but task {id} has {bytes} parameter bytes"
                );
                Some(index)
            }
            None => {
                let fits = self.nodes.all.iter().any(|task| end <= task.params.len());
                ensure!(
                    fits,
                    "an update reaches to byte {end}, but no task has that many parameter bytes"
                );
                None
            }
        };
        Ok(Patch { task, offset, data: data.to_vec() })
    }

    /// Undoes the previous launch's patches, and applies these.
    ///
    /// # Safety
    /// As for [`InstantiatedGraph::change_params`].
    unsafe fn apply(&self, patches: &[Patch]) {
        let mut patched = self.patched.lock();
        for index in patched.drain(..) {
            let undo = |params: &mut [u8]| params.copy_from_slice(&self.nodes.all[index].params);
            // SAFETY: by the contract.
            unsafe { self.instantiated.change_params(index, undo) };
        }
        for Patch { task, offset, data } in patches {
            for index in task.map_or(0..self.nodes.all.len(), |index| index..index + 1) {
                let apply = |params: &mut [u8]| {
                    if let Some(bytes) = params.get_mut(*offset..offset + data.len()) {
                        bytes.copy_from_slice(data);
                        patched.push(index);
                    }
                };
                // SAFETY: by the contract.
                unsafe { self.instantiated.change_params(index, apply) };
            }
        }
    }

    /// How many of the nodes from number `first` on are joins.
    pub(super) fn joins_from(&self, first: usize) -> usize {
        self.nodes.joins_from(first)
    }

    /// How many of the tasks that task `number` follows are at `from` or later.
    pub(super) fn predecessors(&self, number: usize, from: usize) -> u32 {
        let before = &self.nodes.all[number].before;
        (before.len() - before.partition_point(|&(earlier, _)| (earlier as usize) < from)) as u32
    }
}

impl Launch {
    fn of<'a>(node: &'a mut Guard<'_>) -> Option<&'a mut Self> {
        node.attachment.as_mut()?.downcast_mut()
    }
}

impl Graph {
    /// Submits the captured tasks again, as one node. Of `options`, `after`, `on_complete`, `notify`,
    /// `job` and `timeout` apply, and the others are refused.
    ///
    /// # Safety
    /// As for `Submitter::submit`, for each of the tasks.
    pub unsafe fn launch(&self, options: Task<'_>, updates: &[ParamUpdate<'_>]) -> Result<TaskId> {
        let engine = self.engine.upgrade();
        let engine = engine
            .ok_or_else(|| error!(InvalidArgument, "the graph's worker has been destroyed"))?;
        engine.submitter.launch(
            self.plan.as_ref().expect("it is taken only by `drop`"),
            options,
            updates,
        )
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        let engine = self.engine.upgrade().filter(|engine| engine.life.check_usable().is_ok());
        if let Some((engine, plan)) = engine.zip(self.plan.take()) {
            engine.completion.let_go_of_plan(plan);
            engine.buffers.let_go_for_graph(std::mem::take(&mut self.buffers));
        }
    }
}
