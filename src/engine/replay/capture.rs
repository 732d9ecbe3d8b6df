//! Captures: a thread's tasks are recorded, and become a graph.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use rustc_hash::{FxHashMap, FxHashSet};

use super::{Executable, Graph, KeptBuffers};
use crate::call::{Access, Arg};
use crate::engine::Engine;
use crate::engine::buffers::Buffers;
use crate::engine::completion::Completion;
use crate::engine::context::{Context, thread_key};
use crate::engine::executors::Executors;
use crate::engine::lifecycle::Lifecycle;
use crate::engine::task::{Args, CheckedTask, Task};
use crate::engine::waits::Waits;
use crate::error::{ensure, error};
use crate::graph::tile::Tile;
use crate::graph::{Kind, Options, TaskId};
use crate::memory::{Arena, Buffer};
use crate::replay::{
    Bindings, Concurrency, Conditional, InstancePool, Plan, Recording, Visibility,
};
use crate::sync::Mutex;
use crate::{Result, WorkerType};

/// This many launches of a graph run at once for each worker that its tasks can use. With two, a
/// worker has its next task at hand when one ends.
const LAUNCHES_PER_WORKER: usize = 2;

/// A capture in progress.
pub(crate) struct Capture {
    recording: Recording,
    is_reentrant: bool,
    /// The arena buffers that it keeps allocated, and those of them that it has allocated itself.
    kept: FxHashSet<Buffer>,
    own: FxHashSet<Buffer>,
}

impl Capture {
    /// Keeps the arena buffers that hold the fixed ones among `tiles`.
    fn keep(&mut self, arena: &Arena, tiles: impl Iterator<Item = Tile>) -> Result<()> {
        let is_fixed =
            |tile: &Tile| arena.contains(tile.start) && !self.recording.is_declared(tile);
        let fixed: Vec<_> = tiles.filter(is_fixed).collect();
        fixed.iter().try_for_each(|tile| arena.check(tile, &mut 0))?;
        for tile in fixed {
            self.kept.insert(arena.keep_for_graph(tile, |buffer| self.kept.contains(&buffer))?);
        }
        Ok(())
    }

    fn take_buffers(&mut self, completion: &Arc<Completion>) -> KeptBuffers {
        let used = self.kept.drain().filter(|buffer| !self.own.contains(buffer)).collect();
        KeptBuffers {
            used,
            own: self.own.drain().collect(),
            completion: Arc::downgrade(completion),
        }
    }
}

/// Who captures: a thread, and the task that it runs or else 0.
type Capturer = (u64, u64);

fn capturer(context: Context<'_>) -> Option<Capturer> {
    match context {
        Context::Outside => Some((thread_key(), 0)),
        Context::Task(running) => Some((thread_key(), running.hold.id())),
        Context::Callback(_) | Context::Guest => None,
    }
}

/// The part of the engine that records captures and makes graphs.
pub(crate) struct Captures {
    pub(crate) life: Arc<Lifecycle>,
    pub(crate) executors: Arc<Executors>,
    pub(crate) completion: Arc<Completion>,
    pub(crate) buffers: Arc<Buffers>,
    pub(crate) waits: Arc<Waits>,
    pub(crate) open: Mutex<FxHashMap<Capturer, Capture>>,
    /// The length of `open`.
    pub(crate) count: AtomicUsize,
    /// How many graphs there have been.
    pub(crate) graphs: AtomicU64,
}

fn not_capturing() -> crate::Error {
    error!(InvalidArgument, "this thread is not capturing")
}

/// Refuses the options that can be given only to a node which runs once.
fn check_capturable(task: &Task<'_>) -> Result<()> {
    ensure!(task.job.is_none(), "a captured task cannot have a `job`: give that to each launch");
    ensure!(
        task.on_complete.is_none() && !task.notify,
        "a task with a callback or DIST_TASK_NOTIFY cannot be captured"
    );
    Ok(())
}

/// `arg` as an argument or a temporary of a graph.
fn declarable(arg: &Arg) -> Result<Arg> {
    ensure!(arg.access <= Access::InOut as u32, "it is not DIST_IN, DIST_OUT or DIST_INOUT");
    let bytes = Plan::contiguous_bytes(arg).filter(|_| arg.flags & !Arg::NO_COPY == 0);
    let bytes = bytes.ok_or_else(|| error!(InvalidArgument, "it is not a contiguous range"))?;
    ensure!(arg.ptr.addr().checked_add(bytes).is_some(), "its size overflows");
    Ok(Arg { bytes, rows: 0, stride: 0, ..*arg })
}

impl Captures {
    /// Whether the caller, which is in `context`, is capturing.
    #[inline]
    pub(crate) fn is_on(&self, context: Context<'_>) -> bool {
        self.count.load(Relaxed) != 0 && self.has_capture(context)
    }

    #[inline(never)]
    fn has_capture(&self, context: Context<'_>) -> bool {
        capturer(context).is_some_and(|key| self.open.lock().contains_key(&key))
    }

    fn change<R>(&self, change: impl FnOnce(&mut FxHashMap<Capturer, Capture>) -> R) -> R {
        let mut open = self.open.lock();
        let result = change(&mut open);
        self.count.store(open.len(), Relaxed);
        result
    }

    /// Starts to record, and not run, the tasks that this thread submits. The launches of the graph
    /// will run in turn.
    pub fn begin(&self) -> Result<()> {
        self.life.check_running()?;
        ensure!(
            !self.life.context().is_inside(),
            "inside a task or a callback a capture cannot begin like this; a task can call \
             `dist_worker_capture_begin_with`"
        );
        self.open_capture(&[], false)
    }

    /// The same for a re-entrant graph, which has `args`.
    pub fn begin_with(&self, args: &[Arg]) -> Result<()> {
        self.life.check_running()?;
        let declare = |(index, arg): (usize, &Arg)| {
            ensure!(!arg.ptr.is_null() || arg.bytes == 0, "argument {index} is NULL");
            declarable(arg).map_err(|why| why.within(format_args!("argument {index}")))
        };
        self.open_capture(&args.iter().enumerate().map(declare).collect::<Result<Vec<_>>>()?, true)
    }

    fn open_capture(&self, args: &[Arg], is_reentrant: bool) -> Result<()> {
        let key = capturer(self.life.context()).ok_or_else(|| {
            error!(
                InvalidArgument,
                "a capture cannot begin inside a callback, or a task of another worker"
            )
        })?;
        ensure!(!self.is_on(self.life.context()), "this thread is capturing already");
        let recording = Recording::new(args, self.visibility())?;
        let (kept, own) = Default::default();
        let abandoned: Vec<_> = self.change(|open| {
            open.insert(key, Capture { recording, is_reentrant, kept, own });
            open.extract_if(|&(_, task), _| {
                task != 0 && self.completion.graph.table.has_ended(task)
            })
            .collect()
        });
        for (_, mut capture) in abandoned {
            drop(capture.take_buffers(&self.completion));
        }
        Ok(())
    }

    pub(super) fn visibility(&self) -> Visibility {
        let hosts_stage = self.executors.hosts.as_ref().is_some_and(|it| it.staged_at_once() != 0);
        Visibility { shared: self.buffers.arena.region().mapping_addresses(), hosts_stage }
    }

    fn with_capture<R>(&self, change: impl FnOnce(&mut Capture) -> Result<R>) -> Result<R> {
        self.life.check_running()?;
        let (key, mut open) = (capturer(self.life.context()), self.open.lock());
        change(key.and_then(|key| open.get_mut(&key)).ok_or_else(not_capturing)?)
    }

    /// Declares a temporary of this thread's capture, and gives the address by which tasks name it: a
    /// placeholder if `buffer` is NULL, and otherwise its own.
    pub fn temporary(&self, buffer: Arg) -> Result<*mut c_void> {
        let Arg { ptr, bytes, .. } = declarable(&buffer).map_err(|why| why.within("`buffer`"))?;
        let start = self.with_capture(|it| it.recording.add_temporary(ptr.addr(), bytes))?;
        Ok(if ptr.is_null() { buffer.at(start).ptr } else { ptr })
    }

    /// Records a task that has been checked.
    #[inline(never)]
    pub(crate) fn add_task(&self, checked: CheckedTask, mut task: Task<'_>) -> Result<TaskId> {
        ensure!(checked.spec.kind != Kind::Event, "an event cannot be captured");
        check_capturable(&task)?;
        let (mut args, mut new) = (task.args.to_vec(), Vec::new());
        let recorded = self.place_new_buffers(&mut args, &mut new).and_then(|()| {
            self.with_capture(|capture| {
                capture.keep(&self.buffers.arena, args.iter().filter_map(Tile::of))?;
                capture.own.extend(&new);
                let CheckedTask { spec, options } = checked;
                capture.recording.add_task((spec, options), &args, task.params, task.after)
            })
        });
        // The graph is now their only owner, if they have one.
        self.buffers.free_scope(None, new);
        if let (Ok(_), Args::Mutable(given)) = (&recorded, &mut task.args) {
            given.iter_mut().zip(args).for_each(|(given, placed)| given.ptr = placed.ptr);
        }
        recorded
    }

    /// Gives each of `args` that asks for a buffer a temporary, or else one that it adds to `new`.
    fn place_new_buffers(&self, args: &mut [Arg], new: &mut Vec<Buffer>) -> Result<()> {
        for arg in args.iter_mut().filter(|arg| arg.asks_for_buffer()) {
            let Some(bytes) = Tile::of(arg).map(|tile| tile.end()) else { continue };
            let temporary = self.with_capture(|it| {
                it.is_reentrant.then(|| it.recording.add_temporary(0, bytes)).transpose()
            })?;
            *arg = arg.at(match temporary {
                Some(placeholder) => placeholder,
                None => new.push_mut(self.waits.allocate(bytes)?).address,
            });
        }
        Ok(())
    }

    /// Records a launch of `graph` that has been checked.
    pub(super) fn add_launch(
        &self,
        graph: &Graph,
        bindings: &Bindings,
        (task, options): (&Task<'_>, Options),
    ) -> Result<TaskId> {
        check_capturable(task)?;
        ensure!(task.results.is_empty(), "a launch that has `results` cannot be captured");
        let (plan, own) = (&graph.executable().plan, &graph.buffers.own);
        self.with_capture(|capture| {
            let bound = plan.bound_arguments(bindings).filter_map(|arg| Tile::of(&arg));
            capture.keep(&self.buffers.arena, bound.chain(plan.tiles()))?;
            capture.own.extend(own.iter().filter(|buffer| capture.kept.contains(buffer)));
            capture.recording.add_launch(plan, bindings, options, task.after)
        })
    }

    /// Begins a branch or a loop in this thread's capture, and its first body.
    pub fn conditional_begin(&self, kind: Conditional, condition: *const i32) -> Result<()> {
        ensure!(!condition.is_null(), "`condition` is NULL");
        let condition = Arg::new(condition.cast_mut().cast(), size_of::<i32>(), Access::In);
        declarable(&condition)?;
        self.with_capture(|capture| {
            capture.keep(&self.buffers.arena, Tile::of(&condition).into_iter())?;
            capture.recording.begin_conditional(kind, condition)
        })
    }

    /// Ends a body of the innermost branch, and begins its next.
    pub fn conditional_next(&self) -> Result<()> {
        self.with_capture(|capture| capture.recording.next_body())
    }

    /// Ends the innermost branch or loop, and gives its id.
    pub fn conditional_end(&self) -> Result<TaskId> {
        self.with_capture(|capture| capture.recording.end_subgraph())
    }

    /// Ends this thread's capture, whether or not that gives a graph.
    pub fn end(&self) -> Result<Graph> {
        self.life.check_running()?;
        let key = capturer(self.life.context());
        let mut capture = self.change(|open| open.remove(&key?)).ok_or_else(not_capturing)?;
        // The graph lets go of them even if it is never whole.
        let mut graph = self.empty_graph(Arc::new(capture.take_buffers(&self.completion)));
        graph.executable =
            Some(self.instantiate(capture.recording.finish()?, capture.is_reentrant)?);
        Ok(graph)
    }

    pub(super) fn empty_graph(&self, buffers: Arc<KeptBuffers>) -> Graph {
        Graph {
            engine: Engine::of(&self.life),
            executable: None,
            buffers,
            variants: Mutex::default(),
        }
    }

    /// Gives `plan` its first instance.
    pub(super) fn instantiate(&self, plan: Plan, is_reentrant: bool) -> Result<Arc<Executable>> {
        let concurrency = match is_reentrant {
            true => Concurrency::About(LAUNCHES_PER_WORKER * self.workers_for(&plan).max(1)),
            false => Concurrency::InTurn,
        };
        let plan = Arc::new(plan);
        let first = self.completion.launches.new_instance(&plan, |it| self.waits.allocate(it))?;
        let pool = InstancePool::new(first, concurrency);
        let serial = self.graphs.fetch_add(1, Relaxed);
        Ok(Arc::new(Executable { plan, pool, serial }))
    }

    /// How many workers could run tasks of `plan`.
    fn workers_for(&self, plan: &Plan) -> usize {
        let mut is_used = [false; WorkerType::ALL.len()];
        plan.worker_types().for_each(|kind| is_used[kind as usize] = true);
        let counts =
            self.executors.workers_by_host().into_iter().flat_map(|it| it.into_iter().zip(is_used));
        counts.filter(|&(_, is_used)| is_used).map(|(count, _)| count as usize).sum()
    }
}
