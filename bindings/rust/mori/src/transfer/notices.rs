//! Notifications, and news of lost peers.

use std::ffi::CString;
use std::time::Duration;

use super::Agent;
use crate::error::{Error, Result, check};
use crate::ffi::{self, Handle, sized};
use crate::sys;

/// A message that was sent alone, or with a transfer.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notification {
    /// The sender's name.
    pub peer: Vec<u8>,
    /// The message as it was sent.
    pub message: Vec<u8>,
}

/// A peer that has died or closed. Nothing more of its transfers lands here.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LostPeer {
    /// The lost peer's name.
    pub peer: Vec<u8>,
    /// How the peer was lost.
    pub reason: Error,
}

type Take = unsafe extern "C" fn(
    *mut sys::mori_agent,
    i64,
    *mut *mut sys::mori_notices,
    *mut i64,
) -> sys::mori_status;

impl Agent {
    /// Sends a notification of up to 1 MiB to the agent named `peer`, and waits until the peer has
    /// it. One of the two agents must have connected to the other. The call fails if the peer has
    /// left too many notifications unread.
    pub fn notify(&self, peer: impl AsRef<[u8]>, message: impl AsRef<[u8]>) -> Result<()> {
        let (peer, message) = (peer.as_ref(), message.as_ref());
        // SAFETY: All pointers are valid for the call.
        check(unsafe { sys::mori_agent_notify(self.0.raw(), ffi::host(peer), ffi::host(message)) })
    }

    /// Waits until a notification has come, and takes all that have. After `timeout`, the list is
    /// empty.
    pub fn notifications(&self, timeout: Duration) -> Result<Vec<Notification>> {
        self.take(sys::mori_agent_notifications, timeout, |peer, message, _| Notification {
            peer,
            message,
        })
    }

    /// Waits until a peer has died or closed, and takes all such peers. After `timeout`, the list
    /// is empty.
    pub fn lost_peers(&self, timeout: Duration) -> Result<Vec<LostPeer>> {
        self.take(sys::mori_agent_lost_peers, timeout, |peer, mut why, status| {
            why.retain(|&byte| byte != 0);
            let reason = Error::from_raw(status, &CString::new(why).unwrap_or_default());
            LostPeer { peer, reason }
        })
    }

    fn take<T>(
        &self,
        take: Take,
        timeout: Duration,
        make: impl Fn(Vec<u8>, Vec<u8>, sys::mori_status) -> T,
    ) -> Result<Vec<T>> {
        let (timeout, mut count) = (ffi::wait_milliseconds(timeout), 0);
        // SAFETY: All pointers are valid.
        let list = unsafe {
            Handle::new(sys::mori_notices_destroy, |to| take(self.0.raw(), timeout, to, &mut count))
        }?;
        let get = |index| {
            let mut notice = sized!(mori_notice {});
            // SAFETY: Both pointers are valid, and the bytes live as long as the list.
            let (peer, message) = unsafe {
                check(sys::mori_notices_get(list.raw(), index, &mut notice))?;
                (ffi::lent(notice.peer), ffi::lent(notice.message))
            };
            Ok(make(peer.to_vec(), message.to_vec(), notice.status))
        };
        (0..count).map(get).collect()
    }
}
