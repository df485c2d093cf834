// The handle of a MoE plan.
#pragma once

#include <array>
#include <deque>

#include "capi/graphs.h"
#include "capi/handles.h"
#include "mori/ops/moe/moe.h"

namespace mori::capi {

// The bytes of one row's token and scales, as they arrive.
struct RowBytes {
  int64_t token = 0;
  int64_t scales = 0;
};

struct SlotCalls {
  Turn turn;
  RowBytes sent;  // the row of the last DispatchSend()
};

// How many ids and weights a received row has.
inline int64_t LabelsOf(const MoeOptions& options) {
  return options.layout == MoeLayout::kExpert ? 1 : options.top_k;
}

// An array of a mori_moe_received, and the size that it has with `capacity` rows.
struct ReceivedArray {
  const char* name;
  mori_buffer mori_moe_received::* member;
  int64_t bytes;
};
inline std::array<ReceivedArray, 9> ArraysOf(const MoeOptions& options, int64_t capacity,
                                             RowBytes row) {
  using R = mori_moe_received;
  const int64_t labels = 4 * capacity * LabelsOf(options);
  const int64_t counts = int64_t{4} * options.local_experts;
  return {{{"out.count", &R::count, 4},
           {"out.tokens", &R::tokens, capacity * row.token},
           {"out.scales", &R::scales, capacity * row.scales},
           {"out.expert_ids", &R::expert_ids, labels},
           {"out.weights", &R::weights, labels},
           {"out.source_ranks", &R::source_ranks, 4 * capacity},
           {"out.source_indices", &R::source_indices, 4 * capacity},
           {"out.expert_counts", &R::expert_counts, counts},
           {"out.expert_offsets", &R::expert_offsets, counts + 4}}};
}

}  // namespace mori::capi

struct mori_moe {
  absl::Status CheckSlot(int32_t slot) const {
    return mori::CheckRange("slot", slot, 0, plan.options().slots - 1);
  }

  mori::MoePlan plan;
  std::shared_ptr<mori::CommunicatorState> communicator;
  int ranks;
  std::deque<mori::capi::SlotCalls> slots;
  mori::capi::GraphTie graphs;
};
