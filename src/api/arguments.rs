//! What a task declares, and the slices that it is given for that.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, RangeBounds};
use std::ptr::NonNull;
use std::slice::{self, Iter};

use bytemuck::Pod;
use smallvec::SmallVec;

use crate::{Access, Arg};

/// A slice that has been lent to a scope's tasks by [`Scope::share`](crate::Scope::share). Copy
/// and cut it at will: tasks whose parts overlap run in turn.
///
/// It serves only the scope that made it, since another would not know of this one's tasks:
///
/// ```compile_fail,E0521
/// # use distworker::{InOut, Worker};
/// # let [mut one, mut other] = [(); 2].map(|()| Worker::builder().build().unwrap());
/// let mut x = [0];
/// one.scope(|outer| {
///     let x = outer.share(&mut x);
///     other.scope(|inner| inner.submit(InOut(x), |x| x[0] += 1))
/// });
/// ```
pub struct Data<'scope, T> {
    start: NonNull<T>,
    len: usize,
    /// Invariant in both.
    borrow: PhantomData<&'scope mut &'scope mut [T]>,
}

impl<'scope, T> Data<'scope, T> {
    pub(super) fn new(elements: &'scope mut [T]) -> Self {
        const { assert!(size_of::<T>() != 0, "elements of no bytes cannot order tasks") };
        Self { len: elements.len(), start: NonNull::from(elements).cast(), borrow: PhantomData }
    }

    /// The number of elements.
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether it has no elements.
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// A part of it.
    ///
    /// # Panics
    /// If `range` is out of bounds.
    #[must_use]
    #[track_caller]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Self {
        let bounds: (Bound<usize>, _) = (range.start_bound().cloned(), range.end_bound().cloned());
        // Elements of no bytes take no memory, and have the same checks.
        let units = &[(); usize::MAX][..self.len];
        let len = units[bounds].len();
        let first = self.len - units[(bounds.0, Bound::Unbounded)].len();
        // SAFETY: `first` is at most the length.
        Self { start: unsafe { self.start.add(first) }, len, ..self }
    }

    fn arg(self, access: Access) -> Arg {
        Arg::new(self.start.as_ptr().cast(), self.len * size_of::<T>(), access)
    }
}

impl<T> Clone for Data<'_, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Data<'_, T> {}

impl<T> fmt::Debug for Data<'_, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Data").field("start", &self.start).field("len", &self.len).finish()
    }
}

/// The task reads this, and is given a `&[T]`. It holds a [`Data`], or a `&[T]` that no task
/// writes.
#[derive(Clone, Copy, Debug)]
pub struct In<D>(pub D);

/// The task overwrites all of this [`Data`], and is given a `&mut [T]`. What that holds at first
/// is valid, but not specified.
#[derive(Clone, Copy, Debug)]
pub struct Out<D>(pub D);

/// The task reads and writes this [`Data`], and is given a `&mut [T]`.
#[derive(Clone, Copy, Debug)]
pub struct InOut<D>(pub D);

/// The arguments of a task: an [`In`], an [`Out`], an [`InOut`], or a tuple of up to eight
/// `Arguments`. The trait is sealed.
pub trait Arguments<'scope>: Describe<'scope> {
    /// What the task is given: a slice for each, in a tuple of the same shape.
    type Views<'task>;

    /// # Safety
    /// `args` goes on with those that `describe` made, and the task that has them is running.
    #[doc(hidden)]
    unsafe fn views<'task>(args: &mut Iter<'task, Arg>) -> Self::Views<'task>;
}

/// [`Arguments`] whose elements are [`Pod`], and so mean the same in another process. The trait is
/// sealed.
pub trait PlainArguments<'scope>: Arguments<'scope> + Plain {}

impl<'scope, A: Arguments<'scope> + Plain> PlainArguments<'scope> for A {}

/// Not exported, which seals [`Arguments`].
pub trait Describe<'scope> {
    fn describe(self, args: &mut SmallVec<[Arg; 8]>);
}

/// Not exported, which seals [`PlainArguments`].
pub trait Plain {}

/// Where the next of `args` is in this process, and its number of elements.
fn next<T>(args: &mut Iter<'_, Arg>) -> (*mut T, usize) {
    let arg = args.next().expect("the task has the arguments that were described");
    let start = if arg.bytes == 0 { std::ptr::dangling_mut() } else { arg.ptr.cast::<T>() };
    assert!(start.is_aligned(), "a copy cannot be aligned to {} bytes", align_of::<T>());
    (start, arg.bytes / size_of::<T>())
}

macro_rules! argument {
    ($type:ty, $bound:ident, $view:ty, $make:ident, |$it:ident| $arg:expr) => {
        impl<'scope, T> Describe<'scope> for $type {
            #[inline]
            fn describe(self, args: &mut SmallVec<[Arg; 8]>) {
                let $it = self.0;
                args.push($arg);
            }
        }

        impl<'scope, T: $bound + 'static> Arguments<'scope> for $type {
            type Views<'task> = $view;

            #[inline]
            unsafe fn views<'task>(args: &mut Iter<'task, Arg>) -> $view {
                let (start, len) = next(args);
                // SAFETY: the engine runs no task that conflicts with this one meanwhile, and its
                // own arguments were checked against each other.
                unsafe { slice::$make(start, len) }
            }
        }

        impl<'scope, T: Pod> Plain for $type {}
    };
}

argument!(In<Data<'scope, T>>, Sync, &'task [T], from_raw_parts, |it| it.arg(Access::In));
argument!(In<&'scope [T]>, Sync, &'task [T], from_raw_parts, |it| {
    const { assert!(size_of::<T>() != 0, "elements of no bytes cannot order tasks") };
    Arg::new(it.as_ptr().cast_mut().cast(), size_of_val(it), Access::In)
});
argument!(Out<Data<'scope, T>>, Send, &'task mut [T], from_raw_parts_mut, |it| it.arg(Access::Out));
argument!(InOut<Data<'scope, T>>, Send, &'task mut [T], from_raw_parts_mut, |it| {
    it.arg(Access::InOut)
});

/// Implements the traits for a tuple and all shorter ones.
macro_rules! tuples {
    (@one $($name:ident)*) => {
        #[allow(non_snake_case, unused_variables)]
        impl<'scope, $($name: Describe<'scope>),*> Describe<'scope> for ($($name,)*) {
            #[inline]
            fn describe(self, args: &mut SmallVec<[Arg; 8]>) {
                let ($($name,)*) = self;
                $($name.describe(args);)*
            }
        }

        #[allow(unused_variables, clippy::unused_unit)]
        impl<'scope, $($name: Arguments<'scope>),*> Arguments<'scope> for ($($name,)*) {
            type Views<'task> = ($($name::Views<'task>,)*);

            #[inline]
            unsafe fn views<'task>(args: &mut Iter<'task, Arg>) -> Self::Views<'task> {
                // SAFETY: by the contract, as they were described in this order.
                ($(unsafe { $name::views(args) },)*)
            }
        }

        impl<$($name: Plain),*> Plain for ($($name,)*) {}
    };
    () => { tuples!(@one); };
    ($first:ident $($rest:ident)*) => {
        tuples!(@one $first $($rest)*);
        tuples!($($rest)*);
    };
}

tuples!(A B C D E F G H);
