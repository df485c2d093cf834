//! One end of a reliable connection.

use std::ops::Range;
use std::slice;
use std::time::Duration;

use super::pending::EndpointPending;
use super::{Queue, Request};
use crate::error::check;
use crate::ffi::{self, Handle, int, sized};
use crate::setters::setters;
use crate::{Result, sys};

const EACH: i64 = size_of::<sys::mori_rdma_request>() as i64;

/// How an [`Endpoint`] is made. Zero stands for the default, and sizes are lowered to what the
/// device has.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct EndpointOptions {
    /// The longest that a wait for the peer lasts. By default `MORI_TIMEOUT`, or else 120 s.
    pub timeout: Option<Duration>,
    /// The number of the device's port to use. By default the first port that is up.
    pub port: usize,
    /// The depth of the send queue. By default 256.
    pub send_depth: usize,
    /// The depth of the receive queue. By default 256.
    pub receive_depth: usize,
    /// The longest slice that a request can send without a region. By default 64 bytes.
    pub inline_bytes: usize,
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
        port: usize,
        send_depth: usize,
        receive_depth: usize,
        inline_bytes: usize,
        gid_index: u8,
    }

    /// Sets [`traffic_class`](field@Self::traffic_class). Here zero means zero, and not the default.
    pub fn traffic_class(self, traffic_class: u8) -> Self {
        Self { traffic_class, chosen: self.chosen | sys::MORI_RDMA_ENDPOINT_TRAFFIC_CLASS, ..self }
    }

    /// Sets [`service_level`](field@Self::service_level). Here zero means zero, and not the default.
    pub fn service_level(self, service_level: u8) -> Self {
        Self { service_level, chosen: self.chosen | sys::MORI_RDMA_ENDPOINT_SERVICE_LEVEL, ..self }
    }

    fn raw(&self) -> Result<sys::mori_rdma_endpoint_options> {
        Ok(sized!(mori_rdma_endpoint_options {
            timeout_ms: self.timeout.map_or(Ok(0), ffi::milliseconds)?,
            port: int("port", self.port)?,
            send_depth: int("send_depth", self.send_depth)?,
            receive_depth: int("receive_depth", self.receive_depth)?,
            inline_bytes: int("inline_bytes", self.inline_bytes)?,
            traffic_class: self.traffic_class.into(),
            service_level: self.service_level.into(),
            gid_index: self.gid_index.unwrap_or(0).into(),
            flags: (self.chosen | self.gid_index.map_or(0, |_| sys::MORI_RDMA_ENDPOINT_GID_INDEX))
                as u32,
        }))
    }
}

/// One end of a reliable connection. An endpoint's first failure is permanent, and fails all its
/// requests. Once the endpoint is dropped, its requests give no more completions.
#[derive(Debug)]
pub struct Endpoint {
    handle: Handle<sys::mori_rdma_endpoint>,
    // Declared after `handle`, so that the NIC has stopped when the requests release their memory.
    requests: EndpointPending,
}

impl Endpoint {
    /// Creates an endpoint on the context of `queue`. The endpoint's completions go to `queue`.
    pub fn new(queue: &Queue, options: &EndpointOptions) -> Result<Self> {
        let options = options.raw()?;
        // SAFETY: All pointers are valid.
        let handle = unsafe {
            Handle::new(sys::mori_rdma_endpoint_destroy, |to| {
                sys::mori_rdma_endpoint_create(queue.handle.raw(), &options, to)
            })
        }?;
        Ok(Self { requests: queue.pending.open(info_of(&handle).number), handle })
    }

    /// The bytes to give to the peer's [`connect`](Self::connect).
    pub fn handle(&self) -> &[u8] {
        let lent = info_of(&self.handle).handle;
        // SAFETY: The bytes live as long as the endpoint.
        unsafe { slice::from_raw_parts(lent.data.cast(), lent.bytes as usize) }
    }

    /// The number that names this endpoint in its completions.
    pub fn number(&self) -> u32 {
        info_of(&self.handle).number
    }

    /// The longest slice that can be a request's [`Source`](super::Source).
    pub fn inline_bytes(&self) -> usize {
        info_of(&self.handle).inline_bytes as usize
    }

    /// Connects the endpoint. Both sides call this, each with the other's [`handle`](Self::handle).
    /// The call does not wait for the peer: a request that arrives before the peer has connected is
    /// repeated for about 2 s.
    pub fn connect(&self, handle: &[u8]) -> Result<()> {
        // SAFETY: Both pointers are valid for the call.
        check(unsafe { sys::mori_rdma_endpoint_connect(self.handle.raw(), ffi::host(handle)) })
    }

    /// Starts the requests in order. An error means that none has started.
    ///
    /// While the send queue is full the call waits, and a timeout or an interrupt then fails the
    /// endpoint. Receives never wait, and can be posted before connecting.
    pub fn post(&self, requests: &[Request]) -> Result<()> {
        let (raw, tickets) = self.enter(requests)?;
        // SAFETY: The requests borrow what these point to. Afterwards the NIC reaches only
        // registered memory, which its region keeps.
        let posted = check(unsafe {
            sys::mori_rdma_endpoint_post(self.handle.raw(), raw.as_ptr(), raw.len() as i64, EACH)
        });
        match posted {
            Ok(()) => self.requests.confirm(tickets),
            Err(_) => self.requests.withdraw(tickets),
        }
        posted
    }

    /// Posts any request but a receive, and waits for it. The request gives the queue no
    /// completion.
    pub fn execute(&self, request: Request) -> Result<()> {
        let (raw, tickets) = self.enter(&[request])?;
        // SAFETY: The request borrows what it points to, and the NIC reaches only registered
        // memory, which its region keeps.
        let done = check(unsafe {
            sys::mori_rdma_endpoint_execute(self.handle.raw(), raw.as_ptr(), EACH)
        });
        match done {
            Ok(()) => self.requests.executed(tickets.start),
            Err(_) => self.requests.withdraw(tickets),
        }
        done
    }

    /// Gives the endpoint's failure, and waits for nothing.
    pub fn check(&self) -> Result<()> {
        // SAFETY: The pointer is valid.
        check(unsafe { sys::mori_rdma_endpoint_check(self.handle.raw()) })
    }

    /// Fails the endpoint, so that its requests complete without waiting for the peer.
    pub fn abort(&self) {
        // SAFETY: The pointer is valid.
        unsafe { sys::mori_rdma_endpoint_abort(self.handle.raw()) };
    }

    fn enter(&self, requests: &[Request]) -> Result<(Vec<sys::mori_rdma_request>, Range<u64>)> {
        let claims = requests.iter().map(Request::claim).collect::<Result<_>>()?;
        let mut raw: Vec<_> = requests.iter().map(|request| request.0).collect();
        let tickets = self.requests.enter(&mut raw, claims);
        Ok((raw, tickets))
    }
}

fn info_of(endpoint: &Handle<sys::mori_rdma_endpoint>) -> sys::mori_rdma_endpoint_info {
    let mut info = sized!(mori_rdma_endpoint_info {});
    // SAFETY: Both pointers are valid.
    check(unsafe { sys::mori_rdma_endpoint_get_info(endpoint.raw(), &mut info) })
        .expect("a valid endpoint");
    info
}
