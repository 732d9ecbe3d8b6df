//! A task that may run on any rank.
//!
//! Its parameters are a [`Request`], and the data of each memref among its inputs is an argument.
//! What comes back is the request's `address`, and then each output's cell and data.
//!
//! A rank that lacks the function sends nothing back, and the task is run again on the root. It does
//! not fail there, as the engine keeps only so many failures until the call's end drains them.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::{ptr, slice};

use serde::{Deserialize, Serialize};
use serde_bytes::Bytes;
use sys::DistStatus::DIST_OK;
use sys::limits::{MAX_ARGS, MAX_PARAMS_BYTES};
use sys::{Arg, Call, DistBytesFn, DistStatus, DistTask, DistTaskFlags, DistTaskId};

use super::memref::Shape;
use super::root::Route;
use super::serve::{self, LocalFunction};
use crate::future::Handle;
use crate::machine;
use crate::report::{require, warn};
use crate::runtime::Runtime;
use crate::task::{TaskParams, Value, WORKER_INDEX};

#[derive(Serialize, Deserialize)]
struct Request<'a> {
    /// That of the [`RemoteTask`] on the root. It comes first, so that it can be read alone.
    address: usize,
    has_context: bool,
    function: &'a str,
    /// Outputs first.
    shapes: Cow<'a, [Shape]>,
    /// The cells of the inputs.
    #[serde(borrow)]
    inputs: Vec<&'a Bytes>,
}

fn append(message: Vec<u8>, value: impl Serialize) -> Vec<u8> {
    postcard::to_extend(&value, message).expect("a vector has room")
}

/// Takes the next value of `message`. The other side is this same library, so a bad one is a panic.
fn take<'a, T: Deserialize<'a>>(message: &mut &'a [u8]) -> T {
    let value;
    (value, *message) =
        postcard::take_from_bytes(message).expect("a message between ranks is whole");
    value
}

/// # Safety
/// `cell` has `size` bytes, which stay as they are. It may be null if there are none.
unsafe fn bytes_of<'a>(cell: *const c_void, size: usize) -> &'a [u8] {
    // SAFETY: by the contract.
    if size == 0 { &[] } else { unsafe { slice::from_raw_parts(cell.cast(), size) } }
}

/// A task that the level 4 worker runs. It is boxed, and the next callback to run owns the box.
pub(crate) struct RemoteTask {
    route: Arc<Route>,
    /// The `DistributedCall` keeps it alive.
    runtime: *const Runtime,
    task_params: TaskParams,
    /// Outputs first.
    futures: Box<[Handle]>,
    shapes: Box<[Shape]>,
    /// The event that stands for the task in the root's worker.
    end: DistTaskId,
    /// Whether its outputs are in their cells. The end of the engine's task orders it.
    has_run: AtomicBool,
}

/// Whether a task with these values fits in one of the engine's.
///
/// # Safety
/// The inputs are futures.
pub(crate) unsafe fn fits(route: &Route, outputs: &[Value], inputs: &[Value]) -> bool {
    let shapes = || outputs.iter().chain(inputs).map(shape_of);
    // A number takes at most 10 bytes of a request.
    let cells =
        inputs.iter().fold(0_usize, |sum, it| sum.saturating_add(it.size).saturating_add(10));
    // SAFETY: by the contract.
    let has_cell =
        |input: &Value| !unsafe { Handle::checked(input.address, "an input") }.cell.is_null();
    shapes().all(Shape::can_be_sent)
        && inputs.iter().all(has_cell)
        && inputs.iter().filter(|it| shape_of(it).is_memref()).count() <= MAX_ARGS
        && cells.saturating_add(48 + 20 * shapes().count() + route.name.len()) <= MAX_PARAMS_BYTES
}

fn shape_of(&Value { size, kind, .. }: &Value) -> Shape {
    Shape { size, kind }
}

impl RemoteTask {
    /// Arranges for the task to be sent once the tasks in `after` have ended. Gives the id of its end.
    ///
    /// # Safety
    /// The task has a reference to each future, which `values` describe, and is counted in its call
    /// state.
    pub(crate) unsafe fn schedule<'a>(
        route: Arc<Route>,
        runtime: &Runtime,
        task_params: TaskParams,
        futures: &[Handle],
        values: impl Iterator<Item = &'a Value>,
        after: &[DistTaskId],
    ) -> DistTaskId {
        unsafe extern "C" fn on_ready(user: *mut c_void, _: u64, _: DistStatus, _: *const c_char) {
            // SAFETY: `user` is the remote task below, and its inputs are ready.
            unsafe { RemoteTask::send(user.cast()) }
        }
        let (end, shapes) = (runtime.worker.open_event(), values.map(shape_of).collect());
        let (futures, has_run) = (futures.into(), AtomicBool::new(false));
        let this = Box::new(Self { route, runtime, task_params, futures, shapes, end, has_run });
        // SAFETY: the callback takes the remote task over.
        unsafe { runtime.worker.call_after(after, Some(on_ready), Box::into_raw(this).cast()) };
        end
    }

    /// # Safety
    /// `address` is a remote task whose inputs are ready. It may be gone before this returns.
    unsafe fn send(address: *mut Self) {
        // SAFETY: by the contract. The task's references keep the cells and their data.
        unsafe {
            let Self { route, task_params, futures, shapes, .. } = &*address;
            let (route, outputs) = (route.clone(), task_params.outputs as usize);
            let (mut inputs, mut args) = (Vec::new(), Vec::new());
            for (future, shape) in futures.iter().zip(shapes).skip(outputs) {
                inputs.push(Bytes::new(bytes_of(future.cell, shape.size)));
                args.extend(shape.is_memref().then(|| Arg::input(shape.data(future.cell))));
            }
            let request = Request {
                address: address.expose_provenance(),
                has_context: !task_params.context.is_null(),
                function: &route.name,
                shapes: Cow::Borrowed(shapes),
                inputs,
            };
            let params = append(Vec::new(), request);
            let stays = route.stays_on_root.load(Relaxed);
            let task = DistTask {
                callable_id: route.callable,
                args: args.as_mut_ptr().cast(),
                num_args: args.len(),
                flags: if stays { DistTaskFlags::DIST_TASK_ON_HOST as u32 } else { 0 },
                on_complete: Some(Self::on_end),
                on_complete_user: address.cast(),
                ..Default::default()
            };
            route.cluster.worker.submit(&params, task);
        }
    }

    /// The completion callback. No rank has a copy of the inputs any more, so they may be freed.
    unsafe extern "C" fn on_end(user: *mut c_void, _: u64, status: DistStatus, why: *const c_char) {
        static HAS_WARNED: AtomicBool = AtomicBool::new(false);
        // SAFETY: `user` is the remote task, and a failure comes with its text.
        unsafe {
            require!(status == DIST_OK, "{}", CStr::from_ptr(why).to_string_lossy());
            let Self { route, has_run, .. } = &*user.cast::<Self>();
            if has_run.load(Relaxed) {
                let Self { runtime, task_params, futures, end, .. } =
                    *Box::from_raw(user.cast::<Self>());
                task_params.finish(&futures, &*runtime);
                return (*runtime).worker.complete_event(end);
            }
            route.stays_on_root.store(true, Relaxed);
            if !HAS_WARNED.swap(true, Relaxed) {
                let name = &route.name;
                warn(format_args!("a rank has no function {name}; such tasks run on the root"));
            }
            Self::send(user.cast());
        }
    }
}

/// # Safety
/// `cells` are what the function takes, but for its context.
unsafe fn call(local: LocalFunction, mut cells: machine::Arguments, worker_index: u32) {
    if !local.context.is_null() {
        cells.push(local.context);
    }
    local.openmp.inspect(|openmp| local.settings.give_fixed_share(openmp));
    WORKER_INDEX.set(Some(worker_index));
    // SAFETY: by the contract.
    unsafe { machine::call(local.work, &mut cells) };
    WORKER_INDEX.set(None);
}

/// The `DistTaskFn` of a remote task.
pub(super) unsafe extern "C" fn run(task: *const Call) -> i32 {
    // SAFETY: `send` has made the task. On the root its first number is the remote task.
    unsafe {
        let task = &*task;
        if task.host != 0 {
            run_on_other_rank(task);
            return 0;
        }
        let RemoteTask { route, task_params, futures, has_run, .. } =
            &*ptr::with_exposed_provenance(take(&mut task.params()));
        let TaskParams { work, openmp, context, .. } = *task_params;
        let local = LocalFunction { work, openmp, context, settings: route.cluster.settings };
        call(local, futures.iter().map(|future| future.cell).collect(), task.worker_index);
        has_run.store(true, Relaxed);
    }
    0
}

/// A part of a cell, which is aligned as those of outputs are on the root.
#[derive(Clone)]
#[repr(align(512))]
struct CellChunk(#[expect(dead_code, reason = "it is reached through a pointer")] [u8; 512]);

/// # Safety
/// `send` has made the task.
unsafe fn run_on_other_rank(task: &Call) {
    let Request { address, has_context, function, shapes, inputs } = take(&mut task.params());
    let outputs = shapes.len() - inputs.len();
    let Some(mut local) = serve::find(function) else { return };
    if !has_context {
        local.context = ptr::null_mut();
    }
    let room = |shape: &Shape| vec![CellChunk([0; 512]); shape.size.div_ceil(512).max(1)];
    let mut rooms: Vec<_> = shapes.iter().map(room).collect();
    let cells: machine::Arguments = rooms.iter_mut().map(|it| it.as_mut_ptr().cast()).collect();
    let (mut args, mut packed) = (task.args().iter(), append(Vec::new(), address));
    // SAFETY: each cell has the size of its shape, and each input is the root's with a copy of its
    // data. By the ABI, an output's data is fresh and from `malloc`.
    unsafe {
        for ((&cell, shape), input) in cells.iter().zip(&*shapes).skip(outputs).zip(inputs) {
            ptr::copy_nonoverlapping(input.as_ptr(), cell.cast(), shape.size);
            if let Some(arg) = shape.is_memref().then(|| args.next()).flatten() {
                shape.point_at(cell, arg.ptr.cast(), ptr::null_mut());
            }
        }
        call(local, cells.clone(), task.worker_index);
        for (&cell, shape) in cells.iter().zip(&*shapes).take(outputs) {
            packed = append(packed, Bytes::new(bytes_of(cell, shape.size)));
            if shape.is_memref() {
                packed = append(packed, Bytes::new(shape.data(cell)));
                libc::free(cell.cast::<*mut c_void>().read());
            }
        }
    }
    serve::keep_outputs(address, packed);
}

pub(super) unsafe extern "C" fn pack(
    _: *mut c_void,
    params: *const c_void,
    bytes: usize,
    put: DistBytesFn,
    sink: *mut c_void,
) {
    // SAFETY: these are the parameters of a remote task, and `put` goes with `sink`.
    unsafe {
        let packed = serve::take_outputs(take(&mut bytes_of(params, bytes)));
        packed.zip(put).inspect(|(packed, put)| put(sink, packed.as_ptr().cast(), packed.len()));
    }
}

pub(super) unsafe extern "C" fn unpack(_: *mut c_void, packed: *const c_void, bytes: usize) {
    // SAFETY: `run_on_other_rank` has packed these bytes, for a remote task whose end has yet to be
    // heard of. So nobody else uses the cells of its outputs.
    unsafe {
        let packed = &mut bytes_of(packed, bytes);
        let RemoteTask { task_params, futures, shapes, has_run, .. } =
            &*ptr::with_exposed_provenance(take(packed));
        has_run.store(true, Relaxed);
        for (future, shape) in futures.iter().zip(shapes).take(task_params.outputs as usize) {
            ptr::copy_nonoverlapping(
                take::<&[u8]>(packed).as_ptr(),
                future.cell.cast(),
                shape.size,
            );
            if shape.is_memref() {
                shape.give_copy(future.cell, take(packed));
            }
        }
    }
}
