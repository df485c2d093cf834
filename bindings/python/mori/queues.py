"""Sets up endpoints whose requests your own kernels post. docs/queues.md is the guide.

Each side opens a `Context`, registers arrays, and makes an `Endpoint`. It gives the other its
endpoint's handle and its regions' remote addresses, by any means. A kernel that includes
mori_device.h then takes the endpoint's view and the addresses by value. All objects are
thread-safe, and can be closed in any order.
"""

import struct
from collections.abc import Iterable
from dataclasses import dataclass

from mori import _core, _regions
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
)
from mori._arrays import NUMPY, Array, adopt
from mori._closing import Closing
from mori._devices import Device
from mori.rdma import _ACCESS

__all__ = ["Address", "AgentEndpoint", "Context", "Endpoint", "Region"]


@dataclass(frozen=True, slots=True)
class Address:
    """Registered memory, as a request names it. `bytes()` of it is a `mori::QueueAddress`."""

    address: int
    key: int

    def at(self, offset: int) -> "Address":
        """Returns the address `offset` bytes further on."""
        return Address(self.address + integer("offset", offset, 0, INT64_MAX), self.key)

    def __bytes__(self) -> bytes:
        return struct.pack("=QI4x", self.address, self.key)


class Region(Closing):
    """A registered array, from `context.register()`. Keep it until its requests have completed.

    It keeps the array's memory. A request that names it once it is closed or garbage fails.
    """

    def __init__(self, handle: _core.QueueRegion) -> None:
        self._handle = handle

    @property
    def local(self) -> Address:
        """The address of the region's first byte, for this side's requests."""
        return Address(*self._handle.addresses()[0])

    @property
    def remote(self) -> Address:
        """The address of the first byte for a peer's requests. It lets any peer in, so it is a
        secret.
        """
        return Address(*self._handle.addresses()[1])

    def close(self) -> None:
        """Deregisters the region. After that, no request of either side reaches the array."""
        self._handle.close()


class Context(Closing):
    """Opens the nearest NIC for the kernels of `device`. Its regions work with its endpoints.

    The endpoints use TCP if there is no NIC, if `nic` is false, or if MORI_TRANSPORT is tcp, and
    then reach only others that use TCP. If MORI_RDMA_DEVICES or MORI_TRANSPORT asks for a NIC, a
    missing NIC is an error.
    """

    def __init__(self, device: object = "cpu", *, nic: bool = True) -> None:
        self._handle = _core.QueueContext.open(Device(device).name, bool(nic))

    def register(self, array: Array, access: str = "read-write") -> Region:
        """Lets requests reach a contiguous array, on the host or a GPU.

        `access` is "read-write", "read-only" or "local". With "read-only" no request writes the
        array, and with "local" only this side's requests reach it. If the NIC cannot reach the
        array with one key, the call raises UnsupportedError.
        """
        code = keyword("access", access, _ACCESS)
        library, own = adopt("array", array)
        device = "cpu" if library is NUMPY else Device(own.device).name
        return Region(self._handle.register(own, device, code))

    def close(self) -> None:
        """Releases the context. Its regions and endpoints stay usable."""
        self._handle.close()


class _Queues(Closing):
    _handle: _core.QueueEndpoint

    def view(self, layout_version: int) -> bytes:
        """Returns a `mori::QueueView`, for a kernel whose headers have that MORI_LAYOUT_VERSION.

        The view keeps nothing alive, so hold on to the endpoint until the kernel has ended.
        """
        return self._handle.view(integer("layout_version", layout_version))

    def check(self) -> None:
        """Raises the first failure that a kernel has met, or an abort. It waits for nothing."""
        self._handle.check()

    def abort(self) -> None:
        """Fails the endpoint, so that kernels stop waiting."""
        self._handle.abort()

    def close(self) -> None:
        """Ends the endpoint and its requests. The kernels that have its view must have ended."""
        self._handle.close()


class Endpoint(_Queues):
    """One end of a reliable connection that kernels post to. Its first failure sticks.

    By default both depths are 256, and a kernel waits for MORI_TIMEOUT. With `direct` the NIC reads
    the queues, and otherwise a host thread does; by default MORI_GPU_QUEUES decides. Without a NIC,
    the endpoint waits for its peer on `listen`. `traffic_class`, `service_level` and `gid_index`
    are those of a `mori.rdma.Endpoint`.
    """

    def __init__(
        self,
        context: Context,
        *,
        timeout: Seconds | None = None,
        send_depth: int | None = None,
        receive_depth: int | None = None,
        direct: bool | None = None,
        listen: str = "127.0.0.1:0",
        traffic_class: int | None = None,
        service_level: int | None = None,
        gid_index: int | None = None,
    ) -> None:
        self._handle = instance("context", context, Context)._handle.endpoint(
            0 if timeout is None else milliseconds(timeout),
            text("listen", listen),
            positive_or_default("send_depth", send_depth),
            positive_or_default("receive_depth", receive_depth),
            None if traffic_class is None else integer("traffic_class", traffic_class),
            None if service_level is None else integer("service_level", service_level),
            None if gid_index is None else integer("gid_index", gid_index),
            None if direct is None else bool(direct),
        )

    def handle(self) -> bytes:
        """Returns the bytes for the peer endpoint's `connect()`. They are a secret."""
        return self._handle.handle()

    def connect(self, handle: bytes) -> None:
        """Connects to the endpoint of `handle`. Both sides do so before their kernels post."""
        self._handle.connect(binary("handle", handle))


class AgentEndpoint(_Queues):
    """Lets the kernels of `device` reach an agent's regions, and one or more of one peer's.

    The attributes `local` and `remote` have the address of each region's first byte. The endpoint
    keeps the regions alive, and has no sends or receives. By default it has a depth of 256, and a
    kernel waits for the agent's timeout.
    """

    def __init__(
        self,
        local: Iterable[_regions.Region],
        remote: Iterable[_regions.RemoteRegion],
        *,
        device: object = "cpu",
        depth: int | None = None,
        timeout: Seconds | None = None,
    ) -> None:
        ours = [instance("a local region", one, _regions.Region) for one in listed("local", local)]
        theirs = [
            instance("a remote region", one, _regions.RemoteRegion)
            for one in listed("remote", remote)
        ]
        self._handle, addresses = _core.QueueEndpoint.on_regions(
            Device(device).name,
            [one._handle for one in ours],
            [one._handle for one in theirs],
            positive_or_default("depth", depth),
            0 if timeout is None else milliseconds(timeout),
        )
        self._regions = ours, theirs
        self.local = tuple(Address(*fields) for fields in addresses[: len(ours)])
        self.remote = tuple(Address(*fields) for fields in addresses[len(ours) :])

    def close(self) -> None:
        """Ends the endpoint and drops its regions. Kernels with its view must have ended."""
        super().close()
        self._regions = [], []
