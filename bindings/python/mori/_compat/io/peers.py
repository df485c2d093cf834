"""The remote engines that an engine knows, and their attached memory."""

import collections
import threading
from collections.abc import Callable

from mori._agent import Agent
from mori._compat.io.descriptors import EngineDesc, MemoryDesc
from mori._errors import (
    FailedPreconditionError,
    InvalidArgumentError,
    PeerLostError,
    TimeoutError,
)
from mori._regions import RemoteRegion

# Of one engine. Nothing tells when it deregisters memory, so the oldest attachments make room.
_MAX_ATTACHED = 1 << 14

Continuation = Callable[[RemoteRegion | Exception], None]


class Peer:
    """One remote engine. It is thread-safe, and holds its lock over nothing that waits."""

    def __init__(self, agent: Agent, desc: EngineDesc | None) -> None:
        self.desc = desc
        self._agent = agent
        self._lock = threading.Lock()
        self._regions: dict[str, RemoteRegion] = {}
        self._backlog: collections.deque[tuple[MemoryDesc, Continuation]] = collections.deque()
        self._worker: threading.Thread | None = None

    def attached(self, memory: MemoryDesc) -> RemoteRegion | None:
        return self._regions.get(memory._region)

    def attach(self, memory: MemoryDesc) -> RemoteRegion:
        """It connects on first use, and again after a connection was lost."""
        if (region := self.attached(memory)) is None:
            try:
                descriptor = bytes.fromhex(memory._region)
            except ValueError:
                raise InvalidArgumentError("the remote MemoryDesc is damaged") from None
            region = self._agent.attach(descriptor)
            with self._lock:
                self._regions[memory._region] = region
                if len(self._regions) > _MAX_ATTACHED:
                    del self._regions[next(iter(self._regions))]
        return region

    def attach_later(self, memory: MemoryDesc, then: Continuation) -> bool:
        """The same on a thread, which calls `then`. Returns whether nothing else was waiting."""
        with self._lock:
            self._backlog.append((memory, then))
            if self._worker is not None and self._worker.is_alive():
                return False
            self._worker = threading.Thread(target=self._work, name="mori-attach", daemon=False)
            try:
                self._worker.start()
                return True
            except RuntimeError:  # The process has no thread to spare, or is ending.
                self._worker = None
        self._work()
        return True

    def detach(self, memory: MemoryDesc, region: RemoteRegion) -> None:
        """For a region whose link has failed, which shows before the agent reports the loss."""
        if self.attached(memory) is region:
            self.detach_all()

    def detach_all(self) -> None:
        with self._lock:
            regions, self._regions = self._regions, {}
        del regions  # outside the lock

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._backlog:
                    self._worker = None
                    return
                memory, then = self._backlog.popleft()
            try:
                region = self.attach(memory)
            except (TimeoutError, PeerLostError) as error:
                # All that have waited for this engine meanwhile would only fare alike, in turn.
                with self._lock:
                    waiting, self._backlog = self._backlog, collections.deque()
                for each in then, *(later for _, later in waiting):
                    each(error)
            except Exception as error:
                then(error)
            else:
                then(region)


class Peers:
    """By engine key. It is thread-safe."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._peers = {agent.name: Peer(agent, None)}

    def add(self, engine: EngineDesc) -> None:
        """One that was restarted replaces the earlier one of its key."""
        if (known := self._peers.get(engine.key)) is None or known.desc != engine:
            self._peers[engine.key] = Peer(self._agent, engine)

    def remove(self, engine: EngineDesc) -> None:
        self._peers.pop(engine.key, None)

    def owner_of(self, memory: MemoryDesc) -> Peer:
        for lost in self._agent.lost_peers():
            if (peer := self._peers.get(lost.peer)) is not None:
                peer.detach_all()
        if (peer := self._peers.get(memory.engine_key)) is None:
            raise FailedPreconditionError(
                f"the remote memory is of the engine {memory.engine_key!r}, which has not been "
                "given to register_remote_engine()"
            )
        return peer
