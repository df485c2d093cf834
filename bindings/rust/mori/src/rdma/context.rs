//! RDMA devices.

use std::ptr;

use crate::ffi::{self, Handle};
use crate::{Device, Result, sys};

/// A port that is up, and the limits of its device.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// The device's name, such as `"mlx5_0"`.
    pub device: String,
    /// The port's number on its device, from 1.
    pub number: usize,
    /// Whether the port is RoCE, and not InfiniBand.
    pub ethernet: bool,
    /// Whether the device does fetch-add and compare-swap.
    pub atomics: bool,
    /// The speed of the port's link.
    pub megabits_per_second: u64,
    /// The most bytes of payload in a packet.
    pub mtu: usize,
    /// The greatest depth of an endpoint's send queue, and of its receive queue.
    pub max_depth: usize,
    /// The most endpoints that the device can have.
    pub max_endpoints: usize,
    /// The device's longest message. mori splits a longer request.
    pub max_message_bytes: usize,
    /// The device's largest region. mori splits a larger one.
    pub max_region_bytes: usize,
}

impl Port {
    fn from_raw(raw: &sys::mori_rdma_port) -> Self {
        let name: Vec<_> = raw.device.iter().take_while(|&&c| c != 0).map(|&c| c as u8).collect();
        Self {
            device: String::from_utf8_lossy(&name).into(),
            number: raw.number as usize,
            ethernet: raw.flags & sys::MORI_RDMA_PORT_ETHERNET as u32 != 0,
            atomics: raw.flags & sys::MORI_RDMA_PORT_ATOMICS as u32 != 0,
            megabits_per_second: raw.megabits_per_second as u64,
            mtu: raw.mtu as usize,
            max_depth: raw.max_depth as usize,
            max_endpoints: raw.max_endpoints as usize,
            max_message_bytes: raw.max_message_bytes as usize,
            max_region_bytes: raw.max_region_bytes as usize,
        }
    }
}

/// The ports that are up and that `MORI_RDMA_DEVICES` allows. If `near` is a GPU, the best ports
/// for that GPU come first. Where there is no port, the call fails and the error says why.
pub fn ports(near: Option<Device>) -> Result<Vec<Port>> {
    let near = near.map_or(ptr::null_mut(), Device::raw);
    let each = size_of::<sys::mori_rdma_port>() as i64;
    let mut raw = vec![sys::mori_rdma_port::default(); 32];
    loop {
        // SAFETY: All pointers are valid, and the vector has that length.
        let count = ffi::get(|count| unsafe {
            sys::mori_rdma_list_ports(near, raw.as_mut_ptr(), raw.len() as i64, each, count)
        })? as usize;
        if let Some(all) = raw.get(..count) {
            return Ok(all.iter().map(Port::from_raw).collect());
        }
        raw.resize(count, Default::default());
    }
}

/// An opened RDMA device. A context's regions work with its endpoints, and both can outlive the
/// context.
#[derive(Debug)]
pub struct Context(pub(super) Handle<sys::mori_rdma_context>);

impl Context {
    /// Opens a device such as `"mlx5_0"`, or for `None`, the device of the first of [`ports`].
    pub fn open(name: Option<&str>) -> Result<Self> {
        let name = name.map(|name| ffi::c_string("the name", name)).transpose()?;
        let name = name.as_ref().map_or(ptr::null(), |name| name.as_ptr());
        // SAFETY: Both pointers are valid for the call.
        let handle = unsafe {
            Handle::new(sys::mori_rdma_context_destroy, |to| sys::mori_rdma_context_open(name, to))
        };
        handle.map(Self)
    }
}
