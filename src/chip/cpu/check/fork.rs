//! Experiments in forks of this process. They may crash or loop, and they leave its memory alone.

use std::io::{BufReader, PipeReader, PipeWriter, Read, Write};
use std::time::Duration;
use std::{io, ptr};

use nix::sys::prctl;
use nix::sys::signal::{SigHandler, SigSet, Signal, kill, signal};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, Pid, fork, getpid, getppid};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result, clock};

/// A running fork, and what it sends. Dropping it ends it.
pub(super) struct Fork {
    pid: Pid,
    pipe: BufReader<PipeReader>,
}

/// The fork's end of the pipe.
pub(super) struct Sender(PipeWriter);

impl Sender {
    pub(super) fn send(&mut self, message: &impl Serialize) {
        let bytes = postcard::to_allocvec(message).expect("it is plain data");
        // The reader goes away only as it kills this process.
        let _ =
            self.0.write_all(&bytes.len().to_ne_bytes()).and_then(|()| self.0.write_all(&bytes));
    }
}

impl Fork {
    pub(super) fn start(body: impl FnOnce(&mut Sender) -> Result<()>) -> Result<Self> {
        let (reader, writer) = io::pipe().map_err(|cause| Error::system("make a pipe", cause))?;
        let parent = getpid();
        // SAFETY: a chip that checks has started no thread for kernels, and glibc's allocator
        // works in a fork. The fork never returns from here.
        match unsafe { fork() }.map_err(|cause| Error::system("fork", cause))? {
            ForkResult::Parent { child } => Ok(Self { pid: child, pipe: BufReader::new(reader) }),
            ForkResult::Child => {
                if prctl::set_pdeathsig(Signal::SIGKILL).is_ok() && getppid() == parent {
                    die_quietly_on_faults();
                    // The parent learns of any failure from the end of the pipe.
                    crate::error::contain_panic(|| drop(body(&mut Sender(writer))));
                }
                // SAFETY: it ends the process, and runs none of the parent's exit handlers.
                unsafe { libc::_exit(0) }
            }
        }
    }

    /// The next message, or `None` if the fork has ended without one.
    pub(super) fn receive<T: DeserializeOwned>(&mut self) -> Option<T> {
        let mut length = [0; size_of::<usize>()];
        self.pipe.read_exact(&mut length).ok()?;
        let mut bytes = vec![0; usize::from_ne_bytes(length)];
        self.pipe.read_exact(&mut bytes).ok()?;
        postcard::from_bytes(&bytes).ok()
    }
}

impl Drop for Fork {
    fn drop(&mut self) {
        let _ = kill(self.pid, Signal::SIGKILL);
        while waitpid(self.pid, None) == Err(nix::Error::EINTR) {}
    }
}

/// Without the chip's handlers, which would blame the chip's task, and without a core dump.
fn die_quietly_on_faults() {
    use Signal::*;
    for fatal in [SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT, SIGVTALRM] {
        // SAFETY: the default action is always valid.
        let _ = unsafe { signal(fatal, SigHandler::SigDfl) };
        let _ = SigSet::from(fatal).thread_unblock();
    }
    let _ = prctl::set_dumpable(false);
}

/// What `body` gives in a fork, or `None` if it dies there.
pub(super) fn in_fork<T: Serialize + DeserializeOwned>(
    body: impl FnOnce() -> Result<T>,
) -> Result<Option<T>> {
    Ok(Fork::start(|sender| body().map(|value| sender.send(&value)))?.receive())
}

/// Runs `body`, and gives the CPU time that it took too.
pub(super) fn timed<T>(body: impl FnOnce() -> T) -> (T, Duration) {
    let start = clock::cpu_time();
    (body(), Duration::from_nanos(clock::cpu_time() - start))
}

/// Runs `body` in what is a fork already, and kills the fork if it takes far more than its `usual`
/// CPU time: a kernel that has read a wrong count may never end. Load does not affect the limit.
pub(super) fn bounded<T>(usual: Duration, body: impl FnOnce() -> T) -> T {
    let set_timer = |span: Duration| {
        let time = |span: Duration| libc::timeval {
            tv_sec: span.as_secs() as _,
            tv_usec: span.subsec_micros().into(),
        };
        let timer = libc::itimerval { it_interval: time(Duration::ZERO), it_value: time(span) };
        // SAFETY: `timer` is live.
        unsafe { libc::setitimer(libc::ITIMER_VIRTUAL, &timer, ptr::null_mut()) };
    };
    set_timer(Duration::from_secs(1) + usual * 20);
    let value = body();
    set_timer(Duration::ZERO);
    value
}
