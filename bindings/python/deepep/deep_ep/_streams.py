"""Which stream a call goes on, and what it waits for. On the CPU there is nothing to do."""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import mori
from deep_ep.utils import EventHandle, EventOverlap


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def refuse_capture(device: torch.device, cause: str) -> None:
    """Raises during a capture, which a wait for the GPU would end with an obscure error."""
    if capturing(device):
        raise mori.FailedPreconditionError(f"this call cannot be captured in a graph: {cause}")


def follow(last: torch.cuda.Stream | None, device: torch.device) -> torch.cuda.Stream | None:
    """Gives the current stream, after making it wait for `last` if that is another."""
    if device.type != "cuda":
        return None
    current = torch.cuda.current_stream(device)
    if last is not None and last != current:
        with torch.cuda.stream(last):
            last_captures = capturing(device)
        # No event leads into or out of a capture. There, whoever replays the graph orders it.
        if last_captures == capturing(device):
            current.wait_stream(last)
    return current


class Call:
    """A call on the side stream. Its body sets `results`, and `event` is set after the body."""

    def __init__(self) -> None:
        self.results: Sequence[Tensor | None] = ()
        self.event = EventOverlap()


class SideStream:
    """The stream of a buffer's normal mode, which runs beside the caller's."""

    def __init__(self) -> None:
        self._streams: dict[torch.device, torch.cuda.Stream] = {}

    def on(self, device: torch.device) -> torch.cuda.Stream:
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device, priority=-1)  # type: ignore[no-untyped-call]
        return self._streams[device]

    @contextlib.contextmanager
    def call(
        self,
        device: torch.device,
        inputs: Sequence[Tensor | None],
        previous: EventOverlap | None,
        async_finish: bool,
    ) -> Iterator[Call]:
        """Runs the body on the side stream, after `previous` or else the caller's earlier work."""
        if previous is not None and not isinstance(previous, EventOverlap):
            raise mori.InvalidArgumentError(
                f"previous_event is a {type(previous).__name__}, but must be an EventOverlap"
            )
        call = Call()
        if device.type != "cuda":
            with torch.no_grad():
                yield call
            call.event = EventOverlap(EventHandle() if async_finish else None)
            return

        caller, side = torch.cuda.current_stream(device), self.on(device)
        start = None if previous is None else previous.event
        # record_stream() keeps the allocator from reusing memory that the other stream still needs,
        # but in a capture it does so until the end. There the streams take turns instead.
        captured = capturing(device)
        if start is None or captured:
            side.wait_stream(caller)
        if not captured:
            _record(inputs, side)
        with torch.cuda.stream(side), torch.no_grad():
            if start is not None:
                start.current_stream_wait()
            try:
                yield call
            except BaseException:
                caller.wait_stream(side)  # so that a capture can still end
                raise
            if async_finish:
                call.event = EventOverlap(EventHandle(), inputs if captured else None)
        if not async_finish:
            caller.wait_stream(side)
        if not captured:
            _record(call.results, caller)


def _record(tensors: Sequence[Tensor | None], stream: torch.cuda.Stream) -> None:
    for each in tensors:
        if each is not None:
            each.record_stream(stream)
