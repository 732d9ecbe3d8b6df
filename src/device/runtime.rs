//! A `libruntime.so` of any generation: finding it, its functions, and their results as errors.

#![allow(non_snake_case, reason = "the names are the vendor's")]

use std::ffi::{CStr, OsStr, c_char, c_void};
use std::mem::ManuallyDrop;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use cann::{MsprofReporterCallback, rtDevBinary_t, rtTaskFailCallback};
use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_LAZY};

use super::fault::{Class, Fault};
use crate::error::{error, loader_text};
use crate::os::library;
use crate::{Error, Result};

const FILE: &str = "libruntime.so";
const SIMULATOR: &str = "libruntime_camodel.so";
/// The function that explains a failure. Only the CPU device exports it.
const CPU_REASON: &CStr = c"dist_cpu_last_error";

/// A handle of the runtime, or a device address.
pub(crate) type Handle = usize;

/// Declares the table, and a method for each function. Those that are `safe` take no memory but
/// by reference, and handles that are listed in the device's `Resources`.
macro_rules! functions {
    ($($safety:ident fn $name:ident($($arg:ident: $type:ty),*);)+) => {
        struct Functions {
            $($name: Option<unsafe extern "C" fn($($type),*) -> u32>,)+
        }

        impl Functions {
            fn of(library: &Library) -> Self {
                // SAFETY: these are the functions' types, and the library is never unloaded.
                Self { $($name: unsafe { library.get(stringify!($name)) }.ok().map(|it| *it),)+ }
            }
        }

        #[allow(clippy::too_many_arguments, reason = "the signatures are the vendor's")]
        impl Runtime {
            $(functions!(@method $safety $name($($arg: $type),*));)+
        }
    };
    (@method safe $name:ident($($arg:ident: $type:ty),*)) => {
        pub(super) fn $name(&self, $($arg: $type),*) -> Result<()> {
            functions!(@call self $name($($arg),*))
        }
    };
    (@method unsafe $name:ident($($arg:ident: $type:ty),*)) => {
        pub(super) unsafe fn $name(&self, $($arg: $type),*) -> Result<()> {
            functions!(@call self $name($($arg),*))
        }
    };
    (@call $self:ident $name:ident($($arg:ident),*)) => {{
        let name = CStr::from_bytes_until_nul(concat!(stringify!($name), "\0").as_bytes());
        let function = $self.functions.$name;
        // SAFETY: the arguments are references and live handles, or the caller vouches for them.
        $self.call(name.unwrap_or_default(), function.map(|it| move || unsafe { it($($arg),*) }))
    }};
}

functions! {
    safe fn rtGetSocVersion(name: &mut [u8; 128], room: u32);
    safe fn rtSetDevice(device: i32);
    safe fn rtDeviceReset(device: i32);
    safe fn rtCtxCreate(context: &mut Handle, mode: u32, device: i32);
    safe fn rtCtxSetCurrent(context: Handle);
    safe fn rtCtxDestroy(context: Handle);
    safe fn rtCtxGetOverflowAddr(address: &mut Handle);
    safe fn rtGetC2cCtrlAddr(address: &mut [u64; 8], bytes: &mut [u32; 8]);
    safe fn rtSetDeviceSatMode(mode: u32);
    safe fn rtDeviceSetLimit(device: i32, limit: u32, value: u32);
    safe fn rtMalloc(address: &mut Handle, bytes: u64, kind: u32, module: u16);
    safe fn rtMemGetInfo(free: &mut usize, total: &mut usize);
    safe fn rtFree(address: Handle);
    unsafe fn rtMemcpy(to: usize, room: u64, from: usize, bytes: u64, kind: u32);
    unsafe fn rtMemset(to: usize, room: u64, value: u32, bytes: u64);
    safe fn rtStreamCreate(stream: &mut Handle, priority: i32);
    safe fn rtStreamCreateWithFlags(stream: &mut Handle, priority: i32, flags: u32);
    safe fn rtModelBindStream(model: Handle, stream: Handle, flag: u32);
    safe fn rtModelUnbindStream(model: Handle, stream: Handle);
    safe fn rtStreamDestroy(stream: Handle);
    safe fn rtStreamDestroyForce(stream: Handle);
    safe fn rtStreamSynchronize(stream: Handle);
    safe fn rtStreamSynchronizeWithTimeout(stream: Handle, timeout_ms: i32);
    unsafe fn rtDevBinaryRegister(binary: &rtDevBinary_t, handle: &mut Handle);
    unsafe fn rtRegisterAllKernel(binary: &rtDevBinary_t, handle: &mut Handle);
    safe fn rtDevBinaryUnRegister(handle: Handle);
    unsafe fn rtFunctionRegister(handle: Handle, stub: *const c_char, name: *const c_char, symbol: *const c_char, mode: u32);
    unsafe fn rtKernelLaunch(stub: *const c_char, blocks: u32, args: *const u8, bytes: u32, sm: usize, stream: Handle);
    unsafe fn rtKernelLaunchWithFlagV2(stub: *const c_char, blocks: u32, args: *const c_void, sm: usize, stream: Handle, flags: u32, config: *const c_void);
    unsafe fn rtKernelLaunchWithHandleV2(handle: Handle, key: u64, blocks: u32, args: *const c_void, sm: usize, stream: Handle, config: *const c_void);
    safe fn rtCreateLaunchArgs(bytes: usize, host_bytes: usize, host_inputs: usize, data: &mut [u64; 2], handle: &mut Handle);
    safe fn rtDestroyLaunchArgs(handle: Handle);
    unsafe fn rtSetTaskFailCallback(callback: rtTaskFailCallback);
    unsafe fn rtSetMsprofReporterCallback(callback: MsprofReporterCallback);
    unsafe fn rtProfSetProSwitch(command: *const c_void, bytes: u32);
    unsafe fn rtProfilerStart(mask: u64, count: i32, devices: *const u32);
    unsafe fn rtProfilerStop(mask: u64, count: i32, devices: *const u32);
}

pub(crate) struct Runtime {
    functions: Functions,
    /// Where its symbols are looked up.
    scope: ManuallyDrop<Library>,
    /// The file that was loaded.
    pub(crate) path: PathBuf,
    reason: Option<extern "C" fn() -> *const c_char>,
    /// Once the device has lost its heartbeat, any call might hang.
    lost: OnceLock<Fault>,
}

fn load(path: &Path, flags: i32) -> Result<Library> {
    // SAFETY: whoever names a runtime vouches for its constructors.
    unsafe { Library::open(Some(path), RTLD_LAZY | RTLD_GLOBAL | flags) }.map_err(|cause| {
        error!(
            InvalidArgument,
            "cannot open the runtime {}: {}",
            path.display(),
            loader_text(&cause)
        )
    })
}

fn has(library: &Library, name: &CStr) -> bool {
    // SAFETY: the symbol is not used.
    unsafe { library.get::<*const c_void>(name.to_bytes_with_nul()) }.is_ok()
}

/// The one that this process has already, since two copies would be two devices; or else the one
/// installed with this library.
fn load_cpu_device() -> Result<Library> {
    if let Some(loaded) =
        load(FILE.as_ref(), libc::RTLD_NOLOAD).ok().filter(|it| has(it, CPU_REASON))
    {
        return Ok(loaded);
    }
    let places = library::places(&[&format!("distworker/cpu/{FILE}")]);
    let found = places.iter().find(|place| place.is_file()).or(places.first());
    load(found.ok_or_else(|| error!(System, "cannot tell where the CPU device is installed"))?, 0)
}

/// Whether `choice` is a path, and not a name such as "cpu".
pub(super) fn is_path(choice: &OsStr) -> bool {
    choice.as_bytes().contains(&b'/')
}

impl Runtime {
    /// `choice` is `DistDeviceConfig.runtime`.
    pub(super) fn open(choice: &OsStr) -> Result<Self> {
        let path = Path::new(choice);
        let library = match choice.as_bytes() {
            b"" => load(FILE.as_ref(), 0).or_else(|cause| {
                // One that is there but does not load is a broken install, and not to be passed over.
                let is_absent = cause.message().contains(&format!(": {FILE}: cannot open shared"));
                if is_absent { load_cpu_device() } else { Err(cause) }
            }),
            b"cpu" => load_cpu_device(),
            b"ascend" => load(FILE.as_ref(), 0),
            b"simulator" => load(SIMULATOR.as_ref(), 0),
            _ if !is_path(choice) => Err(error!(
                InvalidArgument,
                "`runtime` is {choice:?}; it must be \"ascend\", \"simulator\", \"cpu\" or a path with a slash"
            )),
            _ if !path.is_dir() => load(path, 0),
            _ if path.join(SIMULATOR).is_file() && !path.join(FILE).is_file() => {
                load(&path.join(SIMULATOR), 0)
            }
            _ => load(&path.join(FILE), 0),
        }?;
        let anchor = Functions::of(&library).rtSetDevice.map(|it| it as *const c_void);
        let anchor = anchor.ok_or_else(|| {
            error!(
                InvalidArgument,
                "the library for {choice:?} is no runtime: it lacks rtSetDevice"
            )
        })?;
        // SAFETY: that is the function's type.
        let reason = unsafe { library.get(CPU_REASON.to_bytes_with_nul()) }.ok().map(|it| *it);
        // It may have threads, so it is never unloaded.
        let library = ManuallyDrop::new(library);
        // The profiler that sets this has put its own functions in front of the runtime's.
        let is_watched = std::env::var_os("MSOP_SOCKET_PATH").is_some_and(|it| !it.is_empty());
        let scope = if is_watched { ManuallyDrop::new(Library::this()) } else { library };
        let path = library::file_at(anchor).unwrap_or_else(|| path.into());
        Ok(Self { functions: Functions::of(&scope), scope, path, reason, lost: OnceLock::new() })
    }

    pub(super) fn has(&self, function: &CStr) -> bool {
        has(&self.scope, function)
    }

    pub(super) fn can_fill(&self) -> bool {
        self.functions.rtMemset.is_some()
    }

    pub(crate) fn is_cpu(&self) -> bool {
        self.reason.is_some()
    }

    pub(crate) fn is_simulator(&self) -> bool {
        // The CPU device goes by that name too.
        let has_name = |name: &OsStr| name.to_string_lossy().contains("camodel");
        !self.is_cpu() && self.path.file_name().is_some_and(has_name)
    }

    pub(super) fn is_lost(&self) -> bool {
        self.lost.get().is_some()
    }

    #[inline]
    fn call(&self, call: &'static CStr, function: Option<impl FnOnce() -> u32>) -> Result<()> {
        match function.filter(|_| !self.is_lost()).map(|function| function()) {
            Some(0) => Ok(()),
            code => Err(self.explain(call, code)),
        }
    }

    #[cold]
    fn explain(&self, call: &'static CStr, code: Option<u32>) -> Error {
        let Some(fault) = code.map(|code| Fault { code, call }) else {
            return match self.lost.get() {
                Some(&lost) => Error::of_device(lost, format!("the device is lost: {lost}")),
                None => {
                    error!(Unsupported, "{} has no {}", self.path.display(), call.to_string_lossy())
                }
            };
        };
        if fault.decode().1 == Class::LostHeartbeat {
            self.lost.get_or_init(|| fault);
        }
        // SAFETY: the text is never null, and stays until this thread's next failure there.
        let reason =
            self.reason.map(|reason| unsafe { CStr::from_ptr(reason()) }.to_string_lossy());
        Error::of_device(fault, reason.map_or(fault.to_string(), |it| format!("{fault}: {it}")))
    }
}
