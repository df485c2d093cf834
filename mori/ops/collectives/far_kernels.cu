// The GPU entry points of the collectives across nodes.
#define MORI_DIRECT_QUEUES

#include "mori/kernels/gpu_kernel.h"
#include "mori/ops/collectives/far_kernels.h"

MORI_GPU_KERNEL(mori_far_reduce_relay, mori::collectives::FarReduceRelayKernel)
MORI_GPU_KERNEL(mori_far_copy_relay, mori::collectives::FarCopyRelayKernel)
MORI_GPU_KERNEL(mori_far_ring_reduce, mori::collectives::FarRingKernel)
MORI_GPU_KERNEL(mori_far_doubling_reduce, mori::collectives::FarDoublingKernel)
MORI_GPU_KERNEL(mori_far_all_to_all, mori::collectives::FarAllToAllKernel)
MORI_GPU_KERNEL(mori_far_reduce_tiers, mori::collectives::FarReduceTiersKernel)
MORI_GPU_KERNEL(mori_far_copy_tiers, mori::collectives::FarCopyTiersKernel)
MORI_GPU_KERNEL(mori_far_packet_reduce, mori::collectives::FarPacketReduceKernel)
