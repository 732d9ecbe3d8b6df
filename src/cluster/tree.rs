//! Which hosts belong to which worker.

use crate::error::ensure;
use crate::limits::{MAX_HOSTS, MAX_WORKERS};
use crate::{Config, Result};

/// One worker: its level and its hosts, which are consecutive. It runs on the first of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Subtree {
    pub(super) level: i32,
    pub(super) first: u32,
    pub(super) count: u32,
    /// The most hosts of a worker of level 3, 4 and 5.
    spans: [u32; 3],
}

/// The least number whose `degree`-th power is at least `count`.
fn root(count: u32, degree: u32) -> u32 {
    (1..count).find(|&base| u64::from(base).pow(degree) >= count.into()).unwrap_or(count)
}

impl Subtree {
    /// The topmost worker, with `count` hosts.
    pub(super) fn top(config: &Config, count: u32) -> Result<Self> {
        let level = config.level;
        ensure!(count <= MAX_HOSTS, "there are {count} hosts; the limit is {MAX_HOSTS}");
        let pod = config.pod_size.unwrap_or_else(|| root(count, level as u32 - 3)).min(count);
        let pods = count.div_ceil(pod);
        let supernode = config.supernode_size.unwrap_or_else(|| root(pods, 2)).min(pods);
        let top = Self { level, first: 0, count, spans: [1, pod, pod * supernode] };
        for subtree @ Self { level, .. } in top.firsts() {
            ensure!(
                subtree.width() <= MAX_WORKERS as usize,
                "a level {level} worker would have more children than the limit of {MAX_WORKERS}; \
                 raise `level`, or change `pod_size` or `supernode_size`"
            );
        }
        Ok(top)
    }

    /// A worker of `level` whose only host is `host`.
    pub(super) fn one_host(level: i32, host: u32) -> Self {
        Self { level, first: host, count: 1, spans: [1; 3] }
    }

    /// This worker, its first child, and so on, as long as they have children.
    fn firsts(self) -> impl Iterator<Item = Self> {
        std::iter::successors(Some(self), |it| (it.level > 4).then(|| it.child(0)))
    }

    fn span(&self) -> u32 {
        self.spans[self.level as usize - 4]
    }

    /// The number of its children.
    pub(super) fn width(&self) -> usize {
        if self.level > 3 { self.count.div_ceil(self.span()) as usize } else { 0 }
    }

    pub(super) fn child(&self, index: usize) -> Self {
        let skipped = index as u32 * self.span();
        let count = self.span().min(self.count - skipped);
        Self { level: self.level - 1, first: self.first + skipped, count, ..*self }
    }

    pub(super) fn children(self) -> impl Iterator<Item = Self> {
        (0..self.width()).map(move |index| self.child(index))
    }

    /// For a host that is counted from this worker's first: the child that has it, and its number there.
    pub(super) fn locate(&self, host: u32) -> (usize, u32) {
        ((host / self.span()) as usize, host % self.span())
    }

    /// The highest worker that runs on `host`, and that worker's parent. `host` is not this
    /// worker's first.
    pub(super) fn highest_on(self, host: u32) -> (Self, Self) {
        let child = self.child(self.locate(host - self.first).0);
        if child.first == host { (child, self) } else { child.highest_on(host) }
    }

    /// The MPI tags of its messages, and of the data that moves among its children.
    pub(super) fn tags(&self) -> [i32; 2] {
        [2 * self.level, 2 * self.level + 1]
    }
}

#[cfg(test)]
mod tests {
    use super::{Config, Subtree};

    fn top(level: i32, count: u32, pod_size: Option<u32>) -> crate::Result<Subtree> {
        Subtree::top(&Config { level, pod_size, ..Config::default() }, count)
    }

    #[test]
    fn every_host_is_one_leaf_and_leads_one_child() {
        fn leaves(subtree: Subtree, whole: Subtree) -> Vec<u32> {
            for child in subtree.children().skip(1) {
                assert_eq!(whole.highest_on(child.first), (child, subtree));
            }
            match subtree.level {
                3 => vec![subtree.first; subtree.count as usize],
                _ => subtree.children().flat_map(|child| leaves(child, whole)).collect(),
            }
        }
        for (level, count) in (4..=6).flat_map(|level| (1..70).map(move |count| (level, count))) {
            for pod_size in [None, Some(1), Some(5), Some(100)] {
                let whole = top(level, count, pod_size).unwrap();
                assert_eq!(leaves(whole, whole), Vec::from_iter(0..count));
            }
        }
    }

    #[test]
    fn the_default_is_balanced_and_too_wide_is_refused() {
        assert_eq!(top(5, 1024, None).unwrap().width(), 32);
        assert_eq!(top(6, 1000, None).unwrap().spans, [1, 10, 100]);
        assert!(top(4, 1025, None).unwrap_err().message().contains("limit of 1024"));
        assert!(top(5, 4000, Some(2000)).unwrap_err().message().contains("level 4"));
    }
}
