//! Divides a node whose ranks are on several hosts into *stage tasks*, each of which runs on one
//! host. Run one after the other they give the node's result. Their arguments' bytes say which may
//! run at once, and what has to move between hosts.

use std::ops::Range;

use rustc_hash::FxHashMap;

use super::direct::share;
use super::kernels::reduce;
use super::{Buffers, Pattern, Shape};
use crate::error::ensure;
use crate::limits::MAX_ARGS;
use crate::{Access, Arg, Result};

/// An all-reduce is shared out among as many hosts as get this many bytes each.
const SLICE_BYTES: usize = 32 << 10;

pub(crate) struct StageTask {
    pub(crate) host: u32,
    /// Reductions that do not depend on each other: the sources of each, and then its targets. One
    /// with a single source is a copy.
    pub(crate) args: Vec<Arg>,
}

struct Host {
    number: u32,
    ranks: Vec<usize>,
}

pub(crate) struct Stages<'a> {
    shape: &'a Shape,
    all: &'a [Buffers],
    /// In the order of their first ranks.
    hosts: Vec<Host>,
}

/// The stage tasks so far.
#[derive(Default)]
struct List {
    tasks: Vec<StageTask>,
    /// Those before this are of earlier stages.
    first: usize,
}

impl List {
    fn add(&mut self, host: u32, sources: &[*mut u8], targets: &[*mut u8], bytes: Range<usize>) {
        let arg = |start: &*mut u8, access| {
            Arg::new(start.wrapping_add(bytes.start).cast(), bytes.len(), access)
        };
        let targets = targets.iter().filter(|&&target| sources != [target]);
        let targets: Vec<_> = targets.map(|it| arg(it, Access::Out)).collect();
        if targets.is_empty() || bytes.is_empty() {
            return;
        }
        let args = sources.iter().map(|it| arg(it, Access::In)).chain(targets.iter().copied());
        match self.tasks[self.first..].last_mut() {
            Some(last)
                if last.host == host
                    && last.args.len() + sources.len() + targets.len() <= MAX_ARGS =>
            {
                last.args.extend(args)
            }
            _ => self.tasks.push(StageTask { host, args: args.collect() }),
        }
    }

    fn end_stage(&mut self) {
        self.first = self.tasks.len();
    }
}

impl<'a> Stages<'a> {
    /// `all` have been checked, and `homes` has the host of each.
    pub(crate) fn new(shape: &'a Shape, all: &'a [Buffers], homes: &[u32]) -> Self {
        let (mut hosts, mut places) = (Vec::new(), FxHashMap::default());
        for (rank, &number) in homes.iter().enumerate() {
            let place = *places.entry(number).or_insert_with(|| {
                hosts.push(Host { number, ranks: Vec::new() });
                hosts.len() - 1
            });
            hosts[place].ranks.push(rank);
        }
        Self { shape, all, hosts }
    }

    fn send(&self, rank: usize) -> *mut u8 {
        self.all[rank].send.cast_mut().cast()
    }

    fn recv(&self, rank: usize) -> *mut u8 {
        self.all[rank].recv.cast()
    }

    fn send_bytes(&self) -> usize {
        self.shape.lengths(0, self.all.len())[0]
    }

    /// The room that the hosts' own results need. An all-reduce has it in its receive buffers.
    pub(crate) fn scratch_bytes(&self) -> usize {
        match self.shape.pattern {
            Pattern::Reduce | Pattern::ReduceScatter => {
                let hosts = self.hosts.iter().filter(|host| host.ranks.len() > 1);
                self.send_bytes().saturating_mul(hosts.count())
            }
            _ => 0,
        }
    }

    pub(crate) fn tasks(&self, scratch: *mut u8) -> Vec<StageTask> {
        let mut list = List::default();
        if !self.shape.pattern.reduces() {
            self.hosts.iter().for_each(|host| self.fetch(host, &mut list));
            return list.tasks;
        }
        let totals = self.reduce_within_hosts(scratch, &mut list);
        list.end_stage();
        if self.shape.pattern == Pattern::AllReduce {
            self.reduce_in_slices(&totals, &mut list);
            return list.tasks;
        }
        for Host { number, ranks } in &self.hosts {
            for &to in ranks.iter().filter(|&&to| self.shape.gets(to)) {
                let parts = totals.iter().map(|it| it.wrapping_add(self.shape.send_offset(to)));
                let parts: Vec<_> = parts.collect();
                list.add(*number, &parts, &[self.recv(to)], 0..self.shape.bytes());
            }
        }
        list.tasks
    }

    /// Copies to the ranks of `host` what each rank has for them.
    fn fetch(&self, host: &Host, list: &mut List) {
        let shape = self.shape;
        let alike = if shape.pattern.scatters() { 1 } else { host.ranks.len() };
        for from in (0..self.all.len()).filter(|&from| shape.gives(from)) {
            for ranks in host.ranks.chunks(alike) {
                let source = self.send(from).wrapping_add(shape.send_offset(ranks[0]));
                let targets =
                    ranks.iter().map(|&to| self.recv(to).wrapping_add(shape.recv_offset(from)));
                list.add(host.number, &[source], &targets.collect::<Vec<_>>(), 0..shape.bytes());
            }
        }
    }

    /// Gives where each host has its result.
    fn reduce_within_hosts(&self, mut scratch: *mut u8, list: &mut List) -> Vec<*mut u8> {
        let bytes = self.send_bytes();
        let total = |Host { number, ranks }: &Host| {
            let total = match ranks[..] {
                [only] => self.send(only),
                _ if self.shape.pattern == Pattern::AllReduce => self.recv(ranks[0]),
                _ => {
                    scratch = scratch.wrapping_add(bytes);
                    scratch.wrapping_sub(bytes)
                }
            };
            let sources: Vec<_> = ranks.iter().map(|&rank| self.send(rank)).collect();
            list.add(*number, &sources, &[total], 0..bytes);
            total
        };
        self.hosts.iter().map(total).collect()
    }

    /// Each host reduces a slice of all `totals`, and then fetches the other slices.
    fn reduce_in_slices(&self, totals: &[*mut u8], list: &mut List) {
        let bytes = self.shape.bytes();
        let count = (bytes / SLICE_BYTES).clamp(1, self.hosts.len());
        let slices = || (0..count).map(|at| (&self.hosts[at], share(bytes, at, count)));
        let targets = |host: &Host| host.ranks.iter().map(|&it| self.recv(it)).collect::<Vec<_>>();
        for (owner, slice) in slices() {
            list.add(owner.number, totals, &targets(owner), slice);
        }
        list.end_stage();
        for host in &self.hosts {
            for (owner, slice) in slices().filter(|(owner, _)| owner.number != host.number) {
                list.add(host.number, &[self.recv(owner.ranks[0])], &targets(host), slice);
            }
        }
    }
}

/// Does part `index` of `parts` of a stage task. The parts may run at once.
///
/// # Safety
/// `args` are those of a [`StageTask`], and are valid.
pub(crate) unsafe fn run_stage_task(
    shape: &Shape,
    args: &[Arg],
    index: usize,
    parts: usize,
) -> Result<()> {
    for reduction in args.chunk_by(|last, next| last.reads() || next.writes()) {
        ensure!(
            reduction.iter().all(|it| it.bytes == reduction[0].bytes),
            "its buffers differ in length"
        );
        let own = share(reduction[0].bytes, index, parts);
        let start = |arg: &Arg| arg.ptr.cast::<u8>().wrapping_add(own.start);
        let sources = reduction.iter().filter(|it| it.reads()).map(|it| start(it).cast_const());
        let targets: Vec<_> = reduction.iter().filter(|it| it.writes()).map(start).collect();
        // SAFETY: by the contract; a target is a source or overlaps nothing, as the node was checked.
        unsafe {
            reduce((shape.element, shape.op), &sources.collect::<Vec<_>>(), &targets, own.len())
        };
    }
    Ok(())
}
