//! What a communicator or an agent counts.

use std::time::Duration;

use crate::error::{Result, check};
use crate::ffi::sized;
use crate::sys;

/// What has been counted for one peer. `docs/diagnosis.md` says what counts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counters {
    /// The number of calls or transfers.
    pub operations: u64,
    /// The bytes of payload.
    pub bytes: u64,
    /// The bytes that went by TCP or RDMA.
    pub network_bytes: u64,
    /// How often a send was tried again: its link was full, or a rail had failed.
    pub retries: u64,
    /// The time spent waiting for the peer.
    pub wait: Duration,
}

impl Counters {
    pub(crate) fn read(
        fill: impl FnOnce(&mut sys::mori_counters) -> sys::mori_status,
    ) -> Result<Self> {
        let mut raw = sized!(mori_counters {});
        check(fill(&mut raw))?;
        Ok(Self {
            operations: raw.operations as u64,
            bytes: raw.bytes as u64,
            network_bytes: raw.network_bytes as u64,
            retries: raw.retries as u64,
            wait: Duration::from_nanos(raw.wait_ns as u64),
        })
    }
}
