"""A buffer's memory follows its largest calls, and not the number of shapes that it has seen."""

import weakref

import pytest
from low_latency_test import combine, experts, same
from normal_test import dispatch as normal_dispatch
from normal_test import experts as normal_experts

import deep_ep
import mori


@pytest.fixture
def plans(monkeypatch):
    """The plans that the test has made and that are still alive."""
    alive = weakref.WeakSet()

    class Counted(mori.MoE):
        def __init__(self, *args, **keywords):
            super().__init__(*args, **keywords)
            alive.add(self)

    monkeypatch.setattr(mori, "MoE", Counted)
    return alive


def round_trip(buffer, case, limit, use_fp8=False, hooks=False, zero_copy=False):
    rows, counts, handle, _, hook = buffer.low_latency_dispatch(
        case.x, case.ids, limit, 12, use_fp8=use_fp8, return_recv_hook=hooks
    )
    hook and hook()
    if use_fp8:
        assert rows[0].is_contiguous() and rows[1].mT.is_contiguous()
    made = experts(case, rows)
    assert made.shape == (case.local, 3 * limit, case.x.shape[1])
    if zero_copy:
        buffer.get_next_low_latency_combine_buffer(handle).copy_(made)
    y, _, hook = combine(buffer, case, made, handle, zero_copy=zero_copy, return_recv_hook=hooks)
    hook and hook()
    return y, counts


def check_round_trip(buffer, case, limit, **keywords):
    y, counts = round_trip(buffer, case, limit, **keywords)
    assert counts.tolist() == case.counts
    same(y, case.layer())


def test_one_plan_serves_smaller_limits_and_widths(buffer, batch, plans):
    for step, limit in enumerate([24, *range(23, 0, -2), 24, 7]):
        case = batch((limit, 0, limit // 2), hidden=512 - 128 * (step % 3), seed=step)
        check_round_trip(
            buffer, case, limit, use_fp8=step % 2 == 1, hooks=step % 4 > 1, zero_copy=step % 5 == 1
        )
        [plan] = plans
        assert (plan.options.max_tokens, plan.options.hidden) == (24, 512)


def test_a_larger_plan_replaces_a_smaller_one(buffer, batch, plans):
    for limit in range(1, 9):
        check_round_trip(buffer, batch((limit, 0, 1), hidden=64 * limit, seed=limit), limit)
        [options] = (plan.options for plan in plans)
        hint = deep_ep.Buffer.get_low_latency_rdma_size_hint(limit, 64 * limit, 3, 12)
        assert 2 * options.slot_bytes(3) <= hint


def test_the_top_k_can_change_while_a_rank_is_idle(buffer, batch, plans):
    for top_k in 2, 3, 4, 1, 4:
        case = batch()
        case.all_ids[:, top_k:] = -1
        case.ids, case.weights = case.ids[:, :top_k], case.weights[:, :top_k]
        same(round_trip(buffer, case, 16)[0], case.layer())
        assert len(plans) == 1


def test_the_top_k_can_change_with_the_worst_number_of_tokens(buffer, batch):
    for top_k in 3, 2, 4, 3, 1:
        case = batch()
        case.all_ids[:, top_k:] = -1
        case.ids, case.weights = case.ids[:, :top_k], case.weights[:, :top_k]
        rows, ids, weights, _, handle, _ = normal_dispatch(buffer, case, num_worst_tokens=48)
        assert ids.shape[1] == top_k or len(case.x) == 0
        same(buffer.combine(normal_experts(case, rows, ids, weights), handle)[0], case.layer())


def test_a_handle_outlasts_the_growth_of_its_plan(buffer, batch):
    case = batch((4, 0, 2))
    rows, _, handle, _, hook = buffer.low_latency_dispatch(
        case.x, case.ids, 4, 12, use_fp8=False, return_recv_hook=True
    )
    check_round_trip(buffer, batch(), 16)
    hook()
    same(combine(buffer, case, experts(case, rows), handle)[0], case.layer())


def test_shapes_of_which_none_holds_another_keep_few_plans(buffer, batch, plans):
    for limit in *range(1, 12), 1:
        check_round_trip(buffer, batch((1, 0, 1), hidden=8 * (12 - limit)), limit)
        assert len(plans) <= 8


def test_the_normal_mode_keeps_few_plans(buffer, batch, plans):
    case = batch()
    first = normal_dispatch(buffer, case)
    for case.num_experts in range(15, 51, 3):
        rows, *_, handle, _ = normal_dispatch(buffer, case)
        assert len(plans) <= 8 + 1
    copies = case.all_in_rank[case.own].sum(1, keepdim=True)
    same(buffer.combine(first[0], first[4])[0], case.x.cpu() * copies)


def test_a_plan_that_one_rank_has_captured_stays_on_all(buffer, batch, plans, monkeypatch):
    case = batch((2, 0, 1))
    check_round_trip(buffer, case, 2)
    with monkeypatch.context() as patch:
        patch.setattr(deep_ep._streams, "capturing", lambda device: buffer.rank == 0)
        check_round_trip(buffer, case, 2)
    for limit in 3, 4, 5, 6, 2:
        check_round_trip(buffer, case, limit)
    assert sorted(plan.options.max_tokens for plan in plans) == [2, 6]


def test_graphs_outlast_other_limits(buffer, batch, capture):
    case = batch((4, 0, 2))
    graphs = [capture(lambda n=n: round_trip(buffer, case, n)[0]) for n in (8, 4, 9, 12)]
    for limit in 40, 50, 5:
        check_round_trip(buffer, case, limit)
    for seed, (graph, y) in enumerate(graphs):
        new = batch((4, 0, 2), seed=seed + 1)
        case.x[:], case.ids[:], case.weights[:] = new.x, new.ids, new.weights
        graph.replay()
        same(y, new.layer())


def test_ranks_that_disagree_on_a_first_shape_are_all_told(buffer, batch):
    case = batch((2, 2, 2))
    with pytest.raises(mori.InvalidArgumentError, match=r"per_rank: they have \[4, 5, 6\]"):
        round_trip(buffer, case, 4 + buffer.rank)
    check_round_trip(buffer, case, 4)
