//! Frees the awaited tensors of circuits that Concrete's own host runs.
//!
//! A compiled circuit never frees a tensor that it awaits, and nothing tells whether that is its
//! result, which the host frees, or an intermediate, which would leak. But that host copies a
//! result as soon as the circuit returns, and accepts a null `allocated`. So such tensors are only
//! lent: their `allocated` is null, and they are freed when the thread starts its next call or ends.

use std::cell::RefCell;
use std::ffi::c_void;
use std::sync::atomic::Ordering::Relaxed;

use crate::host::HOST;

/// Whether the outputs of the work function `name` are lent. What a JIT has made has no name.
pub(crate) fn apply_to(name: &str, is_from_jit: bool) -> bool {
    HOST.is_concrete.load(Relaxed) && (is_from_jit || name.contains("_dfr_DFT_work_function"))
}

struct Loan(*mut c_void);

impl Drop for Loan {
    fn drop(&mut self) {
        // SAFETY: see `add`.
        unsafe { libc::free(self.0) }
    }
}

thread_local! {
    static LOANS: RefCell<Vec<Loan>> = const { RefCell::new(Vec::new()) };
}

/// # Safety
/// `data` is from `malloc`, and nobody else will free it.
pub(crate) unsafe fn add(data: *mut c_void) {
    // If the thread-local list is already destroyed, the thread is ending. The data is still in
    // use, so it is leaked.
    let _ = LOANS.try_with(|loans| loans.borrow_mut().push(Loan(data)));
}

/// Frees what this thread's earlier calls have lent.
pub(crate) fn free_all() {
    let _ = LOANS.try_with(RefCell::take);
}
