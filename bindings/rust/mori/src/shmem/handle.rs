//! The SHMEM handle, and the context that kernels take.

use std::sync::Arc;

use crate::access::Access;
use crate::claims::{Resource, Use};
use crate::error::{Result, check};
use crate::ffi::{self, Handle};
use crate::stream::not_capturing;
use crate::{Communicator, sys};

/// Access to the peers' symmetric memory, which any threads and streams can use at once.
///
/// The methods of `Shmem` itself wait for no stream, and are complete when they return.
/// [`on`](Self::on) gives the calls that are queued on a stream.
#[derive(Debug)]
pub struct Shmem {
    handle: Arc<Handle<sys::mori_shmem>>,
    /// Any queued call keeps this resource alive, and a barrier claims it.
    pub(super) resource: Arc<Resource>,
    pub(super) comm: Communicator,
}

/// A `mori::ShmemContext`, to pass by value to a kernel of yours. It keeps nothing alive.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Context([u64; sys::MORI_SHMEM_CONTEXT_BYTES as usize / 8]);

impl Shmem {
    /// Creates a handle for SHMEM calls among the ranks of `comm`. Collective.
    pub fn new(comm: &Communicator) -> Result<Self> {
        not_capturing()?;
        // SAFETY: Both pointers are valid.
        let handle = Arc::new(unsafe {
            Handle::new(sys::mori_shmem_destroy, |shmem| sys::mori_shmem_create(comm.raw(), shmem))
        }?);
        let resource = Resource::new((handle.clone(), comm.clone()));
        Ok(Self { handle, resource, comm: comm.clone() })
    }

    /// The context that your kernels take, if they are compiled with the headers of this crate's
    /// version. The kernels must have ended before `self` is dropped.
    pub fn context(&self) -> Result<Context> {
        let mut context = Context([0; _]);
        let (version, to) = (sys::MORI_LAYOUT_VERSION as u32, ffi::host_mut(&mut context.0));
        // SAFETY: Both pointers are valid.
        check(unsafe { sys::mori_shmem_get_context(self.raw(), version, to) })?;
        Ok(context)
    }

    pub(super) fn barrier_use(&self) -> Use {
        self.resource.whole("the barrier", Access::Write)
    }

    pub(super) fn raw(&self) -> *mut sys::mori_shmem {
        self.handle.raw()
    }
}
