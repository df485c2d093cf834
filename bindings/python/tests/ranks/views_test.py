"""What a caller does to a view of mori's memory, or to an array in use, spoils no later call."""

import warnings

import numpy as np
import pytest
import torch

import mori

SIZES = {"num_experts": 3, "top_k": 1, "hidden": 3, "max_tokens": 1, "dtype": "float32"}


def assign(name, value):
    def change(view):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)
            setattr(view, name, value(view))

    return change


CHANGES = {
    torch.Tensor: [
        lambda view: view.unsqueeze_(-1),
        lambda view: view.transpose_(0, -1),
        lambda view: view.resize_(0),
        lambda view: view.set_(),
        assign("data", torch.zeros_like),
        assign("data", lambda view: view.view(torch.uint32)),
    ],
    np.ndarray: [
        assign("shape", lambda view: (*view.shape, 1)),
        assign("dtype", lambda view: np.uint32),
        lambda view: view.setflags(write=False),
    ],
}


def everyone_to_everyone(comm, lib):
    """A plan with square views, and arrays that send one token to each rank."""
    moe = mori.MoE(comm, **SIZES | {"top_k": 3}, split=True, slots=2)
    return moe, lib.array([[comm.rank, 5, 7]], "float32"), lib.array([[0, 1, 2]])


@pytest.mark.parametrize("field", ["tokens", "count", "expert_ids", "weights", "source_ranks"])
@pytest.mark.parametrize("split", [False, True])
def test_a_view_that_was_changed_in_place_is_not_given_again(comm, lib, field, split):
    moe, x, ids = everyone_to_everyone(comm, lib)
    view = getattr(moe.dispatch(x, ids), field)
    expected = lib.host(view)
    for change in CHANGES[lib.kind]:
        if split:
            moe.dispatch_send(x, ids)
        change(view)
        view = getattr(moe.dispatch_receive() if split else moe.dispatch(x, ids), field)
        np.testing.assert_array_equal(lib.host(view), expected, strict=True)
        assert lib.kind is torch.Tensor or view.flags.writeable


def test_nor_is_such_a_combine_buffer(comm, lib):
    moe, x, ids = everyone_to_everyone(comm, lib)
    for change in CHANGES[lib.kind]:
        change(moe.combine_buffer(like=x))
        got, buffer = moe.dispatch(x, ids), moe.combine_buffer(like=x)
        buffer[:] = got.tokens
        assert lib.host(moe.combine(buffer, got.route)).tolist() == [[3 * comm.rank, 15, 21]]


def test_a_view_stays_in_moris_memory(comm, tensors):
    moe, x, ids = everyone_to_everyone(comm, tensors)
    for view in moe.dispatch(x, ids).tokens, moe.combine_buffer(x), comm.allocate(8).torch():
        address = view.data_ptr()
        with pytest.raises(RuntimeError, match="not resizable"):
            view.untyped_storage().resize_(0)
        if view.is_cpu:
            with pytest.raises(mori.FailedPreconditionError, match=r"share a clone\(\)"):
                view.share_memory_()
            assert view.clone().share_memory_().is_shared()
        assert view.data_ptr() == address


def test_rows_that_a_later_dispatch_has_overwritten(comm, lib):
    moe, x, ids = everyone_to_everyone(comm, lib)
    first, kept = moe.dispatch(x, ids), moe.dispatch(x, ids, copy=True)
    second, beside = moe.dispatch(2 * x, ids), moe.dispatch(4 * x, ids, slot=1)
    for rows, route in [
        (first.tokens, first.route),
        (first.tokens[:3], kept.route),
        (beside.tokens, second.route),
    ]:
        for call in moe.combine, moe.combine_send:
            with pytest.raises(mori.InvalidArgumentError, match="was not this route's"):
                call(rows, route)
    for got, factor in (kept, 3), (second, 6), (beside, 12):
        slot = int(got is beside)
        assert lib.host(moe.combine(got.tokens, got.route, slot=slot))[0, 1] == 5 * factor
    assert lib.host(moe.combine(moe.replay(x, first.route).tokens, first.route))[0, 1] == 15


def test_an_output_that_is_replaced_before_its_receive(comm, tensors):
    moe, x, ids = everyone_to_everyone(comm, tensors)
    got, out = moe.dispatch(x, ids), torch.zeros_like(x)
    moe.combine_send(got.tokens, got.route, out=out)
    first, out.data = out.data, torch.zeros_like(x)
    with pytest.raises(mori.FailedPreconditionError, match="other memory since combine_send"):
        moe.combine_receive()
    out.data = first
    assert moe.combine_receive().tolist() == (3 * x).tolist()


def test_a_symmetric_tensor_stays_in_place_until_it_is_freed(comm, tensors):
    shmem, tensor = mori.Shmem(comm), tensors.array([0] * 4).clone()
    first = tensor.data
    with comm.register(tensor) as memory:
        with pytest.raises(RuntimeError, match="not resizable"):
            tensor.untyped_storage().resize_(0)
        tensor.data = tensor.clone()
        with pytest.raises(mori.FailedPreconditionError, match="has been given other memory"):
            shmem.put_value(memory, 1, 0)
    assert first.resize_(100).untyped_storage().nbytes() == 800
