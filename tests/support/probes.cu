// The GPU entry points of the tests' kernels.
#include "mori/kernels/gpu_kernel.h"
#include "tests/support/probes.h"

MORI_GPU_KERNEL(probe_slow_copy, mori::testing::SlowCopyKernel)
MORI_GPU_KERNEL(probe_rows, mori::testing::RowsKernel)
MORI_GPU_KERNEL(probe_ring, mori::testing::RingKernel)
