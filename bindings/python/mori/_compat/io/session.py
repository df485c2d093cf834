"""Transfers between one pair of regions."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from mori._compat.io.descriptors import MemoryDesc
from mori._compat.io.status import TransferStatus

if TYPE_CHECKING:
    from mori._compat.io.engine import IOEngine


class IOEngineSession:
    """From `engine.create_session()`. Its calls are the engine's, without the two regions."""

    def __init__(self, engine: "IOEngine", local: MemoryDesc, remote: MemoryDesc) -> None:
        self._engine, self._pair = engine, (local, remote)

    def allocate_transfer_uid(self) -> int:
        return self._engine.allocate_transfer_uid()

    def read(
        self, local_offset: int, remote_offset: int, size: int, transfer_uid: int
    ) -> TransferStatus:
        return self.batch_read([local_offset], [remote_offset], [size], transfer_uid)

    def write(
        self, local_offset: int, remote_offset: int, size: int, transfer_uid: int
    ) -> TransferStatus:
        return self.batch_write([local_offset], [remote_offset], [size], transfer_uid)

    def batch_read(
        self,
        local_offsets: Sequence[int],
        remote_offsets: Sequence[int],
        sizes: Sequence[int],
        transfer_uid: int,
    ) -> TransferStatus:
        local, remote = self._pair
        return self._engine._post(
            "read", local, local_offsets, remote, remote_offsets, sizes, transfer_uid
        )

    def batch_write(
        self,
        local_offsets: Sequence[int],
        remote_offsets: Sequence[int],
        sizes: Sequence[int],
        transfer_uid: int,
    ) -> TransferStatus:
        local, remote = self._pair
        return self._engine._post(
            "write", local, local_offsets, remote, remote_offsets, sizes, transfer_uid
        )
