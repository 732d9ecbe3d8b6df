//! How to make a worker.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use crate::chip::Platform;
use crate::error::ensure;
use crate::limits::{MAX_ARENA_BYTES, MAX_HOSTS, MAX_WINDOW, MAX_WORKERS};
use crate::memory::Results;
use crate::{PtoFiles, Result};

const STACK_BYTES: std::ops::RangeInclusive<usize> = 64 << 10..=1 << 36;

/// How to make a worker. `None` means what suits the machine, or never.
#[derive(Clone, Debug)]
pub struct Config {
    /// 2: this process is one chip. 3: one host, with a process per chip. 4 to 6: many hosts, each
    /// as at level 3.
    pub level: i32,
    /// The most thread tasks that run at once, a helping caller's included.
    pub num_threads: Option<u32>,
    /// The number of sub-worker processes.
    pub num_sub_workers: u32,
    /// One device per chip.
    pub device_ids: Vec<i32>,
    /// What a chip is.
    pub platform: String,
    /// The size of the arena.
    pub arena_bytes: Option<usize>,
    /// The size of the pool for copies of other memory.
    pub staging_bytes: Option<usize>,
    /// The memory for the results of tasks.
    pub result_bytes: Option<usize>,
    /// Whether a caller runs tasks in an untimed wait and at a full window.
    pub helping: bool,
    /// Whether children come from a fresh program and not from a fork of this one.
    pub spawn: bool,
    /// Whether a child's task fails if it writes what it did not declare.
    pub check_writes: bool,
    /// The most unfinished tasks before `submit` helps or waits.
    pub window: u32,
    /// How long a child may take to start.
    pub init_timeout: Duration,
    /// How long work may go on at the end, and how long a child may stay stopped.
    pub grace: Duration,
    /// If tasks are unfinished and none ends for this long, a dump is logged.
    pub stall: Option<Duration>,
    /// A child is replaced after this many tasks.
    pub max_tasks_per_child: Option<u64>,
    /// The stack of each thread that runs tasks.
    pub thread_stack_bytes: usize,
    /// The `distworker-child` program.
    pub child_program: Option<PathBuf>,
    /// Its first arguments, if it is a program that calls `dist_child_main`.
    pub child_arguments: Vec<OsString>,
    /// The PTO runtime of the chips. Default: `host_build_graph`.
    pub runtime: Option<String>,
    /// The root of a built PTO install. Default: `DISTWORKER_PTO_ROOT` in the environment.
    pub pto_root: Option<PathBuf>,
    /// A PTO host runtime to use in place of the platform's.
    pub pto_files: Option<PtoFiles>,
    /// From level 4 on, the number of hosts. Default: the ranks of MPI, if a launcher has started
    /// this process, and otherwise 1.
    pub num_hosts: Option<u32>,
    /// The hosts of each level 4 worker within one of level 5 or 6.
    pub pod_size: Option<u32>,
    /// The pods of each level 5 worker within one of level 6.
    pub supernode_size: Option<u32>,
    /// The hosts are the ranks of this communicator, as `MPI_Comm_c2f` gives it; 0 is the world.
    pub mpi_comm: Option<i32>,
    /// How long a rank may be silent.
    pub host_timeout: Duration,
    /// The most memory that each rank gives to copies of the caller's buffers.
    pub copy_bytes: Option<usize>,
    /// Whether `init` ends the process in place of giving [`ErrorKind::Served`](crate::ErrorKind).
    pub exit_when_served: bool,
    /// The library has made the worker for itself, so the environment does not have it traced.
    pub(crate) is_internal: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            level: 3,
            num_threads: None,
            num_sub_workers: 0,
            device_ids: Vec::new(),
            platform: "cpu".into(),
            arena_bytes: None,
            staging_bytes: None,
            result_bytes: None,
            helping: true,
            spawn: false,
            check_writes: false,
            window: 16384,
            init_timeout: Duration::from_secs(60),
            grace: Duration::from_secs(2),
            stall: None,
            max_tasks_per_child: None,
            thread_stack_bytes: 8 << 20,
            child_program: None,
            child_arguments: Vec::new(),
            runtime: None,
            pto_root: None,
            pto_files: None,
            num_hosts: None,
            pod_size: None,
            supernode_size: None,
            mpi_comm: None,
            host_timeout: Duration::from_secs(30),
            copy_bytes: None,
            exit_when_served: false,
            is_internal: false,
        }
    }
}

fn check_range(name: &str, value: Option<usize>, least: usize, most: usize) -> Result<()> {
    let Some(value) = value else { return Ok(()) };
    ensure!(value >= least, "`{name}` is {value}; it must be at least {least}");
    ensure!(value <= most, "`{name}` is {value}; the limit is {most}");
    Ok(())
}

impl Config {
    /// Whether children check the writes of tasks, which the environment may ask for too.
    pub(crate) fn checks_writes(&self) -> bool {
        let asked = std::env::var_os("DISTWORKER_CHECK_WRITES");
        self.check_writes || asked.is_some_and(|value| !value.is_empty() && value != "0")
    }

    /// For a worker of the library's own, which has only threads.
    pub(crate) fn internal(threads: u32) -> Self {
        Self {
            num_threads: Some(threads),
            arena_bytes: Some(1),
            result_bytes: Some(1),
            is_internal: true,
            ..Self::default()
        }
    }

    pub(crate) fn chip_platform(&self) -> Platform<'_> {
        Platform {
            name: &self.platform,
            runtime: self.runtime.as_deref(),
            pto_root: self.pto_root.as_deref(),
            pto_files: self.pto_files.as_ref(),
            num_devices: self.device_ids.len(),
            num_threads: self.num_threads,
            start_engine: super::start_kernel_engine,
        }
    }

    /// `arena_bytes` and `result_bytes`, where a region has `default` bytes.
    pub(crate) fn memory_bytes(&self, default: impl Fn() -> usize) -> (usize, usize) {
        let arena = self.arena_bytes.unwrap_or_else(&default);
        let results = self.result_bytes.unwrap_or_else(|| Results::default_bytes(default()));
        // Spawned children get both as one file, and the default may be the limit on its size.
        let must_shrink = self.spawn && self.arena_bytes.is_none() && crate::os::is_cramped();
        let given_up = if must_shrink { Results::region_bytes(results) } else { 0 };
        (arena.saturating_sub(given_up).max(arena / 4), results)
    }

    /// The number of threads of a host.
    pub(crate) fn threads(&self) -> usize {
        let all = || crate::os::cpus().min(MAX_WORKERS as usize);
        self.num_threads.map_or_else(all, |count| count as usize)
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { level, device_ids, .. } = self;
        ensure!((2..=6).contains(level), "`level` is {level}; it must be from 2 to 6");
        ensure!(
            *level >= 4 || self.num_hosts.is_none_or(|count| count == 1) && self.mpi_comm.is_none(),
            "a level {level} worker has one host; more hosts, or MPI, need level 4"
        );
        for (name, count) in [
            ("num_hosts", self.num_hosts),
            ("pod_size", self.pod_size),
            ("supernode_size", self.supernode_size),
        ] {
            check_range(name, count.map(|count| count as usize), 1, MAX_HOSTS as usize)?;
        }
        check_range("copy_bytes", self.copy_bytes, 1 << 16, usize::MAX)?;
        self.chip_platform().check()?;
        let workers = MAX_WORKERS as usize;
        check_range("num_threads", self.num_threads.map(|count| count as usize), 1, workers)?;
        check_range("num_sub_workers", Some(self.num_sub_workers as usize), 0, workers)?;
        check_range("num_devices", Some(device_ids.len()), 0, workers)?;
        check_range("arena_bytes", self.arena_bytes, 1, MAX_ARENA_BYTES)?;
        check_range("staging_bytes", self.staging_bytes, 1, MAX_ARENA_BYTES)?;
        check_range("result_bytes", self.result_bytes, 1, MAX_ARENA_BYTES)?;
        check_range("window", Some(self.window as usize), 1, MAX_WINDOW as usize)?;
        check_range(
            "thread_stack_bytes",
            Some(self.thread_stack_bytes),
            *STACK_BYTES.start(),
            *STACK_BYTES.end(),
        )?;
        ensure!(self.max_tasks_per_child != Some(0), "`max_tasks_per_child` must be at least 1");
        ensure!(
            *level >= 3 || device_ids.len() <= 1,
            "a level 2 worker is one chip, but `num_devices` is {}",
            device_ids.len()
        );
        for (index, id) in device_ids.iter().enumerate() {
            ensure!(*id >= 0, "`device_ids[{index}]` is {id}; a device id is not negative");
            ensure!(!device_ids[..index].contains(id), "`device_ids` has device {id} twice");
        }
        Ok(())
    }
}
