//! The settings of a communicator and of the process: `HcclCommConfig`, the environment, and
//! `HcclSetConfig`.

use std::env;
use std::sync::OnceLock;
use std::sync::atomic::AtomicI32;
use std::sync::atomic::Ordering::Relaxed;

use crate::result::{In, Out, Result, ensure, failure, guard};

pub const NAME_BYTES: usize = 128;

/// HCCL's defaults, in seconds.
const CONNECT_TIMEOUT: u64 = 120;
const EXEC_TIMEOUT: u64 = 1836;

/// `HCCL_DETERMINISTIC`, the only `HcclConfig`.
const DETERMINISTIC: u32 = 0;

/// For HCCL, 0 seconds means no limit.
fn to_ms(seconds: f64) -> u64 {
    if seconds == 0.0 { u64::MAX } else { (seconds * 1000.0).ceil() as u64 }
}

/// The variable `name`, which is in seconds. Gives 0, the engine's default, if only the engine's own
/// variable is set.
fn timeout_ms(name: &str, default: u64) -> Result<u64> {
    let text = env::var(name).unwrap_or_default();
    match text.trim().parse() {
        Ok(seconds @ 0.0..) => Ok(to_ms(seconds)),
        _ if !text.is_empty() => {
            Err(failure!(PARA, "{name} is {text:?}, which is no number of seconds"))
        }
        _ if env::var_os("DISTWORKER_COLLECTIVE_TIMEOUT_MS").is_some() => Ok(0),
        _ => Ok(default * 1000),
    }
}

pub fn connect_timeout_ms() -> Result<u64> {
    timeout_ms("HCCL_CONNECT_TIMEOUT", CONNECT_TIMEOUT)
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// An `HcclCommConfig` of any version. It begins with its size, in 8 bytes, and a magic number.
pub type RawConfig = In<[u32; 3]>;

/// What is used of one.
#[derive(Default)]
pub struct Config {
    /// Empty unless it is given.
    pub name: Vec<u8>,
    exec_seconds: Option<u32>,
}

impl Config {
    pub fn read(config: &RawConfig) -> Result<Self> {
        const NAME_AT: usize = 32;
        const TIMEOUT_AT: usize = 316;
        let [size, _, magic] = config.read("config")?;
        ensure!(magic == 0xF0F0_F0F0, PARA, "`config` has not been through HcclCommConfigInit");
        let bytes = config.bytes().read_all((size as usize).min(TIMEOUT_AT + 4), "config")?;
        let name = bytes.get(NAME_AT..NAME_AT + NAME_BYTES - 1).map(until_nul).unwrap_or_default();
        let seconds = bytes.get(TIMEOUT_AT..).and_then(<[u8]>::first_chunk).copied();
        let exec_seconds = seconds.and_then(|it| i32::from_ne_bytes(it).try_into().ok());
        Ok(Self { name: name.into(), exec_seconds })
    }

    /// Gives it the name `default` unless it has one.
    pub fn or_named(self, default: &[u8]) -> Self {
        let default = &default[..default.len().min(NAME_BYTES - 1)];
        if self.name.is_empty() { Self { name: default.into(), ..self } } else { self }
    }

    pub fn exec_timeout_ms(&self) -> Result<u64> {
        let given = self.exec_seconds.map(|seconds| to_ms(seconds.into()));
        given.map_or_else(|| timeout_ms("HCCL_EXEC_TIMEOUT", EXEC_TIMEOUT), Ok)
    }
}

/// The level of determinism that has been asked for. Every reduction meets the strictest, so the level
/// is kept only to be given back.
fn determinism(config: u32) -> Result<&'static AtomicI32> {
    static LEVEL: OnceLock<AtomicI32> = OnceLock::new();
    ensure!(config == DETERMINISTIC, PARA, "{config} is no HcclConfig");
    Ok(LEVEL.get_or_init(|| {
        let text = env::var("HCCL_DETERMINISTIC").unwrap_or_default().to_lowercase();
        let level = ["false", "true", "strict"].iter().position(|&name| name == text);
        AtomicI32::new(level.unwrap_or(0) as i32)
    }))
}

/// `value` is a union of one `int32_t`, which is passed as that.
#[unsafe(no_mangle)]
pub extern "C" fn HcclSetConfig(config: u32, value: i32) -> i32 {
    guard(c"HcclSetConfig", || {
        let level = determinism(config)?;
        ensure!((0..=2).contains(&value), PARA, "the value is {value}; it must be 0, 1 or 2");
        level.store(value, Relaxed);
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGetConfig(config: u32, out: Out<i32>) -> i32 {
    guard(c"HcclGetConfig", || out.set_with(|| Ok(determinism(config)?.load(Relaxed))))
}

/// The number of fields of a config that are accepted. The last is `hcclExecTimeOut`, number 8.
#[unsafe(no_mangle)]
pub extern "C" fn HcclGetCommConfigCapability() -> u32 {
    9
}
