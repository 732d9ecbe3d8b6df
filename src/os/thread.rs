//! Threads that never take the host's signals.

use std::fs;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow, Signal};

use crate::error::{Error, Result};
use crate::os::{fork_generation, headroom};

const PREFIX: &str = "dw-";

/// The low 32 bits count the threads that have been started but have not set their name yet. The
/// high bits hold the fork generation that the count belongs to.
static NAMELESS: AtomicU64 = AtomicU64::new(0);

fn count_nameless(change: i32) -> u32 {
    let generation = u64::from(fork_generation());
    let count = |word: u64| if word >> 32 == generation { word as u32 } else { 0 };
    let changed = |word| generation << 32 | u64::from(count(word).saturating_add_signed(change));
    count(NAMELESS.update(Relaxed, Relaxed, changed))
}

/// Runs `body` with every signal blocked but those that a fault raises.
pub(crate) fn with_signals_blocked<T>(body: impl FnOnce() -> T) -> T {
    use Signal::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGSYS, SIGTRAP};
    let mut blocked = SigSet::all();
    for fault in [SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGTRAP, SIGSYS] {
        blocked.remove(fault);
    }
    let before = blocked.thread_swap_mask(SigmaskHow::SIG_SETMASK);
    let result = body();
    let _ = before.and_then(|mask| mask.thread_set_mask());
    result
}

/// Starts a thread with asynchronous signals blocked from birth. Its name gets the prefix `dw-`
/// if it lacks it.
pub(crate) fn spawn_thread(
    name: &str,
    stack_bytes: usize,
    body: impl FnOnce() + Send + 'static,
) -> Result<JoinHandle<()>> {
    let name = format!("{PREFIX}{}", name.strip_prefix(PREFIX).unwrap_or(name)).replace('\0', "");
    let builder = Builder::new().name(name.clone()).stack_size(stack_bytes);
    let fail = |cause| Error::system(format_args!("start the thread {name}"), cause);
    headroom::check(stack_bytes).map_err(fail)?;
    count_nameless(1);
    let body = move || {
        count_nameless(-1);
        body();
    };
    with_signals_blocked(|| builder.spawn(body)).map_err(|cause| {
        count_nameless(-1);
        fail(cause)
    })
}

/// The number of threads, besides the calling one, that the library did not start.
pub(crate) fn foreign_threads() -> usize {
    // A thread that sets its name during the count would be subtracted twice, so first wait up to
    // 100 ms for all to have one.
    for _ in (0..1000).take_while(|_| count_nameless(0) != 0) {
        std::thread::sleep(std::time::Duration::from_micros(100));
    }
    let nameless = count_nameless(0) as usize;
    let me = nix::unistd::gettid().to_string();
    let threads = fs::read_dir("/proc/self/task").into_iter().flatten().flatten();
    let others = threads.filter(|thread| thread.file_name() != *me);
    let names = others.filter_map(|thread| fs::read(thread.path().join("comm")).ok());
    names.filter(|name| !name.starts_with(PREFIX.as_bytes())).count().saturating_sub(nameless)
}
