//! Preparing and posting batches.

use std::ffi::c_void;
use std::ops::Range;
use std::ptr;
use std::sync::{Arc, Weak};

use super::wait::{EndState, Pending};
use super::{Agent, Region, RemoteRegion, Transfer};
use crate::access::Access;
use crate::claims::{Follows, Resource};
use crate::error::check;
use crate::ffi::{self, Handle, sized};
use crate::in_flight::InFlight;
use crate::stream::not_capturing;
use crate::{Device, Result, Stream, sys};

/// Which way the bytes go.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(i32)]
pub enum Direction {
    /// From the local regions to the peer's.
    Write = sys::MORI_DIRECTION_WRITE,
    /// From the peer's regions to the local ones.
    Read = sys::MORI_DIRECTION_READ,
}

/// The byte ranges to move between one pair of regions.
#[derive(Clone, Copy, Debug)]
pub struct Pieces<'a> {
    local: &'a Region,
    remote: &'a RemoteRegion,
    local_offsets: &'a [usize],
    remote_offsets: &'a [usize],
    sizes: &'a [usize],
}

impl<'a> Pieces<'a> {
    /// Describes pieces by their offsets in each region and their sizes, all in bytes. A single
    /// size stands for all pieces.
    pub fn new(
        local: &'a Region,
        remote: &'a RemoteRegion,
        local_offsets: &'a [usize],
        remote_offsets: &'a [usize],
        sizes: &'a [usize],
    ) -> Self {
        Self { local, remote, local_offsets, remote_offsets, sizes }
    }

    /// The addresses of local pieces, which the library has checked.
    fn local_use(&self) -> LocalUse {
        let span = &self.local.buffer().span;
        let pieces = self.local_offsets.iter().zip(self.sizes.iter().cycle());
        let base = span.data.addr();
        let ranges = pieces.map(|(offset, size)| base + offset..base + offset + size).collect();
        let pending = Arc::downgrade(&self.local.0.pending);
        LocalUse { resource: Arc::downgrade(&span.resource), pending, ranges }
    }

    fn raw(&self) -> sys::mori_pieces {
        // A number that is too large reads as a negative one, which is refused.
        const { assert!(size_of::<usize>() == size_of::<i64>()) };
        let array = |numbers: &[usize]| sys::mori_const_buffer {
            data: numbers.as_ptr().cast(),
            bytes: size_of_val(numbers) as i64,
        };
        sys::mori_pieces {
            local: self.local.raw(),
            remote: self.remote.0.raw(),
            local_offsets: array(self.local_offsets),
            remote_offsets: array(self.remote_offsets),
            sizes: array(self.sizes),
        }
    }
}

#[derive(Debug)]
struct LocalUse {
    /// A batch does not keep memory: once the region is dropped, its new transfers fail.
    resource: Weak<Resource>,
    pending: Weak<Pending>,
    ranges: Arc<[Range<usize>]>,
}

#[derive(Clone, Copy, Debug)]
enum After<'a> {
    Stream(&'a Stream),
    Event(Device, *mut c_void),
}

/// When a transfer starts, and what it tells the peer.
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct PostOptions<'a> {
    notification: Option<&'a [u8]>,
    after: Option<After<'a>>,
}

impl<'a> PostOptions<'a> {
    /// The default options: the transfer starts at once, and sends no notification.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets a notification, which reaches the peer once, after all of the transfer's bytes are in
    /// place. The transfer succeeds only when the peer has the message, and fails if the peer has
    /// left too many notifications unread.
    pub fn notify(self, message: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self { notification: Some(message.as_ref()), ..self }
    }

    /// The transfer starts after the work that the stream has when it is posted. Without this, a
    /// post is refused while a stream's work could race with it.
    pub fn after(self, stream: &'a Stream) -> Self {
        Self { after: Some(After::Stream(stream)), ..self }
    }

    /// Makes the transfer start after a `CUevent` or a `hipEvent_t`, in place of a stream.
    ///
    /// # Safety
    ///
    /// `event` is an event of `device`, and stays as it is until each transfer with these options
    /// has ended. The event follows all work that could race with those transfers on their local
    /// memory.
    pub unsafe fn after_event(self, device: Device, event: *mut c_void) -> Self {
        Self { after: Some(After::Event(device, event)), ..self }
    }

    fn raw(&self) -> sys::mori_post_options {
        let null = ptr::null_mut();
        let (device, flags, stream, event) = match self.after {
            None => (ptr::null_mut(), 0, null, null),
            Some(After::Stream(stream)) => {
                (stream.device().raw(), sys::MORI_POST_AFTER_STREAM, stream.as_raw(), null)
            }
            Some(After::Event(device, event)) => (device.raw(), 0, null, event),
        };
        sized!(mori_post_options {
            flags: (flags | self.notification.map_or(0, |_| sys::MORI_POST_NOTIFY)) as u64,
            notification: ffi::host(self.notification.unwrap_or_default()),
            stream,
            event,
            device,
        })
    }
}

/// Checked and merged pieces, which can be posted any number of times, also at once.
#[derive(Debug)]
pub struct Batch {
    handle: Handle<sys::mori_batch>,
    access: Access,
    local: Vec<LocalUse>,
}

impl Agent {
    /// Checks and merges pieces into a batch. The remote regions are all of one peer. Pieces move
    /// in any order, and so do transfers. Within one process, a batch that overwrites its own
    /// sources reads them first.
    pub fn prepare(&self, direction: Direction, parts: &[Pieces<'_>]) -> Result<Batch> {
        let raw: Vec<_> = parts.iter().map(Pieces::raw).collect();
        let (length, each) = (raw.len() as i64, size_of::<sys::mori_pieces>() as i64);
        let agent = self.0.raw();
        // SAFETY: All pointers are valid for the call.
        let handle = unsafe {
            Handle::new(sys::mori_batch_destroy, |to| {
                sys::mori_batch_prepare(agent, direction as i32, raw.as_ptr(), length, each, to)
            })
        }?;
        let access = match direction {
            Direction::Write => Access::Read,
            Direction::Read => Access::Write,
        };
        Ok(Batch { handle, access, local: parts.iter().map(Pieces::local_use).collect() })
    }

    /// Prepares and posts a write to the peer.
    pub fn write(&self, pieces: Pieces<'_>, options: &PostOptions<'_>) -> Result<Transfer> {
        self.prepare(Direction::Write, &[pieces])?.post(options)
    }

    /// Prepares and posts a read from the peer.
    pub fn read(&self, pieces: Pieces<'_>, options: &PostOptions<'_>) -> Result<Transfer> {
        self.prepare(Direction::Read, &[pieces])?.post(options)
    }
}

impl Batch {
    /// Starts a transfer of the batch's pieces. A peer that is lost or a region that is gone fails
    /// the transfer, and not this call.
    pub fn post(&self, options: &PostOptions<'_>) -> Result<Transfer> {
        not_capturing()?;
        let end_state = Arc::new(EndState::default());
        let handle = self.claim(&end_state, options).and_then(|()| {
            // SAFETY: All pointers are valid, and no memory is touched once its region is dropped.
            unsafe {
                Handle::new(sys::mori_transfer_destroy, |to| {
                    sys::mori_batch_post(self.handle.raw(), &options.raw(), to)
                })
            }
        });
        let handle = handle.inspect_err(|_| end_state.mark_seen())?;
        let transfer = Transfer { handle: Arc::new(handle), end_state };
        for pending in self.local.iter().filter_map(|local| local.pending.upgrade()) {
            pending.add(&transfer);
        }
        Ok(transfer)
    }

    fn claim(&self, end_state: &Arc<EndState>, options: &PostOptions<'_>) -> Result<()> {
        let follows = match options.after {
            None => Follows::Nothing,
            Some(After::Stream(stream)) => Follows::Holder(&stream.holder()?),
            Some(After::Event(..)) => Follows::All,
        };
        for LocalUse { resource, ranges, .. } in &self.local {
            let Some(resource) = resource.upgrade() else { continue };
            let operation =
                InFlight { ranges: ranges.clone(), access: self.access, work: end_state.clone() };
            resource.admit(operation, follows)?;
        }
        Ok(())
    }

    /// The sum of the sizes of the batch's pieces.
    pub fn bytes(&self) -> usize {
        self.info().bytes as usize
    }

    /// The number of pieces after merging.
    pub fn pieces(&self) -> usize {
        self.info().pieces as usize
    }

    fn info(&self) -> sys::mori_batch_info {
        let mut info = sized!(mori_batch_info {});
        // SAFETY: Both pointers are valid.
        check(unsafe { sys::mori_batch_get_info(self.handle.raw(), &mut info) })
            .expect("a valid batch");
        info
    }
}
