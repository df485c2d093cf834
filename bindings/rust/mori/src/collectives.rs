//! All-reduce and the other collectives.

use std::borrow::Cow;
use std::ptr;
use std::sync::Arc;

use crate::access::Access;
use crate::claims::Resource;
use crate::error::{Error, Result, check};
use crate::ffi::{self, Handle, sized};
use crate::moved_type::MovedType;
use crate::steps::Step;
use crate::stream::not_capturing;
use crate::work::Work;
use crate::{Buffer, Communicator, Element, Plain, Stream, View, sys};

/// How a reduction combines the ranks' elements. Reductions take the half types, `f32`, `f64`,
/// `i32` and `i64`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum ReduceOp {
    /// The sum of the elements. Integers wrap around.
    Sum = sys::MORI_SUM,
    /// The product of the elements.
    Prod = sys::MORI_PROD,
    /// The least of the elements.
    Min = sys::MORI_MIN,
    /// The greatest of the elements.
    Max = sys::MORI_MAX,
    /// The sum of the elements, divided by the number of ranks. Integers are divided toward zero.
    Avg = sys::MORI_AVG,
}

/// How an all-reduce is done.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum Algorithm {
    /// The algorithm that [suits the size](Collectives::algorithm_for).
    #[default]
    Auto = sys::MORI_ALGORITHM_AUTO,
    /// Every rank reduces all of every input.
    OneShot = sys::MORI_ALGORITHM_ONE_SHOT,
    /// Each rank reduces one slice, and hands it to all.
    TwoShot = sys::MORI_ALGORITHM_TWO_SHOT,
    /// Slices pass between neighbours in a ring.
    Ring = sys::MORI_ALGORITHM_RING,
    /// Ranks exchange in pairs, at doubling distances.
    RecursiveDoubling = sys::MORI_ALGORITHM_RECURSIVE_DOUBLING,
}

/// How [`Collectives`] are made. Zero stands for a field's default.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use]
pub struct CollectivesOptions {
    /// The most thread blocks of a call, or threads on the CPU.
    pub blocks: usize,
    /// The most symmetric memory to take on each rank. By default 32 MiB.
    pub workspace_bytes: usize,
}

impl CollectivesOptions {
    /// The default options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets [`blocks`](field@Self::blocks).
    pub fn blocks(self, blocks: usize) -> Self {
        Self { blocks, ..self }
    }

    /// Sets [`workspace_bytes`](field@Self::workspace_bytes).
    pub fn workspace_bytes(self, workspace_bytes: usize) -> Self {
        Self { workspace_bytes, ..self }
    }
}

/// Where each rank's elements lie in a buffer.
#[derive(Clone, Debug)]
#[must_use]
pub struct Portions {
    counts: Vec<i64>,
    offsets: Option<Vec<i64>>,
}

impl Portions {
    /// Portions that follow each other, with a count of elements for each rank.
    pub fn new(counts: &[usize]) -> Self {
        Self { counts: Self::signed(counts), offsets: None }
    }

    /// Starts each rank's portion at an element of its own.
    pub fn offsets(self, offsets: &[usize]) -> Self {
        Self { offsets: Some(Self::signed(offsets)), ..self }
    }

    fn signed(values: &[usize]) -> Vec<i64> {
        values.iter().map(|&value| value.try_into().unwrap_or(i64::MAX)).collect()
    }

    fn in_units_of(&self, moved: MovedType) -> Cow<'_, Self> {
        let units = moved.units() as i64;
        if units == 1 {
            return Cow::Borrowed(self);
        }
        let scale =
            |values: &[i64]| values.iter().map(|value| value.saturating_mul(units)).collect();
        Cow::Owned(Self {
            counts: scale(&self.counts),
            offsets: self.offsets.as_deref().map(scale),
        })
    }

    fn raw(&self, name: &str) -> Result<sys::mori_portions> {
        let length = self.counts.len();
        let offsets = match &self.offsets {
            None => ptr::null(),
            Some(offsets) if offsets.len() == length => offsets.as_ptr(),
            Some(offsets) => {
                let message = format!("{name} has {length} counts, but {} offsets", offsets.len());
                return Err(Error::invalid(message));
            }
        };
        Ok(sys::mori_portions { counts: self.counts.as_ptr(), offsets, length: length as i64 })
    }
}

/// One sequence of collective calls. The calls' buffers overlap only as a call allows.
///
/// The calls go on one stream, until that stream is synchronized. For calls on another stream at
/// the same time, make another `Collectives`.
#[derive(Debug)]
pub struct Collectives {
    handle: Arc<Handle<sys::mori_collectives>>,
    sequence: Arc<Resource>,
    comm: Communicator,
}

impl Collectives {
    /// Creates a sequence of calls among the ranks of `comm`, with the default options. Collective.
    pub fn new(comm: &Communicator) -> Result<Self> {
        Self::with_options(comm, &CollectivesOptions::new())
    }

    /// Creates a sequence of calls among the ranks of `comm`, with `options`. Collective.
    pub fn with_options(comm: &Communicator, options: &CollectivesOptions) -> Result<Self> {
        not_capturing()?;
        let options = sized!(mori_collectives_options {
            blocks: ffi::int("blocks", options.blocks)?,
            workspace_bytes: ffi::int("workspace_bytes", options.workspace_bytes)?,
        });
        // SAFETY: All pointers are valid.
        let handle = Arc::new(unsafe {
            Handle::new(sys::mori_collectives_destroy, |collectives| {
                sys::mori_collectives_create(comm.raw(), &options, collectives)
            })
        }?);
        let sequence = Resource::new((handle.clone(), comm.clone()));
        Ok(Self { handle, sequence, comm: comm.clone() })
    }

    /// The blocks that the ranks agreed on, and the workspace that was taken.
    pub fn options(&self) -> CollectivesOptions {
        let mut raw = sized!(mori_collectives_options {});
        // SAFETY: Both pointers are valid.
        check(unsafe { sys::mori_collectives_get_options(self.raw(), &mut raw) })
            .expect("a valid handle");
        CollectivesOptions {
            blocks: raw.blocks as usize,
            workspace_bytes: raw.workspace_bytes as usize,
        }
    }

    /// The algorithm that [`Algorithm::Auto`] stands for in an all-reduce of `bytes`.
    pub fn algorithm_for(&self, bytes: usize) -> Result<Algorithm> {
        use Algorithm::*;
        let bytes = ffi::int("bytes", bytes)?;
        // SAFETY: Both pointers are valid.
        let raw =
            ffi::get(|raw| unsafe { sys::mori_collectives_algorithm_for(self.raw(), bytes, raw) })?;
        let known = [OneShot, TwoShot, Ring, RecursiveDoubling];
        Ok(known.into_iter().find(|&known| known as i32 == raw).unwrap_or(Auto))
    }

    /// Gives every rank the reduction of all inputs. `output` may be `input`.
    pub fn all_reduce<T: Element>(
        &self,
        input: &View<T>,
        output: &Buffer<T>,
        op: ReduceOp,
        stream: &Stream,
    ) -> Result<()> {
        self.all_reduce_with(input, output, op, Algorithm::Auto, stream)
    }

    /// Does an [`all_reduce`](Self::all_reduce) by an algorithm of your choice.
    pub fn all_reduce_with<T: Element>(
        &self,
        input: &View<T>,
        output: &Buffer<T>,
        op: ReduceOp,
        algorithm: Algorithm,
        stream: &Stream,
    ) -> Result<()> {
        let (work, input, output) = self.work_with(input, output)?;
        let (dtype, op, algorithm) = (T::DTYPE.raw(), op as i32, algorithm as i32);
        // SAFETY: The stream keeps the buffers and the sequence.
        work.enqueue(stream, |stream| unsafe {
            sys::mori_all_reduce(self.raw(), input, output, dtype, op, algorithm, stream)
        })
    }

    /// Gives each rank the reduction of its portion of all inputs. `output` may be that portion.
    pub fn reduce_scatter<T: Element>(
        &self,
        input: &View<T>,
        output: &Buffer<T>,
        op: ReduceOp,
        stream: &Stream,
    ) -> Result<()> {
        let (work, input, output) = self.work_with(input, output)?;
        // SAFETY: The stream keeps the buffers and the sequence.
        work.enqueue(stream, |stream| unsafe {
            sys::mori_reduce_scatter(self.raw(), input, output, T::DTYPE.raw(), op as i32, stream)
        })
    }

    /// Gives every rank all inputs, in the order of ranks. `input` may be this rank's portion of
    /// `output`.
    pub fn all_gather<T: Plain>(
        &self,
        input: &View<T>,
        output: &Buffer<T>,
        stream: &Stream,
    ) -> Result<()> {
        let (work, input, output) = self.work_with(input, output)?;
        let dtype = MovedType::of::<T>().raw()?;
        // SAFETY: The stream keeps the buffers and the sequence.
        work.enqueue(stream, |stream| unsafe {
            sys::mori_all_gather(self.raw(), input, output, dtype, stream)
        })
    }

    /// Gives every rank the `data` of the rank `root`.
    pub fn broadcast<T: Plain>(
        &self,
        data: &Buffer<T>,
        root: usize,
        stream: &Stream,
    ) -> Result<()> {
        let mut work = self.work();
        let (data, root) = (work.writes("data", &data.span)?, ffi::int("root", root)?);
        let dtype = MovedType::of::<T>().raw()?;
        // SAFETY: The stream keeps the buffer and the sequence.
        work.enqueue(stream, |stream| unsafe {
            sys::mori_broadcast(self.raw(), data, dtype, root, stream)
        })
    }

    /// Sends each rank its portion of `input`. Both buffers have an equal portion for each rank.
    pub fn all_to_all<T: Plain>(
        &self,
        input: &View<T>,
        output: &Buffer<T>,
        stream: &Stream,
    ) -> Result<()> {
        let (work, input, output) = self.work_with(input, output)?;
        let dtype = MovedType::of::<T>().raw()?;
        // SAFETY: The stream keeps the buffers and the sequence.
        work.enqueue(stream, |stream| unsafe {
            sys::mori_all_to_all(self.raw(), input, output, dtype, stream)
        })
    }

    /// Does an [`all_to_all`](Self::all_to_all) with portions of any size: `sent` describes
    /// `input`, and `received` describes `output`. A rank sends a peer as many elements as that
    /// peer receives from it.
    pub fn all_to_all_v<T: Plain>(
        &self,
        input: &View<T>,
        sent: &Portions,
        output: &Buffer<T>,
        received: &Portions,
        stream: &Stream,
    ) -> Result<()> {
        let (work, input, output) = self.work_with(input, output)?;
        let moved = MovedType::of::<T>();
        let (sent, received) = (sent.in_units_of(moved), received.in_units_of(moved));
        let (sent, received, dtype) = (sent.raw("sent")?, received.raw("received")?, moved.raw()?);
        // SAFETY: The stream keeps the buffers and the sequence, and the call copies the portions.
        work.enqueue(stream, |stream| unsafe {
            sys::mori_all_to_all_v(self.raw(), input, sent, output, received, dtype, stream)
        })
    }

    /// Queues a barrier: later work on `stream` starts when every rank's earlier work on its own
    /// stream has ended.
    pub fn barrier(&self, stream: &Stream) -> Result<()> {
        // SAFETY: The stream keeps the sequence.
        self.work().enqueue(stream, |stream| unsafe { sys::mori_barrier(self.raw(), stream) })
    }

    fn work(&self) -> Work {
        let mut work = Work::on(self.comm.device());
        work.add(Step::Use(self.sequence.whole("the Collectives object", Access::Write)));
        work
    }

    fn work_with<T>(
        &self,
        input: &View<T>,
        output: &Buffer<T>,
    ) -> Result<(Work, sys::mori_const_buffer, sys::mori_buffer)> {
        let mut work = self.work();
        let input = work.reads("input", &input.span)?;
        let output = work.writes("output", &output.span)?;
        Ok((work, input, output))
    }

    fn raw(&self) -> *mut sys::mori_collectives {
        self.handle.raw()
    }
}
