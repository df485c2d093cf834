"""Keeps the regions of an RDMA endpoint's requests until those have completed."""

import collections
import dataclasses
import threading


@dataclasses.dataclass(eq=False, slots=True)
class Entry:
    """A request that gives a completion, or with no `id`, a run of sends that give none."""

    id: int | None
    regions: set[object]


class PendingRequests:
    """One endpoint's requests in flight. Sends complete in order, and so do receives.

    It is thread-safe. Dropping a region can run any code, so none is dropped under the lock.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A finalizer that polls can run under the lock.
        self._sends: collections.deque[Entry] = collections.deque()
        self._receives: collections.deque[Entry] = collections.deque()

    def add(self, requests: list[tuple[bool, int | None, object]]) -> list[Entry]:
        """Records requests before they are posted.

        Each is a tuple: whether it is a receive, its id if it is signaled, and its region.
        """
        entries = []
        with self._lock:
            for receives, id, region in requests:
                queue = self._receives if receives else self._sends
                if id is None and queue and queue[-1].id is None:
                    queue[-1].regions.add(region)
                else:
                    entries.append(Entry(id, {region}))
                    queue.append(entries[-1])
        return entries

    def withdraw(self, entries: list[Entry]) -> None:
        """Removes the entries of a post that has started no request."""
        with self._lock:
            for entry in entries:
                # A run of unsignaled sends stays, since another thread may have added to it. The
                # next completion removes it.
                for queue in () if entry.id is None else (self._sends, self._receives):
                    if entry in queue:
                        queue.remove(entry)

    def complete(self, receives: bool, id: int) -> None:
        """Ends the oldest request with that id, and the unsignaled sends before it."""
        with self._lock:
            queue = self._receives if receives else self._sends
            index = next((i for i, entry in enumerate(queue) if entry.id == id), -1)
            ended = [queue.popleft() for _ in range(index + 1)]
            # Threads that post at once can be recorded in another order than they reach the NIC.
            queue.extendleft(entry for entry in reversed(ended[:-1]) if entry.id is not None)

    def clear(self) -> None:
        """Drops all regions. Call it once the NIC has let go of all requests."""
        with self._lock:
            ended = self._sends, self._receives
            self._sends, self._receives = collections.deque(), collections.deque()
        del ended
