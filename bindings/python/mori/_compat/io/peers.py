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

# The most attached regions of one remote engine. Nothing tells when that engine deregisters memory,
# so the oldest attachment is dropped to make room.
_MAX_ATTACHED = 1 << 14

Continuation = Callable[[RemoteRegion | Exception], None]


class Peer:
    """One remote engine. It is thread-safe, and never waits while it holds its lock."""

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
        """Attaches `memory`. It connects on first use, and again after a connection was lost."""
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
        """Attaches `memory` on a thread, which calls `then`. Returns whether it started one."""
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
        """Drops all attachments if `region` is still one, once a transfer shows its link has
        failed.

        A transfer shows that before the agent reports the peer as lost.
        """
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
                # The whole backlog fails now. Each entry would otherwise wait for the same error in
                # turn.
                with self._lock:
                    waiting, self._backlog = self._backlog, collections.deque()
                for each in then, *(later for _, later in waiting):
                    each(error)
            except Exception as error:
                then(error)
            else:
                then(region)


class Peers:
    """The remote engines, by key. It is thread-safe."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._peers = {agent.name: Peer(agent, None)}

    def add(self, engine: EngineDesc) -> None:
        """Adds an engine. One that was restarted replaces the earlier engine with its key."""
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
