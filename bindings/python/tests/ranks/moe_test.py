import copy
import dataclasses
import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import mori

EXPERTS, TOP_K, HIDDEN, MAX_TOKENS = 7, 3, 20, 9


def plan(comm, **options):
    sizes = {"num_experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "max_tokens": MAX_TOKENS}
    return mori.MoE(comm, **sizes | {"dtype": "float32"} | options)


@dataclasses.dataclass
class Batch:
    x: np.ndarray
    ids: np.ndarray
    weights: np.ndarray

    def arrays(self, lib, dtype="float32"):
        return lib.array(self.x, dtype), lib.array(self.ids), lib.array(self.weights)

    def expected(self):
        """Expert e multiplies by e + 1."""
        return self.x * ((self.ids + 1) * self.weights).sum(axis=1, keepdims=True)


def batches(seed, hidden=HIDDEN):
    """Each rank's batch. One has no tokens, and all sums are exact, also in bfloat16."""
    random = np.random.default_rng(seed)
    return [
        Batch(
            random.integers(-2, 3, (count, hidden)).astype("float32"),
            random.integers(-1, EXPERTS, (count, TOP_K)).astype(["int32", "int64"][seed % 2]),
            random.integers(1, 4, (count, TOP_K)).astype("float32"),
        )
        for count in random.permutation([0, MAX_TOKENS, random.integers(1, MAX_TOKENS)])
    ]


def run_experts(lib, got, mine, dtype="float32"):
    tokens, ids, weights = (lib.host(a) for a in (got.tokens, got.expert_ids, got.weights))
    served = np.isin(ids, list(mine))
    if ids.ndim == tokens.ndim:
        factors = np.where(served, (ids + 1) * np.where(served, weights, 0), 0).sum(axis=-1)
    else:
        factors = np.where(served, ids + 1, 0)
    used = (factors != 0)[..., None]
    return lib.array(np.where(used, tokens.astype("float32"), 0) * factors[..., None], dtype)


LAYOUTS = [
    {},
    {"layout": "Expert"},
    {"layout": "expert", "alignment": 4, "zero_padding": True},
    {"layout": "expert", "expert_capacity": 24},
]


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_round_trip(comm, lib, options, dtype):
    moe = plan(comm, dtype=dtype, **options)
    for seed in range(6):
        everyone = batches(seed)
        mine = everyone[comm.rank]
        got = moe.dispatch(*mine.arrays(lib, dtype), copy=seed >= 4)
        ids, tokens = lib.host(got.expert_ids), lib.host(got.tokens)
        ranks, indices = lib.host(got.source_ranks), lib.host(got.source_indices)
        used = (ids >= 0).reshape(*ranks.shape, -1).any(axis=-1)
        hits = [np.isin(batch.ids, moe.experts_of(comm.rank)) for batch in everyone]
        assert used.sum() == sum(h.sum() if options else h.any(axis=1).sum() for h in hits)
        for row, rank, index in zip(tokens[used], ranks[used], indices[used], strict=True):
            assert_array_equal(row.astype("float32"), everyone[rank].x[index])
        if options:
            assert lib.host(got.expert_counts).sum() == used.sum()
            assert lib.host(got.expert_offsets)[-1] == lib.host(got.count)[0]
        else:
            assert got.expert_counts is got.expert_offsets is got.scales is None

        rows = run_experts(lib, got, moe.experts_of(comm.rank), dtype)
        if seed % 3 == 1:
            buffer = moe.combine_buffer(rows.reshape(-1, HIDDEN))
            buffer[:] = rows
            rows = buffer
        elif seed % 3 == 2 and rows.ndim == 2:
            rows = rows[: int(got.count[0])]
        y = moe.combine(rows, got.route)
        assert y.dtype == rows.dtype
        assert_array_equal(lib.host(y).astype("float32"), mine.expected())


def test_a_copy_outlasts_the_next_dispatch(comm, lib):
    moe = plan(comm)
    first = moe.dispatch(*batches(0)[comm.rank].arrays(lib), copy=True)
    moe.dispatch(*batches(1)[comm.rank].arrays(lib))
    out = lib.array(batches(0)[comm.rank].x * 0)
    rows = run_experts(lib, first, moe.experts_of(comm.rank))
    assert moe.combine(rows, first.route, out=out) is out
    assert_array_equal(lib.host(out), batches(0)[comm.rank].expected())


def sources(lib, got, everyone, pick):
    """What `pick` takes from the batch and the token that each received row came from."""
    count = int(got.count[0])
    origins = zip(lib.host(got.source_ranks)[:count], lib.host(got.source_indices), strict=False)
    assert count > 0
    return count, np.array([pick(everyone[rank])[index] for rank, index in origins])


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "int8"])
@pytest.mark.parametrize("by_column", [False, True])
def test_rows_and_scales_travel_as_they_are(comm, lib, dtype, by_column):
    moe = plan(comm, dtype="fp8", scale_bytes=12)
    everyone = batches(2)
    mine = everyone[comm.rank]
    scales = lib.array(mine.x[:, :2] + 0.5)
    got = moe.dispatch(*mine.arrays(lib, dtype), scales=scales, column_scales=by_column)
    count, x = sources(lib, got, everyone, lambda batch: batch.x)
    assert lib.host(got.tokens).dtype.name == dtype
    assert_array_equal(lib.host(got.tokens)[:count].astype("float32"), x)
    assert_array_equal(lib.host(got.scales)[:count], x[:, :2] + 0.5)


@pytest.mark.parametrize("power_of_two", [False, True])
def test_quantizing(comm, lib, power_of_two):
    moe = plan(comm, hidden=200, dtype=ml_dtypes.float8_e4m3fn, scale_bytes=8)
    everyone = batches(3, hidden=200)
    arrays = everyone[comm.rank].arrays(lib, "bfloat16")
    got = moe.dispatch(*arrays, quantize="float8_e4m3fn", power_of_two=power_of_two)
    count, x = sources(lib, got, everyone, lambda batch: batch.x)
    scale = 2**-7 if power_of_two else np.float32(2) / 448
    assert_array_equal(lib.host(got.scales)[:count], np.full((count, 2), scale, "float32"))
    np.testing.assert_allclose(lib.host(got.tokens)[:count].astype("float32") * scale, x, rtol=1e-6)


def test_halves_on_two_slots(comm, lib):
    moe = plan(comm, layout="expert", split=True, slots=2)
    mine = [batches(seed)[comm.rank] for seed in (4, 5)]
    for slot in 0, 1:
        moe.dispatch_send(*mine[slot].arrays(lib), slot=slot)
    for slot in 0, 1:
        got = moe.dispatch_receive(slot=slot, copy=slot == 1)
        rows = run_experts(lib, got, moe.experts_of(comm.rank))
        moe.combine_send(rows, got.route, weights=lib.array(2 * mine[slot].weights), slot=slot)
    for slot in 0, 1:
        assert_array_equal(lib.host(moe.combine_receive(slot=slot)), 2 * mine[slot].expected())
    count, x = sources(lib, got, batches(5), lambda batch: batch.x)
    moe.replay_send(lib.array(-mine[1].x), got.route)
    with pytest.raises(mori.InvalidArgumentError, match=r"follows a replay_send\(\) on slot 0"):
        moe.dispatch_receive()
    assert_array_equal(lib.host(moe.replay_receive().tokens)[:count], -x)


def test_backward_by_hand(comm, lib):
    moe = plan(comm, layout="expert")
    mine = batches(6)[comm.rank]
    got = moe.dispatch(*mine.arrays(lib), copy=True)
    back = moe.replay(lib.array(mine.x[:, :4], "float16"), got.route)
    gradients = lib.array(mine.weights)
    dx = moe.combine(
        back.tokens,
        got.route,
        unweighted=True,
        weight_gradient_rows=lib.array(lib.host(got.expert_ids) + 10, "float32"),
        weight_gradients=gradients,
    )
    assert_array_equal(lib.host(dx), mine.x[:, :4] * (mine.ids >= 0).sum(axis=1, keepdims=True))
    assert_array_equal(lib.host(gradients), np.where(mine.ids >= 0, mine.ids + 10, 0))


def test_placement_and_load(comm, lib):
    moe = plan(comm, local_experts=4)
    mine = batches(7)[comm.rank]
    load = lib.array(np.zeros(EXPERTS), "int64")
    placement = moe.placement([[0, 1, 2], [3, 0], range(3, 7)])
    for experts in placement.experts, np.array([[6, 5, 4, -1], [3, 2, 1, 0], [-1] * 4]):
        placement.write(experts)
        got = moe.dispatch(*mine.arrays(lib), placement=placement, load=load)
        y = moe.combine(run_experts(lib, got, [e for e in experts[comm.rank] if e >= 0]), got.route)
        assert_array_equal(lib.host(y), mine.expected())
    assert_array_equal(lib.host(load), 2 * np.bincount(mine.ids[mine.ids >= 0], minlength=EXPERTS))


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
def test_options_are_filled_in_and_make_the_same_plan(comm, options):
    moe = plan(comm, dtype=np.float16, **options)
    assert (moe.options.combine_dtype, moe.options.local_experts) == ("float16", 3)
    assert moe.options.slot_bytes(comm.size) > 2 * moe.capacity * HIDDEN * 2
    assert moe.options.slot_bytes(4, ranks_per_node=2) > moe.options.slot_bytes(4, ranks_per_node=4)
    assert mori.MoE(comm, **dataclasses.asdict(moe.options)).options == moe.options
    assert [moe.experts_of(rank) for rank in range(3)] == [range(3), range(3, 5), range(5, 7)]


def test_a_route_that_is_in_any_way_alive_keeps_its_memory(comm, lib):
    moe = mori.MoE(comm, num_experts=3, top_k=1, hidden=4, max_tokens=2, dtype="float32")
    x = lib.array([[1] * 4, [2] * 4], "float32")

    def dispatch(first):
        return moe.dispatch(x, lib.array([[first], [-1]])).route

    kept = [dispatch(0), copy.copy(dispatch(0)), mori.Route(dispatch(0).array, 2)]
    dropped = id(dispatch(-1)._array)
    assert [id(dispatch(-1)._array) for _ in range(3)] == [dropped] * 3
    for route in kept:
        y = moe.combine(moe.replay(x, route).tokens, route)
        assert lib.host(y)[:, 0].tolist() == [1, 0]


def test_a_dispatch_like_an_earlier_one_enters_no_other_python_function(comm, lib):
    moe, arrays, entered = plan(comm), batches(0)[comm.rank].arrays(lib), []
    moe.dispatch(*arrays)
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
    try:
        moe.dispatch(*arrays)
    finally:
        sys.setprofile(None)
    # An older PyTorch needs Python to export a tensor.
    assert [name for name in entered if name != "export_tensor"] == ["dispatch"]


def test_one_plan_answers_each_call_in_its_own_library_and_dtype(comm, lib, tensors):
    moe, everyone = plan(comm), batches(2)
    # The library has no code for the first three dtypes, and moves them as bytes.
    for dtype in ["int16", "int8", "bool", "uint8", "float16", "bfloat16", "float32", "int32"] * 2:
        for each in lib, tensors:
            got = moe.dispatch(*everyone[comm.rank].arrays(each, dtype))
            count, x = sources(each, got, everyone, lambda batch: batch.x)
            assert_array_equal(each.host(got.tokens)[:count], x.astype(dtype), strict=True)
    x, ids, _ = everyone[comm.rank].arrays(tensors, "uint8")
    assert moe.dispatch(x.view(torch.uint4), ids).tokens.dtype == torch.uint4


def test_a_dispatch_goes_on_the_current_stream(comm, tensors):
    if comm.device == "cpu":
        pytest.skip("needs a GPU")
    moe, everyone = plan(comm), batches(2)
    x, ids, weights = everyone[comm.rank].arrays(tensors)
    late = torch.zeros_like(x)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        # The first dispatch on a stream can wait for the allocator.
        moe.dispatch(late, ids, weights)
        torch.cuda._sleep(200_000_000)
        late.copy_(x)
        got = moe.dispatch(late, ids, weights)
        count, sent = sources(tensors, got, everyone, lambda batch: batch.x)
        assert_array_equal(tensors.host(got.tokens)[:count], sent)


def test_calls_leave_another_threads_capture_whole(comm, tensors):
    if comm.device == "cpu":
        pytest.skip("needs a GPU")
    moe, graph, steps = plan(comm), torch.cuda.CUDAGraph(), threading.Barrier(2, timeout=60)
    x, ids, weights = batches(2)[comm.rank].arrays(tensors)
    first, second, counter = torch.empty_like(x), torch.empty_like(x), tensors.array([0])
    counter += 1

    def round_trip(out):
        got = moe.dispatch(x, ids, weights)
        moe.combine(got.tokens, got.route, out=out)

    def capture():
        with torch.cuda.device(x.device), torch.cuda.graph(graph, capture_error_mode="global"):
            steps.wait()
            steps.wait()
            counter.add_(1)

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), ThreadPoolExecutor() as pool:
        round_trip(first)
        captured = pool.submit(capture)
        steps.wait()
        round_trip(second)
        steps.wait()
        captured.result()
        graph.replay()
        assert counter.item() == 2 and torch.equal(first, second)


def test_results_do_not_keep_the_plan_object(comm, lib):
    moe = plan(comm)
    got = moe.dispatch(*batches(0)[comm.rank].arrays(lib))
    comm.synchronize()
    watch = weakref.ref(moe)
    del moe
    assert watch() is None
    assert got.route.num_tokens == len(batches(0)[comm.rank].x)
