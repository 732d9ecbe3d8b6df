//! The communicators that exist: their handles, what they can be asked, and their end.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, Weak};

use support::lock;

use crate::config::{Config, NAME_BYTES};
use crate::link::{Link, Rendezvous};
use crate::result::{Out, Result, ensure, failure, guard, padded};

pub struct Communicator {
    pub rendezvous: Rendezvous,
    /// Of a sub-communicator.
    parent: Option<Weak<Communicator>>,
    /// By the name of their rendezvous, how many sub-communicators have been made of it.
    subsets: Mutex<BTreeMap<CString, u64>>,
    /// `HcclCommResume` replaces it.
    link: Mutex<Arc<Link>>,
    pub name: Vec<u8>,
    /// 0 for the engine's default.
    pub timeout_ms: u64,
    /// The first failure of a task.
    pub failure: AtomicI32,
    pub is_suspended: AtomicBool,
}

impl Communicator {
    /// Begins to meet the other ranks, and gives a handle without waiting for them.
    pub fn start(
        rendezvous: Rendezvous,
        parent: Option<&Arc<Self>>,
        config: Config,
    ) -> Result<usize> {
        static NEXT: AtomicUsize = AtomicUsize::new(0x4CC1_0000_0000);
        let config = config.or_named(rendezvous.name.as_bytes());
        let comm = Self {
            timeout_ms: config.exec_timeout_ms()?,
            link: Mutex::new(Link::start(rendezvous.clone(), parent.map(|it| it.link()))?),
            rendezvous,
            parent: parent.map(Arc::downgrade),
            subsets: Mutex::default(),
            name: config.name,
            failure: AtomicI32::new(0),
            is_suspended: AtomicBool::new(false),
        };
        let handle = NEXT.fetch_add(16, Relaxed);
        live().insert(handle, Arc::new(comm));
        Ok(handle)
    }

    pub fn rank(&self) -> u32 {
        self.rendezvous.rank
    }

    pub fn size(&self) -> u32 {
        self.rendezvous.size
    }

    #[inline]
    pub fn link(&self) -> Arc<Link> {
        lock(&self.link).clone()
    }

    /// Numbers `name`, since an earlier rendezvous of the same ranks may still be going on.
    pub fn number_subset(&self, name: CString) -> CString {
        let mut subsets = lock(&self.subsets);
        let count = subsets.entry(name.clone()).or_default();
        *count += 1;
        CString::new(format!("{}-{count}", name.to_string_lossy())).unwrap_or_default()
    }

    /// Meets the other ranks anew, which mends a communicator that a failure has broken.
    fn resume(&self) -> Result<()> {
        let parent = self.parent.as_ref().map(|parent| {
            let gone = || failure!(NOT_SUPPORT, "its parent has been destroyed");
            parent.upgrade().map(|parent| parent.link()).ok_or_else(gone)
        });
        // Two rendezvous of one rank must not overlap. The outcome of the last no longer matters.
        let _ = self.link().wait();
        let link = Link::start(self.rendezvous.clone(), parent.transpose()?)?;
        *lock(&self.link) = link;
        self.failure.store(0, Relaxed);
        self.is_suspended.store(false, Relaxed);
        Ok(())
    }
}

/// By handle. A handle is never given twice, so a stale one is known as such.
fn live() -> MutexGuard<'static, BTreeMap<usize, Arc<Communicator>>> {
    static LIVE: Mutex<BTreeMap<usize, Arc<Communicator>>> = Mutex::new(BTreeMap::new());
    lock(&LIVE)
}

pub fn get(handle: usize) -> Result<Arc<Communicator>> {
    ensure!(handle != 0, PTR, "`comm` is null");
    let found = live().get(&handle).cloned();
    found.ok_or_else(|| failure!(PARA, "{handle:#x} is no live communicator: was it destroyed?"))
}

pub fn destroy(handle: usize) -> Result<()> {
    let link = get(handle)?.link();
    live().remove(&handle);
    // The program may finalise MPI next, so no rendezvous may be left in it.
    if link.uses_mpi {
        let _ = link.wait();
    }
    Ok(())
}

/// Waits until the ranks of `handle` have met. If they do not, the handle is ended.
pub fn await_ranks(handle: usize) -> Result<()> {
    get(handle)?.link().wait().map(drop).inspect_err(|_| drop(destroy(handle)))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommDestroy(comm: usize) -> i32 {
    guard(c"HcclCommDestroy", || destroy(comm))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommSuspend(comm: usize) -> i32 {
    guard(c"HcclCommSuspend", || get(comm).map(|comm| comm.is_suspended.store(true, Relaxed)))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommResume(comm: usize) -> i32 {
    guard(c"HcclCommResume", || get(comm)?.resume())
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGetRankSize(comm: usize, out: Out<u32>) -> i32 {
    guard(c"HcclGetRankSize", || out.set_with(|| Ok(get(comm)?.size())))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGetRankId(comm: usize, out: Out<u32>) -> i32 {
    guard(c"HcclGetRankId", || out.set_with(|| Ok(get(comm)?.rank())))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGetCommName(comm: usize, out: Out<[u8; NAME_BYTES]>) -> i32 {
    guard(c"HcclGetCommName", || out.set_with(|| Ok(padded(&get(comm)?.name))))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGetCommAsyncError(comm: usize, out: Out<i32>) -> i32 {
    guard(c"HcclGetCommAsyncError", || out.set_with(|| Ok(get(comm)?.failure.load(Relaxed))))
}
