//! Devices, their contexts, and which of those each thread is in.

use std::cell::Cell;
use std::ops::Deref;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::sync::{Arc, Mutex, Weak};

use crate::fault::{Result, ensure, fault};
use crate::fresh::Fresh;
use crate::handles::Table;
use crate::memory::{self, Source};
use crate::settings::MAX_DEVICES;
use crate::{binary, engine, event, lock, model, stream};

const OVERFLOW_BYTES: usize = 512;
pub const C2C_BYTES: usize = 4096;

/// What kernels are told of their device: the saturation mode, then the two stack limits.
pub type Modes = [AtomicU32; 3];

#[inline]
pub fn modes(device: u32) -> &'static Modes {
    struct All([Modes; MAX_DEVICES]);
    impl Default for All {
        fn default() -> Self {
            Self(std::array::from_fn(|_| Modes::default()))
        }
    }
    static MODES: Fresh<All> = Fresh::new();
    &MODES.deref().0[device as usize]
}

pub struct Context {
    pub handle: usize,
    pub device: u32,
    /// Whether it is the one that `rtSetDevice` selects.
    is_default: bool,
    pub overflow: usize,
    pub c2c: usize,
    /// Made at its first use.
    default_stream: Mutex<usize>,
    is_destroyed: AtomicBool,
}

pub static CONTEXTS: Table<Context> = Table::new("context");

/// A device, and a thread that has selected it and not yet reset it.
type Holder = (u32, Weak<()>);

static HOLDERS: Fresh<Mutex<Vec<Holder>>> = Fresh::new();
/// Keeps a device from having two default contexts, and a selection from seeing a reset half done.
static TURN: Fresh<Mutex<()>> = Fresh::new();

thread_local! {
    /// 0 until the thread has chosen. It has no destructor, so exit hooks can still use it.
    static CURRENT: Cell<usize> = const { Cell::new(0) };
    static ALIVE: Arc<()> = Arc::new(());
}

fn this_thread() -> Weak<()> {
    ALIVE.try_with(Arc::downgrade).unwrap_or_default()
}

fn add(device: u32, is_default: bool) -> Result<usize> {
    engine::start()?;
    let overflow = memory::allocate(OVERFLOW_BYTES, Source::Runtime, device)?;
    let c2c = memory::allocate(C2C_BYTES, Source::Runtime, device)?;
    CONTEXTS.add(|handle| Context {
        handle,
        device,
        is_default,
        overflow,
        c2c,
        default_stream: Mutex::new(0),
        is_destroyed: AtomicBool::new(false),
    })
}

fn default_of(device: u32) -> Result<usize> {
    stream::check_outside_callback()?;
    let _turn = lock(&TURN);
    match CONTEXTS.find(|it| it.is_default && it.device == device).first() {
        Some(context) => Ok(context.handle),
        None => add(device, true),
    }
}

pub fn select_device(device: u32) -> Result<()> {
    let me = this_thread();
    let mut holders = lock(&HOLDERS);
    holders.retain(|(held, by)| by.strong_count() != 0 && !(*held == device && by.ptr_eq(&me)));
    holders.push((device, me));
    drop(holders);
    CURRENT.set(default_of(device)?);
    Ok(())
}

pub fn create(device: u32) -> Result<usize> {
    stream::check_outside_callback()?;
    add(device, false).inspect(|&handle| CURRENT.set(handle))
}

pub fn make_current(handle: usize) -> Result<()> {
    CONTEXTS.get(handle).map(|_| CURRENT.set(handle))
}

pub fn forget_choice() {
    CURRENT.set(0);
}

/// The handle of the context that this thread has chosen, or 0.
#[inline]
pub fn chosen() -> usize {
    CURRENT.get()
}

/// This thread's context. One that has never chosen is on device 0.
pub fn current() -> Result<Arc<Context>> {
    let handle = if chosen() == 0 { default_of(0)? } else { chosen() };
    CONTEXTS.get(handle).map_err(|_| {
        fault!(CONTEXT_NULL, "this thread's context has been destroyed, or its device reset")
    })
}

pub fn destroy(handle: usize) -> Result<()> {
    stream::check_outside_callback()?;
    ensure!(
        !CONTEXTS.get(handle)?.is_default,
        PARAM_INVALID,
        "a default context is released by resetting its device"
    );
    CONTEXTS.remove(handle)?.release();
    Ok(())
}

/// Releases all that is on `device`, unless another thread that selected it has yet to reset it.
pub fn reset(device: u32) -> Result<()> {
    stream::check_outside_callback()?;
    let (_turn, me) = (lock(&TURN), this_thread());
    let mut holders = lock(&HOLDERS);
    let before = holders.len();
    holders.retain(|(held, by)| !(*held == device && by.ptr_eq(&me)));
    let is_held = holders.iter().any(|(held, by)| *held == device && by.strong_count() != 0);
    if is_held && holders.len() < before {
        return Ok(());
    }
    holders.retain(|(held, _)| *held != device);
    drop(holders);
    CONTEXTS.remove_if(|context| context.device == device).iter().for_each(|it| it.release());
    binary::release(device);
    event::release(device);
    memory::release(device);
    modes(device).iter().for_each(|mode| mode.store(0, Relaxed));
    Ok(())
}

impl Context {
    pub fn default_stream(self: &Arc<Self>) -> Result<usize> {
        let mut handle = lock(&self.default_stream);
        ensure!(!self.is_destroyed.load(Relaxed), CONTEXT_NULL, "the context has been destroyed");
        if *handle == 0 {
            *handle = stream::create(self, 0)?;
        }
        Ok(*handle)
    }

    fn release(&self) {
        self.is_destroyed.store(true, Relaxed);
        drop(lock(&self.default_stream));
        stream::release(self.handle);
        model::release(self.handle);
        for address in [self.overflow, self.c2c] {
            // A reset on another thread may have been quicker.
            let _ = memory::free(address, Source::Runtime);
        }
    }
}
