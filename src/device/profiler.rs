//! Starting and stopping the profiler, in whichever of three ways the runtime knows.

use std::ffi::c_void;
use std::{mem, ptr};

use cann::{PROF_COMMANDHANDLE_TYPE_START, PROF_COMMANDHANDLE_TYPE_STOP, rtProfCommandHandle_t};

use super::{Device, lock};
use crate::error::ensure;
use crate::{Error, Result};

/// Calls, task times, core metrics, the AI CPU and the L2 cache.
const MASK: u64 = 0x1f;

#[derive(Clone, Copy)]
enum Method {
    Switch,
    /// With a command that has no `cacheFlag`.
    EarlySwitch,
    StartAndStop,
}

#[derive(Default)]
pub(super) struct Profiler {
    /// The way that has worked.
    method: Option<Method>,
    is_on: bool,
}

/// Some runtimes do not start without a reporter.
unsafe extern "C" fn discard(_: u32, _: u32, _: *mut c_void, _: u32) -> i32 {
    0
}

impl Device {
    fn switch_profiler(&self, method: Method, on: bool) -> Result<()> {
        // SAFETY: it is all integers.
        let mut command: Box<rtProfCommandHandle_t> = Box::new(unsafe { mem::zeroed() });
        (command.profSwitch, command.devNums, command.devIdList[0]) = (MASK, 1, self.id as u32);
        command.r#type =
            if on { PROF_COMMANDHANDLE_TYPE_START } else { PROF_COMMANDHANDLE_TYPE_STOP };
        let (whole, bytes) = (ptr::from_ref(&*command).cast(), size_of_val(&*command) as u32);
        let (runtime, devices) = (&self.runtime, command.devIdList.as_ptr());
        // SAFETY: the command is live. From `cacheFlag` on it is zeros, so it serves both forms.
        unsafe {
            match method {
                Method::Switch => runtime.rtProfSetProSwitch(whole, bytes),
                Method::EarlySwitch => runtime.rtProfSetProSwitch(whole, bytes - 8),
                Method::StartAndStop if on => runtime.rtProfilerStart(MASK, 1, devices),
                Method::StartAndStop => runtime.rtProfilerStop(MASK, 1, devices),
            }
        }
    }

    pub(crate) fn start_profiler(&self) -> Result<()> {
        self.enter()?;
        let mut profiler = lock(&self.profiler);
        ensure!(!profiler.is_on, "the profiler has been started already");
        // SAFETY: the function does nothing. The profiler may start without it.
        let _ = unsafe { self.runtime.rtSetMsprofReporterCallback(Some(discard)) };
        let all = [Method::Switch, Method::EarlySwitch, Method::StartAndStop];
        let mut refusal: Option<Error> = None;
        for method in profiler.method.map_or(all.to_vec(), |known| vec![known]) {
            match self.switch_profiler(method, true) {
                Ok(()) => *profiler = Profiler { method: Some(method), is_on: true },
                // An error code from the runtime is more use to the caller than a missing function.
                Err(error) => {
                    refusal = refusal.filter(|it| it.device_fault().is_some()).or(Some(error))
                }
            }
            if profiler.is_on {
                return Ok(());
            }
        }
        refusal.map_or(Ok(()), |error| Err(error.within("the profiler does not start")))
    }

    pub(crate) fn stop_profiler(&self) -> Result<()> {
        self.enter()?;
        ensure!(lock(&self.profiler).is_on, "the profiler has not been started");
        self.end_profile()
    }

    /// Stops the profiler if it is on.
    pub(super) fn end_profile(&self) -> Result<()> {
        let mut profiler = lock(&self.profiler);
        let method = profiler.method.filter(|_| mem::take(&mut profiler.is_on));
        method.map_or(Ok(()), |method| self.switch_profiler(method, false))
    }
}
