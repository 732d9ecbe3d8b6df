//! Physical memory: pages of a file in memory, which can be mapped anywhere and by any process.
//!
//! A process has one sparse file, and never uses an offset twice. Another process reaches it through
//! `/proc`. Each holder of shared pages has a read lock on them, and the last one to leave, who alone
//! can get a write lock, gives them back to the system.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io;
use std::os::fd::{AsRawFd, FromRawFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Mutex};

use crate::error::{Error, Result, ensure, error};
use crate::lock;

/// The largest page of any supported machine. Offsets are multiples of it, and the one before an
/// allocation is its header, which is written when it is exported.
pub const ALIGNMENT: u64 = 64 << 10;
/// The most processes that an export can name.
const MAX_IMPORTERS: usize = 1000;
const FILE_NAME: &CStr = c"distworker-physical";
/// A shareable handle is the exporter's process id above this many bits of offset.
const OFFSET_BITS: u32 = 41;

/// The words of a header. The ids of the importers follow them.
#[repr(u64)]
enum Field {
    Bytes,
    IsOpenToAll,
    Importers,
}

pub fn system_error(action: &str) -> impl Fn(io::Error) -> Error {
    move |cause| error!(MEMORY_ALLOCATION, "cannot {action}: {cause}")
}

pub fn memory_file(name: &CStr) -> io::Result<File> {
    // SAFETY: the name is a C string.
    match unsafe { libc::memfd_create(name.as_ptr(), libc::MFD_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        // SAFETY: the descriptor has no other owner.
        number => Ok(unsafe { File::from_raw_fd(number) }),
    }
}

pub fn open(path: impl AsRef<Path>) -> io::Result<File> {
    File::options().read(true).write(true).open(path)
}

/// Opens the first file of process `pid` whose link in `/proc` is wanted.
fn open_of_process(pid: u64, is_wanted: impl Fn(&PathBuf) -> bool) -> Result<File> {
    let find = || {
        let links = fs::read_dir(format!("/proc/{pid}/fd"))?.flatten().map(|entry| entry.path());
        open(links.into_iter().find(is_wanted).ok_or(io::ErrorKind::NotFound)?)
    };
    find().map_err(|cause| {
        error!(PARAM_INVALID, "cannot open the memory that process {pid} has exported: {cause}")
    })
}

/// This process's file.
#[derive(Default)]
pub struct Pool {
    /// With its length.
    file: Mutex<Option<(Arc<File>, u64)>>,
    /// The bytes that are allocated.
    pub in_use: AtomicU64,
}

enum Owner {
    Pool(&'static Pool),
    /// Another process's pool.
    Exporter,
    /// Another process's arena, which decides when the pages go.
    Arena,
}

pub struct Physical {
    pub file: Arc<File>,
    pub offset: u64,
    pub bytes: usize,
    pub device: u32,
    /// Whether it counts as pinned host memory.
    pub is_host: bool,
    owner: Owner,
    is_shared: AtomicBool,
}

impl Pool {
    pub fn allocate(&'static self, bytes: usize, device: u32, is_host: bool) -> Result<Physical> {
        let failed = system_error("allocate physical memory");
        let mut own = lock(&self.file);
        let (file, length) = match &mut *own {
            Some(own) => own,
            None => {
                // The name tells it from the files of other processes that this one has open.
                let name = format!("{}-{}\0", FILE_NAME.to_string_lossy(), std::process::id());
                let name = CStr::from_bytes_until_nul(name.as_bytes()).unwrap_or(FILE_NAME);
                own.insert((Arc::new(memory_file(name).map_err(&failed)?), 0))
            }
        };
        let offset = *length + ALIGNMENT;
        let end = offset + (bytes as u64).next_multiple_of(ALIGNMENT);
        // Past that limit the kernel would send a signal that ends the process.
        let mut limit = libc::rlimit { rlim_cur: u64::MAX, rlim_max: u64::MAX };
        // SAFETY: `limit` is a valid place for the result.
        unsafe { libc::getrlimit(libc::RLIMIT_FSIZE, &mut limit) };
        ensure!(
            end <= limit.rlim_cur,
            MEMORY_ALLOCATION,
            "physical memory has reached RLIMIT_FSIZE"
        );
        file.set_len(end).map_err(failed)?;
        *length = end;
        self.in_use.fetch_add(bytes as u64, Relaxed);
        let (file, owner, is_shared) = (file.clone(), Owner::Pool(self), false.into());
        Ok(Physical { file, offset, bytes, device, is_host, owner, is_shared })
    }
}

impl Physical {
    fn header(&self) -> u64 {
        self.offset - ALIGNMENT
    }

    pub fn read_word(&self, at: u64) -> Result<u64> {
        let mut word = [0; 8];
        self.file.read_exact_at(&mut word, at).map_err(|cause| {
            error!(PARAM_INVALID, "the handle names no exported memory: {cause}")
        })?;
        Ok(u64::from_ne_bytes(word))
    }

    pub fn write_words(&self, at: u64, words: &[u64]) -> Result<()> {
        let bytes: Vec<_> = words.iter().flat_map(|word| word.to_ne_bytes()).collect();
        self.file.write_all_at(&bytes, at).map_err(system_error("export the memory"))
    }

    fn field(&self, field: Field) -> Result<u64> {
        self.read_word(self.header() + 8 * field as u64)
    }

    /// Sets the lock on the header. A write lock does not wait.
    fn set_lock(&self, kind: i32) -> bool {
        let (l_type, l_start) = (kind as i16, self.header() as i64);
        let lock = libc::flock { l_type, l_whence: 0, l_start, l_len: 1, l_pid: 0 };
        let command = if kind == libc::F_RDLCK { libc::F_OFD_SETLKW } else { libc::F_OFD_SETLK };
        // SAFETY: the file is open, and the call only reads `lock`.
        unsafe { libc::fcntl(self.file.as_raw_fd(), command, &lock) == 0 }
    }

    /// Gives the number by which another process imports it, if it is open to all or is allowed.
    pub fn export(&self, is_open_to_all: bool) -> Result<u64> {
        let is_own = matches!(self.owner, Owner::Pool(_));
        ensure!(is_own, PARAM_INVALID, "imported memory cannot be exported");
        ensure!(self.set_lock(libc::F_RDLCK), IPC_ERROR, "{}", io::Error::last_os_error());
        self.is_shared.store(true, Relaxed);
        self.write_words(self.header(), &[self.bytes as u64, is_open_to_all.into()])?;
        Ok(self.number())
    }

    /// What `export` has given, if it has been called.
    pub fn shareable_handle(&self) -> Option<u64> {
        (matches!(self.owner, Owner::Pool(_)) && self.is_shared.load(Relaxed))
            .then(|| self.number())
    }

    fn number(&self) -> u64 {
        (u64::from(std::process::id()) << OFFSET_BITS) | (self.offset / ALIGNMENT)
    }

    /// Lets these processes import it too.
    pub fn allow(&self, pids: &[i32]) -> Result<()> {
        let (at, known) =
            (self.header() + 8 * Field::Importers as u64, self.field(Field::Importers)?);
        let count = known as usize + pids.len();
        ensure!(count <= MAX_IMPORTERS, PARAM_INVALID, "the limit is {MAX_IMPORTERS} importers");
        let pids: Vec<_> = pids.iter().map(|&pid| pid as u64).collect();
        self.write_words(at + 8 * (1 + known), &pids)?;
        self.write_words(at, &[count as u64])
    }

    /// Opens what has been exported as `handle`, by a process that is still running.
    pub fn import(handle: u64, device: u32) -> Result<Self> {
        let (pid, offset) = (handle >> OFFSET_BITS, handle % (1 << OFFSET_BITS) * ALIGNMENT);
        ensure!(offset != 0, PARAM_INVALID, "{handle:#x} is no shareable handle");
        let name = format!("/memfd:{}-{pid} (deleted)", FILE_NAME.to_string_lossy());
        let is_pool = |link: &PathBuf| fs::read_link(link).is_ok_and(|it| it == Path::new(&name));
        let (file, owner) = (Arc::new(open_of_process(pid, is_pool)?), Owner::Arena);
        let is_shared = true.into();
        let mut it = Self { file, offset, bytes: 0, device, is_host: false, owner, is_shared };
        ensure!(it.set_lock(libc::F_RDLCK), IPC_ERROR, "{}", io::Error::last_os_error());
        let bytes = it.field(Field::Bytes)?;
        let length = it.file.metadata().map_or(0, |file| file.len());
        let is_live = bytes != 0 && offset.saturating_add(bytes) <= length;
        ensure!(is_live, PARAM_INVALID, "the memory has been freed, or was never exported");
        (it.bytes, it.owner) = (bytes as usize, Owner::Exporter);
        let (me, first) =
            (u64::from(std::process::id()), it.header() + 8 * Field::Importers as u64);
        let mut importers = 1..=it.field(Field::Importers)?.min(MAX_IMPORTERS as u64);
        let is_allowed = pid == me
            || it.field(Field::IsOpenToAll)? != 0
            || importers.any(|index| it.read_word(first + 8 * index).is_ok_and(|id| id == me));
        ensure!(is_allowed, NO_PERMISSION, "process {pid} has not allowed process {me} to import");
        Ok(it)
    }

    /// Pages of the file with this inode, which is the arena of the process that exported `handle`.
    pub fn of_arena(
        handle: u64,
        inode: u64,
        offset: u64,
        bytes: usize,
        device: u32,
    ) -> Result<Self> {
        let is_arena = |link: &PathBuf| {
            fs::read_link(link).is_ok_and(|it| it.to_string_lossy().starts_with("/memfd:"))
                && fs::metadata(link).is_ok_and(|it| it.ino() == inode)
        };
        let file = Arc::new(open_of_process(handle >> OFFSET_BITS, is_arena)?);
        let (owner, is_shared) = (Owner::Arena, true.into());
        Ok(Self { file, offset, bytes, device, is_host: false, owner, is_shared })
    }
}

impl Drop for Physical {
    fn drop(&mut self) {
        match self.owner {
            Owner::Pool(pool) => drop(pool.in_use.fetch_sub(self.bytes as u64, Relaxed)),
            Owner::Exporter => {}
            Owner::Arena => return,
        }
        let is_shared = self.is_shared.load(Relaxed);
        if is_shared && !(self.set_lock(libc::F_UNLCK) && self.set_lock(libc::F_WRLCK)) {
            return;
        }
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        let bytes = ALIGNMENT + (self.bytes as u64).next_multiple_of(ALIGNMENT);
        // SAFETY: the file is open. Whatever still maps these pages reads zeros.
        unsafe { libc::fallocate(self.file.as_raw_fd(), mode, self.header() as i64, bytes as i64) };
        if is_shared {
            self.set_lock(libc::F_UNLCK);
        }
    }
}
