// The GPU entry points of the collectives across nodes, and of those that are traced.
#define MORI_DIRECT_QUEUES

#include "mori/kernels/gpu_kernel.h"
#include "mori/ops/collectives/internode/kernels.h"

MORI_GPU_KERNEL(mori_hierarchical, mori::collectives::HierarchicalKernel)
MORI_GPU_KERNEL(mori_gateway_all_to_all, mori::collectives::GatewayAllToAllKernel)
MORI_GPU_KERNEL(mori_traced_all_pairs_reduce, mori::collectives::TracedAllPairsReduceKernel)
MORI_GPU_KERNEL(mori_traced_all_pairs_copy, mori::collectives::TracedAllPairsCopyKernel)
MORI_GPU_KERNEL(mori_traced_ring_reduce, mori::collectives::TracedRingKernel)
MORI_GPU_KERNEL(mori_traced_doubling_reduce, mori::collectives::TracedDoublingKernel)
MORI_GPU_KERNEL(mori_traced_all_to_all, mori::collectives::TracedAllToAllKernel)
MORI_GPU_KERNEL(mori_traced_ll_all_reduce, mori::collectives::TracedLlAllReduceKernel)
