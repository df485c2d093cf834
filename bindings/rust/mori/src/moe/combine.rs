//! The arguments of a combine.

use super::Route;
use super::arguments::{flag, optional_input, optional_output};
use crate::access::Access;
use crate::claims::Use;
use crate::ffi::{int, sized};
use crate::span::Span;
use crate::work::Work;
use crate::{Buffer, DType, Element, Result, View, sys};

/// What [`Slot::combine`](super::Slot::combine) sums, and where to.
#[derive(Clone, Debug)]
#[must_use]
pub struct Combine<'a> {
    expert_output: &'a Span,
    route: &'a Route,
    out: &'a Span,
    dtype: DType,
    hidden: usize,
    unweighted: bool,
    weights: Option<&'a Span>,
    gradient_rows: Option<&'a Span>,
    gradients: Option<&'a Span>,
}

impl<'a> Combine<'a> {
    /// A combine that sums rows of `expert_output` along `route` into `out`, which is
    /// `[the route's tokens, hidden]`. Row `i` of `expert_output` answers received row `i`. The
    /// rows cost no copy if they start at the slot's [combine buffer](super::Slot::combine_buffer).
    pub fn new<T: Element>(
        expert_output: &'a View<T>,
        route: &'a Route,
        out: &'a Buffer<T>,
    ) -> Self {
        Self {
            expert_output: &expert_output.span,
            route,
            out: &out.span,
            dtype: T::DTYPE,
            hidden: 0,
            unweighted: false,
            weights: None,
            gradient_rows: None,
            gradients: None,
        }
    }

    /// Sets the number of elements in a row. By default the plan's `hidden`.
    pub fn hidden(self, hidden: usize) -> Self {
        Self { hidden, ..self }
    }

    /// Sets whether the expert layout sums the rows without multiplying them by weights.
    pub fn unweighted(self, unweighted: bool) -> Self {
        Self { unweighted, ..self }
    }

    /// In the expert layout, sets weights to use in place of the dispatched ones:
    /// `[tokens, top_k]`.
    pub fn weights(self, weights: &'a View<f32>) -> Self {
        Self { weights: Some(&weights.span), ..self }
    }

    /// Makes the combine also return the weights' gradients: from `rows`, which has the gradients
    /// for each row of expert output, to `out`, which is `[tokens, top_k]`. All ranks must ask for
    /// this.
    pub fn weight_gradients(self, rows: &'a View<f32>, out: &'a Buffer<f32>) -> Self {
        Self { gradient_rows: Some(&rows.span), gradients: Some(&out.span), ..self }
    }

    pub(super) fn raw(&self, work: &mut Work) -> Result<sys::mori_combine_args> {
        Ok(sized!(mori_combine_args {
            expert_output: work.reads("expert_output", self.expert_output)?,
            route: work.reads("the route", &self.route.0.span)?,
            out: work.writes("out", self.out)?,
            hidden: int("hidden", self.hidden)?,
            dtype: self.dtype.raw(),
            flags: flag(self.unweighted, sys::MORI_COMBINE_UNWEIGHTED)
                | flag(self.gradients.is_some(), sys::MORI_COMBINE_WEIGHT_GRADIENTS),
            weights: optional_input(work, "weights", self.weights)?,
            weight_gradient_rows: optional_input(work, "weight_gradient_rows", self.gradient_rows)?,
            weight_gradients: optional_output(work, "weight_gradients", self.gradients)?,
        }))
    }

    /// What a send leaves for its receive to use.
    pub(super) fn kept(&self) -> Vec<Use> {
        let mut kept = vec![
            self.route.0.span.used("the route", Access::Read),
            self.out.used("out", Access::Write),
        ];
        kept.extend(self.weights.map(|span| span.used("weights", Access::Read)));
        kept.extend(self.gradients.map(|span| span.used("weight_gradients", Access::Write)));
        kept
    }
}
