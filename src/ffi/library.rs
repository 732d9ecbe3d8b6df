//! Calls that need no handle.

use std::ffi::{c_char, c_void};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{PoisonError, RwLock};

use abi::{DistLogFn, DistStatus};

use super::boundary::{c_string, guard, last_error};
use crate::error::ensure;

/// The version of the loaded library, in the form of `DIST_VERSION`.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub extern "C" fn dist_version() -> u32 {
    let parts = env!("CARGO_PKG_VERSION").split('.').take(3);
    parts.fold(0, |version, part| version * 1000 + part.parse().unwrap_or(0))
}

/// This thread's last failure, in words; empty if it has had none. Never NULL. The library owns the
/// text, which stays as it is until another call fails on this thread.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub extern "C" fn dist_last_error() -> *const c_char {
    last_error()
}

/// The name of a `DistStatus`, such as `"DIST_TIMEOUT"`. Never NULL, and never to be freed.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub extern "C" fn dist_status_name(status: i32) -> *const c_char {
    let names = [
        c"DIST_OK",
        c"DIST_INVALID_ARGUMENT",
        c"DIST_OUT_OF_MEMORY",
        c"DIST_TASK_FAILED",
        c"DIST_WORKER_DIED",
        c"DIST_TIMEOUT",
        c"DIST_CANCELLED",
        c"DIST_NOT_READY",
        c"DIST_SYSTEM_ERROR",
        c"DIST_UNSUPPORTED",
        c"DIST_INTERNAL_ERROR",
        c"DIST_DEVICE_ERROR",
        c"DIST_SERVED",
        c"DIST_EXPIRED",
        c"DIST_INTERRUPTED",
    ];
    names.get(status as usize).unwrap_or(&c"an unknown status").as_ptr()
}

/// Does the work of `distworker-child` in another program, such as an interpreter, that a worker
/// has as its `child_program`. `argv` is a name for the program, the arguments that followed
/// `child_arguments`, and NULL. The process, which must have no other thread that holds a lock,
/// becomes the one that the children are forked from. It never returns.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_child_main(argv: *const *const c_char) {
    log_panics();
    // SAFETY: the caller passes null or such a list.
    crate::exec::process::embedded_main(
        unsafe { super::worker::words(argv) },
        crate::engine::start_kernel_engine,
    )
}

struct Sink(RwLock<(DistLogFn, usize)>);

static SINK: Sink = Sink(RwLock::new((None, 0)));

impl log::Log for Sink {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        // Held during the call, so that a replaced sink is never running.
        let current = self.0.read().unwrap_or_else(PoisonError::into_inner);
        if let (Some(sink), user) = *current {
            let line = c_string(&record.args().to_string());
            // SAFETY: the caller of `dist_set_log_sink` vouched for the pair.
            unsafe { sink(user as *mut c_void, record.level() as i32, line.as_ptr()) };
        }
    }

    fn flush(&self) {}
}

/// Keeps a defect's message off the host's stderr. The shared and the static library each have a
/// Rust runtime, and so a hook, to themselves.
pub(super) fn log_panics() {
    // Not a `Once`, which a fork could leave locked.
    static IS_SET: AtomicBool = AtomicBool::new(false);
    if !IS_SET.swap(true, Relaxed) {
        std::panic::set_hook(Box::new(|panic| log::error!("{panic}")));
    }
}

/// Sends the log of every worker in this process to `sink`, up to the `DistLogLevel` `level`.
/// Without a sink, or after a NULL one, the library prints nothing. `user` stays the caller's; once
/// this returns, the former sink is neither running nor called again.
///
/// Errors: `DIST_INVALID_ARGUMENT` for an unknown level.
#[cfg_attr(feature = "capi", unsafe(no_mangle))]
pub unsafe extern "C" fn dist_set_log_sink(
    sink: DistLogFn,
    user: *mut c_void,
    level: i32,
) -> DistStatus {
    guard(|| {
        let is_known = sink.is_none() || (1..=4).contains(&level);
        ensure!(is_known, "`level` is {level}, which is no DistLogLevel");
        // The `log` crate numbers its levels as `DistLogLevel` does.
        let filter = sink.and_then(|_| log::LevelFilter::iter().nth(level as usize));
        *SINK.0.write().unwrap_or_else(PoisonError::into_inner) = (sink, user as usize);
        // It fails only when the logger is already this one, or a Rust host's own.
        let _ = log::set_logger(&SINK);
        log::set_max_level(filter.unwrap_or(log::LevelFilter::Off));
        Ok(())
    })
}
