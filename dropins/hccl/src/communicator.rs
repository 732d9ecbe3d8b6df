//! Making communicators, asking about them and ending them. Each way to make one comes down to a
//! name that all its ranks work out alike.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, OsStr, c_char, c_void};
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI32, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;
use std::{env, ptr, thread};

use sys::limits::MAX_RANKS;
use sys::{DistCommConfig, DistCommFlags, dist_comm_destroy, dist_comm_join, launcher};

use crate::imports::rtGetDeviceCount;
use crate::rank_table;
use crate::result::{
    RUNTIME, Result, TIMEOUT, ensure, failure, guard, of_device, of_engine, output, read,
};

/// Two C strings: a key, and the machine that has made it.
type RootInfo = [u8; 4108];
const ROOT_PREFIX: &str = "distworker-root-";
const NAME_BYTES: usize = 128;
const ACROSS_MACHINES: &str =
    "ranks on several machines have to be started by mpirun, with one process for each and no more";

pub struct Communicator {
    pub raw: *mut c_void,
    pub rank: u32,
    pub size: u32,
    name: Vec<u8>,
    /// 0 for the engine's default.
    pub timeout_ms: u64,
    /// The first failure of a task.
    pub failure: AtomicI32,
}

// SAFETY: any thread may use a `DistComm`.
unsafe impl Send for Communicator {}
// SAFETY: as above.
unsafe impl Sync for Communicator {}

impl Drop for Communicator {
    fn drop(&mut self) {
        // SAFETY: it is ours, and no task has it any more.
        unsafe { dist_comm_destroy(self.raw) }
    }
}

/// By handle. A handle is never given twice, so a stale one is known as such.
fn live() -> MutexGuard<'static, BTreeMap<usize, Arc<Communicator>>> {
    static LIVE: Mutex<BTreeMap<usize, Arc<Communicator>>> = Mutex::new(BTreeMap::new());
    LIVE.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn get(handle: usize) -> Result<Arc<Communicator>> {
    ensure!(handle != 0, PTR, "`comm` is null");
    let found = live().get(&handle).cloned();
    found.ok_or_else(|| failure!(PARA, "{handle:#x} is no live communicator: was it destroyed?"))
}

fn publish(comm: Communicator) -> usize {
    static NEXT: AtomicUsize = AtomicUsize::new(0x4CC1_0000_0000);
    let handle = NEXT.fetch_add(16, Relaxed);
    live().insert(handle, Arc::new(comm));
    handle
}

/// The variable `name`, which is in seconds; 0 if it is not set.
fn timeout_ms(name: &str) -> Result<u64> {
    let text = env::var(name).unwrap_or_default();
    let seconds = if text.is_empty() { Ok(0.0) } else { text.trim().parse::<f64>() };
    match seconds {
        Ok(0.0) if !text.is_empty() => Ok(u64::MAX),
        Ok(seconds @ 0.0..) => Ok((seconds * 1000.0).ceil() as u64),
        _ => Err(failure!(PARA, "{name} is {text:?}, which is no number of seconds")),
    }
}

/// What is used of an `HcclCommConfig`.
#[derive(Default)]
struct Config {
    name: Vec<u8>,
    timeout_ms: Option<u64>,
}

fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

impl Config {
    /// # Safety
    /// `config` is null, or an `HcclCommConfig` of any version.
    unsafe fn read(config: *const u8) -> Result<Self> {
        const NAME_AT: usize = 32;
        const TIMEOUT_AT: usize = 316;
        // SAFETY: by the contract; the first word says how much there is.
        let bytes = unsafe {
            let head = read(config.cast::<[u32; 3]>(), 1, "config")?[0];
            ensure!(
                head[2] == 0xF0F0_F0F0,
                PARA,
                "`config` has not been through HcclCommConfigInit"
            );
            read(config, (head[0] as usize).min(TIMEOUT_AT + 4), "config")?
        };
        let name = bytes.get(NAME_AT..NAME_AT + NAME_BYTES - 1).map(until_nul).unwrap_or_default();
        let seconds = bytes.get(TIMEOUT_AT..).and_then(<[u8]>::first_chunk).copied();
        let seconds = seconds.map(i32::from_ne_bytes).filter(|&seconds| seconds > 0);
        Ok(Self { name: name.into(), timeout_ms: seconds.map(|it| it as u64 * 1000) })
    }
}

/// How ranks reach each other.
#[derive(Clone, Copy)]
enum Route<'a> {
    ThisMachine,
    /// With the rank's server.
    Mpi(&'a str),
}

/// Whether a launcher has started a process for each of `size` ranks, for all that it says.
fn is_whole_job(size: u32) -> bool {
    size > 1 && launcher::is_launched() && launcher::processes().is_none_or(|all| all == size)
}

/// Meets the other ranks that have `key`.
fn join(
    key: impl Hash,
    route: Route<'_>,
    rank: u32,
    size: u32,
    config: Config,
) -> Result<Communicator> {
    let mut hasher = DefaultHasher::new();
    (key, &config.name).hash(&mut hasher);
    let place = CString::new(format!("hccl-{:016x}", hasher.finish())).unwrap_or_default();
    let patience = timeout_ms("HCCL_CONNECT_TIMEOUT")?;
    let timeout_ms = config.timeout_ms.map_or_else(|| timeout_ms("HCCL_EXEC_TIMEOUT"), Ok)?;
    let host = match route {
        Route::ThisMachine => None,
        Route::Mpi(server) => Some(CString::new(server.replace('\0', " ")).unwrap_or_default()),
    };
    let meeting = DistCommConfig {
        name: place.as_ptr(),
        rank,
        num_ranks: size,
        timeout_ms: patience,
        flags: if host.is_some() { DistCommFlags::DIST_COMM_MPI as u32 } else { 0 },
        host_name: host.as_deref().map_or(ptr::null(), CStr::as_ptr),
        ..Default::default()
    };
    let mut raw = ptr::null_mut();
    // SAFETY: `place` and `host` are C strings, and outlive the call.
    of_engine(unsafe { dist_comm_join(&meeting, &mut raw) })?;
    let name = if config.name.is_empty() { place.into_bytes() } else { config.name };
    Ok(Communicator { raw, rank, size, name, timeout_ms, failure: AtomicI32::new(0) })
}

fn fresh_key() -> String {
    // A fork has the same random state, but not the same pid.
    let (pid, now) = (std::process::id(), SystemTime::now());
    format!("{ROOT_PREFIX}{pid}-{:016x}", RandomState::new().hash_one(now))
}

fn padded<const N: usize>(text: &[u8]) -> [u8; N] {
    std::array::from_fn(|at| text.get(at).copied().unwrap_or(0))
}

/// # Safety
/// `info` is null or valid.
unsafe fn by_root(size: u32, info: *const RootInfo, rank: u32, config: Config) -> Result<usize> {
    // SAFETY: by the contract.
    let info = unsafe { read(info, 1, "rootInfo") }?;
    let key = until_nul(&info[0]);
    ensure!(
        key.starts_with(ROOT_PREFIX.as_bytes()),
        PARA,
        "`rootInfo` is not from HcclGetRootInfo"
    );
    if is_whole_job(size) && launcher::spans_machines() {
        return join(key, Route::Mpi(""), rank, size, config).map(publish);
    }
    ensure!(
        until_nul(info[0].get(key.len() + 1..).unwrap_or_default())
            == launcher::machine().as_bytes(),
        NOT_SUPPORT,
        "`rootInfo` is from another machine; {ACROSS_MACHINES}"
    );
    join(key, Route::ThisMachine, rank, size, config).map(publish)
}

/// # Safety
/// `path` is null or a C string.
unsafe fn by_table(path: *const c_char, rank: u32, mut config: Config) -> Result<usize> {
    ensure!(!path.is_null(), PTR, "`clusterInfo` is null");
    // SAFETY: by the contract.
    let path = OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes());
    let table = rank_table::load(path.as_ref())?;
    let (size, file) = (table.len() as u32, path.display());
    ensure!(rank < size, PARA, "`rank` is {rank}, but rank table {file} lists {size} ranks");
    if config.name.is_empty() {
        config.name = "hccl_world_group".into();
    }
    let server = &table[rank as usize][0];
    let has_other_servers = table.iter().any(|[other, _]| other != server);
    if is_whole_job(size) && (has_other_servers || launcher::spans_machines()) {
        return join(&table, Route::Mpi(server), rank, size, config).map(publish);
    }
    let job = env::var_os("DISTWORKER_JOB_ID").or_else(|| env::var_os("JOB_ID"));
    join((&table, job), Route::ThisMachine, rank, size, config).map(publish).map_err(|mut why| {
        if has_other_servers && why.code == TIMEOUT {
            why.reason +=
                &format!("; rank table {file} lists several servers, and {ACROSS_MACHINES}");
        }
        why
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclGetRootInfo(info: *mut RootInfo) -> i32 {
    let make = || Ok(padded(format!("{}\0{}", fresh_key(), launcher::machine()).as_bytes()));
    // SAFETY: the caller passes null or a live pointer.
    guard(c"HcclGetRootInfo", || unsafe { output(info, make) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclCommInitRootInfo(
    size: u32,
    info: *const RootInfo,
    rank: u32,
    out: *mut usize,
) -> i32 {
    // SAFETY: the caller passes null or live pointers.
    guard(c"HcclCommInitRootInfo", || unsafe {
        output(out, || by_root(size, info, rank, Config::default()))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclCommInitRootInfoConfig(
    size: u32,
    info: *const RootInfo,
    rank: u32,
    config: *const u8,
    out: *mut usize,
) -> i32 {
    // SAFETY: the caller passes null or live pointers.
    guard(c"HcclCommInitRootInfoConfig", || unsafe {
        output(out, || by_root(size, info, rank, Config::read(config)?))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclCommInitClusterInfo(
    path: *const c_char,
    rank: u32,
    out: *mut usize,
) -> i32 {
    // SAFETY: the caller passes null or live pointers.
    guard(c"HcclCommInitClusterInfo", || unsafe {
        output(out, || by_table(path, rank, Config::default()))
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclCommInitClusterInfoConfig(
    path: *const c_char,
    rank: u32,
    config: *const u8,
    out: *mut usize,
) -> i32 {
    // SAFETY: the caller passes null or live pointers.
    guard(c"HcclCommInitClusterInfoConfig", || unsafe {
        output(out, || by_table(path, rank, Config::read(config)?))
    })
}

fn check_devices(devices: &[i32]) -> Result<()> {
    let mut count = 0;
    of_device(rtGetDeviceCount(&mut count), RUNTIME)?;
    for (at, &device) in devices.iter().enumerate() {
        ensure!((device as u32) < count, PARA, "there is no device {device}: there are {count}");
        ensure!(!devices[..at].contains(&device), PARA, "device {device} is listed twice");
    }
    Ok(())
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclCommInitAll(size: u32, devices: *const i32, out: *mut usize) -> i32 {
    guard(c"HcclCommInitAll", || {
        ensure!(
            (1..=MAX_RANKS).contains(&size),
            PARA,
            "`ndev` is {size}; the limit is 1 to {MAX_RANKS}"
        );
        ensure!(!out.is_null(), PTR, "`comms` is null");
        // SAFETY: the caller passes null or so many devices.
        check_devices(&unsafe { read(devices, size as usize, "devices") }?)?;
        let key = &fresh_key();
        let comms = thread::scope(|scope| {
            let start = |rank| {
                let meet = move || join(key, Route::ThisMachine, rank, size, Config::default());
                let started = thread::Builder::new().spawn_scoped(scope, meet);
                started.map_err(|cause| failure!(SYSCALL, "cannot start a thread: {cause}"))
            };
            let threads = (0..size).map(start).collect::<Result<Vec<_>>>()?;
            let panicked = |_| Err(failure!(INTERNAL, "a defect in libhccl.so"));
            threads
                .into_iter()
                .map(|it| it.join().unwrap_or_else(panicked))
                .collect::<Result<Vec<_>>>()
        })?;
        for (rank, comm) in comms.into_iter().enumerate() {
            // SAFETY: the caller has room for each.
            unsafe { out.add(rank).write_unaligned(publish(comm)) };
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommDestroy(comm: usize) -> i32 {
    guard(c"HcclCommDestroy", || get(comm).map(|_last| drop(live().remove(&comm))))
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclGetRankSize(comm: usize, out: *mut u32) -> i32 {
    // SAFETY: the caller passes null or a live pointer.
    guard(c"HcclGetRankSize", || unsafe { output(out, || Ok(get(comm)?.size)) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclGetRankId(comm: usize, out: *mut u32) -> i32 {
    // SAFETY: the caller passes null or a live pointer.
    guard(c"HcclGetRankId", || unsafe { output(out, || Ok(get(comm)?.rank)) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclGetCommName(comm: usize, out: *mut [u8; NAME_BYTES]) -> i32 {
    // SAFETY: the caller passes null or a live pointer.
    guard(c"HcclGetCommName", || unsafe { output(out, || Ok(padded(&get(comm)?.name))) })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclGetCommAsyncError(comm: usize, out: *mut i32) -> i32 {
    // SAFETY: the caller passes null or a live pointer.
    guard(c"HcclGetCommAsyncError", || unsafe {
        output(out, || Ok(get(comm)?.failure.load(Relaxed)))
    })
}

/// The fields of a config are accepted up to `hcclExecTimeOut`, whose number is one less.
#[unsafe(no_mangle)]
pub extern "C" fn HcclGetCommConfigCapability() -> u32 {
    9
}
