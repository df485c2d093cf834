"""The statuses of other engines' transfers, from their notifications until they are popped."""

import threading

from mori._agent import Agent
from mori._errors import ResourceExhaustedError

# Engines number their transfers consecutively, so each status is stored as one bit in a block of
# uids.
_BLOCK_UIDS = 1024
_MAX_BLOCKS = 1 << 18


def notification_of(transfer_uid: int) -> bytes:
    return transfer_uid.to_bytes(8, "little")


class Inbound:
    """A thread-safe set of unpopped statuses. While it is full, the agent keeps notifications."""

    def __init__(self, agent: Agent) -> None:
        self._agent = agent
        self._lock = threading.Lock()
        self._blocks: dict[tuple[str, int], int] = {}

    def pop(self, key: str, transfer_uid: int) -> bool:
        block, bit = divmod(transfer_uid, _BLOCK_UIDS)
        with self._lock:
            full = len(self._blocks) >= _MAX_BLOCKS
            if not full:
                self._take_notifications()
            bits = self._blocks.pop((key, block), 0)
            if rest := bits & ~(1 << bit):
                self._blocks[key, block] = rest
        if full and rest == bits:
            raise ResourceExhaustedError(
                "too many inbound statuses have not been popped to take in more; pop those, or "
                "turn off enable_notification at their senders"
            )
        return rest != bits

    def _take_notifications(self) -> None:
        for notification in self._agent.notifications():
            if len(notification.message) == 8:
                block, bit = divmod(int.from_bytes(notification.message, "little"), _BLOCK_UIDS)
                self._blocks[notification.peer, block] = (
                    self._blocks.get((notification.peer, block), 0) | 1 << bit
                )
