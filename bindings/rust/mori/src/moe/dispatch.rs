//! The arguments of a dispatch.

use super::arguments::{flag, optional_input, optional_output};
use super::{Placement, Route};
use crate::access::Access;
use crate::claims::Use;
use crate::ffi::{int, sized};
use crate::moved_type::MovedType;
use crate::span::Span;
use crate::work::Work;
use crate::{Buffer, DType, Element, Plain, Result, View, sys};

/// A type of expert ids.
pub trait ExpertId: Element {}
impl ExpertId for i32 {}
impl ExpertId for i64 {}

/// What [`Slot::dispatch`](super::Slot::dispatch) sends.
///
/// A rank with no tokens gives empty buffers for its tokens' arrays, and all else as the other
/// ranks do.
#[derive(Clone, Debug)]
#[must_use]
pub struct Dispatch<'a> {
    tokens: &'a Span,
    token_type: MovedType,
    hidden: usize,
    /// The ids and their type, or `None` in a replay.
    expert_ids: Option<(&'a Span, DType)>,
    route: &'a Route,
    weights: Option<&'a Span>,
    scales: Option<&'a Span>,
    scale_bytes: usize,
    scale_type: Option<MovedType>,
    column_scales: bool,
    quantize: Option<DType>,
    power_of_two: bool,
    placement: Option<&'a Placement>,
    load: Option<&'a Span>,
    expert_capacity: usize,
}

impl<'a> Dispatch<'a> {
    /// Sends `tokens`, `[tokens, hidden]`, to the experts `expert_ids`, `[tokens, top_k]`, and fills
    /// `route`. A negative id is an unused slot. The ids must not be in symmetric memory.
    ///
    /// The tokens can be of any type whose rows fit in the plan's. All ranks give the same type.
    pub fn new<T: Plain, I: ExpertId>(
        tokens: &'a View<T>,
        expert_ids: &'a View<I>,
        route: &'a Route,
    ) -> Self {
        Self { expert_ids: Some((&expert_ids.span, I::DTYPE)), ..Self::replay(tokens, route) }
    }

    /// Sends `tokens` along a route that is already filled, as a backward pass does. A replay takes
    /// no weights, placement or load, and delivers no ids, weights or sources.
    pub fn replay<T: Plain>(tokens: &'a View<T>, route: &'a Route) -> Self {
        Self {
            tokens: &tokens.span,
            token_type: MovedType::of::<T>(),
            hidden: 0,
            expert_ids: None,
            route,
            weights: None,
            scales: None,
            scale_bytes: 0,
            scale_type: None,
            column_scales: false,
            quantize: None,
            power_of_two: false,
            placement: None,
            load: None,
            expert_capacity: 0,
        }
    }

    /// Sets the number of elements in a row. By default the plan's `hidden`.
    pub fn hidden(self, hidden: usize) -> Self {
        Self { hidden, ..self }
    }

    /// Sets the routing weights, `[tokens, top_k]`. By default all are 1.
    pub fn weights(self, weights: &'a View<f32>) -> Self {
        Self { weights: Some(&weights.span), ..self }
    }

    /// Sets the tokens' scales, `[tokens, per_token]`, which travel as they are. All ranks give the
    /// same type.
    pub fn scales<S: Plain>(self, scales: &'a View<S>, per_token: usize) -> Self {
        let scale_bytes = per_token.saturating_mul(size_of::<S>());
        let scale_type = Some(MovedType::of::<S>());
        Self { scales: Some(&scales.span), scale_bytes, scale_type, ..self }
    }

    /// Sets whether scales arrive column-major, as `[32-bit words of a row, rows]`.
    pub fn column_scales(self, column_scales: bool) -> Self {
        Self { column_scales, ..self }
    }

    /// Turns bfloat16 tokens into an FP8 e4m3 type, with an `f32` scale for every 128 values.
    pub fn quantize(self, dtype: DType) -> Self {
        Self { quantize: Some(dtype), ..self }
    }

    /// Sets whether the scales that [`quantize`](Self::quantize) makes are rounded up to a power of
    /// two.
    pub fn power_of_two(self, power_of_two: bool) -> Self {
        Self { power_of_two, ..self }
    }

    /// Sets which rank has which experts. By default the experts lie on the ranks [in
    /// runs](super::Plan::experts_of).
    pub fn placement(self, placement: &'a Placement) -> Self {
        Self { placement: Some(placement), ..self }
    }

    /// Sets `[num_experts]` counters of the experts' load. Each grows by the number of this rank's
    /// top-k slots that name its expert.
    pub fn load(self, load: &'a Buffer<i64>) -> Self {
        Self { load: Some(&load.span), ..self }
    }

    /// Sets the rows for each expert in this dispatch: at most the plan's `expert_capacity`, which
    /// is the default. The rows then arrive at the start of the slot's arrays, as in a plan with
    /// this capacity. For a replay, give the capacity of the dispatch that filled the route.
    pub fn expert_capacity(self, expert_capacity: usize) -> Self {
        Self { expert_capacity, ..self }
    }

    pub(super) fn raw(
        &self,
        plan_hidden: usize,
        work: &mut Work,
    ) -> Result<sys::mori_dispatch_args> {
        let hidden = if self.hidden == 0 { plan_hidden } else { self.hidden };
        if let Some((ids, _)) = self.expert_ids {
            work.uses("expert_ids", ids, Access::Index)?;
        }
        Ok(sized!(mori_dispatch_args {
            tokens: work.reads("tokens", self.tokens)?,
            hidden: int("hidden", hidden.saturating_mul(self.token_type.units()))?,
            dtype: self.token_type.raw()?,
            id_dtype: self.expert_ids.map_or(0, |(_, dtype)| dtype.raw()),
            expert_ids: self.expert_ids.map(|(ids, _)| ids.input()).unwrap_or_default(),
            weights: optional_input(work, "weights", self.weights)?,
            route: work.writes("the route", &self.route.0.span)?,
            scales: optional_input(work, "scales", self.scales)?,
            scale_bytes: int("scale_bytes", self.scale_bytes)?,
            placement: optional_input(work, "the placement", self.placement.map(|p| &p.0.span))?,
            load: optional_output(work, "load", self.load)?,
            quantize: self.quantize.map_or(0, DType::raw),
            flags: flag(self.expert_ids.is_none(), sys::MORI_DISPATCH_REPLAY)
                | flag(self.power_of_two, sys::MORI_DISPATCH_POWER_OF_TWO)
                | flag(self.column_scales, sys::MORI_DISPATCH_COLUMN_SCALES),
            scale_dtype: self.scale_type.map_or(Ok(0), MovedType::raw)?,
            expert_capacity: int("expert_capacity", self.expert_capacity)?,
        }))
    }

    /// What a send leaves for its receive to use.
    pub(super) fn kept(&self) -> Vec<Use> {
        vec![self.route.0.span.used("the route", Access::Write)]
    }
}
