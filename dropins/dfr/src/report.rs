//! Messages. This ABI cannot return an error, so it prints, and misuse ends the process.

use std::fmt::Arguments;

/// One line on standard error. It takes no lock, so it works in a forked child.
#[cold]
pub(crate) fn warn(text: Arguments<'_>) {
    let line = format!("distworker dfr: {text}\n");
    // SAFETY: `line` has that many bytes.
    unsafe { libc::write(libc::STDERR_FILENO, line.as_ptr().cast(), line.len()) };
}

/// One line on standard output, in its place among the host's own.
pub(crate) fn print(text: Arguments<'_>) {
    unsafe extern "C" {
        static mut stdout: *mut libc::FILE;
    }
    let line = format!("{text}\n");
    // SAFETY: `line` has that many bytes, and the C library locks the stream.
    unsafe {
        libc::fwrite(line.as_ptr().cast(), 1, line.len(), stdout);
        libc::fflush(stdout);
    }
}

/// Prints the cause and aborts.
macro_rules! fatal {
    ($($text:tt)+) => {{
        $crate::report::warn(format_args!($($text)+));
        std::process::abort()
    }};
}
pub(crate) use fatal;

/// Prints the cause and aborts, unless the condition holds.
macro_rules! require {
    ($holds:expr, $($text:tt)+) => {
        if !$holds {
            $crate::report::fatal!($($text)+)
        }
    };
}
pub(crate) use require;
