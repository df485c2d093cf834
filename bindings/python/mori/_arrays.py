"""NumPy and PyTorch behind one interface: reading their arrays, and making results in kind."""

import abc
import contextlib
import importlib
import math
import sys
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from mori import _core, _deferred_free, _pins, _tensors
from mori._arguments import INT64_MAX, DType, dtype_name, integer, listed
from mori._errors import FailedPreconditionError, InvalidArgumentError
from mori._torch_internals import outside_modes


class Array(Protocol):
    """A NumPy array or a PyTorch tensor. On the CPU, any other that has DLPack is read as NumPy."""

    def __dlpack_device__(self) -> Any: ...


A = TypeVar("A", bound=Array)


class Library(abc.ABC):
    """What mori needs of an array library, NumPy or PyTorch, to make results of that kind."""

    int32: Any
    int64: Any
    float32: Any

    @abc.abstractmethod
    def dtype(self, name: str) -> Any: ...

    @abc.abstractmethod
    def empty(self, like: Any, shape: Sequence[int], dtype: Any) -> Any:
        """Makes an uninitialized array on the device of `like`."""

    @abc.abstractmethod
    def view(self, memory: _core.Memory, dtype: Any, shape: Sequence[int], offset: int = 0) -> Any:
        """Makes an array that keeps `memory` alive. The array must fit there, and be aligned."""

    @abc.abstractmethod
    def aliases(self, views: list[Any]) -> list[Any]:
        """Makes a new array object with the same elements for each of `views` that is not None."""

    @abc.abstractmethod
    def counted(self, view: Any, counters: list[Any], index: int) -> Any:
        """Gives `view` with the version counter of `counters[index]`, making that if it is None."""


def _count(shape: Sequence[int]) -> int:
    return int(np.prod(shape, dtype=np.int64))


class _Exposed:
    def __init__(self, memory: _core.Memory) -> None:
        self.memory = memory
        self.__array_interface__ = {
            "version": 3,
            "data": (memory.address, False),
            "shape": (memory.nbytes,),
            "typestr": "|u1",
        }


class NumPy(Library):
    int32, int64, float32 = np.dtype(np.int32), np.dtype(np.int64), np.dtype(np.float32)

    def dtype(self, name: str) -> Any:
        if name.startswith(("bfloat", "float8")):
            try:
                importlib.import_module("ml_dtypes")
            except ImportError:
                raise FailedPreconditionError(f"NumPy needs ml_dtypes for {name}") from None
        with contextlib.suppress(TypeError):
            if (dtype := np.dtype(name)).itemsize > 0 and _NUMPY_DTYPES[dtype] >= 0:
                return dtype
        raise InvalidArgumentError(f"dtype is {name!r}, which is no plain type of NumPy")

    def empty(self, like: Any, shape: Sequence[int], dtype: Any) -> Any:
        return np.empty(shape, dtype)

    def view(self, memory: _core.Memory, dtype: Any, shape: Sequence[int], offset: int = 0) -> Any:
        end = offset + _count(shape) * dtype.itemsize
        if end == offset:
            return np.empty(shape, dtype)
        return np.asarray(_Exposed(memory))[offset:end].view(dtype).reshape(shape)

    def aliases(self, views: list[Any]) -> list[Any]:
        return [None if view is None else view.view() for view in views]

    def counted(self, view: Any, counters: list[Any], index: int) -> Any:
        return view


class Torch(Library):
    def __init__(self) -> None:
        self._torch = torch = importlib.import_module("torch")
        self.int32, self.int64, self.float32 = torch.int32, torch.int64, torch.float32

    def dtype(self, name: str) -> Any:
        if isinstance(dtype := getattr(self._torch, name, None), self._torch.dtype):
            return dtype
        raise InvalidArgumentError(f"dtype is {name!r}, which is no type of PyTorch")

    def empty(self, like: Any, shape: Sequence[int], dtype: Any) -> Any:
        # PyTorch parses separate extents faster than a tuple.
        return like.new_empty(*shape, dtype=dtype) if shape else like.new_empty((), dtype=dtype)

    def view(self, memory: _core.Memory, dtype: Any, shape: Sequence[int], offset: int = 0) -> Any:
        end = offset + _count(shape) * dtype.itemsize
        # A view may be kept, and used later outside the caller's modes.
        with outside_modes():
            whole = self._torch.from_dlpack(memory.to_dlpack())
            _pins.hold_permanently(whole)
            if whole.is_cuda:
                _deferred_free.watch(whole, memory)
            return whole[offset:end].view(dtype).view(tuple(shape))

    def aliases(self, views: list[Any]) -> list[Any]:
        with outside_modes():
            return [None if view is None else view.detach() for view in views]

    def counted(self, view: Any, counters: list[Any], index: int) -> Any:
        with outside_modes():
            if counters[index] is None:
                counters[index] = view.new_empty(0)
            # detach() shares a tensor's version counter, and setting `data` keeps it.
            counted = counters[index].detach()
            counted.data = view
            return counted


NUMPY = NumPy()
LIBRARIES: dict[type, Library] = {np.ndarray: NUMPY}


def torch_library() -> Library:
    kind = importlib.import_module("torch").Tensor
    return LIBRARIES.get(kind) or LIBRARIES.setdefault(kind, Torch())


def layout_of_view(
    library: Library, nbytes: int, dtype: DType, shape: Any, offset: int
) -> tuple[Any, list[int], int]:
    """Checks the dtype, shape and offset of a user's view of `nbytes`, for `library.view()`."""
    own = library.dtype(dtype_name("dtype", dtype))
    offset = integer("offset", offset, 0, nbytes)
    if offset % own.itemsize:
        raise InvalidArgumentError(
            f"offset is {offset}, but {own} needs a multiple of {own.itemsize}"
        )
    room = (nbytes - offset) // own.itemsize
    shape = room if shape is None else shape
    extents = listed("shape", shape) if hasattr(shape, "__len__") else [shape]
    extents = [integer("an extent of shape", extent, 0, INT64_MAX) for extent in extents]
    if math.prod(extents) > room:
        raise InvalidArgumentError(
            f"shape is {tuple(extents)}, but there is room for {room} elements of {own}"
        )
    return own, extents, offset


def adopt(name: str, array: Any) -> tuple[Library, Any]:
    """Gives the library for a call's results, and `array` as an array of that library."""
    library = LIBRARIES.get(type(array))
    if library is not None and (library is NUMPY or not array.is_nested):
        return library, array
    if _tensors.is_tensor(type(array)):
        # Callers go on to read its shape and device, which wrappers and nested tensors may lack.
        if _tensors.is_wrapper(type(array)) or array.is_nested:
            _tensors.plain_tensor(name, array)
        return torch_library(), array
    return NUMPY, array if isinstance(array, np.ndarray) else _import_other(name, array)


def _import_other(name: str, array: Any) -> Any:
    what = "None" if array is None else f"a {type(array).__name__}"
    if not hasattr(array, "__dlpack__"):
        raise InvalidArgumentError(f"{name} is {what}, but must be an array of NumPy or PyTorch")
    if array.__dlpack_device__()[0] != 1:
        raise InvalidArgumentError(
            f"{name} is {what} on a GPU, where calls go on PyTorch's current stream; "
            "pass torch.from_dlpack() of it"
        )
    try:
        return np.from_dlpack(array)
    except (BufferError, RuntimeError) as error:
        raise InvalidArgumentError(f"{name} is {what} that NumPy cannot read: {error}") from None


class _NumPyDTypes(dict[Any, int]):
    """Maps a dtype to mori's code: zero if mori can only move it, and negative if it is refused."""

    def __missing__(self, dtype: Any) -> int:
        code = 0 if dtype.isnative and not dtype.hasobject else -1
        if code == 0:
            with contextlib.suppress(InvalidArgumentError):
                code = _core.parse_dtype(dtype.name)
        return self.setdefault(dtype, code)


_NUMPY_DTYPES = _NumPyDTypes()


def export_tensor(name: str, tensor: Any) -> object:
    try:
        return sys.modules["torch"].utils.dlpack.to_dlpack(tensor)
    except (BufferError, RuntimeError) as error:
        _tensors.plain_tensor(name, tensor)
        raise InvalidArgumentError(f"{name} has no plain memory: {error}") from None


def reader_of(kind: type) -> object:
    """Tells native/arrays.cc how to read the instances of a type."""
    if issubclass(kind, np.ndarray):
        return _tensors.unmasked if _tensors.is_masked_array(kind) else _NUMPY_DTYPES
    if _tensors.is_tensor(kind):
        if _tensors.is_wrapper(kind):
            return _tensors.plain_tensor
        table = getattr(kind, "__dlpack_c_exchange_api__", None)
        return table if type(table).__name__ == "PyCapsule" else export_tensor
    return _import_other
