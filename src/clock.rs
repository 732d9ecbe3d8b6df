//! Time, on clocks that every process of the host shares.

#[inline]
fn read(clock: libc::clockid_t) -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid place for the result.
    unsafe { libc::clock_gettime(clock, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

/// Nanoseconds in a microsecond.
pub(crate) const US: u64 = 1_000;
/// Nanoseconds in a millisecond.
pub(crate) const MS: u64 = 1_000_000;
/// A deadline that never comes.
pub(crate) const NEVER: u64 = u64::MAX;

/// Monotonic nanoseconds.
#[inline]
pub(crate) fn now() -> u64 {
    read(libc::CLOCK_MONOTONIC)
}

/// [`now`], a few milliseconds stale and several times cheaper.
#[inline]
pub(crate) fn coarse() -> u64 {
    read(libc::CLOCK_MONOTONIC_COARSE)
}

/// The nanoseconds of CPU time that this process has used.
pub(crate) fn cpu_time() -> u64 {
    read(libc::CLOCK_PROCESS_CPUTIME_ID)
}

/// [`coarse`] in milliseconds, which wrap around.
#[inline]
pub(crate) fn coarse_ms() -> u32 {
    (coarse() / MS) as u32
}

/// The deadline that is `span` from now.
pub(crate) fn after(span: std::time::Duration) -> u64 {
    now().saturating_add(nanos(span))
}

/// The time from now until `deadline`; `None` for [`NEVER`].
pub(crate) fn until(deadline: u64) -> Option<std::time::Duration> {
    (deadline != NEVER).then(|| std::time::Duration::from_nanos(deadline.saturating_sub(now())))
}

/// `span` in nanoseconds, saturating.
pub(crate) fn nanos(span: std::time::Duration) -> u64 {
    span.as_nanos().try_into().unwrap_or(NEVER)
}

/// The processor's own counter, for traces: cheaper than [`now`], in a unit that has to be
/// measured against it.
#[inline]
pub(crate) fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it has no side effect.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    now()
}
