// Works out which row each token gets on each rank, in the token layout.
//
// A token's place among the rows for a rank is the number of earlier tokens that go there. Every
// block reads all ids and sets a bit for each rank and token, and counting bits gives the places.
// That repeats a little work, but no block waits for another, and the order never varies.
#pragma once

#include <cstdint>

#include "mori/ops/moe/routing/expert_map.h"
#include "mori/ops/moe/routing/route.h"

namespace mori::moe {

template <Worker W>
class TokenRouter {
 public:
  using Lane = typename W::Lane;

  // Works on tiles of `tile_words` words of 32 tokens each. That takes 2 * `tile_words` words of
  // scratch memory for each rank.
  MORI_DEVICE TokenRouter(W& worker, const Slot& slot, Features features,
                          const ExpertMap& expert_map, int tile_words)
      : worker_(worker),
        slot_(slot),
        features_(features),
        expert_map_(expert_map),
        tile_words_(tile_words) {}

  // Adds the rows for each bin to `counts`, and writes the hops of the tokens in `own`. It calls
  // counted() as soon as the counts are final, and fails if counted() does, or if an id is bad.
  template <class Counted>
  MORI_DEVICE bool Run(int tokens, Range own, int32_t* counts, Hop* hops, Counted counted) {
    int first = 0;
    do {
      const int end = Min(tokens, first + tile_words_ * 32);
      const int words = DivideUp(end - first, 32);
      worker_.BlockForEach(words * ranks(), [&](int i) { bits()[i] = 0; });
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
  MORI_DEVICE int ranks() const { return slot_.context.size; }
  MORI_DEVICE int top_k() const { return slot_.top_k; }
  // [word][rank]: a bit for each of the word's tokens that goes to the rank.
  MORI_DEVICE uint32_t* bits() const { return reinterpret_cast<uint32_t*>(worker_.scratch()); }
  // [word][rank]: how many tokens of earlier words go to the rank.
  MORI_DEVICE uint32_t* before() const { return bits() + int64_t{tile_words_} * ranks(); }

  MORI_DEVICE bool Mark(int first, int end) {
    return worker_.BlockAll((end - first) * top_k(), [&](int i) {
      const int rank = expert_map_.BinOf(slot_, features_, first * top_k() + i);
      if (rank == ExpertMap::kBadId) return expert_map_.RefuseId<Lane>(slot_, first * top_k() + i);
      const uint32_t token = i / slot_.by_top_k;
      if (rank >= 0) Lane::ScratchOr(&bits()[token / 32 * ranks() + rank], 1U << token % 32);
      return true;
    });
  }

  MORI_DEVICE void Count(int words, int32_t* counts) {
    worker_.BlockForEach(ranks(), [&](int rank) {
      int32_t count = counts[rank];
      MORI_NO_UNROLL
      for (int i = rank; i < words * ranks(); i += ranks()) {
        const uint32_t word = bits()[i];
        before()[i] = count;
        count += PopCount(word);
      }
      counts[rank] = count;
    });
  }

  MORI_DEVICE void Place(int first, int begin, int end, Hop* hops) {
    worker_.BlockForEach(Max(0, end - begin) * top_k(), [&](int i) {
      const int token = begin + i / slot_.by_top_k;
      const int cell = begin * top_k() + i;
      Hop hop{Max(-1, expert_map_.BinOf(slot_, features_, cell)), -1};
      if (hop.bin >= 0) {
        const uint32_t in_tile = token - first;
        const uint32_t word = in_tile / 32 * ranks() + hop.bin;
        hop.index = static_cast<int32_t>(before()[word]) +
                    PopCount(bits()[word] & ((1U << in_tile % 32) - 1));
        if (AnyNames(token * top_k(), cell, hop.bin)) hop.index = ~hop.index;
      }
      hops[cell] = hop;
    });
  }

  // Whether one of the ids in [begin, end) is served by `rank`.
  MORI_DEVICE bool AnyNames(int begin, int end, int rank) const {
    const int low = expert_map_.runs.FirstExpert(rank);
    const int high = expert_map_.runs.FirstExpert(rank + 1);
    bool any = false;
    MORI_NO_UNROLL
    for (int i = begin; i < end; ++i) {
      const int64_t id = expert_map_.ids[i];
      any |= !features_.placed ? id >= low && id < high
                               : expert_map_.BinOf(slot_, features_, i) == rank;
    }
    return any;
  }

  W& worker_;
  const Slot& slot_;
  Features features_;
  const ExpertMap& expert_map_;
  int tile_words_;
};

}  // namespace mori::moe
