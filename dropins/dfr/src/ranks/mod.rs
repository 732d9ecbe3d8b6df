//! Circuit calls over MPI ranks, on a worker of level 4.
//!
//! The root's own worker still keeps the order of the tasks, since the size of a tensor is known
//! only when its task has run. A task whose inputs are ready becomes a [`remote_task`]: a task of
//! the level 4 worker, which places it and moves its inputs. Its outputs come back by that worker's
//! courier. The [`root`] opens and closes each call on the ranks that [`serve`] it.

mod cluster;
pub(crate) mod context;
mod memref;
pub(crate) mod names;
pub(crate) mod remote_task;
pub(crate) mod root;
mod serve;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use sys::DistCourier;

use self::cluster::Cluster;
pub(crate) use self::serve::serve_calls;
use crate::fork;
use crate::settings::{self, Settings};

/// This process's rank, if it is one of several. A forked child is on its own.
#[inline]
pub(crate) fn rank() -> Option<u32> {
    const UNREAD: u32 = u32::MAX;
    const ALONE: u32 = u32::MAX - 1;
    static KNOWN: AtomicU32 = AtomicU32::new(UNREAD);
    if KNOWN.load(Relaxed) == UNREAD {
        KNOWN.store(settings::launched_rank().unwrap_or(ALONE).min(ALONE), Relaxed);
    }
    Some(KNOWN.load(Relaxed)).filter(|&rank| rank != ALONE && fork::generation() == 0)
}

/// Joins the other ranks: see [`Cluster::join`].
fn join(settings: Settings) -> Option<Cluster> {
    let (pack, unpack) = (Some(remote_task::pack as _), Some(remote_task::unpack as _));
    let courier = DistCourier { pack, unpack, ..Default::default() };
    // SAFETY: these are the functions that it asks for.
    unsafe { Cluster::join(settings, remote_task::run, courier, serve::execute) }
}

/// Leaves the other ranks for good. It does nothing in an open call.
pub(crate) extern "C" fn leave() {
    match rank() {
        _ if crate::task::worker_index().is_some() => {}
        Some(0) => root::stop_ranks(),
        Some(_) => serve::stop_serving(),
        None => {}
    }
}

/// Has `leave` run at exit. Call it after MPI has started: exit handlers run in reverse order, and
/// MPI's must run after this one.
fn leave_at_exit() {
    // SAFETY: the function stays mapped.
    unsafe { libc::atexit(leave) };
}
