//! RDMA between any two processes, with no communicator. `docs/verbs.md` is the guide.
//!
//! Each side opens a [`Context`], registers [`Region`]s, and makes an [`Endpoint`] on a [`Queue`].
//! It gives the other its endpoint's handle and its regions' descriptors, by any means. Then it
//! posts [`Request`]s, and polls for their [`Completion`]s.

mod context;
mod endpoint;
mod pending;
mod queue;
mod region;
mod request;

pub use context::{Context, Port, ports};
pub use endpoint::{Endpoint, EndpointOptions};
pub use queue::{Completion, Queue};
pub use region::{Access, Part, Region, RemotePlace, RemoteRegion};
pub use request::{Op, Request, Source};
