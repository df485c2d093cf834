//! The device and the NIC that queues are made on.

use crate::ffi::Handle;
use crate::{Device, Result, sys};

/// A device with its nearest NIC, or with TCP. A context's regions work with its endpoints, and
/// both can outlive the context.
#[derive(Debug)]
pub struct Context(pub(super) Handle<sys::mori_queue_context>);

impl Context {
    /// Opens a context for the kernels of `device`. Where there is no NIC, or `MORI_TRANSPORT` is
    /// `tcp`, the context is as from [`without_nic`](Self::without_nic). But if `MORI_RDMA_DEVICES`
    /// or `MORI_TRANSPORT` asks for a NIC and there is none, the call fails.
    pub fn open(device: Device) -> Result<Self> {
        Self::with_flags(device, 0)
    }

    /// Opens a context whose endpoints use TCP, and reach only other endpoints that use TCP.
    pub fn without_nic(device: Device) -> Result<Self> {
        Self::with_flags(device, sys::MORI_QUEUE_CONTEXT_WITHOUT_NIC as u64)
    }

    fn with_flags(device: Device, flags: u64) -> Result<Self> {
        // SAFETY: Both pointers are valid.
        let handle = unsafe {
            Handle::new(sys::mori_queue_context_destroy, |to| {
                sys::mori_queue_context_open(device.raw(), flags, to)
            })
        };
        handle.map(Self)
    }
}
