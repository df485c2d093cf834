// The GPU entry points of a MoE plan.
#include "mori/kernels/gpu_kernel.h"
#include "mori/ops/moe/combine.h"
#include "mori/ops/moe/copies.h"
#include "mori/ops/moe/dispatch.h"

MORI_GPU_KERNEL(mori_moe_dispatch, mori::moe::DispatchKernel)
MORI_GPU_KERNEL(mori_moe_combine, mori::moe::CombineKernel)
MORI_GPU_KERNEL(mori_moe_stage, mori::moe::StageKernel)
MORI_GPU_KERNEL(mori_moe_keep, mori::moe::KeepKernel)
