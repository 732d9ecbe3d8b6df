//! What a task is given: its arguments, and a way to talk back to the engine.

use std::cell::UnsafeCell;
use std::ffi::c_void;
use std::mem::MaybeUninit;
use std::ops::Deref;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicU32, AtomicUsize, Ordering::Relaxed};
use std::{fmt, ptr, slice};

pub use abi::{Access, Arg};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::error::{error, panic_text};
use crate::limits::MAX_MESSAGE_BYTES;
use crate::result_cell::{self, Output};
use crate::token::TokenSlot;

/// Where a task runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum WorkerType {
    /// In the process that owns a device.
    Chip = 0,
    /// In a sub-worker process.
    Sub = 1,
    /// In a worker of the level below.
    Dist = 2,
    /// On a thread of this process.
    #[default]
    Thread = 3,
}

impl WorkerType {
    /// By discriminant.
    pub(crate) const ALL: [Self; 4] = [Self::Chip, Self::Sub, Self::Dist, Self::Thread];
}

impl fmt::Display for WorkerType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Chip => "chip",
            Self::Sub => "sub worker",
            Self::Dist => "orchestrator",
            Self::Thread => "thread",
        })
    }
}

/// [`abi::DistTaskFn`], with the library's [`Call`].
pub type TaskFn = Option<unsafe extern "C" fn(call: *const Call) -> i32>;

/// What a running task is given: the C struct, with the methods that need its `internal` field.
#[repr(transparent)]
#[derive(Debug)]
pub struct Call(abi::Call);

impl Deref for Call {
    type Target = abi::Call;

    fn deref(&self) -> &abi::Call {
        &self.0
    }
}

impl Call {
    /// Whether the task was cancelled, has timed out, or lost a member of its group.
    pub fn should_stop(&self) -> bool {
        self.stop_flag().load(Relaxed) != 0
    }

    pub(crate) fn stop_flag(&self) -> &AtomicU32 {
        // SAFETY: the flag outlives the `Reply`, by the contract of `Reply::new`.
        unsafe { &*self.reply().stop }
    }

    /// Gives the text for the failure that the task is about to return. The first text stands.
    pub fn set_failure(&self, text: &[u8]) {
        let reply = self.reply();
        let len = text.len().min(MAX_MESSAGE_BYTES);
        if len != 0 && reply.len.compare_exchange(0, len, Relaxed, Relaxed).is_ok() {
            // SAFETY: the exchange admits one writer, `len` fits, and the engine reads the text
            // only after the task has returned.
            unsafe { ptr::copy_nonoverlapping(text.as_ptr(), reply.text.get().cast(), len) }
        }
    }

    /// Runs the body of a task's function, and gives its return value. An error or a panic is the
    /// task's failure.
    #[inline]
    pub(crate) fn run(&self, body: impl FnOnce() -> Result<(), String>) -> i32 {
        let cause = match panic::catch_unwind(AssertUnwindSafe(body)) {
            Ok(Ok(())) => return 0,
            Ok(Err(cause)) => cause,
            Err(panic) => {
                let cause = format!("it panicked: {}", panic_text(&*panic));
                crate::error::contain_panic(|| drop(panic));
                cause
            }
        };
        self.set_failure(cause.as_bytes());
        1
    }

    /// Where the task leaves its result.
    pub(crate) fn output(&self) -> Output<'_> {
        self.reply().output
    }

    /// Where the task of a child leaves its token.
    pub(crate) fn token_slot(&self) -> crate::Result<&TokenSlot> {
        // SAFETY: it is null, or outlives the call.
        unsafe { self.reply().token.as_ref() }.ok_or_else(|| {
            error!(InvalidArgument, "only a task can finish later, and only from its own thread")
        })
    }

    /// What [`Function::call_as`] was given.
    pub(crate) fn member(&self) -> *const c_void {
        self.reply().member
    }

    fn reply(&self) -> &Reply {
        // SAFETY: the engine points `internal` at a `Reply` that outlives the call.
        unsafe { &*self.internal.cast() }
    }
}

/// What `Call::internal` points to. Plain data in C layout, because in a spawned child the
/// task reaches it through another copy of this library.
#[repr(C)]
pub(crate) struct Reply {
    stop: *const AtomicU32,
    member: *const c_void,
    token: *const TokenSlot,
    /// It is valid for as long as the call.
    output: Output<'static>,
    len: AtomicUsize,
    text: UnsafeCell<MaybeUninit<[u8; MAX_MESSAGE_BYTES]>>,
}

impl Reply {
    /// # Safety
    /// `stop`, which is not zero once the task should stop, must outlive the result.
    #[inline]
    pub(crate) unsafe fn new(stop: *const AtomicU32) -> Self {
        let text = UnsafeCell::new(MaybeUninit::uninit());
        let (member, token) = (ptr::null(), ptr::null());
        Self { stop, member, token, output: Output::NONE, len: AtomicUsize::new(0), text }
    }

    /// Why a task that returned `code` failed.
    #[cold]
    pub(crate) fn cause(&self, code: i32) -> String {
        let len = self.len.load(Relaxed).min(MAX_MESSAGE_BYTES);
        // SAFETY: `set_failure` wrote `len` bytes, and the task has returned.
        let text = unsafe { slice::from_raw_parts(self.text.get().cast::<u8>(), len) };
        match text {
            [] => format!("it returned {code}"),
            _ => format!("{} (it returned {code})", String::from_utf8_lossy(text)),
        }
    }
}

/// Who runs a task, as its `Call` says.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Place {
    pub(crate) worker_type: WorkerType,
    pub(crate) index: u32,
    /// -1 unless `worker_type` is `Chip`.
    pub(crate) device_id: i32,
    pub(crate) host: u32,
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.worker_type, self.index)?;
        match self.worker_type {
            WorkerType::Chip => write!(f, " (device {})", self.device_id),
            _ => Ok(()),
        }
    }
}

/// One member's share of a task.
#[derive(Clone, Copy)]
pub(crate) struct Work<'a> {
    pub(crate) args: &'a [Arg],
    /// Aligned to 16 bytes.
    pub(crate) params: &'a [u8],
    pub(crate) rank: u32,
    pub(crate) group_size: u32,
    /// Only a task in a ring has one.
    pub(crate) token: Option<&'a TokenSlot>,
}

impl Work<'_> {
    /// What a start or stop hook is given.
    pub(crate) const NONE: Self =
        Self { args: &[], params: &[], rank: 0, group_size: 1, token: None };
}

/// A registered function and its `user` pointer.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Function {
    pub(crate) entry: unsafe extern "C" fn(*const Call) -> i32,
    pub(crate) user: *mut c_void,
}

// SAFETY: whoever registers a function promises that any thread may call it with its `user`.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

unsafe extern "C" fn call_closure<F: Fn(&Call) -> Result<(), String>>(call: *const Call) -> i32 {
    // SAFETY: the engine passes a live call, whose `user` is the closure that was registered.
    let (call, closure) = unsafe { (&*call, &*(*call).0.user.cast::<F>()) };
    call.run(|| closure(call))
}

impl Function {
    /// Calls `closure`, which has to outlive every call. An error or a panic is the failure.
    pub(crate) fn of<F: Fn(&Call) -> Result<(), String>>(closure: &F) -> Self {
        Self { entry: call_closure::<F>, user: ptr::from_ref(closure).cast_mut().cast() }
    }

    /// Calls the function. An error is the cause of its failure, in words.
    #[inline(always)]
    pub(crate) fn call(
        &self,
        work: Work<'_>,
        place: Place,
        stop: &AtomicU32,
    ) -> Result<(), String> {
        self.call_as(ptr::null(), work, place, stop)
    }

    /// The same for a `member` of a group, through which the task finds its communicator.
    #[inline(always)]
    pub(crate) fn call_as(
        &self,
        member: *const c_void,
        work: Work<'_>,
        place: Place,
        stop: &AtomicU32,
    ) -> Result<(), String> {
        match work.args.last().map_or(0, |last| last.flags) & (Arg::OUTPUT | Arg::LOOP) {
            0 => self.enter(member, Output::NONE, 0..0, work, place, stop),
            Arg::LOOP => self.call_chunk(Output::NONE, member, work, place, stop),
            _ => self.call_with_results(member, work, place, stop),
        }
    }

    /// The same for what may be a chunk of a loop.
    #[inline(never)]
    fn call_chunk(
        &self,
        output: Output<'static>,
        member: *const c_void,
        work: Work<'_>,
        place: Place,
        stop: &AtomicU32,
    ) -> Result<(), String> {
        let (args, indices) = split_chunk(work.args);
        self.enter(member, output, indices, Work { args, ..work }, place, stop)
    }

    /// The same for a task that returns or takes results.
    #[inline(never)]
    fn call_with_results(
        &self,
        member: *const c_void,
        work: Work<'_>,
        place: Place,
        stop: &AtomicU32,
    ) -> Result<(), String> {
        // SAFETY: the task is unfinished until this returns.
        let (args, output) = unsafe { Output::split(work.args, work.rank) };
        if !output.begin() {
            return Err("it was cancelled before it started".into());
        }
        // SAFETY: as above.
        let args: SmallVec<[Arg; 4]> =
            args.iter().map(|arg| unsafe { result_cell::resolve(arg) }).collect();
        let outcome = self.call_chunk(output, member, Work { args: &args, ..work }, place, stop);
        output.finish();
        outcome
    }

    #[inline(always)]
    fn enter(
        &self,
        member: *const c_void,
        output: Output<'static>,
        indices: std::ops::Range<i64>,
        work: Work<'_>,
        place: Place,
        stop: &AtomicU32,
    ) -> Result<(), String> {
        // SAFETY: `stop` is borrowed for longer than `reply` lives.
        let mut reply = unsafe { Reply::new(stop) };
        (reply.member, reply.output) = (member, output);
        reply.token = work.token.map_or(ptr::null(), ptr::from_ref);
        let call = Call(abi::Call {
            size: size_of::<Call>(),
            args: work.args.as_ptr(),
            num_args: work.args.len(),
            params: if work.params.is_empty() { ptr::null() } else { work.params.as_ptr().cast() },
            params_bytes: work.params.len(),
            user: self.user,
            rank: work.rank,
            group_size: work.group_size,
            device_id: place.device_id,
            worker_type: place.worker_type as i32,
            worker_index: place.index,
            host: place.host,
            internal: ptr::from_ref(&reply).cast(),
            begin: indices.start,
            end: indices.end,
        });
        // SAFETY: whoever registered the function vouched for it, and `call` points to live data.
        match unsafe { (self.entry)(&call) } {
            0 => Ok(()),
            code => Err(reply.cause(code)),
        }
    }
}

/// Splits the arguments of a call into the task's own and the indices of its chunk, if it is one. See
/// `graph/loops.rs`.
fn split_chunk(args: &[Arg]) -> (&[Arg], std::ops::Range<i64>) {
    match args {
        [own @ .., last] if last.flags == Arg::LOOP => (own, last.rows as i64..last.stride as i64),
        _ => (args, 0..0),
    }
}
