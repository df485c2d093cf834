"""Checks of an operator's tensors, in the words of its configuration."""

import torch

from mori._compat.ops.config import EpDispatchCombineConfig
from mori._compat.tensors import contiguous, has_no_rows, width_of
from mori._errors import InvalidArgumentError


def _matrix(name: str, tensor: object) -> torch.Tensor:
    if not isinstance(tensor, torch.Tensor):
        raise InvalidArgumentError(f"{name} is a {type(tensor).__name__}, but must be a tensor")
    if tensor.dim() != 2:
        raise InvalidArgumentError(f"{name} has shape {tuple(tensor.shape)}, but needs two axes")
    return contiguous(name, tensor)


def _is_shapeless(tensor: object) -> bool:
    """Whether `tensor` has no rows and no width, like `torch.empty(0)`. Its dtype means nothing."""
    return isinstance(tensor, torch.Tensor) and has_no_rows(tensor) and width_of(tensor) == 0


def checked_rows(
    config: EpDispatchCombineConfig, input: object, usual: torch.Tensor | None = None
) -> torch.Tensor:
    """Checks `input`. `usual`, which has no rows, replaces an input that has no shape."""
    rows = usual if usual is not None and _is_shapeless(input) else _matrix("input", input)
    needed, room = rows.shape[1] * rows.itemsize, config.hidden_dim * config.max_token_type_size
    if needed > room:
        raise InvalidArgumentError(
            f"a row of input has {needed} bytes, but hidden_dim * max_token_type_size is {room}"
        )
    return rows


def checked_slots(
    config: EpDispatchCombineConfig,
    name: str,
    tensor: object,
    rows: torch.Tensor,
    *dtypes: torch.dtype,
) -> torch.Tensor:
    """Checks a tensor that has a value for each top-k slot of each row."""
    shape = len(rows), config.num_experts_per_token
    if len(rows) == 0 and has_no_rows(tensor):
        return rows.new_empty(shape, dtype=dtypes[0])
    slots = _matrix(name, tensor)
    if slots.shape != shape:
        raise InvalidArgumentError(
            f"{name} has shape {tuple(slots.shape)}, but the rows of input and "
            f"num_experts_per_token make {shape}"
        )
    if slots.dtype not in dtypes:
        raise InvalidArgumentError(
            f"{name} has dtype {slots.dtype}, but must have {' or '.join(map(str, dtypes))}"
        )
    return slots


def checked_scales(
    config: EpDispatchCombineConfig, tensor: object, rows: torch.Tensor, usual: torch.dtype
) -> torch.Tensor | None:
    """Checks the scales. `usual` is the dtype for empty scales of another width than configured."""
    if tensor is None:
        return None
    shape = len(rows), config.scale_dim
    if len(rows) == 0 and isinstance(tensor, torch.Tensor) and has_no_rows(tensor):
        tensor = rows.new_empty(shape, dtype=tensor.dtype if tensor.shape == shape else usual)
    scales = _matrix("scales", tensor)
    if scales.shape != shape:
        raise InvalidArgumentError(
            f"scales has shape {tuple(scales.shape)}, but the rows of input and scale_dim "
            f"make {shape}"
        )
    if config.scale_dim == 0:
        return None
    if scales.itemsize > config.scale_type_size:
        raise InvalidArgumentError(
            f"scales has dtype {scales.dtype}, but scale_type_size is {config.scale_type_size}"
        )
    return scales
