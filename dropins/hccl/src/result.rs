//! `HcclResult`, and what every entry point shares: pointers in, codes out, and no panic across.

use std::ffi::{CStr, CString, c_char};
use std::panic::{self, AssertUnwindSafe};

use sys::DistStatus::{self, *};

use crate::imports::{dist_cpu_last_error, dist_cpu_report};

pub const PARA: i32 = 1;
pub const PTR: i32 = 2;
pub const MEMORY: i32 = 3;
pub const INTERNAL: i32 = 4;
pub const NOT_SUPPORT: i32 = 5;
pub const SYSCALL: i32 = 8;
pub const TIMEOUT: i32 = 9;
pub const OPEN_FILE_FAILURE: i32 = 10;
pub const RUNTIME: i32 = 15;
pub const REMOTE: i32 = 21;
pub const SUSPENDING: i32 = 22;

#[derive(Clone)]
pub struct Failure {
    pub code: i32,
    pub reason: String,
}

pub type Result<T> = std::result::Result<T, Failure>;

macro_rules! failure {
    ($code:ident, $($text:tt)+) => {
        $crate::result::Failure { code: $crate::result::$code, reason: format!($($text)+) }
    };
}
pub(crate) use failure;

macro_rules! ensure {
    ($holds:expr, $code:ident, $($text:tt)+) => {
        if !$holds {
            return Err($crate::result::failure!($code, $($text)+));
        }
    };
}
pub(crate) use ensure;

impl Failure {
    pub fn c_reason(&self) -> CString {
        CString::new(self.reason.replace('\0', " ")).unwrap_or_default()
    }
}

/// The outcome of a call of the engine.
pub fn of_engine(status: DistStatus) -> Result<()> {
    let code = match status {
        DIST_OK => return Ok(()),
        DIST_INVALID_ARGUMENT => PARA,
        DIST_OUT_OF_MEMORY => MEMORY,
        DIST_WORKER_DIED | DIST_CANCELLED => REMOTE,
        DIST_UNSUPPORTED => NOT_SUPPORT,
        DIST_TIMEOUT => TIMEOUT,
        DIST_SYSTEM_ERROR => SYSCALL,
        _ => INTERNAL,
    };
    Err(Failure { code, reason: sys::last_error() })
}

/// The outcome of a call of the device, whose failure is to be `code`.
pub fn of_device(outcome: i32, code: i32) -> Result<()> {
    if outcome == 0 {
        return Ok(());
    }
    // SAFETY: the text is never null, and stays until this thread's next failure.
    let reason = unsafe { CStr::from_ptr(dist_cpu_last_error()) }.to_string_lossy().into();
    Err(Failure { code, reason })
}

/// Runs the body of the entry point `call`. The device logs its failure.
pub fn guard(call: &CStr, body: impl FnOnce() -> Result<()>) -> i32 {
    let outcome = panic::catch_unwind(AssertUnwindSafe(body));
    match outcome.unwrap_or_else(|_| Err(failure!(INTERNAL, "a defect in libhccl.so"))) {
        Ok(()) => 0,
        // SAFETY: both are C strings.
        Err(why) => unsafe { dist_cpu_report(call.as_ptr(), why.code, why.c_reason().as_ptr()) },
    }
}

/// The name of a function, as a C string.
macro_rules! c_name {
    ($name:ident) => {
        const { std::ffi::CStr::from_bytes_with_nul(concat!(stringify!($name), "\0").as_bytes()) }
            .unwrap_or_default()
    };
}
pub(crate) use c_name;

/// A `const T *`. Only a C caller can make one, and it vouches that the pointer is null or live.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> In<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn read(&self, name: &str) -> Result<T> {
        self.read_all(1, name).map(|mut one| one.remove(0))
    }

    /// The elements of an array that the caller says has `count`.
    pub fn read_all(&self, count: usize, name: &str) -> Result<Vec<T>> {
        ensure!(count == 0 || !self.is_null(), PTR, "`{name}` is null");
        // SAFETY: the caller vouched for it.
        Ok((0..count).map(|at| unsafe { self.0.add(at).read_unaligned() }).collect())
    }

    /// For a struct whose first words give its size.
    pub fn bytes(&self) -> In<u8> {
        In(self.0.cast())
    }
}

impl In<c_char> {
    pub fn text(&self, name: &str) -> Result<&CStr> {
        ensure!(!self.is_null(), PTR, "`{name}` is null");
        // SAFETY: the caller vouched for it, for the length of the call.
        Ok(unsafe { CStr::from_ptr(self.0) })
    }
}

/// A `T *` for a result, with the same promise.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    /// Stores what `make` gives, having checked first that there is a place for it.
    pub fn set_with(&self, make: impl FnOnce() -> Result<T>) -> Result<()> {
        ensure!(!self.0.is_null(), PTR, "the place for the result is null");
        // SAFETY: the caller vouched for it.
        make().map(|value| unsafe { self.0.write_unaligned(value) })
    }
}

/// `text`, followed by zeros.
pub fn padded<const N: usize>(text: &[u8]) -> [u8; N] {
    std::array::from_fn(|at| text.get(at).copied().unwrap_or(0))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGetErrorString(code: i32) -> *const c_char {
    let text = match code {
        0 => c"success",
        PARA => c"a bad argument, or ranks that disagree",
        PTR => c"a null pointer",
        MEMORY | 24 => c"out of memory",
        INTERNAL => c"an internal error",
        NOT_SUPPORT => c"not supported",
        6 => c"not found",
        7 => c"a resource is unavailable",
        SYSCALL => c"a system call failed",
        TIMEOUT => c"a rank did not come in time",
        OPEN_FILE_FAILURE => c"a file cannot be opened",
        11..=14 | 19 => c"a network failure",
        RUNTIME => c"the runtime refused",
        16..=18 => c"a failure of the driver or its tools",
        20 => c"try again",
        REMOTE => c"another rank has died, left or been stopped",
        SUSPENDING => c"the communicator is suspended",
        23 => c"a retry has failed",
        _ => c"an unknown result",
    };
    text.as_ptr()
}
