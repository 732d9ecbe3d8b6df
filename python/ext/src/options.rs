//! The keywords of `submit` that are its own.

use pyo3::exceptions::{PyTypeError, PyValueError};
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyDict, PyString};
use sys::DistTaskFlags::{DIST_TASK_ON_HOST, DIST_TASK_PINNED, DIST_TASK_STREAMED};
use sys::DistWorkerType::*;
use sys::limits::{MAX_HOSTS, MAX_WORKERS};
use sys::{DistTask, DistTaskId};

use crate::future::Task;
use crate::handle::Handle;
use crate::routes::Place;

/// The set is closed: a new one would be taken from the functions that have it.
pub const NAMES: [&str; 9] = [
    "on",
    "after",
    "worker_index",
    "host_index",
    "group_size",
    "priority",
    "timeout_ms",
    "max_retries",
    "options",
];

/// Reads an integer; None if it is outside `T`. An error calls it `name`.
pub fn to_integer<T: TryFrom<i64>>(value: &Bound<'_, PyAny>, name: &str) -> PyResult<Option<T>> {
    // SAFETY: it only looks at the object's type.
    if unsafe { ffi::PyIndex_Check(value.as_ptr()) } == 0 {
        return Err(PyTypeError::new_err(format!("`{name}` is {value:?}; it must be an integer")));
    }
    Ok(value.extract::<i64>().ok().and_then(|number| number.try_into().ok()))
}

/// Reads an integer from 0 to `most`.
pub fn to_count<T>(value: &Bound<'_, PyAny>, name: &str, most: T) -> PyResult<T>
where
    T: TryFrom<i64> + PartialOrd + Default,
{
    to_integer(value, name)?.filter(|it| T::default() <= *it && *it <= most).ok_or_else(|| {
        PyValueError::new_err(format!("`{name}` is {value:?}, which is negative or too large"))
    })
}

pub fn to_i32(value: &Bound<'_, PyAny>, name: &str) -> PyResult<i32> {
    to_integer(value, name)?.ok_or_else(|| {
        PyValueError::new_err(format!("`{name}` is {value:?}; it must be an integer of 32 bits"))
    })
}

#[derive(Default)]
pub struct Options {
    /// Its pointers are set just before it is submitted.
    pub task: DistTask,
    pub after: Vec<DistTaskId>,
    /// A bit for each of `NAMES` that the caller has given.
    pub given: u16,
    /// Those of a loop.
    pub indices: Option<Indices>,
}

#[derive(Clone, Copy, FromPyObject)]
pub struct Indices {
    #[pyo3(item(0))]
    pub begin: i64,
    #[pyo3(item(1))]
    pub end: i64,
    #[pyo3(item(2))]
    pub grain: u64,
}

impl Options {
    pub fn on(worker_type: i32) -> Self {
        Self { task: DistTask { worker_type, ..DistTask::default() }, ..Self::default() }
    }

    /// The task's place, if it is a child's.
    pub fn child(&self) -> Place {
        let is_chosen = self.task.flags & DIST_TASK_PINNED as u32 != 0 || self.task.group_size != 0;
        if is_chosen { Place::ChosenChild } else { Place::AnyChild }
    }

    /// Takes its own keywords, and gives the others, if there are any.
    pub fn take<'py>(
        &mut self,
        worker: &Handle,
        keywords: Option<&Bound<'py, PyDict>>,
    ) -> PyResult<Option<Bound<'py, PyDict>>> {
        let mut others = None;
        for (name, value) in keywords.into_iter().flatten() {
            let text = name.cast::<PyString>()?.to_str().unwrap_or_default();
            if let Some(index) = NAMES.iter().position(|own| *own == text) {
                self.given |= 1 << index;
                if !value.is_none() {
                    self.set(worker, text, &value)?;
                }
            } else {
                others.get_or_insert_with(|| PyDict::new(name.py())).set_item(&name, value)?;
            }
        }
        Ok(others)
    }

    fn set(&mut self, worker: &Handle, name: &str, value: &Bound<'_, PyAny>) -> PyResult<()> {
        let task = &mut self.task;
        match name {
            "on" => task.worker_type = worker_type(value)?,
            "after" if value.is_instance_of::<Task>() => self.follow(worker, value)?,
            "after" => value.try_iter()?.try_for_each(|future| self.follow(worker, &future?))?,
            "worker_index" => {
                task.worker_index = to_count(value, name, u32::MAX)?;
                task.flags |= DIST_TASK_PINNED as u32;
            }
            "host_index" => {
                task.host = to_count(value, name, MAX_HOSTS)?;
                task.flags |= DIST_TASK_ON_HOST as u32;
            }
            "group_size" => task.group_size = to_count(value, name, MAX_WORKERS)?,
            "priority" => task.priority = to_i32(value, name)?,
            "timeout_ms" => task.timeout_ms = to_count(value, name, u64::MAX)?,
            "max_retries" => task.max_retries = to_count(value, name, u32::MAX)?,
            _ => self.set_more(value)?,
        }
        Ok(())
    }

    /// Reads `options`.
    fn set_more(&mut self, options: &Bound<'_, PyAny>) -> PyResult<()> {
        let known = options.cast::<PyDict>().ok().filter(|it| it.len() == 1);
        let Some(streamed) = known.and_then(|it| it.get_item("streamed").ok()?) else {
            return Err(PyTypeError::new_err(
                "`options` is reserved for a dict with the key 'streamed'; to give a function a \
                 keyword of that name, use functools.partial",
            ));
        };
        self.task.flags |= if streamed.is_truthy()? { DIST_TASK_STREAMED as u32 } else { 0 };
        Ok(())
    }

    pub fn follow(&mut self, worker: &Handle, future: &Bound<'_, PyAny>) -> PyResult<()> {
        self.after.push(Task::of(worker, future)?.id());
        Ok(())
    }
}

fn worker_type(place: &Bound<'_, PyAny>) -> PyResult<i32> {
    Ok(match place.cast::<PyString>().ok().and_then(|text| text.to_str().ok()) {
        Some("sub") => DIST_WORKER_SUB,
        Some("thread") => DIST_WORKER_THREAD,
        Some("chip") => DIST_WORKER_CHIP,
        Some("dist") => DIST_WORKER_DIST,
        _ => {
            let choices = "'sub', 'chip', 'thread' or 'dist'";
            return Err(PyValueError::new_err(format!("`on` is {place:?}; it must be {choices}")));
        }
    } as i32)
}
