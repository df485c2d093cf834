"""Batches of pieces, and their transfers."""

import dataclasses
import sys
from collections.abc import Iterable, Sequence
from typing import Any, SupportsIndex

import numpy as np

from mori import _constants as c
from mori import _core, _in_flight
from mori._arguments import (
    INT64_MAX,
    Seconds,
    encoded,
    instance,
    integer,
    keyword,
    listed,
    wait_milliseconds,
)
from mori._arrays import Array
from mori._devices import Device
from mori._errors import InvalidArgumentError, TimeoutError
from mori._regions import Region, RemoteRegion
from mori._tensors import plain_values

Integers = SupportsIndex | Sequence[SupportsIndex] | Array

_DIRECTIONS = {"write": c.MORI_DIRECTION_WRITE, "read": c.MORI_DIRECTION_READ}


@dataclasses.dataclass(eq=False, frozen=True, slots=True)
class Pieces:
    """Byte ranges to copy between one pair of regions. A single size applies to all the pieces."""

    local: Region
    remote: RemoteRegion
    local_offsets: Integers
    remote_offsets: Integers
    sizes: Integers


def int64_array(name: str, values: Any) -> Any:
    values = plain_values(name, values)
    try:
        array = np.asarray(values)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"{name} must be integers on the host: {error}") from None
    if array.ndim > 1:
        raise InvalidArgumentError(f"{name} has shape {array.shape}, but must have one axis")
    if array.size and array.dtype.kind not in "iu":
        if not isinstance(values, list | tuple) or array.dtype.kind == "b":
            raise InvalidArgumentError(f"{name} has dtype {array.dtype}, but must have integers")
        # NumPy makes floats of a mix of signed and unsigned integers.
        array = np.array([integer(f"one of {name}", each, 0, INT64_MAX) for each in values])
    if array.size and array.dtype.kind == "u":
        integer(f"one of {name}", array.max(), 0, INT64_MAX)
    return np.require(array.reshape(-1), np.int64, ["C", "A"])


def _limit(timeout: Seconds | None) -> int:
    return INT64_MAX if timeout is None else wait_milliseconds(timeout)


class Transfer:
    """A read or write that is under way. It keeps its regions alive, and goes on if it is dropped.

    Once a transfer has ended, in any way, its local memory is not touched again. Success means that
    the bytes are readable at their destination, and that the peer has the notification, if there is
    one. After a failure, the bytes may be there in part.
    """

    def __init__(self, handle: _core.Transfer, batch: "Batch") -> None:
        self._handle, self._batch = handle, batch

    def __del__(self) -> None:
        if not sys.is_finalizing():
            _in_flight.release_when_ended(self._handle)

    def poll(self) -> bool:
        """Returns whether the transfer has succeeded, without waiting. Raises if it has failed."""
        return self._succeeds_within(0)

    def wait(self, timeout: Seconds | None = None) -> None:
        """Waits for the transfer to end, and raises if it has failed.

        After `timeout` the call raises TimeoutError, and the transfer goes on. Without a timeout,
        the wait is bounded by the agent's timeout for a peer that makes no progress.
        """
        if not self._succeeds_within(_limit(timeout)):
            raise TimeoutError(f"the transfer has not ended within timeout={timeout}, and goes on")

    def _succeeds_within(self, timeout_ms: int) -> bool:
        if done := self._handle.wait(timeout_ms):
            _in_flight.release(self._handle)
        return done

    def cancel(self) -> None:
        """Makes the transfer end soon with AbortedError and no notification, unless it has ended.

        Bytes that have been sent can still land at the peer. If the notification has been sent, the
        transfer succeeds once the peer has that, or else is cancelled after a second.
        """
        self._handle.cancel()


def _handles(transfers: Iterable[Transfer]) -> list[_core.Transfer]:
    return [instance("a transfer", t, Transfer)._handle for t in listed("transfers", transfers)]


def wait_all(transfers: Iterable[Transfer], timeout: Seconds | None = None) -> None:
    """Waits for all the transfers to end, and then raises the first failure among them.

    After `timeout` the call raises TimeoutError, and the transfers go on.
    """
    handles = _handles(transfers)
    if not _core.Transfer.wait_all(handles, _limit(timeout)):
        raise TimeoutError(f"not all transfers have ended within timeout={timeout}; they go on")
    for handle in handles:
        _in_flight.release(handle)


def wait_any(transfers: Iterable[Transfer], timeout: Seconds | None = None) -> int:
    """Waits for any of the transfers to end, in any way, and returns its index.

    After `timeout` the call raises TimeoutError, and the transfers go on.
    """
    index = _core.Transfer.wait_any(_handles(transfers), _limit(timeout))
    if index < 0:
        raise TimeoutError(f"no transfer has ended within timeout={timeout}; they go on")
    return index


class Batch:
    """Checked and merged pieces, from `agent.prepare()`. It keeps its regions alive."""

    def __init__(self, agent: _core.Agent, direction: str, parts: Iterable[Pieces]) -> None:
        code = keyword("direction", direction, _DIRECTIONS)
        self._regions: list[Region] = []
        checked = []
        for part in listed("parts", parts):
            instance("a part", part, Pieces)
            self._regions.append(instance("local", part.local, Region))
            checked.append(
                (
                    self._regions[-1]._handle,
                    instance("remote", part.remote, RemoteRegion)._handle,
                    int64_array("local_offsets", part.local_offsets),
                    int64_array("remote_offsets", part.remote_offsets),
                    int64_array("sizes", part.sizes),
                )
            )
        self._handle = _core.Batch.prepare(agent, code, checked)
        self._reads = code == _DIRECTIONS["read"]
        self._gpu = next((own._device for own in self._regions if own._device.on_gpu), None)

    @property
    def nbytes(self) -> int:
        """The number of bytes that one post of the batch moves."""
        return self._handle.info()[0]

    @property
    def pieces(self) -> int:
        """The number of pieces after merging."""
        return self._handle.info()[1]

    def post(self, *, notify: bytes | str | None = None, after: object = "current") -> Transfer:
        """Starts a transfer of the batch. A batch can be posted any number of times, also at once.

        `notify` reaches the peer once, after all of the bytes. The transfer succeeds only when the
        peer has it, and fails with ResourceExhaustedError if the peer has left too many unread.

        `after` is a stream or a recorded event of PyTorch, or None to start at once. By default it
        is the current stream of the first GPU that a local region is on.
        """
        message = None if notify is None else encoded("notify", notify)
        device, stream, event = self._start(after)
        for region in self._regions:
            region._check(self._reads)
        handle = self._handle.post(message, device, stream, event)
        _in_flight.hold(handle, (self, after))
        return Transfer(handle, self)

    def _start(self, after: Any) -> tuple[str | None, int | None, int]:
        if after is None:
            return None, None, 0
        if isinstance(after, str) and after == "current":
            return None, None if self._gpu is None else self._gpu.stream(), 0
        if torch := sys.modules.get("torch"):
            if isinstance(after, torch.cuda.Stream):
                return Device(after.device).name, after.cuda_stream, 0
            if isinstance(after, torch.cuda.Event):
                if not after.cuda_event:
                    raise InvalidArgumentError("after is an event that has not been recorded")
                return Device(after.device).name, None, after.cuda_event
        raise InvalidArgumentError(
            f"after is {after!r}, but must be a torch.cuda.Stream or Event, 'current' or None"
        )
