//! How an agent is set up.

use std::ffi::CString;
use std::time::Duration;
use std::{fmt, ptr};

use crate::ffi::{self, sized};
use crate::{Result, sys};

/// The links that an agent may use. A link that is named is the only one used, also within a node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum LinkChoice {
    /// The fastest link that reaches each peer.
    #[default]
    Auto = sys::MORI_LINK_CHOICE_AUTO,
    /// Only the links within one node.
    Local = sys::MORI_LINK_CHOICE_LOCAL,
    /// Only RDMA through verbs.
    Verbs = sys::MORI_LINK_CHOICE_VERBS,
    /// Only TCP.
    Tcp = sys::MORI_LINK_CHOICE_TCP,
    /// Only RDMA through libfabric.
    Libfabric = sys::MORI_LINK_CHOICE_LIBFABRIC,
}

/// How an [`Agent`](super::Agent) is made. `Debug` does not show the token.
#[derive(Clone, Default)]
#[must_use]
pub struct AgentOptions {
    listen: Option<String>,
    token: Option<String>,
    link: LinkChoice,
    timeout: Option<Duration>,
    rdma_devices: Option<String>,
    queue_depth: usize,
}

impl AgentOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the address to listen on. By default `"127.0.0.1:0"`, where port 0 picks a free one.
    /// For peers on other machines, give one of this machine's addresses, or `0.0.0.0` or `[::]`
    /// for all.
    pub fn listen(self, address: impl Into<String>) -> Self {
        Self { listen: Some(address.into()), ..self }
    }

    /// Sets the secret that peers must present. By default `MORI_TOKEN`, or else a random one.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    /// Sets the links that the agent may use.
    pub fn link(self, link: LinkChoice) -> Self {
        Self { link, ..self }
    }

    /// Sets how long to wait for a peer that makes no progress. By default `MORI_TIMEOUT`, or else
    /// 120 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Sets the RDMA devices to use, written as for `MORI_RDMA_DEVICES`, which is the default.
    pub fn rdma_devices(self, devices: impl Into<String>) -> Self {
        Self { rdma_devices: Some(devices.into()), ..self }
    }

    /// Sets the depth of each RDMA connection's queue. By default 256.
    pub fn queue_depth(self, queue_depth: usize) -> Self {
        Self { queue_depth, ..self }
    }

    /// Gives `call` the options as the library takes them. The struct's strings live while `call`
    /// runs.
    pub(super) fn with_raw<T>(
        &self,
        call: impl FnOnce(&sys::mori_agent_options) -> Result<T>,
    ) -> Result<T> {
        let own = |name, text: &Option<String>| {
            text.as_deref().map(|text| ffi::c_string(name, text)).transpose()
        };
        let raw = |text: &Option<CString>| text.as_ref().map_or(ptr::null(), |text| text.as_ptr());
        let listen = own("listen", &self.listen)?;
        let token = own("the token", &self.token)?;
        let rdma_devices = own("rdma_devices", &self.rdma_devices)?;
        call(&sized!(mori_agent_options {
            listen: raw(&listen),
            token: raw(&token),
            timeout_ms: self.timeout.map_or(Ok(0), ffi::milliseconds)?,
            rdma_devices: raw(&rdma_devices),
            link: self.link as i32,
            queue_depth: ffi::int("queue_depth", self.queue_depth)?,
        }))
    }
}

impl fmt::Debug for AgentOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AgentOptions")
            .field("listen", &self.listen)
            .field("link", &self.link)
            .field("timeout", &self.timeout)
            .field("rdma_devices", &self.rdma_devices)
            .field("queue_depth", &self.queue_depth)
            .finish_non_exhaustive()
    }
}
