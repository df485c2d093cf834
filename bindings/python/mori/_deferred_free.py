"""Keeps the memory of a dropped tensor for the kernels that are queued on it.

PyTorch lets a program drop a tensor as soon as it has launched a kernel on it. Unmapping does not
wait for that kernel, and waiting here could hang or break a graph capture.
"""

import collections
import contextlib
import weakref
from typing import Any

from mori import _core
from mori._devices import Device
from mori._errors import Error

# A finalizer can run in the middle of any code, so this queue has no lock.
_dropped: collections.deque[tuple[Device, set[int], _core.Memory]] = collections.deque()


def watch(tensor: Any, memory: _core.Memory) -> None:
    """Keeps `memory` after the last view of `tensor` is dropped, until two streams are idle.

    They are the stream that is current now, and the one that is current at the drop.
    """
    device = Device(tensor.device)
    watcher = weakref.finalize(tensor.untyped_storage(), _keep, device, device.stream(), memory)
    watcher.atexit = False  # type: ignore[misc]


def _keep(device: Device, first_stream: int, memory: _core.Memory) -> None:
    _dropped.append((device, {first_stream, device.stream()}, memory))
    release_idle()


def release_idle() -> None:
    """Lets go of the memory whose streams are idle."""
    with contextlib.suppress(IndexError):
        for _ in range(len(_dropped)):
            device, streams, memory = _dropped.popleft()
            if busy := {stream for stream in streams if not _is_idle(device, stream)}:
                _dropped.append((device, busy, memory))


def _is_idle(device: Device, stream: int) -> bool:
    try:
        return device.handle.is_idle(stream)
    except Error:
        return False  # the stream's own calls will report the error
