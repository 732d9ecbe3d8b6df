//! Who waits for whom. It shows which tasks a wait needs, and which waits can never end.
//!
//! A node *holds up* its successors and its parent. To those edges of the task graph, a task that
//! goes to sleep in a wait adds its own: the awaited task holds it up; it holds up the tasks beneath
//! it on its thread's stack; and it holds up the tasks that are pinned to its thread. Edges between
//! a task and its ancestors are left out, as they add nothing, so plain recursion adds none.

use std::collections::hash_map::Entry;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use rustc_hash::FxHashMap;
use smallvec::SmallVec;

use super::rivals::Rivals;
use super::{Goal, Waits};
use crate::Result;
use crate::engine::context::{Context, Running};
use crate::engine::task_graph::{is_nested_in, is_over};
use crate::error::error;
use crate::exec::threads::Topic;
use crate::graph::{Kind, Node, Options, Phase, Table};
use crate::sync::Mutex;

/// The most tasks that an error names of a cycle.
const MOST_NAMED: usize = 8;

type Ids = SmallVec<[u64; 4]>;

/// `first` holds up `then`.
#[derive(Clone, Copy, PartialEq)]
struct Edge {
    first: u64,
    then: u64,
    /// Whether the edge belongs to a wait with a timeout, and so disappears by itself.
    is_timed: bool,
}

#[derive(Default)]
pub(crate) struct Sleepers {
    /// By `Edge::first`.
    edges: FxHashMap<u64, SmallVec<[Edge; 1]>>,
    /// The pool threads of the waiting tasks. A group may have several.
    threads: FxHashMap<u64, SmallVec<[usize; 1]>>,
    /// For each task, the number of edges that lead to it or to a task that is nested in it.
    entered: FxHashMap<u64, usize>,
    /// The tasks that wait for room in the arena.
    allocating: Vec<u64>,
}

#[derive(Default)]
pub(crate) struct WaitGraph {
    sleepers: Mutex<Sleepers>,
    version: AtomicU64,
}

impl WaitGraph {
    /// It rises with each new edge.
    pub(super) fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }
}

/// What one task has added to the graph. Dropping it takes that out again.
pub(crate) struct Registration<'a> {
    graph: &'a WaitGraph,
    task: u64,
    edges: SmallVec<[Edge; 1]>,
    /// Its share of `Sleepers::entered`.
    entered: Vec<u64>,
    thread: Option<usize>,
    is_allocating: bool,
}

fn remove_one<A: smallvec::Array<Item: PartialEq>>(
    map: &mut FxHashMap<u64, SmallVec<A>>,
    key: u64,
    item: A::Item,
) {
    if let Entry::Occupied(mut list) = map.entry(key) {
        list.get().iter().position(|it| *it == item).map(|at| list.get_mut().swap_remove(at));
        if list.get().is_empty() {
            list.remove();
        }
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        let sleepers = &mut *self.graph.sleepers.lock();
        self.edges.iter().for_each(|&edge| remove_one(&mut sleepers.edges, edge.first, edge));
        self.thread.inspect(|&thread| remove_one(&mut sleepers.threads, self.task, thread));
        for id in &self.entered {
            if let Entry::Occupied(mut count) = sleepers.entered.entry(*id) {
                *count.get_mut() -= 1;
                (*count.get() == 0).then(|| count.remove());
            }
        }
        if self.is_allocating {
            let at = sleepers.allocating.iter().position(|&task| task == self.task);
            at.map(|at| sleepers.allocating.swap_remove(at));
        }
    }
}

/// The nodes that `node` holds up by the edges of the task graph.
fn held_up_directly(node: &Node) -> Ids {
    node.successors().chain(node.parent()).map(Node::id).collect()
}

/// Finds out whether a goal needs a task, and remembers what it has learnt on the way.
pub(crate) struct Needs {
    known: FxHashMap<u64, bool>,
    /// How many more nodes it may look at. After that no further task counts as needed.
    budget: usize,
    /// The task that is waiting, if any. What lies behind it is of no use to it.
    waiter: Option<u64>,
}

impl Needs {
    /// A search that is cheap beside a sleep. It is for tasks that another thread can run instead.
    #[inline]
    pub(super) fn brief(waiter: Option<u64>) -> Self {
        Self { known: FxHashMap::default(), budget: 256, waiter }
    }

    /// Whether `goal` cannot be reached before task `id` has ended.
    pub(crate) fn contains(&mut self, table: &Table, goal: &impl Goal, id: u64) -> bool {
        self.search(table, goal, id, |_, _| ())
    }

    /// A depth-first search, in which a node is known not to be needed until the path has led from
    /// it to the goal. `more` adds the nodes that one holds up by other edges than the task graph's.
    fn search(
        &mut self,
        table: &Table,
        goal: &impl Goal,
        id: u64,
        more: impl Fn(u64, &mut Ids),
    ) -> bool {
        let mut path: SmallVec<[(u64, Ids); 4]> = smallvec::smallvec![(0, Ids::from_slice(&[id]))];
        while let Some((_, next)) = path.last_mut() {
            let Some(id) = next.pop() else {
                path.pop();
                continue;
            };
            match self.known.get(&id) {
                Some(true) => break,
                Some(false) => continue,
                None if self.budget == 0 => return false,
                None if self.waiter == Some(id) => continue,
                None => self.budget -= 1,
            }
            let Some(locked) = table.lock(id) else { continue };
            if goal.includes(locked.node()) {
                break;
            }
            let mut next = held_up_directly(locked.node());
            drop(locked);
            more(id, &mut next);
            self.known.insert(id, false);
            path.push((id, next));
        }
        self.known.extend(path.iter().skip(1).map(|&(id, _)| (id, true)));
        !path.is_empty()
    }
}

impl Waits {
    /// Adds the edges of the innermost task on this thread, which is about to block.
    fn add_edges(
        &self,
        sleepers: &mut Sleepers,
        running: &Running<'_>,
        awaited: Option<u64>,
        is_timed: bool,
    ) -> Registration<'_> {
        let task = running.hold.id();
        let stack = || self.life.contexts().filter_map(Context::task).map(|running| running.hold);
        let stacked =
            stack().zip(stack().skip(1)).filter(|(top, below)| !is_nested_in(top, below.id()));
        let stacked =
            stacked.map(|(top, below)| Edge { first: top.id(), then: below.id(), is_timed });
        let awaited = awaited.filter(|&id| !self.graph.descends(id, task));
        let edges: SmallVec<[_; 1]> =
            stacked.chain(awaited.map(|first| Edge { first, then: task, is_timed })).collect();
        edges.iter().for_each(|&edge| sleepers.edges.entry(edge.first).or_default().push(edge));
        let targets = stack().filter(|task| edges.iter().any(|edge| edge.then == task.id()));
        let entered: Vec<_> = targets.flat_map(|task| task.lineage().map(Node::id)).collect();
        entered.iter().for_each(|&id| *sleepers.entered.entry(id).or_default() += 1);
        let thread = running.thread_cx.thread;
        thread.inspect(|&thread| sleepers.threads.entry(task).or_default().push(thread));
        Registration { graph: &self.wait_graph, task, edges, entered, thread, is_allocating: false }
    }

    /// Notes that `running` goes to sleep until task `id` has ended, or refuses that with the cycle.
    pub(super) fn wait_for_task_in(
        &self,
        running: &Running<'_>,
        id: u64,
        is_timed: bool,
    ) -> Result<Registration<'_>> {
        let mut sleepers = self.wait_graph.sleepers.lock();
        // A cycle through a nested task needs an edge that leads back into this one.
        let task = running.hold.id();
        if !sleepers.entered.contains_key(&task) && self.graph.descends(id, task) {
            let registration = self.add_edges(&mut sleepers, running, None, is_timed);
            return Ok(registration);
        }
        drop(sleepers);
        self.graph.link_all();
        // One lock covers the edge and the search, so of two tasks that close a cycle one sees it.
        let mut sleepers = self.wait_graph.sleepers.lock();
        let mut registration = self.add_edges(&mut sleepers, running, Some(id), is_timed);
        let own = self.life.contexts().filter_map(Context::task).map(|running| running.hold.id());
        let held_up = self.held_up_by(&sleepers, own.collect());
        if held_up.contains_key(&id) {
            // At once, so that the other tasks of the cycle are not refused as well.
            registration
                .edges
                .drain(..)
                .for_each(|edge| remove_one(&mut sleepers.edges, edge.first, edge));
            drop(sleepers);
            return Err(error!(
                InvalidArgument,
                "task {id} cannot end before the task that waits for it: {}",
                self.describe_cycle(running, id, &held_up)
            ));
        }
        drop(sleepers);
        if !is_timed {
            self.wait_graph.version.fetch_add(1, Relaxed);
            self.graph.waiters.wake(Topic::Memory);
        }
        Ok(registration)
    }

    /// Notes that `running` waits for room in the arena.
    pub(super) fn wait_for_memory_in(&self, running: &Running<'_>) -> Registration<'_> {
        let mut sleepers = self.wait_graph.sleepers.lock();
        let mut registration = self.add_edges(&mut sleepers, running, None, false);
        sleepers.allocating.push(registration.task);
        registration.is_allocating = true;
        registration
    }

    /// [`Waits::held_up_by`] the tasks that wait for room in the arena.
    pub(super) fn held_up_by_allocations(&self) -> FxHashMap<u64, Option<u64>> {
        let sleepers = self.wait_graph.sleepers.lock();
        self.held_up_by(&sleepers, sleepers.allocating.clone())
    }

    /// The unfinished nodes that cannot end before one of `tasks` has, each with the node that holds
    /// it up, and those tasks themselves. It follows edges, so `link_all` comes first.
    fn held_up_by(&self, sleepers: &Sleepers, tasks: Vec<u64>) -> FxHashMap<u64, Option<u64>> {
        let mut found: FxHashMap<_, _> = tasks.iter().map(|&id| (id, None)).collect();
        let mut queue = std::collections::VecDeque::from(tasks);
        let gangs = std::cell::LazyCell::new(|| self.waiting_pinned_gangs());
        let rivals = Rivals::new(&self.graph.table);
        while let Some(id) = queue.pop_front() {
            let Some(mut next) = self.graph.table.lock(id).map(|it| held_up_directly(it.node()))
            else {
                continue;
            };
            // Whoever waited for a task that has been cancelled is about to go on.
            let edges = sleepers.edges.get(&id).filter(|_| !is_over(&self.graph.table, id));
            let edges = edges.into_iter().flatten();
            next.extend(edges.filter(|edge| !edge.is_timed).map(|edge| edge.then));
            for thread in sleepers.threads.get(&id).into_iter().flatten() {
                next.extend(gangs.iter().filter(|gang| gang.1.contains(thread)).map(|gang| gang.0));
            }
            rivals.add_held_up_by(id, &mut next);
            for later in next {
                if let Entry::Vacant(entry) = found.entry(later) {
                    entry.insert(Some(id));
                    queue.push_back(later);
                }
            }
        }
        found
    }

    /// The pinned groups of threads that have not started, each with its threads. A blocked thread
    /// runs the single tasks that are needed, so only these can close a cycle.
    fn waiting_pinned_gangs(&self) -> Vec<(u64, std::ops::Range<usize>)> {
        let describe = |node: &Node| {
            let Options { pin, group_size, .. } = *node.options();
            let waits = node.kind() == Kind::Thread && node.state().phase() != Phase::Running;
            let first = pin.filter(|_| waits && group_size > 1)? as usize;
            Some((node.id(), first..first + group_size as usize))
        };
        let unfinished = self
            .graph
            .table
            .unfinished()
            .take_while(|_| self.executors.threads.has_pinned_gangs.load(Relaxed));
        unfinished.filter_map(|id| describe(self.graph.table.lock(id)?.node())).collect()
    }

    fn describe_cycle(
        &self,
        running: &Running<'_>,
        awaited: u64,
        held_up: &FxHashMap<u64, Option<u64>>,
    ) -> String {
        let cycle = std::iter::successors(Some(awaited), |id| held_up[id]);
        let labels = cycle.filter_map(|id| Some(self.graph.table.lock(id)?.node().label()));
        let labels = labels.filter(|label| label.kind != Kind::Join);
        let mut names: Vec<_> = labels.map(|label| self.registry.name(label)).collect();
        if names.len() > MOST_NAMED {
            let omitted = format!("{} more tasks in turn", names.len() - MOST_NAMED);
            names.splice(MOST_NAMED - 1..names.len() - 1, [omitted]);
        }
        format!(
            "{} would wait for {}",
            self.registry.name(running.hold.label()),
            names.join(", which needs ")
        )
    }

    /// Those of `tasks` that the `goal` of `running` needs, by any kind of edge. If it needs an open
    /// event, any task might be the one to complete that, so they all count. An event that is nested in
    /// `running` is more likely a device's: then only its other nested tasks count, unless the wait
    /// `has_stalled`.
    pub(super) fn needed_among(
        &self,
        running: &Running<'_>,
        goal: &impl Goal,
        mut tasks: Vec<u64>,
        has_stalled: bool,
    ) -> Vec<u64> {
        let waiter = running.hold.id();
        self.graph.link_all();
        let is_open =
            |&id: &u64| self.graph.table.lock(id).is_some_and(|node| node.signal.is_some());
        let (own_events, other_events): (Vec<_>, Vec<_>) = self
            .graph
            .table
            .unfinished()
            .filter(is_open)
            .partition(|&id| self.graph.descends(id, waiter));
        let sleepers = self.wait_graph.sleepers.lock();
        let mut needs = Needs { budget: usize::MAX, ..Needs::brief(Some(waiter)) };
        let rivals = Rivals::new(&self.graph.table);
        let more = |id, next: &mut Ids| {
            rivals.add_held_up_by(id, next);
            next.extend(sleepers.edges.get(&id).into_iter().flatten().map(|edge| edge.then));
            let threads = sleepers.threads.get(&id).into_iter().flatten();
            let inboxes = threads.filter_map(|&thread| self.executors.threads.inbox(Some(thread)));
            next.extend(inboxes.flat_map(|inbox| inbox.peek(usize::MAX)));
        };
        let mut is_needed = |id: &u64| needs.search(&self.graph.table, goal, *id, more);
        let needs_own_event = own_events.iter().any(&mut is_needed);
        if !(needs_own_event && has_stalled || other_events.iter().any(&mut is_needed)) {
            tasks.retain(|id| is_needed(id) || needs_own_event && self.graph.descends(*id, waiter));
        }
        tasks
    }
}
