// Linking this lets the lane simulator run the collectives' kernels.
#include "mori/ops/collectives/all_pairs.h"
#include "mori/ops/collectives/all_to_all.h"
#include "mori/ops/collectives/doubling.h"
#include "mori/ops/collectives/fast_sum.h"
#include "mori/ops/collectives/internode/kernels.h"
#include "mori/ops/collectives/ll_all_reduce.h"
#include "mori/ops/collectives/ring.h"
#include "tests/support/lane_device.h"

namespace mori::collectives {
namespace {

const bool kAdded =
    testing::AddLaneKernels<AllPairsReduceKernel, FastSumKernel, AllPairsCopyKernel,
                            LlAllReduceKernel, RingKernel, DoublingKernel, AllToAllKernel,
                            TracedAllPairsReduceKernel, TracedAllPairsCopyKernel,
                            TracedLlAllReduceKernel, TracedRingKernel, TracedDoublingKernel,
                            TracedAllToAllKernel, HierarchicalKernel, GatewayAllToAllKernel>();

}  // namespace
}  // namespace mori::collectives
