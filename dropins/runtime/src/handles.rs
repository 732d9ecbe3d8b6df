//! Handles are numbers that are never used twice, so a stale one is always found out.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::error::{Error, Result, ensure, error};
use crate::lock;
use crate::settings::MAX_HANDLES;

/// Far from any address that a program could pass by mistake.
const FIRST: usize = 0x0d15_0000_0000_0000;

pub fn next() -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(FIRST);
    NEXT.fetch_add(16, Relaxed)
}

/// A handle, as a number or as the pointer that C has it in.
pub trait Handle: Copy {
    fn number(self) -> usize;
}

impl Handle for usize {
    fn number(self) -> usize {
        self
    }
}

impl<T> Handle for *const T {
    fn number(self) -> usize {
        self.addr()
    }
}

impl<T> Handle for *mut T {
    fn number(self) -> usize {
        self.addr()
    }
}

/// The live objects of one kind.
pub struct Table<T> {
    noun: &'static str,
    objects: RwLock<FxHashMap<usize, Arc<T>>>,
}

impl<T: Send + Sync> Default for Table<T> {
    fn default() -> Self {
        Self::new("handle of that kind")
    }
}

impl<T: Send + Sync> Table<T> {
    pub fn new(noun: &'static str) -> Self {
        Self { noun, objects: RwLock::default() }
    }

    /// Adds what `make` makes of a new handle.
    pub fn add(&self, make: impl FnOnce(usize) -> Result<T>) -> Result<usize> {
        let handle = next();
        let object = Arc::new(make(handle)?);
        let mut objects = self.write();
        ensure!(
            objects.len() < MAX_HANDLES,
            RESOURCE_ALLOC_FAIL,
            "no further {} can be made; the limit is {MAX_HANDLES}",
            self.noun
        );
        objects.insert(handle, object);
        Ok(handle)
    }

    pub fn add_default(&self) -> Result<usize>
    where
        T: Default,
    {
        self.add(|_| Ok(T::default()))
    }

    #[inline]
    pub fn get(&self, handle: impl Handle) -> Result<Arc<T>> {
        self.read().get(&handle.number()).cloned().ok_or_else(|| self.missing(handle.number()))
    }

    pub fn remove(&self, handle: impl Handle) -> Result<Arc<T>> {
        self.write().remove(&handle.number()).ok_or_else(|| self.missing(handle.number()))
    }

    pub fn remove_if(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        self.write().extract_if(|_, object| is_wanted(object)).map(|(_, object)| object).collect()
    }

    pub fn find(&self, is_wanted: impl Fn(&T) -> bool) -> Vec<Arc<T>> {
        self.read().values().filter(|object| is_wanted(object)).cloned().collect()
    }

    fn read(&self) -> impl Deref<Target = FxHashMap<usize, Arc<T>>> {
        self.objects.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> impl DerefMut<Target = FxHashMap<usize, Arc<T>>> {
        self.objects.write().unwrap_or_else(PoisonError::into_inner)
    }

    #[cold]
    fn missing(&self, handle: usize) -> Error {
        let noun = self.noun;
        match handle {
            0 => error!(PARAM_INVALID, "the {noun} is null"),
            _ => error!(
                INVALID_HANDLE,
                "{handle:#x} is no live {noun}: it was destroyed, or its device was reset, or it \
                 never was one"
            ),
        }
    }
}

impl<T: Send> Table<Mutex<T>> {
    /// Visits an object under its lock.
    pub fn with<R>(&self, handle: impl Handle, visit: impl FnOnce(&mut T) -> R) -> Result<R> {
        self.get(handle).map(|object| visit(&mut lock(&object)))
    }
}

/// The 32-bit id of a handle, for the calls that report ids.
pub fn serial(handle: usize) -> u32 {
    ((handle - FIRST) / 16) as u32
}

pub fn of_serial(serial: u32) -> usize {
    FIRST + 16 * serial as usize
}

/// Structs of one type that the user is given by address, since their fields are public.
#[derive(Default)]
pub struct Boxes(Mutex<FxHashSet<usize>>);

impl Boxes {
    pub fn add<T>(&self, value: T) -> usize {
        let address = Box::into_raw(Box::new(value)).expose_provenance();
        lock(&self.0).insert(address);
        address
    }

    /// # Safety
    /// `T` is the type that was added.
    pub unsafe fn remove<T>(&self, pointer: *mut T, noun: &str) -> Result<()> {
        let was_live = lock(&self.0).remove(&pointer.addr());
        ensure!(was_live, INVALID_HANDLE, "{pointer:p} is no live {noun}");
        // SAFETY: it came from a box of that type, and was still listed.
        drop(unsafe { Box::from_raw(pointer) });
        Ok(())
    }
}
