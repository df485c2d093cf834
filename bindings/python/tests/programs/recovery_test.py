"""Ranks that end, stall or run out of something, and a job that is suspended."""

import os
import signal
import subprocess
import time

import pytest

import mori


def lines(result):
    return sorted(result.stdout.splitlines())


LAST_CALLS = {
    "broadcast": "assert (comm.broadcast(x, 0) == 1).all()",
    "all_reduce": "assert (comm.all_reduce(x) == 10).all()",
    "moe": """
    moe = mori.MoE(comm, num_experts=4, top_k=4, hidden=8192, max_tokens=256, dtype="float32")
    got = moe.dispatch(x.view(256, 8192), torch.arange(4, device=x.device).repeat(256, 1))
    assert (moe.combine(got.tokens, got.route) == 4 * (RANK + 1)).all()
    """,
}


@pytest.mark.parametrize(
    "nodes, call",
    [("aaaa", "broadcast"), ("aabb", "broadcast"), ("abcd", "all_reduce"), ("aabb", "moe")],
)
def test_ranks_end_without_closing_after_their_last_call(on_nodes, run, nodes, call):
    source = f"""
    import time, torch
    comm = mori.Communicator.from_env(device=DEVICE)
    x = torch.full([1 << 21], RANK + 1.0, device=comm.torch_device)
    {LAST_CALLS[call]}
    if RANK == 3:
        time.sleep(1.5)
        comm.synchronize()
        comm.close()
    say("done")
    os._exit(0)
    """
    assert lines(run(on_nodes(nodes, source))) == ["done"] * 4


@pytest.mark.parametrize("nodes", ["aa", "ab"])
def test_a_receive_long_after_the_sender_has_ended(on_nodes, run, nodes):
    source = """
    import time, torch
    comm = mori.Communicator.from_env(device=DEVICE)
    moe = mori.MoE(comm, num_experts=2, top_k=1, hidden=4, max_tokens=1, dtype="float32",
                   split=True)
    x = torch.full([1, 4], RANK + 1.0, device=comm.torch_device)
    moe.dispatch_send(x, torch.tensor([[1 - RANK]], device=x.device))
    time.sleep(2 * RANK)
    say(moe.dispatch_receive().tokens[0, 0].item())
    comm.synchronize()
    os._exit(0)
    """
    assert lines(run(on_nodes(nodes, source))) == ["1.0", "2.0"]


def test_the_last_bytes_of_an_ended_rank_wait_in_a_stopped_gateway(on_nodes, run):
    source = """
    import signal, time
    import numpy as np
    comm = mori.Communicator.from_env()
    moe = mori.MoE(comm, num_experts=3, top_k=1, hidden=4, max_tokens=1, dtype="float32",
                   split=True)
    x, ids = np.full([1, 4], RANK + 1, np.float32), np.array([[2]])
    moe.dispatch(x, ids)
    gateway = comm.all_gather(np.array([os.getpid()]))[1]
    if RANK == 0:
        time.sleep(0.5)
        os.kill(gateway, signal.SIGSTOP)
    moe.dispatch_send(x, ids)
    if RANK == 2:
        import threading
        threading.Timer(2.5, os.kill, [gateway, signal.SIGCONT]).start()
    say(moe.dispatch_receive().count[0])
    if RANK == 0:
        os._exit(0)
    """
    assert lines(run(on_nodes("abb", source))) == ["0", "0", "3"]


@pytest.mark.parametrize(
    "wait",
    [
        "comm.barrier(); comm.synchronize()",
        "comm.host_barrier()",
        "shmem.wait_until(memory, '==', 1); comm.synchronize()",
        "while True: comm.check(); time.sleep(0.01)",
    ],
)
@pytest.mark.parametrize("nodes", ["aaa", "aab"])
def test_a_rank_that_ends_too_early_is_named_while_another_is_slow(on_nodes, run, nodes, wait):
    # A collective meets its own node before it waits for another, so there the slow rank must come.
    comes = nodes == "aab" and wait.startswith("comm.barrier")
    source = f"""
    import time
    comm = mori.Communicator.from_env(device=DEVICE)
    if {"shmem" in wait}:
        shmem, memory = mori.Shmem(comm), comm.allocate(8)
    comm.host_barrier()
    if RANK == 2:
        os._exit(0)
    try:
        if RANK == 1 and {comes}:
            time.sleep(0.5)
        while RANK == 1 and not {comes}:  # which ends when the communicator fails
            comm.synchronize()
            time.sleep(0.01)
        {wait}
    except mori.PeerLostError as error:
        say(error.rank, "ended without closing" in str(error))
    """
    assert lines(run(on_nodes(nodes, source))) == ["2 True"] * 2


LOSE_RANK_0 = """
    import sys, time
    import numpy as np
    comm = mori.Communicator.from_env()
    comm.host_barrier()
    if RANK == 0:
        os._exit(0)
    try:
        comm.host_barrier()
    except mori.PeerLostError:
        pass
    def go_on():
        left, old_ranks = comm.shrink()
        say(old_ranks, left.all_reduce(np.array([RANK])).item())
    def when_the_ranks_have_agreed(strike):
        def watch(frame, event, argument):
            if frame.f_code.co_name == "_adopt":
                sys.setprofile(None)
                strike()
        sys.setprofile(watch)
"""


@pytest.mark.parametrize("nodes", ["aaaa", "aabb"])
def test_a_death_at_the_end_of_shrink(on_nodes, run, nodes):
    source = """
    if RANK == 2:
        when_the_ranks_have_agreed(lambda: os._exit(0))
    go_on()
    """
    assert lines(run(on_nodes(nodes, LOSE_RANK_0 + source))) == ["[1, 3] 4"] * 2


def test_a_stall_at_the_end_of_shrink(on_nodes, run):
    source = """
    comm.set_timeout(2)
    if RANK == 2:
        when_the_ranks_have_agreed(lambda: time.sleep(6))
    try:
        go_on()
    except mori.PeerLostError as error:
        say(error.rank, error)
    """
    assert lines(run(on_nodes("aaaa", LOSE_RANK_0 + source))) == [
        "2 shrinking the communicator: rank 2 was too late, and the others have gone on without it",
        *["[1, 3] 4"] * 2,
    ]


def test_abort_ends_a_shrink_that_waits_at_its_end(on_nodes, run):
    source = """
    import threading
    if RANK == 2:
        when_the_ranks_have_agreed(lambda: time.sleep(3))
    else:
        when_the_ranks_have_agreed(threading.Timer(0.5, comm.abort).start)
    try:
        go_on()
    except mori.AbortedError:
        say(RANK, "aborted")
    """
    assert lines(run(on_nodes("aaa", LOSE_RANK_0 + source))) == ["1 aborted", "[2] 2"]


NO_DESCRIPTORS = """
    import contextlib, resource
    @contextlib.contextmanager
    def no_descriptors(rank):
        hoard = []
        if RANK == rank:
            resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
            with contextlib.suppress(OSError):
                while True:
                    hoard.append(os.dup(1))
        comm.host_barrier()
        yield hoard
        for fd in hoard:
            os.close(fd)
"""


@pytest.mark.parametrize("nodes", ["aaa", "abb", "abc"])
def test_running_out_of_descriptors_blames_no_other_rank(on_nodes, run, nodes):
    source = """
    import numpy as np
    comm = mori.Communicator.from_env(timeout=60)
    with no_descriptors(1):
        assert comm.all_reduce(np.ones(1)) == 3  # the first call, which connects the nodes
    refusals = set()
    for call in lambda: comm.allocate(4096), lambda: comm.split(0):
        with no_descriptors(1) as hoard:
            for attempt in range(64):  # with one descriptor more each time
                try:
                    call()
                    break
                except mori.ResourceExhaustedError as error:
                    refusals.add(error.rank)
                if hoard:
                    os.close(hoard.pop())
        assert 0 < attempt < 63
    say(refusals, comm.all_reduce(np.ones(1)).item())
    """
    assert lines(run(on_nodes(nodes, NO_DESCRIPTORS + source))) == ["{1} 3.0"] * 3


def test_memory_that_cannot_be_backed_is_refused(on_nodes, run):
    source = """
    with open("/proc/meminfo") as info:
        sizes = {line.split(":")[0]: 1024 * int(line.split()[1]) for line in info}
    share = sizes["MemTotal"] // 16
    most = (sizes["MemTotal"] + sizes["SwapTotal"]) // share
    comm, agent = mori.Communicator.from_env(), mori.Agent("a")
    for allocate, ranks in (comm.allocate, 2), (agent.allocate, 1):
        kept = []
        try:
            while len(kept) * ranks <= most:
                kept.append(allocate(share))
        except mori.ResourceExhaustedError as error:
            say(len(kept) > 0, "may yet touch" in str(error))
        kept.clear()
        allocate(share)
    """
    assert lines(run(on_nodes("aa", source))) == ["True True"] * 4


SUSPENDED_WAITS = {
    "kernel": "comm.barrier(); comm.synchronize()",
    "host": "comm.host_barrier()",
    "meeting": "mori.Communicator.from_id(ID, RANK, 2, timeout=3)",
}


@pytest.mark.parametrize("wait", SUSPENDED_WAITS)
def test_a_suspended_job_blames_nobody(program, wait):
    source = f"""
    import sys, time
    RANK = int(sys.argv[1])
    comm = mori.Communicator.from_id(input(), RANK, 2, device=DEVICE)
    comm.barrier()
    comm.synchronize()
    comm.set_timeout(3)
    print(mori.unique_id(), flush=True)
    ID = input()
    {SUSPENDED_WAITS[wait]}
    """
    pipes = dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)
    command = program(source)
    ranks = [subprocess.Popen([*command, str(rank)], **pipes, text=True) for rank in (0, 1)]
    try:
        first_id = mori.unique_id()
        for rank in ranks:
            print(first_id, file=rank.stdin, flush=True)
        second_id, _ = (rank.stdout.readline() for rank in ranks)
        print(second_id, end="", file=ranks[0].stdin, flush=True)
        time.sleep(0.3)
        for sent, pause in (signal.SIGSTOP, 4), (signal.SIGCONT, 0.3):
            for rank in ranks:
                os.kill(rank.pid, sent)
            time.sleep(pause)
        print(second_id, end="", file=ranks[1].stdin, flush=True)
        assert [rank.wait(timeout=60) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()
