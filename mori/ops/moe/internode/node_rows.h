// Finds the expert output of this node's ranks in a combine across nodes.
//
// Only a rank itself knows where each source's rows start in its bins. It has that in its route,
// and shows it to its node after the head of its own list.
#pragma once

#include <cstdint>

#include "mori/kernels/row_lists.h"
#include "mori/ops/moe/internode/args.h"
#include "mori/ops/moe/internode/messenger.h"

namespace mori::moe {

// Single lanes make the calls, after all of the node's lists have come.
template <Worker W>
class NodeRows {
 public:
  using Lane = typename W::Lane;

  MORI_DEVICE NodeRows(Messenger<W> messenger, const InternodeCombineArgs& args)
      : messenger_(messenger), args_(args), slot_(args.slot) {}

  MORI_DEVICE int32_t* FirstRowsOf(int rank) const {
    return reinterpret_cast<int32_t*>(messenger_.Message(args_.internode.list, {rank, 0}) +
                                      sizeof(MessageHead));
  }

  MORI_DEVICE bool IsHere(Hop hop) const {
    return hop.bin >= 0 && hop.bin < slot_.bins.count &&
           messenger_.topology().IsIntranode(RankOf(hop));
  }

  // What a hop of rank `from` that IsHere() adds to a sum, from byte `offset` on. Without a weight,
  // slots that share a row add it once. This rank's own rows are read where the caller has them.
  MORI_DEVICE WeightedRow Term(int from, Hop hop, const float* weight, int64_t offset) const {
    const int64_t row = hop.makes_row() || weight != nullptr ? RowOf(from, hop) : -1;
    if (row < 0) return {};
    const char* const rows = RankOf(hop) == slot_.context.rank
                                 ? args_.output.rows
                                 : slot_.region.At(RankOf(hop), slot_.areas.expert_output);
    return {rows + row * args_.split.row_bytes + offset, weight == nullptr ? 1.0F : *weight};
  }

  // The weight gradient of a hop that IsHere(), for its token's `k`th slot.
  MORI_DEVICE float Gradient(int from, Hop hop, int k) const {
    const int64_t row = RowOf(from, hop);
    if (row < 0) return 0;
    const float* all = slot_.region.At<float>(RankOf(hop), slot_.areas.weight_gradients);
    return all[slot_.bins.by_expert ? row : row * slot_.top_k + k];
  }

  // The row of `hop` on its rank. Unless there are `rows` rows from there on, it fails the
  // communicator and gives -1.
  MORI_DEVICE int64_t RowOf(int from, Hop hop, int64_t rows = 1) const {
    const Divisor& per_rank = slot_.bins.per_rank;
    const int rank = RankOf(hop);
    const int64_t row = int64_t{FirstRowsOf(rank)[from * per_rank.value() + hop.bin % per_rank]} +
                        hop.Maker().index;
    if (row >= 0 &&
        row + rows <= (rank == slot_.context.rank ? args_.output.count : slot_.capacity)) {
      return row;
    }
    Lane::ScratchOr(&messenger_.state().spoiled, 1);
    Raise<Lane>(slot_.context, FaultKind::kForeignRoute);
    return -1;
  }

 private:
  MORI_DEVICE int RankOf(Hop hop) const { return hop.bin / slot_.bins.per_rank; }

  Messenger<W> messenger_;
  const InternodeCombineArgs& args_;
  const Slot& slot_;
};

// Has one worker write the sum of term(k), for the top-k slots in their order, to `to`.
template <Worker W, class Term>
MORI_DEVICE void SumSlots(W& worker, const CombineArgs& args, char* to, int64_t bytes, Term term) {
  auto* const list = ListOf<WeightedRow>(worker, args.slot);
  const int count = worker.Select(args.slot.top_k, list, term);
  worker.SumFromMany(args.dtype, to, list, count, bytes);
}

}  // namespace mori::moe
