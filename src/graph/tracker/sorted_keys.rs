//! A sorted set of keys, as a list in two levels. A new tile takes several searches and insertions,
//! and these cost a third of what those of a `BTreeSet` do.

const LEAF: usize = if cfg!(test) { 4 } else { 64 };

#[derive(Default)]
pub(super) struct SortedKeys {
    /// None is empty.
    leaves: Vec<Vec<u128>>,
    /// The last key of each leaf.
    lasts: Vec<u128>,
}

impl SortedKeys {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.leaves.is_empty()
    }

    /// The first leaf that has a key of at least `key`, or else the number of leaves.
    #[inline]
    fn leaf_of(&self, key: u128) -> usize {
        self.lasts.partition_point(|&last| last < key)
    }

    /// The next few keys from `least` on. Empty only if there are none.
    #[inline]
    pub fn next_from(&self, least: u128) -> &[u128] {
        let leaf = self.leaves.get(self.leaf_of(least));
        leaf.map_or(&[], |keys| &keys[keys.partition_point(|&key| key < least)..])
    }

    /// Adds a key that it does not have.
    pub fn insert(&mut self, key: u128) {
        let Some(last) = self.leaves.len().checked_sub(1) else {
            self.leaves.push(vec![key]);
            return self.lasts.push(key);
        };
        let leaf = self.leaf_of(key).min(last);
        let keys = &mut self.leaves[leaf];
        keys.insert(keys.partition_point(|&it| it < key), key);
        self.lasts[leaf] = self.lasts[leaf].max(key);
        if keys.len() == LEAF {
            let upper = keys.split_off(LEAF / 2);
            self.lasts.insert(leaf, keys[LEAF / 2 - 1]);
            self.leaves.insert(leaf + 1, upper);
        }
    }

    /// Removes a key that it has.
    pub fn remove(&mut self, key: u128) {
        let leaf = self.leaf_of(key);
        let keys = &mut self.leaves[leaf];
        keys.remove(keys.binary_search(&key).expect("it has the key"));
        if let Some(&last) = keys.last() {
            self.lasts[leaf] = last;
        } else {
            self.leaves.remove(leaf);
            self.lasts.remove(leaf);
        }
    }
}
