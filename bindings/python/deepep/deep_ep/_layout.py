"""Works out where a rank's tokens go, on their device and without waiting for it."""

import torch
from torch import Tensor


def _bins(ids: Tensor, num_experts: int) -> Tensor:
    """Gives each slot's expert as a bin. Slots that name no expert get the bin past the last."""
    return torch.where((ids >= 0) & (ids < num_experts), ids, num_experts).long()


def tokens_per_expert(ids: Tensor, num_experts: int) -> Tensor:
    bins = _bins(ids, num_experts).flatten()
    counts = ids.new_zeros(num_experts + 1, dtype=torch.int32)
    return counts.scatter_add_(0, bins, torch.ones_like(bins, dtype=torch.int32))[:num_experts]


def tokens_in_ranks(ids: Tensor, num_experts: int, ranks: int) -> Tensor:
    owners = _bins(ids, num_experts) // (num_experts // ranks)
    marks = ids.new_zeros((ids.shape[0], ranks + 1), dtype=torch.bool)
    return marks.scatter_(1, owners, True)[:, :ranks].contiguous()


def ids_for_ranks(in_rank: Tensor, num_experts: int) -> Tensor:
    """Makes expert ids that send each token to its marked ranks, with a slot for each rank."""
    firsts = torch.arange(0, num_experts, num_experts // in_rank.shape[1], device=in_rank.device)
    return torch.where(in_rank, firsts, -1)
