// The collectives' kernels that have code for other nodes, or for tracing on a GPU.
#pragma once

#include "mori/ops/collectives/all_pairs.h"
#include "mori/ops/collectives/all_to_all.h"
#include "mori/ops/collectives/doubling.h"
#include "mori/ops/collectives/internode/gateway_all_to_all.h"
#include "mori/ops/collectives/internode/hierarchical.h"
#include "mori/ops/collectives/ll_all_reduce.h"
#include "mori/ops/collectives/ring.h"

namespace mori::collectives {

// The kernel `K` for one node, with the code for tracing.
template <class K>
struct WithTracing {
  using Args = typename K::Args;

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    if constexpr (kUsesNetwork<W>) {
      K::Run(worker, args);
    } else {
      NetWorker<W> traced{worker};
      K::Run(traced, args);
    }
  }
};

struct TracedLlAllReduceKernel : WithTracing<LlAllReduceKernel> {
  static constexpr const char* kName = "mori_traced_ll_all_reduce";
};
struct TracedAllPairsReduceKernel : WithTracing<AllPairsReduceKernel> {
  static constexpr const char* kName = "mori_traced_all_pairs_reduce";
};
struct TracedAllPairsCopyKernel : WithTracing<AllPairsCopyKernel> {
  static constexpr const char* kName = "mori_traced_all_pairs_copy";
};
struct TracedRingKernel : WithTracing<RingKernel> {
  static constexpr const char* kName = "mori_traced_ring_reduce";
};
struct TracedDoublingKernel : WithTracing<DoublingKernel> {
  static constexpr const char* kName = "mori_traced_doubling_reduce";
};
struct TracedAllToAllKernel : WithTracing<AllToAllKernel> {
  static constexpr const char* kName = "mori_traced_all_to_all";
};

}  // namespace mori::collectives
