//! The program and the shared libraries that are loaded in this process.
//!
//! `dl_iterate_phdr` takes a lock of the loader's that glibc does not reset in a fork.

use std::ffi::{CStr, c_int, c_void};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::Range;
use std::{ptr, slice};

use super::without_forks;

/// One executable segment.
#[derive(PartialEq)]
struct Segment {
    addresses: Range<usize>,
    /// A hash of its file's name and notes, which hold the build id. It tells a library from another
    /// that is loaded at the same address later.
    identity: u64,
}

/// The code that the process had at one moment, which is what a fork made then has.
pub(crate) struct LoadedCode {
    segments: Vec<Segment>,
    /// Those of them that were loaded when [`changes`] gave `seen`.
    still_loaded: Vec<Range<usize>>,
    seen: Option<u64>,
}

impl LoadedCode {
    pub(crate) fn now() -> Self {
        Self { segments: segments(), still_loaded: Vec::new(), seen: None }
    }

    /// Whether it had the code that is at `address` now. That is quick unless a library has been loaded
    /// or unloaded since the last call.
    pub(crate) fn has(&mut self, address: usize) -> bool {
        let changes = Some(changes());
        if std::mem::replace(&mut self.seen, changes) != changes {
            let same = segments().into_iter().filter(|it| self.segments.contains(it));
            self.still_loaded = same.map(|it| it.addresses).collect();
        }
        self.still_loaded.iter().any(|it| it.contains(&address))
    }
}

/// How often a library has been loaded or unloaded.
fn changes() -> u64 {
    unsafe extern "C" fn read(file: *mut libc::dl_phdr_info, _: usize, to: *mut c_void) -> c_int {
        // SAFETY: `file` is from the loader, and `to` is `count` below.
        unsafe { to.cast::<u64>().write((*file).dlpi_adds + (*file).dlpi_subs) };
        1
    }
    let mut count = 0u64;
    // SAFETY: `read` is given `count`, which outlives the call.
    without_forks(|| unsafe {
        libc::dl_iterate_phdr(Some(read), ptr::from_mut(&mut count).cast())
    });
    count
}

fn segments() -> Vec<Segment> {
    let mut code = Vec::new();
    // SAFETY: `add_file` is given `code`, which outlives the call.
    without_forks(|| unsafe {
        libc::dl_iterate_phdr(Some(add_file), ptr::from_mut(&mut code).cast())
    });
    code
}

/// # Safety
/// `file` is from the loader, and `code` is a `Vec<Segment>` that nothing else uses meanwhile.
unsafe extern "C" fn add_file(file: *mut libc::dl_phdr_info, _: usize, code: *mut c_void) -> c_int {
    // SAFETY: by the contract. The loader keeps the name, the headers and the notes mapped.
    unsafe {
        let (file, code) = (&*file, &mut *code.cast::<Vec<Segment>>());
        let headers = slice::from_raw_parts(file.dlpi_phdr, file.dlpi_phnum.into());
        let addresses = |header: &libc::Elf64_Phdr| {
            let start = file.dlpi_addr.wrapping_add(header.p_vaddr) as usize;
            start..start + header.p_memsz as usize
        };
        let mut hasher = DefaultHasher::new();
        CStr::from_ptr(file.dlpi_name).hash(&mut hasher);
        for notes in headers.iter().filter(|it| it.p_type == libc::PT_NOTE).map(addresses) {
            let start = ptr::with_exposed_provenance::<u8>(notes.start);
            slice::from_raw_parts(start, notes.len()).hash(&mut hasher);
        }
        let is_code =
            |it: &&libc::Elf64_Phdr| it.p_type == libc::PT_LOAD && it.p_flags & libc::PF_X != 0;
        let segment = |it| Segment { addresses: addresses(it), identity: hasher.finish() };
        code.extend(headers.iter().filter(is_code).map(segment));
    }
    0
}
