//! MPI, through the plug-in `dropins/mpi/transport.c`, which is opened when it is first needed.

use std::ffi::{CStr, c_char, c_void};
use std::path::PathBuf;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;
use std::{env, ptr, slice};

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

use crate::error::{error, loader_text};
use crate::spin::poll_until;
use crate::{Result, clock, os};
pub(crate) use abi::launcher::{self, is_launched};

const FILE: &str = "distworker/libdistworker_mpi.so";
const VARIABLE: &str = "DISTWORKER_MPI_PLUGIN";
/// The stack of the thread that waits for MPI to start.
const STACK_BYTES: usize = 8 << 20;
/// How long that thread is given, past its limit, to report its own error, which says more.
const SLACK: Duration = Duration::from_secs(1);

/// Null, or the cause of a failure.
type Why = *const c_char;

#[repr(C)]
struct Table {
    is_open_mpi: bool,
    start: unsafe extern "C" fn(extern "C" fn(), *mut i32, *mut i32) -> Why,
    session_open: unsafe extern "C" fn(i32, *mut *mut c_void, *mut i32, *mut i32) -> Why,
    session_test: unsafe extern "C" fn(*mut c_void, *mut i32) -> Why,
    session_close: unsafe extern "C" fn(*mut c_void),
    port_open: unsafe extern "C" fn(*mut c_void) -> *mut c_void,
    port_post: unsafe extern "C" fn(*mut c_void, *const Message, i32, i32, *mut i32) -> Why,
    port_poll: unsafe extern "C" fn(*mut c_void, *mut *const Done, *mut usize) -> Why,
    port_close: unsafe extern "C" fn(*mut c_void) -> bool,
    session_bar_finalising: unsafe extern "C" fn(*mut c_void, bool),
}

#[repr(i32)]
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Operation {
    Send,
    Receive,
    /// A send that ends only once the peer has begun to receive it.
    SynchronousSend,
}

/// A send or a receive that is to be posted.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Message {
    operation: Operation,
    peer: u32,
    tag: i32,
    bytes: i32,
    data: *mut u8,
    token: u64,
}

impl Message {
    pub(crate) fn new(
        operation: Operation,
        peer: u32,
        tag: i32,
        data: *mut [u8],
        token: u64,
    ) -> Self {
        let mut message = Self { operation, peer, tag, bytes: 0, data: data.cast(), token };
        message.set_bytes(data.len());
        message
    }

    #[inline]
    pub(crate) fn set_bytes(&mut self, bytes: usize) {
        assert!(bytes <= Port::LARGEST);
        self.bytes = bytes as i32;
    }

    pub(crate) fn token(&self) -> u64 {
        self.token
    }
}

/// A request that has ended.
#[repr(C)]
#[derive(Clone, Copy)]
pub(crate) struct Done {
    pub(crate) token: u64,
    /// The bytes that a receive has got.
    pub(crate) bytes: u64,
}

fn find() -> Result<PathBuf> {
    if let Some(chosen) = env::var_os(VARIABLE).filter(|path| !path.is_empty()) {
        return Ok(chosen.into());
    }
    let places = os::library::places(&[FILE]);
    places.iter().find(|place| place.is_file()).cloned().ok_or_else(|| {
        let place = places.first().map_or(FILE.into(), |place| place.display().to_string());
        error!(
            Unsupported,
            "MPI is needed, but there is no {place}: install an MPI (apt-get install libopenmpi-dev) \
             and build distworker again, or compile share/distworker/mpi/transport.c with mpicc and \
             set {VARIABLE} to the result"
        )
    })
}

/// How to get a plug-in that fits the launcher.
fn how_to_build() -> String {
    format!(
        "compile the plug-in with the mpicc that belongs to the launcher (`mpicc -shared -fPIC -O2 \
         PREFIX/share/distworker/mpi/transport.c -o plugin.so`), and set {VARIABLE} to its path"
    )
}

fn table() -> Result<&'static Table> {
    static TABLE: OnceLock<&'static Table> = OnceLock::new();
    if let Some(table) = TABLE.get() {
        return Ok(table);
    }
    let path = find()?;
    let refused = |cause: libloading::Error| {
        let cause = loader_text(&cause);
        error!(
            Unsupported,
            "cannot load the MPI plug-in {}: {cause}; install the MPI that it was built with \
             (apt-get install openmpi-bin)",
            path.display()
        )
    };
    // SAFETY: the plug-in is ours, stays loaded, and has this table under this name. It is global,
    // as the components of some implementations look for MPI's symbols there.
    let table = unsafe {
        let library = Library::open(Some(&path), RTLD_NOW | RTLD_GLOBAL).map_err(refused)?;
        let table = *library.get::<*const Table>(c"distworker_mpi_table_3").map_err(|_| {
            let (path, how) = (path.display(), how_to_build());
            error!(
                Unsupported,
                "{path} is not the MPI plug-in of this version of distworker: {how}"
            )
        })?;
        library.into_raw();
        &*table
    };
    Ok(TABLE.get_or_init(|| table))
}

static BEFORE_FINALISING: OnceLock<fn()> = OnceLock::new();

/// Has `hook` called at the beginning of `MPI_Finalize`, whoever calls that. There is only one hook.
pub(crate) fn call_before_finalising(hook: fn()) {
    BEFORE_FINALISING.get_or_init(|| hook);
}

extern "C" fn before_finalising() {
    BEFORE_FINALISING.get().map(crate::error::contain_panic);
}

/// Starts MPI unless it runs, and gives its largest tag. An MPI that does not understand the launcher
/// makes each process a job of its own, in which every one is rank 0; that is refused.
fn start(table: &Table) -> Result<i32> {
    let mismatch = |evidence: &str| {
        let how = how_to_build();
        error!(
            Unsupported,
            "the launcher belongs to another MPI than the plug-in: {evidence}; {how}"
        )
    };
    // Hydra does not always say how many processes there are, so this case is told by name.
    if table.is_open_mpi && launcher::is_hydra() && launcher::processes() != Some(1) {
        return Err(mismatch("it is MPICH's mpiexec, and the plug-in was built with Open MPI"));
    }
    let (mut world, mut largest_tag) = (0, 0);
    // SAFETY: the pointers are live, and this library is never unloaded.
    unsafe { check((table.start)(before_finalising, &mut world, &mut largest_tag)) }?;
    match launcher::processes() {
        Some(started @ 2..) if world == 1 && is_launched() => Err(mismatch(&format!(
            "it has started {started} processes, and MPI sees only this one"
        ))),
        _ => Ok(largest_tag),
    }
}

/// # Safety
/// `why` is null or a string.
#[inline]
unsafe fn check(why: Why) -> Result<()> {
    // SAFETY: by the contract.
    let text = (!why.is_null()).then(|| unsafe { CStr::from_ptr(why) }.to_string_lossy());
    text.map_or(Ok(()), |text| Err(error!(System, "cannot use MPI: {text}")))
}

/// A communicator of our own.
pub(crate) struct Session {
    table: &'static Table,
    raw: *mut c_void,
    pub(crate) rank: u32,
    pub(crate) size: u32,
    /// Whether the communicator is never to be freed.
    is_kept: AtomicBool,
    next_tag: AtomicI32,
    largest_tag: i32,
}

// SAFETY: the plug-in has a lock around every call of MPI.
unsafe impl Send for Session {}
// SAFETY: as above.
unsafe impl Sync for Session {}

impl Session {
    /// Starts MPI unless it runs, and duplicates `comm`, as `MPI_Comm_c2f` gives it. Every rank of
    /// it has to call this within `limit`.
    pub(crate) fn open(comm: i32, limit: Duration) -> Result<Arc<Self>> {
        // Starting MPI waits for every process without a limit, so it is left to another thread.
        let (table, (sender, receiver)) = (table()?, mpsc::channel());
        let open = move || drop(sender.send(Self::open_here(table, comm, limit)));
        let thread = os::spawn_thread("dw-mpi-start", STACK_BYTES, open)?;
        let outcome = receiver.recv_timeout(limit.saturating_add(SLACK)).map_err(|_| {
            let ms = limit.as_millis();
            error!(Timeout, "not all ranks had come to start MPI after {ms} ms")
        })?;
        let _ = thread.join();
        outcome
    }

    fn open_here(table: &'static Table, comm: i32, limit: Duration) -> Result<Arc<Self>> {
        let largest_tag = start(table)?;
        let (mut raw, mut rank, mut size) = (ptr::null_mut(), 0, 0);
        // SAFETY: the pointers are live.
        unsafe { check((table.session_open)(comm, &mut raw, &mut rank, &mut size)) }?;
        let (rank, size) = (rank as u32, size as u32);
        let (is_kept, next_tag) = (AtomicBool::new(true), AtomicI32::new(0));
        let session = Self { table, raw, rank, size, is_kept, next_tag, largest_tag };
        let (mut is_ready, mut tested) = (0, Ok(()));
        let has_ended = poll_until(clock::after(limit), || {
            // SAFETY: the session is open.
            tested = unsafe { check((table.session_test)(raw, &mut is_ready)) };
            is_ready != 0 || tested.is_err()
        });
        if !has_ended {
            let ms = limit.as_millis();
            return Err(error!(Timeout, "not all {size} ranks had come after {ms} ms"));
        }
        tested?;
        session.is_kept.store(false, Relaxed);
        Ok(Arc::new(session))
    }

    /// Gives the first of `count` tags that it has not given before. The tags below `count` are never
    /// given.
    pub(crate) fn take_tags(&self, count: i32) -> Result<i32> {
        let fits = |last: i32| (last <= self.largest_tag - 2 * count).then_some(last + count);
        let last = self.next_tag.try_update(Relaxed, Relaxed, fits);
        last.map(|last| last + count).map_err(|_| error!(OutOfMemory, "MPI has no tags left"))
    }

    /// Notes that a message may lie unreceived, which must not reach a later communicator.
    pub(crate) fn keep(&self) {
        self.is_kept.store(true, Relaxed);
    }

    /// Notes that a rank is lost or a message is stuck, so that MPI is never finalised.
    pub(crate) fn abandon(&self) {
        self.keep();
        // SAFETY: the session is open.
        unsafe { (self.table.session_bar_finalising)(self.raw, true) }
    }

    /// Lets MPI be finalised while the session is still open. It is for a session that has no
    /// message under way between calls.
    pub(crate) fn let_finalise(&self) {
        // SAFETY: the session is open.
        unsafe { (self.table.session_bar_finalising)(self.raw, false) }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        if !self.is_kept.load(Relaxed) {
            // SAFETY: the session is open, and its ports have gone.
            unsafe { (self.table.session_close)(self.raw) }
        }
    }
}

/// The requests of one thread. Messages with one peer and tag match in the order of their posting.
pub(crate) struct Port {
    session: Arc<Session>,
    raw: *mut c_void,
}

// SAFETY: one thread uses it at a time, and the plug-in has a lock around every call of MPI.
unsafe impl Send for Port {}

impl Port {
    /// The most bytes of one message.
    pub(crate) const LARGEST: usize = i32::MAX as usize;
    /// For a receive from whichever peer sends.
    pub(crate) const ANY_PEER: u32 = u32::MAX;

    pub(crate) fn new(session: &Arc<Session>) -> Result<Self> {
        // SAFETY: the session is open.
        let raw = unsafe { (session.table.port_open)(session.raw) };
        let port = (!raw.is_null()).then(|| Self { session: session.clone(), raw });
        port.ok_or_else(|| error!(OutOfMemory, "cannot use MPI: out of memory"))
    }

    /// Begins to send `data` to `peer`, or to fill it from there.
    ///
    /// # Safety
    /// `data` is left to MPI until [`Port::poll`] has given `token`, or [`Port::close`] true.
    #[inline]
    pub(crate) unsafe fn post(
        &mut self,
        operation: Operation,
        peer: u32,
        tag: i32,
        data: *mut [u8],
        token: u64,
    ) -> Result<()> {
        // SAFETY: by the contract.
        unsafe { self.post_all(&[Message::new(operation, peer, tag, data, token)], 0) }.map(drop)
    }

    /// Posts `messages`, and then waits for the port's requests, newest first, until `tests` tests
    /// have found nothing. Gives how many are left, which are the oldest. [`Port::poll`] reports
    /// only those.
    ///
    /// # Safety
    /// The data of each is left to MPI until it has ended, or until [`Port::close`] has given true.
    #[inline]
    pub(crate) unsafe fn post_all(&mut self, messages: &[Message], tests: i32) -> Result<usize> {
        assert!(!self.raw.is_null());
        let (post, mut open) = (self.session.table.port_post, 0);
        // SAFETY: the port is open; the rest is by the contract.
        let why =
            unsafe { post(self.raw, messages.as_ptr(), messages.len() as i32, tests, &mut open) };
        // SAFETY: the plug-in gives null or a string.
        if why.is_null() { Ok(open as usize) } else { unsafe { check(why) }.map(|()| 0) }
    }

    /// Lets MPI make progress, and adds the requests that have ended to `ended`.
    #[inline]
    pub(crate) fn poll(&mut self, ended: &mut Vec<Done>) -> Result<()> {
        assert!(!self.raw.is_null());
        let (mut done, mut count) = (ptr::null(), 0);
        // SAFETY: the port is open, and the plug-in gives that many entries.
        unsafe {
            check((self.session.table.port_poll)(self.raw, &mut done, &mut count))?;
            if count != 0 {
                ended.extend_from_slice(slice::from_raw_parts(done, count));
            }
        }
        Ok(())
    }

    /// Polls until `count` requests have ended. False if `deadline` came first.
    pub(crate) fn wait_for(&mut self, count: usize, deadline: u64) -> Result<bool> {
        let (mut ended, mut polled) = (Vec::new(), Ok(()));
        let has_ended = poll_until(deadline, || {
            polled = self.poll(&mut ended);
            ended.len() >= count || polled.is_err()
        });
        polled.map(|()| has_ended)
    }

    /// Cancels the receives. False if MPI may still use the memory of a request.
    pub(crate) fn close(&mut self) -> bool {
        let raw = std::mem::take(&mut self.raw);
        // SAFETY: the port is open, and is not used again.
        let is_done = raw.is_null() || unsafe { (self.session.table.port_close)(raw) };
        if !is_done {
            self.session.abandon();
        }
        is_done
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        self.close();
    }
}
