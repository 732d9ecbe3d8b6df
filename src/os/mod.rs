//! What the library takes from the operating system, in ways that leave the host undisturbed:
//! descriptors, threads, shared memory and facts about the machine. It imports no other part.

mod code;
mod descriptor;
mod headroom;
pub(crate) mod library;
#[cfg(not(loom))]
mod load;
mod machine;
mod region;
pub(crate) mod status;
#[cfg(all(test, not(loom)))]
mod tests;
mod thread;

pub(crate) use code::LoadedCode;
pub(crate) use descriptor::{
    Descriptor, fork_generation, fork_keeping, watch_forks, without_forks,
};
pub(crate) use machine::{
    cpus, current_cpu, default_region_bytes, host_name, is_cramped, leave_cpu, page_bytes,
    pin_to_cpus,
};
pub(crate) use region::{Region, is_mapped, prefer_huge_pages};
pub(crate) use thread::{foreign_threads, spawn_thread, with_signals_blocked};
