"""The engine: an agent, whose regions are named by their descriptors."""

import itertools
import os
import socket
from collections.abc import Iterable, Sequence, Sized
from typing import Any, TypeVar

import torch

from mori._agent import Agent
from mori._arguments import integer, text
from mori._compat.io.config import BackendType, IOEngineConfig, RdmaBackendConfig, XgmiBackendConfig
from mori._compat.io.descriptors import EngineDesc, MemoryDesc, MemoryLocationType
from mori._compat.io.inbound import Inbound, notification_of
from mori._compat.io.peers import Peer, Peers
from mori._compat.io.pointers import tensor_at
from mori._compat.io.session import IOEngineSession
from mori._compat.io.status import (
    StatusCode,
    TransferStatus,
    settle,
    status_of,
    unposted_status,
    wait_for,
    wait_until_posted,
)
from mori._errors import Error, FailedPreconditionError, InvalidArgumentError
from mori._regions import Region, RemoteRegion
from mori._transfers import Pieces, int64_array

T = TypeVar("T")

# A call that starts a connection waits this long for it before returning, since a busy caller would
# slow the connecting thread down.
_CONNECT_SECONDS = 0.05


class IOEngine:
    """Reads and writes the memory of other engines, which know it by `key`. It is thread-safe.

    Offsets and sizes are in bytes. A transfer starts at once, whatever is queued on the GPU, and
    its status reports any failure, also that of a bad range. The engine ends when it is garbage
    and its transfers have ended.
    """

    def __init__(self, key: str, config: IOEngineConfig) -> None:
        config = _typed("config", config, IOEngineConfig)
        host = text("host", config.host).strip().strip("[]") or "127.0.0.1"
        port = integer("port", config.port, 0, 65535)
        listen = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        self._agent = Agent(text("key", key), listen)
        self._peers, self._inbound = Peers(self._agent), Inbound(self._agent)
        self._regions: dict[str, Region] = {}
        self._notifies: dict[BackendType, bool] = {}
        self._memory_ids, self._transfer_uids = itertools.count(), itertools.count()

    def get_engine_desc(self) -> EngineDesc:
        """Returns this engine's descriptor, for a peer's `register_remote_engine()`."""
        host, _, port = self._agent.address.rpartition(":")
        return EngineDesc(
            self._agent.name, socket.gethostname(), host.strip("[]"), int(port), os.getpid()
        )

    def create_backend(
        self, type: BackendType, config: RdmaBackendConfig | XgmiBackendConfig | None = None
    ) -> None:
        """Enables transfers. Either type of backend gives them all of mori's links."""
        if _typed("type", type, BackendType) is BackendType.RDMA:
            rdma = _typed("config", config or RdmaBackendConfig(), RdmaBackendConfig)
            self._notifies = self._notifies | {type: bool(rdma.enable_notification)}
        else:
            _typed("config", config or XgmiBackendConfig(), XgmiBackendConfig)
            self._notifies = self._notifies | {type: False}

    def register_remote_engine(self, engine_desc: EngineDesc) -> None:
        """Allows transfers with a remote engine. The first transfer or session connects to it."""
        self._peers.add(_typed("engine_desc", engine_desc, EngineDesc))

    def deregister_remote_engine(self, engine_desc: EngineDesc) -> None:
        """Allows no new transfers with that engine, which can still reach this engine's memory."""
        self._peers.remove(_typed("engine_desc", engine_desc, EngineDesc))

    def register_torch_tensor(self, tensor: torch.Tensor) -> MemoryDesc:
        """Registers a contiguous tensor for transfers, and keeps it until it is deregistered."""
        region = self._agent.register(_typed("tensor", tensor, torch.Tensor))
        desc = MemoryDesc(
            self._agent.name,
            next(self._memory_ids),
            tensor.get_device(),
            tensor.data_ptr(),
            region.nbytes,
            MemoryLocationType.CPU if tensor.is_cpu else MemoryLocationType.GPU,
            region.descriptor().hex(),
        )
        self._regions[desc._region] = region
        return desc

    def register_memory(
        self, ptr: int, size: int, device_id: int, mem_loc: MemoryLocationType
    ) -> MemoryDesc:
        """Registers `size` bytes at the address `ptr`, which you must keep until deregistering.

        On the CPU, `device_id` is ignored.
        """
        return self.register_torch_tensor(tensor_at(ptr, size, device_id, mem_loc))

    def deregister_memory(self, mem_desc: MemoryDesc) -> None:
        """Ends all transfers from and to the memory. Once this returns, none touches the memory."""
        self._own("mem_desc", mem_desc).deregister()
        self._regions.pop(mem_desc._region, None)

    def allocate_transfer_uid(self) -> int:
        """Returns a new id for a transfer, unique within this engine."""
        return next(self._transfer_uids)

    def create_session(self, local_mem: MemoryDesc, remote_mem: MemoryDesc) -> IOEngineSession:
        """Makes a session for two regions. It connects to the remote engine, or else raises."""
        self._ends(local_mem, remote_mem)[1].attach(remote_mem)
        return IOEngineSession(self._post, self.allocate_transfer_uid, local_mem, remote_mem)

    def read(
        self,
        local_mem: MemoryDesc,
        local_offset: int,
        remote_mem: MemoryDesc,
        remote_offset: int,
        size: int,
        transfer_uid: int,
    ) -> TransferStatus:
        """Starts to copy `size` bytes from `remote_mem` to `local_mem`, and returns the status."""
        return self._post(
            "read", local_mem, [local_offset], remote_mem, [remote_offset], [size], transfer_uid
        )

    def write(
        self,
        local_mem: MemoryDesc,
        local_offset: int,
        remote_mem: MemoryDesc,
        remote_offset: int,
        size: int,
        transfer_uid: int,
    ) -> TransferStatus:
        """Starts to copy `size` bytes from `local_mem` to `remote_mem`, and returns the status."""
        return self._post(
            "write", local_mem, [local_offset], remote_mem, [remote_offset], [size], transfer_uid
        )

    def batch_read(
        self,
        local_mems: Sequence[MemoryDesc],
        local_offsets: Sequence[Sequence[int]],
        remote_mems: Sequence[MemoryDesc],
        remote_offsets: Sequence[Sequence[int]],
        sizes: Sequence[Sequence[int]],
        transfer_uids: Sequence[int],
    ) -> list[TransferStatus]:
        """Starts a transfer from each remote region to its local region, and returns the statuses.

        Every argument has an entry for each pair of regions. A pair's offsets and sizes list its
        pieces.
        """
        return self._post_each(
            "read", local_mems, local_offsets, remote_mems, remote_offsets, sizes, transfer_uids
        )

    def batch_write(
        self,
        local_mems: Sequence[MemoryDesc],
        local_offsets: Sequence[Sequence[int]],
        remote_mems: Sequence[MemoryDesc],
        remote_offsets: Sequence[Sequence[int]],
        sizes: Sequence[Sequence[int]],
        transfer_uids: Sequence[int],
    ) -> list[TransferStatus]:
        """Starts a transfer from each local region to its remote region, and returns the statuses.

        Every argument has an entry for each pair of regions. A pair's offsets and sizes list its
        pieces.
        """
        return self._post_each(
            "write", local_mems, local_offsets, remote_mems, remote_offsets, sizes, transfer_uids
        )

    def wait_all(self, statuses: Iterable[TransferStatus], timeout_ms: int = -1) -> StatusCode:
        """Waits until all the transfers have succeeded, or one has failed.

        Returns `SUCCESS`, the code of a failed transfer, or after the timeout `IN_PROGRESS`. A
        timeout of 0 only polls, and a negative one sets no limit. The wait cancels nothing.
        """
        return wait_for(statuses, timeout_ms)

    def pop_inbound_transfer_status(
        self, remote_key: str, transfer_uid: int
    ) -> TransferStatus | None:
        """Returns a successful status, once, when a remote engine's transfer has ended here.

        Otherwise it returns None, without waiting. The remote engine needs an RDMA backend with
        `enable_notification`.
        """
        found = self._inbound.pop(text("remote_key", remote_key), _uid(transfer_uid))
        return status_of(None) if found else None

    def _own(self, name: str, desc: MemoryDesc) -> Region:
        if (region := self._regions.get(_typed(name, desc, MemoryDesc)._region)) is None:
            raise InvalidArgumentError(
                f"{name} is memory {desc.id} of the engine {desc.engine_key!r}, "
                f"and is not registered with {self._agent.name!r}"
            )
        return region

    def _ends(self, local: MemoryDesc, remote: MemoryDesc) -> tuple[Region, Peer]:
        if not self._notifies:
            raise FailedPreconditionError("the engine has no backend; call create_backend() first")
        ours = self._own("local_mem", local)
        return ours, self._peers.owner_of(_typed("remote_mem", remote, MemoryDesc))

    def _post(self, direction: str, *arguments: Any) -> TransferStatus:
        status, connects = self._submit(direction, *arguments)
        if connects:
            wait_until_posted([status], _CONNECT_SECONDS)
        return status

    def _post_each(self, direction: str, *lists: Sequence[Any]) -> list[TransferStatus]:
        _require_one_length("the regions, offsets, sizes and uids", *lists)
        submitted = [self._submit(direction, *each) for each in zip(*lists, strict=True)]
        statuses = [status for status, _ in submitted]
        if any(connects for _, connects in submitted):
            wait_until_posted(statuses, _CONNECT_SECONDS)
        return statuses

    def _submit(
        self,
        direction: str,
        local: MemoryDesc,
        local_offsets: Sequence[int],
        remote: MemoryDesc,
        remote_offsets: Sequence[int],
        sizes: Sequence[int],
        transfer_uid: int,
    ) -> tuple[TransferStatus, bool]:
        """Starts a transfer without waiting for the peer.

        Gives its status, and whether it has started a thread that attaches the remote memory.
        """
        try:
            _require_one_length("the offsets and sizes", local_offsets, remote_offsets, sizes)
            message = notification_of(_uid(transfer_uid))
            ours, peer = self._ends(local, remote)
            if (attached := peer.attached(remote)) is None:
                # The caller can change its lists before the thread reads them.
                local_offsets = int64_array("local_offsets", local_offsets).copy()
                remote_offsets = int64_array("remote_offsets", remote_offsets).copy()
                sizes = int64_array("sizes", sizes).copy()
        except Error as error:
            return status_of(error), False
        notify = message if any(self._notifies.values()) else None
        status = unposted_status() if attached is None else TransferStatus()

        def post(theirs: RemoteRegion | Exception) -> None:
            if isinstance(theirs, Exception):
                return settle(status, theirs)
            try:
                pieces = Pieces(ours, theirs, local_offsets, remote_offsets, sizes)
                transfer = self._agent.prepare(direction, [pieces]).post(notify=notify, after=None)
            except Exception as error:
                return settle(status, error)
            settle(status, transfer, lambda: peer.detach(remote, theirs))

        if attached is None:
            return status, peer.attach_later(remote, post)
        post(attached)
        return status, False


def _typed(name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        raise InvalidArgumentError(f"{name} has type {type(value).__name__}, not {kind.__name__}")
    return value


def _uid(transfer_uid: int) -> int:
    return integer("transfer_uid", transfer_uid, 0, 2**64 - 1)


def _require_one_length(what: str, *lists: object) -> None:
    lengths = [len(each) if isinstance(each, Sized) else "no list" for each in lists]
    if "no list" in lengths or len(set(lengths)) > 1:
        raise InvalidArgumentError(
            f"{what} must be lists of one length, but have: {', '.join(map(str, lengths))}"
        )
