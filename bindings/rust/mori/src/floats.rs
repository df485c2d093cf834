//! The 8- and 16-bit floats, which Rust has no types for.

macro_rules! small_float {
    ($(#[$doc:meta])* $name:ident($bits:ty)) => {
        $(#[$doc])*
        ///
        /// The type is for storage: it has no arithmetic, and compares by its bits.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[repr(transparent)]
        pub struct $name($bits);

        impl $name {
            /// The number with this encoding.
            pub const fn from_bits(bits: $bits) -> Self {
                Self(bits)
            }

            /// The number's encoding.
            pub const fn to_bits(self) -> $bits {
                self.0
            }
        }
    };
}
small_float! {
    /// IEEE half precision.
    F16(u16)
}
small_float! {
    /// bfloat16: the upper half of an `f32`.
    Bf16(u16)
}
small_float! {
    /// FP8 e4m3 as NVIDIA's GPUs and gfx950 have it.
    F8E4M3Fn(u8)
}
small_float! {
    /// FP8 e4m3 as gfx942 has it.
    F8E4M3Fnuz(u8)
}
small_float! {
    /// FP8 e5m2.
    F8E5M2(u8)
}

impl Bf16 {
    /// Converts an `f32`, rounding to nearest, ties to even.
    pub const fn from_f32(value: f32) -> Self {
        if value.is_nan() {
            return Self(0x7fff);
        }
        let bits = value.to_bits();
        Self(((bits + 0x7fff + ((bits >> 16) & 1)) >> 16) as u16)
    }

    /// Converts to an `f32`, exactly.
    pub const fn to_f32(self) -> f32 {
        f32::from_bits((self.0 as u32) << 16)
    }
}
