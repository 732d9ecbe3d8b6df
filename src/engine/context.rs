//! What the calling thread is in the middle of, which decides what a call means and may do.

use std::cell::{Cell, RefCell, RefMut};
use std::ptr;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::lifecycle::Lifecycle;
use crate::Result;
use crate::error::ensure;
use crate::exception::Exception;
use crate::exec::threads::{self, Member};
use crate::graph::{Client, Domain, EndedRange, Hold, SubmittedBy, Table};
use crate::memory::Buffer;
use crate::trace::TraceWriter;

/// The state that goes with a permit from thread to thread.
#[derive(Default)]
pub(crate) struct Local {
    pub(super) trace_writer: TraceWriter,
    pub(super) ended_range: EndedRange,
    /// A `Spec::TIMED` task that has just ended here, or 0.
    pub(super) last_timed: u64,
    #[expect(clippy::vec_box, reason = "they move in and out of task slots")]
    pub(super) domains: Vec<Box<Domain>>,
}

pub(super) type Permit = threads::Permit<Local>;

pub(super) type Parker = threads::Parker<Box<Permit>, Member>;

/// The context of a thread that runs tasks, with the permit that it has at the moment. The
/// `RefCell` is never borrowed while user code runs.
pub(crate) struct ThreadContext {
    pub(super) permit: RefCell<Option<Box<Permit>>>,
    /// Its index, if it is a pool thread.
    pub(super) thread: Option<usize>,
    pub(super) frames: Frames,
    /// What the task with this id is about to fail with.
    pub(super) exception: Cell<Option<(u64, Arc<Exception>)>>,
}

impl ThreadContext {
    pub(super) fn new(thread: Option<usize>) -> Self {
        Self {
            permit: RefCell::new(None),
            thread,
            frames: Frames::here(),
            exception: Cell::new(None),
        }
    }

    #[inline]
    pub(super) fn try_permit(&self) -> Option<RefMut<'_, Permit>> {
        RefMut::filter_map(self.permit.borrow_mut(), |permit| permit.as_deref_mut()).ok()
    }

    #[inline]
    pub(super) fn permit(&self) -> RefMut<'_, Permit> {
        RefMut::map(self.permit.borrow_mut(), |permit| {
            permit.as_deref_mut().expect("a thread that runs a task has a permit")
        })
    }
}

/// Keeps the `domain` of a task whose nested tasks have ended for another, or dissolves it.
#[inline]
pub(super) fn recycle(mut domain: Box<Domain>, table: &Table, thread_cx: Option<&ThreadContext>) {
    /// The most domains that a permit keeps.
    const SPARE_DOMAINS: usize = 64;

    let permit = thread_cx.and_then(ThreadContext::try_permit);
    match permit.filter(|permit| permit.local.domains.len() < SPARE_DOMAINS) {
        Some(mut permit) => {
            domain.reset(table);
            permit.local.domains.push(domain);
        }
        None => domain.dissolve(table),
    }
}

/// A thread task that is running on this thread.
pub(crate) struct Running<'a> {
    pub(super) hold: &'a Hold,
    pub(super) thread_cx: &'a ThreadContext,
    /// The tasks nested in it, if it has submitted any.
    pub(super) domain: RefCell<Option<Box<Domain>>>,
    pub(super) scopes: RefCell<Vec<Vec<Buffer>>>,
}

#[derive(Clone, Copy)]
pub(crate) enum Context<'a> {
    /// In no task or callback of any worker.
    Outside,
    /// In one of another worker.
    Guest,
    Task(&'a Running<'a>),
    /// With the nodes that it has ended. They are finished after it has returned, so that a chain
    /// of callbacks does not grow the stack.
    Callback(&'a RefCell<Vec<Hold>>),
}

impl<'a> Context<'a> {
    #[inline]
    pub(super) fn task(self) -> Option<&'a Running<'a>> {
        if let Self::Task(running) = self { Some(running) } else { None }
    }

    /// Whether this is a task or a callback of the worker.
    #[inline]
    pub(super) fn is_inside(self) -> bool {
        matches!(self, Self::Task(_) | Self::Callback(_))
    }
}

struct Frame<'a> {
    life: *const Lifecycle,
    context: Context<'a>,
    outer: *const Frame<'a>,
}

thread_local! {
    static TOP: Cell<*const Frame<'static>> = const { Cell::new(ptr::null()) };
    static KEY: Cell<u64> = const { Cell::new(0) };
    /// The `Lifecycle::serial` of the worker that this thread has last waited for.
    static WAITED_FOR: Cell<u64> = const { Cell::new(0) };
}

/// A number other than 0 that has not been given before.
pub(super) fn new_key() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Relaxed)
}

/// A number that no other thread has, or ever will.
#[inline]
pub(super) fn thread_key() -> u64 {
    if KEY.get() == 0 {
        KEY.set(new_key());
    }
    KEY.get()
}

/// The frames of the thread that made this. In a shared library, finding them costs a call.
pub(crate) struct Frames(*const Cell<*const Frame<'static>>);

impl Frames {
    pub(super) fn here() -> Self {
        Self(TOP.with(ptr::from_ref))
    }

    /// Runs user code in `context`.
    #[inline(always)]
    pub(super) fn enter<R>(
        &self,
        life: &Lifecycle,
        context: Context<'_>,
        body: impl FnOnce() -> R,
    ) -> R {
        struct Leave<'a>(&'a Cell<*const Frame<'static>>, *const Frame<'static>);
        impl Drop for Leave<'_> {
            #[inline]
            fn drop(&mut self) {
                self.0.set(self.1);
            }
        }
        // SAFETY: a `Frames` cannot leave its thread, and the cell has no destructor.
        let top = unsafe { &*self.0 };
        let frame = Frame { life, context, outer: top.get().cast() };
        let _leave = Leave(top, top.replace(ptr::from_ref(&frame).cast()));
        body()
    }
}

impl Lifecycle {
    /// This thread's contexts, innermost first. They must not be kept beyond the current call.
    #[inline]
    pub(super) fn contexts(&self) -> impl Iterator<Item = Context<'_>> {
        // SAFETY: a frame is in the chain only while `enter` runs further up this thread's stack.
        let frame = |frame: *const Frame<'_>| unsafe { frame.cast::<Frame<'_>>().as_ref() };
        let frames = std::iter::successors(frame(TOP.get()), move |inner| frame(inner.outer));
        frames.map(
            move |frame| if ptr::eq(frame.life, self) { frame.context } else { Context::Guest },
        )
    }

    /// That of the worker whose task or callback this thread is in. It must not be kept beyond the current
    /// call.
    pub(super) fn innermost<'a>() -> Option<&'a Lifecycle> {
        // SAFETY: as in `contexts`; an engine outlives its tasks.
        unsafe { TOP.get().as_ref().map(|frame| &*frame.life) }
    }

    /// Who submits a task that has no job, in `context`.
    #[inline(always)]
    pub(super) fn submitted_by(&self, context: Context<'_>) -> SubmittedBy {
        match context.is_inside() {
            true => SubmittedBy::default(),
            false => SubmittedBy {
                client: Client::thread(thread_key()),
                never_waits: WAITED_FOR.get() != self.serial,
            },
        }
    }

    /// Notes that this thread, which is in no task or callback, has waited, and so collects the
    /// outcomes of its own tasks.
    #[inline]
    pub(super) fn note_wait(&self) {
        WAITED_FOR.set(self.serial);
    }

    /// The innermost of [`Lifecycle::contexts`].
    #[inline]
    pub(super) fn context(&self) -> Context<'_> {
        self.contexts().next().unwrap_or(Context::Outside)
    }

    pub(crate) fn check_may_wait(&self) -> Result<()> {
        let is_callback = matches!(self.context(), Context::Callback(_));
        ensure!(!is_callback, "a completion callback cannot wait for tasks");
        Ok(())
    }
}
