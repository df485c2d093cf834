"""What the ranks tell each other when one rank's arguments do not settle a dispatch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import mori
from deep_ep import _layout, _streams
from deep_ep._widths import Widths

_DTYPES = sorted({each for each in vars(torch).values() if isinstance(each, torch.dtype)}, key=str)


class Claim(NamedTuple):
    """A value on which the ranks must agree."""

    name: str
    value: int | torch.dtype
    yields: bool = False
    """Whether this rank takes the others' value in its place."""

    def number(self) -> int:
        number = self.value if isinstance(self.value, int) else _DTYPES.index(self.value)
        return ~number if self.yields else number

    def settle(self, numbers: Sequence[int]) -> Any:
        """From every rank's `number()`. If all yield, it is the largest."""

        def value(number: int) -> int | torch.dtype:
            index = max(number, ~number)
            return index if isinstance(self.value, int) else _DTYPES[index]

        firm = {number for number in numbers if number >= 0}
        if len(firm) > 1:
            raise mori.InvalidArgumentError(
                f"the ranks disagree on {self.name}: they have {list(map(value, numbers))}"
            )
        return value(min(firm or numbers))


class Survey(NamedTuple):
    widths: Widths
    most_tokens: int
    """That any rank sends."""
    rows: list[int]
    """That each rank receives."""
    per_expert: list[int]
    """Over all ranks."""


def agree(comm: mori.Communicator, busy: bool, claims: Sequence[Claim]) -> tuple[list[Any], bool]:
    """Collective, and waits for the GPU. Gives the claims' values, and whether any rank is busy."""
    [heads] = _gather(comm, [_head(comm, int(busy), claims)])
    values, most = _settle(claims, heads)
    return values, most > 0


def take(
    comm: mori.Communicator, widths: Widths, ids: Tensor, in_rank: Tensor, per_expert: Tensor
) -> Survey:
    """Collective, and waits for the GPU. All ranks refuse a dispatch that any has got wrong."""
    _streams.refuse_capture(ids.device, "a dispatch needs num_worst_tokens or a handle for that")
    num_experts, idle = per_expert.shape[0], ids.shape[0] == 0
    claims = [
        Claim("the hidden size of x", widths.hidden, idle),
        Claim("the dtype of x", widths.dtype, idle and widths.hidden == 0),
        Claim("the number of tensors in x", widths.parts),
        Claim("the number of a token's scales", widths.scales, idle),
        Claim("the dtype of the scales", widths.scale_dtype, idle and widths.scales == 0),
        Claim("the width of topk_idx", widths.top_k, idle),
    ]
    heads, past, strays, rows, experts = _gather(
        comm,
        [
            _head(comm, ids.shape[0], claims),
            (ids >= num_experts).sum().view(1),
            (_layout.tokens_in_ranks(ids, num_experts, comm.size) != in_rank).sum().view(1),
            in_rank.sum(0),
            per_expert.long(),
        ],
    )
    values, most_tokens = _settle(claims, heads)
    for faults, cause in (
        (past, f"topk_idx has an id past the last of the {num_experts} experts"),
        (strays, "is_token_in_rank is not what get_dispatch_layout() gives for topk_idx"),
    ):
        if faults.any():
            error = mori.InvalidArgumentError(f"on rank {(rank := int(faults.argmax()))}, {cause}")
            error.rank = rank
            raise error
    return Survey(Widths(*values), most_tokens, rows.sum(0).tolist(), experts.sum(0).tolist())


def _head(comm: mori.Communicator, tokens: int, claims: Sequence[Claim]) -> Tensor:
    return torch.tensor([tokens, *map(Claim.number, claims)], device=comm.torch_device)


def _gather(comm: mori.Communicator, parts: list[Tensor]) -> tuple[Tensor, ...]:
    """For each part, a table on the host with a row from each rank."""
    table = comm.all_gather(torch.cat(parts).unsqueeze(0))
    comm.synchronize()
    return torch.split(table.cpu(), list(map(len, parts)), 1)


def _settle(claims: Sequence[Claim], heads: Tensor) -> tuple[list[Any], int]:
    tokens, *columns = heads.T.tolist()
    return [claim.settle(column) for claim, column in zip(claims, columns, strict=True)], max(
        tokens
    )
