"""RDMA between any two processes, with no communicator. docs/verbs.md is the guide.

Each side opens a `Context`, registers arrays, and makes an `Endpoint` on a `Queue`. It gives the
other its endpoint's handle and its regions' descriptors, by any means. Then it posts requests, and
polls for their completions. All objects are thread-safe, and can be closed in any order.
"""

import threading
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

from mori import _constants as c
from mori import _core
from mori._arguments import (
    INT64_MAX,
    Seconds,
    binary,
    instance,
    integer,
    keyword,
    listed,
    milliseconds,
    positive_or_default,
    text,
    wait_milliseconds,
)
from mori._arrays import NUMPY, Array, adopt
from mori._closing import Closing
from mori._devices import Device
from mori._errors import Error, error_of
from mori._rdma_pending import PendingRequests

__all__ = [
    "Completion",
    "Context",
    "Endpoint",
    "Port",
    "Queue",
    "Region",
    "RemoteRegion",
    "Request",
    "ports",
]

_ACCESS = {
    "read-write": c.MORI_RDMA_ACCESS_READ_WRITE,
    "read-only": c.MORI_RDMA_ACCESS_READ_ONLY,
    "local": c.MORI_RDMA_ACCESS_LOCAL,
}
_OPS = {
    "send": c.MORI_RDMA_SEND,
    "receive": c.MORI_RDMA_RECEIVE,
    "write": c.MORI_RDMA_WRITE,
    "write-with-immediate": c.MORI_RDMA_WRITE_WITH_IMMEDIATE,
    "read": c.MORI_RDMA_READ,
    "fetch-add": c.MORI_RDMA_FETCH_ADD,
    "compare-swap": c.MORI_RDMA_COMPARE_SWAP,
}
_OP_NAMES = {code: name for name, code in _OPS.items()}
_UINT64_MAX = 2**64 - 1


def _word(name: str, value: object) -> int:
    return integer(name, value, -(2**63), _UINT64_MAX) & _UINT64_MAX


@dataclass(frozen=True)
class Port:
    """An RDMA port that is up, and its device's limits.

    mori splits a request above `max_message_bytes`, and a region above `max_region_bytes`.
    """

    device: str
    number: int
    ethernet: bool
    atomics: bool
    megabits_per_second: int
    mtu: int
    max_depth: int
    max_endpoints: int
    max_message_bytes: int
    max_region_bytes: int


def ports(near: object = "cpu") -> list[Port]:
    """Lists the RDMA ports that are up and that MORI_RDMA_DEVICES allows.

    If `near` is a GPU, the best ports for it come first. Where there is no port, a
    FailedPreconditionError says why.
    """
    return [Port(*fields) for fields in _core.rdma_ports(Device(near).name)]


class Region(Closing):
    """A registered array, from `context.register()`. It keeps the array's memory.

    It is deregistered when it is closed, or when it is garbage and its requests have completed.
    """

    def __init__(self, handle: _core.RdmaRegion) -> None:
        self._handle = handle

    @property
    def nbytes(self) -> int:
        """The size of the region in bytes."""
        return self._handle.nbytes

    def descriptor(self) -> bytes:
        """Returns the bytes for a peer's `RemoteRegion`. They let any peer in, so they are a
        secret.
        """
        return self._handle.descriptor()

    def close(self) -> None:
        """Deregisters the region, at once or when another thread's call that uses it returns."""
        self._handle.close()


class RemoteRegion:
    """A peer's region, made from the bytes of that `Region.descriptor()`."""

    def __init__(self, descriptor: bytes) -> None:
        self._handle = _core.RdmaRemote(binary("descriptor", descriptor))

    @property
    def nbytes(self) -> int:
        """The size of the region in bytes."""
        return self._handle.nbytes()


class Context(Closing):
    """An open RDMA device. Its regions work with its endpoints.

    `name` is such as "mlx5_0", and by default that of the first of `ports()`.
    """

    def __init__(self, name: str | None = None) -> None:
        self._handle = _core.RdmaContext.open(None if name is None else text("name", name))

    def register(self, array: Array, access: str = "read-write") -> Region:
        """Lets the NIC reach a contiguous array, on the host or a GPU.

        `access` is "read-write", "read-only" or "local". With "read-only" no request writes the
        array, and with "local" only this side's requests reach it. If the NIC cannot reach a GPU's
        memory, the call raises UnsupportedError.
        """
        code = keyword("access", access, _ACCESS)
        library, own = adopt("array", array)
        device = "cpu" if library is NUMPY else Device(own.device).name
        return Region(self._handle.register(own, device, code))

    def close(self) -> None:
        """Releases the context. Its regions, queues and endpoints stay usable."""
        self._handle.close()


class Request:
    """One operation, which can be posted any number of times.

    `op` is "send", "receive", "write", "write-with-immediate", "read", "fetch-add" or
    "compare-swap". All but the first two have a `remote`. Offsets are in bytes, and `nbytes` is by
    default the rest of `local`. For a send or write of up to the endpoint's `inline_bytes`, `local`
    can be a `bytes` object.

    A write with immediate also completes one of the peer's receives. The atomics add or swap in
    `operand` at an aligned 64-bit word, and put the word's old value in `local`. A request that is
    not `signaled` gives a completion only if it fails or is a receive. A `fenced` request starts
    when earlier reads and atomics have completed.
    """

    __slots__ = ("_entry", "_fields")

    def __init__(
        self,
        op: str,
        local: Region | bytes | None = None,
        remote: RemoteRegion | None = None,
        *,
        nbytes: int | None = None,
        local_offset: int = 0,
        remote_offset: int = 0,
        operand: int = 0,
        expected: int = 0,
        immediate: int = 0,
        signaled: bool = True,
        fenced: bool = False,
        id: int = 0,
    ) -> None:
        code = keyword("op", op, _OPS)
        source: object
        if isinstance(local, bytes):
            source, size = local, len(local)
        elif local is None:
            source, size = None, 0
        else:
            source, size = instance("local", local, Region)._handle, local.nbytes
        offset = integer("local_offset", local_offset, 0, size)
        if nbytes is None:
            nbytes = 8 if code >= _OPS["fetch-add"] else size - offset
        self._fields = (
            code,
            (0 if signaled else c.MORI_RDMA_REQUEST_UNSIGNALED)
            | (c.MORI_RDMA_REQUEST_FENCED if fenced else 0),
            integer("id", id, 0, _UINT64_MAX),
            integer("nbytes", nbytes, 0, size - offset),
            source,
            offset,
            None if remote is None else instance("remote", remote, RemoteRegion)._handle,
            integer("remote_offset", remote_offset, 0, INT64_MAX),
            _word("operand", operand),
            _word("expected", expected),
            integer("immediate", immediate, 0, 2**32 - 1),
        )
        receives = code == _OPS["receive"]
        region = source if isinstance(local, Region) else None
        self._entry = receives, self._fields[2] if signaled or receives else None, region


@dataclass(frozen=True, slots=True)
class Completion:
    """How a request has ended. `error` is None if it has succeeded.

    `endpoint` is the `number` of the request's endpoint. `nbytes` were moved, which for a receive
    is the length of the message. A receive has an `immediate` if a write with immediate has
    completed it.
    """

    id: int
    op: str
    endpoint: int
    nbytes: int
    immediate: int | None
    error: Error | None


class Queue(Closing):
    """A completion queue, for any number of endpoints. It never overflows.

    `entries` is by default 4096. Where the device can, the queue grows with its endpoints' depths.
    """

    def __init__(self, context: Context, entries: int | None = None) -> None:
        self._handle = _core.RdmaQueue(
            instance("context", context, Context)._handle, positive_or_default("entries", entries)
        )
        self._pending_by_endpoint: weakref.WeakValueDictionary[int, PendingRequests] = (
            weakref.WeakValueDictionary()
        )

    def poll(self, timeout: Seconds = 0, limit: int = 64) -> list[Completion]:
        """Takes up to `limit` completions, waiting up to `timeout` if none is ready.

        Ctrl-C ends only the wait.
        """
        taken = self._handle.poll(integer("limit", limit, 1, 1 << 20), wait_milliseconds(timeout))
        for id, op, endpoint, *_ in taken:
            if (pending := self._pending_by_endpoint.get(endpoint)) is not None:
                pending.complete(op == _OPS["receive"], id)
        return [
            Completion(
                id,
                _OP_NAMES[op],
                endpoint,
                nbytes,
                immediate,
                error_of(status, message, -1) if status else None,
            )
            for id, op, endpoint, nbytes, immediate, status, message in taken
        ]

    def arm(self) -> int:
        """Returns a file descriptor for an event loop to wait on, which is always the same.

        The descriptor becomes readable when there may be a completion, also one from before this
        call. Then poll, and arm again.
        """
        return self._handle.arm()

    def close(self) -> None:
        """Releases the queue, which can then no longer be polled."""
        self._handle.close()


class Endpoint(Closing):
    """One end of a reliable connection, on the context of `queue`, where its completions go.

    Its first failure sticks, and fails all its requests. By default it is on the first port that
    is up, has depths of 256 and 64 inline bytes, uses the best GID that the peer can reach, and
    waits for the peer for MORI_TIMEOUT. Sizes are lowered to what the device has. The defaults of
    `traffic_class`, `service_level` and `gid_index` come from MORI_RDMA_TC and its like.
    """

    def __init__(
        self,
        queue: Queue,
        *,
        timeout: Seconds | None = None,
        port: int | None = None,
        send_depth: int | None = None,
        receive_depth: int | None = None,
        inline_bytes: int | None = None,
        traffic_class: int | None = None,
        service_level: int | None = None,
        gid_index: int | None = None,
    ) -> None:
        self._handle = instance("queue", queue, Queue)._handle.endpoint(
            0 if timeout is None else milliseconds(timeout),
            positive_or_default("port", port),
            positive_or_default("send_depth", send_depth),
            positive_or_default("receive_depth", receive_depth),
            positive_or_default("inline_bytes", inline_bytes),
            None if traffic_class is None else integer("traffic_class", traffic_class),
            None if service_level is None else integer("service_level", service_level),
            None if gid_index is None else integer("gid_index", gid_index),
        )
        # After the handle, so that the NIC has stopped when garbage drops the regions.
        self._pending = queue._pending_by_endpoint[self.number] = PendingRequests()

    @property
    def number(self) -> int:
        """The number that identifies this endpoint in its completions."""
        return self._handle.info()[1]

    @property
    def inline_bytes(self) -> int:
        """The most bytes that a send or write can take from a `bytes` object, without a region."""
        return self._handle.info()[2]

    def handle(self) -> bytes:
        """Returns the bytes for the peer endpoint's `connect()`."""
        return self._handle.info()[0]

    def connect(self, handle: bytes) -> None:
        """Connects to the endpoint of `handle`, without waiting. Both sides must call this."""
        self._handle.connect(binary("handle", handle))

    def post(self, requests: Request | Iterable[Request]) -> None:
        """Starts the requests in order. A mori.Error means that none has started.

        Their memory is the NIC's until they have completed, or a later request has. While the send
        queue is full the call waits, and a timeout or Ctrl-C then fails the endpoint. Receives
        never wait, and can be posted before connecting.
        """
        batch = [requests] if isinstance(requests, Request) else listed("requests", requests)
        fields = tuple(instance("a request", one, Request)._fields for one in batch)
        entries = self._pending.add([one._entry for one in batch])
        try:
            self._handle.post(fields)
        except Error:
            self._pending.withdraw(entries)
            raise

    def execute(self, request: Request) -> None:
        """Posts any request but a receive, and waits for it. The queue gets no completion."""
        fields = instance("request", request, Request)._fields
        # A negative id differs from all of the user's. The request is recorded because its success
        # also completes the unsignaled sends before it.
        id = -threading.get_ident()
        entries = self._pending.add([(False, id, None)])
        try:
            self._handle.execute(fields)
        except BaseException:
            self._pending.withdraw(entries)
            raise
        self._pending.complete(False, id)

    def check(self) -> None:
        """Raises the endpoint's failure, if it has one, and waits for nothing."""
        self._handle.check()

    def abort(self) -> None:
        """Fails the endpoint, so that its requests complete without waiting for the peer."""
        self._handle.abort()

    def close(self) -> None:
        """Ends the endpoint. Its requests let go of their memory, and give no completions."""
        self._handle.close()
        self._pending.clear()
