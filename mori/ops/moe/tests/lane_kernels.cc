// Linking this lets the lane simulator run a plan's kernels.
#include "mori/ops/moe/combine/combine.h"
#include "mori/ops/moe/combine/combine_stage.h"
#include "mori/ops/moe/dispatch/copy_out.h"
#include "mori/ops/moe/dispatch/dispatch.h"
#include "mori/ops/moe/internode/kernels.h"
#include "tests/support/lane_device.h"

namespace mori::moe {
namespace {

const bool kAdded =
    testing::AddLaneKernels<DispatchKernel, SendKernel, ReceiveKernel, FastDispatchKernel,
                            FastSendKernel, FastReceiveKernel, CopyOutKernel, CombineStageKernel,
                            CombineKernel, CombineReceiveKernel, FastCombineKernel,
                            InternodeDispatchKernel, InternodeCombineKernel>();

}  // namespace
}  // namespace mori::moe
