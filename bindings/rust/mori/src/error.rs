//! What a call fails with.

use std::ffi::CStr;
use std::fmt;

use crate::sys;

/// The result of a call that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The cause of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A bad argument, or ranks that disagree.
    InvalidArgument,
    /// A rank or a transfer was late.
    Timeout,
    /// A rank has died, or closed its communicator.
    PeerLost,
    /// A rank has aborted the communicator, or a transfer was cancelled.
    Aborted,
    /// There is too little memory, or a MoE plan has too few rows.
    ResourceExhausted,
    /// There is no such GPU, or memory or an object is in use elsewhere.
    FailedPrecondition,
    /// Access was refused, by the system or by a peer.
    PermissionDenied,
    /// An [interrupt check](crate::with_interrupt_check) ended the call.
    Interrupted,
    /// mori, the hardware or its driver cannot do what was asked.
    Unsupported,
    /// A failure that has no other kind.
    System,
}

/// A failure. It displays as a message that says what went wrong.
///
/// A bad argument is refused before anything is sent, so the call can be made again. What fails
/// later, on a device or on another rank, is the [communicator's
/// error](crate::Communicator::check).
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    rank: Option<usize>,
}

impl Error {
    /// The kind of the failure.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The rank that the error blames, if there is one.
    pub fn rank(&self) -> Option<usize> {
        self.rank
    }

    pub(crate) fn from_raw(status: sys::mori_status, message: &CStr) -> Self {
        let kind = match status {
            sys::MORI_ERROR_INVALID_ARGUMENT => ErrorKind::InvalidArgument,
            sys::MORI_ERROR_TIMEOUT => ErrorKind::Timeout,
            sys::MORI_ERROR_PEER_LOST => ErrorKind::PeerLost,
            sys::MORI_ERROR_ABORTED => ErrorKind::Aborted,
            sys::MORI_ERROR_RESOURCE_EXHAUSTED => ErrorKind::ResourceExhausted,
            sys::MORI_ERROR_FAILED_PRECONDITION => ErrorKind::FailedPrecondition,
            sys::MORI_ERROR_PERMISSION_DENIED => ErrorKind::PermissionDenied,
            sys::MORI_ERROR_INTERRUPTED => ErrorKind::Interrupted,
            sys::MORI_ERROR_UNSUPPORTED => ErrorKind::Unsupported,
            _ => ErrorKind::System,
        };
        Self { kind, message: message.to_string_lossy().into(), rank: None }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::InvalidArgument, message: message.into(), rank: None }
    }

    pub(crate) fn precondition(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::FailedPrecondition, message: message.into(), rank: None }
    }

    pub(crate) fn timeout(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Timeout, message: message.into(), rank: None }
    }

    pub(crate) fn because(self, cause: impl fmt::Display) -> Self {
        Self { message: format!("{}: {cause}", self.message), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Turns the status of this thread's last call to the library into a `Result`.
pub(crate) fn check(status: sys::mori_status) -> Result<()> {
    if status == sys::MORI_OK {
        return Ok(());
    }
    // SAFETY: The message is never null, and is copied before this thread's next call.
    let (message, rank) =
        unsafe { (CStr::from_ptr(sys::mori_error_message()), sys::mori_error_rank()) };
    Err(Error { rank: rank.try_into().ok(), ..Error::from_raw(status, message) })
}
