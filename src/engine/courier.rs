//! How something other than its arguments comes back from a task on another rank.

use crate::CallableId;

/// Takes one message.
pub(crate) type Put<'a> = &'a mut dyn FnMut(&[u8]);

/// It runs on the thread that talks to the other ranks.
pub(crate) trait Courier: Send + Sync {
    /// The tasks of this callable, and of its later names, have messages.
    fn callable(&self) -> CallableId;

    /// Gives what a task with `params` has left on this rank. It is about to be reported.
    fn pack(&self, params: &[u8], put: Put<'_>);

    /// Takes a message from a rank below, before the end of its task is heard of.
    fn unpack(&self, message: &[u8]);
}
