//! What is fixed about a node when it is submitted.

use std::fmt;
use std::sync::Arc;

use super::tile::Tile;
use super::tracker::TileIndex;
use super::{Client, Node};
use crate::call::Arg;
use crate::error::ensure;
use crate::{Error, WorkerType};

/// Names a task or an event of one worker. Never 0, and in no particular order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(transparent)]
pub struct TaskId(pub u64);

type Callback = dyn FnOnce(TaskId, Result<(), &Error>) + Send;
type CallbackFn = fn([usize; 2], TaskId, Result<(), &Error>);

/// An object that is told of the end of one task.
pub(crate) trait Listener: Send + Sync {
    fn task_has_ended(self: Arc<Self>, task: TaskId, outcome: Result<(), &Error>);
}

/// Runs once when a task has ended, on whichever thread ends it.
pub struct OnComplete(Form);

/// A box is freed on another thread than made it, which costs about as much as an empty task. So the
/// commonest callbacks have none.
enum Form {
    Boxed(Box<Callback>),
    Function(CallbackFn, [usize; 2]),
    Listener(Arc<dyn Listener>),
}

impl OnComplete {
    /// `callback` is given the task and its outcome. It must be quick, and cannot wait for tasks.
    pub fn new(callback: impl FnOnce(TaskId, Result<(), &Error>) + Send + 'static) -> Self {
        Self(Form::Boxed(Box::new(callback)))
    }

    /// The same for a `function` that is given `words` first.
    #[inline]
    pub(crate) fn of_function(function: CallbackFn, words: [usize; 2]) -> Self {
        Self(Form::Function(function, words))
    }

    #[inline]
    pub(crate) fn of_listener(listener: Arc<dyn Listener>) -> Self {
        Self(Form::Listener(listener))
    }

    #[inline]
    pub(crate) fn call(self, task: TaskId, outcome: Result<(), &Error>) {
        match self.0 {
            Form::Boxed(callback) => callback(task, outcome),
            Form::Function(function, words) => function(words, task, outcome),
            Form::Listener(listener) => listener.task_has_ended(task, outcome),
        }
    }
}

impl fmt::Debug for OnComplete {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("OnComplete")
    }
}

/// What happens when a node's turn comes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Its function runs in a chip's process.
    Chip,
    /// Its function runs in a sub worker.
    Sub,
    /// Its function runs on a thread.
    #[default]
    Thread,
    /// As `Thread`, but it is a chip task of a level 2 worker.
    LocalChip,
    /// It ends, once it has been completed from outside too.
    Event,
    /// The arena buffer that is its argument is released.
    Free,
    /// The tasks of a captured graph run, nested in it.
    Launch,
    /// It is handed to a worker of the level below.
    Hosted,
    /// As `Thread`, but the worker above has sent it as a `DIST_WORKER_DIST` task.
    Orchestration,
    /// It ends. It stands for its predecessors, so that many tasks need one edge for them all.
    Join,
}

impl Kind {
    pub(crate) fn worker_type(self) -> WorkerType {
        match self {
            Self::Chip | Self::LocalChip => WorkerType::Chip,
            Self::Sub => WorkerType::Sub,
            Self::Hosted | Self::Orchestration => WorkerType::Dist,
            _ => WorkerType::Thread,
        }
    }

    /// The index of the pool of children that runs it, if one does.
    #[inline]
    pub(crate) fn pool(self) -> Option<usize> {
        matches!(self, Self::Chip | Self::Sub).then_some(self as usize)
    }
}

/// The part that every node needs, small enough for the slot's first cache line.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C, packed(2))]
pub(crate) struct Spec {
    pub(crate) callable: u32,
    pub(crate) kind: Kind,
    pub(crate) traits: u8,
}

impl Spec {
    /// Its `Options` are not the default.
    pub(crate) const OPTIONS: u8 = 1;
    /// Some argument has to be copied for a child.
    pub(crate) const STAGED: u8 = 2;
    pub(crate) const TRACED: u8 = 4;
    /// It has a callback.
    pub(crate) const CALLS_BACK: u8 = 8;
    /// It has a hold on its parent.
    pub(super) const HOLDS_PARENT: u8 = 16;
    /// Its arguments and parameters are on the heap.
    pub(super) const SPILLED: u8 = 32;
    /// It is part of an inline replay, so the later tasks of its launch are not live yet: see
    /// `InstantiatedGraph`.
    pub(crate) const INLINE_REPLAY: u8 = 64;
    /// In place of `OPTIONS`, for a thread task whose only option is a timeout. That matters only once
    /// the task runs, so it is queued like any other.
    pub(crate) const TIMED: u8 = 128;

    /// The callable of a node that has none.
    pub(crate) const NO_CALLABLE: u32 = u32::MAX;
    pub(crate) const JOIN: Self = Self { callable: Self::NO_CALLABLE, kind: Kind::Join, traits: 0 };

    /// Whether it has any of `traits`.
    #[inline]
    pub(crate) fn has(self, traits: u8) -> bool {
        self.traits & traits != 0
    }

    /// Whether any thread may run it, in any order.
    #[inline]
    pub(crate) fn is_plain_thread(self) -> bool {
        self.kind == Kind::Thread && !self.has(Self::OPTIONS)
    }

    /// Whether it is a branch, a loop or a captured launch within a launch. Its `callable` then says
    /// which.
    #[inline]
    pub(crate) fn is_subgraph(self) -> bool {
        self.kind == Kind::Launch && self.callable != Self::NO_CALLABLE
    }

    /// Gives it `traits` if `wanted`.
    #[inline]
    pub(crate) fn set(&mut self, traits: u8, wanted: bool) {
        self.traits = self.traits & !traits | if wanted { traits } else { 0 };
    }
}

/// What a node needs of `exec/devices` when it is ready.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Gate {
    /// Nothing: it cannot tell where bytes are, or no task had used a device when it was submitted.
    None,
    /// Its arguments at home.
    Host,
    /// A write-back too, since it may use bytes of the nodes that it follows by their ids.
    HostAfter,
    /// Some arguments on its chip's device, and the others at home.
    Device,
}

/// The part that most nodes leave at its default.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Options {
    pub(crate) pin: Option<u32>,
    pub(crate) priority: i32,
    pub(crate) group_size: u32,
    pub(crate) max_retries: u32,
    /// In nanoseconds; 0 for none.
    pub(crate) timeout: u64,
    pub(crate) split_args: bool,
    pub(crate) notify: bool,
    /// For `Kind::Hosted`: what runs it in the end, and on which of the worker's hosts.
    pub(crate) target: WorkerType,
    pub(crate) host: Option<u16>,
    /// Its end may be reported while its results are on other hosts.
    pub(crate) is_relayed: bool,
    /// It may be called while the tokens of earlier tasks of its child are pending.
    pub(crate) is_streamed: bool,
    pub(crate) gate: Gate,
    /// With a gate: whether its end may be reported while bytes are on devices, and `Devices::epoch`
    /// at its submit.
    pub(crate) leaves_data: bool,
    pub(crate) epoch: u32,
    /// With a gate: whether it has `after`.
    pub(crate) follows_by_id: bool,
    /// It commutes or reduces: see `update_set.rs`.
    pub(crate) is_in_set: bool,
    /// Its last arguments describe a loop: see `loops.rs`.
    pub(crate) is_loop: bool,
}

impl Options {
    pub(crate) const NONE: Self = Self {
        pin: None,
        priority: 0,
        group_size: 1,
        max_retries: 0,
        timeout: 0,
        split_args: false,
        notify: false,
        target: WorkerType::Thread,
        host: None,
        is_relayed: false,
        is_streamed: false,
        gate: Gate::None,
        leaves_data: false,
        epoch: 0,
        follows_by_id: false,
        is_in_set: false,
        is_loop: false,
    };

    /// Whether they are [`Options::NONE`]. Inlined, so that it costs nothing where they are known.
    #[inline(always)]
    pub(crate) fn is_none(&self) -> bool {
        matches!(*self, Self::NONE)
    }

    /// Whether they say only where, when and for how long one worker runs the task.
    #[inline]
    pub(crate) fn is_placement_only(&self) -> bool {
        self.group_size == 1
            && self.max_retries == 0
            && !self.notify
            && self.gate != Gate::Device
            && !self.is_compound()
    }

    /// Whether they say only when and on which thread the task starts.
    #[inline]
    pub(crate) fn is_queueing_only(&self) -> bool {
        Self { priority: 0, pin: None, ..*self }.is_none()
    }

    /// Whether they say only when the task starts and for how long it may run.
    #[inline]
    pub(crate) fn is_timing_only(&self) -> bool {
        Self { priority: 0, timeout: 0, ..*self }.is_none()
    }

    /// Whether no other than a priority is set.
    #[inline]
    pub(crate) fn is_priority_only(&self) -> bool {
        Self { priority: 0, ..*self }.is_none()
    }

    /// Whether a timeout is the only one that is set.
    #[inline]
    pub(crate) fn is_timeout_only(&self) -> bool {
        self.timeout != 0 && Self { timeout: 0, ..*self }.is_none()
    }

    /// Whether the engine has work of its own to do when the task is ready and when it has run, so that
    /// an executor cannot start or end it alone.
    #[inline]
    pub(crate) fn is_compound(&self) -> bool {
        self.is_in_set || self.is_loop
    }
}

/// Refuses retries of a task that writes bytes which it reads.
pub(crate) fn check_retries(options: &Options, args: &[Arg]) -> crate::Result<()> {
    if options.max_retries != 0 {
        let written = args.iter().filter(|arg| arg.writes() && !arg.ptr.is_null());
        let written = TileIndex::new(written.filter_map(Tile::of));
        for (index, arg) in args.iter().enumerate().filter(|(_, arg)| arg.reads()) {
            ensure!(
                Tile::of(arg).is_none_or(|read| !written.overlaps(&read)),
                "the task cannot have `max_retries`: it writes bytes that it reads in argument {index}"
            );
        }
    }
    Ok(())
}

/// Refuses arguments of which the task would have two copies, if it may write to one. Their sizes
/// have been checked.
pub(crate) fn check_device_aliases(options: &Options, args: &[Arg]) -> crate::Result<()> {
    if !args.iter().any(Arg::is_on_device) {
        return Ok(());
    }
    let members = options.group_size as usize;
    ensure!(
        members == 1
            || options.split_args
            || !args.iter().any(|it| it.is_on_device() && it.writes()),
        "several members cannot write one argument on their devices; use DIST_TASK_SPLIT_ARGS"
    );
    // Members share the host's bytes, but not those of their devices.
    let each = if options.split_args { args.len() / members } else { args.len() };
    let copy = |index: usize| args[index].is_on_device().then(|| index / each);
    let data = || (0..args.len()).filter(|&it| args[it].is_data() && !args[it].ptr.is_null());
    let mut copies: smallvec::SmallVec<[_; 2]> = data().map(copy).collect();
    copies.sort_unstable();
    copies.dedup();
    for &writer in copies.iter().filter(|_| copies.len() > 1) {
        let written = data().filter(|&it| copy(it) == writer && args[it].writes());
        let written = TileIndex::new(written.filter_map(|it| Tile::of(&args[it])));
        for index in data().filter(|&it| copy(it) != writer) {
            ensure!(
                Tile::of(&args[index]).is_none_or(|tile| !written.overlaps(&tile)),
                "argument {index} overlaps bytes that the task writes elsewhere: on the host, or on a device"
            );
        }
    }
    Ok(())
}

/// Refuses a reducing argument that overlaps another.
pub(crate) fn check_reduced_apart(args: &[Arg]) -> crate::Result<()> {
    for (index, arg) in args.iter().enumerate().filter(|(_, arg)| arg.is_reduced()) {
        let Some(tile) = Tile::of(arg) else { continue };
        for (other, arg) in args.iter().enumerate().filter(|&(other, _)| other != index) {
            ensure!(
                Tile::of(arg).is_none_or(|its| !its.overlaps(&tile)),
                "argument {index} is reduced, perhaps in a private copy, so it cannot overlap \
                 argument {other}"
            );
        }
    }
    Ok(())
}

/// A node's place in submit order.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Order {
    /// Among the nodes of its domain, from 1. In a root domain it also names the shard: see [`shard_of`].
    pub(crate) seq: u64,
    /// The place of its outermost ancestor, or its own, in the submit order of all shards together.
    pub(crate) root_seq: u64,
    /// The number of its ancestors.
    pub(crate) depth: u32,
    /// Whom its failure belongs to, besides its parent.
    pub(crate) client: Client,
}

impl Order {
    /// That of node `seq` among those nested in `parent`, or of one from outside that has `root_seq`.
    #[inline(always)]
    pub(super) fn new(seq: u64, root_seq: u64, parent: Option<&Node>, client: Client) -> Self {
        let outer = parent.map(Node::order);
        let (root_seq, depth) = outer.map_or((root_seq, 0), |it| (it.root_seq, it.depth + 1));
        Self { seq, root_seq, depth, client }
    }

    /// That of node `seq` among those that the engine nests in `parent`.
    pub(crate) fn nested(seq: u64, parent: &Node) -> Self {
        Self::new(seq, 0, Some(parent), Client::NONE)
    }

    /// `seq` for a task from outside; 0 for a nested one.
    #[inline]
    pub(super) fn serial(self) -> u64 {
        if self.depth == 0 { self.seq } else { 0 }
    }
}

/// The bits of a root task's `seq` that count the tasks of its shard.
const SEQ_BITS: u32 = 58;

/// The `seq` before that of the first task in `shard`.
pub(super) fn first_seq(shard: usize) -> u64 {
    (shard as u64) << SEQ_BITS
}

/// The shard of the root task with this `seq`.
#[inline]
pub(crate) fn shard_of(seq: u64) -> usize {
    (seq >> SEQ_BITS) as usize
}

/// Enough to name a node after it has gone.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Label {
    pub(crate) id: u64,
    pub(crate) kind: Kind,
    pub(crate) callable: u32,
}
