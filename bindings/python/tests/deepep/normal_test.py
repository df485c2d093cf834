"""The normal mode, called as vLLM, SGLang and training frameworks call it."""

import pytest
import torch
import torch.distributed as dist

import deep_ep
import mori


def same(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=0)


def dispatch(buffer, case, x=None, **keywords):
    per_rank, per_node, per_expert, in_rank, _ = buffer.get_dispatch_layout(
        case.ids, case.num_experts
    )
    arguments = dict(
        num_tokens_per_rank=per_rank,
        num_tokens_per_rdma_rank=per_node,
        is_token_in_rank=in_rank,
        num_tokens_per_expert=per_expert,
        topk_idx=case.ids,
        topk_weights=case.weights,
    )
    return buffer.dispatch(case.x if x is None else x, **arguments | keywords)


def experts(case, rows, ids, weights):
    factors = (weights * (ids + case.experts.start + 1)).sum(1, keepdim=True)
    return (rows.float() * factors).bfloat16()


def check_labels(case, ids, weights):
    sent = case.all_ids[case.arrives]
    here = (sent >= case.experts.start) & (sent < case.experts.stop)
    same(ids, torch.where(here, sent - case.experts.start, -1))
    same(weights, case.all_weights[case.arrives] * here)


def copies(case):
    """The number of ranks that each of this rank's tokens goes to."""
    return case.all_in_rank[case.own].sum(1, keepdim=True)


def test_the_layout(buffer, batch):
    case = batch()
    per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(case.ids, 12)
    ids = case.ids.cpu()
    same(in_rank, case.all_in_rank[case.own])
    same(per_rank, case.all_in_rank[case.own].sum(0).int())
    same(per_expert, torch.bincount(ids[ids >= 0], minlength=12).int())
    assert per_node is None and event.event is None


@pytest.mark.parametrize("async_finish", [False, True])
def test_as_vllm_calls_it(buffer, batch, async_finish):
    deep_ep.Buffer.set_num_sms(20)
    for seed, sizes in enumerate([(7, 0, 16), (0, 0, 0), (1, 700, 3), (2, 2, 2)]):
        case = batch(sizes, seed=seed)
        rows, ids, weights, counts, handle, event = dispatch(
            buffer,
            case,
            handle=None,
            expert_alignment=1,
            config=deep_ep.Buffer.get_dispatch_config(3),
            previous_event=None,
            async_finish=async_finish,
            allocate_on_comm_stream=False,
        )
        assert (event.event is not None) == async_finish
        event.current_stream_wait()
        same(rows, case.all_x[case.arrives])
        check_labels(case, ids, weights)
        assert counts == case.counts

        y, no_weights, event = buffer.combine(
            x=experts(case, rows, ids, weights),
            handle=handle,
            topk_weights=None,
            config=deep_ep.Buffer.get_combine_config(3),
            previous_event=None,
            async_finish=async_finish,
            allocate_on_comm_stream=False,
        )
        event.current_stream_wait()
        same(y, case.layer())
        assert no_weights is None


@pytest.mark.parametrize("scale_dtype", [torch.float32, torch.int32], ids=str)
def test_as_sglang_calls_it_with_two_batches(group, batch, scale_dtype):
    config = deep_ep.Config(num_sms=24, num_max_nvl_chunked_send_tokens=8)
    sizes = config.get_nvl_buffer_size_hint(1024, 3), config.get_rdma_buffer_size_hint(1024, 3)
    assert sizes[0] > 3 * 256 * 1024
    buffer = deep_ep.Buffer(
        group, *sizes, low_latency_mode=False, num_qps_per_rank=20, allow_mnnvl=False
    )
    overlapped = dict(async_finish=True, allocate_on_comm_stream=True)
    waiting = []
    # The second dispatch outgrows the plan before the first is combined.
    for case in batch(), batch((300, 600, 0), seed=1):
        scales = torch.arange(4 * len(case.all_x), dtype=scale_dtype).view(-1, 4)
        x = case.x.to(torch.float8_e4m3fn), case.mine(scales).T.contiguous().T
        per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
            case.ids, 12, previous_event=deep_ep.Buffer.capture(), **overlapped
        )
        (rows, got_scales), ids, weights, counts, handle, event = buffer.dispatch(
            x,
            topk_idx=case.ids,
            topk_weights=case.weights,
            num_tokens_per_rank=per_rank,
            num_tokens_per_rdma_rank=per_node,
            is_token_in_rank=in_rank,
            num_tokens_per_expert=per_expert,
            previous_event=event,
            expert_alignment=128,
            config=config,
            **overlapped,
        )
        event.current_stream_wait()
        assert rows.dtype == torch.float8_e4m3fn
        same(got_scales, scales[case.arrives])
        assert counts == [(count + 127) // 128 * 128 for count in case.counts]
        waiting.append((case, handle, rows, ids, weights))

    for case, handle, *received in waiting:
        rows = experts(case, *received)
        y, _, event = buffer.combine(
            rows, handle, previous_event=deep_ep.Buffer.capture(), config=config, **overlapped
        )
        with event:
            expected = case.layer()
        same(y, expected)
    dist.barrier()


def test_a_backward_pass_with_cached_handles(buffer, batch):
    cases = [batch(seed=1), batch((400, 3, 0), seed=2), batch(seed=3)]
    handles = [dispatch(buffer, case)[4] for case in cases]
    for case, handle in reversed(list(zip(cases, handles, strict=True))):
        case.ids.fill_(0)
        # These rows are wider than any before.
        gradients, *nothing, _ = buffer.dispatch(3 * case.x.float(), handle=handle)
        assert nothing == [None] * 4
        same(gradients, 3 * case.all_x[case.arrives].float())

        weights = case.all_weights[case.arrives].to(case.device)
        dx, dweights, _ = buffer.combine(gradients, handle, topk_weights=weights)
        same(dx, 3 * case.x.cpu().float() * copies(case))
        same(dweights, case.weights.cpu() * copies(case))


def test_without_ids_and_with_biases(buffer, batch):
    case = batch()
    scales = torch.arange(len(case.all_x)).float()
    (rows, got_scales), ids, weights, counts, handle, _ = dispatch(
        buffer, case, (case.x, case.mine(scales)), topk_idx=None, topk_weights=None
    )
    same(rows, case.all_x[case.arrives])
    same(got_scales, scales[case.arrives])
    assert (ids, weights, counts) == (None, None, case.counts)
    for bias, added in (None, 0), (case.x, 1), ((case.x, 2 * case.x), 3):
        same(buffer.combine(rows, handle, bias=bias)[0], case.x.cpu() * (copies(case) + added))


def test_the_worst_number_of_tokens(buffer, batch):
    case = batch()
    rows, ids, weights, counts, handle, _ = dispatch(buffer, case, num_worst_tokens=48)
    count = int(case.arrives.sum())
    assert (len(rows), len(ids), counts) == (48, 48, [])
    same(rows[:count], case.all_x[case.arrives])
    check_labels(case, ids[:count], weights[:count])
    assert (ids[count:] == -1).all() and (weights[count:] == 0).all()
    same(buffer.combine(experts(case, rows, ids, weights), handle)[0], case.layer())


def test_in_a_cuda_graph(buffer, batch, capture):
    case = batch()

    def step():
        rows, ids, weights, _, handle, _ = dispatch(buffer, case, num_worst_tokens=48)
        return buffer.combine(experts(case, rows, ids, weights), handle)[0]

    graph, y = capture(step)
    dispatch(buffer, batch((600, 0, 0)))  # the graph's plan is outgrown
    for seed in 1, 2:
        new = batch(seed=seed)
        case.x[:], case.ids[:], case.weights[:] = new.x, new.ids, new.weights
        graph.replay()
        same(y, new.layer())


def test_one_ranks_mistake_is_refused_by_all(buffer, batch):
    case, last = batch(), buffer.rank == 2
    with pytest.raises(mori.InvalidArgumentError, match=r"hidden size of x.*\[512, 512, 8\]"):
        dispatch(buffer, case, case.x[:, :8] if last else case.x)
    with pytest.raises(mori.InvalidArgumentError, match="on rank 2, is_token_in_rank is not"):
        dispatch(buffer, case, topk_idx=case.ids * 0 if last else case.ids)
    with pytest.raises(mori.InvalidArgumentError, match="on rank 2, topk_idx has an id past"):
        dispatch(buffer, case, topk_idx=case.ids + 12 * last)
    same(dispatch(buffer, case)[0], case.all_x[case.arrives])


def test_refusals(group, buffer, batch):
    case = batch((5, 5, 5))
    rows, _, _, _, handle, _ = dispatch(buffer, case)
    for message, call in {
        "group is None": lambda: deep_ep.Buffer(None),
        "num_experts is 13": lambda: buffer.get_dispatch_layout(case.ids, 13),
        "topk_idx has dtype torch.float32": lambda: buffer.get_dispatch_layout(case.weights, 12),
        "is_token_in_rank is None": lambda: buffer.dispatch(case.x),
        "x is a list": lambda: dispatch(buffer, case, [case.x]),
        r"x\[1\] has shape": lambda: dispatch(buffer, case, (case.x, case.weights[:2])),
        "topk_idx is None": lambda: dispatch(buffer, case, topk_idx=None),
        "topk_weights has dtype": lambda: dispatch(buffer, case, topk_weights=case.ids),
        "expert_alignment is 0": lambda: dispatch(buffer, case, expert_alignment=0),
        "num_worst_tokens is 4": lambda: dispatch(buffer, case, num_worst_tokens=4),
        "previous_event is a str": lambda: dispatch(buffer, case, previous_event="now"),
        "takes no topk_idx": lambda: dispatch(buffer, case, handle=handle),
        r"must have \(5, any\)": lambda: buffer.dispatch(case.x[:2], handle=handle),
        "x has shape": lambda: buffer.combine(rows[1:], handle),
        "x is on meta": lambda: buffer.combine(rows.to("meta"), handle),
        "bias has shape": lambda: buffer.combine(rows, handle, bias=case.weights),
        "handle must come from": lambda: deep_ep.Buffer(group).combine(rows, handle),
    }.items():
        with pytest.raises(mori.InvalidArgumentError, match=message):
            call()
    with pytest.raises(mori.UnsupportedError, match="enable_shrink"):
        deep_ep.Buffer(group, enable_shrink=True)

    same(buffer.combine(rows, handle)[0], case.x.cpu() * copies(case))
    dist.barrier()
    buffer.destroy()
    for call in lambda: buffer.combine(rows, handle), lambda: dispatch(buffer, case):
        with pytest.raises(mori.FailedPreconditionError, match="destroyed"):
            call()


def test_a_rank_that_has_left_is_named(buffer, batch):
    case = batch()
    dispatch(buffer, case)
    dist.barrier()
    if buffer.rank == 1:
        buffer.destroy()
        return
    with pytest.raises(mori.PeerLostError) as caught:
        dispatch(buffer, case)
    assert caught.value.rank == 1
