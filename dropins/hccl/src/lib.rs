//! Ascend's `libhccl.so` on the CPU device. A communicator is one of `libdistworker.so`, and each
//! collective is a task of a stream of `libruntime.so`. `include/ascend/hccl` is the manual.
//!
//! Each module imports only from those after it in this table.
//!
//! | layer | modules |
//! |---|---|
//! | entry points | `collectives`, `init`, `group`, `unsupported` |
//! | objects | `task`, `communicator`, `link` |
//! | utilities | `rank_table`, `config`, `result`, `imports` |

#![allow(non_snake_case, reason = "the names are the vendor's")]

mod collectives;
mod communicator;
mod config;
mod group;
mod imports;
mod init;
mod link;
mod rank_table;
mod result;
mod task;
mod unsupported;
