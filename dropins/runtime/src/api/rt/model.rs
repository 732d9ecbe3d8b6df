//! Models and their control flow.

use std::ffi::c_void;

use cann::*;

use super::Out;
use super::stream::add;
use crate::api::args::In;
use crate::api::guard;
use crate::error::{Result, ensure};
use crate::handles::serial;
use crate::memory::Span;
use crate::model::{self, ENTRY_BYTES, Label, Step, Test};
use crate::runtime::runtime;
use crate::settings::MAX_HANDLES;
use crate::thread;

/// Adds a step that goes to the stream `target`.
fn branch(stream: rtStream_t, target: usize, step: Step) -> Result<()> {
    let stream = runtime().own_stream(stream)?;
    let model_of = |it: &crate::stream::Stream| it.model().map(|model| model.handle);
    let is_same = model_of(&*runtime().streams.get(target)?) == model_of(&stream);
    ensure!(is_same, STREAM_MODEL, "the two streams are not bound to the same model");
    stream.add(step)
}

fn check_count(count: usize) -> Result<()> {
    let is_valid = (1..=MAX_HANDLES).contains(&count);
    ensure!(is_valid, PARAM_INVALID, "a table has 1 to {MAX_HANDLES} labels, not {count}");
    Ok(())
}

/// The handles of the labels for a table.
pub fn live_labels(labels: In<rtLabel_t>, count: usize) -> Result<Vec<usize>> {
    check_count(count)?;
    let labels = labels.read_all(count, "the list of labels")?;
    labels.into_iter().map(|label| runtime().labels.get(label).map(|_| label.addr())).collect()
}

#[unsafe(no_mangle)]
pub extern "C" fn rtModelCreate(model: Out<rtModel_t>, _flags: u32) -> rtError_t {
    guard(|| model.set_handle(|| runtime().create_model(&*runtime().current()?, false)))
}

/// Unbinds the streams that are still bound. It is refused while the model executes.
#[unsafe(no_mangle)]
pub extern "C" fn rtModelDestroy(model: rtModel_t) -> rtError_t {
    guard(|| runtime().destroy_model(model.addr()))
}

/// From now on the stream records its tasks. With `RT_HEAD_STREAM` it starts with the model, and
/// with any other flag when it is activated.
#[unsafe(no_mangle)]
pub extern "C" fn rtModelBindStream(model: rtModel_t, stream: rtStream_t, flag: u32) -> rtError_t {
    guard(|| {
        thread::check_outside_callback()?;
        let model = runtime().models.get(model)?;
        ensure!(!model.is_captured, MODEL_CAPTURED, "a captured model takes no further stream");
        runtime().streams.get(stream)?.record_into(&model, flag == RT_HEAD_STREAM)
    })
}

/// Drops the stream's tasks. A loaded model cannot be executed after that.
#[unsafe(no_mangle)]
pub extern "C" fn rtModelUnbindStream(model: rtModel_t, stream: rtStream_t) -> rtError_t {
    guard(|| {
        let model = runtime().models.get(model)?;
        runtime().streams.get(stream)?.unbind(&model)
    })
}

/// Ends the recording. It refuses a jump to nowhere, and a loop that has no way out.
#[unsafe(no_mangle)]
pub extern "C" fn rtModelLoadComplete(model: rtModel_t) -> rtError_t {
    guard(|| runtime().models.get(model)?.complete_load())
}

/// Adds a run of the model to a plain stream. It ends when none of its streams is active, or with
/// `ACL_ERROR_RT_MODEL_EXECUTE` at the first failure or when it can never finish.
#[unsafe(no_mangle)]
pub extern "C" fn rtModelExecute(model: rtModel_t, stream: rtStream_t, _flags: u32) -> rtError_t {
    guard(|| {
        let model = runtime().models.get(model)?;
        runtime().own_stream(stream)?.execute(&model)
    })
}

/// Gives the ids of the task that was recorded last, or zeros.
#[unsafe(no_mangle)]
pub extern "C" fn rtModelGetTaskId(
    model: rtModel_t,
    task: Out<u32>,
    stream: Out<u32>,
) -> rtError_t {
    guard(|| {
        let last = runtime().models.get(model)?.last_task();
        task.set(last.0)?;
        stream.set(last.1)
    })
}

/// Starts `target` from its first task: at once, or if it is active, when it has stopped.
#[unsafe(no_mangle)]
pub extern "C" fn rtStreamActive(target: rtStream_t, stream: rtStream_t) -> rtError_t {
    guard(|| branch(stream, target.addr(), Step::Activate(target.addr())))
}

/// Compares two integers in device memory, of an `rtSwitchDataType_t`, by an `rtCondition_t`. If it
/// holds, this stream stops and `target` starts.
#[unsafe(no_mangle)]
pub extern "C" fn rtStreamSwitchEx(
    left: *mut c_void,
    condition: u32,
    right: *mut c_void,
    target: rtStream_t,
    stream: rtStream_t,
    data_type: u32,
) -> rtError_t {
    guard(|| {
        ensure!(condition <= 5, PARAM_INVALID, "{condition} is no rtCondition_t");
        ensure!(data_type <= 1, PARAM_INVALID, "{data_type} is no rtSwitchDataType_t");
        let side = |at: *mut c_void, what| Span::on_device(at.addr(), 4 << data_type, what);
        let sides = [side(left, "the left value")?, side(right, "the right value")?];
        let test = Test { sides, condition, is_wide: data_type == 1 };
        branch(stream, target.addr(), Step::Switch(test, target.addr()))
    })
}

/// Makes a label that will be set on `stream`.
#[unsafe(no_mangle)]
pub extern "C" fn rtLabelCreateEx(label: Out<rtLabel_t>, stream: rtStream_t) -> rtError_t {
    guard(|| {
        let stream = runtime().stream(stream)?;
        let (stream, context) = (stream.handle, stream.context.handle);
        label.set_handle(|| runtime().labels.add(|_| Ok(Label { stream, context })))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn rtLabelDestroy(label: rtLabel_t) -> rtError_t {
    guard(|| runtime().labels.remove(label).map(drop))
}

/// Places the label after the tasks so far.
#[unsafe(no_mangle)]
pub extern "C" fn rtLabelSet(label: rtLabel_t, stream: rtStream_t) -> rtError_t {
    guard(|| {
        let home = runtime().labels.get(label)?.stream;
        let is_own = home == 0 || home == runtime().stream(stream)?.handle;
        ensure!(is_own, PARAM_INVALID, "the label was made for another stream");
        add(stream, Step::Label(serial(label.addr())))
    })
}

/// Stops this stream and goes on at the label, on its stream.
#[unsafe(no_mangle)]
pub extern "C" fn rtLabelGotoEx(label: rtLabel_t, stream: rtStream_t) -> rtError_t {
    guard(|| branch(stream, runtime().labels.get(label)?.stream, Step::Goto(serial(label.addr()))))
}

/// Fills a table in device memory for `rtLabelSwitchByIndex`.
#[unsafe(no_mangle)]
pub extern "C" fn rtLabelListCpy(
    labels: Out<rtLabel_t>,
    count: u32,
    table: *mut c_void,
    table_bytes: u32,
) -> rtError_t {
    guard(|| {
        let labels = live_labels(labels.input(), count as usize)?;
        model::fill_table(&labels, table.addr(), table_bytes as usize)
    })
}

/// Jumps to the label that the `uint32_t` at `index` picks then, or if it is too large to the last.
#[unsafe(no_mangle)]
pub extern "C" fn rtLabelSwitchByIndex(
    index: *mut c_void,
    count: u32,
    table: *mut c_void,
    stream: rtStream_t,
) -> rtError_t {
    guard(|| {
        check_count(count as usize)?;
        let index = Span::on_device(index.addr(), 4, "the index")?;
        let table = Span::on_device(table.addr(), ENTRY_BYTES * count as usize, "the table")?;
        add(stream, Step::Jump { index, count, table })
    })
}
