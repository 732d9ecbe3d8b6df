//! The C API: check, convert, call. The comments on these items become `distworker.h`.

#![allow(clippy::missing_safety_doc, reason = "the header states the contract once")]

mod boundary;
mod prototypes;

// The header has the functions in this order, which the blank lines keep from rustfmt.
mod worker;

mod loops;
mod memory;
mod tasks;

mod call;
mod device_memory;
mod exceptions;
mod graph;
mod hosts;
mod inspect;
mod jobs;
mod library;
mod results;

mod collective;

mod callable;
mod chip;
mod device;
