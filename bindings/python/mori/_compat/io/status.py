"""How a transfer has ended, as a code and not an exception."""

import contextlib
import enum
import math
import threading
import time
from collections.abc import Callable, Iterable

from mori._arguments import INT64_MAX, instance, integer, listed
from mori._errors import Error, FailedPreconditionError, InvalidArgumentError
from mori._transfers import Transfer, wait_all

# A wait for several transfers looks this often for one that has failed.
_SLICE_SECONDS = 0.05


class StatusCode(enum.IntEnum):
    """The state of a transfer. `ERR_RDMA_OP` is a failure of the peer or of any kind of link."""

    SUCCESS = 0
    INIT = 1
    IN_PROGRESS = 2
    ERR_INVALID_ARGS = 11
    ERR_NOT_FOUND = 12
    ERR_RDMA_OP = 13
    ERR_BAD_STATE = 14
    ERR_GPU_OP = 15


class TransferStatus:
    """A transfer's thread-safe status. On success, the bytes are readable at their destination."""

    def __init__(self) -> None:
        # The state is one attribute, so that no thread sees half of a change. It is an event until
        # the transfer is posted, then the transfer, and then its outcome.
        self._state: threading.Event | Transfer | tuple[StatusCode, str] = StatusCode.INIT, ""
        self._on_link_failure: Callable[[], None] | None = None

    def Code(self) -> StatusCode:
        """Returns the transfer's current code, without waiting."""
        return self._poll()[0]

    def Message(self) -> str:
        """Returns the cause of the transfer's failure, or else an empty string."""
        return self._poll()[1]

    def Init(self) -> bool:
        """Returns whether this status belongs to no transfer yet."""
        return self.Code() is StatusCode.INIT

    def InProgress(self) -> bool:
        """Returns whether the transfer is still under way."""
        return self.Code() is StatusCode.IN_PROGRESS

    def Succeeded(self) -> bool:
        """Returns whether the transfer has ended in success."""
        return self.Code() is StatusCode.SUCCESS

    def Failed(self) -> bool:
        """Returns whether the transfer has ended in an error."""
        return self.Code() > StatusCode.IN_PROGRESS

    def Wait(self) -> None:
        """Waits for the transfer to end. A stalled peer fails it after MORI_TIMEOUT."""
        self.WaitFor()

    def WaitFor(self, timeout_ms: int = -1) -> StatusCode:
        """Waits for the transfer to end, and returns its code, or after the timeout `IN_PROGRESS`.

        A timeout of 0 only polls, and a negative one sets no limit.
        """
        return wait_for([self], timeout_ms)

    def _poll(self) -> tuple[StatusCode, str]:
        state = self._state
        if isinstance(state, threading.Event):
            return StatusCode.IN_PROGRESS, ""
        if isinstance(state, Transfer):
            try:
                if not state.poll():
                    return StatusCode.IN_PROGRESS, ""
                state = StatusCode.SUCCESS, ""
            except Error as error:
                state = _outcome_of(error)
                if state[0] is StatusCode.ERR_RDMA_OP and (react := self._on_link_failure):
                    react()
            self._state, self._on_link_failure = state, None
        return state


def _outcome_of(error: Exception) -> tuple[StatusCode, str]:
    if not isinstance(error, Error):
        return StatusCode.ERR_BAD_STATE, f"{type(error).__name__}: {error}"
    if isinstance(error, InvalidArgumentError):
        return StatusCode.ERR_INVALID_ARGS, str(error)
    if isinstance(error, FailedPreconditionError):
        return StatusCode.ERR_BAD_STATE, str(error)
    return StatusCode.ERR_RDMA_OP, str(error)


def status_of(what: Error | None) -> TransferStatus:
    """Makes the status of an error that kept a transfer from starting, or a success for None."""
    status = TransferStatus()
    status._state = (StatusCode.SUCCESS, "") if what is None else _outcome_of(what)
    return status


def unposted_status() -> TransferStatus:
    """Makes the status of a transfer that another thread will post, and then `settle()`."""
    status = TransferStatus()
    status._state = threading.Event()
    return status


def settle(
    status: TransferStatus,
    what: Transfer | Exception,
    on_link_failure: Callable[[], None] | None = None,
) -> None:
    """Gives a status its transfer, or the error that kept the transfer from starting."""
    before, status._on_link_failure = status._state, on_link_failure
    status._state = _outcome_of(what) if isinstance(what, Exception) else what
    if isinstance(before, threading.Event):
        before.set()
    # This poll detects a failed link, which a program that drops its statuses would never do.
    status._poll()


def wait_until_posted(statuses: Iterable[TransferStatus], seconds: float) -> None:
    end = time.monotonic() + seconds
    for status in statuses:
        if isinstance(state := status._state, threading.Event):
            state.wait(end - time.monotonic())


def wait_for(statuses: Iterable[TransferStatus], timeout_ms: int) -> StatusCode:
    left = [instance("a status", each, TransferStatus) for each in listed("statuses", statuses)]
    limit = integer("timeout_ms", timeout_ms, -INT64_MAX, INT64_MAX)
    end = math.inf if limit < 0 else time.monotonic() + limit / 1000
    while True:
        codes = [status.Code() for status in left]
        if failures := [code for code in codes if code > StatusCode.IN_PROGRESS]:
            return failures[0]
        seconds = min(end - time.monotonic(), _SLICE_SECONDS)
        if StatusCode.IN_PROGRESS not in codes or seconds <= 0:
            return max(codes, default=StatusCode.SUCCESS)
        if any(isinstance(status._state, threading.Event) for status in left):
            wait_until_posted(left, seconds)
            continue
        states = [status._state for status in left]
        with contextlib.suppress(Error):  # the statuses report the error
            wait_all([state for state in states if isinstance(state, Transfer)], seconds)
