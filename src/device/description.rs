//! The JSON file that the compiler writes beside a kernel's binary.

use std::ffi::CString;

use cann::*;
use serde_json::Value;

use crate::Result;
use crate::error::{ensure, error};
use crate::limits::{MAX_ARGS, MAX_NAME_BYTES};

const MAGICS: [(&str, u32); 7] = [
    ("RT_DEV_BINARY_MAGIC_ELF", RT_DEV_BINARY_MAGIC_ELF),
    ("RT_DEV_BINARY_MAGIC_ELF_AICPU", RT_DEV_BINARY_MAGIC_ELF_AICPU),
    ("RT_DEV_BINARY_MAGIC_ELF_AIVEC", RT_DEV_BINARY_MAGIC_ELF_AIVEC),
    ("RT_DEV_BINARY_MAGIC_ELF_AICUBE", RT_DEV_BINARY_MAGIC_ELF_AICUBE),
    ("RT_DEV_BINARY_MAGIC_PLAIN", RT_DEV_BINARY_MAGIC_PLAIN),
    ("RT_DEV_BINARY_MAGIC_PLAIN_AICPU", RT_DEV_BINARY_MAGIC_PLAIN_AICPU),
    ("RT_DEV_BINARY_MAGIC_PLAIN_AIVEC", RT_DEV_BINARY_MAGIC_PLAIN_AIVEC),
];

pub(crate) struct Description {
    /// The whole file.
    pub(crate) text: CString,
    pub(crate) name: CString,
    /// 0 if the tiling decides.
    pub(crate) block_dim: u32,
    pub(crate) magic: u32,
    pub(crate) is_mix: bool,
    pub(crate) schedule_mode: u32,
    pub(crate) local_memory_bytes: u32,
    /// Negative where the tiling decides.
    pub(crate) workspaces: Vec<i64>,
    /// If there are any, it is launched by tiling key.
    pub(crate) variants: Vec<CString>,
}

/// Compilers write numbers as numbers, as strings and as truth values.
fn integer(value: &Value, key: &str) -> Result<i64> {
    let parsed = match value {
        Value::Null => Some(0),
        Value::Bool(truth) => Some((*truth).into()),
        Value::String(text) => text.trim().parse().ok(),
        _ => value.as_i64(),
    };
    parsed.ok_or_else(|| error!(InvalidArgument, "`{key}` is {value}, which is no integer"))
}

fn list<'a>(value: &'a Value, key: &str) -> Result<&'a [Value]> {
    ensure!(value.is_null() || value.is_array(), "`{key}` is no list");
    Ok(value.as_array().map_or(&[], Vec::as_slice))
}

fn name_in(object: &Value) -> Result<CString> {
    let name =
        object["kernelName"].as_str().filter(|name| (1..=MAX_NAME_BYTES).contains(&name.len()));
    name.and_then(|name| CString::new(name).ok()).ok_or_else(|| {
        error!(
            InvalidArgument,
            "`kernelName` is missing, or is no text of 1 to {MAX_NAME_BYTES} bytes"
        )
    })
}

fn magic_in(object: &Value) -> Result<u32> {
    let magic = &object["magic"];
    if magic.is_null() {
        return Ok(match object["coreType"].as_str() {
            Some("VectorCore") => RT_DEV_BINARY_MAGIC_ELF_AIVEC,
            Some("CubeCore") => RT_DEV_BINARY_MAGIC_ELF_AICUBE,
            Some("AiCpu") => RT_DEV_BINARY_MAGIC_ELF_AICPU,
            Some("AiCore" | "MIX") | None => RT_DEV_BINARY_MAGIC_ELF,
            Some(other) => return Err(error!(InvalidArgument, "`coreType` {other:?} is unknown")),
        });
    }
    let known = MAGICS.iter().find(|(name, _)| magic == name).map(|(_, value)| *value);
    known.ok_or_else(|| error!(InvalidArgument, "`magic` {magic} is unknown"))
}

impl Description {
    pub(super) fn parse(text: &[u8]) -> Result<Self> {
        let text = text.strip_prefix(b"\xef\xbb\xbf").unwrap_or(text);
        let object: Value =
            serde_json::from_slice(text).map_err(|cause| error!(InvalidArgument, "{cause}"))?;
        let name = name_in(&object)?;
        ensure!(!object["blockDim"].is_null(), "`blockDim` is missing");
        // Compilers write a negative number for a value that is not known yet.
        let small = |key| {
            let value = integer(&object[key], key)?;
            u32::try_from(value.max(0))
                .map_err(|_| error!(InvalidArgument, "`{key}` is {value}, which is too large"))
        };
        let sizes = list(&object["workspace"]["size"], "workspace.size")?;
        ensure!(
            sizes.len() <= MAX_ARGS,
            "there are {} workspaces; the limit is {MAX_ARGS}",
            sizes.len()
        );
        Ok(Self {
            text: CString::new(text).unwrap_or_default(),
            name,
            block_dim: small("blockDim")?,
            magic: magic_in(&object)?,
            is_mix: object["coreType"] == "MIX"
                || small("intercoreSync")? | small("interCoreSync")? != 0,
            schedule_mode: small("schedule_mode")?,
            local_memory_bytes: small("localMemorySize")?,
            workspaces: sizes
                .iter()
                .map(|size| integer(size, "workspace.size"))
                .collect::<Result<_>>()?,
            variants: list(&object["kernelList"], "kernelList")?
                .iter()
                .map(name_in)
                .collect::<Result<_>>()?,
        })
    }
}
