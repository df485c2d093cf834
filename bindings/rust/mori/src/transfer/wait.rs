//! Reads and writes that are under way.

use std::mem;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::time::Duration;

use crate::error::check;
use crate::ffi::{self, Handle};
use crate::in_flight::Operation;
use crate::{Error, Result, sys, with_interrupt_check};

type Raw = Handle<sys::mori_transfer>;

fn first_ended(all: &[*mut sys::mori_transfer], timeout: Duration) -> Result<Option<usize>> {
    let timeout = ffi::wait_milliseconds(timeout);
    // SAFETY: All pointers are valid, and the slice has that length.
    let index = ffi::get(|index| unsafe {
        sys::mori_transfer_wait_any(all.as_ptr(), all.len() as i64, timeout, index)
    })?;
    Ok(index.try_into().ok())
}

/// Whether a transfer has ended. It turns the interrupt check off, so that no code of the user's
/// runs.
fn has_ended_now(transfer: &Raw) -> bool {
    let found = with_interrupt_check(|| false, || first_ended(&[transfer.raw()], Duration::ZERO));
    matches!(found, Ok(Some(_)))
}

/// Tells when a transfer's local memory is free again. That is not before a wait has seen its end,
/// so that a program which does not wait is refused on a fast link too.
#[derive(Debug, Default)]
pub(super) struct EndState {
    seen: AtomicBool,
    /// The transfer's handle, set once the user has dropped the `Transfer` and can wait for it no
    /// more.
    dropped: OnceLock<Arc<Raw>>,
}

impl EndState {
    pub fn mark_seen(&self) {
        self.seen.store(true, Ordering::Release);
    }
}

impl Operation for EndState {
    fn has_ended(&self) -> bool {
        self.seen.load(Ordering::Acquire)
            || self.dropped.get().is_some_and(|raw| has_ended_now(raw))
    }
}

/// The transfers on a region that may not have ended.
#[derive(Debug, Default)]
pub(super) struct Pending(Mutex<PendingList>);

#[derive(Debug, Default)]
struct PendingList {
    all: Vec<(Arc<Raw>, Arc<EndState>)>,
    /// How many transfers were left after the last sweep.
    swept: usize,
}

impl Pending {
    pub fn add(&self, transfer: &Transfer) {
        let mut list = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        // Sweeping at each doubling keeps the cost of a post constant.
        if list.all.len() > 2 * list.swept {
            list.all.retain(|(raw, end_state)| {
                !end_state.seen.load(Ordering::Acquire) && !has_ended_now(raw)
            });
            list.swept = list.all.len();
        }
        list.all.push((transfer.handle.clone(), transfer.end_state.clone()));
    }

    /// Waits until all of the transfers have ended, which those with a silent peer do at the
    /// agent's timeout.
    pub fn finish(&self) {
        let list = mem::take(&mut *self.0.lock().unwrap_or_else(PoisonError::into_inner));
        for (raw, _) in list.all {
            let _ = with_interrupt_check(|| false, || first_ended(&[raw.raw()], Duration::MAX));
        }
    }
}

/// A read or write that is under way. The transfer goes on if this handle is dropped, or its batch
/// or regions are.
///
/// Calls on a stream that would race with a transfer are refused its local memory until a wait or a
/// poll has seen the transfer end, or if this handle is dropped, until the transfer ends. Other
/// transfers are not refused. Success means that the bytes are readable at their destination, and
/// that the peer has the notification, if there is one. After a failure, the bytes may be there in
/// part.
#[derive(Debug)]
pub struct Transfer {
    pub(super) handle: Arc<Raw>,
    pub(super) end_state: Arc<EndState>,
}

impl Transfer {
    /// Tells without waiting whether the transfer has succeeded, or gives its failure.
    pub fn poll(&self) -> Result<bool> {
        Self::all_ended(&[self], Duration::ZERO)
    }

    /// Waits for the transfer. The call gives the transfer's failure, or after `timeout` a
    /// [`Timeout`](crate::ErrorKind::Timeout) that cancels nothing. A transfer whose peer makes no
    /// progress fails with that kind too. [`poll`](Self::poll) tells the two apart: it gives only
    /// the transfer's own failure.
    pub fn wait(&self, timeout: Duration) -> Result<()> {
        Self::wait_all([self], timeout)
    }

    /// Waits for several transfers, and gives the first failure among them once all have ended.
    /// After `timeout` it gives a [`Timeout`](crate::ErrorKind::Timeout) that cancels nothing.
    pub fn wait_all<'a>(
        transfers: impl IntoIterator<Item = &'a Self>,
        timeout: Duration,
    ) -> Result<()> {
        if Self::all_ended(&Vec::from_iter(transfers), timeout)? {
            return Ok(());
        }
        Err(Error::timeout(format!("a transfer has not ended within {timeout:?}, and goes on")))
    }

    /// Waits until one of the transfers has ended, in any way, and gives that transfer's index.
    /// After `timeout` it gives `None`.
    pub fn wait_any<'a>(
        transfers: impl IntoIterator<Item = &'a Self>,
        timeout: Duration,
    ) -> Result<Option<usize>> {
        let all = Vec::from_iter(transfers);
        Ok(first_ended(&Self::raw(&all), timeout)?
            .inspect(|&index| all[index].end_state.mark_seen()))
    }

    /// Makes the transfer end soon as [`Aborted`](crate::ErrorKind::Aborted) and with no
    /// notification, unless it has ended. Bytes that have been sent can still land at the peer.
    pub fn cancel(&self) -> Result<()> {
        // SAFETY: The pointer is valid.
        check(unsafe { sys::mori_transfer_cancel(self.handle.raw()) })
    }

    fn all_ended(all: &[&Self], timeout: Duration) -> Result<bool> {
        let (raw, timeout) = (Self::raw(all), ffi::wait_milliseconds(timeout));
        // SAFETY: All pointers are valid, and the vector has that length.
        let done = ffi::get(|done| unsafe {
            match raw[..] {
                [one] => sys::mori_transfer_wait(one, timeout, done),
                _ => sys::mori_transfer_wait_all(raw.as_ptr(), raw.len() as i64, timeout, done),
            }
        })
        .map(|done| done != 0);
        for transfer in all {
            // An error is a transfer's own, or an interrupt's.
            if done.as_ref().map_or_else(|_| has_ended_now(&transfer.handle), |&done| done) {
                transfer.end_state.mark_seen();
            }
        }
        done
    }

    fn raw(all: &[&Self]) -> Vec<*mut sys::mori_transfer> {
        all.iter().map(|transfer| transfer.handle.raw()).collect()
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        if !self.end_state.has_ended() {
            self.end_state.dropped.get_or_init(|| self.handle.clone());
        }
    }
}
