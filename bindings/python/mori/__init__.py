"""Communication between GPUs: MoE dispatch and combine, collectives, SHMEM and transfers.

Calls take NumPy arrays or PyTorch tensors. `mori.torch` adds autograd. `mori.rdma` drives a NIC,
and `mori.queues` lets your kernels drive one.
`mori.ops`, `mori.shmem`, `mori.io` and `mori.cpp` have the interfaces of AMD's MORI.
"""

import importlib as _importlib
import typing as _typing

from mori import _core
from mori import queues as queues
from mori import rdma as rdma
from mori._agent import Agent, LostPeer, Notification
from mori._bootstrap import JobInfo, job_info, unique_id
from mori._communicator import Collectives, Communicator
from mori._counters import Counters
from mori._devices import DeviceInfo, device_count, device_info
from mori._errors import (
    AbortedError,
    Error,
    FailedPreconditionError,
    InvalidArgumentError,
    PeerLostError,
    PermissionDeniedError,
    ResourceExhaustedError,
    TimeoutError,
    UnsupportedError,
)
from mori._log import LogRecord, set_log_callback
from mori._moe import MoE
from mori._moe_options import MoEOptions
from mori._moe_placement import Placement
from mori._moe_received import Received, Route, Rows
from mori._regions import Region, RemoteRegion
from mori._shmem import Shmem
from mori._symmetric import Place, SymmetricMemory
from mori._transfers import Batch, Pieces, Transfer, wait_all, wait_any

__version__: str = _core.version()

__all__ = [
    "AbortedError",
    "Agent",
    "Batch",
    "Collectives",
    "Communicator",
    "Counters",
    "DeviceInfo",
    "Error",
    "FailedPreconditionError",
    "InvalidArgumentError",
    "JobInfo",
    "LogRecord",
    "LostPeer",
    "MoE",
    "MoEOptions",
    "Notification",
    "PeerLostError",
    "PermissionDeniedError",
    "Pieces",
    "Place",
    "Placement",
    "Received",
    "Region",
    "RemoteRegion",
    "ResourceExhaustedError",
    "Route",
    "Rows",
    "Shmem",
    "SymmetricMemory",
    "TimeoutError",
    "Transfer",
    "UnsupportedError",
    "device_count",
    "device_info",
    "job_info",
    "set_log_callback",
    "unique_id",
    "wait_all",
    "wait_any",
]

# Makes tracebacks and pickles name this public module, and not the private ones.
for _name in __all__:
    globals()[_name].__module__ = __name__

# Programs for AMD's MORI reach these modules after a bare `import mori`, which must not import
# PyTorch.
if _typing.TYPE_CHECKING:
    from mori import cpp as cpp
    from mori import io as io
    from mori import ops as ops
    from mori import shmem as shmem
else:

    def __getattr__(name: str) -> object:
        if name in ("cpp", "io", "ops", "shmem"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
