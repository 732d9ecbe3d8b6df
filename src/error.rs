//! The one error type: a kind to act on and a sentence to show.

use std::{fmt, io, sync::Arc};

use crate::exception::Exception;

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A bad value, a call in the wrong order, or a limit passed.
    InvalidArgument,
    /// The arena, the staging pool or the address space has no room.
    OutOfMemory,
    /// A task reported a failure.
    TaskFailed,
    /// A child process died or could not start.
    WorkerDied,
    /// A task, or the start of a child, took too long.
    Timeout,
    /// A task was cancelled, or needed the output of one that failed.
    Cancelled,
    /// The operating system refused something.
    System,
    /// The request is valid but this build cannot serve it.
    Unsupported,
    /// A defect in the library.
    Internal,
    // Only the C API gives the rest.
    /// A wait ran out.
    #[doc(hidden)]
    NotReady,
    /// A device's runtime has refused a call, or reported a failure.
    #[doc(hidden)]
    Device,
    /// No failure: this process was one of the hosts of a worker on another rank, which has ended.
    #[doc(hidden)]
    Served,
    /// An outcome is too old to be known.
    #[doc(hidden)]
    Expired,
    /// The interrupt hook has ended a wait.
    #[doc(hidden)]
    Interrupted,
}

impl ErrorKind {
    /// By discriminant.
    pub(crate) const ALL: [Self; Self::Interrupted as usize + 1] = [
        Self::InvalidArgument,
        Self::OutOfMemory,
        Self::TaskFailed,
        Self::WorkerDied,
        Self::Timeout,
        Self::Cancelled,
        Self::System,
        Self::Unsupported,
        Self::Internal,
        Self::NotReady,
        Self::Device,
        Self::Served,
        Self::Expired,
        Self::Interrupted,
    ];
}

/// A failure and its cause in words. Cheap to clone.
#[derive(Clone, Debug)]
pub struct Error(Arc<(ErrorKind, String, Option<Detail>)>);

/// What a front end can ask of an error, besides its text.
#[derive(Clone, Debug)]
enum Detail {
    Device(DeviceFault),
    Exception(Arc<Exception>),
}

/// The code that a device's runtime has given, and the call that gave it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DeviceFault {
    pub(crate) code: u32,
    pub(crate) call: &'static std::ffi::CStr,
}

impl Error {
    /// An error of `kind` that reads `message`.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self(Arc::new((kind, message.into(), None)))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.0
    }

    /// The cause in words.
    pub fn message(&self) -> &str {
        &self.0.1
    }

    /// The same error, with `context` and a colon before its text.
    pub(crate) fn within(&self, context: impl fmt::Display) -> Self {
        Self(Arc::new((self.kind(), format!("{context}: {self}"), self.0.2.clone())))
    }

    pub(crate) fn of_device(fault: DeviceFault, message: String) -> Self {
        Self(Arc::new((ErrorKind::Device, message, Some(Detail::Device(fault)))))
    }

    pub(crate) fn device_fault(&self) -> Option<DeviceFault> {
        if let Some(Detail::Device(fault)) = self.0.2 { Some(fault) } else { None }
    }

    /// The failure of a task, with what that has thrown.
    #[cold]
    pub(crate) fn thrown(kind: ErrorKind, message: String, what: Option<Arc<Exception>>) -> Self {
        Self(Arc::new((kind, message, what.map(Detail::Exception))))
    }

    pub(crate) fn exception(&self) -> Option<&Arc<Exception>> {
        if let Some(Detail::Exception(exception)) = &self.0.2 { Some(exception) } else { None }
    }

    #[cold]
    pub(crate) fn unread(path: &std::path::Path, cause: std::io::Error) -> Self {
        Self::system(format_args!("read {}", path.display()), cause)
    }

    /// A refused system call. Names the resource limit that usually stands behind the code.
    pub(crate) fn system(doing: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        let cause = cause.into();
        let (kind, hint) = match cause.raw_os_error() {
            Some(libc::EMFILE) => (ErrorKind::System, "; raise RLIMIT_NOFILE (ulimit -n)"),
            Some(libc::EAGAIN) => (
                ErrorKind::System,
                "; check RLIMIT_NPROC (ulimit -u), the cgroup's pids.max and RLIMIT_AS (ulimit -v)",
            ),
            Some(libc::ENOMEM) => {
                (ErrorKind::OutOfMemory, "; check RLIMIT_AS (ulimit -v) and the free memory")
            }
            Some(libc::EFBIG) => (ErrorKind::System, "; raise RLIMIT_FSIZE (ulimit -f)"),
            Some(libc::ENOSYS | libc::EPERM) => {
                (ErrorKind::System, "; a seccomp profile may forbid the call")
            }
            _ => (ErrorKind::System, ""),
        };
        Self::new(kind, format!("cannot {doing}: {cause}{hint}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.message())
    }
}

impl std::error::Error for Error {}

/// Builds an [`Error`] of the named kind from a format string.
macro_rules! error {
    ($kind:ident, $($text:tt)+) => {
        $crate::Error::new($crate::ErrorKind::$kind, format!($($text)+))
    };
}
pub(crate) use error;

/// Returns an `InvalidArgument` error unless the condition holds.
macro_rules! ensure {
    ($holds:expr, $($text:tt)+) => {
        if !$holds {
            std::hint::cold_path();
            return Err($crate::error::error!(InvalidArgument, $($text)+));
        }
    };
}
pub(crate) use ensure;

/// The loader's own words.
pub(crate) fn loader_text(cause: &libloading::Error) -> String {
    std::error::Error::source(cause).map_or_else(|| cause.to_string(), ToString::to_string)
}

/// The text of a caught panic.
pub(crate) fn panic_text(panic: &(dyn std::any::Any + Send)) -> &str {
    let owned = || panic.downcast_ref::<String>().map(String::as_str);
    panic.downcast_ref::<&str>().copied().or_else(owned).unwrap_or("a panic")
}

/// Runs user code that nothing may unwind from: a callback, a `Drop` or a logger. False if it has
/// panicked.
pub(crate) fn contain_panic(code: impl FnOnce()) -> bool {
    use std::panic::{AssertUnwindSafe, catch_unwind};
    let Err(panic) = catch_unwind(AssertUnwindSafe(code)) else { return true };
    // What was thrown may panic in turn when it is dropped.
    std::mem::forget(catch_unwind(AssertUnwindSafe(|| drop(panic))));
    false
}
