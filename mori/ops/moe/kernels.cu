// The GPU entry points of a MoE plan.
#define MORI_ONE_NODE
#define MORI_FETCH_ARGS

#include "mori/kernels/gpu_kernel.h"
#include "mori/ops/moe/combine/combine.h"
#include "mori/ops/moe/combine/combine_stage.h"
#include "mori/ops/moe/dispatch/copy_out.h"
#include "mori/ops/moe/dispatch/dispatch.h"

MORI_GPU_KERNEL(mori_moe_dispatch, mori::moe::DispatchKernel)
MORI_GPU_KERNEL(mori_moe_send, mori::moe::SendKernel)
MORI_GPU_KERNEL(mori_moe_receive, mori::moe::ReceiveKernel)
MORI_GPU_KERNEL(mori_moe_fast_dispatch, mori::moe::FastDispatchKernel)
MORI_GPU_KERNEL(mori_moe_fast_send, mori::moe::FastSendKernel)
MORI_GPU_KERNEL(mori_moe_fast_receive, mori::moe::FastReceiveKernel)
MORI_GPU_KERNEL(mori_moe_copy_out, mori::moe::CopyOutKernel)
MORI_GPU_KERNEL(mori_moe_combine_stage, mori::moe::CombineStageKernel)
MORI_GPU_KERNEL(mori_moe_combine, mori::moe::CombineKernel)
MORI_GPU_KERNEL(mori_moe_fast_combine, mori::moe::FastCombineKernel)
MORI_GPU_KERNEL(mori_moe_combine_receive, mori::moe::CombineReceiveKernel)
