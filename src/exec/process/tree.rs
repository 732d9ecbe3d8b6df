//! The host's handle on a fork server and its children, and the thread that watches them.

use std::os::fd::{FromRawFd, OwnedFd};
use std::sync::Arc;
use std::thread::{self, JoinHandle};
use std::time::Duration;
use std::{io, mem, ptr};

use super::child_table::{ChildTable, Event};
use super::launch::launch;
use super::plan::Plan;
use crate::clock::{self, MS};
use crate::error::{Result, ensure};
use crate::os::status::{self, State};
use crate::os::{self, Descriptor};
use crate::sync::Mutex;

/// The longest sleep of the monitor thread. If the host closes the library's descriptors, a `poll`
/// that is under way does not notice, and `wakeup` can no longer end it.
const LONGEST_SLEEP: u64 = 2000 * MS;
/// The monitor thread's stack, which must be large enough for the host's log sink.
const STACK_BYTES: usize = 1 << 20;

/// A fork server and the children that it forks. Only `launch` and `shutdown` block. In a
/// forked copy of the host it does nothing.
pub(crate) struct ProcessTree {
    shared: Arc<Mutex<Shared>>,
    monitor: Mutex<Option<JoinHandle<()>>>,
    generation: u32,
}

struct Shared {
    table: ChildTable,
    /// An eventfd that makes the monitor thread look at the table again.
    wakeup: Descriptor,
}

impl ProcessTree {
    /// Starts the fork server, which starts every child. Each reports in its mailbox when it is
    /// ready.
    pub(crate) fn launch(plan: Plan<'_>) -> Result<Self> {
        let wakeup = new_wakeup()?;
        let table = ChildTable::new(launch(&plan)?, plan.children.len());
        Ok(Self {
            shared: Arc::new(Mutex::new(Shared { table, wakeup })),
            monitor: Mutex::new(None),
            generation: os::fork_generation(),
        })
    }

    /// Starts the monitor thread. It calls `on_event` with no lock held, until `shutdown` returns.
    pub(crate) fn watch(&self, on_event: Box<dyn Fn(Event) + Send>) -> Result<()> {
        self.check_process()?;
        let mut handle = self.monitor.lock();
        ensure!(handle.is_none(), "the children are being watched already");
        let shared = Arc::clone(&self.shared);
        let body = move || monitor(&shared, &on_event);
        *handle = Some(os::spawn_thread("dw-monitor", STACK_BYTES, body)?);
        Ok(())
    }

    /// Starts child `index` again, after its `Exited`. Fails if the fork server is gone.
    pub(crate) fn restart(&self, index: usize) -> Result<()> {
        self.change(|table| table.restart(index))?
    }

    /// Kills child `index` and its process group. Its `Exited` follows.
    pub(crate) fn kill(&self, index: usize) {
        let _ = self.change(|table| table.kill(index));
    }

    /// The process id of child `index`, from before it reports that it is ready until it has
    /// exited.
    pub(crate) fn pid(&self, index: usize) -> Option<i32> {
        self.check_process().ok()?;
        let mut shared = self.shared.lock();
        if shared.table.pid(index).is_none() && shared.table.receive_all() {
            shared.wake_monitor();
        }
        shared.table.pid(index)
    }

    /// Whether a signal, and not a debugger, has stopped child `index`.
    pub(crate) fn is_stopped(&self, index: usize) -> bool {
        self.pid(index).is_some_and(|pid| status::state(pid) == State::Stopped)
    }

    /// Waits until `deadline` for the children, which have been told to exit. Then kills the rest
    /// and ends the fork server, which takes a few seconds at worst.
    pub(crate) fn shutdown(&self, deadline: u64) {
        if self.change(|table| table.close(deadline)).is_err() {
            return;
        }
        let mut handle = self.monitor.lock();
        if let Some(thread) = handle.take().filter(|it| it.thread().id() != thread::current().id())
        {
            let _ = thread.join();
        }
        // This returns at once if the monitor thread has already completed the shutdown.
        monitor(&self.shared, &drop);
    }

    fn check_process(&self) -> Result<()> {
        let is_ours = self.generation == os::fork_generation();
        ensure!(is_ours, "the children belong to the process that this one was forked from");
        Ok(())
    }

    fn change<T>(&self, change: impl FnOnce(&mut ChildTable) -> T) -> Result<T> {
        self.check_process()?;
        let mut shared = self.shared.lock();
        // Read the pending exit reports first, so that no signal goes to a process id that has been
        // reaped.
        shared.table.receive_all();
        let result = change(&mut shared.table);
        shared.wake_monitor();
        Ok(result)
    }
}

impl Drop for ProcessTree {
    fn drop(&mut self) {
        if self.generation == os::fork_generation() {
            self.shutdown(0);
        } else {
            // In a forked copy the monitor thread does not exist, and the fork may have caught it
            // changing the table.
            mem::forget(mem::take(&mut self.monitor));
            mem::forget(Arc::clone(&self.shared));
        }
    }
}

fn new_wakeup() -> Result<Descriptor> {
    // SAFETY: a new descriptor has no other owner.
    Descriptor::open("create an event descriptor", || unsafe {
        match libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK) {
            -1 => Err(io::Error::last_os_error()),
            fd => Ok(OwnedFd::from_raw_fd(fd)),
        }
    })
}

impl Shared {
    fn wake_monitor(&self) {
        let _ = self.wakeup.get().map(|wakeup| nix::unistd::write(wakeup, &1u64.to_ne_bytes()));
    }

    /// Clears `wakeup`, or replaces it if the host has closed it. Returns the entry to poll.
    fn reset_wakeup(&mut self) -> libc::pollfd {
        let cleared = self.wakeup.get().map(|wakeup| nix::unistd::read(wakeup, &mut [0; 8]));
        let is_usable = cleared.is_some() || new_wakeup().map(|new| self.wakeup = new).is_ok();
        let fd = if is_usable { self.wakeup.raw() } else { -1 };
        libc::pollfd { fd, events: libc::POLLIN, revents: 0 }
    }
}

/// Keeps the table up to date until the fork server and all children have exited.
fn monitor(shared: &Mutex<Shared>, on_event: &dyn Fn(Event)) {
    let mut set = Vec::new();
    loop {
        let mut guard = shared.lock();
        if let [_wakeup, polled @ ..] = &set[..] {
            guard.table.note_polled(polled);
        }
        let wake_at = guard.table.advance().min(clock::now() + LONGEST_SLEEP);
        let (events, is_over) = (guard.table.take_events(), guard.table.is_over());
        if !is_over {
            set.clear();
            set.push(guard.reset_wakeup());
            guard.table.poll_set(&mut set);
        }
        drop(guard);
        events.into_iter().for_each(on_event);
        if is_over {
            return;
        }
        sleep(&mut set, wake_at);
    }
}

fn sleep(set: &mut [libc::pollfd], wake_at: u64) {
    let limit = nix::sys::time::TimeSpec::from(clock::until(wake_at).unwrap_or_default());
    // SAFETY: the set and the limit are live for the call.
    if unsafe { libc::ppoll(set.as_mut_ptr(), set.len() as _, limit.as_ref(), ptr::null()) } < 0 {
        // The set may be larger than RLIMIT_NOFILE. Then every entry has to be looked at.
        thread::sleep(Duration::from_millis(5));
        set.iter_mut().for_each(|entry| entry.revents = libc::POLLERR);
    }
}
