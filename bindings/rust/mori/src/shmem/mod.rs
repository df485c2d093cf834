//! One-sided puts, gets, atomics and waits on [symmetric memory](crate::Symmetric).
//!
//! The calls of a [`Shmem`] block, and take host slices. Those of [`Shmem::on`] are queued on a
//! stream, and take device buffers. `docs/shmem.md` has the memory model.

mod blocking;
mod handle;
mod on_stream;
mod place;
mod signal;
mod words;

pub use handle::{Context, Shmem};
pub use on_stream::OnStream;
pub use place::{Place, SymmetricPtr};
pub use signal::Signal;
pub use words::{AtomicOp, Compare, Word};
