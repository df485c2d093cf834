//! Dispatch and combine for a mixture of experts. `docs/moe.md` describes the exchange.
//!
//! A [`Plan`] has the buffers, in one or more [`Slot`]s. A [`Dispatch`] sends each token to its
//! experts' ranks, where it is [`Received`], and fills a [`Route`]. A [`Combine`] follows that route
//! back, and sums what the experts have made of each token.

mod combine;
mod dispatch;
mod options;
mod placement;
mod plan;
mod received;
mod route;
mod scales;
mod slot;

pub use combine::Combine;
pub use dispatch::{Dispatch, ExpertId};
pub use options::{Layout, PlanOptions};
pub use placement::Placement;
pub use plan::Plan;
pub use received::{ReceiveInto, Received};
pub use route::Route;
pub use slot::Slot;

use crate::view::Span;
use crate::work::Work;
use crate::{Result, sys};

/// The library takes null for an input that was not given. One that is only empty gets an address,
/// so that its size is checked.
fn optional_input(
    work: &mut Work,
    name: &'static str,
    span: Option<&Span>,
) -> Result<sys::mori_const_buffer> {
    let Some(span) = span else { return Ok(Default::default()) };
    let input = work.reads(name, span)?;
    let nowhere = sys::mori_const_buffer { data: std::ptr::dangling::<u64>().cast(), bytes: 0 };
    Ok(if input.bytes == 0 { nowhere } else { input })
}

/// The same for an output.
fn optional_output(
    work: &mut Work,
    name: &'static str,
    span: Option<&Span>,
) -> Result<sys::mori_buffer> {
    let Some(span) = span else { return Ok(Default::default()) };
    let output = work.writes(name, span)?;
    let nowhere = sys::mori_buffer { data: std::ptr::dangling_mut::<u64>().cast(), bytes: 0 };
    Ok(if output.bytes == 0 { nowhere } else { output })
}

fn flag(set: bool, bit: i32) -> u32 {
    if set { bit as u32 } else { 0 }
}
