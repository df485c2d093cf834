//! Memory that a NIC can reach: this process's, and a peer's.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::RangeBounds;
use std::sync::Arc;
use std::{fmt, iter, ptr, slice};

use super::Context;
use super::pending::Held;
use crate::access;
use crate::claims::{Follows, Holder, Resource};
use crate::error::check;
use crate::ffi::{self, Handle};
use crate::in_flight::InFlight;
use crate::stream::not_capturing;
use crate::{Buffer, Plain, Result, View, sys};

/// Who can reach a [`Region`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum Access {
    /// Peers can read the region, write it and do atomics on it.
    #[default]
    ReadWrite = sys::MORI_RDMA_ACCESS_READ_WRITE,
    /// No request of either side writes the region.
    ReadOnly = sys::MORI_RDMA_ACCESS_READ_ONLY,
    /// Only this side's requests reach the region.
    Local = sys::MORI_RDMA_ACCESS_LOCAL,
}

/// A [`Buffer`] that is registered with a NIC. The memory is kept until it is deregistered. That
/// happens once the region has been dropped, and its requests have completed or their endpoints
/// have been dropped.
///
/// This side's [requests](super::Request) keep other calls from their bytes. A peer's requests are
/// not known here, and a copy that races with one gets a mix of old and new bytes.
pub struct Region {
    registration: Arc<Registration>,
    bytes: View<u8>,
}

#[derive(Debug)]
struct Registration {
    raw: *mut sys::mori_rdma_region,
    kept: ManuallyDrop<(Arc<Resource>, Holder)>,
}

// SAFETY: Every function of a region is thread-safe.
unsafe impl Send for Registration {}
// SAFETY: Every function of a region is thread-safe.
unsafe impl Sync for Registration {}

impl Region {
    /// Registers a buffer, or a slice of one. If the NIC cannot reach a GPU's memory, it fails as
    /// [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn register<T: Plain>(
        context: &Context,
        buffer: &Buffer<T>,
        access: Access,
    ) -> Result<Self> {
        not_capturing()?;
        let span = &buffer.span;
        let nic = Holder::new("must not be in an RDMA region, where a NIC could change it");
        span.used("the buffer", access::Access::PeerWrite).claim(&nic)?;
        let (context, device) = (context.0.raw(), span.device.raw());
        // SAFETY: The region keeps the memory until it is deregistered.
        let raw = ffi::get(|to| unsafe {
            sys::mori_rdma_region_register(context, device, span.output(), access as i32, to)
        })?;
        let kept = ManuallyDrop::new((span.resource.clone(), nic));
        let registration = Arc::new(Registration { raw, kept });
        Ok(Self { registration, bytes: View::new(span.clone()) })
    }

    /// The size of the region in bytes.
    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    /// The descriptor to give to a peer's [`RemoteRegion::parse`]. It lets any connected peer reach
    /// the region, so it is a secret.
    pub fn descriptor(&self) -> &[u8] {
        // SAFETY: Both pointers are valid, and the bytes live as long as the region.
        unsafe {
            let lent = ffi::get(|to| sys::mori_rdma_region_descriptor(self.registration.raw, to));
            let lent = lent.expect("a valid region");
            slice::from_raw_parts(lent.data.cast(), lent.bytes as usize)
        }
    }

    /// A range of the region's bytes, for a request.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    #[track_caller]
    pub fn part(&self, range: impl RangeBounds<usize>) -> Part<'_> {
        let range = self.bytes.bounds(range);
        Part { region: Some(self), offset: range.start, bytes: range.len() }
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: The region is ours, and a call that used it would have shared `self`.
        if check(unsafe { sys::mori_rdma_region_deregister(self.raw) }).is_ok() {
            // SAFETY: `kept` is not used again. After a failure the memory leaks, as the NIC may
            // reach it.
            unsafe { ManuallyDrop::drop(&mut self.kept) };
        }
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Region").field(&self.bytes).finish()
    }
}

/// Bytes of a [`Region`]. The default part has no bytes and needs no region, which is enough to
/// receive a write with immediate.
#[derive(Clone, Copy, Debug, Default)]
pub struct Part<'a> {
    region: Option<&'a Region>,
    offset: usize,
    bytes: usize,
}

impl Part<'_> {
    pub(super) fn word(self) -> Self {
        Self { bytes: size_of::<u64>(), ..self }
    }

    /// Keeps the part's bytes registered, and other calls from them, until the result is dropped.
    pub(super) fn claim(self, access: access::Access) -> Result<Option<Held>> {
        let Some(Region { bytes, registration }) = self.region else { return Ok(None) };
        let (claim, start) = (Arc::new(()), bytes.span.data.addr() + self.offset);
        let ranges = iter::once(start..start + self.bytes).collect();
        let operation = InFlight { ranges, access, work: Arc::new(Arc::downgrade(&claim)) };
        bytes.span.resource.admit(operation, Follows::Nothing)?;
        Ok(Some(Box::new((claim, registration.clone()))))
    }

    pub(super) fn request(self) -> sys::mori_rdma_request {
        sys::mori_rdma_request {
            local: self.region.map_or(ptr::null_mut(), |region| region.registration.raw),
            local_offset: self.offset as i64,
            bytes: self.bytes as i64,
            ..Default::default()
        }
    }
}

/// A peer's region.
#[derive(Debug)]
pub struct RemoteRegion(Handle<sys::mori_rdma_remote>);

impl RemoteRegion {
    /// Reads what the peer's [`Region::descriptor`] has given.
    pub fn parse(descriptor: &[u8]) -> Result<Self> {
        // SAFETY: Both pointers are valid for the call.
        let handle = unsafe {
            Handle::new(sys::mori_rdma_remote_destroy, |to| {
                sys::mori_rdma_remote_parse(ffi::host(descriptor), to)
            })
        };
        handle.map(Self)
    }

    /// The size of the peer's region in bytes.
    pub fn bytes(&self) -> usize {
        // SAFETY: Both pointers are valid.
        let bytes = ffi::get(|bytes| unsafe { sys::mori_rdma_remote_bytes(self.0.raw(), bytes) });
        bytes.expect("a valid region") as usize
    }

    /// The place `offset` bytes into the region. A request that leaves the region is refused when
    /// it is posted.
    pub fn at(&self, offset: usize) -> RemotePlace<'_> {
        let offset = offset.try_into().unwrap_or(i64::MAX);
        RemotePlace { raw: self.0.raw(), offset, region: PhantomData }
    }
}

/// A place in a [`RemoteRegion`].
#[derive(Clone, Copy, Debug)]
pub struct RemotePlace<'a> {
    pub(super) raw: *mut sys::mori_rdma_remote,
    pub(super) offset: i64,
    region: PhantomData<&'a RemoteRegion>,
}

// SAFETY: The pointer stands for a shared reference to the region.
unsafe impl Send for RemotePlace<'_> {}
// SAFETY: The pointer stands for a shared reference to the region.
unsafe impl Sync for RemotePlace<'_> {}
