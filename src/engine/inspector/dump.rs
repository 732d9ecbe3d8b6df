//! What is stuck, and why.

use std::fmt::Write;

use rustc_hash::{FxHashMap, FxHashSet};

use super::Inspector;
use crate::Result;
use crate::call::Arg;
use crate::clock::MS;
use crate::graph::tile::Tile;
use crate::graph::tracker::TileIndex;
use crate::graph::{ArgList, Flag, Guard, Kind, Label, Phase, Table};

/// The most tasks listed that are not running, and the most reasons for each.
const MOST_TASKS: usize = 200;
const MOST_REASONS: usize = 4;

/// A node's name and arguments, which outlast its lock.
struct Snapshot {
    label: Label,
    args: ArgList,
}

impl Snapshot {
    fn of(locked: &Guard<'_>) -> Self {
        let node = locked.node();
        Self { label: node.label(), args: node.args().into() }
    }
}

/// The first argument of `later` that conflicts with one of `earlier`, in words.
fn shared_bytes(earlier: &[Arg], later: &[Arg]) -> Option<String> {
    // What a reader has to wait for, and what a writer has to.
    let hazards = |writes: bool| earlier.iter().filter(move |held| held.writes() || writes);
    let indices = [false, true].map(|writes| TileIndex::new(hazards(writes).filter_map(Tile::of)));
    later.iter().enumerate().find_map(|(index, arg)| {
        let wanted = Tile::of(arg).filter(|it| indices[usize::from(arg.writes())].overlaps(it))?;
        let (held, bytes) = hazards(arg.writes())
            .find_map(|held| Some((held, Tile::of(held)?.first_overlap(&wanted)?)))?;
        let verb = if held.writes() { "writes" } else { "reads" };
        Some(format!("which {verb} {} bytes at {:#x} (argument {index})", bytes.len(), bytes.start))
    })
}

/// What `later` has to wait for `earlier` for.
fn conflict(earlier: &Snapshot, later: &Snapshot) -> String {
    let otherwise = match (earlier.label.kind, later.label.kind) {
        (Kind::Launch, _) | (_, Kind::Launch) => "by the graph's bytes or by `after`",
        _ => "which is in its `after`",
    };
    shared_bytes(&earlier.args, &later.args).unwrap_or_else(|| otherwise.into())
}

/// The edges that lead to some tasks, directly or through joins.
struct Predecessors {
    of_tasks: FxHashMap<u64, Vec<u64>>,
    of_joins: FxHashMap<u64, Vec<u64>>,
}

impl Predecessors {
    fn find(table: &Table, tasks: impl Iterator<Item = u64>) -> Self {
        let mut of_tasks: FxHashMap<_, _> = tasks.map(|id| (id, Vec::new())).collect();
        let mut of_joins = FxHashMap::<_, Vec<_>>::default();
        for locked in table.unfinished().filter_map(|id| table.lock(id)) {
            for later in locked.node().successors() {
                let list = match later.kind() {
                    Kind::Join => Some(of_joins.entry(later.id()).or_default()),
                    _ => of_tasks.get_mut(&later.id()),
                };
                list.into_iter().for_each(|list| list.push(locked.node().id()));
            }
        }
        Self { of_tasks, of_joins }
    }

    /// All that `task` waits for, joins included.
    fn of(&self, task: u64) -> FxHashSet<u64> {
        let (mut next, mut found) = (self.of_tasks[&task].clone(), FxHashSet::default());
        while let Some(id) = next.pop() {
            if found.insert(id) {
                next.extend(self.of_joins.get(&id).into_iter().flatten());
            }
        }
        found
    }
}

impl Inspector {
    /// What a node is doing.
    fn activity(&self, locked: &Guard<'_>) -> String {
        let (node, state) = (locked.node(), locked.state());
        let (options, is_hosted) = (node.options(), node.kind() == Kind::Hosted);
        let kind = if is_hosted { options.target } else { node.kind().worker_type() };
        let ring = node
            .whereabouts()
            .and_then(|(child, _)| self.executors.child_places().nth(child as usize));
        let text = match (state.phase(), self.executors.thread_of(node), ring) {
            _ if is_hosted && let Some((_, host)) = node.whereabouts() => {
                format!("has been sent to host {host}")
            }
            (Phase::Running, Some((place, ms)), _) if state.has(Flag::Resting) => {
                format!(
                    "started on {place} {ms} ms ago, and is blocked in a wait or on its nested tasks"
                )
            }
            (Phase::Running, Some((place, ms)), _) => format!("is running on {place} for {ms} ms"),
            (Phase::Running, ..) if node.kind() == Kind::Launch => "has started its tasks".into(),
            (Phase::Ready, ..) if node.kind() == Kind::Launch => {
                "is ready, and waits for another launch of its graph to end".into()
            }
            (Phase::Running, ..) => "has started".into(),
            (_, _, Some(place)) => format!("is queued on {place}"),
            (Phase::Waiting, ..) if locked.signal.is_some() => "has not been completed".into(),
            (Phase::Waiting, ..) => "is waiting".into(),
            _ => match (options.group_size, options.pin) {
                (1, None) => format!("is ready, and waits for a {kind}"),
                (1, Some(index)) => format!("is ready, and waits for {kind} {index}"),
                (size, _) => format!("is ready, and waits for {size} {kind}s at once"),
            },
        };
        let doomed =
            if state.has(Flag::Faulted) { " (it has failed or was cancelled)" } else { "" };
        text + doomed
    }

    /// Each running task with its worker and age, and each waiting task with what it waits for.
    pub fn dump(&self) -> Result<String> {
        self.life.check_usable()?;
        self.graph.link_all();
        let children: Vec<_> =
            self.executors.pools.iter().flat_map(|pool| pool.inspect().0).collect();
        let in_child = |id| {
            children.iter().any(|child| child.running.is_some_and(|(label, _)| label.id == id))
        };
        let mut tasks: Vec<_> = (self
            .graph
            .table
            .unfinished()
            .filter_map(|id| self.graph.table.lock(id)))
        .filter(|locked| locked.node().kind() != Kind::Join)
        .map(|locked| {
            (locked.state().phase() != Phase::Running, locked.node().order(), locked.node().id())
        })
        .collect();
        tasks.sort_unstable_by_key(|&(waits, order, _)| {
            (waits, order.root_seq, order.depth, order.seq)
        });
        let listed = tasks.len().min(tasks.partition_point(|task| !task.0) + MOST_TASKS);

        let predecessors =
            Predecessors::find(&self.graph.table, tasks[..listed].iter().map(|task| task.2));
        let places: FxHashMap<_, _> =
            tasks.iter().enumerate().map(|(at, task)| (task.2, at)).collect();

        let mut text = format!(
            "{} unfinished tasks; {} failures have yet to be reported\n",
            tasks.len(),
            self.graph.failures.unreported()
        );
        let mut line = |line: std::fmt::Arguments<'_>| _ = writeln!(text, "{line}");
        for child in &children {
            let pid = child.pid.map_or("no process".into(), |pid| format!("pid {pid}"));
            line(format_args!(
                "{}: {pid}, {}, {} tasks in its mailbox",
                child.place, child.state, child.in_ring
            ));
            if let Some((label, age)) = child.running {
                line(format_args!(
                    "  {} is running on {} for {} ms",
                    self.registry.name(label),
                    child.place,
                    age / MS
                ));
            }
        }
        for &(.., id) in tasks[..listed].iter().filter(|task| !in_child(task.2)) {
            let Some((task, activity)) = self
                .graph
                .table
                .lock(id)
                .map(|locked| (Snapshot::of(&locked), self.activity(&locked)))
            else {
                continue;
            };
            let activity = self.completion.devices.activity(id).unwrap_or(activity);
            line(format_args!("{} {activity}", self.registry.name(task.label)));
            let mut awaited: Vec<_> =
                predecessors.of(id).iter().filter_map(|id| places.get(id)).collect();
            awaited.sort_unstable();
            for &&at in awaited.iter().take(MOST_REASONS) {
                if let Some(earlier) =
                    self.graph.table.lock(tasks[at].2).map(|it| Snapshot::of(&it))
                {
                    let (name, conflict) =
                        (self.registry.name(earlier.label), conflict(&earlier, &task));
                    line(format_args!("  it waits for {name}, {conflict}"));
                }
            }
            if awaited.len() > MOST_REASONS {
                line(format_args!("  and for {} more", awaited.len() - MOST_REASONS));
            }
        }
        if listed < tasks.len() {
            line(format_args!("and {} later tasks", tasks.len() - listed));
        }
        Ok(text)
    }
}
