//! Memory that kernels' requests can name.

use std::mem::ManuallyDrop;
use std::sync::Arc;

use super::Context;
use crate::access;
use crate::claims::{Holder, Resource};
use crate::error::check;
use crate::rdma::Access;
use crate::stream::not_capturing;
use crate::{Buffer, Plain, Result, ffi, sys};

/// A `mori::QueueAddress`: registered memory, as a request names it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
pub struct Address {
    /// The address of a byte.
    pub address: u64,
    /// The key of the region that the byte is in.
    pub key: u32,
}

impl Address {
    /// The address that is `offset` bytes further on.
    #[must_use]
    pub fn at(self, offset: usize) -> Self {
        Self { address: self.address.wrapping_add(offset as u64), ..self }
    }

    pub(super) fn from_raw(raw: sys::mori_queue_address) -> Self {
        Self { address: raw.address, key: raw.key }
    }
}

/// A registered [`Buffer`], whose memory the region keeps. Once the region is dropped, no request
/// of either side reaches that memory.
#[derive(Debug)]
pub struct Region {
    raw: *mut sys::mori_queue_region,
    kept: ManuallyDrop<(Arc<Resource>, Holder)>,
}

// SAFETY: Every function of a region is thread-safe.
unsafe impl Send for Region {}
// SAFETY: Every function of a region is thread-safe.
unsafe impl Sync for Region {}

impl Region {
    /// Registers a buffer, or a slice of one. If the NIC cannot reach the buffer with one key, the
    /// call fails as [`Unsupported`](crate::ErrorKind::Unsupported).
    pub fn register<T: Plain>(
        context: &Context,
        buffer: &Buffer<T>,
        access: Access,
    ) -> Result<Self> {
        not_capturing()?;
        let span = &buffer.span;
        let peers = Holder::new("must not be in a queue's region, where a peer could change it");
        span.used("the buffer", access::Access::PeerWrite).claim(&peers)?;
        let (context, device) = (context.0.raw(), span.device.raw());
        // SAFETY: The region keeps the memory until it is deregistered.
        let raw = ffi::get(|to| unsafe {
            sys::mori_queue_region_register(context, device, span.output(), access as i32, to)
        })?;
        Ok(Self { raw, kept: ManuallyDrop::new((span.resource.clone(), peers)) })
    }

    /// The address of the region's first byte, for this side's requests.
    pub fn local(&self) -> Address {
        self.addresses()[0]
    }

    /// The address of the region's first byte, for a peer's requests. It lets any connected peer
    /// reach the region, so it is a secret.
    pub fn remote(&self) -> Address {
        self.addresses()[1]
    }

    fn addresses(&self) -> [Address; 2] {
        let [mut local, mut remote] = Default::default();
        // SAFETY: All pointers are valid.
        check(unsafe { sys::mori_queue_region_addresses(self.raw, &mut local, &mut remote) })
            .expect("a valid region");
        [local, remote].map(Address::from_raw)
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: The region is ours, and a call that used it would have borrowed `self`.
        if check(unsafe { sys::mori_queue_region_deregister(self.raw) }).is_ok() {
            // SAFETY: `kept` is not used again. After a failure the memory leaks, as the NIC may
            // reach it.
            unsafe { ManuallyDrop::drop(&mut self.kept) };
        }
    }
}
