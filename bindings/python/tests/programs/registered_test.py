"""A registered array's memory stays where peers write, and is ordinary again afterwards."""

import copy
import mmap
import multiprocessing
import pickle
import weakref

import numpy as np
import pytest
import torch

import mori
import mori.io
from mori import queues

BYTES = 4096
MOVED = "has been given other memory"
REPLACEMENTS = {
    "data": lambda tensor: setattr(tensor, "data", tensor.clone()),
    "set_": lambda tensor: tensor.set_(),
}


@pytest.fixture
def agents():
    with mori.Agent("source") as source, mori.Agent("target") as target:
        yield source, target


@pytest.fixture(params=["agent", "queues", "io"])
def register(request, agents, device):
    """Gives a function that registers a tensor, and returns one that deregisters it."""
    if request.param == "agent":
        return lambda tensor: agents[1].register(tensor).deregister
    if request.param == "queues":
        context = queues.Context(device, nic=False)
        return lambda tensor: context.register(tensor).close
    engine = mori.io.IOEngine("engine", mori.io.IOEngineConfig("127.0.0.1", 0))

    def with_engine(tensor):
        desc = engine.register_torch_tensor(tensor)
        return lambda: engine.deregister_memory(desc)

    return with_engine


def zeros(place):
    """Makes the tensor by a copy to the device, which unlike a fill has ended when it returns."""
    return torch.zeros(BYTES, dtype=torch.uint8).to(place)


def write_sevens(source, descriptor, **keywords):
    sevens = source.register(np.full(BYTES, 7, np.uint8))
    source.write(sevens, source.attach(descriptor), 0, 0, BYTES, **keywords).wait(timeout=60)


def test_a_tensor_cannot_be_resized_until_its_last_registration_ends(register, place):
    whole = zeros(place)
    address = whole.data_ptr()
    first, last = register(whole[:8]), register(whole)
    first()
    for change in [
        lambda: whole.untyped_storage().resize_(0),
        lambda: whole[8:].resize_(2 * BYTES),
        lambda: whole.resize_(2 * BYTES),
    ]:
        with pytest.raises(RuntimeError, match="not resizable"):
            change()
    last()
    assert (whole.data_ptr(), whole.shape) == (address, (BYTES,))
    assert whole.resize_(2 * BYTES).untyped_storage().nbytes() == 2 * BYTES


def test_nor_can_it_move_to_shared_memory(agents):
    tensor = zeros("cpu")
    with agents[1].register(tensor) as region:
        for share in tensor.share_memory_, tensor[8:].untyped_storage()._share_filename_cpu_:
            with pytest.raises(mori.FailedPreconditionError, match="share before registering"):
                share()
        write_sevens(agents[0], region.descriptor())
        for each in tensor, copy.deepcopy(tensor), pickle.loads(pickle.dumps(tensor)):
            assert (each == 7).all()
    assert tensor.share_memory_().is_shared()
    with agents[1].register(tensor.zero_()) as region:
        write_sevens(agents[0], region.descriptor())
        assert (tensor.share_memory_() == 7).all()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_can_share_its_copy(agents):
    tensor = zeros("cpu")
    with agents[1].register(tensor):
        child = multiprocessing.get_context("fork").Process(target=tensor.share_memory_)
        child.start()
        child.join(60)
    assert child.exitcode == 0


def test_a_storage_that_was_not_resizable_stays_so(agents):
    tensor = torch.from_numpy(np.zeros(8, np.uint8))
    agents[1].register(tensor).deregister()
    assert not tensor.untyped_storage().resizable()


@pytest.mark.parametrize("how", REPLACEMENTS)
def test_memory_that_a_tensor_has_left_is_kept_until_deregistration(register, place, how):
    tensor = zeros(place)
    storage, deregister = weakref.ref(tensor.untyped_storage()), register(tensor)
    REPLACEMENTS[how](tensor)
    assert storage() is not None
    deregister()
    assert storage() is None


@pytest.mark.parametrize("how", REPLACEMENTS)
def test_the_next_use_of_such_a_registration_fails(agents, device, place, how):
    source, target = agents
    tensor = zeros(place)
    region, queued = target.register(tensor), queues.Context(device, nic=False).register(tensor)
    descriptor, peer_region = region.descriptor(), source.allocate(BYTES)
    pieces = mori.Pieces(region, target.attach(peer_region.descriptor()), 0, 0, BYTES)
    batch = target.prepare("read", [pieces])
    REPLACEMENTS[how](tensor)
    others = [zeros(place) for _ in range(4)]
    write_sevens(source, descriptor, notify="done")
    assert not any(other.any() for other in others)
    for use in batch.post, region.descriptor, queued._handle.addresses:
        with pytest.raises(mori.FailedPreconditionError, match=MOVED):
            use()
    with pytest.raises(mori.FailedPreconditionError, match=MOVED):
        target.notifications(timeout=60)
    region.deregister()
    assert target.notifications() == [mori.Notification("source", b"done")]


def test_a_read_into_a_tensor_that_autograd_has_saved(agents, place):
    source, target = agents
    parameter, peer_region = torch.nn.Parameter(torch.ones(4).to(place)), source.allocate(16)
    region, remote = target.register(parameter), target.attach(peer_region.descriptor())
    loss = parameter.square().sum()
    target.write(region, remote, 0, 0, 16).wait(timeout=60)
    loss.backward(retain_graph=True)
    target.read(region, remote, 0, 0, 16).wait(timeout=60)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_offsets_whose_bytes_are_not_their_values(agents):
    source, target = agents
    local, peer_region = source.allocate(8), target.allocate(8)
    freed = torch.zeros(4, dtype=torch.int64)[2:]
    freed.untyped_storage().resize_(0)
    for offsets in freed, np.ma.array([0, 4], mask=[False, True]):
        with pytest.raises(mori.InvalidArgumentError, match="^local_offsets (needs|has masked)"):
            source.write(local, source.attach(peer_region.descriptor()), offsets, [0, 4], 4)


def test_a_numpy_array_cannot_be_resized_even_without_its_check(agents):
    owner = np.zeros(BYTES, np.uint8)
    for array in owner, owner[8:], np.frombuffer(memoryview(owner), np.uint8):
        with agents[1].register(array), pytest.raises(ValueError, match="cannot resize"):
            owner.resize(2 * BYTES, refcheck=False)
    del array
    owner.resize(2 * BYTES, refcheck=False)
    assert owner.size == 2 * BYTES


@pytest.mark.parametrize(
    ("make", "release"), [(bytearray, "clear"), (lambda size: mmap.mmap(-1, size), "close")]
)
def test_nor_can_the_buffer_under_it_be_released(agents, make, release):
    owner = make(BYTES)
    with agents[1].register(np.ndarray(BYTES, np.uint8, owner)), pytest.raises(BufferError):
        getattr(owner, release)()
    getattr(owner, release)()


def test_nor_can_the_tensor_under_it_be_shared(agents):
    owner = zeros("cpu")
    with agents[1].register(owner.numpy()[8:]), pytest.raises(mori.FailedPreconditionError):
        owner.share_memory_()


@pytest.mark.parametrize("then", ["descriptor", "deregister"])
@pytest.mark.parametrize("part", [False, True])
def test_the_shape_that_a_refused_resize_leaves_is_put_back(agents, place, part, then):
    whole = zeros(place)
    region = agents[1].register(whole[8:] if part else whole)
    with pytest.raises(RuntimeError, match="not resizable"):
        whole.resize_(1 << 24)
    getattr(region, then)()
    shape = whole.shape  # A failure must not print the tensor.
    assert shape == (BYTES,)


@pytest.mark.parametrize("how", REPLACEMENTS)
def test_a_view_whose_base_has_left_the_memory(agents, place, how):
    whole = zeros(place)
    region = agents[1].register(whole[8:])
    REPLACEMENTS[how](whole)
    with pytest.raises(mori.FailedPreconditionError, match=f"the base of .* {MOVED}"):
        region.descriptor()


@pytest.mark.parametrize("replaced", [False, True])
def test_a_read_into_an_inference_tensor(agents, place, replaced):
    source, target = agents
    with torch.inference_mode():
        tensor = zeros(place)
    if replaced:
        tensor.data = zeros(place)
    sevens = source.register(np.full(BYTES, 7, np.uint8))
    target.read(target.register(tensor), target.attach(sevens.descriptor()), 0, 0, BYTES).wait(60)
    assert (tensor == 7).all()


@pytest.mark.parametrize("kind", ["allocated", "numpy"])
def test_a_read_into_other_memory_that_autograd_has_saved(agents, device, kind):
    source, target = agents
    if kind == "allocated":
        region = target.allocate(16, device=device)
        saved = region.torch("float32")
    else:
        saved = torch.ones(4)
        region = target.register(saved.numpy())
    peer_region = source.allocate(16)
    remote = target.attach(peer_region.descriptor())
    loss = (torch.ones_like(saved, requires_grad=True) * saved).sum()
    target.write(region, remote, 0, 0, 16).wait(timeout=60)
    loss.backward(retain_graph=True)
    target.read(region, remote, 0, 0, 16).wait(timeout=60)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_notifications_that_are_withheld_stay_in_the_inbox(agents, place):
    source, target = agents
    tensor = zeros(place)
    named = rf"shape \({BYTES},\), torch.uint8, at {tensor.data_ptr():#x}"
    region, messages = target.register(tensor), [b"0", b"1", b"2"]
    source.connect(target.address)
    tensor.set_()
    for message in messages:
        source.notify("target", message)
        with pytest.raises(mori.FailedPreconditionError, match=named):
            target.notifications()
    assert len(target._withheld) == 1
    region.deregister()
    assert [told.message for told in target.notifications()] == messages


def test_a_tensor_that_no_peer_writes_withholds_no_notification(agents, place):
    source, target = agents
    tensor = zeros(place)
    with target.register(tensor, writable=False):
        tensor.set_()
        source.notify(source.connect(target.address), "done")
        assert target.notifications() == [mori.Notification("source", b"done")]


def test_closing_an_agent_makes_its_arrays_ordinary_again(place):
    tensor, array = zeros(place), np.zeros(8, np.uint8)
    with mori.Agent("closed") as agent:
        regions = agent.register(tensor), agent.register(array)
    tensor.resize_(2 * BYTES)
    array.resize(16, refcheck=False)
    for region in regions:
        region.close()
