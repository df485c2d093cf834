"""Checks of the tensors that serving engines pass to `mori.ops` and `deep_ep`."""

from typing import cast

import torch
from torch import Tensor

from mori._tensors import plain_tensor, refuse_gradient


def has_no_rows(value: object) -> bool:
    """Whether `value` is a tensor with no rows. Engines give those any other extents and dtype."""
    return isinstance(value, Tensor) and not value.is_nested and value.shape[:1] == (0,)


def width_of(tensor: Tensor) -> int:
    """The number of columns of a matrix, or zero for a tensor that is no matrix."""
    return tensor.shape[1] if tensor.dim() == 2 else 0


def readable(name: str, tensor: Tensor) -> Tensor:
    """Refuses what a plan would refuse, for a tensor that PyTorch's operators read first."""
    plain = cast(Tensor, plain_tensor(name, tensor))
    refuse_gradient(name, plain, False)
    return plain


def contiguous(name: str, tensor: Tensor) -> Tensor:
    """Makes `tensor` contiguous. An ordinary one is left to the plan's quicker checks."""
    if type(tensor) is Tensor and tensor.layout is torch.strided and tensor.is_contiguous():
        return tensor
    return readable(name, tensor).contiguous()
