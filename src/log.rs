//! The macros of the `log` crate, made safe to call anywhere. A logger is user code, and a panic that
//! unwound through the engine would leave tasks that never end.

pub(crate) use ::log::{Level, LevelFilter, log_enabled, set_max_level};

macro_rules! contained {
    ($level:expr, $($text:tt)+) => {{
        $crate::error::contain_panic(|| ::log::log!($level, $($text)+));
    }};
}

macro_rules! at_error {
    ($($text:tt)+) => { $crate::log::log!(::log::Level::Error, $($text)+) };
}

macro_rules! at_warn {
    ($($text:tt)+) => { $crate::log::log!(::log::Level::Warn, $($text)+) };
}

macro_rules! at_info {
    ($($text:tt)+) => { $crate::log::log!(::log::Level::Info, $($text)+) };
}

macro_rules! at_debug {
    ($($text:tt)+) => { $crate::log::log!(::log::Level::Debug, $($text)+) };
}

pub(crate) use {
    at_debug as debug, at_error as error, at_info as info, at_warn as warn, contained as log,
};
