"""What mori needs of PyTorch that has no public name, or none that is quick enough.

Addresses and offsets are found in the PyTorch that is running, and are None if they cannot be.
"""

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from typing import Any

# `resizable_` lies within this many bytes of a `c10::StorageImpl`, which is longer.
_STORAGE_BYTES = 72


def function_address(symbol: str) -> int | None:
    """Finds a function in the libraries that PyTorch has loaded, for native/torch_api.cc."""
    function = getattr(ctypes.CDLL(sys.modules["torch"]._C.__file__), symbol, None)
    return None if function is None else ctypes.cast(function, ctypes.c_void_p).value


@contextlib.contextmanager
def outside_modes() -> Iterator[None]:
    """A context for making ordinary tensors, inside any mode, transform or operator."""
    torch = sys.modules["torch"]
    with (
        torch.inference_mode(False),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableFuncTorch(),
        torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False),
    ):
        yield


def tensor_offset() -> int | None:
    """Where a tensor's Python object has its `at::Tensor`, which is one pointer."""
    torch = sys.modules["torch"]
    with outside_modes():
        probe = torch.empty(0, device="cpu")
    word = ctypes.sizeof(ctypes.c_size_t)
    words = (ctypes.c_size_t * (torch._C.TensorBase.__basicsize__ // word)).from_address(id(probe))
    return next((word * i for i, value in enumerate(words[:]) if value == probe._cdata), None)


def changes_show(offset: int, nbytes: int) -> bool:
    """Whether those bytes of a `c10::TensorImpl` show any change of where its elements are."""
    torch = sys.modules["torch"]
    with outside_modes():
        whole = torch.empty(3, 2, dtype=torch.float32, device="cpu")
        square = whole[:2]
        others = square.clone(), whole[1:], whole, square.T, square[None], square.view(torch.int32)
        probe = square.detach()
        for other in others:
            probe.data = square
            before = ctypes.string_at(probe._cdata + offset, nbytes)
            probe.data = other
            if ctypes.string_at(probe._cdata + offset, nbytes) == before:
                return False
    return True


@functools.cache
def _resizable_offset() -> int | None:
    """Finds a storage's `resizable_` flag: the one byte that `Tensor.numpy()` turns to false."""
    torch = sys.modules["torch"]
    with outside_modes():
        probe = torch.empty(1, dtype=torch.uint8, device="cpu")
        storage = probe.untyped_storage()
        before = ctypes.string_at(storage._cdata, _STORAGE_BYTES)
        probe.numpy()
    after = ctypes.string_at(storage._cdata, _STORAGE_BYTES)
    changed = [i for i in range(_STORAGE_BYTES) if before[i] != after[i]]
    if len(changed) != 1 or storage.resizable():
        return None
    return changed[0] if (before[changed[0]], after[changed[0]]) == (1, 0) else None


def resizable_flag(storage: Any) -> ctypes.c_bool | None:
    """Gives the flag that every reallocation of `storage` checks, valid while `storage` lives."""
    offset = _resizable_offset()
    return None if offset is None else ctypes.c_bool.from_address(storage._cdata + offset)
