//! Calls that programs link to for options of the hardware. They read none of their arguments.

use crate::result::{failure, guard};

macro_rules! unsupported {
    ($($name:ident)+) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> i32 {
            let call = std::ffi::CString::new(stringify!($name)).unwrap_or_default();
            guard(&call, || Err(failure!(NOT_SUPPORT, "the CPU device cannot map memory between ranks")))
        }
    )+};
}

unsupported! {
    HcclCommSetMemoryRange HcclCommUnsetMemoryRange
    HcclCommActivateCommMemory HcclCommDeactivateCommMemory
    HcclCommSymWinRegister HcclCommSymWinDeregister
}
