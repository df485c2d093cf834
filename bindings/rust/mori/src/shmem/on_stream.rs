//! The calls that are queued, and so take only memory that a stream can keep.

use super::words::blamed_rank;
use super::{AtomicOp, Compare, Place, Shmem, Signal, Word};
use crate::access::Access;
use crate::steps::Step;
use crate::work::Work;
use crate::{Buffer, Error, Plain, Result, Stream, View, ffi, sys};

/// SHMEM calls on a stream, from [`Shmem::on`]. Each is complete at its peer before the stream's
/// next work starts, and can be captured.
#[derive(Clone, Copy, Debug)]
pub struct OnStream<'a> {
    shmem: &'a Shmem,
    stream: &'a Stream,
}

impl Shmem {
    /// Gives the SHMEM calls that are queued on `stream`.
    pub fn on<'a>(&'a self, stream: &'a Stream) -> OnStream<'a> {
        OnStream { shmem: self, stream }
    }
}

impl OnStream<'_> {
    /// Copies `from` to the place `to` on the rank `peer`.
    pub fn put<T: Plain>(&self, to: Place<'_, T>, from: &View<T>, peer: usize) -> Result<()> {
        let mut work = self.work([to.keep()]);
        let (from, peer) = (work.reads("from", &from.span)?, ffi::int("peer", peer)?);
        // SAFETY: The stream keeps both sides.
        work.enqueue(self.stream, |stream| unsafe {
            sys::mori_shmem_put(self.shmem.raw(), to.raw(), from, peer, stream)
        })
    }

    /// Fills `to` from the place `from` on the rank `peer`.
    pub fn get<T: Plain>(&self, to: &Buffer<T>, from: Place<'_, T>, peer: usize) -> Result<()> {
        let mut work = self.work([from.keep()]);
        let (to, peer) = (work.writes("to", &to.span)?, ffi::int("peer", peer)?);
        // SAFETY: The stream keeps both sides.
        work.enqueue(self.stream, |stream| unsafe {
            sys::mori_shmem_get(self.shmem.raw(), to, from.raw(), peer, stream)
        })
    }

    /// Copies `from` to the place `to` on the rank `peer`, and then applies `signal` on the same
    /// peer.
    pub fn put_signal<T: Plain>(
        &self,
        to: Place<'_, T>,
        from: &View<T>,
        signal: Signal<'_>,
        peer: usize,
    ) -> Result<()> {
        let Signal { word, value, op } = signal;
        let mut work = self.work([to.keep(), word.keep()]);
        let (from, peer) = (work.reads("from", &from.span)?, ffi::int("peer", peer)?);
        let (shmem, to, word) = (self.shmem.raw(), to.raw(), word.raw());
        // SAFETY: The stream keeps both sides and the word.
        work.enqueue(self.stream, |stream| unsafe {
            sys::mori_shmem_put_signal(shmem, to, from, word, value, op, peer, stream)
        })
    }

    /// Writes a peer's word whole.
    pub fn put_value<T: Word>(&self, to: Place<'_, T>, value: T, peer: usize) -> Result<()> {
        let peer = ffi::int("peer", peer)?;
        // SAFETY: The stream keeps the word.
        self.work([to.keep()]).enqueue(self.stream, |stream| unsafe {
            sys::mori_shmem_put_value(self.shmem.raw(), to.word(), value.widen(), peer, stream)
        })
    }

    /// Applies `op` with `value` to a peer's word atomically. `fetched`, of one element, gets the
    /// word's old value.
    pub fn atomic<T: Word>(
        &self,
        op: AtomicOp,
        word: Place<'_, T>,
        value: T,
        peer: usize,
        fetched: Option<&Buffer<T>>,
    ) -> Result<()> {
        let mut work = self.work([word.keep()]);
        let (fetched, peer) = (fetch(&mut work, fetched)?, ffi::int("peer", peer)?);
        let (shmem, word) = (self.shmem.raw(), word.word());
        // SAFETY: The stream keeps the word and the buffer.
        work.enqueue(self.stream, |stream| unsafe {
            sys::mori_shmem_atomic(shmem, op as i32, word, value.widen(), peer, fetched, stream)
        })
    }

    /// Sets a peer's word to `value` if it holds `expected`. `fetched`, of one element, gets the
    /// word's old value.
    pub fn compare_swap<T: Word>(
        &self,
        word: Place<'_, T>,
        expected: T,
        value: T,
        peer: usize,
        fetched: Option<&Buffer<T>>,
    ) -> Result<()> {
        let mut work = self.work([word.keep()]);
        let (fetched, peer) = (fetch(&mut work, fetched)?, ffi::int("peer", peer)?);
        let (shmem, word) = (self.shmem.raw(), word.word());
        let (expected, value) = (expected.widen(), value.widen());
        // SAFETY: The stream keeps the word and the buffer.
        work.enqueue(self.stream, |stream| unsafe {
            sys::mori_shmem_compare_swap(shmem, word, expected, value, peer, fetched, stream)
        })
    }

    /// Holds the stream until this rank's own word compares with `value` as `compare` says. A
    /// timeout blames the rank `from`.
    pub fn wait_until<T: Word>(
        &self,
        word: Place<'_, T>,
        compare: Compare,
        value: T,
        from: Option<usize>,
    ) -> Result<()> {
        let (shmem, value, from) = (self.shmem.raw(), value.widen(), blamed_rank(from)?);
        // SAFETY: The stream keeps the word.
        self.work([word.keep()]).enqueue(self.stream, |stream| unsafe {
            sys::mori_shmem_wait_until(shmem, word.word(), compare as i32, value, from, stream)
        })
    }

    /// Orders puts and atomics: at each peer, those of the stream's earlier kernels arrive before
    /// later ones.
    pub fn fence(&self) -> Result<()> {
        let shmem = self.shmem.raw();
        // SAFETY: The stream keeps the object.
        self.work([]).enqueue(self.stream, |stream| unsafe { sys::mori_shmem_fence(shmem, stream) })
    }

    /// Completes the puts and atomics of the stream's earlier kernels.
    pub fn quiet(&self) -> Result<()> {
        let shmem = self.shmem.raw();
        // SAFETY: The stream keeps the object.
        self.work([]).enqueue(self.stream, |stream| unsafe { sys::mori_shmem_quiet(shmem, stream) })
    }

    /// Does a [`quiet`](Self::quiet), and waits until every rank has done its own. Collective. The
    /// barriers of one [`Shmem`] go on one stream, until that stream is synchronized.
    pub fn barrier(&self) -> Result<()> {
        let work = self.work([Step::Use(self.shmem.barrier_use())]);
        // SAFETY: The stream keeps the object.
        work.enqueue(self.stream, |stream| unsafe {
            sys::mori_shmem_barrier(self.shmem.raw(), stream)
        })
    }

    fn work<const N: usize>(&self, steps: [Step; N]) -> Work {
        let mut work = Work::on(self.shmem.comm.device());
        work.add(Step::Use(self.shmem.resource.whole("the Shmem object", Access::PeerWrite)));
        steps.into_iter().for_each(|step| work.add(step));
        work
    }
}

fn fetch<T: Word>(work: &mut Work, fetched: Option<&Buffer<T>>) -> Result<sys::mori_buffer> {
    match fetched {
        None => Ok(sys::mori_buffer::default()),
        Some(fetched) if fetched.len() == 1 => work.writes("fetched", &fetched.span),
        Some(fetched) => {
            Err(Error::invalid(format!("fetched has {} elements, but must have 1", fetched.len())))
        }
    }
}
