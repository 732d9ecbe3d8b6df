//! What is stuck, and why.

use std::fmt::Write;
use std::mem::MaybeUninit;

use rustc_hash::FxHashMap;

use super::Engine;
use super::run::FIRST_THREAD;
use crate::Result;
use crate::call::Place;
use crate::clock::{self, MS};
use crate::graph::tile::Tile;
use crate::graph::{Flag, Guard, Kind, Node, Phase};

/// The most tasks listed that are not running, and the most reasons for each.
const MOST_TASKS: usize = 200;
const MOST_REASONS: usize = 4;

/// What `later` has to wait for `earlier` for.
fn conflict(earlier: &Node, later: &Node) -> String {
    let [room, other] = &mut [[MaybeUninit::uninit(); _]; 2];
    for (index, wanted) in later.args_in(room).iter().enumerate() {
        for held in earlier.args_in(other).iter().filter(|held| held.writes() || wanted.writes()) {
            if let Some(bytes) = Tile::of(held)
                .zip(Tile::of(wanted))
                .and_then(|(held, wanted)| held.first_overlap(&wanted))
            {
                let verb = if held.writes() { "writes" } else { "reads" };
                return format!(
                    "which {verb} {} bytes at {:#x} (argument {index})",
                    bytes.len(),
                    bytes.start
                );
            }
        }
    }
    match (earlier.kind(), later.kind()) {
        (Kind::Launch, _) | (_, Kind::Launch) => "by the graph's bytes or by `after`".into(),
        _ => "which is in its `after`".into(),
    }
}

impl Engine {
    /// The thread that `node` has started on, and how many milliseconds ago.
    pub(super) fn thread_of(&self, node: &Node) -> Option<(Place, u32)> {
        let (place, since) = node.whereabouts()?;
        Some((
            self.place(node.kind(), place.checked_sub(FIRST_THREAD)?),
            ((clock::coarse() / MS) as u32).wrapping_sub(since),
        ))
    }

    /// What a node is doing.
    fn activity(&self, locked: &Guard<'_>) -> String {
        let (node, state) = (locked.node(), locked.state());
        let (options, is_hosted) = (node.options(), node.kind() == Kind::Hosted);
        let kind = if is_hosted { options.target } else { node.kind().worker_type() };
        let ring =
            node.whereabouts().and_then(|(child, _)| self.child_places().nth(child as usize));
        let text = match (state.phase(), self.thread_of(node), ring) {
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
        self.check_usable()?;
        self.link_all();
        let children: Vec<_> = self.pools.iter().flat_map(|pool| pool.inspect().0).collect();
        let in_child = |id| {
            children.iter().any(|child| child.running.is_some_and(|(label, _)| label.id == id))
        };
        let mut tasks: Vec<_> = (self.table.unfinished().filter_map(|id| self.table.lock(id)))
            .map(|locked| {
                (
                    locked.state().phase() != Phase::Running,
                    locked.node().order(),
                    locked.node().id(),
                )
            })
            .collect();
        tasks.sort_unstable_by_key(|&(waits, order, _)| {
            (waits, order.root_seq, order.depth, order.seq)
        });
        let listed = tasks.len().min(tasks.partition_point(|task| !task.0) + MOST_TASKS);

        let mut reasons: FxHashMap<u64, (Vec<String>, usize)> =
            tasks[..listed].iter().map(|task| (task.2, Default::default())).collect();
        for locked in tasks.iter().filter_map(|task| self.table.lock(task.2)) {
            for later in locked.node().successors() {
                let Some((shown, count)) = reasons.get_mut(&later.id()) else { continue };
                *count += 1;
                if shown.len() < MOST_REASONS {
                    shown.push(format!(
                        "{}, {}",
                        self.name(locked.node().label()),
                        conflict(locked.node(), later)
                    ));
                }
            }
        }

        let mut text = format!(
            "{} unfinished tasks; {} failures have yet to be reported\n",
            tasks.len(),
            self.failures.unreported()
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
                    self.name(label),
                    child.place,
                    age / MS
                ));
            }
        }
        for &(.., id) in tasks[..listed].iter().filter(|task| !in_child(task.2)) {
            let Some((label, activity)) =
                self.table.lock(id).map(|locked| (locked.node().label(), self.activity(&locked)))
            else {
                continue;
            };
            line(format_args!("{} {activity}", self.name(label)));
            let (shown, count) = &reasons[&id];
            shown.iter().for_each(|reason| line(format_args!("  it waits for {reason}")));
            if *count > shown.len() {
                line(format_args!("  and for {} more", count - shown.len()));
            }
        }
        if listed < tasks.len() {
            line(format_args!("and {} later tasks", tasks.len() - listed));
        }
        Ok(text)
    }
}
