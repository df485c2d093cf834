"""DeepEP's events, which its callers import from a module of this name."""

from collections.abc import Sequence

import torch

__all__ = ["EventHandle", "EventOverlap"]


class EventHandle:
    """An event at the point that the current stream has reached. On the CPU it does nothing."""

    def __init__(self) -> None:
        self._event = None
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            self._event = torch.cuda.current_stream().record_event()  # type: ignore[no-untyped-call]

    def current_stream_wait(self) -> None:
        """Makes later work on the current stream wait for this event."""
        if self._event is not None:
            torch.cuda.current_stream().wait_event(self._event)


class EventOverlap:
    """The end of a call. `event` is None unless the call was made with `async_finish`.

    As a context manager, it makes the current stream wait on leaving. `extra_tensors` are only kept
    alive.
    """

    def __init__(
        self,
        event: EventHandle | None = None,
        extra_tensors: Sequence[torch.Tensor | None] | None = None,
    ) -> None:
        self.event, self.extra_tensors = event, extra_tensors

    def current_stream_wait(self) -> None:
        """Makes later work on the current stream wait for the call that returned this object."""
        if self.event is not None:
            self.event.current_stream_wait()

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self.current_stream_wait()
