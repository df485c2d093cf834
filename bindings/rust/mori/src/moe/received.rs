//! The rows that a dispatch brings: in the plan's memory, and in yours.

use std::sync::Arc;

use crate::claims::Resource;
use crate::ffi::{int, sized};
use crate::span::Span;
use crate::work::Work;
use crate::{Buffer, Device, Error, Plain, Result, View, sys};

/// Where a slot's dispatches put their rows, which stay until the stream reaches its next dispatch.
///
/// The rows are ordered by source rank and token, and in the expert layout first by expert. A row
/// has one id and one weight in the expert layout, and `top_k` of each in the token layout. An
/// array that the plan does not have is empty.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Received {
    /// The rows that each array has room for.
    pub capacity: usize,
    /// One element: where the rows end, padding included.
    pub count: View<i32>,
    /// The rows' global expert ids. An unused top-k slot, and a row that holds no token, read -1.
    pub expert_ids: View<i32>,
    /// The rows' routing weights as they were sent, or 1 if none were.
    pub weights: View<f32>,
    /// The rank that each row came from.
    pub source_ranks: View<i32>,
    /// Each row's index among its source rank's tokens.
    pub source_indices: View<i32>,
    /// In the expert layout, each local expert's rows, without padding.
    pub expert_counts: View<i32>,
    /// In the expert layout, each local expert's first row, and then the count.
    pub expert_offsets: View<i32>,
    pub(super) tokens: Span,
    scales: Span,
}

impl Received {
    pub(super) fn new(memory: Arc<Resource>, device: Device, raw: &sys::mori_moe_received) -> Self {
        let span = |array| Span::new(memory.clone(), device, array);
        Self {
            capacity: raw.capacity as usize,
            count: View::new(span(raw.count)),
            expert_ids: View::new(span(raw.expert_ids)),
            weights: View::new(span(raw.weights)),
            source_ranks: View::new(span(raw.source_ranks)),
            source_indices: View::new(span(raw.source_indices)),
            expert_counts: View::new(span(raw.expert_counts)),
            expert_offsets: View::new(span(raw.expert_offsets)),
            tokens: span(raw.tokens),
            scales: span(raw.scales),
        }
    }

    /// All of the room for tokens. Rows have the type and width that the dispatch gave them, with
    /// no gaps.
    pub fn tokens<T: Plain>(&self) -> Buffer<T> {
        Buffer::new(self.tokens.clone())
    }

    /// All of the room for the tokens' scales. Rows have the type and width that the dispatch gave
    /// them, with no gaps.
    pub fn scales<S: Plain>(&self) -> Buffer<S> {
        Buffer::new(self.scales.clone())
    }
}

/// Buffers of yours that get a copy of what is [`Received`], to keep it past the next dispatch.
/// Give those that you need.
#[derive(Clone, Debug)]
#[must_use]
pub struct ReceiveInto<'a> {
    capacity: usize,
    arrays: [Option<&'a Span>; 9],
}

macro_rules! arrays {
    ($($index:literal: $name:ident $(<$generic:ident: $bound:ident>)? ($type:ty),)*) => {
        impl<'a> ReceiveInto<'a> {
            $(
                #[doc = concat!("Gets a copy of [`Received::", stringify!($name), "`].")]
                pub fn $name$(<$generic: $bound>)?(mut self, buffer: &'a Buffer<$type>) -> Self {
                    self.arrays[$index] = Some(&buffer.span);
                    self
                }
            )*

            pub(super) fn raw(&self, work: &mut Work) -> Result<sys::mori_moe_received> {
                Ok(sized!(mori_moe_received {
                    capacity: int("out.capacity", self.capacity)?,
                    $($name: array(work, concat!("out.", stringify!($name)), self.arrays[$index])?,)*
                }))
            }
        }
    };
}
arrays! {
    0: count(i32),
    1: tokens<T: Plain>(T),
    2: scales<S: Plain>(S),
    3: expert_ids(i32),
    4: weights(f32),
    5: source_ranks(i32),
    6: source_indices(i32),
    7: expert_counts(i32),
    8: expert_offsets(i32),
}

impl ReceiveInto<'_> {
    /// Starts with no buffers. Each buffer that is added must have room for `capacity` rows.
    pub fn new(capacity: usize) -> Self {
        Self { capacity, arrays: Default::default() }
    }
}

fn array(work: &mut Work, name: &'static str, span: Option<&Span>) -> Result<sys::mori_buffer> {
    match span {
        None => Ok(Default::default()),
        // The library would take an empty buffer for one that was not given.
        Some(Span { bytes: 0, .. }) => Err(Error::invalid(format!("{name} is empty"))),
        Some(span) => work.writes(name, span),
    }
}
