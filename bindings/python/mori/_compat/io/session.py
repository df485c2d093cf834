"""Transfers between one pair of regions."""

from collections.abc import Callable, Sequence

from mori._compat.io.descriptors import MemoryDesc
from mori._compat.io.status import TransferStatus

# Starts a transfer. It takes the direction, the local memory and offsets, the remote memory and
# offsets, the sizes and the transfer's uid.
Post = Callable[
    [str, MemoryDesc, Sequence[int], MemoryDesc, Sequence[int], Sequence[int], int], TransferStatus
]


class IOEngineSession:
    """Transfers between one local and one remote region, from `engine.create_session()`."""

    def __init__(
        self, post: Post, allocate_uid: Callable[[], int], local: MemoryDesc, remote: MemoryDesc
    ) -> None:
        self._post, self._allocate_uid, self._pair = post, allocate_uid, (local, remote)

    def allocate_transfer_uid(self) -> int:
        """Returns a new id for a transfer, unique within the session's engine."""
        return self._allocate_uid()

    def read(
        self, local_offset: int, remote_offset: int, size: int, transfer_uid: int
    ) -> TransferStatus:
        """Starts a transfer of `size` bytes from the remote region to the local one."""
        return self.batch_read([local_offset], [remote_offset], [size], transfer_uid)

    def write(
        self, local_offset: int, remote_offset: int, size: int, transfer_uid: int
    ) -> TransferStatus:
        """Starts a transfer of `size` bytes from the local region to the remote one."""
        return self.batch_write([local_offset], [remote_offset], [size], transfer_uid)

    def batch_read(
        self,
        local_offsets: Sequence[int],
        remote_offsets: Sequence[int],
        sizes: Sequence[int],
        transfer_uid: int,
    ) -> TransferStatus:
        """Starts one transfer of pieces from the remote region to the local one. Returns its
        status.
        """
        local, remote = self._pair
        return self._post("read", local, local_offsets, remote, remote_offsets, sizes, transfer_uid)

    def batch_write(
        self,
        local_offsets: Sequence[int],
        remote_offsets: Sequence[int],
        sizes: Sequence[int],
        transfer_uid: int,
    ) -> TransferStatus:
        """Starts one transfer of pieces from the local region to the remote one. Returns its
        status.
        """
        local, remote = self._pair
        return self._post(
            "write", local, local_offsets, remote, remote_offsets, sizes, transfer_uid
        )
