// The GPU entry points of a MoE plan across nodes.
#define MORI_DIRECT_QUEUES

#include "mori/kernels/gpu_kernel.h"
#include "mori/ops/moe/internode/kernels.h"

MORI_GPU_KERNEL(mori_moe_internode_send, mori::moe::InternodeSendKernel)
MORI_GPU_KERNEL(mori_moe_internode_receive, mori::moe::InternodeReceiveKernel)
MORI_GPU_KERNEL(mori_moe_internode_combine_stage, mori::moe::InternodeCombineStageKernel)
MORI_GPU_KERNEL(mori_moe_internode_combine, mori::moe::InternodeCombineKernel)
MORI_GPU_KERNEL(mori_moe_internode_dispatch, mori::moe::InternodeDispatchKernel)
MORI_GPU_KERNEL(mori_moe_internode_combine_receive, mori::moe::InternodeCombineReceiveKernel)
