//! Kernel tasks with `DIST_TASK_STREAMED`, which return once their kernel is queued.
//!
//! A runtime reports a failure when its stream is synchronised, and not whose it was. So the launches
//! between two synchronisations are a *batch*, with one outcome.

use std::cell::{Cell, OnceCell, RefCell};
use std::ffi::{CString, c_char, c_void};
use std::rc::{Rc, Weak};
use std::time::Duration;

use abi::DistToken;
use abi::DistTokenState::{DIST_TOKEN_DONE, DIST_TOKEN_FAILED, DIST_TOKEN_PENDING};
use rustc_hash::FxHashMap;

use super::KernelParams;
use super::session::{Session, Slots};
use crate::clock::{self, MS, NEVER};
use crate::device::Slot;
use crate::device::runtime::Handle;
use crate::error::{contain_panic, error};
use crate::{Call, Result};

/// How long one poll waits, where the runtime lets a wait be taken up again.
const POLL_SLICE: Duration = Duration::from_millis(1);
/// How long a batch may go on after one of its tasks was cancelled. Stopping it fails the others too.
const STOP_DELAY: u64 = 500 * MS;

pub(super) struct Batch {
    session: Rc<Session>,
    launches: Cell<usize>,
    /// The copies that its kernels write, each with the index of such an argument.
    written: RefCell<FxHashMap<Handle, usize>>,
    workspaces: RefCell<Vec<Handle>>,
    stop_at: Cell<u64>,
    /// Once it is over, the cause of its failure, if any.
    outcome: OnceCell<Option<CString>>,
}

thread_local! {
    /// The cause that was given last, which has to outlive its token.
    static FAILED: RefCell<Option<CString>> = const { RefCell::new(None) };
}

/// Queues the kernel and gives the task a token. False if an argument needs a private buffer.
pub(super) fn try_launch(
    session: &Rc<Session>,
    params: &KernelParams<'_>,
    call: &Call,
) -> Result<bool> {
    let (args, open) = (call.args(), session.batch.borrow().upgrade());
    // A look at the files costs more than a launch, and a kernel in flight must not be unloaded.
    let kernel = session.kernel(params, open.is_some())?;
    for (index, arg) in args.iter().enumerate() {
        let input = (kernel, params.tiling_key, index);
        if !session.is_in_place(args, index)? || session.is_at_risk(arg, input) {
            return Ok(false);
        }
    }
    let batch = open.unwrap_or_else(|| Batch::open(session));
    let slots: Slots =
        args.iter().map(|arg| Slot::Value(arg.ptr.expose_provenance() as u64)).collect();
    batch.launches.set(batch.launches.get() + 1);
    let written = args.iter().enumerate().filter(|(_, arg)| arg.is_on_device() && arg.writes());
    batch.written.borrow_mut().extend(written.map(|(index, arg)| (arg.ptr.addr(), index)));
    let launched = session.launch((kernel, params), slots, &mut batch.workspaces.borrow_mut());
    // Even after a failure, so that the workspaces are freed.
    let user = Rc::into_raw(batch).cast_mut().cast();
    let token = DistToken { poll: Some(poll), stop: Some(stop), user, ..DistToken::default() };
    // SAFETY: the token owns the reference, and a child polls it on this thread.
    unsafe { call.token_slot()?.put(token) }?;
    launched.map(|()| true)
}

/// Waits for the launches that are in flight.
pub(super) fn finish(session: &Session) {
    let open = session.batch.borrow().upgrade();
    while open.as_ref().is_some_and(|batch| batch.poll().is_none()) {}
}

impl Batch {
    fn open(session: &Rc<Session>) -> Rc<Self> {
        let (launches, written, workspaces, outcome) = Default::default();
        let (session, stop_at) = (session.clone(), Cell::new(NEVER));
        let batch = Rc::new(Self { session, launches, written, workspaces, stop_at, outcome });
        batch.session.batch.replace(Rc::downgrade(&batch));
        batch
    }

    /// Its outcome, if it is over within a slice.
    fn poll(&self) -> Option<&Option<CString>> {
        if self.outcome.get().is_none() {
            let (session, device) = (&self.session, &self.session.device);
            let ran = match device.synchronize_for(0, POLL_SLICE) {
                Ok(false) if clock::now() < self.stop_at.get() => return None,
                Ok(false) => Err(error!(Cancelled, "the stream was stopped for a cancelled task")),
                ended => ended.map(drop),
            };
            session.batch.replace(Weak::new());
            if ran.is_err() {
                // First, so that nothing writes to the guards any more.
                let _ = device.drop_streams(|_| true);
            }
            let checked = session.check_guards(self.written.take().into_iter());
            let mut workspaces = self.workspaces.take().into_iter();
            let outcome =
                ran.and(checked).and_then(|()| workspaces.try_for_each(|it| device.free(it)));
            let cause =
                outcome.inspect_err(|_| session.end()).err().map(|why| match self.launches.get() {
                    1 => why.to_string(),
                    count => format!("one of the {count} kernels in flight: {why}"),
                });
            let _ = self.outcome.set(cause.map(|cause| CString::new(cause).unwrap_or_default()));
        }
        self.outcome.get()
    }
}

unsafe extern "C" fn poll(user: *mut c_void, message: *mut *const c_char) -> i32 {
    // SAFETY: the token owns a reference, and is polled on the thread that made it.
    let batch = unsafe { &*user.cast::<Batch>() };
    let mut outcome = Some(Some(c"internal error".to_owned()));
    contain_panic(|| outcome = batch.poll().cloned());
    let Some(failure) = outcome else { return DIST_TOKEN_PENDING as i32 };
    // SAFETY: as above, and the token is not used again.
    contain_panic(|| drop(unsafe { Rc::from_raw(user.cast::<Batch>()) }));
    let Some(cause) = failure else { return DIST_TOKEN_DONE as i32 };
    // SAFETY: the engine passes room for the text, and copies that at once.
    unsafe { message.write(cause.as_ptr()) };
    FAILED.set(Some(cause));
    DIST_TOKEN_FAILED as i32
}

unsafe extern "C" fn stop(user: *mut c_void) {
    // SAFETY: as in `poll`.
    let stop_at = unsafe { &(*user.cast::<Batch>()).stop_at };
    stop_at.set(stop_at.get().min(clock::now() + STOP_DELAY));
}
