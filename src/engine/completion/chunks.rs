//! The start of a loop. Threads share the loop's own node where they can (`shared_loop.rs`). Otherwise
//! each chunk is a task nested in it, which is staged and placed like any other.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::fence;

use smallvec::SmallVec;

use super::CompletionBatch;
use crate::graph::loops::{Loop, Slicer};
use crate::graph::{Fault, Flag, Gate, Hold, Kind, Options, Order, Phase, Spec};
use crate::result_cell::Output;

/// The chunks for each worker. More of them even out the load, and each costs as much as a task.
const CHUNKS_PER_WORKER: u64 = 4;

impl CompletionBatch<'_> {
    /// Starts a loop that is ready. Gives `hold` back if it is to be queued for the threads.
    pub(super) fn start_loop(&mut self, hold: Hold) -> Option<Hold> {
        let description = Loop::of(hold.args());
        let is_shared_by_threads = matches!(hold.kind(), Kind::Thread | Kind::LocalChip)
            && !hold.is_device_task()
            && description.output.is_none()
            && !description.has_shared_updates();
        if is_shared_by_threads {
            hold.cursor().store(0, Relaxed);
            return Some(hold);
        }
        // SAFETY: the hold keeps the loop unfinished.
        if hold.enter(Phase::Running) && unsafe { Output::begin_loop(description.output) } {
            self.completion.start_timer(&hold);
            self.add_chunks(&hold, &description);
        }
        self.ended.extend(hold.release());
        None
    }

    fn add_chunks(&mut self, parent: &Hold, description: &Loop<'_>) {
        let (completion, blocks) = (self.completion, description.indices.blocks());
        let count = blocks.min(completion.executors.workers_for(parent) as u64 * CHUNKS_PER_WORKER);
        let boundary = |number| (u128::from(blocks) * number as u128 / u128::from(count)) as u64;
        let gate = match parent.options().gate {
            // A device task of its set may have run first.
            Gate::None if completion.devices.is_active() => Gate::Host,
            gate => gate,
        };
        let options = Options {
            gate,
            is_loop: false,
            is_in_set: description.has_shared_updates(),
            max_retries: 0,
            timeout: 0,
            notify: false,
            ..*parent.options()
        };
        let mut spec = parent.spec();
        spec.traits &= Spec::STAGED | Spec::TRACED;
        spec.set(Spec::OPTIONS, options != Options::NONE);

        parent.lock().set(Flag::Nests, true);
        let (mut slicer, mut chunks) = (Slicer::new(description), SmallVec::<[Hold; 16]>::new());
        let mut nodes = completion.internal_nodes.lock();
        let added = nodes.add(&completion.graph.table, count as usize, |number, mut vacant| {
            let args = slicer.chunk(boundary(number)..boundary(number + 1));
            Output::share_with_chunk(args, number);
            vacant.fill(spec, &options, args, parent.params(), None);
            vacant.nest_in(parent.share());
            chunks.push(vacant.publish_ready(Order::nested(number as u64 + 1, parent)));
        });
        drop(nodes);
        if let Err(why) = added {
            parent.lock().fail(Fault::own(why.within("could not be split into chunks")));
        }
        if spec.has(Spec::TRACED) {
            let tracer = &completion.graph.tracer;
            self.with_trace_writer(|writer| {
                chunks.iter().for_each(|chunk| writer.nest(tracer, parent.id(), chunk.id()));
            });
        }
        // Either a cancel of the loop sees its chunks, or this sees the cancel.
        fence(SeqCst);
        if parent.stop_flag().load(Relaxed) != 0 {
            completion.cancel_nested(parent.id());
        }
        chunks.into_iter().for_each(|chunk| self.ready(chunk));
    }
}
