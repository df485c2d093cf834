// The dispatch kernel: route, exchange counts, write each row to its final place, and signal.
#pragma once

#include <cstdint>

#include "mori/channel/channel.h"
#include "mori/channel/handshake.h"
#include "mori/ops/moe/layout.h"
#include "mori/ops/moe/routing.h"

namespace mori::moe {

struct DispatchArgs {
  Slot slot;
  RoutingInput routing;
  RowSplit split;
  RouteView route;
  const char* tokens = nullptr;
  const char* scales = nullptr;
  const float* weights = nullptr;
  int64_t scale_bytes = 0;
  uint32_t signature = 0;
};

// A team's scratch memory: a list of pointers for each worker, and then 32-bit words. Those are the
// handshake's, the rows that this rank sends to each rank, where they start there, how many it
// receives, how many it received before, and the router's.
inline int64_t ScratchBytes(const DispatchArgs& args) {
  const int ranks = args.slot.context.size;
  return int64_t{8} * args.split.workers * args.slot.top_k +
         int64_t{4} * (args.slot.layout.handshake.scratch_words() + 2 * ranks + 2 +
                       2 * args.routing.tile_words * ranks);
}

template <Worker W>
class Dispatcher {
 public:
  using Lane = typename W::Lane;

  MORI_DEVICE Dispatcher(W& worker, const DispatchArgs& args)
      : worker_(worker),
        args_(args),
        slot_(args.slot),
        channels_(worker, slot_.context, slot_.region),
        handshake_(channels_, slot_.layout.handshake, Words()),
        cleared_rows_(worker.index() == 0 ? counts().cleared_rows : 0) {}

  MORI_DEVICE void Run() {
    if (Route() && AwaitCounts()) {
      SendRows();
      ClearOldIds();
      handshake_.Close(PeerAccess::kWrote);
      if (worker_.team() != 0) return;
      RecordRoute();
      if (handshake_.AwaitClose()) {
        return worker_.TeamForEach(
            1, [&](int) { counts() = {received(), slot_.capacity - received()}; });
      }
    }
    // The call has failed, and leaves no rows for the experts. If any team fails, team 0 does.
    if (worker_.team() != 0) return;
    ClearIds({0, slot_.capacity});
    worker_.TeamForEach(1, [&](int) { counts().received = 0; });
  }

 private:
  MORI_DEVICE int rank() const { return slot_.context.rank; }
  MORI_DEVICE int ranks() const { return slot_.context.size; }
  MORI_DEVICE SlotCounts& counts() const {
    return *channels_.template Local<SlotCounts>(slot_.layout.counts);
  }
  MORI_DEVICE void** List(int worker) const {
    return reinterpret_cast<void**>(worker_.scratch()) + worker * slot_.top_k;
  }
  MORI_DEVICE uint32_t* Words() const {
    return reinterpret_cast<uint32_t*>(List(args_.split.workers));
  }
  MORI_DEVICE int32_t* sent() const {
    return reinterpret_cast<int32_t*>(Words() + slot_.layout.handshake.scratch_words());
  }
  MORI_DEVICE int32_t* first_rows() const { return sent() + ranks(); }
  MORI_DEVICE int32_t& received() const { return first_rows()[ranks()]; }
  MORI_DEVICE int32_t& received_before() const { return first_rows()[ranks() + 1]; }

  // Every rank hears what this one sends to every rank.
  MORI_DEVICE bool Route() {
    worker_.TeamForEach(2 * ranks() + 1, [&](int i) { sent()[i] = 0; });
    Router<W> router(worker_, slot_, args_.routing,
                     reinterpret_cast<uint32_t*>(&received_before() + 1));
    const auto announce = [&] {
      worker_.TeamForEach(1, [&](int) { received_before() = slot_.capacity - cleared_rows_; });
      return handshake_.Announce(args_.signature, [&](int to) { return sent()[to]; });
    };
    return router.Run(args_.split.tokens, args_.split.TokensOf(worker_.team()), sent(),
                      args_.route.hops, announce);
  }

  // Lower ranks' rows come first.
  MORI_DEVICE bool AwaitCounts() {
    return handshake_.AwaitOpen(args_.signature, ranks(), [&](int from, int to, int32_t rows) {
      if (from < rank()) Lane::ScratchAdd(&first_rows()[to], rows);
      if (to == rank()) Lane::ScratchAdd(&received(), rows);
    });
  }

  // A token is a few tasks: the pieces of its row, its scales and its labels.
  MORI_DEVICE void SendRows() {
    const RowSplit& split = args_.split;
    const Range own = split.TokensOf(worker_.team());
    ShareTasks(worker_, static_cast<int>(own.size()) * split.tasks.value(), [&](int task) {
      const int token = static_cast<int>(own.begin) + task / split.tasks;
      const int part = task % split.tasks;
      if (part > split.pieces) return SendLabels(token);
      const bool scales = part == split.pieces;
      const int64_t width = scales ? args_.scale_bytes : split.row_bytes;
      const Range piece = scales ? Range{0, width} : split.Piece(part);
      if (piece.size() == 0) return;
      const int64_t area = (scales ? slot_.layout.scales : slot_.layout.tokens) + piece.begin;
      const char* from = (scales ? args_.scales : args_.tokens) + token * width + piece.begin;
      const auto target = [&](int k) {
        const Hop hop = args_.route.hops[token * slot_.top_k + k];
        return Target{hop.rank, hop.rank < 0 ? 0 : area + RowOf(hop) * width};
      };
      channels_.PutToMany(slot_.top_k, target, from, piece.size(), List(worker_.index()));
    });
  }

  // Gives each copy of a token all of its ids and weights, and says where it came from.
  MORI_DEVICE void SendLabels(int token) {
    const SlotLayout& layout = slot_.layout;
    const int top_k = slot_.top_k;
    worker_.ForEach(top_k * top_k, [&](int i) {
      const int k = i % slot_.by_top_k;
      const Hop hop = args_.route.hops[token * top_k + i / slot_.by_top_k];
      const int64_t id = args_.routing.ids[token * top_k + k];
      const float weight = args_.weights == nullptr ? 1.0F : args_.weights[token * top_k + k];
      if (hop.rank < 0) return;
      const int64_t row = RowOf(hop);
      const int64_t cell = 4 * (row * top_k + k);
      channels_.PutInLane({hop.rank, layout.expert_ids + cell},
                          static_cast<int32_t>(Max<int64_t>(id, -1)));
      channels_.PutInLane({hop.rank, layout.weights + cell}, weight);
      if (k != 0) return;
      channels_.PutInLane({hop.rank, layout.source_ranks + 4 * row}, rank());
      channels_.PutInLane({hop.rank, layout.source_indices + 4 * row}, token);
    });
  }

  MORI_DEVICE int64_t RowOf(Hop hop) const { return first_rows()[hop.rank] + hop.index; }

  // The teams share the rows that had ids after the last call, and have none now.
  MORI_DEVICE void ClearOldIds() {
    const int32_t old = received_before() - received();
    if (old <= 0) return;
    const Range part = Part(old, DivideUp(old, worker_.teams()), worker_.team());
    ClearIds({received() + part.begin, received() + part.end});
  }

  MORI_DEVICE void ClearIds(Range rows) {
    int32_t* ids =
        channels_.template Local<int32_t>(slot_.layout.expert_ids) + rows.begin * slot_.top_k;
    worker_.TeamForEach(rows.size() * slot_.top_k, [&](int64_t i) { ids[i] = -1; });
  }

  MORI_DEVICE void RecordRoute() {
    worker_.TeamForEach(ranks(), [&](int peer) {
      const int32_t first = first_rows()[peer];
      args_.route.first_rows[peer] = first;
      if (peer != rank()) return;
      *args_.route.header = {
          .plan_id = slot_.plan_id,
          .dispatch = static_cast<uint32_t>(handshake_.call()) * kMaxSlots + slot_.index,
          .tokens = args_.split.tokens,
          .received = received(),
          .own_begin = first,
          .own_end = first + sent()[peer]};
    });
  }

  W& worker_;
  const DispatchArgs& args_;
  const Slot& slot_;
  Channels<W> channels_;
  Handshake<W> handshake_;
  int32_t cleared_rows_;  // loaded early, by the worker that uses it
};

struct DispatchKernel {
  using Args = DispatchArgs;
  static constexpr char kName[] = "mori_moe_dispatch";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    Dispatcher<W>(worker, args).Run();
  }
};

}  // namespace mori::moe
