//! The claims that a call takes on its stream, as steps that a graph can repeat.

use std::sync::Arc;

use crate::claims::{Holder, Resource, Use};
use crate::{Error, Result};

#[derive(Clone, Debug)]
pub(crate) enum Step {
    /// A claim of the stream, until that is synchronized.
    Use(Use),
    /// Starts a claim that outlasts the stream's. It follows a `Use` that has found no conflict.
    Hold(Holder, Use),
    /// Ends a claim that `Hold` has started, if there is one.
    Release(Holder, Use),
    /// Passes a claim that `Hold` has started, which there must be, to the stream: a receive
    /// follows its send.
    Resume(Holder, Use),
}

/// A stream's claims, and what they keep alive.
pub(crate) struct InUse {
    holder: Holder,
    resources: Vec<Arc<Resource>>,
}

impl InUse {
    pub fn new() -> Self {
        let holder = Holder::new("is in use on another stream, which must be synchronized first");
        Self { holder, resources: Vec::new() }
    }

    pub fn holder(&self) -> &Holder {
        &self.holder
    }

    /// Takes the steps and makes the call. If either is refused, the holds are as they were, while
    /// the stream keeps the claims that it has got.
    pub fn admit(&mut self, steps: &[Step], call: impl FnOnce() -> Result<()>) -> Result<()> {
        let mut changed = Vec::new();
        let result = steps.iter().try_for_each(|step| self.take(step, &mut changed));
        result.and_then(|()| call()).inspect_err(|_| {
            for (holder, used, before) in changed.into_iter().rev() {
                used.set_held(holder, before);
            }
        })
    }

    fn take<'a>(
        &mut self,
        step: &'a Step,
        changed: &mut Vec<(&'a Holder, &'a Use, bool)>,
    ) -> Result<()> {
        let (holder, used, held) = match step {
            Step::Use(used) => return self.claim(used, None),
            Step::Hold(holder, used) => (holder, used, true),
            Step::Release(holder, used) => (holder, used, false),
            Step::Resume(holder, used) => {
                // The stream claims before the hold ends, so that no other stream can come between
                // the two.
                self.claim(used, Some(holder))?;
                (holder, used, false)
            }
        };
        let before = used.set_held(holder, held);
        changed.push((holder, used, before));
        if matches!(step, Step::Resume(..)) && !before {
            return Err(Error::precondition("the send that this receive belongs to has not run"));
        }
        Ok(())
    }

    fn claim(&mut self, used: &Use, after: Option<&Holder>) -> Result<()> {
        if used.claim_after(after, &self.holder)? {
            self.resources.push(used.resource.clone());
        }
        Ok(())
    }
}
