//! C streams across a fork: what was buffered is written once, by the process that buffered it.

/// Writes what every stream has buffered.
///
/// `fflush(NULL)` would wait for the lock of each stream, and a thread that waits for input holds
/// one for as long as it likes. So streams that are in use are passed over.
pub(super) fn flush() {
    // SAFETY: the call is given a locked, open stream.
    each_unwritten(|stream| unsafe {
        libc::fflush(stream);
    });
}

/// In a new process: drops what the host buffered since its [`flush`], and will write itself.
pub(super) fn forget() {
    unsafe extern "C" {
        fn __fpurge(stream: *mut libc::FILE);
    }
    // SAFETY: the call is given a locked, open stream.
    each_unwritten(|stream| unsafe { __fpurge(stream) });
}

/// Uses glibc's list of the open streams.
fn each_unwritten(action: impl Fn(*mut libc::FILE)) {
    use std::ffi::c_void;
    unsafe extern "C" {
        fn _IO_list_lock();
        fn _IO_list_unlock();
        fn _IO_iter_begin() -> *mut c_void;
        fn _IO_iter_end() -> *mut c_void;
        fn _IO_iter_next(at: *mut c_void) -> *mut c_void;
        fn _IO_iter_file(at: *mut c_void) -> *mut libc::FILE;
        fn __fpending(stream: *mut libc::FILE) -> usize;
        fn ftrylockfile(stream: *mut libc::FILE) -> i32;
        fn funlockfile(stream: *mut libc::FILE);
    }
    // SAFETY: under the list's lock, which `fork` takes too, no stream comes or goes.
    unsafe {
        _IO_list_lock();
        let mut at = _IO_iter_begin();
        while at != _IO_iter_end() {
            let stream = _IO_iter_file(at);
            if ftrylockfile(stream) == 0 {
                if __fpending(stream) != 0 {
                    action(stream);
                }
                funlockfile(stream);
            }
            at = _IO_iter_next(at);
        }
        _IO_list_unlock();
    }
}
