// The combine kernels of one node: when all experts are done, each rank reads its tokens' rows and
// sums them. One is a whole call, and one is the receive after the send in combine_stage.h.
#pragma once

#include <cstdint>

#include "mori/channel/sync/split_handshake.h"
#include "mori/channel/sync/whole_handshake.h"
#include "mori/kernels/row_lists.h"
#include "mori/ops/moe/combine/combine_args.h"
#include "mori/ops/moe/routing/hop_cache.h"

namespace mori::moe {

// With `kFastPath`, it has only the code for calls that pass TakesFastPath().
template <Worker W, bool kFastPath>
class Combiner {
 public:
  using Lane = typename W::Lane;

  MORI_DEVICE Combiner(W& worker, const CombineArgs& args)
      : worker_(worker),
        args_(args),
        slot_(args.slot),
        access_(worker, slot_.context, slot_.region) {}

  MORI_DEVICE void RunWhole() {
    const WholeHandshake<W> handshake(access_, slot_.handshake, Words());
    const auto counters = handshake.LoadCounters();
    uint32_t signature = 0;
    if (!ReadRoute(signature) || !handshake.Begin(counters)) return;
    handshake.Open(signature, 0, [](int) { return 0; });
    PrepareSums();
    if (!handshake.AwaitOpen(signature, 0, [](int, int, int32_t) {})) return;
    SumRows();
    // Closing keeps this rank's stream from overwriting rows that a peer is still reading.
    handshake.Close(AccessKind::kRead);
    if (worker_.block() == 0 && handshake.AwaitClose()) handshake.End();
  }

  MORI_DEVICE void RunReceive() {
    const ReceiveHandshake<W> handshake(access_, slot_.handshake, Words());
    const auto counters = handshake.LoadCounters();
    uint32_t signature = 0;
    if (!ReadRoute(signature) || !handshake.Begin(counters, slot_.pair)) return;
    PrepareSums();
    if (!handshake.AwaitOpen(signature, 0, [](int, int, int32_t) {}) || !handshake.AwaitClose())
      return;
    SumRows();
    handshake.Acknowledge();
    handshake.End();
  }

 private:
  MORI_DEVICE Hop* hop_words() const {
    return reinterpret_cast<Hop*>(worker_.scratch() + ListBytes(args_));
  }
  MORI_DEVICE HopCache<W> hop_cache() const {
    return {worker_, slot_, args_.split, args_.output.route.hops, hop_words()};
  }
  MORI_DEVICE Hops hops() const { return hop_cache().hops(); }
  MORI_DEVICE uint32_t* Words() const {
    return reinterpret_cast<uint32_t*>(hop_words() + kMaxCachedHops);
  }
  MORI_DEVICE int32_t* first_rows() const {
    return reinterpret_cast<int32_t*>(Words() + slot_.handshake.scratch_words());
  }

  // Checks the route, copies its first rows to scratch memory, and gives the call's signature.
  MORI_DEVICE bool ReadRoute(uint32_t& signature) {
    const RouteView& route = args_.output.route;
    const RouteHeader header = *route.header;
    signature = args_.signature + header.signature();
    return worker_.BlockAll(slot_.bins.count, [&](int bin) {
      first_rows()[bin] = route.sent[bin].first;
      return bin != 0 || args_.output.Check<Lane>(slot_, header);
    });
  }

  // The work that needs no other rank, and so can hide in the wait for them.
  MORI_DEVICE void PrepareSums() {
    CountCall(worker_, slot_, args_.split.row_bytes,
              [&](int bin) { return args_.output.route.sent[bin].rows; });
    hop_cache().Fetch();
  }

  MORI_DEVICE void SumRows() {
    const RowSplit& split = args_.split;
    const Range own = split.TokensOf(worker_.block());
    ShareTasks(worker_, static_cast<int>(own.size()) * split.tasks.value(), [&](int task) {
      const int token = static_cast<int>(own.begin) + task / split.tasks;
      if (!kFastPath && task % split.tasks == split.pieces) return ReturnWeightGradients(token);
      const Range piece = split.Piece(task % split.tasks);
      if (kFastPath || args_.weights == nullptr) {
        return Sum<const void*>(token, piece,
                                [&](int cell) { return Source(hops()[cell], piece.begin); });
      }
      // Slots that share a row each add it, with their own weight.
      Sum<WeightedRow>(token, piece, [&](int cell) {
        const float weight = args_.weights[cell];
        return WeightedRow{Source(hops()[cell].Maker(), piece.begin), weight};
      });
    });
  }

  template <class Row, class RowOf>
  MORI_DEVICE void Sum(int token, Range piece, RowOf row_of) {
    Row* list = ListOf<Row>(worker_, slot_);
    const int count =
        worker_.Select(slot_.top_k, list, [&](int k) { return row_of(token * slot_.top_k + k); });
    worker_.SumFromMany(kFastPath ? DType::kBFloat16 : args_.dtype,
                        args_.out + token * args_.split.row_bytes + piece.begin, list, count,
                        piece.size());
  }

  // Where to read the row of `hop`, from `offset` on, or null if the hop adds none. This rank's own
  // rows are read where the caller has them.
  MORI_DEVICE const void* Source(Hop hop, int64_t offset) const {
    const int64_t row = hop.makes_row() ? RowOf(hop) : -1;
    if (row < 0) return nullptr;
    const int rank = hop.bin / slot_.bins.per_rank;
    const char* rows = rank == slot_.context.rank
                           ? args_.output.rows
                           : access_.PeerPointer({rank, slot_.areas.expert_output});
    return rows + row * args_.split.row_bytes + offset;
  }

  // Reads each top-k slot's weight gradient from the rank that served the slot.
  MORI_DEVICE void ReturnWeightGradients(int token) {
    worker_.ForEach(slot_.top_k, [&](int k) {
      const Hop hop = hops()[token * slot_.top_k + k];
      const int64_t row = hop.bin == -1 ? -1 : RowOf(hop.Maker());
      float gradient = 0;
      if (row >= 0) {
        const float* all = access_.template PeerPointer<float>(
            {hop.bin / slot_.bins.per_rank, slot_.areas.weight_gradients});
        gradient = all[slot_.bins.by_expert ? row : row * slot_.top_k + k];
      }
      args_.weight_gradients[token * slot_.top_k + k] = gradient;
    });
  }

  // The row of `hop` on its rank. Fails the communicator, and gives -1, if there is no such row.
  MORI_DEVICE int64_t RowOf(Hop hop) const {
    if (hop.bin >= 0 && hop.bin < slot_.bins.count) {
      const bool own = hop.bin / slot_.bins.per_rank == slot_.context.rank;
      const int64_t row = int64_t{first_rows()[hop.bin]} + hop.index;
      if (row >= 0 && row < (own ? args_.output.count : slot_.capacity)) return row;
    }
    Raise<Lane>(slot_.context, FaultKind::kForeignRoute);
    return -1;
  }

  W& worker_;
  const CombineArgs& args_;
  const Slot& slot_;
  PeerAccess<W> access_;
};

template <CallPart kPart, bool kFastPath>
struct CombineKernelOf {
  using Args = CombineArgs;

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    const Traced<W> traced(worker, args.slot.context);
    Combiner<W, kFastPath> combiner(worker, args);
    if constexpr (kPart == CallPart::kWhole) combiner.RunWhole();
    if constexpr (kPart == CallPart::kReceive) combiner.RunReceive();
  }
};

struct CombineKernel : CombineKernelOf<CallPart::kWhole, false> {
  static constexpr char kName[] = "mori_moe_combine";
};
struct CombineReceiveKernel : CombineKernelOf<CallPart::kReceive, false> {
  static constexpr char kName[] = "mori_moe_combine_receive";
};
struct FastCombineKernel : CombineKernelOf<CallPart::kWhole, true> {
  static constexpr char kName[] = "mori_moe_fast_combine";
};

}  // namespace mori::moe
