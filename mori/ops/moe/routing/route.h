// What a route holds. It is the caller's memory, so nothing read from it is trusted.
#pragma once

#include <cstdint>

#include "mori/channel/sync/wait.h"
#include "mori/ops/moe/layout.h"

namespace mori::moe {

// Where one of a token's top-k slots sent the token: to the `index`th row that this rank put in
// `bin`. If the slot shares that row with an earlier slot of the token, `index` is complemented. If
// the slot is unused, both fields are -1.
struct alignas(8) Hop {
  int32_t bin;
  int32_t index;

  MORI_HOST_DEVICE bool makes_row() const { return index >= 0; }
  // Returns the hop that made this hop's row. An unused hop is returned unchanged.
  MORI_HOST_DEVICE Hop Maker() const { return {bin, makes_row() || bin < 0 ? index : ~index}; }
};

// The hops from the cell `first` on. A *cell* is token * top_k + k, for the token's `k`th slot.
struct Hops {
  MORI_HOST_DEVICE Hop operator[](int cell) const { return data[cell - first]; }

  const Hop* data = nullptr;
  int first = 0;
};

// The most hops that a HopCache holds.
inline constexpr int kMaxCachedHops = 64;

// A run of rows on one rank.
struct alignas(8) RowRun {
  int32_t first;
  int32_t rows;
};

struct alignas(8) RouteHeader {
  uint64_t plan_id;
  uint32_t dispatch;  // identifies the dispatch that wrote the route; the same on all ranks
  int32_t tokens;
  int32_t received;  // where this rank's rows end

  // Added to a call's signature, so that calls on different routes differ. An odd multiplier keeps
  // them all apart.
  MORI_HOST_DEVICE uint32_t signature() const { return dispatch * 0x9e3779b1U; }
};

struct RouteView {
  RouteHeader* header = nullptr;
  // For each bin, the rows that this rank put there. Across nodes only a bin's own rank knows where
  // they start, so `first` is by source instead: see InternodeDispatchArgs.
  RowRun* sent = nullptr;
  RowRun* own_bins = nullptr;  // for each of this rank's bins, all of its rows
  Hop* hops = nullptr;
  float* weights = nullptr;  // only the expert layout has weights

  static int64_t Bytes(const Slot& slot, int64_t tokens) {
    return int64_t{sizeof(RouteHeader)} +
           int64_t{sizeof(RowRun)} * (slot.bins.count + slot.bins.per_rank.value()) +
           tokens * slot.top_k * (int64_t{sizeof(Hop)} + (slot.bins.by_expert ? 4 : 0));
  }
  static RouteView At(void* data, const Slot& slot, int64_t tokens) {
    RouteView view{static_cast<RouteHeader*>(data)};
    view.sent = reinterpret_cast<RowRun*>(view.header + 1);
    view.own_bins = view.sent + slot.bins.count;
    view.hops = reinterpret_cast<Hop*>(view.own_bins + slot.bins.per_rank.value());
    if (slot.bins.by_expert)
      view.weights = reinterpret_cast<float*>(view.hops + tokens * slot.top_k);
    return view;
  }
};

// Adds a call that has rows(bin) rows for each bin to the KernelCounters, in a worker that seldom
// has a signal to wait for.
template <Worker W, class Rows>
MORI_DEVICE void CountCall(W& worker, const Slot& slot, int64_t row_bytes, Rows rows) {
  if (worker.block() != 0 || worker.index() != Max(0, worker.workers_per_block() - 2)) return;
  worker.ForEach(slot.bins.count, [&](int bin) {
    if (bin == 0) W::Lane::Add(&slot.context.CountersOfAll()->operations, 1);
    if (const int32_t count = rows(bin); count > 0)
      W::Lane::Add(&slot.context.CountersOf(bin / slot.bins.per_rank)->bytes, count * row_bytes);
  });
}

// Fails the communicator because of a bad route, and returns false.
template <class Lane>
MORI_DEVICE bool RefuseRoute(const Slot& slot) {
  // A failed dispatch leaves its route unwritten, and its error must stay the one reported.
  return !HasFailed<Lane>(slot.context) && Raise<Lane>(slot.context, FaultKind::kForeignRoute);
}

// Fails the communicator unless a dispatch of this plan wrote `header`, for `tokens` tokens.
template <class Lane>
MORI_DEVICE bool CheckRoute(const Slot& slot, const RouteHeader& header, int32_t tokens) {
  if (header.plan_id != slot.plan_id || header.received < 0 || header.received > slot.capacity) {
    return RefuseRoute<Lane>(slot);
  }
  return header.tokens == tokens ||
         Raise<Lane>(slot.context, FaultKind::kRouteTokens, tokens, header.tokens);
}

}  // namespace mori::moe
