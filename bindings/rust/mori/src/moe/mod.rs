//! Dispatch and combine for a mixture of experts. `docs/moe.md` describes the exchange.
//!
//! A [`Plan`] has the buffers, in one or more [`Slot`]s. A [`Dispatch`] sends each token to its
//! experts' ranks, where it is [`Received`], and fills a [`Route`]. A [`Combine`] follows that route
//! back, and sums what the experts have made of each token.

mod arguments;
mod combine;
mod dispatch;
mod options;
mod placement;
mod plan;
mod received;
mod route;
mod slot;
mod state;

pub use combine::Combine;
pub use dispatch::{Dispatch, ExpertId};
pub use options::{Layout, PlanOptions};
pub use placement::Placement;
pub use plan::Plan;
pub use received::{ReceiveInto, Received};
pub use route::Route;
pub use slot::Slot;
