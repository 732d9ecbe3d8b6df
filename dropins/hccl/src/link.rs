//! A communicator of the engine, whose ranks may still be joining.

use std::ffi::{CStr, CString, c_void};
use std::sync::{Arc, Mutex, OnceLock, Weak};
use std::time::Duration;
use std::{ptr, thread};

use support::lock;
use sys::DistCommFailure::DIST_FAIL_COMM;
use sys::{DistCommConfig, DistCommFlags, dist_comm_destroy, dist_comm_fail, dist_comm_join};

use crate::result::{Result, failure, of_engine};

/// How ranks reach each other.
#[derive(Clone)]
pub enum Route {
    ThisMachine,
    /// With the rank's server.
    Mpi(CString),
    /// As they do in a parent, in which they have these ranks.
    Subset(Vec<u32>),
}

/// One rank's part in a rendezvous.
#[derive(Clone)]
pub struct Rendezvous {
    /// The same on all ranks.
    pub name: CString,
    pub route: Route,
    pub rank: u32,
    pub size: u32,
    pub timeout_ms: u64,
}

/// A `DistComm *`.
struct Handle(*mut c_void);

// SAFETY: any thread may use a `DistComm`.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    fn abort(&self, reason: &CStr) {
        // SAFETY: the communicator is live, and the reason is a C string.
        unsafe {
            dist_comm_fail(self.0, DIST_FAIL_COMM as i32, reason.as_ptr(), &Default::default())
        };
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: it is ours, and no task has it any more.
        unsafe { dist_comm_destroy(self.0) }
    }
}

pub struct Link {
    outcome: OnceLock<Result<Handle>>,
    /// Why it is to be broken once the ranks have met.
    abort_reason: Mutex<Option<&'static CStr>>,
    pub uses_mpi: bool,
}

impl Rendezvous {
    fn join(&self, parent: Option<&Link>) -> Result<Handle> {
        let mut config = DistCommConfig {
            name: self.name.as_ptr(),
            rank: self.rank,
            num_ranks: self.size,
            timeout_ms: self.timeout_ms,
            parent: parent.map_or(Ok(ptr::null_mut()), Link::wait)?,
            ..Default::default()
        };
        match &self.route {
            Route::ThisMachine => {}
            Route::Mpi(server) => {
                config.flags = DistCommFlags::DIST_COMM_MPI as u32;
                config.host_name = server.as_ptr();
            }
            Route::Subset(ranks) => config.parent_ranks = ranks.as_ptr(),
        }
        let mut raw = ptr::null_mut();
        // SAFETY: what `config` points to outlives the call.
        of_engine(unsafe { dist_comm_join(&config, &mut raw) }).map(|()| Handle(raw))
    }
}

impl Link {
    /// Joins `rendezvous` on a thread of its own. `parent` is for a [`Route::Subset`].
    pub fn start(rendezvous: Rendezvous, parent: Option<Arc<Self>>) -> Result<Arc<Self>> {
        /// Rendezvous through MPI match by their order, so each waits for the one before.
        static LAST_WITH_MPI: Mutex<Weak<Link>> = Mutex::new(Weak::new());
        let uses_mpi = matches!(rendezvous.route, Route::Mpi(_))
            || parent.as_ref().is_some_and(|it| it.uses_mpi);
        let link =
            Arc::new(Self { outcome: OnceLock::new(), abort_reason: Mutex::default(), uses_mpi });
        let mut last = lock(&LAST_WITH_MPI);
        let (own, before) = (link.clone(), last.upgrade().filter(|_| uses_mpi));
        let join = move || {
            drop(before.map(|before| before.wait()));
            let outcome = rendezvous.join(parent.as_deref());
            drop(parent);
            let reason = lock(&own.abort_reason);
            if let (Ok(handle), Some(reason)) = (&outcome, *reason) {
                handle.abort(reason);
            }
            own.outcome.get_or_init(|| outcome);
        };
        let started = thread::Builder::new().name("dw-hccl-join".into()).spawn(join);
        started.map_err(|cause| failure!(SYSCALL, "cannot start a thread: {cause}"))?;
        if uses_mpi {
            *last = Arc::downgrade(&link);
        }
        Ok(link)
    }

    /// Breaks the communicator, now or when the ranks have met.
    pub fn abort(&self, reason: &'static CStr) {
        let mut pending = lock(&self.abort_reason);
        match self.outcome.get() {
            Some(outcome) => outcome.iter().for_each(|handle| handle.abort(reason)),
            None => *pending = Some(reason),
        }
    }

    /// The `DistComm *`, once the ranks have met. It lives as long as the link.
    pub fn wait(&self) -> Result<*mut c_void> {
        self.outcome.wait().as_ref().map(|handle| handle.0).map_err(Clone::clone)
    }

    /// Like [`Link::wait`], but it gives up when it `should_stop`.
    #[inline]
    pub fn wait_unless(&self, should_stop: impl Fn() -> bool) -> Result<*mut c_void> {
        while self.outcome.get().is_none() {
            if should_stop() {
                return Err(failure!(REMOTE, "it was told to stop before the ranks had met"));
            }
            thread::sleep(Duration::from_millis(1));
        }
        self.wait()
    }
}
