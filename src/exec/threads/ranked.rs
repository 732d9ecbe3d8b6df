//! A queue by priority, first come first served within one.

use std::cmp::Reverse;
use std::collections::{BTreeMap, VecDeque};

/// Priority 0, which nearly all tasks have, costs no more than a plain queue.
pub(crate) struct Ranked<T> {
    plain: VecDeque<T>,
    others: BTreeMap<(Reverse<i32>, i64), T>,
    arrivals: i64,
}

impl<T> Default for Ranked<T> {
    fn default() -> Self {
        Self { plain: VecDeque::new(), others: BTreeMap::new(), arrivals: 0 }
    }
}

impl<T> Ranked<T> {
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.plain.is_empty() && self.others.is_empty()
    }

    #[inline]
    pub(crate) fn push(&mut self, priority: i32, item: T) {
        match priority {
            0 => self.plain.push_back(item),
            _ => self.insert(priority, 1, item),
        }
    }

    /// Puts `item` before the others of its priority.
    pub(crate) fn push_front(&mut self, priority: i32, item: T) {
        match priority {
            0 => self.plain.push_front(item),
            _ => self.insert(priority, -1, item),
        }
    }

    fn insert(&mut self, priority: i32, end: i64, item: T) {
        self.arrivals += 1;
        self.others.insert((Reverse(priority), end * self.arrivals), item);
    }

    /// The first item, with its priority.
    #[inline]
    pub(crate) fn peek(&self) -> Option<(i32, &T)> {
        match self.others.first_key_value() {
            Some((&(Reverse(priority), _), item)) if priority > 0 || self.plain.is_empty() => {
                Some((priority, item))
            }
            _ => self.plain.front().map(|item| (0, item)),
        }
    }

    #[inline]
    pub(crate) fn pop(&mut self) -> Option<T> {
        match self.peek()?.0 {
            0 => self.plain.pop_front(),
            _ => self.others.pop_first().map(|(_, item)| item),
        }
    }

    /// The items, in order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &T> {
        let zero = (Reverse(0), 0);
        let (higher, lower) = (self.others.range(..zero), self.others.range(zero..));
        higher.map(|(_, item)| item).chain(&self.plain).chain(lower.map(|(_, item)| item))
    }

    /// Removes `item`. False if it is not there.
    pub(crate) fn remove(&mut self, item: &T) -> bool
    where
        T: PartialEq,
    {
        match self.plain.iter().position(|other| other == item) {
            Some(at) => self.plain.remove(at).is_some(),
            None => self.others.extract_if(.., |_, other| other == item).next().is_some(),
        }
    }

    /// The number of items of priority 0.
    #[inline]
    pub(crate) fn plain_len(&self) -> usize {
        self.plain.len()
    }

    /// The one of those that has `before` others before it.
    #[inline]
    pub(crate) fn peek_plain(&self, before: usize) -> Option<&T> {
        self.plain.get(before)
    }

    /// Removes the first half of the items of priority 0, up to `most`.
    pub(crate) fn drain_plain(&mut self, most: usize) -> impl DoubleEndedIterator<Item = T> {
        self.plain.drain(..most.min(self.plain.len() / 2))
    }

    /// Moves the items that `unwanted` picks to `out`.
    pub(crate) fn extract(&mut self, unwanted: impl Fn(&T) -> bool, out: &mut impl Extend<T>) {
        for _ in 0..self.plain.len() {
            match self.plain.pop_front() {
                Some(item) if unwanted(&item) => out.extend([item]),
                item => self.plain.extend(item),
            }
        }
        out.extend(self.others.extract_if(.., |_, item| unwanted(item)).map(|(_, item)| item));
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
        assert_eq!(removed, ['x', 'y']);
        assert_eq!(std::iter::from_fn(|| queue.pop()).collect::<String>(), "abcdefg");
    }
}
