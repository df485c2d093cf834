"""What engines tell each other about themselves and their memory, and its form as bytes."""

import dataclasses
import enum
import json
from typing import Any, TypeVar

from mori._arguments import binary
from mori._errors import InvalidArgumentError

_VERSION = 1

D = TypeVar("D", "EngineDesc", "MemoryDesc")


class MemoryLocationType(enum.IntEnum):
    """Whether registered memory is on the host or on a GPU."""

    CPU = 1
    GPU = 2


@dataclasses.dataclass(frozen=True)
class EngineDesc:
    """An engine's identity, from `get_engine_desc()`, for a peer's `register_remote_engine()`."""

    key: str
    hostname: str
    host: str
    port: int
    pid: int

    def pack(self) -> bytes:
        """Serializes the descriptor, for `EngineDesc.unpack()` in another process."""
        return _pack(self)

    @staticmethod
    def unpack(packed: bytes) -> "EngineDesc":
        """Reads a descriptor from the bytes of `EngineDesc.pack()`."""
        return _unpack(EngineDesc, packed)


@dataclasses.dataclass(frozen=True)
class MemoryDesc:
    """Describes registered memory. It lets its holder read and write that, so it is a secret.

    `data` is the address in the owner's process, and `device_id` is -1 on the host.
    """

    engine_key: str
    id: int
    device_id: int
    data: int
    size: int
    loc: MemoryLocationType
    _region: str = dataclasses.field(repr=False)  # the agent's descriptor, in hexadecimal

    def pack(self) -> bytes:
        """Serializes the descriptor, for `MemoryDesc.unpack()` in another process."""
        return _pack(self)

    @staticmethod
    def unpack(packed: bytes) -> "MemoryDesc":
        """Reads a descriptor from the bytes of `MemoryDesc.pack()`."""
        return _unpack(MemoryDesc, packed)


def _pack(desc: D) -> bytes:
    return json.dumps([type(desc).__name__, _VERSION, *dataclasses.astuple(desc)]).encode()


def _unpack(kind: type[D], packed: bytes) -> D:
    data = binary("packed", packed)
    try:
        name, version, *values = json.loads(data)
        if (name, version) == (kind.__name__, _VERSION):
            fields = zip(dataclasses.fields(kind), values, strict=True)
            return kind(*(_as_type(field.type, value) for field, value in fields))
    except (TypeError, ValueError, RecursionError):
        pass
    raise InvalidArgumentError(
        f"these {len(data)} bytes are not from {kind.__name__}.pack() of this version of mori; "
        "a peer cannot use AMD's MORI"
    )


def _as_type(kind: Any, value: object) -> Any:
    if type(value) is not (str if kind is str else int):
        raise TypeError
    return kind(value)
