"""Ranks that disagree about a dtype are told, also where the library only moves its bytes."""

import numpy as np
import pytest
import torch

import mori

PAIRS = [
    ("float16", "bfloat16"),
    ("uint8", "int8"),
    ("int16", "uint16"),
    ("float8_e5m2fnuz", "float8_e8m0fnu"),
]
CALLS = {
    "all_gather": lambda comm, x: comm.all_gather(x),
    "broadcast": lambda comm, x: comm.broadcast(x),
    "all_to_all": lambda comm, x: comm.all_to_all(x),
    "all_to_all_v": lambda comm, x: comm.all_to_all_v(x, [1] * 3, [1] * 3),
}


def zeros(comm, dtype):
    row = torch.zeros((3, 8), dtype=torch.uint8, device=comm.torch_device)
    return row.view(getattr(torch, dtype))


@pytest.mark.parametrize("usual, odd", PAIRS)
@pytest.mark.parametrize("call", CALLS)
def test_collectives(world, comm, call, usual, odd):
    CALLS[call](comm, zeros(comm, odd))
    comm.synchronize()
    world.host_barrier()
    with pytest.raises(mori.InvalidArgumentError, match=odd):
        CALLS[call](comm, zeros(comm, odd if comm.rank == 2 else usual))
        comm.synchronize()


@pytest.mark.parametrize("usual, odd", [*PAIRS[1:], ("float32", "int32")])
@pytest.mark.parametrize("of", ["tokens", "replay", "scales"])
def test_dispatch(world, comm, of, usual, odd):
    moe = mori.MoE(
        comm, num_experts=3, top_k=1, hidden=8, max_tokens=3, dtype="uint8", scale_bytes=8
    )
    ids = torch.arange(3, device=comm.torch_device).view(3, 1)
    route = moe.dispatch(zeros(comm, odd), ids, scales=zeros(comm, odd)).route
    comm.synchronize()
    world.host_barrier()
    x = zeros(comm, odd if comm.rank == 2 else usual)
    with pytest.raises(mori.InvalidArgumentError, match="made different calls"):
        if of == "scales":
            moe.dispatch(zeros(comm, usual), ids, scales=x)
        else:
            moe.replay(x, route) if of == "replay" else moe.dispatch(x, ids)
        comm.synchronize()


def test_numpy_and_pytorch_agree_on_a_dtype(comm):
    if comm.device != "cpu":
        pytest.skip("needs the CPU")
    library = np if comm.rank == 1 else torch
    x = library.full((1,), comm.rank, dtype=library.int16)
    assert comm.all_gather(x).tolist() == [0, 1, 2]
