//! The type of elements that a call only moves, which the ranks compare.

use std::any::TypeId;
use std::ffi::CStr;

use crate::ffi::get;
use crate::{Bf16, DType, Element, F8E4M3Fn, F8E4M3Fnuz, F8E5M2, F16, Plain, Result, sys};

#[derive(Clone, Copy, Debug)]
pub(crate) enum MovedType {
    Element(DType),
    /// A type that has no `DType`, by its name in NumPy. The library counts such a type in bytes.
    Opaque {
        name: &'static CStr,
        size: usize,
    },
}

impl MovedType {
    pub fn of<S: Plain>() -> Self {
        fn element<T: Element>() -> (TypeId, MovedType) {
            (TypeId::of::<T>(), MovedType::Element(T::DTYPE))
        }
        fn opaque<T: Plain>(name: &'static CStr) -> (TypeId, MovedType) {
            (TypeId::of::<T>(), MovedType::Opaque { name, size: size_of::<T>() })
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
            opaque::<i8>(c"int8"),
            opaque::<i16>(c"int16"),
            opaque::<u16>(c"uint16"),
            opaque::<u32>(c"uint32"),
            opaque::<u64>(c"uint64"),
        ];
        types.into_iter().find(|(id, _)| *id == TypeId::of::<S>()).unwrap_or(element::<u8>()).1
    }

    /// How many of the units that the library counts in make one element.
    pub fn units(self) -> usize {
        match self {
            Self::Element(_) => 1,
            Self::Opaque { size, .. } => size,
        }
    }

    pub fn raw(self) -> Result<sys::mori_dtype> {
        match self {
            Self::Element(dtype) => Ok(dtype.raw()),
            Self::Opaque { name, .. } => {
                // SAFETY: The name ends in a zero, and the result has room.
                get(|dtype| unsafe { sys::mori_opaque_dtype(name.as_ptr(), dtype) })
            }
        }
    }
}
