//! The device's own tasks: words in memory, reductions, random numbers and the overflow flags.

use std::ffi::c_void;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Acquire;

use super::call::call;
use super::types::*;
use crate::api::args::{Enum, In};
use crate::builtin::{self, Distribution, Element, Parameter, Random, Reduction};
use crate::error::{Result, ensure, error};
use crate::host_task::HostTask;
use crate::memory::Span;
use crate::runtime::runtime;
use crate::settings::settings;
use crate::transfer::Transfer;

/// How many of a context's overflow flags a program can ask for.
const STATUS_BYTES: usize = 64;

fn word_at(address: *mut c_void) -> Result<Span> {
    ensure!(address.addr().is_multiple_of(8), ADDR_UNALIGNED, "{address:p} is not aligned to 8");
    Span::on_device(address.expose_provenance(), 8, "the word")
}

/// Adds a task that writes a word of device memory.
pub extern "C" fn aclrtValueWrite(
    address: *mut c_void,
    value: u64,
    _flags: u32,
    stream: aclrtStream,
) -> aclError {
    call(|| runtime().own_stream(stream)?.transfer(Transfer::store(word_at(address)?, value)))
}

/// Makes the stream wait until a word of device memory and `value` meet an `ACL_STREAM_WAIT_VALUE_`
/// condition, for at most `DISTWORKER_CPU_WAIT_TIMEOUT_MS`. It looks at least once a millisecond.
pub extern "C" fn aclrtValueWait(
    address: *mut c_void,
    value: u64,
    condition: u32,
    stream: aclrtStream,
) -> aclError {
    call(|| {
        let holds: fn(u64, u64) -> bool = match condition {
            ACL_STREAM_WAIT_VALUE_GEQ => |word, value| word.wrapping_sub(value) as i64 >= 0,
            ACL_STREAM_WAIT_VALUE_EQ => |word, value| word == value,
            ACL_STREAM_WAIT_VALUE_AND => |word, value| word & value != 0,
            ACL_STREAM_WAIT_VALUE_NOR => |word, value| !(word | value) != 0,
            _ => return Err(error!(INVALID_PARAM, "{condition} is no condition for a value")),
        };
        let (span, limit) = (word_at(address)?, settings()?.wait_timeout_ms);
        let address = span.address;
        let task = HostTask::new("value wait", vec![span], move |run| {
            // SAFETY: it is aligned, and the task holds its memory.
            let word = unsafe { &*(address as *const AtomicU64) };
            run.poll("the value", limit, || holds(word.load(Acquire), value))
        });
        runtime().own_stream(stream)?.run_on_host(task)
    })
}

fn element_of(data_type: Enum<aclDataType>) -> Result<Element> {
    use aclDataType::*;
    Ok(match data_type.get() {
        Ok(ACL_INT8) => Element::Signed(1),
        Ok(ACL_INT16) => Element::Signed(2),
        Ok(ACL_INT32) => Element::Signed(4),
        Ok(ACL_INT64) => Element::Signed(8),
        Ok(ACL_UINT32) => Element::Unsigned(4),
        Ok(ACL_UINT64) => Element::Unsigned(8),
        Ok(ACL_FLOAT16) => Element::F16,
        Ok(ACL_BF16) => Element::Bf16,
        Ok(ACL_FLOAT) => Element::F32,
        _ => return Err(error!(FEATURE_NOT_SUPPORT, "data type {} is not supported", data_type.0)),
    })
}

/// Adds a task that combines each element of `from` into that of `to`: by sum, maximum or minimum.
/// Integers wrap around.
pub extern "C" fn aclrtReduceAsync(
    to: *mut c_void,
    from: *const c_void,
    bytes: u64,
    kind: Enum<aclrtReduceKind>,
    data_type: Enum<aclDataType>,
    stream: aclrtStream,
    _reserved: *mut c_void,
) -> aclError {
    use aclrtReduceKind::*;
    call(|| {
        let reduction = match kind.get()? {
            ACL_RT_MEMCPY_SDMA_AUTOMATIC_SUM => Reduction::Sum,
            ACL_RT_MEMCPY_SDMA_AUTOMATIC_MAX => Reduction::Max,
            ACL_RT_MEMCPY_SDMA_AUTOMATIC_MIN => Reduction::Min,
            ACL_RT_MEMCPY_SDMA_AUTOMATIC_EQUAL => return Err(kind.refusal()),
        };
        let to = Span::on_device(to.expose_provenance(), bytes as usize, "the destination")?;
        let from = Span::on_device(from.expose_provenance(), bytes as usize, "the source")?;
        let task = builtin::reduce(to, from, element_of(data_type)?, reduction)?;
        runtime().own_stream(stream)?.run_on_host(task)
    })
}

/// A parameter that has `bytes`. The rest of its field need not have been set.
fn parameter(info: &aclrtRandomParaInfo, bytes: usize) -> Result<Parameter> {
    let word = |bytes: usize| {
        u64::from_le_bytes(std::array::from_fn(
            |at| if at < bytes { info.valueOrAddr[at] } else { 0 },
        ))
    };
    Ok(match info.isAddr {
        0 => Parameter::Value(word(bytes)),
        _ => Parameter::At(Span::on_device(word(8) as usize, bytes, "a parameter")?),
    })
}

/// Adds a task that draws random numbers. They depend only on the seed and on the first word of the
/// counter, to which the task adds their count. They are not the numbers that hardware draws.
pub extern "C" fn aclrtRandomNumAsync(
    info: In<aclrtRandomNumTaskInfo>,
    stream: aclrtStream,
    _reserved: *mut c_void,
) -> aclError {
    use Distribution::*;
    call(|| {
        let info = info.read("the task")?;
        let aclrtRandomNumFuncParaInfo { funcType, paramInfo } = info.randomNumFuncParaInfo;
        let distribution =
            [DropoutMask, Uniform, Normal, TruncatedNormal][funcType.get()? as usize];
        // SAFETY: every member of the union is one or two such parameters.
        let aclrtUniformDisInfo { min, max } = unsafe { paramInfo.uniformDisInfo };
        let element = element_of(info.dataType)?;
        let second = if distribution == DropoutMask { &min } else { &max };
        let random = Random {
            element,
            distribution,
            parameters: [parameter(&min, element.bytes())?, parameter(second, element.bytes())?],
            seed: parameter(&info.randomSeed, 8)?,
            count: parameter(&info.randomNum, 8)?,
            counter: Span::on_device(info.randomCounterAddr.expose_provenance(), 8, "the counter")?,
            result: Span::on_device(info.randomResultAddr.expose_provenance(), 1, "the result")?,
        };
        runtime().own_stream(stream)?.run_on_host(random.into_task()?)
    })
}

/// Adds a task that copies the first 64 of the bytes that the context's kernels have as
/// `DistBlock.overflow` to device memory.
pub extern "C" fn aclrtGetOverflowStatus(
    to: *mut c_void,
    bytes: usize,
    stream: aclrtStream,
) -> aclError {
    call(|| {
        ensure!(bytes == STATUS_BYTES, INVALID_PARAM, "the status has {STATUS_BYTES} bytes");
        let stream = runtime().own_stream(stream)?;
        let to = Span::on_device(to.expose_provenance(), bytes, "the status")?.address;
        let kind = cann::rtMemcpyKind_t::RT_MEMCPY_DEFAULT as u32;
        stream.transfer(Transfer::copy(to, bytes, stream.context.overflow, bytes, kind)?)
    })
}

/// Adds a task that clears them.
pub extern "C" fn aclrtResetOverflowStatus(stream: aclrtStream) -> aclError {
    call(|| {
        let stream = runtime().own_stream(stream)?;
        stream.transfer(Transfer::fill(stream.context.overflow, STATUS_BYTES, 0, STATUS_BYTES)?)
    })
}
