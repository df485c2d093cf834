// A block that has few tokens copies their hops to its scratch memory while it waits for the ranks.
// That saves each row a trip to the GPU's memory, which is much of the time of a small call.
#pragma once

#include <cstdint>

#include "mori/ops/moe/routing/route.h"

namespace mori::moe {

template <Worker W>
class HopCache {
 public:
  MORI_DEVICE HopCache(W& worker, const Slot& slot, const RowSplit& split, const Hop* all,
                       Hop* scratch)
      : worker_(worker), slot_(slot), split_(split), all_(all), scratch_(scratch) {}

  // Copies the hops, if they fit. The whole block calls it, and a barrier must follow.
  MORI_DEVICE void Fetch() const {
    if (!fits() || worker_.index() != worker_.workers_per_block() * 3 / 4) return;
    worker_.ForEach(static_cast<int>(split_.TokensOf(worker_.block()).size()) * slot_.top_k,
                    [&](int i) { scratch_[i] = all_[first() + i]; });
  }

  // The hops, from the cache if they fit. Only those of this block's tokens may be read.
  MORI_DEVICE Hops hops() const { return fits() ? Hops{scratch_, first()} : Hops{all_}; }

 private:
  MORI_DEVICE bool fits() const {
    return W::Lane::kWidth > 1 && split_.tokens_per_block * slot_.top_k <= kMaxCachedHops;
  }
  MORI_DEVICE int first() const { return worker_.block() * split_.tokens_per_block * slot_.top_k; }

  W& worker_;
  const Slot& slot_;
  const RowSplit& split_;
  const Hop* all_;
  Hop* scratch_;
};

}  // namespace mori::moe
