//! Queues of work, which keep what that work uses.

use std::cell::{Cell, RefCell, RefMut};
use std::ffi::c_void;
use std::{fmt, mem, ptr};

use crate::claims::Holder;
use crate::error::{Error, Result, check};
use crate::steps::{InUse, Step};
use crate::{Device, ffi, sys};

thread_local! {
    /// The stream that this thread is capturing.
    static CAPTURING: Cell<*const Stream> = const { Cell::new(ptr::null()) };
}

/// Refuses a call that cannot be captured. On the CPU a graph would take its copies whatever their
/// stream, with pointers to memory that is gone by the launch.
pub(crate) fn not_capturing() -> Result<()> {
    if CAPTURING.get().is_null() {
        return Ok(());
    }
    Err(Error::precondition("this thread is capturing a graph, which this call cannot be part of"))
}

/// A queue of work on a device, which runs in order.
///
/// A stream keeps all that its work uses until it is [synchronized](Self::synchronize). Until then,
/// another stream is refused memory that this one writes, and may not write what this one reads.
/// The CPU completes each call before it returns, but has the same rules, so a program that runs
/// there is not refused on a GPU.
///
/// Dropping a stream waits for its work. A stream can move to another thread, but threads cannot
/// share one.
pub struct Stream {
    device: Device,
    raw: *mut c_void,
    owned: bool,
    state: RefCell<State>,
}

// SAFETY: The vendors' streams belong to no thread, and a capture borrows the stream.
unsafe impl Send for Stream {}

struct State {
    in_use: InUse,
    captured: Vec<Step>,
}

impl State {
    fn new() -> Self {
        Self { in_use: InUse::new(), captured: Vec::new() }
    }
}

impl Stream {
    /// A new stream, which does not wait for the device's default one.
    pub fn new(device: Device) -> Result<Self> {
        // SAFETY: Both pointers are valid.
        let raw = ffi::get(|stream| unsafe { sys::mori_stream_create(device.raw(), stream) })?;
        Ok(Self { device, raw, owned: true, state: RefCell::new(State::new()) })
    }

    /// Uses a `CUstream`, a `cudaStream_t` or a `hipStream_t` of yours, and does not destroy it.
    /// Null is the default stream.
    ///
    /// # Safety
    ///
    /// `raw` is a stream of `device`, is the same one on every thread that uses the result, and
    /// outlives the result. Only [`Graph::capture`](crate::Graph::capture) captures it meanwhile,
    /// during which no other thread uses it.
    pub unsafe fn from_raw(device: Device, raw: *mut c_void) -> Self {
        Self { device, raw, owned: false, state: RefCell::new(State::new()) }
    }

    /// The vendor's handle, for launching your own kernels. On the CPU it may be null.
    pub fn as_raw(&self) -> *mut c_void {
        self.raw
    }

    /// The device that runs the stream's work.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Whether a graph is recording the calls that this thread puts on the stream.
    pub fn is_capturing(&self) -> Result<bool> {
        let mut capturing = 0;
        // SAFETY: The stream is this device's.
        check(unsafe {
            sys::mori_stream_is_capturing(self.device.raw(), self.raw, &raw mut capturing)
        })?;
        Ok(capturing != 0)
    }

    /// Whether the stream's work has ended, and no graph is recording the stream. Unlike
    /// [`synchronize`](Self::synchronize), the call releases nothing that the work used.
    pub fn is_idle(&self) -> Result<bool> {
        // SAFETY: The stream is this device's.
        let idle =
            ffi::get(|to| unsafe { sys::mori_stream_is_idle(self.device.raw(), self.raw, to) });
        Ok(idle? != 0)
    }

    /// Waits for the stream's work, and releases what that work used. To learn whether the results
    /// are good, call [`Communicator::synchronize`](crate::Communicator::synchronize) instead.
    pub fn synchronize(&self) -> Result<()> {
        not_capturing()?;
        self.drain()
    }

    fn drain(&self) -> Result<()> {
        // SAFETY: The stream is this device's.
        self.wait_with(|raw| unsafe { sys::mori_synchronize(self.device.raw(), raw) })
    }

    /// Calls `wait`, whose success must mean that the stream's work has ended, and then releases
    /// what that work used.
    pub(crate) fn wait_with(
        &self,
        wait: impl FnOnce(*mut c_void) -> sys::mori_status,
    ) -> Result<()> {
        let mut state = self.state()?;
        check(wait(self.raw))?;
        let ended = mem::replace(&mut *state, State::new());
        // A buffer's owner may use this stream as it is dropped.
        drop(state);
        drop(ended);
        Ok(())
    }

    pub(crate) fn enqueue(
        &self,
        steps: &[Step],
        call: impl FnOnce(*mut c_void) -> sys::mori_status,
    ) -> Result<()> {
        let mut state = self.state()?;
        if ptr::eq(CAPTURING.get(), self) {
            let result = check(call(self.raw));
            // A call that fails may have recorded a part of its work.
            let kept = steps.iter().filter(|step| result.is_ok() || matches!(step, Step::Use(_)));
            state.captured.extend(kept.cloned());
            return result;
        }
        not_capturing()?;
        state.in_use.admit(steps, || check(call(self.raw)))
    }

    /// The holder of the claims of the work that the stream has now.
    pub(crate) fn holder(&self) -> Result<Holder> {
        Ok(self.state()?.in_use.holder().clone())
    }

    /// Gives the steps of the calls that `capture` makes on this stream. `capture` must not unwind.
    pub(crate) fn record<T>(&self, capture: impl FnOnce() -> T) -> Result<(T, Vec<Step>)> {
        not_capturing()?;
        drop(self.state()?);
        CAPTURING.set(self);
        let result = capture();
        CAPTURING.set(ptr::null());
        Ok((result, mem::take(&mut self.state()?.captured)))
    }

    /// Borrows the state, which fails if an interrupt check calls in during another call.
    fn state(&self) -> Result<RefMut<'_, State>> {
        let state = self.state.try_borrow_mut();
        state.map_err(|_| Error::precondition("another call is under way on the stream"))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        if self.drain().is_err() {
            // The stream's work may still be running.
            mem::forget(mem::replace(self.state.get_mut(), State::new()));
        }
        if self.owned {
            // SAFETY: `Stream::new` has created the stream, and nothing else destroys it.
            unsafe { sys::mori_stream_destroy(self.device.raw(), self.raw) };
        }
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Stream");
        fields.field("device", &self.device).field("raw", &self.raw).finish_non_exhaustive()
    }
}
