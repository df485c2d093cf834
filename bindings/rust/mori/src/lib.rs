//! Communication between GPUs: [MoE dispatch and combine](moe), [`Collectives`] and
//! [SHMEM](shmem), on NVIDIA and AMD GPUs and on the CPU. [`transfer`] moves bytes between
//! programs that come and go, [`rdma`] drives a NIC directly, and [`queue`] lets your kernels do
//! that.
//!
//! ```
//! use mori::{Buffer, Collectives, Communicator, CommunicatorOptions, ReduceOp, Stream};
//!
//! let comm = Communicator::from_env(&CommunicatorOptions::new())?;
//! let stream = Stream::new(comm.device())?;
//! let data = Buffer::from_slice(&[1.0f32, 2.0], &stream)?;
//! Collectives::new(&comm)?.all_reduce(&data, &data, ReduceOp::Sum, &stream)?;
//! comm.synchronize(&stream)?;
//! assert_eq!(data.to_vec(&stream)?[0], comm.size() as f32);
//! # Ok::<(), mori::Error>(())
//! ```
//!
//! A call that is *collective* is made by all ranks, in the same order. One that takes a
//! [`Stream`] only queues its work there, unless it says that it waits.
//!
#![doc = include_str!("safety.md")]
#![deny(missing_docs, missing_debug_implementations)]

mod access;
mod bootstrap;
mod buffer;
mod claims;
mod collectives;
mod communicator;
mod counters;
mod device;
mod element;
mod error;
mod ffi;
mod floats;
mod graph;
mod in_flight;
mod interrupt;
mod log;
pub mod moe;
mod moved_type;
mod plain;
pub mod queue;
pub mod rdma;
mod setters;
pub mod shmem;
mod span;
mod steps;
mod stream;
mod symmetric;
pub mod transfer;
mod view;
mod work;

use mori_sys as sys;

pub use bootstrap::{CommunicatorOptions, JobInfo, UniqueId};
pub use buffer::Buffer;
pub use collectives::{Algorithm, Collectives, CollectivesOptions, Portions, ReduceOp};
pub use communicator::{Communicator, Survivors};
pub use counters::Counters;
pub use device::{Device, DeviceKind};
pub use element::{DType, Element};
pub use error::{Error, ErrorKind, Result};
pub use floats::{Bf16, F8E4M3Fn, F8E4M3Fnuz, F8E5M2, F16};
pub use graph::Graph;
pub use interrupt::with_interrupt_check;
pub use log::{LogLevel, LogRecord, log_to_stderr, set_log_callback};
pub use plain::Plain;
pub use stream::Stream;
pub use symmetric::{FreeError, Symmetric};
pub use view::View;

/// The version of the library that is loaded, such as `"1.0.0"`.
pub fn version() -> &'static str {
    // SAFETY: The string is a constant of the library.
    unsafe { ffi::static_str(sys::mori_version()) }
}

#[cfg(doctest)]
#[doc = include_str!("../manual.md")]
struct Manual;
