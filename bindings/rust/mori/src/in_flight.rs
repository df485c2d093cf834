//! The local memory of transfers and RDMA requests, which no stream orders.
//!
//! The memory's `Resource` has the list of these operations, and no handle of the user's does, so
//! neither dropping nor forgetting a handle ends an operation early.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Weak};

use crate::access::{Access, overlap};

pub(crate) trait Operation: Debug + Send + Sync {
    /// Whether the operation has ended. Once true, it stays true. It waits for nothing.
    fn has_ended(&self) -> bool;
}

/// Work that ends when its last `Arc` is dropped.
impl Operation for Weak<()> {
    fn has_ended(&self) -> bool {
        self.strong_count() == 0
    }
}

/// What one transfer or request does with one resource.
#[derive(Clone, Debug)]
pub(crate) struct InFlight {
    pub ranges: Arc<[Range<usize>]>,
    pub access: Access,
    pub work: Arc<dyn Operation>,
}

impl InFlight {
    pub fn races_with(&self, range: &Range<usize>, access: Access) -> bool {
        self.access.conflicts_with(access) && self.ranges.iter().any(|own| overlap(own, range))
    }
}

/// The operations in flight on one resource. They do not refuse each other, since they move bytes
/// in any order anyway.
#[derive(Debug, Default)]
pub(crate) struct InFlightList {
    all: Vec<InFlight>,
    /// How many operations were left after the last sweep.
    swept: usize,
}

impl InFlightList {
    pub fn add(&mut self, operation: InFlight) {
        // Sweeping at each doubling keeps the cost of a post constant.
        if self.all.len() > 2 * self.swept {
            self.sweep();
        }
        self.all.push(operation);
    }

    pub fn race_with(&mut self, range: &Range<usize>, access: Access) -> bool {
        self.sweep();
        self.all.iter().any(|operation| operation.races_with(range, access))
    }

    fn sweep(&mut self) {
        self.all.retain(|operation| !operation.work.has_ended());
        // Orders the work that has ended before the caller's.
        fence(Ordering::Acquire);
        self.swept = self.all.len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Operation for bool {
        fn has_ended(&self) -> bool {
            *self
        }
    }

    #[test]
    fn those_that_have_ended_do_not_pile_up_behind_one_that_has_not() {
        let mut in_flight = InFlightList::default();
        for i in 0..1000 {
            let ranges = [i..i + 1, 0..0].into();
            in_flight.add(InFlight { ranges, access: Access::Write, work: Arc::new(i != 0) });
            assert!(in_flight.all.len() <= 3);
        }
        assert!(in_flight.race_with(&(0..1), Access::Read));
        assert!(!in_flight.race_with(&(1..1000), Access::Write));
    }
}
