//! Collects what one call uses, and queues that call on a stream.

use std::ffi::c_void;

use crate::access::Access;
use crate::span::Span;
use crate::steps::Step;
use crate::{Device, Error, Result, Stream, sys};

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
