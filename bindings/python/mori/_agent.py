"""The transfer engine's agent. docs/transfers.md is the guide."""

import dataclasses
import weakref
from collections.abc import Iterable

from mori import _constants as c
from mori import _core, _deferred_free, _in_flight
from mori._arguments import (
    INT64_MAX,
    Seconds,
    binary,
    decoded,
    encoded,
    instance,
    integer,
    keyword,
    milliseconds,
    positive_or_default,
    text,
    wait_milliseconds,
)
from mori._arrays import NUMPY, Array, adopt
from mori._closing import Closing
from mori._counters import Counters
from mori._devices import Device
from mori._errors import Error, InvalidArgumentError, error_of
from mori._regions import Region, RemoteRegion
from mori._transfers import Batch, Integers, Pieces, Transfer

_LINK_CHOICES = {
    "auto": c.MORI_LINK_CHOICE_AUTO,
    "local": c.MORI_LINK_CHOICE_LOCAL,
    "verbs": c.MORI_LINK_CHOICE_VERBS,
    "tcp": c.MORI_LINK_CHOICE_TCP,
    "libfabric": c.MORI_LINK_CHOICE_LIBFABRIC,
}
_LINKS = {
    c.MORI_LINK_MAPPED: "mapped",
    c.MORI_LINK_CROSS_MEMORY: "cross-memory",
    c.MORI_LINK_VERBS: "verbs",
    c.MORI_LINK_TCP: "tcp",
    c.MORI_LINK_LOCAL_SOCKET: "local-socket",
    c.MORI_LINK_LIBFABRIC: "libfabric",
}


@dataclasses.dataclass(frozen=True, slots=True)
class Notification:
    """A message from a peer, as `Agent.notifications()` returns it. `peer` is the sender's name."""

    peer: str
    message: bytes


@dataclasses.dataclass(frozen=True, slots=True)
class LostPeer:
    """A peer that has died or closed, as `Agent.lost_peers()` returns it. `peer` is its name."""

    peer: str
    reason: Error


def _token(token: str | None) -> bytes:
    secret = b"" if token is None else encoded("token", token)
    if b"\0" in secret:
        raise InvalidArgumentError("token has a null character")
    return secret


def _alive(regions: "weakref.WeakValueDictionary[int, Region]") -> list[Region]:
    """Lists the regions that still exist. Other threads can add to `regions` meanwhile."""
    return [region for watch in regions.valuerefs() if (region := watch()) is not None]


class Agent(Closing):
    """Reads and writes the memory of programs that come and go. It is thread-safe.

    Peers know it by `name`, so give each agent its own. For peers on other machines, `listen` on
    one of this machine's addresses, or on 0.0.0.0 or [::] for all. Peers without a descriptor must
    know `token`: by default MORI_TOKEN, or else a random one. It never leaves the process.

    `link` is "auto", or the only kind of link to use: "local", "verbs", "libfabric" or "tcp".
    `timeout` is for a peer that makes no progress, in seconds: by default MORI_TIMEOUT, or else
    120. `rdma_devices` selects NICs as MORI_RDMA_DEVICES does, and `queue_depth` is the depth of
    each RDMA connection, by default 256.
    """

    def __init__(
        self,
        name: str | bytes,
        listen: str = "127.0.0.1:0",
        *,
        token: str | None = None,
        link: str = "auto",
        timeout: Seconds | None = None,
        rdma_devices: str | None = None,
        queue_depth: int | None = None,
    ) -> None:
        self._handle = _core.Agent.create(
            encoded("name", name),
            text("listen", listen),
            _token(token),
            0 if timeout is None else milliseconds(timeout),
            "" if rdma_devices is None else text("rdma_devices", rdma_devices),
            keyword("link", link, _LINK_CHOICES),
            positive_or_default("queue_depth", queue_depth),
        )
        self._name, self._address, self._token = map(decoded, self._handle.info())
        self._registered: weakref.WeakValueDictionary[int, Region] = weakref.WeakValueDictionary()
        self._writable_tensors: weakref.WeakValueDictionary[int, Region]
        self._writable_tensors = weakref.WeakValueDictionary()
        self._withheld: list[Notification] = []
        # At exit, peers must be shut out before the interpreter frees the arrays.
        self._finalizer = weakref.finalize(self, self._handle.close)
        _in_flight.finish_at_exit()

    @property
    def name(self) -> str:
        """The name by which peers know this agent."""
        return self._name

    @property
    def address(self) -> str:
        """The host and port where peers reach this agent, for their `connect()`."""
        return self._address

    @property
    def token(self) -> str:
        """The secret that peers must present to this agent."""
        return self._token

    def register(self, array: Array, *, writable: bool = True) -> Region:
        """Lets transfers reach a contiguous array, on the host or a GPU.

        Unless the region is `writable`, neither a peer's write nor this agent's read changes it.
        """
        library, own = adopt("array", array)
        device = Device("cpu" if library is NUMPY else own.device)
        handle = self._handle.register(own, device.name, bool(writable))
        region = Region(self, handle, device, allocated=False)
        self._registered[id(region)] = region
        if writable and library is not NUMPY:
            self._writable_tensors[id(region)] = region
        return region

    def allocate(self, nbytes: int, *, device: object = "cpu", writable: bool = True) -> Region:
        """Allocates a region of zeroed memory on `device`.

        On the host, peers of this node copy such memory fastest. Unless the region is `writable`,
        neither a peer's write nor this agent's read changes it.
        """
        own, nbytes = Device(device), integer("nbytes", nbytes, 0, INT64_MAX)
        _deferred_free.release_idle()
        handle = self._handle.allocate(nbytes, own.name, bool(writable))
        return Region(self, handle, own, allocated=True)

    def attach(self, descriptor: bytes) -> RemoteRegion:
        """Opens a peer's region from its descriptor, and connects to that peer if necessary."""
        return RemoteRegion(self._handle.attach(binary("descriptor", descriptor)))

    def connect(self, address: str, *, token: str | None = None) -> str:
        """Connects to the agent at `address`, for notifications, and returns that agent's name.

        This user's agents on this node need no token. For others, `token` is by default the one
        that this agent was given.
        """
        return decoded(self._handle.connect(text("address", address), _token(token)))

    def link(self, local: Region, remote: RemoteRegion) -> str:
        """Names the link that a transfer between the two regions takes now.

        That is "mapped", "cross-memory", "local-socket", "verbs", "libfabric" or "tcp".
        """
        ours, theirs = instance("local", local, Region), instance("remote", remote, RemoteRegion)
        return _LINKS[self._handle.link(ours._handle, theirs._handle)]

    def prepare(self, direction: str, parts: Iterable[Pieces]) -> Batch:
        """Makes a batch to "write" or "read", over any regions of this agent and of one peer.

        Pieces move in any order, and so do transfers. Within one process, a batch that overwrites
        its own sources reads them first.
        """
        return Batch(self._handle, direction, parts)

    def write(
        self,
        local: Region,
        remote: RemoteRegion,
        local_offsets: Integers,
        remote_offsets: Integers,
        sizes: Integers,
        *,
        notify: bytes | str | None = None,
        after: object = "current",
    ) -> Transfer:
        """Starts a transfer that copies pieces of `local` to `remote`.

        Offsets and sizes are in bytes, and a single size applies to all pieces. `Batch.post()`
        explains `notify` and `after`.
        """
        pieces = Pieces(local, remote, local_offsets, remote_offsets, sizes)
        return self.prepare("write", [pieces]).post(notify=notify, after=after)

    def read(
        self,
        local: Region,
        remote: RemoteRegion,
        local_offsets: Integers,
        remote_offsets: Integers,
        sizes: Integers,
        *,
        notify: bytes | str | None = None,
        after: object = "current",
    ) -> Transfer:
        """Starts a transfer that copies pieces of `remote` to `local`.

        Offsets and sizes are in bytes, and a single size applies to all pieces. `Batch.post()`
        explains `notify` and `after`.
        """
        pieces = Pieces(local, remote, local_offsets, remote_offsets, sizes)
        return self.prepare("read", [pieces]).post(notify=notify, after=after)

    def notify(self, peer: str | bytes, message: bytes | str) -> None:
        """Sends a message of up to 1 MiB to a peer, and waits until the peer has it.

        Either side must have connected to the other. The call raises ResourceExhaustedError if the
        peer has left too many messages unread. A stopped peer holds the call up for the agent's
        timeout, so a loop that must go on makes it from another thread.
        """
        self._handle.notify(encoded("peer", peer), encoded("message", message))

    def notifications(self, timeout: Seconds = 0) -> list[Notification]:
        """Takes all notifications that have arrived, waiting up to `timeout` if there is none.

        If a tensor that is registered as writable has been given other memory, as by `.data =`,
        peers no longer write to it. The call then raises FailedPreconditionError, and keeps the
        notifications until that region is deregistered.
        """
        limit = wait_milliseconds(timeout)
        if self._withheld:  # Newer notifications stay in the agent's bounded inbox.
            self._check_tensors()
        taken = self._handle.notifications(0 if self._withheld else limit)
        earlier, self._withheld = self._withheld, []
        arrived = earlier + [Notification(decoded(peer), message) for peer, message, _ in taken]
        try:
            if arrived:
                self._check_tensors()
        except Error:
            self._withheld += arrived
            raise
        return arrived

    def _check_tensors(self) -> None:
        for region in _alive(self._writable_tensors):
            region._handle.check(False)

    def lost_peers(self, timeout: Seconds = 0) -> list[LostPeer]:
        """Takes the list of peers that have died or closed, waiting up to `timeout` if it is empty.

        Once a peer is listed, none of its writes lands in this agent's memory any more.
        """
        taken = self._handle.lost_peers(wait_milliseconds(timeout))
        return [LostPeer(decoded(peer), error_of(status, why, -1)) for peer, why, status in taken]

    def revoke(self, peer: str | bytes) -> None:
        """Shuts agents named `peer` out of this agent's memory, until they attach a newer
        descriptor.

        The call can time out on a peer of this node that has stopped in a copy, and can then be
        tried again.
        """
        self._handle.revoke(encoded("peer", peer))

    def counters(self, peer: str | bytes) -> Counters:
        """Returns the counts of transfers with a connected peer, since the peer connected."""
        return Counters(*self._handle.counters(encoded("peer", peer)))

    def close(self) -> None:
        """Ends the agent: fails its transfers and waits, and deregisters its regions."""
        self._finalizer.detach()
        self._handle.close()
        for region in _alive(self._registered):
            region.deregister()
