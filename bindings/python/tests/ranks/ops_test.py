"""mori.shmem and mori.ops, called as vLLM and SGLang call them."""

import dataclasses
import weakref

import pytest
import torch
import torch.distributed as dist

import mori

RANKS, LOCAL, TOP_K, HIDDEN, MAX_TOKENS = 3, 2, 3, 256, 8
EXPERTS = RANKS * LOCAL
Kernel = mori.ops.EpDispatchCombineKernelType


@pytest.fixture(scope="module")
def group(world, tmp_path_factory):
    path = bytes(tmp_path_factory.mktemp("meeting") / "store").ljust(1024)
    ours = torch.tensor(list(path), dtype=torch.uint8, device=world.torch_device)
    world.broadcast(ours, root=0)
    store = dist.FileStore(bytes(ours.tolist()).decode().rstrip(), RANKS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("MORI_TIMEOUT", "60")
        dist.init_process_group("gloo", store=store, rank=world.rank, world_size=RANKS)
        cpu_group = dist.new_group(backend="gloo")
        torch._C._distributed_c10d._register_process_group("mori", cpu_group)
        yield cpu_group
        dist.destroy_process_group()


@pytest.fixture
def make(world, group):
    """Makes an operator, with vLLM's keywords but for those given."""
    named = world.device == "cpu" and torch.cuda.is_available()
    mori.shmem.shmem_torch_process_group_init("mori", **({"device": "cpu"} if named else {}))

    def operator(**changes):
        keywords = dict(
            rank=world.rank,
            world_size=RANKS,
            data_type=torch.bfloat16,
            hidden_dim=HIDDEN,
            scale_dim=0,
            scale_type_size=0,
            max_token_type_size=2,
            max_num_inp_token_per_rank=MAX_TOKENS,
            num_experts_per_rank=LOCAL,
            num_experts_per_token=TOP_K,
            warp_num_per_block=16,
            block_num=80,
            kernel_type=Kernel.IntraNode,
            rdma_block_num=0,
            gpu_per_node=RANKS,
        )
        return mori.ops.EpDispatchCombineOp(mori.ops.EpDispatchCombineConfig(**keywords | changes))

    yield operator
    world.host_barrier()
    mori.shmem.shmem_finalize()


def raw(tensor):
    return tensor.view(torch.uint8).cpu()


class Step:
    """All ranks' tokens, and what they must give. Values are small integers, so sums are exact."""

    def __init__(self, world, counts, seed=0):
        self.rank, self.device = world.rank, world.torch_device
        self.random, total = torch.Generator().manual_seed(seed), sum(counts)
        self.sources = [(rank, i) for rank, count in enumerate(counts) for i in range(count)]
        self.mine = slice(sum(counts[: self.rank]), sum(counts[: self.rank + 1]))
        self.all_x = self.integers(-3, 4, total, HIDDEN).bfloat16()
        self.all_weights = self.integers(1, 4, total, TOP_K).float()
        self.all_ids = self.integers(-1, EXPERTS + 2, total, TOP_K).int()
        self.used = (self.all_ids >= 0) & (self.all_ids < EXPERTS)
        self.owners = torch.where(self.used, self.all_ids // LOCAL, -1)
        self.here = (self.owners == self.rank).any(1)
        self.x, self.weights, self.ids = map(self.own, (self.all_x, self.all_weights, self.all_ids))

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.random)

    def own(self, values):
        return values[self.mine].to(self.device)

    def check_dispatch(self, got, x=None, scales=None, capacity=RANKS * MAX_TOKENS):
        tokens, weights, got_scales, ids, count = got
        rows = int(self.here.sum())
        assert count.tolist() == [rows] and count.dtype == ids.dtype == torch.int32
        assert len(tokens) == len(weights) == len(ids) == capacity
        assert torch.equal(raw(tokens)[:rows], raw(self.all_x if x is None else x)[self.here])
        assert torch.equal(weights[:rows].cpu(), self.all_weights[self.here])
        assert torch.equal(ids[:rows].cpu(), torch.where(self.used, self.all_ids, -1)[self.here])
        if scales is None:
            assert got_scales is None
        else:
            assert torch.equal(raw(got_scales)[:rows], raw(scales)[self.here])

    def experts(self, got):
        """Expert e multiplies by e + 1."""
        tokens, weights, _, ids, _ = got
        factors = torch.where(ids // LOCAL == self.rank, weights * (ids + 1), 0)
        return tokens * factors.sum(1, keepdim=True).bfloat16()

    def check_combine(self, result):
        factors = (self.used * self.all_weights * (self.all_ids + 1)).sum(1, keepdim=True)
        assert result.shape == (MAX_TOKENS, HIDDEN) and result.dtype == torch.bfloat16
        assert torch.equal(result[: len(self.x)].float(), self.own(factors * self.all_x))

    def check_counts(self, op):
        local = range(self.rank * LOCAL, (self.rank + 1) * LOCAL)
        assert op.local_expert_count.tolist() == [(self.all_ids == e).sum() for e in local]

    def copies(self):
        """The number of ranks that each of this rank's tokens goes to."""
        return self.own(sum((self.owners == rank).any(1, keepdim=True) for rank in range(RANKS)))


@pytest.mark.parametrize("kernel", list(Kernel), ids=lambda kernel: kernel.name)
def test_vllm_prepares_and_finalizes(world, make, kernel):
    with torch.inference_mode():
        op = make(kernel_type=kernel)
    for seed, counts in enumerate([(8, 0, 5), (1, 8, 8), (0, 0, 0), (3, 2, 0)]):
        with torch.inference_mode(seed % 2 == 0):
            step = Step(world, counts, seed)
            got = op.dispatch(step.x, step.weights, None, step.ids)
            step.check_dispatch(got)
            # Older versions pass the ids that they have received.
            result, weights = op.combine(step.experts(got), None, got[3] if seed else step.ids)
            step.check_combine(result)
            assert weights is None


@pytest.mark.parametrize(
    "dtype, width, scale_dtype, scale_dim",
    [
        (torch.float8_e4m3fn, HIDDEN, torch.float32, HIDDEN // 128),
        (torch.float8_e4m3fnuz, HIDDEN, torch.float32, 1),
        (torch.float8_e4m3fn, HIDDEN, torch.float8_e8m0fnu, HIDDEN // 32),
        (torch.float4_e2m1fn_x2, HIDDEN // 2, torch.float8_e8m0fnu, HIDDEN // 32),
    ],
)
def test_quantized_tokens_go_out_and_bfloat16_comes_back(
    world, make, dtype, width, scale_dtype, scale_dim
):
    op = make(data_type=dtype, scale_dim=scale_dim, scale_type_size=scale_dtype.itemsize)
    step = Step(world, (8, 0, 5))
    x = step.integers(0, 256, 13, width).byte()
    scales = step.integers(0, 256, 13, scale_dim * scale_dtype.itemsize).byte()
    got = op.dispatch(
        step.own(x).view(dtype), step.weights, step.own(scales).view(scale_dtype), step.ids
    )
    step.check_dispatch(got, x, scales)
    assert (got[0].dtype, got[2].dtype) == (dtype, scale_dtype)
    ones = torch.ones(len(got[0]), HIDDEN, dtype=torch.bfloat16, device=step.device)
    result = op.combine(ones, None, step.ids)[0][: len(step.x)]
    assert torch.equal(result.long(), step.copies().expand(-1, HIDDEN))


def test_sglang_in_its_normal_mode(world, make):
    fields = [field.name for field in dataclasses.fields(mori.ops.EpDispatchCombineConfig)]
    extra = dict(
        max_total_recv_tokens=13, use_external_inp_buf=True, num_qp_per_pe=2, quant_type="none"
    )
    assert set(extra) < set(fields)
    op = make(scale_type_size=4, **extra)
    assert op.max_num_tokens_to_recv() == 15 and op.config.kernel_type is Kernel.IntraNode
    for seed in range(2):
        step = Step(world, (8, 0, 5), seed)
        ids = step.ids if len(step.x) else step.ids.new_empty(0, TOP_K - 1)
        got = op.dispatch(step.x, step.weights, None, ids, call_local_expert_count=True)
        step.check_dispatch(got, capacity=15)
        step.check_counts(op)
        step.check_combine(op.combine(step.experts(got)[:13], None, ids)[0])


@pytest.mark.parametrize("kernel", [Kernel.AsyncLL, Kernel.IntraNode], ids=["halves", "whole"])
def test_sglang_overlaps_two_batches(world, make, kernel):
    first, second = make(kernel_type=kernel), make(kernel_type=kernel)
    for seed in range(3):
        a, b = Step(world, (8, 0, 5), seed), Step(world, (2, 7, 1), 10 + seed)
        got_a = first.dispatch_send(a.x, a.weights, None, a.ids)
        got_b = second.dispatch_send(b.x, b.weights, None, b.ids, call_local_expert_count=True)
        first.dispatch_recv(call_local_expert_count=True)
        a.check_dispatch(got_a)
        sums_a = first.combine_send(a.experts(got_a), None, a.ids)
        second.dispatch_recv()
        b.check_dispatch(got_b)
        sums_b = second.combine_send(b.experts(got_b), got_b[1], b.ids)
        for op, step, sums in (first, a, sums_a), (second, b, sums_b):
            op.combine_recv()
            step.check_combine(sums[0])
            step.check_counts(op)
        assert sums_a[1] is None
        assert torch.equal(sums_b[1][: len(b.x)], b.weights * b.copies())


def test_a_send_does_not_wait_for_a_late_rank(world, make):
    op, step = make(kernel_type=Kernel.AsyncLL), Step(world, (4, 4, 4))
    for turn in range(RANKS):
        if turn == world.rank:
            got = op.dispatch_send(step.x, step.weights, None, step.ids)
        world.host_barrier()
    op.dispatch_recv()
    step.check_dispatch(got)


@pytest.mark.parametrize("by_config", [True, False])
def test_the_registered_buffer_the_weights_and_the_sources(world, make, by_config):
    op, step = make(use_external_inp_buf=not by_config), Step(world, (8, 0, 5))
    no_scales, by_column = step.weights[:, :0], step.ids.long().T.contiguous().T
    got = op.dispatch(step.x, step.weights, no_scales, by_column, 80, 0, 16)
    sources = [op.decode_send_flat_idx(each) for each in op.get_dispatch_src_token_pos()]
    assert sources == [source for source, here in zip(step.sources, step.here, strict=True) if here]
    op.get_registered_combine_input_buffer(torch.bfloat16).copy_(step.experts(got))
    external = -1 if by_config else 0
    result, weights = op.combine(got[0], got[1], got[3], use_external_inp_buf=external)
    op.reset()
    step.check_combine(result)
    assert weights.shape == (MAX_TOKENS, TOP_K)
    assert torch.equal(weights[: len(step.x)], step.weights * step.copies())


def test_a_graph_follows_its_inputs(world, make):
    if world.device == "cpu":
        pytest.skip("needs a GPU")
    op, step = make(), Step(world, (8, 1, 5))

    def layer():
        got = op.dispatch(step.x, step.weights, None, step.ids, call_local_expert_count=True)
        return op.combine(step.experts(got), None, step.ids)[0]

    layer()
    mori.shmem.shmem_barrier_all()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layer()
    for seed in 1, 2:
        other = Step(world, (8, 1, 5), seed)
        for name in "x", "weights", "ids":
            getattr(step, name).copy_(getattr(other, name))
        graph.replay()
        other.check_combine(result)
        other.check_counts(op)


@pytest.mark.parametrize("shape", [(0,), (0, 0), (0, 7)], ids=str)
@pytest.mark.parametrize("kernel", [Kernel.AsyncLL, Kernel.IntraNode], ids=["halves", "whole"])
def test_an_idle_rank_passes_any_empty_arrays(world, make, kernel, shape):
    op = make(kernel_type=kernel, scale_dim=TOP_K, scale_type_size=4)
    for seed, counts in enumerate([(8, 0, 5), (0, 0, 0), (0, 2, 0)]):
        step = Step(world, counts, seed)
        x, weights, ids = step.x, step.weights, step.ids
        if len(x) == 0:
            weights = ids = torch.empty(shape, device=step.device)
            x = x if any(shape) else ids
        got = op.dispatch_send(x, weights, weights, ids)
        op.dispatch_recv()
        step.check_dispatch(got, scales=step.all_weights)
        answers = step.experts(got) if step.here.any() else torch.empty(0, device=step.device)
        step.check_combine(op.combine(answers, None, ids)[0])


def test_padding_names_one_expert_in_every_slot(world, make):
    op, step = make(), Step(world, (MAX_TOKENS,) * RANKS)
    got = op.dispatch(step.x, step.weights, None, torch.zeros_like(step.ids))
    result = op.combine(step.experts(got), None, None)[0]
    assert torch.equal(result.float(), step.x * step.weights.sum(1, keepdim=True))


@pytest.mark.parametrize("limit", [MAX_TOKENS, 512])
def test_ids_that_are_remapped_in_place_spoil_no_later_dispatch(world, make, limit):
    op = make(max_num_inp_token_per_rank=limit)
    for seed, counts in enumerate([(1, 0, 2), (8, 8, 8), (0, 1, 0)]):
        step = Step(world, counts, seed)
        got = op.dispatch(step.x, step.weights, None, step.ids, call_local_expert_count=True)
        step.check_dispatch(got, capacity=RANKS * limit)
        step.check_counts(op)
        assert (got[3][int(got[4]) :] == -1).all()
        answers = step.experts(got)
        got[3].add_(1 + world.rank * LOCAL)
        got[4].zero_()
        step.check_combine(op.combine(answers, None, got[3][:30])[0][:MAX_TOKENS])


def test_a_combine_of_an_earlier_dispatch_is_refused(world, make):
    op, first, last = make(), Step(world, (5, 5, 5), 1), Step(world, (5, 5, 5), 2)
    early = first.experts(op.dispatch(first.x, first.weights, None, first.ids))
    got = op.dispatch(last.x, last.weights, None, last.ids)
    for indices in first.ids, last.ids[:4]:
        with pytest.raises(mori.InvalidArgumentError, match="not those that the last dispatch"):
            op.combine(early, None, indices)
    for indices in last.ids, last.ids.long(), got[3].clone(), None:
        last.check_combine(op.combine(last.experts(got), None, indices)[0])


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("kernel", [Kernel.AsyncLL, Kernel.IntraNode], ids=["halves", "whole"])
def test_the_ids_that_an_earlier_dispatch_received_are_refused(world, make, kernel, inference):
    op, results = make(kernel_type=kernel), []
    with torch.inference_mode(inference):
        for seed in range(3):
            step = Step(world, (5, 5, 5), seed)
            results.append(op.dispatch_send(step.x, step.weights, None, step.ids))
            op.dispatch_recv()
        answers = step.experts(results[2])
        for indices in results[0][3], results[1][3], results[1][3][:15]:
            with pytest.raises(mori.InvalidArgumentError, match="not those that the last dispatch"):
                op.combine(answers, None, indices)
        for indices in results[2][3], results[2][3][:15]:
            step.check_combine(op.combine(answers, None, indices)[0])


class Returned(torch.autograd.Function):
    """Gives the tensor itself a gradient function, as a forward that returns a result does."""

    @staticmethod
    def forward(ctx, anchor, results):
        return results[0]


@pytest.mark.parametrize(
    "change",
    [
        lambda result: result.set_(result.new_empty(0)),
        lambda result: result.unsqueeze_(0),
        lambda result: setattr(result, "data", result[:1].clone()),
        lambda result: Returned.apply(torch.ones(1, requires_grad=True), [result]),
    ],
    ids=["set_", "unsqueeze_", "data", "autograd"],
)
@pytest.mark.parametrize("kernel", [Kernel.AsyncLL, Kernel.IntraNode], ids=["halves", "whole"])
def test_results_that_are_changed_in_place_spoil_no_later_call(world, make, kernel, change):
    op = make(kernel_type=kernel)
    for seed in range(2):
        step = Step(world, (8, 1, 5), seed)
        got = op.dispatch_send(step.x, step.weights, None, step.ids)
        op.dispatch_recv()
        step.check_dispatch(got)
        answers, weights = step.experts(got), got[1].clone()
        for result in *got[:2], *got[3:], op.local_expert_count:
            change(result)
        op.dispatch_recv(call_local_expert_count=True)
        step.check_counts(op)
        assert len(op.get_dispatch_src_token_pos()) == step.here.sum()
        sums = op.combine_send(answers, weights, step.ids.clone())
        op.combine_recv()
        step.check_combine(sums[0])
        assert torch.equal(sums[1][: len(step.x)], step.weights * step.copies())
        for result in sums:
            assert not result.requires_grad
            change(result)


def test_an_operator_keeps_the_views_of_few_widths(world, make):
    op, step, views = make(), Step(world, (2, 0, 1)), []
    for width in range(1, 50):
        got = op.dispatch(step.x[:, :width], step.weights, None, step.ids)
        result = op.combine(got[0], None, step.ids)[0]
        assert torch.equal(result[: len(step.x)], step.x[:, :width] * step.copies())
        buffer = op.get_registered_combine_input_buffer(torch.bfloat16, width)
        views += map(weakref.ref, (got[0], op._outputs[torch.bfloat16, width], buffer))
    assert sum(view() is not None for view in views) <= 3 * 16


def test_configurations_that_are_refused(world, make):
    for quant_type in "fp8_direct_cast", "fp8_blockwise", "fp4_blockwise":
        with pytest.raises(mori.UnsupportedError, match=f"quant_type is '{quant_type}'"):
            make(quant_type=quant_type)
    for name, value in dict(
        rank=7, world_size=2, hidden_dim=0, kernel_type="IntraNode", max_total_recv_tokens=-1
    ).items():
        with pytest.raises(mori.InvalidArgumentError, match=f"{name} is {value!r}"):
            make(**{name: value})


def test_a_refused_call_sends_nothing(world, make):
    op, step = (
        make(kernel_type=Kernel.AsyncLL, scale_dim=2, scale_type_size=1),
        Step(world, [5] * 3),
    )
    x, weights, ids = step.x, step.weights, step.ids
    for call in op.dispatch_recv, op.combine_recv, lambda: op.combine(x, None, ids):
        with pytest.raises(mori.FailedPreconditionError, match="needs a dispatch before it"):
            call()
    for message, arguments in {
        "10 rows, but max_num_inp_token_per_rank is 8": (x.repeat(2, 1), weights, None, ids),
        "1024 bytes, but hidden_dim . max_token_type_size is 512": (x.float(), weights, None, ids),
        "input has shape .256,.": (x[0], weights, None, ids),
        "weights has dtype torch.float16": (x, weights.half(), None, ids),
        "indices has shape .5, 2.": (x, weights, None, ids[:, :2]),
        "indices is a list": (x, weights, None, ids.tolist()),
        "indices is on meta": (x, weights, None, ids.to("meta")),
        "scale_dim make .5, 2.": (x, weights, weights, ids),
        "scale_type_size is 1": (x, weights, weights[:, :2], ids),
    }.items():
        with pytest.raises(mori.InvalidArgumentError, match=message):
            op.dispatch(*arguments)
    with pytest.raises(TypeError, match="return_routing"):
        op.dispatch(x, weights, None, ids, return_routing=True)
    got = op.dispatch_send(x, weights, None, ids)
    with pytest.raises(mori.FailedPreconditionError, match=r"call dispatch_recv\(\) first"):
        op.combine(got[0], None, ids)
    op.dispatch_recv()
    with pytest.raises(mori.InvalidArgumentError, match="weights has shape .5, 3."):
        op.combine(got[0], weights, ids)
    step.check_combine(op.combine(step.experts(got), None, ids)[0])


def test_too_many_rows_are_an_error_and_not_dropped(world, make):
    op, step = make(max_total_recv_tokens=6), Step(world, (4, 4, 4))
    with pytest.raises(mori.ResourceExhaustedError, match="rank 0 needs 12 rows"):
        op.dispatch(step.x, step.weights, None, torch.zeros_like(step.ids))
        mori.shmem.shmem_barrier_all()


def test_setting_up_and_ending(world, make):
    shmem = mori.shmem
    assert shmem.shmem_torch_process_group_init("mori") == 0
    assert (shmem.shmem_mype(), shmem.shmem_npes()) == (world.rank, RANKS)
    shmem.shmem_barrier_all()
    with pytest.raises(mori.InvalidArgumentError, match="group_name is 'nobody'"):
        shmem.shmem_torch_process_group_init("nobody")
    alone, _ = dist.new_subgroups(1)
    with pytest.raises(mori.FailedPreconditionError, match=r"is set up for \[0, 1, 2\]"):
        shmem.shmem_torch_process_group_init(alone.group_name)
    op, step = make(), Step(world, (1, 1, 1))
    world.host_barrier()
    shmem.shmem_finalize()
    with pytest.raises(mori.Error, match="closed"):
        op.dispatch(step.x, step.weights, None, step.ids)
    with pytest.raises(mori.FailedPreconditionError, match="shmem_torch_process_group_init"):
        make()
    shmem.shmem_torch_process_group_init(alone.group_name, device=world.device)
    assert (shmem.shmem_mype(), shmem.shmem_npes()) == (0, 1)
