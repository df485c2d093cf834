// The GPU entry points of a MoE plan across nodes.
#define MORI_DIRECT_QUEUES

#include "mori/kernels/gpu_kernel.h"
#include "mori/ops/moe/far_kernels.h"

MORI_GPU_KERNEL(mori_moe_far_send, mori::moe::FarSendKernel)
MORI_GPU_KERNEL(mori_moe_far_receive, mori::moe::FarReceiveKernel)
MORI_GPU_KERNEL(mori_moe_far_offer, mori::moe::FarOfferKernel)
MORI_GPU_KERNEL(mori_moe_far_combine, mori::moe::FarCombineKernel)
MORI_GPU_KERNEL(mori_moe_far_dispatch, mori::moe::FarDispatchKernel)
