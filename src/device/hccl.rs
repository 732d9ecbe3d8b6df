//! The HCCL task of a model: it gathers the streams and the workspace that a collective needs, and
//! has a store record the collective on them.
//!
//! The tasks on one stream of a model never run at once, so they share their secondary streams.
//! Each holds the first so many of a *pool*, which therefore grows and shrinks only at its end.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Mutex;

use cann::{RT_MEMORY_HBM, RT_STREAM_FORCE_COPY, RT_STREAM_PERSISTENT, RT_WAIT_ACTIVE_STREAM};

use super::runtime::Handle;
use super::{Device, lock};
use crate::error::{ensure, error};
use crate::limits::MAX_SECONDARY_STREAMS;
use crate::{Result, log};

/// The vendor's number for HCCL in its accounts of memory.
const MODULE: u16 = 3;

/// The runtime, the model, and the place of the main stream in it.
type PoolKey = (PathBuf, Handle, u32);

/// Each stream with the number of its holders. No pool is empty.
static POOLS: Mutex<BTreeMap<PoolKey, Vec<(Handle, usize)>>> = Mutex::new(BTreeMap::new());

/// What a task is to be.
pub(crate) struct HcclPlan<'a> {
    pub(crate) model: Handle,
    pub(crate) streams: &'a [Handle],
    pub(crate) stream_id: u32,
    pub(crate) priority: i32,
    pub(crate) secondary_streams: i64,
    pub(crate) workspace_bytes: i64,
    /// The caller's own, or 0.
    pub(crate) workspace: Handle,
}

/// What a store is given.
pub(crate) struct HcclLoad<'a> {
    pub(crate) stream: Handle,
    pub(crate) secondary_streams: &'a [Handle],
    pub(crate) workspace: Handle,
    pub(crate) workspace_bytes: u64,
}

/// A task that has been distributed. Dropping it releases what it holds.
pub(crate) struct HcclTask<'a> {
    device: &'a Device,
    key: PoolKey,
    secondary_streams: Vec<Handle>,
    /// 0 if it has allocated none.
    workspace: Handle,
}

impl<'a> HcclTask<'a> {
    /// Calls `load` once, which gives 0 for success. After a failure nothing is left.
    pub(crate) fn distribute(
        device: &'a Device,
        plan: &HcclPlan<'_>,
        load: impl FnOnce(HcclLoad<'_>) -> u32,
    ) -> Result<Self> {
        let HcclPlan { model, streams, stream_id, secondary_streams: count, .. } = *plan;
        ensure!(model != 0, "`model` is NULL");
        let stream =
            if let [only] = streams { Some(only) } else { streams.get(stream_id as usize) };
        let stream = *stream.ok_or_else(|| {
            let count = streams.len();
            error!(InvalidArgument, "`stream_id` is {stream_id}, but the model has {count} streams")
        })?;
        ensure!(stream != 0, "the task's stream is NULL");
        ensure!(
            (0..=MAX_SECONDARY_STREAMS as i64).contains(&count),
            "`num_secondary_streams` is {count}; the limit is 0 to {MAX_SECONDARY_STREAMS}"
        );
        device.enter()?;

        let key = (device.runtime.path.clone(), model, stream_id);
        let mut task = Self { device, key, secondary_streams: Vec::new(), workspace: 0 };
        (0..count).try_for_each(|_| task.take_stream(plan.priority))?;
        let workspace_bytes = plan.workspace_bytes.max(0) as u64;
        if workspace_bytes != 0 && plan.workspace == 0 {
            let mut address = 0;
            device.runtime.rtMalloc(&mut address, workspace_bytes, RT_MEMORY_HBM, MODULE)?;
            task.workspace = address;
        }
        let workspace = if plan.workspace == 0 { task.workspace } else { plan.workspace };
        let secondary_streams = &task.secondary_streams;
        match load(HcclLoad { stream, secondary_streams, workspace, workspace_bytes }) {
            0 => Ok(task),
            code => Err(error!(TaskFailed, "the store refused the task with status {code:#x}")),
        }
    }

    /// Holds the next stream of the pool, which is made if it is missing.
    fn take_stream(&mut self, priority: i32) -> Result<()> {
        let (runtime, index) = (&self.device.runtime, self.secondary_streams.len());
        let mut pools = lock(&POOLS);
        let stream = match pools.get_mut(&self.key).and_then(|pool| pool.get_mut(index)) {
            Some((stream, holders)) => {
                *holders += 1;
                *stream
            }
            None => {
                let (mut stream, flags) = (0, RT_STREAM_PERSISTENT | RT_STREAM_FORCE_COPY);
                runtime.rtStreamCreateWithFlags(&mut stream, priority, flags)?;
                let bound = runtime.rtModelBindStream(self.key.1, stream, RT_WAIT_ACTIVE_STREAM);
                bound.inspect_err(|_| drop(runtime.rtStreamDestroy(stream)))?;
                pools.entry(self.key.clone()).or_default().push((stream, 1));
                stream
            }
        };
        self.secondary_streams.push(stream);
        Ok(())
    }

    /// Frees the workspace, and then ends the streams that no other task holds. It tries every
    /// step, and gives the first failure.
    pub(crate) fn release(&mut self) -> Result<()> {
        self.device.check_usable()?;
        let (runtime, mut outcome) = (&self.device.runtime, self.device.enter());
        if self.workspace != 0 {
            outcome = outcome.and(runtime.rtFree(std::mem::take(&mut self.workspace)));
        }
        let mut pools = lock(&POOLS);
        let Some(pool) = pools.get_mut(&self.key) else { return outcome };
        let held = std::mem::take(&mut self.secondary_streams).len();
        pool[..held].iter_mut().for_each(|(_, holders)| *holders -= 1);
        for (stream, _) in pool.extract_if(.., |(_, holders)| *holders == 0) {
            let unbound = runtime.rtModelUnbindStream(self.key.1, stream);
            outcome = outcome.and(unbound).and(runtime.rtStreamDestroy(stream));
        }
        if pool.is_empty() {
            pools.remove(&self.key);
        }
        outcome
    }
}

impl Drop for HcclTask<'_> {
    fn drop(&mut self) {
        if self.workspace != 0 || !self.secondary_streams.is_empty() {
            self.release().unwrap_or_else(|why| log::warn!("releasing an HCCL task: {why}"));
        }
    }
}
