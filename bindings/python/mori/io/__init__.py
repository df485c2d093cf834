"""Transfers with the interface of AMD's MORI, over a `mori.Agent`. docs/drop-in.md is the guide."""

from mori._compat.io.config import (
    BackendType,
    IOEngineConfig,
    PollCqMode,
    RdmaBackendConfig,
    XgmiBackendConfig,
)
from mori._compat.io.descriptors import EngineDesc, MemoryDesc, MemoryLocationType
from mori._compat.io.engine import IOEngine
from mori._compat.io.session import IOEngineSession
from mori._compat.io.status import StatusCode, TransferStatus

__all__ = [
    "BackendType",
    "EngineDesc",
    "IOEngine",
    "IOEngineConfig",
    "IOEngineSession",
    "MemoryDesc",
    "MemoryLocationType",
    "PollCqMode",
    "RdmaBackendConfig",
    "StatusCode",
    "TransferStatus",
    "XgmiBackendConfig",
]

# Makes tracebacks and pickles name this public module, and not the private ones.
for _name in __all__:
    globals()[_name].__module__ = __name__
