//! Where a dispatch has sent each token.

use crate::Buffer;

/// Device memory that a dispatch fills with all that a combine or a replay needs.
///
/// Any number can be alive, and each can be filled again. Kernels take addresses from it, so its
/// contents are out of reach.
#[derive(Debug)]
pub struct Route(pub(super) Buffer<u8>);
