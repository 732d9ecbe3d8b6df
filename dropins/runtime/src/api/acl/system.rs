//! Initialisation, errors, versions and data types.

use std::cell::RefCell;
use std::ffi::{CStr, CString, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::Ordering::Relaxed;
use std::{fs, mem, ptr};

use half::f16;
use serde_json::Value;

use super::call::{acl, call, call_or};
use super::types::aclCannAttr::*;
use super::types::*;
use crate::api::args::{Enum, In, Out};
use crate::api::{IS_UNREAD, LAST_CODE, LAST_ERROR};
use crate::error::{Result, ensure, error};
use crate::lock;
use crate::runtime::runtime;
use crate::settings::{self, settings};

/// The release of CANN whose manual the device follows.
const VERSION: [i32; 3] = [9, 1, 0];
const MAX_CONFIG_BYTES: u64 = 10 << 20;

fn read_config(path: &CStr) -> Result<Value> {
    let unreadable = |cause| error!(INVALID_FILE, "cannot read {path:?}: {cause}");
    let file = fs::File::open(OsStr::from_bytes(path.to_bytes())).map_err(unreadable)?;
    let text = std::io::read_to_string(std::io::Read::take(file, MAX_CONFIG_BYTES));
    match text.map_err(unreadable)?.trim_start_matches('\u{feff}').trim() {
        "" => Ok(Value::Null),
        text => serde_json::from_str(text)
            .map_err(|cause| error!(PARSE_FILE, "{path:?} is no JSON: {cause}")),
    }
}

fn apply(config: &Value) -> Result<()> {
    let number = |key: &str| {
        let parse = |value: &Value| value.as_i64().or_else(|| value.as_str()?.parse().ok());
        let bad = || error!(INVALID_PARAM, "{key} of the configuration is no number");
        config.pointer(key).map(|value| parse(value).ok_or_else(bad)).transpose()
    };
    let device = number("/defaultDevice/default_device")?.map(settings::device).transpose()?;
    let mode = number("/err_msg_mode")?.unwrap_or(0);
    ensure!(matches!(mode, 0 | 1), INVALID_PARAM, "err_msg_mode is {mode}; it must be 0 or 1");
    runtime().default_device.store(device.map_or(0, |id| id + 1), Relaxed);
    acl().shares_errors.store(mode == 1, Relaxed);
    Ok(())
}

/// Checks the settings. `config` is NULL, empty or the path of a JSON file, of which `defaultDevice`
/// and `err_msg_mode` have an effect. A repeated call gives `ACL_ERROR_REPEAT_INITIALIZE`, and counts
/// for `aclFinalizeReference`.
pub extern "C" fn aclInit(config: In<c_char>) -> aclError {
    call(|| {
        let mut lifetime = lock(&acl().lifetime);
        if lifetime.references != 0 {
            lifetime.references += 1;
            return Err(error!(REPEAT_INITIALIZE, "it has been called already"));
        }
        let path = if config.is_null() { c"" } else { config.text("the path")? };
        let config = if path.is_empty() { Value::Null } else { read_config(path)? };
        settings().and_then(|_| apply(&config))?;
        (lifetime.references, lifetime.is_finalized) = (1, false);
        Ok(())
    })
}

/// Gives the references that are left.
fn finalize(references: u64) -> Result<u64> {
    let mut lifetime = lock(&acl().lifetime);
    ensure!(!lifetime.is_finalized, REPEAT_FINALIZE, "it has been called already");
    lifetime.references = lifetime.references.saturating_sub(references);
    lifetime.is_finalized = lifetime.references == 0;
    if lifetime.is_finalized {
        apply(&Value::Null)?;
    }
    Ok(lifetime.references)
}

/// Undoes every `aclInit`. Devices are released by `aclrtResetDevice`.
pub extern "C" fn aclFinalize() -> aclError {
    call(|| finalize(u64::MAX).map(drop))
}

/// Undoes one `aclInit`, and gives the number that are left unless `left` is NULL.
pub extern "C" fn aclFinalizeReference(left: Out<u64>) -> aclError {
    call(|| finalize(1).map(|count| left.set_if_wanted(count)))
}

/// Takes the reason for this thread's last error, or with `err_msg_mode` 1 for that of any thread.
/// NULL if there has been none since. It is valid until this thread calls again.
pub extern "C" fn aclGetRecentErrMsg() -> *const c_char {
    thread_local! {
        static GIVEN: RefCell<[u8; 2048]> = const { RefCell::new([0; 2048]) };
    }
    let own = IS_UNREAD.take().then(|| LAST_ERROR.with_borrow(|text| *text));
    let shared = || lock(&acl().shared_error).take().map(|text| crate::api::c_text(&text));
    let text = if acl().shares_errors.load(Relaxed) { shared() } else { own };
    text.map_or(ptr::null(), |text| {
        GIVEN.set(text);
        GIVEN.with(|given| given.as_ptr().cast_const().cast())
    })
}

/// Gives the code of this thread's last error, or `ACL_SUCCESS`.
pub extern "C" fn aclrtPeekAtLastError(level: Enum<aclrtLastErrLevel>) -> aclError {
    match call(|| level.get().map(drop)) {
        ACL_SUCCESS => LAST_CODE.get(),
        refused => refused,
    }
}

/// The same, and clears it.
pub extern "C" fn aclrtGetLastError(level: Enum<aclrtLastErrLevel>) -> aclError {
    aclrtPeekAtLastError(level);
    LAST_CODE.take()
}

/// Gives `ACL_RT_NO_ERROR`: it is about faults of the hardware.
pub extern "C" fn aclrtGetErrorVerbose(device: i32, info: Out<aclrtErrorInfo>) -> aclError {
    // SAFETY: it is integers and raw pointers.
    call(|| info.set_with(|| settings::device(device).map(|_| unsafe { mem::zeroed() })))
}

/// Gives `ACL_HOST`.
pub extern "C" fn aclrtGetRunMode(mode: Out<aclrtRunMode>) -> aclError {
    call(|| mode.set(aclrtRunMode::ACL_HOST))
}

fn version_text() -> String {
    VERSION.map(|part| part.to_string()).join(".")
}

fn check_package(name: &In<c_char>) -> Result<()> {
    let name = name.text("the package")?;
    let is_here = [c"runtime", c"hccl"].contains(&name);
    ensure!(is_here, INVALID_FILE, "the CPU device stands in for runtime and hccl, not {name:?}");
    Ok(())
}

/// Gives the release of CANN that the device follows, for the package `runtime` or `hccl`, in
/// `ACL_PKG_VERSION_MAX_SIZE` bytes.
pub extern "C" fn aclsysGetVersionStr(package: Out<c_char>, version: Out<c_char>) -> aclError {
    call(|| {
        check_package(&package.input())?;
        version.set_text(&version_text(), ACL_PKG_VERSION_MAX_SIZE)
    })
}

/// The same, as a number that grows with each release.
pub extern "C" fn aclsysGetVersionNum(package: Out<c_char>, version: Out<i32>) -> aclError {
    let [major, minor, patch] = VERSION;
    call(|| {
        check_package(&package.input())?;
        version.set(((major * 100 + minor) * 100 + patch) * 1000)
    })
}

/// The same, in parts.
pub extern "C" fn aclsysGetCANNVersion(
    package: Enum<aclCANNPackageName>,
    version: Out<aclCANNPackageVersion>,
) -> aclError {
    use aclCANNPackageName::*;
    fn field<const N: usize>(text: impl ToString) -> [c_char; N] {
        let text = text.to_string();
        std::array::from_fn(|at| text.as_bytes().get(at).map_or(0, |&byte| byte as c_char))
    }
    call(|| {
        package.one_of(&[ACL_PKG_NAME_CANN, ACL_PKG_NAME_RUNTIME, ACL_PKG_NAME_HCCL])?;
        let [majorVersion, minorVersion, releaseVersion] = VERSION.map(field);
        version.set(aclCANNPackageVersion {
            version: field(version_text()),
            majorVersion,
            minorVersion,
            releaseVersion,
            patchVersion: field(""),
            reserved: field(""),
        })
    })
}

static ATTRIBUTES: [aclCannAttr; 3] =
    [ACL_CANN_ATTR_INF_NAN, ACL_CANN_ATTR_BF16, ACL_CANN_ATTR_JIT_COMPILE];

pub extern "C" fn aclGetCannAttributeList(
    list: Out<*const aclCannAttr>,
    count: Out<usize>,
) -> aclError {
    call(|| list.set(ATTRIBUTES.as_ptr()).and_then(|()| count.set(ATTRIBUTES.len())))
}

/// Gives 1 for infinities and bfloat16, and 0 for the compiler.
pub extern "C" fn aclGetCannAttribute(attribute: Enum<aclCannAttr>, value: Out<i32>) -> aclError {
    call(|| value.set((attribute.one_of(&ATTRIBUTES)? != ACL_CANN_ATTR_JIT_COMPILE).into()))
}

/// As `rtGetSocVersion`. NULL if the settings are bad.
pub extern "C" fn aclrtGetSocName() -> *const c_char {
    call_or(ptr::null(), || Ok(settings()?.soc.as_ptr()))
}

/// Gives 1 if `soc` is of the family that `aclrtGetSocName` names, and otherwise 0.
pub extern "C" fn aclrtCheckArchCompatibility(
    soc: In<c_char>,
    is_compatible: Out<i32>,
) -> aclError {
    // `Ascend910B1` and `Ascend910B4-1` are of the family `Ascend910B`.
    let family = |name: &CStr| {
        let name = name.to_bytes();
        let end = name.iter().rposition(|&it| it == b'_' || it.is_ascii_uppercase());
        CString::new(&name[..end.filter(|&at| at != 0).map_or(name.len(), |at| at + 1)])
    };
    call(|| is_compatible.set((family(soc.text("the chip")?) == family(&settings()?.soc)).into()))
}

/// The bytes of an element; 0 for a type that has no whole number of them.
pub extern "C" fn aclDataTypeSize(data_type: Enum<aclDataType>) -> usize {
    use aclDataType::*;
    match data_type.get().unwrap_or(ACL_DT_UNDEFINED) {
        ACL_INT8 | ACL_UINT8 | ACL_BOOL => 1,
        ACL_HIFLOAT8 | ACL_FLOAT8_E5M2 | ACL_FLOAT8_E4M3FN | ACL_FLOAT8_E8M0 => 1,
        ACL_FLOAT16 | ACL_BF16 | ACL_INT16 | ACL_UINT16 => 2,
        ACL_FLOAT | ACL_INT32 | ACL_UINT32 | ACL_COMPLEX32 => 4,
        ACL_INT64 | ACL_UINT64 | ACL_DOUBLE | ACL_COMPLEX64 => 8,
        ACL_COMPLEX128 => 16,
        _ => 0,
    }
}

/// As in CANN, the bits of an infinity or a NaN count as a number, from 65536 on.
pub extern "C" fn aclFloat16ToFloat(value: aclFloat16) -> f32 {
    const EXPONENT_STEP: u16 = 1 << 10;
    match f16::from_bits(value) {
        number if number.is_finite() => number.into(),
        _ => 2.0 * f32::from(f16::from_bits(value - EXPONENT_STEP)),
    }
}

/// Rounds to the nearest. As in CANN, what is too large, infinite or NaN gives the largest number with
/// its sign.
pub extern "C" fn aclFloatToFloat16(value: f32) -> aclFloat16 {
    let rounded = f16::from_f32(value);
    if rounded.is_finite() { rounded } else { f16::MAX.copysign(rounded) }.to_bits()
}
