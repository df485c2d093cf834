//! The device and the NIC that queues are made on.

use crate::ffi::Handle;
use crate::{Device, Result, sys};

/// A device with its nearest NIC, or with TCP. Its regions work with its endpoints, and any of them
/// can outlive it.
#[derive(Debug)]
pub struct Context(pub(super) Handle<sys::mori_queue_context>);

impl Context {
    /// For the kernels of `device`. Where there is no NIC, or `MORI_TRANSPORT` is `tcp`, it is like
    /// [`without_nic`](Self::without_nic). If `MORI_RDMA_DEVICES` or `MORI_TRANSPORT` asks for a
    /// NIC, that there is none is an error.
    pub fn open(device: Device) -> Result<Self> {
        Self::with_flags(device, 0)
    }

    /// Its endpoints use TCP, and reach only others that do.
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
