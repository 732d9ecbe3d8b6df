//! The library's descriptors, which no fork of the host inherits.
//!
//! A child learns of the host's death when the last copy of a descriptor closes, so no fork of
//! the host may keep one. Every descriptor is in one registry, whose lock is held across every
//! `fork`; the new process closes them all.
//!
//! A host may close all descriptors before `init`, and open files of its own under their numbers.
//! So a number is used or closed only if it still stands for the same file. That check cannot
//! protect a host that does this while the library's threads run: the number may change hands
//! between the check and the use.

use std::cell::Cell;
use std::io;
use std::mem::ManuallyDrop;
use std::os::fd::{AsRawFd, BorrowedFd, IntoRawFd, OwnedFd, RawFd};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Mutex, MutexGuard, PoisonError};

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, FdFlag, fcntl};

use crate::error::{Error, Result};

/// Identifies the file that a descriptor refers to. All eventfds have the same identity.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Identity {
    device: u64,
    inode: u64,
}

impl Identity {
    fn of(fd: RawFd) -> io::Result<Self> {
        // SAFETY: all zeros is a valid `stat`, and the call accepts any number.
        unsafe {
            let mut stat = std::mem::zeroed::<libc::stat>();
            if libc::fstat(fd, &mut stat) != 0 {
                return Err(io::Error::last_os_error());
            }
            Ok(Self { device: stat.st_dev, inode: stat.st_ino })
        }
    }

    fn is_at(self, fd: RawFd) -> bool {
        Self::of(fd).is_ok_and(|found| found == self)
    }
}

struct Registry {
    /// By descriptor number: the serial of the `Descriptor` that owns it, and its file. A fork sets
    /// the serial to 0 in the new process.
    entries: std::collections::BTreeMap<RawFd, (u64, Identity)>,
    serial: u64,
}

impl Registry {
    fn lock() -> MutexGuard<'static, Self> {
        static REGISTRY: Mutex<Registry> =
            Mutex::new(Registry { entries: std::collections::BTreeMap::new(), serial: 0 });
        REGISTRY.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn adopt(&mut self, mut fd: OwnedFd) -> io::Result<Descriptor> {
        // A host that closed its standard streams may still write to their numbers.
        if fd.as_raw_fd() < 3 {
            // The copy gets a number from 3 on. A limit below that is reported as a bad argument.
            fd = fd.try_clone().map_err(|cause| match cause.raw_os_error() {
                Some(libc::EINVAL) => Errno::EMFILE.into(),
                _ => cause,
            })?;
        }
        let _ = fcntl(&fd, FcntlArg::F_SETFD(FdFlag::FD_CLOEXEC));
        let identity = Identity::of(fd.as_raw_fd())?;
        self.serial += 1;
        let fd = fd.into_raw_fd();
        self.entries.insert(fd, (self.serial, identity));
        Ok(Descriptor { fd, serial: self.serial, generation: fork_generation() })
    }

    fn identity(&self, descriptor: &Descriptor) -> Option<Identity> {
        let &(serial, identity) = self.entries.get(&descriptor.fd)?;
        (serial == descriptor.serial).then_some(identity)
    }
}

/// An owned descriptor, above the standard streams, that neither `exec` nor `fork` passes on.
#[derive(Debug)]
pub(crate) struct Descriptor {
    fd: RawFd,
    serial: u64,
    generation: u32,
}

impl Descriptor {
    /// Takes over `fd`. A fork that came since it was opened has a copy: see [`Descriptor::open`].
    pub(crate) fn new(fd: OwnedFd) -> Result<Self> {
        Self::open("keep a descriptor", || Ok(fd))
    }

    /// Takes over what `open` gives, with forks held off meanwhile. `open` must not block or use
    /// a `Descriptor`. `doing` is for the error.
    pub(crate) fn open(doing: &str, open: impl FnOnce() -> io::Result<OwnedFd>) -> Result<Self> {
        let adopted = Self::adopting(|adopt| adopt(open()?))?;
        adopted.map_err(|cause| Error::system(doing, cause))
    }

    /// [`Descriptor::open`] for a call that gives any number of descriptors. `body` must not drop
    /// one that it has adopted.
    pub(crate) fn adopting<T>(
        body: impl FnOnce(&mut dyn FnMut(OwnedFd) -> io::Result<Self>) -> T,
    ) -> Result<T> {
        watch_forks()?;
        let mut registry = Registry::lock();
        Ok(body(&mut |fd| registry.adopt(fd)))
    }

    /// The number, which is ours only while [`Descriptor::is_intact`].
    pub(crate) fn raw(&self) -> RawFd {
        self.fd
    }

    /// False in a forked copy of the process, and once the host has closed or replaced it.
    pub(crate) fn is_intact(&self) -> bool {
        if self.generation != fork_generation() {
            return false;
        }
        let identity = Registry::lock().identity(self);
        identity.is_some_and(|identity| identity.is_at(self.fd))
    }

    /// The descriptor, if it is intact.
    pub(crate) fn get(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: it is open, and we close it only on drop.
        self.is_intact().then(|| unsafe { BorrowedFd::borrow_raw(self.fd) })
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        if self.generation != fork_generation() {
            return;
        }
        let mut registry = Registry::lock();
        if let Some(identity) = registry.identity(self) {
            registry.entries.remove(&self.fd);
            close_if_ours(self.fd, identity);
        }
    }
}

fn close_if_ours(fd: RawFd, identity: Identity) {
    if identity.is_at(fd) {
        // SAFETY: the number still stands for the file that we opened, and has left the registry.
        unsafe { libc::close(fd) };
    }
}

static GENERATION: AtomicU32 = AtomicU32::new(0);

thread_local! {
    /// The registry, while this thread is inside `fork`.
    static HELD: Cell<Option<ManuallyDrop<MutexGuard<'static, Registry>>>> =
        const { Cell::new(None) };
    /// The descriptors that stay open in the child of the fork that this thread is making.
    static KEPT: Cell<*const [RawFd]> = const { Cell::new(&[]) };
}

/// A number that changes in the child of every `fork` after [`watch_forks`].
#[inline]
pub(crate) fn fork_generation() -> u32 {
    GENERATION.load(Relaxed)
}

/// Runs `body` while no thread forks, for a call that takes a lock which a fork would leave locked.
/// `body` must be brief, and must not use a `Descriptor`.
pub(crate) fn without_forks<T>(body: impl FnOnce() -> T) -> T {
    let _registry = Registry::lock();
    body()
}

/// Installs the fork handlers. Threads that race may install them twice, which does no harm. A lock
/// cannot be used to prevent that, since a fork could copy it while it is held.
pub(crate) fn watch_forks() -> Result<()> {
    static INSTALLED: AtomicBool = AtomicBool::new(false);
    if !INSTALLED.load(Acquire) {
        // SAFETY: the handlers do not unwind, and the C library drops them if we are unloaded.
        match unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) } {
            0 => INSTALLED.store(true, Release),
            code => {
                return Err(Error::system("watch for forks", io::Error::from_raw_os_error(code)));
            }
        }
    }
    Ok(())
}

extern "C" fn before_fork() {
    HELD.set(HELD.take().or_else(|| Some(ManuallyDrop::new(Registry::lock()))));
}

extern "C" fn in_parent() {
    drop(HELD.take().map(ManuallyDrop::into_inner));
}

extern "C" fn in_child() {
    let Some(mut registry) = HELD.take().map(ManuallyDrop::into_inner) else { return };
    GENERATION.fetch_add(1, Relaxed);
    // SAFETY: `fork_keeping` sets the pointer only for as long as it borrows the slice.
    let kept = unsafe { &*KEPT.get() };
    // Nothing is removed, because the host's allocator may not have recovered from the fork.
    for (fd, (serial, identity)) in &mut registry.entries {
        if std::mem::take(serial) != 0 && !kept.contains(fd) {
            close_if_ours(*fd, *identity);
        }
    }
}

/// `fork`, after which the descriptors in `kept` are open in the child, and have no owner there.
/// Gives the child's id, or 0 in the child.
///
/// # Safety
/// The child has only the calling thread, and must not wait for anything that the others held.
pub(crate) unsafe fn fork_keeping(kept: &[RawFd]) -> io::Result<i32> {
    KEPT.set(kept);
    // SAFETY: the caller's promise.
    let pid = unsafe { libc::fork() };
    let outcome = if pid < 0 { Err(io::Error::last_os_error()) } else { Ok(pid) };
    KEPT.set(&[]);
    outcome
}
