// The smallest all-reduces, broadcasts and barriers across nodes, which cross the network once.
// Their time goes into messages and not into bytes, so the rails share out the other nodes and not
// the bytes. Each rail's rank swaps its node's whole sum with a few nodes, and hands theirs to the
// ranks of its own, which all fold the sums in the order of nodes.
#pragma once

#include <cstdint>

#include "mori/ops/collectives/internode/node_stage.h"
#include "mori/ops/collectives/internode/rail_stage.h"

namespace mori::collectives {

// Which rail brings each node's sum, and in which *place* of its slots within the node. Nodes are
// counted as so many ahead of the own. The rail goes by the distance around the ring of nodes,
// which is the same from both ends, and the first rail has the two neighbours.
struct OneShotRoutes {
  MORI_HOST_DEVICE int places() const { return 2 * ((nodes / 2 + rails - 1) / rails + 1); }
  MORI_HOST_DEVICE int RailOf(int ahead) const { return (Distance(ahead) + rails - 1) % rails; }
  MORI_HOST_DEVICE int PlaceOf(int ahead) const {
    return 2 * ((Distance(ahead) + rails - 1) / rails) + (2 * ahead > nodes ? 1 : 0);
  }
  // The inverse of those two, or -1 for a place that is not used.
  MORI_HOST_DEVICE int AheadAt(int rail, int place) const {
    const int distance = (place / 2 - 1) * rails + rail + 1;
    if (place % 2 == 0) return distance >= 0 && 2 * distance <= nodes ? distance : -1;
    return distance > 0 && 2 * distance < nodes ? nodes - distance : -1;
  }
  MORI_HOST_DEVICE int Distance(int ahead) const { return Min(ahead, nodes - ahead); }

  int nodes;
  int rails;
};

template <Worker W>
class OneShot {
 public:
  MORI_DEVICE OneShot(Exchanges<W>& exchanges, const HierarchicalArgs& args)
      : exchanges_(exchanges),
        args_(args),
        rail_(exchanges, args),
        routes_{args.nodes, args.cut.rails},
        share_(Part(args.cut.total_bytes, args.cut.block_bytes, exchanges.worker().block())) {}

  MORI_DEVICE bool Run(NodeStage<W>& node) {
    const bool contributes = args_.Contributes(args_.node);
    if (!node.Collect({0, 0, contributes ? 1 : 0}, rail_.Outbox(0))) return false;
    const auto partner = [&](int place) {
      const int ahead = routes_.AheadAt(args_.index, place);
      return ahead > 0 ? args_.Ahead(ahead) : -1;
    };
    rail_.Send(routes_.places(), [&](int place) {
      return NodeMessage{partner(place), rail_.Outbox(0), contributes ? rail_.BytesOf(0, 0) : 0};
    });
    if (!rail_.Await(routes_.places(), partner)) return false;
    if (args_.on_rail()) HandOn();
    if (!exchanges_.MeetNode(AccessKind::kWrote)) return false;
    if (share_.size() > 0 && !args_.IsRoot(args_.index)) Fold();
    return true;
  }

 private:
  MORI_DEVICE W& worker() const { return exchanges_.worker(); }
  MORI_DEVICE const HierarchicalCut& cut() const { return args_.cut; }
  MORI_DEVICE int OffsetOf(int place) const { return place * cut().block_bytes; }
  MORI_DEVICE Range PieceOf(int i) const { return Part(share_.size(), cut().piece_bytes, i); }
  // This block's share of the sum of a node that this rank's rail has.
  MORI_DEVICE const char* SumOf(int node) const {
    return (node == args_.node ? rail_.Outbox(0) : rail_.Inbox(node)) + share_.begin;
  }

  MORI_DEVICE void HandOn() const {
    void** const list = args_.WorkersList(exchanges_.scratch(), worker().index());
    ShareTasks(worker(), routes_.places() * cut().pieces.value(), [&](int task) {
      const int place = task / cut().pieces;
      const int ahead = routes_.AheadAt(args_.index, place);
      const Range piece = PieceOf(task % cut().pieces);
      if (ahead < 0 || piece.size() == 0 || !args_.Contributes(args_.Ahead(ahead))) return;
      const int count = worker().Select(args_.node_size, list, [&](int i) -> void* {
        const int to = Staggered(worker(), worker().index() + i, args_.node_size);
        return to == args_.index ? nullptr : exchanges_.node().Outbox(to) + OffsetOf(place);
      });
      worker().CopyToMany(list, count, SumOf(args_.Ahead(ahead)), piece);
    });
  }

  MORI_DEVICE void Fold() const {
    const int count = args_.broadcasts() ? 1 : args_.nodes;
    const void** const from = HierarchicalArgs::BlocksList(exchanges_.scratch());
    worker().BlockForEach(count, [&](int i) {
      const int node = args_.broadcasts() ? args_.root_node : i;
      const int ahead = node - args_.node + (node < args_.node ? args_.nodes : 0);
      const int rail = routes_.RailOf(ahead);
      from[i] = rail == args_.index
                    ? SumOf(node)
                    : exchanges_.node().Inbox(rail) + OffsetOf(routes_.PlaceOf(ahead));
    });
    void* const to = args_.output.data + share_.begin;
    ShareTasks(worker(), cut().pieces.value(), [&](int i) {
      if (const Range piece = PieceOf(i); piece.size() > 0)
        ReduceOrCopy(worker(), args_.reduction, {&to, 1, from, count}, piece);
    });
  }

  Exchanges<W>& exchanges_;
  const HierarchicalArgs& args_;
  RailStage<W> rail_;
  OneShotRoutes routes_;
  Range share_;
};

}  // namespace mori::collectives
