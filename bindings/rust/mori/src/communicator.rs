//! A set of ranks.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::error::{Result, check};
use crate::ffi::{self, Handle};
use crate::stream::not_capturing;
use crate::{Counters, Device, Stream, sys};

/// Ranks that share symmetric memory and one error. The first failure on any rank becomes that
/// error for good, and reaches all ranks.
///
/// Clones are the same rank. The communicator closes when all clones are dropped, along with the
/// objects that were made from it and the work that uses those. Peers take a process that ends
/// before that for dead. A collective call on a communicator is refused while another thread is
/// making one.
#[derive(Clone)]
pub struct Communicator {
    handle: Arc<Handle<sys::mori_comm>>,
    device: Device,
    rank: usize,
    size: usize,
}

/// The ranks that go on after a [shrink](Communicator::shrink).
#[derive(Debug)]
#[non_exhaustive]
pub struct Survivors {
    /// A new communicator among the survivors, in their old order.
    pub communicator: Communicator,
    /// Each survivor's rank in the old communicator.
    pub old_ranks: Vec<usize>,
}

impl Communicator {
    /// This rank's number in the communicator, from zero.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.size
    }

    /// This rank's device.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Gives the communicator's error, and waits for nothing.
    pub fn check(&self) -> Result<()> {
        // SAFETY: The handle is valid.
        check(unsafe { sys::mori_comm_check(self.raw()) })
    }

    /// [Synchronizes](Stream::synchronize) a stream, and then [checks](Self::check) the
    /// communicator. Success means that the stream's results are good.
    pub fn synchronize(&self, stream: &Stream) -> Result<()> {
        not_capturing()?;
        stream.device().must_be(self.device, "the stream")?;
        // SAFETY: The stream is of the communicator's device.
        let result = stream.wait_with(|raw| unsafe { sys::mori_comm_synchronize(self.raw(), raw) });
        // The error does not tell whether the work has ended.
        result.or_else(|error| stream.synchronize().and(Err(error)))
    }

    /// Blocks until every rank's host has called. It waits for no stream. Collective.
    pub fn host_barrier(&self) -> Result<()> {
        not_capturing()?;
        // SAFETY: The handle is valid.
        check(unsafe { sys::mori_comm_host_barrier(self.raw()) })
    }

    /// What this rank has counted for `peer`. The counts may lack calls that are still on a stream.
    pub fn counters(&self, peer: usize) -> Result<Counters> {
        let peer = ffi::int("peer", peer)?;
        // SAFETY: Both pointers are valid.
        Counters::read(|counters| unsafe { sys::mori_comm_counters(self.raw(), peer, counters) })
    }

    /// Fails the communicator on all ranks, which ends their waits.
    pub fn abort(&self) -> Result<()> {
        // SAFETY: The handle is valid.
        check(unsafe { sys::mori_comm_abort(self.raw()) })
    }

    /// Sets how long any one wait for a peer lasts, also in running kernels and in graphs.
    pub fn set_timeout(&self, timeout: Duration) -> Result<()> {
        let timeout = ffi::milliseconds(timeout)?;
        // SAFETY: The handle is valid.
        check(unsafe { sys::mori_comm_set_timeout(self.raw(), timeout) })
    }

    /// Splits the communicator. Ranks with the same `color` get a communicator among them, ordered
    /// by `key` and then by rank. A rank with no color gets `None`. Collective.
    pub fn split(&self, color: Option<usize>, key: i32) -> Result<Option<Self>> {
        not_capturing()?;
        let color = color.map_or(Ok(-1), |color| ffi::int("color", color))?;
        // SAFETY: Both pointers are valid.
        let part = unsafe {
            Handle::new(sys::mori_comm_destroy, |part| {
                sys::mori_comm_split(self.raw(), color, key, part)
            })
        }?;
        (!part.raw().is_null()).then(|| Self::new(part)).transpose()
    }

    /// After a failure, makes a communicator of the ranks that call this. A communicator can be
    /// shrunk only once, but the call can be repeated after a lack of memory or descriptors, which
    /// all of the calling ranks are told of.
    pub fn shrink(&self) -> Result<Survivors> {
        let mut old = vec![0; self.size];
        // SAFETY: The array has that length.
        let communicator = unsafe {
            Self::create(|smaller| {
                sys::mori_comm_shrink(self.raw(), old.as_mut_ptr(), old.len() as i64, smaller)
            })
        }?;
        let old_ranks = old[..communicator.size].iter().map(|&rank| rank as usize).collect();
        Ok(Survivors { communicator, old_ranks })
    }

    /// # Safety
    ///
    /// If `create` succeeds, it has written a new communicator.
    pub(crate) unsafe fn create(
        create: impl FnOnce(*mut *mut sys::mori_comm) -> sys::mori_status,
    ) -> Result<Self> {
        not_capturing()?;
        // SAFETY: The caller guarantees that `create` writes a new communicator.
        Self::new(unsafe { Handle::new(sys::mori_comm_destroy, create) }?)
    }

    fn new(handle: Handle<sys::mori_comm>) -> Result<Self> {
        let raw = handle.raw();
        // SAFETY: All pointers are valid.
        unsafe {
            Ok(Self {
                device: Device::from_raw(ffi::get(|device| sys::mori_comm_device(raw, device))?)?,
                rank: ffi::get(|rank| sys::mori_comm_rank(raw, rank))? as usize,
                size: ffi::get(|size| sys::mori_comm_size(raw, size))? as usize,
                handle: Arc::new(handle),
            })
        }
    }

    pub(crate) fn raw(&self) -> *mut sys::mori_comm {
        self.handle.raw()
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Communicator");
        fields.field("rank", &self.rank).field("size", &self.size).field("device", &self.device);
        fields.finish()
    }
}
