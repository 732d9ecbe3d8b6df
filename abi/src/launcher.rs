//! What the environment says about an MPI job, before MPI has started. The library and `libhccl.so`
//! must agree on it, although it is not in the header.

use std::os::unix::fs::MetadataExt;
use std::{env, fs};

/// Whether `mpirun`, `mpiexec` or `srun` with PMI has started this process.
pub fn is_launched() -> bool {
    ["OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK", "PMI_PORT"].into_iter().any(is_set)
}

/// Whether that was Hydra, the `mpiexec` of MPICH and its descendants.
pub fn is_hydra() -> bool {
    is_set("MPI_LOCALNRANKS") && !is_set("OMPI_COMM_WORLD_SIZE") && !is_set("PMIX_RANK")
}

fn is_set(name: &str) -> bool {
    env::var_os(name).is_some()
}

/// This process's rank in `MPI_COMM_WORLD`, if the launcher says.
pub fn rank() -> Option<u32> {
    ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK", "PMI_ID"].into_iter().find_map(number)
}

fn number(name: &str) -> Option<u32> {
    env::var(name).ok()?.parse().ok()
}

/// How many processes the launcher has started, if it says.
pub fn processes() -> Option<u32> {
    ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"].into_iter().find_map(number)
}

/// Whether it says that some of them are on another machine.
pub fn spans_machines() -> bool {
    match ["OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"].into_iter().find_map(number) {
        Some(here) => processes().is_some_and(|all| here < all),
        None => number("SLURM_STEP_NUM_NODES").is_some_and(|machines| machines > 1),
    }
}

/// The same text in all processes that can meet at an abstract socket, and in no others.
pub fn machine() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let network = fs::metadata("/proc/thread-self/ns/net").map_or(0, |space| space.ino());
    format!("{}/{network}", boot.trim())
}
