//! Keeps a new process apart from the host: drops the signal handlers, exit handlers and
//! descriptors that it inherited, and exits without running the host's code.

use std::ffi::{CString, c_void};
use std::os::fd::RawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::{fs, mem, ptr};

use nix::sys::resource::{Resource, getrlimit};
use nix::unistd::{Pid, setpgid};

use super::stdio;
use crate::error::{Error, Result};

/// The exit status after a panic, or a ring that cannot be trusted (`EX_SOFTWARE`).
pub(super) const BROKEN: i32 = 70;

/// Runs `body` and ends the process with its status. In a fork the frames above are the host's,
/// so nothing may return or unwind into them.
pub(super) fn run_and_exit(body: impl FnOnce() -> i32) -> ! {
    let outcome = catch_unwind(AssertUnwindSafe(body));
    exit(*outcome.as_ref().unwrap_or(&BROKEN))
}

fn exit(status: i32) -> ! {
    stdio::flush();
    exit_unflushed(status)
}

/// Exits without flushing the C streams, for a process whose buffered output is a copy of
/// another's.
pub(super) fn exit_unflushed(status: i32) -> ! {
    // SAFETY: the call runs nothing of the program's.
    unsafe { libc::_exit(status) }
}

/// Makes a call of `exit` skip the handlers and static destructors registered so far. They are
/// the host's: they may remove its files or wait for its threads.
pub(super) fn intercept_exit() {
    extern "C" fn leave(status: i32, _: *mut c_void) {
        exit(status)
    }
    unsafe extern "C" {
        fn on_exit(handler: extern "C" fn(i32, *mut c_void), user: *mut c_void) -> i32;
    }
    // SAFETY: the handler is sound to run at any exit. The latest handler runs first.
    unsafe { on_exit(leave, ptr::null_mut()) };
}

/// Takes a name and a process group of its own, so that Ctrl-C reaches the host alone.
pub(super) fn enter_own_group(name: &str) -> Result<()> {
    let _ = nix::sys::prctl::set_name(&CString::new(name).unwrap_or_default());
    setpgid(Pid::this(), Pid::this()).map_err(|cause| Error::system("make a process group", cause))
}

/// `handler` is `SIG_DFL`, `SIG_IGN` or [`wake_only`].
pub(super) fn set_handler(signal: i32, handler: libc::sighandler_t) {
    // SAFETY: all zeros is a valid action, and none of the handlers does anything.
    unsafe {
        let action = libc::sigaction { sa_sigaction: handler, ..mem::zeroed() };
        libc::sigaction(signal, &action, ptr::null_mut());
    }
}

/// A handler whose only effect is to end a `ppoll`.
pub(super) fn wake_only() -> libc::sighandler_t {
    extern "C" fn nothing(_: i32) {}
    nothing as *const () as libc::sighandler_t
}

/// Drops the host's handlers, and the signals that were meant for its process group. What it
/// ignores stays ignored, as across `exec`. Signals must be blocked meanwhile.
pub(super) fn reset_signals() {
    // SAFETY: all zeros is valid for each of these, and the calls are given live ones.
    unsafe {
        let mut pending = mem::zeroed();
        libc::sigpending(&mut pending);
        for signal in 1..=libc::SIGRTMAX() {
            let mut action: libc::sigaction = mem::zeroed();
            if libc::sigaction(signal, ptr::null(), &mut action) != 0 {
                continue;
            }
            let is_pending = libc::sigismember(&pending, signal) == 1;
            if is_pending {
                set_handler(signal, libc::SIG_IGN);
            }
            match action.sa_sigaction {
                libc::SIG_IGN => {}
                libc::SIG_DFL if !is_pending => {}
                _ => set_handler(signal, libc::SIG_DFL),
            }
        }
        let off = libc::stack_t { ss_sp: ptr::null_mut(), ss_flags: libc::SS_DISABLE, ss_size: 0 };
        libc::sigaltstack(&off, ptr::null_mut());
    }
    // Outside the terminal's foreground group, printing or reading would otherwise stop us.
    set_handler(libc::SIGTTOU, libc::SIG_IGN);
    set_handler(libc::SIGTTIN, libc::SIG_IGN);
}

/// Closes every descriptor but the standard streams and `kept`.
///
/// # Safety
/// None of them may have an owner in this process.
pub(super) unsafe fn close_all_but(kept: RawFd) {
    let open: Vec<RawFd> = match fs::read_dir("/proc/self/fd") {
        Ok(list) => list.flatten().filter_map(|it| it.file_name().to_str()?.parse().ok()).collect(),
        Err(_) => {
            let limit = getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft, _)| soft);
            (0..limit.min(1 << 20) as RawFd).collect()
        }
    };
    for fd in open.into_iter().filter(|&fd| fd > 2 && fd != kept) {
        // SAFETY: the caller's promise.
        unsafe { libc::close(fd) };
    }
}
