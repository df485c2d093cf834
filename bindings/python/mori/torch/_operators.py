"""Dispatch and combine as operators of PyTorch, each with the other as its gradient.

No result is a view of the plan, so autograd can save any. The shapes of results follow from the
arguments alone, and not from a plan's number: the compiler's cache outlives those numbers.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mori._errors import FailedPreconditionError, InvalidArgumentError
from mori._moe import PLANS, MoE
from mori._moe_placement import PLACEMENTS
from mori._moe_received import Route

_EFFECTS: Any = getattr(torch.library, "EffectType", None)
if _EFFECTS is None:
    raise ImportError(f"mori.torch needs PyTorch 2.10 or later, but this is {torch.__version__}")

# Inductor takes an ordered operator whose sizes depend on data only if it has one result.
Dispatched = list[Tensor]


def _plan(number: int) -> MoE:
    if (moe := PLANS.get(number)) is None:
        raise FailedPreconditionError("the MoE plan of this compiled graph is gone")
    return moe


def _masked(rows: Tensor, ids: Tensor) -> Tensor:
    """Copies `rows`, with zeros in those that hold no token: stale bytes would spoil a gradient."""
    used = ids >= 0
    used = used.any(-1, keepdim=True) if used.dim() == rows.dim() else used.unsqueeze(-1)
    return torch.where(used, rows, 0)


@torch.library.custom_op("mori::dispatch", mutates_args=())
def dispatch(
    tokens: Tensor,
    weights: Tensor,
    anchor: Tensor,
    expert_ids: Tensor,
    plan: int,
    slot: int,
    placement: int,
    rows: Sequence[int],
    groups: int,
    route_words: int,
    trim: bool,
) -> Dispatched:
    """Dispatches. `groups` is the number of local experts in the expert layout, and else zero.

    The result before the route is an empty link, which ties a combine's gradient to this call's.
    """
    got = _plan(plan).dispatch(
        tokens.contiguous(),
        expert_ids.contiguous(),
        weights.contiguous(),
        placement=PLACEMENTS[placement] if placement else None,
        slot=slot,
    )
    end = int(got.count) if trim else None
    if trim:
        _plan(plan).comm.check()
    ids, route = got.expert_ids[:end], got.route.array
    # Without padding, trimming leaves only rows that hold a token.
    dense = trim and _plan(plan).options.alignment in (None, 1)
    return [
        got.tokens[:end].clone() if dense else _masked(got.tokens[:end], ids),
        torch.where(ids >= 0, got.weights[:end], 0),
        ids.clone(),
        got.source_ranks[:end].clone(),
        got.source_indices[:end].clone(),
        got.count.clone(),
        ids.new_empty(0) if got.expert_counts is None else got.expert_counts.clone(),
        ids.new_empty(0) if got.expert_offsets is None else got.expert_offsets.clone(),
        weights.new_empty(0),
        route.clone() if route.is_inference() else route,  # its memory may be an earlier call's
    ]


@dispatch.register_fake
def _(
    tokens: Tensor,
    weights: Tensor,
    anchor: Tensor,
    expert_ids: Tensor,
    plan: int,
    slot: int,
    placement: int,
    rows: Sequence[int],
    groups: int,
    route_words: int,
    trim: bool,
) -> Dispatched:
    shape: list[Any] = [torch.library.get_ctx().new_dynamic_size(max=rows[0])] if trim else [*rows]
    labels = shape if groups else [*shape, expert_ids.shape[-1]]

    def integers(*extents: Any) -> Tensor:
        return tokens.new_empty(extents, dtype=torch.int32)

    return [
        tokens.new_empty([*shape, tokens.shape[-1]]),
        weights.new_empty(labels),
        integers(*labels),
        integers(*shape),
        integers(*shape),
        integers(1),
        integers(groups),
        integers(groups and groups + 1),
        weights.new_empty(0),
        tokens.new_empty(route_words, dtype=torch.int64),
    ]


@torch.library.custom_op("mori::combine", mutates_args=())
def combine(
    rows: Tensor,
    weights: Tensor,
    link: Tensor,
    ids: Tensor,
    route: Tensor,
    tokens: int,
    plan: int,
    slot: int,
    weighted: bool,
) -> Tensor:
    """Combines. `weights`, `link` and `ids` are as received, and serve only the gradient."""
    return _plan(plan).combine(
        rows.contiguous(), Route(route, tokens), unweighted=not weighted, slot=slot
    )


@combine.register_fake
def _(
    rows: Tensor,
    weights: Tensor,
    link: Tensor,
    ids: Tensor,
    route: Tensor,
    tokens: int,
    plan: int,
    slot: int,
    weighted: bool,
) -> Tensor:
    return rows.new_empty(tokens, rows.shape[-1])


@torch.library.custom_op("mori::combine_backward", mutates_args=())
def combine_backward(
    sums: Tensor, ids: Tensor, route: Tensor, axes: int, plan: int, slot: int
) -> Tensor:
    """Replays the gradient of the sums along the route. The first `axes` of `ids` index rows."""
    got = _plan(plan).replay(sums.contiguous(), Route(route, sums.shape[0]), slot=slot)
    return _masked(got.tokens[: ids.shape[0]], ids)


@combine_backward.register_fake
def _(sums: Tensor, ids: Tensor, route: Tensor, axes: int, plan: int, slot: int) -> Tensor:
    return sums.new_empty(*ids.shape[:axes], sums.shape[-1])


def _require_no_rows(ids: Tensor) -> None:
    """Refuses experts that got rows and ignored their weights. A capture cannot wait to check."""
    if not (ids.is_cuda and torch.cuda.is_current_stream_capturing()) and (ids >= 0).any():
        raise InvalidArgumentError(
            "weights requires a gradient, but the experts' rows do not depend on received.weights, "
            "so the router would get zeros; in the token layout the experts apply the weights. "
            "Multiply by them there, make the plan with layout='expert', or if no gradient is "
            "wanted, pass weights.detach()"
        )


@torch.library.custom_op("mori::dispatch_backward", mutates_args=())
def dispatch_backward(
    rows: Tensor,
    weights: Tensor,
    unweighted_ids: Tensor | None,
    route: Tensor,
    tokens: int,
    top_k: int,
    plan: int,
    slot: int,
) -> tuple[Tensor, Tensor]:
    """Combines the gradients. `unweighted_ids` are the received ids, if no weight was used."""
    gradients = weights.new_empty(tokens, top_k)
    sums = _plan(plan).combine(
        rows.contiguous(),
        Route(route, tokens),
        unweighted=True,
        weight_gradient_rows=weights.contiguous(),
        weight_gradients=gradients,
        slot=slot,
    )
    # The check comes after the combine, since other ranks wait for that.
    if unweighted_ids is not None:
        _require_no_rows(unweighted_ids)
    return sums, gradients


@dispatch_backward.register_fake
def _(
    rows: Tensor,
    weights: Tensor,
    unweighted_ids: Tensor | None,
    route: Tensor,
    tokens: int,
    top_k: int,
    plan: int,
    slot: int,
) -> tuple[Tensor, Tensor]:
    return rows.new_empty(tokens, rows.shape[-1]), weights.new_empty(tokens, top_k)


def _save_dispatch(ctx: Any, inputs: tuple[Any, ...], output: Dispatched) -> None:
    _, weights, _, _, plan, slot, _, _, groups, *_ = inputs
    rows, labels, ids, *_, route = output
    ctx.moe = _plan(plan)
    ctx.arguments = *weights.shape, plan, slot
    ctx.rows_shape, ctx.rows_dtype, ctx.labels_shape = rows.shape, rows.dtype, labels.shape
    # A result that nothing has used then has None for its gradient.
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(route, ids if weights.requires_grad and not groups else None)


def _dispatch_gradients(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    rows, weights, *_, link, _ = gradients
    route, ids = ctx.saved_tensors
    unweighted_ids = ids if weights is None and link is not None else None
    if rows is None:
        rows = route.new_zeros(ctx.rows_shape, dtype=ctx.rows_dtype)
    if weights is None:
        weights = route.new_zeros(ctx.labels_shape, dtype=torch.float32)
    return *dispatch_backward(rows, weights, unweighted_ids, route, *ctx.arguments), *[None] * 9


def _save_combine(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    rows, weights, link, ids, route, _, plan, slot, weighted = inputs
    ctx.moe = _plan(plan)
    ctx.arguments, ctx.link_shape = (rows.dim() - 1, plan, slot), link.shape
    ctx.save_for_backward(ids, route, *([rows, weights] if weighted else []))


def _combine_gradients(ctx: Any, sums: Tensor) -> tuple[Any, ...]:
    ids, route, *weighted = ctx.saved_tensors
    arrived = combine_backward(sums, ids, route, *ctx.arguments)
    # The link makes the dispatch's gradient wait for this one, whatever the experts did.
    link = sums.new_zeros(ctx.link_shape, dtype=torch.float32)
    if not weighted:
        return arrived, None, link, *[None] * 6
    rows, weights = weighted
    products = torch.where(ids >= 0, (arrived.float() * rows).sum(-1), 0)
    return (arrived * weights.unsqueeze(-1)).to(arrived.dtype), products, link, *[None] * 6


dispatch.register_autograd(_dispatch_gradients, setup_context=_save_dispatch)
combine.register_autograd(_combine_gradients, setup_context=_save_combine)

# The other ranks wait for each call, so the compiler must not drop, merge or reorder any.
for _operator in dispatch, combine, combine_backward, dispatch_backward:
    _operator.register_effect(_EFFECTS.ORDERED)
