// The GPU entry points of a MoE plan.
#include "mori/kernels/gpu_kernel.h"
#include "mori/ops/moe/combine.h"
#include "mori/ops/moe/dispatch.h"
#include "mori/ops/moe/keep.h"
#include "mori/ops/moe/offer.h"

MORI_GPU_KERNEL(mori_moe_dispatch, mori::moe::DispatchKernel)
MORI_GPU_KERNEL(mori_moe_dispatch_send, mori::moe::DispatchSendKernel)
MORI_GPU_KERNEL(mori_moe_dispatch_receive, mori::moe::DispatchReceiveKernel)
MORI_GPU_KERNEL(mori_moe_keep, mori::moe::KeepKernel)
MORI_GPU_KERNEL(mori_moe_offer, mori::moe::OfferKernel)
MORI_GPU_KERNEL(mori_moe_combine, mori::moe::CombineKernel)
