//! What a chip's threads are doing, kept in its mailbox so that the host can say where a chip
//! crashed or was stuck. The host makes nothing of it but words.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use crossbeam_utils::CachePadded;

use crate::sync::this_thread;

/// Slot 0 is for the chip's own thread; then one for each that runs kernels, as far as they go.
const SLOTS: usize = if cfg!(loom) { 1 } else { 256 };
/// The most activities that a message lists.
const LISTED: usize = 4;

/// Bits that the signal handler adds to a slot.
const CRASHED: u64 = 1 << 6;
const PROTECTED: u64 = 1 << 7;
/// `SEGV_ACCERR`: the page exists, but not for this kind of access.
const ACCESS_REFUSED: c_int = 2;

#[derive(Clone, Copy)]
pub(super) enum Doing {
    HostRuntime,
    Loading,
    Orchestration,
    Kernel { func_id: u8, task: u32 },
    CopyingBack,
}

impl Doing {
    fn word(self) -> u64 {
        match self {
            Self::HostRuntime => 1,
            Self::Loading => 2,
            Self::Orchestration => 3,
            Self::Kernel { func_id, task } => 4 | u64::from(func_id) << 8 | u64::from(task) << 32,
            Self::CopyingBack => 5,
        }
    }

    fn describe(word: u64) -> Option<String> {
        let (func_id, task) = ((word >> 8) as u8, word >> 32);
        Some(match word % CRASHED {
            1 => "the PTO host runtime".into(),
            2 => "the loading of the callable".into(),
            3 => "the orchestration".into(),
            4 => format!("kernel func_id {func_id} (task {task} of the callable)"),
            5 => "the copying back of results".into(),
            _ => return None,
        })
    }
}

/// All zeros means nothing.
#[repr(C)]
pub(crate) struct Activity([CachePadded<AtomicU64>; SLOTS]);

impl Default for Activity {
    fn default() -> Self {
        Self(std::array::from_fn(|_| CachePadded::default()))
    }
}

impl Activity {
    /// The end of a sentence about the chip: empty, or beginning with a comma.
    pub(crate) fn describe(&self) -> String {
        let words: Vec<_> = self.0.iter().map(|slot| slot.load(Relaxed)).collect();
        let crashed = words.iter().find(|&&word| word & CRASHED != 0);
        let words = crashed.map_or(&words[..], std::slice::from_ref);
        let places: Vec<_> =
            words.iter().copied().filter_map(Doing::describe).take(LISTED).collect();
        let hint = match crashed {
            Some(word) if word & PROTECTED != 0 => {
                ", by a write past the end of a device buffer or to other protected memory"
            }
            _ => "",
        };
        if places.is_empty() {
            String::new()
        } else {
            format!(", in {}{hint}", places.join(" and "))
        }
    }
}

/// Where a chip notes its activity: nowhere, unless it has a process of its own.
#[derive(Clone, Copy, Default)]
pub(crate) struct ActivityWriter(pub(crate) Option<&'static Activity>);

const FAULTS: [c_int; 5] = [libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGFPE, libc::SIGABRT];

/// The thread in each slot. Thread-local storage may allocate, which a signal handler must not.
static THREADS: [AtomicUsize; SLOTS] = [const { AtomicUsize::new(0) }; SLOTS];
/// The activity of this process, and the earlier handlers of `FAULTS`.
static WATCH: OnceLock<(&Activity, [libc::sigaction; FAULTS.len()])> = OnceLock::new();

impl ActivityWriter {
    #[inline]
    pub(super) fn during<R>(self, slot: usize, doing: Doing, body: impl FnOnce() -> R) -> R {
        let Some(word) = self.0.and_then(|activity| activity.0.get(slot)) else { return body() };
        if THREADS[slot].load(Relaxed) != this_thread() {
            THREADS[slot].store(this_thread(), Relaxed);
        }
        word.store(doing.word(), Relaxed);
        let result = body();
        word.store(0, Relaxed);
        result
    }

    /// From now on a fault marks the slot of its thread, and then has the effect that it had.
    pub(super) fn watch_for_crashes(self) {
        let Some(activity) = self.0.filter(|_| WATCH.get().is_none()) else { return };
        // SAFETY: all zeros is a valid action, and the handler is safe at any moment.
        unsafe {
            let earlier = FAULTS.map(|signal| {
                let mut action = std::mem::zeroed();
                libc::sigaction(signal, std::ptr::null(), &mut action);
                action
            });
            WATCH.get_or_init(|| (activity, earlier));
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = mark_crash as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
            for signal in FAULTS {
                libc::sigaction(signal, &action, std::ptr::null_mut());
            }
        }
    }
}

extern "C" fn mark_crash(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    let Some((activity, earlier)) = WATCH.get() else { return };
    let Some((_, earlier)) = FAULTS.iter().zip(earlier).find(|(fault, _)| **fault == signal) else {
        return;
    };
    // SAFETY: the kernel passes a valid `info`.
    let is_protected = signal == libc::SIGSEGV && unsafe { (*info).si_code } == ACCESS_REFUSED;
    for (word, thread) in activity.0.iter().zip(&THREADS) {
        if thread.load(Relaxed) == this_thread() && word.load(Relaxed) != 0 {
            word.fetch_or(CRASHED | if is_protected { PROTECTED } else { 0 }, Relaxed);
        }
    }
    type Handler = unsafe extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void);
    // SAFETY: the earlier action was valid, and its flag gives the type of its handler. The raised
    // signal is delivered when this handler returns.
    unsafe {
        if earlier.sa_flags & libc::SA_SIGINFO != 0 && earlier.sa_sigaction > libc::SIG_IGN {
            std::mem::transmute::<usize, Handler>(earlier.sa_sigaction)(signal, info, context);
        } else {
            libc::sigaction(signal, earlier, std::ptr::null_mut());
            libc::raise(signal);
        }
    }
}
