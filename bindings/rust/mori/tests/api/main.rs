//! The crate as its users see it, with ranks as threads on the CPU.

mod buffers;
mod collectives;
mod communicators;
mod graphs;
mod in_use;
mod log;
mod moe;
mod moe_split;
mod queues;
mod rdma;
mod shmem;
mod support;
mod symmetric;
mod transfers;
