//! Descriptors, regions and limits against the real system.

use std::fs;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use super::machine::Quota;
use super::*;

/// Runs `test` in a process of its own, where it may change limits and descriptors.
fn in_fork(test: impl FnOnce()) {
    // SAFETY: the child runs only the test, under an alarm, and never returns.
    let pid = unsafe {
        let pid = fork_keeping(&[]).unwrap();
        if pid == 0 {
            libc::alarm(30);
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(test));
            libc::_exit(outcome.is_err().into());
        }
        Pid::from_raw(pid)
    };
    assert_eq!(waitpid(pid, None), Ok(WaitStatus::Exited(pid, 0)));
}

fn event_fd() -> OwnedFd {
    // SAFETY: a new descriptor has no other owner.
    unsafe { OwnedFd::from_raw_fd(libc::eventfd(0, 0)) }
}

fn is_open(fd: i32) -> bool {
    // SAFETY: the call accepts any number.
    unsafe { libc::fcntl(fd, libc::F_GETFD) >= 0 }
}

#[test]
fn a_fork_does_not_inherit_a_descriptor() {
    let (descriptor, generation) = (Descriptor::new(event_fd()).unwrap(), fork_generation());
    in_fork(|| {
        assert!(!is_open(descriptor.raw()) && !descriptor.is_intact());
        assert_ne!(fork_generation(), generation);
    });
    assert!(descriptor.is_intact());
}

#[test]
fn a_descriptor_avoids_the_standard_streams_and_spares_a_number_that_was_taken_over() {
    watch_forks().unwrap();
    in_fork(|| {
        // SAFETY: this process does not read its input.
        unsafe { libc::close(0) };
        let descriptor = Descriptor::new(event_fd()).unwrap();
        let number = descriptor.raw();
        assert!(number > 2 && !is_open(0));
        let hosts = fs::File::open("/dev/null").unwrap();
        // SAFETY: this is what a host may do.
        unsafe { libc::dup2(hosts.as_raw_fd(), number) };
        assert!(!descriptor.is_intact());
        drop(descriptor);
        assert!(is_open(number));
    });
}

#[test]
fn discarding_zeroes_exactly_the_range() {
    let region = Region::new("test", 200_000).unwrap();
    assert!(region.start().addr().is_multiple_of(Region::ALIGNMENT));
    for range in [5..5, 10..20, 4000..4200, 100..150_001, 0..region.len()] {
        // SAFETY: the region is ours alone.
        let bytes = unsafe {
            region.start().write_bytes(1, region.len());
            region.discard(range.clone());
            std::slice::from_raw_parts(region.start(), region.len())
        };
        assert!(bytes.iter().enumerate().all(|(at, &byte)| (byte == 0) == range.contains(&at)));
    }
}

#[test]
fn a_region_works_within_limits_or_names_them() {
    watch_forks().unwrap();
    in_fork(|| {
        setrlimit(Resource::RLIMIT_FSIZE, 4096, 4096).unwrap();
        let region = Region::new("test", default_region_bytes(false)).unwrap();
        assert!(region.file().unwrap_err().message().contains("RLIMIT_FSIZE"));
        setrlimit(Resource::RLIMIT_AS, 1 << 36, 1 << 36).unwrap();
        assert!(Region::new("test", 1 << 37).is_err_and(|it| it.message().contains("RLIMIT_AS")));
    });
}

#[test]
fn the_tightest_control_group_counts() {
    let mount = std::env::temp_dir().join(format!("distworker-groups-{}", std::process::id()));
    for (file, text) in [
        ("a/cpu.max", "250000 100000"),
        ("a/b/cpu.max", "max 100000"),
        ("a/memory.max", "max"),
        ("a/b/memory.max", "5000"),
        ("cpu,cpuacct/cpu.cfs_quota_us", "200000"),
        ("cpu,cpuacct/cpu.cfs_period_us", "100000"),
        ("memory/c/memory.limit_in_bytes", "7000"),
    ] {
        fs::create_dir_all(mount.join(file).parent().unwrap()).unwrap();
        fs::write(mount.join(file), text).unwrap();
    }
    let quotas = ["0::/a/b\n", "2:cpu,cpuacct:/x\n1:memory:/c\n"].map(|it| Quota::read(it, &mount));
    let spelt_otherwise = ["2:cpuacct,cpu:/x\n1:memory:/c\n", "2:cpu:/x\n1:hugetlb,memory:/c\n"]
        .map(|it| Quota::read(it, &mount));
    fs::remove_dir_all(&mount).unwrap();
    assert_eq!(quotas, [Quota { cpus: 3, memory: 5000 }, Quota { cpus: 2, memory: 7000 }]);
    assert!(spelt_otherwise.iter().all(|it| *it == quotas[1]), "{spelt_otherwise:?}");
}

#[test]
fn a_thread_takes_no_signal_of_the_host() {
    let body = || {
        let mask = SigSet::thread_get_mask().unwrap();
        assert!(mask.contains(Signal::SIGINT) && !mask.contains(Signal::SIGSEGV));
    };
    spawn_thread("test", 1 << 18, body).unwrap().join().unwrap();
    assert!(!SigSet::thread_get_mask().unwrap().contains(Signal::SIGINT));
}
