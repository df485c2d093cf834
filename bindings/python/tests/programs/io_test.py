"""mori.io and mori.cpp, called as vLLM and SGLang call them."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import mori
from mori.cpp import TransferStatus
from mori.io import (
    BackendType,
    EngineDesc,
    IOEngine,
    IOEngineConfig,
    MemoryDesc,
    MemoryLocationType,
    PollCqMode,
    RdmaBackendConfig,
    StatusCode,
    XgmiBackendConfig,
)

PATIENCE_MS = 60_000
LAYERS, PAGES, PAGE = 4, 8, 512

DECODE = f"""
    import json, sys, torch
    engine = mori.io.IOEngine("decode", mori.io.IOEngineConfig("127.0.0.1", 0))
    engine.create_backend(mori.io.BackendType.RDMA)
    place = "cpu" if DEVICE == "cpu" else "cuda"
    cache = torch.zeros({LAYERS}, {PAGES}, {PAGE}, dtype=torch.uint8).to(place)
    descs = [engine.get_engine_desc(), *map(engine.register_torch_tensor, cache)]
    print(json.dumps([desc.pack().hex() for desc in descs]), flush=True)
    for line in sys.stdin:
        print(cache.cpu().numpy().tobytes().hex(), flush=True)
"""


def engine_named(key, notification=False):
    engine = IOEngine(key, IOEngineConfig(host="127.0.0.1", port=0))
    config = RdmaBackendConfig(4, -1, 4, PollCqMode.POLLING, notification)
    engine.create_backend(BackendType.RDMA, config)
    return engine


def random_bytes(place, *shape):
    return torch.randint(0, 256, shape, dtype=torch.uint8).to(place)


def zeros(place, *shape):
    """Makes the tensor by a copy to the device, which unlike a fill has ended when it returns."""
    return torch.zeros(shape, dtype=torch.uint8).to(place)


def offer(owner, tensor, user):
    user.register_remote_engine(EngineDesc.unpack(owner.get_engine_desc().pack()))
    return MemoryDesc.unpack(owner.register_torch_tensor(tensor).pack())


def failure(status):
    status.Wait()
    assert status.Failed() and not (status.Succeeded() or status.InProgress() or status.Init())
    return f"{status.Code().name}: {status.Message()}"


@pytest.mark.parametrize("link", ["auto", "tcp"])
def test_sglang_writes_a_cache_from_threads_until_its_peer_ends(serve, place, monkeypatch, link):
    monkeypatch.setenv("MORI_TRANSPORT", link)
    if link == "tcp":
        monkeypatch.setenv("MORI_NODE_ID", "prefill")
    engine, cache = engine_named("prefill"), random_bytes(place, LAYERS, PAGES, PAGE)
    assert engine.get_engine_desc().port > 0
    where = MemoryLocationType.CPU if place == "cpu" else MemoryLocationType.GPU
    ours = [engine.register_memory(t.data_ptr(), t.nbytes, t.get_device(), where) for t in cache]

    def write(page):
        uids = [engine.allocate_transfer_uid() for _ in range(LAYERS)]
        sources = [[page * PAGE, (page + 1) * PAGE]] * LAYERS
        targets = [[(PAGES - 1 - page) * PAGE, (PAGES - 2 - page) * PAGE]] * LAYERS
        return engine.batch_write(ours, sources, theirs, targets, [[PAGE, PAGE]] * LAYERS, uids)

    with serve(DECODE, **({"MORI_NODE_ID": "decode"} if link == "tcp" else {})) as decode:
        peer, *blobs = map(bytes.fromhex, json.loads(decode.stdout.readline()))
        engine.register_remote_engine(EngineDesc.unpack(peer))
        theirs = [MemoryDesc.unpack(blob) for blob in blobs]
        with ThreadPoolExecutor(4) as threads:
            codes = threads.map(
                lambda page: engine.wait_all(write(page), timeout_ms=PATIENCE_MS), [0, 2, 4, 6]
            )
            assert list(codes) == [StatusCode.SUCCESS] * 4
        print(file=decode.stdin, flush=True)
        assert bytes.fromhex(decode.stdout.readline()) == cache.flip(1).cpu().numpy().tobytes()

        if link == "tcp":  # over TCP, a transfer needs its peer to run
            monkeypatch.setenv("MORI_TIMEOUT", "2")
            hasty = engine_named("hasty")
            hasty.register_remote_engine(EngineDesc.unpack(peer))
            session = hasty.create_session(hasty.register_torch_tensor(cache), theirs[0])
            decode.send_signal(signal.SIGSTOP)
            os.waitpid(decode.pid, os.WUNTRACED)
            late = write(0)
            assert engine.wait_all(late, timeout_ms=0) == StatusCode.IN_PROGRESS
            assert late[0].WaitFor(20) == StatusCode.IN_PROGRESS and late[0].InProgress()
            refused = engine.write(ours[0], 0, theirs[0], PAGES * PAGE, 1, 0)
            assert engine.wait_all([*late, refused]) == StatusCode.ERR_INVALID_ARGS
            assert failure(session.write(0, 0, PAGE, 0)).startswith("ERR_RDMA_OP")
            decode.send_signal(signal.SIGCONT)
            assert engine.wait_all(late) == StatusCode.SUCCESS
            with monkeypatch.context() as patch:  # reconnects before the loss is reported
                patch.setattr(mori.Agent, "lost_peers", lambda _: [])
                assert session.write(0, 0, PAGE, 1).WaitFor() == StatusCode.SUCCESS

        decode.kill()
        decode.wait()
        assert failure(write(0)[0]).startswith("ERR_RDMA_OP")
    for desc in ours:
        engine.deregister_memory(desc)


@pytest.mark.parametrize("backend", [BackendType.RDMA, BackendType.XGMI], ids=["rdma", "xgmi"])
def test_vllm_reads_and_writes_through_a_session(place, backend):
    producer, consumer = (
        IOEngine(f"{role}:127.0.0.1:6301:tp0:dp0", IOEngineConfig("127.0.0.1", 0))
        for role in ("producer", "consumer")
    )
    rdma = RdmaBackendConfig(1, -1, 1, PollCqMode.POLLING, enable_notification=False)
    for engine in producer, consumer:
        engine.create_backend(backend, rdma if backend == BackendType.RDMA else XgmiBackendConfig())
    source, target = random_bytes(place, PAGES, PAGE), zeros(place, PAGES, PAGE)
    before = source.cpu().clone()
    remote = offer(producer, source.view(torch.bfloat16), consumer)
    assert (remote.data, remote.size) == (source.data_ptr(), source.nbytes)
    assert remote.engine_key == producer.get_engine_desc().key
    session = consumer.create_session(consumer.register_torch_tensor(target), remote)
    uid = consumer.allocate_transfer_uid

    reads = [
        session.batch_read([0, 3 * PAGE], [5 * PAGE, 0], [2 * PAGE, PAGE], uid()),
        session.read(7 * PAGE, PAGE, PAGE, session.allocate_transfer_uid()),
        session.batch_read([], [], [], uid()),
    ]
    assert consumer.wait_all(reads, timeout_ms=PATIENCE_MS) == StatusCode.SUCCESS
    assert all(status.Succeeded() and status.Message() == "" for status in reads)
    assert torch.equal(target[[0, 1, 3, 7]].cpu(), before[[5, 6, 0, 1]])
    assert not target[[2, 4, 5, 6]].any()

    writes = [session.batch_write([0], [2 * PAGE], [PAGE], uid()), session.write(PAGE, 0, PAGE, 9)]
    assert [status.WaitFor(PATIENCE_MS) for status in writes] == [StatusCode.SUCCESS] * 2
    assert torch.equal(source.cpu(), before[[6, 1, 5, 3, 4, 5, 6, 7]])
    assert producer.pop_inbound_transfer_status(consumer.get_engine_desc().key, 9) is None


def test_the_target_hears_of_each_transfer_once(place):
    ours, theirs = engine_named("ours", notification=True), engine_named("theirs")
    source, target = random_bytes(place, 2, PAGE), zeros(place, 2, PAGE)
    local, remote = ours.register_torch_tensor(source), offer(theirs, target, ours)
    for uid in 0, 1:
        ours.write(local, uid * PAGE, remote, uid * PAGE, PAGE, uid)
    end = time.monotonic() + PATIENCE_MS / 1000
    for uid in 1, 0:
        while (heard := theirs.pop_inbound_transfer_status("ours", uid)) is None:
            assert time.monotonic() < end
            time.sleep(0.001)
        assert heard.Succeeded() and torch.equal(target[uid], source[uid])
        assert theirs.pop_inbound_transfer_status("ours", uid) is None


def test_statuses_that_are_not_popped_have_a_bound(monkeypatch):
    monkeypatch.setattr("mori._compat.io.inbound._MAX_BLOCKS", 2)
    ours, theirs = engine_named("ours", notification=True), engine_named("theirs")
    local, remote = (
        ours.register_torch_tensor(zeros("cpu", 1)),
        offer(theirs, zeros("cpu", 1), ours),
    )

    def write(uid):
        assert ours.write(local, 0, remote, 0, 1, uid).WaitFor(PATIENCE_MS) == StatusCode.SUCCESS

    for uid in *range(1000), 2**64 - 1:
        write(uid)
        assert theirs.pop_inbound_transfer_status("ours", 1000) is None
    write(5000)
    with pytest.raises(mori.ResourceExhaustedError, match="have not been popped"):
        theirs.pop_inbound_transfer_status("ours", 5000)
    for uid in 2**64 - 1, 5000, *range(1000):
        assert theirs.pop_inbound_transfer_status("ours", uid).Succeeded()


def test_a_transfer_finishes_though_its_status_session_and_engine_are_dropped(place):
    ours, theirs = engine_named("ours", notification=True), engine_named("theirs")
    source, target = random_bytes(place, 8 << 20), zeros(place, 8 << 20)
    session = ours.create_session(ours.register_torch_tensor(source), offer(theirs, target, ours))
    session.write(0, 0, source.nbytes, 7)
    del session, ours
    end = time.monotonic() + PATIENCE_MS / 1000
    while theirs.pop_inbound_transfer_status("ours", 7) is None:
        assert time.monotonic() < end
        time.sleep(0.001)
    assert torch.equal(target, source)


def test_a_silent_peer_costs_all_layers_one_attempt_and_holds_up_no_other(serve, monkeypatch):
    monkeypatch.setenv("MORI_TIMEOUT", "3")
    engine, other, target = engine_named("prefill"), engine_named("other"), zeros("cpu", PAGE)
    source = random_bytes("cpu", PAGE)
    local, healthy = engine.register_torch_tensor(source), offer(other, target, engine)
    attach, attached = mori.Agent.attach, []
    monkeypatch.setattr(mori.Agent, "attach", lambda *given: attached.append(0) or attach(*given))
    with serve(DECODE) as decode:
        peer, *blobs = map(bytes.fromhex, json.loads(decode.stdout.readline()))
        engine.register_remote_engine(EngineDesc.unpack(peer))
        remotes = [*map(MemoryDesc.unpack, blobs), healthy]
        decode.send_signal(signal.SIGSTOP)
        os.waitpid(decode.pid, os.WUNTRACED)
        zero, count = [[0]] * len(remotes), len(remotes)
        *late, quick = engine.batch_write(
            [local] * count, zero, remotes, zero, [[PAGE]] * count, range(count)
        )
        late.append(engine.write(local, 0, remotes[0], 0, PAGE, count))
        assert quick.WaitFor() == StatusCode.SUCCESS and torch.equal(target, source)
        assert all(status.InProgress() for status in late)
        assert all(failure(status).startswith("ERR_RDMA_OP") for status in late)
        assert len(attached) == 2

        sizes = [PAGE]
        again = engine.batch_write([local], [[0]], remotes[:1], [[0]], [sizes], [0])
        sizes[0] = -1
        decode.send_signal(signal.SIGCONT)
        assert engine.wait_all(again) == StatusCode.SUCCESS


def test_a_peer_that_is_restarted_and_an_engine_itself(place):
    engine, target = engine_named("ours"), zeros(place, PAGE)
    local = engine.register_torch_tensor(target)
    for _ in range(2):
        peer, source = engine_named("theirs"), random_bytes(place, PAGE)
        remote = offer(peer, source, engine)
        [status] = engine.batch_read([local], [[0]], [remote], [[0]], [[PAGE]], [0])
        assert status.WaitFor() == StatusCode.SUCCESS and torch.equal(target, source)
        del peer
        assert failure(engine.read(local, 0, remote, 0, PAGE, 1)).startswith("ERR_")
    own = engine.register_torch_tensor(source := random_bytes(place, PAGE))
    assert engine.read(local, 0, own, 0, PAGE, 2).WaitFor() == StatusCode.SUCCESS
    assert torch.equal(target, source)


def test_a_status_says_why_a_transfer_did_not_start(place):
    ours, theirs = engine_named("ours"), engine_named("theirs")
    target = zeros(place, PAGE)
    local = ours.register_torch_tensor(random_bytes(place, PAGE))
    remote = offer(theirs, target, ours)
    session = ours.create_session(local, remote)
    assert failure(session.write(0, 1, PAGE, 0)).startswith("ERR_INVALID_ARGS")
    assert "lists of one length, but have: 2, 2, 1" in failure(
        session.batch_write([0, 8], [0, 8], [8], 0)
    )
    assert "not registered with 'ours'" in failure(ours.write(remote, 0, local, 0, 8, 0))
    ours.deregister_remote_engine(theirs.get_engine_desc())
    assert "register_remote_engine" in failure(session.write(0, 0, 8, 0))
    ours.register_remote_engine(theirs.get_engine_desc())
    theirs.deregister_memory(remote)
    assert "deregistered" in failure(session.write(0, 0, 8, 0))
    assert not target.any()
    assert TransferStatus().Init() and ours.wait_all([TransferStatus()]) == StatusCode.INIT
    assert ours.wait_all([]) == StatusCode.SUCCESS


def test_calls_that_are_refused(place):
    engine = IOEngine("ours", IOEngineConfig())
    assert engine.get_engine_desc().host == "127.0.0.1"
    tensor = zeros(place, 4, 4)
    desc = engine.register_torch_tensor(tensor)
    assert desc._region not in repr(desc)
    with pytest.raises(mori.FailedPreconditionError, match="create_backend"):
        engine.create_session(desc, desc)
    cpu, gpu = MemoryLocationType.CPU, MemoryLocationType.GPU
    for message, call in {
        "port is 70000": lambda: IOEngine("other", IOEngineConfig("127.0.0.1", 70000)),
        "not XgmiBackendConfig": lambda: engine.create_backend(
            BackendType.XGMI, RdmaBackendConfig()
        ),
        "not contiguous": lambda: engine.register_torch_tensor(tensor.T),
        "ptr is 0": lambda: engine.register_memory(0, 16, -1, cpu),
        "device_id is 99": lambda: engine.register_memory(desc.data, 16, 99, gpu),
        "mem_loc is 'cpu'": lambda: engine.register_memory(desc.data, 16, -1, "cpu"),
        "but have: 1, 1, 1, 1, 1, 0": lambda: engine.batch_write(
            [desc], [[0]], [desc], [[8]], [[8]], []
        ),
        "not from EngineDesc.pack": lambda: EngineDesc.unpack(desc.pack()),
        "not from MemoryDesc.pack": lambda: MemoryDesc.unpack(desc.pack()[:-1]),
        "cannot use AMD's MORI": lambda: EngineDesc.unpack(b"\x96\xa4ours"),
    }.items():
        with pytest.raises(mori.InvalidArgumentError, match=message):
            call()


def test_a_bare_import_reaches_the_layers_and_loads_no_pytorch(program, run):
    source = """
    import sys
    assert not hasattr(mori, "cco") and "torch" not in sys.modules
    assert mori.ops.EpDispatchCombineOp and mori.shmem.shmem_torch_process_group_init
    assert mori.cpp.TransferStatus is mori.io.TransferStatus
    """
    run(program(source))


@pytest.mark.parametrize("call", ["attach", "prepare"])
def test_any_exception_of_the_connecting_thread_ends_its_status(place, monkeypatch, call):
    ours, theirs = engine_named("ours"), engine_named("theirs")
    ours.register_remote_engine(theirs.get_engine_desc())
    local, remote = (each.register_torch_tensor(zeros(place, 8)) for each in (ours, theirs))

    def fail(*arguments):
        raise MemoryError("none is left")

    with monkeypatch.context() as patch:
        patch.setattr(mori.Agent, call, fail)
        for status in [ours.read(local, 0, remote, 0, 8, uid) for uid in range(2)]:
            assert status.WaitFor(PATIENCE_MS) is StatusCode.ERR_BAD_STATE
            assert status.Message() == "MemoryError: none is left"
    assert ours.read(local, 0, remote, 0, 8, 2).WaitFor(PATIENCE_MS) is StatusCode.SUCCESS
