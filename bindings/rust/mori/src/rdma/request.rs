//! What is posted to an endpoint.

use super::pending::Held;
use super::{Part, RemotePlace};
use crate::access::Access;
use crate::{Result, sys};

/// What a [`Request`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(i32)]
pub enum Op {
    /// [`Request::send`]
    Send = sys::MORI_RDMA_SEND,
    /// [`Request::receive`]
    Receive = sys::MORI_RDMA_RECEIVE,
    /// [`Request::write`]
    Write = sys::MORI_RDMA_WRITE,
    /// [`Request::write_with_immediate`]
    WriteWithImmediate = sys::MORI_RDMA_WRITE_WITH_IMMEDIATE,
    /// [`Request::read`]
    Read = sys::MORI_RDMA_READ,
    /// [`Request::fetch_add`]
    FetchAdd = sys::MORI_RDMA_FETCH_ADD,
    /// [`Request::compare_swap`]
    CompareSwap = sys::MORI_RDMA_COMPARE_SWAP,
}

impl Op {
    pub(super) fn from_raw(raw: sys::mori_rdma_op) -> Self {
        use Op::*;
        let all = [Send, Receive, Write, WriteWithImmediate, Read, FetchAdd, CompareSwap];
        all.into_iter().find(|&op| op as i32 == raw).expect("an operation that this crate posts")
    }
}

/// The bytes of a send or a write: a [`Part`] of a region, or a slice of up to the endpoint's
/// [`inline_bytes`](super::Endpoint::inline_bytes), which is copied as it is posted.
#[derive(Clone, Copy, Debug)]
pub struct Source<'a>(Request<'a>);

impl<'a> From<Part<'a>> for Source<'a> {
    fn from(part: Part<'a>) -> Self {
        Self(Request(part.request(), part))
    }
}

impl<'a> From<&'a [u8]> for Source<'a> {
    fn from(data: &'a [u8]) -> Self {
        let (inline_data, bytes) = (data.as_ptr().cast(), data.len() as i64);
        Self(Request(
            sys::mori_rdma_request { inline_data, bytes, ..Default::default() },
            Part::default(),
        ))
    }
}

impl<'a, const N: usize> From<&'a [u8; N]> for Source<'a> {
    fn from(data: &'a [u8; N]) -> Self {
        data.as_slice().into()
    }
}

/// One operation to post to an endpoint. Calls on a stream that would race with a request are
/// refused its bytes until a poll has given its completion, or its endpoint is dropped. Apart from
/// receives, requests end in order, so the completion of a later request frees the bytes too. A
/// post is refused while a stream's work could race with it.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Request<'a>(pub(super) sys::mori_rdma_request, Part<'a>);

// SAFETY: The request's pointers stand for shared references to regions and bytes.
unsafe impl Send for Request<'_> {}
// SAFETY: The request's pointers stand for shared references to regions and bytes.
unsafe impl Sync for Request<'_> {}

impl<'a> Request<'a> {
    /// Sends a message to the peer's next receive.
    pub fn send(from: impl Into<Source<'a>>) -> Self {
        Self::new(Op::Send, from)
    }

    /// Takes the peer's next message, which may be shorter, or its next write with immediate.
    pub fn receive(to: Part<'a>) -> Self {
        Self::new(Op::Receive, to)
    }

    /// Writes to the peer's memory.
    pub fn write(from: impl Into<Source<'a>>, to: RemotePlace<'a>) -> Self {
        Self::new(Op::Write, from).at(to)
    }

    /// Writes, and then completes the peer's next receive with `immediate`.
    pub fn write_with_immediate(
        from: impl Into<Source<'a>>,
        to: RemotePlace<'a>,
        immediate: u32,
    ) -> Self {
        let mut request = Self::new(Op::WriteWithImmediate, from).at(to);
        request.0.immediate = immediate;
        request
    }

    /// Reads the peer's memory.
    pub fn read(to: Part<'a>, from: RemotePlace<'a>) -> Self {
        Self::new(Op::Read, to).at(from)
    }

    /// Adds `value` to an aligned 64-bit word of the peer's, and puts the word's old value in the 8
    /// bytes of `old`.
    pub fn fetch_add(old: Part<'a>, word: RemotePlace<'a>, value: u64) -> Self {
        let mut request = Self::new(Op::FetchAdd, old).at(word);
        request.0.operand = value;
        request
    }

    /// Sets an aligned 64-bit word of the peer's to `value` if the word holds `expected`, and puts
    /// the word's old value in the 8 bytes of `old`.
    pub fn compare_swap(old: Part<'a>, word: RemotePlace<'a>, expected: u64, value: u64) -> Self {
        let mut request = Self::new(Op::CompareSwap, old).at(word);
        (request.0.expected, request.0.operand) = (expected, value);
        request
    }

    /// Sets the id that the request's completion has. By default zero.
    pub fn id(mut self, id: u64) -> Self {
        self.0.id = id;
        self
    }

    /// Makes the request give a completion only if it fails, or is a receive. The endpoint
    /// remembers such a request until a later one has completed, so signal one now and then.
    pub fn unsignaled(mut self) -> Self {
        self.0.flags |= sys::MORI_RDMA_REQUEST_UNSIGNALED as u32;
        self
    }

    /// Makes the request start only when earlier reads and atomics have completed.
    pub fn fenced(mut self) -> Self {
        self.0.flags |= sys::MORI_RDMA_REQUEST_FENCED as u32;
        self
    }

    pub(super) fn claim(&self) -> Result<Option<Held>> {
        match Op::from_raw(self.0.op) {
            Op::Send | Op::Write | Op::WriteWithImmediate => self.1.claim(Access::Read),
            Op::Receive | Op::Read => self.1.claim(Access::Write),
            // The library takes an empty part for a word too.
            Op::FetchAdd | Op::CompareSwap => self.1.word().claim(Access::Write),
        }
    }

    fn new(op: Op, local: impl Into<Source<'a>>) -> Self {
        let Source(mut request) = local.into();
        request.0.op = op as i32;
        request
    }

    fn at(mut self, place: RemotePlace<'a>) -> Self {
        (self.0.remote, self.0.remote_offset) = (place.raw, place.offset);
        self
    }
}
