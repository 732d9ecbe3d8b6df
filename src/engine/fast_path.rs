//! The fast path of submit, for the commonest task: it has no option, comes from outside any task,
//! and needs no staging. This path reports no invalid task. It leaves every other task to the
//! general path, whose errors name the cause.

use std::mem::ManuallyDrop;
use std::sync::atomic::Ordering::Relaxed;

use super::frame::Context;
use super::task::{Args, CheckedTask, Task};
use super::{CallableId, Engine, Job, Stage};
use crate::call::{Access, Arg};
use crate::graph::{Kind, MOST_PACKED, Options, Packed, Spec, TaskId};
use crate::limits::{MAX_ARGS, MAX_PARAMS_BYTES};
use crate::{Result, WorkerType};

/// An argument whose sizes are all below this cannot overflow, nor pass a limit.
const MODEST: usize = 1 << 27;

/// A task that has nothing but these.
#[derive(Clone, Copy)]
pub(crate) struct Plain<'a> {
    pub(crate) worker_type: WorkerType,
    pub(crate) callable: CallableId,
    pub(crate) args: &'a [Arg],
    pub(crate) params: &'a [u8],
    pub(crate) job: Option<&'a Job>,
}

impl Task<'_> {
    #[inline(always)]
    pub(super) fn as_plain(&self) -> Option<Plain<'_>> {
        let Self { worker_type, callable, ref args, params, job, .. } = *self;
        let is_plain = self.after.is_empty()
            && self.group_size <= 1
            && !self.split_args
            && self.worker_index.is_none()
            && self.priority == 0
            && self.timeout.is_none()
            && self.max_retries == 0
            && !self.notify
            && self.host.is_none()
            && !self.never_waits
            && self.results.is_empty()
            && !self.shares_launch_result
            && self.on_complete.is_none();
        is_plain.then_some(Plain { worker_type, callable, args, params, job })
    }
}

impl Engine {
    /// Submits `task`, or gives `None` and changes nothing.
    ///
    /// # Safety
    /// As for [`Engine::submit`].
    #[inline(always)]
    pub(crate) unsafe fn submit_plain(&self, task: Plain<'_>) -> Option<Result<TaskId>> {
        let Plain { worker_type, callable, args, params, .. } = task;
        let is_usual = self.is(Stage::Running)
            && !self.is_forked()
            && self.hosts.is_none()
            && args.len() <= MAX_ARGS
            && params.len() <= MAX_PARAMS_BYTES
            && !self.failures.is_crowded()
            && !self.captures.any()
            && matches!(self.context(), Context::Outside);
        let known = self.callables.get(callable.0 as usize).filter(|_| is_usual)?;
        let kind = match worker_type {
            WorkerType::Thread => Kind::Thread,
            WorkerType::Sub => Kind::Sub,
            WorkerType::Chip => Kind::Chip,
            WorkerType::Dist => return None,
        };
        if kind
            .pool()
            .is_some_and(|pool| self.children[pool] == 0 || !known.is_inherited.load(Relaxed))
        {
            return None;
        }
        if kind == Kind::Thread && self.can_pack(args) {
            let spec = Spec { callable: callable.0 as u32, kind, traits: Spec::PACKED };
            return Some(self.add_plain(spec, task));
        }
        let spec = Spec { callable: callable.0 as u32, kind, traits: 0 };
        for arg in args {
            if !self.is_plain(arg, kind != Kind::Thread) {
                return None;
            }
        }
        Some(self.add_plain(spec, task))
    }

    #[inline(always)]
    fn add_plain(&self, spec: Spec, Plain { args, params, job, .. }: Plain<'_>) -> Result<TaskId> {
        // The task owns no memory, so it need not be dropped.
        let mut task =
            ManuallyDrop::new(Task { args: Args::Shared(args), params, job, ..Task::default() });
        self.add_root(Context::Outside, CheckedTask { spec, options: Options::NONE }, &mut task)
    }

    /// Whether the `args` of a thread task are valid, and can be packed.
    #[inline(always)]
    fn can_pack(&self, args: &[Arg]) -> bool {
        for arg in args {
            let start = arg.ptr.addr();
            if Packed::excess(arg) != 0
                || arg.access > Access::InOut as u32
                || arg.flags > Arg::NO_COPY
                || start as isize <= 0
                || self.arena.is_entered_by(start, arg.bytes)
            {
                return false;
            }
        }
        args.len() <= MOST_PACKED
    }

    #[inline(always)]
    fn is_plain(&self, arg: &Arg, is_for_child: bool) -> bool {
        let Arg { bytes, rows, stride, access, flags, .. } = *arg;
        let start = arg.ptr.addr();
        let span = match rows {
            0 | 1 => bytes,
            _ if rows | stride < MODEST && stride >= bytes => rows * stride,
            _ => return false,
        };
        (access <= Access::InOut as u32)
            & (flags <= Arg::NO_COPY)
            & (bytes < MODEST * MODEST)
            & (start as isize > 0)
            && (self.arena.contains(start)
                || flags == Arg::NO_COPY
                || !is_for_child && !self.arena.is_entered_by(start, span))
    }
}
