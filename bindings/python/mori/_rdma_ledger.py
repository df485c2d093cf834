"""Keeps the regions of an RDMA endpoint's requests until those have completed."""

import collections
import dataclasses
import threading


@dataclasses.dataclass(eq=False, slots=True)
class Entry:
    """A request that gives a completion, or with no `id`, a run of sends that give none."""

    id: int | None
    regions: set[object]


class Ledger:
    """Of one endpoint. Its sends complete in order, and so do its receives. It is thread-safe.

    Dropping a region can run any code, so none is dropped under the lock.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A finalizer that polls can run under it.
        self._sends: collections.deque[Entry] = collections.deque()
        self._receives: collections.deque[Entry] = collections.deque()

    def enter(self, requests: list[tuple[bool, int | None, object]]) -> list[Entry]:
        """Before a post: whether each is a receive, its id if it is signaled, and its region."""
        entries = []
        with self._lock:
            for receives, id, region in requests:
                line = self._receives if receives else self._sends
                if id is None and line and line[-1].id is None:
                    line[-1].regions.add(region)
                else:
                    entries.append(Entry(id, {region}))
                    line.append(entries[-1])
        return entries

    def withdraw(self, entries: list[Entry]) -> None:
        """After a post that has started nothing."""
        with self._lock:
            for entry in entries:
                # Another thread may have added to a run, which the next completion ends anyway.
                for line in () if entry.id is None else (self._sends, self._receives):
                    if entry in line:
                        line.remove(entry)

    def complete(self, receives: bool, id: int) -> None:
        """Ends the oldest request with that id, and the unsignaled sends before it."""
        with self._lock:
            line = self._receives if receives else self._sends
            index = next((i for i, entry in enumerate(line) if entry.id == id), -1)
            ended = [line.popleft() for _ in range(index + 1)]
            # Threads that post at once can enter in another order than they reach the NIC.
            line.extendleft(entry for entry in reversed(ended[:-1]) if entry.id is not None)

    def clear(self) -> None:
        """Once the NIC has let go of all requests."""
        with self._lock:
            ended = self._sends, self._receives
            self._sends, self._receives = collections.deque(), collections.deque()
        del ended
