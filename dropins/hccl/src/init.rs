//! Making communicators. Each way to make one comes down to a name that all its ranks work out alike.

use std::env;
use std::ffi::{CString, OsStr, c_char};
use std::hash::{BuildHasher, DefaultHasher, Hash, Hasher, RandomState};
use std::os::unix::ffi::OsStrExt;
use std::time::SystemTime;

use sys::launcher;
use sys::limits::MAX_RANKS;

use crate::communicator::{self, Communicator, await_ranks};
use crate::config::{Config, RawConfig, connect_timeout_ms};
use crate::imports::rtGetDeviceCount;
use crate::link::{Rendezvous, Route};
use crate::result::{In, Out, RUNTIME, Result, TIMEOUT, ensure, guard, of_device, padded};
use crate::{group, rank_table};

/// Two C strings: a key, and the machine that has made it.
type RootInfo = [u8; 4108];
const ROOT_PREFIX: &str = "distworker-root-";
/// The `subCommId` of a rank that is in none of the sub-communicators that are being made.
const NO_SUBSET: u64 = 0xFFFF_FFFF;
const ACROSS_MACHINES: &str =
    "ranks on several machines have to be started by mpirun, with one process for each and no more";

/// Whether a launcher has started a process for each of `size` ranks, as far as it tells.
fn is_whole_job(size: u32) -> bool {
    size > 1 && launcher::is_launched() && launcher::processes().is_none_or(|all| all == size)
}

/// The rendezvous of the ranks that have `key`.
fn rendezvous(key: impl Hash, route: Route, rank: u32, size: u32) -> Result<Rendezvous> {
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    let name = CString::new(format!("hccl-{:016x}", hasher.finish())).unwrap_or_default();
    Ok(Rendezvous { name, route, rank, size, timeout_ms: connect_timeout_ms()? })
}

/// Meets the other ranks that have `key`: now, or by the end of this thread's group.
fn join(key: impl Hash, route: Route, rank: u32, size: u32, config: Config) -> Result<usize> {
    let rendezvous = rendezvous((key, &config.name), route, rank, size)?;
    let handle = Communicator::start(rendezvous, None, config)?;
    if group::is_open() {
        group::add_communicator(handle);
    } else {
        await_ranks(handle)?;
    }
    Ok(handle)
}

fn fresh_key() -> String {
    // A fork has the same random state, but not the same pid.
    let (pid, now) = (std::process::id(), SystemTime::now());
    format!("{ROOT_PREFIX}{pid}-{:016x}", RandomState::new().hash_one(now))
}

fn by_root(size: u32, info: &In<RootInfo>, rank: u32, config: Config) -> Result<usize> {
    let info = info.read("rootInfo")?;
    let mut texts = info.split(|&byte| byte == 0);
    let [key, machine] = [texts.next(), texts.next()].map(Option::unwrap_or_default);
    let is_ours = key.starts_with(ROOT_PREFIX.as_bytes());
    ensure!(is_ours, PARA, "`rootInfo` is not from HcclGetRootInfo");
    if is_whole_job(size) && launcher::spans_machines() {
        return join(key, Route::Mpi(CString::default()), rank, size, config);
    }
    let is_from_here = machine == launcher::machine().as_bytes();
    ensure!(is_from_here, NOT_SUPPORT, "`rootInfo` is from another machine; {ACROSS_MACHINES}");
    join(key, Route::ThisMachine, rank, size, config)
}

fn by_table(path: &In<c_char>, rank: u32, config: Config) -> Result<usize> {
    let path = OsStr::from_bytes(path.text("clusterInfo")?.to_bytes());
    let table = rank_table::load(path.as_ref())?;
    let (size, file) = (table.len() as u32, path.display());
    ensure!(rank < size, PARA, "`rank` is {rank}, but rank table {file} lists {size} ranks");
    let config = config.or_named(b"hccl_world_group");
    let server = &table[rank as usize][0];
    let has_other_servers = table.iter().any(|[other, _]| other != server);
    if is_whole_job(size) && (has_other_servers || launcher::spans_machines()) {
        let server = CString::new(server.replace('\0', " ")).unwrap_or_default();
        return join(&table, Route::Mpi(server), rank, size, config);
    }
    let job = env::var_os("DISTWORKER_JOB_ID").or_else(|| env::var_os("JOB_ID"));
    join((&table, job), Route::ThisMachine, rank, size, config).map_err(|mut why| {
        if has_other_servers && why.code == TIMEOUT {
            why.reason +=
                &format!("; rank table {file} lists several servers, and {ACROSS_MACHINES}");
        }
        why
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclGetRootInfo(info: Out<RootInfo>) -> i32 {
    let make = || Ok(padded(format!("{}\0{}", fresh_key(), launcher::machine()).as_bytes()));
    guard(c"HcclGetRootInfo", || info.set_with(make))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommInitRootInfo(
    size: u32,
    info: In<RootInfo>,
    rank: u32,
    out: Out<usize>,
) -> i32 {
    guard(c"HcclCommInitRootInfo", || {
        out.set_with(|| by_root(size, &info, rank, Config::default()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommInitRootInfoConfig(
    size: u32,
    info: In<RootInfo>,
    rank: u32,
    config: RawConfig,
    out: Out<usize>,
) -> i32 {
    guard(c"HcclCommInitRootInfoConfig", || {
        out.set_with(|| by_root(size, &info, rank, Config::read(&config)?))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommInitClusterInfo(path: In<c_char>, rank: u32, out: Out<usize>) -> i32 {
    guard(c"HcclCommInitClusterInfo", || out.set_with(|| by_table(&path, rank, Config::default())))
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCommInitClusterInfoConfig(
    path: In<c_char>,
    rank: u32,
    config: RawConfig,
    out: Out<usize>,
) -> i32 {
    guard(c"HcclCommInitClusterInfoConfig", || {
        out.set_with(|| by_table(&path, rank, Config::read(&config)?))
    })
}

fn check_size(size: u32, name: &str) -> Result<()> {
    let is_within = (1..=MAX_RANKS).contains(&size);
    ensure!(is_within, PARA, "`{name}` is {size}; the limit is 1 to {MAX_RANKS}");
    Ok(())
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

/// # Safety
/// `out` is null or has room for `size` handles.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn HcclCommInitAll(size: u32, devices: In<i32>, out: *mut usize) -> i32 {
    guard(c"HcclCommInitAll", || {
        check_size(size, "ndev")?;
        ensure!(!out.is_null(), PTR, "`comms` is null");
        check_devices(&devices.read_all(size as usize, "devices")?)?;
        let (key, mut handles) = (fresh_key(), Vec::new());
        let started = (0..size).try_for_each(|rank| {
            let rendezvous = rendezvous(&key, Route::ThisMachine, rank, size)?;
            Communicator::start(rendezvous, None, Config::default()).map(|it| handles.push(it))
        });
        let met = started.and_then(|()| handles.iter().copied().try_for_each(await_ranks));
        met.inspect_err(|_| handles.iter().for_each(|&it| drop(communicator::destroy(it))))?;
        for (rank, handle) in handles.into_iter().enumerate() {
            // SAFETY: the caller has room for each.
            unsafe { out.add(rank).write_unaligned(handle) };
        }
        Ok(())
    })
}

/// The ranks meet in the background, as HCCL does not wait for them here either. So the arguments are
/// checked first.
fn by_subset(parent: usize, ranks: Vec<u32>, id: u64, rank: u32, config: Config) -> Result<usize> {
    let (parent, size) = (communicator::get(parent)?, ranks.len() as u32);
    for (at, member) in ranks.iter().enumerate() {
        let all = parent.size();
        ensure!(*member < all, PARA, "`rankIds` has rank {member}, but there are {all} ranks");
        ensure!(!ranks[..at].contains(member), PARA, "`rankIds` has rank {member} twice");
    }
    ensure!(
        ranks.get(rank as usize) == Some(&parent.rank()),
        PARA,
        "`subCommRankId` is {rank}, which is not the place of rank {} in `rankIds`",
        parent.rank()
    );
    // A name takes the place of the id.
    let key = (&parent.rendezvous.name, &ranks, &config.name, config.name.is_empty().then_some(id));
    let mut rendezvous = rendezvous(key, Route::Subset(ranks.clone()), rank, size)?;
    rendezvous.name = parent.number_subset(rendezvous.name);
    let config = config.or_named(&[&parent.name[..], format!("_sub_{id}").as_bytes()].concat());
    Communicator::start(rendezvous, Some(&parent), config)
}

#[unsafe(no_mangle)]
pub extern "C" fn HcclCreateSubCommConfig(
    parent: In<usize>,
    size: u32,
    ranks: In<u32>,
    id: u64,
    rank: u32,
    config: RawConfig,
    out: Out<usize>,
) -> i32 {
    guard(c"HcclCreateSubCommConfig", || {
        if ranks.is_null() && id == NO_SUBSET {
            return Ok(());
        }
        check_size(size, "rankNum")?;
        let (parent, ranks) = (parent.read("comm")?, ranks.read_all(size as usize, "rankIds")?);
        out.set_with(|| by_subset(parent, ranks, id, rank, Config::read(&config)?))
    })
}
