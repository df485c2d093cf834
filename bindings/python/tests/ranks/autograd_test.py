"""The plain calls drop no gradient, and autograd learns what they overwrite."""

import pytest
import torch
from torch.autograd import forward_ad

import mori

SIZES = {"num_experts": 3, "top_k": 1, "hidden": 4, "max_tokens": 3, "dtype": "float32"}


class Calls:
    def __init__(self, comm):
        self.comm, self.device = comm, comm.torch_device
        self.moe = mori.MoE(comm, **SIZES, layout="expert", split=True, slots=2, scale_bytes=4)
        self.shmem, self.memory = mori.Shmem(comm), comm.allocate(48)
        self.x, self.ids = self.ones(3, 4), torch.arange(3, device=self.device).view(3, 1)

    def ones(self, *shape):
        return torch.ones(shape, device=self.device)

    def dispatch(self, **keywords):
        return self.moe.dispatch(self.x, self.ids, **keywords)

    def route(self):
        return self.dispatch().route

    def split_combine(self, out):
        self.moe.combine_send(self.x, self.route(), out=out)
        self.moe.combine_receive()

    def loss_that_saves(self, tensor):
        return (self.ones(1).requires_grad_() * tensor).sum()


@pytest.fixture
def calls(comm):
    return Calls(comm)


def assert_overwritten(loss):
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


# Each call takes a tensor of shape (3, 4).
READERS = {
    "all_reduce": lambda c, t: c.comm.all_reduce(t),
    "reduce_scatter": lambda c, t: c.comm.reduce_scatter(t),
    "all_gather": lambda c, t: c.comm.all_gather(t),
    "all_to_all": lambda c, t: c.comm.all_to_all(t),
    "all_to_all_v": lambda c, t: c.comm.all_to_all_v(t, [1] * 3, [1] * 3),
    "put": lambda c, t: c.shmem.put(c.memory, t, c.comm.rank),
    "tokens": lambda c, t: c.moe.dispatch(t, c.ids),
    "weights": lambda c, t: c.moe.dispatch(c.x, c.ids, t[:, :1].contiguous()),
    "scales": lambda c, t: c.dispatch(scales=t[:, :1].contiguous()),
    "replay": lambda c, t: c.moe.replay(t, c.route()),
    "rows": lambda c, t: c.moe.combine(t, c.route()),
}
WRITERS = {
    "all_reduce": lambda c, t: c.comm.all_reduce(c.x, out=t),
    "reduce_scatter": lambda c, t: c.comm.reduce_scatter(c.ones(9, 4), out=t),
    "all_gather": lambda c, t: c.comm.all_gather(c.x[:1], out=t),
    "all_to_all": lambda c, t: c.comm.all_to_all(c.x, out=t),
    "all_to_all_v": lambda c, t: c.comm.all_to_all_v(c.x, [1] * 3, [1] * 3, out=t),
    "get": lambda c, t: c.shmem.get(t, c.memory, 0),
    "combine": lambda c, t: c.moe.combine(c.x, c.route(), out=t),
    "split combine": Calls.split_combine,
}


@pytest.mark.parametrize("name", READERS)
def test_an_input_that_requires_a_gradient(calls, name):
    leaf = calls.ones(3, 4).requires_grad_()
    for tensor in leaf, 2 * leaf:
        with pytest.raises(mori.InvalidArgumentError, match=r"requires a gradient.*detach\(\)"):
            READERS[name](calls, tensor)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            READERS[name](calls, leaf)
    with forward_ad.dual_level():
        with pytest.raises(mori.InvalidArgumentError, match="has a forward-mode tangent"):
            READERS[name](calls, forward_ad.make_dual(calls.ones(3, 4), calls.ones(3, 4)))
        READERS[name](calls, calls.ones(3, 4))


@pytest.mark.parametrize("name", WRITERS)
def test_an_output_that_autograd_follows_or_has_saved(calls, name):
    with pytest.raises(mori.InvalidArgumentError, match="^out requires a gradient"):
        WRITERS[name](calls, 2 * calls.ones(3, 4).requires_grad_())
    saved = calls.ones(6, 4)
    loss = calls.loss_that_saves(saved)
    WRITERS[name](calls, saved[3:])
    assert_overwritten(loss)


def test_reducing_a_saved_result_in_place(calls):
    result = calls.ones(3).requires_grad_().sigmoid()
    calls.comm.all_reduce(result.detach())
    assert_overwritten(result.sum())


def test_a_call_that_is_refused_overwrites_nothing(calls):
    saved = calls.ones(3, 4)
    loss = calls.loss_that_saves(saved)
    with pytest.raises(mori.InvalidArgumentError, match="^out has shape"):
        calls.comm.all_reduce(calls.ones(2), out=saved)
    loss.backward()


def test_broadcasting_parameters_and_reducing_their_gradients(calls, comm):
    parameter = torch.nn.Parameter(calls.ones(2) * (comm.rank + 1))
    earlier = parameter.square().sum()
    comm.broadcast(parameter, 1)
    if comm.rank == 1:
        assert torch.autograd.grad(earlier, parameter)[0].tolist() == [4, 4]
    else:
        assert_overwritten(earlier)
    parameter.square().sum().backward()
    assert comm.all_reduce(parameter.grad).tolist() == [12, 12]
    with pytest.raises(mori.InvalidArgumentError, match="^x requires a gradient"):
        comm.broadcast(2 * parameter)
    with comm.register(parameter) as memory:
        assert memory.nbytes == 8


def test_inference_tensors(calls, comm):
    with torch.inference_mode():
        tensor, renewed = calls.ones(2), calls.ones(2)
        comm.all_reduce(tensor)
    renewed.data = calls.ones(2)
    assert comm.all_reduce(tensor).tolist() == [9, 9]
    assert comm.all_reduce(renewed).tolist() == [3, 3]


NEXT_DISPATCHES = {
    "the same": Calls.dispatch,
    "a copy": lambda c: c.dispatch(copy=True),
    "another dtype": lambda c: c.moe.dispatch(c.x.half(), c.ids),
    "a replay": lambda c: c.moe.replay(c.x, c.first),
    "two halves": lambda c: (c.moe.dispatch_send(c.x, c.ids), c.moe.dispatch_receive()),
}


@pytest.mark.parametrize("name", NEXT_DISPATCHES)
def test_saved_views_are_overwritten_by_their_slots_next_dispatch(calls, name):
    with torch.inference_mode():
        got = calls.dispatch(scales=calls.ones(3, 1))
    calls.first = got.route
    views = [getattr(got, field) for field in got.__dataclass_fields__ if field != "route"]
    losses = [calls.loss_that_saves(view[:1]) for view in views]
    calls.dispatch(slot=1)
    calls.moe.combine(got.tokens, got.route)
    sum(losses).backward(retain_graph=True)
    NEXT_DISPATCHES[name](calls)
    for loss in losses:
        assert_overwritten(loss)


def test_a_view_saved_between_send_and_receive(calls):
    got = calls.dispatch()
    calls.moe.dispatch_send(calls.x, calls.ids)
    loss = calls.loss_that_saves(got.tokens)
    calls.moe.dispatch_receive()
    assert_overwritten(loss)


def test_a_write_to_the_weights_is_none_to_the_tokens(calls):
    got, scale = calls.dispatch(), calls.ones(1).requires_grad_()
    loss = (scale * got.tokens[:3]).sum()
    got.weights.mul_(2)
    assert torch.autograd.grad(loss, scale)[0].item() == 12


def test_the_combine_buffer_is_overwritten_by_rows_from_elsewhere(calls):
    route, buffer = calls.route(), calls.moe.combine_buffer(like=calls.x)
    loss = calls.loss_that_saves(buffer)
    calls.moe.combine(buffer, route)
    loss.backward(retain_graph=True)
    calls.moe.combine(calls.x, route)
    assert_overwritten(loss)


def test_inside_a_frameworks_own_function(calls):
    moe = calls.moe

    class Dispatch(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            got = moe.dispatch(x, calls.ids)
            ctx.route = calls.first = got.route
            return got.tokens

        @staticmethod
        def backward(ctx, rows):
            return moe.combine(rows.contiguous(), ctx.route)

    class Combine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows):
            ctx.route = calls.first
            return moe.combine(rows, ctx.route)

        @staticmethod
        def backward(ctx, sums):
            return moe.replay(sums.contiguous(), ctx.route, slot=1).tokens

    for _ in range(2):
        x = (3 * calls.x).requires_grad_()
        Combine.apply(Dispatch.apply(x).square()).sum().backward()
        assert x.grad.tolist() == [[6] * 4] * 3


# Each call writes to the start of this rank's part of the memory.
OWN_WRITES = {
    "all_reduce": lambda c, m: c.comm.all_reduce(c.x, out=m.torch("float32", (3, 4))),
    "fill_": lambda c, m: m.torch(rank=c.comm.rank).fill_(1),
    "put": lambda c, m: c.shmem.put(m, c.x, c.comm.rank),
    "put_signal": lambda c, m: c.shmem.put_signal(m, c.x[0], m.at(16), 1, c.comm.rank),
    "put_value": lambda c, m: c.shmem.put_value(m, 1, c.comm.rank),
    "atomic": lambda c, m: c.shmem.atomic("add", m, 1, c.comm.rank),
}


@pytest.mark.parametrize("write", OWN_WRITES)
def test_a_saved_view_of_symmetric_memory_that_this_rank_overwrites(calls, write):
    loss = calls.loss_that_saves(calls.memory.torch("float32"))
    OWN_WRITES[write](calls, calls.memory)
    assert_overwritten(loss)
    calls.comm.synchronize()


@pytest.mark.parametrize("write", OWN_WRITES)
def test_a_saved_registered_tensor_that_this_rank_overwrites(calls, write):
    tensor = calls.ones(3, 4)
    with calls.comm.register(tensor) as memory:
        loss = calls.loss_that_saves(tensor)
        OWN_WRITES[write](calls, memory)
        assert_overwritten(loss)


def test_a_put_to_another_rank_leaves_this_ranks_saved_views(calls):
    loss = calls.loss_that_saves(calls.memory.torch("float32", 4))
    calls.shmem.put(calls.memory.at(16), calls.x[0], (calls.comm.rank + 1) % 3)
    loss.backward()
    calls.shmem.barrier()
    calls.comm.synchronize()
