"""An array gives its true values, or an error that says what to do."""

import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate

import mori

SIZES = {"num_experts": 3, "top_k": 1, "hidden": 4, "max_tokens": 4, "dtype": "float32"}


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)

    @classmethod
    def __torch_dispatch__(cls, function, types, arguments=(), keywords=None):
        raise NotImplementedError


class Weight(torch.nn.Parameter):
    @classmethod
    def __torch_function__(cls, function, types, arguments=(), keywords=None):
        return super().__torch_function__(function, types, arguments, keywords or {})


def with_storage_of(nbytes, first=0):
    def make(x):
        view = x.clone()[first:]
        view.untyped_storage().resize_(nbytes)
        return view

    return make


def quietly(make):
    def call(x):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return make(x)

    return call


UNREADABLE = {
    "freed": (with_storage_of(0), "needs 64 bytes of its storage, which has 0"),
    "freed slice": (with_storage_of(0, 2), "needs 64 bytes of its storage, which has 0"),
    "shrunk": (with_storage_of(60), "needs 64 bytes of its storage, which has 60"),
    "shrunk slice": (with_storage_of(32, 2), "needs 64 bytes of its storage, which has 32"),
    "negated": (torch._neg_view, r"resolve_neg\(\)"),
    "conjugate": (lambda x: x.view(torch.complex64).conj(), r"resolve_conj\(\)"),
    "zeros": (lambda x: torch._efficientzerotensor(x.shape, device=x.device), r"clone\(\)"),
    "fake": (lambda x: FakeTensorMode().from_tensor(x), "is a fake tensor"),
    "functional": (torch._to_functional_tensor, "functionalize"),
    "wrapper": (Wrapper, "is a Wrapper, whose __torch_dispatch__"),
    "sparse": (torch.Tensor.to_sparse, r"to_dense\(\)"),
    "compressed": (quietly(torch.Tensor.to_sparse_csr), r"to_dense\(\)"),
    "nested": (quietly(lambda x: torch.nested.nested_tensor([x[:1], x[1:]])), "is nested"),
    "jagged": (lambda x: torch.nested.nested_tensor([x[:1], x], layout=torch.jagged), "is nested"),
    "quantized": (
        quietly(lambda x: torch.quantize_per_tensor(x, 1.0, 0, torch.qint8)),
        r"dequantize\(\)",
    ),
}


@pytest.fixture
def x(tensors):
    return tensors.array(np.arange(16).reshape(4, 4), "float32")


@pytest.fixture
def refused_everywhere(comm, tensors):
    """Gives a check that every kind of call refuses a tensor, and then still works."""
    moe, shmem, memory = mori.MoE(comm, **SIZES), mori.Shmem(comm), comm.allocate(64)
    good, ids = tensors.array(np.ones((4, 4)), "float32"), tensors.array([[0], [1], [2], [0]])
    route = moe.dispatch(good, ids).route

    def check(bad, message):
        for name, call in [
            ("x", lambda: comm.all_reduce(bad)),
            ("out", lambda: comm.all_reduce(good, out=bad)),
            ("x", lambda: comm.all_gather(bad)),
            ("x", lambda: comm.broadcast(bad)),
            ("array", lambda: comm.register(bad)),
            ("tokens", lambda: moe.dispatch(bad, ids)),
            ("weights", lambda: moe.dispatch(good, ids, bad)),
            ("rows", lambda: moe.combine(bad, route)),
            ("x", lambda: shmem.put(memory, bad, 0)),
            ("out", lambda: shmem.get(bad, memory, 0)),
            ("send_counts", lambda: comm.all_to_all_v(good, bad, [1] * 3)),
            ("experts", lambda: moe.placement(bad)),
            ("root", lambda: comm.broadcast(good, bad)),
        ]:
            with pytest.raises(mori.InvalidArgumentError, match=f"^{name} .*{message}"):
                call()

    yield check
    assert comm.all_reduce(good).tolist() == [[3] * 4] * 4


@pytest.mark.parametrize("kind", UNREADABLE)
def test_a_tensor_whose_bytes_are_not_its_values(refused_everywhere, x, kind):
    make, message = UNREADABLE[kind]
    refused_everywhere(make(x), message)


def test_tensors_that_are_on_no_device_or_only_on_the_host(comm, x):
    with pytest.raises(mori.InvalidArgumentError, match="^x is on the meta device"):
        comm.all_reduce(x.to("meta"))
    if torch.backends.mkldnn.is_available():
        with pytest.raises(mori.InvalidArgumentError, match=r"^x .*to_dense\(\)"):
            comm.all_reduce(x.cpu().to_mkldnn())


@pytest.mark.parametrize("transform", [torch.vmap, torch.func.grad, torch.func.functionalize])
def test_inside_a_transform(comm, x, transform):
    with pytest.raises(mori.InvalidArgumentError, match="^x is wrapped by a transform"):
        transform(lambda inner: comm.all_reduce(inner).sum())(x)


@pytest.fixture
def group_of_one(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.group.WORLD
    dist.destroy_process_group()


def test_a_dtensor(refused_everywhere, group_of_one, x):
    mesh = DeviceMesh.from_group(group_of_one, x.device.type)
    whole = DTensor.from_local(x, mesh, [Replicate()], run_check=False)
    refused_everywhere(whole, r"is a DTensor; pass to_local\(\)")
    refused_everywhere(whole[2:], "is a DTensor")


def test_a_pending_result_is_waited_for(comm, x):
    pending = AsyncCollectiveTensor(x.clone())[2:]
    assert not pending.completed
    assert comm.all_gather(pending).tolist() == x[2:].tolist() * 3
    assert pending.completed
    assert comm.all_reduce(AsyncCollectiveTensor(x.clone())[1:]).tolist() == (3 * x[1:]).tolist()
    ids = AsyncCollectiveTensor(torch.full((2, 1), comm.rank, device=x.device))
    got = mori.MoE(comm, **SIZES).dispatch(AsyncCollectiveTensor(x)[2:], ids)
    assert got.tokens[:2].tolist() == x[2:].tolist()


@pytest.mark.parametrize("kind", [torch.nn.Parameter, Weight])
def test_a_subclass_that_only_adds_behavior_is_plain(comm, x, kind):
    assert comm.all_reduce(kind(x.clone(), requires_grad=False)).tolist() == (3 * x).tolist()


def test_a_write_to_a_lazy_clone_leaves_its_source(comm, x):
    before = x.tolist()
    assert comm.all_reduce(x._lazy_clone()).tolist() == [[3 * n for n in row] for row in before]
    assert x.tolist() == before


def test_an_expanded_output(comm, x):
    with pytest.raises(mori.InvalidArgumentError, match="^out has strides"):
        comm.all_reduce(x, out=x[0].clone().expand(4, 4))


def test_numpy_arrays_that_are_more_than_their_bytes(comm):
    shmem, memory = mori.Shmem(comm), comm.allocate(24)
    masked = np.ma.array([1, 1, 1], mask=[False, True, False])
    for call, message in [
        (lambda: shmem.put(memory, masked, 0), "^x has masked elements"),
        (lambda: shmem.get(masked, memory, 0), "^out has masked elements"),
        (lambda: shmem.get(np.zeros(3, ">i8"), memory, 0), "^out has dtype >i8"),
        (lambda: mori.MoE(comm, **SIZES).placement([masked] * 3), "has masked elements"),
    ]:
        with pytest.raises(mori.InvalidArgumentError, match=message):
            call()
    shmem.put(memory, np.ma.array([4, 5, 6]), comm.rank)
    assert shmem.get(np.zeros(3, np.int64), memory, comm.rank).tolist() == [4, 5, 6]
