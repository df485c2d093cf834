"""How the ranks agree on a dispatch's sizes, when one rank's arguments do not settle them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import mori
from deep_ep import _layout, _streams
from deep_ep._widths import Widths

_DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)


class SharedValue(NamedTuple):
    """A value on which the ranks must agree."""

    name: str
    value: int | torch.dtype
    defers: bool = False
    """Whether this rank gives up its own value for that of the other ranks."""

    def number(self) -> int:
        number = self.value if isinstance(self.value, int) else _DTYPES.index(self.value)
        return ~number if self.defers else number

    def settle(self, numbers: Sequence[int]) -> Any:
        """Gives the agreed value from every rank's `number()`. If all defer, it is the largest."""

        def value(number: int) -> int | torch.dtype:
            index = max(number, ~number)
            return index if isinstance(self.value, int) else _DTYPES[index]

        binding = {number for number in numbers if number >= 0}
        if len(binding) > 1:
            raise mori.InvalidArgumentError(
                f"the ranks disagree on {self.name}: they have {list(map(value, numbers))}"
            )
        return value(min(binding or numbers))


class DispatchSizes(NamedTuple):
    widths: Widths
    most_tokens: int
    """The most tokens that any rank sends."""
    rows: list[int]
    """The number of rows that each rank receives."""
    per_expert: list[int]
    """The number of tokens for each expert, summed over all ranks."""


def agree(
    comm: mori.Communicator, busy: bool, shared: Sequence[SharedValue]
) -> tuple[list[Any], bool]:
    """Collective, and waits for the GPU. Gives the agreed values, and whether any rank is busy."""
    [heads] = _gather(comm, [_head(comm, int(busy), shared)])
    values, most = _settle(shared, heads)
    return values, most > 0


def gather_sizes(
    comm: mori.Communicator, widths: Widths, ids: Tensor, in_rank: Tensor, per_expert: Tensor
) -> DispatchSizes:
    """Collective, and waits for the GPU. Gives a dispatch's sizes, or refuses it on all ranks."""
    _streams.refuse_capture(ids.device, "a dispatch needs num_worst_tokens or a handle for that")
    num_experts, idle = per_expert.shape[0], ids.shape[0] == 0
    shared = [
        SharedValue("the hidden size of x", widths.hidden, idle),
        SharedValue("the dtype of x", widths.dtype, idle and widths.hidden == 0),
        SharedValue("the number of tensors in x", widths.parts),
        SharedValue("the number of a token's scales", widths.scales, idle),
        SharedValue("the dtype of the scales", widths.scale_dtype, idle and widths.scales == 0),
        SharedValue("the width of topk_idx", widths.top_k, idle),
    ]
    heads, past, mismatches, rows, experts = _gather(
        comm,
        [
            _head(comm, ids.shape[0], shared),
            (ids >= num_experts).sum().view(1),
            (_layout.tokens_in_ranks(ids, num_experts, comm.size) != in_rank).sum().view(1),
            in_rank.sum(0),
            per_expert.long(),
        ],
    )
    values, most_tokens = _settle(shared, heads)
    for faults, cause in (
        (past, f"topk_idx has an id past the last of the {num_experts} experts"),
        (mismatches, "is_token_in_rank is not what get_dispatch_layout() gives for topk_idx"),
    ):
        if faults.any():
            error = mori.InvalidArgumentError(f"on rank {(rank := int(faults.argmax()))}, {cause}")
            error.rank = rank
            raise error
    return DispatchSizes(
        Widths(*values), most_tokens, rows.sum(0).tolist(), experts.sum(0).tolist()
    )


def _head(comm: mori.Communicator, tokens: int, shared: Sequence[SharedValue]) -> Tensor:
    return torch.tensor([tokens, *map(SharedValue.number, shared)], device=comm.torch_device)


def _gather(comm: mori.Communicator, parts: list[Tensor]) -> tuple[Tensor, ...]:
    """All-gathers the parts. Gives a table on the host for each, with a row from each rank."""
    table = comm.all_gather(torch.cat(parts).unsqueeze(0))
    comm.synchronize()
    return torch.split(table.cpu(), list(map(len, parts)), 1)


def _settle(shared: Sequence[SharedValue], heads: Tensor) -> tuple[list[Any], int]:
    tokens, *columns = heads.T.tolist()
    values = [value.settle(column) for value, column in zip(shared, columns, strict=True)]
    return values, max(tokens)
