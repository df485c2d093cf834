// The GPU entry points of a MoE plan.
#define MORI_ONE_NODE
#define MORI_FETCH_ARGS

#include "mori/kernels/gpu_kernel.h"
#include "mori/ops/moe/combine.h"
#include "mori/ops/moe/dispatch.h"
#include "mori/ops/moe/keep.h"
#include "mori/ops/moe/offer.h"

MORI_GPU_KERNEL(mori_moe_dispatch, mori::moe::DispatchKernel)
MORI_GPU_KERNEL(mori_moe_send, mori::moe::SendKernel)
MORI_GPU_KERNEL(mori_moe_receive, mori::moe::ReceiveKernel)
MORI_GPU_KERNEL(mori_moe_plain_dispatch, mori::moe::PlainDispatchKernel)
MORI_GPU_KERNEL(mori_moe_plain_send, mori::moe::PlainSendKernel)
MORI_GPU_KERNEL(mori_moe_plain_receive, mori::moe::PlainReceiveKernel)
MORI_GPU_KERNEL(mori_moe_keep, mori::moe::KeepKernel)
MORI_GPU_KERNEL(mori_moe_offer, mori::moe::OfferKernel)
MORI_GPU_KERNEL(mori_moe_combine, mori::moe::CombineKernel)
MORI_GPU_KERNEL(mori_moe_plain_combine, mori::moe::PlainCombineKernel)
