// The combine kernel: when all experts are done, each rank reads its tokens' rows and sums them. It
// is a whole call, or the receive that follows offer.h's send. Across nodes it is always the
// latter, and one row stands for all of another node's.
#pragma once

#include <cstdint>

#include "mori/channel/handshake.h"
#include "mori/kernels/row_lists.h"
#include "mori/ops/moe/combine_args.h"
#include "mori/ops/moe/gateway.h"
#include "mori/ops/moe/near_hops.h"

namespace mori::moe {

// A plain one is for the calls that IsPlain().
template <Worker W, bool kPlain>
class Combiner {
 public:
  using Lane = typename W::Lane;

  MORI_DEVICE Combiner(W& worker, const CombineArgs& args)
      : worker_(worker),
        args_(args),
        slot_(args.slot),
        channels_(worker, slot_.context, slot_.region),
        handshake_(channels_, slot_.handshake, part(), Words()) {}

  MORI_DEVICE void Run() {
    if (!Open()) return;
    if (!channels_.MapsAll()) {
      const Gateway<W> gateway(channels_, args_, handshake_.call());
      gateway.Serve();
      // Only the sums must have left when the call ends, since the receipts serve later calls.
      FlushToOtherNodes(worker_, slot_.context);
      if (!gateway.AwaitSums()) return;
    }
    SumRows();
    if (part() == CallPart::kReceive) {
      handshake_.GiveReceipts();
      if (kReachesFar<W> && args_.holds_rows && worker_.team() == 0 &&
          !handshake_.AwaitNearReceipts()) {
        return;
      }
      return handshake_.End();
    }
    // Closing keeps this rank's stream from overwriting rows that a peer is still reading.
    handshake_.Close(PeerAccess::kRead);
    if (worker_.team() == 0 && handshake_.AwaitClose()) handshake_.End();
  }

 private:
  MORI_DEVICE CallPart part() const { return kPlain ? CallPart::kWhole : args_.part; }
  MORI_DEVICE Hop* hop_words() const {
    return reinterpret_cast<Hop*>(worker_.scratch() + ListBytes(args_));
  }
  MORI_DEVICE NearHops<W> near_hops() const {
    return {worker_, slot_, args_.split, args_.output.route.hops, hop_words()};
  }
  MORI_DEVICE Hops hops() const { return near_hops().hops(); }
  MORI_DEVICE uint32_t* Words() const {
    return reinterpret_cast<uint32_t*>(hop_words() + kMaxNearHops);
  }
  MORI_DEVICE int32_t* first_rows() const {
    return reinterpret_cast<int32_t*>(Words() + slot_.handshake.scratch_words());
  }

  MORI_DEVICE bool Open() {
    const RouteView& route = args_.output.route;
    const RouteHeader header = *route.header;
    const uint32_t signature = args_.signature + header.signature();
    const bool valid = worker_.TeamAll(slot_.bins.count, [&](int bin) {
      first_rows()[bin] = route.sent[bin].first;
      return bin != 0 || args_.output.Check<Lane>(slot_, header);
    });
    if (!valid || !handshake_.Begin(slot_.pair)) return false;
    if (part() == CallPart::kWhole) handshake_.Announce(signature, 0, [](int) { return 0; });
    CountCall(worker_, slot_, args_.split.row_bytes, [&](int bin) { return route.sent[bin].rows; });
    near_hops().Fetch();
    return handshake_.AwaitOpen(signature, 0, [](int, int, int32_t) {}) &&
           (part() == CallPart::kWhole || handshake_.AwaitClose());
  }

  MORI_DEVICE void SumRows() {
    const RowSplit& split = args_.split;
    const Range own = split.TokensOf(worker_.team());
    ShareTasks(worker_, static_cast<int>(own.size()) * split.tasks.value(), [&](int task) {
      const int token = static_cast<int>(own.begin) + task / split.tasks;
      if (!kPlain && task % split.tasks == split.pieces) return ReturnWeightGradients(token);
      const Range piece = split.Piece(task % split.tasks);
      if (kPlain || args_.weights == nullptr) {
        return Sum<const void*>(token, piece,
                                [&](int cell) { return Source(hops()[cell], cell, piece.begin); });
      }
      // Slots that share a row each add it, with their own weight.
      Sum<WeightedRow>(token, piece, [&](int cell) {
        const float weight = IsFar(hops()[cell]) ? 1.0F : args_.weights[cell];
        return WeightedRow{Source(hops()[cell].Maker(), cell, piece.begin), weight};
      });
    });
  }

  template <class Row, class RowOf>
  MORI_DEVICE void Sum(int token, Range piece, RowOf row_of) {
    Row* list = ListOf<Row>(worker_, slot_);
    const int count =
        worker_.Select(slot_.top_k, list, [&](int k) { return row_of(token * slot_.top_k + k); });
    worker_.SumFromMany(kPlain ? DType::kBFloat16 : args_.dtype,
                        args_.out + token * args_.split.row_bytes + piece.begin, list, count,
                        piece.size());
  }

  // This rank's own rows are read where the caller has them.
  MORI_DEVICE const void* Source(Hop hop, int cell, int64_t offset) const {
    const int64_t row = hop.makes_row() ? RowOf(hop) : -1;
    if (row < 0) return nullptr;
    if (IsFar(hop)) return FarSource(cell, offset);
    const int rank = hop.bin / slot_.bins.per_rank;
    const char* rows = rank == slot_.context.rank
                           ? args_.output.rows
                           : channels_.PeerPointer({rank, slot_.areas.expert_output});
    return rows + row * args_.split.row_bytes + offset;
  }

  MORI_DEVICE int NodeOf(Hop hop) const {
    return channels_.topology().NodeOf(hop.bin / slot_.bins.per_rank);
  }
  MORI_DEVICE bool IsFar(Hop hop) const {
    return !channels_.MapsAll() && hop.bin >= 0 && hop.bin < slot_.bins.count &&
           NodeOf(hop) != channels_.topology().node;
  }
  MORI_DEVICE const char* SumsFrom(int node) const {
    const Topology& topology = channels_.topology();
    return slot_.Local(FarPlaces{slot_.areas.far, topology}.Sums(topology.node, node));
  }
  // A node's sum takes the place of the token's first row there.
  MORI_DEVICE const void* FarSource(int cell, int64_t offset) const {
    const int token = cell / slot_.by_top_k;
    const int node = NodeOf(hops()[cell]);
    MORI_NO_UNROLL
    for (int earlier = token * slot_.top_k; earlier < cell; ++earlier) {
      if (IsFar(hops()[earlier]) && NodeOf(hops()[earlier]) == node) return nullptr;
    }
    return SumsFrom(node) + slot_.areas.far.gradients_bytes + token * args_.split.row_bytes +
           offset;
  }

  // Each slot's gradient comes from the rank that served it.
  MORI_DEVICE void ReturnWeightGradients(int token) {
    worker_.ForEach(slot_.top_k, [&](int k) {
      const Hop hop = hops()[token * slot_.top_k + k];
      const int64_t row = hop.bin == -1 ? -1 : RowOf(hop.Maker());
      float gradient = 0;
      if (IsFar(hop)) {
        gradient = reinterpret_cast<const float*>(SumsFrom(NodeOf(hop)))[token * slot_.top_k + k];
      } else if (row >= 0) {
        const float* all = channels_.template PeerPointer<float>(
            {hop.bin / slot_.bins.per_rank, slot_.areas.weight_gradients});
        gradient = all[slot_.bins.by_expert ? row : row * slot_.top_k + k];
      }
      args_.weight_gradients[token * slot_.top_k + k] = gradient;
    });
  }

  // Fails the communicator, and gives -1, if there is no such row.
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
  Channels<W> channels_;
  Handshake<W> handshake_;
};

template <bool kPlain>
struct CombineKernelOf {
  using Args = CombineArgs;

  template <Worker W>
  static MORI_DEVICE void Run(W& worker, const Args& args) {
    const Traced<W> traced(worker, args.slot.context);
    Combiner<W, kPlain>(worker, args).Run();
  }
};

struct CombineKernel : CombineKernelOf<false> {
  static constexpr char kName[] = "mori_moe_combine";
};
struct PlainCombineKernel : CombineKernelOf<true> {
  static constexpr char kName[] = "mori_moe_plain_combine";
};

}  // namespace mori::moe
