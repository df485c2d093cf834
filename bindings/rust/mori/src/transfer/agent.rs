//! Agents, and their connections to peers.

use std::borrow::Cow;
use std::ffi::CStr;

use super::AgentOptions;
use crate::error::{Result, check};
use crate::ffi::{self, Handle, sized};
use crate::{Counters, sys};

/// One party to transfers, which listens for peers and connects to them. Dropping an agent waits
/// for its transfers, and then [closes](Self::close) it.
///
/// An [interrupt](crate::with_interrupt_check) ends only the call, and cancels no transfer.
#[derive(Debug)]
pub struct Agent(pub(super) Handle<sys::mori_agent>);

impl Agent {
    /// Creates an agent, which starts to listen. Peers know the agent by `name`, so give each agent
    /// its own.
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

    /// The name that peers know the agent by.
    pub fn name(&self) -> &[u8] {
        // SAFETY: The bytes live as long as the agent.
        unsafe { ffi::lent(self.info().name) }
    }

    /// The address where peers reach the agent.
    pub fn address(&self) -> Cow<'_, str> {
        // SAFETY: The string lives as long as the agent.
        unsafe { CStr::from_ptr(self.info().address) }.to_string_lossy()
    }

    /// The secret that peers must present.
    pub fn token(&self) -> Cow<'_, str> {
        // SAFETY: The string lives as long as the agent.
        unsafe { CStr::from_ptr(self.info().token) }.to_string_lossy()
    }

    /// Connects to the agent at `address`, for notifications, and gives that agent's name. This
    /// user's agents on this node need no token. For other agents, the default token is the one
    /// that this agent was given.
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

    /// Takes a peer's access away. Once the call has succeeded, no agent named `peer` reads or
    /// writes this agent's memory until it attaches a descriptor that was made after this call. It
    /// can time out as [`Region::deregister`](super::Region::deregister) can.
    pub fn revoke(&self, peer: impl AsRef<[u8]>) -> Result<()> {
        // SAFETY: Both pointers are valid for the call.
        check(unsafe { sys::mori_agent_revoke(self.0.raw(), ffi::host(peer.as_ref())) })
    }

    /// The counters of this agent's transfers with a connected peer, since that peer connected.
    pub fn counters(&self, peer: impl AsRef<[u8]>) -> Result<Counters> {
        let peer = ffi::host(peer.as_ref());
        // SAFETY: All pointers are valid for the call.
        Counters::read(|counters| unsafe { sys::mori_agent_counters(self.0.raw(), peer, counters) })
    }

    /// Closes the agent: fails its transfers and other threads' waits, and ends all access to its
    /// regions.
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
