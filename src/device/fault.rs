//! The runtime's error codes: their names, and the classes that kernel tests sort them into.

use std::ffi::CStr;

use cann::code;

pub(crate) use crate::error::DeviceFault as Fault;

/// The `call` of a fault that our own check of the guards has found, and not the runtime.
pub(super) const GUARD_CHECK: &CStr = c"guard check";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Other = 1,
    Trap,
    CoreError,
    VectorError,
    Timeout,
    LostHeartbeat,
    Overrun,
}

/// The parts of the runtime that an internal code can name, from 1.
const MODULES: [&CStr; 23] = [
    c"RT_ERROR_DEVICE",
    c"RT_ERROR_DRV",
    c"RT_ERROR_STREAM",
    c"RT_ERROR_MODEL",
    c"RT_ERROR_EVENT",
    c"RT_ERROR_NOTIFY",
    c"RT_ERROR_CONTEXT",
    c"RT_ERROR_KERNEL",
    c"RT_ERROR_PROGRAM",
    c"RT_ERROR_MODULE",
    c"RT_ERROR_INSTANCE",
    c"RT_ERROR_API",
    c"RT_ERROR_DATADUMP",
    c"RT_ERROR_PROF",
    c"RT_ERROR_PCTRACE",
    c"RT_ERROR_TASK",
    c"RT_ERROR_COMMON",
    c"RT_ERROR_DEBUG",
    c"RT_ERROR_ENGINE",
    c"RT_ERROR_LABEL",
    c"RT_ERROR_TSFW",
    c"RT_ERROR_SUBSCRIBE",
    c"RT_ERROR_GROUP",
];

impl Fault {
    /// Simulators and old runtimes give these.
    fn is_internal(self) -> bool {
        self.code >> 24 == 7
    }

    pub(crate) fn decode(self) -> (&'static CStr, Class) {
        let class = match self.code as i32 {
            0 if self.call == GUARD_CHECK => return (c"OVERRUN", Class::Overrun),
            0x0715_0025 => return (c"RT_ERROR_TSFW_AICORE_TIMEOUT", Class::Timeout),
            0x0715_0026 => return (c"RT_ERROR_TSFW_AICORE_EXCEPTION", Class::CoreError),
            0x0715_0027 => return (c"RT_ERROR_TSFW_AICORE_TRAP_EXCEPTION", Class::Trap),
            0x0711_000B => return (c"RT_ERROR_LOST_HEARTBEAT", Class::LostHeartbeat),
            code::AICORE_TRAP_EXCEPTION => Class::Trap,
            code::AICORE_EXCEPTION => Class::CoreError,
            code::VECTOR_CORE_EXCEPTION => Class::VectorError,
            code::AICORE_TIMEOUT | code::STREAM_SYNC_TIMEOUT => Class::Timeout,
            code::LOST_HEARTBEAT => Class::LostHeartbeat,
            _ => Class::Other,
        };
        let name = match self.is_internal() {
            true => MODULES.get((self.code as usize >> 16 & 0xff).wrapping_sub(1)).copied(),
            false => code::name_of(self.code as i32),
        };
        (name.unwrap_or(c"UNKNOWN"), class)
    }
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let [call, name] = [self.call, self.decode().0].map(CStr::to_string_lossy);
        match self.is_internal() {
            true => write!(f, "{call} failed with {name} ({:#010x})", self.code),
            false => write!(f, "{call} failed with {name} ({})", self.code),
        }
    }
}
