//! A map whose keys are task ids. Thousands are in it at once, and they come and go in the order of
//! their slots. So an array by slot is read in sequence, where a hash table would miss the cache
//! every time.

use crate::graph::Table;

pub(super) struct IdMap<T> {
    /// By slot. A slot's next id is not given before its last has been removed.
    entries: Vec<Option<(u64, T)>>,
    len: usize,
}

impl<T> Default for IdMap<T> {
    fn default() -> Self {
        Self { entries: Vec::new(), len: 0 }
    }
}

impl<T> IdMap<T> {
    pub(super) fn is_empty(&self) -> bool {
        self.len == 0
    }

    #[inline]
    pub(super) fn insert(&mut self, id: u64, value: T) {
        let index = Table::index_of(id);
        if index >= self.entries.len() {
            self.entries.resize_with(index + 1, || None);
        }
        let earlier = self.entries[index].replace((id, value));
        debug_assert!(earlier.is_none(), "a slot has one id at a time");
        self.len += usize::from(earlier.is_none());
    }

    #[inline]
    pub(super) fn get(&self, id: u64) -> Option<&T> {
        let (key, value) = self.entries.get(Table::index_of(id))?.as_ref()?;
        (*key == id).then_some(value)
    }

    pub(super) fn get_mut(&mut self, id: u64) -> Option<&mut T> {
        let (key, value) = self.entries.get_mut(Table::index_of(id))?.as_mut()?;
        (*key == id).then_some(value)
    }

    #[inline]
    pub(super) fn remove(&mut self, id: u64) -> Option<T> {
        let entry = self.entries.get_mut(Table::index_of(id))?;
        let (_, value) = entry.take_if(|(key, _)| *key == id)?;
        self.len -= 1;
        Some(value)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (u64, &T)> {
        self.entries.iter().flatten().take(self.len).map(|(id, value)| (*id, value))
    }
}
