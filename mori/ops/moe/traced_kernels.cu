// The GPU entry points of a MoE plan on one node that is traced.
#include "mori/kernels/gpu_kernel.h"
#include "mori/ops/moe/traced_kernels.h"

MORI_GPU_KERNEL(mori_moe_traced_dispatch, mori::moe::TracedDispatchKernel)
MORI_GPU_KERNEL(mori_moe_traced_send, mori::moe::TracedSendKernel)
MORI_GPU_KERNEL(mori_moe_traced_receive, mori::moe::TracedReceiveKernel)
MORI_GPU_KERNEL(mori_moe_traced_combine_stage, mori::moe::TracedCombineStageKernel)
MORI_GPU_KERNEL(mori_moe_traced_combine, mori::moe::TracedCombineKernel)
MORI_GPU_KERNEL(mori_moe_traced_combine_receive, mori::moe::TracedCombineReceiveKernel)
