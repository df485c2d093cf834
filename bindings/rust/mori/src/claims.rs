//! Who is using which memory, or which sequence of calls.
//!
//! A borrow ends when a call returns, or when its guard is forgotten, but the call's work goes on.
//! So work takes a claim on what it uses, for a holder such as its stream, and is refused if that
//! conflicts with another holder's. A claim lasts until its holder is dropped: forgetting one
//! leaves it in force.

use std::any::Any;
use std::ops::Range;
use std::sync::atomic::{Ordering, fence};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use crate::access::{Access, overlap};
use crate::in_flight::{InFlight, InFlightList};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) struct Holder(Arc<Reason>);

#[derive(Debug)]
struct Reason(&'static str);

impl Holder {
    /// `reason` follows the name of the claimed memory or object, in the error of a call that is
    /// refused.
    pub fn new(reason: &'static str) -> Self {
        Self(Arc::new(Reason(reason)))
    }
}

#[derive(Debug)]
struct Claim {
    holder: Weak<Reason>,
    range: Range<usize>,
    access: Access,
}

impl Claim {
    fn is_of(&self, holder: &Holder) -> bool {
        self.holder.as_ptr() == Arc::as_ptr(&holder.0)
    }
}

/// The work that a transfer or an RDMA request starts after.
#[derive(Clone, Copy)]
pub(crate) enum Follows<'a> {
    Nothing,
    Holder(&'a Holder),
    /// All work that could race with the operation, as unsafe code has promised.
    All,
}

impl Follows<'_> {
    fn covers(self, claim: &Claim) -> bool {
        match self {
            Self::Nothing => false,
            Self::Holder(holder) => claim.is_of(holder),
            Self::All => true,
        }
    }
}

/// Memory or an object that work can claim. It lives as long as its `Resource` does.
#[derive(Debug)]
pub(crate) struct Resource {
    claims: Mutex<Vec<Claim>>,
    /// Only locked while `claims` is.
    in_flight: Mutex<InFlightList>,
    _owner: Box<dyn Any + Send + Sync>,
}

// Nothing can panic while the claims are half changed, and the owner is only ever dropped.
impl std::panic::RefUnwindSafe for Resource {}

impl Resource {
    pub fn new(owner: impl Any + Send + Sync) -> Arc<Self> {
        Arc::new(Self {
            claims: Mutex::default(),
            in_flight: Mutex::default(),
            _owner: Box::new(owner),
        })
    }

    pub fn whole(self: &Arc<Self>, name: &'static str, access: Access) -> Use {
        Use { name, resource: self.clone(), range: 0..usize::MAX, access }
    }

    /// Records an operation as in flight, unless it races with work that it does not follow.
    pub fn admit(&self, operation: InFlight, follows: Follows<'_>) -> Result<()> {
        let claims = self.claims();
        for other in claims.iter().filter(|claim| !follows.covers(claim)) {
            if operation.races_with(&other.range, other.access)
                && let Some(reason) = other.holder.upgrade()
            {
                return Err(Error::precondition(format!("the local region {}", reason.0)));
            }
        }
        self.in_flight().add(operation);
        Ok(())
    }

    fn in_flight(&self) -> MutexGuard<'_, InFlightList> {
        self.in_flight.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn claims(&self) -> MutexGuard<'_, Vec<Claim>> {
        let mut claims = self.claims.lock().unwrap_or_else(PoisonError::into_inner);
        claims.retain(|claim| claim.holder.strong_count() > 0);
        // Orders the work of the holders that were dropped before the caller's.
        fence(Ordering::Acquire);
        claims
    }
}

/// What a call does with a range of a resource.
#[derive(Clone, Debug)]
pub(crate) struct Use {
    pub name: &'static str,
    pub resource: Arc<Resource>,
    pub range: Range<usize>,
    pub access: Access,
}

impl Use {
    pub fn overlaps(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.resource, &other.resource) && overlap(&self.range, &other.range)
    }

    pub fn claim(&self, holder: &Holder) -> Result<()> {
        self.claim_after(None, holder).map(drop)
    }

    /// Takes a claim for `holder`, ignoring the claims of `former`. Tells whether this is the
    /// holder's first claim on the resource.
    pub fn claim_after(&self, former: Option<&Holder>, holder: &Holder) -> Result<bool> {
        let mut claims = self.resource.claims();
        let is_own = |claim: &Claim| claim.is_of(holder) || former.is_some_and(|h| claim.is_of(h));
        for other in claims.iter().filter(|claim| !is_own(claim)) {
            if overlap(&other.range, &self.range)
                && other.access.conflicts_with(self.access)
                && let Some(reason) = other.holder.upgrade()
            {
                return Err(Error::precondition(format!("{} {}", self.name, reason.0)));
            }
        }
        if self.resource.in_flight().race_with(&self.range, self.access) {
            return Err(Error::precondition(format!(
                "{} is in use by a transfer or an RDMA request, which must be waited for first",
                self.name
            )));
        }
        let first = !claims.iter().any(|claim| claim.is_of(holder));
        // Ranges that touch become one, so that a loop does not make the list grow.
        let mut new = self.for_holder(holder);
        claims.retain(|old| {
            let joins = old.is_of(holder)
                && old.access == new.access
                && old.range.start <= new.range.end
                && new.range.start <= old.range.end;
            if joins {
                new.range = old.range.start.min(new.range.start)..old.range.end.max(new.range.end);
            }
            !joins
        });
        claims.push(new);
        Ok(first)
    }

    /// Adds or removes exactly this claim, whatever other claims there are. Tells whether the claim
    /// was held before.
    pub fn set_held(&self, holder: &Holder, held: bool) -> bool {
        let mut claims = self.resource.claims();
        let found = claims.iter().position(|claim| {
            claim.is_of(holder) && claim.range == self.range && claim.access == self.access
        });
        match found {
            None if held => claims.push(self.for_holder(holder)),
            Some(index) if !held => drop(claims.swap_remove(index)),
            _ => {}
        }
        found.is_some()
    }

    fn for_holder(&self, holder: &Holder) -> Claim {
        Claim { holder: Arc::downgrade(&holder.0), range: self.range.clone(), access: self.access }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loop_over_a_buffer_leaves_one_claim() {
        let (resource, holder) = (Resource::new(()), Holder::new("is taken"));
        for start in (0..100).step_by(2).chain((1..100).step_by(2)) {
            let part = Use { range: start..start + 1, ..resource.whole("it", Access::Write) };
            assert_eq!(part.claim_after(None, &holder).unwrap(), start == 0);
        }
        let ranges: Vec<_> = resource.claims().iter().map(|claim| claim.range.clone()).collect();
        assert_eq!((ranges.len(), &ranges[0]), (1, &(0..100)));
        drop(holder);
        assert!(resource.claims().is_empty());
    }
}
