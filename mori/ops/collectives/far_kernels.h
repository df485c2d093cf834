// The collectives' kernels for ranks that are on several nodes, or on a GPU, are traced.
#pragma once

#include "mori/ops/collectives/all_to_all.h"
#include "mori/ops/collectives/doubling.h"
#include "mori/ops/collectives/packet_reduce.h"
#include "mori/ops/collectives/relay.h"
#include "mori/ops/collectives/ring.h"
#include "mori/ops/collectives/tiers.h"

namespace mori::collectives {

template <class K>
struct Far {
  using Args = typename K::Args;

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    RunAcrossNodes<K, Flushes::kLast>(worker, args, args.call.context);
  }
};

// Only for tracing.
struct FarPacketReduceKernel : Far<PacketReduceKernel> {
  static constexpr const char* kName = "mori_far_packet_reduce";
};
struct FarReduceRelayKernel : Far<ReduceRelayKernel> {
  static constexpr const char* kName = "mori_far_reduce_relay";
};
struct FarCopyRelayKernel : Far<CopyRelayKernel> {
  static constexpr const char* kName = "mori_far_copy_relay";
};
struct FarRingKernel : Far<RingKernel> {
  static constexpr const char* kName = "mori_far_ring_reduce";
};
struct FarDoublingKernel : Far<DoublingKernel> {
  static constexpr const char* kName = "mori_far_doubling_reduce";
};
struct FarAllToAllKernel : Far<AllToAllKernel> {
  static constexpr const char* kName = "mori_far_all_to_all";
};
struct FarReduceTiersKernel : Far<TiersKernel<true>> {
  static constexpr const char* kName = "mori_far_reduce_tiers";
};
struct FarCopyTiersKernel : Far<TiersKernel<false>> {
  static constexpr const char* kName = "mori_far_copy_tiers";
};

}  // namespace mori::collectives
