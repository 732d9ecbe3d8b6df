//! Calls that programs link to for options of the hardware. They read none of their arguments.

use crate::result::{c_name, failure, guard};

macro_rules! unsupported {
    ($($name:ident)+) => {$(
        #[unsafe(no_mangle)]
        pub extern "C" fn $name() -> i32 {
            guard(c_name!($name), || Err(failure!(NOT_SUPPORT, "the CPU device cannot map memory between ranks")))
        }
    )+};
}

unsupported! {
    HcclCommSetMemoryRange HcclCommUnsetMemoryRange
    HcclCommActivateCommMemory HcclCommDeactivateCommMemory
    HcclCommSymWinRegister HcclCommSymWinDeregister
}
