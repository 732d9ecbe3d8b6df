//! What the environment sets, read once, and the fixed limits.

use std::env;
use std::ffi::CString;
use std::ops::RangeInclusive;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;

use crate::error::{Result, ensure, error};

pub const MAX_DEVICES: usize = 64;
/// Of each kind: streams, events and so on.
pub const MAX_HANDLES: usize = 1 << 20;
pub const MAX_BLOCKS: u32 = 65535;
pub const MAX_ARGS_BYTES: usize = 16 << 20;
pub const MAX_BINARY_BYTES: u64 = 1 << 30;
pub const MAX_NAME_BYTES: usize = 4096;
/// The most blocks that run at once.
pub const MAX_CORES: u32 = 1024;
/// A stream takes at least this many unfinished tasks before a further one waits.
pub const STREAM_DEPTH: usize = 4096;
pub const MAX_MODEL_TASKS: usize = 1 << 22;
/// The activations of a model's stream that may wait for it to stop.
pub const MAX_PENDING_STARTS: usize = 1 << 16;
pub const MAX_PROFILE_RECORDS: usize = 1 << 20;

pub struct Settings {
    /// The machine's number for each device that this process sees.
    pub devices: Vec<u32>,
    /// The blocks of a kernel that run at once.
    pub cores: u32,
    /// 0: the engine's default.
    pub memory_bytes: usize,
    /// 0: no limit. The program may change it.
    pub kernel_timeout_ms: AtomicU64,
    /// For an event or a notify that nothing has recorded yet. 0: no limit.
    pub wait_timeout_ms: u64,
    /// For every wait for an event, if the program has set it. `u64::MAX` until then.
    pub event_timeout_ms: AtomicU64,
    pub soc: CString,
}

fn number(name: &str, default: u64, range: RangeInclusive<u64>) -> Result<u64> {
    let Some(text) = env::var_os(name).filter(|text| !text.is_empty()) else { return Ok(default) };
    let value = text.to_str().and_then(|text| text.parse().ok());
    let (least, most) = (range.start(), range.end());
    value.filter(|value| range.contains(value)).ok_or_else(|| {
        error!(PARAM_INVALID, "{name} is {text:?}; it must be a number from {least} to {most}")
    })
}

/// Those of `count` devices that `ASCEND_RT_VISIBLE_DEVICES` names. As in CANN, the list ends before
/// the first word that is no device, and must ascend.
fn visible_devices(count: u32) -> Result<Vec<u32>> {
    const NAME: &str = "ASCEND_RT_VISIBLE_DEVICES";
    let Some(text) = env::var_os(NAME) else { return Ok((0..count).collect()) };
    let words = text.to_string_lossy();
    let numbers = words.split(',').take_while(|word| word.bytes().all(|it| it.is_ascii_digit()));
    let ids: Vec<u32> = numbers.map_while(|it| it.parse().ok().filter(|&id| id < count)).collect();
    ensure!(
        !ids.is_empty() && ids.is_sorted_by(|a, b| a < b),
        NO_DEVICE,
        "{NAME} is {text:?}; it must list devices below {count} in ascending order"
    );
    Ok(ids)
}

fn read() -> Result<Settings> {
    let cpus = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_CORES as usize);
    let soc = env::var("DISTWORKER_CPU_SOC").ok().filter(|name| !name.is_empty());
    let soc = soc.unwrap_or_else(|| "Ascend910B1".into());
    ensure!(soc.len() < 50, PARAM_INVALID, "DISTWORKER_CPU_SOC is longer than 49 bytes");
    let forever = 0..=u32::MAX.into();
    Ok(Settings {
        devices: visible_devices(
            number("DISTWORKER_CPU_DEVICES", 8, 1..=MAX_DEVICES as u64)? as u32
        )?,
        cores: number("DISTWORKER_CPU_CORES", cpus as u64, 1..=MAX_CORES.into())? as u32,
        memory_bytes: number("DISTWORKER_CPU_MEMORY_BYTES", 0, 1 << 20..=1 << 44)? as usize,
        kernel_timeout_ms: number("DISTWORKER_CPU_KERNEL_TIMEOUT_MS", 60_000, forever.clone())?
            .into(),
        event_timeout_ms: u64::MAX.into(),
        wait_timeout_ms: number("DISTWORKER_CPU_WAIT_TIMEOUT_MS", 600_000, forever)?,
        soc: CString::new(soc).unwrap_or_default(),
    })
}

#[inline]
pub fn settings() -> Result<&'static Settings> {
    static SETTINGS: LazyLock<Result<Settings>> = LazyLock::new(read);
    SETTINGS.as_ref().map_err(Clone::clone)
}

/// Checks a device id.
pub fn device(id: impl Into<i64>) -> Result<u32> {
    let (id, count) = (id.into(), settings()?.devices.len());
    ensure!(
        (0..count as i64).contains(&id),
        INVALID_DEVICEID,
        "there is no device {id}: the count is {count} (DISTWORKER_CPU_DEVICES, \
         ASCEND_RT_VISIBLE_DEVICES)"
    );
    Ok(id as u32)
}
