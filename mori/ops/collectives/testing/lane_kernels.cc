// Linking this lets the lane simulator run the collectives' kernels.
#include "mori/ops/collectives/all_to_all.h"
#include "mori/ops/collectives/doubling.h"
#include "mori/ops/collectives/far_kernels.h"
#include "mori/ops/collectives/packet_reduce.h"
#include "mori/ops/collectives/plain_sum.h"
#include "mori/ops/collectives/relay.h"
#include "mori/ops/collectives/ring.h"
#include "tests/support/lane_device.h"

namespace mori::collectives {
namespace {

const bool kAdded =
    testing::AddLaneKernels<ReduceRelayKernel, PlainSumKernel, CopyRelayKernel, PacketReduceKernel,
                            RingKernel, DoublingKernel, AllToAllKernel, FarReduceRelayKernel,
                            FarCopyRelayKernel, FarPacketReduceKernel, FarRingKernel,
                            FarDoublingKernel, FarAllToAllKernel, FarReduceTiersKernel,
                            FarCopyTiersKernel>();

}  // namespace
}  // namespace mori::collectives
