"""MoE dispatch and combine with the interface of AMD's MORI. docs/drop-in.md is the guide."""

from mori._compat.ops.config import EpDispatchCombineConfig, EpDispatchCombineKernelType
from mori._compat.ops.operator import EpDispatchCombineOp

__all__ = ["EpDispatchCombineConfig", "EpDispatchCombineKernelType", "EpDispatchCombineOp"]

# Makes tracebacks and pickles name this public module, and not the private ones.
for _name in __all__:
    globals()[_name].__module__ = __name__
