//! ACL's calls. They share the runtime's state, so they live here, and `libascendcl.so` jumps to them
//! through [`dist_cpu_acl_entries`]. The comments on them become `acl/acl.h`.

mod allocator;
mod builtin;
mod call;
mod callback;
mod copy;
mod device;
mod event;
mod memory;
mod model;
mod profiler;
mod stream;
mod system;
mod tdt_queue;
mod tensor_channel;
mod types;
mod virtual_memory;

use self::{
    allocator::*, builtin::*, callback::*, copy::*, device::*, event::*, memory::*, model::*,
    profiler::*, stream::*, system::*, tdt_queue::*, tensor_channel::*, virtual_memory::*,
};

#[repr(transparent)]
pub struct Entry(*const ());

// SAFETY: it is the address of a function.
unsafe impl Sync for Entry {}

macro_rules! table {
    ($($name:ident)+) => {
        /// The calls, in the order of `cann::for_each_acl_call`.
        #[unsafe(no_mangle)]
        pub static dist_cpu_acl_entries: [Entry; [$(stringify!($name)),+].len()] =
            [$(Entry($name as *const ())),+];
    };
}
cann::for_each_acl_call!(table);
