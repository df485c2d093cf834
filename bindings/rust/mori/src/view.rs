//! Device memory that can be read.

use std::fmt;
use std::marker::PhantomData;
use std::ops::{Bound, Range, RangeBounds};

use crate::span::Span;
use crate::stream::not_capturing;
use crate::work::Work;
use crate::{Device, Error, Plain, Result, Stream, ffi, sys};

/// Elements in a device's memory, which can be read but not written through a view.
///
/// Calls take their inputs as views, and a [`Buffer`](crate::Buffer) dereferences to one. Clones
/// and slices are of the same memory, and keep it alive.
#[derive(Clone)]
pub struct View<T> {
    pub(crate) span: Span,
    element: PhantomData<T>,
}

impl<T: Plain> View<T> {
    /// Views `span` as elements, and leaves out bytes at the end that are no whole element.
    pub(crate) fn new(span: Span) -> Self {
        let bytes = span.bytes - span.bytes % size_of::<T>();
        Self { span: Span { bytes, ..span }, element: PhantomData }
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.span.bytes / size_of::<T>()
    }

    /// Whether the view has no elements.
    pub fn is_empty(&self) -> bool {
        self.span.bytes == 0
    }

    /// The device that can use the memory.
    pub fn device(&self) -> Device {
        self.span.device
    }

    /// A view of a range of these elements, which shares their memory.
    ///
    /// # Panics
    ///
    /// If the range is out of bounds.
    #[track_caller]
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Self {
        let Range { start, end } = self.bounds(range);
        let data = self.span.data.wrapping_byte_add(start * size_of::<T>());
        Self::new(Span { data, bytes: (end - start) * size_of::<T>(), ..self.span.clone() })
    }

    #[track_caller]
    pub(crate) fn bounds(&self, range: impl RangeBounds<usize>) -> Range<usize> {
        let len = self.len();
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => len,
        };
        assert!(start <= end && end <= len, "{start}..{end} is not a range of {len} elements");
        start..end
    }

    /// The view's bytes as elements of `U`. It fails unless the bytes are aligned to `U`, and are a
    /// whole number of `U`.
    pub fn cast<U: Plain>(&self) -> Result<View<U>> {
        let (size, bytes) = (size_of::<U>(), self.span.bytes);
        if !bytes.is_multiple_of(size) {
            return Err(Error::invalid(format!("{bytes} bytes are no multiple of {size}")));
        }
        if !self.span.data.addr().is_multiple_of(size) {
            return Err(Error::invalid(format!("the memory is not aligned to {size} bytes")));
        }
        Ok(View::new(self.span.clone()))
    }

    /// Copies the elements to a host slice of the same length, after the stream's work. The call
    /// waits for the stream.
    pub fn read(&self, to: &mut [T], stream: &Stream) -> Result<()> {
        not_capturing()?;
        let mut work = Work::on(self.device());
        let from = work.reads("the buffer", &self.span)?;
        // SAFETY: The copy has ended before `to` is given back, and any bytes are valid there.
        work.enqueue(stream, |raw| unsafe {
            sys::mori_copy(self.device().raw(), ffi::host_mut(to), from, raw)
        })?;
        stream.synchronize()
    }

    /// [Reads](Self::read) the elements into a new vector.
    pub fn to_vec(&self, stream: &Stream) -> Result<Vec<T>> {
        let mut values = vec![T::default(); self.len()];
        self.read(&mut values, stream)?;
        Ok(values)
    }

    /// The view's address, for a kernel of yours that reads the elements on `stream`. The stream
    /// keeps the memory as it does for any call, until it is next synchronized.
    pub fn as_ptr(&self, stream: &Stream) -> Result<*const T> {
        let mut work = Work::on(self.device());
        let memory = work.reads("the buffer", &self.span)?;
        work.enqueue(stream, |_| sys::MORI_OK)?;
        Ok(memory.data.cast())
    }
}

impl<T> fmt::Debug for View<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Span { device, data, bytes, .. } = &self.span;
        let mut fields = f.debug_struct("View");
        fields.field("device", device).field("data", data).field("bytes", bytes).finish()
    }
}
