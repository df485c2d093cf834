"""Keeps an array's memory where it is, for as long as peers know its address."""

import contextlib
import ctypes
import functools
import os
import sys
import threading
import weakref
from typing import Any

import numpy as np

from mori import _torch_internals
from mori._errors import FailedPreconditionError, UnsupportedError
from mori._tensors import (
    bytes_reached,
    has_version,
    is_tensor,
    is_wrapper,
    mark_written,
    plain_tensor,
)

# The methods of a storage that replace its memory, whether or not it is resizable.
_BY_DESCRIPTOR, _BY_NAME = "_share_fd_cpu_", "_share_filename_cpu_"
_MOVES = _BY_DESCRIPTOR, _BY_NAME, "_swap_data_ptr_"

# A finalizer can end one pin in the middle of making another, so the lock is reentrant.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


def _refuse_move(storage: "weakref.ref[Any]", method: str, pid: int, *arguments: object) -> Any:
    if os.getpid() != pid:  # no peer reaches a forked child's copy
        return getattr(type(storage()), method)(storage(), *arguments)
    raise FailedPreconditionError(
        "the tensor's memory is mori's or is registered with it, and cannot move, as it would for "
        "share_memory_() or a multiprocessing queue; share a clone(), or share before registering"
    )


def _sharing_method(storage: Any) -> str | None:
    """Names the method that has put `storage` in shared memory, if any. A repeat moves nothing."""
    if storage.device.type != "cpu" or not storage.is_shared():
        return None
    try:
        storage._get_shared_fd()
    except RuntimeError:
        return _BY_NAME
    return _BY_DESCRIPTOR


class _Hold:
    """Makes PyTorch refuse to reallocate a storage. All pins of that storage share one."""

    def __init__(self, storage: Any) -> None:
        self._flag: ctypes.c_bool | None = None
        if storage.resizable():
            self._flag = _torch_internals.resizable_flag(storage)
            if self._flag is None:
                raise UnsupportedError(
                    f"mori cannot keep PyTorch {sys.modules['torch'].__version__} from resizing "
                    "the tensor; register torch.from_dlpack() of it, and never resize the tensor"
                )
            self._flag.value = False
        harmless = _sharing_method(storage)
        self._refused = [name for name in _MOVES if hasattr(storage, name) and name != harmless]
        for name in self._refused:
            refusal = functools.partial(_refuse_move, weakref.ref(storage), name, os.getpid())
            setattr(storage, name, refusal)

    def undo(self, storage: Any) -> None:
        for name in self._refused:
            delattr(storage, name)
        if self._flag is not None:
            self._flag.value = True


def _take_hold(storage: Any) -> None:
    # PyTorch keeps a storage's Python object, and its attributes, as long as the storage.
    state = vars(storage)
    with _lock:
        # The holder is counted first, so that a finalizer that ends the only other pin leaves the
        # hold in place.
        state.setdefault("_mori_holders", []).append(None)
        try:
            if "_mori_hold" not in state:
                state["_mori_hold"] = _Hold(storage)
        except UnsupportedError:
            state["_mori_holders"].pop()
            raise


def _release_hold(storage: Any) -> None:
    state = vars(storage)
    with _lock:
        state["_mori_holders"].pop()
        if not state["_mori_holders"]:
            state.pop("_mori_hold").undo(storage)


def hold_permanently(tensor: Any) -> None:
    """Fixes the storage of a view of mori's memory, which would silently be a copy if it moved."""
    _take_hold(tensor.untyped_storage())


def _is_plain(tensor: Any) -> bool:
    """Whether `tensor` has a storage. A view's base can be sparse, nested or a wrapper."""
    strided = tensor.layout is sys.modules["torch"].strided
    return strided and not tensor.is_nested and not is_wrapper(type(tensor))


class _Layout:
    """Where the elements of a tensor lay in its storage when that was pinned."""

    def __init__(self, tensor: Any) -> None:
        self.tensor, self._as_pinned = tensor, tensor.data
        self._storage, self._shape = tensor.untyped_storage(), tensor.shape

    def has_storage(self) -> bool:
        return self.tensor.untyped_storage() is self._storage

    def repair(self) -> None:
        """Restores the shape after a refused resize_() has left it reaching past the storage."""
        tensor = self.tensor
        if tensor.shape == self._shape or not self.has_storage():
            return
        if bytes_reached(tensor) > self._storage.nbytes():
            tensor.data = self._as_pinned


def _release(storage: Any, layouts: list[_Layout]) -> None:
    _release_hold(storage)
    for layout in layouts:
        layout.repair()


class Pin:
    """Keeps the memory of `array` from being freed, and makes changes that would move it fail.

    A tensor can still be pointed elsewhere, by `.data =` or `set_()`. `check()` detects that.

    Attributes:
        counter: An empty tensor that shares the pinned tensor's version counter, or else None.
    """

    def __init__(self, array: Any) -> None:
        self.counter: Any = None
        self._kept = [array]
        self._tensor: Any = None
        self._base: _Layout | None = None
        self._layouts: list[_Layout] = []
        if is_tensor(type(array)):
            self._tensor = tensor = plain_tensor("array", array)
            self._address, self._form = tensor.data_ptr(), (tuple(tensor.shape), tensor.dtype)
            self._hold_tensor(tensor)
        elif isinstance(array, np.ndarray):
            self._hold_owners(array)
        else:
            self._kept.append(np.from_dlpack(array))

    def check(self, written: bool = False) -> None:
        """Raises if the tensor has been given other memory. With `written`, tells autograd of a
        write.
        """
        for layout in self._layouts:
            layout.repair()
        if self._tensor is not None:
            if self._tensor.data_ptr() != self._address:
                raise self._moved("the registered tensor")
            if self._base is not None and not self._base.has_storage():
                raise self._moved("the base of the registered view")
        if written:
            mark_written(self.counter)

    def _moved(self, what: str) -> FailedPreconditionError:
        shape, dtype = self._form
        return FailedPreconditionError(
            f"{what} (shape {shape}, {dtype}, at {self._address:#x}) has been given other memory, "
            "as by .data =, set_() or Module.to(), so transfers no longer reach it; deregister it, "
            "and register it again"
        )

    def _hold_tensor(self, tensor: Any) -> None:
        storage, base = tensor.untyped_storage(), tensor._base
        with _torch_internals.outside_modes():
            self._layouts.append(_Layout(tensor))
            if base is not None and _is_plain(base) and base.untyped_storage() is storage:
                self._base = _Layout(base)
                self._layouts.append(self._base)
            if has_version(tensor):
                # detach() shares a tensor's version counter, and setting `data` keeps it.
                self.counter = tensor.detach()
                self.counter.data = self.counter.new_empty(0)
        _take_hold(storage)
        watcher = weakref.finalize(self, _release, storage, self._layouts)
        watcher.atexit = False  # type: ignore[misc]

    def _hold_owners(self, owner: Any) -> None:
        """Follows a NumPy array to whatever owns its memory."""
        while owner is not None:
            if is_tensor(type(owner)):
                self._hold_tensor(owner)
                return
            if isinstance(owner, np.ndarray):
                # Even with refcheck=False, NumPy resizes no array that has a weak reference.
                self._kept += owner, weakref.ref(owner)
            else:
                # A bytearray or an mmap is neither resized nor closed while it exports a buffer.
                with contextlib.suppress(TypeError, ValueError):
                    self._kept.append(memoryview(owner))
            owner = owner.obj if isinstance(owner, memoryview) else getattr(owner, "base", None)
