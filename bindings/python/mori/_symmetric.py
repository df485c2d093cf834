"""Symmetric memory, its arrays, and places in it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from mori import _constants as c
from mori import _core, _deferred_free
from mori._arguments import DType, dtype_name, integer, keyword
from mori._arrays import NUMPY, Library, layout_of_view, torch_library
from mori._closing import Closing
from mori._devices import Device
from mori._errors import FailedPreconditionError
from mori._pins import Pin
from mori._tensors import mark_written

if TYPE_CHECKING:
    import torch as pytorch
    from numpy.typing import NDArray

WORDS = {
    "int32": c.MORI_WORD_INT32,
    "uint32": c.MORI_WORD_UINT32,
    "int64": c.MORI_WORD_INT64,
    "uint64": c.MORI_WORD_UINT64,
}

# The pins of registered arrays, which stay for as long as a peer may write to those.
_pins: set[Pin] = set()


class Place:
    """An offset in symmetric memory, and the type of the word there, from `memory.at()`."""

    __slots__ = ("_handle", "_memory", "_offset", "_word")

    def __init__(self, memory: "SymmetricMemory", offset: int, word: int) -> None:
        self._memory, self._handle, self._offset, self._word = memory, memory._handle, offset, word

    def pointer(self, layout_version: int) -> bytes:
        """Returns a `mori::SymmetricPtr` for a kernel built with that MORI_LAYOUT_VERSION."""
        return _core.symmetric_pointer(self, integer("layout_version", layout_version))


class SymmetricMemory(Closing):
    """Memory of one size on every rank, from `comm.allocate()` or `comm.register()`."""

    def __init__(
        self,
        owner: object,
        comm: _core.Comm,
        device: Device,
        handle: _core.Symmetric,
        array: object = None,
    ) -> None:
        self._owner = owner  # the Communicator, which would close `comm` once it is garbage
        self._comm, self._device, self._handle = comm, device, handle
        self._rank, self._size = comm.rank(), comm.size()
        self._nbytes = handle.part(-1).nbytes
        self._closed = False
        self._pin = None if array is None else Pin(array)  # native/shmem.cc checks it
        # For each rank's part, the version counter that its tensors share.
        self._counters: list[Any] = [None] * self._size
        if self._pin is not None:
            _pins.add(self._pin)
            self._counters[self._rank] = self._pin.counter

    @property
    def nbytes(self) -> int:
        """The size of each rank's part in bytes."""
        return self._nbytes

    def at(self, offset: int, dtype: DType = "uint64") -> Place:
        """Returns the place `offset` bytes in, for `mori.Shmem`.

        `dtype` is the type of the word there: int32, uint32, int64 or uint64.
        """
        word = keyword("dtype", dtype_name("dtype", dtype), WORDS)
        return Place(self, integer("offset", offset, 0, self.nbytes), word)

    def numpy(
        self,
        dtype: DType = "uint8",
        shape: Sequence[int] | int | None = None,
        *,
        offset: int = 0,
        rank: int | None = None,
    ) -> "NDArray[Any]":
        """Returns a NumPy view of this rank's part, or that of `rank`, from `offset` bytes in.

        The memory must be on the host, and the view keeps it alive. Without a shape, the view has
        one axis and reaches to the end.
        """
        if self._device.on_gpu:
            raise FailedPreconditionError(f"NumPy cannot read memory on {self._device.name}")
        array: NDArray[Any] = self._view(NUMPY, dtype, shape, offset, rank)
        return array

    def torch(
        self,
        dtype: DType = "uint8",
        shape: Sequence[int] | int | None = None,
        *,
        offset: int = 0,
        rank: int | None = None,
    ) -> "pytorch.Tensor":
        """Returns a tensor view of this rank's part, or that of `rank`, from `offset` bytes in.

        The view keeps the memory alive. Without a shape, it has one axis and reaches to the end.
        """
        tensor: pytorch.Tensor = self._view(torch_library(), dtype, shape, offset, rank)
        return tensor

    def _view(
        self, library: Library, dtype: DType, shape: Any, offset: int, rank: int | None
    ) -> Any:
        own, extents, offset = layout_of_view(library, self.nbytes, dtype, shape, offset)
        rank = self._rank if rank is None else integer("rank", rank, 0, self._size - 1)
        part = self._handle.part(rank)
        if part.nbytes < self.nbytes:
            raise FailedPreconditionError(f"rank {rank}'s part is not mapped here; use mori.Shmem")
        return library.counted(library.view(part, own, extents, offset), self._counters, rank)

    def _mark_written(self, rank: int) -> None:
        mark_written(self._counters[rank])

    def free(self) -> None:
        """Collective. Waits for the current stream and the other ranks, and releases the memory.

        Views of allocated memory keep it alive. Views of registered memory must be gone.
        """
        self._comm.synchronize(self._device.stream())
        _deferred_free.release_idle()
        self._comm.free(self._handle)
        if self._pin is not None:
            _pins.remove(self._pin)
            self._pin = None

    def close(self) -> None:
        """Drops this rank's handle, without the other ranks. Peers keep what they have mapped."""
        self._handle.close()
        self._closed = True

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        """Frees registered memory, unless an exception may keep other ranks from doing so."""
        try:
            if kind is None and self._pin is not None and not self._closed:
                self.free()
        finally:
            self.close()
