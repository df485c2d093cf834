//! Addresses that mean the same on every rank.

use std::marker::PhantomData;
use std::sync::Arc;

use super::Word;
use crate::access::Access;
use crate::claims::Resource;
use crate::error::{Result, check};
use crate::ffi::{self, Handle};
use crate::steps::Step;
use crate::{Plain, sys};

/// The same element of symmetric memory on every rank, from
/// [`Symmetric::at`](crate::Symmetric::at). A call checks its bounds, and a word's alignment.
#[derive(Clone, Copy, Debug)]
pub struct Place<'a, T> {
    resource: &'a Arc<Resource>,
    memory: &'a Handle<sys::mori_symmetric>,
    offset: usize,
    element: PhantomData<T>,
}

/// A `mori::SymmetricPtr<T>`, to pass by value to a kernel of yours. It keeps nothing alive.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct SymmetricPtr<T>([u64; sys::MORI_SYMMETRIC_PTR_BYTES as usize / 8], PhantomData<T>);

impl<'a, T: Plain> Place<'a, T> {
    pub(crate) fn new(
        resource: &'a Arc<Resource>,
        memory: &'a Handle<sys::mori_symmetric>,
        offset: usize,
    ) -> Self {
        Self { resource, memory, offset, element: PhantomData }
    }

    /// The same address with another type, such as a signal beside its data.
    pub fn cast<U: Plain>(self) -> Place<'a, U> {
        Place::new(self.resource, self.memory, self.offset)
    }

    /// The pointer by which your kernels reach this place, if they are compiled with the headers of
    /// this crate's version. The kernels must have ended before the memory is freed or dropped.
    pub fn pointer(self) -> Result<SymmetricPtr<T>> {
        let mut pointer = SymmetricPtr([0; _], PhantomData);
        let (version, to) = (sys::MORI_LAYOUT_VERSION as u32, ffi::host_mut(&mut pointer.0));
        // SAFETY: Both pointers are valid.
        check(unsafe { sys::mori_symmetric_get_pointer(self.raw(), version, to) })?;
        Ok(pointer)
    }

    pub(super) fn raw(self) -> sys::mori_place {
        sys::mori_place { memory: self.memory.raw(), offset: self.offset as i64 }
    }

    /// Keeps every rank's part mapped.
    pub(super) fn keep(self) -> Step {
        Step::Use(self.resource.whole("the symmetric memory", Access::PeerWrite))
    }
}

impl<T: Word> Place<'_, T> {
    pub(super) fn word(self) -> sys::mori_word {
        sys::mori_word { place: self.raw(), type_: T::TYPE, reserved: 0 }
    }
}
