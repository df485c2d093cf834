"""What a forked child can do, and what it holds."""

import numpy as np
import pytest

import mori

EVERYTHING_OPEN = """
    import contextlib, sys, warnings
    import numpy as np, torch
    from mori import queues
    warnings.simplefilter("ignore", DeprecationWarning)

    def holdings():
        links = []
        for fd in os.listdir("/proc/self/fd"):
            with contextlib.suppress(OSError):
                links.append(os.readlink(f"/proc/self/fd/{fd}"))
        mappings = [line for line in open("/proc/self/maps") if "memfd:mori" in line]
        return [link for link in links if link.startswith(("socket", "/memfd:mori"))], mappings

    x = torch.ones(1, 4, device="cpu" if DEVICE == "cpu" else "cuda")
    ids = x[:, :1].long()
    comm = mori.Communicator.from_env(device=DEVICE, timeout=60)
    memory, shmem = comm.allocate(64), mori.Shmem(comm)
    view, registered = memory.torch(), comm.register(torch.zeros_like(x))
    moe = mori.MoE(comm, num_experts=2, top_k=1, hidden=4, max_tokens=1, dtype="float32")
    got = moe.dispatch(x, ids)
    agent, other = mori.Agent("a"), mori.Agent("b")
    pages, local = other.allocate(8), agent.register(np.ones(8, np.uint8))
    remote = agent.attach(pages.descriptor())
    transfer = agent.write(local, remote, 0, 0, 8)
    transfer.wait()
    context = queues.Context("cpu")
    ours, theirs = queues.Endpoint(context), queues.Endpoint(context)
    ours.connect(theirs.handle())
    theirs.connect(ours.handle())
    queue_region = context.register(np.zeros(8, np.uint8))
    comm.synchronize()

    def parent_goes_on():
        for step in 1, 2:
            assert comm.all_reduce(step * x).tolist() == [[2 * step] * 4]
        agent.write(local, remote, 0, 0, 8).wait(timeout=60)
        ours.check()
        comm.synchronize()
        say("ok")
"""


@pytest.mark.parametrize("nodes", ["aa", "ab"])
def test_a_child_is_refused_holds_nothing_and_exits_cleanly(on_nodes, run, nodes):
    source = """
    calls = [
        comm.barrier, comm.check, comm.abort, comm.shrink, comm.host_barrier, memory.free,
        lambda: comm.allocate(8), lambda: comm.split(0), lambda: comm.set_timeout(1),
        lambda: comm.counters(0), lambda: mori.Shmem(comm), lambda: memory.torch(),
        lambda: agent.write(local, remote, 0, 0, 8), lambda: agent.allocate(8), pages.numpy,
        agent.notifications, agent.lost_peers, transfer.wait, ours.check,
        lambda: queues.Endpoint(context), lambda: context.register(np.zeros(8, np.uint8)),
    ]
    if DEVICE == "cpu":  # PyTorch itself refuses a child its GPU tensors
        calls += [lambda: comm.all_reduce(1000 * x), lambda: moe.dispatch(x, ids),
                  lambda: moe.combine(got.tokens, got.route), lambda: shmem.get_value(memory, 0)]
    sockets, mappings = holdings()
    assert sockets and mappings
    if RANK == 1 and (child := os.fork()) == 0:
        sockets, mappings = holdings()
        assert not mappings and (not sockets or DEVICE != "cpu"), holdings()
        for number, call in enumerate(calls):
            try:
                call()
            except mori.FailedPreconditionError as error:
                assert "after a fork" in str(error), (number, error)
            else:
                raise AssertionError(f"call {number} was taken")
        with mori.Agent("child") as own, mori.Agent("its peer") as peer:
            region = peer.allocate(8)
            sevens = own.register(np.full(8, 7, np.uint8))
            own.write(sevens, own.attach(region.descriptor()), 0, 0, 8).wait()
            assert region.numpy().tolist() == [7] * 8
        sys.exit()
    if RANK == 1:
        assert os.waitpid(child, 0)[1] == 0
    parent_goes_on()
    """
    result = run(on_nodes(nodes, EVERYTHING_OPEN + source))
    assert (result.stdout, result.stderr) == ("ok\nok\n", "")


def test_a_data_loader(on_nodes, run):
    source = """
    import tempfile
    from torch.utils.data import DataLoader, Dataset
    tempfile.tempdir = "/tmp"  # workers bind a Unix socket there, whose path must be short
    class Samples(Dataset):
        def __len__(self):
            return 4
        def __getitem__(self, index):
            return index, len(holdings()[1])
    warnings.simplefilter("ignore", UserWarning)  # about having more workers than cores
    for epoch in range(2):
        for index, mappings in DataLoader(Samples(), num_workers=2, multiprocessing_context="fork"):
            assert mappings == 0
            assert comm.all_reduce(index.to(x.device, copy=True)).item() == 2 * index.item()
    parent_goes_on()
    """
    result = run(on_nodes("ab", EVERYTHING_OPEN + source))
    assert (result.stdout, result.stderr) == ("ok\nok\n", "")


@pytest.mark.parametrize("link", ["auto", "tcp"])
def test_a_child_keeps_no_dead_server_alive(serve, link):
    source = f"""
    import os, sys, warnings
    warnings.simplefilter("ignore", DeprecationWarning)
    agent = mori.Agent("server", link={link!r})
    pages = agent.allocate(8)
    print(agent.address, pages.descriptor().hex(), flush=True)
    input()
    if os.fork() == 0:
        print(flush=True)
    sys.stdin.read()  # the child ends when the test closes it
    """
    with serve(source) as server, mori.Agent("client", link=link) as client:
        address, descriptor = server.stdout.readline().split()
        local, remote = (
            client.register(np.ones(8, np.uint8)),
            client.attach(bytes.fromhex(descriptor)),
        )
        client.write(local, remote, 0, 0, 8).wait(timeout=60)
        print(file=server.stdin, flush=True)
        server.stdout.readline()
        server.kill()
        server.wait()
        assert [lost.peer for lost in client.lost_peers(timeout=30)] == ["server"]
        with pytest.raises(mori.PeerLostError):
            client.write(local, remote, 0, 0, 8).wait(timeout=60)
        mori.Agent("server", address, link=link).close()
