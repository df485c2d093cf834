// Works out which row each token gets at each target: on a rank in the token layout, or in the list
// for a node.
//
// A token's place among the rows for a target is the number of earlier tokens that go there. Every
// block reads all ids and sets a bit for each target and token, and counting bits gives the places.
// That repeats a little work, but no block waits for another, and the order never varies.
#pragma once

#include <cstdint>

#include "mori/ops/moe/routing/expert_map.h"
#include "mori/ops/moe/routing/route.h"

namespace mori::moe {

// The targets of the token layout.
struct RankTargets {
  MORI_DEVICE int count() const { return slot.context.size; }
  // The target of `cell`, ExpertMap::kUnused or ExpertMap::kBadId.
  MORI_DEVICE int Of(int cell) const { return expert_map.BinOf(slot, features, cell); }
  // Fails the communicator because of `cell`, and returns false.
  template <class Lane>
  MORI_DEVICE bool Refuse(int cell) const {
    return expert_map.RefuseId<Lane>(slot, cell);
  }
  // Whether one of the cells in [begin, end) goes to `rank`.
  MORI_DEVICE bool AnyNames(int begin, int end, int rank) const {
    const int low = expert_map.runs.FirstExpert(rank);
    const int high = expert_map.runs.FirstExpert(rank + 1);
    bool any = false;
    MORI_NO_UNROLL
    for (int i = begin; i < end; ++i) {
      const int64_t id = expert_map.ids[i];
      any |= !features.placed ? id >= low && id < high : Of(i) == rank;
    }
    return any;
  }

  const Slot& slot;
  Features features;
  const ExpertMap& expert_map;
};

template <Worker W, class Targets>
class TokenRouter {
 public:
  using Lane = typename W::Lane;

  // Works on tiles of `tile_words` words of 32 tokens each. That takes 2 * `tile_words` words of
  // scratch memory for each target.
  MORI_DEVICE TokenRouter(W& worker, const Slot& slot, const Targets& targets, int tile_words)
      : worker_(worker), slot_(slot), targets_(targets), tile_words_(tile_words) {}

  // Adds the rows for each target to `counts`, and writes the hops of the tokens in `own`. It calls
  // counted() as soon as the counts are final, and fails if counted() does, or if an id is bad.
  template <class Counted>
  MORI_DEVICE bool Run(int tokens, Range own, int32_t* counts, Hop* hops, Counted counted) {
    int first = 0;
    do {
      const int end = Min(tokens, first + tile_words_ * 32);
      const int words = DivideUp(end - first, 32);
      worker_.BlockForEach(words * targets(), [&](int i) { bits()[i] = 0; });
      if (!Mark(first, end)) return false;
      Count(words, counts);
      if (end == tokens && !counted()) return false;
      Place(first, Max(first, static_cast<int>(own.begin)), Min(end, static_cast<int>(own.end)),
            hops);
      first = end;
    } while (first < tokens);
    return true;
  }

 private:
  MORI_DEVICE int targets() const { return targets_.count(); }
  MORI_DEVICE int top_k() const { return slot_.top_k; }
  // [word][target]: a bit for each of the word's tokens that goes to the target.
  MORI_DEVICE uint32_t* bits() const { return reinterpret_cast<uint32_t*>(worker_.scratch()); }
  // [word][target]: how many tokens of earlier words go to the target.
  MORI_DEVICE uint32_t* before() const { return bits() + int64_t{tile_words_} * targets(); }

  MORI_DEVICE bool Mark(int first, int end) {
    return worker_.BlockAll((end - first) * top_k(), [&](int i) {
      const int target = targets_.Of(first * top_k() + i);
      if (target == ExpertMap::kBadId) return targets_.template Refuse<Lane>(first * top_k() + i);
      const uint32_t token = i / slot_.by_top_k;
      if (target >= 0) Lane::ScratchOr(&bits()[token / 32 * targets() + target], 1U << token % 32);
      return true;
    });
  }

  MORI_DEVICE void Count(int words, int32_t* counts) {
    worker_.BlockForEach(targets(), [&](int target) {
      int32_t count = counts[target];
      MORI_NO_UNROLL
      for (int i = target; i < words * targets(); i += targets()) {
        const uint32_t word = bits()[i];
        before()[i] = count;
        count += PopCount(word);
      }
      counts[target] = count;
    });
  }

  MORI_DEVICE void Place(int first, int begin, int end, Hop* hops) {
    worker_.BlockForEach(Max(0, end - begin) * top_k(), [&](int i) {
      const int token = begin + i / slot_.by_top_k;
      const int cell = begin * top_k() + i;
      Hop hop{Max(-1, targets_.Of(cell)), -1};
      if (hop.bin >= 0) {
        const uint32_t in_tile = token - first;
        const uint32_t word = in_tile / 32 * targets() + hop.bin;
        hop.index = static_cast<int32_t>(before()[word]) +
                    PopCount(bits()[word] & ((1U << in_tile % 32) - 1));
        if (targets_.AnyNames(token * top_k(), cell, hop.bin)) hop.index = ~hop.index;
      }
      hops[cell] = hop;
    });
  }

  W& worker_;
  const Slot& slot_;
  Targets targets_;
  int tile_words_;
};

}  // namespace mori::moe
