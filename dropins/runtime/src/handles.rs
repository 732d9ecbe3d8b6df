//! Handles are numbers that are never used twice, so a stale one is always found out.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, PoisonError, RwLock};

use rustc_hash::FxHashMap;

use crate::fault::{Fault, Result, ensure, fault};
use crate::fresh::Fresh;
use crate::settings::MAX_HANDLES;

/// Far from any address that a program could pass by mistake.
const FIRST: usize = 0x0d15_0000_0000_0000;

/// The live objects of one kind.
pub struct Table<T> {
    noun: &'static str,
    objects: Fresh<RwLock<FxHashMap<usize, Arc<T>>>>,
}

impl<T: Send + Sync> Table<T> {
    pub const fn new(noun: &'static str) -> Self {
        Self { noun, objects: Fresh::new() }
    }

    /// Adds what `make` makes of a new handle.
    pub fn add(&self, make: impl FnOnce(usize) -> T) -> Result<usize> {
        static NEXT: AtomicUsize = AtomicUsize::new(FIRST);
        let handle = NEXT.fetch_add(16, Relaxed);
        let object = Arc::new(make(handle));
        let mut objects = self.objects.write().unwrap_or_else(PoisonError::into_inner);
        ensure!(
            objects.len() < MAX_HANDLES,
            RESOURCE_ALLOC_FAIL,
            "no further {} can be made; the limit is {MAX_HANDLES}",
            self.noun
        );
        objects.insert(handle, object);
        Ok(handle)
    }

    #[inline]
    pub fn get(&self, handle: usize) -> Result<Arc<T>> {
        let objects = self.objects.read().unwrap_or_else(PoisonError::into_inner);
        objects.get(&handle).cloned().ok_or_else(|| self.missing(handle))
    }

    pub fn remove(&self, handle: usize) -> Result<Arc<T>> {
        let mut objects = self.objects.write().unwrap_or_else(PoisonError::into_inner);
        objects.remove(&handle).ok_or_else(|| self.missing(handle))
    }

    pub fn remove_if(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        let mut objects = self.objects.write().unwrap_or_else(PoisonError::into_inner);
        objects.extract_if(|_, object| is_wanted(object)).map(|(_, object)| object).collect()
    }

    pub fn find(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        let objects = self.objects.read().unwrap_or_else(PoisonError::into_inner);
        objects.values().filter(|object| is_wanted(object)).cloned().collect()
    }

    #[cold]
    fn missing(&self, handle: usize) -> Fault {
        let noun = self.noun;
        match handle {
            0 => fault!(PARAM_INVALID, "the {noun} is null"),
            _ => fault!(
                INVALID_HANDLE,
                "{handle:#x} is no live {noun}: it was destroyed, or its device was reset, or it \
                 never was one"
            ),
        }
    }
}

/// A small number for a handle, for those who want one.
pub fn serial(handle: usize) -> u32 {
    ((handle - FIRST) / 16) as u32
}
