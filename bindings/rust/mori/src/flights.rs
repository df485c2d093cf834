//! The local memory of transfers and RDMA requests, which no stream orders.
//!
//! The memory's resource has these, and not a handle of the user's, so neither dropping nor
//! forgetting a handle ends one early.

use std::fmt::Debug;
use std::ops::Range;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Weak};

use crate::access::{Access, overlap};

pub(crate) trait Underway: Debug + Send + Sync {
    /// Once it is true, it stays so. It waits for nothing.
    fn has_ended(&self) -> bool;
}

/// Work that ends when its last `Arc` is dropped.
impl Underway for Weak<()> {
    fn has_ended(&self) -> bool {
        self.strong_count() == 0
    }
}

/// What one transfer or request does with one resource.
#[derive(Clone, Debug)]
pub(crate) struct Flight {
    pub ranges: Arc<[Range<usize>]>,
    pub access: Access,
    pub work: Arc<dyn Underway>,
}

impl Flight {
    pub fn races_with(&self, range: &Range<usize>, access: Access) -> bool {
        self.access.conflicts_with(access) && self.ranges.iter().any(|own| overlap(own, range))
    }
}

/// Those of a resource. They do not refuse each other, since they move bytes in any order anyway.
#[derive(Debug, Default)]
pub(crate) struct Flights {
    all: Vec<Flight>,
    /// How many were left after the last sweep.
    swept: usize,
}

impl Flights {
    pub fn add(&mut self, flight: Flight) {
        // Sweeping at each doubling keeps the cost of a post constant.
        if self.all.len() > 2 * self.swept {
            self.sweep();
        }
        self.all.push(flight);
    }

    pub fn race_with(&mut self, range: &Range<usize>, access: Access) -> bool {
        self.sweep();
        self.all.iter().any(|flight| flight.races_with(range, access))
    }

    fn sweep(&mut self) {
        self.all.retain(|flight| !flight.work.has_ended());
        // Orders the work that has ended before the caller's.
        fence(Ordering::Acquire);
        self.swept = self.all.len();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    impl Underway for bool {
        fn has_ended(&self) -> bool {
            *self
        }
    }

    #[test]
    fn those_that_have_ended_do_not_pile_up_behind_one_that_has_not() {
        let mut flights = Flights::default();
        for i in 0..1000 {
            let ranges = [i..i + 1, 0..0].into();
            flights.add(Flight { ranges, access: Access::Write, work: Arc::new(i != 0) });
            assert!(flights.all.len() <= 3);
        }
        assert!(flights.race_with(&(0..1), Access::Read));
        assert!(!flights.race_with(&(1..1000), Access::Write));
    }
}
