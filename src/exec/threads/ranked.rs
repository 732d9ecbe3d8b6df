//! A queue by priority, first come first served within one.

use std::collections::{BTreeMap, VecDeque};
use std::mem;

/// While all its items have one priority, it costs no more than a plain queue.
pub(crate) struct Ranked<T> {
    /// The items of the highest `priority`. It is empty only if there are no others.
    top: VecDeque<T>,
    priority: i32,
    /// The other items, by priority. No queue here is empty.
    lower: BTreeMap<i32, VecDeque<T>>,
    /// An empty queue that is kept for its memory.
    spare: VecDeque<T>,
}

impl<T> Default for Ranked<T> {
    fn default() -> Self {
        let (top, lower, spare) = Default::default();
        Self { top, priority: 0, lower, spare }
    }
}

impl<T> Ranked<T> {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.top.is_empty()
    }

    #[inline]
    pub(crate) fn push(&mut self, priority: i32, item: T) {
        self.queue_of(priority).push_back(item);
    }

    /// Puts `item` before the others of its priority.
    pub(crate) fn push_front(&mut self, priority: i32, item: T) {
        self.queue_of(priority).push_front(item);
    }

    /// An item must be added to the result.
    #[inline]
    fn queue_of(&mut self, priority: i32) -> &mut VecDeque<T> {
        if priority == self.priority { &mut self.top } else { self.other_queue(priority) }
    }

    #[inline(never)]
    fn other_queue(&mut self, priority: i32) -> &mut VecDeque<T> {
        if !self.top.is_empty() {
            if priority < self.priority {
                return self.lower.entry(priority).or_insert_with(|| mem::take(&mut self.spare));
            }
            let overtaken = mem::replace(&mut self.top, mem::take(&mut self.spare));
            self.lower.insert(self.priority, overtaken);
        }
        self.priority = priority;
        &mut self.top
    }

    /// Moves on to the next priority if `top` has run empty.
    #[inline]
    fn refill(&mut self) {
        if self.top.is_empty()
            && !self.lower.is_empty()
            && let Some((priority, queue)) = self.lower.pop_last()
        {
            (self.priority, self.spare) = (priority, mem::replace(&mut self.top, queue));
        }
    }

    /// The first item, with its priority.
    #[inline]
    pub(crate) fn peek(&self) -> Option<(i32, &T)> {
        self.top.front().map(|item| (self.priority, item))
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<T> {
        self.top.pop_front().inspect(|_| self.refill())
    }

    /// The items, in order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        self.top.iter().chain(self.lower.values().rev().flatten())
    }

    fn queues(&mut self) -> impl Iterator<Item = &mut VecDeque<T>> {
        std::iter::once(&mut self.top).chain(self.lower.values_mut().rev())
    }

    /// Removes `item`. False if it is not there.
    pub(crate) fn remove(&mut self, item: &T) -> bool
    where
        T: PartialEq,
    {
        let remove = |queue: &mut VecDeque<T>| {
            queue.iter().position(|other| other == item).and_then(|at| queue.remove(at)).is_some()
        };
        if remove(&mut self.top) {
            self.refill();
            return true;
        }
        let mut lower = self.lower.iter_mut().rev();
        let Some((&priority, is_last)) = lower
            .find_map(|(priority, queue)| remove(queue).then_some((priority, queue.is_empty())))
        else {
            return false;
        };
        if is_last {
            self.lower.remove(&priority);
        }
        true
    }

    /// The items of the highest priority.
    #[inline]
    pub(crate) fn top(&self) -> &VecDeque<T> {
        &self.top
    }

    /// If the highest priority is 0, removes the first half of its items, up to `most`.
    pub(crate) fn drain_plain(&mut self, most: usize) -> impl DoubleEndedIterator<Item = T> {
        let half = if self.priority == 0 { self.top.len() / 2 } else { 0 };
        self.top.drain(..most.min(half))
    }

    /// Moves the items that `unwanted` picks to `out`.
    pub(crate) fn extract(&mut self, unwanted: impl Fn(&T) -> bool, out: &mut impl Extend<T>) {
        for queue in self.queues() {
            for _ in 0..queue.len() {
                match queue.pop_front() {
                    Some(item) if unwanted(&item) => out.extend([item]),
                    item => queue.extend(item),
                }
            }
        }
        self.lower.retain(|_, queue| !queue.is_empty());
        self.refill();
    }
}

#[cfg(test)]
mod tests {
    use super::Ranked;

    #[test]
    fn higher_goes_first_and_equals_keep_their_order() {
        let mut queue = Ranked::default();
        for (priority, name) in
            [(0, 'c'), (-1, 'f'), (3, 'b'), (0, 'x'), (0, 'd'), (-1, 'g'), (7, 'y')]
        {
            queue.push(priority, name);
        }
        queue.push_front(3, 'a');
        queue.push_front(-1, 'e');
        let mut removed = Vec::new();
        queue.extract(|&name| name > 'w', &mut removed);
        assert_eq!(removed, ['y', 'x']);
        queue.push(-5, 'z');
        queue.push(9, 'z');
        assert!(queue.remove(&'z') && queue.remove(&'z') && !queue.remove(&'z'));
        assert_eq!(queue.iter().collect::<String>(), "abcdefg");
        assert_eq!(std::iter::from_fn(|| queue.pop()).collect::<String>(), "abcdefg");
    }
}
