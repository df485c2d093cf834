//! Values, handles and panics at the boundary with C.

use std::any::Any;
use std::cell::Cell;
use std::ffi::{CStr, CString, c_char};
use std::mem::ManuallyDrop;
use std::panic::{self, AssertUnwindSafe};
use std::ptr;
use std::time::Duration;

use crate::error::{Error, Result, check};
use crate::{Plain, sys};

/// A struct of the C interface with its size, the given fields, and zero for the rest.
macro_rules! sized {
    ($type:ident { $($field:ident $(: $value:expr)?),* $(,)? }) => {{
        #[allow(clippy::needless_update)]
        let value = $crate::sys::$type {
            struct_size: size_of::<$crate::sys::$type>() as u64,
            $($field $(: $value)?,)*
            ..Default::default()
        };
        value
    }};
}
pub(crate) use sized;

type Destroy<T> = unsafe extern "C" fn(*mut T) -> sys::mori_status;

/// Owns an object of the library.
#[derive(Debug)]
pub(crate) struct Handle<T> {
    raw: *mut T,
    destroy: Destroy<T>,
}

// SAFETY: No object belongs to a thread.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: A function is thread-safe, or refuses a call while another is under way.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// # Safety
    ///
    /// If `create` succeeds, it has written null or a new object that `destroy` releases.
    pub unsafe fn new(
        destroy: Destroy<T>,
        create: impl FnOnce(*mut *mut T) -> sys::mori_status,
    ) -> Result<Self> {
        let mut raw = ptr::null_mut();
        check(create(&mut raw))?;
        Ok(Self { raw, destroy })
    }

    pub fn raw(&self) -> *mut T {
        self.raw
    }

    /// Gives the object up without destroying it, after another function has released it.
    pub fn disown(self) {
        let _ = ManuallyDrop::new(self);
    }
}

impl<T> Drop for Handle<T> {
    fn drop(&mut self) {
        // SAFETY: The object is ours, and a call that used it would have borrowed `self`.
        unsafe { (self.destroy)(self.raw) };
    }
}

/// Carries a panic from a callback around the library's frames, which it must not unwind.
#[derive(Default)]
pub(crate) struct Panic(Cell<Option<Box<dyn Any + Send>>>);

impl Panic {
    /// Runs `body`, and gives `None` if that panics. After a panic, later calls do not run their
    /// `body`.
    pub fn catch<T>(&self, body: impl FnOnce() -> T) -> Option<T> {
        let outcome = match self.0.take() {
            Some(payload) => Err(payload),
            None => panic::catch_unwind(AssertUnwindSafe(body)),
        };
        outcome.map_err(|payload| self.0.set(Some(payload))).ok()
    }

    pub fn resume(&self) {
        if let Some(payload) = self.0.take() {
            panic::resume_unwind(payload);
        }
    }
}

/// The result that `call` writes.
pub(crate) fn get<T: Default>(call: impl FnOnce(*mut T) -> sys::mori_status) -> Result<T> {
    let mut result = T::default();
    check(call(&mut result))?;
    Ok(result)
}

pub(crate) fn int<T: TryFrom<usize>>(name: &str, value: usize) -> Result<T> {
    T::try_from(value).map_err(|_| Error::invalid(format!("{name} is {value}, which is too large")))
}

pub(crate) fn bytes_of<T>(len: usize) -> Result<i64> {
    let bytes = len.checked_mul(size_of::<T>()).and_then(|bytes| bytes.try_into().ok());
    bytes.ok_or_else(|| Error::invalid(format!("{len} elements are too many")))
}

/// Converts a positive timeout. It rounds up, since zero stands for the default.
pub(crate) fn milliseconds(timeout: Duration) -> Result<i64> {
    if timeout.is_zero() {
        return Err(Error::invalid("the timeout is zero, but must be positive"));
    }
    Ok(timeout.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(i64::MAX))
}

/// Converts the timeout of a single wait, which may be zero.
pub(crate) fn wait_milliseconds(timeout: Duration) -> i64 {
    milliseconds(timeout).unwrap_or(0)
}

/// # Safety
///
/// The library has lent `bytes`, and they stay as they are for `'a`.
pub(crate) unsafe fn lent<'a>(bytes: sys::mori_const_buffer) -> &'a [u8] {
    if bytes.bytes == 0 {
        return &[];
    }
    // SAFETY: The caller guarantees that the bytes stay as they are for `'a`.
    unsafe { std::slice::from_raw_parts(bytes.data.cast(), bytes.bytes as usize) }
}

pub(crate) fn c_string(name: &str, text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::invalid(format!("{name} has a null character")))
}

/// # Safety
///
/// `text` is a C string that lives as long as the process.
pub(crate) unsafe fn static_str(text: *const c_char) -> &'static str {
    // SAFETY: The caller guarantees a C string that lives as long as the process.
    let text = unsafe { CStr::from_ptr(text) };
    text.to_bytes().utf8_chunks().next().map_or("", |chunk| chunk.valid())
}

/// A host slice as an input, only for a call that is complete when it returns.
pub(crate) fn host<T: Plain>(data: &[T]) -> sys::mori_const_buffer {
    sys::mori_const_buffer { data: data.as_ptr().cast(), bytes: size_of_val(data) as i64 }
}

/// A host slice as an output, only for a call that is complete when it returns.
pub(crate) fn host_mut<T: Plain>(data: &mut [T]) -> sys::mori_buffer {
    sys::mori_buffer { bytes: size_of_val(data) as i64, data: data.as_mut_ptr().cast() }
}
