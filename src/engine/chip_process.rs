//! One chip that runs one payload at a time, with no graph.

use super::{Config, Worker};
use crate::error::ensure;
use crate::sync::Mutex;
use crate::{Payload, Result, SingleSlot, WorkerType};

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
    /// As for [`Engine::submit_payloads`](crate::Engine::submit_payloads).
    pub unsafe fn run(&self, payload: &Payload) -> Result<()> {
        // SAFETY: by the contract.
        unsafe {
            match &*self.0.lock() {
                Peer::Own(worker) => worker.run_on_chip(payload),
                Peer::Foreign(mailbox) => mailbox.run(payload, |_| false),
            }
        }
    }
}
