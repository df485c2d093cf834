//! Sets up endpoints whose requests your own kernels post. `docs/queues.md` is the guide.
//!
//! Each side opens a [`Context`], registers [`Region`]s, and makes an [`Endpoint`]. It gives the
//! other its endpoint's handle and its regions' remote [`Address`]es, by any means. A kernel that
//! includes `mori_device.h` then takes the endpoint's [`QueueView`] and the addresses by value.

mod context;
mod endpoint;
mod region;

pub use context::Context;
pub use endpoint::{Endpoint, EndpointOptions, QueueView, RegionAddresses};
pub use region::{Address, Region};
