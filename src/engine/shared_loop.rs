//! A loop that threads run together, as one node.
//!
//! The node is queued like any task. The thread that starts it keeps a hold and queues it again, as an
//! *invitation* to one more thread, which does the same. Each then takes chunks from the node's cursor.
//! A thread that finds none left withdraws the invitation, so the loop never waits for a thread that is
//! busy elsewhere. It ends with the last hold.

use std::sync::atomic::Ordering::Relaxed;

use super::completion::CompletionBatch;
use super::context::ThreadContext;
use super::runner::Runner;
use crate::clock::{self, US};
use crate::graph::loops::{Loop, Slicer};
use crate::graph::{Flag, Hold, Kind, Options, Spec};

/// A chunk is this part of a thread's share of what is left, so chunks shrink towards the end.
const PARTS_OF_A_SHARE: u64 = 2;
/// After a chunk that took less than this, the next is no smaller: taking it would cost too much of it.
const SHORT_CHUNK: u64 = 4 * US;

impl Runner {
    /// Takes part in the loop of `hold`, which this thread has just taken from a queue.
    #[inline(never)]
    pub(super) fn share_loop(
        &self,
        batch: &mut CompletionBatch<'_>,
        thread_cx: &ThreadContext,
        hold: Hold,
    ) {
        let (description, threads) = (Loop::of(hold.args()), &self.executors.threads);
        let sharing = if hold.options().pin.is_some() { 1 } else { threads.len() as u64 };
        if !hold.state().has(Flag::Faulted) {
            if sharing > 1
                && description.indices.blocks().saturating_sub(hold.cursor().load(Relaxed)) > 1
            {
                self.invite(thread_cx, &hold);
            }
            self.run_chunks(thread_cx, &hold, &description, sharing);
        }
        // `CompletionBatch::end` would change the phase, which may be an invitation's.
        let invitation = self.graph.table.claim(hold.id());
        if invitation.is_some() {
            hold.shed(1);
            let permit = thread_cx.permit();
            permit.pop().filter(|&id| id != hold.id()).inspect(|&other| {
                permit.push(other);
                threads.permits.notify();
            });
        }
        let is_plain = hold.kind() == Kind::Thread
            && !hold.spec().has(Spec::CALLS_BACK | Spec::TRACED)
            && *hold.options() == Options { is_loop: true, ..Options::NONE };
        match hold.release() {
            Some(last) if is_plain => _ = batch.end_plain(last),
            Some(last) => batch.end(last),
            None => {}
        }
        batch.flush();
    }

    fn invite(&self, thread_cx: &ThreadContext, hold: &Hold) {
        let threads = &self.executors.threads;
        let Ok(id) = hold.share().enqueue() else { return hold.shed(1) };
        threads.put_back(&thread_cx.permit(), hold.options().priority, id);
        // A caller that runs chunks needs no other CPU, so no wake-up is to be deferred for it.
        if thread_cx.thread.is_none() && !threads.permits.has_searcher() {
            threads.caller_leaves();
        }
        threads.permits.notify();
    }

    /// Runs chunks until none is left, or the loop has failed.
    fn run_chunks(
        &self,
        thread_cx: &ThreadContext,
        hold: &Hold,
        description: &Loop<'_>,
        sharing: u64,
    ) {
        let (blocks, cursor) = (description.indices.blocks(), hold.cursor());
        let (mut slicer, options) =
            (Slicer::new(description), Options { timeout: 0, ..*hold.options() });
        let parts = if sharing == 1 { 1 } else { sharing * PARTS_OF_A_SHARE };
        let (mut size, mut began) = (blocks.div_ceil(parts), clock::now());
        while hold.stop_flag().load(Relaxed) == 0 {
            let take = |next: u64| (next < blocks).then(|| next + size.min(blocks - next));
            let Ok(first) = cursor.fetch_update(Relaxed, Relaxed, take) else { return };
            if first == 0 {
                self.completion.start_timer(hold);
            }
            let work = hold.plain_work(slicer.chunk(first..first + size));
            self.call(thread_cx, hold, hold.spec(), &options, work, clock::coarse_ms());
            let now = clock::now();
            if now - std::mem::replace(&mut began, now) >= SHORT_CHUNK {
                size = (blocks - cursor.load(Relaxed)).div_ceil(parts);
            }
        }
    }
}
