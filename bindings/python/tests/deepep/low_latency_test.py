"""The low-latency mode, called as vLLM and SGLang call it."""

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

import deep_ep
import mori

MOST = 16


def same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


def dispatch(buffer, case, **keywords):
    return buffer.low_latency_dispatch(case.x, case.ids, MOST, 12, **{"use_fp8": False} | keywords)


def combine(buffer, case, rows, handle, **keywords):
    return buffer.low_latency_combine(rows, case.ids, case.weights, handle, **keywords)


def experts(case, rows):
    if isinstance(rows, tuple):
        rows = (rows[0].float() * rows[1].repeat_interleave(128, 2)).bfloat16()
    factors = torch.arange(case.experts.start, case.experts.stop, device=case.device) + 1
    return rows * factors.view(-1, 1, 1)


def check_rows(case, rows, counts, sent):
    assert rows.shape == (case.local, 3 * MOST, sent.shape[1])
    same(counts, torch.tensor(case.counts, dtype=torch.int32))
    for own, count, expert in zip(rows, case.counts, case.experts, strict=True):
        same(own[:count], sent[(case.all_ids == expert).any(1)])


@pytest.mark.parametrize("use_fp8", [False, True])
def test_as_vllm_calls_it(group, batch, use_fp8):
    size = deep_ep.Buffer.get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank=MOST, hidden=512, num_ranks=3, num_experts=12
    )
    assert 1 < size / (2 * 2 * 12 * MOST * 512 * 2) < 1.2
    buffer = deep_ep.Buffer(
        group=group,
        num_nvl_bytes=1 << 30,
        num_rdma_bytes=size,
        low_latency_mode=True,
        num_qps_per_rank=4,
        allow_nvlink_for_low_latency_mode=True,
        allow_mnnvl=False,
        explicitly_destroy=True,
        enable_shrink=False,
    )
    for seed, sizes in enumerate([(7, 0, 16), (0, 0, 0), (16, 16, 16), (1, 2, 1)]):
        case, split = batch(sizes, seed=seed), seed % 2 == 0
        with torch.inference_mode():
            rows, counts, handle, _, hook = dispatch(
                buffer, case, use_fp8=use_fp8, async_finish=False, return_recv_hook=True
            )
            hook()
            assert counts.tolist() == case.counts
            out = torch.empty_like(case.x)
            y, _, hook = combine(
                buffer, case, experts(case, rows), handle, return_recv_hook=split, out=out
            )
            assert y is out and (hook is not None) == split
            if split:
                hook()
        same(out, case.layer())
    dist.barrier()
    buffer.destroy()


@pytest.mark.parametrize("hooks", [False, True])
def test_as_sglang_calls_it(buffer, batch, hooks):
    keywords = dict(async_finish=not hooks, return_recv_hook=hooks)
    idle = dict(overlap=False, comp_signal=None, block_m=64, threshold=0, num_sms=3)
    for seed in range(3):
        case = batch(seed=seed)
        buffer.clean_low_latency_buffer(MOST, 512, 12)
        rows, counts, handle, event, hook = dispatch(buffer, case, use_fp8=True, **keywords)
        assert (event.event is None) == hooks
        hook() if hooks else event.current_stream_wait()
        made = experts(case, rows)
        for used in rows:
            used.set_(used.new_empty(0))  # as SGLang does to free the tensors
        y, event, hook = combine(
            buffer, case, made, handle, packed_recv_count=counts, **keywords, **idle
        )
        hook() if hooks else event.current_stream_wait()
        same(y, case.layer())


@pytest.mark.parametrize("hooks", [False, True])
@pytest.mark.parametrize("form", ["float", "rounded", "ue8m0"])
def test_fp8(buffer, batch, form, hooks):
    case = batch(hidden=1024)
    torch.manual_seed(0)
    groups = (torch.randn(23, 8, 128) * 2.0 ** torch.randint(-6, 7, (23, 8, 1))).bfloat16()
    case.x = case.mine(groups.flatten(1))
    scales = groups.float().abs().amax(2) / 448
    if form != "float":
        scales = scales.log2().ceil().exp2()
    codes = (groups * (1 / scales).unsqueeze(2)).flatten(1).to(torch.float8_e4m3fn)
    if form == "ue8m0":
        scales = (scales.log2() + 127).to(torch.uint8).view(torch.int32)

    totals = torch.full((case.local,), 5, dtype=torch.int32, device=case.device)
    (got_codes, got_scales), counts, _, _, hook = dispatch(
        buffer,
        case,
        cumulative_local_expert_recv_stats=totals,
        use_fp8=True,
        round_scale=form != "float",
        use_ue8m0=form == "ue8m0",
        return_recv_hook=hooks,
    )
    if hooks:
        hook()
        hook()  # a second call of a hook does nothing
    assert got_codes.dtype == torch.float8_e4m3fn and got_scales.mT.is_contiguous()
    check_rows(case, got_codes.view(torch.uint8), counts, codes.view(torch.uint8))
    check_rows(case, got_scales, counts, scales)
    assert totals.tolist() == [5 + count for count in case.counts]


# A capital sends that batch's next call, and a small letter runs its oldest hook.
@pytest.mark.parametrize(
    "schedule",
    [
        "AaBbAaBb" * 2,  # vLLM's two micro-batches
        "AaAaBbBb" * 2,  # SGLang's two batches
        "ABabABab" * 2,
        "ABbaBAab" * 2,
        "ABaAbCacBbCc",  # C needs the slot whose combine is still to be received
        "AaBbAaCcBbAaCcAa",
    ],
)
def test_batches_in_flight(buffer, batch, schedule):
    flights, hooks = {}, {}
    for step, letter in enumerate(schedule):
        name = letter.upper()
        if letter.islower():
            hook, y, case = hooks.pop(name)
            hook()
            if y is not None:
                same(y, case.layer())
        elif name not in flights:
            case = batch(seed=step)
            rows, counts, handle, _, hook = dispatch(buffer, case, return_recv_hook=True)
            flights[name], hooks[name] = (case, rows, counts, handle), (hook, None, case)
        else:
            case, rows, counts, handle = flights.pop(name)
            check_rows(case, rows, counts, case.all_x)
            y, _, hook = combine(buffer, case, experts(case, rows), handle, return_recv_hook=True)
            hooks[name] = hook, y, case
    assert not flights and not hooks


def test_a_send_waits_for_no_rank(buffer, batch):
    case = batch()
    dispatch(buffer, case)
    if buffer.rank != 0:
        dist.barrier()
    rows, counts, _, _, hook = dispatch(buffer, case, return_recv_hook=True)
    if buffer.rank == 0:
        dist.barrier()
    hook()
    check_rows(case, rows, counts, case.all_x)


def test_every_round_trip_takes_the_same_slot(buffer, batch):
    """Ranks may replay graphs that they captured after different numbers of round trips."""
    case, addresses = batch(), set()
    for _ in range(3):
        rows, _, handle, _, _ = dispatch(buffer, case)
        addresses.add(rows.data_ptr())
        combine(buffer, case, rows, handle)
    assert len(addresses) == 1


def test_zero_copy(buffer, batch):
    case = batch()
    rows, _, handle, _, _ = dispatch(buffer, case)
    for factor, split in (1, False), (2, True), (4, True), (8, False):
        buffer.get_next_low_latency_combine_buffer(handle).copy_(factor * experts(case, rows))
        y, _, hook = combine(buffer, case, rows, handle, zero_copy=True, return_recv_hook=split)
        if split:
            hook()
        same(y, factor * case.layer())


def test_shapes_and_modes_share_a_buffer(buffer, batch):
    for hidden in 512, 200, 512:
        case = batch(hidden=hidden)
        rows, _, handle, _, _ = dispatch(buffer, case)
        _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(case.ids, 12)
        got = buffer.dispatch(case.x, is_token_in_rank=in_rank, num_tokens_per_expert=per_expert)
        same(got[0], case.all_x[case.arrives])
        same(combine(buffer, case, experts(case, rows), handle)[0], case.layer())


@pytest.mark.parametrize("hooks", [False, True])
def test_the_usual_calls_add_no_kernel(buffer, batch, hooks):
    case, seen = batch(), set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), keywords=None):
            seen.add(operator.overloadpacket.__name__)
            return operator(*args, **keywords or {})

    made = dispatch(buffer, case)[0].clone()
    with Recorder():
        _, _, handle, _, hook = dispatch(buffer, case, use_fp8=True, return_recv_hook=hooks)
        hooks and hook()
        _, _, hook = combine(buffer, case, made, handle, return_recv_hook=hooks)
        hooks and hook()
    assert seen == {"detach", "new_empty"}


@pytest.mark.parametrize("hooks", [False, True])
def test_in_a_cuda_graph(buffer, batch, capture, hooks):
    case = batch()

    def step():
        keywords = dict(async_finish=not hooks, return_recv_hook=hooks)
        rows, _, handle, event, hook = dispatch(buffer, case, use_fp8=True, **keywords)
        hook() if hooks else event.current_stream_wait()
        y, event, hook = combine(buffer, case, experts(case, rows), handle, **keywords)
        hook() if hooks else event.current_stream_wait()
        return y

    graphs = [capture(step), capture(step)]
    for seed in 1, 2, 3:
        new = batch(seed=seed)
        case.x[:], case.ids[:], case.weights[:] = new.x, new.ids, new.weights
        graph, y = graphs[(seed + buffer.rank) % 2]
        graph.replay()
        same(y, new.layer())


def test_refusals(buffer, batch):
    case = batch((5, 5, 5))
    rows, _, handle, _, _ = dispatch(buffer, case)
    for name in "use_nvfp4", "dispatch_wait_recv_cost_stats":
        with pytest.raises(mori.UnsupportedError, match=name):
            dispatch(buffer, case, **{name: True})
    for name in "use_logfmt", "overlap", "combine_wait_recv_cost_stats":
        with pytest.raises(mori.UnsupportedError, match=name):
            combine(buffer, case, rows, handle, **{name: True})

    send, back, x, ids = buffer.low_latency_dispatch, buffer.low_latency_combine, case.x, case.ids
    if ids.is_cpu:
        with pytest.raises(mori.UnsupportedError, match="topk_idx"):
            back(rows, torch.full_like(ids, -1), case.weights, handle)
    for message, call in {
        "x has 5 tokens, but num_max_dispatch_tokens_per_rank is 4": lambda: send(x, ids, 4, 12),
        "x has dtype torch.float32": lambda: send(x.float(), ids, MOST, 12),
        "topk_idx has shape": lambda: send(x, ids[:2], MOST, 12),
        "num_experts is 10": lambda: send(x, ids, MOST, 10),
        "recv_stats has shape": lambda: send(x, ids, MOST, 12, ids),
        "use_ue8m0 needs round_scale": lambda: send(x, ids, MOST, 12, use_ue8m0=True),
        "x has shape": lambda: back(rows[0], ids, case.weights, handle),
        "topk_weights has dtype": lambda: back(rows, ids, case.weights.half(), handle),
        "out has shape": lambda: combine(buffer, case, rows, handle, out=x[:2]),
        "zero_copy needs": lambda: combine(buffer, case, rows, handle, zero_copy=True),
        r"this buffer's low_latency_dispatch": lambda: combine(buffer, case, rows, ()),
        r"this buffer's dispatch": lambda: buffer.combine(x, handle),
    }.items():
        with pytest.raises(mori.InvalidArgumentError, match=message):
            call()
    same(combine(buffer, case, experts(case, rows), handle)[0], case.layer())
