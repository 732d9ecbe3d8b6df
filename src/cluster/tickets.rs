//! A map whose keys are tickets. Thousands are open at once, and they come and go in the order of
//! their slots. So an array by slot is read in sequence, where a hash table would miss the cache
//! every time.

use crate::graph::Table;

pub(super) struct Tickets<T> {
    /// By slot. A slot's next ticket is not given before its last has been removed.
    entries: Vec<Option<(u64, T)>>,
    len: usize,
}

impl<T> Default for Tickets<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), len: 0 }
    }
}

impl<T> Tickets<T> {
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(super) fn insert(&mut self, ticket: u64, value: T) {
        let index = Table::index_of(ticket);
        if index >= self.entries.len() {
            self.entries.resize_with(index + 1, || None);
        }
        let earlier = self.entries[index].replace((ticket, value));
        debug_assert!(earlier.is_none(), "a slot has one ticket at a time");
        self.len += usize::from(earlier.is_none());
    }

    #[inline]
    pub(super) fn get(&self, ticket: u64) -> Option<&T> {
        let (its, value) = self.entries.get(Table::index_of(ticket))?.as_ref()?;
        (*its == ticket).then_some(value)
    }

    pub(super) fn get_mut(&mut self, ticket: u64) -> Option<&mut T> {
        let (its, value) = self.entries.get_mut(Table::index_of(ticket))?.as_mut()?;
        (*its == ticket).then_some(value)
    }

    #[inline]
    pub(super) fn remove(&mut self, ticket: u64) -> Option<T> {
        let entry = self.entries.get_mut(Table::index_of(ticket))?;
        let (_, value) = entry.take_if(|(its, _)| *its == ticket)?;
        self.len -= 1;
        Some(value)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.entries.iter().flatten().take(self.len).map(|(ticket, value)| (*ticket, value))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (u64, &mut T)> {
        self.entries.iter_mut().flatten().take(self.len).map(|(ticket, value)| (*ticket, value))
    }
}
