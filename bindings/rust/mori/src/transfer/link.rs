//! The link between two regions.

use super::{Agent, Region, RemoteRegion};
use crate::{Error, Result, ffi, sys};

/// The way that bytes travel to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Link {
    /// A copy, by the CPU or a kernel, through a mapping of the peer's memory.
    Mapped,
    /// A copy by the operating system, between two processes.
    CrossMemory,
    /// RDMA through verbs.
    Verbs,
    /// TCP.
    Tcp,
    /// A socket within one node, where neither [`Mapped`](Self::Mapped) nor
    /// [`CrossMemory`](Self::CrossMemory) reaches.
    LocalSocket,
    /// RDMA through libfabric.
    Libfabric,
}

impl Agent {
    /// The link that a transfer between `local` and `remote` takes now.
    pub fn link(&self, local: &Region, remote: &RemoteRegion) -> Result<Link> {
        // SAFETY: All pointers are valid.
        let link = ffi::get(|link| unsafe {
            sys::mori_agent_link(self.0.raw(), local.raw(), remote.0.raw(), link)
        })?;
        match link {
            sys::MORI_LINK_MAPPED => Ok(Link::Mapped),
            sys::MORI_LINK_CROSS_MEMORY => Ok(Link::CrossMemory),
            sys::MORI_LINK_VERBS => Ok(Link::Verbs),
            sys::MORI_LINK_TCP => Ok(Link::Tcp),
            sys::MORI_LINK_LOCAL_SOCKET => Ok(Link::LocalSocket),
            sys::MORI_LINK_LIBFABRIC => Ok(Link::Libfabric),
            _ => Err(Error::invalid("this link is newer than this crate")),
        }
    }
}
