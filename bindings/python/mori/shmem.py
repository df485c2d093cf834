"""The set-up calls of AMD's MORI: one communicator for the process, which `mori.ops` uses.

For puts, gets and atomics, see `mori.Shmem`.
"""

from mori._compat.shmem import (
    shmem_barrier_all,
    shmem_finalize,
    shmem_mype,
    shmem_npes,
    shmem_torch_process_group_init,
)

__all__ = [
    "shmem_barrier_all",
    "shmem_finalize",
    "shmem_mype",
    "shmem_npes",
    "shmem_torch_process_group_init",
]

# Makes help() and pickles name this public module, and not the private one.
for _name in __all__:
    globals()[_name].__module__ = __name__
