//! Closures as tasks that borrow.
//!
//! Why no safe program can race:
//!
//! | what could alias a task's `&mut [T]` | what forbids it |
//! |---|---|
//! | the slice's owner | `share` borrows it for `'scope`, and `Worker::scope` waits for the tasks before that ends, and cannot unwind past them |
//! | another task of the scope | the engine, which orders them by their bytes |
//! | another argument of the task | `check_apart` |
//! | a task of another scope | `Data` is invariant in `'scope`, which differs for each |
//! | a nested task, which the engine orders only among its siblings | `Scope` is not `Sync`, so no task has it |
//! | a view that outlives its task | the closure has to accept any `'task` |
//!
//! A task's parameters are a [`Packet`]: a function, and the closure or the value that it takes.

use std::fmt;
use std::marker::PhantomData;
use std::mem::{self, MaybeUninit};
use std::time::Duration;

use bytemuck::Pod;
use smallvec::SmallVec;

use super::{Arguments, Data, PlainArguments, Worker};
use crate::engine::Job;
use crate::error::ensure;
use crate::{Arg, Call, OnComplete, Result, Task, WorkerType};

/// A larger closure is boxed.
const INLINE_BYTES: usize = 256;

type Verdict = std::result::Result<(), String>;

/// What a task may return: `()`, or a `Result<(), E>` whose error becomes the text of its failure.
/// A panic is a failure too. The trait is sealed.
pub trait Outcome: Judge {}

impl<R: Judge> Outcome for R {}

/// Not exported, which seals [`Outcome`].
pub trait Judge {
    fn judge(self) -> Verdict;
}

impl Judge for () {
    #[inline]
    fn judge(self) -> Verdict {
        Ok(())
    }
}

impl<E: fmt::Display> Judge for std::result::Result<(), E> {
    fn judge(self) -> Verdict {
        self.map_err(|why| why.to_string())
    }
}

/// Which sub worker runs a task, and for how long at most.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sub {
    index: Option<u32>,
    timeout: Option<Duration>,
}

impl Sub {
    /// Whichever is free.
    pub const fn any() -> Self {
        Self { index: None, timeout: None }
    }

    /// The one with this index, from 0.
    pub const fn pinned(index: u32) -> Self {
        Self { index: Some(index), timeout: None }
    }

    /// If the task runs for longer, it fails, and its process is killed and replaced.
    pub const fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }
}

/// Submits tasks that may borrow what outlives the call of [`Worker::scope`]. The result is that
/// of running them one by one in submit order.
///
/// A task cannot keep a view,
///
/// ```compile_fail,E0521
/// # use distworker::{InOut, Worker};
/// let (mut x, mut kept) = ([0], None);
/// Worker::builder().build().unwrap().scope(|s| s.submit(InOut(s.share(&mut x)), |x| kept = Some(x)));
/// ```
///
/// borrow what may be gone before it ends,
///
/// ```compile_fail,E0597
/// # use distworker::{InOut, Worker};
/// Worker::builder().build().unwrap().scope(|s| {
///     let mut x = [0];
///     s.submit(InOut(s.share(&mut x)), |x| x[0] += 1)
/// });
/// ```
///
/// or submit:
///
/// ```compile_fail,E0277
/// # use distworker::Worker;
/// Worker::builder().build().unwrap().scope(|s| s.submit((), |()| s.submit((), |()| ())));
/// ```
pub struct Scope<'scope, 'env: 'scope> {
    worker: &'scope Worker,
    job: &'scope Job,
    /// Invariant in both, and neither `Send` nor `Sync`.
    brand: PhantomData<*mut (&'scope (), &'env ())>,
}

impl<'scope, 'env> Scope<'scope, 'env> {
    pub(super) fn new(worker: &'scope Worker, job: &'scope Job) -> Self {
        Self { worker, job, brand: PhantomData }
    }

    /// Lends `elements` to the tasks until the scope ends.
    pub fn share<T>(&self, elements: &'scope mut [T]) -> Data<'scope, T> {
        Data::new(elements)
    }

    /// Runs `task` on a thread, after the earlier tasks that `args` conflicts with. If too many
    /// tasks are unfinished, it first runs some or waits.
    ///
    /// It refuses `args` if one that is written overlaps another.
    pub fn submit<A, F, R>(&self, args: A, task: F) -> Result<()>
    where
        A: Arguments<'scope>,
        F: for<'task> FnOnce(A::Views<'task>) -> R + Send + 'scope,
        R: Outcome,
    {
        if !mem::needs_drop::<F>() && size_of::<F>() <= INLINE_BYTES {
            // SAFETY: a task runs at most once, and a closure that never does owns nothing.
            return unsafe { self.send(args, Packet::of::<A, R>(task), Task::default()) };
        }
        let owner = Owner::new(Some(task));
        let place = owner.place.cast::<Option<F>>();
        // SAFETY: the owner is dropped only once the task has ended, or has been refused.
        let task =
            move |views: A::Views<'_>| unsafe { (*place).take() }.expect("it runs once")(views);
        let on_complete = Some(OnComplete::new(move |_, _| drop(owner)));
        // SAFETY: this closure is a pointer to one that is `Send`.
        unsafe {
            self.send(args, Packet::of::<A, R>(task), Task { on_complete, ..Task::default() })
        }
    }

    /// Runs `task` in a child process, where a crash is only the task's failure. It is given the
    /// views of `args` and a copy of `value`; it can capture nothing, as the child has none of the
    /// memory that came after [`Builder::build`](crate::Builder::build).
    ///
    /// A [`Buffer`](crate::Buffer) is used in place. Other memory is copied in, and out again if
    /// the task succeeds. Otherwise it is as [`submit`](Self::submit).
    ///
    /// ```compile_fail,E0080
    /// # use distworker::{Sub, Worker};
    /// # let worker = Worker::builder().num_sub_workers(1).build().unwrap();
    /// let text: &'static str = String::from("not in the child").leak();
    /// worker.scope(|s| s.submit_to(Sub::any(), (), (), move |(), ()| println!("{text}")));
    /// ```
    pub fn submit_to<A, V, F, R>(&self, sub: Sub, args: A, value: V, task: F) -> Result<()>
    where
        A: PlainArguments<'scope>,
        V: Pod,
        F: for<'task> Fn(A::Views<'task>, V) -> R + Copy + Send,
        R: Outcome,
    {
        const { assert!(size_of::<F>() == 0, "a child's task captures nothing: use `value`") };
        let (worker_type, worker_index, timeout) = (WorkerType::Sub, sub.index, sub.timeout);
        let options = Task { worker_type, worker_index, timeout, ..Task::default() };
        let _ = task;
        // SAFETY: a function and plain data mean the same in a fork, as do the arguments. The packet
        // has no padding, so the child's mailbox can read it as integers.
        unsafe {
            self.send(args, Packet { entry: enter_child::<A, V, F, R>, content: value }, options)
        }
    }

    /// # Safety
    /// A copy of the bytes of `packet` may be entered with `args` where `options` says, until the
    /// scope ends.
    #[inline]
    unsafe fn send<A, T>(&self, args: A, packet: Packet<T>, options: Task<'static>) -> Result<()>
    where
        A: Arguments<'scope>,
    {
        let mut described = SmallVec::new();
        args.describe(&mut described);
        check_apart(&described)?;
        let packet = MaybeUninit::new(packet);
        // SAFETY: for a thread the engine only copies parameters, with any padding in a closure.
        let params =
            unsafe { std::slice::from_raw_parts(packet.as_ptr().cast(), size_of_val(&packet)) };
        let (callable, args) = (self.worker.closure, described[..].into());
        // SAFETY: the arguments are borrowed until the scope's wait has returned.
        unsafe {
            self.worker.engine.submitter.submit(Task {
                callable,
                args,
                params,
                job: Some(self.job),
                ..options
            })
        }
        .map(drop)
    }
}

impl fmt::Debug for Scope<'_, '_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}

#[inline]
fn check_apart(args: &[Arg]) -> Result<()> {
    let span = |arg: &Arg| arg.ptr.addr()..arg.ptr.addr() + arg.bytes;
    for (second, later) in args.iter().enumerate() {
        for (first, earlier) in args[..second].iter().enumerate() {
            let (a, b) = (span(earlier), span(later));
            ensure!(
                a.start.max(b.start) >= a.end.min(b.end) || !earlier.writes() && !later.writes(),
                "arguments {first} and {second} overlap, and one of them is written"
            );
        }
    }
    Ok(())
}

#[repr(C, packed)]
struct Packet<T> {
    entry: unsafe fn(&Call) -> Verdict,
    content: T,
}

impl<F> Packet<F> {
    fn of<'scope, A, R>(closure: F) -> Self
    where
        A: Arguments<'scope>,
        F: for<'task> FnOnce(A::Views<'task>) -> R,
        R: Outcome,
    {
        Self { entry: enter::<A, F, R>, content: closure }
    }
}

/// The one callable of a [`Worker`].
pub(super) fn run(call: &Call) -> Verdict {
    // SAFETY: only `Scope::send` submits it, with a packet whose entry is made for the rest.
    unsafe { (call.params.cast::<Packet<()>>().read().entry)(call) }
}

/// # Safety
/// `call` was submitted with `Packet::<F>::of::<A, R>`, and this is its only run.
unsafe fn enter<'scope, A, F, R>(call: &Call) -> Verdict
where
    A: Arguments<'scope>,
    F: for<'task> FnOnce(A::Views<'task>) -> R,
    R: Outcome,
{
    // SAFETY: by the contract.
    unsafe {
        let task = call.params.cast::<Packet<F>>().read().content;
        task(A::views(&mut call.args().iter())).judge()
    }
}

/// # Safety
/// `call` was submitted by `Scope::submit_to::<A, V, F, R>`.
unsafe fn enter_child<'scope, A, V, F, R>(call: &Call) -> Verdict
where
    A: Arguments<'scope>,
    F: for<'task> Fn(A::Views<'task>, V) -> R + Copy,
    R: Outcome,
{
    // SAFETY: by the contract. An `F` has no bytes and is `Copy`, and `submit_to` was given one.
    unsafe {
        let (task, value) =
            (std::ptr::dangling::<F>().read(), call.params.cast::<Packet<V>>().read().content);
        task(A::views(&mut call.args().iter()), value).judge()
    }
}

/// A box that has forgotten its type, and so its lifetime.
struct Owner {
    place: *mut (),
    free: unsafe fn(*mut ()),
}

// SAFETY: `new` takes only what is `Send`.
unsafe impl Send for Owner {}

impl Owner {
    /// It has to be dropped within the lifetime of `T`.
    fn new<T: Send>(value: T) -> Self {
        // SAFETY: `drop` calls it once, with `place`.
        let free = |place: *mut ()| drop(unsafe { Box::from_raw(place.cast::<T>()) });
        Self { place: Box::into_raw(Box::new(value)).cast(), free }
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        // SAFETY: the two were made for each other.
        unsafe { (self.free)(self.place) }
    }
}
