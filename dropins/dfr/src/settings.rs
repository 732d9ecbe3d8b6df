//! The environment. A value that makes no sense gets a message and the default.

use std::env;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use sys::limits::MAX_WORKERS;

use crate::openmp::OpenMp;
use crate::report::warn;

/// What is read each time the threads start.
#[derive(Clone, Copy)]
pub(crate) struct Settings {
    /// The CPUs that this process may use.
    pub(crate) cpus: u32,
    pub(crate) task_threads: Option<u32>,
    pub(crate) openmp_threads: Option<u32>,
    /// Whether the user has said how idle OpenMP threads wait.
    pub(crate) has_wait_policy: bool,
}

/// An empty variable counts as unset.
fn variable(name: &str) -> Option<String> {
    let value = env::var_os(name)?.to_string_lossy().trim().to_owned();
    (!value.is_empty()).then_some(value)
}

fn count(name: &str, number: fn(&str) -> &str) -> Option<u32> {
    let value = variable(name)?;
    let count = number(&value).trim().parse().ok().filter(|n| (1..=MAX_WORKERS).contains(n));
    if count.is_none() {
        warn(format_args!(
            "{name} is {value:?}, not a number from 1 to {MAX_WORKERS}; using the default"
        ));
    }
    count
}

fn switch(name: &str) -> bool {
    let Some(value) = variable(name) else { return false };
    let is = |words: &[&str]| words.iter().any(|word| value.to_lowercase().starts_with(word));
    let is_on = is(&["1", "on", "true"]);
    if !is_on && !is(&["0", "off", "false"]) {
        warn(format_args!("{name} is {value:?}, neither on nor off; using the default, off"));
    }
    is_on
}

impl Settings {
    pub(crate) fn read() -> Self {
        if variable("HPX_CONFIG_FILE").is_some() {
            warn(format_args!("HPX_CONFIG_FILE is ignored, as HPX is not in use"));
        }
        // The value is only validated. It has no effect, as a context is always sent with the first
        // task that has it.
        switch("DFR_LAZY_KEY_TRANSFER");
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            cpus: cpus.min(MAX_WORKERS as usize) as u32,
            task_threads: count("DFR_NUM_THREADS", |value| value),
            // The rest of the list is for nested regions.
            openmp_threads: count("OMP_NUM_THREADS", |list| list.split(',').next().unwrap_or(list)),
            has_wait_policy: variable("OMP_WAIT_POLICY").or(variable("KMP_BLOCKTIME")).is_some(),
        }
    }

    pub(crate) fn threads(&self) -> u32 {
        self.task_threads.unwrap_or(self.cpus)
    }

    /// Sets the team of this thread, as one of `threads` that all may be busy.
    pub(crate) fn give_fixed_share(&self, openmp: &OpenMp) {
        self.set_team(openmp, (self.cpus / self.threads()).max(1));
    }

    /// Sets the size and the spin time of this thread's team, unless the user has set them.
    pub(crate) fn set_team(&self, openmp: &OpenMp, cores: u32) {
        if self.openmp_threads.is_none() {
            openmp.set_team_size(cores);
        }
        if !self.has_wait_policy {
            openmp.shorten_spinning();
        }
    }
}

/// The rank that `mpirun` or `srun` has given this process, if there are others to use.
#[cold]
pub(crate) fn launched_rank() -> Option<u32> {
    let names = ["OMPI_COMM_WORLD_RANK", "PMIX_RANK", "PMI_RANK"];
    let rank = names.into_iter().find_map(|it| variable(it)?.parse().ok())?;
    (sys::launcher::processes() != Some(1) && !switch("DISTWORKER_DFR_ALONE")).then_some(rank)
}

/// Whether each circuit call prints its time. Read once.
pub(crate) fn is_timed() -> bool {
    /// 0 until it has been read. Not a `Once`, which a fork could leave locked.
    static KNOWN: AtomicU8 = AtomicU8::new(0);
    if KNOWN.load(Relaxed) == 0 {
        KNOWN.store(1 + u8::from(switch("CONCRETELANG_TIMING_ENABLED")), Relaxed);
    }
    KNOWN.load(Relaxed) == 2
}
