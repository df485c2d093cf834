// The last step of a combine across nodes: a rank sums its own tokens, as their chunks come. One
// row, the gateway's sum, stands for all of a token's rows on another node, in the place of the
// first of them.
#pragma once

#include <cstdint>

#include "mori/ops/moe/internode/node_lists.h"
#include "mori/ops/moe/internode/node_rows.h"

namespace mori::moe {

// Only the blocks that have tokens run it, after NodeLists::Number().
template <Worker W>
class TokenSums {
 public:
  MORI_DEVICE TokenSums(Messenger<W> messenger, const InternodeCombineArgs& args)
      : messenger_(messenger), args_(args), slot_(args.slot) {}

  MORI_DEVICE bool Run(uint32_t mode) const {
    if (worker().block() == 0 && !AwaitHeads(mode)) return false;
    messenger_.Enter(Phase::kMove);
    const RowSplit& own = args_.internode.own;
    return lists().ForBatches([&](Range tokens) {
      if (!AwaitChunks(tokens, mode)) return false;
      ShareTasks(worker(), static_cast<int>(tokens.size()) * own.tasks.value(), [&](int task) {
        const int token = static_cast<int>(tokens.begin) + task / own.tasks;
        task % own.tasks == own.pieces ? ReturnWeightGradients(token)
                                       : Sum(token, own.Piece(task % own.tasks));
      });
      return true;
    });
  }

 private:
  MORI_DEVICE W& worker() const { return messenger_.worker(); }
  MORI_DEVICE const Topology& topology() const { return messenger_.topology(); }
  MORI_DEVICE NodeLists<W> lists() const { return NodeLists<W>(messenger_); }
  MORI_DEVICE NodeRows<W> rows() const { return {messenger_, args_}; }
  MORI_DEVICE int rank() const { return slot_.context.rank; }
  MORI_DEVICE Inbox InboxFor(int node) const {
    return {rank(), Mailboxes::ForNode(topology(), topology().node, node)};
  }
  // The sum that a hop to another node leads to.
  MORI_DEVICE const char* SumAt(Hop node_hop) const {
    return messenger_.Message(args_.sums, InboxFor(node_hop.bin)) +
           args_.sums.RecordAt(node_hop.Maker().index);
  }

  MORI_DEVICE bool AwaitChunkInLane(int node, int chunk, uint32_t mode, bool timed) const {
    return messenger_.AwaitChunkInLane({topology().Gateway(rank(), node), Step::kReturnSums, timed},
                                       messenger_.Flag(args_.sums, InboxFor(node), chunk), mode);
  }

  // Hears from every node, also from those that have no sum for this rank: that shows that all
  // ranks have begun this call.
  MORI_DEVICE bool AwaitHeads(uint32_t mode) const {
    return worker().BlockAll(topology().nodes - 1, [&](int other) {
      const int node = Topology::Other(topology().node, other);
      if (!AwaitChunkInLane(node, 0, mode, /*timed=*/true)) return false;
      const int records = messenger_.ReadHeadInLane(topology().Gateway(rank(), node),
                                                    messenger_.Message(args_.sums, InboxFor(node)));
      return records >= 0 &&
             (records == lists().sizes()[node] || RefuseRoute<typename W::Lane>(slot_));
    });
  }

  MORI_DEVICE bool AwaitChunks(Range tokens, uint32_t mode) const {
    return worker().BlockAll(static_cast<int>(tokens.size()) * slot_.top_k, [&](int i) {
      const Hop hop = lists().node_hops()[tokens.begin * slot_.top_k + i];
      if (!hop.makes_row() || hop.bin == topology().node) return true;
      const int chunk = hop.index / args_.sums.chunk;
      return (chunk == 0 && worker().block() == 0) ||
             AwaitChunkInLane(hop.bin, chunk, mode, /*timed=*/false);
    });
  }

  MORI_DEVICE void Sum(int token, Range piece) const {
    char* const to = args_.out + token * args_.split.row_bytes + piece.begin;
    SumSlots(worker(), args_, to, piece.size(), [&](int k) {
      const int cell = token * slot_.top_k + k;
      const Hop node_hop = lists().node_hops()[cell];
      if (node_hop.bin == topology().node) {
        const float* const weight = args_.weights == nullptr ? nullptr : args_.weights + cell;
        return rows().Term(rank(), args_.output.route.hops[cell], weight, piece.begin);
      }
      return node_hop.makes_row() ? WeightedRow{SumAt(node_hop) + piece.begin, 1} : WeightedRow{};
    });
  }

  MORI_DEVICE void ReturnWeightGradients(int token) const {
    worker().ForEach(slot_.top_k, [&](int k) {
      const int cell = token * slot_.top_k + k;
      const Hop node_hop = lists().node_hops()[cell];
      float gradient = 0;
      if (node_hop.bin == topology().node) {
        gradient = rows().Gradient(rank(), args_.output.route.hops[cell], k);
      } else if (node_hop.bin >= 0) {
        gradient = reinterpret_cast<const float*>(SumAt(node_hop) + args_.sums.labels)[k];
      }
      args_.weight_gradients[cell] = gradient;
    });
  }

  Messenger<W> messenger_;
  const InternodeCombineArgs& args_;
  const Slot& slot_;
};

}  // namespace mori::moe
