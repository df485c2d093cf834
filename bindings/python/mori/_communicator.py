"""Communicators: making them, watching them and ending them."""

import contextlib
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from mori import _core, _lingering, _meeting
from mori._arguments import (
    INT32_MAX,
    INT64_MAX,
    Seconds,
    instance,
    integer,
    milliseconds,
    positive_or_default,
    text,
)
from mori._arrays import Array
from mori._collectives import CollectiveCalls
from mori._counters import Counters
from mori._devices import Device
from mori._errors import (
    AbortedError,
    Error,
    FailedPreconditionError,
    PeerLostError,
    ResourceExhaustedError,
    TimeoutError,
    renumber,
)
from mori._symmetric import SymmetricMemory


def _end(handle: _core.Comm, calls: _core.Collectives, device: Device, wait: bool) -> None:
    try:
        if wait and device.on_gpu and not handle.reported():
            handle.synchronize(device.stream())  # which, unlike the next, ends on Ctrl-C
            device.wait_for_all_streams()
            handle.synchronize(device.stream())  # unlike check(), silent about ranks that finished
    finally:
        calls.close()
        handle.close()
        _lingering.release_idle()


def _end_unasked(handle: _core.Comm, calls: _core.Collectives, device: Device, pid: int) -> None:
    """For garbage, and at exit. A program that an exception has ended waits for no peer."""
    if os.getpid() == pid:
        _end(handle, calls, device, not hasattr(sys, "last_value") or hasattr(sys, "ps1"))


def _milliseconds(timeout: Seconds | None) -> int:
    return 0 if timeout is None else milliseconds(timeout)


class Communicator(CollectiveCalls):
    """Ranks that share symmetric memory and one error. The first failure sticks, and reaches all.

    The `from_` methods make one, and are collective. `device` is "cpu", "cuda" or "hip" (the
    current GPU), "cuda:N" or "hip:N", or a `torch.device`. `timeout` bounds each wait for a peer,
    in seconds: by default MORI_TIMEOUT, or else 120.
    """

    _handle: _core.Comm
    _rank: int
    _pid: int
    _regrouped: tuple[_core.Comm, list[int]] | None = None  # by a shrink() that has not returned it
    _aborts = 0
    _finalizer: "weakref.finalize[..., Communicator]"

    def __init__(self) -> None:
        raise TypeError(
            "use Communicator.from_env(), from_torch(), from_mpi(), from_id() or from_all_gather()"
        )

    @staticmethod
    def _adopt(handle: _core.Comm, device: Device) -> "Communicator":
        self = Communicator.__new__(Communicator)
        self._handle, self._device, self._pid = handle, device, os.getpid()
        self._rank, self._size = handle.rank(), handle.size()
        # Made now, since a first all-reduce may come while a graph is captured.
        self._calls = _core.Collectives(handle, 0, 0)
        self._finalizer = weakref.finalize(
            self, _end_unasked, handle, self._calls, device, self._pid
        )
        return self

    @staticmethod
    def from_env(*, device: object = "cpu", timeout: Seconds | None = None) -> "Communicator":
        """Among the ranks that `mori run`, torchrun, mpirun or srun has started, or else alone."""
        own = Device(device)
        return Communicator._adopt(_core.Comm.from_env(own.handle, _milliseconds(timeout)), own)

    @staticmethod
    def from_id(
        id: str | bytes,
        rank: int,
        size: int,
        *,
        device: object = "cpu",
        timeout: Seconds | None = None,
    ) -> "Communicator":
        """Among the processes or threads that give the same `mori.unique_id()`."""
        size = integer("size", size, 1)
        rank = integer("rank", rank, 0, size - 1)
        own = Device(device)
        handle = _core.Comm.from_id(text("id", id), rank, size, own.handle, _milliseconds(timeout))
        return Communicator._adopt(handle, own)

    @staticmethod
    def from_torch(
        group: Any = None, *, device: object = "cpu", timeout: Seconds | None = None
    ) -> "Communicator":
        """Among the ranks of a `torch.distributed` group with any backend, by default all.

        Without `timeout` and MORI_TIMEOUT, it has the group's timeout.
        """
        return Communicator._through(_meeting.through_torch, group, device, timeout)

    @staticmethod
    def from_mpi(
        comm: Any = None, *, device: object = "cpu", timeout: Seconds | None = None
    ) -> "Communicator":
        """Among the ranks of a communicator of mpi4py, by default `COMM_WORLD`."""
        return Communicator._through(_meeting.through_mpi, comm, device, timeout)

    @staticmethod
    def from_all_gather(
        all_gather: Callable[[bytes], Iterable[bytes]],
        rank: int,
        size: int,
        *,
        device: object = "cpu",
        timeout: Seconds | None = None,
    ) -> "Communicator":
        """Makes a communicator of ranks that already have a way to all-gather bytes.

        `all_gather` takes this rank's bytes, and returns every rank's in the order of ranks. It is
        called a few times, on this thread, and only before this call returns. An exception that it
        raises is passed on. `timeout` cannot end it, so it needs a time limit of its own.
        """
        size = integer("size", size, 1)
        rank = integer("rank", rank, 0, size - 1)
        own = Device(device)
        handle = _meeting.through_all_gather(all_gather, rank, size, own, _milliseconds(timeout))
        return Communicator._adopt(handle, own)

    @staticmethod
    def _through(
        meet: Callable[..., _core.Comm], group: Any, device: object, timeout: Seconds | None
    ) -> "Communicator":
        own = Device(device)
        return Communicator._adopt(meet(group, own, _milliseconds(timeout)), own)

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    @property
    def device(self) -> str:
        """Such as "cpu" or "hip:0"."""
        return self._device.name

    @property
    def torch_device(self) -> str:
        """PyTorch's name for it, which says "cuda" for AMD's GPUs too."""
        return self._device.torch_device

    def __repr__(self) -> str:
        return f"<mori.Communicator: rank {self.rank} of {self.size} on {self.device}>"

    def split(self, color: int | None, key: int = 0) -> "Communicator | None":
        """Collective. Ranks of one color get a communicator, ordered by key and then by rank.

        A color that is None or negative gets None.
        """
        low = -INT32_MAX - 1
        part = self._handle.split(
            -1 if color is None else integer("color", color, low), integer("key", key, low)
        )
        return None if part is None else Communicator._adopt(part, self._device)

    def shrink(self) -> "tuple[Communicator, list[int]]":
        """After a failure, gives a communicator of the ranks that call it, and their old ranks.

        After a `ResourceExhaustedError`, which all of them get, they can call it again.
        """
        # Setting up the new communicator's collectives can meet another fault, which fails that
        # communicator. It is then shrunk in turn.
        aborts = self._aborts
        self._regrouped = self._regrouped or self._handle.shrink()
        while True:
            left, old_ranks = self._regrouped
            try:
                with contextlib.suppress(PeerLostError, TimeoutError, AbortedError):
                    if self._aborts == aborts:
                        adopted = Communicator._adopt(left, self._device)
                        self._regrouped = None
                        return adopted, old_ranks
                if self._aborts != aborts:
                    raise AbortedError("shrinking the communicator: it was aborted")
                fewer, kept = left.shrink()
            except ResourceExhaustedError as error:
                renumber(error, old_ranks)
                raise
            except BaseException as error:
                self._regrouped = None
                left.close()
                if isinstance(error, Error):
                    renumber(error, old_ranks)
                raise
            self._regrouped = fewer, [old_ranks[rank] for rank in kept]
            left.close()

    def allocate(self, nbytes: int) -> SymmetricMemory:
        """Collective. Memory of that size on every rank, which reads as zeros."""
        _lingering.release_idle()
        handle = self._handle.allocate(integer("nbytes", nbytes, 0, INT64_MAX))
        return SymmetricMemory(self, self._handle, self._device, handle)

    def register(self, array: Array) -> SymmetricMemory:
        """Collective. Makes an array of the same size on every rank symmetric.

        Peers may write to it until `free()` succeeds, so without that it stays for good. The end of
        a `with` block calls `free()`, unless the block has raised.
        """
        return SymmetricMemory(
            self, self._handle, self._device, self._handle.register(array), array
        )

    def check(self) -> None:
        """Raises the communicator's error, if it has one, and waits for nothing."""
        self._handle.check()

    def synchronize(self) -> None:
        """Waits for the current stream, and checks. If it returns, the results are good."""
        self._handle.synchronize(self._device.stream())
        _lingering.release_idle()

    def host_barrier(self) -> None:
        """Collective. Waits for the other ranks' hosts, and for no stream."""
        self._handle.host_barrier()

    def counters(self, peer: int) -> Counters:
        """What this rank has counted for `peer`. It may lack calls that are still on a stream."""
        return Counters(*self._handle.counters(integer("peer", peer, 0, self.size - 1)))

    def abort(self) -> None:
        """Fails the communicator on all ranks. Any thread can call it."""
        self._aborts += 1
        self._handle.abort()
        if regrouped := self._regrouped:
            with contextlib.suppress(FailedPreconditionError):  # shrink() has just closed it
                regrouped[0].abort()

    def set_timeout(self, timeout: Seconds) -> None:
        """It also reaches kernels that are running, and graphs."""
        self._handle.set_timeout(milliseconds(timeout))

    def close(self) -> None:
        """Waits for the GPU's work, and ends the communicator.

        It raises a failure of that work which no call has raised. A `with` block that an exception
        leaves does not wait.
        """
        self._close(wait=True)

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._close(wait=kind is None)

    def _close(self, wait: bool) -> None:
        self._regrouped = None
        if self._finalizer.detach():
            _end(self._handle, self._calls, self._device, wait and os.getpid() == self._pid)


class Collectives(CollectiveCalls):
    """Collectives beside the communicator's own: for another stream, or with other options.

    Making it is collective. `blocks` is the most thread blocks of a call, or threads on the CPU,
    and `workspace_bytes` the most memory to take. The attributes tell what it got.
    """

    def __init__(
        self, comm: Communicator, *, blocks: int | None = None, workspace_bytes: int | None = None
    ) -> None:
        self._comm = instance("comm", comm, Communicator)
        self._device, self._rank, self._size = comm._device, comm.rank, comm.size
        self._calls = _core.Collectives(
            comm._handle,
            positive_or_default("blocks", blocks),
            positive_or_default("workspace_bytes", workspace_bytes, INT64_MAX),
        )
        self.blocks, self.workspace_bytes = self._calls.options()

    def close(self) -> None:
        """Calls that are queued still run. Replays of graphs must have ended."""
        self._calls.close()
