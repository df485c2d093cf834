"""The remote engines that an engine knows: their attached memory, and their notifications."""

import threading

from mori._agent import Agent
from mori._errors import FailedPreconditionError, InvalidArgumentError
from mori._regions import RemoteRegion
from mori.io._descriptors import EngineDesc, MemoryDesc


def notification_of(transfer_uid: int) -> bytes:
    return transfer_uid.to_bytes(8, "little")


class Peers:
    """It is thread-safe, and holds its lock over nothing that waits for a peer."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._lock = threading.Lock()
        self._attached: dict[str, dict[str, RemoteRegion]] = {agent.name: {}}  # by engine key
        self._inbound: set[tuple[str, bytes]] = set()

    def add(self, engine: EngineDesc) -> None:
        with self._lock:
            self._attached.setdefault(engine.key, {})

    def remove(self, engine: EngineDesc) -> None:
        with self._lock:
            self._attached.pop(engine.key, None)

    def region(self, memory: MemoryDesc) -> RemoteRegion:
        """It connects on first use, and again after a connection was lost."""
        with self._lock:
            for lost in self._agent.lost_peers():
                if lost.peer in self._attached:
                    self._attached[lost.peer] = {}
            regions = self._attached.get(memory.engine_key)
        if regions is None:
            raise FailedPreconditionError(
                f"the remote memory is of the engine {memory.engine_key!r}, which has not been "
                "given to register_remote_engine()"
            )
        if (region := regions.get(memory._region)) is None:
            region = regions.setdefault(memory._region, self._attach(memory))
        return region

    def detach(self, memory: MemoryDesc, region: RemoteRegion) -> None:
        """For a region whose link has failed, which shows before the agent reports the loss."""
        with self._lock:
            if self._attached.get(memory.engine_key, {}).get(memory._region) is region:
                self._attached[memory.engine_key] = {}

    def pop_inbound(self, key: str, transfer_uid: int) -> bool:
        wanted = key, notification_of(transfer_uid)
        with self._lock:
            self._inbound.update((told.peer, told.message) for told in self._agent.notifications())
            found = wanted in self._inbound
            self._inbound.discard(wanted)
        return found

    def _attach(self, memory: MemoryDesc) -> RemoteRegion:
        try:
            descriptor = bytes.fromhex(memory._region)
        except ValueError:
            raise InvalidArgumentError("the remote MemoryDesc is damaged") from None
        return self._agent.attach(descriptor)
