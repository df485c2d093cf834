//! What one call on a stream uses, as steps that a graph can repeat.

use std::ffi::c_void;
use std::sync::Arc;

use crate::claims::{Access, Holder, Resource, Use};
use crate::view::Span;
use crate::{Device, Error, Result, Stream, sys};

#[derive(Clone, Debug)]
pub(crate) enum Step {
    /// A claim of the stream, until that is synchronized.
    Use(Use),
    /// Starts a claim that outlasts the stream's. It follows a `Use` that has found no conflict.
    Hold(Holder, Use),
    /// Ends such a claim, if there is one.
    Release(Holder, Use),
    /// Passes such a claim, which there must be, to the stream: a receive follows its send.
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
                // First, so that no other stream can come between the two claims.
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

/// Collects a call's steps while its arguments are turned into pointers.
pub(crate) struct Work {
    device: Device,
    steps: Vec<Step>,
}

impl Work {
    pub fn on(device: Device) -> Self {
        Self { device, steps: Vec::with_capacity(8) }
    }

    pub fn add(&mut self, step: Step) {
        self.steps.push(step);
    }

    pub fn reads(&mut self, name: &'static str, span: &Span) -> Result<sys::mori_const_buffer> {
        self.uses(name, span, Access::Read).map(|()| span.input())
    }

    pub fn writes(&mut self, name: &'static str, span: &Span) -> Result<sys::mori_buffer> {
        self.uses(name, span, Access::Write).map(|()| span.output())
    }

    pub fn uses(&mut self, name: &'static str, span: &Span, access: Access) -> Result<()> {
        span.device.must_be(self.device, name)?;
        self.add(Step::Use(span.used(name, access)));
        Ok(())
    }

    /// Makes `call` with the stream's handle, unless a step is refused.
    pub fn enqueue(
        self,
        stream: &Stream,
        call: impl FnOnce(*mut c_void) -> sys::mori_status,
    ) -> Result<()> {
        stream.device().must_be(self.device, "the stream")?;
        self.check_indices()?;
        stream.enqueue(&self.steps, call)
    }

    /// A stream's own claims never conflict, but one call must not change its indices either.
    fn check_indices(&self) -> Result<()> {
        let with = |access| {
            self.steps.iter().filter_map(move |step| match step {
                Step::Use(used) if used.access == access => Some(used),
                _ => None,
            })
        };
        for index in with(Access::Index) {
            if let Some(output) = with(Access::Write).find(|output| output.overlaps(index)) {
                let message = format!("{} must not overlap {}", index.name, output.name);
                return Err(Error::invalid(message));
            }
        }
        Ok(())
    }
}
