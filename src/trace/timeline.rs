//! Turns the recorded events into tasks, the links between them, and what each worker did when.

use std::borrow::Cow;
use std::cmp::Reverse;
use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::event::{Event, Mark};
use super::excerpt::Names;
use super::joins::Joins;
use super::recorder::Recording;
use crate::call::Place;

/// What a span shows, or how a node ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    Succeeded,
    Failed,
    Marked(Mark),
}

impl Outcome {
    /// The word for an outcome that is no success.
    pub(super) fn failure_word(self) -> Option<&'static str> {
        match self {
            Self::Failed => Some("failed"),
            Self::Marked(Mark::Cancelled) => Some("cancelled"),
            Self::Marked(Mark::Lost) => Some("lost"),
            Self::Succeeded | Self::Marked(Mark::Event | Mark::Launch) => None,
        }
    }
}

/// What a node's name is taken from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum Label {
    Callable(u32),
    Event,
    Launch,
}

/// A run or a mark. Times are nanoseconds since the trace began.
pub(super) struct Span {
    pub(super) start: u64,
    pub(super) end: u64,
    /// The part of the span during which no run that started later was using the same worker.
    pub(super) own: u64,
    pub(super) node: u32,
    /// An index into `Timeline::lanes`; one past its end for a mark.
    pub(super) lane: u32,
    pub(super) outcome: Outcome,
}

/// A task, an event or a launch.
pub(super) struct Node {
    pub(super) id: u64,
    pub(super) label: Label,
    pub(super) outcome: Outcome,
    /// The span that starts first.
    pub(super) first: u32,
    /// The span that ends last.
    pub(super) last: u32,
    /// Its length on the critical path: the members of a group count once, and retries add up.
    pub(super) length: u64,
    pub(super) parent: Option<u32>,
}

/// One worker, which the timeline shows as a lane.
pub(super) struct Lane {
    pub(super) place: Place,
    pub(super) runs: u64,
    pub(super) busy: u64,
}

/// One chip's copies in one direction, which the timeline shows as a lane.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct CopyLane {
    host: u32,
    chip: u16,
    pub(super) is_out: bool,
}

/// The start, the end and the bytes of each copy of a lane.
pub(super) type Copies = Vec<([u64; 2], u64)>;

pub(super) struct Timeline<'a> {
    names: &'a Names,
    has_hosts: bool,
    pub(super) lanes: Vec<Lane>,
    /// By start, and the longer first, so that a span comes before those within it.
    pub(super) spans: Vec<Span>,
    pub(super) nodes: Vec<Node>,
    /// Pairs of a node and one that depends on it; sorted, without duplicates.
    pub(super) edges: Vec<(u32, u32)>,
    pub(super) joins: Joins,
    pub(super) transfers: BTreeMap<CopyLane, Copies>,
    pub(super) kept: usize,
    pub(super) dropped: u64,
    pub(super) clamped: u64,
}

impl<'a> Timeline<'a> {
    pub(super) fn new(recording: Recording, names: &'a Names, workers: &[Place]) -> Self {
        let Recording { events, dropped, clamped, hosts, .. } = recording;
        let mut timeline = Self {
            names,
            has_hosts: !hosts.is_empty(),
            lanes: workers.iter().map(|&place| Lane { place, runs: 0, busy: 0 }).collect(),
            spans: Vec::new(),
            nodes: Vec::new(),
            edges: Vec::new(),
            joins: Joins::default(),
            transfers: BTreeMap::new(),
            kept: events.len(),
            dropped,
            clamped,
        };
        let node_of = timeline.add_spans(&events, &hosts);
        timeline.add_links(&events, &node_of);
        drop((events, node_of));
        timeline.stretch_launches();
        timeline.spans.sort_unstable_by_key(|span| (span.start, Reverse(span.end), span.node));
        timeline.attribute_lane_time();
        timeline.sum_up_nodes();
        let through_joins = timeline.joins.edges(|node| timeline.extent(node)[1]);
        timeline.edges.extend(through_joins);
        timeline.edges.sort_unstable();
        timeline.edges.dedup();
        timeline
    }

    pub(super) fn name(&self, label: Label) -> Cow<'a, str> {
        match label {
            Label::Callable(id) => match self.names.get(&id) {
                Some(name) if !name.is_empty() => name.into(),
                Some(_) => format!("callable {id}").into(),
                None => {
                    crate::builtin::Builtin::of(id).map_or("(no callable)", |it| it.name()).into()
                }
            },
            Label::Event => "(event)".into(),
            Label::Launch => "(launch)".into(),
        }
    }

    pub(super) fn lane_name(&self, Lane { place, .. }: &Lane) -> String {
        if self.has_hosts { format!("host {}: {place}", place.host) } else { place.to_string() }
    }

    pub(super) fn copy_lane_name(&self, CopyLane { host, chip, is_out }: CopyLane) -> String {
        let host = if self.has_hosts { format!("host {host}: ") } else { String::new() };
        format!("{host}chip {chip}: copies {}", if is_out { "out" } else { "in" })
    }

    pub(super) fn is_run(&self, span: &Span) -> bool {
        (span.lane as usize) < self.lanes.len()
    }

    /// When the node's first span starts and its last one ends.
    pub(super) fn extent(&self, node: u32) -> [u64; 2] {
        let node = &self.nodes[node as usize];
        [self.spans[node.first as usize].start, self.spans[node.last as usize].end]
    }

    /// Pairs of a parent and its child.
    pub(super) fn nests(&self) -> impl Iterator<Item = (u32, u32)> + Clone {
        self.nodes.iter().zip(0..).filter_map(|(node, child)| Some((node.parent?, child)))
    }

    /// From the first start to the last end.
    pub(super) fn wall(&self) -> u64 {
        let end = self.spans.iter().map(|span| span.end).max().unwrap_or(0);
        end - self.spans.first().map_or(0, |span| span.start)
    }

    /// Gives the index of each task id.
    fn add_spans(&mut self, events: &[Event], hosts: &[(usize, u32)]) -> FxHashMap<u64, u32> {
        const MARKS: u32 = u32::MAX;
        let key = |place: Place| (place.host, place.worker_type as u8, place.index);
        let places = self.lanes.iter().map(|lane| key(lane.place));
        let mut lane_of: FxHashMap<_, u32> = places.zip(0..).collect();
        let mut node_of = FxHashMap::default();
        let host_at = |at| {
            let earlier = &hosts[..hosts.partition_point(|&(first, _)| first <= at)];
            earlier.last().map_or(0, |&(_, host)| host)
        };
        for (at, &event) in events.iter().enumerate() {
            let (id, label, [start, end], lane, outcome) = match event {
                Event::Run { task, callable, worker: (worker_type, index), times, ok } => {
                    let host = host_at(at);
                    let place = Place { worker_type, index: index.into(), device_id: -1, host };
                    let lane = *lane_of.entry(key(place)).or_insert_with(|| {
                        self.lanes.push(Lane { place, runs: 0, busy: 0 });
                        self.lanes.len() as u32 - 1
                    });
                    let outcome = if ok { Outcome::Succeeded } else { Outcome::Failed };
                    (task, Label::Callable(callable), times, lane, outcome)
                }
                Event::Mark { task, callable, what, time } => {
                    let label = match what {
                        Mark::Event => Label::Event,
                        Mark::Launch => Label::Launch,
                        Mark::Cancelled | Mark::Lost => Label::Callable(callable),
                    };
                    (task, label, [time; 2], MARKS, Outcome::Marked(what))
                }
                Event::Transfer { chip, is_in, bytes, times } => {
                    let lane = CopyLane { host: host_at(at), chip, is_out: !is_in };
                    self.transfers.entry(lane).or_default().push((times, bytes));
                    continue;
                }
                Event::Edge { .. } | Event::Join { .. } | Event::Nest { .. } => continue,
            };
            let node = *node_of.entry(id).or_insert_with(|| {
                let (first, last) = (0, 0);
                self.nodes.push(Node { id, label, outcome, first, last, length: 0, parent: None });
                self.nodes.len() as u32 - 1
            });
            self.spans.push(Span { start, end, own: 0, node, lane, outcome });
        }
        for span in self.spans.iter_mut().filter(|span| span.lane == MARKS) {
            span.lane = self.lanes.len() as u32;
        }
        node_of
    }

    fn add_links(&mut self, events: &[Event], node_of: &FxHashMap<u64, u32>) {
        let ends = |a, b| Some((*node_of.get(&a)?, *node_of.get(&b)?)).filter(|(a, b)| a != b);
        for &event in events {
            match event {
                Event::Edge { from, to } => self.edges.extend(ends(from, to)),
                Event::Nest { parent, child } => {
                    if let Some((parent, child)) = ends(parent, child) {
                        self.nodes[child as usize].parent = Some(parent);
                    }
                }
                Event::Join { .. }
                | Event::Run { .. }
                | Event::Mark { .. }
                | Event::Transfer { .. } => {}
            }
        }
        self.joins = Joins::new(events, node_of);
    }

    /// A launch is marked when it ends. It starts with the first of its tasks.
    fn stretch_launches(&mut self) {
        let mut starts = FxHashMap::default();
        for span in &self.spans {
            let parent = self.nodes[span.node as usize].parent;
            if let Some(launch) = parent.filter(|&p| self.nodes[p as usize].label == Label::Launch)
            {
                let start = starts.entry(launch).or_insert(span.start);
                *start = span.start.min(*start);
            }
        }
        for span in &mut self.spans {
            if let Some(&start) = starts.get(&span.node) {
                span.start = start.min(span.start);
            }
        }
    }

    /// Gives each instant of a worker to the run that started last among those under way: the
    /// others are waiting, and have lent it the worker.
    fn attribute_lane_time(&mut self) {
        #[derive(Clone, Default)]
        struct Sweep {
            now: u64,
            open: Vec<usize>,
        }

        impl Sweep {
            fn advance(&mut self, spans: &mut [Span], until: u64) {
                while let Some(&top) = self.open.last() {
                    let span = &mut spans[top];
                    let reached = span.end.min(until).max(self.now);
                    span.own += reached - self.now;
                    self.now = reached;
                    if span.end > until {
                        break;
                    }
                    self.open.pop();
                }
                self.now = until;
            }
        }

        let mut sweeps = vec![Sweep::default(); self.lanes.len()];
        for index in 0..self.spans.len() {
            let Span { start, lane, .. } = self.spans[index];
            if let Some(sweep) = sweeps.get_mut(lane as usize) {
                sweep.advance(&mut self.spans, start);
                sweep.open.push(index);
            }
        }
        for sweep in &mut sweeps {
            sweep.advance(&mut self.spans, u64::MAX);
        }
        for span in &self.spans {
            if let Some(lane) = self.lanes.get_mut(span.lane as usize) {
                lane.runs += 1;
                lane.busy += span.own;
            }
        }
    }

    fn sum_up_nodes(&mut self) {
        let mut seen = vec![false; self.nodes.len()];
        for (span, index) in self.spans.iter().zip(0..) {
            let node = &mut self.nodes[span.node as usize];
            if !std::mem::replace(&mut seen[span.node as usize], true) {
                (node.first, node.last) = (index, index);
                (node.length, node.outcome) = (span.own, span.outcome);
                continue;
            }
            // A span that starts after all the earlier ones have ended is another attempt, whose
            // outcome replaces the earlier one. One that overlaps them is another member of a
            // group, whose outcome counts only if it is a failure.
            let covered = self.spans[node.last as usize].end;
            if span.start >= covered || span.outcome.failure_word().is_some() {
                node.outcome = span.outcome;
            }
            if span.end >= covered {
                node.length += span.own.min(span.end - covered);
                node.last = index;
            }
        }
    }
}
