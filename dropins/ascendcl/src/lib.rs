//! Ascend's `libascendcl.so` on the CPU device.
//!
//! ACL's calls work on the runtime's own objects, so `libruntime.so` has their code, and a table of
//! their addresses. Each export here jumps through that table with its arguments untouched.

#![allow(non_camel_case_types, non_snake_case, reason = "the names are the vendor's")]

use std::arch::naked_asm;

unsafe extern "C" {
    static dist_cpu_acl_entries: [usize; 0];
}

/// The body of an export: it uses only a register that the calling convention leaves to linkers.
#[cfg(target_arch = "x86_64")]
macro_rules! jump {
    ($offset:expr) => {
        naked_asm!(
            "mov r11, [rip + {table}@GOTPCREL]",
            "jmp [r11 + {offset}]",
            table = sym dist_cpu_acl_entries,
            offset = const $offset,
        )
    };
}

#[cfg(target_arch = "aarch64")]
macro_rules! jump {
    ($offset:expr) => {
        naked_asm!(
            "adrp x16, :got:{table}",
            "ldr x16, [x16, :got_lo12:{table}]",
            "ldr x16, [x16, {offset}]",
            "br x16",
            table = sym dist_cpu_acl_entries,
            offset = const $offset,
        )
    };
}

macro_rules! exports {
    ($($name:ident)+) => {
        /// Each call's place in the table.
        #[allow(clippy::enum_variant_names, reason = "the names are the vendor's")]
        enum Index {
            $($name,)+
        }

        $(
            /// # Safety
            /// It has the signature and the contract that `acl/acl.h` gives it.
            #[unsafe(naked)]
            #[unsafe(no_mangle)]
            pub unsafe extern "C" fn $name() {
                jump!(Index::$name as usize * size_of::<usize>())
            }
        )+
    };
}
cann::for_each_acl_call!(exports);
