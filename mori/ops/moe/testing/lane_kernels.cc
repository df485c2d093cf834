// Linking this lets the lane simulator run a plan's kernels.
#include "mori/ops/moe/combine.h"
#include "mori/ops/moe/dispatch.h"
#include "mori/ops/moe/far_kernels.h"
#include "mori/ops/moe/keep.h"
#include "mori/ops/moe/offer.h"
#include "tests/support/lane_device.h"

namespace mori::moe {
namespace {

const bool kAdded =
    testing::AddLaneKernels<DispatchKernel, SendKernel, ReceiveKernel, PlainDispatchKernel,
                            PlainSendKernel, PlainReceiveKernel, KeepKernel, OfferKernel,
                            CombineKernel, PlainCombineKernel, FarSendKernel, FarReceiveKernel,
                            FarOfferKernel, FarCombineKernel>();

}  // namespace
}  // namespace mori::moe
