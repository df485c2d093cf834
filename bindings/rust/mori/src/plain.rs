//! The types that buffers hold.

use std::fmt;

use crate::{Bf16, F8E4M3Fn, F8E4M3Fnuz, F8E5M2, F16};

mod sealed {
    pub trait Sealed {}
}

/// A number for which every bit pattern is a value, so that any bytes can be copied into it.
pub trait Plain: sealed::Sealed + Copy + Default + fmt::Debug + Send + Sync + 'static {}

macro_rules! plain {
    ($($type:ty),*) => {$(
        impl sealed::Sealed for $type {}
        impl Plain for $type {}
    )*};
}
plain!(i8, u8, i16, u16, i32, u32, i64, u64, f32, f64, F16, Bf16, F8E4M3Fn, F8E4M3Fnuz, F8E5M2);
