//! Calls that are recorded once and launched many times.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use crate::access::Access;
use crate::claims::Resource;
use crate::ffi::{Handle, Panic};
use crate::steps::Step;
use crate::stream::not_capturing;
use crate::{Device, Result, Stream, sys};

/// Calls that are recorded once, and can be launched many times. A graph keeps alive the buffers
/// and objects that its calls use.
pub struct Graph {
    device: Device,
    handle: Arc<Handle<sys::mori_graph>>,
    steps: Vec<Step>,
}

impl Graph {
    /// Records the calls that `enqueue` makes on `stream`, without running them, and passes on the
    /// closure's error or panic. Meanwhile this thread is refused other streams, and calls that
    /// wait.
    pub fn capture(stream: &Stream, enqueue: impl FnOnce() -> Result<()>) -> Result<Self> {
        unsafe extern "C" fn call(user: *mut c_void) -> sys::mori_status {
            // SAFETY: `user` is `callback` below, which only this call uses.
            unsafe { (*user.cast::<&mut dyn FnMut() -> sys::mori_status>())() }
        }

        let panic = Panic::default();
        let (mut enqueue, mut enqueued) = (Some(enqueue), None);
        let mut callback: &mut dyn FnMut() -> sys::mori_status = &mut || {
            enqueued = enqueue.take().and_then(|enqueue| panic.catch(enqueue));
            if matches!(enqueued, Some(Ok(()))) { sys::MORI_OK } else { sys::MORI_ERROR_SYSTEM }
        };
        let (device, user) = (stream.device(), (&raw mut callback).cast());
        // SAFETY: The callback outlives the call, and does not unwind.
        let (handle, mut steps) = stream.record(|| unsafe {
            Handle::new(sys::mori_graph_destroy, |graph| {
                sys::mori_graph_capture(device.raw(), stream.as_raw(), Some(call), user, graph)
            })
        })?;
        panic.resume();
        enqueued.transpose()?;
        let handle = Arc::new(handle?);
        steps.push(Step::Use(Resource::new(handle.clone()).whole("the graph", Access::Write)));
        Ok(Self { device, handle, steps })
    }

    /// Queues the graph's calls on `stream`. A launch counts as making those calls, and is refused
    /// if one of them would be.
    pub fn launch(&self, stream: &Stream) -> Result<()> {
        not_capturing()?;
        stream.device().must_be(self.device, "the stream")?;
        // SAFETY: The stream keeps all that the calls use, and the graph.
        stream.enqueue(&self.steps, |raw| unsafe { sys::mori_graph_launch(self.handle.raw(), raw) })
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("device", &self.device).finish_non_exhaustive()
    }
}
