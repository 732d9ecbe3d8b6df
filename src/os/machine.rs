//! How much of the machine this process may use.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use nix::sys::resource::{Resource, getrlimit};

use crate::error::{Error, Result, ensure};
use crate::limits::MAX_ARENA_BYTES;
use crate::os::Region;

/// The most CPUs that Linux can be built for.
const MAX_CPUS: usize = 8192;
type CpuMask = [u64; MAX_CPUS / 64];

/// The size of a page.
pub(crate) fn page_bytes() -> usize {
    // SAFETY: the call only reads a constant.
    unsafe { libc::sysconf(libc::_SC_PAGESIZE) as usize }
}

/// The calling thread's affinity.
fn affinity() -> Option<CpuMask> {
    let mut mask: CpuMask = [0; _];
    // SAFETY: `mask` is as large as the call is told.
    let status =
        unsafe { libc::sched_getaffinity(0, size_of_val(&mask), mask.as_mut_ptr().cast()) };
    (status == 0).then_some(mask)
}

/// False, with `errno` set, if it is refused.
fn set_affinity(mask: &CpuMask) -> bool {
    // SAFETY: `mask` is as large as the call is told.
    unsafe { libc::sched_setaffinity(0, size_of_val(mask), mask.as_ptr().cast()) == 0 }
}

/// The CPUs that the calling thread may use, by its affinity and its control group's quota.
pub(crate) fn cpus() -> usize {
    let allowed = match affinity() {
        Some(mask) => mask.iter().map(|word| u64::from(word.count_ones())).sum(),
        // SAFETY: the call only reads a number.
        None => unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN).max(1) as u64 },
    };
    allowed.min(Quota::get().cpus).max(1) as usize
}

/// The CPU that the calling thread is on, or `u32::MAX` if that is not known.
#[inline]
pub(crate) fn current_cpu() -> u32 {
    // SAFETY: the call has no arguments, and only reads a number.
    unsafe { libc::sched_getcpu() as u32 }
}

/// Moves the calling thread off `cpu`, if it may use another, and leaves its affinity as it was. It
/// does nothing under a seccomp filter, which might answer the call by killing the process.
pub(crate) fn leave_cpu(cpu: u32) {
    // SAFETY: the call only reads a number.
    let is_filtered =
        unsafe { libc::prctl(libc::PR_GET_SECCOMP, 0usize, 0usize, 0usize, 0usize) } != 0;
    let Some(allowed) = (!is_filtered).then(affinity).flatten() else { return };
    let mut others = allowed;
    let Some(word) = others.get_mut(cpu as usize / 64) else { return };
    *word &= !(1 << (cpu % 64));
    if set_affinity(&others) {
        set_affinity(&allowed);
    }
}

/// Confines the calling thread to `cpus`. An empty list changes nothing.
pub(crate) fn pin_to_cpus(cpus: &[u32]) -> Result<()> {
    if cpus.is_empty() {
        return Ok(());
    }
    let mut mask: CpuMask = [0; _];
    for &cpu in cpus {
        ensure!((cpu as usize) < MAX_CPUS, "cannot pin to CPU {cpu}: there is no such CPU");
        mask[cpu as usize / 64] |= 1 << (cpu % 64);
    }
    if set_affinity(&mask) {
        return Ok(());
    }
    let cause = std::io::Error::last_os_error();
    ensure!(
        cause.raw_os_error() != Some(libc::EINVAL),
        "cannot pin to CPUs {cpus:?}: this process may use none of them"
    );
    Err(Error::system(format_args!("pin to CPUs {cpus:?}"), cause))
}

/// A soft resource limit; `u64::MAX` if there is none.
pub(super) fn limit(resource: Resource) -> u64 {
    getrlimit(resource).map_or(u64::MAX, |(soft, _)| soft)
}

/// The machine's memory, or what the limits on this process allow.
///
/// A region past `RLIMIT_FSIZE` is mapped without a file, which only spawned children need.
pub(crate) fn default_region_bytes(is_for_spawn: bool) -> usize {
    /// A lower `RLIMIT_FSIZE` does not shrink the region further, and spawning is then refused.
    const SMALLEST_FILE: u64 = 16 << 20;
    let page = page_bytes() as u64;
    // SAFETY: the call only reads.
    let pages = unsafe { libc::sysconf(libc::_SC_PHYS_PAGES) };
    let memory = if pages > 0 { pages as u64 * page } else { 1 << 30 };
    let mut bytes = memory.min(Quota::get().memory).min(MAX_ARENA_BYTES as u64);
    if is_for_spawn {
        bytes = bytes.min(limit(Resource::RLIMIT_FSIZE).max(SMALLEST_FILE));
    }
    let address_space = limit(Resource::RLIMIT_AS);
    if address_space != u64::MAX {
        let used = numbers(Path::new("/proc/self/statm")).first().map_or(0, |pages| pages * page);
        bytes = bytes.min(address_space.saturating_sub(used) / 4);
    }
    (bytes as usize / Region::ALIGNMENT).max(1) * Region::ALIGNMENT
}

/// Whether address space, or the size of a file, is too scarce to reserve far more than is used.
pub(crate) fn is_cramped() -> bool {
    limit(Resource::RLIMIT_AS) != u64::MAX || limit(Resource::RLIMIT_FSIZE) != u64::MAX
}

/// What the machine calls itself.
pub(crate) fn host_name() -> String {
    let name = nix::sys::utsname::uname().map(|it| it.nodename().to_string_lossy().into_owned());
    name.unwrap_or_default()
}

/// The numbers at the start of a file. "max" and "-1", which mean no limit, end them.
fn numbers(file: &Path) -> Vec<u64> {
    let text = fs::read_to_string(file).unwrap_or_default();
    text.split_whitespace().map_while(|word| word.parse().ok()).collect()
}

fn lists(controllers: &str, controller: &str) -> bool {
    controllers.split(',').any(|listed| listed == controller)
}

/// Where the version 1 hierarchy with `controller` is mounted. The directory need not list its
/// controllers as the kernel does: `cpuacct,cpu` is often at `cpu,cpuacct`, or only at `cpu`.
fn hierarchy(mount: &Path, controller: &str) -> Option<PathBuf> {
    let mut entries = fs::read_dir(mount).ok()?.flatten();
    entries.find(|it| lists(&it.file_name().to_string_lossy(), controller)).map(|it| it.path())
}

/// The tightest limits of this process's control groups and their ancestors.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Quota {
    pub(super) cpus: u64,
    pub(super) memory: u64,
}

impl Quota {
    /// Read once, because the files cost as much as a fork.
    fn get() -> Self {
        static CPUS: AtomicU64 = AtomicU64::new(0);
        static MEMORY: AtomicU64 = AtomicU64::new(0);
        let known = Self { cpus: CPUS.load(Relaxed), memory: MEMORY.load(Relaxed) };
        if known.cpus != 0 && known.memory != 0 {
            return known;
        }
        let groups = fs::read_to_string("/proc/self/cgroup");
        let quota = Self::read(groups.as_deref().unwrap_or(""), Path::new("/sys/fs/cgroup"));
        if groups.is_ok() {
            CPUS.store(quota.cpus, Relaxed);
            MEMORY.store(quota.memory, Relaxed);
        }
        quota
    }

    /// `groups` is the text of `/proc/self/cgroup`, of either version.
    pub(super) fn read(groups: &str, mount: &Path) -> Self {
        let mut quota = Self { cpus: u64::MAX, memory: u64::MAX };
        for line in groups.lines() {
            let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else {
                continue;
            };
            let is_v2 = controllers.is_empty();
            // The numbers in `files`, for the group and each of its ancestors.
            let levels = |controller: &str, files: &[&str]| -> Vec<Vec<u64>> {
                let root = if is_v2 { Some(mount.into()) } else { hierarchy(mount, controller) };
                let root = root.filter(|_| is_v2 || lists(controllers, controller));
                let ancestors = Path::new(group.trim_start_matches('/')).ancestors();
                let directories = ancestors.filter_map(|it| Some(root.as_ref()?.join(it)));
                let read =
                    |at: PathBuf| files.iter().flat_map(|it| numbers(&at.join(it))).collect();
                directories.map(read).collect()
            };
            let (cpu_files, memory_file): (&[&str], _) = match is_v2 {
                true => (&["cpu.max"], "memory.max"),
                false => (&["cpu.cfs_quota_us", "cpu.cfs_period_us"], "memory.limit_in_bytes"),
            };
            for level in levels("cpu", cpu_files) {
                if let [time, period @ 1..=u64::MAX] = level[..] {
                    quota.cpus = quota.cpus.min(time.div_ceil(period));
                }
            }
            let limits = levels("memory", &[memory_file]).concat();
            quota.memory = limits.into_iter().fold(quota.memory, u64::min);
        }
        quota
    }
}
