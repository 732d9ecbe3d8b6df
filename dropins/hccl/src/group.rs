//! `HcclGroupStart` and `HcclGroupEnd`. Between them a thread's calls do not wait for each other: its
//! sends and receives become one batch, and the communicators that it makes meet at the end.

use std::cell::RefCell;
use std::ffi::c_void;
use std::sync::Arc;

use sys::limits::MAX_TRANSFERS;

use crate::communicator::{self, Communicator};
use crate::result::{Result, ensure, guard};
use crate::task::{self, Batch, Work};

/// The sends and receives for one communicator and stream.
struct Pending {
    comm: Arc<Communicator>,
    stream: *mut c_void,
    batch: Batch,
}

#[derive(Default)]
struct Group {
    /// How many starts have not been ended.
    depth: usize,
    /// The handles of new communicators.
    made: Vec<usize>,
    batches: Vec<Pending>,
}

thread_local! {
    static GROUP: RefCell<Group> = RefCell::default();
}

/// Whether this thread is in a group. An exit hook may come after its group has gone.
pub fn is_open() -> bool {
    GROUP.try_with(|group| group.borrow().depth != 0).unwrap_or(false)
}

/// Leaves it to the end of the open group to wait for the ranks of `handle`.
pub fn add_communicator(handle: usize) {
    GROUP.with_borrow_mut(|group| group.made.push(handle));
}

/// Leaves it to the end of the open group to queue `batch`.
pub fn add_batch(comm: &Arc<Communicator>, stream: *mut c_void, batch: Batch) -> Result<()> {
    GROUP.with_borrow_mut(|Group { batches, .. }| {
        let is_alike = |it: &&mut Pending| Arc::ptr_eq(&it.comm, comm) && it.stream == stream;
        match batches.iter_mut().find(is_alike) {
            Some(pending) => {
                let fits = pending.batch.len() + batch.len() <= MAX_TRANSFERS;
                ensure!(fits, PARA, "the group would pass the limit of {MAX_TRANSFERS} messages");
                pending.batch.append(batch);
            }
            None => batches.push(Pending { comm: comm.clone(), stream, batch }),
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGroupStart() -> i32 {
    guard(c"HcclGroupStart", || {
        GROUP.with_borrow_mut(|group| group.depth += 1);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGroupEnd() -> i32 {
    guard(c"HcclGroupEnd", || {
        ensure!(is_open(), NOT_SUPPORT, "this thread has not called HcclGroupStart");
        GROUP.with_borrow_mut(|group| group.depth -= 1);
        if is_open() {
            return Ok(());
        }
        let Group { made, mut batches, .. } = GROUP.take();
        // Batches on one stream run one after the other, so all ranks must put them in one order.
        batches.sort_by(|a, b| a.comm.rendezvous.name.cmp(&b.comm.rendezvous.name));
        let queued = batches.into_iter().map(|Pending { comm, stream, batch }| {
            task::submit(c"HcclGroupEnd", comm, stream, Work::Batch(batch))
        });
        // The others go on after a failure, for their peers' sake.
        made.into_iter().map(communicator::await_ranks).chain(queued).fold(Ok(()), Result::and)
    })
}
