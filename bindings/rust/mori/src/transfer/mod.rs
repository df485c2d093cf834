//! Reads and writes between programs that come and go, with no communicator. `docs/transfers.md`
//! is the guide.
//!
//! Each side makes an [`Agent`] and registers [`Region`]s. One gives the other a region's
//! descriptor, by any means. The other side attaches the region, posts [`Pieces`], and waits for
//! the [`Transfer`]. Names and messages are any bytes.

mod agent;
mod batch;
mod link;
mod notices;
mod options;
mod region;
mod wait;

pub use agent::Agent;
pub use batch::{Batch, Direction, Pieces, PostOptions};
pub use link::Link;
pub use notices::{LostPeer, Notification};
pub use options::{AgentOptions, LinkChoice};
pub(crate) use region::Registration;
pub use region::{Access, Region, RemoteRegion};
pub use wait::Transfer;
