//! Executors: workers that someone else runs, such as the children behind single-slot mailboxes.
//!
//! The executors of one type are the threads of a worker of their own, so that they are scheduled
//! like any others and a slow type holds up no other. In the user's graph a payload is a thread task
//! that nests an event for each member, hands the payloads on and returns. It ends with its events.

use std::ffi::c_void;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};

use bytemuck::{cast_slice, pod_read_unaligned};

use super::Payloads;
use crate::builtin::Builtin;
use crate::call::{Function, Place, Work};
use crate::clock::{self, NEVER};
use crate::engine::completion::Completion;
use crate::engine::lifecycle::Stage;
use crate::engine::{CallableId, Config, Task, Worker};
use crate::error::{ensure, error};
use crate::exec::pool::STOP_GRACE;
use crate::limits::{MAX_WINDOW, MAX_WORKERS};
use crate::sync::Mutex;
use crate::{Call, Payload, Result, SingleSlot, TaskId, WorkerType};

const TYPES: [WorkerType; 3] = [WorkerType::Chip, WorkerType::Sub, WorkerType::Dist];
const PAYLOAD_WORDS: usize = size_of::<Payload>() / 8;
/// In the parameters of a task that is not pinned.
const ANY: u64 = u64::MAX;

#[derive(Clone, Copy)]
enum Foreign {
    Mailbox(SingleSlot),
    Function(Function),
}

#[derive(Default)]
struct Relay {
    executors: Vec<Foreign>,
    /// The inner worker whose threads serve the executors. It is set by `init`.
    worker: Option<Worker>,
}

/// By worker type.
#[derive(Default)]
pub(crate) struct Relays {
    all: Mutex<[Relay; TYPES.len()]>,
    /// A bit for each type that has executors.
    served: AtomicU32,
}

impl Relays {
    pub(super) fn serves(&self, worker_type: WorkerType) -> bool {
        self.served.load(Acquire) >> worker_type as u32 & 1 != 0
    }

    pub(crate) fn stop(&self) {
        let workers = self.all.lock().each_mut().map(|relay| relay.worker.take());
        drop(workers);
    }
}

impl Foreign {
    /// Runs this member's share of `call`, whose parameters are each member's event and payload.
    fn run(executors: &[Self], worker_type: WorkerType, outer: &Weak<Completion>, call: &Call) {
        let words: &[u64] = cast_slice(call.params());
        let words = &words[call.rank as usize * (1 + PAYLOAD_WORDS)..][..1 + PAYLOAD_WORDS];
        let event = TaskId(words[0]);
        let Some(outer) = outer.upgrade().filter(|outer| !outer.should_stop(event)) else { return };
        #[repr(align(16))]
        struct Params([u64; PAYLOAD_WORDS]);
        let params = Params(pod_read_unaligned(cast_slice(&words[1..])));
        let place = Place { worker_type, index: call.worker_index, device_id: -1, host: call.host };
        // A foreign child cannot be asked to stop, and may be waiting for the member that has failed.
        // So the task ends without it. This thread waits on, so that no other task is given to it.
        let mut grace_ends = None;
        let give_up = |is_posted: bool| {
            if !call.should_stop() {
                return false;
            }
            let now = clock::now();
            if now >= *grace_ends.get_or_insert(now + STOP_GRACE) {
                grace_ends = Some(NEVER);
                // The event of the member that has failed gives the task its failure.
                let _ = outer.complete_event(event, Ok(()));
            }
            !is_posted || !outer.life.is(Stage::Running)
        };
        let outcome = match executors[call.worker_index as usize] {
            // SAFETY: the words are a payload's, for whose `args` its submitter vouched.
            Self::Mailbox(mailbox) => unsafe {
                let payload = &*params.0.as_ptr().cast();
                mailbox.run(payload, give_up).map_err(|why| why.to_string())
            },
            Self::Function(function) => {
                let (rank, group_size) = (call.rank, call.group_size);
                let work = Work {
                    args: &[],
                    params: cast_slice(&params.0),
                    rank,
                    group_size,
                    token: None,
                };
                function.call(work, place, call.stop_flag())
            }
        };
        let outcome = outcome.map_err(|why| format!("{worker_type} {}: {why}", place.index));
        // It is refused if the task has been cancelled meanwhile.
        let _ = outer.complete_event(event, outcome.as_ref().map(drop).map_err(String::as_str));
        if outcome.is_err() {
            call.stop_flag().store(1, Release);
        }
    }
}

impl Payloads {
    /// Adds the child behind `mailbox` as a worker for payloads.
    pub fn add_mailbox(&self, mailbox: SingleSlot) -> Result<()> {
        self.add_to_relay(mailbox.worker_type(), Foreign::Mailbox(mailbox))
    }

    /// Adds a worker for payloads that is a function. Its parameters are the [`Payload`].
    ///
    /// # Safety
    /// Any thread may call `entry`, with `user`, until the worker has been dropped.
    pub unsafe fn add_executor(
        &self,
        worker_type: WorkerType,
        entry: unsafe extern "C" fn(*const Call) -> i32,
        user: *mut c_void,
    ) -> Result<()> {
        self.add_to_relay(worker_type, Foreign::Function(Function { entry, user }))
    }

    fn add_to_relay(&self, worker_type: WorkerType, executor: Foreign) -> Result<()> {
        self.life.check_usable()?;
        let relays = &self.relays;
        let mut all = relays.all.lock();
        ensure!(self.life.is(Stage::Created), "an executor has to be added before init");
        let has_own = self.executors.child_places().any(|place| place.worker_type == worker_type)
            || worker_type == WorkerType::Chip && self.config.level == 2;
        let relay = all.get_mut(worker_type as usize).filter(|_| !has_own).ok_or_else(|| {
            error!(
                InvalidArgument,
                "the worker has its own {worker_type}s, which executors cannot join"
            )
        })?;
        ensure!(
            relay.executors.len() < MAX_WORKERS as usize,
            "too many executors; the limit is {MAX_WORKERS}"
        );
        relay.executors.push(executor);
        relays.served.fetch_or(1 << worker_type as u32, Release);
        Ok(())
    }

    pub(crate) fn start_relays(&self) -> Result<()> {
        let mut all = self.relays.all.lock();
        for (relay, worker_type) in
            all.iter_mut().zip(TYPES).filter(|it| !it.0.executors.is_empty())
        {
            let (executors, outer) = (relay.executors.clone(), Arc::downgrade(&self.completion));
            // The user's window bounds this one. By the end, all that is left here was given up.
            let config = Config::internal(executors.len() as u32);
            let worker =
                Worker::new(Config { window: MAX_WINDOW, grace: Default::default(), ..config })?;
            worker.registry.register("executor", move |call| {
                Foreign::run(&executors, worker_type, &outer, call);
                Ok(())
            })?;
            worker.init()?;
            relay.worker = Some(worker);
        }
        Ok(())
    }

    /// # Safety
    /// As for `Payloads::submit_payloads`.
    pub(super) unsafe fn submit_relayed(
        &self,
        payloads: &[Payload],
        task: Task<'_>,
    ) -> Result<TaskId> {
        let worker_type = task.worker_type;
        let count = self.relays.all.lock()[worker_type as usize].executors.len();
        let needed = task.worker_index.unwrap_or(0) as usize + payloads.len();
        ensure!(
            needed <= count,
            "the task needs {needed} {worker_type}s, but the worker has {count}"
        );
        let pin = task.worker_index.map_or(ANY, u64::from);
        let mut words = vec![worker_type as u64, pin, task.priority as u64];
        words.extend(payloads.iter().flat_map(|payload| payload.to_words()));
        let task = Task {
            worker_type: WorkerType::Thread,
            params: cast_slice(&words),
            group_size: 1,
            split_args: false,
            worker_index: None,
            ..task
        };
        // SAFETY: by the contract.
        unsafe { self.submitter.submit_builtin(Builtin::Relay, task) }
    }

    /// The function of [`Builtin::Relay`].
    pub(crate) fn relay(&self, call: &Call) -> Result<()> {
        let (head, payloads) = cast_slice::<_, u64>(call.params()).split_at(3);
        let (mut words, mut events) = (Vec::new(), Vec::new());
        let mut hand_on = || {
            for payload in payloads.chunks(PAYLOAD_WORDS) {
                let (event, outer) = (
                    self.submitter.submit_event(Task::default())?,
                    Arc::downgrade(&self.completion),
                );
                words.push(events.push_mut(event).0);
                // An executor cannot be asked to stop and may never answer, so this answers for it.
                let answer =
                    move || drop(outer.upgrade().map(|it| it.complete_event(event, Ok(()))));
                self.completion.on_stop(event, Box::new(answer))?;
                words.extend_from_slice(payload);
            }
            let worker = self.relays.all.lock()[head[0] as usize]
                .worker
                .as_ref()
                .map(|worker| worker.share());
            let worker = worker.ok_or_else(|| self.life.refusal())?;
            let task = Task {
                callable: CallableId(0),
                params: cast_slice(&words),
                group_size: events.len() as u32,
                worker_index: (head[1] != ANY).then_some(head[1] as u32),
                priority: head[2] as i32,
                ..Task::default()
            };
            // SAFETY: it has no arguments.
            unsafe { worker.submitter.submit(task) }.map(drop)
        };
        hand_on()
            .inspect_err(|_| events.iter().for_each(|&event| drop(self.completion.cancel(event))))
    }
}
