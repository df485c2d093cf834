"""How ranks find each other: through a launcher, a framework's group, or a user's all-gather."""

import contextlib
import dataclasses
import importlib
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

from mori import _core, _process_groups
from mori._arguments import binary, listed, milliseconds
from mori._devices import Device
from mori._errors import InvalidArgumentError, TimeoutError

_LONGEST_TIMEOUT = timedelta(days=365)
_POLL_SECONDS = 0.002

# MPI cannot cancel a broadcast, and may still write to its buffer.
_abandoned: list[object] = []


@dataclasses.dataclass(frozen=True, kw_only=True)
class JobInfo:
    """A process's place in its job. `local_rank` counts on this machine, for choosing a GPU."""

    rank: int
    size: int
    local_rank: int


def job_info() -> JobInfo:
    """Reads this process's place from `mori run`, mpirun, srun or torchrun. Alone, it is rank 0."""
    rank, size, local_rank, _ = _core.job_info()
    return JobInfo(rank=rank, size=size, local_rank=local_rank)


def unique_id() -> str:
    """Starts a meeting point for one `Communicator.from_id()`, and gives its id, a secret.

    This process need not be a rank, but must live until the ranks have met.
    """
    return _core.unique_id()


def _poll(done: Callable[[], bool], timeout_ms: int, late: str, rank: int | None) -> None:
    """Waits for `done()`. A framework's own wait would not end on Ctrl-C or at mori's timeout."""
    seconds = (timeout_ms or _core.job_info()[3]) / 1000
    left, then = seconds, time.monotonic()
    while not done():
        # A longer step means that this process was stopped, which is no fault of its peers.
        now = time.monotonic()
        left, then = left - min(now - then, 1.0), now
        if left < 0:
            error = TimeoutError(f"{late} did not come to make the communicator in {seconds:g} s")
            error.rank = rank
            raise error
        time.sleep(_POLL_SECONDS)


def through_torch(group: Any, device: Device, timeout_ms: int) -> _core.Comm:
    """Makes a communicator of a process group.

    The unique id goes through the group's store if it has one, since a collective of its backend
    may need a GPU.
    """
    group = _process_groups.checked(group)
    rank, size = group.rank(), group.size()
    if timeout_ms == 0 and not os.environ.get("MORI_TIMEOUT", "").strip():
        timeout = _process_groups.timeout_of(group, device.torch_device.partition(":")[0])
        timeout_ms = 0 if timeout is None else milliseconds(min(timeout, _LONGEST_TIMEOUT))
    with contextlib.ExitStack() as meeting:
        if (store := _process_groups.store_of(group)) is None:
            id = _gather_id(group, device)
        elif rank == 0:
            id = meeting.enter_context(_giving_id(store, size))
        else:
            id = _take_id(store, rank, timeout_ms)
        return _core.Comm.from_id(id, rank, size, device.handle, timeout_ms)


def _gather_id(group: Any, device: Device) -> str:
    """Shares rank 0's id by all_gather_object(), which frameworks patch to unwrap their proxies."""
    torch = importlib.import_module("torch")
    ids = [""] * group.size()
    # A GPU backend uses the current GPU.
    with torch.cuda.device(device.torch_device) if device.on_gpu else contextlib.nullcontext():
        torch.distributed.all_gather_object(ids, unique_id() if group.rank() == 0 else "", group)
    return ids[0]


# A store can outlive its ranks, and then holds whatever they left of a meeting. So no key is
# trusted unless it contains a nonce that its reader has just made. Rank 0 posts its nonce, each
# rank answers under that key with its own nonce, and rank 0 puts the id under each rank's nonce.
_POSTED = "mori/meeting"


@contextlib.contextmanager
def _giving_id(store: Any, size: int) -> Iterator[str]:
    """Makes an id on rank 0, and serves it through `store` from a thread while the context lasts.

    Rank 0 joins the communicator meanwhile, so that an error names the rank that is really missing.
    """
    store.set(_POSTED, nonce := secrets.token_hex(8))
    id, ended = unique_id(), threading.Event()

    def serve() -> None:
        answers = {f"mori/{nonce}/{rank}" for rank in range(1, size)}
        while answers and not ended.wait(_POLL_SECONDS):
            for key in [key for key in answers if store.check([key])]:
                store.set(f"mori/{_pop(store, key)}", id)
                answers.remove(key)

    with ThreadPoolExecutor(1, "mori-meeting") as thread:
        served = thread.submit(serve)
        try:
            yield id
        finally:
            ended.set()
            served.result()


def _take_id(store: Any, rank: int, timeout_ms: int) -> str:
    nonce, answered = secrets.token_hex(8), ""

    def given() -> bool:
        nonlocal answered
        if store.check([f"mori/{nonce}"]):
            return True
        if store.check([_POSTED]) and (posted := store.get(_POSTED).decode()) != answered:
            if answered:
                _delete(store, f"mori/{answered}/{rank}")
            store.set(f"mori/{posted}/{rank}", nonce)
            answered = posted
        return False

    _poll(given, timeout_ms, "rank 0", 0)
    return _pop(store, f"mori/{nonce}")


def _pop(store: Any, key: str) -> str:
    value: str = store.get(key).decode()
    _delete(store, key)
    return value


def _delete(store: Any, key: str) -> None:
    with contextlib.suppress(RuntimeError):  # some stores cannot delete
        store.delete_key(key)


def through_mpi(comm: Any, device: Device, timeout_ms: int) -> _core.Comm:
    mpi = importlib.import_module("mpi4py.MPI")
    comm = mpi.COMM_WORLD if comm is None else comm
    if not isinstance(comm, mpi.Intracomm) or comm == mpi.COMM_NULL:
        raise InvalidArgumentError(
            f"comm is {comm!r}, but must be an intracommunicator of mpi4py that has this process"
        )
    if not mpi.Is_initialized() or mpi.Is_finalized():
        raise InvalidArgumentError("comm cannot be used, since MPI is not running")
    id = bytearray((unique_id().encode() if comm.rank == 0 else b"").ljust(_core.UNIQUE_ID_BYTES))
    request = comm.Ibcast(id, root=0)
    try:
        _poll(request.Test, timeout_ms, "a rank of MPI", None)
    except BaseException:
        _abandoned.append((request, id))
        raise
    return _core.Comm.from_id(id.decode().rstrip(), comm.rank, comm.size, device.handle, timeout_ms)


def through_all_gather(
    all_gather: Callable[[bytes], Iterable[bytes]],
    rank: int,
    size: int,
    device: Device,
    timeout_ms: int,
) -> _core.Comm:
    """Makes a communicator through the user's function, and checks what that returns."""
    if not callable(all_gather):
        raise InvalidArgumentError(f"all_gather is {all_gather!r}, but must be a function")

    def joined(mine: bytes) -> bytes:
        result = listed("the result of all_gather", all_gather(mine))
        parts = [binary("a part from all_gather", part) for part in result]
        if (lengths := [len(part) for part in parts]) != [len(mine)] * size:
            raise InvalidArgumentError(
                f"all_gather returned parts of {lengths} bytes, but must return {len(mine)} bytes "
                f"from each of {size} ranks"
            )
        return b"".join(parts)

    return _core.Comm.from_all_gather(joined, rank, size, device.handle, timeout_ms)
