//! Agents, and their connections to peers.

use std::borrow::Cow;
use std::ffi::CStr;

use super::{AgentOptions, Region, RemoteRegion};
use crate::error::{Error, Result, check};
use crate::ffi::{self, Handle, sized};
use crate::{Counters, sys};

/// The way that bytes travel to a peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Link {
    /// A copy, by the CPU or a kernel, through a mapping of the peer's memory.
    Mapped,
    /// A copy by the operating system, between two processes.
    CrossMemory,
    /// RDMA.
    Verbs,
    /// TCP.
    Tcp,
    /// On one node, where neither of the first two reaches.
    LocalSocket,
}

/// It listens for peers, and connects to them. Dropping it waits for its transfers, and then
/// [closes](Self::close) it.
///
/// An [interrupt](crate::with_interrupt_check) ends only the call, and cancels no transfer.
#[derive(Debug)]
pub struct Agent(pub(super) Handle<sys::mori_agent>);

impl Agent {
    /// Peers know it by `name`, so give each agent its own.
    pub fn new(name: impl AsRef<[u8]>, options: &AgentOptions) -> Result<Self> {
        let name = name.as_ref();
        // SAFETY: All pointers are valid for the call.
        let handle = options.with_raw(|options| unsafe {
            Handle::new(sys::mori_agent_destroy, |to| {
                sys::mori_agent_create(ffi::host(name), options, to)
            })
        });
        handle.map(Self)
    }

    /// What peers know it by.
    pub fn name(&self) -> &[u8] {
        // SAFETY: The bytes live as long as the agent.
        unsafe { ffi::lent(self.info().name) }
    }

    /// Where peers reach it.
    pub fn address(&self) -> Cow<'_, str> {
        // SAFETY: The string lives as long as the agent.
        unsafe { CStr::from_ptr(self.info().address) }.to_string_lossy()
    }

    /// What peers must present.
    pub fn token(&self) -> Cow<'_, str> {
        // SAFETY: The string lives as long as the agent.
        unsafe { CStr::from_ptr(self.info().token) }.to_string_lossy()
    }

    /// For notifications, and gives the peer's name. This user's agents on this node need no token.
    /// For others, the default is the one that this agent was given.
    pub fn connect(&self, address: &str, token: Option<&str>) -> Result<Vec<u8>> {
        let address = ffi::c_string("the address", address)?;
        let token = ffi::c_string("the token", token.unwrap_or_default())?;
        // SAFETY: All pointers are valid, and the name is copied before this thread connects again.
        unsafe {
            let peer = ffi::get(|peer| {
                sys::mori_agent_connect(self.0.raw(), address.as_ptr(), token.as_ptr(), peer)
            })?;
            Ok(ffi::lent(peer).to_vec())
        }
    }

    /// The link that a transfer between the two takes now.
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
            _ => Err(Error::invalid("this link is newer than this crate")),
        }
    }

    /// Once it has succeeded, no agent of that name reads or writes this one's memory until it
    /// attaches a descriptor that was made after this call. It can time out as
    /// [`Region::deregister`] can.
    pub fn revoke(&self, peer: impl AsRef<[u8]>) -> Result<()> {
        // SAFETY: Both pointers are valid for the call.
        check(unsafe { sys::mori_agent_revoke(self.0.raw(), ffi::host(peer.as_ref())) })
    }

    /// Of this agent's transfers with a peer that is connected, since it has been.
    pub fn counters(&self, peer: impl AsRef<[u8]>) -> Result<Counters> {
        let peer = ffi::host(peer.as_ref());
        // SAFETY: All pointers are valid for the call.
        Counters::read(|counters| unsafe { sys::mori_agent_counters(self.0.raw(), peer, counters) })
    }

    /// Fails its transfers and other threads' waits, and ends all access to its regions.
    pub fn close(&self) -> Result<()> {
        // SAFETY: The pointer is valid.
        check(unsafe { sys::mori_agent_close(self.0.raw()) })
    }

    fn info(&self) -> sys::mori_agent_info {
        let mut info = sized!(mori_agent_info {});
        // SAFETY: Both pointers are valid.
        check(unsafe { sys::mori_agent_get_info(self.0.raw(), &mut info) }).expect("a valid agent");
        info
    }
}
