import os
import socket
import sys

import pytest

import mori

SUM = """
    import os, torch
    def check(comm, expected):
        with comm:
            x = torch.tensor([mori.job_info().rank + 1.0], device=comm.torch_device)
            assert comm.all_reduce(x).item() == expected
    def done():
        os.write(1, b"done\\n")
"""


def torchrun(ranks, command, *options):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    meeting = ["--master-addr=127.0.0.1", f"--master-port={port}", f"--nproc-per-node={ranks}"]
    return [sys.executable, "-m", "torch.distributed.run", *meeting, *options, command[1]]


LOOPBACK = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}


def test_torchrun_with_gloo(program, run):
    source = """
    import torch.distributed as dist
    check(mori.Communicator.from_env(device=DEVICE), 6)
    dist.init_process_group("gloo")
    check(mori.Communicator.from_torch(device=DEVICE), 6)
    check(mori.Communicator.from_torch(dist.group.WORLD, device=DEVICE), 6)
    pair = dist.new_group([0, 2])
    try:
        check(mori.Communicator.from_torch(pair, device=DEVICE), 4)
    except mori.InvalidArgumentError as error:
        assert dist.get_rank() == 1 and "ProcessGroup that has this process" in str(error)
    if dist.get_rank() == 1:
        os.environ["MORI_TIMEOUT"] = "200ms"
        try:
            mori.Communicator.from_torch()
        except mori.TimeoutError as error:
            assert error.rank == 0 and "in 0.2 s" in str(error)
    dist.barrier()
    dist.destroy_process_group()
    done()
    """
    assert run(torchrun(3, program(SUM + source)), env=LOOPBACK).stdout.count("done") == 3


def test_groups_that_pytorch_has_no_record_of(program, run, tmp_path):
    source = f"""
    import datetime, torch.distributed as dist
    dist.init_process_group("gloo")
    rank, second = dist.get_rank(), datetime.timedelta(seconds=1)

    class Proxy(dist.ProcessGroup):
        def __init__(self, group):
            super().__init__(group.rank(), group.size())
            self.group = group

    class Opaque:
        rank, size = staticmethod(dist.get_rank), staticmethod(dist.get_world_size)

    gather = dist.all_gather_object
    dist.all_gather_object = lambda all, own, group: gather(
        all, own, None if isinstance(group, Opaque) else group
    )
    store = dist.FileStore({str(tmp_path / "store")!r}, 2)
    backend = dist.ProcessGroupGloo(store, rank, 2, 60 * second)
    built = dist.ProcessGroup(store, rank, 2)
    built._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)
    proxy = Proxy(dist.new_group())
    for group in proxy, built, backend, Opaque():
        check(mori.Communicator.from_torch(group, device=DEVICE), 3)
    for name, group in ("proxy", proxy), ("built", built):
        torch._C._distributed_c10d._register_process_group(name, group)
        for _ in range(2):
            mori.shmem.shmem_torch_process_group_init(name, device=DEVICE)
        mori.shmem.shmem_barrier_all()
        mori.shmem.shmem_finalize()
    dist.barrier()
    done()
    """
    assert run(torchrun(2, program(SUM + source)), env=LOOPBACK).stdout.count("done") == 2


def test_the_timeout_is_the_argument_or_the_variable_or_that_of_the_group(program, run):
    source = """
    import datetime, torch.distributed as dist
    class Proxy:
        def __init__(self, group):
            self.group, self.rank, self.size = group, group.rank, group.size
    def waits(text, group, **keywords):
        try:
            mori.Communicator.from_torch(group, **keywords)
        except mori.TimeoutError as error:
            assert error.rank == 1 and f"within {text}" in str(error), error
            done()
    os.environ.pop("MORI_TIMEOUT", None)
    dist.init_process_group("gloo")
    group = dist.new_group()
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=0.3), group)
    if dist.get_rank() == 0:
        waits("300ms", group)
        waits("300ms", Proxy(group))
        os.environ["MORI_TIMEOUT"] = "0.2"
        waits("200ms", group)
        waits("100ms", group, timeout=0.1)
        del os.environ["MORI_TIMEOUT"]
    dist.barrier()

    # The store now holds what those meetings have left, as it does after a restart.
    os.environ["TORCHELASTIC_RESTART_COUNT"] = str(dist.get_rank())
    check(mori.Communicator.from_torch(group, device=DEVICE, timeout=60), 3)

    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3), group)
    dist.barrier()
    with mori.Communicator.from_torch(group) as comm:
        if comm.rank == 0:
            try:
                comm.barrier()
            except mori.TimeoutError as error:
                assert error.rank == 1 and "within 3s" in str(error), error
                done()
        dist.barrier()
    """
    assert run(torchrun(2, program(SUM + source)), env=LOOPBACK).stdout.count("done") == 5


def test_torchrun_with_nccl(program, run, device):
    if device == "cpu":
        pytest.skip("needs a GPU")
    source = """
    import torch.distributed as dist
    dist.init_process_group("nccl")
    gpu = torch.device("cuda", mori.job_info().local_rank % torch.cuda.device_count())
    check(mori.Communicator.from_torch(device=gpu), 3)
    dist.destroy_process_group()
    done()
    """
    assert run(torchrun(2, program(SUM + source)), env=LOOPBACK).stdout.count("done") == 2


def test_mpirun_with_mpi4py(program, run, tmp_path):
    source = """
    from mpi4py import MPI
    check(mori.Communicator.from_env(device=DEVICE), 6)
    check(mori.Communicator.from_mpi(device=DEVICE), 6)
    rank = MPI.COMM_WORLD.rank
    part = mori.Communicator.from_mpi(MPI.COMM_WORLD.Split(rank % 2, -rank), device=DEVICE)
    assert part.rank == [1, 0, 0][rank]
    check(part, [4, 2][rank % 2])
    try:
        mori.Communicator.from_mpi(MPI.COMM_NULL)
    except mori.InvalidArgumentError:
        done()
    """
    env = os.environ | {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "PRTE_MCA_plm": "^ssh",
        "OMPI_MCA_plm_rsh_agent": "false",
        # Segments are named after process ids, which repeat in sandboxes that share /dev/shm.
        "OMPI_MCA_btl_sm_backing_directory": str(tmp_path),
        "OMPI_MCA_pml": "ob1",
        "OMPI_MCA_btl": "self,vader",
    }
    mpirun = ["mpirun", "--oversubscribe", "--bind-to", "none", "-n", "3"]
    assert run(mpirun + program(SUM + source), env=env).stdout.count("done") == 3


def test_threads_with_an_id_and_no_pytorch(program, run):
    source = """
    import sys
    from concurrent.futures import ThreadPoolExecutor
    import numpy as np
    def rank(number, id=mori.unique_id()):
        with mori.Communicator.from_id(id.encode() if number else id + "\\n", number, 2) as comm:
            return comm.all_gather(np.array([number])).tolist()
    assert list(ThreadPoolExecutor(2).map(rank, [0, 1])) == [[0, 1]] * 2
    assert mori.Communicator.from_env().size == 1
    assert "torch" not in sys.modules
    """
    run(program(source))


def test_processes_with_an_all_gather_of_their_own(program, run):
    source = """
    import threading, torch.distributed as dist
    dist.init_process_group("gloo")
    rank, size, threads = dist.get_rank(), dist.get_world_size(), []
    def all_gather(mine):
        threads.append(threading.current_thread())
        parts = [None] * size
        dist.all_gather_object(parts, mine)
        return parts
    comm = mori.Communicator.from_all_gather(all_gather, rank, size, device=DEVICE)
    assert (comm.rank, comm.size) == (rank, size) and set(threads) == {threading.main_thread()}
    threads.clear()
    check(comm.split(0), 3)
    check(comm, 3)
    assert not threads
    dist.barrier()
    done()
    """
    assert run(torchrun(2, program(SUM + source)), env=LOOPBACK).stdout.count("done") == 2


@pytest.mark.parametrize("error", [KeyError("no such rank"), KeyboardInterrupt()])
def test_what_an_all_gather_raises_is_passed_on(error):
    def all_gather(mine):
        raise error

    with pytest.raises(type(error)) as caught:
        mori.Communicator.from_all_gather(all_gather, 0, 2)
    assert caught.value is error
    with mori.Communicator.from_all_gather(lambda mine: [mine], 0, 1) as alone:
        assert alone.size == 1


@pytest.mark.parametrize(
    ("all_gather", "message"),
    [
        (None, "must be a function"),
        (lambda mine: mine * 2, "must be a list"),
        (lambda mine: [mine, "text"], "must be bytes"),
        (lambda mine: [mine], "from each of 2 ranks"),
        (lambda mine: [mine[1:], mine + b"!"], "from each of 2 ranks"),
        (lambda mine: [mine, mine], "rank 1's bytes"),
    ],
)
def test_a_wrong_all_gather_is_refused(all_gather, message):
    with pytest.raises(mori.InvalidArgumentError, match=message):
        mori.Communicator.from_all_gather(all_gather, 0, 2)


def test_a_device_is_described(device):
    info = mori.device_info(device)
    assert info.name.partition(":")[0] == device and mori.device_info(info.name) == info
    assert info.model and info.memory_bytes > 1 << 20


def test_a_gpu_that_is_not_there(program, run):
    result = run(program("mori.Communicator.from_env(device='cuda:99')"), code=1)
    assert "Error: " in result.stderr and "cuda" in result.stderr.splitlines()[-1].lower()
