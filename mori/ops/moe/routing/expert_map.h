// Finds the rank and the local expert that serve an expert id.
#pragma once

#include <cstdint>

#include "mori/channel/sync/wait.h"
#include "mori/ops/moe/layout.h"

namespace mori::moe {

// The default placement: contiguous runs, of which the first `longer` have one more expert.
class EvenRuns {
 public:
  EvenRuns() = default;
  EvenRuns(int experts, int ranks)
      : experts_(experts),
        longer_(experts % ranks),
        run_(experts / ranks),
        long_run_(run_ + 1),
        short_run_(Max(run_, 1)) {}

  MORI_HOST_DEVICE int experts() const { return experts_; }
  MORI_HOST_DEVICE int FirstExpert(int rank) const { return rank * run_ + Min(rank, longer_); }
  MORI_HOST_DEVICE int RankOf(int expert) const {
    return expert < FirstExpert(longer_) ? expert / long_run_ : (expert - longer_) / short_run_;
  }

 private:
  int experts_ = 0;
  int longer_ = 0;
  int run_ = 0;
  Divisor long_run_;
  Divisor short_run_;
};

// A placement in device memory is this header, an array of starts, and a list of physical experts.
// Expert e's replicas are the entries from starts[e] up to starts[e + 1]. A *physical expert* is
// rank * local_experts + the local expert.
struct PlacementHeader {
  uint32_t shape;     // a hash of the shape of the plans that the placement fits
  uint32_t contents;  // a hash of the placement, which the ranks compare
};

struct ExpertIds {
  const void* data = nullptr;
  bool wide = false;

  MORI_HOST_DEVICE int64_t operator[](int64_t i) const {
    return wide ? static_cast<const int64_t*>(data)[i] : static_cast<const int32_t*>(data)[i];
  }
};

struct ExpertMap {
  static constexpr int kUnused = -1;
  static constexpr int kBadId = -2;

  ExpertIds ids;
  EvenRuns runs;
  const PlacementHeader* table = nullptr;  // in the caller's memory; if null, `runs` applies
  uint32_t shape = 0;
  Divisor local_experts;

  // The bin of the `i`th of this rank's ids, kUnused or kBadId.
  MORI_DEVICE int BinOf(const Slot& slot, Features features, int i) const {
    const int64_t id = ids[i];
    if (id < 0) return kUnused;
    if (id >= runs.experts()) return kBadId;
    const auto expert = static_cast<int>(id);
    if (features.placed) {
      const int physical = LookUp(slot, expert, i / slot.by_top_k);
      return physical < 0 || features.by_expert ? physical : physical / local_experts;
    }
    const int rank = runs.RankOf(expert);
    return features.by_expert ? rank * local_experts.value() + expert - runs.FirstExpert(rank)
                              : rank;
  }

  // Fails the communicator because of the `i`th id, and returns false.
  template <class Lane>
  MORI_DEVICE bool RefuseId(const Slot& slot, int i) const {
    const int64_t id = ids[i];
    const FaultKind kind =
        id >= runs.experts() ? FaultKind::kBadExpertId : FaultKind::kUnplacedExpert;
    return Raise<Lane>(slot.context, kind, id, runs.experts());
  }

 private:
  // The physical expert that serves `expert` for `token`, or kBadId. Tokens take turns at an
  // expert's replicas, and each rank starts at another one.
  MORI_DEVICE int LookUp(const Slot& slot, int expert, int token) const {
    const auto* starts = reinterpret_cast<const uint32_t*>(table + 1);
    const uint32_t physicals = slot.context.size * local_experts.value();
    uint32_t at = starts[expert];
    const uint32_t end = starts[expert + 1];
    if (at >= end || end > physicals) return kBadId;
    if (end - at > 1) at += static_cast<uint32_t>(token + slot.context.rank) % (end - at);
    const uint32_t physical = (starts + runs.experts() + 1)[at];
    return physical < physicals ? static_cast<int>(physical) : kBadId;
  }
};

}  // namespace mori::moe
