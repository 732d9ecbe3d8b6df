//! PTO callables on a chip: through the host runtime of the user's PTO install, or on the CPU.
//!
//! The submitter checks a payload, keeps one copy of its callable in the arena, and packs the rest
//! into a task's parameters (`job`). The process that owns the device unpacks that and gives it to
//! its [`Chip`].

mod activity;
mod args;
mod callable;
mod cpu;
#[cfg(any(fuzzing, all(test, not(loom))))]
pub(crate) mod fuzz;
mod host_runtime;
pub(crate) mod job;
mod platform;
#[cfg(all(test, not(loom)))]
mod tests;

use std::sync::Arc;

pub use abi::{ChipArgs, ContinuousTensor, Payload};

pub(crate) use self::activity::{Activity, ActivityWriter};
pub(crate) use self::args::{ArgList, DataType, Direction, new_tensor};
pub use self::callable::{ChipCallable, CoreCallable};
use self::cpu::{Cpu, Program};
pub(crate) use self::cpu::{KernelEngine, StartEngine, run_kernel};
use self::host_runtime::HostRuntime;
use self::job::Invocation;
pub use self::platform::PtoFiles;
pub(crate) use self::platform::{Platform, Recipe};
use crate::limits::MAX_LOADED_CALLABLES;
use crate::{Call, Result};

/// What has been made of the latest callables, by their serial numbers; the latest is last.
struct Loaded<T>(Vec<(u64, T)>);

impl<T> Loaded<T> {
    fn get(&mut self, serial: u64, load: impl FnOnce() -> Result<T>) -> Result<&mut T> {
        let entry = match self.0.iter().rposition(|entry| entry.0 == serial) {
            Some(index) => self.0.remove(index),
            None => (serial, load()?),
        };
        if self.0.len() == MAX_LOADED_CALLABLES {
            self.0.remove(0);
        }
        Ok(&mut self.0.push_mut(entry).1)
    }
}

enum Backend {
    Cpu(Cpu, Loaded<Arc<Program>>),
    /// The runtime is given a private copy of each callable, which it may write to.
    Pto(HostRuntime, Loaded<Vec<u128>>),
}

/// A device, in the process that owns it. One thread opens, uses and drops it.
pub(crate) struct Chip {
    backend: Backend,
    activity: ActivityWriter,
}

impl Chip {
    /// Binds the device.
    pub(crate) fn open(recipe: &Recipe, device_id: i32, activity: ActivityWriter) -> Result<Self> {
        let backend = match recipe {
            &Recipe::Cpu { threads, start_engine } => {
                Backend::Cpu(Cpu::new(threads, start_engine, activity), Loaded(Vec::new()))
            }
            Recipe::Pto(files) => {
                let mut runtime = HostRuntime::load(files)?;
                runtime.set_device(device_id)?;
                Backend::Pto(runtime, Loaded(Vec::new()))
            }
        };
        Ok(Self { backend, activity })
    }

    /// Runs the job that `call` carries. `host` is the engine whose task this is, if it is in this
    /// process.
    pub(crate) fn run(&mut self, call: &Call, host: Option<&dyn KernelEngine>) -> Result<()> {
        let job = Invocation::unpack(call)?;
        let activity = self.activity;
        match &mut self.backend {
            Backend::Cpu(cpu, loaded) => {
                activity.watch_for_crashes();
                let program = loaded.get(job.serial, || {
                    Program::load(&ChipCallable::read(job.callable)?, activity).map(Arc::new)
                })?;
                cpu.run(program, &job, host, activity)
            }
            Backend::Pto(runtime, loaded) => {
                let copy = loaded.get(job.serial, || {
                    ChipCallable::read(job.callable)?.check_runnable()?;
                    let mut aligned = vec![0; job.callable.len().div_ceil(16)];
                    bytemuck::cast_slice_mut(&mut aligned)[..job.callable.len()]
                        .copy_from_slice(job.callable);
                    Ok(aligned)
                })?;
                activity.during(0, activity::Doing::HostRuntime, || runtime.run(copy, &job))
            }
        }
    }
}
