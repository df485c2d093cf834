//! A plan's calls, and what stays in use between a send and its receive.

use std::ffi::c_void;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard};

use super::state::PlanState;
use super::{Combine, Dispatch, ReceiveInto, Received};
use crate::access::Access;
use crate::claims::{Holder, Resource, Use};
use crate::error::{Error, Result, check};
use crate::ffi::{self, sized};
use crate::span::Span;
use crate::steps::Step;
use crate::work::Work;
use crate::{Buffer, Element, Stream, sys};

/// One of a plan's independent sets of buffers. All of its calls are collective.
///
/// A slot's calls go on one stream, until that stream is synchronized. Different slots can be used
/// at once, on different threads and streams.
#[derive(Debug)]
pub struct Slot {
    plan: Arc<PlanState>,
    index: i32,
    sequence: Arc<Resource>,
    received: Received,
    combine_buffer: Span,
    /// The send that awaits its receive. Like the library's state, it changes as calls are made or
    /// captured.
    sent: Mutex<Option<Sent>>,
}

/// A send that has had no receive. The library has kept pointers to `kept`.
#[derive(Debug)]
struct Sent {
    holder: Holder,
    kept: Vec<Use>,
}

impl Slot {
    pub(super) fn new(plan: &Arc<PlanState>, index: i32) -> Result<Self> {
        let (moe, device) = (plan.handle.raw(), plan.comm.device());
        let mut received = sized!(mori_moe_received {});
        // SAFETY: All pointers are valid.
        let buffer = unsafe {
            check(sys::mori_moe_get_received(moe, index, &mut received))?;
            ffi::get(|buffer| sys::mori_moe_combine_buffer(moe, index, buffer))?
        };
        Ok(Self {
            plan: plan.clone(),
            index,
            sequence: Resource::new(plan.clone()),
            received: Received::new(Resource::new(plan.clone()), device, &received),
            combine_buffer: Span::new(Resource::new(plan.clone()), device, buffer),
            sent: Mutex::default(),
        })
    }

    /// Where the slot's dispatches put their rows.
    pub fn received(&self) -> &Received {
        &self.received
    }

    /// Room for expert output, which a combine reads with no copy.
    ///
    /// From a [`combine_send`](Self::combine_send) until the slot has received its next dispatch,
    /// peers may be reading the combine buffer, and writes are refused.
    pub fn combine_buffer<T: Element>(&self) -> Buffer<T> {
        Buffer::new(self.combine_buffer.clone())
    }

    /// Sends each token to its experts' ranks.
    pub fn dispatch(&self, args: &Dispatch<'_>, stream: &Stream) -> Result<()> {
        self.whole_dispatch(args, None, stream)
    }

    /// Does a [`dispatch`](Self::dispatch), and also copies what arrives to `out`.
    pub fn dispatch_into(
        &self,
        args: &Dispatch<'_>,
        out: &ReceiveInto<'_>,
        stream: &Stream,
    ) -> Result<()> {
        self.whole_dispatch(args, Some(out), stream)
    }

    /// Sums, for each token of the route, the rows that the ranks have made for it.
    pub fn combine(&self, args: &Combine<'_>, stream: &Stream) -> Result<()> {
        let mut work = self.work();
        let args = self.combining(args, &mut work)?;
        // SAFETY: The stream keeps the buffers and the slot.
        work.enqueue(stream, |stream| unsafe {
            sys::mori_moe_combine(self.moe(), self.index, &args, stream)
        })
    }

    /// The first half of a dispatch, which waits for no rank. The plan must be made with `split`.
    ///
    /// The receive is the slot's next call, and until then any other use of the route is refused.
    pub fn dispatch_send(&self, args: &Dispatch<'_>, stream: &Stream) -> Result<()> {
        let mut work = self.work();
        let raw = args.raw(self.plan.hidden, &mut work)?;
        // SAFETY: The stream keeps the buffers, and `sent` those that the receive uses.
        self.send(work, args.kept(), stream, |stream| unsafe {
            sys::mori_moe_dispatch_send(self.moe(), self.index, &raw, stream)
        })
    }

    /// The second half of the dispatch that [`dispatch_send`](Self::dispatch_send) has begun.
    pub fn dispatch_receive(&self, stream: &Stream) -> Result<()> {
        self.receive_dispatch(None, stream)
    }

    /// Does a [`dispatch_receive`](Self::dispatch_receive), and also copies what arrives to `out`.
    pub fn dispatch_receive_into(&self, out: &ReceiveInto<'_>, stream: &Stream) -> Result<()> {
        self.receive_dispatch(Some(out), stream)
    }

    /// The first half of a combine, which waits for no rank. The plan must be made with `split`.
    ///
    /// The receive is the slot's next call. Until then any use of the outputs is refused, and so is
    /// a change to the route or the weights.
    pub fn combine_send(&self, args: &Combine<'_>, stream: &Stream) -> Result<()> {
        let mut work = self.work();
        let raw = self.combining(args, &mut work)?;
        work.add(Step::Hold(self.plan.peers.clone(), self.buffer_use(Access::PeerRead)));
        // SAFETY: The stream keeps the buffers, and `sent` those that the receive uses.
        self.send(work, args.kept(), stream, |stream| unsafe {
            sys::mori_moe_combine_send(self.moe(), self.index, &raw, stream)
        })
    }

    /// The second half of the combine that [`combine_send`](Self::combine_send) has begun, which
    /// writes the outputs that the send was given.
    pub fn combine_receive(&self, stream: &Stream) -> Result<()> {
        let mut sent = self.sent()?;
        let mut work = self.resume(&sent)?;
        self.use_as_combine(&mut work);
        // SAFETY: The stream keeps what the send was given.
        work.enqueue(stream, |stream| unsafe {
            sys::mori_moe_combine_receive(self.moe(), self.index, stream)
        })?;
        *sent = None;
        Ok(())
    }

    fn whole_dispatch(
        &self,
        args: &Dispatch<'_>,
        out: Option<&ReceiveInto<'_>>,
        stream: &Stream,
    ) -> Result<()> {
        let mut work = self.work();
        let args = args.raw(self.plan.hidden, &mut work)?;
        let out = self.receiving(out, &mut work)?;
        let out = out.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: The stream keeps the buffers and the slot.
        work.enqueue(stream, |stream| unsafe {
            sys::mori_moe_dispatch(self.moe(), self.index, &args, out, stream)
        })
    }

    fn receive_dispatch(&self, out: Option<&ReceiveInto<'_>>, stream: &Stream) -> Result<()> {
        let mut sent = self.sent()?;
        let mut work = self.resume(&sent)?;
        let out = self.receiving(out, &mut work)?;
        let out = out.as_ref().map_or(ptr::null(), ptr::from_ref);
        // SAFETY: The stream keeps the buffers, and what the send was given.
        work.enqueue(stream, |stream| unsafe {
            sys::mori_moe_dispatch_receive(self.moe(), self.index, out, stream)
        })?;
        *sent = None;
        Ok(())
    }

    fn receiving(
        &self,
        out: Option<&ReceiveInto<'_>>,
        work: &mut Work,
    ) -> Result<Option<sys::mori_moe_received>> {
        work.add(Step::Use(self.received_use(Access::Write)));
        let out = out.map(|out| out.raw(work)).transpose()?;
        work.add(Step::Release(self.plan.peers.clone(), self.buffer_use(Access::PeerRead)));
        Ok(out)
    }

    fn combining(&self, args: &Combine<'_>, work: &mut Work) -> Result<sys::mori_combine_args> {
        self.use_as_combine(work);
        args.raw(work)
    }

    fn use_as_combine(&self, work: &mut Work) {
        work.add(Step::Use(self.buffer_use(Access::WriteAfterPeers)));
        work.add(Step::Use(self.received_use(Access::Read)));
    }

    /// Makes a send, after which `kept` and the slot are held for its receive.
    fn send(
        &self,
        mut work: Work,
        mut kept: Vec<Use>,
        stream: &Stream,
        call: impl FnOnce(*mut c_void) -> sys::mori_status,
    ) -> Result<()> {
        let mut sent = self.sent()?;
        let holder = Holder::new("is in use by a send, whose receive must come first");
        kept.push(self.sequence_use());
        kept.iter().for_each(|used| work.add(Step::Hold(holder.clone(), used.clone())));
        work.enqueue(stream, call)?;
        *sent = Some(Sent { holder, kept });
        Ok(())
    }

    /// The work of a receive, which passes what was held on to its stream.
    fn resume(&self, sent: &Option<Sent>) -> Result<Work> {
        let Some(Sent { holder, kept }) = sent else {
            self.plan.comm.check()?;
            return Err(Error::precondition("a receive must follow a send on its slot"));
        };
        let mut work = Work::on(self.plan.comm.device());
        kept.iter().for_each(|used| work.add(Step::Resume(holder.clone(), used.clone())));
        Ok(work)
    }

    fn sent(&self) -> Result<MutexGuard<'_, Option<Sent>>> {
        let sent = self.sent.try_lock();
        sent.map_err(|_| Error::precondition("another call is under way on the slot"))
    }

    fn work(&self) -> Work {
        let mut work = Work::on(self.plan.comm.device());
        work.add(Step::Use(self.sequence_use()));
        work
    }

    fn sequence_use(&self) -> Use {
        self.sequence.whole("the slot", Access::Write)
    }

    fn received_use(&self, access: Access) -> Use {
        self.received.tokens.resource.whole("what the slot has received", access)
    }

    fn buffer_use(&self, access: Access) -> Use {
        self.combine_buffer.used("the combine buffer", access)
    }

    fn moe(&self) -> *mut sys::mori_moe {
        self.plan.handle.raw()
    }
}
