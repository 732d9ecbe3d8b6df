//! The symbols that Concrete imports, in all its generations. `docs/dataflow.md` has the contracts.
//! A panic cannot leave an `extern "C"` function: it prints and aborts, as misuse does.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;
use sys::DistStatus;

use crate::circuit;
use crate::create::{MAX_VALUES, create_task};
use crate::future::Handle;
use crate::host::HOST;
use crate::machine::{self, Words, variadic};
use crate::ranks::{self, context, names};
use crate::report::{self, require};
use crate::task::{self, Value};

#[unsafe(no_mangle)]
unsafe extern "C" fn _dfr_make_ready_future(cell: *mut c_void, owns_data: usize) -> *mut c_void {
    require!(owns_data == 0 || !cell.is_null(), "_dfr_make_ready_future: the memref cell is NULL");
    Handle::ready(cell, owns_data != 0).address()
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _dfr_await_future(future: *mut c_void) -> *mut c_void {
    // SAFETY: the caller has a reference.
    task::get(unsafe { Handle::checked(future, "_dfr_await_future: the argument") })
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _dfr_deallocate_future(future: *mut c_void) {
    // SAFETY: the caller gives up its reference.
    unsafe { circuit::drop_future(Handle::checked(future, "_dfr_deallocate_future: the argument")) }
}

/// `(work, context, inputs, outputs, ...)`, with three words for each output and then each input.
#[unsafe(no_mangle)]
#[unsafe(naked)]
unsafe extern "C" fn _dfr_create_async_task() {
    variadic!(create::<false>);
}

/// The same, with four words for each group of them: a count, an array, a size and a type.
#[unsafe(export_name = "_Z26_dfr_create_async_task_vecPFvzEPvmmz")]
#[unsafe(naked)]
unsafe extern "C" fn create_async_task_vec() {
    variadic!(create::<true>);
}

type Values = SmallVec<[Value; 8]>;

/// # Safety
/// `words` has `count` more values, or groups of them.
#[inline]
unsafe fn read<const GROUPS: bool>(words: &mut Words, count: usize, what: &str, to: &mut Values) {
    let check = |count| {
        require!(count <= MAX_VALUES, "a task has {count} {what}; the limit is {MAX_VALUES}");
    };
    check(count);
    for _ in 0..count {
        // SAFETY: as the caller says, and a group's array has as many elements as it says.
        unsafe {
            if GROUPS {
                let [members, array, size, kind] = words.take();
                check(members.saturating_add(to.len()));
                require!(members == 0 || array != 0, "a task's array of {what} is NULL");
                let array = ptr::with_exposed_provenance::<*mut c_void>(array);
                to.extend((0..members).map(|at| Value { address: *array.add(at), size, kind }));
            } else {
                let [address, size, kind] = words.take();
                to.push(Value { address: ptr::with_exposed_provenance_mut(address), size, kind });
            }
        }
    }
}

unsafe extern "C" fn create<const GROUPS: bool>(
    work: *const c_void,
    context: *mut c_void,
    num_inputs: usize,
    num_outputs: usize,
    registers: *const usize,
    stack: *const usize,
) {
    let mut words = Words::new(registers, stack);
    let (mut outputs, mut inputs) = (Values::new(), Values::new());
    // SAFETY: the circuit keeps to the ABI.
    unsafe {
        read::<GROUPS>(&mut words, num_outputs, "outputs", &mut outputs);
        read::<GROUPS>(&mut words, num_inputs, "inputs", &mut inputs);
        create_task(work, context, &outputs, &inputs);
    }
}

/// Up to 2.10 `(use_dfr, context)`, and then `(use_dfr, use_omp, context)`. Each task brings its
/// context, so that is of no use here.
#[unsafe(no_mangle)]
extern "C" fn _dfr_start(use_dfr: i64, use_omp_or_context: usize) {
    if use_omp_or_context == 1 {
        set_use_omp(true);
    }
    circuit::start(use_dfr != 0, is_jit());
}

#[unsafe(no_mangle)]
extern "C" fn _dfr_stop(_use_dfr: i64) {
    circuit::stop();
}

#[unsafe(no_mangle)]
extern "C" fn _dfr_terminate() {
    circuit::terminate(0);
    ranks::leave();
}

/// On one node a function gets its name at its first task.
#[unsafe(no_mangle)]
extern "C" fn _dfr_register_work_function(work: *const c_void) {
    require!(!work.is_null(), "_dfr_register_work_function: the function is NULL");
    if ranks::rank().is_some() {
        names::register(work);
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn dist_dfr_set_context_hooks(hooks: *const context::RawHooks) -> DistStatus {
    // SAFETY: the caller passes null or a live struct, and vouches for its hooks.
    match unsafe { context::set_hooks(hooks) } {
        Ok(()) => DistStatus::DIST_OK,
        Err(why) => {
            report::warn(format_args!("dist_dfr_set_context_hooks: {why}"));
            DistStatus::DIST_INVALID_ARGUMENT
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn _dfr_debug_get_node_id() -> usize {
    ranks::rank().unwrap_or(0) as usize
}

/// All ones outside a task.
#[unsafe(no_mangle)]
extern "C" fn _dfr_debug_get_worker_id() -> usize {
    task::worker_index().map_or(usize::MAX, |index| index as usize)
}

#[unsafe(no_mangle)]
unsafe extern "C" fn _dfr_debug_print_task(name: *const c_char, inputs: usize, outputs: usize) {
    require!(!name.is_null(), "_dfr_debug_print_task: the name is NULL");
    // SAFETY: it is a string.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy();
    let place = task::worker_index().map_or("the caller".into(), |index| format!("worker {index}"));
    let node = _dfr_debug_get_node_id();
    report::print(format_args!(
        "task {name:?}: {inputs} inputs, {outputs} outputs, on node {node}, {place}"
    ));
}

#[unsafe(no_mangle)]
extern "C" fn _dfr_print_debug(value: usize) {
    report::print(format_args!("_dfr_print_debug: {value}"));
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_main(count: c_int, arguments: *mut *mut c_char) -> c_int {
    type Main = unsafe extern "C" fn(c_int, *mut *mut c_char, *mut *mut c_char) -> c_int;
    unsafe extern "C" {
        static mut environ: *mut *mut c_char;
    }
    // The linker renames no import of a shared library, so the function is usually still `main`.
    let mut main = machine::real_main();
    if main.is_null() {
        // SAFETY: it only looks a name up.
        main = unsafe { libc::dlsym(libc::RTLD_DEFAULT, c"main".as_ptr()) };
    }
    require!(!main.is_null(), "__wrap_main: the program exports no main; link it with -rdynamic");
    // SAFETY: this is how the C runtime calls `main`.
    let status =
        unsafe { std::mem::transmute::<*mut c_void, Main>(main)(count, arguments, environ) };
    _dfr_terminate();
    status
}

/// Upstream this starts the threads. Ours start at the first task.
#[unsafe(export_name = "_ZN4mlir12concretelang3dfr17_dfr_set_requiredEb")]
extern "C" fn set_required(is_required: bool) {
    HOST.is_concrete.fetch_or(is_required, Relaxed);
}

/// Upstream this starts the threads too.
#[unsafe(export_name = "_Z19_dfr_try_initializev")]
extern "C" fn try_initialize() {}

#[unsafe(export_name = "_ZN4mlir12concretelang3dfr12_dfr_set_jitEb")]
extern "C" fn set_jit(is_jit: bool) {
    HOST.is_jit.store(is_jit, Relaxed);
}

#[unsafe(export_name = "_ZN4mlir12concretelang3dfr11_dfr_is_jitEv")]
extern "C" fn is_jit() -> bool {
    HOST.is_jit.load(Relaxed)
}

#[unsafe(export_name = "_ZN4mlir12concretelang3dfr16_dfr_set_use_ompEb")]
extern "C" fn set_use_omp(uses_it: bool) {
    HOST.uses_openmp.store(uses_it, Relaxed);
}

#[unsafe(export_name = "_ZN4mlir12concretelang3dfr12_dfr_use_ompEv")]
extern "C" fn use_omp() -> bool {
    HOST.uses_openmp.load(Relaxed)
}

#[unsafe(export_name = "_ZN4mlir12concretelang3dfr17_dfr_is_root_nodeEv")]
extern "C" fn is_root_node() -> bool {
    _dfr_debug_get_node_id() == 0
}

#[unsafe(export_name = "_ZN4mlir12concretelang3dfr19_dfr_is_distributedEv")]
extern "C" fn is_distributed() -> bool {
    ranks::rank().is_some()
}

/// With other ranks, a function is looked for there first.
#[unsafe(export_name = "_ZN4mlir12concretelang3dfr17_dfr_register_libEPv")]
extern "C" fn register_lib(handle: *mut c_void) {
    HOST.circuit.store(handle.addr(), Relaxed);
    HOST.is_concrete.store(true, Relaxed);
}

/// Serves the tasks that the root sends for one call. The root sends itself none.
#[unsafe(export_name = "_ZN4mlir12concretelang3dfr25_dfr_run_remote_schedulerEv")]
extern "C" fn run_remote_scheduler() {
    if is_root_node() {
        circuit::start(true, false);
        circuit::stop();
    } else {
        ranks::serve_calls(1);
    }
}
