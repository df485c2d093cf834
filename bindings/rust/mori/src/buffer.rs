//! Device memory that can be written.

use std::ops::{Deref, RangeBounds};
use std::ptr;

use crate::access::Access;
use crate::claims::Resource;
use crate::span::Span;
use crate::steps::Step;
use crate::stream::not_capturing;
use crate::work::Work;
use crate::{Device, DeviceKind, Plain, Result, Stream, View, ffi, sys};

/// Elements in a device's memory.
///
/// This is a counted reference, like an `Arc`: clones and slices are of the same memory, which is
/// freed when neither they nor a [`Stream`] or a [`Graph`](crate::Graph) use it. On a GPU, freeing
/// waits for all running kernels. Calls write to it through a shared reference, in the order of
/// their stream, and the host reaches it only by copies.
#[derive(Clone, Debug)]
pub struct Buffer<T>(View<T>);

struct Allocation {
    device: Device,
    address: usize,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let data = ptr::with_exposed_provenance_mut(self.address);
        // SAFETY: The memory is ours, and work that used it has kept its resource until it ended.
        unsafe { sys::mori_free(self.device.raw(), data) };
    }
}

impl<T: Plain> Buffer<T> {
    /// Allocates `len` zeros on the stream's device. The call waits for the stream.
    pub fn zeros(len: usize, stream: &Stream) -> Result<Self> {
        const FROM_HOST: usize = 1 << 16;
        let buffer = Self::unfilled(len, stream.device())?;
        let mut done = len.min(FROM_HOST);
        buffer.slice(..done).write(&vec![T::default(); done], stream)?;
        while done < len {
            let more = done.min(len - done);
            buffer.slice(done..done + more).copy_from(&buffer.slice(..more), stream)?;
            done += more;
        }
        stream.synchronize()?;
        Ok(buffer)
    }

    /// Allocates a copy of `values` on the stream's device. The call waits for the stream.
    pub fn from_slice(values: &[T], stream: &Stream) -> Result<Self> {
        let buffer = Self::unfilled(values.len(), stream.device())?;
        buffer.write(values, stream)?;
        Ok(buffer)
    }

    /// Uses memory that something else has allocated, such as a framework's tensor. `owner` is
    /// dropped when no buffer, stream, graph or peer uses the memory any more.
    ///
    /// # Safety
    ///
    /// `data` is aligned, and points to `len` initialized elements that `device` can read and write
    /// until `owner` is dropped. While mori's work or a peer uses them, nothing else does except in
    /// stream order, and no Rust reference points to them. Another buffer that is made of the same
    /// memory counts as something else.
    pub unsafe fn from_raw_parts(
        device: Device,
        data: *mut T,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Self {
        let resource = Resource::new(owner);
        Self::new(Span { resource, device, data: data.cast(), bytes: len * size_of::<T>() })
    }

    pub(crate) fn new(span: Span) -> Self {
        Self(View::new(span))
    }

    fn unfilled(len: usize, device: Device) -> Result<Self> {
        not_capturing()?;
        let bytes = ffi::bytes_of::<T>(len)?;
        // SAFETY: Both pointers are valid.
        let data = ffi::get(|data| unsafe { sys::mori_allocate(device.raw(), bytes, data) })?;
        let resource = Resource::new(Allocation { device, address: data.expose_provenance() });
        Ok(Self::new(Span::new(resource, device, sys::mori_buffer { data, bytes })))
    }

    /// A buffer of a range of these elements, which shares their memory.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        Self(self.0.slice(range))
    }

    /// The buffer's bytes as elements of `U`. It fails unless the bytes are aligned to `U`, and are
    /// a whole number of `U`.
    pub fn cast<U: Plain>(&self) -> Result<Buffer<U>> {
        self.0.cast().map(Buffer)
    }

    /// Fills the buffer from a host slice of the same length, after the stream's work. The call
    /// waits for the stream.
    pub fn write(&self, from: &[T], stream: &Stream) -> Result<()> {
        not_capturing()?;
        let mut work = Work::on(self.device());
        let to = work.writes("the buffer", &self.span)?;
        // SAFETY: The copy has ended before `from` is given back.
        work.enqueue(stream, |raw| unsafe {
            sys::mori_copy(self.device().raw(), to, ffi::host(from), raw)
        })?;
        stream.synchronize()
    }

    /// Queues a copy to this buffer from memory of the same length. Each side is on the stream's
    /// device or the CPU.
    pub fn copy_from(&self, from: &View<T>, stream: &Stream) -> Result<()> {
        let mut work = Work::on(stream.device());
        for (name, span, access) in
            [("from", &from.span, Access::Read), ("the buffer", &self.span, Access::Write)]
        {
            if span.device.kind() == DeviceKind::Cpu {
                work.add(Step::Use(span.used(name, access)));
            } else {
                work.uses(name, span, access)?;
            }
        }
        // SAFETY: The stream keeps both buffers.
        work.enqueue(stream, |raw| unsafe {
            sys::mori_copy(stream.device().raw(), self.span.output(), from.span.input(), raw)
        })
    }

    /// The buffer's address, for a kernel of yours that writes the buffer on `stream`. The stream
    /// keeps the memory as it does for any call, until it is next synchronized.
    pub fn as_mut_ptr(&self, stream: &Stream) -> Result<*mut T> {
        let mut work = Work::on(self.device());
        let memory = work.writes("the buffer", &self.span)?;
        work.enqueue(stream, |_| sys::MORI_OK)?;
        Ok(memory.data.cast())
    }
}

impl<T> Deref for Buffer<T> {
    type Target = View<T>;

    fn deref(&self) -> &View<T> {
        &self.0
    }
}
