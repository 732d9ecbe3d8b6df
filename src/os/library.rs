//! How this code came into the process, and where the files that were installed with it are.

use std::ffi::{CStr, CString, OsStr, c_char, c_uint, c_void};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::{fs, ptr, slice};

const SONAME: &str = "libdistworker.so.0";
const HERE: *const c_void = look_up as *const c_void;

/// What the loader knows of `address`.
pub(crate) fn look_up(address: *const c_void) -> Option<libc::Dl_info> {
    // SAFETY: all zeros is a valid result, and the call accepts any address.
    unsafe {
        let mut found = std::mem::zeroed();
        (libc::dladdr(address, &mut found) != 0).then_some(found)
    }
}

/// Whether the function at `address` is exported as `name`.
pub(crate) fn is_named(address: *const c_void, name: &CStr) -> bool {
    let found = look_up(address)
        .filter(|it| !it.dli_sname.is_null() && it.dli_saddr.cast_const() == address);
    // SAFETY: the loader's strings live as long as the library.
    found.is_some_and(|found| unsafe { CStr::from_ptr(found.dli_sname) } == name)
}

/// Whether the code at `address` lies in the main program, and not in a shared library.
pub(crate) fn is_in_program(address: *const c_void) -> bool {
    // SAFETY: the call only reads. The value is the address of the main program's headers.
    let program = ptr::without_provenance(unsafe { libc::getauxval(libc::AT_PHDR) } as usize);
    let base = |address| look_up(address).map(|found| found.dli_fbase);
    base(address) == base(program)
}

/// The file whose code is at `address`, by a path that does not depend on the working directory.
pub(crate) fn file_at(address: *const c_void) -> Option<PathBuf> {
    loaded_as(address).or_else(|| mapped_file(address))
}

/// `libdistworker.so`: the one that this code is, or else the one that was installed with it.
pub(crate) fn shared_library() -> Option<PathBuf> {
    let own = file_at(HERE).filter(|file| is_ours(file));
    own.or_else(|| places(&[SONAME]).into_iter().find(|place| place.is_file()))
}

/// Where to look, in turn, for a file that is installed at one of the paths `relative` to `lib`.
///
/// `libdistworker.so` looks beside itself, and nowhere else: another tree may be of another
/// version. A program or library that has this code linked in looks beside itself, in `../lib`,
/// and where the loader would look for its libraries.
pub(crate) fn places(relative: &[&str]) -> Vec<PathBuf> {
    // They differ if the file was loaded through a link.
    let files: Vec<_> = [loaded_as(HERE), mapped_file(HERE)].into_iter().flatten().collect();
    let mut directories: Vec<_> =
        files.iter().filter_map(|it| Some(it.parent()?.to_owned())).collect();
    if !files.iter().any(|file| is_ours(file)) {
        directories.extend(directories.clone().into_iter().map(|it| it.join("../lib")));
        directories.extend(search_path().into_iter().flatten().filter(|it| it.is_absolute()));
    }
    let mut places = Vec::new();
    for place in directories.iter().flat_map(|from| relative.iter().map(|it| from.join(it))) {
        if !places.contains(&place) {
            places.push(place);
        }
    }
    places
}

fn is_ours(file: &Path) -> bool {
    file.file_name().is_some_and(|name| name.as_bytes().starts_with(b"libdistworker.so"))
}

/// `LD_LIBRARY_PATH`, the run path of the file that this code is in, and the system's directories.
fn search_path() -> Option<Vec<PathBuf>> {
    /// `Dl_serpath`.
    #[repr(C)]
    struct Entry(*const c_char, c_uint);
    /// `Dl_serinfo`: its bytes, with the names that follow it, and the number of entries.
    #[repr(C)]
    struct List(usize, c_uint, [Entry; 0]);

    let name = match is_in_program(HERE) {
        true => None,
        false => Some(CString::new(name_at(HERE)?.as_os_str().as_bytes()).ok()?),
    };
    let name = name.as_deref().map_or(ptr::null(), CStr::as_ptr);
    // SAFETY: nothing is loaded. The first request gives the size of the memory that the second
    // fills with entries, and with the strings that they point to.
    unsafe {
        let handle = libc::dlopen(name, libc::RTLD_LAZY | libc::RTLD_NOLOAD);
        let ask = |request, list: *mut List| libc::dlinfo(handle, request, list.cast()) == 0;
        let mut head = List(0, 0, []);
        (!handle.is_null()).then_some(())?;
        let is_sized = ask(libc::RTLD_DI_SERINFOSIZE, &mut head);
        let mut memory = vec![0_usize; head.0.max(size_of::<List>()).div_ceil(size_of::<usize>())];
        let list = memory.as_mut_ptr().cast::<List>();
        list.write(head);
        let is_filled = is_sized && ask(libc::RTLD_DI_SERINFO, list);
        libc::dlclose(handle);
        is_filled.then(|| {
            let entries = slice::from_raw_parts(list.add(1).cast::<Entry>(), (*list).1 as usize);
            entries.iter().map(|entry| path_of(entry.0)).collect()
        })
    }
}

/// # Safety
/// `name` is a C string.
unsafe fn path_of(name: *const c_char) -> PathBuf {
    // SAFETY: by the contract.
    OsStr::from_bytes(unsafe { CStr::from_ptr(name) }.to_bytes()).into()
}

/// The loader's name for the file whose code is at `address`.
fn name_at(address: *const c_void) -> Option<PathBuf> {
    let name = look_up(address).map(|found| found.dli_fname).filter(|name| !name.is_null())?;
    // SAFETY: the loader's strings live as long as the library.
    Some(unsafe { path_of(name) })
}

/// The path by which a library was loaded, unless that depends on what the working directory was.
/// For the main program the loader has only `argv[0]`, which may be anything.
fn loaded_as(address: *const c_void) -> Option<PathBuf> {
    name_at(address).filter(|path| path.is_absolute() && !is_in_program(address))
}

/// The real path of the file that is mapped at `address`.
fn mapped_file(address: *const c_void) -> Option<PathBuf> {
    let maps = fs::read("/proc/self/maps").ok()?;
    maps.split(|&byte| byte == b'\n').find_map(|line| {
        let range = line.split(|&byte| byte == b' ').next()?;
        let (start, end) = str::from_utf8(range).ok()?.split_once('-')?;
        let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
        let path = &line[line.iter().position(|&byte| byte == b'/')?..];
        (start?..end?).contains(&address.addr()).then(|| OsStr::from_bytes(path).into())
    })
}
