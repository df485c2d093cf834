//! A plan's set-up, and the making of routes and placements, whose sizes the plan decides.

use std::ops::Range;
use std::sync::Arc;

use super::placement::table;
use super::state::PlanState;
use super::{Placement, PlanOptions, Route, Slot};
use crate::claims::Holder;
use crate::error::{Result, check};
use crate::ffi::{self, Handle, sized};
use crate::stream::not_capturing;
use crate::work::Work;
use crate::{Buffer, Communicator, Stream, sys};

/// The buffers of a MoE exchange, which any number of layers can share.
#[derive(Debug)]
pub struct Plan {
    state: Arc<PlanState>,
    options: PlanOptions,
    slots: Vec<Slot>,
}

impl Plan {
    /// Creates a plan among the ranks of `comm`. Collective.
    pub fn new(comm: &Communicator, options: &PlanOptions) -> Result<Self> {
        not_capturing()?;
        let (given, mut completed) = (options.raw()?, sized!(mori_moe_options {}));
        // SAFETY: All pointers are valid.
        let handle = unsafe {
            let create = |moe| sys::mori_moe_create(comm.raw(), &given, moe);
            let handle = Handle::new(sys::mori_moe_destroy, create)?;
            check(sys::mori_moe_get_options(handle.raw(), &mut completed))?;
            handle
        };
        let peers = Holder::new("may be read by peers until its slot receives the next dispatch");
        let state =
            Arc::new(PlanState { handle, comm: comm.clone(), hidden: options.hidden, peers });
        let slots = (0..completed.slots).map(|slot| Slot::new(&state, slot));
        Ok(Self {
            slots: slots.collect::<Result<_>>()?,
            options: options.completed(&completed)?,
            state,
        })
    }

    /// The plan's options, with the defaults filled in and `blocks` lowered to what fits on the
    /// device.
    pub fn options(&self) -> &PlanOptions {
        &self.options
    }

    /// The slot to make calls on. Every plan has slot 0.
    ///
    /// # Panics
    ///
    /// If there is no such slot.
    #[track_caller]
    pub fn slot(&self, index: usize) -> &Slot {
        &self.slots[index]
    }

    /// The experts that `rank` has in a dispatch with no placement.
    pub fn experts_of(&self, rank: usize) -> Result<Range<usize>> {
        let (rank, mut begin, mut end) = (ffi::int("rank", rank)?, 0, 0);
        // SAFETY: All pointers are valid.
        check(unsafe { sys::mori_moe_experts_of(self.raw(), rank, &mut begin, &mut end) })?;
        Ok(begin as usize..end as usize)
    }

    fn raw(&self) -> *mut sys::mori_moe {
        self.state.handle.raw()
    }
}

impl Route {
    /// Allocates a route for up to `tokens` tokens. It waits for the stream.
    pub fn new(plan: &Plan, tokens: usize, stream: &Stream) -> Result<Self> {
        let tokens = ffi::int("tokens", tokens)?;
        // SAFETY: Both pointers are valid.
        let bytes = ffi::get(|to| unsafe { sys::mori_moe_route_bytes(plan.raw(), tokens, to) })?;
        Buffer::zeros(bytes as usize, stream).map(Self)
    }
}

impl Placement {
    /// Allocates a placement, and [writes](Self::write) it.
    pub fn new(plan: &Plan, experts: &[impl AsRef<[i32]>], stream: &Stream) -> Result<Self> {
        // SAFETY: Both pointers are valid.
        let bytes = ffi::get(|bytes| unsafe { sys::mori_moe_placement_bytes(plan.raw(), bytes) })?;
        let placement = Self(Buffer::zeros(bytes as usize, stream)?);
        placement.write(plan, experts, stream)?;
        Ok(placement)
    }

    /// Fills the placement from a list of experts for each rank, where -1 leaves a local expert
    /// empty and an expert that comes twice has replicas. Graphs that use the placement then follow
    /// the new lists. The call waits for the stream.
    pub fn write(&self, plan: &Plan, experts: &[impl AsRef<[i32]>], stream: &Stream) -> Result<()> {
        not_capturing()?;
        let table = table(experts, plan.state.comm.size(), plan.options().local_experts)?;
        let mut work = Work::on(plan.state.comm.device());
        let placement = work.writes("the placement", &self.0.span)?;
        let (table, length) = (table.as_ptr(), table.len() as i64);
        // SAFETY: The table has that length, and the call is done with it when it returns.
        work.enqueue(stream, |stream| unsafe {
            sys::mori_moe_write_placement(plan.raw(), table, length, placement, stream)
        })?;
        stream.synchronize()
    }
}
