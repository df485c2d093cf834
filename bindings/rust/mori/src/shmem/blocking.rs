//! The calls that are complete when they return, and so can borrow the host's memory.

use std::ffi::c_void;
use std::slice;

use super::words::blamed_rank;
use super::{AtomicOp, Compare, Place, Shmem, Signal, Word};
use crate::claims::Holder;
use crate::error::{Result, check};
use crate::stream::not_capturing;
use crate::{Plain, ffi, sys};

fn block(call: impl FnOnce(*mut c_void) -> sys::mori_status) -> Result<()> {
    not_capturing()?;
    check(call(sys::MORI_BLOCKING))
}

impl Shmem {
    /// Copies `from` to the place `to` on the rank `peer`.
    pub fn put<T: Plain>(&self, to: Place<'_, T>, from: &[T], peer: usize) -> Result<()> {
        let (to, from, peer) = (to.raw(), ffi::host(from), ffi::int("peer", peer)?);
        // SAFETY: The call blocks.
        block(|now| unsafe { sys::mori_shmem_put(self.raw(), to, from, peer, now) })
    }

    /// Fills `to` from the place `from` on the rank `peer`.
    pub fn get<T: Plain>(&self, to: &mut [T], from: Place<'_, T>, peer: usize) -> Result<()> {
        let (to, from, peer) = (ffi::host_mut(to), from.raw(), ffi::int("peer", peer)?);
        // SAFETY: The call blocks, and any bytes are valid in `to`.
        block(|now| unsafe { sys::mori_shmem_get(self.raw(), to, from, peer, now) })
    }

    /// Copies `from` to the place `to` on the rank `peer`, and then applies `signal` on the same
    /// peer.
    pub fn put_signal<T: Plain>(
        &self,
        to: Place<'_, T>,
        from: &[T],
        signal: Signal<'_>,
        peer: usize,
    ) -> Result<()> {
        let (to, from, peer) = (to.raw(), ffi::host(from), ffi::int("peer", peer)?);
        let Signal { word, value, op } = signal;
        // SAFETY: The call blocks.
        block(|now| unsafe {
            sys::mori_shmem_put_signal(self.raw(), to, from, word.raw(), value, op, peer, now)
        })
    }

    /// Writes a peer's word whole.
    pub fn put_value<T: Word>(&self, to: Place<'_, T>, value: T, peer: usize) -> Result<()> {
        let (to, value, peer) = (to.word(), value.widen(), ffi::int("peer", peer)?);
        // SAFETY: The call blocks.
        block(|now| unsafe { sys::mori_shmem_put_value(self.raw(), to, value, peer, now) })
    }

    /// Reads a peer's word whole.
    pub fn get_value<T: Word>(&self, from: Place<'_, T>, peer: usize) -> Result<T> {
        let (from, peer, mut value) = (from.word(), ffi::int("peer", peer)?, 0);
        // SAFETY: The call blocks.
        block(|_| unsafe { sys::mori_shmem_get_value(self.raw(), from, peer, &mut value) })?;
        Ok(T::narrow(value))
    }

    /// Applies `op` with `value` to a peer's word atomically, and gives the word's old value.
    pub fn atomic<T: Word>(
        &self,
        op: AtomicOp,
        word: Place<'_, T>,
        value: T,
        peer: usize,
    ) -> Result<T> {
        let (word, value, peer) = (word.word(), value.widen(), ffi::int("peer", peer)?);
        let mut old = T::default();
        let fetched = ffi::host_mut(slice::from_mut(&mut old));
        // SAFETY: The call blocks.
        block(|now| unsafe {
            sys::mori_shmem_atomic(self.raw(), op as i32, word, value, peer, fetched, now)
        })?;
        Ok(old)
    }

    /// Sets a peer's word to `value` if it holds `expected`, and gives its old value.
    pub fn compare_swap<T: Word>(
        &self,
        word: Place<'_, T>,
        expected: T,
        value: T,
        peer: usize,
    ) -> Result<T> {
        let (word, peer) = (word.word(), ffi::int("peer", peer)?);
        let (expected, value, mut old) = (expected.widen(), value.widen(), T::default());
        let fetched = ffi::host_mut(slice::from_mut(&mut old));
        // SAFETY: The call blocks.
        block(|now| unsafe {
            sys::mori_shmem_compare_swap(self.raw(), word, expected, value, peer, fetched, now)
        })?;
        Ok(old)
    }

    /// Waits until this rank's own word compares with `value` as `compare` says. A timeout blames
    /// the rank `from`.
    pub fn wait_until<T: Word>(
        &self,
        word: Place<'_, T>,
        compare: Compare,
        value: T,
        from: Option<usize>,
    ) -> Result<()> {
        let (word, value, from) = (word.word(), value.widen(), blamed_rank(from)?);
        // SAFETY: The call blocks.
        block(|now| unsafe {
            sys::mori_shmem_wait_until(self.raw(), word, compare as i32, value, from, now)
        })
    }

    /// Tells whether this rank's own word compares with `value` as `compare` says, without waiting.
    pub fn test<T: Word>(&self, word: Place<'_, T>, compare: Compare, value: T) -> Result<bool> {
        let (word, value, mut holds) = (word.word(), value.widen(), 0);
        // SAFETY: The call blocks.
        block(|_| unsafe {
            sys::mori_shmem_test(self.raw(), word, compare as i32, value, &mut holds)
        })?;
        Ok(holds != 0)
    }

    /// Orders puts and atomics: at each peer, those of your kernels that have ended arrive before
    /// later ones.
    pub fn fence(&self) -> Result<()> {
        // SAFETY: The handle is valid.
        block(|now| unsafe { sys::mori_shmem_fence(self.raw(), now) })
    }

    /// Completes the puts and atomics of your kernels that have ended.
    pub fn quiet(&self) -> Result<()> {
        // SAFETY: The handle is valid.
        block(|now| unsafe { sys::mori_shmem_quiet(self.raw(), now) })
    }

    /// Does a [`quiet`](Self::quiet), and waits until every rank has done its own. Collective. A
    /// `Shmem` has one barrier at a time.
    pub fn barrier(&self) -> Result<()> {
        let call = Holder::new("is in use on another thread");
        self.barrier_use().claim(&call)?;
        // SAFETY: The handle is valid.
        block(|now| unsafe { sys::mori_shmem_barrier(self.raw(), now) })
    }
}
