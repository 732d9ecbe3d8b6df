//! Models: built with control flow, or captured from streams.

use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::call::{acl, alias, call};

use super::types::*;
use crate::api::args::{Enum, Out};
use crate::api::rt::model::*;
use crate::error::{Result, ensure, error};
use crate::handles::{self, serial};
use crate::memory::{self, Source};
use crate::model::{self, Condition, Conditional, Control, ENTRY_BYTES, Label, Model, Step};
use crate::runtime::{TaskGroup, runtime};
use crate::{lock, thread};

const MAX_BRANCHES: usize = 4096;

/// As `rtModelCreate`.
pub extern "C" fn aclmdlRIBuildBegin(model: Out<aclmdlRI>, _flags: u32) -> aclError {
    call(|| model.set_handle(|| runtime().create_model(&*runtime().current()?, false)))
}

/// As `rtModelBindStream`, with an `ACL_MODEL_STREAM_FLAG_`.
pub extern "C" fn aclmdlRIBindStream(model: aclmdlRI, stream: aclrtStream, flag: u32) -> aclError {
    rtModelBindStream(model, stream, flag) as aclError
}

alias!(aclmdlRIUnbindStream(model: aclmdlRI, stream: aclrtStream) => rtModelUnbindStream);

/// Checks that the stream is the model's. A run ends when none of its streams is active.
pub extern "C" fn aclmdlRIEndTask(model: aclmdlRI, stream: aclrtStream) -> aclError {
    call(|| {
        let is_own = runtime().stream(stream)?.records_into(&*runtime().models.get(model)?);
        ensure!(is_own, STREAM_MODEL, "the stream is not bound to this model");
        Ok(())
    })
}

/// As `rtModelLoadComplete`.
pub extern "C" fn aclmdlRIBuildEnd(model: aclmdlRI, _reserved: *mut c_void) -> aclError {
    rtModelLoadComplete(model) as aclError
}

/// As `rtModelExecute`.
pub extern "C" fn aclmdlRIExecuteAsync(model: aclmdlRI, stream: aclrtStream) -> aclError {
    rtModelExecute(model, stream, 0) as aclError
}

alias!(aclmdlRIDestroy(model: aclmdlRI) => rtModelDestroy);

pub extern "C" fn aclmdlRIGetId(model: aclmdlRI, id: Out<u32>) -> aclError {
    call(|| id.set(serial(runtime().models.get(model)?.handle)))
}

alias!(aclrtActiveStream(target: aclrtStream, stream: aclrtStream) => rtStreamActive);

/// As `rtStreamSwitchEx`. `if_false` must be NULL.
pub extern "C" fn aclrtSwitchStream(
    left: *mut c_void,
    condition: Enum<aclrtCondition>,
    right: *mut c_void,
    data_type: Enum<aclrtCompareDataType>,
    if_true: aclrtStream,
    if_false: aclrtStream,
    stream: aclrtStream,
) -> aclError {
    if !if_false.is_null() {
        return call(|| {
            Err(error!(INVALID_PARAM, "the stream for a false condition must be null"))
        });
    }
    rtStreamSwitchEx(left, condition.0 as u32, right, if_true, stream, data_type.0 as u32)
        as aclError
}

/// Makes a label that can be set on any stream.
pub extern "C" fn aclrtCreateLabel(label: Out<aclrtLabel>) -> aclError {
    call(|| {
        let context = runtime().current()?.handle;
        label.set_handle(|| runtime().labels.add(|_| Ok(Label { stream: 0, context })))
    })
}

alias!(aclrtSetLabel(label: aclrtLabel, stream: aclrtStream) => rtLabelSet);
alias!(aclrtDestroyLabel(label: aclrtLabel) => rtLabelDestroy);

/// Makes a table for `aclrtSwitchLabelByIndex`.
pub extern "C" fn aclrtCreateLabelList(
    labels: Out<aclrtLabel>,
    count: usize,
    list: Out<aclrtLabelList>,
) -> aclError {
    call(|| {
        list.set_handle(|| {
            let labels = live_labels(labels.input(), count)?;
            let bytes = count * ENTRY_BYTES;
            let table = memory::allocate(bytes, Source::LabelList, runtime().current()?.device)?;
            model::fill_table(&labels, table, bytes).map(|()| table)
        })
    })
}

pub extern "C" fn aclrtDestroyLabelList(list: aclrtLabelList) -> aclError {
    call(|| memory::free(list.addr(), Source::LabelList))
}

alias!(aclrtSwitchLabelByIndex(index: *mut c_void, count: u32, list: aclrtLabelList, stream: aclrtStream) => rtLabelSwitchByIndex);

/// From now on the stream records its tasks into a new model. So does each stream that waits for an
/// event recorded meanwhile. The mode says which threads may not copy or fill synchronously.
pub extern "C" fn aclmdlRICaptureBegin(
    stream: aclrtStream,
    mode: Enum<aclmdlRICaptureMode>,
) -> aclError {
    call(|| runtime().begin_capture(&runtime().own_stream(stream)?, None, mode.get()? as u32))
}

/// Gives the model. The tasks of the other streams must have been waited for. After a failure there
/// is no model, and the streams are plain again.
pub extern "C" fn aclmdlRICaptureEnd(stream: aclrtStream, model: Out<aclmdlRI>) -> aclError {
    call(|| {
        model.set(std::ptr::null_mut())?;
        model.set_handle(|| runtime().end_capture(&*runtime().stream(stream)?))
    })
}

/// Either place may be NULL.
pub extern "C" fn aclmdlRICaptureGetInfo(
    stream: aclrtStream,
    status: Out<aclmdlRICaptureStatus>,
    model: Out<aclmdlRI>,
) -> aclError {
    use aclmdlRICaptureStatus::*;
    call(|| {
        let own = runtime().stream(stream)?.model().filter(|it| it.is_captured);
        status.set_if_wanted(match &own {
            None => ACL_MODEL_RI_CAPTURE_STATUS_NONE,
            Some(it) if it.is_invalidated.load(Relaxed) => ACL_MODEL_RI_CAPTURE_STATUS_INVALIDATED,
            Some(_) => ACL_MODEL_RI_CAPTURE_STATUS_ACTIVE,
        });
        model.set_if_wanted(own.map_or(0, |it| it.handle) as aclmdlRI);
        Ok(())
    })
}

/// Swaps this thread's mode, which is global at first, with `*mode`.
pub extern "C" fn aclmdlRICaptureThreadExchangeMode(
    mode: Out<Enum<aclmdlRICaptureMode>>,
) -> aclError {
    call(|| {
        let new = mode.input().read("the mode")?.get()? as u32;
        mode.set(Enum::new(thread::with(|thread| thread.capture_mode.replace(new)) as i32))
    })
}

/// The handles of a stream that is being captured and of its model, and its number of steps.
fn capture_position(stream: aclrtStream) -> Result<(usize, usize, usize)> {
    let stream = runtime().stream(stream)?;
    let model = stream.model().filter(|it| it.is_captured);
    let model =
        model.ok_or_else(|| error!(STREAM_NOT_CAPTURED, "the stream is not being captured"))?;
    Ok((stream.handle, model.handle, model.steps_of(stream.handle)))
}

/// Begins a group of captured tasks that can be replaced later.
pub extern "C" fn aclmdlRICaptureTaskGrpBegin(stream: aclrtStream) -> aclError {
    call(|| {
        let (stream, model, step) = capture_position(stream)?;
        let mut open = lock(&acl().open_groups);
        open.retain(|&(model, _), _| runtime().models.get(model).is_ok());
        ensure!(!open.contains_key(&(model, stream)), PARAM_INVALID, "a group has begun already");
        open.insert((model, stream), step);
        Ok(())
    })
}

/// The group lives as long as its model.
pub extern "C" fn aclmdlRICaptureTaskGrpEnd(
    stream: aclrtStream,
    group: Out<aclrtTaskGrp>,
) -> aclError {
    call(|| {
        group.set_handle(|| {
            let (stream, model, end) = capture_position(stream)?;
            let start = lock(&acl().open_groups).remove(&(model, stream));
            let start = start.ok_or_else(|| error!(PARAM_INVALID, "no group has begun"))?;
            acl().task_groups.add(|_| Ok(TaskGroup { model, stream, steps: start..end }))
        })
    })
}

/// The tasks that a plain stream gets from now on do not run, but are to replace those of `group`.
pub extern "C" fn aclmdlRICaptureTaskUpdateBegin(
    stream: aclrtStream,
    group: aclrtTaskGrp,
) -> aclError {
    call(|| {
        let (stream, group) = (runtime().own_stream(stream)?, acl().task_groups.get(group)?);
        let context = runtime().models.get(group.model)?.context;
        stream.record_into(&Arc::new(Model::new(handles::next(), context, true)), true)?;
        lock(&acl().updates).insert(stream.handle, group);
        Ok(())
    })
}

/// Replaces them, if the new tasks are as many. That holds for a run under way too, if it is waiting
/// for an event before them.
pub extern "C" fn aclmdlRICaptureTaskUpdateEnd(stream: aclrtStream) -> aclError {
    call(|| {
        let stream = runtime().stream(stream)?;
        let update = lock(&acl().updates).remove(&stream.handle).zip(stream.model());
        let (group, new) = update.ok_or_else(|| error!(PARAM_INVALID, "no update has begun"))?;
        stream.stop_recording();
        runtime().models.get(group.model)?.update(group.stream, group.steps.clone(), &new)
    })
}

/// Makes the word that a conditional task of a model reads, while that is being captured. With
/// `ACL_MODEL_RI_COND_HANDLE_ASSIGN_DEFAULT` each run of the model first sets it to `initial`.
pub extern "C" fn aclmdlRICondHandleCreate(
    model: aclmdlRI,
    initial: u32,
    flag: Enum<aclmdlRICondHandleFlag>,
    condition: Out<aclmdlRICondHandle>,
) -> aclError {
    call(|| {
        let initial = if flag.0 == 0 { None } else { flag.get().map(|_| Some(initial.into()))? };
        let model = runtime().models.get(model)?;
        let stream =
            runtime().streams.find(|it| it.is_capturing() && it.records_into(&model)).pop();
        let stream =
            stream.ok_or_else(|| error!(STREAM_NOT_CAPTURED, "the model is not being captured"))?;
        condition.set_handle(|| {
            let new = Arc::new(Condition::new(model.handle, stream.context.device, initial)?);
            model.add_condition(new.clone());
            acl().conditions.add(|_| Ok(new))
        })
    })
}

/// Gives the word's address in device memory.
pub extern "C" fn aclmdlRICondHandleGetCondPtr(
    condition: aclmdlRICondHandle,
    word: Out<*mut u64>,
) -> aclError {
    call(|| word.set_handle(|| Ok(acl().conditions.get(condition)?.word.address)))
}

/// Adds a task that runs the branch which the word picks then, and fills the array with the `size`
/// branches, for `aclmdlRICaptureToModelRIBegin`. An if runs its first unless the word is 0, and
/// otherwise its second; a while repeats its one until the word is 0; a switch runs the one with that
/// number. If there is no such branch, none runs.
pub extern "C" fn aclmdlRIAddCondTask(
    params: aclmdlRICondTaskParams,
    stream: aclrtStream,
    _flags: u32,
) -> aclError {
    use aclmdlRICondTaskType::*;
    call(|| {
        let (control, most) = match params.r#type.get()? {
            ACL_MODEL_RI_COND_TYPE_IF => (Control::If, 2),
            ACL_MODEL_RI_COND_TYPE_WHILE => (Control::While, 1),
            ACL_MODEL_RI_COND_TYPE_SWITCH => (Control::Switch, MAX_BRANCHES),
        };
        let (count, array) = (params.size as usize, params.modelRIArray);
        let fits = (1..=most).contains(&count);
        ensure!(fits, INVALID_PARAM, "it has 1 to {most} branches, not {count}");
        ensure!(!array.is_null(), INVALID_PARAM, "the array for the branches is null");
        let ((_, owner, _), stream) = (capture_position(stream)?, runtime().own_stream(stream)?);
        let condition = Arc::clone(&*acl().conditions.get(params.handle)?);
        let branch = |_| {
            let handle = runtime().create_model(&stream.context, true)?;
            lock(&acl().branch_owners).insert(handle, owner);
            runtime().models.get(handle)
        };
        let branches: Vec<_> = (0..count).map(branch).collect::<Result<_>>()?;
        let handles: Vec<_> = branches.iter().map(|branch| branch.handle as aclmdlRI).collect();
        array.set_all(&handles, count)?;
        stream.add(Step::Conditional(Conditional { condition, control, branches }))
    })
}

/// As `aclmdlRICaptureBegin`, into a branch of a conditional task.
pub extern "C" fn aclmdlRICaptureToModelRIBegin(
    stream: aclrtStream,
    branch: aclmdlRI,
    mode: Enum<aclmdlRICaptureMode>,
) -> aclError {
    call(|| {
        let branch = runtime().models.get(branch)?;
        ensure!(branch.is_captured && branch.is_blank(), MODEL_CAPTURED, "it is no empty branch");
        runtime().begin_capture(&runtime().own_stream(stream)?, Some(branch), mode.get()? as u32)
    })
}
