//! What stable Rust cannot express: taking variadic words, and calling a function of any arity.
//! Every argument is a 64-bit integer, so the System V and AAPCS64 rules are all there is to it.

use std::arch::{asm, naked_asm};
use std::ffi::c_void;

#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
compile_error!("libdistworker_dfr.so is for x86-64 and aarch64");

/// The integer arguments that travel in registers.
const REGISTERS: usize = if cfg!(target_arch = "x86_64") { 6 } else { 8 };

/// The arguments that follow four named ones.
pub(crate) struct Words {
    next: *const usize,
    registers_end: *const usize,
    stack: *const usize,
}

impl Words {
    /// From the two addresses that [`variadic`] passes.
    #[inline]
    pub(crate) fn new(registers: *const usize, stack: *const usize) -> Self {
        Self { next: registers, registers_end: registers.wrapping_add(REGISTERS - 4), stack }
    }

    /// # Safety
    /// The caller has passed `N` more.
    #[inline]
    pub(crate) unsafe fn take<const N: usize>(&mut self) -> [usize; N] {
        std::array::from_fn(|_| {
            // SAFETY: the word was passed, in a spilled register or on the stack.
            let word = unsafe { self.next.read() };
            self.next = self.next.wrapping_add(1);
            if self.next == self.registers_end {
                self.next = self.stack;
            }
            word
        })
    }
}

/// The body of a naked function with four named words. It calls `$target` with those, the address
/// of the other argument registers, spilled, and the address of the words on the stack.
macro_rules! variadic {
    ($target:path) => {
        #[cfg(target_arch = "x86_64")]
        std::arch::naked_asm!(
            ".cfi_startproc",
            "sub rsp, 24",
            ".cfi_def_cfa_offset 32",
            "mov [rsp], r8",
            "mov [rsp + 8], r9",
            "mov r8, rsp",
            "lea r9, [rsp + 32]",
            "call {target}",
            "add rsp, 24",
            ".cfi_def_cfa_offset 8",
            "ret",
            ".cfi_endproc",
            target = sym $target,
        );
        #[cfg(target_arch = "aarch64")]
        std::arch::naked_asm!(
            ".cfi_startproc",
            "stp x29, x30, [sp, #-64]!",
            ".cfi_def_cfa_offset 64",
            ".cfi_offset x29, -64",
            ".cfi_offset x30, -56",
            "mov x29, sp",
            "stp x4, x5, [sp, #16]",
            "stp x6, x7, [sp, #32]",
            "add x4, sp, #16",
            "add x5, sp, #64",
            "bl {target}",
            "ldp x29, x30, [sp], #64",
            ".cfi_def_cfa_offset 0",
            ".cfi_restore x29",
            ".cfi_restore x30",
            "ret",
            ".cfi_endproc",
            target = sym $target,
        );
    };
}
pub(crate) use variadic;

/// The arguments of one call.
pub(crate) type Arguments = smallvec::SmallVec<[*mut c_void; 16]>;

/// # Safety
/// `function` takes these arguments, and the stack has room for them.
#[inline]
pub(crate) unsafe fn call(function: *const c_void, arguments: &mut Arguments) {
    // A function ignores the registers that it does not take, and the stack stays aligned to 16.
    while arguments.len() < REGISTERS || !arguments.len().is_multiple_of(2) {
        arguments.push(std::ptr::null_mut());
    }
    // SAFETY: the count is as `call_with_words` needs it, and the caller vouches for the rest.
    unsafe { call_with_words(function, arguments.as_ptr(), arguments.len()) }
}

/// `count` is even, and at least `REGISTERS`. The stack grows a word or two at a time, so it
/// cannot jump its guard page.
#[unsafe(naked)]
unsafe extern "C" fn call_with_words(
    function: *const c_void,
    words: *const *mut c_void,
    count: usize,
) {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(
        ".cfi_startproc",
        "push rbp",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset rbp, -16",
        "mov rbp, rsp",
        ".cfi_def_cfa_register rbp",
        "mov r11, rdi",
        "mov r10, rsi",
        "jmp 3f",
        "2: dec rdx",
        "push qword ptr [r10 + 8 * rdx]",
        "3: cmp rdx, 6",
        "ja 2b",
        "mov rdi, [r10]",
        "mov rsi, [r10 + 8]",
        "mov rdx, [r10 + 16]",
        "mov rcx, [r10 + 24]",
        "mov r8, [r10 + 32]",
        "mov r9, [r10 + 40]",
        // The number of vector registers, should the function be variadic.
        "xor eax, eax",
        "call r11",
        "leave",
        ".cfi_def_cfa rsp, 8",
        "ret",
        ".cfi_endproc",
    );
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".cfi_startproc",
        "stp x29, x30, [sp, #-16]!",
        ".cfi_def_cfa_offset 16",
        ".cfi_offset x29, -16",
        ".cfi_offset x30, -8",
        "mov x29, sp",
        ".cfi_def_cfa_register x29",
        "mov x16, x0",
        "mov x9, x1",
        "add x10, x1, x2, lsl #3",
        "add x11, x1, #64",
        "b 3f",
        "2: ldp x12, x13, [x10, #-16]!",
        "stp x12, x13, [sp, #-16]!",
        "3: cmp x10, x11",
        "b.hi 2b",
        "ldp x0, x1, [x9]",
        "ldp x2, x3, [x9, #16]",
        "ldp x4, x5, [x9, #32]",
        "ldp x6, x7, [x9, #48]",
        "blr x16",
        "mov sp, x29",
        "ldp x29, x30, [sp], #16",
        ".cfi_def_cfa sp, 0",
        ".cfi_restore x29",
        ".cfi_restore x30",
        "ret",
        ".cfi_endproc",
    );
}

/// Prefetches the cache line at `address` for writing. The address need not be valid.
#[inline]
pub(crate) fn prefetch(address: usize) {
    // SAFETY: it is a hint, and cannot fault.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{0}]", in(reg) address, options(nomem, nostack));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{0}]", in(reg) address, options(nomem, nostack));
    }
}

/// `__real_main`, or null. The weak reference also makes a `--wrap=main` link export `main`.
#[unsafe(naked)]
pub(crate) extern "C" fn real_main() -> *mut c_void {
    #[cfg(target_arch = "x86_64")]
    naked_asm!(".weak __real_main", "mov rax, [rip + __real_main@GOTPCREL]", "ret");
    #[cfg(target_arch = "aarch64")]
    naked_asm!(
        ".weak __real_main",
        "adrp x0, :got:__real_main",
        "ldr x0, [x0, :got_lo12:__real_main]",
        "ret",
    );
}
