//! What differs between chips, and between generations of the runtime.

use std::ffi::{CStr, CString};

use super::runtime::Runtime;
use crate::Result;

/// How a runtime takes the arguments of a launch.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Generation {
    /// As plain bytes.
    Old = 1,
    /// In an `rtArgsEx_t` with 16-bit offsets.
    Mid,
    /// The same with 32-bit offsets.
    New,
}

impl Generation {
    pub(super) fn probe(runtime: &Runtime) -> Result<Self> {
        if !runtime.has(c"rtKernelLaunchWithFlagV2") {
            return Ok(Self::Old);
        }
        if !runtime.has(c"rtCreateLaunchArgs") {
            return Ok(Self::Mid);
        }
        let (mut data, mut handle) = ([0; 2], 0);
        runtime.rtCreateLaunchArgs(1, 2, 1, &mut data, &mut handle)?;
        // SAFETY: the handle begins with an `rtArgsEx_t` that has `isNoNeedH2DCopy` set, which in
        // the narrow form is this byte.
        let is_narrow = handle != 0 && unsafe { *((handle + 27) as *const u8) } == 1;
        runtime.rtDestroyLaunchArgs(handle)?;
        Ok(if is_narrow { Self::Mid } else { Self::New })
    }
}

/// A kind of chip.
#[derive(Default)]
pub(crate) struct Soc {
    /// Empty if the runtime does not say.
    pub(crate) name: CString,
    /// Its atomic additions run over whole blocks, so the padding must be zero and may be written.
    pub(super) adds_by_block: bool,
    /// Its mix kernels take the address through which the two kinds of core signal.
    pub(super) has_c2c: bool,
    /// It may have SIMT stacks.
    pub(super) has_stacks: bool,
}

impl Soc {
    /// The one that is `chosen`, by its full or its short name, or else the runtime's.
    pub(super) fn of(runtime: &Runtime, chosen: Option<&CStr>) -> Self {
        let mut room = [0; 128];
        let name = chosen.unwrap_or_else(|| {
            let found = runtime.rtGetSocVersion(&mut room, 127).ok();
            found.and_then(|()| CStr::from_bytes_until_nul(&room).ok()).unwrap_or_default()
        });
        let text = name.to_string_lossy();
        let model = text.strip_prefix("Ascend").unwrap_or_default();
        // As a short name this is a family, and as a full name one of the first 910s.
        let is_910b = model.starts_with("910B") && (model != "910B" || chosen.is_some());
        let has_c2c = is_910b || model.starts_with("910_93");
        let is_first_910 = !has_c2c && model.starts_with("910") && !model.starts_with("910_");
        Self {
            name: name.into(),
            adds_by_block: is_first_910
                || ["310", "610"].contains(&model)
                || model.starts_with("310P"),
            has_c2c,
            has_stacks: text.is_empty() || model.starts_with("950"),
        }
    }
}
