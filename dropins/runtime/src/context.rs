//! Devices and their contexts.

use std::sync::Mutex;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use crate::error::Result;
use crate::memory::{self, Source};

const OVERFLOW_BYTES: usize = 512;
pub const C2C_BYTES: usize = 4096;

/// How many cube and vector cores an operator should plan for, plus 1. 0 is no limit.
pub type CoreLimits = [AtomicU32; 2];

/// The settings of a device. A reset returns them to their defaults.
#[derive(Default)]
pub struct Device {
    /// The calls of `rtSetDevice` that no reset has undone. The lock also keeps a device from
    /// having two default contexts, and a selection from seeing a reset half done.
    pub selections: Mutex<u64>,
    /// An `rtFloatOverflowMode_t`.
    pub saturation: AtomicU32,
    /// The limits of the warp stack and the divergence stack.
    pub stacks: [AtomicU32; 2],
    pub core_limits: CoreLimits,
    /// A bit for each device to which access has been enabled.
    pub peers: AtomicU64,
}

impl Device {
    pub fn restore_defaults(&self) {
        let words = self.stacks.iter().chain(&self.core_limits).chain([&self.saturation]);
        words.for_each(|word| word.store(0, Relaxed));
        self.peers.store(0, Relaxed);
    }
}

pub struct Context {
    pub handle: usize,
    pub device: u32,
    pub device_state: &'static Device,
    /// Whether it is the one that `rtSetDevice` selects.
    pub is_default: bool,
    pub overflow: usize,
    pub c2c: usize,
    /// The handle of its default stream, which is made at its first use.
    pub default_stream: Mutex<usize>,
    /// Whether its plain streams drop their tasks after a failure.
    pub stops_at_failure: AtomicBool,
    /// By `aclSysParamOpt`.
    pub options: Mutex<[Option<i64>; 4]>,
    pub is_destroyed: AtomicBool,
}

impl Context {
    pub fn new(
        handle: usize,
        device: u32,
        device_state: &'static Device,
        is_default: bool,
    ) -> Result<Self> {
        let overflow = memory::allocate(OVERFLOW_BYTES, Source::Runtime, device)?;
        let c2c = memory::allocate(C2C_BYTES, Source::Runtime, device)?;
        let (default_stream, stops_at_failure, options, is_destroyed) = Default::default();
        Ok(Self {
            handle,
            device,
            device_state,
            is_default,
            overflow,
            c2c,
            default_stream,
            stops_at_failure,
            options,
            is_destroyed,
        })
    }

    pub fn free_memory(&self) {
        for address in [self.overflow, self.c2c] {
            // A reset on another thread may have been quicker.
            let _ = memory::free(address, Source::Runtime);
        }
    }
}
