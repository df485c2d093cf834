"""The tensors that engines pass to the drop-in layers, before those hand them to a plan."""

from typing import cast

import torch
from torch import Tensor

from mori._tensors import plain_tensor, refuse_gradient


def has_no_rows(value: object) -> bool:
    """Engines give a rank with no tokens such arrays with any other extents, and any dtype."""
    return isinstance(value, Tensor) and not value.is_nested and value.shape[:1] == (0,)


def width_of(tensor: Tensor) -> int:
    """Zero if its shape does not say."""
    return tensor.shape[1] if tensor.dim() == 2 else 0


def readable(name: str, tensor: Tensor) -> Tensor:
    """Refuses what a plan would, for a tensor that PyTorch's operators read first."""
    plain = cast(Tensor, plain_tensor(name, tensor))
    refuse_gradient(name, plain, False)
    return plain


def contiguous(name: str, tensor: Tensor) -> Tensor:
    """The usual tensor is left for the plan to check, which is quicker."""
    if type(tensor) is Tensor and tensor.layout is torch.strided and tensor.is_contiguous():
        return tensor
    return readable(name, tensor).contiguous()
