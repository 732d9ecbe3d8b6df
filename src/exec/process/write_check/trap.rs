//! The fault handler that notes a write to a read-only page of a region, and lets it go on.

use std::ffi::c_void;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::Aliased;
use crate::exec::process::isolation;
use crate::os::page_bytes;

/// Several threads may fault on one address at once, so a repeat is allowed. After this many in a
/// row the fault cannot be a write, and ends the process.
const MAX_REPEATS: usize = 4096;

/// The start, end and alias of each region.
static REGIONS: [[AtomicUsize; 3]; 2] = [const { [const { AtomicUsize::new(0) }; 3] }; 2];
/// The addresses of the task's first and latest faults, or 0.
static FIRST: AtomicUsize = AtomicUsize::new(0);
static LATEST: AtomicUsize = AtomicUsize::new(0);
static REPEATS: AtomicUsize = AtomicUsize::new(0);

/// Says which memory the handler is for.
pub(super) fn guard(regions: &[Aliased; 2]) {
    for (words, Aliased { addresses, alias }) in REGIONS.iter().zip(regions) {
        for (word, value) in words.iter().zip([addresses.start, addresses.end, *alias]) {
            word.store(value, Relaxed);
        }
    }
}

/// Runs `task`, and gives the address of its first write to a read-only page of a region.
pub(super) fn catching<T>(task: impl FnOnce() -> T) -> (T, Option<usize>) {
    FIRST.store(0, Relaxed);
    LATEST.store(0, Relaxed);
    let action =
        SigAction::new(SigHandler::SigAction(on_fault), SaFlags::SA_ONSTACK, SigSet::all());
    // SAFETY: the handler uses only atomics and calls that are safe in a handler.
    let before = unsafe { sigaction(Signal::SIGSEGV, &action) };
    let result = task();
    // SAFETY: this is the action that the process had.
    let _ = before.and_then(|before| unsafe { sigaction(Signal::SIGSEGV, &before) });
    (result, Some(FIRST.load(Relaxed)).filter(|&address| address != 0))
}

extern "C" fn on_fault(signal: i32, info: *mut libc::siginfo_t, _: *mut c_void) {
    let errno = Errno::last_raw();
    // SAFETY: the kernel passes a valid record. It holds an address unless a process sent it.
    let address = unsafe { ((*info).si_code > 0).then(|| (*info).si_addr().addr()) };
    if !address.is_some_and(absorb) {
        isolation::set_handler(signal, libc::SIG_DFL);
        // SAFETY: the signal arrives when the handler returns, and ends the process.
        unsafe { libc::raise(signal) };
    }
    Errno::set_raw(errno);
}

/// Makes the page at `address` private and writable, if it lies in a region.
fn absorb(address: usize) -> bool {
    if LATEST.swap(address, Relaxed) != address {
        REPEATS.store(0, Relaxed);
    }
    let mut regions = REGIONS.iter().map(|words| {
        let [start, end, alias] = words.each_ref().map(|word| word.load(Relaxed));
        Aliased { addresses: start..end, alias }
    });
    let Some(region) = regions.find(|it| it.addresses.contains(&address)) else { return false };
    let _ = FIRST.compare_exchange(0, address, Relaxed, Relaxed);
    let page = address / page_bytes() * page_bytes();
    REPEATS.fetch_add(1, Relaxed) < MAX_REPEATS
        && region.make_private(&(page..page + page_bytes())).is_ok()
}
