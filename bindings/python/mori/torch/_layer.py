"""Dispatch and combine with gradients, and a layer made of them."""

from collections.abc import Callable

import torch
from torch import Tensor

from mori._arguments import instance
from mori._errors import InvalidArgumentError
from mori._moe import MoE
from mori._moe_placement import Placement
from mori._moe_received import Received, Route
from mori.torch import _operators

# An input of every dispatch, so that each rank makes the backward calls that the others wait for,
# also if its own tokens need no gradient.
with torch.inference_mode(False):
    _ANCHOR = torch.empty(0, device="cpu", requires_grad=True)


class _Route(Route):
    """A route with the ids and weights as they arrived, since experts may change theirs."""

    __slots__ = ("expert_ids", "link", "version", "weights")

    def __init__(
        self, array: Tensor, num_tokens: int, expert_ids: Tensor, weights: Tensor, link: Tensor
    ) -> None:
        super().__init__(array, num_tokens)
        self.expert_ids, self.weights, self.link = expert_ids, weights, link
        # The compiler cannot tell whether a tensor has been written.
        self.version = None if torch.compiler.is_compiling() else weights._version

    def has(self, weights: Tensor) -> bool:
        """Whether `weights` are surely the received weights, unchanged."""
        if self.version is None or torch.compiler.is_compiling():
            return False
        return weights is self.weights and weights._version == self.version


def _with_version(tensor: Tensor) -> Tensor:
    if torch.compiler.is_compiling() or not tensor.is_inference():
        return tensor
    with torch.inference_mode(False):
        return tensor.clone()


def _flattened(name: str, labels: Tensor, leading: torch.Size) -> Tensor:
    _require_tensor(name, labels)
    if labels.dim() <= 2:
        return labels
    if labels.shape[:-1] != leading:
        raise InvalidArgumentError(
            f"{name} has shape {tuple(labels.shape)}, but must start with {tuple(leading)}, as "
            "tokens does"
        )
    return labels.flatten(0, -2)


def _require_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise InvalidArgumentError(f"{name} is a {type(value).__name__}, but must be a tensor")


def dispatch(
    moe: MoE,
    tokens: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    *,
    placement: Placement | None = None,
    trim: bool = False,
    slot: int = 0,
) -> Received[Tensor]:
    """Dispatches as `moe.dispatch()` does, with gradients for `tokens` and `weights`.

    The inputs can have any strides, and the weights any float type. The results are tensors of
    their own, in which rows that hold no token are zeros. They have `moe.capacity` rows, or with
    `trim` only `count` rows: trimming waits for the GPU, and cannot be captured.
    """
    options = instance("moe", moe, MoE).options
    _require_tensor("tokens", tokens)
    _require_tensor("expert_ids", expert_ids)
    _require_tensor("weights", weights)
    if not tokens.is_floating_point() or tokens.element_size() not in (2, 4):
        raise InvalidArgumentError(
            f"tokens has dtype {tokens.dtype}, but must have float32, bfloat16 or float16"
        )
    groups = (options.local_experts or 0) if options.layout == "expert" else 0
    rows, labels, ids, ranks, indices, count, counts, offsets, link, route = _operators.dispatch(
        tokens,
        weights.float(),
        _ANCHOR,
        expert_ids,
        moe._number,
        slot,
        0 if placement is None else instance("placement", placement, Placement)._number,
        moe._rows_shape,
        groups,
        moe._route_words,
        bool(trim) and options.expert_capacity is None,
    )
    labels = _with_version(labels)
    return Received(
        tokens=rows,
        scales=None,
        count=count,
        expert_counts=counts if groups else None,
        expert_offsets=offsets if groups else None,
        expert_ids=ids.clone(),
        weights=labels,
        source_ranks=ranks,
        source_indices=indices,
        route=_Route(route, tokens.shape[0], ids, labels, link),
    )


def combine(moe: MoE, rows: Tensor, received: Received[Tensor], *, slot: int = 0) -> Tensor:
    """Combines as `moe.combine()` does, with gradients. `rows` has a row for each received row.

    In the expert layout the call applies `received.weights`, which you may have changed. In the
    token layout `rows` must depend on `received.weights`, if the dispatched weights require a
    gradient.
    """
    _require_tensor("rows", rows)
    wanted = instance("received", received, Received).tokens.shape[:-1]
    if rows.shape[:-1] != wanted:
        raise InvalidArgumentError(
            f"rows has shape {tuple(rows.shape)}, but must have a row for each of {tuple(wanted)}"
        )
    route, weights = received.route, received.weights
    # The kernel has only the weights that were dispatched.
    weighted = by_expert = received.expert_counts is not None
    if by_expert and not (isinstance(route, _Route) and route.has(weights)):
        rows, weighted = (rows * weights.unsqueeze(-1)).to(rows.dtype), False
    sums: Tensor = _operators.combine(
        rows,
        weights,
        route.link if isinstance(route, _Route) else weights,
        route.expert_ids if isinstance(route, _Route) else received.expert_ids,
        route.array,
        route.num_tokens,
        instance("moe", moe, MoE)._number,
        slot,
        weighted,
    )
    return sums


class ExpertParallel(torch.nn.Module):
    """Dispatches tokens, runs this rank's experts on what arrives, and combines their rows.

    `experts` is a module or a function from a `mori.Received` to a row for each of its tokens. In
    the token layout it applies the weights and sums a row's local experts, and in the expert layout
    the layer does. Any number of layers can share `moe`. The keywords are those of `dispatch()`.
    """

    def __init__(
        self,
        moe: MoE,
        experts: Callable[[Received[Tensor]], Tensor],
        *,
        placement: Placement | None = None,
        trim: bool = False,
        slot: int = 0,
    ) -> None:
        super().__init__()
        self.moe = instance("moe", moe, MoE)
        self.experts = experts
        self.placement, self.trim, self.slot = placement, trim, moe._slot(slot)

    def forward(self, tokens: Tensor, expert_ids: Tensor, weights: Tensor) -> Tensor:
        """Returns, for each token, the weighted sum of its experts' outputs.

        `tokens` is `[..., hidden]`, and `expert_ids` and `weights` are `[..., top_k]`.
        """
        _require_tensor("tokens", tokens)
        leading = tokens.shape[:-1]
        received = dispatch(
            self.moe,
            _flattened("tokens", tokens, leading),
            _flattened("expert_ids", expert_ids, leading),
            _flattened("weights", weights, leading),
            placement=self.placement,
            trim=self.trim,
            slot=self.slot,
        )
        sums = combine(self.moe, self.experts(received), received, slot=self.slot)
        return sums.view(*leading, sums.shape[-1])
