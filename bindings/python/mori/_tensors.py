"""Refusing arrays whose bytes are not simply their values, and tensors that would lose a gradient.

native/arrays.cc accepts an ordinary tensor by itself, and calls these functions for any other.
"""

import sys
from typing import Any

import numpy as np

from mori._errors import InvalidArgumentError

_WITH_GRADIENTS = "mori.torch has dispatch and combine with gradients"


def is_tensor(kind: type) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and issubclass(kind, torch.Tensor)


def is_wrapper(kind: Any) -> bool:
    """Whether a subclass of Tensor computes its operators itself, from whatever it holds."""
    return kind.__torch_dispatch__ is not sys.modules["torch"].Tensor.__torch_dispatch__


def is_masked_array(kind: type) -> bool:
    masked = sys.modules.get("numpy.ma")
    return masked is not None and issubclass(kind, masked.MaskedArray)


def unmasked(name: str, array: Any) -> Any:
    if b"\1" in array.mask.tobytes():  # a structured mask has no any()
        raise InvalidArgumentError(
            f"{name} has masked elements, and its mask would be lost; pass filled() or data of it"
        )
    return array.view(np.ndarray)


def plain_values(name: str, values: Any) -> Any:
    """Unwraps or refuses a tensor or a masked array that Python code will read. Others pass."""
    if is_tensor(type(values)):
        return plain_tensor(name, values)
    return unmasked(name, values) if is_masked_array(type(values)) else values


def plain_tensor(name: str, tensor: Any) -> Any:
    """Gives the tensor whose bytes are the values of `tensor`, waiting for a pending collective."""
    while _is_of(tensor, "torch.distributed._functional_collectives", "AsyncCollectiveTensor"):
        tensor = tensor.trigger_wait()
    if fault := _wrapper_fault(tensor) or _layout_fault(tensor) or _storage_fault(tensor):
        raise InvalidArgumentError(f"{name} {fault}")
    return tensor


def _is_of(tensor: Any, module: str, kind: str) -> bool:
    return isinstance(tensor, getattr(sys.modules.get(module), kind, ()))


def _wrapper_fault(tensor: Any) -> str | None:
    torch = sys.modules["torch"]
    if _is_of(tensor, "torch.distributed.tensor", "DTensor"):
        return "is a DTensor; pass to_local() of it for this rank's part, or full_tensor()"
    if _is_of(tensor, "torch._subclasses.fake_tensor", "FakeTensor"):
        return f"is a fake tensor, which has no values; call outside the tracing. {_WITH_GRADIENTS}"
    if tensor.is_nested:
        return "has no plain memory, since it is nested; pass values() or to_padded_tensor() of it"
    if is_wrapper(type(tensor)):
        return (
            f"is a {type(tensor).__name__}, whose __torch_dispatch__ decides its values; "
            "pass the plain tensor that it holds"
        )
    if torch._is_functional_tensor(tensor) or torch._C._functorch.is_functorch_wrapped_tensor(
        tensor
    ):
        return "is wrapped by a transform such as vmap, grad or functionalize; call outside of that"
    return None


def _layout_fault(tensor: Any) -> str | None:
    if tensor.layout is not sys.modules["torch"].strided:
        return f"has no plain memory, since its layout is {tensor.layout}; pass to_dense() of it"
    if tensor.is_quantized:
        return "has no plain memory, since it is quantized; pass dequantize() or int_repr() of it"
    if tensor.is_meta:
        return "is on the meta device, and has no values; pass a tensor on a real one"
    if tensor.is_conj():
        return "is a conjugate view; call resolve_conj() on it"
    if tensor.is_neg():
        return "is a negated view; call resolve_neg() on it"
    if tensor._is_zerotensor():
        return "stands for zeros that have no memory; call clone() on it"
    return None


def bytes_reached(tensor: Any) -> int:
    """The number of bytes of its storage that `tensor` needs, from the storage's start."""
    if tensor.numel() == 0:
        return 0
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    last = tensor.storage_offset() + sum((extent - 1) * stride for extent, stride in steps)
    return int((last + 1) * tensor.element_size())


def _storage_fault(tensor: Any) -> str | None:
    storage, needed = tensor.untyped_storage(), bytes_reached(tensor)
    if needed and needed > (size := storage.nbytes() if storage.data_ptr() else 0):
        return (
            f"needs {needed} bytes of its storage, which has {size}: that was freed or shrunk, as "
            "a sharded parameter's is; gather or allocate it again first"
        )
    return None


def has_version(tensor: Any) -> bool:
    """Whether `tensor` has a version counter. Inference tensors lack one, even after `.data =`."""
    try:
        return bool(tensor._version >= 0)
    except RuntimeError:
        return False


def mark_written(tensor: Any) -> None:
    """Tells autograd of a write to all that share the version counter of `tensor`, if not None."""
    if tensor is not None:
        sys.modules["torch"].autograd.graph.increment_version(tensor)


def refuse_gradient(name: str, tensor: Any, only_written: bool) -> None:
    """Refuses a tensor whose gradient a call would drop. Only overwriting a leaf drops none."""
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled() and not (only_written and tensor.is_leaf):
        raise InvalidArgumentError(
            f"{name} requires a gradient, which this call would drop; if none is wanted, pass "
            f"detach() of it or call under torch.no_grad(). {_WITH_GRADIENTS}"
        )
    if torch.autograd.forward_ad.unpack_dual(tensor).tangent is not None:
        raise InvalidArgumentError(
            f"{name} has a forward-mode tangent, which this call would drop; pass the primal and "
            "the tangent of unpack_dual() in a call each"
        )
