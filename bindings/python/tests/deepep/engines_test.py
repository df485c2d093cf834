"""What engines send besides their tokens: the empty arrays of idle ranks, and padding."""

import pytest
import torch
from low_latency_test import MOST, check_rows, combine, dispatch, experts, same
from normal_test import dispatch as normal_dispatch
from normal_test import experts as normal_experts

import mori

SHAPES = pytest.mark.parametrize("shape", [(0,), (0, 0), (0, 1), (0, 7)], ids=str)


def emptied(case, shape):
    """Gives an idle rank float ids and weights of that shape, and x too if it has no width."""
    if len(case.x) == 0:
        case.ids = case.weights = torch.empty(shape, device=case.device)
        if not any(shape):
            case.x = case.ids
    return case


@SHAPES
@pytest.mark.parametrize("hooks", [False, True])
def test_idle_ranks_in_the_low_latency_mode(buffer, batch, shape, hooks):
    for seed, sizes in enumerate([(0, 0, 0), (0, 0, 5), (7, 0, 16), (0, 0, 0), (0, 3, 0)]):
        case = emptied(batch(sizes, seed=seed), shape)
        rows, counts, handle, _, hook = dispatch(buffer, case, return_recv_hook=hooks)
        hook and hook()
        assert counts.tolist() == case.counts
        if seed > 0:
            check_rows(case, rows, counts, case.all_x)
        out = torch.empty_like(case.x) if seed % 2 else None
        y = combine(buffer, case, experts(case, rows), handle, out=out)[0]
        assert len(y) == len(case.x)
        if len(y):
            same(y, case.layer())


@SHAPES
@pytest.mark.parametrize("worst", [0, 48])
def test_idle_ranks_in_the_normal_mode(buffer, batch, shape, worst):
    for seed, sizes in enumerate([(0, 0, 0), (0, 0, 5), (7, 0, 16), (0, 3, 0)]):
        case = emptied(batch(sizes, seed=seed), shape)
        rows, ids, weights, _, handle, _ = normal_dispatch(buffer, case, num_worst_tokens=worst)
        if seed == 0:
            assert len(rows) == worst
            continue
        arrived = case.all_x[case.arrives]
        same(rows[: len(arrived)], arrived)
        same(buffer.combine(normal_experts(case, rows, ids, weights), handle)[0], case.layer())
        same(buffer.dispatch(case.x, handle=handle)[0][: len(arrived)], arrived)


def test_a_rank_that_receives_nothing_combines_any_empty_arrays(buffer, batch):
    case = batch()
    case.ids.clamp_(0, 3)
    rows, _, weights, _, handle, _ = normal_dispatch(buffer, case)
    if buffer.rank != 0:
        rows = weights = torch.empty(0, device=case.device)
    y, summed, _ = buffer.combine(rows, handle, topk_weights=weights)
    same(y, case.x.cpu())
    same(summed, case.weights.cpu())


def test_an_idle_rank_takes_the_scales_of_the_others(buffer, batch):
    case = batch()
    scales = torch.arange(4 * len(case.all_x), dtype=torch.int32).view(-1, 4)
    x = case.x.to(torch.float8_e4m3fn), case.mine(scales)
    if buffer.rank == 1:
        x = (torch.empty(0, device=case.device),) * 2
    rows, got_scales = normal_dispatch(buffer, case, x)[0]
    same(rows.bfloat16(), case.all_x[case.arrives])
    same(got_scales, scales[case.arrives])


def test_dtypes_of_one_size_are_told_apart(buffer, batch):
    case, odd = batch(), buffer.rank == 1
    with pytest.raises(mori.InvalidArgumentError, match=r"dtype of x.*bfloat16, torch.float16"):
        normal_dispatch(buffer, case, case.x.half() if odd else case.x)
    scales = case.weights.int() if odd else case.weights
    with pytest.raises(mori.InvalidArgumentError, match=r"dtype of the scales.*32, torch.int32"):
        normal_dispatch(buffer, case, (case.x, scales))
    same(normal_dispatch(buffer, case)[0], case.all_x[case.arrives])


@pytest.mark.parametrize("hooks", [False, True])
@pytest.mark.parametrize("weight", [0.0, 0.5])
def test_padding_that_names_one_expert_in_every_slot(buffer, batch, weight, hooks):
    case = batch((MOST,) * 3)
    padding = torch.arange(3 * MOST) % MOST >= 5
    case.all_ids[padding], case.all_weights[padding] = 0, weight
    case.all_ids[0] = torch.tensor([7, 2, 7, 2])
    case.ids, case.weights = case.mine(case.all_ids), case.mine(case.all_weights)
    case.counts = [int((case.all_ids == expert).any(1).sum()) for expert in case.experts]

    rows, counts, handle, _, hook = dispatch(buffer, case, return_recv_hook=hooks)
    hook and hook()
    check_rows(case, rows, counts, case.all_x)
    y, _, hook = combine(buffer, case, experts(case, rows), handle, return_recv_hook=hooks)
    hook and hook()
    same(y, case.layer())

    rows, ids, weights, _, handle, _ = normal_dispatch(buffer, case)
    same(buffer.combine(normal_experts(case, rows, ids, weights), handle)[0], case.layer())


@pytest.mark.parametrize("width", [0, 3])
def test_a_rank_that_had_tokens_becomes_idle(buffer, batch, width):
    for case in batch((2, 2, 2)), emptied(batch(seed=1), (0, width)):
        rows, _, handle, _, _ = dispatch(buffer, case)
        y = combine(buffer, case, experts(case, rows), handle)[0]
        same(y, case.layer())
        rows, ids, weights, _, handle, _ = normal_dispatch(buffer, case, num_worst_tokens=48)
        same(buffer.combine(normal_experts(case, rows, ids, weights), handle)[0], case.layer())


@pytest.mark.parametrize(
    "hidden, top_k, ue8m0", [(1, 4, False), (1, 1, False), (512, 512, False), (128, 4, True)]
)
def test_widths_that_no_call_with_tokens_has_are_not_believed(buffer, batch, hidden, top_k, ue8m0):
    keywords = dict.fromkeys(["use_fp8", "round_scale", "use_ue8m0"], ue8m0)
    for case in batch((2, 2, 2)), batch(seed=1):
        if len(case.x) == 0:
            case.x, case.ids = case.x.new_empty(0, hidden), case.ids.new_empty(0, top_k)
        _, counts, handle, _, _ = dispatch(buffer, case, **keywords)
        assert counts.tolist() == case.counts
        ones = case.x.new_ones(case.local, 3 * MOST, 512)
        sums = (case.all_weights * (case.all_ids >= 0)).sum(1, keepdim=True)[case.own]
        same(combine(buffer, case, ones, handle)[0], sums.bfloat16().expand(-1, 512))
