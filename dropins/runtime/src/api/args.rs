//! Parameters of entry points that can be used without `unsafe`. Only a C caller can make one, and
//! it vouches that a pointer is null or live. In headers they appear as the plain C types.

use std::any::type_name;
use std::ffi::{CStr, c_char};
use std::marker::PhantomData;

use cann::code::INVALID_PARAM;

use crate::error::{Error, Result, ensure, error};
use crate::settings::MAX_NAME_BYTES;

/// No array that a call copies is larger.
const MAX_ARRAY_BYTES: usize = 1 << 30;

/// A `T *` for a result. If it is null, the call gives the code `IF_NULL`.
#[repr(transparent)]
pub struct Out<T, const IF_NULL: i32 = INVALID_PARAM>(*mut T);

impl<T, const IF_NULL: i32> Out<T, IF_NULL> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// Stores what `make` gives, having checked first that there is a place for it.
    pub fn set_with(&self, make: impl FnOnce() -> Result<T>) -> Result<()> {
        if self.is_null() {
            return Err(Error { code: IF_NULL, reason: "the place for the result is null".into() });
        }
        // SAFETY: the caller vouched for it.
        make().map(|value| unsafe { self.0.write_unaligned(value) })
    }

    pub fn set(&self, value: T) -> Result<()> {
        self.set_with(|| Ok(value))
    }

    /// For a result that the caller need not ask for.
    pub fn set_if_wanted(&self, value: T) {
        let _ = self.is_null() || self.set(value).is_ok();
    }

    /// Stores `values` in an array that the caller says has `room` elements.
    pub fn set_all(&self, values: &[T], room: usize) -> Result<()> {
        let count = values.len();
        let fits = count == 0 || (!self.is_null() && count <= room);
        ensure!(fits, INVALID_PARAM, "the result needs room for {count} elements");
        // SAFETY: the caller vouched for that room.
        unsafe { self.0.cast::<u8>().copy_from(values.as_ptr().cast(), size_of_val(values)) };
        Ok(())
    }

    pub fn address(&self) -> usize {
        self.0.expose_provenance()
    }

    /// The same place, as an input.
    pub fn input(&self) -> In<T> {
        In(self.0)
    }

    /// For a `void *`, whose type the caller has given in another way.
    pub fn cast<U>(&self) -> Out<U> {
        Out(self.0.cast())
    }
}

impl<T, const IF_NULL: i32> Out<*mut T, IF_NULL> {
    /// Like [`Self::set_with`], for a handle or an address.
    pub fn set_handle(&self, make: impl FnOnce() -> Result<usize>) -> Result<()> {
        self.set_with(|| make().map(std::ptr::with_exposed_provenance_mut))
    }
}

impl<const IF_NULL: i32> Out<c_char, IF_NULL> {
    pub fn set_text(&self, text: &str, room: usize) -> Result<()> {
        self.cast().set_all(format!("{text}\0").as_bytes(), room)
    }
}

/// A `const T *`.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> In<T> {
    /// For a pointer in a struct of the caller's.
    ///
    /// # Safety
    /// The caller has vouched that it is null or live.
    pub unsafe fn new(pointer: *const T) -> Self {
        Self(pointer)
    }

    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn read(&self, what: &str) -> Result<T> {
        ensure!(!self.is_null(), PARAM_INVALID, "{what} is null");
        // SAFETY: the caller vouched for it.
        Ok(unsafe { self.0.read_unaligned() })
    }

    /// The elements of an array that the caller says has `count`.
    pub fn read_all(&self, count: usize, what: &str) -> Result<Vec<T>> {
        let most = MAX_ARRAY_BYTES / size_of::<T>().max(1);
        ensure!(count <= most, INVALID_PARAM, "{what} has {count} elements; the limit is {most}");
        ensure!(count == 0 || !self.is_null(), PARAM_INVALID, "{what} is null");
        // SAFETY: the caller vouched for it.
        Ok((0..count).map(|index| unsafe { self.0.add(index).read_unaligned() }).collect())
    }

    /// For a `const void *`, whose type the caller has given in another way.
    pub fn cast<U>(&self) -> In<U> {
        In(self.0.cast())
    }

    /// The value at a `const void *` that the caller says has `bytes`.
    pub fn read_sized<U>(&self, bytes: usize) -> Result<U> {
        let size = size_of::<U>();
        ensure!(bytes == size, INVALID_PARAM, "the value has {size} bytes, not {bytes}");
        self.cast().read("the value")
    }
}

impl In<c_char> {
    pub fn text(&self, what: &str) -> Result<&CStr> {
        ensure!(!self.is_null(), PARAM_INVALID, "{what} is null");
        // SAFETY: the caller vouched for it, for the length of the call.
        let text = unsafe { CStr::from_ptr(self.0) };
        let fits = text.count_bytes() <= MAX_NAME_BYTES;
        ensure!(fits, PARAM_INVALID, "{what} is too long; the limit is {MAX_NAME_BYTES} bytes");
        Ok(text)
    }
}

/// An enum of the header.
pub trait CEnum: Copy + Into<i32> + 'static {
    const ALL: &[Self];
}

/// Defines such enums. `tests/device_headers.rs` declares them in the header.
macro_rules! c_enums {
    ($(pub enum $name:ident { $($member:ident = $value:literal,)+ })+) => {$(
        #[repr(C)]
        #[derive(Clone, Copy, PartialEq)]
        pub enum $name { $($member = $value,)+ }

        impl From<$name> for i32 {
            fn from(member: $name) -> Self {
                member as Self
            }
        }

        impl $crate::api::args::CEnum for $name {
            const ALL: &[Self] = &[$(Self::$member),+];
        }
    )+};
}
pub(super) use c_enums;

/// A value of the C enum `T`, or any other number.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct Enum<T>(pub i32, PhantomData<T>);

impl<T: CEnum> Enum<T> {
    pub fn new(value: impl Into<i32>) -> Self {
        Self(value.into(), PhantomData)
    }

    /// The member that it is.
    pub fn get(self) -> Result<T> {
        self.one_of(T::ALL)
    }

    /// The same, for a call that takes only `choices`.
    pub fn one_of(self, choices: &[T]) -> Result<T> {
        let found = choices.iter().find(|&&choice| choice.into() == self.0).copied();
        found.ok_or_else(|| self.refusal())
    }

    pub fn refusal(self) -> Error {
        let name = type_name::<T>().rsplit("::").next().unwrap_or_default();
        error!(INVALID_PARAM, "{} is no {name} that this call takes", self.0)
    }
}
