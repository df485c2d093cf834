"""Agents, in one process and in two."""

import os
import signal
import threading
import time
import weakref

import numpy as np
import pytest
import torch

import mori

PATIENCE = 60


@pytest.fixture
def gpu(device):
    if device == "cpu":
        pytest.skip("needs a GPU")


@pytest.fixture(params=["auto", "tcp"])
def agents(request):
    with mori.Agent("ours", link=request.param) as ours:
        with mori.Agent("theirs", listen="127.0.0.1:0", link=request.param) as theirs:
            yield ours, theirs


def descriptor_from(process):
    return bytes.fromhex(process.stdout.readline())


def test_a_write_notifies_and_a_read_returns(agents, device, place):
    ours, theirs = agents
    data = torch.arange(8, dtype=torch.int32, device=place)
    local, target = ours.register(data), theirs.allocate(32, device=device)
    remote = ours.attach(target.descriptor())
    assert (remote.peer, remote.nbytes, remote.writable) == ("theirs", 32, True)
    ours.write(local, remote, [4, 24], [28, 0], [4, 8], notify=b"").wait(timeout=PATIENCE)
    assert theirs.notifications(timeout=PATIENCE) == [mori.Notification("ours", b"")]
    assert target.torch("int32").tolist() == [6, 7, 0, 0, 0, 0, 0, 1]
    ours.read(local, remote, 0, 0, 8).wait()
    assert data.tolist() == [6, 7, 2, 3, 4, 5, 6, 7]


def test_a_batch_spans_regions_and_is_posted_again(agents, device, place):
    ours, theirs = agents
    layers = [torch.zeros(4, dtype=torch.uint8, device=place) for _ in range(3)]
    target = theirs.allocate(12, device=device)
    remote = ours.attach(target.descriptor())
    batch = ours.prepare(
        "write",
        [
            mori.Pieces(ours.register(layer), remote, [0, 2], [4 * i, 4 * i + 2], 2)
            for i, layer in enumerate(layers)
        ],
    )
    assert (batch.nbytes, batch.pieces) == (12, 3)
    for start in 1, 5:
        for i, layer in enumerate(layers):
            layer.fill_(start + i)
        transfers = [batch.post(), batch.post()]
        assert transfers[mori.wait_any(transfers, PATIENCE)].poll()
        mori.wait_all(transfers, PATIENCE)
        assert target.torch().tolist() == [start + i // 4 for i in range(12)]


def test_offsets_are_integers_of_any_type(agents):
    ours, theirs = agents
    local, target = ours.register(np.arange(4, dtype=np.uint8)), theirs.allocate(2)
    remote, view = ours.attach(target.descriptor()), target.numpy()
    for offsets in [
        range(1, 4, 2),
        [np.uint64(1), np.int8(3)],
        np.arange(4, dtype=np.uint64)[1::2],
        np.array([1, 3], ">i2"),
        torch.tensor([1, 3], dtype=torch.int32),
    ]:
        view[:] = 0
        ours.write(local, remote, offsets, (1, 0), np.int8(1)).wait(PATIENCE)
        assert view.tolist() == [3, 1]
    ours.write(local, remote, [], [], []).wait(PATIENCE)
    for wrong in 4, -1, 1.0, [0.5], [True], [2**63], [2**64], [[0]], [0, 1], "0", None:
        with pytest.raises(mori.InvalidArgumentError):
            ours.write(local, remote, wrong, 0, 1)
    with pytest.raises(mori.InvalidArgumentError, match="after is"):
        ours.write(local, remote, 0, 0, 1, after=7)


def test_a_region_keeps_its_array_and_a_view_its_memory(agents):
    ours, _ = agents
    array = np.zeros(8)
    region, alive = ours.register(array), weakref.ref(array)
    del array
    assert alive() is not None
    region.deregister()
    assert alive() is None
    view = ours.allocate(1 << 20).numpy("int32", (2, 2), offset=8)
    ours.close()
    assert view.tolist() == [[0, 0], [0, 0]]


def test_a_transfer_that_is_dropped_with_its_agent_finishes_and_then_lets_go(agents):
    _, theirs = agents
    array = np.full(16 << 20, 7, np.uint8)
    target, ours = theirs.allocate(array.nbytes), mori.Agent("brief")
    remote = ours.attach(target.descriptor())
    ours.write(ours.register(array), remote, 0, 0, array.nbytes, notify="done")
    alive = weakref.ref(array)
    del array, remote, ours
    assert theirs.notifications(PATIENCE) == [mori.Notification("brief", b"done")]
    assert (target.numpy() == 7).all()
    assert [lost.peer for lost in theirs.lost_peers(PATIENCE)] == ["brief"]
    end = time.monotonic() + PATIENCE
    while alive() is not None:
        assert time.monotonic() < end
        time.sleep(0.001)


@pytest.mark.parametrize(
    "ending",
    [
        "kept = write()",
        "write().wait(); os._exit(0)",
        "ours.write(local, remote, 0, 0, size).wait(); ours.notify('theirs', told); os._exit(0)",
    ],
    ids=["exit", "wait and _exit", "notify and _exit"],
)
def test_a_sender_that_ends_at_once_loses_nothing(agents, program, run, ending):
    _, theirs = agents
    target = theirs.allocate(16 << 20)
    source = f"""
    import os
    ours = mori.Agent("brief")
    remote = ours.attach({target.descriptor()!r})
    size, told = remote.nbytes, bytes(1 << 20)
    local = ours.allocate(size)
    local.numpy()[:] = 7
    write = lambda: ours.write(local, remote, 0, 0, size, notify=told)
    {ending}
    """
    run(program(source))
    assert theirs.notifications() == [mori.Notification("brief", bytes(1 << 20))]
    assert (target.numpy() == 7).all()


def test_pages_move_within_a_tensor(agents, place):
    ours, _ = agents
    pages = torch.arange(1 << 20, dtype=torch.int32, device=place)
    region = ours.register(pages)
    itself = ours.attach(region.descriptor())
    ours.write(region, itself, 0, 4096, region.nbytes - 4096).wait(PATIENCE)
    assert pages.tolist() == [*range(1024), *range((1 << 20) - 1024)]
    ours.read(region, itself, [0, 4], [4, 0], 4).wait(PATIENCE)
    assert pages[:3].tolist() == [1, 0, 2]


def test_running_out_of_descriptors_at_any_step_of_attaching_fails_only_that_call(serve):
    with mori.Agent("theirs") as theirs:
        target = theirs.allocate(1)
        source = f"""
        import contextlib, os, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))
        ours, taken = mori.Agent("ours"), []
        local = ours.allocate(1)
        with contextlib.suppress(OSError):
            while True:
                taken.append(os.dup(1))
        refusals = 0
        while True:
            try:
                remote = ours.attach({target.descriptor()!r})
                break
            except mori.ResourceExhaustedError as error:
                assert "ulimit -n" in str(error) and "this process" in str(error), error
                refusals += 1
                os.close(taken.pop())
        ours.write(local, remote, 0, 0, 1, notify="done").wait()
        print(refusals > 2, ours.lost_peers(), flush=True)
        input()
        """
        with serve(source) as peer:
            assert peer.stdout.readline() == "True []\n"
            assert (len(theirs.notifications()), theirs.lost_peers()) == (1, [])


def test_read_only_memory_and_a_revoked_peer(agents):
    ours, theirs = agents
    constant = np.frombuffer(b"abcd", np.uint8)
    with pytest.raises(mori.InvalidArgumentError, match="read-only"):
        theirs.register(constant)
    source, local = theirs.register(constant, writable=False), ours.allocate(4)
    remote = ours.attach(source.descriptor())
    with pytest.raises(mori.PermissionDeniedError):
        ours.write(local, remote, 0, 0, 4)
    theirs.revoke("ours")
    with pytest.raises(mori.Error):
        ours.read(local, remote, 0, 0, 4).wait(PATIENCE)
    ours.read(local, ours.attach(source.descriptor()), 1, 1, 3).wait(PATIENCE)
    assert local.numpy().tobytes() == b"\0bcd"


@pytest.mark.parametrize("name", [" Décode 0 ", "a\0b", b"\xff"])
def test_names_and_messages_stay_as_they_are(name):
    with mori.Agent("ours") as ours, mori.Agent(name, token="secret") as theirs:
        assert theirs.token == "secret"
        peer = ours.connect(theirs.address, token="secret")
        assert peer == theirs.name and name in (peer, peer.encode(errors="surrogateescape"))
        # The notification is sent while this thread waits.
        threading.Timer(0.05, ours.notify, [peer, b"\0\xff "]).start()
        assert theirs.notifications(PATIENCE) == [mori.Notification("ours", b"\0\xff ")]
        theirs.notify("ours", "é")
        assert ours.notifications(PATIENCE) == [mori.Notification(peer, "é".encode())]


def test_a_peer_that_stops_and_then_dies(serve):
    source = """
    agent = mori.Agent("theirs", link="tcp")
    region = agent.allocate(4)
    region.numpy()[:] = 7
    print(region.descriptor().hex(), flush=True)
    input()
    """
    with serve(source) as peer, mori.Agent("ours", link="tcp") as ours:
        local, remote = ours.allocate(4), ours.attach(descriptor_from(peer))
        assert ours.link(local, remote) == "tcp"
        peer.send_signal(signal.SIGSTOP)
        os.waitpid(peer.pid, os.WUNTRACED)
        late, cancelled = (ours.read(local, remote, at, at, 2) for at in (0, 2))
        for wait in late.wait, lambda timeout: mori.wait_any([late], timeout):
            with pytest.raises(mori.TimeoutError):
                wait(timeout=0.02)
        assert not late.poll()
        cancelled.cancel()
        with pytest.raises(mori.AbortedError, match="cancelled"):
            cancelled.wait(PATIENCE)
        peer.send_signal(signal.SIGCONT)
        late.wait(PATIENCE)
        assert local.numpy().tolist() == [7, 7, 0, 0]
        peer.kill()
        [lost] = ours.lost_peers(PATIENCE)
        assert lost.peer == "theirs" and isinstance(lost.reason, mori.PeerLostError)
        with pytest.raises(mori.PeerLostError, match="theirs"):
            ours.read(local, remote, 0, 0, 4).wait(PATIENCE)


def test_ctrl_c_ends_only_the_wait_and_open_agents_end_cleanly(program, run):
    source = """
    import signal
    import numpy as np
    ours, theirs = mori.Agent("ours"), mori.Agent("theirs")
    local, target = ours.register(np.ones(1 << 20)), theirs.allocate(8 << 20, device=DEVICE)
    remote = ours.attach(target.descriptor())
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        ours.notifications(timeout=1000)
    except KeyboardInterrupt:
        ours.write(local, remote, 0, 0, 8, notify="on").wait()
        print(theirs.notifications(timeout=60)[0].message)
    transfers = [ours.write(local, remote, 0, 0, 8 << 20) for _ in range(8)]
    """
    result = run(program(source))
    assert (result.stdout, result.stderr) == ("b'on'\n", "")


@pytest.mark.parametrize("after", ["current", "stream", "event"])
def test_a_transfer_starts_after_the_kernels_that_fill_it(gpu, agents, after):
    ours, theirs = agents
    data, got = torch.zeros(1 << 16, device="cuda"), np.zeros(1 << 16, np.float32)
    local, target = ours.register(data), theirs.register(got)
    remote = ours.attach(target.descriptor())
    batch = ours.prepare("write", [mori.Pieces(local, remote, 0, 0, got.nbytes)])
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        data.fill_(3)
        if after == "current":
            transfer = batch.post()
    if after != "current":
        transfer = batch.post(after=stream if after == "stream" else stream.record_event())
    transfer.wait(PATIENCE)
    assert (got == 3).all()


@pytest.mark.parametrize("expandable", [False, True])
def test_two_tensors_of_one_allocation_are_mapped(gpu, serve, expandable):
    # The second tensor spans several of the 20 MiB pieces that an expandable segment is made of.
    source = """
    import torch
    whole = torch.arange(12 << 20, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    agent = mori.Agent("theirs")
    first, second = agent.register(whole[3:1000]), agent.register(whole[1001:])
    print(first.descriptor().hex(), second.descriptor().hex(), sep="\\n", flush=True)
    input()
    first.deregister()
    print("deregistered", flush=True)
    input()
    """
    setting = f"expandable_segments:{expandable}"
    with serve(source, PYTORCH_CUDA_ALLOC_CONF=setting) as peer, mori.Agent("ours") as ours:
        first, second = (ours.attach(descriptor_from(peer)) for _ in range(2))

        def check(remote, start, end):
            got = torch.zeros(end - start, dtype=torch.int32, device="cuda")
            with ours.register(got) as local:
                ours.read(local, remote, 0, 0, remote.nbytes).wait(PATIENCE)
                assert ours.link(local, remote) == "mapped"
            assert torch.equal(got.cpu(), torch.arange(start, end, dtype=torch.int32))

        check(first, 3, 1000)
        check(second, 1001, 12 << 20)
        print(file=peer.stdin, flush=True)
        assert peer.stdout.readline() == "deregistered\n"
        check(second, 1001, 12 << 20)
        with pytest.raises(mori.Error):
            check(first, 3, 1000)
