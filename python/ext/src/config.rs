//! From keywords to a `DistWorkerConfig`.

use std::ffi::{CString, c_char};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::ptr;

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::types::{PyBytes, PyDict};
use sys::{DistPtoFiles, DistWorkerConfig};

use crate::interpreter;
use crate::options::to_count;

/// A configuration, with the memory that it points to.
#[derive(Default)]
pub struct Config {
    pub fields: DistWorkerConfig,
    texts: Vec<CString>,
    device_ids: Vec<i32>,
    child_arguments: Vec<*const c_char>,
    pto_files: Option<Box<DistPtoFiles>>,
}

/// A `str`, `bytes` or path, in the encoding of file names.
pub fn to_text(value: &Bound<'_, PyAny>) -> PyResult<CString> {
    Ok(CString::new(match value.cast::<PyBytes>() {
        Ok(bytes) => bytes.as_bytes().to_vec(),
        Err(_) => value.extract::<PathBuf>()?.into_os_string().into_vec(),
    })?)
}

impl Config {
    /// None leaves a field at its default.
    pub fn read(settings: &Bound<'_, PyDict>) -> PyResult<Self> {
        let mut config = Self::default();
        config.fields.before_fork = Some(interpreter::before_fork);
        config.fields.after_fork_parent = Some(interpreter::after_fork_parent);
        config.fields.after_fork_child = Some(interpreter::after_fork_child);
        for (name, value) in settings.iter().filter(|(_, value)| !value.is_none()) {
            config.set(&name.extract::<String>()?, &value)?;
        }
        Ok(config)
    }

    fn text(&mut self, value: &Bound<'_, PyAny>) -> PyResult<*const c_char> {
        self.texts.push(to_text(value)?);
        Ok(self.texts[self.texts.len() - 1].as_ptr())
    }

    fn texts(&mut self, values: &Bound<'_, PyAny>) -> PyResult<Vec<*const c_char>> {
        values.try_iter()?.map(|value| self.text(&value?)).collect()
    }

    fn set(&mut self, name: &str, value: &Bound<'_, PyAny>) -> PyResult<()> {
        let count = || to_count(value, name, u32::MAX);
        let large = || to_count(value, name, u64::MAX);
        let bytes = || to_count(value, name, usize::MAX);
        match name {
            "level" => self.fields.level = to_count(value, name, i32::MAX)?,
            "num_threads" => self.fields.num_threads = count()?,
            "num_sub_workers" => self.fields.num_sub_workers = count()?,
            "flags" => self.fields.flags = count()?,
            "window" => self.fields.window = count()?,
            "num_hosts" => self.fields.num_hosts = count()?,
            "pod_size" => self.fields.pod_size = count()?,
            "supernode_size" => self.fields.supernode_size = count()?,
            "mpi_comm" => self.fields.mpi_comm = count()?.cast_signed(),
            "init_timeout_ms" => self.fields.init_timeout_ms = large()?,
            "grace_ms" => self.fields.grace_ms = large()?,
            "stall_ms" => self.fields.stall_ms = large()?,
            "host_timeout_ms" => self.fields.host_timeout_ms = large()?,
            "max_tasks_per_child" => self.fields.max_tasks_per_child = large()?,
            "arena_bytes" => self.fields.arena_bytes = bytes()?,
            "staging_bytes" => self.fields.staging_bytes = bytes()?,
            "result_bytes" => self.fields.result_bytes = bytes()?,
            "thread_stack_bytes" => self.fields.thread_stack_bytes = bytes()?,
            "copy_bytes" => self.fields.copy_bytes = bytes()?,
            "platform" => self.fields.platform = self.text(value)?,
            "runtime" => self.fields.runtime = self.text(value)?,
            "pto_root" => self.fields.pto_root = self.text(value)?,
            "child_program" => self.fields.child_program = self.text(value)?,
            "child_arguments" => {
                self.child_arguments = self.texts(value)?;
                self.child_arguments.push(ptr::null());
                self.fields.child_arguments = self.child_arguments.as_ptr();
            }
            "device_ids" => {
                let ids = value.try_iter()?.map(|id| to_count(&id?, name, i32::MAX));
                self.device_ids = ids.collect::<PyResult<_>>()?;
                self.fields.device_ids = self.device_ids.as_ptr();
                self.fields.num_devices = self.device_ids.len();
            }
            "pto_files" => {
                let (host, aicpu, aicore, sim_context) = match self.texts(value)?[..] {
                    [host, aicpu, aicore] => (host, aicpu, aicore, ptr::null()),
                    [host, aicpu, aicore, context] => (host, aicpu, aicore, context),
                    _ => {
                        let form = "`pto_files` is (host, aicpu, aicore[, sim_context])";
                        return Err(PyValueError::new_err(form));
                    }
                };
                let files = DistPtoFiles {
                    size: size_of::<DistPtoFiles>(),
                    host,
                    aicpu,
                    aicore,
                    sim_context,
                };
                self.fields.pto_files = &**self.pto_files.insert(Box::new(files));
            }
            _ => return Err(PyTypeError::new_err(format!("a worker has no setting '{name}'"))),
        }
        Ok(())
    }
}
