"""Memory that transfers move bytes between: an agent's own, and its peers'."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mori import _core
from mori._arguments import DType, decoded
from mori._arrays import NUMPY, Library, layout_of_view, torch_library
from mori._closing import Closing
from mori._devices import Device
from mori._errors import FailedPreconditionError
from mori._tensors import mark_written

if TYPE_CHECKING:
    import torch as pytorch
    from numpy.typing import NDArray


class Region(Closing):
    """An agent's memory, from `agent.register()` or `agent.allocate()`.

    A region is deregistered when it is closed, or when it is garbage and its agent's transfers on
    it have ended. Until then it keeps the memory of a registered array.
    """

    def __init__(
        self, owner: object, handle: _core.Region, device: Device, allocated: bool
    ) -> None:
        self._owner = owner  # the Agent, which would close once it is garbage
        self._handle, self._device, self._allocated = handle, device, allocated
        self._nbytes = handle.memory().nbytes
        self._counters: list[Any] = [None]  # the version counter that its tensors share

    @property
    def nbytes(self) -> int:
        """The size of the region in bytes."""
        return self._nbytes

    def descriptor(self) -> bytes:
        """Returns the secret bytes that open this region, for a peer's `Agent.attach()`."""
        return self._handle.descriptor()

    def numpy(
        self, dtype: DType = "uint8", shape: Sequence[int] | int | None = None, *, offset: int = 0
    ) -> "NDArray[Any]":
        """Returns a NumPy view of an allocated region on the host, from `offset` bytes in.

        The view keeps the memory alive, but not registered. Without a shape, it has one axis and
        reaches to the end.
        """
        if self._device.on_gpu:
            raise FailedPreconditionError(f"NumPy cannot read memory on {self._device.name}")
        array: NDArray[Any] = self._view(NUMPY, dtype, shape, offset)
        return array

    def torch(
        self, dtype: DType = "uint8", shape: Sequence[int] | int | None = None, *, offset: int = 0
    ) -> "pytorch.Tensor":
        """Returns a tensor view of an allocated region, from `offset` bytes in.

        The view keeps the memory alive, but not registered. Without a shape, it has one axis and
        reaches to the end.
        """
        tensor: pytorch.Tensor = self._view(torch_library(), dtype, shape, offset)
        return tensor

    def _view(self, library: Library, dtype: DType, shape: Any, offset: int) -> Any:
        if not self._allocated:
            raise FailedPreconditionError("the region is of an array of yours; use that array")
        layout = layout_of_view(library, self.nbytes, dtype, shape, offset)
        return library.counted(library.view(self._handle.memory(), *layout), self._counters, 0)

    def _check(self, written: bool) -> None:
        """Raises if a registered tensor has moved. With `written`, tells autograd of a write."""
        self._handle.check(written)
        if written:
            mark_written(self._counters[0])

    def deregister(self) -> None:
        """Ends all transfers from and to the region. Once it returns, the memory is not touched
        again.

        The call can time out on a peer of this node that has stopped in a copy, and can then be
        tried again.
        """
        self._handle.deregister()

    def close(self) -> None:
        """Deregisters the region, as `deregister()` does."""
        self.deregister()


class RemoteRegion:
    """A peer's memory, from `agent.attach()`.

    The memory is unmapped once this object and its batches are garbage and its transfers have
    ended. It is of no more use once the peer has deregistered it, revoked this agent or been lost.
    """

    def __init__(self, handle: _core.RemoteRegion) -> None:
        self._handle = handle
        self._peer, self._nbytes, self._writable = handle.info()

    @property
    def peer(self) -> str:
        """The name of the agent that owns the region."""
        return decoded(self._peer)

    @property
    def nbytes(self) -> int:
        """The size of the region in bytes."""
        return self._nbytes

    @property
    def writable(self) -> bool:
        """Whether the owner lets peers write to the region."""
        return self._writable
