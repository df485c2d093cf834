// The GPU entry points of a MoE plan across nodes.
#define MORI_DIRECT_QUEUES
#define MORI_FETCH_ARGS

#include "mori/kernels/gpu_kernel.h"
#include "mori/ops/moe/internode/kernels.h"

MORI_GPU_KERNEL(mori_moe_internode_dispatch, mori::moe::InternodeDispatchKernel)
MORI_GPU_KERNEL(mori_moe_internode_combine, mori::moe::InternodeCombineKernel)
