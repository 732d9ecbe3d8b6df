//! Starts the fork server from the host.

use std::os::fd::{FromRawFd, OwnedFd};

use super::plan::{ForkHooks, Plan, ServerConfig, Start};
use super::{fork_server, isolation, openmp, spawn, stdio, wire};
use crate::error::{Error, Result, ensure};
use crate::log;
use crate::os::{self, Descriptor};

/// A fork server that has been started.
pub(super) struct Launched {
    pub(super) pid: i32,
    pub(super) socket: Descriptor,
    /// What to add to the error if it exits without having sent a message.
    pub(super) error_hint: String,
}

pub(super) fn launch(plan: &Plan<'_>) -> Result<Launched> {
    ensure!(
        plan.children.len() <= plan.control.mailboxes(),
        "there are more children than mailboxes"
    );
    let config = ServerConfig::of(plan);
    let [socket, theirs] = wire::pair()?;
    let (pid, error_hint) = match &plan.start {
        Start::Fork(hooks) => {
            warn_of_threads();
            let runtimes = openmp::runtimes();
            let become_fork_server = |socket| {
                // SAFETY: this is that thread in the fork, which never returns to the host's
                // frames.
                runtimes.iter().for_each(|runtime| unsafe { runtime.forget_threads() });
                stdio::forget();
                fork_server::run(&config, socket)
            };
            (fork(hooks, &theirs, become_fork_server)?, String::new())
        }
        Start::Spawn { program, arguments } => {
            let program = spawn::find_program(program.as_deref())?;
            spawn::send_manifest(plan, &config, &socket)?;
            let (path, version) = (program.display(), env!("CARGO_PKG_VERSION"));
            let error_hint = format!("; is {path} the distworker-child of version {version}?");
            (spawn::spawn(&program, arguments, &theirs)?, error_hint)
        }
    };
    Ok(Launched { pid, socket, error_hint })
}

fn warn_of_threads() {
    if log::log_enabled!(log::Level::Warn)
        && let threads @ 1.. = os::foreign_threads()
    {
        log::warn!(
            "forking children from a process with {threads} other thread(s): a lock that one of \
             them holds now stays locked in every child. Call init earlier, or use spawn mode"
        );
    }
}

/// Forks a process that runs `body`, with signals blocked and `socket` open, and exits with its
/// status. `body` calls the `child` hook when it is ready for it.
pub(super) fn fork(
    hooks: &ForkHooks,
    socket: &Descriptor,
    body: impl FnOnce(OwnedFd) -> i32,
) -> Result<i32> {
    hooks.run(hooks.before);
    stdio::flush();
    // SAFETY: the C library keeps its allocator usable. The host's own locks are for its hooks.
    let forked = os::with_signals_blocked(|| match unsafe { os::fork_keeping(&[socket.raw()]) } {
        // SAFETY: a kept descriptor has no owner in the new process.
        Ok(0) => isolation::run_and_exit(|| body(unsafe { OwnedFd::from_raw_fd(socket.raw()) })),
        forked => forked,
    });
    hooks.run(hooks.parent);
    forked.map_err(|cause| Error::system("fork", cause))
}
