//! The host's hooks, which carry a context to another rank: `distworker/dfr.h`.

use std::ffi::c_void;
use std::{ptr, slice};

use crate::host::{Destroy, HOST, Hooks, Rebuild, Serialize};
use crate::lock;

/// `DistDfrContextHooks`.
#[repr(C)]
pub(crate) struct RawHooks {
    size: usize,
    serialize: Option<Serialize>,
    rebuild: Option<Rebuild>,
    destroy: Option<Destroy>,
    user: *mut c_void,
}

impl Hooks {
    /// # Safety
    /// `given` points to a struct that begins with its size.
    unsafe fn read(given: *const RawHooks) -> Result<Self, String> {
        // SAFETY: by the contract.
        let (size, known) =
            (unsafe { given.cast::<usize>().read_unaligned() }, size_of::<RawHooks>());
        if !(known..=4096).contains(&size) {
            return Err(format!("`size` is {size}; set it to the size of the struct, {known}"));
        }
        // SAFETY: the struct has `size` bytes, which are at least those of a `RawHooks`.
        let (RawHooks { serialize, rebuild, destroy, user, .. }, newer) = unsafe {
            (given.read_unaligned(), slice::from_raw_parts(given.add(1).cast::<u8>(), size - known))
        };
        if newer.iter().any(|&byte| byte != 0) {
            return Err("`hooks` sets a field from a newer header".into());
        }
        Ok(Self {
            serialize: serialize.ok_or("`serialize` is NULL")?,
            rebuild: rebuild.ok_or("`rebuild` is NULL")?,
            destroy,
            user: user.expose_provenance(),
        })
    }
}

/// # Safety
/// `given` is null, or it and its hooks keep to `distworker/dfr.h`.
pub(crate) unsafe fn set_hooks(given: *const RawHooks) -> Result<(), String> {
    // SAFETY: by the contract.
    let hooks = (!given.is_null()).then(|| unsafe { Hooks::read(given) }).transpose()?;
    crate::fork::excluded(|| *lock(&HOST.context_hooks) = hooks);
    Ok(())
}

fn hooks() -> Option<Hooks> {
    crate::fork::excluded(|| *lock(&HOST.context_hooks))
}

/// `None` if there are no hooks.
///
/// # Safety
/// `context` is what the host has given to a task.
pub(super) unsafe fn serialize(context: *mut c_void) -> Option<Vec<u8>> {
    unsafe extern "C" fn put(sink: *mut c_void, data: *const c_void, bytes: usize) {
        if !data.is_null() {
            // SAFETY: the hook passes on the `sink` below, and that many bytes.
            unsafe {
                (*sink.cast::<Vec<u8>>()).extend(slice::from_raw_parts(data.cast::<u8>(), bytes))
            }
        }
    }
    let (hooks, mut bytes) = (hooks()?, Vec::<u8>::new());
    // SAFETY: whoever set the hooks vouched for them.
    unsafe { (hooks.serialize)(hooks.user as _, context, Some(put), (&raw mut bytes).cast()) };
    Some(bytes)
}

/// A context on a rank other than the root.
pub(super) struct RebuiltContext(usize, Hooks);

impl RebuiltContext {
    pub(super) fn from(bytes: &[u8]) -> Result<Self, String> {
        let hooks = hooks().ok_or("it has not called dist_dfr_set_context_hooks")?;
        // SAFETY: whoever set the hooks vouched for them.
        match unsafe { (hooks.rebuild)(hooks.user as _, bytes.as_ptr().cast(), bytes.len()) } {
            context if context.is_null() => Err("its hook has not rebuilt the context".into()),
            context => Ok(Self(context.expose_provenance(), hooks)),
        }
    }

    pub(super) fn get(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.0)
    }
}

impl Drop for RebuiltContext {
    fn drop(&mut self) {
        // SAFETY: the hook's partner has made the context, and no task uses it any more.
        self.1.destroy.inspect(|destroy| unsafe { destroy(self.1.user as _, self.get()) });
    }
}
