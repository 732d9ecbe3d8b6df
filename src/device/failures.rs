//! The failure callback. A runtime has one for the whole process, so ours passes each failure on to
//! those who listen to its device.

use std::cell::Cell;
use std::ptr;
use std::sync::{PoisonError, RwLock};

use cann::rtExceptionInfo;

use super::{Device, Fault};
use crate::error::{contain_panic, ensure};
use crate::{Result, os};

/// Is told of a fault, and of the ids of its task and its stream.
pub(crate) type Listener = Box<dyn Fn(Fault, u32, u32) + Send + Sync>;

struct Entry {
    /// The address of its `Device`.
    owner: usize,
    device: i32,
    fork_generation: u32,
    listener: Listener,
}

/// It is held during the calls, so that a listener which has been removed is not running.
static LISTENERS: RwLock<Vec<Entry>> = RwLock::new(Vec::new());

thread_local! {
    static IS_INSIDE: Cell<bool> = const { Cell::new(false) };
}

pub(super) fn check_outside() -> Result<()> {
    ensure!(!IS_INSIDE.get(), "a failure callback cannot use a device: it could wait for itself");
    Ok(())
}

unsafe extern "C" fn pass_on(info: *mut rtExceptionInfo) {
    // SAFETY: every generation's struct begins with these words.
    let Some(&[task, stream, _, device, code]) = (unsafe { info.cast::<[u32; 5]>().as_ref() })
    else {
        return;
    };
    let listeners = LISTENERS.read().unwrap_or_else(PoisonError::into_inner);
    let is_concerned =
        |it: &&Entry| (it.device as u32, it.fork_generation) == (device, os::fork_generation());
    let outer = IS_INSIDE.replace(true);
    for entry in listeners.iter().filter(is_concerned) {
        contain_panic(|| (entry.listener)(Fault { code, call: c"a task" }, task, stream));
    }
    IS_INSIDE.set(outer);
}

impl Device {
    pub(crate) fn set_listener(&self, listener: Option<Listener>) -> Result<()> {
        self.check_usable()?;
        if listener.is_some() {
            self.enter()?;
            // SAFETY: any thread may call the function, at any time.
            unsafe { self.runtime.rtSetTaskFailCallback(Some(pass_on)) }?;
        }
        let (owner, device, fork_generation) =
            (ptr::from_ref(self).addr(), self.id, self.fork_generation);
        let mut listeners = LISTENERS.write().unwrap_or_else(PoisonError::into_inner);
        listeners.retain(|entry| entry.owner != owner);
        listeners.extend(listener.map(|listener| Entry {
            owner,
            device,
            fork_generation,
            listener,
        }));
        Ok(())
    }
}
