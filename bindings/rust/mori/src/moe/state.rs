//! The part of a plan that its slots share.

use crate::claims::Holder;
use crate::ffi::Handle;
use crate::{Communicator, sys};

/// What a plan's slots, views and queued work keep alive.
#[derive(Debug)]
pub(super) struct PlanState {
    pub handle: Handle<sys::mori_moe>,
    pub comm: Communicator,
    /// The elements of a row, for a dispatch that gives no width.
    pub hidden: usize,
    /// Holds a slot's combine buffer while peers may be reading it.
    pub peers: Holder,
}
