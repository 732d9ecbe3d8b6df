//! One chip that runs one payload at a time, with no graph: as a parent sees it, and as its child.

use super::lifecycle::Stage;
use super::{CallableId, Config, Engine, Worker};
use crate::call::{Place, Work};
use crate::error::ensure;
use crate::exec::mailbox::SlotReply;
use crate::sync::Mutex;
use crate::{Payload, Result, SingleSlot, WorkerType, log};

enum Peer {
    Own(Worker),
    Foreign(SingleSlot),
}

/// One chip that runs one payload at a time.
pub struct ChipProcess(Mutex<Peer>);

impl ChipProcess {
    /// Starts the chip of `worker`, which is made from a [`ChipProcess::config`].
    pub fn start(worker: Worker) -> Result<Self> {
        worker.init()?;
        Ok(Self(Mutex::new(Peer::Own(worker))))
    }

    /// `config` with one device, which is 0 unless it names one.
    pub fn config(mut config: Config) -> Result<Config> {
        let count = config.device_ids.len();
        ensure!(count <= 1, "a chip process is one chip, but `num_devices` is {count}");
        config.device_ids.resize(1, 0);
        Ok(config)
    }

    /// A child that someone else has started, behind a chip mailbox.
    pub fn attach(mailbox: SingleSlot) -> Result<Self> {
        ensure!(mailbox.worker_type() == WorkerType::Chip, "the mailbox is not a chip's");
        Ok(Self(Mutex::new(Peer::Foreign(mailbox))))
    }

    /// Runs a payload and waits for it.
    ///
    /// # Safety
    /// As for `Payloads::submit_payloads`.
    pub unsafe fn run(&self, payload: &Payload) -> Result<()> {
        // SAFETY: by the contract.
        unsafe {
            match &*self.0.lock() {
                Peer::Own(worker) => worker.payloads.run_on_chip(payload),
                Peer::Foreign(mailbox) => mailbox.run(payload, |_| false),
            }
        }
    }
}

impl Engine {
    /// Plays the child of `mailbox` until its parent shuts it down. A sub worker's callables run on
    /// this thread; a chip's run on this worker's chip, which is started if it has not been.
    ///
    /// # Safety
    /// The parent's payloads are fit for `Payloads::submit_payloads`.
    pub unsafe fn serve_mailbox(&self, mailbox: &SingleSlot) -> Result<()> {
        self.life.check_usable()?;
        let is_chip = mailbox.worker_type() == WorkerType::Chip;
        if is_chip && self.life.is(Stage::Created) {
            self.init().inspect_err(|_| mailbox.refuse())?;
        }
        let place = Place { worker_type: WorkerType::Sub, index: 0, device_id: -1, host: 0 };
        mailbox.serve(|payload| {
            let outcome = if is_chip {
                // SAFETY: by the contract.
                unsafe { self.payloads.run_on_chip(payload) }.map_err(|why| why.to_string())
            } else if let Ok(callable) = self.registry.callable(CallableId(payload.callable_id)) {
                callable.function.call(Work::NONE, place, &Default::default())
            } else {
                return SlotReply::UnknownCallable;
            };
            let outcome = outcome.inspect_err(|why| log::warn!("a mailbox's task failed: {why}"));
            outcome.map_or(SlotReply::Failure, |()| SlotReply::Success)
        })
    }
}
