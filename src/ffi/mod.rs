//! The C API: check, convert, call. The comments on these items become `distworker.h`.

#![allow(clippy::missing_safety_doc, reason = "the header states the contract once")]

mod boundary;
mod call;
mod callable;
mod chip;
mod collective;
mod device;
mod graph;
mod inspect;
mod library;
mod memory;
mod tasks;
mod types;
mod worker;
