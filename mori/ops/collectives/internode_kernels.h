// The collectives' kernels for ranks that are on several nodes. A GPU also runs them when it is
// traced.
#pragma once

#include "mori/ops/collectives/all_pairs.h"
#include "mori/ops/collectives/all_to_all.h"
#include "mori/ops/collectives/doubling.h"
#include "mori/ops/collectives/hierarchical.h"
#include "mori/ops/collectives/ll_all_reduce.h"
#include "mori/ops/collectives/ring.h"

namespace mori::collectives {

template <class K>
struct Internode {
  using Args = typename K::Args;

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    RunAcrossNodes<K, Flushes::kLast>(worker, args, args.call.context);
  }
};

// Only a traced communicator on one node runs this kernel, since LL packets need mapped peers.
struct InternodeLlAllReduceKernel : Internode<LlAllReduceKernel> {
  static constexpr const char* kName = "mori_internode_ll_all_reduce";
};
struct InternodeAllPairsReduceKernel : Internode<AllPairsReduceKernel> {
  static constexpr const char* kName = "mori_internode_all_pairs_reduce";
};
struct InternodeAllPairsCopyKernel : Internode<AllPairsCopyKernel> {
  static constexpr const char* kName = "mori_internode_all_pairs_copy";
};
struct InternodeRingKernel : Internode<RingKernel> {
  static constexpr const char* kName = "mori_internode_ring_reduce";
};
struct InternodeDoublingKernel : Internode<DoublingKernel> {
  static constexpr const char* kName = "mori_internode_doubling_reduce";
};
struct InternodeAllToAllKernel : Internode<AllToAllKernel> {
  static constexpr const char* kName = "mori_internode_all_to_all";
};
struct InternodeHierarchicalReduceKernel : Internode<HierarchicalKernel<true>> {
  static constexpr const char* kName = "mori_internode_hierarchical_reduce";
};
struct InternodeHierarchicalCopyKernel : Internode<HierarchicalKernel<false>> {
  static constexpr const char* kName = "mori_internode_hierarchical_copy";
};

}  // namespace mori::collectives
