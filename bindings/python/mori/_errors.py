"""The exceptions, one for each status of the C interface."""

import builtins
import re

from mori import _constants as c


class Error(Exception):
    """Any failure of mori. `rank` is the rank at fault, if there is one."""

    rank: int | None = None


class InvalidArgumentError(Error, ValueError):
    """A bad argument. If the call itself refused it, nothing was sent."""


class TimeoutError(Error, builtins.TimeoutError):
    """A rank, a peer or a transfer was late."""


class PeerLostError(Error):
    """A rank or a peer has died, or has closed while a call still needed it."""


class AbortedError(Error):
    """A rank has aborted the communicator, or was interrupted. Or a transfer was cancelled."""


class ResourceExhaustedError(Error):
    """A resource has run out, such as memory or the rows of a MoE plan."""


class FailedPreconditionError(Error):
    """There is no such GPU, or an object is closed or in another thread's call."""


class PermissionDeniedError(Error):
    """A peer has another token, or belongs to another user."""


class UnsupportedError(Error):
    """mori, the hardware or its driver cannot do what was asked."""


_BY_STATUS: dict[int, type[Error]] = {
    c.MORI_ERROR_INVALID_ARGUMENT: InvalidArgumentError,
    c.MORI_ERROR_TIMEOUT: TimeoutError,
    c.MORI_ERROR_PEER_LOST: PeerLostError,
    c.MORI_ERROR_ABORTED: AbortedError,
    c.MORI_ERROR_RESOURCE_EXHAUSTED: ResourceExhaustedError,
    c.MORI_ERROR_FAILED_PRECONDITION: FailedPreconditionError,
    c.MORI_ERROR_PERMISSION_DENIED: PermissionDeniedError,
    c.MORI_ERROR_INTERRUPTED: AbortedError,
    c.MORI_ERROR_SYSTEM: Error,
    c.MORI_ERROR_UNSUPPORTED: UnsupportedError,
}


def error_of(status: int, message: bytes, rank: int) -> Error:
    error = _BY_STATUS.get(status, Error)(message.decode(errors="backslashreplace"))
    error.rank = rank if rank >= 0 else None
    return error


def renumber(error: Error, old_ranks: list[int]) -> None:
    """Rewrites the ranks in `error` by `old_ranks`, for a communicator the caller has not seen."""

    def old(number: re.Match[str]) -> str:
        return str(old_ranks[rank]) if (rank := int(number[0])) < len(old_ranks) else number[0]

    names = r"\b(?:[Rr]ank \d+|ranks \d+(?:(?:, | and )\d+\b(?! more))*)"
    error.args = (re.sub(names, lambda found: re.sub(r"\d+", old, found[0]), str(error)),)
    if error.rank is not None:
        error.rank = old_ranks[error.rank]
