//! What a thread task has thrown, which travels with its failure to whoever is told of that.
//!
//! Errors are copied and dropped under the engine's locks, where the user's destructor must not run.
//! So the worker's [`Exceptions`] holds one more reference to each, and releases the object when it
//! finds that its own is the last, or when the worker ends.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use crate::sync::Mutex;

/// A user's object, and the function that frees it.
pub(crate) struct Thrown {
    kind: u64,
    object: *mut c_void,
    release: unsafe extern "C" fn(*mut c_void),
}

// SAFETY: by the contract of `Thrown::new`.
unsafe impl Send for Thrown {}

impl Thrown {
    /// # Safety
    /// Any thread may use `object`, and may call `release` with it once.
    pub(crate) unsafe fn new(
        kind: u64,
        object: *mut c_void,
        release: unsafe extern "C" fn(*mut c_void),
    ) -> Self {
        Self { kind, object, release }
    }
}

impl Drop for Thrown {
    fn drop(&mut self) {
        // SAFETY: by the contract of `Thrown::new`.
        unsafe { (self.release)(self.object) }
    }
}

/// It is empty once its worker has ended.
pub(crate) struct Exception(Mutex<Option<Thrown>>);

impl fmt::Debug for Exception {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Exception")
    }
}

impl Exception {
    /// Calls `visit` with the object, if that is of this `kind` and has not been released.
    pub(crate) fn visit(&self, kind: u64, visit: impl FnOnce(*mut c_void)) {
        let thrown = self.0.lock();
        if let Some(thrown) = thrown.as_ref().filter(|thrown| thrown.kind == kind) {
            visit(thrown.object);
        }
    }

    fn release(&self) {
        let thrown = self.0.lock().take();
        drop(thrown);
    }
}

/// The exceptions of one worker.
#[derive(Default)]
pub(crate) struct Exceptions(Mutex<Kept>);

#[derive(Default)]
struct Kept {
    all: Vec<Arc<Exception>>,
    /// How many were in use at the last search. The next comes at twice that, so that searches take
    /// a constant time for each exception.
    in_use: usize,
}

impl Exceptions {
    /// Adds one, and may release others. The caller holds no lock.
    pub(crate) fn add(&self, thrown: Thrown) -> Arc<Exception> {
        let exception = Arc::new(Exception(Mutex::new(Some(thrown))));
        let mut kept = self.0.lock();
        let mut unused = Vec::new();
        if kept.all.len() >= 2 * kept.in_use {
            unused.extend(kept.all.extract_if(.., |it| Arc::strong_count(it) == 1));
            kept.in_use = kept.all.len();
        }
        kept.all.push(exception.clone());
        drop(kept);
        drop(unused);
        exception
    }

    /// The caller holds no lock.
    pub(crate) fn release_all(&self) {
        let kept = std::mem::take(&mut *self.0.lock());
        kept.all.iter().for_each(|exception| exception.release());
    }
}
