//! The integers that are read and changed whole, and what can be done with them.

use std::ffi::c_int;

use crate::{Plain, Result, ffi, sys};

mod sealed {
    pub trait Sealed {
        const TYPE: std::ffi::c_int;
        fn widen(self) -> u64;
        fn narrow(value: u64) -> Self;
    }
}

/// An integer of 32 or 64 bits, on which there are atomics and waits.
pub trait Word: Plain + sealed::Sealed {}

macro_rules! words {
    ($($type:ty = $raw:ident),*) => {$(
        impl Word for $type {}
        impl sealed::Sealed for $type {
            const TYPE: c_int = sys::$raw;
            fn widen(self) -> u64 {
                self as u64
            }
            fn narrow(value: u64) -> Self {
                value as Self
            }
        }
    )*};
}
words!(
    i32 = MORI_WORD_INT32,
    u32 = MORI_WORD_UINT32,
    i64 = MORI_WORD_INT64,
    u64 = MORI_WORD_UINT64
);

/// What an atomic does with a word and a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum AtomicOp {
    /// Adds the value to the word, and wraps around.
    Add = sys::MORI_ATOMIC_ADD,
    /// Sets the word to its bitwise and with the value.
    And = sys::MORI_ATOMIC_AND,
    /// Sets the word to its bitwise or with the value.
    Or = sys::MORI_ATOMIC_OR,
    /// Sets the word to its bitwise exclusive or with the value.
    Xor = sys::MORI_ATOMIC_XOR,
    /// Replaces the word with the value.
    Swap = sys::MORI_ATOMIC_SWAP,
}

/// How a word, on the left, compares with a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum Compare {
    /// `word == value`
    Eq = sys::MORI_COMPARE_EQ,
    /// `word != value`
    Ne = sys::MORI_COMPARE_NE,
    /// `word > value`
    Gt = sys::MORI_COMPARE_GT,
    /// `word >= value`
    Ge = sys::MORI_COMPARE_GE,
    /// `word < value`
    Lt = sys::MORI_COMPARE_LT,
    /// `word <= value`
    Le = sys::MORI_COMPARE_LE,
}

/// The `from` argument of a wait, which is the rank that a timeout blames.
pub(super) fn blamed_rank(from: Option<usize>) -> Result<i32> {
    from.map_or(Ok(sys::MORI_ANY_RANK), |from| ffi::int("from", from))
}
