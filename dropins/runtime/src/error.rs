//! Errors, and the log that gives their reasons.

use std::fmt::Display;
use std::fs::OpenOptions;
use std::io::{self, Write};
use std::sync::Arc;

pub type Result<T> = std::result::Result<T, Error>;

/// The vendor's code, and the cause in words.
#[derive(Clone, Debug)]
pub struct Error {
    pub code: i32,
    pub reason: Arc<str>,
}

macro_rules! error {
    ($code:ident, $($text:tt)+) => {
        $crate::error::Error { code: cann::code::$code, reason: format!($($text)+).into() }
    };
}
pub(crate) use error;

macro_rules! ensure {
    ($holds:expr, $code:ident, $($text:tt)+) => {
        if !$holds {
            return Err($crate::error::error!($code, $($text)+));
        }
    };
}
pub(crate) use ensure;

impl Error {
    pub fn log(&self, place: impl Display) {
        let name = cann::code::name_of(self.code).unwrap_or(c"code").to_string_lossy();
        log(format_args!("{place}: {} ({name} {})", self.reason, self.code));
    }
}

/// Writes a line where the environment asks for it, and otherwise nowhere.
pub fn log(text: impl Display) {
    let line = format!("[distworker cpu {}] {text}\n", std::process::id());
    let to_stdout = std::env::var_os("ASCEND_SLOG_PRINT_TO_STDOUT").is_some_and(|on| on == "1");
    // A log that cannot be written must not become a second failure.
    let _ = match std::env::var_os("DISTWORKER_CPU_LOG").filter(|place| !place.is_empty()) {
        Some(place) if place == "stderr" => io::stderr().write_all(line.as_bytes()),
        Some(path) => (OpenOptions::new().create(true).append(true).open(path))
            .and_then(|mut file| file.write_all(line.as_bytes())),
        None if to_stdout => io::stdout().write_all(line.as_bytes()),
        None => Ok(()),
    };
}
