// A rank's work for its guests in a combine: see picks.h.
#pragma once

#include <cstdint>

#include "mori/kernels/row_lists.h"
#include "mori/ops/moe/combine_args.h"
#include "mori/ops/moe/crossing.h"
#include "mori/ops/moe/picks.h"

namespace mori::moe {

// All workers of a launch make the calls, once all ranks have closed their sends.
template <Worker W>
class Gateway {
 public:
  using Lane = typename W::Lane;

  MORI_DEVICE Gateway(Channels<W> channels, const CombineArgs& args, uint64_t call)
      : channels_(channels), args_(args), slot_(args.slot), call_(call) {}

  MORI_DEVICE void Serve() const {
    MORI_NO_UNROLL
    for (int seat = 0; seat < topology().seats(); ++seat) {
      const int guest = topology().Guest(slot_.context.rank, seat);
      if (guest >= 0) Serve(seat, guest);
    }
  }

  // Waits for this rank's own gateways, and until the caller's rows are its own again.
  MORI_DEVICE bool AwaitSums() const {
    channels_.Enter(Phase::kAwaitSums);
    const int teams = slot_.handshake.receipts();
    const bool summed = worker().TeamAll((topology().nodes - 1) * teams, [&](int i) {
      const int node = Topology::Other(topology().node, i / teams);
      return channels_.WaitInLane({topology().Gateway(slot_.context.rank, node), Step::kReturnSums,
                                   worker().team() == 0 && i % teams == 0},
                                  places().Returned(topology().node, node, i % teams),
                                  [&](uint64_t seen) { return seen == call_; });
    });
    const bool sent =
        !RowsAreSums() || worker().TeamAll(1, [&](int) { return channels_.AwaitCarriedInLane(); });
    channels_.Enter(Phase::kMove);
    return summed && sent;
  }

 private:
  MORI_DEVICE W& worker() const { return channels_.worker(); }
  MORI_DEVICE const Topology& topology() const { return channels_.topology(); }
  MORI_DEVICE FarPlaces places() const { return {slot_.areas.far, topology()}; }

  // A rank that is alone on its node has one row for a token, in the order of the tokens.
  MORI_DEVICE bool RowsAreSums() const {
    return !slot_.bins.by_expert && topology().SizeOf(topology().node) == 1;
  }

  MORI_DEVICE void Serve(int seat, int guest) const {
    const FarAreas& far = slot_.areas.far;
    const RowSplit& split = args_.split;
    const int32_t tokens = Min(*slot_.Local<int32_t>(places().GuestPicks(seat)), far.max_tokens);
    const auto* picks = slot_.Local<Pick>(places().GuestPicks(seat) + FarPlaces::kHeaderBytes);
    char* const sums = slot_.Local(places().GuestSums(seat));
    const int64_t there = places().Sums(topology().NodeOf(guest), topology().node);
    const auto carry = [&](int64_t area, int64_t token_bytes, Range run) {
      const int64_t offset = area + run.begin * token_bytes;
      channels_.CarryInLane({guest, there + offset}, sums + offset, run.size() * token_bytes);
    };
    const Range own = Part(tokens, DivideUp(tokens, worker().teams()), worker().team());
    ForChunks(channels_, own, split.row_bytes, [&](Range chunk) {
      ShareTasks(worker(), static_cast<int>(chunk.size()) * split.tasks.value(), [&](int task) {
        const int64_t token = chunk.begin + task / split.tasks;
        const Pick* const slots = picks + token * slot_.top_k;
        if (task % split.tasks == split.pieces)
          return GatherGradients(slots, reinterpret_cast<float*>(sums) + token * slot_.top_k);
        if (RowsAreSums()) return;
        Sum(slots, sums + far.gradients_bytes + token * split.row_bytes,
            split.Piece(task % split.tasks));
      });
      const auto pick_of = [&](int64_t token) { return FirstHere(picks + token * slot_.top_k); };
      CarryRuns(
          channels_, 1, chunk, [&](int, int token) { return pick_of(token).rank >= 0; },
          [&](int, Range run) {
            if (!RowsAreSums()) return carry(far.gradients_bytes, split.row_bytes, run);
            const int64_t row = RowOf(pick_of(run.begin), run.size());
            if (row < 0) return;
            channels_.CarryInLane(
                {guest, there + far.gradients_bytes + run.begin * split.row_bytes},
                args_.output.rows + row * split.row_bytes, run.size() * split.row_bytes);
          });
    });
    worker().TeamForEach(1, [&](int) {
      if (HasFailed<Lane>(slot_.context)) return;  // a sum may lack a row
      if (split.tasks.value() > split.pieces) carry(0, int64_t{4} * slot_.top_k, own);
      // As with receipts, the teams stand in for those that were not launched.
      MORI_NO_UNROLL
      for (int team = worker().team(); team < slot_.handshake.receipts();
           team += worker().teams()) {
        channels_.GrantInLane(
            {guest, places().Returned(topology().NodeOf(guest), topology().node, team)}, call_);
      }
      channels_.RingInLane(guest);
    });
  }

  MORI_DEVICE bool IsHere(Pick pick) const {
    return pick.rank >= 0 && pick.rank < slot_.context.size && topology().IsNear(pick.rank);
  }
  MORI_DEVICE Pick FirstHere(const Pick* slots) const {
    MORI_NO_UNROLL
    for (int k = 0; k < slot_.top_k; ++k) {
      if (IsHere(slots[k])) return slots[k];
    }
    return {-1, -1, 0};
  }

  // Fails the communicator, so that nothing more is sent, and gives -1 if there are not that many
  // `rows` from there on.
  MORI_DEVICE int64_t RowOf(Pick pick, int64_t rows = 1) const {
    const int64_t row = pick.row < 0 ? ~pick.row : pick.row;
    if (row + rows <= (pick.rank == slot_.context.rank ? args_.output.count : slot_.capacity))
      return row;
    Raise<Lane>(slot_.context, FaultKind::kForeignRoute);
    return -1;
  }
  MORI_DEVICE const void* Source(Pick pick, int64_t offset) const {
    const int64_t row = IsHere(pick) && pick.row >= 0 ? RowOf(pick) : -1;
    if (row < 0) return nullptr;
    const char* rows = pick.rank == slot_.context.rank
                           ? args_.output.rows
                           : channels_.PeerPointer({pick.rank, slot_.areas.expert_output});
    return rows + row * args_.split.row_bytes + offset;
  }

  MORI_DEVICE void Sum(const Pick* slots, char* to, Range piece) const {
    const auto sum = [&](auto* list, auto row_of) {
      const int count = worker().Select(slot_.top_k, list, row_of);
      if (count > 0) worker().SumFromMany(args_.dtype, to + piece.begin, list, count, piece.size());
    };
    if (!slot_.bins.by_expert) {
      return sum(ListOf<const void*>(worker(), slot_),
                 [&](int k) { return Source(slots[k], piece.begin); });
    }
    sum(ListOf<WeightedRow>(worker(), slot_),
        [&](int k) { return WeightedRow{Source(slots[k], piece.begin), slots[k].weight}; });
  }

  MORI_DEVICE void GatherGradients(const Pick* slots, float* to) const {
    worker().ForEach(slot_.top_k, [&](int k) {
      const int64_t row = IsHere(slots[k]) ? RowOf(slots[k]) : -1;
      if (row < 0) return;
      const float* all =
          channels_.template PeerPointer<float>({slots[k].rank, slot_.areas.weight_gradients});
      to[k] = all[slot_.bins.by_expert ? row : row * slot_.top_k + k];
    });
  }

  Channels<W> channels_;
  const CombineArgs& args_;
  const Slot& slot_;
  uint64_t call_;
};

}  // namespace mori::moe
