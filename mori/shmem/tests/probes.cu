// The GPU entry points of the SHMEM probes.
#define MORI_DIRECT_QUEUES

#include "mori/kernels/gpu_kernel.h"
#include "mori/shmem/tests/probes.h"

MORI_GPU_KERNEL(probe_transfer, mori::testing::TransferProbe)
MORI_GPU_KERNEL(probe_message, mori::testing::MessageProbe)
MORI_GPU_KERNEL(probe_atomics, mori::testing::AtomicsProbe)
MORI_GPU_KERNEL(probe_fault, mori::testing::FaultProbe)
MORI_GPU_KERNEL(probe_primitives, mori::testing::PrimitivesProbe)
