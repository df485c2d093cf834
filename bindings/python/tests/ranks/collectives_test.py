import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import mori


def inputs(comm, shape, dtype="float32", seed=0):
    """Each rank's input, of small integers, so that every order of a sum gives the same result."""
    return np.random.default_rng(seed).integers(1, 6, (comm.size, *shape)).astype(dtype)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "int32", "int64"])
def test_all_reduce_in_place(comm, lib, dtype):
    each = inputs(comm, (5, 7))
    for op, reduce in {"sum": np.sum, " Prod ": np.prod, "MIN": np.min, "max": np.max}.items():
        x = lib.array(each[comm.rank], dtype)
        assert comm.all_reduce(x, op=op) is x
        assert_array_equal(lib.host(x).astype("float32"), reduce(each, axis=0))


@pytest.mark.parametrize("shape", [(), (0, 3), (100_003,)])
def test_all_reduce_into_another_array(comm, lib, shape):
    each = inputs(comm, shape) * 3
    x = lib.array(each[comm.rank])
    for algorithm in "auto", "one-shot", "two_shot", "ring", "recursive-doubling":
        out = lib.array(np.zeros(shape), "float32")
        assert comm.all_reduce(x, "avg", out=out, algorithm=algorithm) is out
        assert_array_equal(lib.host(out), each.mean(axis=0))
    assert_array_equal(lib.host(x), each[comm.rank])


def test_an_op_of_pytorch(comm, tensors):
    x = tensors.array([comm.rank + 2.0])
    assert comm.all_reduce(x, torch.distributed.ReduceOp.PRODUCT).item() == 24


def test_reduce_scatter(comm, lib):
    each = inputs(comm, (6, 5))
    part = comm.reduce_scatter(lib.array(each[comm.rank]))
    assert_array_equal(lib.host(part), each.sum(axis=0)[2 * comm.rank : 2 * comm.rank + 2])


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "bfloat16", "bool", "int16", "complex64"])
def test_any_dtype_is_moved(comm, lib, dtype):
    each = inputs(comm, (6, 5)) - 1
    mine = lib.array(each[comm.rank], dtype)

    def expect(got, values):
        assert lib.host(got).shape == values.shape
        assert lib.host(got).tobytes() == lib.host(lib.array(values, dtype)).tobytes()

    expect(comm.all_gather(mine), each.reshape(18, 5))
    expect(comm.all_gather(mine, out=lib.array(each * 0, dtype)), each)
    expect(comm.all_to_all(mine), each[:, 2 * comm.rank : 2 * comm.rank + 2].reshape(6, 5))
    received = [comm.rank + 1] * 3
    start = sum(range(comm.rank + 1))
    expect(
        comm.all_to_all_v(mine, np.array([1, 2, 3]), received),
        each[:, start : start + comm.rank + 1].reshape(-1, 5),
    )
    expect(comm.broadcast(mine, root=np.int64(2)), each[2])


def test_all_to_all_v_with_offsets(comm, lib):
    x = lib.array([10 * comm.rank + i for i in range(4)], "int32")
    out = lib.array([-1] * 5, "int32")
    comm.all_to_all_v(
        x, [1] * 3, [1] * 3, out=out, send_offsets=[3, 2, 1], receive_offsets=[4, 2, 0]
    )
    assert lib.host(out).tolist() == [23 - comm.rank, -1, 13 - comm.rank, -1, 3 - comm.rank]


def test_a_sequence_of_its_own(comm, lib):
    each = inputs(comm, (300_000,))
    with mori.Collectives(comm, blocks=1, workspace_bytes=1 << 20) as other:
        assert other.blocks == 1 and 0 < other.workspace_bytes <= 1 << 20
        assert (other.algorithm_for(8), other.algorithm_for(1 << 30)) == ("one-shot", "two-shot")
        other.barrier()
        assert_array_equal(lib.host(other.all_reduce(lib.array(each[comm.rank]))), each.sum(axis=0))


def test_split(comm, lib):
    part = comm.split(None if comm.rank == 1 else 7, key=-comm.rank)
    if comm.rank == 1:
        assert part is None
        return
    with part:
        assert lib.host(part.all_gather(lib.array(comm.rank))).tolist() == [2, 0]


def test_another_library_is_read_through_dlpack(comm):
    if comm.device != "cpu":
        pytest.skip("only on the CPU")

    class Other:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    x = np.full(2, comm.rank, np.float32)
    assert comm.all_gather(Other(x)).tolist() == [0, 0, 1, 1, 2, 2]
    comm.all_reduce(Other(x))
    assert x.tolist() == [3, 3]


def test_a_tensor_without_the_exchange_table(comm, tensors):
    class Older(torch.Tensor):
        __dlpack_c_exchange_api__ = None

    x = tensors.array([1, 2], "bfloat16")
    comm.all_reduce(x.as_subclass(Older))
    assert x.tolist() == [3, 6]


def test_work_goes_on_the_current_stream(comm, tensors):
    if comm.device == "cpu":
        pytest.skip("needs a GPU")
    x = tensors.array(np.zeros(1000), "float32")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        x += 1
        comm.all_reduce(x)
        assert x.tolist() == [3] * 1000


def test_a_call_on_another_stream_follows_the_last(comm):
    if comm.device == "cpu":
        pytest.skip("needs a GPU")
    first, second = (torch.full([8], value, device=comm.torch_device) for value in (1.0, 10.0))
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(streams[0]):
        if comm.rank == 0:
            torch.cuda._sleep(200_000_000)
        comm.all_reduce(first)
    with torch.cuda.stream(streams[1]):
        comm.all_reduce(second)
        comm.synchronize()
    assert (first[0].item(), second[0].item()) == (comm.size, 10 * comm.size)
