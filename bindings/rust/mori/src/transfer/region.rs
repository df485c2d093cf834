//! Memory that transfers move bytes between: an agent's own, and its peers'.

use std::mem;
use std::sync::Arc;

use super::Agent;
use super::wait::Pending;
use crate::access;
use crate::claims::{Holder, Resource};
use crate::error::check;
use crate::ffi::{self, Handle, sized};
use crate::span::Span;
use crate::stream::not_capturing;
use crate::{Buffer, Device, Plain, Result, sys};

/// What transfers can do with a region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum Access {
    /// Transfers can read and write the region.
    #[default]
    ReadWrite = 0,
    /// No peer writes the region, and no read by its own agent does.
    ReadOnly = sys::MORI_REGION_READ_ONLY,
}

/// An agent's memory. Dropping a region waits for its agent's transfers on it, and then
/// [deregisters](Self::deregister) it. The region keeps the memory until then. A [queue's
/// endpoint](crate::queue::Endpoint::on_regions) on the region delays both steps until the endpoint
/// is dropped too.
///
/// This agent's own [transfers](super::Transfer) keep other calls from their pieces. A peer's
/// transfers are not known here, so wait for their notification: an earlier copy gets a mix of old
/// and new bytes.
#[derive(Debug)]
pub struct Region(pub(crate) Arc<Registration>);

/// A region's state, which a queue's endpoint shares with the `Region`.
#[derive(Debug)]
pub(crate) struct Registration {
    handle: Arc<Handle<sys::mori_region>>,
    buffer: Buffer<u8>,
    peers: Holder,
    pub(super) pending: Arc<Pending>,
}

fn share(span: &Span) -> Result<Holder> {
    let peers = Holder::new("must not be in an agent's region, where a peer could change it");
    span.used("the buffer", access::Access::PeerWrite).claim(&peers)?;
    Ok(peers)
}

impl Agent {
    /// Lets transfers reach a buffer, or a slice of one.
    pub fn register<T: Plain>(&self, buffer: &Buffer<T>, access: Access) -> Result<Region> {
        not_capturing()?;
        let span = &buffer.span;
        let peers = share(span)?;
        let (agent, device) = (self.0.raw(), span.device.raw());
        // SAFETY: The region keeps the memory until it is deregistered.
        let handle = unsafe {
            Handle::new(sys::mori_region_destroy, |to| {
                sys::mori_region_register(agent, device, span.output(), access as u64, to)
            })
        }?;
        Ok(Region::new(Arc::new(handle), span.clone(), peers))
    }

    /// Allocates a region of zeroed memory, which [`Region::buffer`] gives. On the host, this is
    /// the memory that peers of this node copy fastest.
    pub fn allocate(&self, device: Device, bytes: usize, access: Access) -> Result<Region> {
        not_capturing()?;
        let bytes = ffi::int("bytes", bytes)?;
        // SAFETY: All pointers are valid.
        let handle = Arc::new(unsafe {
            Handle::new(sys::mori_region_destroy, |to| {
                sys::mori_region_allocate(self.0.raw(), device.raw(), bytes, access as u64, to)
            })
        }?);
        // SAFETY: Both pointers are valid.
        let memory = ffi::get(|to| unsafe { sys::mori_region_buffer(handle.raw(), to) })?;
        let span = Span::new(Resource::new(handle.clone()), device, memory);
        let peers = share(&span)?;
        Ok(Region::new(handle, span, peers))
    }

    /// Reads a peer's [`Region::descriptor`], and connects to that peer unless it is connected.
    pub fn attach(&self, descriptor: &[u8]) -> Result<RemoteRegion> {
        // SAFETY: All pointers are valid for the call.
        let handle = unsafe {
            Handle::new(sys::mori_remote_region_destroy, |to| {
                sys::mori_agent_attach(self.0.raw(), ffi::host(descriptor), to)
            })
        };
        handle.map(RemoteRegion)
    }
}

impl Region {
    fn new(handle: Arc<Handle<sys::mori_region>>, span: Span, peers: Holder) -> Self {
        let buffer = Buffer::new(span);
        Self(Arc::new(Registration { handle, buffer, peers, pending: Arc::default() }))
    }

    /// The region's memory. A clone of the buffer keeps the memory alive, but not registered.
    pub fn buffer(&self) -> &Buffer<u8> {
        &self.0.buffer
    }

    /// Makes a descriptor for a peer's [`Agent::attach`]. It opens this region and no other, and is
    /// a secret.
    pub fn descriptor(&self) -> Vec<u8> {
        // SAFETY: Both pointers are valid, and the bytes are copied before this thread makes more.
        unsafe {
            let lent = ffi::get(|to| sys::mori_region_descriptor(self.raw(), to));
            ffi::lent(lent.expect("a valid region")).to_vec()
        }
    }

    /// Ends all transfers from and to the region. Once the call has succeeded, the memory is not
    /// touched again. The call can time out on a peer of this node that has stopped in a copy, and
    /// can then be tried again.
    pub fn deregister(&self) -> Result<()> {
        self.0.deregister()
    }

    pub(crate) fn raw(&self) -> *mut sys::mori_region {
        self.0.handle.raw()
    }
}

impl Registration {
    fn deregister(&self) -> Result<()> {
        // SAFETY: The pointer is valid.
        check(unsafe { sys::mori_region_deregister(self.handle.raw()) })
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.pending.finish();
        if self.deregister().is_err() {
            // A peer may still reach the memory.
            mem::forget((self.buffer.clone(), self.peers.clone()));
        }
    }
}

/// A peer's memory. It is of no more use once the peer has deregistered it, revoked this agent or
/// been lost.
#[derive(Debug)]
pub struct RemoteRegion(pub(crate) Handle<sys::mori_remote_region>);

impl RemoteRegion {
    /// The name of the agent that has the region.
    pub fn peer(&self) -> &[u8] {
        // SAFETY: The bytes live as long as the region.
        unsafe { ffi::lent(self.info().peer) }
    }

    /// The size of the region in bytes.
    pub fn bytes(&self) -> usize {
        self.info().bytes as usize
    }

    /// What transfers can do with the region.
    pub fn access(&self) -> Access {
        let writable = self.info().flags & sys::MORI_REGION_READ_ONLY as u64 == 0;
        if writable { Access::ReadWrite } else { Access::ReadOnly }
    }

    fn info(&self) -> sys::mori_remote_region_info {
        let mut info = sized!(mori_remote_region_info {});
        // SAFETY: Both pointers are valid.
        check(unsafe { sys::mori_remote_region_get_info(self.0.raw(), &mut info) })
            .expect("a valid region");
        info
    }
}
