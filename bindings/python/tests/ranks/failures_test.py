"""Failures, and what outlives what."""

import gc
import pickle
import threading
import weakref

import numpy as np
import pytest
import torch

import mori

SIZES = {"num_experts": 3, "top_k": 1, "hidden": 8, "max_tokens": 2, "dtype": "float32"}


def test_a_late_rank_is_named_and_all_can_go_on(world, comm, lib):
    comm.set_timeout(0.3)
    if comm.rank != 1:
        with pytest.raises(mori.TimeoutError, match="rank 1") as caught:
            comm.all_reduce(lib.array([1.0]))
            comm.synchronize()
        error = pickle.loads(pickle.dumps(caught.value))
        assert isinstance(error, TimeoutError) and isinstance(error, mori.Error) and error.rank == 1
    comm.set_timeout(60)
    world.host_barrier()
    again, old_ranks = comm.shrink()
    with again:
        assert old_ranks == [0, 1, 2]
        assert lib.host(again.all_reduce(lib.array([1.0]))).tolist() == [3]


def test_a_rank_that_leaves_by_an_exception_is_lost(comm, lib):
    if comm.rank == 2:
        with pytest.raises(KeyError), comm:
            raise KeyError
        return
    with pytest.raises(mori.PeerLostError) as caught:
        comm.all_reduce(lib.array([1.0]))
        comm.synchronize()
    assert caught.value.rank == 2


def test_a_blocked_call_lets_another_thread_abort(world, comm):
    if comm.rank == 0:
        threading.Timer(0.2, comm.abort).start()
        with pytest.raises(mori.AbortedError):
            comm.host_barrier()
    world.host_barrier()
    with pytest.raises(mori.AbortedError, match="rank 0"):
        for _ in range(2):  # rank 0 has joined the first call, which may therefore pass
            comm.host_barrier()


def test_an_overflow_is_raised_at_the_latest_on_closing(comm, lib):
    moe = mori.MoE(comm, max_received=2, **SIZES)
    with pytest.raises(mori.ResourceExhaustedError, match="rank 0 needs 6 rows"), comm:
        got = moe.dispatch(lib.array(np.ones((2, 8)), "float32"), lib.array([[0], [0]]))
        moe.combine(got.tokens, got.route)


def test_views_outlive_their_owners(world, lib):
    with world.split(0) as comm:
        with mori.MoE(comm, **SIZES) as moe:
            x, ids = lib.array(np.full((1, 8), comm.rank + 1), "float32"), lib.array([[comm.rank]])
            tokens = moe.dispatch(x, ids).tokens[0]
        with pytest.raises(mori.FailedPreconditionError, match="plan is closed"):
            moe.dispatch(x, ids)
        memory = comm.allocate(1 << 20)
        view = lib.view(memory, "int32")
        view += 7
        memory.free()
    with pytest.raises(mori.FailedPreconditionError, match="closed"):
        comm.barrier()
    del comm, moe, memory
    gc.collect()
    with world.split(0) as other:
        other.allocate(1 << 20)
    assert lib.host(tokens).tolist() == [world.rank + 1] * 8
    assert (lib.host(view) == 7).all()


@pytest.mark.parametrize("where", ["made", "dropped"])
def test_memory_outlasts_the_kernels_on_a_dropped_view(comm, where):
    if comm.device == "cpu":
        pytest.skip("needs a GPU")
    stream, other = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(stream if where == "made" else other), comm.allocate(1 << 20) as memory:
        view, address = memory.torch("int32"), memory.torch().data_ptr()
    with torch.cuda.stream(stream):
        view.fill_(1).sum()  # loading kernels would wait for the stream
        torch.cuda._sleep(1_000_000_000)
        total = view.fill_(2).sum()
    with torch.cuda.stream(stream if where == "dropped" else other):
        del view

    def lingers():
        return address in [memory.address for *_, memory in mori._deferred_free._dropped]

    assert lingers()
    with torch.cuda.stream(stream):
        comm.synchronize()
    assert total.item() == 2 << 18 and not lingers()


def test_memory_is_kept_from_the_last_view_until_its_stream_is_idle(comm, monkeypatch):
    memory, tensor = np.zeros(1), torch.zeros(4, device=comm.torch_device)
    kept, view = weakref.ref(memory), tensor.detach()[1:]
    mori._deferred_free.watch(tensor, memory)
    del memory, tensor
    comm.synchronize()
    assert kept() is not None
    with monkeypatch.context() as busy:
        busy.setattr(mori._deferred_free, "_is_idle", lambda *_: False)
        del view
        comm.synchronize()
        assert kept() is not None
    comm.synchronize()
    assert kept() is None


def test_a_registered_array_stays_until_it_is_freed(comm, lib):
    arrays = [lib.array(np.zeros(8)) for _ in range(2)]
    freed, dropped = (weakref.ref(array) for array in arrays)
    comm.register(arrays[1]).close()
    memory = comm.register(arrays[0])
    del arrays
    assert freed() is not None
    memory.free()
    assert freed() is None and dropped() is not None


def test_a_plan_keeps_its_communicator(world, lib):
    moe = mori.MoE(world.split(0), **SIZES)
    gc.collect()
    got = moe.dispatch(lib.array(np.ones((1, 8)), "float32"), lib.array([[1]]))
    assert lib.host(moe.combine(got.tokens, got.route)).tolist() == [[1] * 8]
    comm = weakref.ref(moe.comm)
    del moe
    assert comm() is None
