// The GPU entry points of the collectives.
#define MORI_ONE_NODE

#include "mori/kernels/gpu_kernel.h"
#include "mori/ops/collectives/all_pairs.h"
#include "mori/ops/collectives/all_to_all.h"
#include "mori/ops/collectives/doubling.h"
#include "mori/ops/collectives/fast_sum.h"
#include "mori/ops/collectives/ll_all_reduce.h"
#include "mori/ops/collectives/ring.h"

MORI_GPU_KERNEL(mori_all_pairs_reduce, mori::collectives::AllPairsReduceKernel)
MORI_GPU_KERNEL(mori_fast_sum, mori::collectives::FastSumKernel)
MORI_GPU_KERNEL(mori_all_pairs_copy, mori::collectives::AllPairsCopyKernel)
MORI_GPU_KERNEL(mori_ll_all_reduce, mori::collectives::LlAllReduceKernel)
MORI_GPU_KERNEL(mori_ring_reduce, mori::collectives::RingKernel)
MORI_GPU_KERNEL(mori_doubling_reduce, mori::collectives::DoublingKernel)
MORI_GPU_KERNEL(mori_all_to_all, mori::collectives::AllToAllKernel)
