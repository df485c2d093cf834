// The combine kernel: when all experts are done, each rank reads its tokens' rows and sums them.
#pragma once

#include <cstdint>

#include "mori/channel/channel.h"
#include "mori/channel/handshake.h"
#include "mori/ops/moe/layout.h"

namespace mori::moe {

// The caller's expert output, and the route that it answers.
struct ExpertOutput {
  RouteView route;
  const char* rows = nullptr;
  int64_t count = 0;
  int32_t tokens = 0;  // that the caller expects back
};

// The route is the caller's memory, so nothing in it is trusted. Fails the communicator if it is
// bad.
template <class Lane>
MORI_DEVICE bool CheckRoute(const Slot& slot, const ExpertOutput& output,
                            const RouteHeader& header) {
  if (header.plan_id != slot.plan_id || header.own_begin < 0 || header.own_begin > header.own_end ||
      header.own_end > header.received || header.received > slot.capacity) {
    // A failed dispatch leaves its route unwritten, and its error must stay the one reported.
    return !HasFailed<Lane>(slot.context) && Raise<Lane>(slot.context, FaultKind::kForeignRoute);
  }
  if (header.tokens != output.tokens) {
    return Raise<Lane>(slot.context, FaultKind::kRouteTokens, output.tokens, header.tokens);
  }
  return header.received <= output.count ||
         Raise<Lane>(slot.context, FaultKind::kTooFewRows, output.count, header.received);
}

struct CombineArgs {
  Slot slot;
  ExpertOutput output;
  RowSplit split;
  char* out = nullptr;
  DType dtype{};
  uint32_t signature = 0;
};

// A team's scratch memory: a list of pointers for each worker, the handshake's words, and the
// route's first rows.
inline int64_t ScratchBytes(const CombineArgs& args) {
  return int64_t{8} * args.split.workers * args.slot.top_k +
         int64_t{4} * (args.slot.layout.handshake.scratch_words() + args.slot.context.size);
}

template <Worker W>
class Combiner {
 public:
  using Lane = typename W::Lane;

  MORI_DEVICE Combiner(W& worker, const CombineArgs& args)
      : worker_(worker),
        args_(args),
        slot_(args.slot),
        channels_(worker, slot_.context, slot_.region),
        handshake_(channels_, slot_.layout.handshake, Words()) {}

  MORI_DEVICE void Run() {
    if (!Open()) return;
    SumRows();
    // Closing keeps this rank's stream from overwriting rows that a peer is still reading.
    handshake_.Close(PeerAccess::kRead);
    if (worker_.team() == 0) handshake_.AwaitClose();
  }

 private:
  MORI_DEVICE const void** List(int worker) const {
    return reinterpret_cast<const void**>(worker_.scratch()) + worker * slot_.top_k;
  }

  MORI_DEVICE uint32_t* Words() const {
    return reinterpret_cast<uint32_t*>(List(args_.split.workers));
  }
  MORI_DEVICE int32_t* first_rows() const {
    return reinterpret_cast<int32_t*>(Words() + slot_.layout.handshake.scratch_words());
  }

  MORI_DEVICE bool Open() {
    const RouteView& route = args_.output.route;
    const RouteHeader header = *route.header;
    // An odd multiplier keeps different dispatches different.
    const uint32_t signature = args_.signature + header.dispatch * 0x9e3779b1U;
    const bool valid = worker_.TeamAll(slot_.context.size, [&](int peer) {
      first_rows()[peer] = route.first_rows[peer];
      return peer != 0 || CheckRoute<Lane>(slot_, args_.output, header);
    });
    return valid && handshake_.Announce(signature, [](int) { return 0; }) &&
           handshake_.AwaitOpen(signature, 0, [](int, int, int32_t) {});
  }

  MORI_DEVICE void SumRows() {
    const RowSplit& split = args_.split;
    const Range own = split.TokensOf(worker_.team());
    const void** list = List(worker_.index());
    ShareTasks(worker_, static_cast<int>(own.size()) * split.pieces, [&](int task) {
      const int token = static_cast<int>(own.begin) + task / split.tasks;
      const Range piece = split.Piece(task % split.tasks);
      const int count = worker_.Select(slot_.top_k, list, [&](int k) {
        return Source(args_.output.route.hops[token * slot_.top_k + k], piece.begin);
      });
      worker_.SumFromMany(args_.dtype, args_.out + token * split.row_bytes + piece.begin, list,
                          count, piece.size());
    });
  }

  // This rank's own rows are read where the caller has them.
  MORI_DEVICE const void* Source(Hop hop, int64_t offset) const {
    if (hop.rank == -1) return nullptr;
    const bool own = hop.rank == slot_.context.rank;
    const bool known = hop.rank >= 0 && hop.rank < slot_.context.size;
    const int64_t row = known ? int64_t{first_rows()[hop.rank]} + hop.index : -1;
    if (row < 0 || row >= (own ? args_.output.count : slot_.capacity)) {
      Raise<Lane>(slot_.context, FaultKind::kForeignRoute);
      return nullptr;
    }
    const char* rows =
        own ? args_.output.rows : channels_.PeerPointer({hop.rank, slot_.layout.expert_output});
    return rows + row * args_.split.row_bytes + offset;
  }

  W& worker_;
  const CombineArgs& args_;
  const Slot& slot_;
  Channels<W> channels_;
  Handshake<W> handshake_;
};

struct CombineKernel {
  using Args = CombineArgs;
  static constexpr char kName[] = "mori_moe_combine";

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    Combiner<W>(worker, args).Run();
  }
};

}  // namespace mori::moe
