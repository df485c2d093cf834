//! Memory that every rank can reach.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ops::Deref;
use std::sync::Arc;

use crate::access::Access;
use crate::claims::{Holder, Resource};
use crate::error::{Error, Result, check};
use crate::ffi::{self, Handle};
use crate::shmem::Place;
use crate::span::Span;
use crate::stream::not_capturing;
use crate::{Buffer, Communicator, Plain, sys};

/// Memory of one length on every rank, which every rank can reach. It dereferences to this rank's
/// part.
///
/// Peers can write to it at any time, so use [signals or barriers](crate::shmem) to learn when it
/// holds what you want. A copy that is made too early gets a mix of old and new bytes.
#[derive(Debug)]
pub struct Symmetric<T> {
    mapping: Arc<Mapping>,
    /// What a stream keeps for SHMEM calls, which any number of streams may make at once.
    remote: Arc<Resource>,
    local: Buffer<T>,
    comm: Communicator,
}

#[derive(Debug)]
struct Mapping {
    handle: Handle<sys::mori_symmetric>,
    /// Memory that was registered. Only a collective free shows that no peer uses it.
    registered: ManuallyDrop<Option<(Arc<Resource>, Holder)>>,
}

fn peers() -> Holder {
    Holder::new("must not be in symmetric memory, where a peer could change it during the call")
}

/// Memory that `owner` keeps mapped, and that peers can write for as long.
fn shared(owner: impl Send + Sync + 'static) -> Arc<Resource> {
    let peers = peers();
    let resource = Resource::new((owner, peers.clone()));
    resource.whole("symmetric memory", Access::PeerWrite).set_held(&peers, true);
    resource
}

impl<T: Plain> Symmetric<T> {
    /// Allocates `len` zeros on every rank. Collective.
    ///
    /// Dropping the result involves no other rank, and peers keep what they have mapped.
    pub fn zeros(comm: &Communicator, len: usize) -> Result<Self> {
        not_capturing()?;
        let bytes = ffi::bytes_of::<T>(len)?;
        // SAFETY: All pointers are valid, and the clone keeps the part mapped.
        let (handle, clone, part) = unsafe {
            let handle = Handle::new(sys::mori_symmetric_destroy, |memory| {
                sys::mori_symmetric_allocate(comm.raw(), bytes, memory)
            })?;
            let raw = handle.raw();
            let clone =
                Handle::new(sys::mori_symmetric_destroy, |to| sys::mori_symmetric_clone(raw, to))?;
            (handle, clone, ffi::get(|part| sys::mori_symmetric_local(raw, part))?)
        };
        let local = Buffer::new(Span::new(shared(clone), comm.device(), part));
        Ok(Self::new(comm, Mapping { handle, registered: ManuallyDrop::new(None) }, local))
    }

    /// Makes a buffer, or a slice of one, symmetric. Collective.
    ///
    /// End the registration with [`free`](Self::free). If the result is only dropped, or the
    /// communicator fails, a peer may still use the memory, so it is leaked.
    pub fn register(comm: &Communicator, buffer: &Buffer<T>) -> Result<Self> {
        not_capturing()?;
        buffer.device().must_be(comm.device(), "the buffer")?;
        let peers = peers();
        buffer.span.used("the buffer", Access::PeerWrite).claim(&peers)?;
        let registered = ManuallyDrop::new(Some((buffer.span.resource.clone(), peers)));
        // SAFETY: `registered` keeps the memory until no peer uses it.
        let handle = unsafe {
            Handle::new(sys::mori_symmetric_destroy, |memory| {
                sys::mori_symmetric_register(comm.raw(), buffer.span.output(), memory)
            })
        };
        match handle {
            Ok(handle) => Ok(Self::new(comm, Mapping { handle, registered }, buffer.clone())),
            // All ranks have refused the registration.
            Err(error) if comm.check().is_ok() => {
                drop(ManuallyDrop::into_inner(registered));
                Err(error)
            }
            Err(error) => Err(error),
        }
    }

    fn new(comm: &Communicator, mapping: Mapping, local: Buffer<T>) -> Self {
        let mapping = Arc::new(mapping);
        Self { remote: shared(mapping.clone()), mapping, local, comm: comm.clone() }
    }

    /// Releases the symmetric memory when all ranks have called. Collective.
    ///
    /// First synchronize the streams and drop the graphs that have SHMEM calls on it, and drop the
    /// buffers from [`peer`](Self::peer). A failure gives the memory back. Buffers of this rank's
    /// part stay valid.
    pub fn free(self) -> Result<(), FreeError<T>> {
        let failure = |error, memory| Err(FreeError(Box::new((error, memory))));
        if let Err(error) = not_capturing() {
            return failure(error, self);
        }
        // The strong count alone does not prove sole ownership, since a batch has a weak reference.
        let remote = match Arc::try_unwrap(self.remote) {
            Ok(remote) => remote,
            Err(remote) => {
                let why = "a stream, a graph or a peer's buffer still uses the memory";
                return failure(Error::precondition(why), Self { remote, ..self });
            }
        };
        let raw = self.mapping.handle.raw();
        // SAFETY: No work of this rank reaches a peer's part, and each peer has found the same.
        if let Err(error) = check(unsafe { sys::mori_symmetric_free(self.comm.raw(), raw) }) {
            return failure(error, Self { remote: Arc::new(remote), ..self });
        }
        drop(remote);
        let Mapping { handle, registered } = Arc::into_inner(self.mapping).expect("its last user");
        handle.disown();
        drop(ManuallyDrop::into_inner(registered));
        Ok(())
    }

    /// The part that `rank` has, at an address on this rank's device, or `None` if that part is not
    /// mapped here.
    pub fn peer(&self, rank: usize) -> Result<Option<Buffer<T>>> {
        if rank == self.comm.rank() {
            return Ok(Some(self.local.clone()));
        }
        let rank = ffi::int("rank", rank)?;
        // SAFETY: Both pointers are valid.
        let part = ffi::get(|part| unsafe { sys::mori_symmetric_peer(self.raw(), rank, part) })?;
        let span = Span::new(self.remote.clone(), self.device(), part);
        Ok((!part.data.is_null()).then(|| Buffer::new(span)))
    }

    /// The place of the element `index` in every rank's part, for SHMEM calls. A put or a get also
    /// reaches the elements after that place.
    ///
    /// # Panics
    ///
    /// If `index` is greater than the length.
    #[track_caller]
    pub fn at(&self, index: usize) -> Place<'_, T> {
        let len = self.len();
        assert!(index <= len, "{index} is not a place among {len} elements");
        Place::new(&self.remote, &self.mapping.handle, index * size_of::<T>())
    }

    fn raw(&self) -> *mut sys::mori_symmetric {
        self.mapping.handle.raw()
    }
}

impl<T> Deref for Symmetric<T> {
    type Target = Buffer<T>;

    fn deref(&self) -> &Buffer<T> {
        &self.local
    }
}

/// A failure of [`Symmetric::free`], with the memory. Unless the communicator has failed, the call
/// can be made again. `?` turns this into an [`Error`], and drops the memory.
pub struct FreeError<T>(Box<(Error, Symmetric<T>)>);

impl<T> FreeError<T> {
    /// Why the free has failed.
    pub fn error(&self) -> &Error {
        &self.0.0
    }

    /// Gives back the memory that was not freed.
    pub fn into_memory(self) -> Symmetric<T> {
        self.0.1
    }
}

impl<T> From<FreeError<T>> for Error {
    fn from(failure: FreeError<T>) -> Self {
        failure.0.0
    }
}

impl<T> fmt::Debug for FreeError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FreeError").field(self.error()).finish_non_exhaustive()
    }
}

impl<T> fmt::Display for FreeError<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error().fmt(f)
    }
}

impl<T> std::error::Error for FreeError<T> {}
