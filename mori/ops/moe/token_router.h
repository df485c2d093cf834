// Works out from the expert ids which row each token gets on each rank.
//
// A token's place among the rows for a rank is the number of earlier tokens that go there. Every
// team reads all ids and sets a bit for each rank and token, and counting bits gives the places.
// That repeats a little work, but no team waits for another, and the order never varies.
#pragma once

#include <cstdint>

#include "mori/channel/wait.h"
#include "mori/ops/moe/layout.h"

namespace mori::moe {

struct ExpertIds {
  const void* data = nullptr;
  bool wide = false;

  MORI_HOST_DEVICE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

struct RoutingInput {
  ExpertIds ids;
  Placement placement;
  int32_t tile_words = 0;  // scratch memory has room for this many words of 32 tokens, per rank
};

template <Worker W>
class Router {
 public:
  using Lane = typename W::Lane;

  // `scratch` has 2 * tile_words words per rank.
  MORI_DEVICE Router(W& worker, const Slot& slot, const RoutingInput& input, uint32_t* scratch)
      : worker_(worker),
        slot_(slot),
        input_(input),
        bits_(scratch),
        before_(scratch + input.tile_words * slot.context.size) {}

  // Adds the rows for each rank to `counts`, and writes the hops of the tokens in `own`. It calls
  // counted() as soon as the counts are final, and fails if that does. Fails the communicator if an
  // id is past the last expert.
  template <class Counted>
  MORI_DEVICE bool Run(int tokens, Range own, int32_t* counts, Hop* hops, Counted counted) {
    int first = 0;
    do {
      const int end = Min(tokens, first + input_.tile_words * 32);
      const int words = DivideUp(end - first, 32);
      worker_.TeamForEach(words * ranks(), [&](int i) { bits_[i] = 0; });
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

  MORI_DEVICE bool Mark(int first, int end) {
    const Placement& placement = input_.placement;
    return worker_.TeamAll((end - first) * top_k(), [&](int i) {
      const int64_t id = input_.ids[first * top_k() + i];
      if (id >= placement.experts()) {
        return Raise<Lane>(slot_.context, FaultKind::kBadExpertId, id, placement.experts());
      }
      const uint32_t token = i / slot_.by_top_k;
      if (id >= 0) {
        Lane::ScratchOr(&bits_[token / 32 * ranks() + placement.RankOf(static_cast<int>(id))],
                        1U << token % 32);
      }
      return true;
    });
  }

  MORI_DEVICE void Count(int words, int32_t* counts) {
    worker_.TeamForEach(ranks(), [&](int rank) {
      int32_t count = counts[rank];
      MORI_NO_UNROLL
      for (int i = rank; i < words * ranks(); i += ranks()) {
        const uint32_t bits = bits_[i];
        before_[i] = count;
        count += PopCount(bits);
      }
      counts[rank] = count;
    });
  }

  MORI_DEVICE void Place(int first, int begin, int end, Hop* hops) {
    worker_.TeamForEach(Max(0, end - begin) * top_k(), [&](int i) {
      const int token = begin + i / slot_.by_top_k;
      Hop hop{NewRank(token * top_k(), i % slot_.by_top_k), 0};
      if (hop.rank >= 0) {
        const uint32_t in_tile = token - first;
        const uint32_t word = in_tile / 32 * ranks() + hop.rank;
        hop.index = static_cast<int32_t>(before_[word]) +
                    PopCount(bits_[word] & ((1U << in_tile % 32) - 1));
      }
      hops[begin * top_k() + i] = hop;
    });
  }

  // The rank that id `row + k` names, or -1 if it names none or the same as an earlier one of its
  // row.
  MORI_DEVICE int NewRank(int row, int k) const {
    const Placement& placement = input_.placement;
    const int64_t id = input_.ids[row + k];
    if (id < 0 || id >= placement.experts()) return -1;
    const int rank = placement.RankOf(static_cast<int>(id));
    const int low = placement.FirstExpert(rank);
    const int high = placement.FirstExpert(rank + 1);
    bool repeated = false;
    MORI_NO_UNROLL
    for (int earlier = row; earlier < row + k; ++earlier) {
      const int64_t other = input_.ids[earlier];
      repeated |= other >= low && other < high;
    }
    return repeated ? -1 : rank;
  }

  W& worker_;
  const Slot& slot_;
  const RoutingInput& input_;
  uint32_t* bits_;    // [word][rank]
  uint32_t* before_;  // [word][rank]: the tokens of earlier words that go to the rank
};

}  // namespace mori::moe
