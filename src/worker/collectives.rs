//! A collective as a node of the graph: one task that has the buffers of every rank.

use super::{Args, Engine, Task};
use crate::builtin::Builtin;
use crate::collective::{self, Buffers, Pattern, Shape};
use crate::error::ensure;
use crate::limits::MAX_NODE_RANKS;
use crate::{Access, Arg, Call, Result, TaskId, WorkerType};

/// A further thread is worth holding for this many bytes of results.
const BYTES_PER_THREAD: usize = 2 << 20;

/// The parameters of the task: its packed shape, and the number of ranks.
type Params = [u64; 3];

impl Engine {
    /// Submits a collective over the buffers of `ranks`. It runs on threads. Of `options`, `args`
    /// order it besides those buffers, and what says where and how often a task runs is not used.
    ///
    /// # Safety
    /// As for [`Engine::submit`], the buffers included.
    pub unsafe fn submit_collective(
        &self,
        shape: &Shape,
        ranks: &[Buffers],
        options: Task<'_>,
    ) -> Result<TaskId> {
        let size = ranks.len();
        ensure!(
            (1..=MAX_NODE_RANKS).contains(&size),
            "there are {size} ranks; a node has 1 to {MAX_NODE_RANKS}"
        );
        ensure!(shape.pattern != Pattern::Barrier, "a barrier has no buffers; submit an event");
        collective::check_all(shape, ranks)?;
        let (mut args, mut written) = (Vec::with_capacity(2 * size + options.args.len()), 0usize);
        for (rank, buffers) in ranks.iter().enumerate() {
            let [send, recv] = shape.lengths(rank, size);
            args.push(Arg::new(buffers.send.cast_mut(), send, Access::In));
            args.push(Arg::new(buffers.recv, recv, Access::Out));
            written = written.saturating_add(recv);
        }
        args.extend_from_slice(&options.args);
        let [word, count] = shape.pack(false);
        let params: Params = [word, count, size as u64];
        let task = Task {
            worker_type: WorkerType::Thread,
            args: Args::Shared(&args),
            params: bytemuck::bytes_of(&params),
            group_size: (written / BYTES_PER_THREAD).clamp(1, self.threads.len()) as u32,
            after: options.after,
            priority: options.priority,
            timeout: options.timeout,
            notify: options.notify,
            on_complete: options.on_complete,
            ..Task::default()
        };
        // SAFETY: by the contract.
        unsafe { self.submit_builtin(Builtin::Collective, task) }
    }
}

/// One member's share of such a task. A launch may have changed its parameters.
pub(super) fn run(call: &Call) -> Result<()> {
    let [word, count, size]: Params = bytemuck::pod_read_unaligned(call.params());
    let (shape, pairs) = (Shape::unpack([word, count]), call.args().as_chunks::<2>().0);
    let pairs = pairs.get(..size as usize).filter(|it| !it.is_empty()).unwrap_or_default();
    let fits = |(rank, [send, recv]): (usize, &[Arg; 2])| {
        shape.lengths(rank, pairs.len()) == [send.bytes, recv.bytes]
    };
    ensure!(
        !pairs.is_empty() && shape.check(pairs.len()).is_ok() && pairs.iter().enumerate().all(fits),
        "a launch has overwritten the parameters of a collective"
    );
    let ranks = pairs.iter().map(|[send, recv]| Buffers { send: send.ptr, recv: recv.ptr });
    let ranks: smallvec::SmallVec<[_; 16]> = ranks.collect();
    // SAFETY: the buffers are the task's arguments, and were checked when it was submitted.
    unsafe { collective::run_share(&shape, &ranks, call.rank as usize, call.group_size as usize) };
    Ok(())
}
