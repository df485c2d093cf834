"""Checks of arguments, which speak of them by DeepEP's names."""

import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

import mori
from mori._compat.tensors import has_no_rows, readable, width_of

IDS = (torch.int64, torch.int32)
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def tensor(
    name: str,
    value: object,
    shape: tuple[int | None, ...],
    dtypes: Sequence[torch.dtype] = (),
    device: torch.device | None = None,
) -> Tensor:
    """Checks a tensor. An extent of None allows any, and empty `dtypes` allow any dtype."""
    if not isinstance(value, Tensor):
        what = "None" if value is None else f"a {type(value).__name__}"
        raise mori.InvalidArgumentError(f"{name} is {what}, but must be a tensor")
    if (actual := value.shape) != shape and not _fits(actual, shape):
        wanted = str(shape).replace("None", "any")
        raise mori.InvalidArgumentError(f"{name} has shape {tuple(actual)}, but must have {wanted}")
    if dtypes and value.dtype not in dtypes:
        wanted = " or ".join(map(str, dtypes))
        raise mori.InvalidArgumentError(f"{name} has dtype {value.dtype}, but must have {wanted}")
    if device is not None and value.device != device:
        raise mori.InvalidArgumentError(f"{name} is on {value.device}, but must be on {device}")
    return value


def per_token(
    name: str,
    value: object,
    shape: tuple[int | None, int | None],
    dtypes: Sequence[torch.dtype] = (),
    device: torch.device | None = None,
) -> Tensor:
    """Checks a matrix with a row for each token, as `tensor()` does.

    If there are no tokens, any tensor with no rows is accepted, and replaced by one that fits.
    Where `shape` leaves the width free, the replacement has the tensor's own width, or zero.
    """
    if type(value) is Tensor and not value.is_nested and len(actual := value.shape) == 2:
        # Decoding waits for this code, so the usual tensor enters no other function.
        rows, width = actual
        if (
            rows
            and shape[0] in (None, rows)
            and shape[1] in (None, width)
            and (not dtypes or value.dtype in dtypes)
            and (device is None or value.device == device)
        ):
            return value
    if not shape[0] and isinstance(value, Tensor) and has_no_rows(value):
        value = value.new_empty(
            (0, width_of(value) if shape[1] is None else shape[1]),
            dtype=value.dtype if not dtypes or value.dtype in dtypes else dtypes[0],
            device=device,
        )
    return tensor(name, value, shape, dtypes, device)


def operand(
    name: str,
    value: object,
    shape: tuple[int | None, int | None],
    dtypes: Sequence[torch.dtype] = (),
    device: torch.device | None = None,
) -> Tensor:
    """Checks as `per_token()` does, for a tensor that PyTorch's operators read under no_grad()."""
    return readable(name, per_token(name, value, shape, dtypes, device))


def _fits(actual: Sequence[int], shape: Sequence[int | None]) -> bool:
    if len(actual) != len(shape):
        return False
    for extent, wanted in zip(actual, shape, strict=True):
        if wanted is not None and extent != wanted:
            return False
    return True


def at_least(name: str, value: Any, low: int) -> int:
    if type(value) is int and value >= low:
        return value
    if not hasattr(value, "__index__") or (number := operator.index(value)) < low:
        raise mori.InvalidArgumentError(
            f"{name} is {value!r}, but must be an integer of at least {low}"
        )
    return number


def experts_per_rank(num_experts: int, ranks: int) -> int:
    local, rest = divmod(at_least("num_experts", num_experts, 1), ranks)
    if rest:
        raise mori.InvalidArgumentError(
            f"num_experts is {num_experts}, but must be a multiple of the {ranks} ranks"
        )
    return local


def unsupported(name: str, reason: str) -> NoReturn:
    raise mori.UnsupportedError(f"{name} is not supported: {reason}")
