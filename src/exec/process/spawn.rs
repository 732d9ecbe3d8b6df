//! Both sides of starting the fork server as the program `distworker-child`.

use std::ffi::{CString, OsString};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::{env, mem};

use nix::spawn::{PosixSpawnAttr, PosixSpawnFileActions, PosixSpawnFlags, posix_spawn};
use nix::sys::signal::SigSet;

use super::plan::{Plan, ServerConfig};
use super::wire::{self, Incarnation, Kind, Message, Received};
use super::{fork_server, isolation, symbol};
use crate::chip::{Recipe, StartEngine};
use crate::error::{Error, Result, ensure, error};
use crate::exec::mailbox::Mailbox;
use crate::os::{Descriptor, Region, library};

const PROGRAM: &str = "distworker-child";
const VARIABLE: &str = "DISTWORKER_CHILD";
/// The first argument. The version and the socket's number follow.
pub(super) const FLAG: &str = "--template";

/// Both sides must agree on the messages, the manifest and the mailbox.
fn version() -> String {
    /// Raised when one of them changes within a version.
    const PROTOCOL: u32 = 4;
    format!("{}+{PROTOCOL}.{}", env!("CARGO_PKG_VERSION"), size_of::<Mailbox>())
}

/// The program to run: the one that was chosen, or the one installed with this library.
pub(super) fn find_program(setting: Option<&Path>) -> Result<PathBuf> {
    let variable = || env::var_os(VARIABLE).filter(|path| !path.is_empty()).map(PathBuf::from);
    if let Some(chosen) = setting.map(Path::to_owned).or_else(variable) {
        return Ok(chosen);
    }
    // The last is for a library in a directory such as `lib/x86_64-linux-gnu`.
    let relative = ["../libexec/", "", "../../libexec/"].map(|it| it.to_owned() + PROGRAM);
    let places = library::places(&relative.each_ref().map(String::as_str));
    if let Some(found) = places.iter().find(|place| place.is_file()) {
        return Ok(found.clone());
    }
    let places: Vec<_> = places.iter().map(|place| place.display().to_string()).collect();
    let places = places.join(", ");
    Err(error!(System, "cannot find {PROGRAM}: set {VARIABLE} to its path (looked for {places})"))
}

/// Queues the fork server's first message in the socket: the descriptors of the shared memory and of
/// the manifest, which is `config` and the path of the host's `libdistworker.so`.
pub(super) fn send_manifest(
    plan: &Plan<'_>,
    config: &ServerConfig,
    socket: &Descriptor,
) -> Result<()> {
    for (id, hook) in [(plan.start_hook, "start"), (plan.stop_hook, "stop")] {
        let is_named = |id| plan.callables.get(id as usize).is_some_and(|it| it.symbol.is_some());
        ensure!(
            id.is_none_or(is_named),
            "in spawn mode the {hook} hook must be a function that a shared library exports"
        );
    }
    let manifest = (config, library::shared_library().map(OsString::from));
    let bytes = postcard::to_allocvec(&manifest).expect("a spawned server's callables are named");
    let copy = Region::new("manifest", bytes.len())?;
    // SAFETY: the region is new, and large enough.
    unsafe { copy.start().copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
    let files = [plan.arena, plan.staging, plan.control.region(), &copy].map(Region::file);
    let files = files.into_iter().map(|file| Ok(file?.as_raw_fd())).collect::<Result<Vec<_>>>()?;
    let socket = socket.get().ok_or_else(|| error!(System, "the host closed a new socket"))?;
    let sent = Message::new(Kind::Manifest, Incarnation::default()).send(socket, &files);
    sent.map_err(|cause| Error::system("pass on the shared memory", cause))
}

/// Runs `program` in a process group of its own, with `socket` open and signals blocked.
pub(super) fn spawn(program: &Path, arguments: &[OsString], socket: &Descriptor) -> Result<i32> {
    // Older C libraries leave close-on-exec set if the two numbers are the same.
    let number = if socket.raw() == 3 { 4 } else { 3 };
    let own = [FLAG.into(), version().into(), number.to_string().into()];
    let words = [&[program.into()], arguments, &own].concat();
    let variables = env::vars_os().map(|(name, value)| [name, value].join("=".as_ref()));
    let c_string = |text: OsString| CString::new(text.into_vec());
    let start = || -> io::Result<i32> {
        let argv = words.into_iter().map(c_string).collect::<Result<Vec<_>, _>>()?;
        let envp = variables.map(c_string).collect::<Result<Vec<_>, _>>()?;
        let (mut actions, mut attributes) =
            (PosixSpawnFileActions::init()?, PosixSpawnAttr::init()?);
        actions.add_dup2(socket.raw(), number)?;
        attributes.set_sigmask(&SigSet::all())?;
        attributes.set_flags(
            PosixSpawnFlags::POSIX_SPAWN_SETPGROUP | PosixSpawnFlags::POSIX_SPAWN_SETSIGMASK,
        )?;
        Ok(posix_spawn(program, &actions, &attributes, &argv, &envp)?.as_raw())
    };
    start().map_err(|cause| Error::system(format_args!("run {}", program.display()), cause))
}

/// The main function of `distworker-child`.
pub(crate) fn child_main(start_engine: StartEngine) -> ! {
    run(env::args_os().collect(), true, start_engine)
}

/// The same inside another program, which may have descriptors of its own.
pub(crate) fn embedded_main(words: Vec<OsString>, start_engine: StartEngine) -> ! {
    run(words, false, start_engine)
}

fn run(words: Vec<OsString>, is_alone: bool, start_engine: StartEngine) -> ! {
    isolation::run_and_exit(|| {
        let words: Vec<_> = words.iter().map(|word| word.to_string_lossy()).collect();
        match &words[..] {
            [program, flag, theirs, number] if flag == FLAG => match number.parse() {
                Ok(number) if is_socket(number) => {
                    serve(program, theirs, number, is_alone, start_engine)
                }
                _ => explain(),
            },
            [_, flag] if flag == "--version" => {
                writeln!(io::stdout(), "{PROGRAM} {}", env!("CARGO_PKG_VERSION")).is_err().into()
            }
            _ => explain(),
        }
    })
}

fn explain() -> i32 {
    let _ = writeln!(io::stderr(), "{PROGRAM} is run by the distworker library, not by hand");
    2
}

fn is_socket(number: RawFd) -> bool {
    // SAFETY: all zeros is a valid `stat`, and the call accepts any number.
    unsafe {
        let mut stat = mem::zeroed();
        libc::fstat(number, &mut stat) == 0 && stat.st_mode & libc::S_IFMT == libc::S_IFSOCK
    }
}

fn serve(
    program: &str,
    hosts_version: &str,
    number: RawFd,
    is_alone: bool,
    start_engine: StartEngine,
) -> i32 {
    // SAFETY: the socket is ours, and in a program of our own no other descriptor has an owner.
    let socket = unsafe {
        if is_alone {
            isolation::close_all_but(number);
        }
        OwnedFd::from_raw_fd(number)
    };
    let config = match version() {
        ours if ours == hosts_version => receive_manifest(socket.as_fd(), start_engine),
        ours => Err(error!(System, "{program} has version {ours}, the library {hosts_version}")),
    };
    match config {
        Ok(config) => fork_server::run(&config, socket),
        Err(why) => fork_server::refuse(socket.as_fd(), &why),
    }
}

/// Reads the configuration and maps the memory that it names.
fn receive_manifest(socket: BorrowedFd<'_>, start_engine: StartEngine) -> Result<ServerConfig> {
    let garbled = || error!(Internal, "the library sent no valid manifest");
    let Received::Message(Message { kind: Kind::Manifest, .. }, files) = wire::receive(socket)
    else {
        return Err(garbled());
    };
    let files = files?;
    let files: Vec<_> = files.iter().filter_map(Descriptor::get).collect();
    let [arena, staging, control, copy] = files[..] else { return Err(garbled()) };
    let mut bytes = Vec::new();
    let read = copy.try_clone_to_owned().and_then(|copy| File::from(copy).read_to_end(&mut bytes));
    read.map_err(|cause| Error::system("read the manifest", cause))?;
    let (mut config, library): (ServerConfig, Option<OsString>) =
        postcard::from_bytes(&bytes).map_err(|_| garbled())?;
    if let Some(Recipe::Cpu { start_engine: theirs, .. }) = &mut config.chip {
        *theirs = start_engine;
    }
    Region::attach(arena, config.arena.clone())?;
    Region::attach(staging, config.staging.clone())?;
    Region::attach(control, config.control.clone())?;
    library.inspect(|library| symbol::preload(library.as_ref()));
    Ok(config)
}
