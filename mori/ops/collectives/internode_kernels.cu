// The GPU entry points of the collectives across nodes.
#define MORI_DIRECT_QUEUES

#include "mori/kernels/gpu_kernel.h"
#include "mori/ops/collectives/internode_kernels.h"

MORI_GPU_KERNEL(mori_internode_all_pairs_reduce, mori::collectives::InternodeAllPairsReduceKernel)
MORI_GPU_KERNEL(mori_internode_all_pairs_copy, mori::collectives::InternodeAllPairsCopyKernel)
MORI_GPU_KERNEL(mori_internode_ring_reduce, mori::collectives::InternodeRingKernel)
MORI_GPU_KERNEL(mori_internode_doubling_reduce, mori::collectives::InternodeDoublingKernel)
MORI_GPU_KERNEL(mori_internode_all_to_all, mori::collectives::InternodeAllToAllKernel)
MORI_GPU_KERNEL(mori_internode_hierarchical_reduce,
                mori::collectives::InternodeHierarchicalReduceKernel)
MORI_GPU_KERNEL(mori_internode_hierarchical_copy,
                mori::collectives::InternodeHierarchicalCopyKernel)
MORI_GPU_KERNEL(mori_internode_ll_all_reduce, mori::collectives::InternodeLlAllReduceKernel)
