//! One end of a connection that kernels post to.

use std::sync::Arc;
use std::time::Duration;

use super::{Address, Context};
use crate::error::check;
use crate::ffi::{self, Handle, int, sized};
use crate::setters::setters;
use crate::stream::not_capturing;
use crate::{Device, Result, sys, transfer};

/// How an [`Endpoint`] is made. Zero stands for the default, and depths are lowered to what the NIC
/// has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct EndpointOptions {
    /// The longest that a kernel's wait lasts. By default `MORI_TIMEOUT`, or else 120 s.
    pub timeout: Option<Duration>,
    /// The depth of the send queue. By default 256, and at most 16384.
    pub send_depth: usize,
    /// The depth of the receive queue. By default 256, and at most 16384.
    pub receive_depth: usize,
    /// Whether the NIC reads the queues, and not a host thread. By default `MORI_GPU_QUEUES` says.
    pub direct: Option<bool>,
    /// Without a NIC, the address where the endpoint waits for its peer. By default on loopback.
    pub listen: String,
    /// The packets' traffic class: for RoCE, four times the DSCP. By default `MORI_RDMA_TC`.
    pub traffic_class: u8,
    /// The packets' service level, from 0 to 15. By default `MORI_RDMA_SL`.
    pub service_level: u8,
    /// The index of the port's GID to use. By default `MORI_RDMA_GID_INDEX`, or else the best that
    /// the peer can reach.
    pub gid_index: Option<u8>,
    /// The flags of the fields whose zero is a choice, since their setters were called.
    chosen: i32,
}

impl EndpointOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    setters! {
        timeout: Duration,
        send_depth: usize,
        receive_depth: usize,
        direct: bool,
        listen: &str,
        gid_index: u8,
    }

    /// Sets [`traffic_class`](field@Self::traffic_class). Here zero means zero, and not the default.
    pub fn traffic_class(self, traffic_class: u8) -> Self {
        Self { traffic_class, chosen: self.chosen | sys::MORI_QUEUE_ENDPOINT_TRAFFIC_CLASS, ..self }
    }

    /// Sets [`service_level`](field@Self::service_level). Here zero means zero, and not the default.
    pub fn service_level(self, service_level: u8) -> Self {
        Self { service_level, chosen: self.chosen | sys::MORI_QUEUE_ENDPOINT_SERVICE_LEVEL, ..self }
    }

    fn flags(&self) -> u32 {
        let reader = match self.direct {
            None => 0,
            Some(false) => sys::MORI_QUEUE_ENDPOINT_PROXY,
            Some(true) => sys::MORI_QUEUE_ENDPOINT_DIRECT,
        };
        (reader | self.chosen | self.gid_index.map_or(0, |_| sys::MORI_QUEUE_ENDPOINT_GID_INDEX))
            as u32
    }

    fn timeout_ms(&self) -> Result<i64> {
        self.timeout.map_or(Ok(0), ffi::milliseconds)
    }
}

/// A `mori::QueueView`, to pass by value to a kernel of yours. It keeps nothing alive.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct QueueView([u64; sys::MORI_QUEUE_VIEW_BYTES as usize / 8]);

/// The first bytes of the regions that [`Endpoint::on_regions`] was given.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RegionAddresses {
    /// The address of each of the agent's own regions, in the order given.
    pub local: Vec<Address>,
    /// The address of each of the peer's regions, in the order given.
    pub remote: Vec<Address>,
}

/// One end of a reliable connection. An endpoint's first failure is permanent. On a GPU, making or
/// dropping an endpoint can wait for running kernels.
#[derive(Debug)]
pub struct Endpoint {
    handle: Handle<sys::mori_queue_endpoint>,
    // Declared after `handle`, so that the endpoint's requests have ended when the regions are
    // dropped.
    _regions: Vec<Arc<transfer::Registration>>,
}

impl Endpoint {
    /// Creates an endpoint for the kernels of the context's device.
    pub fn new(context: &Context, options: &EndpointOptions) -> Result<Self> {
        not_capturing()?;
        let listen = ffi::c_string("listen", &options.listen)?;
        let options = sized!(mori_queue_endpoint_options {
            timeout_ms: options.timeout_ms()?,
            listen: listen.as_ptr(),
            send_depth: int("send_depth", options.send_depth)?,
            receive_depth: int("receive_depth", options.receive_depth)?,
            traffic_class: options.traffic_class.into(),
            service_level: options.service_level.into(),
            gid_index: options.gid_index.unwrap_or(0).into(),
            flags: options.flags(),
        });
        // SAFETY: All pointers are valid for the call.
        let handle = unsafe {
            Handle::new(sys::mori_queue_endpoint_destroy, |to| {
                sys::mori_queue_endpoint_create(context.0.raw(), &options, to)
            })
        };
        Ok(Self { handle: handle?, _regions: Vec::new() })
    }

    /// Creates an endpoint by which the kernels of `device` reach an agent's `local` regions, and
    /// one or more `remote` regions of one peer. The endpoint is connected, and has no sends or
    /// receives. It keeps the regions, even if they are dropped.
    ///
    /// Of `options` it takes only `send_depth`, and `timeout`, which is by default the agent's.
    pub fn on_regions(
        device: Device,
        local: &[&transfer::Region],
        remote: &[&transfer::RemoteRegion],
        options: &EndpointOptions,
    ) -> Result<(Self, RegionAddresses)> {
        not_capturing()?;
        let ours: Vec<_> = local.iter().map(|region| region.raw()).collect();
        let theirs: Vec<_> = remote.iter().map(|region| region.0.raw()).collect();
        let (depth, timeout_ms) = (int("send_depth", options.send_depth)?, options.timeout_ms()?);
        let mut raw = vec![sys::mori_queue_address::default(); ours.len() + theirs.len()];
        // SAFETY: All pointers are valid for the call, and the vectors have those lengths.
        let handle = unsafe {
            Handle::new(sys::mori_queue_endpoint_destroy, |to| {
                sys::mori_queue_endpoint_on_regions(
                    device.raw(),
                    ours.as_ptr(),
                    ours.len() as i64,
                    theirs.as_ptr(),
                    theirs.len() as i64,
                    depth,
                    timeout_ms,
                    raw.as_mut_ptr(),
                    to,
                )
            })
        }?;
        let _regions = local.iter().map(|region| region.0.clone()).collect();
        let mut local: Vec<_> = raw.into_iter().map(Address::from_raw).collect();
        let remote = local.split_off(ours.len());
        Ok((Self { handle, _regions }, RegionAddresses { local, remote }))
    }

    /// The bytes to give to the peer's [`connect`](Self::connect), which are a secret. An endpoint
    /// from [`on_regions`](Self::on_regions) has none.
    pub fn handle(&self) -> &[u8] {
        // SAFETY: Both pointers are valid, and the bytes live as long as the endpoint.
        unsafe {
            let lent = ffi::get(|to| sys::mori_queue_endpoint_handle(self.handle.raw(), to));
            ffi::lent(lent.expect("a valid endpoint"))
        }
    }

    /// Connects the endpoint. Both sides call this, each with the other's [`handle`](Self::handle),
    /// before their kernels post.
    pub fn connect(&self, handle: &[u8]) -> Result<()> {
        // SAFETY: Both pointers are valid for the call.
        check(unsafe { sys::mori_queue_endpoint_connect(self.handle.raw(), ffi::host(handle)) })
    }

    /// The view that your kernels take, if they are compiled with the headers of this crate's
    /// version. The kernels must have ended before `self` is dropped.
    pub fn view(&self) -> Result<QueueView> {
        let mut view = QueueView([0; _]);
        let (version, to) = (sys::MORI_LAYOUT_VERSION as u32, ffi::host_mut(&mut view.0));
        // SAFETY: Both pointers are valid.
        check(unsafe { sys::mori_queue_endpoint_get_view(self.handle.raw(), version, to) })?;
        Ok(view)
    }

    /// Gives the first failure that a kernel has met, or an abort. It does not wait for kernels.
    pub fn check(&self) -> Result<()> {
        // SAFETY: The pointer is valid.
        check(unsafe { sys::mori_queue_endpoint_check(self.handle.raw()) })
    }

    /// Fails the endpoint, so that kernels stop waiting.
    pub fn abort(&self) {
        // SAFETY: The pointer is valid.
        unsafe { sys::mori_queue_endpoint_abort(self.handle.raw()) };
    }
}
