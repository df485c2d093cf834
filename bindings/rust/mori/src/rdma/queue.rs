//! Where requests complete.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use super::pending::PendingTable;
use super::{Context, Op};
use crate::ffi::{self, Handle};
use crate::{Error, Result, sys};

/// How a [`Request`](super::Request) has ended.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The request's [id](super::Request::id).
    pub id: u64,
    /// The request's operation.
    pub op: Op,
    /// The [number](super::Endpoint::number) of the request's endpoint.
    pub endpoint: u32,
    /// The bytes that were moved, which for a receive is the length of the message.
    pub bytes: usize,
    /// For a receive that a write with immediate has completed, the value that the peer has sent.
    pub immediate: Option<u32>,
    /// Whether the request has succeeded, and if not, why.
    pub result: Result<()>,
}

impl Completion {
    /// # Safety
    ///
    /// This thread's last poll has written `raw`.
    unsafe fn from_raw(raw: &sys::mori_rdma_completion, id: u64) -> Self {
        let has_immediate = raw.flags & sys::MORI_RDMA_COMPLETION_IMMEDIATE as u32 != 0;
        Self {
            id,
            op: Op::from_raw(raw.op),
            endpoint: raw.endpoint,
            bytes: raw.bytes as usize,
            immediate: has_immediate.then_some(raw.immediate),
            result: match raw.status {
                sys::MORI_OK => Ok(()),
                // SAFETY: The message is valid until this thread polls again, which the caller
                // rules out.
                status => Err(Error::from_raw(status, unsafe { CStr::from_ptr(raw.message) })),
            },
        }
    }
}

/// A completion queue, where the completions of any number of endpoints wait. It never overflows.
#[derive(Debug)]
pub struct Queue {
    pub(super) handle: Handle<sys::mori_rdma_queue>,
    pub(super) pending: PendingTable,
}

impl Queue {
    /// Creates a queue of 4096 entries. Where the device can resize a queue, the queue grows with
    /// its endpoints' depths.
    pub fn new(context: &Context) -> Result<Self> {
        Self::with_entries(context, 0)
    }

    /// Creates a queue of `entries` entries, where zero stands for 4096.
    pub fn with_entries(context: &Context, entries: usize) -> Result<Self> {
        let entries = ffi::int("entries", entries)?;
        // SAFETY: Both pointers are valid.
        let handle = unsafe {
            Handle::new(sys::mori_rdma_queue_destroy, |to| {
                sys::mori_rdma_queue_create(context.0.raw(), entries, to)
            })
        };
        Ok(Self { handle: handle?, pending: PendingTable::default() })
    }

    /// Appends up to 64 completions that are ready, and tells how many. If there is none, it waits
    /// up to `timeout` for one, which may be zero. An interrupt ends only the wait.
    pub fn poll(&self, completions: &mut Vec<Completion>, timeout: Duration) -> Result<usize> {
        let (start, before) = (Instant::now(), completions.len());
        let mut left = timeout;
        while self.take(completions, left)? > 0 && completions.len() == before {
            left = timeout.saturating_sub(start.elapsed());
        }
        Ok(completions.len() - before)
    }

    /// Polls the library once, and tells how many completions it gave. Those of endpoints that are
    /// gone are not appended.
    fn take(&self, completions: &mut Vec<Completion>, timeout: Duration) -> Result<usize> {
        let timeout = if timeout.is_zero() { 0 } else { ffi::milliseconds(timeout)? };
        let mut raw = [MaybeUninit::<sys::mori_rdma_completion>::uninit(); 64];
        let (length, each) = (raw.len() as i64, size_of_val(&raw[0]) as i64);
        let array = raw.as_mut_ptr().cast();
        // SAFETY: All pointers are valid, and the array has that length.
        let count = ffi::get(|count| unsafe {
            sys::mori_rdma_queue_poll(self.handle.raw(), array, length, each, timeout, count)
        })? as usize;
        for raw in &raw[..count] {
            // SAFETY: The poll has written `count` completions.
            let raw = unsafe { raw.assume_init_ref() };
            let id = self.pending.complete(raw.endpoint, raw.id, raw.status == sys::MORI_OK);
            // SAFETY: This thread's last poll has written `raw`.
            completions.extend(id.map(|id| unsafe { Completion::from_raw(raw, id) }));
        }
        Ok(count)
    }

    /// Arms the queue for an event loop. The file descriptor is always the same, and becomes
    /// readable when there may be a completion, also one from before this call. Then poll the
    /// queue, and arm it again.
    pub fn arm(&self) -> Result<BorrowedFd<'_>> {
        // SAFETY: Both pointers are valid, and the descriptor is open as long as the queue is.
        unsafe {
            let fd = ffi::get(|fd| sys::mori_rdma_queue_arm(self.handle.raw(), fd))?;
            Ok(BorrowedFd::borrow_raw(fd))
        }
    }
}
