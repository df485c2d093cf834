//! The signal that follows a put.

use super::Place;
use crate::sys;

/// A change to a word, which tells a peer that a put has arrived.
#[derive(Clone, Copy, Debug)]
pub struct Signal<'a> {
    pub(super) word: Place<'a, u64>,
    pub(super) value: u64,
    pub(super) op: sys::mori_signal_op,
}

impl<'a> Signal<'a> {
    /// Sets the word to `value`.
    pub fn set(word: Place<'a, u64>, value: u64) -> Self {
        Self { word, value, op: sys::MORI_SIGNAL_SET }
    }

    /// Adds `value` to the word, atomically.
    pub fn add(word: Place<'a, u64>, value: u64) -> Self {
        Self { word, value, op: sys::MORI_SIGNAL_ADD }
    }
}
