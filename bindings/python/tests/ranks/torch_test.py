"""mori.torch, against the same model on one rank with all experts and all tokens."""

import copy
import functools

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import mori
import mori.torch

EXPERTS, TOP_K, HIDDEN, LAYERS = 6, 2, 16, 3
TOKENS = [7, 0, 4]
LAYOUTS = [{}, {"layout": "expert", "alignment": 4}, {"layout": "expert", "expert_capacity": 12}]


class Experts(torch.nn.Module):
    def __init__(self, matrices, mine):
        super().__init__()
        self.matrices, self.mine = torch.nn.Parameter(matrices[mine].clone()), mine

    def forward(self, got):
        rows = 0
        for expert, matrix in zip(self.mine, self.matrices, strict=True):
            share = got.expert_ids == expert
            if got.expert_counts is None:
                share = (share * got.weights).sum(-1)
            rows = rows + share.unsqueeze(-1) * torch.tanh(got.tokens @ matrix)
        return rows


class Dense(torch.nn.Module):
    def __init__(self, matrices):
        super().__init__()
        self.matrices = torch.nn.Parameter(matrices.clone())

    def forward(self, x, ids, weights):
        rows = torch.tanh(torch.einsum("th,tkhg->tkg", x, self.matrices[ids]))
        return (rows * weights.unsqueeze(-1)).sum(1)


class Block(torch.nn.Module):
    def __init__(self, router, layer):
        super().__init__()
        self.router, self.layer = torch.nn.Parameter(router.clone()), layer

    def forward(self, x):
        weights, ids = (x @ self.router).softmax(-1).topk(TOP_K)
        return x + self.layer(x, ids, weights)


class Case:
    def __init__(self, comm, options, trim=False, experts=None):
        self.comm, self.random = comm, torch.Generator().manual_seed(1)
        self.moe = mori.MoE(
            comm,
            num_experts=EXPERTS,
            top_k=TOP_K,
            hidden=HIDDEN,
            max_tokens=8,
            dtype=torch.float32,
            **options,
        )
        self.mine = experts[comm.rank] if experts else list(self.moe.experts_of(comm.rank))
        placement = self.moe.placement(experts) if experts else None
        self.model, self.dense = torch.nn.Sequential(), torch.nn.Sequential()
        for _ in range(LAYERS):
            router, matrices = (
                self.normal(HIDDEN, EXPERTS),
                self.normal(EXPERTS, HIDDEN, HIDDEN) / 4,
            )
            local = Experts(matrices, self.mine)
            layer = mori.torch.ExpertParallel(self.moe, local, trim=trim, placement=placement)
            self.model.append(Block(router, layer))
            self.dense.append(Block(router, Dense(matrices)))
        self.own = slice(sum(TOKENS[: comm.rank]), sum(TOKENS[: comm.rank + 1]))

    def normal(self, *shape):
        return torch.randn(shape, generator=self.random).to(self.comm.torch_device)

    def spoil_the_plan(self):
        """Leaves NaN in the rows that later dispatches do not fill."""
        ids = torch.arange(16, device=self.comm.torch_device).view(8, 2) % EXPERTS
        self.moe.dispatch(self.normal(8, HIDDEN) * torch.nan, ids, ids * torch.nan)

    def step(self, forward, x):
        y = forward(x)
        y.square().sum().backward()
        for block in self.model:
            self.comm.all_reduce(block.router.grad)
        return y

    def check(self, everyone, x, y):
        self.comm.synchronize()
        self.dense.zero_grad()
        everyone = everyone.clone().requires_grad_()
        expected = self.dense(everyone)
        expected.square().sum().backward()
        pairs = [(y, expected[self.own]), (x.grad, everyone.grad[self.own])]
        for block, dense in zip(self.model, self.dense, strict=True):
            pairs.append((block.router.grad, dense.router.grad))
            pairs.append((block.layer.experts.matrices.grad, dense.layer.matrices.grad[self.mine]))
        for got, wanted in pairs:
            torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)

    def train(self, forward):
        for _ in range(2):
            self.model.zero_grad()
            everyone = self.normal(sum(TOKENS), HIDDEN)
            x = everyone[self.own].clone().requires_grad_()
            self.check(everyone, x, self.step(forward, x))


@pytest.mark.parametrize("options", LAYOUTS, ids=str)
@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize("recompute", ["no", "reentrant", "nonreentrant"])
def test_every_gradient(comm, options, trim, recompute):
    case = Case(comm, options, trim)
    case.spoil_the_plan()

    def forward(x):
        for block in case.model:
            x = (
                block(x)
                if recompute == "no"
                else checkpoint(block, x, use_reentrant=recompute == "reentrant")
            )
        return x

    case.train(forward)


@pytest.mark.parametrize("layout", ["token", "expert"])
def test_a_placement_that_leaves_a_rank_without_rows(comm, layout):
    case = Case(comm, {"layout": layout, "local_experts": 4}, True, [[5, 0, 3, 1], [2, 4], [0]])
    case.model[0].layer.placement.write([[5, 0, 3, 1], [2, 4], []])
    if comm.rank == 2:
        for block in case.model:
            block.layer.experts = torch.nn.Identity()
            block.layer.experts.forward = lambda got: torch.zeros_like(got.tokens)
    x = case.normal(4, HIDDEN).requires_grad_()
    (got,) = torch.autograd.grad(case.model(x).sum(), x)
    torch.testing.assert_close(
        got, torch.autograd.grad(case.dense(x).sum(), x)[0], rtol=1e-3, atol=1e-3
    )


def test_a_rank_whose_tokens_need_no_gradient_takes_part(comm):
    case = Case(comm, {})
    x = case.normal(2, 3, HIDDEN).requires_grad_(comm.rank != 1)
    ids = torch.tensor([[[0, 2], [3, 5], [1, 4]]] * 2, device=x.device)
    weights = case.normal(2, 3, TOP_K)
    copy.deepcopy(case.model[0].layer)(x, ids, weights).sum().backward()
    if x.requires_grad:
        dense = case.dense[0].layer(x.flatten(0, 1), ids.flatten(0, 1), weights.flatten(0, 1))
        torch.testing.assert_close(x.grad, torch.autograd.grad(dense.sum(), x)[0])


def test_the_layer_names_an_argument_that_does_not_suit(comm):
    case = Case(comm, LAYOUTS[1])
    layer = mori.torch.ExpertParallel(case.moe, lambda got: got.tokens)
    x = case.normal(2, 3, HIDDEN)
    ids, weights = x.new_zeros(2, 3, TOP_K).long(), x.new_ones(2, 3, TOP_K) / TOP_K
    for name, arguments in [
        ("expert_ids", (x, ids.transpose(0, 1), weights)),
        ("weights", (x, ids, weights.transpose(0, 1))),
        ("weights", (x, ids, None)),
        ("tokens", (x.cpu().numpy(), ids, weights)),
    ]:
        with pytest.raises(mori.InvalidArgumentError, match=f"^{name} "):
            layer(*arguments)
    torch.testing.assert_close(layer(x, ids.view(6, TOP_K), weights), x)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("mode", ["eager", "compiled", "inference"])
def test_experts_may_change_their_labels(comm, compiling, mode, in_place):
    def experts(got):
        if in_place:
            got.expert_ids.sub_(EXPERTS)
            got.weights.mul_(3)
        else:
            got.expert_ids, got.weights = got.expert_ids - EXPERTS, got.weights * 3
        return got.tokens

    case = Case(comm, LAYOUTS[1])
    layer = mori.torch.ExpertParallel(case.moe, experts)
    if mode == "compiled":
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    ids = torch.arange(4, device=comm.torch_device).view(2, 2)
    x, weights = case.normal(2, HIDDEN).requires_grad_(), (ids / 4).requires_grad_()
    with torch.inference_mode(mode == "inference"):
        y = layer(x, ids, weights)
    expected = 3 * weights.sum(1, keepdim=True) * x
    torch.testing.assert_close(y, expected)
    if mode != "inference":
        got, wanted = (torch.autograd.grad(each.sum(), (x, weights)) for each in (y, expected))
        torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("trim", [False, True])
@pytest.mark.parametrize("mode", ["eager", "halves", "recomputed", "compiled"])
def test_experts_of_the_token_layout_that_ignore_the_weights(comm, compiling, mode, trim):
    case = Case(comm, {})
    layer = mori.torch.ExpertParallel(case.moe, lambda got: 2 * got.tokens, trim=trim)

    def halves(*arguments):
        got = mori.torch.dispatch(case.moe, *arguments, trim=trim)
        return mori.torch.combine(case.moe, 2 * got.tokens, got)

    forward = {
        "eager": layer,
        "halves": halves,
        "recomputed": functools.partial(checkpoint, layer, use_reentrant=False),
        "compiled": torch.compile(layer, **compiling),
    }[mode]
    ids = torch.tensor([[0, 2], [4, 1]], device=comm.torch_device)
    x, weights = case.normal(2, HIDDEN).requires_grad_(), case.normal(2, TOP_K).requires_grad_()
    with pytest.raises(mori.InvalidArgumentError, match="do not depend on received.weights"):
        forward(x, ids, weights).sum().backward()
    (gradient,) = torch.autograd.grad(forward(x, ids, weights.detach()).sum(), x)
    assert (gradient == 4).all()


def test_experts_that_got_no_rows_may_ignore_the_weights(comm):
    def experts(got):
        if comm.rank != 0:
            return torch.zeros_like(got.tokens)
        return got.tokens * got.weights.sum(-1, keepdim=True)

    case = Case(comm, {})
    ids = torch.tensor([[0, 1]], device=comm.torch_device)
    x, weights = case.normal(1, HIDDEN), case.normal(1, TOP_K).requires_grad_()
    mori.torch.ExpertParallel(case.moe, experts)(x, ids, weights).sum().backward()
    torch.testing.assert_close(weights.grad, x.sum().expand(1, TOP_K))


def test_a_dispatch_that_is_never_combined_need_not_use_its_weights(comm):
    case = Case(comm, {})
    ids = torch.tensor([[0, 2], [4, 1]], device=comm.torch_device)
    x, weights = case.normal(2, HIDDEN).requires_grad_(), case.normal(2, TOP_K).requires_grad_()
    mori.torch.dispatch(case.moe, x, ids, weights).tokens.sum().backward()
    assert (x.grad == 2).all() and not weights.grad.any()


def test_the_layer_drops_no_forward_mode_tangent(comm):
    case = Case(comm, LAYOUTS[1])
    ids = torch.tensor([[0, 2]], device=comm.torch_device)
    layer = mori.torch.ExpertParallel(case.moe, lambda got: got.tokens)
    with forward_ad.dual_level(), torch.no_grad():
        x = forward_ad.make_dual(case.normal(1, HIDDEN), case.normal(1, HIDDEN))
        with pytest.raises(mori.InvalidArgumentError, match="^tokens has a forward-mode tangent"):
            layer(x, ids, case.normal(1, TOP_K))


def test_nothing_of_the_plan_is_saved(comm):
    case = Case(comm, {"layout": "expert"})
    x = case.normal(3, HIDDEN).requires_grad_()
    with torch.inference_mode():
        got = case.moe.dispatch(x, torch.zeros(3, TOP_K, dtype=torch.int32, device=x.device))
    views = [
        value for name in got.__dataclass_fields__ if torch.is_tensor(value := getattr(got, name))
    ]
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        case.model(x)
    assert len(views) == 8 and saved
    for view in views:
        assert not any(0 <= t.data_ptr() - view.data_ptr() < view.nbytes for t in saved)


def test_autocast(comm):
    case = Case(comm, {"layout": "expert"})
    x, weights = case.normal(3, HIDDEN).requires_grad_(), case.normal(3, TOP_K).requires_grad_()
    ids = torch.tensor([[0, 2], [3, 5], [1, 4]], device=x.device)
    with torch.autocast(x.device.type, torch.bfloat16):
        y = case.model[0].layer(x, ids, weights.bfloat16())
    assert y.dtype == torch.bfloat16
    expected = torch.autograd.grad(case.dense[0].layer(x, ids, weights).sum(), (x, weights))
    torch.testing.assert_close(
        torch.autograd.grad(y.sum(), (x, weights)), expected, rtol=0.05, atol=0.1
    )


def test_training_after_inference(comm):
    case = Case(comm, LAYOUTS[0])
    with torch.inference_mode():
        case.spoil_the_plan()
    case.train(case.model)


def test_a_graph_shares_no_route_with_calls_outside_it(comm):
    if comm.device == "cpu":
        pytest.skip("needs a GPU")
    case = Case(comm, LAYOUTS[0])
    x, ids = case.normal(2, HIDDEN), torch.arange(4, device=comm.torch_device).view(2, 2)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()

    def address():
        return case.moe.dispatch(x, ids).route._array.data_ptr()

    with torch.cuda.stream(stream):
        before = address()
    with torch.cuda.graph(graph, stream=stream):
        inside = address()
    with torch.cuda.stream(stream):
        assert address() == before != inside


@pytest.fixture
def compiling(comm):
    torch.compiler.reset()
    comm.set_timeout(200)
    # Inductor needs a C++ compiler for the CPU.
    return {"fullgraph": True, "backend": "aot_eager" if comm.device == "cpu" else "inductor"}


@pytest.mark.parametrize("options, trim", [(LAYOUTS[0], False), (LAYOUTS[1], True)], ids=str)
def test_compiled(comm, compiling, options, trim):
    case = Case(comm, options, trim)
    for block in case.model:
        block.compile(**compiling)
    case.train(case.model)


def test_recomputed_inside_a_compiled_graph(comm, compiling):
    case = Case(comm, LAYOUTS[1])

    def policy(context, operator, *args, **keywords):
        if getattr(operator, "namespace", "") == "mori":
            return CheckpointPolicy.MUST_SAVE
        return CheckpointPolicy.PREFER_RECOMPUTE

    saving = functools.partial(create_selective_checkpoint_contexts, policy)

    def forward(x):
        return checkpoint(case.model, x, use_reentrant=False, context_fn=saving)

    case.train(torch.compile(forward, **compiling))


def test_views_carry_no_gradient_from_call_to_call(comm):
    case = Case(comm, LAYOUTS[0])
    x, scale = case.normal(2, HIDDEN), case.normal(1).requires_grad_()
    ids = torch.arange(4, device=x.device).view(2, 2)
    for _ in range(2):
        got = case.moe.dispatch(x, ids, ids.float())
        for view in got.tokens, got.weights:
            view.requires_grad_().sum().backward()
            assert (view.grad == 1).all()
        out = case.moe.combine_buffer(like=x)
        assert out.grad_fn is None
        out[:] = scale


@pytest.mark.parametrize("options", LAYOUTS[:2], ids=str)
def test_in_a_cuda_graph(comm, options):
    if comm.device == "cpu":
        pytest.skip("needs a GPU")
    case = Case(comm, options)
    x = case.normal(sum(TOKENS), HIDDEN)[case.own].clone().requires_grad_()
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        case.step(case.model, x)
    case.model.zero_grad()
    x.grad = None
    with torch.cuda.graph(graph, stream=stream):
        y = case.step(case.model, x)
    for _ in range(3):
        everyone = case.normal(sum(TOKENS), HIDDEN)
        x.detach().copy_(everyone[case.own])
        graph.replay()
        case.check(everyone, x, y)
