//! Results between ranks. Hosts on one machine need none of this, since they share the cells.
//!
//! A rank submits a task with results of its own. The results that the task takes are sent ahead of
//! its `Run`, and those that it returns are sent back ahead of its end. A rank in between does
//! both. What the caller's [`Courier`] packs travels in the same way.

use std::sync::Arc;

use rustc_hash::FxHashMap;

use super::link::Channel;
use super::wire::{Command, Outcome, Reply, TaskMessage};
use crate::engine::Courier;
use crate::graph::Hold;
use crate::memory::TaskResult;
use crate::result_cell::{Cell, Output};
use crate::{Arg, Engine, Error, Result, log};

fn output(hold: &Hold, member: u32) -> Output<'_> {
    // SAFETY: the hold keeps the task unfinished.
    unsafe { Output::split(hold.work(member).args, member) }.1
}

/// Notes that a task is about to go to another rank, where it cannot be withdrawn. The caller has
/// locked it and found no fault, so it has not been withdrawn so far.
#[inline]
pub(super) fn begin(hold: &Hold) {
    if Output::is_among(hold.args()) {
        (0..hold.options().group_size).for_each(|member| _ = output(hold, member).begin());
    }
}

/// Sends the results that a task takes, in the order of its arguments.
#[inline]
pub(super) fn send_inputs(hold: &Hold, channel: &mut Channel) {
    for arg in hold.args().iter().filter(|arg| arg.flags == Arg::RESULT) {
        // SAFETY: the hold keeps the task unfinished, and so the result, which is complete.
        let data = unsafe { Cell::of(arg).and_then(Cell::data).map(|data| data.as_ref()) };
        Command::Input(data).write(&mut channel.out);
    }
}

/// By task, why a result that has come from a rank could not be kept.
#[derive(Default)]
pub(super) struct Unstored(FxHashMap<u64, Error>);

impl Unstored {
    /// Makes `data` the result of `member`. False if the task has no such member.
    pub(super) fn store(&mut self, hold: &Hold, member: u32, data: &[u8]) -> bool {
        let is_member = member < hold.options().group_size;
        if is_member {
            let output = output(hold, member);
            match output.set(data) {
                Ok(()) => output.finish(),
                Err(why) if output.is_shared() => log::debug!("a result is dropped: {why}"),
                Err(why) => _ = self.0.insert(hold.id(), why.within("could not return its result")),
            }
        }
        is_member
    }

    /// The `outcome` of task `id`, which has not succeeded if its result is lost.
    #[inline]
    pub(super) fn amend(&mut self, id: u64, outcome: Outcome) -> Outcome {
        match ((!self.0.is_empty()).then(|| self.0.remove(&id)).flatten(), outcome) {
            (Some(why), Outcome::Succeeded) => Outcome::Failed(why),
            (_, outcome) => outcome,
        }
    }
}

/// What an agent on another rank than the worker above keeps.
#[derive(Default)]
pub(super) struct RankResults {
    /// The results that the next `Run` takes.
    inputs: Vec<Result<TaskResult>>,
    /// Those of unfinished tasks, by remote id.
    outputs: FxHashMap<u64, Vec<TaskResult>>,
    courier: Option<Arc<dyn Courier>>,
    /// The parameters of the unfinished tasks of its callable.
    params: FxHashMap<u64, Box<[u8]>>,
}

/// A task's arguments and results as a caller on this rank would give them.
pub(super) struct Localized {
    pub(super) args: Vec<Arg>,
    pub(super) results: Vec<TaskResult>,
    /// `args` borrows them.
    _inputs: Vec<TaskResult>,
}

impl RankResults {
    pub(super) fn new(courier: Option<Arc<dyn Courier>>) -> Self {
        Self { courier, ..Self::default() }
    }

    pub(super) fn take_input(&mut self, worker: &Engine, data: Option<&[u8]>) {
        self.inputs.push(worker.submitter.result_of(data));
    }

    /// Takes note of a task. If it has result cells among its arguments, which are addresses on
    /// another rank, it replaces them with results of this rank.
    pub(super) fn localize(&mut self, message: &TaskMessage<'_>) -> Result<Option<Localized>> {
        if self.courier.as_ref().is_some_and(|it| it.callable().0 as u32 == message.callable[0]) {
            self.params.insert(message.remote_id, message.params.into());
        }
        if !Output::is_among(message.args) {
            return Ok(None);
        }
        let inputs = self.inputs.drain(..).collect::<Result<Vec<_>>>()?;
        let mut handles = inputs.iter().map(TaskResult::as_raw);
        let own = message.args.iter().filter(|arg| arg.flags != Arg::OUTPUT);
        let args = own.map(|&arg| match arg.flags {
            Arg::RESULT => Arg { ptr: handles.next().unwrap_or_default(), ..arg },
            _ => arg,
        });
        let args = args.collect();
        let returns = message.args.last().is_some_and(|output| !output.ptr.is_null());
        let members = if returns { message.options.group_size } else { 0 };
        let results: Vec<_> = (0..members).map(|_| TaskResult::default()).collect();
        self.outputs.insert(message.remote_id, results.clone());
        Ok(Some(Localized { args, results, _inputs: inputs }))
    }

    /// Sends what task `id`, which has ended, has returned.
    #[inline]
    pub(super) fn send(&mut self, id: u64, channel: &mut Channel) {
        if let Some(courier) = &self.courier
            && let Some(params) = self.params.remove(&id)
        {
            courier.pack(&params, &mut |bytes| Reply::Packed(bytes.into()).write(&mut channel.out));
        }
        let results = (!self.outputs.is_empty()).then(|| self.outputs.remove(&id)).flatten();
        for (result, member) in results.iter().flatten().zip(0..) {
            if let Some(data) = result.data() {
                // SAFETY: the result is complete, and nobody else has it.
                Reply::Result(id, member, unsafe { data.as_ref() }.into()).write(&mut channel.out);
            }
        }
    }
}
