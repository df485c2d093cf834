//! The element types that the library knows, and their names.

use std::fmt;
use std::str::FromStr;

use crate::{Bf16, Error, F8E4M3Fn, F8E4M3Fnuz, F8E5M2, F16, Plain, Result, ffi, sys};

/// A type that has a [`DType`], as reductions and a MoE combine need. Calls that only move
/// elements take any [`Plain`] type.
pub trait Element: Plain {
    /// The type as a value.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($variant:ident = $raw:ident for $type:ident,)*) => {
        /// An [`Element`] type as a value. It displays as NumPy and PyTorch name it, and parses
        /// from a name such as `"bfloat16"` or `"BF16"`.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {$(
            #[doc = concat!("[`", stringify!($type), "`]")]
            $variant,
        )*}

        impl DType {
            /// The bytes of one element.
            pub const fn size(self) -> usize {
                match self {$(Self::$variant => size_of::<$type>(),)*}
            }

            pub(crate) fn raw(self) -> sys::mori_dtype {
                match self {$(Self::$variant => sys::$raw,)*}
            }

            pub(crate) fn from_raw(raw: sys::mori_dtype) -> Result<Self> {
                match raw {
                    $(sys::$raw => Ok(Self::$variant),)*
                    _ => Err(Error::invalid(format!("dtype {raw} is newer than this crate"))),
                }
            }
        }

        $(impl Element for $type {
            const DTYPE: DType = DType::$variant;
        })*
    };
}
elements! {
    F64 = MORI_FLOAT64 for f64,
    F32 = MORI_FLOAT32 for f32,
    F16 = MORI_FLOAT16 for F16,
    Bf16 = MORI_BFLOAT16 for Bf16,
    F8E4M3Fn = MORI_FLOAT8_E4M3FN for F8E4M3Fn,
    F8E4M3Fnuz = MORI_FLOAT8_E4M3FNUZ for F8E4M3Fnuz,
    F8E5M2 = MORI_FLOAT8_E5M2 for F8E5M2,
    I32 = MORI_INT32 for i32,
    I64 = MORI_INT64 for i64,
    U8 = MORI_UINT8 for u8,
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let name = ffi::c_string("the name", name)?;
        // SAFETY: Both pointers are valid for the call.
        Self::from_raw(ffi::get(|dtype| unsafe { sys::mori_dtype_parse(name.as_ptr(), dtype) })?)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: The pointer is valid for the call.
        let name = ffi::get(|name| unsafe { sys::mori_dtype_name(self.raw(), name) });
        // SAFETY: The name is a constant of the library.
        f.pad(unsafe { ffi::static_str(name.map_err(|_| fmt::Error)?) })
    }
}
