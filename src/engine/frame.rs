//! What the calling thread is in the middle of, which decides what a call means and may do.

use std::cell::{Cell, RefCell};
use std::ptr;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::Engine;
use super::run::ThreadContext;
use crate::graph::{Client, Domain, Hold, Submitter};
use crate::memory::Buffer;

/// A thread task that is running on this thread.
pub(super) struct Running<'a> {
    pub(super) hold: &'a Hold,
    pub(super) thread_cx: &'a ThreadContext,
    /// The tasks nested in it, if it has submitted any.
    pub(super) domain: RefCell<Option<Box<Domain>>>,
    pub(super) scopes: RefCell<Vec<Vec<Buffer>>>,
}

#[derive(Clone, Copy)]
pub(super) enum Context<'a> {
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
    engine: *const Engine,
    context: Context<'a>,
    outer: *const Frame<'a>,
}

thread_local! {
    static TOP: Cell<*const Frame<'static>> = const { Cell::new(ptr::null()) };
    static KEY: Cell<u64> = const { Cell::new(0) };
    /// The `Engine::serial` of the worker that this thread has last waited for.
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
pub(super) struct Frames(*const Cell<*const Frame<'static>>);

impl Frames {
    pub(super) fn here() -> Self {
        Self(TOP.with(ptr::from_ref))
    }

    /// Runs user code in `context`.
    #[inline(always)]
    pub(super) fn enter<R>(
        &self,
        engine: &Engine,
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
        let frame = Frame { engine, context, outer: top.get().cast() };
        let _leave = Leave(top, top.replace(ptr::from_ref(&frame).cast()));
        body()
    }
}

impl Engine {
    /// This thread's contexts, innermost first. They must not be kept beyond the current call.
    #[inline]
    pub(super) fn contexts(&self) -> impl Iterator<Item = Context<'_>> {
        // SAFETY: a frame is in the chain only while `enter` runs further up this thread's stack.
        let frame = |frame: *const Frame<'_>| unsafe { frame.cast::<Frame<'_>>().as_ref() };
        let frames = std::iter::successors(frame(TOP.get()), move |inner| frame(inner.outer));
        frames.map(
            move |frame| if ptr::eq(frame.engine, self) { frame.context } else { Context::Guest },
        )
    }

    /// The worker whose task or callback this thread is in. It must not be kept beyond the current
    /// call.
    pub(super) fn innermost<'a>() -> Option<&'a Engine> {
        // SAFETY: as in `contexts`; an engine outlives its tasks.
        unsafe { TOP.get().as_ref().map(|frame| &*frame.engine) }
    }

    /// Who submits a task that has no job, in `context`.
    #[inline(always)]
    pub(super) fn submitter(&self, context: Context<'_>) -> Submitter {
        match context.is_inside() {
            true => Submitter::default(),
            false => Submitter {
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

    /// The innermost of [`Engine::contexts`].
    #[inline]
    pub(super) fn context(&self) -> Context<'_> {
        self.contexts().next().unwrap_or(Context::Outside)
    }
}
