// All-reduce, reduce-scatter, all-gather, broadcast and barrier across nodes. A *rail* is the ranks
// that have the same index, one on each node. Each chunk of a call has three stages:
//
//   1. The ranks of a node collect their inputs into messages, at the node's rank of each rail.
//   2. Each rail passes its messages between the nodes, in one of the Patterns.
//   3. Each rail's rank spreads what has come to the outputs on its node.
//
// So the bytes cross once for each node, and a rank talks only to its node and to its rail. A call
// has as many rails as the smallest node has ranks, or fewer if it is small.
//
// A broadcast is an all-reduce in which only the root counts, and a barrier is one of nothing.
//
// Every call begins with a round in each node. On the first rail, it then either meets both
// neighbouring nodes, or climbs the tree, whose steps the calls with a message to every node
// include. So ranks that are in different calls find out. A one-shot does not include those steps,
// so where there are one-shots, a tree *greets* the neighbours too.
#pragma once

#include <cstdint>

#include "mori/ops/collectives/internode/node_stage.h"
#include "mori/ops/collectives/internode/one_shot.h"
#include "mori/ops/collectives/internode/rail_stage.h"

namespace mori::collectives {

// How many outboxes a pattern takes. An outbox is used again when each peer that it went to has
// sent a round that shows it to have the bytes.
inline int OutboxesOf(Pattern pattern, int nodes, int window, int tree_depth) {
  switch (pattern) {
    case Pattern::kOneShot:
      return 1;
    case Pattern::kTree:
      return 2 + 2 * tree_depth;
    case Pattern::kRing:
      return 4;
    case Pattern::kTwoShot:
      return window * (nodes + 1);
    case Pattern::kReduceScatter:
      return 2 * window * nodes;
    default:
      return 2 * window;
  }
}

template <class W>
class Hierarchical {
 public:
  MORI_DEVICE Hierarchical(W& worker, const HierarchicalArgs& args)
      : args_(args), exchanges_(worker, args), node_(exchanges_, args), rail_(exchanges_, args) {}

  MORI_DEVICE void Run() {
    if (!exchanges_.Begin(args_.on_rail())) return;
    const bool done = pattern() == Pattern::kOneShot ? OneShot<W>(exchanges_, args_).Run(node_)
                      : pattern() == Pattern::kTree  ? RunTree()
                      : pattern() == Pattern::kRing  ? RunRing()
                                                     : RunAllPairs();
    if (done) exchanges_.rails().End();
  }

 private:
  // A tree's and a ring's first outboxes, which are never sent.
  enum : uint8_t { kNarrow, kWide, kFirstSent };

  MORI_DEVICE Pattern pattern() const { return args_.cut.pattern; }
  MORI_DEVICE int64_t chunks() const { return args_.cut.chunks; }
  MORI_DEVICE int window() const { return args_.rails.window(); }
  MORI_DEVICE int nodes() const { return args_.nodes; }
  MORI_DEVICE int Ahead(int ahead) const { return args_.Ahead(ahead); }
  MORI_DEVICE bool contributes() const { return args_.Contributes(args_.node); }
  // The next node and the previous one, which on two nodes are the same.
  MORI_DEVICE int neighbours() const { return Min(2, nodes() - 1); }
  MORI_DEVICE int Neighbour(int i) const { return Ahead(i == 0 ? 1 : nodes() - 1); }
  MORI_DEVICE bool AwaitNeighbours() const {
    return rail_.Await(neighbours(), [&](int i) { return Neighbour(i); });
  }
  MORI_DEVICE bool SpreadOne(int64_t chunk, int of_node, const void* message) {
    return node_.Spread({chunk, of_node}, rail_.List(1, [&](int) { return message; }));
  }

  // The patterns in which every node sends to every other. A window of chunks is in flight, so the
  // node's links work on one chunk while the network carries others.
  MORI_DEVICE bool RunAllPairs() {
    MORI_NO_UNROLL
    for (int64_t first = 0; first < chunks() + window(); first += window()) {
      MORI_NO_UNROLL
      for (int64_t chunk = first; chunk < first + window(); ++chunk) {
        if (first > 0 && chunk - window() < chunks() && !Finish(chunk - window())) return false;
        if (chunk < chunks() && !Start(chunk)) return false;
      }
      if (pattern() != Pattern::kTwoShot) continue;
      MORI_NO_UNROLL
      for (int64_t chunk = first; chunk < Min(first + window(), chunks()); ++chunk) {
        if (!ShareResult(chunk)) return false;
      }
    }
    return true;
  }

  // The outbox of a chunk's first round to `node`. An all-gather has one for all nodes.
  MORI_DEVICE char* OutboxFor(int node, int64_t chunk) const {
    const int sets = pattern() == Pattern::kTwoShot ? window() : 2 * window();
    const int set = static_cast<int>(chunk & (sets - 1));
    return rail_.Outbox(pattern() == Pattern::kAllGather ? set : set * nodes() + node);
  }
  // Where this node's finished message of a chunk lies.
  MORI_DEVICE char* ResultOf(int64_t chunk) const {
    if (pattern() != Pattern::kTwoShot) return OutboxFor(args_.node, chunk);
    return rail_.Outbox(window() * nodes() + static_cast<int>(chunk & (window() - 1)));
  }

  MORI_DEVICE bool Start(int64_t chunk) {
    const bool gathers = pattern() == Pattern::kAllGather;
    const Messages messages =
        gathers ? Messages{chunk, args_.node} : Messages{chunk, 0, contributes() ? nodes() : 0};
    if (!node_.Collect(messages, OutboxFor(0, chunk))) return false;
    rail_.Send(nodes() - 1, [&](int i) {
      const int to = Ahead(1 + i);
      const int64_t bytes = contributes() ? rail_.BytesOf(gathers ? args_.node : to, chunk) : 0;
      return NodeMessage{to, OutboxFor(to, chunk), bytes};
    });
    return true;
  }

  // The second round of a two-shot. The root's node still has what it sent in the first.
  MORI_DEVICE bool ShareResult(int64_t chunk) {
    if (!AwaitAll()) return false;
    MakeResult(chunk);
    rail_.Send(nodes() - 1, [&](int i) {
      const int to = Ahead(1 + i);
      const int64_t bytes = to == args_.root_node ? 0 : rail_.BytesOf(args_.node, chunk);
      return NodeMessage{to, ResultOf(chunk), bytes};
    });
    return true;
  }

  MORI_DEVICE bool Finish(int64_t chunk) {
    if (!AwaitAll()) return false;
    if (pattern() == Pattern::kReduceScatter) {
      MakeResult(chunk);
      return SpreadOne(chunk, args_.node, ResultOf(chunk));
    }
    const auto result_of = [&](int node) -> const void* {
      if (args_.node == args_.root_node) return OutboxFor(node, chunk);
      return node == args_.node ? ResultOf(chunk) : rail_.Inbox(node);
    };
    return node_.Spread({chunk, 0, nodes()}, rail_.List(nodes(), result_of));
  }

  MORI_DEVICE bool AwaitAll() const {
    return rail_.Await(nodes() - 1, [&](int i) { return Ahead(1 + i); });
  }

  // Folds what all nodes have for this one, in the order of nodes.
  MORI_DEVICE void MakeResult(int64_t chunk) const {
    const int count = args_.broadcasts() ? 1 : nodes();
    const auto part = [&](int i) -> const void* {
      const int node = args_.broadcasts() ? args_.root_node : i;
      return node == args_.node ? OutboxFor(node, chunk) : rail_.Inbox(node);
    };
    rail_.Fold(ResultOf(chunk), rail_.List(count, part), count, rail_.BytesOf(args_.node, chunk),
               /*last=*/true);
  }

  // The pattern of calls that are too small for a two-shot, which has one chunk in flight.
  MORI_DEVICE bool RunTree() {
    const bool widens = args_.cut.widens;
    char* const narrow = rail_.Outbox(kNarrow);
    MORI_NO_UNROLL
    for (int64_t chunk = 0; chunk < chunks(); ++chunk) {
      const int64_t bytes = rail_.BytesOf(0, chunk);
      char* const own = PartialAt(0, chunk);
      char* const result = PartialAt(args_.tree.count, chunk);
      if (!node_.Collect({chunk, 0, contributes() ? 1 : 0}, widens ? narrow : own)) return false;
      if (widens) rail_.Widen(own, narrow, bytes);
      if (!ClimbTree(chunk, bytes)) return false;
      if (widens) rail_.Narrow(narrow, result, bytes);
      if (!SpreadOne(chunk, 0, widens ? narrow : result)) return false;
    }
    return true;
  }

  // Where a chunk's partial result lies after so many `steps` of the tree.
  MORI_DEVICE char* PartialAt(int steps, int64_t chunk) const {
    const int sent = kFirstSent + 2 * steps + static_cast<int>(chunk & 1);
    return rail_.Outbox(steps == args_.tree.count ? int{kWide} : sent);
  }

  MORI_DEVICE bool ClimbTree(int64_t chunk, int64_t bytes) const {
    const bool greets = args_.cut.greets && args_.index == 0 && chunk == 0;
    if (greets)
      rail_.Send(neighbours(), [&](int i) { return NodeMessage{Neighbour(i), nullptr, 0}; });
    MORI_NO_UNROLL
    for (int step = 0; step < args_.tree.count; ++step) {
      const TreeLevel& level = args_.tree.level(step);
      const char* const own = PartialAt(step, chunk);
      // In a broadcast, only the root's part has a result, and only groups that hold it fold.
      const int root_part = level.PartOf(args_.root_node);
      const bool has_result = !args_.broadcasts() || root_part == level.own_part();
      rail_.Send(level.most_partners(), [&](int i) {
        const int to = level.Partner(i);
        const bool feeds =
            has_result && to >= 0 && level.Source(to, level.own_part()) == args_.node;
        return NodeMessage{to, own, feeds ? rail_.Widened(bytes) : 0};
      });
      if (greets && step == 0 && !AwaitNeighbours()) return false;
      if (!rail_.Await(level.most_partners(), [&](int i) { return level.Partner(i); }))
        return false;
      if (bytes == 0 || (args_.broadcasts() && root_part < 0)) continue;
      const int count = args_.broadcasts() ? 1 : level.parts();
      const auto partial = [&](int i) -> const void* {
        const int part = args_.broadcasts() ? root_part : i;
        return part == level.own_part() ? own : rail_.Inbox(level.Source(args_.node, part));
      };
      rail_.Fold(PartialAt(step + 1, chunk), rail_.List(count, partial), count, bytes,
                 /*last=*/step + 1 == args_.tree.count);
    }
    return true;
  }

  // Each node's portion goes once around the nodes to be reduced, and once more to be handed out.
  // The barrier before that only compares signatures.
  MORI_DEVICE bool RunRing() {
    if (!exchanges_.MeetNode(AccessKind::kRead) || !ClimbTree(0, 0)) return false;
    MORI_NO_UNROLL
    for (int64_t chunk = 0; chunk < chunks(); ++chunk) {
      MORI_NO_UNROLL
      for (int step = 0; step < 2 * nodes() - 1; ++step) {
        if (!StepRing(chunk, step)) return false;
      }
    }
    return true;
  }

  MORI_DEVICE bool StepRing(int64_t chunk, int step) {
    if (step > 0 && !AwaitNeighbours()) return false;
    const int portion = Ahead(nodes() - 1 - step % nodes());
    const int64_t bytes = rail_.BytesOf(portion, chunk);
    const char* const inbox = args_.on_rail() ? rail_.Inbox(Neighbour(1)) : nullptr;
    char* const outbox = rail_.Outbox(kFirstSent + step % 2);
    const bool is_result = step >= nodes() - 1;
    if (step < nodes()) {
      char* const partial = is_result ? rail_.Outbox(kWide) : outbox;
      if (!node_.Collect({chunk, portion}, rail_.Outbox(kNarrow))) return false;
      rail_.Widen(partial, rail_.Outbox(kNarrow), bytes);
      if (step > 0) {
        const auto row = [&](int i) -> const void* { return i == 0 ? inbox : partial; };
        rail_.Fold(partial, rail_.List(2, row), 2, bytes, /*last=*/is_result);
      }
      if (is_result) rail_.Narrow(outbox, partial, bytes);
    }
    if (is_result && !SpreadOne(chunk, portion, step < nodes() ? outbox : inbox)) return false;
    if (step == 2 * nodes() - 2) return true;
    if (step >= nodes()) rail_.CopyNarrow(outbox, inbox, bytes);
    rail_.Send(neighbours(), [&](int i) {
      return NodeMessage{Neighbour(i), outbox,
                         i > 0       ? 0
                         : is_result ? bytes
                                     : rail_.Widened(bytes)};
    });
    return true;
  }

  const HierarchicalArgs& args_;
  Exchanges<W> exchanges_;
  NodeStage<W> node_;
  RailStage<W> rail_;
};

struct HierarchicalKernel : InternodeKernel<Hierarchical, HierarchicalArgs> {
  static constexpr const char* kName = "mori_hierarchical";
};

}  // namespace mori::collectives
