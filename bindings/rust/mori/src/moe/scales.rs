//! The type of a dispatch's scales, which the ranks compare.

use std::any::TypeId;
use std::ffi::CStr;

use crate::ffi::get;
use crate::{Bf16, DType, Element, F8E4M3Fn, F8E4M3Fnuz, F8E5M2, F16, Plain, Result, sys};

#[derive(Clone, Copy, Debug)]
pub(super) enum ScaleType {
    Element(DType),
    /// By its name in NumPy.
    Opaque(&'static CStr),
}

impl ScaleType {
    pub fn of<S: Plain>() -> Self {
        fn element<T: Element>() -> (TypeId, ScaleType) {
            (TypeId::of::<T>(), ScaleType::Element(T::DTYPE))
        }
        let types = [
            element::<f32>(),
            element::<f64>(),
            element::<F16>(),
            element::<Bf16>(),
            element::<F8E4M3Fn>(),
            element::<F8E4M3Fnuz>(),
            element::<F8E5M2>(),
            element::<i32>(),
            element::<i64>(),
            (TypeId::of::<i8>(), Self::Opaque(c"int8")),
            (TypeId::of::<i16>(), Self::Opaque(c"int16")),
            (TypeId::of::<u16>(), Self::Opaque(c"uint16")),
            (TypeId::of::<u32>(), Self::Opaque(c"uint32")),
            (TypeId::of::<u64>(), Self::Opaque(c"uint64")),
        ];
        types.into_iter().find(|(id, _)| *id == TypeId::of::<S>()).unwrap_or(element::<u8>()).1
    }

    pub fn raw(self) -> Result<sys::mori_dtype> {
        match self {
            Self::Element(dtype) => Ok(dtype.raw()),
            Self::Opaque(name) => {
                // SAFETY: The name ends in a zero, and the result has room.
                get(|dtype| unsafe { sys::mori_opaque_dtype(name.as_ptr(), dtype) })
            }
        }
    }
}
