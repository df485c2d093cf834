//! The ways to use memory, and which of them conflict.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Access {
    Read,
    /// A read of values that become addresses, so not even a peer may change them meanwhile.
    Index,
    Write,
    /// Peers can write the memory at any time.
    PeerWrite,
    /// Peers may be reading the memory.
    PeerRead,
    /// A write by the library, which first waits for the peers that are reading.
    WriteAfterPeers,
}

impl Access {
    pub fn conflicts_with(self, other: Self) -> bool {
        use Access::*;
        match (self, other) {
            (PeerWrite, access) | (access, PeerWrite) => access == Index,
            (PeerRead, access) | (access, PeerRead) => access == Write,
            (Read | Index, Read | Index) => false,
            _ => true,
        }
    }
}

pub(crate) fn overlap(a: &Range<usize>, b: &Range<usize>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}
