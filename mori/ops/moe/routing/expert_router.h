// Works out which row each top-k slot gets among its expert's, in the expert layout.
//
// A slot's place is the number of earlier slots that go to the same bin. Each block counts those
// before its own tokens in any order, and then goes through its own a chunk at a time. So no block
// waits for another, and the order never varies.
#pragma once

#include <cstdint>

#include "mori/ops/moe/routing/expert_map.h"
#include "mori/ops/moe/routing/route.h"

namespace mori::moe {

inline constexpr int kRouterChunk = 128;

template <Worker W>
class ExpertRouter {
 public:
  using Lane = typename W::Lane;

  // Uses kRouterChunk words of scratch, and one for each bin.
  MORI_DEVICE ExpertRouter(W& worker, const Slot& slot, Features features,
                           const ExpertMap& expert_map)
      : worker_(worker), slot_(slot), features_(features), expert_map_(expert_map) {}

  // Does what TokenRouter::Run() does, but only block 0 gets the counts.
  template <class Counted>
  MORI_DEVICE bool Run(int tokens, Range own, int32_t* counts, Hop* hops, Counted counted) {
    // At a few tokens, fetching code is much of the time, so a plan that does not merge runs a copy
    // without the code for it.
    if (slot_.bins.merges) [[unlikely]]
      return Route<true>(tokens, own, counts, hops, counted);
    return Route<false>(tokens, own, counts, hops, counted);
  }

 private:
  // In chunk(), kRepeats - i stands for a slot that shares the row of the chunk's `i`th slot.
  static constexpr int kRepeats = ExpertMap::kBadId - 1;

  template <bool kMerges, class Counted>
  MORI_DEVICE bool Route(int tokens, Range own, int32_t* counts, Hop* hops, Counted counted) {
    const int begin = static_cast<int>(own.begin) * slot_.top_k;
    const int end = static_cast<int>(own.end) * slot_.top_k;
    worker_.BlockForEach(slot_.bins.count, [&](int bin) { before()[bin] = 0; });
    const bool leads = worker_.block() == 0;
    if (!Count<kMerges>(leads ? tokens * slot_.top_k : begin, leads ? counts : before()) ||
        !counted()) {
      return false;
    }
    // A chunk has whole tokens, so that a slot is in the same one as the slot that it repeats.
    const int step = kMerges ? kRouterChunk / slot_.by_top_k * slot_.top_k : kRouterChunk;
    for (int first = begin; first < end; first += step) {
      if (!Place<kMerges>(first, Min(step, end - first), hops)) return false;
    }
    return true;
  }

  MORI_DEVICE int32_t* chunk() const { return reinterpret_cast<int32_t*>(worker_.scratch()); }
  MORI_DEVICE int32_t* before() const { return chunk() + kRouterChunk; }

  // The token's first slot with the same expert as the used slot `cell`. Where repeats are merged,
  // that slot makes the row.
  MORI_DEVICE int MakerOf(int cell) const {
    const int64_t id = expert_map_.ids[cell];
    int maker = cell / slot_.by_top_k * slot_.top_k;
    MORI_NO_UNROLL
    while (maker < cell && expert_map_.ids[maker] != id) ++maker;
    return maker;
  }

  template <bool kMerges>
  MORI_DEVICE bool Count(int cells, int32_t* counts) {
    return worker_.BlockAll(cells, [&](int i) {
      const int bin = expert_map_.BinOf(slot_, features_, i);
      if (bin >= 0 && (!kMerges || MakerOf(i) == i)) Lane::ScratchAdd(&counts[bin], 1);
      return bin != ExpertMap::kBadId || expert_map_.RefuseId<Lane>(slot_, i);
    });
  }

  template <bool kMerges>
  MORI_DEVICE bool Place(int first, int cells, Hop* hops) {
    if (!worker_.BlockAll(cells, [&](int i) {
          const int bin = expert_map_.BinOf(slot_, features_, first + i);
          const int maker = !kMerges || bin < 0 ? i : MakerOf(first + i) - first;
          chunk()[i] = maker == i ? bin : kRepeats - maker;
          return bin != ExpertMap::kBadId || expert_map_.RefuseId<Lane>(slot_, first + i);
        })) {
      return false;
    }
    worker_.BlockForEach(cells, [&](int i) {
      const int maker = kMerges && chunk()[i] <= kRepeats ? kRepeats - chunk()[i] : i;
      const int32_t bin = chunk()[maker];
      int32_t same = 0;
      for (int earlier = 0; earlier < maker; ++earlier) same += chunk()[earlier] == bin ? 1 : 0;
      const int32_t index = bin < 0 ? -1 : before()[bin] + same;
      hops[first + i] = {bin, maker == i ? index : ~index};
    });
    worker_.BlockForEach(cells, [&](int i) {
      if (chunk()[i] >= 0) Lane::ScratchAdd(&before()[chunk()[i]], 1);
    });
    return true;
  }

  W& worker_;
  const Slot& slot_;
  Features features_;
  const ExpertMap& expert_map_;
};

}  // namespace mori::moe
